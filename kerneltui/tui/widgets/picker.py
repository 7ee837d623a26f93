"""A line of names with a list under it to pick them from: problems, or the models of an endpoint."""

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.widget import Widget
from textual.widgets import Input

from kerneltui.tui.lines import Line, clean, spread
from kerneltui.tui.views import status
from kerneltui.tui.widgets.pane import ListPane


def split_names(text: str) -> list[str]:
    """Names between commas. A command may hold commas, so it takes the rest of the line."""
    names = text.split(",", text.partition("cmd:")[0].count(",") if "cmd:" in text else -1)
    return [name.strip() for name in names if name.strip()]


class Offers(ListPane):
    BINDINGS = [Binding("space", "choose", show=False)]

    def __init__(self, title: str) -> None:
        super().__init__(title)
        self.ticked: list[str] = []
        self.problem = ""

    def row(self, index: int, width: int) -> Line:
        mark = ("● ", "best") if self.keys[index] in self.ticked else ("○ ", "faint")
        return spread([mark, (self.keys[index], "")], [], width)

    def row_tone(self, index: int) -> str:
        return super().row_tone(index) if self.has_focus else ""

    def footing(self) -> Line:
        if self.problem:
            return [(self.problem, "warn")]
        return status.key_hints({"space": "pick"} if self.has_focus else {"↓": "to the list"})

    def action_up(self) -> None:
        self.move(-1) if self.cursor else self.screen.focus_previous()

    def action_down(self) -> None:
        self.move(1) if self.cursor < len(self.keys) - 1 else self.screen.focus_next()

    def on_click(self, event: events.Click) -> None:
        event.prevent_default()
        if 0 < event.y <= self.page and self.top + event.y <= len(self.keys):
            self.go_to(self.top + event.y - 1)
            self.action_choose()


class Picker(Widget):
    """The list shows while the focus is here. A name that is being typed narrows it."""

    def __init__(self, field: Widget, title: str, several: bool) -> None:
        super().__init__()
        self.offers = Offers(title)
        self._field = field
        self.several = several
        self._names: list[str] = []

    def compose(self) -> ComposeResult:
        yield self._field
        yield self.offers

    def on_descendant_focus(self) -> None:
        self.offers.display = True

    def on_descendant_blur(self) -> None:
        self.offers.display = self.has_focus_within

    def offer(self, names: list[str], problem: str = "") -> None:
        self._names, self.offers.problem = names, problem
        self.on_input_changed()

    def _typed(self) -> tuple[list[str], str]:
        """The names that are complete, and the start of one more."""
        text = self.query_one(Input).value
        names = split_names(text) if self.several else [text.strip()]
        unfinished = names and names[-1] not in self._names and not text.rstrip().endswith(",")
        begun = names[-1].lower() if unfinished else ""
        return (names[:-1], begun) if begun and any(begun in name.lower() for name in self._names) else (names, "")

    def on_input_changed(self) -> None:
        self.offers.ticked, begun = self._typed()
        self.offers.set_keys([name for name in self._names if begun in name.lower()])
        self.offers.redraw()

    def on_list_pane_chosen(self, message: ListPane.Chosen) -> None:
        names, picked = self._typed()[0], str(message.pane.key)
        others = [name for name in names if name != picked and self.several]
        self.query_one(Input).value = clean(", ".join(others if picked in names else [*others, picked]))
        if not self.several:
            self.screen.focus_next()
