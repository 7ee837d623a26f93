"""A suite's file, and the sessions beside it. The file has a session's tables, and uses only its events."""

import asyncio
import re
import sqlite3
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec

from kerneltui import paths
from kerneltui.records.end_to_end import EndToEnd
from kerneltui.records.errors import InputError, KerneltuiError
from kerneltui.records.session import Session
from kerneltui.records.suite import Member, Suite, SuiteCreated, SuiteEvent, apply_to_suite, new_suite
from kerneltui.store import catalog, schema
from kerneltui.store.database import Database, damaged, explain
from kerneltui.store.file import SessionFile
from kerneltui.store.lock import engine_alive

_EVENT: msgspec.json.Decoder[SuiteEvent] = msgspec.json.Decoder(SuiteEvent)
_SETTLED_SECONDS = 3.0  # a file's time of change is coarse, so a newer one may hide a second change


class SuiteFile:
    """Any number of processes may hold one open. It holds no session's file open, since there may be hundreds."""

    def __init__(self, db: Database) -> None:
        self.path, self.writable, self._db = db.path, db.writable, db
        self._settled: dict[str, tuple[int, ...]] = {}  # the stamp of each idle session's file when it was read
        self._reading = asyncio.Lock()

    @staticmethod
    async def create(path: Path, created: SuiteCreated) -> None:
        """The file appears whole or not at all. Raises FileExistsError if the name is taken."""
        try:
            await asyncio.to_thread(schema.create, path, time.time(), _encoded(created))
        except sqlite3.Error as error:
            raise explain(path, error, writing=True) from None

    @classmethod
    async def open(cls, path: Path, writable: bool = True) -> Self:
        return cls(await Database.open(path, writable and not catalog.is_shipped(path)))

    async def close(self) -> None:
        await self._db.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @property
    def name(self) -> str:
        return self.path.stem

    async def append(self, *events: SuiteEvent) -> None:
        """Record events, all or none. They are on disk when this returns."""
        rows = [(time.time(), _encoded(event)) for event in events]
        await self._db.write(("INSERT INTO events (time, body) VALUES (?, ?)", rows))

    async def load(self, sessions: bool = True) -> Suite:
        """A suite whose engine is dead reads as stopped."""
        first = await self._events(0, limit=1)
        if not first or not isinstance(created := first[0][2], SuiteCreated):
            raise damaged(self.path, "it does not start as a suite does")
        names = [name for member in created.members if member.session for name in (member.name, member.session)]
        if not re.fullmatch("[0-9a-f]{16}", created.id) or not all(map(catalog.is_name, names)):
            raise damaged(self.path, "its id or a session's name cannot be that of a file")
        suite = new_suite(first[0][1], created)
        suite.last_event, self._settled = first[0][0], {}
        await self.refresh(suite, sessions)
        return suite

    async def refresh(self, suite: Suite, sessions: bool = True) -> bool:
        """Fold what is new into the suite that `load` last gave. Returns whether anything was."""
        async with self._reading:
            alive, before = engine_alive(self.path), (suite.last_event, suite.state)
            for suite.last_event, at, event in await self._events(suite.last_event):  # noqa: B020
                try:
                    apply_to_suite(suite, at, event)
                except msgspec.ValidationError as error:
                    raise damaged(self.path, f"event {suite.last_event} has a bad setting ({error})") from None
            if suite.state in ("running", "waiting") and not alive and not engine_alive(self.path):
                suite.state, suite.reason, suite.paused = "stopped", "the engine ended unexpectedly", False
            members = [member for member in suite.members.values() if member.session and sessions]
            changes = [await self._refresh_session(suite, member) for member in members]
            return any(changes) or before != (suite.last_event, suite.state)

    async def _events(self, after: int, limit: int = -1) -> list[tuple[int, float, SuiteEvent]]:
        sql = "SELECT number, time, body FROM events WHERE number > ? ORDER BY number LIMIT ?"
        rows = await self._db.read(sql, (after, limit))
        try:
            return [(int(number), float(at), _EVENT.decode(body)) for number, at, body in rows]
        except (msgspec.DecodeError, ValueError, TypeError, RecursionError) as error:
            raise damaged(self.path, f"it has an event that no suite of this kerneltui has ({error})") from None

    async def _refresh_session(self, suite: Suite, member: Member) -> bool:
        path, name = session_path(self.path, member), member.name
        session, before = suite.sessions.get(name), _marks(suite, name)
        try:
            status = path.stat()
            if self._settled.get(name) == (stamp := (status.st_ino, status.st_mtime_ns, status.st_size)):
                return False
            old = time.time() - status.st_mtime > _SETTLED_SECONDS
            async with await SessionFile.open(path, writable=False) as file:
                if session:
                    await file.refresh(session)
                session = session or await file.load()
            if session.id != member.session_id:
                raise InputError(f"{path.name} is now another session than the one that the suite made")
        except (OSError, KerneltuiError) as error:
            missing = isinstance(error, FileNotFoundError)
            suite.unreadable[name] = f"{path.name} is not beside the suite's file" if missing else str(error)
            suite.sessions.pop(name, None)
            self._settled.pop(name, None)
        else:
            suite.sessions[name] = session
            suite.unreadable.pop(name, None)
            if old and session.state in ("stopped", "done"):
                self._settled[name] = stamp
        return before != _marks(suite, name)


def _marks(suite: Suite, name: str) -> object:
    session = suite.sessions.get(name)
    return session and (session.last_event, session.state, session.reason), suite.unreadable.get(name)


def _encoded(event: SuiteEvent) -> str:
    """An event that would not read back, such as one with NaN for a number, must not get in."""
    try:
        _EVENT.decode(body := msgspec.json.encode(event))
    except (msgspec.DecodeError, ValueError, TypeError) as error:
        raise InputError(f"{type(event).__name__} cannot be recorded: {error}") from None
    return body.decode()


def session_path(suite: Path, member: Member) -> Path:
    return suite.with_name(f"{member.session}{paths.SESSION_SUFFIX}")


async def read_suite(path: Path, sessions: bool = True) -> Suite:
    async with await SuiteFile.open(path, writable=False) as file:
        return await file.load(sessions)


async def suite_of(path: Path, session: Session) -> tuple[Path, Suite] | None:
    """The suite beside a session that has it as a member, without its sessions."""
    for other in sorted(path.parent.glob(f"*{paths.SUITE_SUFFIX}")):
        with suppress(KerneltuiError):
            suite = await read_suite(other, sessions=False)
            if any(member.session and member.session_id == session.id for member in suite.members.values()):
                return other, suite
    return None


def require_sessions(path: Path, suite: Suite) -> None:
    """A suite that was copied without some of its sessions must not pass for a finished one."""
    for name, why in suite.unreadable.items():
        if name not in suite.skipped:
            raise InputError(f"{why}. Put it back, or go on without it: kerneltui steer {path.stem} skip {name}")


async def patch_inputs(name: str) -> tuple[list[Path], EndToEnd | None] | None:
    """The sessions of a workload's suite, and its last end-to-end check. None if no suite has this name."""
    if not (path := catalog.find_suite(name)):
        return None
    suite = await read_suite(path)
    if not suite.workload:
        raise InputError(f"{path.stem} is a suite of problems. A patch comes from `kerneltui optimize`")
    require_sessions(path, suite)
    return [session_path(path, suite.members[name]) for name in suite.sessions], suite.end_to_end
