"""Counts the calls that ran the kernel and those that did not, and warns of the latter."""

import warnings
from _thread import RLock
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from .sources import PACKAGE
from .turns import kernel_calls

F = TypeVar("F", bound=Callable[..., Any])
_fallbacks: Counter[str] = Counter()
_warned: set[str] = set()
_lock = RLock()


class FallbackWarning(UserWarning):
    """A call ran the reference, not the kernel."""


class Refusal(NamedTuple):
    """Why a call cannot use the kernel."""

    cause: str  # the key in stats(); docs/exports.md lists them
    detail: str  # what it got, and what was verified


SLOWER = Refusal("slower", "PyTorch was faster at about this size")  # a choice, so it gives no warning
PREFILL = Refusal("prefill", "the kernel is for the steps after the prompt")  # likewise


def at_trace_time(function: F) -> F:
    """torch.compiler.assume_constant_result, without the seconds that it takes to import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@at_trace_time
def note_fallback(cause: str, detail: str) -> bool:
    with _lock:
        _fallbacks[cause] += 1
        if cause not in _warned and cause not in (SLOWER.cause, PREFILL.cause):
            warnings.warn(f"{PACKAGE} runs the PyTorch reference ({cause}): {detail}", FallbackWarning, stacklevel=2)
            _warned.add(cause)  # not reached where the warning is an error, which then is raised every time
    return True


def stats() -> dict[str, Any]:
    """The calls of all this package's models in this process: {"kernel": calls, "fallback": {cause: calls}}.

    A fallback that torch.compile has compiled counts once, and the replays of a CUDA graph do not count.
    """
    with _lock:
        return {"kernel": kernel_calls(), "fallback": dict(_fallbacks)}
