"""The calls that the ranges stand for: those whose inputs the problem's own file gives at some point of them.

Nothing is assumed of how inputs follow from sizes. `points` proposes a point, and the file says what its inputs are.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .fallbacks import SLOWER, Refusal
from .formulas import Formula, formula_around
from .nests import PLAIN, Layout, fits, fixed_in, layouts, shown
from .points import Numbers, Point, Solver, lines, moved, nearest
from .shapes import SAMPLES, SHAPES, VerifiedShape, verified_at
from .sources import MANIFEST, ON_GPU, RANGES, TARGET, isolated, problem_with

_REMEMBERED = 4096  # calls, and points
_MOST_FORMULAS = 24
_MOST_TRIES, _MOST_RUNS = 1 << 14, 64  # points for one call: with formulas, and where each takes a run of the file
WORDS = ", ".join(f"{name}={low}..{high}" for name, (low, high) in RANGES.items())


def leaves_of(nest: Any) -> list[Any]:
    items = nest.values() if isinstance(nest, dict) else nest if isinstance(nest, (list, tuple)) else None
    return [nest] if items is None else [leaf for item in items for leaf in leaves_of(item)]


def numbers_of(inputs: Any) -> Numbers:
    """Of tensors or of layouts. Dynamo traces this."""
    found: list[Any] = []
    for leaf in leaves_of(inputs):
        if isinstance(leaf, (torch.Tensor, Layout)):
            found += leaf.shape
        elif isinstance(leaf, (int, float, torch.SymInt)):
            found.append(leaf)
    return (len(found), *found)


def _key(value: Any) -> Any:
    """Equal for two nests only if `fits` takes both or neither."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, (list, tuple)):
        return tuple(map(_key, value))
    if isinstance(value, dict):
        return dict, tuple(value), _key(list(value.values()))
    return type(value), value if isinstance(value, PLAIN) else None


def _run_file(point: Point) -> list[Any] | None:
    """The layouts and plain values of its inputs. None where the problem fails."""
    for device in ("meta", "cpu", *[TARGET] * ON_GPU):
        with suppress(Exception), _disable_current_modes(), isolated(), torch.device(device):
            return list(layouts(list(problem_with(point).get_inputs())))
    return None


def _conduct(shape: VerifiedShape) -> Any:
    """What the reference does with a call, sizes aside."""
    outputs = [(it.layout is None, it.number, it.source, it.offset, it.differentiable) for it in shape.outputs]
    return shape.written, outputs, [it if isinstance(it, PLAIN) else type(it).__name__ for it in fixed_in(shape.result)]


class Ranged:
    """`main` is the shape with every range at its high end."""

    def __init__(self, main: VerifiedShape) -> None:
        self.main, ends = main, list(RANGES.values())
        self.timed = [tuple(entry["sizes"][name] for name in RANGES) for entry in MANIFEST["timed"]]
        self._slower = [bool(entry["slower"]) for entry in MANIFEST["timed"]]
        # If not, the reference is asked about each size: its outputs are views, or it acts otherwise at some size.
        self.regular = all(_conduct(shape) == _conduct(main) for shape in SAMPLES) and all(
            output.offset is None for output in main.outputs
        )
        self._known: dict[Any, VerifiedShape | Refusal] = {}
        self._formulas: list[Formula] = []
        self.inputs_at = functools.lru_cache(_REMEMBERED)(self._inputs_at)
        self.numbers_at = functools.lru_cache(_REMEMBERED)(self._numbers_at)
        points = [*itertools.product(*ends), *(point for _, line in lines(ends) for point in line)]
        self.samples = {point: run for point in sorted(set(points), reverse=True) if (run := _run_file(point))}
        self._learn_formulas()
        self.solver = Solver(ends, self.numbers_at)

    def _learn_formulas(self) -> None:
        """One counts only if it gives what the file gives at every sample that it holds for."""
        for point in self.samples:
            if len(self._formulas) == _MOST_FORMULAS or any(formula.holds(*point) for formula in self._formulas):
                continue
            if not (formula := formula_around(point)):
                return
            if any(formula.holds(*at) and formula.inputs(*at) != run for at, run in self.samples.items()):
                return
            nearby = [moved(point, axis, size + step) for axis, size in enumerate(point) for step in (-1, 1, -2, 128)]
            if max(point) > 2 and not any(formula.holds(*other) for other in nearby):  # the file pins its sizes
                return
            self._formulas.append(formula)

    def _inputs_at(self, point: Point) -> list[Any] | None:
        for formula in self._formulas:
            if formula.holds(*point):
                return formula.inputs(*point)
        return _run_file(point)

    def _numbers_at(self, point: Point) -> Numbers:
        inputs = self.inputs_at(point)
        return () if inputs is None else numbers_of(inputs)

    def timed_near(self, point: Point) -> int:
        return nearest(point, self.timed)

    def is_slower(self, point: Point) -> bool:
        """Whether PyTorch was faster at the nearest size that was timed."""
        return any(self._slower) and self._slower[self.timed_near(point)]

    def serve_slower_sizes(self) -> None:
        """For a check of the kernel itself."""
        self._slower, self._known = [], {}

    def shape_of(self, inputs: Sequence[Any]) -> VerifiedShape | Refusal:
        """For plain tensors or their real sizes. Not for Dynamo to trace."""
        if (found := self._known.get(key := _key(inputs))) is None:
            if len(self._known) >= _REMEMBERED:
                self._known = {}
            found = self._known[key] = self._find(inputs)
        return found

    def _find(self, inputs: Sequence[Any]) -> VerifiedShape | Refusal:
        for point in self.solver.points(numbers_of(inputs), _MOST_TRIES if self._formulas else _MOST_RUNS):
            if not fits(inputs, verified := self.inputs_at(point)):
                continue
            if self.is_slower(point):
                return SLOWER
            if self.regular:
                return dataclasses.replace(self.main, inputs=verified or [])
            with suppress(Exception), _disable_current_modes():
                if shape := verified_at(0, point):
                    return shape
        return self.outside(inputs)

    def outside(self, inputs: Sequence[Any]) -> Refusal:
        verified = f"the problem's inputs at {WORDS}, the largest of which are {shown(self.main.inputs)}"
        return Refusal("inputs", f"it got {shown(inputs)}, and the kernel was verified for {verified}")


RANGED = Ranged(SHAPES[0]) if RANGES and SHAPES and SHAPES[0].index == 0 else None
