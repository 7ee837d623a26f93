"""The search tree as a flat list of rows, each with its guide lines.

A subtree that is too tall for the pane sends one child straight down instead of to the right: the one
on the best line, or else the tallest. So a line of many rounds reads like a column.
"""

from collections.abc import Callable
from itertools import islice, takewhile

from kerneltui.records.session import Branch, Idea, Session

ROOT = ""
"""The problem itself, above the ideas of round 0."""
HEAVY = "┃┠┡┗"
"""Guide characters on the way to the best branch."""
PATCHES = 16  # with more, it is quicker to start again
Laid = tuple[str, str, str]
"""A node, its guide, and the guide that its children inherit."""


class Outline:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.rows: list[str] = []
        self.folded: set[str] = set()
        self.best_line: set[str] = set()
        self.parents: dict[str, str] = {}
        self.children: dict[str, list[str]] = {}
        self._heights: dict[str, int] = {}
        self._laid: list[Laid] = []
        self._stale = {ROOT}
        self._seen = (0, 0)
        self._best: str | None = None

    def catch_up(self) -> bool:
        """Take in the session's new nodes and its best. Returns whether the rows have changed."""
        session = self.session
        seen = len(session.ideas), len(session.branches)
        if (seen, session.best) == (self._seen, self._best):
            return False
        new: list[Idea | Branch] = [
            *islice(session.branches.values(), self._seen[1], None),  # first, so repairs stand above later ideas
            *islice(session.ideas.values(), self._seen[0], None),
        ]
        for node in new:
            above = session.above(node)
            self.parents[node.id] = parent = above.id if above else ROOT
            self.children.setdefault(parent, []).append(node.id)
            self._stale.add(parent)
        for node in sorted(new, key=lambda node: -node.round):  # deepest first, so most walks end at once
            self._grow(node.id)
        if session.best != self._best:
            self._stale.add(ROOT)
        self._seen, self._best = seen, session.best
        self.best_line = set(self.path(session.best)) if session.best else set()
        return True

    def _grow(self, node: str) -> None:
        while node != ROOT:
            height, node = self._heights.get(node, 0) + 1, self.parents[node]
            if self._heights.get(node, 0) >= height:
                return
            self._heights[node] = height
            self._stale.add(self.parents.get(node, ROOT))  # it may choose another heir

    def path(self, node: str) -> list[str]:
        """The node and all above it."""
        line = [node]
        while line[-1] in self.parents:
            line.append(self.parents[line[-1]])
        return line

    def arrange(self, levels: int, keep: Callable[[str], bool] | None = None) -> None:
        """Lay the rows out for `levels` of indentation. With `keep`, show only its nodes and the way to them."""
        self._laid = self._lay((ROOT, "", ""), levels, self._kept(keep) if keep else None)
        self.rows, self._stale = [node for node, _, _ in self._laid], set()

    def patch(self, levels: int) -> None:
        """The same as `arrange` with no filter, by laying out only the subtrees that have grown since."""
        if ROOT in self._stale or len(self._stale) > PATCHES:
            self.arrange(levels)
            return
        rows = list(self.rows)
        for node in self._stale.intersection(rows):
            start = rows.index(node)
            laid = self._lay(self._laid[start], levels, None)
            inside = dict.fromkeys(node for node, _, _ in laid)
            end = start + sum(1 for _ in takewhile(inside.__contains__, islice(rows, start, None)))
            self._laid[start:end], rows[start:end] = laid, inside
        self.rows, self._stale = rows, set()

    def guide(self, index: int) -> str:
        return self._laid[index][1]

    def _lay(self, top: Laid, levels: int, shown: set[str] | None) -> list[Laid]:
        laid, stack = [], [top]
        while stack:
            laid.append(stack.pop())
            node, _, inherited = laid[-1]
            children = self.children.get(node)
            if children and shown is not None:
                children = [child for child in children if child in shown]
            if children and (node not in self.folded or shown is not None):
                stack += self._hang(node, children, inherited, levels)
        return laid

    def _hang(self, node: str, children: list[str], inherited: str, levels: int) -> list[Laid]:
        """The children, last first."""
        on_line = node in self.best_line and node != self._best
        straight = self._heights.get(ROOT if on_line else node, 0) > levels
        if straight:
            heir = max(children, key=lambda child: (child in self.best_line, self._heights.get(child, 0)))
            children = [*(child for child in children if child != heir), heir]
        hung: list[Laid] = []
        leads_to_best = False
        for child in reversed(children):
            best = child in self.best_line
            if hung:
                own, rest = ("┠ ", "┃ ") if leads_to_best else ("┡ " if best else "├ ", "│ ")
            else:
                own, rest = ("", "") if straight else ("┗ " if best else "└ ", "  ")
            hung.append((child, inherited + own, inherited + rest))
            leads_to_best = leads_to_best or best
        return hung

    def _kept(self, keep: Callable[[str], bool]) -> set[str]:
        shown = {ROOT}
        for node in filter(keep, self.parents):
            while node not in shown:
                shown.add(node)
                node = self.parents[node]
        return shown
