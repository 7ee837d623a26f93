"""A worker's runners: a fresh one for each trial, and the memory that it shares with them."""

import itertools
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kerneltui.hardware.locks import DeviceLock
from kerneltui.judge.worker.device.interface import Backend
from kerneltui.judge.worker.runner.client import RunnerClient
from kerneltui.judge.worker.runner.compile_service import CompileService
from kerneltui.judge.worker.runner.forkserver import ForkServer
from kerneltui.judge.worker.runner.messages import Attach, ReleaseMemory


class SharedMemory:
    """The worker writes inputs and weights to the inbox, and a runner writes outputs to the outbox."""

    def __init__(self, backend: Backend, inbox_bytes: int, outbox_bytes: int) -> None:
        self.size = inbox_bytes + outbox_bytes
        shared, handle = backend.share(self.size)
        self.inbox, self.outbox = shared[:inbox_bytes], shared[inbox_bytes:]
        self.file = handle if isinstance(handle, int) else None
        self.attach = Attach(handle if isinstance(handle, bytes) else None, inbox_bytes, outbox_bytes)


class RunnerSupply:
    """With `ahead`, the next runner is forked early, so that its CUDA context is made while this one is checked."""

    def __init__(
        self,
        server: ForkServer,
        scratch: Path,
        shared: SharedMemory,
        memory_limit: int,
        waiting: Callable[[], None],
        lock: DeviceLock,
        ahead: bool,
    ) -> None:
        self._server, self._scratch, self._shared = server, scratch, shared
        self._memory_limit, self._waiting, self._ahead = memory_limit, waiting, ahead
        self._lock = lock
        self._numbers = itertools.count()
        self._spare: RunnerClient | None = None
        self._ending: list[tuple[RunnerClient, bool]] = []  # each with whether its folder stays

    @contextmanager
    def fresh(self, kept_as: str | None = None) -> Iterator[RunnerClient]:
        """With `kept_as`, the runner's folder lasts until another is kept, so that what it built is reused."""
        if kept_as:
            for old in self._scratch.glob("kept-*"):
                if old.name != f"kept-{kept_as}":
                    shutil.rmtree(old, ignore_errors=True)
            runner = self._fork(f"kept-{kept_as}")
        else:
            runner, self._spare = self._spare or self._fork(), None
        try:
            runner.ask(self._shared.attach)
            if self._ahead:
                self._spare = self._spare or self._fork()
            yield runner
        finally:
            runner.kill()
            self._ending.append((runner, bool(kept_as)))

    def settle(self) -> None:
        """Wait until no runner is starting or ending, since both use the device."""
        while self._ending:
            runner, kept = self._ending.pop()
            runner.close()
            if not kept:
                shutil.rmtree(runner.folder, ignore_errors=True)
        if self._spare:
            self._spare.allow(60)
            self._spare.ask(ReleaseMemory())

    def _fork(self, name: str = "") -> RunnerClient:
        folder = self._scratch / (name or f"run-{next(self._numbers)}")
        service = CompileService(self._fork_compiler, self._unlocked)
        return RunnerClient(self._server, folder, self._shared.file, self._memory_limit, self._waiting, service)

    def _fork_compiler(self) -> RunnerClient:
        folder = self._scratch / f"compile-{next(self._numbers)}"
        return RunnerClient(self._server, folder, None, self._memory_limit, self._waiting, None)

    @contextmanager
    def _unlocked(self) -> Iterator[None]:
        self.settle()
        with self._lock.held("free"):
            yield
