"""The worker's answers to one runner's compile requests."""

import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager

from kerneltui.build.languages.interface import BUILD_SECONDS
from kerneltui.judge.worker.common.faults import CandidateFault
from kerneltui.judge.worker.runner.client import RunnerClient
from kerneltui.judge.worker.runner.messages import Compile
from kerneltui.judge.worker.runner.triton.cache import CompileCache
from kerneltui.judge.worker.runner.triton.compiler import ANSWER, REQUEST

MAX_REQUESTS = 2_000


class CompileService:
    """`fork` gives a fresh compiler, and inside `unlocked` others may use the device."""

    def __init__(self, fork: Callable[[], RunnerClient], unlocked: Callable[[], AbstractContextManager[None]]) -> None:
        self._fork, self._unlocked, self._cache = fork, unlocked, CompileCache()
        self._seconds_left, self._requests = BUILD_SECONDS, 0

    def __call__(self, request: bytes) -> bytes:
        """Empty if it does not compile. The runner then tries for itself, and so meets Triton's own error."""
        self._requests += 1
        if self._requests > MAX_REQUESTS:
            raise self._too_much()
        if answer := self._cache.get(request):
            return answer
        with self._unlocked():
            if answer := self._compile(request):
                self._cache.put(request, answer)
        return self._cache.get(request) or answer  # reading it lets the profilers read it too

    def _compile(self, request: bytes) -> bytes:
        compiler = self._fork()
        compiler.trusted = False
        compiler.allow(self._seconds_left)
        try:
            (compiler.folder / REQUEST).write_bytes(request)
            compiler.ask(Compile())
            return (compiler.folder / ANSWER).read_bytes()
        except CandidateFault as fault:
            if fault.outcome == "timeout":
                raise self._too_much() from None
            return b""
        finally:
            self._seconds_left -= compiler.last_seconds
            compiler.close()
            shutil.rmtree(compiler.folder, ignore_errors=True)

    def _too_much(self) -> CandidateFault:
        return CandidateFault(
            "build_failed",
            f"Triton was still compiling at request {self._requests}, and the limit is {BUILD_SECONDS:.0f} s or "
            f"{MAX_REQUESTS:,} requests. Use smaller tiles, less unrolling and fewer autotune configurations, and do "
            "not make a size that varies a tl.constexpr",
        )
