"""Times the workload as it is, and then each call in it."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter
from typing import Any, NamedTuple

import torch

from kerneltui.judge.worker.common.tensors import tensors_in
from kerneltui.workload.worker.survey import NodeSums
from kerneltui.workload.worker.watching import CallId, next_node, watched

_MOST_RUNS, _ENOUGH_SECONDS = 5, 1.0
_ONE_RUN_SECONDS = 5.0  # in a shorter one, what happens only the first time could be much of the time


class Times(NamedTuple):
    """As shares of the whole run."""

    elapsed: dict[CallId, float]
    host: dict[CallId, float]


class _Stamp(NamedTuple):
    host: float
    event: Any  # on a GPU, when its stream gets there


def _stamp(device: torch.device) -> _Stamp:
    event: Any = None
    if device.type == "cuda":
        event = torch.cuda.Event(enable_timing=True)
        event.record()
    return _Stamp(perf_counter(), event)


def _between(first: _Stamp, last: _Stamp) -> tuple[float, float]:
    """Milliseconds on the device, and on the host. The device must be synchronized."""
    host = 1000 * (last.host - first.host)
    return (host if first.event is None else first.event.elapsed_time(last.event)), host


def _wall_ms(run: Callable[[], object], device: torch.device) -> float:
    synchronize: Callable[[], None] = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronize()
    started = perf_counter()
    run()
    synchronize()
    return 1000 * (perf_counter() - started)


def _turns(prepare: Callable[[], None]) -> Iterator[None]:
    started = perf_counter()
    for done in range(_MOST_RUNS):
        prepare()
        yield
        if perf_counter() - started > (_ENOUGH_SECONDS if done else _ONE_RUN_SECONDS):
            return


def total_ms(prepare: Callable[[], None], run: Callable[[], object], device: torch.device) -> float:
    return statistics.median(_wall_ms(run, device) for _ in _turns(prepare))


def time_calls(
    modules: Mapping[str, torch.nn.Module], prepare: Callable[[], None], run: Callable[[], object], device: torch.device
) -> Times:
    """From the fastest of a few runs. A call's time includes its backward pass."""
    return min((_timed_run(modules, run, device) for _ in _turns(prepare)), key=lambda timed: timed[0])[1]


def _timed_run(
    modules: Mapping[str, torch.nn.Module], run: Callable[[], object], device: torch.device
) -> tuple[float, Times]:
    spans: dict[CallId, tuple[_Stamp, _Stamp, tuple[int, int]]] = {}
    stamps: dict[int, list[_Stamp]] = defaultdict(list)  # around each run of one of autograd's nodes
    depth = 0

    def watcher(id: CallId, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal depth
        node, start = next_node(), _stamp(device)
        depth += 1
        try:
            result = forward(*args, **kwargs)
        finally:
            depth -= 1
        spans[id] = start, _stamp(device), (node, next_node())
        if not depth and torch.is_grad_enabled():
            for made in _nodes_behind(result, *spans[id][2]):
                noted = stamps[made._sequence_nr()]
                made.register_prehook(lambda *_, noted=noted: noted.append(_stamp(device)))
                made.register_hook(lambda *_, noted=noted: noted.append(_stamp(device)))
        return result

    with watched(modules, watcher):
        whole = _wall_ms(run, device)
    by_node = {node: list(map(_between, noted[::2], noted[1::2])) for node, noted in stamps.items()}
    backward = [NodeSums({node: sum(one[side] for one in runs) for node, runs in by_node.items()}) for side in (0, 1)]
    times = Times({}, {})
    for id, (start, end, nodes) in spans.items():
        for shares, forward_ms, sums in zip(times, _between(start, end), backward, strict=True):
            shares[id] = (forward_ms + sums.of(nodes)) / whole
    return whole, times


def _nodes_behind(result: Any, first: int, end: int) -> set[Any]:
    found: set[Any] = set()
    waiting = [one.grad_fn for one in tensors_in([result, getattr(result, "__dict__", None)])]
    while waiting:
        node: Any = waiting.pop()
        if node is not None and node not in found and first <= node._sequence_nr() < end:
            found.add(node)
            waiting += [before for before, _ in node.next_functions]
    return found
