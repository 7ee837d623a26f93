"""Runs the sessions' engines in turns. Here each device serves one turn at a time; `overlap` builds on that."""

import asyncio
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from kerneltui.control.engine_process import run_engine
from kerneltui.policy import suite as policy
from kerneltui.policy.stopping import Stop
from kerneltui.records import events as ev
from kerneltui.records.errors import KerneltuiError
from kerneltui.records.session import Session
from kerneltui.records.suite import Suite, TurnEnded
from kerneltui.search.engine import Ending
from kerneltui.search.journal import Listener
from kerneltui.search.options import EngineOptions, Turn
from kerneltui.search.services import Services
from kerneltui.store.suites import SuiteFile, session_path

WRITERS = 4  # sessions at once in the write stage, which needs no device


@dataclass
class _Running:
    turn: Turn
    slots: list[int]
    task: "asyncio.Task[Ending]"
    session: Session | None = None  # the engine's own, once it has started
    paused: bool = False  # by the suite
    skipped: bool = False


class Turns:
    def __init__(
        self,
        file: SuiteFile,
        suite: Suite,
        options: EngineOptions,
        services: Services,
        listener: Callable[[Path], Listener] | None,
    ) -> None:
        self._file, self._suite, self._options, self._services = file, suite, options, services
        self._listener = listener
        self._free = list(range(WRITERS)) if options.stage == "write" else list(options.gpus or (0,))
        self._interrupted = asyncio.Event()
        self._continues = suite.continues
        self._aside: dict[str, int] = {}  # each waits for a new event, such as a hint, after this one
        self._starved: dict[str, policy.Allowance] = {}  # each waits for a larger allowance than this
        self.running: dict[str, _Running] = {}
        self.errors: dict[str, Ending] = {}

    def _held(self, leaving: str = "") -> dict[str, policy.Allowance]:
        return {key: one.turn.allowance for key, one in self.running.items() if key != leaving}

    def _offer(self, name: str, sharers: int, leaving: str = "") -> policy.Allowance | None:
        """None if no offer would do. One that a share was too small for may have all that is left."""
        held = self._held(leaving)
        starved = self._starved.get(name) if policy.next_stage(self._suite.sessions[name]) == "write" else None
        offers = (policy.allowance(self._suite, name, held, count) for count in (sharers, 1))
        return next((offer for offer in offers if not starved or offer.exceeds(starved)), None)

    def waiting(self, leaving: str = "") -> list[str]:
        """Those that could start, in order, if the turn of `leaving` were over. It is among them."""
        sessions, busy = self._suite.sessions, self.running.keys() - {leaving}
        names = [name for name in policy.queue(self._suite, self._options.stage) if name not in busy]
        names = [name for name in names if sessions[name].last_event > self._aside.get(name, 0)]
        return [name for name in names if name not in self._starved or self._offer(name, 1, leaving)]

    def start_next(self) -> None:
        """Fill the free devices. With fewer sessions than devices, a turn gets several."""
        while self._free and (waiting := self.waiting()):
            sharers = min(len(self._free), len(waiting))
            offer = self._offer(waiting[0], sharers)
            assert offer
            self._start(waiting[0], offer, len(self._free) // sharers, self._options)

    def start_timing(self, name: str) -> None:
        """A turn that asks no model, and times PyTorch's other forms."""
        self._start(name, policy.Allowance(), len(self._free), replace(self._options, rejudge=()))

    def _start(self, name: str, allowance: policy.Allowance, count: int, options: EngineOptions) -> None:
        slots, self._free = self._free[:count], self._free[count:]
        options = replace(options, gpus=tuple(slots) if options.gpus and options.stage != "write" else ())
        self._launch(name, allowance, slots, options, self._services)

    def _launch(
        self,
        name: str,
        allowance: policy.Allowance,
        slots: list[int],
        options: EngineOptions,
        services: Services,
        *hearing: Listener,
    ) -> None:
        turn = Turn(allowance, functools.partial(self._is_over, name))
        path = session_path(self._file.path, self._suite.members[name])

        def note(session: Session, recorded: ev.RecordedEvent) -> None:
            self.running[name].session = session

        listeners = [note, *hearing, *([self._listener(path)] if self._listener else [])]
        task = asyncio.create_task(run_engine(path, options, services, listeners, self._interrupted, turn))
        self.running[name] = _Running(turn, slots, task)

    async def _is_over(self, name: str) -> bool:
        """A session that would be next anyway keeps its judge."""
        await self._file.refresh(self._suite)
        return self.waiting(leaving=name)[:1] not in ([], [name])

    def pass_on_commands(self) -> None:
        suite, continued = self._suite, self._suite.continues > self._continues
        self._continues = suite.continues
        for name, one in self.running.items():
            if name in suite.skipped and not one.skipped:
                one.skipped = True
                one.turn.commands.append(ev.StopRequested())
            if suite.paused != one.paused or (continued and not suite.paused):
                one.paused = suite.paused
                one.turn.commands.append(ev.Paused() if suite.paused else ev.Continued())

    def held_up(self) -> str:
        """Why every running session waits, if they all do."""
        sessions = {name: one.session for name, one in self.running.items()}
        reasons = [f"{name}: {one.reason}" for name, one in sessions.items() if one and one.state == "waiting"]
        return reasons[0] if reasons and len(reasons) == len(sessions) else ""

    async def collect(self) -> bool:
        """Take in the turns that have ended. Returns whether any has."""
        ended = [name for name, one in self.running.items() if one.task.done()]
        if ended:
            await self._file.refresh(self._suite)
        for name in ended:
            session, one = self._suite.sessions.get(name), self.running[name]
            if session:  # before its allowance is let go
                await self._file.append(TurnEnded(name, policy.committed(session)))
            self._free = sorted(self._free + self.running.pop(name).slots)
            try:
                ending = one.task.result()
            except KerneltuiError as error:
                ending = Ending.after(error)
            self._starved.pop(name, None)
            self.errors.pop(name, None)
            if ending.cause == "budget":
                self._starved[name] = one.turn.allowance
            if ending.cause == "error":
                self.errors[name] = ending
            goes_on = ending.cause == "turn" or one.skipped
            if session and not goes_on and not (ending.cause == "budget" and policy.next_stage(session) == "write"):
                self._aside[name] = session.last_event
        return bool(ended)

    async def end(self, ending: Ending) -> None:
        """End every turn as the suite ends, and wait until their judges are gone."""
        for one in self.running.values():
            if ending.state == "done":
                one.turn.stop = Stop(ending.cause, f"the suite {ending.reason}")
            elif ending.cause == "operator":
                one.turn.commands.append(ev.StopRequested())
            else:
                self._interrupted.set()
        if self.running:
            await asyncio.wait([one.task for one in self.running.values()])
        await self.collect()
