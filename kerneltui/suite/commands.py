"""The operator's commands to a suite: whether one applies, and sending it."""

import difflib
from pathlib import Path

from kerneltui.records import events as ev
from kerneltui.records.errors import InputError
from kerneltui.records.suite import Favoured, Skipped, Suite, SuiteCommand
from kerneltui.store.catalog import is_shipped
from kerneltui.store.lock import engine_alive
from kerneltui.store.suites import SuiteFile
from kerneltui.text import scrub


def member_named(suite: Suite, name: str) -> str:
    """A member goes by its own name or its session's."""
    return next((key for key, member in suite.members.items() if name and member.session == name), name)


def refusal(suite: Suite, command: SuiteCommand) -> str | None:
    """Why a command does not apply, or None when it does."""
    match command:
        case Skipped(name, on):
            return _mark_refusal(suite, name, on, name in suite.skipped, "skipped")
        case Favoured(name, on):
            return _mark_refusal(suite, name, on, name in suite.favoured, "favoured")
        case ev.Configured():
            return "a suite's settings change when it is resumed"
    if suite.state in ("stopped", "done"):
        return f"the suite is {suite.state}: `kerneltui resume` starts it again"
    if isinstance(command, ev.Paused) and suite.paused:
        return "the suite is already paused"
    held = any(session.paused or session.gate for session in suite.sessions.values())
    if isinstance(command, ev.Continued) and not (suite.paused or held):
        return "the suite is not waiting"
    return None


def _mark_refusal(suite: Suite, name: str, on: bool, marked: bool, word: str) -> str | None:
    if not (member := suite.members.get(name)):
        near = difflib.get_close_matches(name, suite.members, n=1)
        advice = f"Did you mean {near[0]}?" if near else "`kerneltui show` lists them"
        return f"this suite has no {'block' if suite.workload else 'problem'} {name}. {advice}"
    if not member.session:
        return f"{name} is not searched: {member.reason}"
    return f"{name} is {'already' if on else 'not'} {word}" if marked == on else None


async def send(path: Path, command: SuiteCommand) -> None:
    """Record a command, which is on disk when this returns."""
    async with await SuiteFile.open(path) as file:
        require_writable(file)
        if why := refusal(await file.load(sessions=isinstance(command, ev.Continued)), command):
            raise InputError(scrub(why))  # it may quote someone else's suite
        await file.append(command)


def require_writable(file: SuiteFile) -> None:
    if is_shipped(file.path):
        raise InputError(f"{file.name} ships with kerneltui, and is read-only. `kerneltui optimize` starts your own")
    if not file.writable:
        raise InputError(f"{file.name} is read-only. Copy it, with its sessions, to a folder of your own")


def require_no_engine(file: SuiteFile) -> None:
    require_writable(file)
    if engine_alive(file.path):
        raise InputError(f"{file.name} already has an engine. Watch it with: kerneltui attach {file.name}")
