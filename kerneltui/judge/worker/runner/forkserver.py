"""Forks runners from a copy of the worker that is made before it loads the problem, and so knows no answer.

It must do no tensor work: CUDA does not survive a fork, and after OpenMP has run a child hangs.
"""

import os
import shutil
import socket
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec

from kerneltui.judge import protocol
from kerneltui.judge.confinement import PROBLEM_FOLDER, enter_sandbox
from kerneltui.judge.worker.runner.server import keep_log, serve
from kerneltui.judge.worker.runner.triton.compiler import serve_compiler
from kerneltui.problem.source import is_block
from kerneltui.sandbox import confine
from kerneltui.sandbox.access import Access
from kerneltui.sandbox.loaded import loaded_access
from kerneltui.sandbox.process import signal_group

_Request = tuple[str, bool] | int  # a new runner's folder and whether it only compiles, or the id of one to end


class ForkServer:
    """The worker's end. When the worker dies, the server ends its runners and removes the scratch folder.

    A runner is confined before `server.serve` is called. It may read `access`, the problem's folder, and what the
    worker has loaded by the time of the fork.
    """

    def __init__(self, setup: protocol.Setup, access: Access, engine: socket.socket) -> None:
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork() == 0:
            try:
                engine.close()
                self._channel.close()
                os.setsid()
                _serve(theirs, setup, access)
            finally:
                shutil.rmtree(setup.scratch, ignore_errors=True)
                os._exit(0)
        theirs.close()

    def fork(self, folder: Path, shared_file: int | None, compiler: bool) -> tuple[int, socket.socket]:
        """A new runner's id and socket. It leads its process group, and may write only in `folder`."""
        ours, theirs = socket.socketpair()
        with theirs:
            return self._ask((str(folder), compiler), [theirs.fileno(), *([shared_file] if shared_file else [])]), ours

    def end(self, pid: int) -> int:
        """End a runner with all that it started, and return its exit code."""
        return self._ask(pid, [])

    def _ask(self, request: _Request, files: list[int]) -> int:
        socket.send_fds(self._channel, [msgspec.json.encode(request)], files)
        if not (answer := self._channel.recv(64)):
            raise ConnectionError("the fork server ended")
        return int(answer)


def _serve(channel: socket.socket, setup: protocol.Setup, access: Access) -> None:
    runners: set[int] = set()
    with suppress(ConnectionError):
        while (received := socket.recv_fds(channel, 8192, 2))[0]:
            request, files = msgspec.json.decode(received[0], type=_Request), received[1]
            if isinstance(request, tuple):
                if not (answer := os.fork()):
                    channel.close()
                    _become_runner(setup, access, Path(request[0]), request[1], files)
                with suppress(OSError):  # both sides set the group, so that it is there whichever runs first
                    os.setpgid(answer, answer)
                runners.add(answer)
                for file in files:
                    os.close(file)
            else:
                runners.remove(request)
                answer = _end(request)
            channel.send(str(answer).encode())
    for pid in runners:
        _end(pid)


def _end(pid: int) -> int:
    signal_group(pid)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _become_runner(setup: protocol.Setup, access: Access, folder: Path, compiler: bool, files: list[int]) -> NoReturn:
    try:
        os.setpgid(0, 0)
        confine.die_with_parent()
        scratch = Path(setup.scratch)
        enter_sandbox(setup.spec, folder, access | loaded_access(scratch) | Access((str(scratch / PROBLEM_FOLDER),)))
        channel = socket.socket(fileno=files[0])
        keep_log(folder)
        if compiler:
            serve_compiler(channel, folder)
        else:
            block_folder = scratch / PROBLEM_FOLDER if is_block(setup.spec.problem) else None
            serve(channel, setup.spec.target, folder, files[1] if files[1:] else None, block_folder)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
