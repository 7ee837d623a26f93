"""The process in which a candidate runs. It is confined, and it never sees an answer."""

import faulthandler
import os
import pickle
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import msgspec
import torch

from kerneltui.build.candidate import MODEL_FILE
from kerneltui.build.compiler import first_errors
from kerneltui.build.languages import TRITON
from kerneltui.judge import protocol
from kerneltui.judge.worker.common import loading, tensors
from kerneltui.judge.worker.common.faults import CandidateFault, is_out_of_memory
from kerneltui.judge.worker.device import BACKENDS
from kerneltui.judge.worker.runner.call import Caller
from kerneltui.judge.worker.runner.instance import CandidateInstance
from kerneltui.judge.worker.runner.launches import with_packing
from kerneltui.judge.worker.runner.messages import (
    LOG,
    MAX_REPORT_BYTES,
    Attach,
    Call,
    ForceConfig,
    Instantiate,
    Load,
    Order,
    Overwrite,
    Profile,
    ReleaseMemory,
    Report,
    StandIn,
    Weigh,
)
from kerneltui.judge.worker.runner.own_kernels import Meter
from kerneltui.judge.worker.runner.triton import faults, hooks
from kerneltui.records.hardware import TargetName
from kerneltui.records.verdict import KernelInfo, Outcome
from kerneltui.text import scrub


class Runner:
    """Orders come in a fixed sequence: Attach, StandIn and its calls, Load, Instantiate, and then any."""

    def __init__(self, target: TargetName, folder: Path, shared_file: int | None, channel: socket.socket) -> None:
        self._target, self._backend, self._folder, self._shared_file = target, BACKENDS[target](), folder, shared_file
        self._meter, self._channel, self._asking = Meter(), channel, threading.Lock()
        self._autotuning: hooks.Autotuning | None = None
        self._attached: tuple[torch.Tensor, Caller] | None = None  # with the inbox
        self._make: Callable[[int], torch.nn.Module] | None = None
        self._model: CandidateInstance | Callable[..., Any] | None = None

    def obey(self, order: Order) -> Report:
        backend = self._backend
        match order, self._attached, self._model:
            case Attach(handle, inbox_bytes, outbox_bytes), None, _:
                shared = backend.attach(handle or self._shared_file or 0, inbox_bytes + outbox_bytes)
                self._attached = (
                    shared[:inbox_bytes],
                    Caller(backend, shared[:inbox_bytes], shared[inbox_bytes:], self._meter),
                )
            case StandIn(outputs), _, _:
                self._model = lambda *inputs: [torch.empty_like(output, device=backend.device) for output in outputs]
            case Load() as load, _, _:
                self._load(load)
            case Instantiate(seed, weights, renewal, kernels_off, training), (inbox, _), _ if self._make:
                self._meter.off, self._model = kernels_off, None
                model = self._make(seed).train() if training else self._make(seed)
                self._model = CandidateInstance(model, tensors.unpack(weights.nest, inbox), renewal, backend.device)
                backend.synchronize()
                return Report(unplaced=self._model.unplaced)
            case Overwrite(weights), (inbox, _), CandidateInstance() as instance:
                instance.overwrite(tensors.unpack(weights.nest, inbox))
                backend.synchronize()
            case Call() as call, (_, caller), CandidateInstance() as instance:
                report = caller.call(instance, instance.weights, call)
                if tuning := self._autotuning:
                    taken = "; ".join(f"{name} at {config}" for name, config in tuning.taken.items())
                    report = msgspec.structs.replace(report, configs=tuning.most, forced_configs=taken)
                return msgspec.structs.replace(report, changed_weights=call.watched and instance.changed_weights())
            case Call() as call, (_, caller), stand_in if stand_in:
                return caller.call(stand_in, [], call)
            case Profile(inputs), (_, caller), CandidateInstance() as instance:
                return self._profile(instance, lambda: caller.inputs(inputs))
            case Weigh(inputs), (_, caller), CandidateInstance() as instance:
                return self._weigh(instance, caller.inputs(inputs))
            case ForceConfig(place), _, _ if self._autotuning:
                self._autotuning.forced, self._autotuning.taken = place, {}
            case ReleaseMemory(), attached, _:
                if attached:
                    attached[1].release_outputs()
                backend.release_memory()
            case _:
                raise AssertionError(f"{type(order).__name__} came out of turn")
        return Report()

    def _load(self, order: Load) -> None:
        problem = loading.run_problem(order.problem_folder, order.sizes)
        if order.withheld:
            sys.modules[problem.__name__] = _without(problem, order.withheld)
        try:
            if hooks.may_use_triton(self._folder):
                hooks.compile_through(self._ask_to_compile)
                hooks.meter_launches(self._meter, self._folder)
                self._autotuning = hooks.Autotuning()
            kernel = loading.load_kernel(self._folder, self._target)
            if kernel and not (self._folder / TRITON.kernel_file).exists():
                self._meter.meter_module(kernel)
            self._meter.meter_frameworks((self._folder / MODEL_FILE).read_text(encoding="utf-8"), self._folder)
            kind = getattr(loading.run_candidate(self._folder), "ModelNew", None)
        except CandidateFault:
            raise
        except Exception as error:
            built = Path(traceback.extract_tb(error.__traceback__)[-1].filename).name == "cpp_extension.py"
            reason = first_errors(scrub(str(error))) if built else _fault_of(error, self._folder)[1]
            raise CandidateFault("build_failed", reason) from error
        if not (isinstance(kind, type) and issubclass(kind, torch.nn.Module)):
            raise CandidateFault("build_failed", "model.py must define `class ModelNew`, a torch.nn.Module")
        self._make = lambda seed: loading.build_model(kind, problem, seed, self._backend.device)

    def _ask_to_compile(self, request: bytes) -> bytes:
        """Called in the midst of an order, also from autograd's thread. Others may get the device meanwhile."""
        if len(message := msgspec.msgpack.encode(Report(compile=request))) > MAX_REPORT_BYTES:
            return b""
        if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()
        with self._asking:
            self._channel.sendall(protocol.frame(message))
            return protocol.receive(self._channel)

    def _profile(self, instance: CandidateInstance, fresh_inputs: Callable[[], Any]) -> Report:
        def profile(renew: bool) -> tuple[KernelInfo, ...]:
            inputs = fresh_inputs()
            self._backend.start_clock(lambda: None)
            self._backend.synchronize()
            self._meter.calls = 0
            return self._meter.profile(lambda: instance(*inputs, renew=renew), self._folder, self._backend.describe())

        kernels, own_calls = profile(renew=True), self._meter.calls
        if instance.repacks:
            with suppress(Exception):  # it only informs
                instance(*fresh_inputs(), renew=False)
                kernels = with_packing(kernels, profile(renew=False))
        return Report(kernels=kernels, own_calls=own_calls)

    def _weigh(self, instance: CandidateInstance, inputs: Any) -> Report:
        meter, forward = self._meter, list[int]()
        meter.calls, kept = 0, instance.kept_bytes()
        peak = self._backend.peak_bytes(lambda: instance(*inputs, before_backward=lambda: forward.append(meter.calls)))
        return Report(own_calls=meter.calls, backward_calls=meter.calls - forward[0], peak_bytes=peak + kept)


def _without(problem: ModuleType, withheld: Mapping[str, str]) -> ModuleType:
    """What the candidate imports. A kernel that took a size from it would write far beyond a smaller output."""

    def missing(name: str) -> NoReturn:
        if name in withheld:
            raise CandidateFault("wrong", withheld[name])
        raise AttributeError(f"module {problem.__name__!r} has no attribute {name!r}")

    shown = ModuleType(problem.__name__)
    vars(shown).update({name: value for name, value in vars(problem).items() if name not in withheld})
    vars(shown).setdefault("__getattr__", missing)
    return shown


def _fault_of(error: BaseException, folder: Path) -> tuple[Outcome, str]:
    uncompiled = faults.compile_fault(error, folder, folder / LOG)
    return ("build_failed", uncompiled) if uncompiled else ("crashed", faults.explain(error))


def keep_log(folder: Path) -> None:
    log = os.open(folder / LOG, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(2, all_threads=False)


def serve(
    channel: socket.socket, target: TargetName, folder: Path, shared_file: int | None, block_folder: Path | None
) -> None:
    """The whole life of a runner, from just after the fork.

    A block's file imports its library, which takes seconds, and makes no tensor. A runner that is forked ahead does
    that while another is checked. The fork server must not: an import may start CUDA.
    """
    torch.set_grad_enabled(False)
    runner = None
    while True:
        try:
            runner = runner or Runner(target, folder, shared_file, channel)
            if ahead := block_folder:
                block_folder = None
                with suppress(Exception):  # `Load` runs the file again, and reports it
                    loading.run_problem(ahead, {})
            report = runner.obey(pickle.loads(protocol.receive(channel)))
        except CandidateFault as fault:
            report = Report(fault=(fault.outcome, fault.reason), out_of_memory=is_out_of_memory(fault))
        except BaseException as error:
            report = Report(fault=_fault_of(error, folder), out_of_memory=is_out_of_memory(error))
        channel.sendall(protocol.frame(msgspec.msgpack.encode(report)))
        if runner is None:
            return
