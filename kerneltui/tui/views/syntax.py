"""Highlighting that lexes only the part of a file that is on screen."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache

from kerneltui.tui.lines import Line, Span
from kerneltui.tui.views import cuda_lexer

LEXERS = {"cuda": "cuda", "cu": "cuda", "cpp": "cuda", "c++": "cuda", "python": "python", "py": "python"}
LEXERS |= {"json": "json", "ptx": "ptx", "asm": "gas", "sass": "cuda", "triton": "python"}
TONES = {  # of Pygments' tokens
    "Comment.Preproc": "warn", "Comment": "muted", "Keyword.Type": "good", "Keyword": "operator",
    "Operator.Word": "operator", "Literal.String": "best", "Literal.Number": "warn", "Name.Function": "info bold",
    "Name.Class": "info bold", "Name.Builtin": "info", "Name.Decorator": "warn", "Name.Tag": "info",
    "Name.Label": "info",
}  # fmt: skip
_LONG_TOKENS = re.compile(r'/\*.*?\*/|""".*?"""|\\\n', re.DOTALL)
_TRITON_NAME = re.compile(r"\btl\.|(?<=\btl)\.|(?<=\btl\.)\w")
CHUNK = 24
LONGEST = 500  # the lexers' patterns take quadratic time on a very long line


def _spans(text: str, language: str) -> Iterator[Span]:
    if LEXERS[language] == "cuda":
        return cuda_lexer.lex(text)
    from pygments.lexers import get_lexer_by_name

    tokens = get_lexer_by_name(LEXERS[language]).get_tokens_unprocessed(text)
    return ((value, "info" if _in_triton(text, place) else _tone(token)) for place, token, value in tokens)


def _in_triton(text: str, place: int) -> bool:
    """Whether a name of Triton's language starts there, such as `tl` or `load` in `tl.load`."""
    return bool(_TRITON_NAME.match(text, place))


@cache
def _tone(token: tuple[str, ...]) -> str:
    return TONES.get(".".join(token)) or _tone(token[:-1]) if token else ""


def _chunk_starts(lines: list[str]) -> Iterator[int]:
    text = "\n".join(lines)
    line = position = start = 0
    for token in _LONG_TOKENS.finditer(text):
        line += text.count("\n", position, token.start())
        position = token.start()
        yield from range(start, line + 1, CHUNK)
        start = max(start, (line + token[0].count("\n")) // CHUNK * CHUNK + CHUNK)
    yield from range(start, len(lines), CHUNK)


class Code:
    """Clean lines in one language, cut into chunks that never split a comment or a long string."""

    def __init__(self, lines: list[str], language: str) -> None:
        self.lines = lines
        self._language = language
        self._starts: list[int] = []
        self._later_starts = _chunk_starts(lines)  # looked for only as far down as the file is shown
        self._lexed: dict[int, list[Line]] = {}

    def line(self, index: int) -> Line:
        if self._language not in LEXERS or len(self.lines[index]) > LONGEST:
            return [(self.lines[index], "")]
        while (not self._starts or self._starts[-1] <= index) and (start := next(self._later_starts, None)) is not None:
            self._starts.append(start)
        chunk = bisect_right(self._starts, index) - 1
        if chunk not in self._lexed:
            end = self._starts[chunk + 1] if chunk + 1 < len(self._starts) else None
            self._lexed[chunk] = self._lex(self.lines[self._starts[chunk] : end])
        return self._lexed[chunk][index - self._starts[chunk]]

    def _lex(self, lines: list[str]) -> list[Line]:
        text = "".join(f"{line if len(line) <= LONGEST else ''}\n" for line in lines)
        lexed: list[Line] = [[]]
        for value, tone in _spans(text, self._language):
            first, *rest = value.split("\n")
            line = lexed[-1]
            line.append((line.pop()[0] + first if line and line[-1][1] == tone else first, tone))
            for part in rest:
                lexed.append([(part, tone)])
        return lexed
