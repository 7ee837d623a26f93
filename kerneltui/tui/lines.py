"""Styled text as plain data. It is never parsed as markup, and `clean` keeps control characters off the terminal."""

import re
from collections.abc import Iterable
from itertools import pairwise

from rich.cells import cell_len, chop_cells, set_cell_size

Span = tuple[str, str]
"""A text and its tones: names from `Palette`, separated by spaces."""
Line = list[Span]

_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_STAND_INS = {"\x1b": "␛", "\n": " ", "\t": " ", "\r": " "}
_WORD = re.compile(r"[^ ]+ *| +")


def clean(text: str) -> str:
    """One line of text that does nothing to a terminal."""
    return text if text.isprintable() else _UNSAFE.sub(lambda found: _STAND_INS.get(found[0], "�"), text)


def clean_lines(text: str) -> list[str]:
    """A text's lines, numbered as a compiler numbers them."""
    lines = text.replace("\r\n", "\n").removesuffix("\n").expandtabs(4).split("\n")
    return lines if "".join(lines).isprintable() else [clean(line) for line in lines]


def plain(line: Line) -> str:
    return "".join([text for text, _ in line])


def measure(line: Line) -> int:
    text = plain(line)
    return len(text) if text.isascii() else cell_len(clean(text))


def toned(line: Line, tone: str) -> Line:
    return [(text, f"{tones} {tone}") for text, tones in line]


def join(parts: Iterable[Line], separator: str = " · ") -> Line:
    """The parts that are not empty, with a quiet separator."""
    line: Line = []
    for part in parts:
        if plain(part):
            line += [(separator, "faint"), *part] if line else part
    return line


def clip(line: Line, width: int) -> Line:
    """At most `width` cells, ending in an ellipsis when something was cut."""
    if measure(line) <= width:
        return line
    kept: Line = []
    room = width - 1
    for text, tones in line if width > 0 else ():
        text = clean(text)
        if (size := cell_len(text)) > room:
            return [*kept, (set_cell_size(text, room) + "…", tones)]
        kept.append((text, tones))
        room -= size
    return kept


def fit(line: Line, width: int) -> Line:
    """Exactly `width` cells."""
    spare = width - measure(line)
    return [*line, (" " * spare, "")] if spare >= 0 else spread(line, [], width)


def spread(left: Line, right: Line, width: int, fill: Span = (" ", "")) -> Line:
    """Both ends of a line of exactly `width` cells. The left one gives way."""
    right = clip(right, width)
    taken = measure(right)
    left = clip(left, width - taken - bool(taken))
    return [*left, (fill[0] * (width - taken - measure(left)), fill[1]), *right]


def wrap(line: Line, width: int, indent: int = 0) -> list[Line]:
    """Break a line between words; the lines after the first are indented."""
    if measure(line) <= width:
        return [line]
    indent = min(indent, width // 2)
    lines: list[Line] = [[]]
    used = 0
    for text, tones in line:
        for word in _WORD.findall(clean(text)):
            for piece in chop_cells(word, max(2, width - indent)):
                if used + cell_len(piece.rstrip()) > width and piece.strip():
                    lines.append([(" " * indent, "")])
                    used = indent
                lines[-1].append((set_cell_size(piece, min(cell_len(piece), max(0, width - used))), tones))
                used += cell_len(piece)
    return lines


def paragraphs(text: str, width: int, tone: str = "") -> list[Line]:
    return [part for line in clean_lines(text) for part in wrap([(line, tone)], width)] if text else []


def flow(parts: Iterable[Line], width: int, separator: str = "  ") -> list[Line]:
    """Fill lines with parts, breaking only between them."""
    lines: list[Line] = []
    for part in filter(plain, parts):
        if lines and measure(longer := join([lines[-1], part], separator)) <= width:
            lines[-1] = longer
        else:
            lines += wrap(part, width)
    return lines


def highlight(line: Line, pattern: re.Pattern[str], tone: str) -> Line:
    """Add a tone to whatever matches, across spans."""
    hits = [found.span() for found in pattern.finditer(plain(line))]
    if not hits:
        return line
    marked: Line = []
    start = 0
    for text, tones in line:
        end = start + len(text)
        edges = sorted({start, end, *(edge for hit in hits for edge in hit if start < edge < end)})
        for left, right in pairwise(edges):
            inside = any(first <= left < last for first, last in hits)
            marked.append((text[left - start : right - start], f"{tones} {tone}" if inside else tones))
        start = end
    return marked
