"""A lexer for CUDA and C++.

Pygments' is built on its C lexer: it misses templates, `__half` and the intrinsics, and is slow enough to
feel on a key press.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

from kerneltui.tui.lines import Span

_WORDS = {
    "operator": r"alignas|alignof|asm|auto|break|case|class|const|const_cast|constexpr|continue|decltype|default"
    r"|delete|do|else|enum|extern|false|for|goto|if|inline|namespace|new|nullptr|operator|private|public|return"
    r"|reinterpret_cast|sizeof|static|static_assert|static_cast|struct|switch|template|this|true|typedef|typename|union"
    r"|using|volatile|while|__\w+__|__restrict",
    "good": r"void|bool|signed|unsigned|dim3|(u?(char|short|int|long|longlong)|float|double)\d?|\w+_t"
    r"|CUtensorMap|(__)?(half2?|nv_bfloat162?|nv_fp8\w*)|__m(128|256|512)\w?|__mmask\d+",
    "info": r"threadIdx|blockIdx|blockDim|gridDim|warpSize|__\w+|_mm\d*_\w+|atomic[A-Z]\w+|make_[a-z]+\d"
    r"|cuda[A-Z]\w+",
}
_TOKENS = (  # with no tone, it goes by the word
    ("info bold", r"(?<=void )(?!__)\w+(?=\()"),
    (None, r"[A-Za-z_]\w*"),
    ("", r"[^\w/\"'#]+"),
    ("warn", r"\d(?:[eEpP][+-]|[\w.]|'\w)*|#\s*include.*|#\s*\w+"),
    ("muted", r"//.*|/\*[\s\S]*?(?:\*/|\Z)"),
    ("best", r"\"(?:\\.|[^\"\\\n])*\"|'(?:\\.|[^'\\\n])+'"),
    ("", r"."),
)
_TOKEN = re.compile("|".join(f"({pattern})" for _, pattern in _TOKENS))


@lru_cache(4096)
def _classify(word: str) -> str:
    return next((tone for tone, pattern in _WORDS.items() if re.fullmatch(pattern, word)), "")


def lex(text: str) -> Iterator[Span]:
    for match in _TOKEN.finditer(text):
        tone, _ = _TOKENS[(match.lastindex or 0) - 1]
        yield match[0], _classify(match[0]) if tone is None else tone
