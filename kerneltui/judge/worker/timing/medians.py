"""Medians with intervals, and what may have disturbed them."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import psutil

from kerneltui.hardware import cpu, nvml
from kerneltui.judge.worker.device import cuda
from kerneltui.judge.worker.device.interface import Backend, Reading, clock

TRIES = 3  # of a timing that is disturbed
WARM_UP = 3
FEWEST, MOST = 9, 60
_FREE_HOST_MS = 0.3
_FREE_STEP_HOST_MS = 1.0  # autograd and the second pass add to the Python time of any training step
_RESOLUTION_MS = 0.0002
_DRIFT = 0.002  # medians of one kernel differ by this much from run to run, however many calls each has

_Timed = TypeVar("_Timed")


class Interval(NamedTuple):
    median: float
    low: float
    high: float


def interval(times: Sequence[float], clock_ms: float) -> Interval:
    """The median and its 95% interval from order statistics, less what the clock reads for no work."""
    ordered = sorted(max(ms - clock_ms, _RESOLUTION_MS) for ms in times)
    count, median = len(ordered), statistics.median(ordered)
    outside, chance = 0, 0.0
    while (chance := chance + math.comb(count, outside) / 2**count) <= 0.025:
        outside += 1
    edge, least = max(0, outside - 1), max(median * _DRIFT, _RESOLUTION_MS / 2)
    return Interval(median, min(ordered[edge], median - least), max(ordered[-1 - edge], median + least))


def enough(count: int, seconds: float, budget: float) -> bool:
    """Whether to stop timing. Only calls of a second or so get fewer than it takes for a 95% interval."""
    return count >= MOST or (count >= FEWEST and seconds > budget) or (count >= 3 and seconds > 25 * budget)


class Series:
    """The calls of one model. If the GPU outran Python in every warm-up, a lead would only hide part of the wait."""

    def __init__(self, training: bool = False) -> None:
        self._readings: list[Reading] = []
        self._free_ms = _FREE_STEP_HOST_MS if training else _FREE_HOST_MS

    @property
    def lead(self) -> bool:
        return len(self._readings) < WARM_UP or not all(reading.outran for reading in self._readings[:WARM_UP])

    def add(self, reading: Reading) -> None:
        self._readings.append(reading)

    def call(self, backend: Backend, model: Callable[..., Any], inputs: list[Any]) -> Any:
        backend.start_clock(lambda: None, self.lead)
        result = model(*inputs)
        backend.stop_clock()
        self.add(backend.read_clock())
        return result

    @property
    def times(self) -> list[float]:
        return [reading.ms for reading in self._readings[WARM_UP:]]

    @property
    def hidden_ms(self) -> float:
        """Python's time for a call beyond what is free, if the lead hid it."""
        least = min(reading.host_ms for reading in self._readings[WARM_UP:])
        return max(0.0, least - self._free_ms) if self.lead else 0.0


def empty_clock_ms(backend: Backend) -> float:
    return statistics.median(clock(backend, lambda: None) for _ in range(15))


def median_time(backend: Backend, model: Callable[..., Any], inputs: Callable[[], list[Any]], clock_ms: float) -> float:
    series, started = Series(), time.perf_counter()
    while not enough(len(series.times), time.perf_counter() - started, 0.2):
        series.call(backend, model, inputs())
    return interval(series.times, clock_ms).median


class Repeats:
    """Tries a disturbed timing again. On the CPU all builds wait meanwhile, so one that stays busy is spared."""

    def __init__(self, patient: bool) -> None:
        self._patient, self._stays_busy = patient, False

    def until_clean(self, attempt: Callable[[], _Timed], disturbed: Callable[[_Timed], str], insist: bool) -> _Timed:
        result = attempt()
        for _ in range(TRIES - 1 if insist or self._patient or not self._stays_busy else 0):
            result = attempt() if disturbed(result) else result
        self._stays_busy = bool(disturbed(result))
        return result


class Lookout:
    """Made before a timing, and asked after it."""

    def __init__(self, card: nvml.Card | None, ours: Sequence[psutil.Process]) -> None:
        self._card, self._ours, self._started = card, ours, time.time()
        self._others_before = 0.0 if card else self._others_seconds()

    def _others_seconds(self) -> float:
        own = 0.0
        for process in self._ours:
            with suppress(psutil.Error):
                own += sum(process.cpu_times()[:2])
        return cpu.busy_seconds() - own

    def disturbance(self, times: Sequence[float] = ()) -> str:
        if not self._card:
            used = self._others_seconds() - self._others_before - 0.03  # less the grain of the kernel's counts
            share = used / (time.time() - self._started) / cpu.cores()
            return f"other processes used {share:.0%} of the cores" if share > 0.25 else ""
        pids = []
        for process in self._ours:
            with suppress(OSError):
                pids += [process.pid] if nvml.uses_cuda(process.pid) else []
        if unusual := [reason for reason in nvml.sample(self._card).throttles if reason != nvml.POWER_CAP]:
            return f"the GPU was throttled: {', '.join(unusual)}"
        busy = cuda.takes_turns() or nvml.busy_strangers(self._card, pids, self._started)
        if busy is None and times:  # the driver cannot say, but sharing a GPU scatters the times
            first, _, third = statistics.quantiles(times, n=4)
            busy = third > 1.1 * first + 0.002
        return "another process used the GPU" if busy else ""
