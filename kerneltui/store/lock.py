"""The lock that says whether a session's engine is alive. The kernel drops it however the engine ends."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kerneltui.records.errors import InputError


def _lock_path(session: Path) -> Path:
    return session.with_name(f".{session.name}.lock")


def engine_alive(session: Path) -> bool:
    try:
        with _lock_path(session).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False


@contextmanager
def engine_lock(session: Path) -> Iterator[None]:
    path = _lock_path(session)
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600)) as file:
        for _ in range(20):  # a reader holds the lock for an instant when it asks
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.01)
        else:
            raise InputError(f"{session.stem} already has an engine. Watch it with: kerneltui attach {session.stem}")
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
