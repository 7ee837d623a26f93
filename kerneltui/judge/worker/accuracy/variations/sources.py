"""The tensors that a user can change, each with what the judge knows of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from kerneltui.judge.worker.accuracy.reference import flows
from kerneltui.judge.worker.accuracy.reference.domain import SMALL_INTEGERS, Domain
from kerneltui.judge.worker.accuracy.reference.model import Draw, Reference
from kerneltui.judge.worker.accuracy.reference.roles import Key, Role
from kerneltui.judge.worker.accuracy.reference.training import forward_only
from kerneltui.judge.worker.common.faults import REFERENCE_ERRORS
from kerneltui.judge.worker.common.step import forward_inputs
from kerneltui.judge.worker.common.tensors import map_tensors, restrided, tensors_in, typical_size

Use = Literal["value", "weight", "discrete"]
Change = Callable[["Varied", torch.Tensor], torch.Tensor | None]
"""New values for a tensor, in any floating type, or None to keep it. It must not change the tensor."""


@dataclass(frozen=True, kw_only=True)
class Varied:
    """One input or weight, as a source of variation."""

    key: Key
    use: Use  # a value is a floating input, or a table that tokens are looked up in
    dtype: torch.dtype
    shape: torch.Size
    role: Role
    first: bool = False  # among the values
    positive: bool = False  # the reference takes no negative values here
    tail: bool = False  # its mean moves a function such as softplus into its tail
    roomy: bool = False  # a small integer that may take any value, and whose own hide its sign or width

    @property
    def added(self) -> bool:
        """Whether it is only ever added, as a bias or a residual is."""
        return self.role.uses == {"added"}

    @property
    def statistic(self) -> bool:
        return str(self.key).endswith("running_var")


def find_sources(reference: Reference) -> list[Varied]:
    """The inputs, parameters and buffers, but for floating tensors whose range the reference restricts."""
    draw, model = reference.draw(), reference.model
    parameters = dict(model.named_parameters())
    given: dict[Key, torch.Tensor] = dict(enumerate(tensors_in(forward_inputs(draw.inputs))))
    given.update(reference.weights.items())
    sources: list[Varied] = []
    for key, tensor in given.items():
        if not tensor.numel():
            continue
        is_mask = isinstance(key, str) and key not in parameters and not tensor.is_complex() and _two_valued(tensor)
        is_value = isinstance(key, int) or key in reference.tables
        use: Use = (
            "discrete"
            if is_mask or not (tensor.is_floating_point() or tensor.is_complex())
            else "value"
            if is_value
            else "weight"
        )
        first = use == "value" and not any(source.first for source in sources)
        role = reference.behaviour.roles.of.get(key, Role())
        source = Varied(key=key, use=use, dtype=tensor.dtype, shape=tensor.shape, role=role, first=first)
        sources.append(replace(source, positive=source.statistic))
    sources = _within_domains(reference, sources, draw, given)
    tails, roomy = _steering_tails(reference, sources, draw), _roomy(reference, sources, draw, given)
    return [replace(source, tail=source.key in tails, roomy=source.key in roomy) for source in sources]


def changed(reference: Reference, sources: Sequence[Varied], draw: Draw, change: Change) -> Draw:
    """The draw with new values, each in its tensor's own type and strides."""
    by_key = {source.key: source for source in sources}

    def apply(key: Key, tensor: torch.Tensor) -> torch.Tensor:
        if key in by_key and tensor.is_complex():
            parts = [part.contiguous() for part in torch.view_as_real(tensor.resolve_conj()).unbind(-1)]
            new = [apply(key, part) for part in parts]
            return tensor if new[0] is parts[0] else restrided(torch.complex(*new), tensor)
        if key not in by_key or not tensor.numel() or (values := change(by_key[key], tensor)) is None:
            return tensor
        if by_key[key].positive:
            values = values.abs()
        if values.dtype != tensor.dtype and tensor.is_floating_point() and by_key[key].use != "discrete":
            largest = min(torch.finfo(tensor.dtype).max, torch.finfo(values.dtype).max)
            infinite = values.isinf() & (tensor.element_size() > 1)
            values = torch.where(infinite, values, values.clamp(-largest, largest))
        return restrided(values, tensor)

    places = iter(range(len(tensors_in(draw.inputs))))
    inputs = map_tensors(lambda tensor: apply(next(places), tensor), draw.inputs)
    weights = {name: apply(name, weight) for name, weight in reference.weights.items()}
    return Draw(inputs, {name: weight for name, weight in weights.items() if weight is not reference.weights[name]})


def runs_without_nan(reference: Reference, draw: Draw) -> bool:
    try:
        with Domain():
            results = reference.eager(draw)
    except torch.OutOfMemoryError:
        raise
    except REFERENCE_ERRORS:
        return False
    return not any(result.isnan().any() for result in results)


def _within_domains(
    reference: Reference, sources: list[Varied], draw: Draw, given: Mapping[Key, torch.Tensor]
) -> list[Varied]:
    """Where values of both signs give NaN, as in a logarithm, finds the tensors that are to blame."""

    def survives(tried: list[Varied]) -> bool:
        def normal(source: Varied, tensor: torch.Tensor) -> torch.Tensor:
            values = torch.randn(tensor.shape, device=tensor.device) * (typical_size(tensor) or 1.0)
            return values if tensor.numel() > 16 else -values.abs()

        return runs_without_nan(reference, changed(reference, tried, draw, normal))

    floating = [source for source in sources if source.use != "discrete" and not source.statistic]
    if survives(floating):
        return sources
    kept = {source.key: source for source in sources}
    for source in floating:
        if not survives([source]):
            kept[source.key] = replace(source, positive=True)
            if given[source.key].float().min() < 0 or not survives([kept[source.key]]):
                del kept[source.key]
    if not any(source.use == "value" for source in kept.values()):  # then the recipes that fit its range must do
        kept |= {source.key: source for source in sources if source.use == "value"}
    return list(kept.values())


def _steering_tails(reference: Reference, sources: Sequence[Varied], draw: Draw) -> set[Key]:
    """None in float64, where no wider answer tells whether PyTorch's own tail is good."""
    if reference.is_block or not reference.behaviour.roles.names & flows.WITH_TAILS:
        return set()
    free = [source for source in sources if source.dtype in (torch.float32, torch.bfloat16, torch.float16)]
    values = [source.key for source in free if source.use == "value"]
    biases = [source.key for source in free if source.use == "weight" and source.added]
    return _follow(reference, draw, lambda given: flows.Tails(given, values, biases))


def _roomy(reference: Reference, sources: Sequence[Varied], draw: Draw, given: Mapping[Key, torch.Tensor]) -> set[Key]:
    keys = [source.key for source in sources if source.dtype in SMALL_INTEGERS and _hides_its_type(given[source.key])]
    return _follow(reference, draw, lambda given: flows.Quantities(given, keys)) if keys else set()


def _follow(reference: Reference, draw: Draw, make: Callable[[Mapping[Key, torch.Tensor]], flows.Flow]) -> set[Key]:
    inputs = reference.safe_copy((forward_only(draw) if reference.behaviour.request else draw).inputs)
    model = reference.with_weights({})
    given: dict[Key, torch.Tensor] = dict(enumerate(tensors_in(forward_inputs(inputs))))
    given.update(reference.weights.items())
    with make(given) as flow:
        model(*inputs)
    return set(flow.found)


def _hides_its_type(tensor: torch.Tensor) -> bool:
    """Whether the other signedness, or a byte, holds all its values too. Zeros and ones are a mask."""
    low, high = (int(end) for end in tensor.int().aminmax())
    if low < 0:
        return tensor.element_size() > 1 and low >= -128 and high <= 127
    return 1 < high < 2 ** (8 * tensor.element_size() - 1)


def _two_valued(tensor: torch.Tensor) -> bool:
    values = tensor.double()
    low, high = values.min(), values.max()
    return bool(low != high and len(values.flatten()) > 2 and ((values == low) | (values == high)).all())
