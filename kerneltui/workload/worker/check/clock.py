"""Times runs by the wall clock. The models take turns, so that a drift of the machine falls on all alike."""

import itertools
import math
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil
import torch
from torch._C._autograd import DeviceType
from torch.profiler import ProfilerActivity

from kerneltui.judge.worker.timing.medians import Lookout
from kerneltui.workload.worker.check.bench import Bench

_WARM_UPS = 3  # a compiled CUDA graph is warmed up, captured and replayed
_LEAST_ROUNDS, _MOST_ROUNDS = 9, 61
_CLEAR_ROUNDS = 5  # will do for slow runs if no two models' times overlap; the fewest in which one can be told faster
_SECONDS = 8.0  # after which no round but the least ones starts
_TURN_SECONDS = 0.02  # a quicker run is repeated in its turn
_ONE_SIDED_95 = 1.645


def _milliseconds(bench: Bench, model: torch.nn.Module) -> float:
    bench.prepare(model)
    started = time.perf_counter()
    bench.work(model)
    return (time.perf_counter() - started) * 1000


@contextmanager
def _looking_out(bench: Bench) -> Iterator[None]:
    """It only informs, so a machine that hides its load fails no check."""
    lookout, bench.disturbed = None, ""
    with suppress(Exception):
        lookout = Lookout(bench.card, [psutil.Process()])
    yield
    with suppress(Exception):
        bench.disturbed = lookout.disturbance() if lookout else ""


def in_turn(
    bench: Bench, models: Sequence[torch.nn.Module], longer: int = 1, only_rank: bool = False
) -> list[list[float]]:
    """For each model, the milliseconds of one run in each round. `only_rank` ends as soon as their order is plain."""
    for model in models:
        if model not in bench.warm:
            bench.warm[model] = min(_milliseconds(bench, model) for _ in range(_WARM_UPS))
    repeats = min(20, math.ceil(_TURN_SECONDS * 1000 / max(bench.warm[model] for model in models)))
    times: list[list[float]] = [[] for _ in models]
    with bench.alone(), _looking_out(bench):
        end = time.monotonic() + _SECONDS * longer
        for done in range(_MOST_ROUNDS * longer):
            clear = done >= _CLEAR_ROUNDS and _apart(times)
            if (clear and only_rank) or (time.monotonic() > end and (clear or done >= _LEAST_ROUNDS * longer)):
                break
            for step in range(len(models)):
                place = (done + step) % len(models)
                times[place].append(statistics.median(_milliseconds(bench, models[place]) for _ in range(repeats)))
    return times


def gpu_ms(bench: Bench, model: torch.nn.Module) -> float | None:
    """For how long a GPU works in one run. The profiler slows all later launches, so this comes after every timing."""
    if not bench.on_gpu:
        return None
    with suppress(Exception), bench.alone():  # it only informs, and not every machine allows a profiler
        bench.prepare(model)
        with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as profiler:
            bench.work(model)
        events = profiler.profiler.kineto_results.events()
        spans = [(one.start_ns(), one.end_ns()) for one in events if one.device_type() == DeviceType.CUDA]
        return covered(spans) / 1e6 or None
    return None


def covered(spans: Iterable[tuple[int, int]]) -> int:
    """Kernels may overlap."""
    total = reached = 0
    for start, end in sorted(spans):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total


def _apart(times: Sequence[Sequence[float]]) -> bool:
    return all(max(quicker) < min(slower) for quicker, slower in itertools.pairwise(sorted(times, key=min)))


def speedup(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.median(theirs) / statistics.median(ours)


def is_faster(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    """Whether it won by more than chance explains, by Wilcoxon's signed-rank test on the rounds' ratios."""
    gains = sorted((math.log(other / mine) for mine, other in zip(ours, theirs, strict=True) if other != mine), key=abs)
    ranks = [math.copysign(rank, gain) for rank, gain in enumerate(gains, 1)]
    return sum(ranks) > _ONE_SIDED_95 * math.hypot(*ranks) and speedup(ours, theirs) > 1
