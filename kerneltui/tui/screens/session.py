"""The session screen: watching and steering, with the keys that review a search and take results from it."""

from kerneltui.records.errors import InputError
from kerneltui.records.session import Branch
from kerneltui.tui import keys, terminal
from kerneltui.tui.base import app_of, explained
from kerneltui.tui.lines import Line
from kerneltui.tui.screens.steering import SteeringScreen
from kerneltui.tui.views import status, tabs


class SessionScreen(SteeringScreen):
    BINDINGS = keys.bindings(*keys.REVIEW)

    def key_bar(self, width: int) -> Line:
        feed, board = self.feed, self.board
        labels = {"back": "back"} if board.zoomed else {}
        if board.active is board.source:
            labels |= {"next_tab": "tab", "find": "search", "diff": "diff", "copy": "copy", "zoom": "zoom"}
        if feed.file.writable and not feed.past:
            labels |= {"prune": "prune", "promote": "promote", "inject": "idea", "edit": "edit", "undo": "undo"}
            labels |= {"go": "pause"} if feed.live.state == "running" and not feed.live.paused else {}
        else:
            labels |= {"earlier": "earlier", "later": "later", "lineage": "lineage", "fork": "fork", "export": "export"}
        rest = {"best": "best", "diff": "diff", "next_tab": "tab", "find": "filter", "zoom": "zoom", "plan": "plan"}
        rest |= {"lineage": "lineage", "ledger": "ledger", "export": "export", "earlier": "review", "home": "home"}
        labels |= {action: label for action, label in rest.items() if action not in labels}
        if not feed.file.writable:
            del labels["plan"]
        last = {"help": "help", "detach": "detach" if feed.running else "quit"}
        return status.key_bar(app_of(self).keymap, labels, last, width)

    def _stops(self) -> list[int]:
        """The last event of every round but the latest, which is now."""
        return [round_.last_event for round_ in self.feed.live.rounds[:-1]]

    @explained
    async def action_earlier(self) -> None:
        earlier = [stop for stop in self._stops() if stop < self.feed.session.last_event]
        if not earlier:
            raise InputError("This is the first round.")
        await self.travel(earlier[-1])
        self._go_to_best()

    @explained
    async def action_later(self) -> None:
        if not (past := self.feed.past):
            raise InputError("This is the latest round.")
        await self.travel(next((stop for stop in self._stops() if stop > past.last_event), None))
        self._go_to_best()

    def _go_to_best(self) -> None:
        if best := self.feed.session.best:
            self.board.search.reveal(best)

    def branch_or_best(self, purpose: str) -> Branch:
        session = self.feed.session
        if isinstance(self.board.node, Branch) or not session.best:
            return self.branch(purpose)
        return session.branches[session.best]

    @explained
    async def action_lineage(self) -> None:
        from kerneltui.tui.screens.lineage import lineage_sheet

        sheet = lineage_sheet(self.feed.session, self.branch_or_best("see its lineage").id)
        self.app.push_screen(sheet, lambda branch: self.board.search.reveal(branch) if branch else None)

    def action_ledger(self) -> None:
        from kerneltui.tui.screens.ledger import ledger_sheet

        self.app.push_screen(ledger_sheet(self.feed.session))

    @explained
    async def action_fork(self) -> None:
        from kerneltui.tui.screens.new_search import ForkDialog

        if not (branch := self.branch_or_best("start from")).source:
            raise InputError(f"{branch.id} has no source to start from.")
        self.app.push_screen(ForkDialog(self.feed, branch.id))

    def action_export(self) -> None:
        from kerneltui.tui.screens.export import ExportDialog

        self.app.push_screen(ExportDialog(self.feed, self.board.search.node_id))

    @explained
    async def action_copy(self) -> None:
        source, app = self.board.source, app_of(self)
        if not (text := source.document.text):
            raise InputError("This tab has no text to copy.")
        label = tabs.tabs_of(self.feed.session, source.node_id)[source.tab]
        name = "-".join(filter(None, (self.feed.file.name, source.node_id, label if "." in label else f"{label}.txt")))
        await terminal.copy(app, text)
        path = terminal.scratch_file(name, text)
        app.say(f"Sent {label} to the clipboard. If your terminal drops it, it is also in\n{path}")

    @explained
    async def action_home(self) -> None:
        await app_of(self).open_session(None)
