"""The base of every pane and bar: a widget that paints lines, and sends the terminal only those that changed."""

from collections.abc import Callable
from itertools import zip_longest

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
        self._strips: dict[int, Strip] = {}

    def draw(self, width: int, height: int) -> list[Line]:
        """All its lines, each exactly `width` cells."""
        raise NotImplementedError

    def redraw(self) -> None:
        width, height = self.size
        if not width or not self.display or not self.is_attached:
            return
        before, self._lines = self._lines, self.draw(width, height)
        changed = [y for y, (old, new) in enumerate(zip_longest(before, self._lines)) if old != new]
        for y in changed:
            self._strips.pop(y, None)
        if changed:
            self.refresh(*(Region(0, y, width, 1) for y in changed))

    def on_resize(self) -> None:
        self.redraw()

    def repaint(self) -> None:
        """The same lines in new colours."""
        self._strips.clear()
        self.refresh()

    def render_line(self, y: int) -> Strip:
        if y not in self._strips:
            self._strips[y] = app_of(self).palette.strip(self._lines[y] if y < len(self._lines) else [])
        return self._strips[y]

    def render_lines(self, crop: Region) -> list[Strip]:
        """The lines come framed and coloured, so Textual's pass over every segment to do that is skipped."""
        blank = app_of(self).palette.style("")
        strips = map(self.render_line, crop.line_range)
        return [s if s.cell_length == crop.width else s.crop_extend(crop.x, crop.right, blank) for s in strips]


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
        if not self.size.width and self.is_attached:  # it has no lines, so it has no size either
            self.draw(self.app.size.width, 0)
        super().redraw()
