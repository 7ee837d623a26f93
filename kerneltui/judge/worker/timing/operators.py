"""PyTorch's time for each operator of a call.

Not by torch.profiler: it slows every later launch of its process, and a worker times PyTorch against candidates.
"""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kerneltui.judge.worker.common.tensors import tensors_in
from kerneltui.records.problem import OperatorTime

_MOST_OPERATORS = 30
_TIMED_CALLS = 5  # of an operator on the same shapes; the others are counted
_MOST_TIMED = 2_000
_LEAD_CYCLES = 500_000  # about 0.25 ms, in which Python queues the operator
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "_local_scalar_dense", "detach", "lift_fresh")

Stopwatch = Callable[[], float]  # gives milliseconds, once the device is idle


def operator_times(run: Callable[[], object], device: torch.device) -> tuple[OperatorTime, ...]:
    """The slowest first. `run` must have run before, so that no operator is loaded or tuned under the clock."""
    with _Timer(device) as timer:
        run()
    idle = [timer.clocked(lambda: None)[1] for _ in range(5)]
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    idle_ms = min(read() for read in idle)
    times = []
    for (name, shapes), reads in timer.stopwatches.items():
        calls = timer.calls[name, shapes]
        times.append(OperatorTime(name, shapes, calls, calls * statistics.median(read() - idle_ms for read in reads)))
    return tuple(sorted((one for one in times if one.time_ms > 0), key=lambda one: -one.time_ms)[:_MOST_OPERATORS])


class _Timer(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_gpu, self._timed = device.type == "cuda", 0
        self.calls: Counter[tuple[str, str]] = Counter()
        self.stopwatches: dict[tuple[str, str], list[Stopwatch]] = defaultdict(list)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, keywords = func.__name__.partition(".")[0], kwargs or {}
        if getattr(func, "is_view", False) or name.startswith(_NO_KERNEL):
            return func(*args, **keywords)
        key = name, " ".join(str(list(one.shape)) for one in tensors_in(args)[:6] if one.dim() and not one.is_nested)
        self.calls[key] += 1
        if self.calls[key] > _TIMED_CALLS or self._timed >= _MOST_TIMED:
            return func(*args, **keywords)
        result, stopwatch = self.clocked(lambda: func(*args, **keywords))
        self.stopwatches[key].append(stopwatch)
        self._timed += 1
        return result

    def clocked(self, run: Callable[[], Any]) -> tuple[Any, Stopwatch]:
        if not self._on_gpu:
            started = time.perf_counter()
            result = run()
            ms = 1000 * (time.perf_counter() - started)
            return result, lambda: ms
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_LEAD_CYCLES)
        start.record()
        result = run()
        end.record()
        return result, lambda: start.elapsed_time(end)
