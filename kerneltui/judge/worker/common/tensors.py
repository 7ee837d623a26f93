"""Lays tensors out in a run of bytes, with a guard band around each."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kerneltui.records.base import Record
from kerneltui.runtime.outputs import is_constant, leaf_name, leaves_by_path

GUARD = 16384
ALIGN = 512
POISON = 0xFF  # NaN in every floating-point type
_RETURNABLE = "It must return tensors: alone, or in tuples, lists, dictionaries, dataclasses or plain objects"


class Slot(Record):
    offset: int
    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.offset + _span(self.shape, self.stride) * int(getattr(torch, self.dtype).itemsize)

    def view(self, buffer: torch.Tensor) -> torch.Tensor:
        """A tensor that starts its own storage, as a fresh one does."""
        dtype, start = getattr(torch, self.dtype), buffer.storage_offset()
        if self.end == self.offset:
            return torch.empty(self.shape, dtype=dtype, device=buffer.device)
        storage = buffer.untyped_storage()[start + self.offset : start + self.end]
        return torch.empty(0, dtype=dtype, device=buffer.device).set_(storage, 0, self.shape, self.stride)


class OutputLayout(Record):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    shares: str = ""  # whose memory it lies in, such as "input 0"
    name: str = ""  # in a dictionary or an object


def layouts_of(
    outputs: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    names: Sequence[str] = (),
) -> list[OutputLayout]:
    """Outputs may be different parts of one allocation."""
    owners = [
        (f"input {place}", one.data_ptr(), _span(one.shape, one.stride()) * one.element_size())
        for place, one in enumerate(inputs)
    ]
    owners += [("a weight", one.data_ptr(), one.nbytes) for one in weights]
    layouts = []
    for place, output in enumerate(outputs):
        address = output.data_ptr() if output.numel() else 0
        shares = next((name for name, start, size in owners if address and start <= address < start + size), "")
        layouts.append(
            OutputLayout(tuple(output.shape), output.stride(), shares, names[place] if place < len(names) else "")
        )
        owners.append((f"output {place}", address, 1))
    return layouts


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last, gaps included."""
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True)) if all(shape) else 0


def distinct(tensor: torch.Tensor, like: torch.Tensor | None = None) -> torch.Tensor:
    """Without the repeats along the axes that it, or another of its shape, is broadcast along."""
    strides = (tensor if like is None else like).stride()
    return tensor[tuple(slice(None) if stride else slice(1) for stride in strides)] if 0 in strides else tensor


def write(target: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    distinct(target).copy_(distinct(values, target))
    return target


def restrided(values: torch.Tensor, like: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """The values in another tensor's type and strides, even if those leave gaps."""
    device = device or like.device
    if (values.dtype, values.stride(), values.device) == (like.dtype, like.stride(), device):
        return values
    return write(torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device), values)


def strided_copy(tensor: torch.Tensor) -> torch.Tensor:
    """`clone` would close its gaps."""
    return write(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device), tensor)


def sample(tensor: torch.Tensor, count: int = 500_001) -> torch.Tensor:
    """About that many real elements, from all over."""
    values = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
    values = values[:: len(values) // count | 1]
    return values.float() if values.is_floating_point() and values.element_size() == 1 else values.clone()


def typical_size(tensor: torch.Tensor) -> float:
    """The root mean square of the finite elements of a sample."""
    values = sample(tensor, 4093).double().nan_to_num_(0, 0, 0)
    largest = float(values.abs().max()) if len(values) else 0.0
    return largest and largest * float((values / largest).square().mean().sqrt())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def slot_for(tensor: torch.Tensor, offset: int) -> Slot:
    return Slot(offset, dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride())


def aligned(size: int) -> int:
    return -(-size // ALIGN) * ALIGN


def lay_out(tensors: Sequence[torch.Tensor]) -> tuple[list[Slot], int]:
    """A slot for each tensor, and the bytes that they take with their guards."""
    slots, size = [], GUARD
    for tensor in tensors:
        slots.append(slot_for(tensor, size))
        size = aligned(slots[-1].end) + GUARD
    return slots, size


def pack(values: Any, buffer: torch.Tensor) -> tuple[Any, int]:
    """Copy the tensors of any nest of values in. Returns the nest with slots in their place, and the bytes used."""
    tensors = tensors_in(values)
    slots, size = lay_out(tensors)
    for start, end in gaps(slots, size):
        buffer[start:end].fill_(POISON)
    for slot, tensor in zip(slots, tensors, strict=True):
        if slot.end - slot.offset > tensor.nbytes:  # a kernel that takes it for dense reads NaN
            buffer[slot.offset : slot.end].fill_(POISON)
        write(slot.view(buffer), tensor)
    remaining = iter(slots)
    return map_tensors(lambda _: next(remaining), values), size


def unpack(nest: Any, buffer: torch.Tensor) -> Any:
    return tree_map_only(Slot, lambda slot: slot.view(buffer), nest)


def slots_in(nest: Any) -> list[Slot]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Slot)]


def gaps(slots: Sequence[Slot], size: int) -> Iterator[tuple[int, int]]:
    return zip([0, *(slot.end for slot in slots)], [*(slot.offset for slot in slots), size], strict=True)


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def map_tensors(change: Callable[[torch.Tensor], Any], values: Any) -> Any:
    return tree_map_only(torch.Tensor, change, values)


def output_leaves(result: object, device: torch.device) -> list[torch.Tensor]:
    """What a forward call returned, as a flat list. Numbers become tensors, and None and text are left out."""
    if isinstance(result, torch.Tensor):
        return [result]
    if result is not None and is_constant(result, in_object=False):
        raise TypeError(f"forward returned a {type(result).__name__}. {_RETURNABLE}")
    try:
        return [_as_tensor(leaf, path, device) for path, leaf in leaves_by_path(result)]
    except RecursionError:
        raise TypeError(f"forward returned a {type(result).__name__} that holds itself. {_RETURNABLE}") from None


def _as_tensor(leaf: object, path: tuple[Any, ...], device: torch.device) -> torch.Tensor:
    if isinstance(leaf, torch.Tensor):
        return leaf
    if isinstance(leaf, bool | int | float):
        return torch.tensor(leaf, dtype=torch.float32 if isinstance(leaf, float) else None, device=device)
    where = f" as {name}" if (name := leaf_name(path)) else ""
    raise TypeError(f"forward returned a {type(leaf).__name__}{where}. {_RETURNABLE}")


def output_names(result: object) -> list[str]:
    return [leaf_name(path) for path, _ in leaves_by_path(result)]


def same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(*as_words(first, second))


def as_words(first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The bytes of both, as the widest integers that fit."""
    first, second = (
        side.reshape(-1).contiguous().as_strided((side.numel(),), (1,)).view(torch.uint8) for side in (first, second)
    )
    if not (len(first) % 8 or first.storage_offset() % 8 or second.storage_offset() % 8):
        first, second = first.view(torch.int64), second.view(torch.int64)
    return first, second


def total_bytes(values: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(values))
