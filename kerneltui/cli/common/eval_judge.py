"""`eval`'s judge, and how it prints a verdict."""

import asyncio
import json
from collections.abc import Sequence

import click

from kerneltui.build.builder import Builder
from kerneltui.cli.common.known_rivals import recall, remember
from kerneltui.cli.common.text import line
from kerneltui.judge.interface import JudgeSpec
from kerneltui.judge.placement import open_pool
from kerneltui.records.candidate import Candidate
from kerneltui.records.problem import Baseline
from kerneltui.records.report import (
    KEEPS_WEIGHTS,
    faster_timing,
    inputs_of,
    judged_sizes,
    memory_words,
    size_lines,
    sizes_words,
    verdict_json,
)
from kerneltui.records.strongest import Strongest, find_strongest, speed_words, strongest_words
from kerneltui.records.verdict import Timing, Verdict
from kerneltui.search.journal import cancel
from kerneltui.search.rivals import time_rivals
from kerneltui.search.services import Judges


def _note(text: str) -> None:
    click.echo(text, err=True)


class EvalJudge:
    """Stays warm on one problem from `open` to `close`."""

    def __init__(self, as_json: bool, confirm: bool, time_forms: bool) -> None:
        self._as_json, self._confirm, self._time_forms = as_json, confirm, time_forms
        self._judges: Judges | None = None
        self._last_correct: dict[str, Timing] = {}
        self.spec: JudgeSpec | None = None  # once the problem is measured
        self.verdicts: dict[str, Verdict] = {}  # of each candidate as it is now

    async def open(self, spec: JudgeSpec) -> None:
        await self.close()
        self.verdicts, self._last_correct = {}, {}
        self._judges = open_pool(spec, note=_note)
        baseline = await self._judges.start()
        floor = f"{baseline.limit_ms:.3g} ms" if baseline.limit_ms else "unknown"
        _note(
            f"{spec.problem.name} on {baseline.device.name}: PyTorch takes {baseline.eager_ms:.4g} ms at "
            f"{baseline.reference_grade}, the floor is {floor}, and {baseline.grade} is demanded"
        )
        for note in baseline.notes:
            _note(note)
        if baseline.timed_sizes:
            _note(f"Sizes {sizes_words(judged_sizes(baseline))}: times and speedups are geometric means")
        self._strongest = await _strongest(self._judges, spec, baseline, self._time_forms)
        self._builder, self.spec = Builder(baseline.device, spec.readable), spec

    async def close(self) -> None:
        judges, self._judges, self.spec = self._judges, None, None
        if judges:
            await judges.close()

    async def judge(self, sources: Sequence[tuple[str, Candidate]]) -> None:
        assert self._judges
        builds = [asyncio.create_task(self._builder.build(candidate)) for _, candidate in sources]
        try:
            for (name, _), build in zip(sources, builds, strict=True):
                self._show(name, await self._judges.judge(await build, self._confirm))
        finally:
            await cancel(builds)

    def _show(self, name: str, verdict: Verdict) -> None:
        self.verdicts[name], said = verdict, describe(name, verdict, self._strongest)
        if verdict.speedup and (now := verdict.timing):
            if last := self._last_correct.get(name):
                change = f"{now.speedup / last.speedup - 1:+.1%} speed over"
                said += f"\n    {change if now.beats(last) or last.beats(now) else 'a tie with'} its last correct save"
            self._last_correct[name] = now
        click.echo(json.dumps(verdict_json(name, verdict, self._strongest)) if self._as_json else said)

    def cannot_judge(self, names: Sequence[str], why: str) -> None:
        """A script still gets its line for each save."""
        _note(f"kerneltui: {why}")
        for name in names:
            self.verdicts.pop(name, None)
            if self._as_json:
                click.echo(json.dumps(verdict_json(name, None) | {"reason": why}))


async def _strongest(judges: Judges, spec: JudgeSpec, baseline: Baseline, time_forms: bool) -> Strongest | None:
    timed = recall(spec, baseline)
    if time_forms and not timed.final:
        _note("Timing PyTorch's other forms…")
        remember(spec, baseline, timed := await time_rivals(judges, timed.rivals, lambda text: _note(line(text, 300))))
    strongest = find_strongest(baseline, timed.rivals, timed.final)
    said = strongest_words(strongest) + ("" if timed.final or time_forms else ". --strongest times its other forms")
    _note(said[0].upper() + said[1:])
    return strongest


def _timing(timing: Timing, strongest: Strongest | None = None) -> str:
    spread = f"{timing.speedup_low:.0%} to {timing.speedup_high:.0%}"
    return f"{timing.time_ms:.4g} ms, {speed_words(timing, strongest)} ({spread})"


def describe(name: str, verdict: Verdict, strongest: Strongest | None = None) -> str:
    lines = [*verdict.reason.splitlines()]
    if verdict.timing:
        facts = [f"{verdict.grade} with error {verdict.error or 0:.1e}"]
        if verdict.limit_share:
            facts.append(f"{verdict.limit_share:.0%} of the limit")
        if verdict.packing_ms:
            facts.append(f"{verdict.packing_ms:.3g} ms in kernels that repack weights")
        if verdict.own_share is not None:
            whole = "rest" if verdict.packing_ms else "time"
            facts.append(f"{verdict.own_share:.0%} of the {whole} in its own kernels")
        if other := faster_timing(verdict):
            lines.append(f"{_timing(verdict.timing, strongest)} on {inputs_of(verdict.timing)}, which ranks")
            lines.append(f"{_timing(other)} on {inputs_of(other)}")
        else:
            lines.append(_timing(verdict.timing, strongest))
        lines += [f"  {size}" for size in size_lines(verdict, strongest)]
        lines += filter(None, [memory_words(verdict)])
        lines += [", ".join(facts), *[KEEPS_WEIGHTS] * verdict.keeps_weights]
        lines += [f"at {timing.shape}: {_timing(timing)}" for timing in verdict.also]
    if verdict.loose_speedup:
        lines.append(f"{verdict.loose_speedup:.0%} of PyTorch at the demanded precision")
    if verdict.kernelbench_1e2 is not None:
        passes = ("passes" if passed else "fails" for passed in (verdict.kernelbench_1e4, verdict.kernelbench_1e2))
        lines.append("KernelBench's test {} at 1e-4 and {} at 1e-2".format(*passes))
    lines += [f"skipped {check.name}: {check.detail}" for check in verdict.checks if check.status == "skipped"]
    lines += [f"warning: {warning}" for warning in verdict.warnings]
    return "\n    ".join([f"{name}: {verdict.outcome}", *lines])
