"""The one-line search box at the foot of a screen."""

from collections.abc import Callable

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.widget import Widget
from textual.widgets import Input, Label


class Finder(Widget):
    """Reports each change at once. Enter keeps the text and Escape clears it; both give the focus back."""

    BINDINGS = [Binding("escape", "clear", show=False)]

    def __init__(self) -> None:
        super().__init__()
        self._input = Input(compact=True, select_on_focus=True)
        self._input.cursor_blink = False
        self._changed: Callable[[str], None] | None = None
        self._origin: Widget | None = None

    def compose(self) -> ComposeResult:
        yield Label("/")
        yield self._input

    def open(self, text: str, placeholder: str, changed: Callable[[str], None]) -> None:
        self._changed, self._origin, self.display = changed, self.screen.focused, True
        with self._input.prevent(Input.Changed):
            self._input.value, self._input.placeholder = text, placeholder
        self.screen.set_focus(self._input)

    def on_input_changed(self, event: Input.Changed) -> None:
        if self._changed:
            self._changed(event.value)

    def on_input_submitted(self) -> None:
        self.screen.set_focus(self._origin)

    def on_descendant_blur(self, _event: events.DescendantBlur) -> None:
        self.display = self.screen.focused is self._input

    def action_clear(self) -> None:
        self._input.value = ""
        self.screen.set_focus(self._origin)
