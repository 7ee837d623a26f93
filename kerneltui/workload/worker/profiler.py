"""The profile of a workload, step by step. It is the program of the workload's process."""

import gc
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kerneltui.hardware.locks import DeviceLock
from kerneltui.judge.worker.common.loading import seed_everything
from kerneltui.judge.worker.device import BACKENDS
from kerneltui.judge.worker.device.interface import Backend
from kerneltui.judge.worker.timing import roofline
from kerneltui.problem.source import WEIGHTS_FILE
from kerneltui.records.errors import InputError
from kerneltui.runtime.weights import weights_of
from kerneltui.workload.blocks import NOT_NAMED, Block, Profile, ProfileRequest
from kerneltui.workload.worker import child, timing
from kerneltui.workload.worker.capture import capture, choose_samples, save
from kerneltui.workload.worker.check.bench import copy_of
from kerneltui.workload.worker.check.effects import can_be_compared
from kerneltui.workload.worker.cutting import Cutter
from kerneltui.workload.worker.groups import Group, Instance, group_calls, read_instances
from kerneltui.workload.worker.survey import Call, survey
from kerneltui.workload.worker.watching import CallId, watched

_MOST_SHAPES = 8
_MOST_GAIN = 1000.0


class _Rates(NamedTuple):
    """For each millisecond."""

    bytes: float
    flops: float


class _Watched(NamedTuple):
    total_ms: float
    times: timing.Times
    rates: _Rates
    instances: dict[str, Instance]
    groups: list[Group]  # the largest share first
    uncheckable: str


def profile(request: ProfileRequest) -> Profile:
    """Raises InputError."""
    path, samples, backend = Path(request.workload), Path(request.samples), BACKENDS[request.target]()
    lock = DeviceLock(request.lock)
    torch.compiler.set_stance("force_eager")  # compiled code calls no module
    seen = _watch(request, backend, lock)
    gc.collect()  # the model is gone, which leaves room for each block's own copy
    backend.release_memory()
    torch.set_default_dtype(torch.float32)
    cutter, blocks = Cutter(path, Path(request.out), samples, seen.instances, backend), []
    for group in seen.groups:
        with lock.held("free" if group.reason else "shared"):
            blocks.append(_block(group, cutter.cut_out(group), seen))
    return Profile(seen.total_ms, tuple(blocks), seen.uncheckable)


def _watch(request: ProfileRequest, backend: Backend, lock: DeviceLock) -> _Watched:
    path, samples = Path(request.workload), Path(request.samples)
    seed_everything(0)
    workload = child.load(path)
    with child.blamed(path, "get_model()"):
        model = workload.get_model()
    modules, what = _modules_of(model, backend.device), "run(model)"

    def prepare() -> None:
        """So that every run makes the same calls."""
        seed_everything(0)
        model.zero_grad()

    def run() -> object:
        with child.blamed(path, what):
            return workload.run(model)

    def run_in_steps() -> object:
        with watched(modules, giving_way):
            return run()

    def giving_way(id: CallId, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            lock.give_way(backend.synchronize)
        return forward(*args, **kwargs)

    with lock.held("shared"):
        uncheckable = _why_no_copy(model, path)
        has_results = can_be_compared(run_in_steps())
    what = "run(model), called again,"
    total_ms, times, rates = 1.0, timing.Times({}, {}), _Rates(1.0, 1.0)
    if not request.classes:
        with lock.held("alone"):
            total_ms = timing.total_ms(prepare, run, backend.device)
            times, rates = timing.time_calls(modules, prepare, run, backend.device), _rates(backend)
    with lock.held("shared"):
        prepare()
        if not (calls := survey(modules, run_in_steps, request.classes)):
            raise InputError("run(model) calls neither the model that it is given nor any module of it")
        instances, tensors = read_instances(modules)
        groups = sorted(group_calls(calls, instances), key=lambda group: -_share(group.calls, times.elapsed))
        for group in groups if request.only else ():
            if not {group.name, group.instance.class_name, *group.paths} & set(request.only):
                group.reason = group.reason or NOT_NAMED
        choose_samples(groups)
        recorded = {call.id.path for group in groups for call in group.samples}
        keys = {key for name in recorded for key in instances[name].tensor_paths.values()}
        save({key: tensor.detach() for key, tensor in tensors.items() if key in keys}, samples / WEIGHTS_FILE)
        prepare()
        capture(modules, instances, groups, run_in_steps, samples)
    if not (has_results or any(call.phase == "training" for call in calls)):
        uncheckable = "run(model) returns no tensor and makes no gradient. Return its results"
    return _Watched(total_ms, times, rates, instances, groups, uncheckable)


def _why_no_copy(model: torch.nn.Module, path: Path) -> str:
    try:
        copy_of(model, path)
    except InputError as error:
        return str(error)
    return ""


def _modules_of(model: object, device: torch.device) -> dict[str, torch.nn.Module]:
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"get_model() must return a torch.nn.Module, and it returned a {type(model).__name__}")
    places = {weight.device.type for weight in weights_of(model).values()}
    if places and device.type not in places:
        raise InputError(
            f"the model is on {' and '.join(sorted(places))}, and the target is {device.type}. "
            "Move it in get_model(), or give another --target"
        )
    return dict(model.named_modules())


def _rates(backend: Backend) -> _Rates:
    """The hardware's peaks, or where it tells none, the rates that PyTorch reaches."""
    if (peaks := backend.peaks()) and peaks.half_flops_per_s:
        return _Rates(peaks.bytes_per_s / 1000, peaks.half_flops_per_s / 1000)
    return _Rates(roofline.copy_rate(backend) / 1000, roofline.flop_rate(backend, "bf16") / 1000)


def _share(calls: Sequence[Call], shares: Mapping[Any, float]) -> float:
    return min(1.0, sum(shares.get(call.id, 0.0) for call in calls))


def _floor_ms(group: Group, calls: Sequence[Call], watched: _Watched) -> float:
    passes, rates = 2 if group.phase == "training" else 1, watched.rates
    floor_ms = sum(
        max(passes * (call.tensor_bytes + group.instance.weight_bytes) / rates.bytes, call.flops / rates.flops)
        for call in calls
    )
    return min(floor_ms, _share(calls, watched.times.elapsed) * watched.total_ms)


def _block(group: Group, problem: Path | None, watched: _Watched) -> Block:
    share, served = _share(group.calls, watched.times.elapsed), group.served if problem else group.calls
    left = 1 - _share(served, watched.times.elapsed) + _floor_ms(group, served, watched) / watched.total_ms
    shapes = Counter(" ".join(str(list(shape)) for shape, _ in call.layouts[:4]) for call in group.calls)
    return Block(
        name=group.name,
        class_name=group.instance.class_name,
        modules=group.paths,
        phase=group.phase,
        calls=len(group.calls),
        share=share,
        problem=str(problem) if problem else None,
        reason=group.reason or None,
        time_ms=share * watched.total_ms,
        host_ms=_share(group.calls, watched.times.host) * watched.total_ms,
        launches=sum(call.operators for call in group.calls),
        floor_ms=_floor_ms(group, group.calls, watched),
        most_gain=1 / max(left, 1 / _MOST_GAIN),
        shapes=tuple(shape for shape, _ in shapes.most_common(_MOST_SHAPES)),
        leaf=group.instance.leaf,
        unserved=len(group.calls) - len(served),
        unpatchable=group.unpatchable if problem else "",
        within=group.within,
    )


if __name__ == "__main__":
    child.serve(ProfileRequest, profile)
