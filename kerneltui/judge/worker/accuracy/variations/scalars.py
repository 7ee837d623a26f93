"""Other values for the Python numbers among forward's inputs, where they set no shape and select no code."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from kerneltui.judge.worker.accuracy.reference.domain import Domain, OutOfDomainError
from kerneltui.judge.worker.accuracy.reference.model import Draw, Reference
from kerneltui.judge.worker.accuracy.reference.operations import Operation
from kerneltui.judge.worker.accuracy.reference.training import forward_only
from kerneltui.judge.worker.common.step import forward_inputs
from kerneltui.judge.worker.common.tensors import same_bytes, tensors_in

Scalars = Mapping[int, float]
"""New values, by their place among the leaves of the inputs."""

_MOST = 16  # each costs a call or two of the reference
_SELECT_CODE = ("exponent", "ord", "p", "dropout_p")  # a square is no call of pow
_TAKE_INTEGERS = ("add", "sub", "rsub", "mul", "div", "clamp", "clamp_min", "clamp_max", "hardtanh", "masked_fill")
_BOUNDS = (("min", "max"), ("min_val", "max_val"))


@dataclass(frozen=True)
class _Layout:
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype


def with_scalars(inputs: list[Any], scalars: Scalars) -> list[Any]:
    if not scalars:
        return inputs
    leaves, form = tree_flatten(inputs)
    return list(tree_unflatten([scalars.get(place, leaf) for place, leaf in enumerate(leaves)], form))


def other_scalars(reference: Reference, draw: Draw) -> Scalars:
    """Values at which the reference runs the same operations on the same shapes, with other operands."""
    leaves = tree_leaves(forward_inputs(draw.inputs))
    numbers = {place: leaf for place, leaf in enumerate(leaves) if type(leaf) in (int, float) and math.isfinite(leaf)}
    if not numbers:
        return {}
    draw = forward_only(draw) if reference.behaviour.request else draw
    found: dict[int, float] = {}
    if not (own := _run(reference, draw, found, None)):
        return found
    sizes, again = own.sizes(), dict(enumerate(tree_leaves(reference.draw().inputs)))
    for turn, (place, number) in enumerate(list(numbers.items())[:_MOST]):
        if again.get(place) != number or (isinstance(number, int) and number in sizes):
            continue  # get_inputs() varies it already, or a kernel may take it for that size
        for other in _others(number, turn):
            if (run := _run(reference, draw, found | {place: other}, own)) and run.shows(number, own):
                found[place], own = other, run
                break
    return found


def _others(number: float, turn: int) -> Iterator[float]:
    """Of the same sign. Each turn has its own factors, so that two changes do not cancel."""
    if isinstance(number, int):
        step = max(1, abs(number) // 4) + turn
        yield from (other for other in (number + step, number - step) if other * number > 0 or not number)
        return
    for factor in (0.55 + 0.1 * (turn % 4), 1.25 + 0.2 * (turn % 4)):
        fraction, exponent = math.frexp(factor * (number or 0.5))
        yield math.ldexp(round(32 * fraction) / 32, min(exponent, 1023))  # a 16-bit type holds it exactly


class _Run(Domain):
    """Records a call. With `like`, it stops before the first operation that differs by more than an operand."""

    def __init__(self, like: "_Run | None") -> None:
        super().__init__(no_overflow=like is not None)
        self._expected = iter(like.steps) if like else None
        self.steps: list[Operation] = []
        self.results: list[torch.Tensor] = []

    def before(self, operation: Operation) -> None:
        step = Operation(operation.name, tree_map_only(torch.Tensor, _layout, operation.arguments))
        if self._expected and not _only_operands_differ(step, next(self._expected, None), operation):
            raise OutOfDomainError("a scalar sets a shape or selects code")
        self.steps.append(step)
        super().before(operation)

    def sizes(self) -> set[int]:
        layouts = [leaf for step in self.steps for leaf in tree_leaves(step.arguments) if isinstance(leaf, _Layout)]
        return {size for layout in layouts for size in (*layout.shape, layout.shape.numel())}

    def shows(self, changed: float, before: "_Run") -> bool:
        """Whether the number is used. A float may enter through `torch.tensor`, where no operation sees it."""
        if repr(self.steps) != repr(before.steps):
            return True
        return isinstance(changed, float) and not all(map(same_bytes, self.results, before.results))

    def outline(self) -> list[object]:
        return [len(self.steps), *((result.shape, bool(result.isnan().any())) for result in self.results)]


def _run(reference: Reference, draw: Draw, scalars: Scalars, like: _Run | None) -> _Run | None:
    try:
        with _Run(like) as run:
            results = reference.eager(Draw(with_scalars(draw.inputs, scalars)))
    except torch.OutOfMemoryError:
        raise
    except Exception:  # forward is the user's code, which may refuse a number in any way
        return None
    run.results = results
    return run if like is None or run.outline() == like.outline() else None


def _only_operands_differ(step: Operation, own: Operation | None, operation: Operation) -> bool:
    """PyTorch leaves out an argument that has its default value."""
    if own is None or own.name != step.name:
        return False
    given = step.arguments
    for low, high in ([given.get(name) for name in names] for names in _BOUNDS):
        if isinstance(low, int | float) and isinstance(high, int | float) and low >= high:
            return False
    floating = any(tensor.is_floating_point() for tensor in tensors_in(operation.arguments))
    operands = (int, float) if floating and step.name in _TAKE_INTEGERS else (float,)
    return all(
        name not in _SELECT_CODE and type(given.get(name, own.arguments.get(name))) in operands
        for name in given.keys() | own.arguments.keys()
        if repr(given.get(name)) != repr(own.arguments.get(name))
    )


def _layout(tensor: torch.Tensor) -> _Layout:
    if tensor.layout != torch.strided:
        return _Layout(tensor.shape, (), 0, tensor.dtype)
    return _Layout(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype)
