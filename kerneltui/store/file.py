"""One session in one SQLite file: events, the texts they point to, device readings, and what is live."""

import asyncio
import hashlib
import itertools
import sqlite3
import time
import zlib
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from kerneltui.records.base import Ref
from kerneltui.records.candidate import Candidate
from kerneltui.records.errors import InputError
from kerneltui.records.events import Event, RecordedEvent, SessionCreated, Source, StateChanged
from kerneltui.records.fold import apply, fold
from kerneltui.records.hardware import Sample
from kerneltui.records.session import Session
from kerneltui.store import schema
from kerneltui.store.database import Database, StalledError, Statement, damaged, explain
from kerneltui.store.downsample import thin
from kerneltui.store.lock import engine_alive, engine_notice
from kerneltui.store.validate import flaw

T = TypeVar("T")
PAGE = 2000  # events that are decoded at a time
MAX_TEXT_BYTES = 32 << 20
_LAST_TIME = 2.0**36  # a later one has no date
_THIN_EVERY = 1000  # readings
_EVENT: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)
_SAMPLE = msgspec.json.Decoder(Sample)
_UNREADABLE = (msgspec.DecodeError, ValueError, TypeError, RecursionError)


async def _once(step: Callable[[], Awaitable[T]]) -> T:
    return await step()


class SessionFile:
    """Any number of processes may hold one open. Use it as an async context manager, or call `close`."""

    def __init__(self, db: Database) -> None:
        self.path, self.writable = db.path, db.writable
        # Runs each read and each commit. An engine puts one here that waits out a StalledError.
        self.attempt: Callable[[Callable[[], Awaitable[Any]]], Awaitable[Any]] = _once
        self._db = db
        self._order = asyncio.Lock()
        self._batch: list[Statement] = []
        self._commit: asyncio.Task[None] | None = None  # the latest
        self._until_thinning = 0

    @classmethod
    async def create(cls, path: Path, created: SessionCreated) -> Self:
        """The file appears whole or not at all. Raises FileExistsError if the name is taken."""
        try:
            await asyncio.to_thread(schema.create, path, time.time(), _encoded(created))
        except sqlite3.Error as error:
            raise explain(path, error, writing=True) from None
        return await cls.open(path)

    @classmethod
    async def open(cls, path: Path, writable: bool = True) -> Self:
        """Raises InputError unless the file is a session that this release can read."""
        return cls(await Database.open(path, writable))

    async def close(self) -> None:
        if self._commit:  # its writer may have been cancelled
            await asyncio.gather(self._commit, return_exceptions=True)
        await self._db.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @property
    def name(self) -> str:
        return self.path.stem

    def engine_alive(self) -> bool:
        return engine_alive(self.path)

    async def append(self, *events: Event, at: float | None = None) -> None:
        """Record events, all or none. They are on disk when this returns. An engine's end also tidies the file."""
        now = time.time() if at is None else at
        await self._write("INSERT INTO events (time, body) VALUES (?, ?)", [(now, _encoded(one)) for one in events])
        if any(isinstance(event, StateChanged) and event.state in ("stopped", "done") for event in events):
            await self._tidy()

    async def _tidy(self) -> None:
        with suppress(StalledError, InputError):  # it needs room for a second copy, and only saves space
            await self._db.write(("DELETE FROM streams", [()]), ("DELETE FROM screens", [()]))
            if (await self._db.read("PRAGMA freelist_count"))[0][0]:
                await self._db.read("VACUUM")

    async def events(self, after: int = 0, until: int | None = None, limit: int = -1) -> list[RecordedEvent]:
        rows = await self._read(
            "SELECT number, time, body FROM events WHERE number > ? AND number <= ? ORDER BY number LIMIT ?",
            (after, 2**62 if until is None else until, limit),
        )
        return [self._decode(*row) for row in rows]

    def _decode(self, number: object, at: object, body: str) -> RecordedEvent:
        if not isinstance(number, int) or not isinstance(at, float) or not 0 <= at < _LAST_TIME:
            raise damaged(self.path, f"event {number} has no valid time")
        try:
            return RecordedEvent(number, at, _EVENT.decode(body))
        except _UNREADABLE as error:
            raise damaged(self.path, f"event {number} is not one that this kerneltui knows ({error})") from None

    def _apply(self, session: Session, events: Iterable[RecordedEvent]) -> None:
        for recorded in events:
            try:
                if not (why := flaw(session, recorded.event)):
                    apply(session, recorded)
                    continue
            except (LookupError, ArithmeticError, *_UNREADABLE) as error:
                why = f"there is no {error}" if isinstance(error, KeyError) else str(error)
            raise damaged(self.path, f"event {recorded.number} does not fit those before it ({why})")

    async def load(self, until: int | None = None) -> Session:
        """The session now, or as of an event. Now, a session whose engine is dead reads as stopped."""
        if not (first := await self.events(limit=1)) or not isinstance(first[0].event, SessionCreated):
            raise damaged(self.path, "it does not start with its problem")
        session = fold(first)
        while page := await self.events(session.last_event, until, PAGE):
            self._apply(session, page)
        if until is None:
            await self.refresh(session)
        return session

    async def refresh(self, session: Session) -> list[RecordedEvent]:
        """Fold what is new into the session, and return it."""
        notice = engine_notice(self.path)  # asked first: an engine records its end before it lets go of the lock
        events = [e for e in await self.events(session.last_event) if e.number > session.last_event]
        if session.before_stall:
            (session.state, session.reason), session.before_stall = session.before_stall, None
        self._apply(session, events)
        if notice and notice.stall and self.attempt is _once:
            session.before_stall = session.state, session.reason
            session.state, session.reason = "waiting", notice.stall
        elif session.state in ("running", "waiting") and not notice and not self.engine_alive():
            session.state, session.reason, session.gate = "stopped", "the engine ended unexpectedly", None
        return events

    async def put_text(self, text: str) -> Ref:
        """Store a text once, compressed."""
        if not text:
            return ""
        data = text.encode(errors="replace")[:MAX_TEXT_BYTES]
        ref = hashlib.sha256(data).hexdigest()[:24]
        await self._write("INSERT OR IGNORE INTO texts VALUES (?, ?)", [(ref, zlib.compress(data))])
        return ref

    async def text(self, ref: Ref) -> str:
        if not ref:
            return ""
        if not (rows := await self._read("SELECT data FROM texts WHERE ref = ?", (ref,))):
            raise damaged(self.path, f"the text {ref} is missing")
        inflater = zlib.decompressobj()
        with suppress(zlib.error, TypeError):
            data = inflater.decompress(rows[0][0], MAX_TEXT_BYTES + 1)
            if inflater.eof:
                return data.decode(errors="replace")
        raise damaged(self.path, f"the text {ref} is unreadable, or over {MAX_TEXT_BYTES >> 20} MB")

    async def put_candidate(self, candidate: Candidate) -> Source:
        model, kernel = await self.put_text(candidate.model), await self.put_text(candidate.kernel)
        return Source(model, kernel, candidate.tune, candidate.in_triton)

    async def candidate(self, source: Source) -> Candidate:
        return Candidate(await self.text(source.model), await self.text(source.kernel), source.tune)

    async def add_samples(self, samples: Iterable[Sample]) -> None:
        rows = [(sample.time, msgspec.json.encode(sample).decode()) for sample in samples]
        await self._write_if_possible("INSERT INTO samples VALUES (?, ?)", rows)
        self._until_thinning -= len(rows)
        if self._until_thinning <= 0:
            self._until_thinning = _THIN_EVERY
            with suppress(StalledError):
                await thin(self._db)

    async def samples(self, after: float = 0.0, until: float = float("inf"), limit: int = 1000) -> list[Sample]:
        """The latest readings of a span of time, oldest first."""
        rows = await self._read(
            "SELECT body FROM samples WHERE time > ? AND time <= ? ORDER BY time DESC LIMIT ?", (after, until, limit)
        )
        try:
            return [_SAMPLE.decode(body) for (body,) in reversed(rows)]
        except _UNREADABLE as error:
            raise damaged(self.path, f"a device reading is unreadable ({error})") from None

    async def set_stream(self, request: str, text: str | None) -> None:
        """Show a reply while it is written; None removes it."""
        if text is None:
            await self._write_if_possible("DELETE FROM streams WHERE request = ?", [(request,)])
        else:
            row = request, text.encode(errors="replace").decode()
            await self._write_if_possible("INSERT OR REPLACE INTO streams VALUES (?, ?)", [row])

    async def stream(self, request: str) -> str:
        rows = await self._read("SELECT text FROM streams WHERE request = ?", (request,))
        return str(rows[0][0]) if rows else ""

    async def mark_screen(self, screen: str, last_key: float | None) -> None:
        """Say, every two seconds, that a screen is attached and when it last saw a key. None detaches it."""
        if last_key is None:
            await self._write_if_possible("DELETE FROM screens WHERE screen = ?", [(screen,)])
        else:
            row = screen, time.time(), last_key
            await self._write_if_possible("INSERT OR REPLACE INTO screens VALUES (?, ?, ?)", [row])

    async def last_key(self) -> float | None:
        """When an attached screen last saw a key (0 for never), or None with no screen attached."""
        rows = await self._read("SELECT max(CAST(key AS REAL)) FROM screens WHERE seen > ?", (time.time() - 6,))
        return None if rows[0][0] is None else float(rows[0][0])

    async def _read(self, sql: str, values: Sequence[object]) -> list[Any]:
        return list(await self.attempt(lambda: self._db.read(sql, values)))

    async def _write(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        """Writes that wait together share a commit, since its wait for the disk is most of their time."""
        if not self._batch:
            self._commit = asyncio.create_task(self._commit_batch())
        self._batch.append((sql, rows))
        assert self._commit
        await asyncio.shield(self._commit)

    async def _commit_batch(self) -> None:
        async with self._order:
            batch, self._batch = self._batch, []
            alike = itertools.groupby(batch, key=lambda write: write[0])
            statements = [(sql, [row for _, rows in writes for row in rows]) for sql, writes in alike]
            await self.attempt(lambda: self._db.write(*statements))

    async def _write_if_possible(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        """For what is only shown, and soon out of date."""
        with suppress(StalledError):
            await self._write(sql, rows)


def _encoded(event: Event) -> str:
    """An event that would not read back, such as one with NaN for a number, must not get in: it would stay for good."""
    try:
        _EVENT.decode(body := msgspec.json.encode(event))
    except _UNREADABLE as error:
        raise InputError(f"{type(event).__name__} cannot be recorded: {error}") from None
    return body.decode()
