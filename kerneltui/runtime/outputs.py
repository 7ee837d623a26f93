"""What forward returns: tensors and numbers, in any nest of sequences, dictionaries, dataclasses and plain objects.

The judge compares them, and an export serves them, in one order: sequences as they are, and the rest by sorted name.
"""

import dataclasses
import enum
from collections.abc import Iterator, Mapping
from typing import Any

import torch

_CONSTANT = (type(None), str, bytes, enum.Enum, torch.dtype, torch.device)


def named_parts(value: Any) -> dict[Any, Any] | None:
    """The items of a dictionary, which a Hugging Face output is too, or the attributes of an object."""
    if isinstance(value, Mapping):
        return {key: value[key] for key in value}
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    if fields or hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name, None) for field in fields} | getattr(value, "__dict__", {})
    return None


def is_plain_object(value: Any) -> bool:
    """Such as a cache of keys and values. Its flags describe it, and are no results."""
    return not isinstance(value, Mapping) and not dataclasses.is_dataclass(value)


def is_constant(value: Any, in_object: bool) -> bool:
    return isinstance(value, _CONSTANT) or callable(value) or (in_object and isinstance(value, bool))


def leaves_by_path(value: Any, path: tuple[Any, ...] = (), in_object: bool = False) -> list[tuple[Any, Any]]:
    """A path holds a number for each place in a sequence, and a string for each name."""
    if isinstance(value, torch.Tensor):
        return [(path, value)]
    if isinstance(value, (list, tuple)):
        return [one for place, part in enumerate(value) for one in leaves_by_path(part, (*path, place), in_object)]
    if is_constant(value, in_object):
        return []
    if (parts := named_parts(value)) is None:
        return [(path, value)]
    inside, keys = in_object or is_plain_object(value), sorted(parts, key=str)
    return [one for key in keys for one in leaves_by_path(parts[key], (*path, str(key)), inside)]


def leaf_name(path: tuple[Any, ...]) -> str:
    """Such as "hidden_states.0". Empty where it has only a place."""
    return ".".join(map(str, path)) if any(isinstance(step, str) for step in path) else ""


def as_expression(value: Any, names: Iterator[str], in_object: bool = False) -> str:
    """Python for dictionaries and tuples that the judge takes as this nest, with the next of `names` for each leaf."""
    if isinstance(value, (list, tuple)):
        items = [as_expression(part, names, in_object) for part in value]
        return f"({', '.join(items)}{',' * (len(items) == 1)})"
    if is_constant(value, in_object):
        return "None"
    if isinstance(value, torch.Tensor) or (parts := named_parts(value)) is None:
        return next(names)
    inside = in_object or is_plain_object(value)
    keys = [key for key in sorted(parts, key=str) if leaves_by_path(parts[key], (), inside)]
    return "{" + ", ".join(f"{str(key)!r}: {as_expression(parts[key], names, inside)}" for key in keys) + "}"
