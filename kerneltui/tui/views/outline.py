"""The search tree as a flat list of rows, each with its guide lines.

A subtree that is too tall for the pane sends one child straight down instead of to the right: the one
on the best line, or else the tallest. So a line of many rounds reads like a column.
"""

from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import TypeVar

from kerneltui.records.session import Branch, Idea, Session

ROOT = ""
"""The problem itself, above the ideas of round 0."""
HEAVY = "┃┠┡┗"
"""Guide characters on the way to the best branch."""
Node = TypeVar("Node", Idea, Branch)


class Outline:
    """`arrange` lays out everything. After that, `catch_up` and `patch` touch only what has changed."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.rows: list[str] = []
        self.folded: set[str] = set()
        self.best_line: set[str] = set()
        self.parents: dict[str, str] = {}
        self.children: dict[str, list[str]] = {}
        self._heights: dict[str, int] = {}
        self._levels = 0
        self._keep: Callable[[str], bool] | None = None
        self._kept: set[str] = set()
        self._order: dict[str, list[str]] = {}  # the children that show, of each node that shows
        self._sizes: dict[str, int] = {}  # in rows, of each subtree that shows
        self._guides: dict[str, tuple[str, str]] = {}
        self._stale: set[str] = set()  # nodes whose children may have to be ordered again
        self._seen = (0, 0)
        self._best: str | None = None

    def catch_up(self, changed: Iterable[str] = ()) -> None:
        """Take in the session's new nodes and its best, and put the `changed` nodes to the filter again."""
        session, height = self.session, self._heights.get(ROOT)
        new: list[Idea | Branch] = [
            *newest(session.branches, self._seen[1]),  # first, so repairs stand above later ideas
            *newest(session.ideas, self._seen[0]),
        ]
        for node in new:
            above = session.above(node)
            self.parents[node.id] = parent = above.id if above else ROOT
            self.children.setdefault(parent, []).append(node.id)
            self._stale.add(parent)
        for node in sorted(new, key=lambda node: -node.round):  # deepest first, so most walks end at once
            self._grow(node.id)
        if session.best != self._best or height != self._heights.get(ROOT):
            before, self.best_line = self.best_line, set(self.path(session.best) if session.best else ())
            self._stale |= before | self.best_line
        self._seen, self._best = (len(session.ideas), len(session.branches)), session.best
        if self._keep:
            for node_id in chain((node.id for node in new), changed):
                self._sift(node_id, self._keep)

    def _grow(self, node: str) -> None:
        while node != ROOT:
            height, node = self._heights.get(node, 0) + 1, self.parents[node]
            if self._heights.get(node, 0) >= height:
                return
            self._heights[node] = height
            self._stale |= {node, self.parents.get(node, ROOT)}  # either may choose another heir

    def _sift(self, node: str, keep: Callable[[str], bool]) -> None:
        """A node is kept if it passes the filter or leads to one that does."""
        while node in self.parents:
            kept = keep(node) or not self._kept.isdisjoint(self.children.get(node, ()))
            if kept == (node in self._kept):
                return
            self._kept ^= {node}
            self._stale.add(node := self.parents[node])

    def path(self, node: str) -> list[str]:
        """The node and all above it."""
        line = [node]
        while line[-1] in self.parents:
            line.append(self.parents[line[-1]])
        return line

    def arrange(self, levels: int, keep: Callable[[str], bool] | None = None) -> None:
        """Lay the rows out for `levels` of indentation. With `keep`, show only its nodes and the way to them."""
        self._levels, self._keep, self._kept, self._order = levels, keep, set(), {}
        if keep:
            for node in filter(keep, self.parents):
                self._sift(node, keep)
        self.rows, self._stale, self._guides = self._lay(ROOT), set(), {}

    def patch(self) -> None:
        """Give the rows that `arrange` would, by moving whole subtrees and laying out only the new ones."""
        for node in self._stale:
            if node in self._order and (order := self._ordered(node)) != self._order[node]:
                self._reorder(node, order)
        if self._stale:
            self._stale, self._guides = set(), {}

    def _reorder(self, node: str, order: list[str]) -> None:
        start = end = self.rows.index(node) + 1
        subtrees = {}
        for child in self._order[node]:
            subtrees[child] = self.rows[end : end + self._sizes[child]]
            end += self._sizes[child]
        below = list(chain.from_iterable(subtrees.pop(child, []) or self._lay(child) for child in order))
        for hidden in chain.from_iterable(subtrees.values()):
            del self._order[hidden]
        for above in self.path(node):
            self._sizes[above] += len(below) - (end - start)
        self._order[node], self.rows = order, self.rows.copy()  # the pane still needs the old ones
        self.rows[start:end] = below

    def _lay(self, top: str) -> list[str]:
        rows, stack = [], [top]
        while stack:
            rows.append(node := stack.pop())
            self._order[node] = self._ordered(node)
            stack += self._order[node][::-1]
        self._sizes |= dict.fromkeys(rows, 1)
        for node in rows[:0:-1]:
            self._sizes[self.parents[node]] += self._sizes[node]
        return rows

    def _ordered(self, node: str) -> list[str]:
        """The children that show, the heir last."""
        if node not in self.children or (node in self.folded and not self._keep):
            return []
        children = list(filter(self._kept.__contains__, self.children[node]) if self._keep else self.children[node])
        if children and self._straight(node):
            heir = max(self.best_line.intersection(children) or children, key=lambda child: self._heights.get(child, 0))
            children.append(children.pop(children.index(heir)))
        return children

    def _straight(self, node: str) -> bool:
        on_line = node in self.best_line and node != self._best
        return self._heights.get(ROOT if on_line else node, 0) > self._levels

    def guide(self, index: int) -> str:
        """Worked out when a row is drawn: a new best changes the guides of nearly all."""
        node, unknown = self.rows[index], []
        self._guides[ROOT] = "", ""
        while node not in self._guides:
            unknown.append(node)
            node = self.parents[node]
        for node in reversed(unknown):
            inherited, (own, rest) = self._guides[self.parents[node]][1], self._joint(node)
            self._guides[node] = inherited + own, inherited + rest
        return self._guides[node][0]

    def _joint(self, node: str) -> tuple[str, str]:
        """What the node adds to its own guide, and to its children's."""
        parent, best = self.parents[node], node in self.best_line
        siblings = self._order[parent]
        if node == siblings[-1]:
            return ("", "") if self._straight(parent) else ("┗ " if best else "└ ", "  ")
        if self.best_line.isdisjoint(siblings[siblings.index(node) + 1 :]):
            return "┡ " if best else "├ ", "│ "
        return "┠ ", "┃ "


def newest(nodes: dict[str, Node], seen: int) -> list[Node]:
    """All but the first `seen`, without going through those."""
    return list(islice(reversed(nodes.values()), len(nodes) - seen))[::-1]
