"""Makes the template of a value. See `templates`."""

import dataclasses
import enum
import functools
import inspect
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .templates import ABSENT, MAPPINGS, SEQUENCES, Template, has_own

MAX_DEPTH = 40
_HEAP_TYPE = 1 << 9  # in the flags of a class that was written in Python


class UndescribableError(Exception):
    """The value holds something that cannot be made again from a literal."""


def name_of(thing: Any, path: str, homes: Iterable[str] = ()) -> str:
    """By which `templates.resolve` finds a class or a function.

    One that a decorator or a lambda made has no name of its own, but one of the modules `homes` may hold it.
    """
    module = getattr(thing, "__module__", None) or ""
    for name in (getattr(thing, "__qualname__", ""), getattr(thing, "__name__", "")):
        found: Any = sys.modules.get(module)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is thing:
            return f"{module}:{name}"
    for home in (*homes, module):
        for name, held in getattr(sys.modules.get(home), "__dict__", {}).items():
            if held is thing or type(held) is thing:
                return f"{home}:{name}" + ".__class__" * (held is not thing)
    label = getattr(thing, "__qualname__", type(thing).__name__)
    raise UndescribableError(f"{path or 'its class'} is {label}, which is not defined at the top level of a file")


def is_cache(value: object) -> bool:
    return any("cache" in kind.__name__.lower() for kind in type(value).__mro__)


class Describer:
    """Numbers the tensors and containers of all the values that it is given, as `match` and `build` meet them."""

    def __init__(self, index: int | None = None) -> None:
        """With a layer's `index`, only that entry of a cache is described."""
        self.index = index
        self.tensors: list[torch.Tensor] = []
        self.paths: list[str] = []  # of the tensors
        self.nodes: list[Any] = []
        self.owned: set[int] = set()  # the nodes of which only one entry was described
        self.homes: dict[str, None] = {}  # the modules that define the classes met so far
        self._numbers: dict[int, int] = {}  # by id
        self._depth = 0
        self._in_own_entry = False

    def integer(self, value: int, path: str) -> Template:
        return value

    def other(self, value: Any, path: str) -> Template:
        raise UndescribableError(f"{path} is a {type(value).__name__}, which cannot become plain tensors")

    def attributes(self, value: Any) -> Mapping[str, Any]:
        return dict(vars(value))

    def describe(self, value: Any, path: str, in_cache: bool = False) -> Template:
        """Raises UndescribableError."""
        if value is None or type(value) in (bool, str):
            return value
        if type(value) is int:
            return self.integer(value, path)
        if self._depth >= MAX_DEPTH:
            raise UndescribableError(f"{path[:60]}... is nested over {MAX_DEPTH} levels deep")
        self._depth += 1
        try:
            return self._leaf(value, path) or self._container(value, path, in_cache)
        except (AttributeError, LookupError, RuntimeError, TypeError) as error:  # a proxy or a lazy object may do that
            raise UndescribableError(f"{path or 'it'} is a {type(value).__name__}, which cannot be read") from error
        finally:
            self._depth -= 1

    def _leaf(self, value: Any, path: str) -> Template:
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if isinstance(value, enum.Enum):
            return "enum", name_of(type(value), path), value.name
        if isinstance(value, float):
            return "float", repr(float(value))
        if isinstance(value, torch.dtype):
            return "dtype", str(value).removeprefix("torch.")
        if isinstance(value, torch.device):
            return ("device",)
        if inspect.isclass(value) or inspect.isfunction(value) or inspect.isbuiltin(value):
            return "named", name_of(value, path, self.homes)
        return ("again", self._numbers[id(value)]) if id(value) in self._numbers else None

    def _tensor(self, value: torch.Tensor, path: str) -> Template:
        plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
        if value.is_nested:
            raise UndescribableError(
                f"{path} is a nested tensor. nn.TransformerEncoder makes none with enable_nested_tensor=False"
            )
        if not plain or value.is_quantized or value.is_meta:
            raise UndescribableError(f"{path} is not a plain, dense tensor")
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.tensors)
            self.tensors.append(value)
            self.paths.append(path)
        return "tensor", self._numbers[id(value)]

    def _container(self, value: Any, path: str, in_cache: bool) -> Template:
        kind = type(value)
        for name, sequence in SEQUENCES.items():
            if kind is sequence:
                return name, self._items(sorted(value, key=repr) if "set" in name else value, path, in_cache)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return "namedtuple", name_of(kind, path), self._items(value, path, in_cache)
        if isinstance(value, dict) and dataclasses.is_dataclass(value):
            return "record", name_of(kind, path), self.pairs(value, path, in_cache)
        if kind not in (list, *MAPPINGS.values()) and not _is_plain_object(value):
            return self.other(value, path)
        self.note(value)
        if in_cache and self.index is not None and not self._in_own_entry and _has_an_entry_for_each_layer(value):
            self.owned.add(len(self.nodes) - 1)
            return f"own {kind.__name__}", self._own_entry(value, path)
        if kind is list:
            return "list", self._items(value, path, in_cache)
        if isinstance(value, dict):
            return "dict" if kind is dict else "ordered", self.pairs(value, path, in_cache)
        return "object", name_of(kind, path), self.pairs(self.attributes(value), path, is_cache(value))

    def _own_entry(self, entries: Any, path: str) -> Template:
        """All of it is the layer's, though it may be a cache itself, with a list of states."""
        self._in_own_entry = True
        try:
            return self.describe(entries[self.index], path) if has_own(entries, self.index) else ABSENT
        finally:
            self._in_own_entry = False

    def note(self, node: Any) -> None:
        self._numbers[id(node)] = len(self.nodes)
        self.nodes.append(node)

    def _items(self, values: Iterable[Any], path: str, in_cache: bool) -> Template:
        return tuple(self.describe(item, f"{path}.{place}", in_cache) for place, item in enumerate(values))

    def pairs(self, values: Mapping[Any, Any], path: str, in_cache: bool = False) -> Template:
        if odd := [key for key in values if type(key) not in (str, int, bool, type(None))]:
            raise UndescribableError(f"{path} has a key that is a {type(odd[0]).__name__}")
        return tuple(
            (key, self.describe(item, f"{path}.{key}" if path else str(key), in_cache)) for key, item in values.items()
        )


def _is_plain_object(value: Any) -> bool:
    """Whether its `__dict__` is all that there is to it."""
    kinds = type(value).__mro__[:-1]
    if isinstance(value, torch.nn.Module | functools.partial) or not hasattr(value, "__dict__"):
        return False
    made_natively = any("__new__" in vars(kind) and inspect.isbuiltin(kind.__new__) for kind in kinds)
    return not made_natively and all(kind.__flags__ & _HEAP_TYPE and not vars(kind).get("__slots__") for kind in kinds)


def _has_an_entry_for_each_layer(value: Any) -> bool:
    if type(value) is list:
        return not any(isinstance(item, int | float | str) for item in value)
    return type(value) is dict and all(type(key) is int for key in value)
