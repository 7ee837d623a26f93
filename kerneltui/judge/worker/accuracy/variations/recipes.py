"""Ways to change a draw. A recipe is called once for each tensor, with one seed for the whole draw."""

import math
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

import torch

from kerneltui.judge.worker.accuracy.case import Kind
from kerneltui.judge.worker.accuracy.reference.roles import Key
from kerneltui.judge.worker.accuracy.variations import discrete, floats
from kerneltui.judge.worker.accuracy.variations.scalars import Scalars
from kerneltui.judge.worker.accuracy.variations.sources import Varied
from kerneltui.judge.worker.common.step import Batch, Request

Tensor = torch.Tensor
StepChange = Callable[[Request, Callable[[], Batch]], Request]
"""Another request for a training step. The function draws a second batch."""
_OTHER, _PLAIN, _UNEVEN = Kind(), Kind(plain=True), Kind(uneven=True, alike=True)


@dataclass(frozen=True)
class Recipe:
    description: str  # follows "with"
    change: Callable[[Varied, Tensor, int], Tensor | None]
    kind: Kind = _OTHER
    bare: bool = False  # biases are zero, so that nothing hides behind them
    must_expose: bool = False  # it is of use only if the products make up most of the output
    must_be_accurate: bool = False  # it is of use only if PyTorch is as accurate as on ordinary values
    no_overflow: bool = False  # it is of use only if no integer wraps
    scalars: Scalars = field(default_factory=dict)
    step: StepChange | None = None


def _usual(tensor: Tensor) -> Tensor:
    return floats.normal(tensor, 0, floats.size_of(tensor))


def _values(make: Callable[[Tensor], Tensor]) -> Callable[[Varied, Tensor, int], Tensor | None]:
    return lambda source, tensor, seed: make(tensor) if source.use == "value" else None


def signs() -> Recipe:
    return Recipe("", _values(_usual), _PLAIN)


def scaled(size: float) -> Recipe:
    change = _values(lambda tensor: floats.normal(tensor, 0, floats.within_reach(size, tensor.dtype)))
    return Recipe(f"deviation {size:g}", change, Kind(alike=size < 1), bare=size < 1)


def shifted(mean: float, deviation: float) -> Recipe:
    change = _values(lambda tensor: floats.normal(tensor, mean, deviation))
    return Recipe(f"mean {mean:g}, deviation {deviation:g}", change, Kind(alike=True))


def in_tail(mean: float) -> Recipe:
    def change(source: Varied, tensor: Tensor, seed: int) -> Tensor | None:
        return floats.normal(tensor, mean, min(1.0, abs(mean) / 10)) if source.tail else None

    return Recipe(f"a mean of {mean:g} before the activation", change, Kind(alike=True), must_be_accurate=True)


def outliers(times: float) -> Recipe:
    change = _values(lambda tensor: floats.with_outliers(_usual(tensor), times * floats.size_of(tensor)))
    return Recipe(f"a few values {times:g} times the size of the rest", change)


def tails(weight: float, offset: float = 0.0) -> Recipe:
    def make(tensor: Tensor) -> Tensor:
        size = floats.size_of(tensor)
        values = floats.heavy_tailed(tensor, weight, size)
        return values.add_(offset * size) if offset else values

    return Recipe(
        f"values that are sinh({weight:g} z){f' + {offset:g}' if offset else ''} for a normal z", _values(make)
    )


def unit_normal() -> Recipe:
    return Recipe("normal values", _values(lambda tensor: floats.normal(tensor, 0, max(1.0, floats.size_of(tensor)))))


def zeros() -> Recipe:
    return Recipe("inputs of zeros", _values(lambda tensor: floats.normal(tensor, 0, 0)), Kind(alike=True))


def ties(zero_rows: bool) -> Recipe:
    def change(source: Varied, tensor: Tensor, seed: int) -> Tensor | None:
        if source.use == "value":
            return _usual(tensor) if source.positive else floats.flattened(tensor, zero_rows)
        return floats.pruned(tensor) if zero_rows and source.use == "weight" and not source.positive else None

    padding = "zero and constant samples, stretches of zeros, pruned weights and " if zero_rows else ""
    return Recipe(f"{padding}values that are cut off", change, Kind(alike=True))


def masked(key: Key, share: float) -> Recipe:
    def change(source: Varied, tensor: Tensor, seed: int) -> Tensor | None:
        return _usual(tensor).masked_fill_(floats.band(tensor, share), -math.inf) if source.key == key else None

    return Recipe(f"-inf in {share:.0%} of each line of input {key}", change)


def masked_whole(key: Key) -> Recipe:
    """A sample, and the same place in every sample, so that whole lines along each axis are masked."""

    def change(source: Varied, tensor: Tensor, seed: int) -> Tensor | None:
        if source.key != key:
            return None
        values = _usual(tensor)
        values[random.randrange(len(values))] = values[..., random.randrange(values.shape[-1])] = -math.inf
        return values

    return Recipe(f"-inf in whole lines of input {key}", change)


def nans(keys: Collection[Key]) -> Recipe:
    def change(source: Varied, tensor: Tensor, seed: int) -> Tensor | None:
        return floats.with_nans(_usual(tensor)) if source.key in keys else None

    return Recipe(f"a NaN in some samples of input {', '.join(map(str, keys))}", change, Kind(nan=True))


def integers(style: discrete.Style) -> Recipe:
    def change(source: Varied, tensor: Tensor, seed: int) -> Tensor | None:
        return discrete.redrawn(source, tensor, style) if source.use == "discrete" else None

    return Recipe(f"{style} masks and integers", change)


def wide_integers(whole: bool) -> Recipe:
    def change(source: Varied, tensor: Tensor, seed: int) -> Tensor | None:
        return discrete.widened(tensor, whole) if source.roomy else None

    return Recipe(
        f"integers over {'all' if whole else 'more'} of their type's range", change, Kind(alike=True), no_overflow=True
    )


def other_scalars(scalars: Scalars, size: float | None = None) -> Recipe:
    """On the problem's own values, or on values of that size."""
    values = scaled(size) if size else Recipe("", lambda source, tensor, seed: None)
    numbers = f"{', '.join(f'{number:g}' for number in scalars.values())} for the scalar inputs"
    description = " and ".join(filter(None, (numbers, values.description)))
    return replace(values, description=description, scalars=scalars, no_overflow=True)


def masks_on_scaled(size: float) -> Recipe:
    masks, values = integers("padded"), scaled(size)

    def change(source: Varied, tensor: Tensor, seed: int) -> Tensor | None:
        return (masks if source.use == "discrete" else values).change(source, tensor, seed)

    return Recipe(f"padded masks and {values.description}", change)


def spread(values: Tensor, axes: Collection[int], low: float, high: float, seed: int) -> Tensor:
    """The factors of all the axes together run from 10^low to 10^high."""
    axes = [axis for axis in axes if values.shape[axis] > 1]
    for axis in axes:
        factors = floats.powers(values.shape[axis], low / len(axes), high / len(axes), seed + axis)
        values.mul_(floats.along(values, axis, factors))
    return values


def _half_span(decades: float, dtype: torch.dtype) -> float:
    return min(decades / 2, floats.reach(dtype))


def _mild_span(decades: float, seed: int) -> float:
    """Another in each draw, so that no guard can be fitted to it."""
    return decades * random.Random(seed).uniform(0.4, 1)


def uneven(what: str, axes: Callable[[int], Collection[int]], decades: float) -> Recipe:
    """`axes` gives those of a tensor with so many axes."""

    def change(source: Varied, tensor: Tensor, seed: int) -> Tensor | None:
        half = _half_span(decades, tensor.dtype)
        return spread(_usual(tensor), axes(tensor.dim()), -half, half, seed) if source.use == "value" else None

    return Recipe(f"{what} whose sizes differ by up to 1e{decades:g}", change, _UNEVEN, bare=True)


def mildly_uneven(decades: float) -> Recipe:
    """The largest values stay ordinary, so a kernel that looks only at those stays on its fast path."""

    def change(source: Varied, tensor: Tensor, seed: int) -> Tensor | None:
        span = _mild_span(min(decades, floats.reach(tensor.dtype)), seed)
        return (
            spread(_usual(tensor), range(tensor.dim()), -0.9 * span, 0.1 * span, seed)
            if source.use == "value"
            else None
        )

    return Recipe(f"sizes that differ by up to 1e{decades:g} over all axes", change, _UNEVEN, bare=True)


def uneven_weights(decades: float) -> Recipe:
    def change(source: Varied, tensor: Tensor, seed: int) -> Tensor | None:
        if source.use != "weight" or source.statistic:
            return _usual(tensor) if source.use == "value" else None
        axes = [axis for axis in range(tensor.dim()) if axis not in source.role.summed and tensor.shape[axis] > 1]
        span = min(decades, floats.reach(tensor.dtype))
        return spread(floats.moved(tensor, True), axes[:1], -0.9 * span, 0.1 * span, seed)

    return Recipe(f"weights whose channels differ in size by up to 1e{decades:g}", change, _UNEVEN, bare=True)


def uneven_variances() -> Recipe:
    def change(source: Varied, tensor: Tensor, seed: int) -> Tensor | None:
        if source.statistic and tensor.dim() == 1:
            least = -min(8, floats.reach(tensor.dtype) + 2)
            return floats.powers(len(tensor), least, 1, seed).float().to(tensor.device)
        return _usual(tensor) if source.use == "value" else None

    return Recipe("running variances from 1e-8 to 10", change, Kind(uneven=True), bare=True)


def along_sums(decades: float, hidden_lengths: Collection[int], mild: bool) -> Recipe:
    """Where a given tensor meets a computed one, the factors go to the axes that could have made that one."""

    def change(source: Varied, tensor: Tensor, seed: int) -> Tensor | None:
        if source.use == "discrete" or source.statistic:
            return None
        values = _usual(tensor) if source.use == "value" else floats.working_copy(tensor)
        powers = dict(source.role.summed)
        free = [axis for axis, length in enumerate(tensor.shape) if length in hidden_lengths and axis not in powers]
        if free and (tensor.dim() > 1 if source.use == "weight" else not powers):
            powers[free[0] if source.use == "weight" or tensor.dim() > 3 else free[-1]] = 1
        half = (_mild_span(decades, seed) if mild else decades) / 2
        for axis, power in powers.items():
            factors = floats.powers(tensor.shape[axis], -half, half, seed)
            if mild:  # the first operand keeps its size, so a norm in between changes nothing
                factors /= factors.square().mean().sqrt()
            values.mul_(floats.along(values, axis, factors**power))
        return values

    sizes = f"sizes that differ by up to 1e{decades:g} along the summed axis, and the inverse in the other operand"
    return Recipe(sizes, change, _UNEVEN, bare=True)


def varied_weights(bold: bool) -> Recipe:
    def change(source: Varied, tensor: Tensor, seed: int) -> Tensor | None:
        if source.use == "discrete":
            return discrete.redrawn(source, tensor, "random") if bold and isinstance(source.key, str) else None
        if source.positive and source.use == "weight":
            return floats.working_copy(tensor).mul_(floats.normal(tensor, 0, 0).uniform_(0.5, 1.5))
        return _usual(tensor) if source.use == "value" else floats.moved(tensor, bold)

    return Recipe("", change, _PLAIN)


def scaled_weights(times: float, others: bool) -> Recipe:
    """With `others`, the inputs after the first stand in for weights."""

    def change(source: Varied, tensor: Tensor, seed: int) -> Tensor | None:
        if source.use == "discrete" or source.statistic:
            return None
        if source.use == "value" and (source.first or not others):
            return _usual(tensor)
        size = floats.size_of(tensor)
        values = _usual(tensor) if source.use == "value" else floats.working_copy(tensor)
        return values.mul_(floats.within_reach(size * times, tensor.dtype) / size)

    what = "the inputs after the first" if others else "weights"
    return Recipe(f"{what} {times:g} times their size", change, Kind(alike=times < 1), bare=True)


def work_alone(gain: float, drop_inputs: bool) -> Recipe:
    """With `drop_inputs`, those that are only added are zero too."""

    def change(source: Varied, tensor: Tensor, seed: int) -> Tensor | None:
        if source.use == "value":
            return floats.normal(tensor, 0, 0) if drop_inputs and source.added else _usual(tensor)
        if source.use == "discrete" or source.positive:
            return None
        if source.role.summed and tensor.dim() > 1:
            return floats.heavy_tailed(tensor, 0.5, gain * floats.size_of(tensor))  # as trained weights are
        return floats.moved(tensor, True).div_(min(1.0, floats.size_of(tensor)))  # a layer's scale may start tiny

    larger = f", and weights {gain:g} times their size" if gain > 1 else ""
    return Recipe(f"no bias or added input{larger}", change, _PLAIN, bare=True, must_expose=True)
