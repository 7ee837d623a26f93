"""A module without its weights' values: its classes, their code, its attributes and its weights' layouts."""

import ast
import functools
import hashlib
import inspect
import logging
import re
import textwrap
import weakref
from collections.abc import Callable, Collection, Mapping
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from .describe import Describer, UndescribableError, name_of
from .templates import Template

_INDEX = re.compile(r"_?(layer|block)_?(idx|id|index|num|number)")
_WEIGHTS_AND_PARTS = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
_MACHINERY = frozenset(vars(torch.nn.Module())) - set(_WEIGHTS_AND_PARTS)  # its mode and its hooks
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_PATCHED = "_kernel_patched"  # names the attributes that a patch has added
# Where transformers loaded a model from and how. These say nothing of what it computes, and may hold a path.
_ORIGINS = ("_name_or_path", "name_or_path")
_IGNORED = (
    "_commit_hash", "transformers_version", "architectures", "finetuning_task", "_is_hf_initialized",
    "_weight_conversions", "_compiled_call", "_compiled_call_impl",
    "generation_config", "_last_compile_config", "_previous_max_cache_length", "_cache",  # only generate() uses these
)  # fmt: skip
_DROPOUT = re.compile(r"Drop(out|Path|Block)|StochasticDepth")
_AT_ANY_RATE = ("training", False)  # among a dropout's attributes, says that it is idle, and so any rate will do


class Weight(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: str
    is_parameter: bool


class Structure(NamedTuple):
    """Like instances have equal ones."""

    template: Template
    weights: tuple[Weight, ...]
    left_behind: tuple[str, ...] = ()  # in words, the attributes that a bare object stands in for


def index_of(module: torch.nn.Module) -> tuple[int | None, tuple[str, ...]]:
    """The place of a layer among its like, if all its parts agree on one, and the path of an attribute that has it."""
    found = {
        (*filter(None, path.split(".")), name): value
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if type(value) is int and value >= 0 and _INDEX.fullmatch(name)
    }
    return next((value, path) for path, value in found.items()) if len(set(found.values())) == 1 else (None, ())


def structure_of(module: torch.nn.Module) -> tuple[Structure, dict[str, torch.Tensor]]:
    """With the tensors that the template numbers, by their paths. Raises UndescribableError."""
    describer = _ModuleDescriber(index_of(module)[0])
    template = describer.describe(module, "")
    weights = tuple(
        Weight(tuple(one.shape), one.stride(), str(one.dtype).removeprefix("torch."), type(one) is torch.nn.Parameter)
        for one in describer.tensors
    )
    return Structure(template, weights, tuple(describer.left_behind)), dict(
        zip(describer.paths, describer.tensors, strict=True)
    )


class _ModuleDescriber(Describer):
    def __init__(self, index: int | None) -> None:
        super().__init__(index)
        self.left_behind: list[str] = []

    def describe(self, value: Any, path: str, in_cache: bool = False) -> Template:
        if isinstance(value, logging.Logger):  # it leads to every logger of the process
            return self._stand_in(value, path)
        if type(value).__module__ == "numpy" and getattr(value, "shape", None) == () and hasattr(value, "item"):
            value = value.item()
        return super().describe(value, path, in_cache)

    def _stand_in(self, value: Any, path: str) -> Template:
        """For a path, a logger or the like, which forward seldom uses. If it does, the block fails its first check."""
        self.left_behind.append(f"{path}, a {type(value).__name__}")
        self.nodes.append(value)
        return "object", "builtins:object", ()

    def integer(self, value: int, path: str) -> Template:
        return ("index",) if value == self.index and _INDEX.fullmatch(path.rpartition(".")[2]) else value

    def attributes(self, value: Any) -> Mapping[str, Any]:
        ignored = {*_IGNORED, *vars(value).get(_PATCHED, ())}
        kept = {name: item for name, item in sorted(vars(value).items()) if name not in ignored}
        return kept | {name: "" for name in _ORIGINS if name in kept}

    def other(self, value: Any, path: str) -> Template:
        if isinstance(value, torch.nn.Module):
            return self._module(value, path)
        if inspect.ismethod(value) and getattr(value.__self__, value.__name__, None) == value:
            return "method", self.describe(value.__self__, path), value.__name__
        if type(value) is weakref.ref and isinstance(value(), torch.Tensor):  # a recurrent layer's, to its weights
            return "weak", self.describe(value(), path)
        if type(value) is functools.partial:
            return "partial", *(self.describe(part, path) for part in (value.func, value.args, value.keywords))
        if type(value) is SimpleNamespace:  # only its own constructor can make one
            self.note(value)
            return "object", "argparse:Namespace", self.pairs(self.attributes(value), path)
        return super().other(value, path) if callable(value) else self._stand_in(value, path)

    def _module(self, module: torch.nn.Module, path: str) -> Template:
        if isinstance(module, torch.jit.ScriptModule):
            raise UndescribableError(f"{path or 'it'} is TorchScript")
        if torch.nn.utils.parametrize.is_parametrized(module):
            raise UndescribableError(
                f"{path or 'it'} has a parametrization, such as weight_norm. "
                "torch.nn.utils.parametrize.remove_parametrizations takes it off"
            )
        if path and (hooks := [hook for name in _HOOKS for hook in vars(module).get(name, {}).values()]):
            raise UndescribableError(f"{path} has a hook, {getattr(hooks[0], '__name__', type(hooks[0]).__name__)}")
        held = self.attributes(module)
        if path and "forward" in held:
            raise UndescribableError(f"the forward of {path} was replaced")
        name = name_of(type(module), path, self.homes)
        self.homes |= dict.fromkeys(kind.__module__ for kind in type(module).__mro__[:-2])
        self.note(module)
        fields = [(key, self._parts(held[key], path)) for key in _WEIGHTS_AND_PARTS[:3]]
        rest = {key: item for key, item in held.items() if key not in {*_MACHINERY, *_WEIGHTS_AND_PARTS[:3], "forward"}}
        return "module", name, _code_digest(type(module)), (*fields, *self.pairs(rest, path))

    def _parts(self, parts: Mapping[str, Any], path: str) -> Template:
        self.note(parts)
        return "dict", self.pairs(parts, path)


def _code_digest(kind: type) -> str:
    """Of the methods that its forward may call, and the functions of their files that those name."""
    functions: list[FunctionType] = []
    for base in kind.__mro__:
        methods = [inspect.unwrap(one) for name, one in vars(base).items() if name != "__init__" and callable(one)]
        functions += [method for method in methods if isinstance(method, FunctionType)]
        if "forward" in vars(base):
            break
    functions = [one for one in functions if not (one.__module__ or "").startswith("torch.")]
    for function in functions:  # it grows
        for name in function.__code__.co_names:
            named = function.__globals__.get(name)
            if isinstance(named, FunctionType) and named.__module__ == function.__module__ and named not in functions:
                functions.append(named)
    return hashlib.sha256("".join(map(_code, functions)).encode()).hexdigest()[:12] if functions else ""


@functools.cache
def _code(function: FunctionType) -> str:
    """The same in every version of Python, and whatever the comments and the spacing."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return function.__qualname__
    fields = (getattr(node, name, "") for node in ast.walk(tree) for name in ("id", "attr", "arg", "value"))
    kinds = (type(node).__name__ for node in ast.walk(tree))
    return repr([*kinds, *(field for field in fields if isinstance(field, str | int | float))])


def without_rates(template: Template, idle: Collection[str]) -> Template:
    """Equal for layers that differ only in the rates of dropouts of the `idle` classes, as under stochastic depth.

    A rate of 0 stays, since such a module may never look at its mode, and then a patch would not either.
    """
    return _changed(template, idle, lambda fields: tuple(pair for pair in fields if not _is_a_rate(pair[1])))


def at_any_rate(template: Template, idle: Collection[str]) -> Template:
    """It builds the same module, and `difference` passes over those rates."""
    return _changed(template, idle, lambda fields: (*fields, _AT_ANY_RATE))


def _is_a_rate(template: Template) -> bool:
    return isinstance(template, tuple) and template[:1] == ("float",) and 0 < float(template[1]) < 1


def _changed(template: Template, idle: Collection[str], change: Callable[[Template], Template]) -> Template:
    match template:
        case ("module", str(name), code, fields) if name.partition(":")[2] in idle and _DROPOUT.search(name):
            return "module", name, code, change(fields)
        case ("module", str(name), code, (parameters, buffers, ("_modules", (kind, parts)), *rest)):
            parts = tuple((key, _changed(part, idle, change)) for key, part in parts)
            return "module", name, code, (parameters, buffers, ("_modules", (kind, parts)), *rest)
    return template


def difference(wanted: Template, found: Template, path: str = "") -> str:
    """In words, the first place where two templates differ. Empty if they do not. A class may be in another file."""
    if wanted == found:
        return ""
    unlike = f"{path or 'it'} differs from the profiled model's"
    if not (isinstance(wanted, tuple) and isinstance(found, tuple) and wanted[0] == found[0]):
        return unlike
    kind = wanted[0]
    if kind in ("module", "object", "named", "enum", "namedtuple", "record"):
        ours, theirs = (side[1].partition(":")[2] for side in (wanted, found))
        if ours != theirs:
            return f"{path or 'it'} is a {theirs}, and was a {ours}"
        if kind == "module" and wanted[2] != found[2]:
            return f"the code of {ours} has changed"
        if kind in ("named", "enum"):
            return unlike * (wanted[2:] != found[2:])
    pairs: list[dict[Any, Template]]
    if kind in ("list", "tuple", "namedtuple", "partial"):
        pairs = [dict(enumerate(side[1:] if kind == "partial" else side[-1])) for side in (wanted, found)]
    elif kind in ("module", "object", "record", "dict", "ordered"):
        pairs = [dict(side[-1]) for side in (wanted, found)]
    else:
        return unlike
    if kind == "module" and _AT_ANY_RATE in wanted[3]:
        pairs[1] |= {key: item for key, item in pairs[0].items() if key == "training" or _is_a_rate(item)}
    for key in {**pairs[0], **pairs[1]}:
        below = path if key in _WEIGHTS_AND_PARTS[:3] else f"{path}.{key}".lstrip(".")
        if key not in pairs[0] or key not in pairs[1]:
            return f"{below} is {'missing' if key in pairs[0] else 'new'}"
        if said := difference(pairs[0][key], pairs[1][key], below):
            return said
    return unlike * (kind in ("dict", "ordered") and list(pairs[0]) != list(pairs[1]))
