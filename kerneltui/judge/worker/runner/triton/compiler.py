"""What a runner may have compiled, and the process that does it. Both take data alone, and run none of it."""

import os
import socket
from pathlib import Path
from typing import Any

import msgspec

from kerneltui.judge import protocol
from kerneltui.judge.worker.runner.messages import Report
from kerneltui.records.base import Record

REQUEST, ANSWER = "request", "answer"  # files in the compiler's folder
FIRST_STAGE = "ttgir"  # the stages before it run the candidate's Python


class Kernel(Record, tag=True):
    """Answered with a Lowered."""

    ir: str  # Triton IR without source locations, so that the same code is the same request in any file
    target: tuple[str, int, int]
    options: dict[str, Any]
    environment: dict[str, str]  # the variables that steer the compiler


class Lowered(Record):
    stages: dict[str, Any]  # the text or the binary of each
    metadata: dict[str, Any]


class Launcher(Record, tag=True):
    """The C module that Triton builds for each signature, and one for the driver. Answered with its library."""

    name: str
    file: str
    source: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


def compile_request(request: bytes, folder: Path) -> bytes:
    asked = msgspec.msgpack.decode(request, type=Kernel | Launcher)
    return msgspec.msgpack.encode(_lower(asked, folder)) if isinstance(asked, Kernel) else _build(asked, folder)


def _lower(kernel: Kernel, folder: Path) -> Lowered:
    from triton._C.libtriton import get_cache_invalidating_env_vars, ir
    from triton.backends.compiler import GPUTarget, Language
    from triton.compiler.compiler import make_backend

    os.environ.update(kernel.environment)
    if get_cache_invalidating_env_vars().keys() != kernel.environment.keys():
        raise ValueError("the request sets variables that are not the compiler's")
    backend = make_backend(GPUTarget(*kernel.target))
    options = backend.parse_options(
        {name: tuple(it) if isinstance(it, list) else it for name, it in kernel.options.items()}
    )
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, Language.TRITON)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    os.chdir(folder)
    Path("kernel.ttir").write_text(kernel.ir, encoding="utf-8")
    code = ir.parse_mlir_module("kernel.ttir", context)
    code.context = context
    lowered = Lowered({}, {})
    for name in list(stages)[list(stages).index(FIRST_STAGE) :]:
        code = stages[name](code, lowered.metadata)
        lowered.stages[name] = code if isinstance(code, bytes) else str(code)
    return lowered


def _build(launcher: Launcher, folder: Path) -> bytes:
    from triton.runtime.build import _build

    (source := folder / Path(launcher.file).name).write_text(launcher.source, encoding="utf-8")
    return Path(_build(launcher.name, str(source), str(folder), *launcher.arguments, **launcher.keywords)).read_bytes()


def serve_compiler(channel: socket.socket, folder: Path) -> None:
    """The whole life of a compiler, from just after the fork: one request. A failure ends it without a report."""
    protocol.receive(channel)
    (folder / ANSWER).write_bytes(compile_request((folder / REQUEST).read_bytes(), folder))
    channel.sendall(protocol.frame(msgspec.msgpack.encode(Report())))
