"""One block's kernel on the user's own modules. Dynamo traces `Served.call`."""

import weakref
from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from ..drop_in import fallbacks, frozen
from ..drop_in.admission import in_verified_mode
from ..drop_in.description import Description
from ..drop_in.eager import EagerCalls
from ..drop_in.expected import Facts, Lookups
from ..drop_in.fallbacks import PREFILL, Refusal, note_fallback
from ..drop_in.fallbacks import stats as stats
from ..drop_in.frozen import Stamp, spoil_stamps
from ..drop_in.model import is_traced, moved
from ..drop_in.nests import PLAIN
from ..drop_in.operators import drop_traced
from ..drop_in.shapes import LOOKUPS, SAMPLES, SHAPES, VerifiedShape
from ..drop_in.sources import BACKWARD as BACKWARD
from ..drop_in.sources import MANIFEST, TARGET, Reference, problem_at
from ..drop_in.traced import traced_call
from ..weights import weights_of
from .alignment import align_mapped

BLOCK = problem_at(0).BLOCK
TOLERANCE: float = MANIFEST["tolerance"]
_AUTOCAST = bool(BLOCK.description["autocast"])
_RETURNS_ITS_OUTPUT = (BLOCK.description["result"], BLOCK.description["updates"]) == (
    ("tensor", BLOCK.description["inputs"]),
    (),
)
(_, _ARGUMENTS), (_, _KEYWORDS) = BLOCK.description["call"][1]
_NONE_KEYWORDS = tuple(name for name, template in _KEYWORDS if template is None)
_ORIGINAL = Reference.__mro__[1]  # the block's own class, which the problem's Model extends
_TAKES_ONE_TOKEN = (  # in its first tensor, which is an argument by itself
    BLOCK.phase == "decode"
    and ("tensor", 0) in (*_ARGUMENTS, *dict(_KEYWORDS).values())
    and all(shape.inputs[0].shape[1:2] == (1,) for shape in (*SHAPES, *SAMPLES))
)
_OTHER_CALL = Refusal("call", "its keywords, constants or cache are not those of the calls that the kernel is for")


def raise_as(warning: type[Warning], error: type[Exception]) -> None:
    """All blocks of a patch use the patch's own two classes."""
    vars(fallbacks)["FallbackWarning"], vars(frozen)["FrozenError"] = warning, error


def claims(module: torch.nn.Module) -> bool:
    """Whether to swap its forward. Weights of the block's shapes are enough for that, so one that differs in
    something else falls back and says why, and gets the kernel once that is gone."""
    if type(module).__qualname__ != BLOCK.class_name or not SHAPES:
        return False
    shapes = {name: tuple(weight.shape) for name, weight in weights_of(module).items()}
    return shapes == {name: layout.shape for name, layout in SHAPES[0].weights.items()}


class _Traced(NamedTuple):
    """What a tracer holds a module to. It leaves out a layer's index, so like layers have the same one."""

    lookups: Lookups  # since a tracer cannot list attributes
    facts: Facts


# A module knows its own by the key. So the compiler guards each once, and not for every layer, and layers that are
# compiled one by one share a graph. The keys are text, since it would make an int that varies into a symbol.
_TRACED: dict[str, _Traced] = {}


class Served:
    """The block's calls on one module. It holds no reference to the module."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._facts: Facts | None = None  # of the module, when it last matched the block
        self._traced = ""  # its key in _TRACED
        self._why = ""  # it does not match
        self._calls = EagerCalls(self._like)
        align_mapped(module)
        self.changed(module)

    def call(self, module: torch.nn.Module, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[bool, Any]:
        """Whether the kernel ran. Then what the module's forward returns, or else a Refusal for `fall_back`."""
        if (inputs := BLOCK.flatten(module, arguments, keywords)) is None:
            for name in _NONE_KEYWORDS:
                if isinstance(keywords.get(name), torch.Tensor):
                    return False, Refusal("call", f"{name} is a tensor, and was None in the calls that were profiled")
            return False, None
        if _AUTOCAST:  # `flatten` has seen that the user's is the profiled one, which the problem enters by itself
            with torch.autocast(TARGET, enabled=False):
                result = self._run(module, inputs)
        else:
            result = self._run(module, inputs)
        if type(result) is Refusal:
            return False, result
        if _RETURNS_ITS_OUTPUT and isinstance(result, torch.Tensor):
            return True, result
        return True, BLOCK.restore(module, arguments, keywords, result)

    def _run(self, module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> Any:
        if not is_traced():
            return self._calls.call(module, inputs)
        if not self._traced:
            return Refusal("module", self._why)
        return traced_call(module, inputs, _TRACED[self._traced].lookups, self._like_traced)

    def is_prefill(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
        """Whether the call has several tokens, and the kernel is for a decoding step of one."""
        for given in (*arguments, *keywords.values()) if _TAKES_ONE_TOKEN else ():
            if isinstance(given, torch.Tensor):
                return given.dim() > 1 and given.shape[1] > 1
        return False

    def fall_back(self, refusal: Refusal | None, prefill: bool) -> None:
        cause, detail = PREFILL if prefill else _OTHER_CALL if refusal is None else refusal
        note_fallback(cause, detail)

    def _like(self, module: torch.nn.Module, description: Description) -> list[VerifiedShape] | Refusal:
        if self._facts is None or self._facts.difference(description.facts):
            if why := _mismatch(module, description):
                self._why = why
                return Refusal("module", why)
            self._facts, self._traced = Facts(description.facts), _traced_key(description)
        return in_verified_mode(SHAPES, description)

    def _like_traced(self, module: torch.nn.Module, description: Description) -> list[VerifiedShape] | Refusal:
        why = _TRACED[self._traced].facts.difference(description.facts)
        return Refusal("module", why) if why else in_verified_mode(SHAPES, description)

    def changed(self, module: torch.nn.Module) -> None:
        """After `.to()` and its kind. A tracer cannot match a module, so that is done now."""
        moved(self._calls, module)
        self._like(module, Description(module, LOOKUPS))

    def freeze(self, module: torch.nn.Module, mode: bool) -> int:
        """Drops all that was made from the weights. Returns the number to be frozen under."""
        weights = list(weights_of(module).values())
        self._calls.instances.drop()
        self._calls.forget()
        self._calls.stamp = Stamp(weights) if mode else None
        return drop_traced(weights)

    def loading(self, module: torch.nn.Module) -> None:
        """For a frozen module. Weights that were made in inference mode have no version to tell a load by."""
        spoil_stamps(list(weights_of(module).values()))

    def packed_in_graph(self) -> bool:
        return self._calls.instances.packed_in_graph()

    def end(self, module: torch.nn.Module) -> None:
        """What a CUDA graph may still replay lives as long as the module."""
        self.freeze(module, False)
        self._calls.trainees.clear()
        weakref.finalize(module, self._calls.instances.drop).atexit = False


def _mismatch(module: torch.nn.Module, description: Description) -> str:
    """The block's own test, and what only this process can tell: hooks, and code or constants that were replaced."""
    if why := BLOCK.mismatch(module):
        return str(why)
    shape = SHAPES[0]
    if list(description.weights) != list(shape.weights) or list(description.constants) != list(shape.constants):
        return "its parameters, buffers or plain tensors are not those that the kernel was verified with"
    verified = shape.facts.by_path | {"<class>.forward": _ORIGINAL.forward}
    for path, fact in description.facts.items():
        code = isinstance(fact, FunctionType | BuiltinFunctionType | CodeType) or path.endswith(".forward")
        if code or "<class>." in path or "_hooks[" in path:
            if path not in verified and (code or not _is_a_mark(path)):
                return f"it has {path}, and the kernel was verified without"
            if path in verified and _portable(fact) != _portable(verified[path]):
                return f"{path} is not the one that the kernel was verified with"
    return ""


def _is_a_mark(path: str) -> bool:
    """A private attribute of a class that the reference never looks for. transformers sets some in a constructor."""
    prefix, _, name = path.partition("<class>.")
    return name.startswith("_") and name not in LOOKUPS.names.get(prefix, ())


def _portable(fact: Any) -> Any:
    """The package has its own copy of the classes and functions in the user's files, so those count by their code."""
    if isinstance(fact, FunctionType):
        return _portable(fact.__code__), _portable(getattr(fact, "__wrapped__", None)), _portable(fact.__defaults__)
    if isinstance(fact, CodeType):
        return fact.co_code, fact.co_names, _portable(fact.co_consts)
    if isinstance(fact, tuple):
        return tuple(map(_portable, fact))
    if isinstance(fact, (*PLAIN, frozenset, BuiltinFunctionType)):
        return type(fact), fact
    return fact.__qualname__ if isinstance(fact, type) else (type(fact).__qualname__, getattr(fact, "name", None))


def _traced_key(description: Description) -> str:
    verified = SHAPES[0].facts.by_path
    free = {path for path, fact in description.facts.items() if type(fact) is int and fact != verified.get(path, fact)}
    names, left_out = {}, set()
    for prefix, has in description.attributes.items():
        skipped = {name for name in has if prefix + name in free}
        names[prefix] = tuple(sorted({*has, *LOOKUPS.names.get(prefix, ())} - skipped))
        left_out |= {prefix + name for name in skipped}
    facts = {path: fact for path, fact in description.facts.items() if path not in left_out}
    for key, other in list(_TRACED.items()):
        if other.lookups.names == names and not other.facts.difference(facts):
            return key
    traced = _Traced(Lookups(names, LOOKUPS.complete), Facts(facts))
    _TRACED[key := str(id(traced))] = traced
    return key
