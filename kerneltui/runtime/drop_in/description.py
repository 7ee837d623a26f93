"""All that a module consists of, the values of its tensors aside.

Two modules with the same description compute the same from the same tensors. Nothing here knows of dropout, adapters or
parametrizations: they show as a class, an attribute or a hook that differs. Dynamo traces `Description`, so a compiled
graph is guarded on all that it reads.
"""

import enum
import functools
import pickle
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any
from weakref import ReferenceType

import torch

from ..weights import weights_of
from .expected import Lookups
from .fallbacks import at_trace_time
from .nests import PLAIN
from .sources import BACKWARD, Reference

# What nn.Module, Dynamo and ModelNew keep in a module for themselves.
_BOOKKEEPING = frozenset(
    [*vars(torch.nn.Module()), "_compiled_call_impl", "_is_torch_compile", "_kernel_frozen", "_kernel_drawn_from"]
)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", *(("_backward_pre_hooks", "_backward_hooks") if BACKWARD else ()))
_DEEPEST = 400  # characters of a path. Only a container that holds itself gets there.


class Description:
    """Walks a ModelNew or a reference. The root's own hooks are left out: they run around either forward.

    With `lookups`, so are the attributes of a module that the reference neither has nor looks for. Libraries mark
    modules with such.
    """

    def __init__(self, model: torch.nn.Module, lookups: Lookups | None = None) -> None:
        self._lookups = lookups
        self.weights = weights_of(model)
        self.constants: dict[str, torch.Tensor] = {}  # tensors in plain attributes, which the judge does not vary
        self.facts: dict[str, Any] = {}  # by path; each is a plain value, or an object that must be the very same
        self.modules: dict[str, torch.nn.Module] = {}
        self.attributes: dict[str, tuple[str, ...]] = {}  # their names, by the path of the module or other object
        self.containers: list[Any] = []  # the dictionaries, lists and sets that were read
        self.objects: list[Any] = []  # those whose attributes were read
        self.opaque = False  # it holds something that can change without any of the above changing
        self._endless = False
        self._names: dict[Any, str] = {weight: name for name, weight in self.weights.items()}
        self._names[model] = "the model"
        self.reference: Any = Reference if isinstance(model, Reference) else type(model)
        self._module("", model, self.reference)

    def _module(self, prefix: str, module: torch.nn.Module, kind: Any) -> None:
        self.modules[prefix] = module
        for parts in (module._parameters, module._buffers, module._modules):
            self.containers.append(parts)
            for name, part in parts.items():
                self._value(prefix + name, part)
        self.facts[prefix + "<order>"] = " ".join(list(module._modules))
        attributes = vars(module)
        if prefix:
            for name in _HOOKS:
                self.containers.append(attributes[name])
                for place, hook in enumerate(attributes[name].values()):
                    self._value(f"{prefix}{name}[{place}]", hook)
        for name in class_attributes(kind):
            if callable(value := getattr(kind, name)):
                self.facts[f"{prefix}<class>.{name}"] = value
            else:
                self._value(f"{prefix}<class>.{name}", value)
        self._attributes(prefix, module)

    def _attributes(self, prefix: str, owner: Any) -> None:
        lookups, attributes, traced = self._lookups, vars(owner), torch.compiler.is_dynamo_compiling()
        listed = lookups is not None and lookups.complete and isinstance(owner, torch.nn.Module)
        names = lookups.of(prefix) if lookups is not None and (listed or traced) else tuple(attributes)
        self.attributes[prefix] = names
        patched = owner._kernel_patched if "_kernel_patched" in attributes else ()  # what a patch has put there
        for name in names:
            if name in patched:
                continue
            if name in _BOOKKEEPING or prefix + name == "forward":  # a wrapper of the root's forward calls ours
                continue
            if name in attributes:
                self._value(prefix + name, getattr(owner, name) if traced else attributes[name])
            elif traced:  # Dynamo can neither list attributes nor guard on `in`, but it does on a lookup
                getattr(owner, name, None)

    def _value(self, path: str, value: Any) -> None:
        if len(path) > _DEEPEST or self._endless:
            self._endless, self.facts["<a container that holds itself>"] = True, object()
        elif isinstance(value, (torch.Tensor, torch.nn.Module)):
            self._part(path, value)
        elif isinstance(value, (*PLAIN, type, enum.Enum, ModuleType)):
            self.facts[path] = value
        elif isinstance(value, (dict, list, tuple, set, frozenset)):
            self._container(path, value)
        elif isinstance(value, ReferenceType):  # as nn.LSTM has to its weights
            self._value(path, value())
        elif isinstance(value, MethodType):
            self._value(path, (value.__self__, value.__func__))
        elif isinstance(value, functools.partial):
            self._value(path, (value.func, value.args, value.keywords))
        elif callable(value) and (isinstance(value, FunctionType) or not hasattr(value, "__dict__")):
            self._function(path, value)
        elif hasattr(value, "__dict__"):
            self._object(path, value)
        else:  # such as a NumPy array
            self.opaque, self.facts[path] = True, value
            with suppress(Exception):
                self.facts[path] = pickle.dumps(value)

    def _part(self, path: str, part: Any) -> None:
        if part in self._names:
            self.facts[path] = f"the same as {self._names[part]}"
            return
        self._names[part] = path
        if isinstance(part, torch.Tensor):
            self.facts[path], self.constants[path] = torch.Tensor, part
        else:
            self.facts[path] = type(part)
            self._module(path + ".", part, type(part))

    def _container(self, path: str, value: Any) -> None:
        self.facts[path] = type(value)
        if isinstance(value, (dict, list, set)):
            self.containers.append(value)
        items = value.items() if isinstance(value, dict) else value
        for place, item in enumerate(sorted(items, key=repr) if isinstance(value, (set, frozenset)) else items):
            self._value(f"{path}[{place}]", item)

    def _function(self, path: str, function: Any) -> None:
        if not _is_local(function):
            self.facts[path] = function
            return
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        self.opaque = self.opaque or bool(cells)
        self.facts[path] = function.__code__
        self._value(f"{path}.<closure>", (*[cell for cell in cells if cell is not function], function.__defaults__))

    def _object(self, path: str, value: Any) -> None:
        self.facts[path] = type(value)
        if not any(value is other for other in self.objects):
            self.objects.append(value)
            self._attributes(path + ".", value)

    def release(self) -> None:
        """Let go of the modules, and keep the tensors and the facts."""
        self.modules, self.containers, self.objects, self._names = {}, [], [], {}


@at_trace_time
def _is_local(function: Any) -> bool:
    """Whether each run of a constructor may make it anew."""
    return (
        isinstance(function, FunctionType)
        and "<locals>" in function.__code__.co_qualname
        and (not function.__module__.startswith("torch."))
    )


@at_trace_time
def class_attributes(kind: type) -> tuple[str, ...]:
    """The methods and constants that forward may use. For one of torch's layers, forward stands for them all."""
    own = [base for base in kind.__mro__ if not base.__module__.startswith(("torch.", "builtins", "typing", "abc"))]
    names = ["forward", *(name for base in own for name in vars(base) if not name.startswith(("__", "_abc")))]
    fixed = (property, functools.cached_property, MethodType)
    return tuple(name for name in dict.fromkeys(names) if not isinstance(getattr(kind, name), fixed))
