"""A Pygments lexer for CUDA and C++.

Pygments' own is built on its C lexer: it misses templates, `__half` and the intrinsics, and is slow enough to
feel on a key press.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

from pygments.lexer import RegexLexer
from pygments.token import Comment, Keyword, Name, Number, String, Text, _TokenType

_WORDS = {
    Keyword: r"alignas|alignof|asm|auto|break|case|class|const|const_cast|constexpr|continue|decltype|default|delete|do"
    r"|else|enum|extern|false|for|goto|if|inline|namespace|new|nullptr|operator|private|public|reinterpret_cast|return"
    r"|sizeof|static|static_assert|static_cast|struct|switch|template|this|true|typedef|typename|union|using|volatile"
    r"|while|__\w+__|__restrict",
    Keyword.Type: r"void|bool|signed|unsigned|dim3|(u?(char|short|int|long|longlong)|float|double)\d?|\w+_t|CUtensorMap"
    r"|(__)?(half2?|nv_bfloat162?|nv_fp8\w*)|__m(128|256|512)\w?|__mmask\d+",
    Name.Builtin: r"threadIdx|blockIdx|blockDim|gridDim|warpSize|__\w+|_mm\d*_\w+|atomic[A-Z]\w+|make_[a-z]+\d"
    r"|cuda[A-Z]\w+",
}


@lru_cache(4096)
def _classify(word: str) -> _TokenType:
    return next((token for token, pattern in _WORDS.items() if re.fullmatch(pattern, word)), Name)


def _word(_lexer: RegexLexer, match: re.Match[str]) -> Iterator[tuple[int, _TokenType, str]]:
    yield match.start(), _classify(match[0]), match[0]


class CudaLexer(RegexLexer):
    name = "CUDA C++"
    tokens = {
        "root": [
            (r"(?<=void )(?!__)\w+(?=\()", Name.Function),
            (r"[A-Za-z_]\w*", _word),
            (r"[^\w/\"'#]+", Text),
            (r"\d(?:[eEpP][+-]|[\w.]|'\w)*", Number),
            (r"//.*|/\*[\s\S]*?(?:\*/|\Z)", Comment),
            (r"#\s*include.*|#\s*\w+", Comment.Preproc),
            (r"\"(?:\\.|[^\"\\\n])*\"|'(?:\\.|[^'\\\n])+'", String),
            (r".", Text),
        ]
    }
