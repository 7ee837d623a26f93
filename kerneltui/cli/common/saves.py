"""Notices when files are saved. It polls, which also works over NFS and with editors that save by renaming."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

POLL_SECONDS = 0.1
QUIET_POLLS = 2  # with no change, after which a save counts as finished
MISSING_POLLS = 15  # the same while a file is gone or empty, as it is in the middle of some editors' saves

_Stamp = tuple[int, int, int] | None


def _stamps(files: Iterable[Path]) -> tuple[_Stamp, ...]:
    def stamp(file: Path) -> _Stamp:
        try:
            found = file.stat()
        except OSError:
            return None
        return (found.st_ino, found.st_mtime_ns, found.st_size) if found.st_size else None

    return tuple(map(stamp, files))


class Saves:
    """Groups of files, by name. A save that comes while the caller is busy is not lost."""

    def __init__(self, groups: Mapping[str, Sequence[Path]]) -> None:
        self.groups = dict(groups)
        self._seen = self._look()

    def _look(self) -> dict[str, tuple[_Stamp, ...]]:
        return {name: _stamps(files) for name, files in self.groups.items()}

    def follow(self, name: str, files: Sequence[Path]) -> None:
        """Other files make up that group from now on."""
        known = dict(zip(self.groups[name], self._seen[name], strict=True))
        self.groups[name] = files
        self._seen[name] = tuple(known.get(file, now) for file, now in zip(files, _stamps(files), strict=True))

    async def next(self) -> list[str]:
        """Wait for a save to finish. Returns the groups that changed."""
        last, quiet = self._seen, 0
        while True:
            await asyncio.sleep(POLL_SECONDS)
            now = self._look()
            last, quiet = now, quiet + 1 if now == last else 0
            changed = [name for name in now if now[name] != self._seen[name]]
            gone = any(
                was and not one for name in changed for was, one in zip(self._seen[name], now[name], strict=True)
            )
            if changed and quiet >= (MISSING_POLLS if gone else QUIET_POLLS):
                self._seen = now
                return changed
