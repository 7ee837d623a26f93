"""Rows in aligned columns. One column stretches, and the least needed ones go first when there is no room."""

from collections.abc import Sequence
from typing import NamedTuple

from kerneltui.tui.lines import Line, fit, spread

GAP = 2
STRETCH = 24  # room beyond this is shared by all columns


class Column(NamedTuple):
    title: str
    width: int  # the least, for the one that stretches
    right: bool = False
    stretch: bool = False
    optional: int = 0  # the highest goes first


def header(columns: Sequence[Column], width: int) -> Line:
    return row(columns, [[(column.title, "muted bold")] for column in columns], width)


def row(columns: Sequence[Column], cells: Sequence[Line], width: int) -> Line:
    kept = list(zip(columns, cells, strict=True))
    while (spare := width + GAP - sum(column.width + GAP for column, _ in kept)) < 0:
        least = max(kept, key=lambda pair: pair[0].optional)
        if not least[0].optional:
            break
        kept.remove(least)
    share = max(0, spare - STRETCH) // len(kept)
    line: Line = []
    for column, cell in kept:
        size = max(1, column.width + (spare - share * (len(kept) - 1) if column.stretch else share))
        line += [*(spread([], cell, size) if column.right else fit(cell, size)), (" " * GAP, "")]
    return fit(line[:-1], width)
