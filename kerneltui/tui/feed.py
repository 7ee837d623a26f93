"""One screen's window on a session file: the live session, or the session as an earlier event left it."""

import gc
import os
import time
import uuid
from collections import OrderedDict, deque
from contextlib import suppress
from pathlib import Path
from sqlite3 import OperationalError
from typing import Self

from kerneltui.records.base import Ref
from kerneltui.records.events import RecordedEvent
from kerneltui.records.hardware import Sample
from kerneltui.records.session import Session
from kerneltui.store import catalog
from kerneltui.store.file import SessionFile

HISTORY = 200  # readings kept of each device: one for each column of the widest pane
DEVICES = 16
TEXTS = 32
PRESENCE_SECONDS = 2.0


class Feed:
    def __init__(self, file: SessionFile, live: Session) -> None:
        self.file = file
        self.live = live
        self.past: Session | None = None
        self.readings: dict[str, deque[Sample]] = {}
        self._screen = uuid.uuid4().hex
        self._texts: OrderedDict[Ref, str] = OrderedDict()
        self._marked = 0.0
        self._read_until = 0.0

    @classmethod
    async def open(cls, path: Path) -> Self:
        writable = not catalog.is_shipped(path) and os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
        file = await SessionFile.open(path, writable)
        gc.disable()  # a large session is a million small objects, and none is garbage
        try:
            feed = cls(file, await file.load())
            await feed.read_devices()
        except BaseException:
            await file.close()
            raise
        finally:
            gc.freeze()
            gc.enable()
        return feed

    async def close(self) -> None:
        if self._marked:
            with suppress(OperationalError):  # the mark lapses by itself
                await self.file.mark_screen(self._screen, None)
        await self.file.close()
        gc.unfreeze()

    @property
    def session(self) -> Session:
        return self.past or self.live

    @property
    def running(self) -> bool:
        return self.live.state in ("running", "waiting")

    async def poll(self) -> list[RecordedEvent] | None:
        """The new events. None when nothing changed; the state also changes, with no event, when the engine dies."""
        state = self.live.state
        events = await self.file.refresh(self.live)
        return events if events or state != self.live.state else None

    async def text(self, ref: Ref) -> str:
        if ref not in self._texts:
            self._texts[ref] = await self.file.text(ref)
        self._texts.move_to_end(ref)
        while len(self._texts) > TEXTS:
            self._texts.popitem(last=False)
        return self._texts[ref]

    async def stream(self, request: str) -> str:
        return await self.file.stream(request)

    async def travel(self, until: int | None) -> None:
        """Show the session as of an event, or with None as it is now."""
        self.past = None if until is None else await self.file.load(until)
        self.readings, self._read_until = {}, 0.0
        await self.read_devices()

    async def read_devices(self) -> bool:
        until = self.past.updated if self.past else float("inf")
        samples = await self.file.samples(self._read_until, until, HISTORY * DEVICES)
        for sample in samples:
            self.readings.setdefault(sample.device, deque(maxlen=HISTORY)).append(sample)
        if samples:
            self._read_until = samples[-1].time
        return bool(samples)

    async def show_presence(self, last_key: float, at_once: bool = False) -> None:
        """Tell the engine that someone is watching, so that it opens a gate, and holds it after a key.

        An engine that has just started needs it `at_once`, since the one before took the marks with it.
        """
        gate = self.live.gate
        holds = at_once or (gate is not None and not gate.held and last_key > self._marked)
        if self.file.writable and self.running and (holds or time.time() - self._marked >= PRESENCE_SECONDS):
            self._marked = time.time()
            await self.file.mark_screen(self._screen, last_key)
