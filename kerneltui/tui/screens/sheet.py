"""One pane over the screen: the help, the ledger and the lineage."""

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.screen import ModalScreen

from kerneltui.tui.views import status
from kerneltui.tui.widgets.pane import ListPane, Pane, TextPane


class Sheet(ModalScreen[str]):
    """It is as tall as its rows. It returns the key of the row that was chosen, if any."""

    BINDINGS = [Binding("escape,q,question_mark,L,A", "dismiss", show=False)]

    def __init__(self, pane: Pane, width: int) -> None:
        super().__init__()
        self.pane = pane
        self._width = width
        if isinstance(pane, TextPane):
            pane.foot = lambda _width: status.key_hints({"esc": "close"})

    def compose(self) -> ComposeResult:
        yield self.pane

    def on_resize(self, event: events.Resize) -> None:
        width = self.pane.styles.width = min(self._width, event.size.width)
        rows = self.pane.prepare(width - 4, event.size.height - 2)
        self.pane.styles.height = min(event.size.height, rows + self.pane.frame_height(width))

    def on_click(self, event: events.Click) -> None:
        if event.widget is self:
            self.dismiss()

    def on_list_pane_chosen(self, message: ListPane.Chosen) -> None:
        self.dismiss(message.pane.key)
