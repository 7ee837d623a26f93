"""One of a few values, on one line."""

from collections.abc import Sequence

from textual import events
from textual.binding import Binding
from textual.message import Message

from kerneltui.tui.lines import Line, fit, join
from kerneltui.tui.widgets.surface import Surface


class Choice(Surface, can_focus=True):
    BINDINGS = [Binding("right,l,space", "turn(1)", show=False), Binding("left,h", "turn(-1)", show=False)]

    class Changed(Message):
        pass

    def __init__(self, options: Sequence[str], value: str, id: str) -> None:
        super().__init__(id)
        self.options = list(options)
        self.value = value

    def draw(self, width: int, height: int) -> list[Line]:
        chosen = "best bold cursor" if self.has_focus else "bold"
        parts = [[(f"● {o}", chosen)] if o == self.value else [(f"○ {o}", "muted")] for o in self.options]
        return [fit(join(parts, "  "), width)]

    def offer(self, options: Sequence[str]) -> None:
        self.options = list(options)
        self.value = self.value if self.value in options else options[0]
        self.redraw()

    def watch_has_focus(self, _has_focus: bool) -> None:
        self.redraw()

    def action_turn(self, step: int) -> None:
        self.value = self.options[(self.options.index(self.value) + step) % len(self.options)]
        self.redraw()
        self.post_message(self.Changed())

    def on_click(self, event: events.Click) -> None:
        x = event.x
        for index, option in enumerate(self.options):
            if 0 <= x < len(option) + 2:
                self.action_turn(index - self.options.index(self.value))
            x -= len(option) + 4
