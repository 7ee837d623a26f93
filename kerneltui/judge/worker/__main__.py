"""A judge's process: it answers the engine's requests, one at a time."""

import gc
import os
import select
import socket
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import msgspec

from kerneltui.judge import sandbox, wire
from kerneltui.judge.interface import DeviceBusyError
from kerneltui.judge.worker import loading, survey, verdict
from kerneltui.judge.worker.bench import CROWDED, Bench
from kerneltui.judge.worker.compiled import time_compiled
from kerneltui.judge.worker.faults import Cancelled
from kerneltui.judge.worker.forkserver import ForkServer
from kerneltui.judge.workspace import lay_out_problem
from kerneltui.records.errors import InputError


def _answer(bench: Bench, request: wire.Request) -> wire.Response:
    bench.compiling = request.compiling
    if request.task != "judge":
        lay_out_problem(bench.spec, bench.problem_folder)
    if request.task == "compile":
        return wire.Response(request.number, compiled=time_compiled(bench))
    with bench.working():
        try:
            if request.build:
                return wire.Response(request.number, verdict=verdict.judge(bench, request.build, request.thorough))
            bench.open_device()
            bench.baseline = survey.survey(bench)
            return wire.Response(request.number, baseline=bench.baseline)
        finally:
            bench.tidy()


def _respond(bench: Bench, request: wire.Request) -> wire.Response:
    try:
        return _answer(bench, request)
    except Cancelled:
        return wire.Response(request.number)
    except InputError as error:
        return wire.Response(request.number, failure="input", message=str(error))
    except DeviceBusyError as error:
        return wire.Response(request.number, failure="busy", message=str(error))
    except Exception as error:
        if "out of memory" not in str(error):
            traceback.print_exc()
            return wire.Response(request.number, failure="lost", message=loading.explain(error, ""))
    if bench.crowded():
        return wire.Response(request.number, failure="busy", message=CROWDED)
    return wire.Response(
        request.number, failure="input", message=f"the problem does not fit in memory. {survey.SMALLER}"
    )


def main() -> None:
    sandbox.die_with_parent()
    engine = socket.socket(fileno=int(sys.argv[1]))
    engine.set_inheritable(False)
    setup = msgspec.msgpack.decode(wire.receive(engine), type=wire.Setup)
    gc.disable()  # imports make many objects and no garbage
    # Dispatch modes and the profiler import these on first use, which would cost each runner seconds.
    import torch._dynamo
    import torch._inductor.config

    from kerneltui.judge.worker import cpu, cuda  # noqa: F401

    gc.freeze()
    gc.enable()
    server = ForkServer(setup.spec.target, Path(setup.scratch), engine)
    torch.set_grad_enabled(False)

    def give_up_if_asked() -> None:
        if select.select([engine], [], [], 0)[0]:
            raise Cancelled

    bench = Bench(setup, server, give_up_if_asked)
    with suppress(EOFError, ConnectionError):
        while True:
            request = msgspec.msgpack.decode(wire.receive(engine), type=wire.Request)
            if request.task != "cancel":
                engine.sendall(wire.frame(msgspec.msgpack.encode(_respond(bench, request))))
    os._exit(0)


main()
