"""From a build to a verdict: a trial at each shape, and what they add up to."""

from dataclasses import dataclass, field

import msgspec

from kerneltui.build.compiler import performance_warnings
from kerneltui.build.result import Build
from kerneltui.judge.interface import DeviceBusyError
from kerneltui.judge.worker.accuracy.reference import precision
from kerneltui.judge.worker.accuracy.tolerance import grade_of
from kerneltui.judge.worker.common.faults import CandidateFault
from kerneltui.judge.worker.context import CROWDED, Context, crowded
from kerneltui.judge.worker.runner.client import KilledError, RunnerMemoryError
from kerneltui.judge.worker.trial.across_sizes import one_of_each
from kerneltui.judge.worker.trial.calls import Calls
from kerneltui.judge.worker.trial.run import Findings, run_trial
from kerneltui.judge.workspace import lay_out_candidate
from kerneltui.records.problem import Grade
from kerneltui.records.verdict import RULES, Check, KernelInfo, Verdict

_MOST_KERNELS = 24


@dataclass
class _Trials:
    checks: list[Check] = field(default_factory=list)
    findings: list[Findings] = field(default_factory=list)  # the main shape's first
    fault: CandidateFault | None = None


def judge(context: Context, build: Build, thorough: bool) -> Verdict:
    """Raises DeviceBusyError when memory ran out through another job's doing."""
    trials = _run_trials(context, build, thorough)
    if isinstance(trials.fault, KilledError):
        trials = _run_trials(context, build, thorough)
    if isinstance(trials.fault, RunnerMemoryError):
        context.tidy()
        if crowded(context.turns.card, context.shared.size):
            raise DeviceBusyError(CROWDED)
    return _verdict(context, build, trials)


def _run_trials(context: Context, build: Build, thorough: bool) -> _Trials:
    trials, builds_itself = _Trials(), not build.candidate.kernel
    for checklist in context.checklists:
        trials.findings.append(Findings())
        try:
            with context.runners.fresh(build.fingerprint if builds_itself else None) as runner:
                lay_out_candidate(build, runner.folder)
                run_trial(
                    Calls(context, checklist, runner, trials.checks, builds_itself), trials.findings[-1], thorough
                )
        except CandidateFault as fault:
            trials.fault = fault.with_traceback(None)  # its frames hold tensors
            fault.__cause__ = fault.__context__ = None
            if checklist.label and not fault.placed:
                fault.reason = f"at {checklist.label}: {fault.reason}"
            break
    return trials


def _verdict(context: Context, build: Build, trials: _Trials) -> Verdict:
    main, baseline = trials.findings[0], context.baseline
    warnings = [*performance_warnings(build.log), *(text for found in trials.findings for text in found.warnings)]
    if why := context.checklists[0].reference.why_float32:
        warnings.append(f"it was checked against float32 answers, because in float64 {why}")
    verdict = Verdict(
        trials.fault.outcome if trials.fault else "correct",
        trials.fault.reason if trials.fault else "",
        grade=_grade([check for found in trials.findings for check in found.plain], baseline.grade),
        error=main.plain[0].error if main.plain else None,
        checks=tuple(one_of_each(trials.checks) if context.sweep else trials.checks),
        kernels=_merged(build.kernels, main.kernels),
        own_share=main.own_share,
        left_to_pytorch=main.left_to_pytorch,
        kernelbench_1e4=None if main.allclose is None else main.allclose <= 1e-4,
        kernelbench_1e2=None if main.allclose is None else main.allclose <= 1e-2,
        warnings=tuple(dict.fromkeys(warnings)),
        rules=RULES,
    )
    if trials.fault:
        return verdict
    timing = main.timings[0]
    # A kernel that passes the floor has shown that the problem needs less work than was counted.
    floors = zip(context.floors_ms, main.shapes, strict=True)
    above_floor = 0 < baseline.limit_ms <= timing.time_ms and all(ms <= at.timing.time_ms for ms, at in floors)
    return msgspec.structs.replace(
        verdict,
        timing=timing,
        other_timing=main.timings[1] if main.timings[1:] else None,
        also=tuple(found.timings[0] for found in trials.findings[1:]),
        shapes=main.shapes,
        limit_share=baseline.limit_ms / timing.time_ms if above_floor else None,
        loose_speedup=baseline.loose_ms / timing.time_ms if baseline.loose_ms else None,
        peak_bytes=main.peak_bytes,
        reference_peak_bytes=baseline.peak_bytes,
        keeps_weights=any(found.keeps_weights for found in trials.findings),
        changes_weights=any(found.changes_weights for found in trials.findings),
    )


def _grade(plain: list[Check], demanded: Grade) -> Grade | None:
    """The tightest grade whose floor the well-conditioned checks meet. Passing shows at least the demanded one."""
    if not plain or any(check.error is None for check in plain):
        return None
    reached = grade_of(max(check.error or 0 for check in plain))
    if all(check.status == "passed" for check in plain) and (not reached or precision.looser(reached, demanded)):
        return demanded
    return reached


def _merged(compiled: tuple[KernelInfo, ...], profiled: tuple[KernelInfo, ...]) -> tuple[KernelInfo, ...]:
    """The kernels that ran, with the spills that only the compiler knows."""
    spills = {kernel.name: kernel.spill_bytes for kernel in compiled}
    ran = [
        msgspec.structs.replace(kernel, spill_bytes=spills.get(kernel.name, kernel.spill_bytes))
        for kernel in profiled[:_MOST_KERNELS]
    ]
    for own in (True, False):  # so that their time is not taken for gaps between kernels
        if rest := [kernel for kernel in profiled[_MOST_KERNELS:] if kernel.own == own]:
            ms, packing_ms = sum(one.time_ms or 0 for one in rest), sum(one.packing_ms for one in rest)
            ran.append(KernelInfo(f"({len(rest)} others)", own, time_ms=ms, packing_ms=packing_ms))
    return tuple(ran) or compiled[:_MOST_KERNELS]
