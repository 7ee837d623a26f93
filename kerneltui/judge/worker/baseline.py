"""Looks a problem over before anything is spent on it, and measures its baseline."""

import inspect
from contextlib import suppress
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import msgspec
import psutil
import torch

from kerneltui.hardware.targets import TARGETS
from kerneltui.judge.interface import JudgeSpec
from kerneltui.judge.worker.accuracy.checklist import OWN, Checklist
from kerneltui.judge.worker.accuracy.reference import precision
from kerneltui.judge.worker.accuracy.reference.model import Reference
from kerneltui.judge.worker.accuracy.reference.training import open_reference
from kerneltui.judge.worker.accuracy.trivial import refuse_if_trivial
from kerneltui.judge.worker.common import loading, tensors
from kerneltui.judge.worker.context import Context
from kerneltui.judge.worker.device import BACKENDS
from kerneltui.judge.worker.device.interface import Backend
from kerneltui.judge.worker.runner.forkserver import ForkServer
from kerneltui.judge.worker.runner.supply import RunnerSupply, SharedMemory
from kerneltui.judge.worker.sweep import Sweep
from kerneltui.judge.worker.timing import roofline
from kerneltui.judge.worker.timing.medians import empty_clock_ms, median_time
from kerneltui.judge.worker.timing.needs import count_needs
from kerneltui.judge.worker.timing.on_chip import on_chip_rates
from kerneltui.judge.worker.timing.operators import operator_times
from kerneltui.judge.worker.timing.turns import DeviceTurns
from kerneltui.judge.worker.trial import training
from kerneltui.judge.workspace import PROBLEM_FILE
from kerneltui.problem import sizes
from kerneltui.problem.ranges import ranges_of
from kerneltui.records.errors import InputError
from kerneltui.records.problem import Baseline, TensorInfo
from kerneltui.runtime.instances import init_arguments
from kerneltui.sandbox import confine

SMALLER = "Make it smaller with --set NAME=VALUE or a lower --range"


def open_context(spec: JudgeSpec, folder: Path, server: ForkServer, turns: DeviceTurns) -> Context:
    """Raises InputError for a problem that no kernel could be checked against."""
    backend, main = BACKENDS[spec.target](), loading.main_sizes(spec)
    backend.claim_workspaces()
    checklists: list[Checklist] = []
    input_bytes = output_bytes = 0
    for also in ({}, *spec.problem.also):
        label = sizes.describe(also)
        try:
            _refuse_if_huge(folder, backend, main | also)
            reference = open_reference(folder, main | also, backend, spec.backward)
            checklist = Checklist(
                reference, label, spec.precision, spec.max_error, checklists[0] if checklists else None
            )
            refuse_if_trivial(checklist)
            needed = _shared_bytes(reference)
        except (InputError, torch.OutOfMemoryError):
            raise
        except (Exception, SystemExit) as error:
            shape = f" with --also {label}" if label else ""
            raise InputError(f"the problem fails{shape}: {loading.explain(error, PROBLEM_FILE)}") from error
        reference.release_memory()
        checklists.append(checklist)
        input_bytes, output_bytes = max(input_bytes, needed[0]), max(output_bytes, needed[1])
    sweep = None
    if ranges := ranges_of(spec.problem, TARGETS[spec.target].smaller_sizes):
        sweep = Sweep(spec, folder, ranges, checklists[0], _shared_bytes)
        checklists[0].reference.release_memory()
        input_bytes, output_bytes = map(max, (input_bytes, output_bytes), sweep.shared_bytes)
    floors_ms = _floors_ms(spec, sweep) if sweep else []
    backend.release_memory()
    shared = SharedMemory(backend, input_bytes, output_bytes)

    def measure() -> tuple[Baseline, float, str]:
        lookout, clock_ms = turns.lookout(), empty_clock_ms(backend)
        baseline = _measure(spec, checklists[0], clock_ms)
        if sweep:
            baseline = _over_ranges(baseline, sweep, floors_ms, clock_ms)
        return baseline, clock_ms, lookout.disturbance()

    with turns.timing():
        baseline, clock_ms, disturbed = turns.repeats.until_clean(measure, lambda one: one[2], insist=True)
    if disturbed:
        note = f"PyTorch's time may read too slow: {disturbed}"
        baseline = msgspec.structs.replace(baseline, notes=(*baseline.notes, note))
    cramped = bool(turns.card) and shared.size > baseline.device.memory_bytes // 16
    memory_limit = spec.memory_limit or psutil.virtual_memory().total // 2
    runners = RunnerSupply(
        server, folder.parent, shared, memory_limit, turns.waiting, turns.lock, ahead=bool(turns.card) and not cramped
    )
    return Context(
        spec=spec,
        problem_folder=folder,
        turns=turns,
        backend=backend,
        checklists=checklists,
        sweep=sweep,
        shared=shared,
        runners=runners,
        cramped=cramped,
        baseline=baseline,
        floors_ms=floors_ms,
        clock_ms=clock_ms,
    )


def _refuse_if_huge(folder: Path, backend: Backend, shape: dict[str, str]) -> None:
    """On the CPU, running out of memory would end the process without a word."""
    problem, needed = loading.run_problem(folder, shape), 0
    with suppress(Exception), torch.device("meta"):
        inputs = problem.get_inputs()
        needed = tensors.total_bytes(inputs)
        arguments, keywords = init_arguments(problem.get_init_inputs())
        model = problem.Model(*arguments, **keywords).eval()
        needed += tensors.total_bytes(list(model.parameters())) // 2
        needed = max(needed, tensors.total_bytes(model(*inputs)))
    device = backend.describe()
    if needed * backend.copies > device.memory_bytes:
        raise InputError(
            f"the problem's tensors take {needed / 2**30:.1f} GB, and judging needs several copies of them in "
            f"{device.memory_bytes / 2**30:.0f} GB of memory. {SMALLER}"
        )


def _shared_bytes(reference: Reference) -> tuple[int, int]:
    """What the inbox and the outbox must hold."""
    input_bytes = tensors.lay_out(tensors.tensors_in(reference.roomiest_inputs()))[1]
    spare = min(2 * input_bytes, 64 << 20)  # the output's size may depend on the values
    dense = [result.contiguous() for result in reference.behaviour.results]
    return max(input_bytes, tensors.lay_out(list(reference.weights.values()))[1]), tensors.lay_out(dense)[1] + spare


def _times(checklist: Checklist, inputs: list[Any], clock_ms: float) -> tuple[float, float | None]:
    """PyTorch's as it is, and at the demanded grade if that is looser."""
    reference, grade, own_grade = checklist.reference, checklist.tolerance.grade, checklist.own_grade
    backend, model = reference.backend, reference.with_weights({})
    eager_ms = median_time(backend, model, lambda: reference.safe_copy(inputs), clock_ms)
    loose_ms = None
    if precision.looser(grade, own_grade):
        with precision.at_grade(grade, own_grade, backend.device):
            loose_ms = median_time(backend, model, lambda: reference.safe_copy(inputs), clock_ms)
    return eager_ms, loose_ms


def _floors_ms(spec: JudgeSpec, sweep: Sweep) -> list[float]:
    peaks, floors = sweep.largest.checklist.reference.backend.peaks(), []
    for size in sweep.timed:
        with sweep.at(size) as checklist:
            floors.append(roofline.floor_ms(count_needs(checklist.reference), peaks, spec.frozen) if peaks else 0.0)
    return floors


def _over_ranges(largest: Baseline, sweep: Sweep, floors_ms: list[float], clock_ms: float) -> Baseline:
    """Its times become geometric means. That of the floors is a floor for that of the times."""
    times = []
    for size in sweep.timed[:-1]:
        with sweep.at(size) as checklist:
            times.append(_times(checklist, checklist.reference.draw().inputs, clock_ms))
    eager, loose = zip(*times, (largest.eager_ms, largest.loose_ms), strict=True)
    return msgspec.structs.replace(
        largest,
        eager_ms=geometric_mean(eager),
        loose_ms=geometric_mean(loose) if all(loose) else None,
        limit_ms=geometric_mean(floors_ms) if all(floors_ms) else 0.0,
        timed_sizes=tuple(size.point for size in sweep.timed),
        sizes_ms=eager,
    )


def _measure(spec: JudgeSpec, checklist: Checklist, clock_ms: float) -> Baseline:
    reference, grade, own_grade = checklist.reference, checklist.tolerance.grade, checklist.own_grade
    backend, inputs = reference.backend, reference.draw().inputs
    eager_ms, loose_ms = _times(checklist, inputs, clock_ms)
    described, behaviour = _describe(inputs, _input_names(reference)), reference.behaviour
    outputs = [
        torch.empty_strided(layout.shape, layout.stride, dtype=result.dtype, device="meta")
        for layout, result in zip(behaviour.layouts, behaviour.results, strict=False)
    ]
    inputs.clear()
    needs, peaks = count_needs(reference), backend.peaks()
    limits = [
        checklist.tolerance.limit(result.numel(), errors, own=True)
        for result, errors in zip(behaviour.results, checklist.known[OWN.name], strict=True)
    ]
    baseline = Baseline(
        device=backend.describe(),
        reference_grade=own_grade,
        grade=grade,
        reference_error=checklist.tolerance.usual_error,
        eager_ms=eager_ms,
        limit_ms=roofline.floor_ms(needs, peaks, spec.frozen),
        launch_ms=peaks.launch_ms if peaks else 0.0,
        bytes_moved=needs.input_bytes + needs.weight_bytes + needs.output_bytes,
        flops=needs.flops,
        bytes_per_s=roofline.copy_rate(backend),
        flops_per_s=roofline.flop_rate(backend, grade),
        loose_ms=loose_ms,
        sizes=reference.sizes,
        inputs=described,
        outputs=_describe(outputs, []),
        returns=behaviour.returns,
        weights=_describe(list(reference.weights.values()), list(reference.weights)),
        notes=_notes(spec, reference),
        updated_inputs=behaviour.updated,
        allowed_error=max(limit.overall for limit in limits),
        allowed_worst=min(limit.worst for limit in limits),
    )
    baseline = _with_hints(baseline, reference, clock_ms)
    return training.described(baseline, reference) if spec.backward else baseline


def _with_hints(baseline: Baseline, reference: Reference, clock_ms: float) -> Baseline:
    """What only the prompts use, so a failure to measure it stops nothing."""
    backend = reference.backend
    with suppress(Exception):
        model, inputs = reference.with_weights({}), reference.draw().inputs
        baseline = msgspec.structs.replace(baseline, operators=operator_times(lambda: model(*inputs), backend.device))
    if TARGETS[baseline.device.target].uses_card:
        with suppress(Exception):
            l2, shared = on_chip_rates(backend, clock_ms)
            baseline = msgspec.structs.replace(baseline, l2_bytes_per_s=l2, shared_bytes_per_s=shared)
    return baseline


def _input_names(reference: Reference) -> list[str]:
    parameters = inspect.signature(reference.model.forward).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_POSITIONAL]


def _describe(values: list[Any], names: list[str]) -> tuple[TensorInfo, ...]:
    def describe(name: str, value: Any) -> TensorInfo:
        if isinstance(value, torch.Tensor):
            stride = None if value.is_contiguous() else value.stride()
            return TensorInfo(name, tensors.dtype_name(value.dtype), tuple(value.shape), stride)
        return TensorInfo(name, repr(tensors.map_tensors(lambda tensor: tuple(tensor.shape), value))[:80])

    return tuple(
        describe(names[place] if place < len(names) else str(place), value) for place, value in enumerate(values)
    )


def _notes(spec: JudgeSpec, reference: Reference) -> tuple[str, ...]:
    notes = []
    smaller = {name: value for name, value in reference.sizes.items() if name not in spec.problem.sizes}
    for name, (low, high) in spec.problem.ranges.items():
        if (most := smaller.pop(name, str(high))) != str(high):
            smaller[name] = f"{low}..{most}"
    if smaller:
        notes.append(f"On the cpu target the problem is smaller: {sizes.describe(smaller)}")
    if why := reference.why_float32:
        notes.append(f"Answers are computed in float32, because in float64 {why}")
    if not confine.landlock_abi():
        notes.append("This kernel has no Landlock, so candidates and builds can write wherever you can")
    return tuple(notes)
