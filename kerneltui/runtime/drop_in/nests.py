"""Tensors inside lists, tuples and dictionaries. Dynamo traces these functions."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any

import torch

from ..outputs import is_constant, is_plain_object, leaves_by_path, named_parts

# Values that cannot change, and that are the same when they have one type and are equal.
PLAIN = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.memory_format)


@dataclass(frozen=True)
class Layout:
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def span(self) -> int:
        """How many elements lie from the first to the last."""
        steps = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * step for size, step in steps) if all(self.shape) else 0

    def dense(self) -> "Layout":
        """Without gaps or repeats. The judge takes that for an output of PyTorch's that has them."""
        like = torch.empty_like(torch.empty_strided(self.shape, self.strides, device="meta"))
        return Layout(self.shape, like.stride(), self.dtype)


def substitute(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """The nest, with each item of that kind changed."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return type(value)({key: substitute(item, kind, change) for key, item in value.items()})
    if isinstance(value, (list, tuple)):
        return _like(value, [substitute(item, kind, change) for item in value])
    return value


def _like(sequence: Any, items: list[Any]) -> Any:
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)


def gather(value: Any, kind: Any = torch.Tensor) -> list[Any]:
    if isinstance(value, kind):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    found = []
    for item in items:
        if isinstance(item, kind):  # most are, and a call for each takes three times as long
            found.append(item)
        else:
            found += gather(item, kind)
    return found


def output_leaves(result: Any) -> list[Any]:
    """What forward returned, in the order in which the judge compares it."""
    return [leaf for _, leaf in leaves_by_path(result)]


@dataclass(frozen=True)
class Fixed:
    """A part of a result that is the same for every call."""

    value: Any


@dataclass(frozen=True)
class Holder:
    """A dictionary or an object in a result."""

    make: Callable[[Any, dict[Any, Any]], Any]
    kind: Any
    parts: dict[Any, Any]
    order: tuple[Any, ...]  # of the keys, among the leaves


def outline(result: Any, leaves: Iterator[Any], own: Callable[[Any], Any], in_object: bool = False) -> Any:
    """What `with_leaves` needs to make a result like it. `own` gives what stands for a class or a constant."""
    if isinstance(result, (list, tuple)):
        return _like(result, [outline(part, leaves, own, in_object) for part in result])
    if is_constant(result, in_object):
        return Fixed(own(result))
    if isinstance(result, torch.Tensor) or (parts := named_parts(result)) is None:
        return next(leaves)
    order, inside = tuple(sorted(parts, key=str)), in_object or is_plain_object(result)
    made = {key: outline(parts[key], leaves, own, inside) for key in order}
    make, kind = _object, own(type(result))
    if isinstance(result, defaultdict):
        make, kind = _mapping, partial(kind, result.default_factory)
    elif isinstance(result, Mapping):
        make = _model_output if is_dataclass(result) else _mapping
    return Holder(make, kind, {key: made[key] for key in parts}, order)


def _mapping(kind: Any, parts: dict[Any, Any]) -> Any:
    return kind(parts)


def _model_output(kind: Any, parts: dict[Any, Any]) -> Any:
    """Hugging Face's: a dataclass and a dictionary at once, to which forward may have added keys."""
    made = kind(**{key: part for key, part in parts.items() if key in kind.__dataclass_fields__})
    for key, part in parts.items():
        if key not in kind.__dataclass_fields__:
            made[key] = part
    return made


def _object(kind: Any, parts: dict[Any, Any]) -> Any:
    """Not by its constructor, whose work the parts already hold."""
    made = object.__new__(kind)
    for key, part in parts.items():
        object.__setattr__(made, key, part)
    return made


def with_leaves(result: Any, leaves: Iterator[Any]) -> Any:
    """The reverse of `output_leaves`: what the outline stands for, holding these."""
    if isinstance(result, Holder):
        parts = {key: with_leaves(result.parts[key], leaves) for key in result.order}
        return result.make(result.kind, {key: parts[key] for key in result.parts})
    if isinstance(result, (list, tuple)):
        return _like(result, [with_leaves(part, leaves) for part in result])
    return result.value if isinstance(result, Fixed) else next(leaves)


def fixed_in(result: Any) -> list[Any]:
    """The constants of an outline."""
    if isinstance(result, Fixed):
        return [result.value]
    parts = result.parts.values() if isinstance(result, Holder) else result if isinstance(result, (list, tuple)) else ()
    return [value for part in parts for value in fixed_in(part)]


def layouts(value: Any) -> Any:
    return substitute(value, torch.Tensor, lambda tensor: Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype))


def fits(value: Any, verified: Any) -> bool:
    """Whether the nest is like one of layouts and plain values."""
    if isinstance(verified, Layout):
        if not isinstance(value, torch.Tensor) or value.dtype != verified.dtype or value.shape != verified.shape:
            return False
        if value.stride() == verified.strides:
            return True
        steps = zip(verified.shape, value.stride(), verified.strides, strict=True)
        return all(size == 1 or step == wanted for size, step, wanted in steps)
    if isinstance(verified, dict):
        same_keys = isinstance(value, dict) and list(value) == list(verified)
        return same_keys and fits(list(value.values()), list(verified.values()))
    if isinstance(verified, (list, tuple)):
        if not isinstance(value, (list, tuple)) or len(value) != len(verified):
            return False
        return all(fits(item, wanted) for item, wanted in zip(value, verified, strict=True))
    return isinstance(verified, PLAIN) and type(value) is type(verified) and bool(value == verified)


def fresh_copy(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """A copy at the start of its own allocation. Unlike `clone`, it keeps strides that leave gaps or repeat."""
    run = tensor.as_strided((layouts(tensor).span,), (1,)).to(device or tensor.device, copy=True)
    return run.new_empty(0).set_(run.untyped_storage(), 0, tensor.shape, tensor.stride())


def shown(value: Any) -> str:
    """For a message."""
    if isinstance(value, (torch.Tensor, Layout)):
        strides = value.strides if isinstance(value, Layout) else value.stride()
        return f"{value.dtype}[{_listed(value.shape)}] with strides ({_listed(strides)})"
    if isinstance(value, dict):
        return "{" + ", ".join([f"{shown(key)}: {shown(item)}" for key, item in value.items()]) + "}"
    if isinstance(value, (list, tuple)):
        return f"({_listed(value)})"
    if isinstance(value, (int, float)) and torch.compiler.is_dynamo_compiling():
        from torch.fx.experimental.symbolic_shapes import has_static_value

        if not has_static_value(value):  # to print it would tie the compiled graph to this one value
            return "dynamic"
    if isinstance(value, type):
        return value.__name__
    return f"{value!r}" if isinstance(value, PLAIN) else f"a {type(value).__name__}"


def _listed(values: Any) -> str:
    return ", ".join([shown(value) for value in values])
