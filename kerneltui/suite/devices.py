"""Lends a suite's devices to its running sessions. A device holds one judge, which is closed before the next starts."""

import asyncio
import statistics
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager

from msgspec.structs import replace

from kerneltui.build.result import Build
from kerneltui.hardware.targets import TARGETS
from kerneltui.judge.interface import JudgeSpec
from kerneltui.policy import pending
from kerneltui.policy.suite import expected_gain
from kerneltui.records import events as ev
from kerneltui.records.candidate import Candidate
from kerneltui.records.errors import InputError
from kerneltui.records.hardware import Sample
from kerneltui.records.problem import Baseline, Rival
from kerneltui.records.session import Session
from kerneltui.records.suite import Suite
from kerneltui.records.verdict import Verdict
from kerneltui.search.journal import cancel
from kerneltui.search.options import EngineOptions
from kerneltui.search.services import Cluster, Judges, Services

LEAST_START_SECONDS = 2.0  # a start also costs the end of another judge, and a first verdict with cold caches
GATHER_STARTS = 4  # for so many starts' time, a branch waits for the others' replies before it displaces a judge


class Devices:
    """`queued` says how many sessions have work and no turn."""

    def __init__(self, suite: Suite, slots: Sequence[int], queued: Callable[[], int]) -> None:
        self.suite, self.free, self._queued = suite, list(slots), queued
        self.seats: dict[str, Seat] = {}
        self.baselines: dict[str, Baseline] = {}  # of those whose judge has started in this run
        self.start_seconds: dict[str, float] = {}
        self.reply_seconds: deque[float] = deque(maxlen=20)

    def deal(self) -> None:
        """Give the free devices to those that wait, and end the judges that are better ended than kept."""
        seats = list(self.seats.values())
        unseated = [seat for seat in seats if not seat.slots]
        soon_free = sum(len(seat.slots) for seat in seats if seat.leaving)
        for seat in sorted((seat for seat in unseated if seat.wants_device), key=self._rank, reverse=True):
            if not seat.calls and any(other.is_coming for other in unseated if other is not seat):
                continue  # PyTorch's other forms get only what nobody else needs
            if self.free:
                sharers = sum(not other.slots for other in seats) + (self._queued() if self.free[1:] else 0)
                count = max(1, len(self.free) // sharers)
                seat.sit(self.free[:count])
                del self.free[:count]
            elif soon_free:
                soon_free -= 1
            elif seat.has_gathered and (holders := [other for other in seats if other.yields_to(seat)]):
                min(holders, key=lambda holder: (holder.timing_forms, holder.is_coming, holder.used)).leave()

    def _rank(self, seat: "Seat") -> tuple[bool, bool, bool, float]:
        gain = expected_gain(self.suite, seat.name) if seat.name in self.suite.sessions else 0.0
        return bool(seat.calls), seat.name in self.suite.favoured, not seat.asked, gain


class Seat:
    """A session's `Judges` for one turn. The real ones exist only while it has a device, and a call waits for that."""

    def __init__(self, name: str, devices: Devices, services: Services) -> None:
        self.name, self._devices, self._services = name, devices, services
        self.slots: list[int] = []
        self.leaving: asyncio.Task[None] | None = None
        self.asked: dict[str, float] = {}  # when each open request went out
        self.calls = 0  # under way or waiting, but for those that time PyTorch's other forms
        self.timing_forms = False
        self.used = self._wanted = self._form_began = self._form_seconds_lost = 0.0
        self._session: Session | None = None
        self._rounds_at_sitting = 0
        self._job: tuple[JudgeSpec, EngineOptions, Callable[[str], None]] | None = None
        self._pool: Judges | None = None
        self._form: asyncio.Task[Rival | None] | None = None
        self._seated, self._opening = asyncio.Event(), asyncio.Lock()

    def hear(self, session: Session, recorded: ev.RecordedEvent) -> None:
        self._session = session
        if isinstance(event := recorded.event, ev.Asked):
            self.asked[event.request] = time.monotonic()
        elif isinstance(event, ev.Answered) and (sent := self.asked.pop(event.request, None)) and not event.error:
            self._devices.reply_seconds.append(time.monotonic() - sent)

    def judges(self, spec: JudgeSpec, options: EngineOptions, note: Callable[[str], None]) -> Judges:
        self._job = spec, options, note
        return self

    @property
    def _start_seconds(self) -> float:
        return max(LEAST_START_SECONDS, self._devices.start_seconds.get(self.name, 0.0))

    @property
    def wants_device(self) -> bool:
        paused = self._session and self._session.paused and not self._session.pause_reason
        return bool(self.calls or self.timing_forms) and not paused

    @property
    def is_coming(self) -> bool:
        """Whether it has something to measure or judge, or will once a build ends."""
        if not (session := self._session) or self.calls or self.name not in self._devices.baselines:
            return not (session and session.paused)
        return not session.paused and any(branch.source for branch in pending.unfinished(session))

    @property
    def is_away(self) -> bool:
        """Whether it only waits for a model, and for longer than it takes to start its judge again."""
        if not self.asked or self.is_coming or (self._session and self._session.state == "waiting"):
            return False
        now, replies = time.monotonic(), self._devices.reply_seconds
        waited = now - min(self.asked.values())
        left = statistics.median(replies) - waited if replies else 0.0
        return max(left, min(waited, now - self.used)) >= self._start_seconds

    @property
    def has_gathered(self) -> bool:
        """Replies come one by one, and each would cost a start."""
        patient = self.calls and self.asked
        return not patient or time.monotonic() - self._wanted >= GATHER_STARTS * self._start_seconds

    def yields_to(self, other: "Seat") -> bool:
        if not self.slots or self.leaving or self.calls or not (session := self._session):
            return False
        now, favoured = time.monotonic(), self._devices.suite.favoured
        if not other.calls:
            return not self.timing_forms and (self.is_away or session.state == "waiting")
        if self._form and now - self._form_began < self._form_seconds_lost:  # or a long compile would never end
            return False
        had_its_round = self.asked and session.finished_rounds > self._rounds_at_sitting
        if had_its_round and (self.name not in favoured or other.name in favoured):
            return True
        return self.is_away or session.state == "waiting" or now - self.used >= self._start_seconds

    def sit(self, slots: list[int]) -> None:
        self.slots, self.used = slots, time.monotonic()
        self._rounds_at_sitting = self._session.finished_rounds if self._session else 0
        self._seated.set()

    def leave(self) -> "asyncio.Task[None]":
        self._seated.clear()
        self.leaving = self.leaving or asyncio.create_task(self._leave())
        return self.leaving

    async def _leave(self) -> None:
        try:
            if self._form:
                self._form_seconds_lost += time.monotonic() - self._form_began
                await cancel([self._form])
            pool, self._pool = self._pool, None
            if pool:
                await pool.close()
        finally:
            self._devices.free = sorted(self._devices.free + self.slots)
            self.slots, self.leaving = [], None
            self._devices.deal()

    async def _device(self) -> None:
        while not self._seated.is_set():
            self._devices.deal()
            await self._seated.wait()

    async def _started(self) -> Judges:
        async with self._opening:
            if not self._pool:
                self._pool = await self._start_pool()
            return self._pool

    async def _start_pool(self) -> Judges:
        """Every start after the first must find the same model of device."""
        assert self._job
        (spec, options, note), devices, began = self._job, self._devices, time.monotonic()
        first = devices.baselines.get(self.name)
        name = first.device.name if first and TARGETS[spec.target].tied_to_device else ""
        options = replace(options, gpus=tuple(self.slots) if options.gpus else ())
        pool = self._services.judges(replace(spec, device_name=name or spec.device_name), options, note)
        try:
            baseline = await pool.start()
            if name not in ("", baseline.device.name):
                raise InputError(
                    f"{self.name} was measured on {name}, and this is {baseline.device.name}, so their times would "
                    "not compare. Choose cards of one model with --gpus"
                )
        except BaseException:
            await pool.close()
            raise
        devices.baselines.setdefault(self.name, baseline)
        devices.start_seconds[self.name], self.used = time.monotonic() - began, time.monotonic()
        return pool

    @asynccontextmanager
    async def _held(self) -> AsyncIterator[Judges]:
        self._wanted = self._wanted if self.calls else time.monotonic()
        self.calls += 1
        try:
            await self._device()
            yield await self._started()
        finally:
            self.calls, self.used = self.calls - 1, time.monotonic()

    @property
    def size(self) -> int:
        return self._pool.size if self._pool else 1

    async def start(self) -> Baseline:
        """A later turn asks its model first, and starts its judge when the replies are in."""
        if self.name not in self._devices.baselines:
            async with self._held():
                pass
        return self._devices.baselines[self.name]

    async def build(self, candidate: Candidate, include_dirs: Sequence[str]) -> Build:
        async with self._held() as pool:
            assert isinstance(pool, Cluster)
            return await pool.build(candidate, include_dirs)

    async def judge(self, build: Build, confirm: bool = False) -> Verdict:
        async with self._held() as pool:
            return await pool.judge(build, confirm)

    async def counters(self, build: Build) -> dict[str, str]:
        async with self._held() as pool:
            return await pool.counters(build)

    async def rivals(self, known: Sequence[Rival] = ()) -> AsyncGenerator[Rival, None]:
        """A form that loses its device is begun again, and then may keep it for as long as it has lost."""
        known, self.timing_forms = list(known), True
        try:
            while True:
                await self._device()
                self._form_began = time.monotonic()
                self._form = form = asyncio.create_task(self._next_rival(known))
                try:
                    await asyncio.wait([form])
                finally:
                    await cancel([form])
                    self._form = None
                if form.cancelled():
                    continue
                if not (rival := form.result()):
                    return
                self._form_seconds_lost = 0.0
                known.append(rival)
                yield rival
        finally:
            self.timing_forms = False

    async def _next_rival(self, known: Sequence[Rival]) -> Rival | None:
        async with aclosing((await self._started()).rivals(known)) as arriving:
            return await anext(arriving, None)

    async def samples(self) -> list[Sample]:
        return await self._pool.samples() if self._pool else []

    async def close(self) -> None:
        await asyncio.shield(self.leave())
