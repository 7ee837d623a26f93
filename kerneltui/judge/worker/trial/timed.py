"""Times a candidate in turn with PyTorch, on two kinds of values, and checks every timed call."""

import functools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from kerneltui.judge.worker.accuracy import compare
from kerneltui.judge.worker.accuracy.checklist import OWN, Checklist
from kerneltui.judge.worker.accuracy.compare import Errors
from kerneltui.judge.worker.accuracy.reasons import barely_failed
from kerneltui.judge.worker.accuracy.reference.model import Draw
from kerneltui.judge.worker.accuracy.variations.recipes import Recipe
from kerneltui.judge.worker.accuracy.variations.stream import changing_inputs
from kerneltui.judge.worker.runner.messages import Report
from kerneltui.judge.worker.sweep import Size
from kerneltui.judge.worker.timing import medians
from kerneltui.judge.worker.trial.calls import Calls
from kerneltui.records.verdict import Check, SizeTiming, Timing

TIMED = "timed calls"
TIMING_SECONDS = 0.3
_NEAR_LIMIT = "is its rounding error so near the limit that some inputs exceed it?"
_SLOWER_REFERENCE = 1.2  # than the baseline: beyond what heat and power explain
Kinds = Sequence[tuple[Recipe, Sequence[Errors]]]  # of values, each with PyTorch's errors on it


@dataclass(frozen=True, kw_only=True)
class Timed:
    timings: list[Timing]  # the lowest speedup first
    ranking: Recipe  # of the values that the first was timed on
    fewest_own_calls: int
    host_share: float  # of the time, that calls of its own kernels took on the host
    python_is_slower: bool  # than its kernels, and so is the time
    shapes: tuple[SizeTiming, ...] = ()  # with ranges
    without_kernel: Sequence[Size] = ()  # the smaller sizes at which some call used no kernel of its own

    @property
    def disturbed(self) -> str:
        return self.timings[0].disturbed


@dataclass
class Lane:
    """The calls on one kind of values."""

    recipe: Recipe
    draws: Iterator[Draw]
    pytorch_errors: Sequence[Errors]
    candidate: medians.Series
    eager: medians.Series = field(default_factory=medians.Series)
    reports: list[Report] = field(default_factory=list)


def kinds_of_values(checklist: Checklist) -> Kinds:
    kinds = [(OWN.recipes[0], checklist.known[OWN.name])]
    if checklist.unlike and (recipe := checklist.recipe_for(checklist.unlike)):
        kinds.append((recipe, checklist.known[checklist.unlike.name]))
    return kinds


def time_candidate(calls: Calls, thorough: bool) -> Timed:
    context, kinds = calls.context, kinds_of_values(calls.checklist)
    if context.cramped:
        context.backend.release_memory()
    budget, turns = TIMING_SECONDS * (3 if thorough else 1), context.turns
    with turns.timing():
        context.runners.settle()
        timed = turns.repeats.until_clean(lambda: _time_once(calls, kinds, budget), lambda one: one.disturbed, thorough)
    samples = sum(timing.samples for timing in timed.timings)
    calls.record(Check(TIMED, "passed", detail=f"{samples} calls, each on new values"))
    return timed


def _agrees(
    checklist: Checklist, got: Sequence[torch.Tensor], eager: Sequence[torch.Tensor], known: Sequence[Errors]
) -> bool:
    """A quick comparison with PyTorch's result, which has an error of its own."""
    if [(one.shape, one.dtype) for one in got] != [(one.shape, one.dtype) for one in eager]:
        return False
    for ours, theirs, pytorch in zip(got, eager, known, strict=True):
        limit = checklist.tolerance.limit(ours.numel(), pytorch)
        if not compare.close(
            ours, theirs, Errors(math.hypot(limit.overall, pytorch.overall), limit.worst + pytorch.worst)
        ):
            return False
    return True


def open_lanes(checklist: Checklist, kinds: Kinds) -> list[Lane]:
    lanes = []
    for recipe, errors in kinds:
        draws = changing_inputs(functools.partial(checklist.draw, recipe), not recipe.kind.own)
        lanes.append(Lane(recipe, draws, errors, medians.Series(bool(checklist.reference.behaviour.request))))
    return lanes


def _time_once(calls: Calls, kinds: Kinds, budget: float) -> Timed:
    lookout, started = calls.context.turns.lookout(), time.perf_counter()
    lanes = open_lanes(calls.checklist, kinds)
    unseen: list[float] = []
    while not medians.enough(len(lanes[-1].candidate.times), time.perf_counter() - started, budget):
        for lane in lanes:
            unseen.append(take_turns(calls, lane, len(unseen) + 1))
    disturbed = lookout.disturbance(lanes[0].candidate.times)
    if charged := charge(calls, unseen):
        disturbed = explain_charge(charged)
    if not (disturbed or calls.checklist.label):
        disturbed = slow_reference(calls, medians.interval(lanes[0].eager.times, calls.context.clock_ms).median)
    return summarize(calls, lanes, charged, disturbed)


def charge(calls: Calls, unseen: Sequence[float]) -> float:
    """The time that every call took beyond what the runner's clock saw, if it is more than noise."""
    noise = 0.3 + 0.25 * calls.idle_ms[False] if calls.context.turns.card else 1 + calls.idle_ms[False]
    return min(unseen) if min(unseen) > noise else 0.0


def explain_charge(charged: float) -> str:
    return f"each call took {charged:.2f} ms more than the runner's clock saw, which is charged"


def slow_reference(calls: Calls, eager_ms: float) -> str:
    before = calls.context.baseline.eager_ms
    slow = calls.context.turns.card and eager_ms > _SLOWER_REFERENCE * before + 0.002
    return f"PyTorch took {eager_ms:.3g} ms, and {before:.3g} ms before" if slow else ""


def _charged_times(lane: Lane, charged: float) -> list[float]:
    return [max(ms, lane.candidate.hidden_ms) + charged for ms in lane.candidate.times]


def timing_of(calls: Calls, lane: Lane, charged: float, disturbed: str) -> Timing:
    times, clock_ms = _charged_times(lane, charged), calls.context.clock_ms
    ours, theirs = medians.interval(times, clock_ms), medians.interval(lane.eager.times, clock_ms)
    return Timing(
        time_ms=ours.median,
        low_ms=ours.low,
        high_ms=ours.high,
        reference_ms=theirs.median,
        reference_low_ms=theirs.low,
        reference_high_ms=theirs.high,
        samples=len(times),
        shape=calls.checklist.label,
        disturbed=disturbed,
        inputs=lane.recipe.description,
    )


def summarize(calls: Calls, lanes: Sequence[Lane], charged: float, disturbed: str) -> Timed:
    timings = [timing_of(calls, lane, charged, disturbed) for lane in lanes]
    total_ms = sum(sum(_charged_times(lane, charged)) for lane in lanes)
    reports = [report for lane in lanes for report in lane.reports[medians.WARM_UP :]]
    return Timed(
        timings=sorted(timings, key=lambda timing: timing.speedup),
        ranking=min(zip(timings, lanes, strict=True), key=lambda pair: pair[0].speedup)[1].recipe,
        fewest_own_calls=min(report.own_calls for report in reports),
        host_share=min(1.0, sum(report.own_ms for report in reports) / total_ms),
        python_is_slower=any(lane.candidate.hidden_ms > min(lane.candidate.times) for lane in lanes),
    )


def take_turns(calls: Calls, lane: Lane, number: int) -> float:
    """Candidate and PyTorch each get the same new values. Returns the time that the runner's clock did not see."""
    reference, checklist, draw, lead = calls.reference, calls.checklist, next(lane.draws), lane.candidate.lead
    lane.reports.append(report := calls.timed(draw, lead))
    lane.candidate.add(report.reading)
    unseen = calls.outside_clock(report) - calls.idle_ms[lead]
    inputs = reference.safe_copy(draw.inputs)
    eager = reference.results(lane.eager.call(reference.backend, reference.with_weights({}), inputs), inputs)
    agreed = _agrees(checklist, calls.results(report), eager, lane.pytorch_errors)
    del eager, inputs
    if not agreed:
        check = checklist.case(lane.recipe, draw, timed=True).check(TIMED, calls.results(report))
        if check.status == "failed":
            cause = _NEAR_LIMIT if barely_failed(check) else "is there a race, or a cache?"
            values = f", on {lane.recipe.description}" if lane.recipe.description else ""
            calls.record(check, f"That was timed call {number}{values}: {cause}")
    if layout := calls.wrong_layout(report):
        calls.record(Check("layout", "failed", detail=layout))
    calls.context.turns.waiting()
    return unseen
