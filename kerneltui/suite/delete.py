"""Deletes a suite with all that this machine keeps for it."""

import asyncio
import shutil
from contextlib import suppress
from pathlib import Path

from kerneltui.records.errors import KerneltuiError
from kerneltui.records.suite import Suite
from kerneltui.settings.local_state import forget_local_state
from kerneltui.store import catalog
from kerneltui.store.lock import engine_lock
from kerneltui.store.suites import read_suite, session_path
from kerneltui.suite.recorded import recorded_folder
from kerneltui.text import plural


async def what_goes_with(path: Path) -> str:
    """For the question before `delete_suite`. Raises InputError if it cannot be deleted now."""
    suite, why_not = await _owned(path)
    if not suite:
        return f"{why_not}, so only its own file is deleted."
    sessions, tensors = plural(len(suite.sessions), "session"), "its recorded tensors and " * bool(suite.workload)
    return f"It is deleted with {tensors}its {sessions}: every prompt, reply and kernel."


async def delete_suite(path: Path) -> None:
    """Its own file goes last, so that a deletion that fails half way can be made again."""
    suite, _ = await _owned(path)
    if suite:
        with engine_lock(path):
            if (folder := recorded_folder(suite.id)).exists():
                await asyncio.to_thread(shutil.rmtree, folder)
            for name, session in suite.sessions.items():
                await asyncio.to_thread(catalog.delete, session_path(path, suite.members[name]))
                forget_local_state(session.id)
            forget_local_state(suite.id)
    catalog.delete(path)


async def _owned(path: Path) -> tuple[Suite | None, str]:
    """The suite, if its sessions and tensors are known and are its alone. Otherwise why not."""
    catalog.require_idle(path, "deleted")
    try:
        suite = await read_suite(path)
    except KerneltuiError:
        return None, "It cannot be read"
    for other in catalog.suite_paths():
        with suppress(KerneltuiError):
            if other != path and (await read_suite(other, sessions=False)).id == suite.id:
                return None, f"Its copy {other.stem} has the same sessions"
    for name in suite.sessions:
        catalog.require_idle(session_path(path, suite.members[name]), "deleted")
    return suite, ""
