"""The launcher: it loads torch once, then forks a worker for each of the engine's requests. See `judge.launcher`.

It must do no tensor work: CUDA does not survive a fork, and after OpenMP has run a child hangs.
"""

import gc
import os
import selectors
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

gc.disable()  # imports make many objects and no garbage

import msgspec

# Dispatch modes and the profiler import these two on first use, which would cost each runner seconds.
import torch._dynamo
import torch._inductor.config  # noqa: F401

from kerneltui.judge import protocol
from kerneltui.judge.confinement import PROBLEM_FOLDER, standing_access
from kerneltui.judge.worker.common.loaded_files import record_loads
from kerneltui.judge.worker.requests import serve
from kerneltui.judge.worker.runner.forkserver import ForkServer
from kerneltui.sandbox import confine
from kerneltui.sandbox.process import signal_group
from kerneltui.sandbox.syscalls import syscall_filter

syscall_filter()  # made once, for every runner

gc.freeze()
gc.enable()


def _launch_workers(requests: socket.socket) -> None:
    """Returns when the engine is gone, and its workers with it."""
    waiting = selectors.PollSelector()
    waiting.register(requests, selectors.EVENT_READ)
    workers: dict[socket.socket, tuple[int, str]] = {}  # the id and the scratch folder of each, by lifeline
    while waiting.get_map():
        ready = [key.fileobj for key, _ in waiting.select()]
        for lifeline in [lifeline for lifeline in workers if lifeline in ready]:
            waiting.unregister(lifeline)
            _end(*workers.pop(lifeline))
            lifeline.close()
        if requests not in ready:
            continue
        message, files, _, _ = socket.recv_fds(requests, 1 << 16, 2)
        if not message:
            waiting.unregister(requests)
            continue
        launch = msgspec.msgpack.decode(message, type=protocol.Launch)
        with socket.socket(fileno=files[0]) as engine:
            lifeline = socket.socket(fileno=files[1])
            if not (pid := os.fork()):
                for other in (requests, lifeline, *workers):
                    other.close()
                _become_worker(launch, engine)
        workers[lifeline] = pid, launch.scratch
        waiting.register(lifeline, selectors.EVENT_READ)
        with suppress(ConnectionError):
            lifeline.send(str(pid).encode())


def _end(worker: int, scratch: str) -> None:
    os.kill(worker, signal.SIGKILL)  # it may not have made its group yet
    signal_group(worker)
    os.waitpid(worker, 0)
    shutil.rmtree(scratch, ignore_errors=True)  # the engine may be dead, and the fork server not yet born


def _become_worker(launch: protocol.Launch, engine: socket.socket) -> NoReturn:
    try:
        os.setsid()
        confine.die_with_parent()
        engine.set_inheritable(False)
        os.chdir(launch.scratch)
        log = os.open(protocol.LOG, os.O_WRONLY | os.O_CREAT, 0o600)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)
        os.environ.update(launch.environment)
        tempfile.tempdir = None
        setup = msgspec.msgpack.decode(protocol.receive(engine), type=protocol.Setup)
        access = standing_access(setup.spec)
        server = ForkServer(setup, access, engine)
        record_loads(setup.spec.problem, Path(setup.scratch), Path(setup.scratch) / PROBLEM_FOLDER, access)
        # Read only now, so that they are not even in a runner's memory.
        os.environ.update(msgspec.msgpack.decode(protocol.receive(engine), type=dict[str, str]))
        serve(engine, setup, server)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


_launch_workers(socket.socket(fileno=int(sys.argv[1])))
os._exit(0)
