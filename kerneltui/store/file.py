"""One session in one SQLite file: events, the texts they point to, device readings, and what is live."""

import asyncio
import hashlib
import itertools
import os
import time
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import aiosqlite
import msgspec

from kerneltui.records.base import Ref
from kerneltui.records.candidate import Candidate
from kerneltui.records.errors import InputError
from kerneltui.records.events import Entry, Event, SessionCreated, Source
from kerneltui.records.fold import apply, fold
from kerneltui.records.hardware import Sample
from kerneltui.records.session import Session
from kerneltui.store.lock import engine_alive

APPLICATION_ID = 0x4B545549  # "KTUI"
VERSION = 1
PAGE = 2000  # events that are decoded at a time
SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE events (number INTEGER PRIMARY KEY, time REAL NOT NULL, body TEXT NOT NULL);
CREATE TABLE texts (ref TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE samples (time REAL NOT NULL, body TEXT NOT NULL);
CREATE INDEX samples_by_time ON samples (time);
CREATE TABLE streams (request TEXT PRIMARY KEY, text TEXT NOT NULL);
CREATE TABLE screens (screen TEXT PRIMARY KEY, seen REAL NOT NULL, key REAL NOT NULL);
"""
_EVENT: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)
_SAMPLE = msgspec.json.Decoder(Sample)


class SessionFile:
    """Any number of processes may hold one open. Use it as an async context manager, or call `close`."""

    def __init__(self, path: Path, db: aiosqlite.Connection, writable: bool) -> None:
        self.path = path
        self.writable = writable
        self._db = db
        self._turn = asyncio.Lock()
        self._batch: list[tuple[str, Iterable[Sequence[object]]]] = []
        self._commit: asyncio.Task[None] | None = None  # the latest

    @classmethod
    async def create(cls, path: Path, created: SessionCreated) -> Self:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        path.touch(mode=0o600, exist_ok=False)
        file = await cls._connect(path, writable=True)
        await file._db.executescript(SCHEMA)
        await file.append(created)
        return file

    @classmethod
    async def open(cls, path: Path, writable: bool = True) -> Self:
        """Raises InputError unless the file is a session that this release can read."""
        if not os.access(path, os.R_OK) or not path.is_file():
            raise InputError(f"cannot read {path}")
        file = await cls._connect(path, writable and os.access(path, os.W_OK))
        try:
            [(kind, version)] = await file._read("SELECT * FROM pragma_application_id, pragma_user_version", ())
            if kind != APPLICATION_ID:
                raise InputError(f"{path} is not a kerneltui session")
            if version > VERSION:
                raise InputError(f"{path} was written by a newer kerneltui. Upgrade to open it")
        except BaseException:
            await file.close()
            raise
        return file

    @classmethod
    async def _connect(cls, path: Path, writable: bool) -> Self:
        uri = f"{path.absolute().as_uri()}?mode={'rw' if writable else 'ro'}"
        return cls(path, await aiosqlite.connect(uri, uri=True, timeout=30, isolation_level=None), writable)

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
        """Record events, all or none. They are on disk when this returns."""
        now = time.time() if at is None else at
        rows = [(now, msgspec.json.encode(event).decode()) for event in events]
        await self._write("INSERT INTO events (time, body) VALUES (?, ?)", rows)

    async def entries(self, after: int = 0, until: int | None = None) -> list[Entry]:
        rows = await self._read(
            "SELECT number, time, body FROM events WHERE number > ? AND number <= ? ORDER BY number",
            (after, 2**62 if until is None else until),
        )
        return [Entry(number, at, _EVENT.decode(body)) for number, at, body in rows]

    async def load(self, until: int | None = None) -> Session:
        """The session now, or as of an event. Now, a session whose engine is dead reads as stopped."""
        session, last = fold(await self.entries(until=1)), 2**62 if until is None else until
        while page := await self.entries(session.last_event, min(last, session.last_event + PAGE)):
            for entry in page:
                apply(session, entry)
        if until is None:
            await self.refresh(session)
        return session

    async def refresh(self, session: Session) -> list[Entry]:
        """Fold what is new into the session, and return it."""
        alive = self.engine_alive()  # asked first: an engine records its end before it lets go of the lock
        entries = [e for e in await self.entries(session.last_event) if e.number > session.last_event]
        for entry in entries:
            apply(session, entry)
        if session.state in ("running", "waiting") and not alive and not self.engine_alive():
            session.state, session.reason, session.gate = "stopped", "the engine ended unexpectedly", None
        return entries

    async def put_text(self, text: str) -> Ref:
        """Store a text once, compressed."""
        if not text:
            return ""
        data = text.encode(errors="replace")
        ref = hashlib.sha256(data).hexdigest()[:24]
        await self._write("INSERT OR IGNORE INTO texts VALUES (?, ?)", [(ref, zlib.compress(data))])
        return ref

    async def text(self, ref: Ref) -> str:
        rows = await self._read("SELECT data FROM texts WHERE ref = ?", (ref,))
        return zlib.decompress(rows[0][0]).decode() if rows else ""

    async def put_candidate(self, candidate: Candidate) -> Source:
        return Source(await self.put_text(candidate.model), await self.put_text(candidate.kernel), candidate.tune)

    async def candidate(self, source: Source) -> Candidate:
        return Candidate(await self.text(source.model), await self.text(source.kernel), source.tune)

    async def add_samples(self, samples: Iterable[Sample]) -> None:
        rows = [(sample.time, msgspec.json.encode(sample).decode()) for sample in samples]
        await self._write("INSERT INTO samples VALUES (?, ?)", rows)

    async def samples(self, after: float = 0.0, until: float = float("inf"), limit: int = 1000) -> list[Sample]:
        """The latest readings of a span of time, oldest first."""
        rows = await self._read(
            "SELECT body FROM samples WHERE time > ? AND time <= ? ORDER BY time DESC LIMIT ?", (after, until, limit)
        )
        return [_SAMPLE.decode(body) for (body,) in reversed(rows)]

    async def set_stream(self, request: str, text: str | None) -> None:
        """Show a reply while it is written; None removes it."""
        if text is None:
            await self._write("DELETE FROM streams WHERE request = ?", [(request,)])
        else:
            await self._write("INSERT OR REPLACE INTO streams VALUES (?, ?)", [(request, text)])

    async def stream(self, request: str) -> str:
        rows = await self._read("SELECT text FROM streams WHERE request = ?", (request,))
        return str(rows[0][0]) if rows else ""

    async def mark_screen(self, screen: str, last_key: float | None) -> None:
        """Say, every two seconds, that a screen is attached and when it last saw a key. None detaches it."""
        if last_key is None:
            await self._write("DELETE FROM screens WHERE screen = ?", [(screen,)])
        else:
            await self._write("INSERT OR REPLACE INTO screens VALUES (?, ?, ?)", [(screen, time.time(), last_key)])

    async def last_key(self) -> float | None:
        """When an attached screen last saw a key (0 for never), or None with no screen attached."""
        rows = await self._read("SELECT max(key) FROM screens WHERE seen > ?", (time.time() - 6,))
        return None if rows[0][0] is None else float(rows[0][0])

    async def _read(self, sql: str, values: Sequence[object]) -> list[Any]:
        async with self._turn:
            try:
                return list(await self._db.execute_fetchall(sql, values))
            except aiosqlite.DatabaseError as error:
                raise InputError(f"{self.path} cannot be read as a session: {error}") from None

    async def _write(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        """Writes that wait together share a commit, since its wait for the disk is most of their time."""
        if not self._batch:
            self._commit = asyncio.create_task(self._commit_batch())
        self._batch.append((sql, rows))
        assert self._commit
        await asyncio.shield(self._commit)

    async def _commit_batch(self) -> None:
        async with self._turn:
            batch, self._batch = self._batch, []
            try:
                await self._db.execute("BEGIN IMMEDIATE")
                for sql, writes in itertools.groupby(batch, key=lambda write: write[0]):
                    await self._db.executemany(sql, [row for _, rows in writes for row in rows])
                await self._db.commit()
            except BaseException:
                await self._db.rollback()
                raise
