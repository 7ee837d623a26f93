"""The ideas of every round, and the hints that wait."""

from kerneltui.records.session import Session
from kerneltui.tui.lines import Line
from kerneltui.tui.views import figures, ideas
from kerneltui.tui.widgets.pane import ListPane


class IdeasPane(ListPane):
    def __init__(self, session: Session, number: int) -> None:
        super().__init__("Ideas", "ideas", number)
        self.session = session
        self.current: str | None = None  # the idea of the node that the tree's cursor is on
        self.keys = ideas.rows(session)

    def take(self, session: Session) -> None:
        self.session = session
        if self.has_focus:
            self.set_keys(ideas.rows(session))
        else:  # it is only glanced at, so it shows what is newest
            self.keys, self.cursor, self.top = ideas.rows(session), 0, 0

    def row(self, index: int, width: int) -> Line:
        return ideas.row(self.session, self.keys[index], width)

    def row_tone(self, index: int) -> str:
        if self.has_focus:
            return super().row_tone(index)
        return "resting" if self.keys[index] == self.current else ""

    def footing(self) -> Line:
        return [(figures.plural(len(self.session.ideas), "idea"), "muted")]
