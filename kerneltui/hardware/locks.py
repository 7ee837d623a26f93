"""Keeps timings on one device apart, across sessions and users, with file locks that die with their holder."""

import asyncio
import fcntl
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Literal

from kerneltui.records.errors import InputError

Mode = Literal["free", "shared", "alone"]
CPU = "cpu"
_POLL_SECONDS = 0.005
_LOOK_SECONDS = 0.05  # between looks for a timing that waits


def folder() -> Path:
    """A fixed one by default, since TMPDIR differs between users."""
    path = Path(os.environ.get("KERNELTUI_LOCKS") or "/tmp").expanduser().absolute()
    if not os.path.isdir(path):  # noqa: PTH112  # it says no to a forbidden or overlong path, where pathlib raises
        raise InputError(f"there is no folder {path} for the devices' locks. Create it, or set KERNELTUI_LOCKS to one")
    return path


def _open(name: str) -> int:
    """Read-only, since the file may be another user's."""
    path = folder() / f"kerneltui-{name.replace('/', '-')}.lock"
    try:
        with suppress(FileExistsError):
            made = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDONLY)
            os.fchmod(made, 0o444)
            return made
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except PermissionError:
        raise InputError(f"the lock {path} may not be opened. KERNELTUI_LOCKS chooses another folder") from None


class DeviceLock:
    """`device` is a card's UUID or CPU. `waiting` is called while the lock is awaited, and may raise to give up."""

    def __init__(self, device: str, waiting: Callable[[], None] = lambda: None) -> None:
        self._device, self._waiting = device, waiting
        self._mode: Mode = "free"
        self._held: int | None = None
        self._looked = 0.0

    def _steps(self, mode: Mode) -> Iterator[None]:
        """Change to a mode, yielding whenever it must wait. All pass a turnstile, so builds cannot starve a timing."""
        if mode == self._mode:
            return
        if self._held is not None:
            os.close(self._held)
        self._held, self._mode = None, "free"
        if mode == "free":
            return
        turnstile, self._held = _open(f"{self._device}-next"), _open(self._device)
        try:
            for file, kind in ((turnstile, "alone"), (self._held, mode)):
                while not try_flock(file, fcntl.LOCK_EX if kind == "alone" else fcntl.LOCK_SH):
                    yield
            self._mode = mode
        finally:
            os.close(turnstile)
            if self._mode != mode:
                os.close(self._held)
                self._held = None

    def _change(self, mode: Mode) -> None:
        for _ in self._steps(mode):
            self._waiting()
            time.sleep(_POLL_SECONDS)

    @contextmanager
    def held(self, mode: Mode) -> Iterator[None]:
        """Hold the lock in a mode, and return to the mode before."""
        before = self._mode
        self._change(mode)
        try:
            yield
        finally:
            self._change(before)

    def give_way(self, settle: Callable[[], None]) -> None:
        """Between steps of long, shared work: a timing that waits goes first. `settle` leaves the device idle."""
        if self._mode != "shared" or time.monotonic() - self._looked < _LOOK_SECONDS:
            return
        turnstile = _open(f"{self._device}-next")
        wanted = not try_flock(turnstile, fcntl.LOCK_SH)
        os.close(turnstile)
        if wanted:
            settle()
            with self.held("free"):
                pass
        self._looked = time.monotonic()

    @asynccontextmanager
    async def awaited(self, mode: Mode) -> AsyncIterator[None]:
        for _ in self._steps(mode):
            await asyncio.sleep(4 * _POLL_SECONDS)
        try:
            yield
        finally:
            self._change("free")


def try_flock(file: int, kind: int) -> bool:
    """Take `fcntl.LOCK_EX` or `fcntl.LOCK_SH` on an open file, if that needs no wait."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
