"""How the forms share a device with the search: they take its lock in short turns, and never to generate code."""

import functools
import importlib
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

from torch._dynamo.callback import callback_handler as callbacks

from kerneltui.judge.worker.common.alarm import alarm
from kerneltui.judge.worker.device.interface import Backend
from kerneltui.judge.worker.timing.turns import DeviceTurns

TURN_SECONDS = 1.0
_HELD_STILL = 5  # times as long for a call on the CPU, during which a candidate may be timed
# Places in torch._inductor, each a module and a path in it. One that a release of torch lacks is passed over.
_USE_THE_GPU = (
    ("runtime.benchmarking", "benchmarker.benchmark_gpu"),
    ("select_algorithm", "AlgorithmSelectorCache.benchmark_in_current_process"),
    ("fx_passes.pad_mm", "_should_pad"),
    ("freezing", "constant_fold"),
)
_COMPILE_DURING_A_CALL = (("runtime.triton_heuristics", "CachingAutotuner._precompile_config"),)


class Sharing:
    """On a GPU all work takes the lock. On the CPU only a timing does, and the judge holds this process still for its.

    A form that spends `seconds` in one call, not counting compilation, is ended with its process, by an alarm that has
    no handler.
    """

    def __init__(self, turns: DeviceTurns, backend: Backend, seconds: float) -> None:
        self._turns, self._backend, self._seconds = turns, backend, seconds
        self._since = time.monotonic()
        self._timing = False

    @contextmanager
    def working(self) -> Iterator[None]:
        with self._turns.lock.held("alone" if self._turns.card else "free"):
            self._since = time.monotonic()
            yield

    @contextmanager
    def timing(self) -> Iterator[None]:
        with self._turns.lock.held("alone"):
            self._timing = True
            try:
                yield
            finally:
                self._timing = False

    def give_way(self, tidy: Callable[[], None]) -> None:
        """Between steps of `working`: whoever waits for the GPU gets it, with its memory, once our turn is over."""
        self._turns.waiting()
        if self._turns.card and time.monotonic() - self._since > TURN_SECONDS:
            tidy()
            with self._off_the_gpu():
                pass

    @contextmanager
    def watched(self) -> Iterator[None]:
        """For one call of a form."""
        with alarm(self._seconds * (1 if self._turns.card or self._timing else _HELD_STILL)):
            yield

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """For a call that may compile, in the thread that makes it."""
        with ExitStack() as stack:
            if self._turns.card:
                self._hook_into_compiler(stack)
            else:
                stack.enter_context(alarm(0))
            yield

    def _hook_into_compiler(self, stack: ExitStack) -> None:
        unlocked = stack.enter_context(ExitStack())
        start = callbacks.register_start_callback(lambda _: unlocked.enter_context(self._off_the_gpu()))
        end = callbacks.register_end_callback(lambda _: unlocked.close())
        stack.callback(callbacks.remove_start_callback, start)
        stack.callback(callbacks.remove_end_callback, end)
        with self._off_the_gpu():  # the imports take seconds
            importlib.import_module("torch._inductor.compile_fx")
            for places, around in ((_USE_THE_GPU, self._on_the_gpu), (_COMPILE_DURING_A_CALL, self._off_the_gpu)):
                for module, path in places:
                    with suppress(ImportError, AttributeError):
                        stack.enter_context(_wrapped(f"torch._inductor.{module}", path, around))

    @contextmanager
    def _on_the_gpu(self) -> Iterator[None]:
        with alarm(0), self._turns.lock.held("alone"), alarm(self._seconds):
            yield
            self._backend.synchronize()

    @contextmanager
    def _off_the_gpu(self) -> Iterator[None]:
        self._backend.synchronize()
        self._backend.release_memory()
        with alarm(0), self._turns.lock.held("free"):
            yield
        self._since = time.monotonic()


def _wrapped(module: str, path: str, around: Callable[[], AbstractContextManager[None]]) -> AbstractContextManager[Any]:
    """The lock belongs to this thread. Inductor's others only compile."""
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(module))
    original, thread = getattr(owner, name), threading.get_ident()

    def call(*arguments: Any, **options: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*arguments, **options)
        with around():
            return original(*arguments, **options)

    return mock.patch.object(owner, name, staticmethod(call) if _is_bound(original, owner) else call)


def _is_bound(function: Any, owner: Any) -> bool:
    """A class method has its first argument already."""
    return isinstance(owner, type) and hasattr(function, "__self__")
