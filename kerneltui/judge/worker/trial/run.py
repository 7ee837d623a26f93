"""The steps of a trial, in order. The first failure ends it with a CandidateFault."""

from dataclasses import dataclass, field

from kerneltui.judge.worker.trial import autotuned, own_work, training
from kerneltui.judge.worker.trial.across_sizes import RangeChecks
from kerneltui.judge.worker.trial.calls import Calls
from kerneltui.judge.worker.trial.timed import time_candidate
from kerneltui.judge.worker.trial.timed_sizes import time_range
from kerneltui.judge.worker.trial.values import ValueChecks
from kerneltui.records.verdict import Check, KernelInfo, SizeTiming, Timing, own_share


@dataclass
class Findings:
    """Filled in as a trial goes, so that one that fails still tells what it saw."""

    plain: list[Check] = field(default_factory=list)  # the well-conditioned checks, which show the grade
    allclose: float | None = None  # the tolerance that KernelBench's test would need
    timings: list[Timing] = field(default_factory=list)  # the lowest speedup first
    shapes: tuple[SizeTiming, ...] = ()
    kernels: tuple[KernelInfo, ...] = ()
    own_share: float | None = None
    warnings: list[str] = field(default_factory=list)
    keeps_weights: bool = False
    changes_weights: bool = False
    peak_bytes: int | None = None
    left_to_pytorch: tuple[str, ...] | None = None


def run_trial(calls: Calls, found: Findings, thorough: bool) -> None:
    required, on_card = calls.context.spec.require_kernel, bool(calls.context.turns.card)
    sweep = calls.sweep
    values = RangeChecks(calls, sweep, found.plain) if sweep else ValueChecks(calls, found.plain)
    try:
        first = values.own_inputs()
    finally:
        found.allclose = values.allclose
    reports = (values.variations(thorough) if isinstance(values, RangeChecks) else values.variations()) or [first]
    if first.configs > 1:
        autotuned.check_each_config(calls, first.configs)
    calls.record(Check("memory", "passed"))
    found.keeps_weights, found.changes_weights = calls.keeps_weights, calls.changes_weights
    if not (calls.keeps_weights or calls.context.spec.backward):  # repacking and autograd have operations of their own
        found.left_to_pytorch = tuple(reports[0].work)[:12]
    if required:
        if not (first.own_calls or first.custom_calls):
            own_work.reject(calls, "forward calls no kernel of the candidate's own, so PyTorch does the work")
        own_work.reject_if_nothing_replaced(calls, reports[0].work)  # a second call, which no longer repacks weights

    calls.instantiate()
    timed = time_range(calls, sweep, thorough) if sweep else time_candidate(calls, thorough)
    found.timings, found.shapes = timed.timings, timed.shapes
    if timed.python_is_slower:
        found.warnings.append("its Python takes longer than its kernels, so that is the time")
    if timed.disturbed:
        found.warnings.append(f"the timing was disturbed: {timed.disturbed}")

    if calls.context.spec.backward:
        weighed = calls.weighed()
        found.peak_bytes = weighed.peak_bytes
        found.warnings += training.warnings(weighed)

    replays_graph = False
    if on_card:  # after the timing, as the profiler slows the launches that follow it
        profile = calls.profiled(calls.checklist.draw(timed.ranking))
        found.kernels = profile.kernels
        found.own_share = own_share(profile.kernels)
        replays_graph = any(kernel.own for kernel in profile.kernels) and not profile.own_calls
    elif timed.fewest_own_calls:
        found.own_share = timed.host_share
    if not required:
        return
    if found.kernels and not any(kernel.own for kernel in found.kernels):
        own_work.reject(calls, "none of the kernels that ran on the GPU is the candidate's own")
    if not (timed.fewest_own_calls or reports[0].custom_calls or replays_graph):
        own_work.reject(calls, "some timed calls used no kernel of the candidate's own")
    if isinstance(values, RangeChecks):
        own_work.reject_if_absent(calls, [*timed.without_kernel, *values.without_kernel])
    own_work.reject_if_a_library_works(calls, found.kernels, reports[-1].work)
    if first.own_calls and not own_work.kernels_matter(calls):
        own_work.reject(
            calls, "the output is just as right with the candidate's kernels switched off, so they are unused"
        )
    share = "" if found.own_share is None else f"{found.own_share:.0%} of the time"
    calls.record(Check(own_work.OWN_KERNEL, "passed", detail=share))
