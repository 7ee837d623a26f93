"""A problem over its ranges: one model with one set of weights, and a checklist for each size."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kerneltui.judge.interface import JudgeSpec
from kerneltui.judge.worker.accuracy import compare
from kerneltui.judge.worker.accuracy.checklist import Checklist
from kerneltui.judge.worker.accuracy.reference.behaviour import Behaviour
from kerneltui.judge.worker.accuracy.reference.model import Draw, Reference
from kerneltui.judge.worker.accuracy.reference.training import forward_only, open_reference
from kerneltui.judge.worker.common import loading, tensors
from kerneltui.judge.worker.common.faults import REFERENCE_ERRORS
from kerneltui.judge.workspace import PROBLEM_FILE
from kerneltui.problem import points
from kerneltui.problem.points import Point
from kerneltui.problem.ranges import Ranges
from kerneltui.problem.sizes import describe
from kerneltui.records.errors import InputError

_DRAWS = 4  # at a tiny size, a single draw may be beyond PyTorch by chance
_PLAIN = (int, float, str, tuple, list, dict, range, torch.Tensor)


@dataclass(frozen=True, eq=False)
class Size:
    """One point of the ranges. Its checklist may be used only inside `Sweep.at`."""

    point: Point
    problem: ModuleType  # the file, run with these sizes
    behaviour: Behaviour
    checklist: Checklist
    shared_bytes: tuple[int, int]  # what the inbox and the outbox must hold

    @property
    def label(self) -> str:
        return describe(self.point)


class Sweep:
    """Raises InputError where one instance of the model cannot serve every size, or PyTorch fails at one.

    `main` is the checklist with every range at its high end, where its reference stays between uses.
    """

    def __init__(
        self,
        spec: JudgeSpec,
        folder: Path,
        ranges: Ranges,
        main: Checklist,
        shared_bytes: Callable[[Reference], tuple[int, int]],
    ) -> None:
        self.ranges, self._spec, self._folder, self._shared_bytes = ranges, spec, folder, shared_bytes
        self._reference = reference = main.reference
        self._main_sizes = reference.sizes
        *smaller, highs = points.fixed_points(ranges)
        self.largest = Size(highs, reference.problem, reference.behaviour, main, shared_bytes(reference))
        for name, (low, high) in ranges.items():
            for value in dict.fromkeys((low, (low + high) // 2)):  # at a size of 1, a difference may not show
                with _failing_at(highs | {name: value}):
                    self._refuse_if_the_model_changes(name, value)
            self._refuse_if_unused(name, low)
        self.fixed = [*map(self._size, smaller), self.largest]  # smallest first
        timed = points.timed_points(ranges)
        self.timed = [size for size in self.fixed if size.point in timed]
        self.awkward = next(size for size in self.fixed if size.point == points.awkward_point(ranges))
        inbox, outbox = zip(*(size.shared_bytes for size in self.fixed), strict=True)
        self.shared_bytes: tuple[int, int] = max(inbox), max(outbox)
        self.varying = tuple(  # the module-level names that follow the sizes
            name
            for name, value in vars(reference.problem).items()
            if isinstance(value, _PLAIN)
            and not name.startswith("__")
            and any(_outline(vars(size.problem).get(name)) != _outline(value) for size in self.timed)
        )

    @contextmanager
    def at(self, size: Size) -> Iterator[Checklist]:
        self._reference.resize(size.problem, self._sizes(size.point), size.behaviour)
        try:
            yield size.checklist
        finally:
            self._back_to_largest()

    def fresh(self) -> list[Size]:
        """Random sizes, smallest first. One at which PyTorch itself fails is left out."""
        found = []
        for point in points.fresh_points(self.ranges, [size.point for size in self.fixed], secrets.SystemRandom()):
            with suppress(InputError):
                found.append(self._size(point))
        return [size for size in found if all(map(int.__le__, size.shared_bytes, self.shared_bytes))]

    def _sizes(self, point: Point) -> dict[str, str]:
        return self._main_sizes | {name: str(value) for name, value in point.items()}

    def _back_to_largest(self) -> None:
        self._reference.resize(self.largest.problem, self._main_sizes, self.largest.behaviour)

    def _run_problem(self, point: Point) -> ModuleType:
        problem = loading.run_problem(self._folder, self._sizes(point))
        loading.seed_everything(secrets.randbits(62))  # the file may have set a seed
        for name, value in vars(self.largest.problem).items():  # or dozens of copies of what it loads would stay
            if not name.startswith("__") and _same_tensors(vars(problem).get(name), value):
                vars(problem)[name] = value
        return problem

    def _size(self, point: Point) -> Size:
        reference = self._reference
        try:
            with _failing_at(point):
                reference.resize(problem := self._run_problem(point), self._sizes(point))
                return Size(point, problem, reference.behaviour, self._checklist(), self._shared_bytes(reference))
        finally:
            self._back_to_largest()

    def _checklist(self) -> Checklist:
        def make() -> Checklist:
            return Checklist(self._reference, "", self._spec.precision, self._spec.max_error, self.largest.checklist)

        for _ in range(_DRAWS - 1):
            with suppress(InputError):
                return make()
        return make()

    def _refuse_if_the_model_changes(self, name: str, value: int) -> None:
        """The model that the file builds at that size must be the one that it builds at the largest."""
        point, ours = self.largest.point | {name: value}, self._reference
        theirs = open_reference(self._folder, self._sizes(point), ours.backend, self._spec.backward)
        for key in dict.fromkeys([*ours.weights, *theirs.weights]):
            here, there = (tuple(side.weights[key].shape) if key in side.weights else None for side in (theirs, ours))
            if here != there:
                raise _ModelChangesError(
                    f"the range of {name} changes the model's weights: {key} is {here or 'missing'} at {name}={value} "
                    f"and {there or 'missing'} at {name}={self.largest.point[name]}. One model must serve every size, "
                    f"so give the weights a size of their own, or search one size with --set"
                )
        draw = forward_only(theirs.draw()) if self._spec.backward else theirs.draw()
        wanted = [result.clone() for result in theirs.eager(Draw(draw.inputs, ours.weights))]
        try:
            ours.resize(theirs.problem, theirs.sizes, theirs.behaviour)
            same = _same_results(ours.eager(draw), wanted, self.largest.checklist)
        except torch.OutOfMemoryError:
            raise
        except REFERENCE_ERRORS:
            same = False
        finally:
            self._back_to_largest()
        if not same:
            given = [_outline(side.problem.get_init_inputs()) for side in (ours, theirs)]
            how = "reads it from the file" if given[0] == given[1] else "gets it from get_init_inputs()"
            raise _ModelChangesError(
                f"the range of {name} changes the model, which {how}: built for {self.largest.label}, it is wrong at "
                f"{describe(point)}. One model must serve every size, so have forward take it from its inputs' shapes"
            )

    def _refuse_if_unused(self, name: str, low: int) -> None:
        drawn = []
        for problem in (self.largest.problem, self._run_problem(self.largest.point | {name: low})):
            loading.seed_everything(0)
            drawn.append(loading.draw_inputs(problem, self._reference.backend.device))
        loading.seed_everything(secrets.randbits(62))
        if _same_values(*drawn):
            raise InputError(f"{name} has a range, but nothing that get_inputs() returns depends on it")


class _ModelChangesError(InputError):
    pass


@contextmanager
def _failing_at(point: Point) -> Iterator[None]:
    advice = "Every size in a range must work"
    try:
        yield
    except (_ModelChangesError, torch.OutOfMemoryError):
        raise
    except InputError as error:
        raise InputError(f"at {describe(point)}: {error}. {advice}") from error
    except (Exception, SystemExit) as error:
        cause = loading.explain(error, PROBLEM_FILE)
        raise InputError(f"the problem fails at {describe(point)}: {cause}\n{advice}") from error


def _outline(value: Any) -> list[object]:
    """Its plain values and its tensors' shapes and types."""
    return [
        (leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) else leaf if isinstance(leaf, _PLAIN) else None
        for leaf in tree_leaves(value)
    ]


def _same_values(one: Any, other: Any) -> bool:
    pairs = zip(tensors.tensors_in(one), tensors.tensors_in(other), strict=True)
    return _outline(one) == _outline(other) and all(tensors.same_bytes(*pair) for pair in pairs)


def _same_tensors(one: Any, other: Any) -> bool:
    """Whether both are the same dense tensors, in any nest, or modules with the same state."""
    if isinstance(one, torch.nn.Module) and isinstance(other, torch.nn.Module):
        one, other = ([repr(module), module.state_dict()] for module in (one, other))
    held = tensors.tensors_in([one, other])
    dense = all(tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized) for tensor in held)
    known = all(leaf is None or isinstance(leaf, _PLAIN) for leaf in tree_leaves([one, other]))
    return bool(held) and dense and known and _same_values(one, other)


def _same_results(got: list[torch.Tensor], wanted: list[torch.Tensor], main: Checklist) -> bool:
    """Atomic additions come in any order, so two runs may differ by rounding."""
    if [one.shape for one in got] != [one.shape for one in wanted]:
        return False
    return all(
        tensors.same_bytes(one, other) or compare.measure(one, other).within(compare.floor(main.tolerance.grade))
        for one, other in zip(got, wanted, strict=True)
    )
