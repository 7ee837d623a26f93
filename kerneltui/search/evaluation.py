"""The engine's side of building and judging: each result recorded, copies judged once, a new best confirmed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

import msgspec

from kerneltui.build.languages import search_language
from kerneltui.build.languages.choice import require
from kerneltui.build.result import Build
from kerneltui.hardware.targets import TARGETS
from kerneltui.policy.outdated import outdated_in_use, reusable_twin
from kerneltui.problem.source import is_block
from kerneltui.records import events as ev
from kerneltui.records.candidate import Candidate
from kerneltui.records.errors import InputError, KerneltuiError, disk_is_full
from kerneltui.records.hardware import Device
from kerneltui.records.ranking import would_be_best
from kerneltui.records.session import Branch, Session
from kerneltui.records.verdict import Verdict
from kerneltui.search.journal import Journal, all_of, cancel
from kerneltui.search.options import EngineOptions
from kerneltui.search.recorded_values import without_values
from kerneltui.search.rivals import switched_off
from kerneltui.search.services import Cluster, Judges, Services, judge_spec
from kerneltui.settings.file import Settings

ASSEMBLY_CHARACTERS = 120_000  # kept of a branch: more would be most of a session's size
RIVALS_WAIT_SECONDS = 150.0  # for PyTorch's other forms, once nothing else is left
FULL_DISK_SECONDS = 5.0  # between tries


class Evaluator:
    def __init__(self, journal: Journal, options: EngineOptions, settings: Settings, services: Services) -> None:
        self._journal, self._session = journal, journal.session
        self._options, self._settings, self._services = options, settings, services
        self._target = TARGETS[journal.session.config.target]
        self._judges: Judges | None = None
        self._opening = asyncio.Lock()
        self._judging: dict[str, str] = {}  # the fingerprint of each branch that holds a judge
        self._timing_rivals: asyncio.Task[None] | None = None
        self._notes: list[str] = []
        self._no_room = False
        self._judged_again: set[str] = set()  # in this run, so that no loop can go on for ever
        self._confirmed: set[str] = set()
        self._quiet = False  # the latest timing was not disturbed

    @property
    def can_judge(self) -> bool:
        return self._options.stage != "write"

    @property
    def can_build(self) -> bool:
        """Where there is a judge there must be a compiler, and the builder says so if there is none."""
        baseline, needs_none = self._session.baseline, self._session.config.language == "triton"
        return self.can_judge or bool(baseline and (needs_none or self._services.can_build(baseline.device)))

    async def open(self) -> Judges:
        """Start the judges and measure the problem, or make sure that this is the hardware it was measured on."""
        async with self._opening:
            return self._judges or await self._start()

    async def _start(self) -> Judges:
        journal, session, config = self._journal, self._session, self._session.config
        spec = judge_spec(session.problem, config, journal.local_state.data_dir, self._settings)
        if not self._options.ray:
            require(search_language(config), config.target)
        if session.baseline and self._target.tied_to_device:
            spec = msgspec.structs.replace(spec, device_name=session.baseline.device.name)
        self._judges = self._services.judges(spec, self._options, self._notes.append)
        baseline = await self._judges.start()
        if not session.baseline or await self._replaces_baseline(session.baseline.device, baseline.device):
            notes = tuple(map(journal.scrub.text, baseline.notes))
            await journal.record(ev.Measured(msgspec.structs.replace(baseline, notes=notes)))
        if not session.all_rivals_timed:
            self._timing_rivals = asyncio.create_task(self._time_rivals(self._judges))
        return self._judges

    async def _replaces_baseline(self, was: Device, now: Device) -> bool:
        """Raises InputError if the session cannot go on here. Where all its times are outdated, none has to compare."""
        name, all_old = self._journal.file.name, _all_old(self._session)
        if was.name == now.name:
            return all_old
        if not self._target.tied_to_device:
            await self._journal.note(f"earlier branches were timed on {was.name}, and this is {now.name}", "warning")
            return False
        movable = all_old and was.arch == now.arch
        if movable and self._options.rejudge == ():
            await self._journal.note(f"moved from {was.name} to {now.name}")
            return True
        raise InputError(
            f"{name} was measured on {was.name}, and this is {now.name}, so their times would not compare. "
            f"Start a new search from its best kernel: kerneltui run --from {name}"
            + (f". Or move it here, by judging all of it again: kerneltui rejudge {name}" if movable else "")
        )

    async def _time_rivals(self, judges: Judges) -> None:
        journal, session = self._journal, self._session
        replay = not session.config.models and not self._options.stage and self._options.rejudge is None
        if self._target.shares_host_cores and replay:
            await journal.until(lambda: session.best)  # it would take cores from the first verdict
        with contextlib.suppress(KerneltuiError):  # the next branch meets the same fault, and a later run tries again
            async with contextlib.aclosing(judges.rivals(list(session.checked_rivals.values()))) as arriving:
                async for rival in arriving:
                    scrubbed = msgspec.structs.replace(rival, reason=journal.scrub.text(rival.reason))
                    await journal.record(ev.RivalsTimed((scrubbed,)))
            why = switched_off()
            await journal.record(ev.Noted(why) if why else ev.RivalsTimed(final=True))

    async def wait_for_rivals(self, to_the_end: bool = False) -> None:
        if self._timing_rivals and not self._timing_rivals.done():
            await self._journal.show("timing PyTorch's other forms")
            await asyncio.wait([self._timing_rivals], timeout=None if to_the_end else RIVALS_WAIT_SECONDS)

    async def build(self, branch: Branch) -> Build:
        """A session holds no binaries, so a branch that was built elsewhere is built again."""
        journal = self._journal
        assert branch.source
        build = await self._compile(await journal.file.candidate(branch.source))
        if not self.can_judge and (baseline := self._session.baseline):
            spec = judge_spec(self._session.problem, self._session.config, journal.local_state.data_dir, self._settings)
            build = await self._services.rehearse(spec, baseline.device, build)
        events: list[ev.Event] = []
        if not branch.build or (build.failure and not branch.verdict):
            assembly = "" if branch.kind == "tune" else _shortened(build.assembly)
            log, code = [await journal.file.put_text(journal.scrub.text(text)) for text in (build.log, assembly)]
            events.append(ev.BranchBuilt(branch.id, log, code, build.fingerprint, build.kernels))
        if build.failure and not branch.verdict:
            events.append(ev.BranchJudged(branch.id, journal.scrub.verdict(build.failure)))
        await journal.record(*events)
        return build

    async def _compile(self, candidate: Candidate) -> Build:
        baseline, include_dirs = self._session.baseline, self._settings.include_dirs
        assert baseline
        while True:
            try:
                if self._options.ray and self.can_judge and isinstance(judges := await self.open(), Cluster):
                    build = await judges.build(candidate, include_dirs)
                else:
                    build = await self._services.builder(baseline.device, include_dirs).build(candidate)
                self._no_room = False
                return build
            except (OSError, KerneltuiError) as error:
                if not disk_is_full(error):
                    raise
            if not self._no_room:
                self._no_room = True
                self._notes.append("builds wait, because the temporary folder is full. Free some space")
            await asyncio.sleep(FULL_DISK_SECONDS)

    async def reuse_verdict(self, branch: Branch) -> bool:
        twin = reusable_twin(self._session, branch)
        if twin and twin.verdict:
            await self._journal.record(ev.BranchJudged(branch.id, twin.verdict, same_as=twin.id))
        return bool(twin)

    async def judge(self, branch: Branch, build: Build) -> None:
        async with self._turn(branch) as judges:
            if not await self.reuse_verdict(branch):
                verdict = await judges.judge(build)
                if would_be_best(self._session, verdict):
                    verdict = await judges.judge(build, confirm=True)
                await self._record(branch, verdict)

    @contextlib.asynccontextmanager
    async def _turn(self, branch: Branch) -> AsyncIterator[Judges]:
        """Branches wait here and not in the pool, so that a confirmation never queues behind a whole round."""
        session, judges = self._session, await self.open()
        code = branch.build.fingerprint if branch.build else ""

        def free() -> bool:
            held = session.paused and not session.pause_reason
            return not held and len(self._judging) < judges.size and not (code and code in self._judging.values())

        await self._journal.until(free)
        self._judging[branch.id] = code
        try:
            yield judges
        finally:
            del self._judging[branch.id]
            self._journal.wake()

    async def judge_again(self, branches: Sequence[Branch]) -> None:
        """Replace the verdicts of these branches. The same code is judged once."""

        async def one(branch: Branch) -> None:
            build = await self.build(branch)
            async with self._turn(branch) as judges:
                if branch.id not in self._judged_again:
                    await self._record(branch, build.failure or await judges.judge(build))

        await self.open()
        await self._journal.note(f"judging again, by today's checks: {', '.join(branch.id for branch in branches)}")
        await all_of(map(one, branches))

    async def time_again(self, branches: Sequence[Branch]) -> None:
        """Replace disturbed timings, for as long as the device is quiet. So one that stays busy costs nothing."""
        for branch in branches:
            if self._quiet and branch.disturbed and not (build := await self.build(branch)).failure:
                await self._journal.show(f"timing {branch.id} again")
                async with self._turn(branch) as judges:
                    verdict = await judges.judge(build, confirm=bool(branch.verdict and branch.verdict.confirmed))
                self._quiet = not verdict.disturbed
                if self._quiet:
                    await self._record(branch, verdict)

    async def settle(self) -> bool:
        """Judge until the best and the seeds hold under today's checks. Returns whether any had to be judged again.

        A failure or a slower timing brings the next branch to the top, so the rest keep their outdated verdicts.
        """
        any_due = False
        while self.can_judge:
            if due := [branch for branch in outdated_in_use(self._session) if branch.id not in self._judged_again]:
                await self.judge_again(due)
                any_due = True
            elif not await self.confirm_best():
                break
        return any_due

    async def confirm_best(self) -> bool:
        """A prune or a new verdict can crown a branch that never had the extra steps of a new best.

        Returns whether it took them now, after which there may be another best.
        """
        best = self._session.branches.get(self._session.best or "")
        if not self._judges or not best or not best.verdict or best.verdict.confirmed or best.outdated:
            return False
        if best.id in self._confirmed or (build := await self.build(best)).failure:
            return False
        self._confirmed.add(best.id)
        await self._record(best, await self._judges.judge(build, confirm=True))
        return True

    async def _record(self, branch: Branch, verdict: Verdict) -> None:
        """The verdict also replaces those of other branches with the same code."""
        verdict = self._journal.scrub.verdict(without_values(verdict) if is_block(self._session.problem) else verdict)
        self._quiet = not verdict.disturbed if verdict.timing else self._quiet
        alike = [branch, *(twin for twin in self._session.twins(branch) if twin is not branch)]
        self._judged_again |= {one.id for one in alike if one.verdict}
        await self._journal.record(*(ev.BranchJudged(one.id, verdict, one.same_as) for one in alike))

    async def profile(self, seeds: list[str]) -> None:
        """Nsight Compute's counters. Where it gives nothing for one seed, it is not asked about the rest."""
        for branch in (self._session.branches[seed] for seed in seeds):
            if self._judges and self._target.uses_card and branch.speedup and branch.counters is None:
                await self._journal.show(f"profiling {branch.id}")
                build = await self.build(branch)
                if branch.verdict and branch.verdict.kernels:
                    build = msgspec.structs.replace(build, kernels=branch.verdict.kernels)
                counters = {} if build.failure else await self._judges.counters(build)
                await self._journal.record(ev.BranchProfiled(branch.id, counters))
                if not counters:
                    return

    async def sample(self) -> None:
        if self._judges and (samples := await self._judges.samples()):
            await self._journal.file.add_samples(samples)

    async def pass_on_notes(self) -> None:
        while self._notes:
            await self._journal.note(self._notes.pop(0), "warning")

    async def close(self) -> None:
        await cancel([self._timing_rivals] if self._timing_rivals else [])
        if self._judges:
            await self._judges.close()
        await self.pass_on_notes()


def _all_old(session: Session) -> bool:
    """Whether only an older judge has seen the session, so that its baseline and limit are that judge's too."""
    correct = [branch for branch in session.branches.values() if branch.speedup]
    return bool(correct) and all(branch.outdated for branch in correct)


def _shortened(assembly: str) -> str:
    if len(assembly) <= ASSEMBLY_CHARACTERS:
        return assembly
    return assembly[:ASSEMBLY_CHARACTERS].rpartition("\n")[0] + "\n// the rest is not kept\n"
