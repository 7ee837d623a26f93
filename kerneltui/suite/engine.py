"""A suite's engine: the tensors, the sessions' turns, and the measuring at the end. A resume is just a run.

`python -m kerneltui.suite.engine SUITE OPTIONS` is the detached engine that `detach.start_suite` starts.
"""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from kerneltui.control.engine_process import on_signals
from kerneltui.control.notify import Notifier
from kerneltui.hardware.targets import TARGETS
from kerneltui.judge.placement import choose_cards
from kerneltui.policy import suite as policy
from kerneltui.policy.pending import Stage
from kerneltui.records import events as ev
from kerneltui.records.errors import InputError, KerneltuiError
from kerneltui.records.suite import Checked, Suite, SuiteEvent, Ticked
from kerneltui.search.engine import Ending
from kerneltui.search.journal import POLL_SECONDS, Listener, first_of
from kerneltui.search.options import EngineOptions
from kerneltui.search.services import Services
from kerneltui.settings.file import load_settings
from kerneltui.settings.local_state import Scrubber, keep_local_state, load_local_state
from kerneltui.store.database import StalledError
from kerneltui.store.lock import engine_lock
from kerneltui.store.suites import SuiteFile, require_sessions, session_path
from kerneltui.suite import recorded
from kerneltui.suite.commands import require_writable
from kerneltui.suite.overlap import OverlappingTurns
from kerneltui.suite.turns import Turns
from kerneltui.text import plural
from kerneltui.workload.end_to_end import check_end_to_end

SuiteListener = Callable[[Suite, SuiteEvent], None]
TICK_SECONDS = 10.0  # the most running time that a kill can leave uncounted
LOOK_SECONDS = 5.0  # between looks at the idle sessions, which the operator may steer too
SAME_FAULTS = 3  # in so many sessions, a fault is the endpoint's or the machine's, and the rest would meet it too


async def run_suite(
    path: Path,
    options: EngineOptions,
    services: Services | None = None,
    listener: Callable[[Path], Listener] | None = None,
    tell: SuiteListener = lambda suite, event: None,
    interrupted: asyncio.Event | None = None,
) -> Ending:
    """With `options.rejudge`, only the measuring at the end. `listener` makes one for each session's turn."""
    interrupted = interrupted or on_signals()
    async with await SuiteFile.open(path) as file:
        require_writable(file)
        with engine_lock(path):
            suite = await file.load()
            require_sessions(path, suite)
            if suite.workload and options.ray:
                raise InputError(recorded.NOT_ON_RAY)
            keep_local_state(suite.id)
            notifier = Notifier(load_local_state(suite.id).notify or load_settings().notify, file.name)
            kind = Turns if options.stage or options.rejudge is not None else OverlappingTurns
            engine = _Engine(file, suite, options, kind(file, suite, options, services or Services(), listener), tell)
            ending = await engine.run(interrupted)
        notifier.send(ending.state, suite.reason)
        await notifier.close()
    return ending


class _Engine:
    def __init__(
        self, file: SuiteFile, suite: Suite, options: EngineOptions, turns: Turns, tell: SuiteListener
    ) -> None:
        self._file, self._suite, self._options, self._turns, self._tell = file, suite, options, turns, tell
        self._scrub = Scrubber(load_local_state(suite.id))
        self._activity = "starting"

    async def run(self, interrupted: asyncio.Event) -> Ending:
        """However the suite ends, its sessions are wound up and the end is recorded."""
        await self._record(ev.StateChanged("running", self._activity, starting=True))
        ending = Ending("stopped", "error", "the engine was cancelled", 1)
        try:
            ending = await first_of(self._work(), self._follow(interrupted))
        except (KerneltuiError, OSError) as error:
            ending = Ending.after(error)
        except Exception as error:
            ending = Ending.after(error)
            raise
        finally:
            await self._turns.end(ending)
            await self._file.refresh(self._suite)
            await self._record(ev.StateChanged(ending.state, self._scrub.text(ending.reason), cause=ending.cause))
        return ending

    async def _record(self, event: SuiteEvent) -> None:
        await self._file.append(event)
        await self._file.refresh(self._suite, sessions=False)
        self._tell(self._suite, event)

    async def _follow(self, interrupted: asyncio.Event) -> Ending:
        """Take in the operator's commands, and keep the recorded state true. Returns only to end the suite early."""
        suite = self._suite
        while not interrupted.is_set():
            with suppress(StalledError):  # the sessions wait out a full disk, and say so
                await self._file.refresh(suite, sessions=False)
                if suite.stop_requested:
                    return Ending("stopped", "operator", "stopped by the operator")
                self._turns.pass_on_commands()
                why = "paused by the operator" if suite.paused else self._turns.held_up()
                state = ev.StateChanged("waiting", why) if why else ev.StateChanged("running", self._activity)
                if (state.state, state.reason) != (suite.state, suite.reason):
                    await self._record(state)
                elif suite.config.max_minutes and not why and time.time() - suite.ticked > TICK_SECONDS:
                    await self._record(Ticked())
            await asyncio.sleep(POLL_SECONDS)
        return Ending("stopped", "signal", "interrupted")

    async def _work(self) -> Ending:
        suite, options = self._suite, self._options
        late = None if options.rejudge is not None else await self._search()
        ending = late or self._ending()
        if ending.state != "done" and options.rejudge is None:
            return ending
        if suite.workload:
            return await self._check() or ending
        if not late and options.stage != "write":
            await self._time_rivals()
        return ending

    async def _search(self) -> Ending | None:
        """Give turns until nobody can take one. Returns an ending if the time or a fault cut that short."""
        suite, turns, looked = self._suite, self._turns, time.monotonic()
        if self._options.stage != "write" and turns.waiting():
            self._activity = "recording the tensors again" if recorded.missing_tensors(suite) else self._activity
            await recorded.restore_tensors(suite, self._options.gpus)
        changed = True
        while changed or turns.running or turns.waiting():
            if (ending := self._cut_short()) and (turns.running or turns.waiting()):
                await turns.end(ending)
                return ending
            if not suite.paused and (changed or not turns.running):
                turns.start_next()
            if turns.running:
                self._activity = f"searching {', '.join(turns.running)}"
            await self._wait()
            changed = await turns.collect()
            if time.monotonic() - looked > LOOK_SECONDS:
                changed, looked = await self._file.refresh(suite) or changed or bool(turns.running), time.monotonic()
        return None

    async def _wait(self) -> None:
        if tasks := [one.task for one in self._turns.running.values()]:
            await asyncio.wait(tasks, timeout=POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        else:
            await asyncio.sleep(POLL_SECONDS)

    def _cut_short(self) -> Ending | None:
        if stop := policy.out_of_time(self._suite, time.time()):
            return Ending("done", *stop)
        alike = Counter(self._faults().values()).most_common(1)
        return alike[0][0] if alike and alike[0][1] >= SAME_FAULTS else None

    def _faults(self) -> dict[str, Ending]:
        """A problem that the judge refuses is no fault of the suite's: it is a miss."""
        errors = self._turns.errors.items()
        return {name: end for name, end in errors if end.status != 2 or not policy.refusal_of(self._suite, name)}

    def _ending(self) -> Ending:
        suite = self._suite
        if faults := self._faults():
            name, fault = next(iter(faults.items()))
            return Ending("stopped", "error", f"{name}: {fault.reason}", fault.status)
        left = [name for name in policy.queue(suite) if not policy.refusal_of(suite, name)]
        if self._turns.errors and not any(session.baseline for session in suite.sessions.values()):
            name, fault = next(iter(self._turns.errors.items()))
            return Ending("stopped", "error", f"nothing could be measured. {name}: {fault.reason}", fault.status)
        stages = Counter(policy.next_stage(suite.sessions[name]) for name in left)
        stopped = [name for name in left if not policy.met_budget(suite.sessions[name])]
        if left and not stopped:
            return Ending("done", "budget", policy.budget_words(suite))
        if left and self._options.rejudge is not None:
            return Ending("stopped", "rejudged", f"{plural(len(left), 'search')} can go on")
        if left and self._options.stage:
            stage: Stage = "judge" if stages["judge"] else "write"
            return Ending("stopped", "stage", f"next is the {stage} stage, for {plural(stages[stage], 'search')}")
        if left:
            return Ending("stopped", "operator", f"stopped by the operator: {', '.join(stopped)}")
        skipped = f", but for {len(suite.skipped)} skipped" if suite.skipped else ""
        return Ending("done", "rounds", f"every search has reached its end{skipped}")

    async def _time_rivals(self) -> None:
        """The score against the strongest PyTorch needs them all, and a search does not wait for the slow ones."""
        suite, turns = self._suite, self._turns
        for name, session in list(suite.sessions.items()):
            while suite.paused:
                await self._wait()
            if session.best and not session.all_rivals_timed and name not in suite.skipped:
                self._activity = f"timing PyTorch's other forms for {name}"
                turns.start_timing(name)
                while not await turns.collect():
                    await self._wait()

    async def _check(self) -> Ending | None:
        """Returns an ending only if the check could not be made."""
        suite = self._suite
        await self._file.refresh(suite)
        if not (kernels := policy.kernels(suite)) or (policy.check_is_current(suite) and self._options.rejudge is None):
            return None
        if self._options.stage == "write":
            return Ending("stopped", "stage", "next is the judge stage, for the end-to-end check")
        while suite.paused:
            await self._wait()
        self._activity = "running the workload with and without the patch"
        config, gpus = suite.config, self._options.gpus
        card = choose_cards(gpus)[0] if gpus and TARGETS[config.target].uses_card else None
        sessions = [session_path(self._file.path, one) for one in suite.members.values() if one.name in suite.sessions]
        with recorded.workload_of(suite) as workload:
            result = await check_end_to_end(workload, sessions, config.target, config.frozen, card)
        blocks = [msgspec.structs.replace(one, left_out=self._scrub.text(one.left_out)) for one in result.blocks]
        result = msgspec.structs.replace(result, reason=self._scrub.text(result.reason), blocks=tuple(blocks))
        await self._record(Checked(result, kernels))
        failed = result.verdict == "failed"
        return Ending("stopped", "error", f"the end-to-end check failed: {result.reason}", 1) if failed else None


def main() -> None:
    options = msgspec.json.decode(sys.argv[2], type=EngineOptions)
    try:
        ending = asyncio.run(run_suite(Path(sys.argv[1]), options))
        status, said = ending.status, ending.reason
    except KerneltuiError as error:
        status, said = error.exit_status, str(error)
    print(said, file=sys.stderr)
    sys.exit(status)


if __name__ == "__main__":
    main()
