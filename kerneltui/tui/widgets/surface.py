"""The base of every pane and bar: a widget that paints lines, and sends the terminal only those that changed."""

from collections.abc import Callable

from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from kerneltui.tui.base import app_of
from kerneltui.tui.lines import Line, fit, toned


class Surface(Widget):
    ALLOW_SELECT = False

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self._lines: list[Line] = []

    def draw(self, width: int, height: int) -> list[Line]:
        """All its lines, each exactly `width` cells."""
        raise NotImplementedError

    def redraw(self) -> None:
        width, height = self.size
        if not width or not self.display:
            return
        before, self._lines = self._lines, self.draw(width, height)
        changed = [y for y in range(height) if before[y : y + 1] != self._lines[y : y + 1]]
        if changed:
            self.refresh(*(Region(0, y, width, 1) for y in changed))

    def on_resize(self) -> None:
        self.redraw()

    def render_line(self, y: int) -> Strip:
        palette = app_of(self).palette
        line = self._lines[y] if y < len(self._lines) else []
        return palette.strip(line).adjust_cell_length(self.size.width, palette.style(""))


class Bar(Surface):
    """Lines without a frame. It is as tall as they are."""

    def __init__(self, lines: Callable[[int], list[Line]], tone: str = "", id: str | None = None) -> None:
        super().__init__(id)
        self._source = lines
        self._tone = tone

    def draw(self, width: int, height: int) -> list[Line]:
        lines = self._source(width - 2)
        if len(lines) != height:
            self.styles.height = len(lines)
        return [toned(fit([(" ", ""), *line], width), self._tone) for line in lines]

    def redraw(self) -> None:
        if not self.size.width and self.is_mounted:  # it has no lines, so it has no size either
            self.draw(self.screen.size.width or self.app.size.width, 0)
        super().redraw()
