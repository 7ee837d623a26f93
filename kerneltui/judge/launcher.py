"""Starts workers by forking them from a process that has torch loaded, which saves seconds on each but the first.

    engine ─▶ launcher, one for each environment ─▶ worker ─▶ fork server ─▶ runners

The launcher is `python -m kerneltui.judge.worker`. It is started afresh with `launcher_environment`, so it never holds
a key. Each worker has a lifeline, a socket from the engine to the launcher. When the engine closes it or dies, the
launcher kills that worker's process group.
"""

import asyncio
import atexit
import os
import site
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

import kerneltui
from kerneltui import paths
from kerneltui.build.languages.triton import INTERPRET, interprets
from kerneltui.hardware import locks
from kerneltui.hardware.nvml import Card
from kerneltui.judge import protocol
from kerneltui.judge.interface import JudgeLostError
from kerneltui.runtime.toolchain import find_nvcc
from kerneltui.sandbox.environment import model_cache_environment, scratch_environment, toolchain_environment
from kerneltui.text import scrub


def launcher_environment(card: Card | None) -> dict[str, str]:
    """All that is read as Python starts or torch loads: one card, the allocator, and the same packages as ours."""
    environment = toolchain_environment()
    packages = [*environment.get("PYTHONPATH", "").split(os.pathsep), str(Path(kerneltui.__file__).parent.parent)]
    environment |= {
        "PYTHONPATH": os.pathsep.join(str(Path(folder).absolute()) for folder in packages if folder),
        "PYTHONUSERBASE": site.getuserbase(),
        "PATH": os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)]),  # for ninja
        "CUDA_VISIBLE_DEVICES": card.uuid if card else "",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "GOMP_SPINCOUNT": "20000",  # idle threads must not spin into the other process's timing
    }
    if card is None:  # reuse freed memory as the GPU's allocator does, or page faults would be most of a timing
        environment |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
        environment |= {INTERPRET: "1"} if interprets() else {}
    elif (nvcc := find_nvcc()) and (nvcc.parent.parent / "include/cuda.h").exists():
        environment.setdefault("CUDA_HOME", str(nvcc.parent.parent))
    return environment


def worker_environment(scratch: Path) -> dict[str, str]:
    """What a worker adds after the fork."""
    ours = {"KERNELTUI_LOCKS": str(locks.folder()), "KERNELTUI_CACHE": str(paths.cache_dir())}
    return scratch_environment(scratch) | model_cache_environment() | ours


class WorkerProcess:
    """A worker, which leads its process group. Its id cannot be reused before `end`."""

    def __init__(self, pid: int, lifeline: socket.socket) -> None:
        self.pid, self._lifeline = pid, lifeline

    async def end(self) -> None:
        """Kill it, and wait until it is gone."""
        if self._lifeline.fileno() >= 0:
            self._lifeline.shutdown(socket.SHUT_WR)
            with self._lifeline.dup() as answer:
                self._lifeline.close()  # a second caller returns at once
                await _read(answer)


async def launch(card: Card | None, scratch: Path, channel: socket.socket) -> WorkerProcess:
    """Start a worker that answers on `channel`. Raises JudgeLostError when its launcher ends, as on a broken torch."""
    launcher = _launcher_for(launcher_environment(card))
    lifeline, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    lifeline.setblocking(False)
    try:
        with theirs:
            launcher.send(protocol.Launch(str(scratch), worker_environment(scratch)), channel, theirs)
        if not (pid := await _read(lifeline)):
            raise launcher.failure()
    except BaseException:
        lifeline.close()
        raise
    return WorkerProcess(int(pid), lifeline)


async def _read(lifeline: socket.socket) -> bytes:
    """Empty once the launcher has closed its end."""
    try:
        return await asyncio.get_running_loop().sock_recv(lifeline, 64)
    except ConnectionError:
        return b""


class _Launcher:
    """It lasts as long as this process, and belongs to no event loop."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._log = os.fdopen(os.memfd_create("launcher.log"), "rb")
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kerneltui.judge.worker", str(theirs.fileno())],
                cwd="/",
                env=environment | {"TORCHINDUCTOR_CACHE_DIR": tempfile.gettempdir()},  # or importing torch makes one
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        atexit.register(self._end)

    def send(self, request: protocol.Launch, channel: socket.socket, lifeline: socket.socket) -> None:
        try:
            socket.send_fds(self._requests, [msgspec.msgpack.encode(request)], [channel.fileno(), lifeline.fileno()])
        except ConnectionError as error:
            raise self.failure() from error

    def failure(self) -> JudgeLostError:
        self._end()
        log = os.pread(self._log.fileno(), 1 << 20, 0).decode(errors="replace")
        return JudgeLostError(": ".join(["the judge's process ended", *scrub(log).strip().splitlines()[-1:]]))

    def _end(self) -> None:
        self.process.kill()
        self.process.wait()


_launchers: dict[object, _Launcher] = {}


def _launcher_for(environment: dict[str, str]) -> _Launcher:
    key = frozenset(environment.items()), frozenset(os.sched_getaffinity(0))
    if key not in _launchers or _launchers[key].process.poll() is not None:
        _launchers[key] = _Launcher(environment)
    return _launchers[key]
