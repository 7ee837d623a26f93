"""Finding, naming, renaming and deleting the files of sessions and suites."""

import contextlib
import difflib
import itertools
import re
from collections.abc import Container
from pathlib import Path

from kerneltui import paths
from kerneltui.records.errors import InputError
from kerneltui.store.lock import engine_alive, engine_lock

_NAME = re.compile(r"\w[\w.+-]{0,99}")


def all_paths() -> list[Path]:
    """The user's suites and then sessions, newest first, then the shipped ones. A name finds the first that has it."""
    suffixes = paths.SUITE_SUFFIX, paths.SESSION_SUFFIX
    own = [sorted(_files_in(paths.home(), suffix), key=_changed, reverse=True) for suffix in suffixes]
    shipped = [sorted(_files_in(paths.shipped("sessions"), suffix)) for suffix in suffixes]
    return list(itertools.chain(*own, *shipped))


def _files_in(folder: Path, suffix: str) -> list[Path]:
    return [path for path in folder.glob(f"*{suffix}") if path.is_file() and path.name[0] != "."]


def session_paths() -> list[Path]:
    return [path for path in all_paths() if not is_suite(path)]


def suite_paths() -> list[Path]:
    return [path for path in all_paths() if is_suite(path)]


def named(name: str) -> Path | None:
    return next((path for path in all_paths() if path.stem == name), None)


def command_word(path: Path) -> str:
    """What a command takes to find this file: its name, if that finds it."""
    found = named(path.stem)
    return path.stem if found and found.resolve() == path.resolve() else str(path)


def is_suite(path: Path) -> bool:
    return path.suffix == paths.SUITE_SUFFIX


def find_suite(name_or_path: str | Path) -> Path | None:
    if path := named(str(name_or_path)):
        return path if is_suite(path) else None
    path = Path(name_or_path).expanduser()
    return path.resolve() if is_suite(path) and path.is_file() else None


def _changed(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:  # deleted since it was listed
        return 0.0


def find_session(name_or_path: str | Path) -> Path:
    """A name finds the user's session before a shipped one."""
    if suite := find_suite(name_or_path):
        raise InputError(f"{suite.stem} is a suite. Name one of its sessions: `kerneltui show {suite.stem}` lists them")
    if path := named(str(name_or_path)):
        return path
    if (path := Path(name_or_path).expanduser()).is_file():
        return path.resolve()
    near = difflib.get_close_matches(str(name_or_path), [path.stem for path in all_paths()], n=1)
    advice = f"Did you mean {near[0]}?" if near else "`kerneltui list` shows the sessions."
    raise InputError(f"there is no session named {name_or_path}, and no such file. {advice}")


def is_shipped(path: Path) -> bool:
    return path.resolve().parent == paths.shipped("sessions").resolve()


def new_path(name: str, folder: Path | None = None, suffix: str = paths.SESSION_SUFFIX) -> Path:
    """Where a new session or suite of this name goes. The name must be free of both."""
    if not is_name(name):
        raise InputError(f"{name!r} cannot name a session: use up to 100 letters, digits, dots, dashes and underscores")
    folder = folder or paths.home()
    for kind, taken in (("session", paths.SESSION_SUFFIX), ("suite", paths.SUITE_SUFFIX)):
        if (folder / f"{name}{taken}").exists():
            raise InputError(f"a {kind} named {name} exists. Choose another name, or: kerneltui resume {name}")
    return folder / f"{name}{suffix}"


def free_name(problem: str, hide_shipped: bool = False) -> str:
    """The problem's name, numbered where a session or a suite already has it."""
    taken = {path.stem for path in all_paths() if not (hide_shipped and is_shipped(path))}
    return name_apart(problem, taken, "search")


def name_apart(wanted: str, taken: Container[str], otherwise: str) -> str:
    """`wanted` as a file can be named, and numbered if that is taken. `otherwise` serves if nothing of it is left."""
    stem = re.sub(r"[^\w.+-]+", "-", wanted).strip(".+-")[:80] or otherwise
    numbered = (f"{stem}-{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([stem], numbered) if name not in taken)


def is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def rename(path: Path, name: str) -> Path:
    require_idle(path, "renamed")
    if name == path.stem:
        return path
    new = new_path(name, path.parent)
    with engine_lock(path):  # which also takes away the lock file of an engine that was killed
        with contextlib.suppress(FileNotFoundError):  # what a killed write needs to be rolled back
            Path(f"{path}-journal").rename(f"{new}-journal")
        return path.rename(new)


def delete(path: Path) -> None:
    require_idle(path, "deleted")
    with engine_lock(path):
        for suffix in ("", "-journal", "-wal", "-shm"):
            path.with_name(path.name + suffix).unlink(missing_ok=True)


def require_idle(path: Path, action: str) -> None:
    if is_shipped(path):
        raise InputError(f"{path.stem} ships with kerneltui, so it cannot be {action}")
    if engine_alive(path):
        raise InputError(f"{path.stem} is running, so it cannot be {action}. First: kerneltui steer {path.stem} stop")
