"""Judges bank entries again on the device at hand."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack

import msgspec

from kerneltui.bank.entries import ProblemBank, read_bank
from kerneltui.bank.task import KernelTask, task_of
from kerneltui.control.create import with_ranges
from kerneltui.control.own_kernels import OwnKernels
from kerneltui.hardware.targets import TARGETS
from kerneltui.policy.history import clip
from kerneltui.problem.ranges import describe_ranges
from kerneltui.problem.source import LoadedProblem
from kerneltui.records.base import Record
from kerneltui.records.config import SearchConfig
from kerneltui.records.errors import InputError, KerneltuiError
from kerneltui.records.events import RivalsTimed
from kerneltui.records.hardware import TargetName
from kerneltui.records.problem import Baseline, Problem
from kerneltui.records.report import verdict_json
from kerneltui.records.strongest import COMPILE, Strongest, find_strongest
from kerneltui.records.verdict import Verdict
from kerneltui.search.journal import cancel
from kerneltui.search.options import EngineOptions
from kerneltui.search.rivals import time_rivals
from kerneltui.search.services import Builds, Judges, Services, judge_spec
from kerneltui.settings.file import load_settings

AT_ONCE = 4  # problems, whose judges take turns on a GPU while builds and torch.compile keep the host busy


class JudgedEntry(Record):
    problem: str
    task: KernelTask
    entry: str
    verdict: Verdict
    baseline: Baseline
    timed: RivalsTimed
    yours: bool = False  # `entry` is then its path

    @property
    def strongest(self) -> Strongest | None:
        return find_strongest(self.baseline, self.timed.rivals, self.timed.final)

    def as_json(self) -> dict[str, object]:
        compiled = (rival.time_ms or rival.uncounted_ms for rival in self.timed.rivals if rival.name == COMPILE)
        facts = {
            "device": self.baseline.device.name,
            "compiled_ms": next(compiled, None),
            "limit_ms": self.baseline.limit_ms or None,
            "yours": self.yours,
        }
        task = msgspec.structs.asdict(self.task)
        return {"problem": self.problem} | verdict_json(self.entry, self.verdict, self.strongest) | facts | task


def fastest(results: list[JudgedEntry], yours: bool = False) -> list[JudgedEntry]:
    """Of the bank's, or of the user's."""
    field = [result for result in results if result.yours == yours]
    return sorted(field, key=lambda result: -(result.verdict.speedup or 0.0))[:1]


async def judge_bank(
    problems: Sequence[LoadedProblem],
    target: TargetName,
    top: int | None,
    wait: float | None,
    note: Callable[[str], None],
    own: OwnKernels,
) -> list[list[JudgedEntry] | None]:
    """A list for each task of each problem, or None where that cannot run.

    It judges the likeliest entries, `top` at a time until one is correct, or all, and the user's own kernels. Then
    PyTorch's other forms get `wait` seconds, or with None all that they need.
    """
    services, settings = Services(), load_settings()
    room = asyncio.Semaphore(1 if TARGETS[target].shares_host_cores else AT_ONCE)

    async def one(loaded: LoadedProblem, task: KernelTask, bank: ProblemBank) -> list[JudgedEntry] | None:
        name = loaded.problem.name

        def tell(text: str) -> None:
            note(f"{name} ({task.words}): {text}" if task.words else f"{name}: {text}")

        def keep(entry: str, yours: bool, verdict: Verdict) -> None:
            said = f"{verdict.speedup:.0%} of eager" if verdict.speedup else clip(verdict.reason, 300)
            tell(f"{entry} {verdict.outcome}: {said}")
            verdicts[entry, yours] = verdict

        async with room, AsyncExitStack() as stack:
            verdicts, timed = dict[tuple[str, bool], Verdict](), RivalsTimed()
            try:
                spec = judge_spec(*_as_found(loaded.problem, task, target), loaded.data_dir, settings)
                judges = services.judges(spec, EngineOptions(), note)
                stack.push_async_callback(judges.close)
                baseline = await judges.start()
                bank = ProblemBank(bank.entries).usable_on(baseline.device, keep_pruned=top is None)
                for why in bank.skipped:
                    tell(f"skipped {why}")
                builder = services.builder(baseline.device, settings.include_dirs)
                async for entry, verdict in _judge_entries(bank, top, builder, judges):
                    keep(entry, False, verdict)
                for path, candidate in own.get(name, {}).items():
                    build = await builder.build(candidate)
                    keep(path, True, build.failure or await judges.judge(build))
            except KerneltuiError as error:  # the other problems keep their results
                tell(str(error))
                return None
            if verdicts and wait != 0:
                timed = await time_rivals(judges, (), lambda text: tell(clip(text, 300)), wait)
        return [
            JudgedEntry(name, task, entry, verdict, baseline, timed, yours)
            for (entry, yours), verdict in verdicts.items()
        ]

    work = []
    for loaded in problems:
        bank = read_bank(loaded.problem, target)
        for why in bank.skipped:
            note(f"{loaded.problem.name}: skipped {why}")
        if not bank.entries:
            note(f"{loaded.problem.name}: the bank has no {target} kernels")
        groups, as_written = bank.by_task(), task_of(loaded.problem, SearchConfig(target))
        if loaded.problem.name in own and all(task != as_written for task, _ in groups):
            groups.insert(0, (as_written, ProblemBank()))
        work += [one(loaded, *group) for group in groups]
    return await asyncio.gather(*work)


def _as_found(problem: Problem, task: KernelTask, target: TargetName) -> tuple[Problem, SearchConfig]:
    """The problem and the demands that entries of this task were found under. An entry.toml may hold anything."""
    flags = tuple(describe_ranges({name: ends}) for name, ends in task.ranges.items())
    try:
        config = SearchConfig(target, backward=task.backward, frozen=task.frozen)
    except ValueError as error:
        raise InputError(str(error)) from None
    return with_ranges(msgspec.structs.replace(problem, ranges={}), flags), config


async def _judge_entries(
    bank: ProblemBank, top: int | None, builder: Builds, judges: Judges
) -> AsyncIterator[tuple[str, Verdict]]:
    """Each is judged while the later ones of its batch are built."""
    waiting, found = bank.favourites(len(bank.entries)) if top else list(bank.entries.values()), False
    while waiting and not found:
        batch, waiting = waiting[:top], waiting[top:] if top else []
        builds = [asyncio.create_task(builder.build(entry.candidate)) for entry in batch]
        try:
            for entry, building in zip(batch, builds, strict=True):
                build = await building
                verdict = build.failure or await judges.judge(build)
                found = found or bool(verdict.speedup)
                yield entry.name, verdict
        finally:
            await cancel(builds)
