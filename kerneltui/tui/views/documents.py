"""The texts of the source pane: code, diffs, prose with code blocks, and compiler logs."""

import difflib
import re
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from kerneltui.tui.lines import Line, clean_lines, plain, toned, wrap
from kerneltui.tui.views.syntax import LONGEST, Code

OPENING = 40  # lines of an opening comment that may be wrapped
_DIAGNOSTIC = re.compile(r"kernel\.(?:cu|cpp)(?:\((\d+)\)|:(\d+)(?::\d+)?): (?:fatal |catastrophic )?error\b:? *(.*)")
_TRACEBACK = re.compile(r'(model|kernel)\.py(?:(?:",|,)? line (\d+)|:(\d+)(?:: (.*))?)')


class Row(NamedTuple):
    text: str
    tone: str = ""
    gutter: str = ""
    code: Code | None = None
    place: int = 0  # in `code`
    number: int = 0  # of the line that it starts, where a whole file shows

    def line(self) -> Line:
        line = self.code.line(self.place) if self.code else [(self.text, "")]
        return toned(line, self.tone) if self.tone else line


class _Numbered:
    """The rows of a file, made when they are asked for. Its opening comment tells its idea, so that is wrapped."""

    def __init__(self, source: Code, width: int) -> None:
        self._source = source
        self._digits = max(3, len(str(len(source.lines))))
        self._opening: list[Row] = []
        room = width - self._digits - 1
        top = source.lines[:OPENING] if room > 20 else []
        comment = list(takewhile(lambda line: line.startswith("//") and len(line) < LONGEST, top))
        for index, line in enumerate(comment):
            for part, words in enumerate(wrap([(line, "")], room, 3)):
                gutter = f"{'' if part else index + 1:>{self._digits}} "
                self._opening.append(Row(plain(words), "muted", gutter, number=0 if part else index + 1))
        self.added = len(self._opening) - len(comment)

    def __len__(self) -> int:
        return len(self._source.lines) + self.added

    def __getitem__(self, index: int) -> Row:
        if index < len(self._opening):
            return self._opening[index]
        place = index - self.added
        return Row(self._source.lines[place], "", f"{place + 1:>{self._digits}} ", self._source, place, place + 1)


@dataclass
class Document:
    text: str = ""  # what a copy takes
    rows: list[Row] | _Numbered = field(default_factory=list)
    growing: bool = False  # a reply that is still being written

    def index_of(self, number: int) -> int:
        """The row of a file's line."""
        added = self.rows.added if isinstance(self.rows, _Numbered) else 0
        near = range(max(0, number - 1), min(number + added, len(self.rows)))
        return next((index for index in near if self.rows[index].number == number), number - 1 + added)


class ErrorMark(NamedTuple):
    """An error that names a line of the candidate."""

    tab: str
    number: int
    message: str


def faults(log: str) -> list[ErrorMark]:
    found = [ErrorMark("kernel", int(m[1] or m[2]), m[3]) for m in _DIAGNOSTIC.finditer(log)]
    raised = log.strip().rsplit("\n", 1)[-1]
    found += [ErrorMark(m[1], int(m[2] or m[3]), m[4] or raised) for m in _TRACEBACK.finditer(log)]
    return list({fault[:2]: fault for fault in reversed(found)}.values())[::-1]


def notice(text: str, width: int) -> Document:
    return Document("", _wrapped(text, width, "muted"))


def code(text: str, language: str, width: int = 0) -> Document:
    return Document(text, _Numbered(Code(clean_lines(text), language), width))


def diff(files: list[tuple[str, str, str, str]]) -> Document:
    """Of each file's name, language, old text and new text."""
    rows: list[Row] = []
    patch: list[str] = []
    for name, language, old_text, new_text in files:
        if old_text == new_text:
            continue
        old, new = (Code(clean_lines(text) if text else [], language) for text in (old_text, new_text))
        patch += [f"--- a/{name}", f"+++ b/{name}"]
        for group in difflib.SequenceMatcher(None, old.lines, new.lines).get_grouped_opcodes():
            (_, i, _, j, _), (_, _, i_end, _, j_end) = group[0], group[-1]
            header = f"@@ -{i + (i_end > i)},{i_end - i} +{j + (j_end > j)},{j_end - j} @@"
            hunk = []
            for kind, i, i_end, j, j_end in group:
                if kind != "equal":
                    hunk += [Row(old.lines[n], "removed", f"{n + 1:>4} - ", old, n) for n in range(i, i_end)]
                tone, sign = ("", " ") if kind == "equal" else ("added", "+")
                hunk += [Row(new.lines[n], tone, f"{n + 1:>4} {sign} ", new, n) for n in range(j, j_end)]
            rows += [Row(f"{name} {header}", "info"), *hunk]
            patch += [header, *(row.gutter[-2] + row.text for row in hunk)]
    return Document("".join(f"{line}\n" for line in patch), rows)


def prose(text: str, width: int, growing: bool = False) -> Document:
    """Wrapped text whose fenced blocks are highlighted."""
    rows: list[Row] = []
    block: list[str] = []
    language: str | None = None
    for line in [*clean_lines(text), None]:
        fence = line is None or line.lstrip().startswith("```")
        if language is not None and not fence:
            block.append(line or "")
            continue
        if language is not None:
            source = Code(block, language)
            rows += [Row(row, code=source, place=n) for n, row in enumerate(block)]
        if line is not None:
            rows += _wrapped(line, width, "faint" if fence else "info bold" if line.startswith("#") else "")
            block, language = [], line.strip("` ").lower() if fence and language is None else None
    return Document(text, rows, growing)


def log(text: str, width: int) -> Document:
    rows = []
    for line in clean_lines(text):
        rows += _wrapped(line, width, "bad" if "error" in line.lower() else "warn" if "warning" in line else "")
    return Document(text, rows)


def _wrapped(line: str, width: int, tone: str) -> list[Row]:
    indent = len(line) - len(line.lstrip(" -*"))
    return [Row(plain(part), tone) for part in wrap([(line, "")], width, indent)]
