"""The user's suites and sessions, then the shipped ones. A suite's own sessions are listed only by a search."""

import asyncio
import time
from collections.abc import Iterable
from pathlib import Path

from textual.app import ComposeResult
from textual.screen import Screen
from textual.widget import Widget

from kerneltui import __version__
from kerneltui.records.errors import InputError
from kerneltui.store import catalog
from kerneltui.text import plural
from kerneltui.tui import keys
from kerneltui.tui.base import app_of, explained
from kerneltui.tui.lines import Line, spread
from kerneltui.tui.screens.dialog import Confirm, Dialog, text_field
from kerneltui.tui.session_list import SessionIndex
from kerneltui.tui.views import chart, sessions, status, table
from kerneltui.tui.widgets.finder import Finder
from kerneltui.tui.widgets.pane import ListPane, TextPane
from kerneltui.tui.widgets.surface import Bar


class SessionList(ListPane):
    def __init__(self, index: SessionIndex) -> None:
        super().__init__("Sessions", "sessions")
        self.index = index
        self.words = ""

    def update(self, words: str | None = None) -> None:
        self.words = self.words if words is None else words
        listed = (s for s in self.index.summaries.values() if self.words or s.path not in self.index.suite_of)
        self.set_keys([str(s.path) for s in listed if sessions.matches(s, self.words)])
        self.redraw()

    def titles(self, width: int) -> list[Line]:
        if self.keys:
            return [table.header(sessions.COLUMNS, width)]
        empty = (
            "No session matches." if self.words else f"No sessions yet. {app_of(self).keymap['new']} starts a search."
        )
        return [spread([(empty, "muted")], [], width)]

    def row(self, index: int, width: int) -> Line:
        return sessions.row(self.index.summaries[Path(self.keys[index])], time.time(), width)

    def footing(self) -> Line:
        return [(f"/{self.words} " if self.words else "", "warn"), (plural(len(self.keys), "session"), "muted")]


class HomeScreen(Screen[None]):
    AUTO_FOCUS = "#sessions"
    BINDINGS = keys.bindings(*keys.HOME)
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (120, "-wide")]

    def __init__(self) -> None:
        super().__init__()
        self.index = SessionIndex()
        self.list = SessionList(self.index)
        self.finder = Finder()
        self.story = TextPane("The best line", self._story, "story")
        self.chart = TextPane("Best by round", self._chart, "rounds")
        self.source = TextPane("The best kernel", self._source, "kernel")
        self.preview = Widget(self.story, self.chart, id="preview")
        self.source.can_focus = self.chart.can_focus = False
        self.chart.foot = lambda width: chart.legend(s.chart, width) if (s := self._summary) and s.chart else []

    def compose(self) -> ComposeResult:
        yield Bar(self._header, "band")
        yield self.list
        yield self.preview
        yield self.source
        yield self.finder
        yield Bar(self._keys)

    def on_mount(self) -> None:
        self.run_worker(self._follow())

    async def _follow(self) -> None:
        while True:
            await self.reload()
            await asyncio.sleep(1)

    async def reload(self) -> None:
        async for _ in self.index.refresh():
            self.list.update()
            self.on_list_pane_moved()

    def on_resize(self) -> None:
        """The list takes what it needs, up to half. A session's best kernel shows where there is room left."""
        room, summaries = self.size.height - 2, self.index.summaries.values()
        listed = min(max(len(summaries) - len(self.index.suite_of), 3) + 3, room // 2 + 1)
        story = min(20, max(12, *(len(summary.steps) + 3 for summary in summaries), 0))
        of_suite = bool(self._summary and self._summary.suite)
        self.set_class(of_suite, "-suite")
        self.source.display = room - listed - story >= 8 and not of_suite
        self.list.styles.height = listed
        self.preview.styles.height = story if self.source.display else "1fr"

    @property
    def _summary(self) -> sessions.Summary | None:
        return self.index.summaries.get(Path(self.list.key or ""))

    def _header(self, width: int) -> list[Line]:
        title = [("kerneltui", "best bold"), (f" {__version__}", "muted")]
        return [spread(title, [("searches for kernels that beat PyTorch", "muted")], width)]

    def _keys(self, width: int) -> list[Line]:
        labels = {"choose": "open", "new": "new search", "find": "search", "rename": "rename", "delete": "delete"}
        return [status.key_bar(app_of(self).keymap, labels, {"help": "help", "detach": "quit"}, width)]

    def _story(self, width: int, _height: int) -> list[Line]:
        return sessions.story(self._summary, width) if self._summary else []

    def _source(self, _width: int, height: int) -> list[Line]:
        rows = self._summary.source.rows if self._summary else []
        return [[(rows[n].gutter, "faint"), *rows[n].line()] for n in range(min(height, len(rows)))]

    def _chart(self, width: int, height: int) -> list[Line]:
        return chart.describe(s.chart, width, height) if (s := self._summary) and s.chart else []

    def on_list_pane_moved(self) -> None:
        self.on_resize()
        self.story.title = "Its searches" if self._summary and self._summary.suite else "The best line"
        for pane in (self.story, self.chart, self.source):
            pane.redraw()

    def _path(self) -> Path:
        if not self.list.key:
            raise InputError("There is no session to choose.")
        return Path(self.list.key)

    def _own_path(self, action: str) -> Path:
        """That of an idle session which no suite needs."""
        catalog.require_idle(path := self._path(), action)
        if catalog.is_suite(path):
            raise InputError(f"{path.stem} is a suite, and only a single session can be {action} here.")
        if suite := self.index.suite_of.get(path):
            raise InputError(f"{path.stem} belongs to the suite {suite.stem}, so it cannot be {action}.")
        return path

    @explained
    async def on_list_pane_chosen(self, _message: ListPane.Chosen) -> None:
        await app_of(self).open_session(self._path())

    def action_find(self) -> None:
        self.finder.open(self.list.words, "search by name, problem, device, model or state", self.list.update)

    def action_new(self) -> None:
        from kerneltui.tui.screens.new_search import NewSearchDialog

        self.app.push_screen(NewSearchDialog())

    @explained
    async def action_rename(self) -> None:
        self.app.push_screen(RenameDialog(self._own_path("renamed"), self))

    @explained
    async def action_delete(self) -> None:
        from kerneltui.suite.delete import delete_suite, what_goes_with

        if is_suite := catalog.is_suite(path := self._path()):
            what = await what_goes_with(path)
        else:
            path, what = self._own_path("deleted"), "Its prompts, replies and kernels are deleted with it."

        async def delete() -> None:
            if is_suite:
                await delete_suite(path)
            else:
                catalog.delete(path)
            await self.reload()

        self.app.push_screen(Confirm(f"Delete {path.stem}?", f"{what} This cannot be undone.", "delete", delete))


class RenameDialog(Dialog):
    verb = "rename"

    def __init__(self, path: Path, home: HomeScreen) -> None:
        super().__init__(f"Rename {path.stem}")
        self._path = path
        self._home = home

    def fields(self) -> Iterable[Widget]:
        yield text_field("New name", "name", self._path.stem)

    async def accept(self) -> None:
        catalog.rename(self._path, self.value("name"))
        await self._home.reload()
