"""The judge's end of a runner: requests, and the caps on its time, memory and output."""

import pickle
import re
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from kerneltui.judge import protocol
from kerneltui.judge.interface import JudgeLostError
from kerneltui.judge.worker.common.faults import CandidateFault
from kerneltui.judge.worker.runner.forkserver import ForkServer
from kerneltui.judge.worker.runner.messages import LOG, MAX_REPORT_BYTES, Order, Report
from kerneltui.sandbox.process import signal_group
from kerneltui.text import read_log

MAX_OUTPUT_BYTES = 8 << 20
_TICK_SECONDS = 0.1
_OWN_WORK_SECONDS = 60.0
_REPORT = msgspec.msgpack.Decoder(Report)


class RunnerMemoryError(CandidateFault):
    """The device's memory ran out, which may or may not be the candidate's doing."""


class RunnerClient:
    """`waiting` is called while the runner works, and may raise to give up.

    `compile` answers the runner's requests for Triton's compiler. Without it, the process is itself such a compiler.
    """

    def __init__(
        self,
        server: ForkServer,
        folder: Path,
        shared_file: int | None,
        memory_limit: int,
        waiting: Callable[[], None],
        compile: Callable[[bytes], bytes] | None,
    ) -> None:
        self.folder = folder
        self.trusted = True  # until the candidate's code is loaded
        self._server, self._memory_limit, self._waiting = server, memory_limit, waiting
        self._compile = compile
        folder.mkdir(exist_ok=True)
        self.pid, self._channel = server.fork(folder, shared_file, compiler=compile is None)
        self._channel.settimeout(10)
        self._exit_code: int | None = None
        self._allowed = self._seconds_left = _OWN_WORK_SECONDS
        self.last_seconds = 0.0  # that the last order took

    def allow(self, seconds: float) -> None:
        """Set the time that the following requests may take together."""
        self._allowed = self._seconds_left = seconds

    def ask(self, order: Order) -> Report:
        try:
            started = time.perf_counter()
            report = self._exchange(pickle.dumps(order))
            while report.compile and self._compile:  # which is not charged, but is part of what the order took
                report = self._exchange(self._compile(report.compile))
                self.last_seconds = time.perf_counter() - started
            if report.fault:
                raise (RunnerMemoryError if report.out_of_memory else CandidateFault)(*report.fault)
        except CandidateFault as fault:
            if fault.outcome == "correct":
                raise CandidateFault("rejected", "the candidate wrote to the judge's channel") from fault
            if self.trusted and not isinstance(fault, RunnerMemoryError):
                raise JudgeLostError(f"a runner failed before any candidate was in it: {fault.reason}") from fault
            raise
        return report

    def ask_uncharged(self, order: Order) -> Report:
        """For an order that runs none of the candidate's code, and so takes none of its time."""
        left, self._seconds_left = self._seconds_left, _OWN_WORK_SECONDS
        try:
            return self.ask(order)
        finally:
            self._seconds_left = left

    def _exchange(self, request: bytes) -> Report:
        started = time.perf_counter()
        try:
            with suppress(ConnectionError):  # its last report may still be there to read
                self._channel.sendall(protocol.frame(request))
            while not select.select([self._channel], [], [], _TICK_SECONDS)[0]:
                self._waiting()
                self._enforce_caps(time.perf_counter() - started)
            report = _REPORT.decode(protocol.receive(self._channel, MAX_REPORT_BYTES))
        except EOFError as error:
            raise self._death() from error
        except (msgspec.DecodeError, TimeoutError) as error:
            raise CandidateFault("rejected", "the candidate wrote to the judge's channel") from error
        self.last_seconds = time.perf_counter() - started
        self._seconds_left -= self.last_seconds
        return report

    def _enforce_caps(self, waited: float) -> None:
        if waited > self._seconds_left:
            raise CandidateFault(
                "timeout", f"it did not finish within {self._allowed:g} s. Is there a deadlock or an endless loop?"
            )
        with suppress(OSError, psutil.Error):
            if (self.folder / LOG).stat().st_size > MAX_OUTPUT_BYTES:
                raise CandidateFault("rejected", f"it printed over {MAX_OUTPUT_BYTES >> 20} MB")
            runner = psutil.Process(self.pid)
            if runner.status() == psutil.STATUS_ZOMBIE:  # a child of it holds the channel open
                raise self._death()
            if sum(one.memory_info().rss for one in (runner, *runner.children(recursive=True))) > self._memory_limit:
                raise CandidateFault(
                    "crashed", f"it used over {self._memory_limit / 2**30:.1f} GB of the machine's memory"
                )

    def _death(self) -> CandidateFault:
        code, log = self.close(), read_log(self.folder / LOG)
        how = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        place = re.search(r'File "(?:.*/)?((?:model|kernel)\.py)", line (\d+)', log)
        last_words = log.partition("Fatal Python error")[0].strip()[-300:]
        reason = f"the process {how}{f' at {place[1]}:{place[2]}' if place else ''}"
        if code == -signal.SIGKILL:
            return KilledError("crashed", reason)
        return CandidateFault("crashed", f"{reason}: {last_words}" if last_words else reason)

    def kill(self) -> None:
        """Start its end without waiting for it."""
        if self._exit_code is None:
            signal_group(self.pid)

    def close(self) -> int:
        if self._exit_code is None:
            self._exit_code = self._server.end(self.pid)
            self._channel.close()
        return self._exit_code


class KilledError(CandidateFault):
    """SIGKILL comes from outside as a rule: an operator, or the kernel when memory is short."""
