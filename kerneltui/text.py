"""Reads text files as people save them, and keeps local paths out of messages."""

import ast
import codecs
import os
import re
from pathlib import Path

from kerneltui.records.errors import InputError

MAX_SOURCE_BYTES = 1_000_000
MAX_NESTING = 200  # Python's own tools for syntax trees recurse, and fail a little beyond 300
_FOLDERS = re.compile(r"(?<![\w.)\]/*<])/(?=[A-Za-z])(?:[\w.+@~-]+/)+(?=[\w.+-])")
_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")


def read_source(path: Path) -> str:
    """Any text file of the user's, as `decode_source` gives it. Raises InputError."""
    try:
        with path.open("rb") as file:
            return decode_source(file.read(MAX_SOURCE_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def decode_source(data: bytes, name: str) -> str:
    """Text with plain line ends and no byte-order mark. Raises InputError, which calls the bytes `name`."""
    # It tries the mark, then these encodings in order. charset-normalizer guesses, and takes some UTF-8 for cp1252.
    from bs4.dammit import UnicodeDammit  # slow to import

    if len(data) > MAX_SOURCE_BYTES:
        raise InputError(f"{name} is over 1 MB, the limit for a text file")
    if data in (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):  # of these it would log a warning
        return ""
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    if text is None or "\0" in text:
        raise InputError(f"{name} is not a text file. If it is meant to be one, save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


class TooDeepError(SyntaxError):
    pass


def parse_python(source: str) -> ast.Module:
    """Raises SyntaxError for any source that cannot be used, one that nests too deeply included."""
    too_deep = TooDeepError(f"it nests over {MAX_NESTING} levels deep, as a sum of that many terms does. Shorten it")
    try:
        tree = ast.parse(source)
    except (RecursionError, MemoryError):
        raise too_deep from None
    except ValueError as error:
        raise SyntaxError(str(error)) from error
    level: list[ast.AST] = [tree]
    for _ in range(MAX_NESTING):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        too_deep.lineno = next((node.lineno for node in level if hasattr(node, "lineno")), None)
        raise too_deep
    return tree


def scrub(text: str) -> str:
    """Cut absolute paths down to their last part and drop terminal codes, so that the text is safe to store."""
    return _FOLDERS.sub("", _CONTROL.sub("", text))


def read_log(path: Path, most: int = 64_000) -> str:
    """The start and the end of a log that may be huge. Empty if a confined process has put a link in its place."""
    try:
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            data = file.read(most) or b""
            if (size := file.seek(0, 2)) > most:
                file.seek(size - most // 4)
                data = data[: most * 3 // 4] + b"\n[...]\n" + file.read(most // 4)
    except OSError:
        return ""
    return scrub(data.decode(errors="replace").replace(f"{path.parent}/", ""))


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 'es' if noun.endswith(('ch', 'ss')) else 's'}"
