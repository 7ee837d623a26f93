"""A suite: the blocks of a model, or a set of problems, with the search of each."""

import asyncio
import gc
import time

from textual.app import ComposeResult
from textual.screen import Screen

from kerneltui.policy.suite import best_speedup, refusal_of
from kerneltui.records import events as ev
from kerneltui.records.errors import InputError
from kerneltui.records.suite import Favoured, Skipped, Suite, SuiteCommand
from kerneltui.settings.local_state import is_own
from kerneltui.store.suites import session_path
from kerneltui.suite import commands
from kerneltui.tui import keys
from kerneltui.tui.base import FAILURES, app_of, explained
from kerneltui.tui.lines import Line, join, paragraphs
from kerneltui.tui.screens.dialog import Confirm
from kerneltui.tui.suite_feed import SuiteFeed
from kerneltui.tui.views import members, status, suite_status, table
from kerneltui.tui.widgets.finder import Finder
from kerneltui.tui.widgets.pane import ListPane, TextPane
from kerneltui.tui.widgets.surface import Bar

POLL_SECONDS = 0.5
LONGEST_WAIT = 2.0  # for a poll, while keys keep coming
DETAIL_ROWS = 7  # the least, with the frame


class MemberList(ListPane):
    def __init__(self, suite: Suite) -> None:
        super().__init__("Blocks" if suite.workload else "Problems", "members")
        self.suite = suite
        self.words = ""
        self._fastest = 1.0
        self._tally: Line = []

    def update(self, words: str | None = None) -> None:
        suite, self.words = self.suite, self.words if words is None else words
        self._fastest = max([1.0, *(best_speedup(suite, name) or 0.0 for name in suite.sessions)])
        self._tally = suite_status.tally(suite)
        self.set_keys([name for name in suite.members if not self.words or members.matches(suite, name, self.words)])
        self.forget_rows()
        self.redraw()

    def heading(self) -> Line:
        key = [("  ▇", "info"), (" left  ", "muted"), ("░", "good"), (" saved by its best kernel", "muted")]
        return super().heading() + key * bool(self.suite.workload)

    def show_move(self) -> None:
        """The screen draws it, in one frame with the pane that follows the cursor."""

    def titles(self, width: int) -> list[Line]:
        return [table.header(members.columns(self.suite, width), width) if self.keys else [("No match.", "muted")]]

    def row(self, index: int, width: int) -> Line:
        return self.remembered_row(index, width, self._row)

    def _row(self, index: int, width: int) -> Line:
        return members.row(self.suite, self.keys[index], self._fastest, width)

    def footing(self) -> Line:
        return join([[(f"/{self.words}", "warn")] if self.words else [], self._tally])


class ModelScreen(Screen[None]):
    AUTO_FOCUS = "#members"
    BLANK = True  # its widgets cover it
    BINDINGS = keys.bindings(*keys.SUITE)

    def __init__(self, feed: SuiteFeed) -> None:
        super().__init__()
        self.feed, self.suite = feed, feed.suite
        self.list = MemberList(feed.suite)
        self.detail = TextPane("", self._detail, "detail")
        self.finder = Finder()
        self.bars = [
            Bar(lambda width: suite_status.header(feed.file.name, feed.suite, feed.loaded, width), "band"),
            Bar(self._outlook, "band"),
            Bar(self._keys),
        ]
        self._trouble = ""

    def compose(self) -> ComposeResult:
        yield from (self.bars[0], self.list, self.detail, self.bars[1], self.finder, self.bars[2])

    def on_mount(self) -> None:
        self.list.update()
        searched = (name for name, member in self.suite.members.items() if member.session)
        if start := self.feed.visited or next(searched, None):
            self.list.cursor = self.list.keys.index(start)
        self.on_list_pane_moved()
        self.run_worker(self._follow())

    def on_resize(self) -> None:
        """The list takes what it needs, and leaves a third for the chosen member."""
        room = self.size.height - 5
        self.detail.display = room >= 2 * DETAIL_ROWS
        listed = min(len(self.suite.members) + 3, room - max(DETAIL_ROWS, room // 3))
        self.list.styles.height = listed if self.detail.display else "1fr"

    async def _follow(self) -> None:
        app, read_at = app_of(self), 0.0
        while True:
            if time.time() - app.last_key > POLL_SECONDS or time.monotonic() - read_at > LONGEST_WAIT:
                await self.catch_up()
                read_at = time.monotonic()
            await asyncio.sleep(POLL_SECONDS)

    async def catch_up(self) -> None:
        before, loaded = self._trouble, self.feed.loaded
        try:
            changed, self._trouble = await self.feed.poll(), ""
        except FAILURES as error:
            changed, self._trouble = False, str(error)
        if self.feed.loaded and not loaded:
            gc.freeze()  # a hundred sessions are a million small objects, and none is garbage
        if changed or before != self._trouble:
            self.list.update()
            self.detail.redraw()
            for bar in self.bars:
                bar.redraw()

    def _detail(self, width: int, _height: int) -> list[Line]:
        return members.describe(self.suite, self.list.key, width) if self.list.key else []

    def _outlook(self, width: int) -> list[Line]:
        if self._trouble:
            return paragraphs(f"The suite's file cannot be read: {self._trouble}", width, "bad")
        file = self.feed.file
        return suite_status.outlook(file.name, self.suite, app_of(self).keymap, file.writable, width)

    def _keys(self, width: int) -> list[Line]:
        labels, running = {"choose": "open"}, self.feed.running
        if self.feed.file.writable:
            labels |= {"skip": "skip", "favour": "favour"}
            labels |= {"go": "pause"} if running and not suite_status.held(self.suite) else {}
            labels |= {"stop": "stop"} if running else {}
        labels |= {"find": "filter", "home": "home"}
        last = {"help": "help", "detach": "detach" if running else "quit"}
        return [status.key_bar(app_of(self).keymap, labels, last, width)]

    def on_list_pane_moved(self) -> None:
        self.detail.title, self.detail.top = self.list.key or "", 0
        self.list.redraw()
        self.detail.redraw()

    def _chosen(self) -> str:
        if not self.list.key:
            raise InputError("There is nothing to choose.")
        return self.list.key

    @explained
    async def on_list_pane_chosen(self, _message: ListPane.Chosen) -> None:
        member = self.suite.members[self._chosen()]
        if not member.session or member.name in self.suite.unreadable:
            raise InputError(f"{member.name} has no search to open: {refusal_of(self.suite, member.name)}")
        self.feed.visited = member.name
        await app_of(self).open_session(session_path(self.feed.file.path, member))

    async def send(self, command: SuiteCommand) -> None:
        await commands.send(self.feed.file.path, command)
        await self.catch_up()

    @explained
    async def action_skip(self) -> None:
        on = (name := self._chosen()) not in self.suite.skipped
        await self.send(Skipped(name, on))
        done = (
            f"gets no more of the budget. {app_of(self).keymap['skip']} takes that back" if on else "is searched again"
        )
        app_of(self).say(f"{name} {done}.")

    @explained
    async def action_favour(self) -> None:
        on = (name := self._chosen()) not in self.suite.favoured
        await self.send(Favoured(name, on))
        done = f"goes first. {app_of(self).keymap['favour']} takes that back" if on else "waits its turn"
        app_of(self).say(f"{name} {done}.")

    @explained
    async def action_go(self) -> None:
        from kerneltui.suite.detach import start_suite

        name = self.feed.file.name
        commands.require_writable(self.feed.file)
        if self.feed.running:
            await self.send(ev.Continued() if suite_status.held(self.suite) else ev.Paused())
        elif not is_own(self.suite.id):
            raise InputError(f"{status.FOREIGN.format(name=name)} To run it: kerneltui resume {name}")
        else:
            await start_suite(self.feed.file.path)
            await self.catch_up()

    @explained
    async def action_stop(self) -> None:
        commands.require_writable(self.feed.file)
        if not self.feed.running:
            raise InputError(f"The suite is already {self.suite.state}.")
        question = "Everything so far is kept, and you can continue it later."
        self.app.push_screen(Confirm("Stop all its searches?", question, "stop", lambda: self.send(ev.StopRequested())))

    def action_find(self) -> None:
        self.finder.open(self.list.words, "filter by name, class, phase or state", self.list.update)

    def action_back(self) -> None:
        self.list.update("")
        self.list.focus()

    @explained
    async def action_home(self) -> None:
        await app_of(self).open_session(None)
