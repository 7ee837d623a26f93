"""Framed, scrolling lines. A pane asks only for the rows on screen, so their number does not matter."""

from collections.abc import Callable

from textual import events
from textual.message import Message

from kerneltui.tui import keys
from kerneltui.tui.lines import Line, clip, fit, measure, plain, toned
from kerneltui.tui.widgets.surface import Surface


class Pane(Surface, can_focus=True):
    BINDINGS = keys.bindings(*keys.MOVE, priority=True)  # or each would first rise through every widget

    def __init__(self, title: str, id: str | None = None, number: int | None = None) -> None:
        super().__init__(id)
        self.title = title
        self.number = number
        self.top = 0
        self._count = 0

    def prepare(self, width: int, height: int) -> int:
        """Get ready to show rows in this much room, and say how many there are."""
        raise NotImplementedError

    def row(self, index: int, width: int) -> Line:
        """One row, exactly `width` cells."""
        raise NotImplementedError

    def heading(self) -> Line:
        return [(self.title, "best bold" if self.has_focus else "bold")]

    def footing(self) -> Line:
        return []

    def titles(self, width: int) -> list[Line]:
        """Lines above the rows that do not scroll."""
        return []

    def trailer(self, width: int) -> list[Line]:
        """Lines under the rows that do not scroll."""
        return []

    def row_tone(self, index: int) -> str:
        return ""

    def frame_height(self, width: int) -> int:
        return 2 + len(self.titles(width)) + len(self.trailer(width))

    @property
    def page(self) -> int:
        return max(1, self.size.height - self.frame_height(self.size.width))

    def draw(self, width: int, height: int) -> list[Line]:
        room, inner = self.page, max(1, width - 4)
        count = self._count = self.prepare(inner, room)
        self.top = max(0, min(self.top, count - room))
        edge = "best" if self.has_focus else "faint"
        thumb = range(0)
        if count > room > 0:
            length = max(1, room * room // count)
            start = round((room - length) * self.top / (count - room))
            thumb = range(start, start + length)
        heading = [*([(f"{self.number} ", "muted")] if self.number else []), *self.heading()]
        lines = [_rule("╭", heading, "╮", width, edge)]
        lines += [[("│ ", edge), *fit(title, inner), (" │", edge)] for title in self.titles(inner)]
        for y, index in enumerate(range(self.top, self.top + room)):
            tone = self.row_tone(index) if index < count else ""
            body = [(" ", ""), *(self.row(index, inner) if index < count else [(" " * inner, "")]), (" ", "")]
            right = ("┃", "best" if self.has_focus else "muted") if y in thumb else ("│", edge)
            lines.append([("│", edge), *(toned(body, tone) if tone else body), right])
        lines += [[("│ ", edge), *fit(line, inner), (" │", edge)] for line in self.trailer(inner)]
        return [*lines, _rule("╰", self.footing(), "╯", width, edge, to_right=True)]

    def move(self, rows: int) -> None:
        self.scroll_rows(rows)

    def scroll_rows(self, rows: int) -> None:
        self.top += rows
        self.redraw()

    def watch_has_focus(self, _has_focus: bool) -> None:
        self.redraw()

    def on_mouse_scroll_down(self) -> None:
        self.scroll_rows(3)

    def on_mouse_scroll_up(self) -> None:
        self.scroll_rows(-3)

    def action_down(self) -> None:
        self.move(1)

    def action_up(self) -> None:
        self.move(-1)

    def action_page_down(self) -> None:
        self.move(self.page)

    def action_page_up(self) -> None:
        self.move(-self.page)

    def action_first(self) -> None:
        self.move(-self._count)

    def action_last(self) -> None:
        self.move(self._count)


def _rule(left: str, words: Line, right: str, width: int, edge: str, to_right: bool = False) -> Line:
    words = [(" ", ""), *clip(words, width - 6), (" ", "")] if plain(words) else []
    rest = "─" * (width - 3 - measure(words))
    before, after = (rest, "─") if to_right else ("─", rest)
    return [(left + before, edge), *words, (after + right, edge)]


class TextPane(Pane):
    """Shows what a function of its width and height returns."""

    def __init__(
        self, title: str, lines: Callable[[int, int], list[Line]], id: str | None = None, number: int | None = None
    ) -> None:
        super().__init__(title, id, number)
        self._source = lines
        self._rows: list[Line] = []
        self.foot: Callable[[int], Line] = lambda _width: []

    def footing(self) -> Line:
        return self.foot(self.size.width - 6)

    def prepare(self, width: int, height: int) -> int:
        self._rows = self._source(width, height)
        return len(self._rows)

    def row(self, index: int, width: int) -> Line:
        return fit(self._rows[index], width)


class ListPane(Pane):
    """Rows with keys, and a cursor that stays on its key, and on its line of the screen, when the rows change."""

    class Moved(Message):
        def __init__(self, pane: "ListPane") -> None:
            super().__init__()
            self.pane = pane

        @property
        def control(self) -> "ListPane":
            return self.pane

    class Chosen(Moved):
        pass

    def __init__(self, title: str, id: str | None = None, number: int | None = None) -> None:
        super().__init__(title, id, number)
        self.keys: list[str] = []
        self.cursor = 0
        self._room = 0
        self._remembered: dict[tuple[str, int], Line] = {}

    @property
    def key(self) -> str | None:
        return self.keys[self.cursor] if self.keys else None

    def set_keys(self, keys: list[str], fallbacks: list[str] | None = None) -> None:
        """When the cursor's key is gone, it goes to the first fallback that is there, or else keeps its place."""
        before, cursor = self.key, min(self.cursor, max(0, len(keys) - 1))
        for key in [before, *(fallbacks or ())]:
            if key in keys:
                cursor = keys.index(key)
                break
        self.top += cursor - self.cursor
        self.keys, self.cursor = keys, cursor
        if self.key != before and before is not None:
            self.post_message(self.Moved(self))

    def prepare(self, width: int, height: int) -> int:
        if height != self._room:
            self._room = height
            self._follow(height)
        return len(self.keys)

    def remembered_row(self, index: int, width: int, make: Callable[[int, int], Line]) -> Line:
        """Moving the cursor changes no row, so a pane may keep them until it calls `forget_rows`."""
        if (key := (self.keys[index], width)) not in self._remembered:
            self._remembered[key] = make(index, width)
        return self._remembered[key]

    def forget_rows(self) -> None:
        self._remembered.clear()

    def row_tone(self, index: int) -> str:
        return "" if index != self.cursor else "cursor" if self.has_focus else "resting"

    def move(self, rows: int) -> None:
        self.go_to(self.cursor + rows)

    def go_to(self, index: int) -> None:
        before, self.cursor = self.cursor, max(0, min(index, len(self.keys) - 1))
        self._follow(self.page)
        if self.cursor == before:
            self.redraw()
        else:
            self.show_move()
            self.post_message(self.Moved(self))

    def show_move(self) -> None:
        self.redraw()

    def _follow(self, height: int) -> None:
        margin = min(2, (height - 1) // 2)
        if not self.top - height <= self.cursor <= self.top + 2 * height:
            self.top = self.cursor - height // 2
        self.top = max(0, min(max(self.top, self.cursor + margin + 1 - height), self.cursor - margin))

    def on_click(self, event: events.Click) -> None:
        y = event.y - 1 - len(self.titles(self.size.width))
        if 0 <= y < self.page and (index := self.top + y) < len(self.keys):
            self.go_to(index)
            if event.chain == 2:
                self.action_choose()

    def action_choose(self) -> None:
        if self.keys:
            self.post_message(self.Chosen(self))
