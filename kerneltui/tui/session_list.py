"""The home screen's window on all sessions and suites. A file is read again only when it has changed."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path

from kerneltui.store import catalog
from kerneltui.store.file import SessionFile
from kerneltui.store.lock import engine_alive
from kerneltui.store.suites import read_suite, session_path
from kerneltui.tui.base import FAILURES
from kerneltui.tui.views import tabs
from kerneltui.tui.views.documents import Document
from kerneltui.tui.views.sessions import Summary, summarize, summarize_suite

LIVE_SECONDS = 5


class SessionIndex:
    def __init__(self) -> None:
        self.summaries: dict[Path, Summary] = {}
        self.suite_of: dict[Path, Path] = {}  # of each session that belongs to one
        self._stamps: dict[Path, object] = {}
        self._turn = asyncio.Lock()

    async def refresh(self) -> AsyncIterator[None]:
        """Yields after each change, so that the list fills as the files are read."""
        async with self._turn:
            found = catalog.all_paths()
            if set(found) != set(self.summaries):  # otherwise a live session would hop to the top at each write
                self.summaries = {path: self.summaries.get(path) or Summary(path) for path in found}
                self._stamps = {path: stamp for path, stamp in self._stamps.items() if path in self.summaries}
                self._find_members()
                yield
            for path in sorted(found, key=self.suite_of.__contains__):
                if (stamp := self._stamp(path)) != self._stamps.get(path):
                    self.summaries[path], self._stamps[path] = await _read(path), stamp
                    if catalog.is_suite(path):
                        self._find_members()
                    yield

    def _stamp(self, path: Path) -> object:
        if not catalog.is_suite(path) or engine_alive(path):
            return _stamp(path)
        return [_stamp(path), *(_stamp(member) for member, suite in self.suite_of.items() if suite == path)]

    def _find_members(self) -> None:
        self.suite_of = {
            session_path(path, summary.suite.members[name]): path
            for path, summary in self.summaries.items()
            if summary.suite
            for name in summary.suite.sessions
        }


def _stamp(path: Path) -> object:
    if engine_alive(path):  # it changes all the time, and a large one is slow to read
        return asyncio.get_running_loop().time() // LIVE_SECONDS
    try:
        return (status := path.stat()).st_mtime_ns, status.st_size
    except OSError as error:
        return error.errno


async def _read(path: Path) -> Summary:
    try:
        if catalog.is_suite(path):
            return summarize_suite(path, await read_suite(path), catalog.is_shipped(path))
        async with await SessionFile.open(path, writable=False) as file:
            session, source = await file.load(), Document()
            if session.best:
                first_tab = next(iter(tabs.tabs_of(session, session.best)))
                source = await tabs.load(file, session, session.best, first_tab, None, 80)
            return summarize(path, session, catalog.is_shipped(path), source)
    except FAILURES as error:
        return Summary(path, problem=str(error))
