"""Turns that overlap: while the running sessions only wait for their models, one more starts."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from kerneltui.judge.interface import JudgeSpec
from kerneltui.llm.interface import Model, OnBillable, OnText, Reply
from kerneltui.policy import funding
from kerneltui.policy import suite as policy
from kerneltui.records.hardware import Device
from kerneltui.records.models import ModelSpec, Prompt
from kerneltui.records.suite import Suite
from kerneltui.search.engine import Ending
from kerneltui.search.journal import Listener
from kerneltui.search.options import EngineOptions
from kerneltui.search.services import Builds, Judges, Services
from kerneltui.store.suites import SuiteFile
from kerneltui.suite.devices import Devices, Seat
from kerneltui.suite.turns import Turns

SESSIONS_PER_DEVICE = 8


class OverlappingTurns(Turns):
    """For a run that both asks and judges. A turn owns no device: its `Seat` borrows one."""

    def __init__(
        self,
        file: SuiteFile,
        suite: Suite,
        options: EngineOptions,
        services: Services,
        listener: Callable[[Path], Listener] | None,
    ) -> None:
        super().__init__(file, suite, options, services, listener)
        self._count = len(self._free)
        self._devices = Devices(suite, self._free, lambda: len(self.waiting()))
        self._models: dict[bytes, Model] = {}
        self._away: set[str] = set()

    def _idle_devices(self) -> int:
        """Those that no running session has a use for. More requests than the models take at once gain nothing."""
        seats = self._devices.seats.values()
        most = sum(model.max_concurrent for model in self._suite.config.models)
        overlaps = len(seats) < SESSIONS_PER_DEVICE * self._count and sum(len(seat.asked) for seat in seats) < most
        return self._count - sum(not (overlaps and seat.is_away) for seat in seats)

    def _sharers(self, waiting: list[str], leaving: str = "") -> int:
        """Among how many the free budget is split, if the first of these starts a round now. 0 if it must not.

        Each device has a session, as long as there is any budget. A further one must not take what the better need.
        """
        suite, name, held = self._suite, waiting[0], self._held(leaving)
        funded, whole = funding.funded(suite), policy.allowance(suite, name, held, 1)
        parts = funding.parts_in(suite, whole, policy.committed(suite.sessions[name]))
        further = min(SESSIONS_PER_DEVICE * self._count - len(held), len(funded.intersection(waiting)), parts)
        return max(0, min(self._count - len(held), len(waiting)), int(further) if name in funded else 0)

    def start_next(self) -> None:
        while self._idle_devices() > 0 and (waiting := self.waiting()) and (sharers := self._sharers(waiting)):
            name, offer = waiting[0], self._offer(waiting[0], sharers)
            assert offer
            seat = self._devices.seats[name] = Seat(name, self._devices, self._services)
            self._launch(name, offer, [], self._options, _TurnServices(self._services, seat, self._models), seat.hear)
            self.running[name].turn.widen = functools.partial(self._widen, name)

    def _widen(self, name: str) -> None:
        """Its part was too small, so it gets all that no other turn holds."""
        if name in self._suite.sessions:
            self.running[name].turn.allowance = policy.allowance(self._suite, name, self._held(name), 1)

    async def _is_over(self, name: str) -> bool:
        """One that goes on gets its part of the budget anew."""
        if await super()._is_over(name):
            return True
        if waiting := self.waiting(leaving=name):
            if not (sharers := self._sharers(waiting, leaving=name)):
                return True
            self.running[name].turn.allowance = policy.allowance(self._suite, name, self._held(name), sharers)
        return False

    async def collect(self) -> bool:
        """Also true when a session has begun to wait for its model, since another may then start."""
        ended, seats = await super().collect(), self._devices.seats
        for name in seats.keys() - self.running.keys():
            del seats[name]
        away, self._away = self._away, {name for name, seat in seats.items() if seat.is_away}
        self._devices.deal()
        return ended or bool(self._away - away)

    async def end(self, ending: Ending) -> None:
        self._devices.seats.clear()  # so that no judge starts for a session that is about to end
        await super().end(ending)
        await asyncio.gather(*(self._models.pop(key).close() for key in list(self._models)))


class _TurnServices(Services):
    """The turns share each model, so that its `max_concurrent` and its rate limit hold for all together."""

    def __init__(self, shared: Services, seat: Seat, models: dict[bytes, Model]) -> None:
        super().__init__()
        self._shared, self._seat, self._models = shared, seat, models

    def judges(self, spec: JudgeSpec, options: EngineOptions, note: Callable[[str], None]) -> Judges:
        return self._seat.judges(spec, options, note)

    def builder(self, device: Device, include_dirs: Sequence[str]) -> Builds:
        return self._shared.builder(device, include_dirs)

    def model(self, spec: ModelSpec) -> Model:
        if (key := msgspec.json.encode(spec)) not in self._models:
            self._models[key] = self._shared.model(spec)
        return _BorrowedModel(self._models[key])


class _BorrowedModel:
    def __init__(self, model: Model) -> None:
        self.spec, self._model = model.spec, model

    async def check(self) -> None:
        await self._model.check()

    async def ask(
        self, prompt: Prompt, on_text: OnText, cap: int | None = None, on_billable: OnBillable | None = None
    ) -> Reply:
        return await self._model.ask(prompt, on_text, cap, on_billable)

    async def close(self) -> None:
        """The suite closes it."""
