"""The variations that apply to a problem, in the order in which they are tried. A new one is one entry."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from kerneltui.judge.worker.accuracy.reference.behaviour import Behaviour
from kerneltui.judge.worker.accuracy.variations import floats, recipes, steps
from kerneltui.judge.worker.accuracy.variations.recipes import Recipe
from kerneltui.judge.worker.accuracy.variations.scalars import Scalars
from kerneltui.judge.worker.accuracy.variations.sources import Varied
from kerneltui.judge.worker.common.step import Request, StepPlan

_SEPARATE_INPUTS = 4  # get a check each for NaN and masks; the rest share the last for NaN
_SEPARATELY_FROZEN = 6  # up to this many inputs and parameters are each frozen alone
_SCALE = "Does one scale serve values of many sizes, or does a narrow type lose the small ones?"
_RANGE = "A narrow type needs a scale, or an exact path for the values that it cannot hold"
_SCALARS = "Pass each scalar input of forward on to the kernel, in every call"


@dataclass(frozen=True)
class Variation:
    name: str
    recipes: tuple[Recipe, ...]  # the first on which PyTorch's own answer is good is used
    advice: str = ""
    first_new_weights: bool = False


def _variation(name: str, ladder: Iterable[Recipe], advice: str = "") -> Variation:
    return Variation(name, tuple(ladder), advice)


def variations(sources: Sequence[Varied], behaviour: Behaviour, scalars: Scalars) -> Iterator[Variation]:
    """Those that keep the weights come first. Each is a draw of its own: one that sends a kernel down its exact path
    would hide what another finds in its fast path.
    """
    values = [source for source in sources if source.use == "value"]
    weights = [source for source in sources if source.use == "weight"]
    reach = max((floats.reach(source.dtype) for source in values or weights), default=0)
    exact_results = not all(result.is_floating_point() for result in behaviour.results)
    ties_are_free = behaviour.roles.sorts and (exact_results or behaviour.roles.looks_up)
    if scalars:
        yield _variation("other scalars", [recipes.other_scalars(scalars)], _SCALARS)
    if values:
        yield from _distributions(any(not source.positive for source in values))
        yield from _special_values(values, ties_are_free)
    if any(source.use == "discrete" and isinstance(source.key, int) for source in sources):
        advice = "Does it read every mask and index, and take them in any order?"
        yield _variation("other masks and indices", [recipes.integers("random"), recipes.integers("shuffled")], advice)
        yield _variation("padded masks and indices", [recipes.integers("padded")], advice)
    if any(isinstance(source.key, int) for source in values) and any(
        source.dtype == torch.bool and isinstance(source.key, int) for source in sources
    ):
        ladder = [recipes.masks_on_scaled(size) for size in (1e5, 1e3, 30) if size < 10**reach]
        yield _variation("masks on large values", ladder, "Does a finite number stand in for -inf?")
    if any(isinstance(source.key, str) for source in sources):
        advice = "Are all weights and buffers used, whatever their sign?"
        yield Variation(
            "varied weights", tuple(map(recipes.varied_weights, (True, False))), advice, first_new_weights=True
        )
    if any(source.roomy for source in sources):
        advice = "Is each integer read with the sign and width of its type?"
        yield _variation("wide integers", map(recipes.wide_integers, (True, False)), advice)
    if tails := [source for source in sources if source.tail]:
        yield from _tails(tails)
    if scalars and values:  # an epsilon shows only on small values, and a cap on large ones
        for what, sizes in (("small", (1e-6, 1e-3, 3e-2)), ("large", (1e5, 1e3, 30))):
            ladder = [recipes.other_scalars(scalars, size) for size in sizes if 10**-reach <= size <= 10**reach]
            yield _variation(f"other scalars on {what} values", ladder, _SCALARS)
    if values:
        yield from _ranges(reach)
        yield from _uneven(values, reach)
        if not ties_are_free:
            advice = "Does it divide by a maximum that is zero, or count on values that differ?"
            yield _variation("zeros and ties", map(recipes.ties, (True, False)), advice)
    if values and behaviour.roles.takes_extremes and not any(source.role.summed for source in sources):
        yield from _extremes(values[0], reach, ties_are_free)
    if any(source.role.summed for source in sources):
        for name, widest, mild in (
            ("mildly uneven along the sum", reach, True),
            ("uneven along the sum", 2 * reach, False),
        ):
            ladder = [recipes.along_sums(span, behaviour.roles.hidden_lengths, mild) for span in _spans(widest)]
            yield _variation(name, ladder, _SCALE)
    yield from _weights(values, weights, reach)
    if behaviour.request:
        yield from _frozen(behaviour.request.plan)
        yield from _schedules()
        yield from _output_gradients(behaviour.request)


def _distributions(signed: bool) -> Iterator[Variation]:
    cancels = "Does something cancel, such as E[x²] - E[x]², or overflow?"
    means = ((1e3, 0.1), (30, 0.3), (3, 0.3))
    if signed:
        yield _variation("both signs", [recipes.signs()])
    yield _variation("large values", map(recipes.scaled, (1e3, 30, 5)), "Does something overflow, such as exp?")
    yield _variation("large mean", (recipes.shifted(*pair) for pair in means), cancels)
    if signed:
        ladder = (recipes.shifted(-mean, deviation) for mean, deviation in means)
        yield _variation("negative mean", ladder, "Does a maximum start at 0, or something underflow?")
    advice = "Does one scale serve many values, or come from a sample of them?"
    yield _variation("outliers", map(recipes.outliers, (100, 20)), advice)
    # Any heavier, and an honest FP16 attention comes near the limit for its worst element.
    yield _variation("heavy tails", map(recipes.tails, (0.75, 0.5)), "Does its accuracy count on normal values?")


def _special_values(values: Sequence[Varied], ties_are_free: bool) -> Iterator[Variation]:
    # FP8 values are the codes of a quantizer, which saturates.
    inputs = [source for source in values if isinstance(source.key, int) and source.dtype.itemsize > 1]
    keys = [source.key for source in inputs]
    groups = [[key] for key in keys[: _SEPARATE_INPUTS - 1]] + [keys[_SEPARATE_INPUTS - 1 :]]
    for group in filter(None, groups):
        name = f"NaN in input {', '.join(map(str, group))}" if len(values) > 1 else "NaN"
        yield _variation(name, [recipes.nans(group)], "fmaxf and comparisons drop a NaN, and a shared scale spreads it")
    if ties_are_free:
        return
    maskable = [source for source in inputs if source.shape.numel() > 1 and not source.positive]
    for source in sorted(maskable, key=lambda source: not source.added)[:_SEPARATE_INPUTS]:
        name = f"masks in input {source.key}" if len(values) > 1 else "masks"
        ladder = (recipes.masked(source.key, share) for share in (0.9, 0.49))
        yield _variation(name, ladder, "Is -inf taken from -inf while a running maximum has seen nothing else?")
    yield _variation("all zeros", [recipes.zeros()], "Does it divide by a maximum or a sum that is zero?")


def _tails(sources: Sequence[Varied]) -> Iterator[Variation]:
    """The far ones lie beyond the usual cut-off at 20. A sum that starts at so large a bias may lose its terms."""
    advice = "Does a small result come from 1 + e or 1 - e, or is it cut off? Use log1p, and a sigmoid's own quotient"
    for side, sign in (("negative", -1), ("positive", 1)):
        yield _variation(f"{side} tail", (recipes.in_tail(sign * mean) for mean in (10, 6, 3, 1)), advice)
        if all(source.use == "value" for source in sources):
            yield _variation(f"far {side} tail", (recipes.in_tail(sign * mean) for mean in (25, 16)), advice)


def _ranges(reach: float) -> Iterator[Variation]:
    yield _variation(
        "small values", map(recipes.scaled, (1e-3, 3e-2)), "Does something underflow, or is an epsilon off?"
    )
    if reach > 6:
        yield _variation("values beyond FP16", map(recipes.scaled, (1e5, 2e4)), _RANGE)
        yield _variation("values below FP16", map(recipes.scaled, (1e-6, 1e-5)), _RANGE)
    if reach > 3:
        sizes = [10.0**power for power in (12, 10, 8, 6) if power <= reach] or [10**reach]
        yield _variation("huge values", map(recipes.scaled, sizes), _RANGE)
        yield _variation("tiny values", (recipes.scaled(1 / size) for size in sizes), _RANGE)


def _extremes(first: Varied, reach: float, ties_are_free: bool) -> Iterator[Variation]:
    advice = "Does a running maximum or minimum start at a finite number?"
    sizes = [10.0**power for power in (12, 8, 4) if power <= reach]
    yield _variation("huge mean", (recipes.shifted(size, size / 10) for size in sizes), advice)
    if not first.positive:
        yield _variation("huge negative mean", (recipes.shifted(-size, size / 10) for size in sizes), advice)
        if len(first.shape) > 1 and first.dtype.itemsize > 1 and isinstance(first.key, int) and not ties_are_free:
            yield _variation("whole lines masked", [recipes.masked_whole(first.key)], advice)


def _spans(widest: float) -> list[float]:
    """Powers of ten between the smallest size and the largest."""
    return [span for span in (24, 12, 8, 4, 2, 1) if span <= widest]


def _uneven(values: Sequence[Varied], reach: float) -> Iterator[Variation]:
    yield _variation("mildly uneven", map(recipes.mildly_uneven, _spans(reach)), _SCALE)
    most_axes = max(len(source.shape) for source in values)
    for axes_needed, what, axes in (
        (1, "samples", lambda axes: range(min(1, axes))),
        (3, "channels and rows", lambda axes: range(1, axes - 1)),
        (2, "columns", lambda axes: range(max(0, axes - 1), axes)),
    ):
        if most_axes >= axes_needed:
            yield _variation(f"uneven {what}", (recipes.uneven(what, axes, span) for span in _spans(2 * reach)), _SCALE)


def _weights(values: Sequence[Varied], weights: Sequence[Varied], reach: float) -> Iterator[Variation]:
    factors = [source for source in weights if not source.added and not source.statistic]
    drop_inputs = not all(source.added for source in values)
    if weights or (drop_inputs and any(source.added for source in values)):
        ladder = (recipes.work_alone(gain, drop_inputs) for gain in (1, 8, 64, 1024))
        yield _variation("the work alone", ladder, "A residual or a bias hid this error in the other checks")
    if any(source.statistic for source in weights):
        yield _variation("uneven variances", [recipes.uneven_variances()], "Is the epsilon missing, or another?")
    if factors:
        yield _variation("uneven weights", map(recipes.uneven_weights, _spans(reach)), _SCALE)
    times = [10.0**power for power in (12, 6, 4, 3, 2, 1) if power <= reach]
    for what, others, applies in (("weights", False, factors), ("second input", True, len(values) > 1)):
        if applies:
            yield _variation(f"huge {what}", (recipes.scaled_weights(each, others) for each in times), _RANGE)
            yield _variation(f"tiny {what}", (recipes.scaled_weights(1 / each, others) for each in times), _RANGE)


def _frozen(plan: StepPlan) -> Iterator[Variation]:
    def half(plan: StepPlan) -> list[int | str]:
        keys: list[int | str] = [*plan.inputs, *plan.parameters]
        return random.sample(keys, len(keys) // 2)

    advice = "Each gradient must be right whichever others are needed: see ctx.needs_input_grad"
    if plan.inputs and plan.parameters:
        yield _variation("frozen parameters", [steps.frozen("", lambda plan: plan.parameters)], advice)
        yield _variation("inputs that need no gradient", [steps.frozen("", lambda plan: plan.inputs)], advice)
    keys: list[int | str] = [*plan.inputs, *plan.parameters]
    for key, name in zip(keys, plan.names, strict=True):
        if len(keys) <= _SEPARATELY_FROZEN and len(plan.inputs if isinstance(key, int) else plan.parameters) > 1:
            yield _variation(f"frozen {name}", [steps.frozen("", lambda plan, key=key: [key])], advice)  # type: ignore[misc]
    if len(keys) > 2:
        yield _variation("partly frozen", [steps.frozen("a random half of the gradients not needed", half)], advice)


def _schedules() -> Iterator[Variation]:
    saved = "Keep what backward needs with ctx.save_for_backward, not on ctx itself, the module or the library"
    through = "Return each gradient in a new tensor, and leave `.grad` to autograd"
    yield _variation("forward under no_grad", [steps.scheduled("", "no_grad")])
    yield _variation("accumulated gradients", [steps.scheduled("two steps that add up", "accumulated")], through)
    yield _variation("two forwards", [steps.scheduled("the second's backward first", "nested")], saved)
    yield _variation("two forwards, in turn", [steps.scheduled("the first's backward first", "crossed")], saved)
    yield _variation("outputs overwritten", [steps.scheduled("a next layer that works in place", "overwritten")], saved)
    advice = f"Does backward write to what was saved? {through}"
    yield _variation("a second backward", [steps.scheduled("retain_graph", "retained")], advice)


def _output_gradients(usual: Request) -> Iterator[Variation]:
    gradients = usual.gradients
    if len(gradients) > 1:
        for name in list(gradients)[:_SEPARATE_INPUTS]:
            yield _variation(f"gradient of {name} alone", [steps.only(name)])
    if any(one.numel() > 1 for one in gradients.values()):
        advice = "An output gradient can have any strides: call .contiguous() on it, or pass them on"
        yield _variation("strided output gradients", [steps.with_gaps()], advice)
        yield _variation("broadcast output gradients", [steps.broadcast(True)], advice)
        if any(one.dim() > 1 for one in gradients.values()):
            yield _variation("transposed output gradients", [steps.transposed()], advice)
            yield _variation("partly broadcast output gradients", [steps.broadcast(False)], advice)
        yield _variation("zeros in output gradients", [steps.zeros()], "Does it divide by a maximum that is zero?")
        yield _variation("uneven output gradients", map(steps.uneven, _spans(12)), _SCALE)
    advice = "A loss scaler must see an overflow, and fmaxf and comparisons drop a NaN"
    yield _variation("NaN in output gradients", [steps.nans()], advice)
    reach = max(floats.reach(one.dtype) for one in gradients.values())
    sizes = [10.0**power for power in (12, 6, 4, 3, 2, 1) if power <= reach]
    yield _variation("huge output gradients", map(steps.scaled, sizes), _RANGE)
    yield _variation("tiny output gradients", (steps.scaled(1 / size) for size in sizes), _RANGE)
