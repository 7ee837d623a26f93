"""Finds out what the reference's forward does besides returning, and refuses what no kernel could reproduce."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kerneltui.judge.worker.accuracy import compare
from kerneltui.judge.worker.accuracy.reference import narrow_types, precision
from kerneltui.judge.worker.accuracy.reference.roles import Key, Roles
from kerneltui.judge.worker.common import tensors
from kerneltui.judge.worker.common.step import Request, request_in
from kerneltui.judge.worker.common.tensors import OutputLayout
from kerneltui.judge.worker.common.watch import Watch
from kerneltui.records.errors import InputError
from kerneltui.runtime.outputs import as_expression
from kerneltui.runtime.weights import weights_of

_EMPTY = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty, torch.Tensor.new_empty_strided)
_IN_PARTS = "Give its values, indices or scales as tensors of their own, and join them in forward"
_AS_AN_INPUT = "Make that state an input, and return it or update it in place"


@dataclass(frozen=True, kw_only=True)
class Behaviour:
    results: list[torch.Tensor]  # on the meta device: the outputs, then the inputs that it updates in place
    layouts: list[OutputLayout]  # of the outputs
    updated: tuple[int, ...]  # those inputs
    leaves_unwritten: bool  # part of an output is whatever `torch.empty` gave
    work: dict[str, int]
    longest_sum: int
    roles: Roles
    narrow_types: tuple[torch.dtype, ...]  # at the places where a type is part of the function
    ends_in_sum: bool
    returns: str = ""  # as in Baseline
    request: Request | None = None  # of an ordinary training step, on the meta device


class Filled(TorchFunctionMode):
    """Memory that the reference's own code allocates starts with a known value."""

    def __init__(self, value: int) -> None:
        super().__init__()
        self._value, self.used = value, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _EMPTY:
            self.used = True
            result.fill_(self._value)
        return result


def observe(
    model: torch.nn.Module, inputs: list[Any], others: list[Any], device: torch.device, run: Callable[..., Any]
) -> Behaviour:
    """`inputs` and `others` are two draws, and stay as they are. `run` calls the model. Raises InputError.

    Of a training step, `others` asks for the forward pass alone.
    """
    weights = weights_of(model)
    for name, tensor in {
        **{f"input {place}": one for place, one in enumerate(tensors.tensors_in(inputs))},
        **weights,
    }.items():
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise InputError(f"{name} is not a dense tensor, and a kernel takes no other. {_IN_PARTS}")

    def call(given: list[Any], fill: int = 0) -> list[torch.Tensor]:
        with Filled(fill):
            return tensors.output_leaves(run(*tensors.map_tensors(tensors.strided_copy, given)), device)

    copies = tensors.map_tensors(tensors.strided_copy, inputs)
    given, versions = tensors.tensors_in(copies), [tensor._version for tensor in tensors.tensors_in(copies)]
    with Watch() as watch:
        outputs, names, returns = _first_call(model, run, copies, device)
    pairs = enumerate(zip(given, tensors.tensors_in(inputs), versions, strict=True))
    updated = tuple(
        place for place, (now, was, version) in pairs if now._version != version or not tensors.same_bytes(now, was)
    )
    if not outputs and not updated:
        raise InputError("the problem's forward returns no tensor")
    layouts = tensors.layouts_of(outputs, given, list(weights.values()), names)
    results = [torch.empty_like(result, device="meta") for result in (*outputs, *(given[place] for place in updated))]
    del copies, given, outputs

    state = dict(_state(model))
    with narrow_types.recorded() as types:
        roles, ends_in_sum, allocates = _trace(model, run, others, device)
    if changed := [name for name, now in _state(model) if now != state.get(name)]:
        raise InputError(
            f"the problem keeps state from call to call: it changes its own state in forward ({changed[0]}). "
            + _AS_AN_INPUT
        )
    del state

    if request_in(inputs):  # a gradient that cancels to noise differs from run to run
        inputs = others
    first = [output.clone() for output in call(inputs)]
    random_states = _random_states(device)
    if not _alike(first, call(inputs)):
        drew = not all(map(torch.equal, random_states, _random_states(device)))
        cause = "it draws random numbers in forward" if drew else f"it keeps state outside the model. {_AS_AN_INPUT}"
        raise InputError(f"the problem gives another output each time for the same input: {cause}")
    return Behaviour(
        results=results,
        layouts=layouts,
        updated=updated,
        leaves_unwritten=allocates
        and any(unwritten(*pair).any() for pair in zip(first, call(inputs, 101), strict=True)),
        work=dict(watch.work),
        longest_sum=watch.longest_sum,
        roles=roles,
        narrow_types=tuple(types),
        ends_in_sum=ends_in_sum,
        returns=returns,
    )


def _first_call(
    model: torch.nn.Module, run: Callable[..., Any], inputs: list[Any], device: torch.device
) -> tuple[list[torch.Tensor], list[str], str]:
    """The outputs, their names, and the expression that puts them together where they have names."""
    seen: list[Any] = []  # a step flattens what forward returns
    with model.register_forward_hook(lambda *call: seen.append(call[-1])) if request_in(inputs) else nullcontext():
        result = run(*inputs)
    outputs, returned = tensors.output_leaves(result, device), seen[0] if seen else result
    names = tensors.output_names(returned)
    places = (f"outputs[{place}]" for place in range(len(names)))
    return outputs, names, as_expression(returned, places) if any(names) else ""


def unwritten(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Where two outputs, from memory that was filled differently, differ by more than an order of adding explains."""
    one, other = (side if side.is_complex() else side.double() for side in (one, other))
    return ~torch.isclose(one, other, rtol=0.05, atol=0.05 * min(1.0, tensors.typical_size(one)), equal_nan=True)


def _trace(
    model: torch.nn.Module, run: Callable[..., Any], inputs: list[Any], device: torch.device
) -> tuple[Roles, bool, bool]:
    """The roles, whether an output is a sum, and whether forward allocates. A mode turns fused layers off."""
    copies = tensors.map_tensors(tensors.strided_copy, inputs)
    given: dict[Key, torch.Tensor] = {**dict(enumerate(tensors.tensors_in(copies))), **weights_of(model)}  # type: ignore[dict-item]
    roles, filled = Roles(given), Filled(0)
    with filled, roles:
        result = run(*copies)
    return roles, any(map(roles.is_sum, tensors.output_leaves(result, device))), filled.used


def _state(model: torch.nn.Module) -> Iterator[tuple[str, object]]:
    """Every plain value that the model holds. A tensor stands for itself by the sum of its bytes and its ends."""
    for path, module in model.named_modules(prefix="self"):
        held = {
            name: value for name, value in vars(module).items() if name not in ("_modules", "_parameters", "_buffers")
        }
        for name, value in (held | module._parameters | module._buffers).items():
            leaves = tree_leaves(value)
            plain = [leaf for leaf in leaves if isinstance(leaf, int | float | str)]
            yield (
                f"{path}.{name}",
                (len(leaves), repr(plain), [_digest(tensor) for tensor in tensors.tensors_in(leaves)]),
            )


def _digest(tensor: torch.Tensor) -> tuple[object, ...]:
    if tensor.layout != torch.strided or tensor.is_meta:
        return (tensor.shape,)
    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
    words = data[: len(data) // 4 * 4]
    total = (
        int(words.view(torch.int32).sum(dtype=torch.int32))
        if len(words) and not data.storage_offset() % 4
        else int(data.sum())
    )
    return tensor.shape, total, data[:64].tolist(), data[-64:].tolist()


def _random_states(device: torch.device) -> list[torch.Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device.type == "cuda" else [])]


def _alike(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    """Atomic additions come in any order, so two runs may differ by rounding."""
    loosest = compare.floor("tf32" if precision.dtype_grade(first) == "fp32" else "bf16")
    return all(
        tensors.same_bytes(one, two) or compare.measure(two, one).within(loosest)
        for one, two in zip(first, second, strict=True)
    )
