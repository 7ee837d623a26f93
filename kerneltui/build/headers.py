"""The header library: which of its files a kernel includes.

Stored kernels include a version by its path, such as `kt/v1/gemm.cuh`, and must build the same for ever. So a released
version never changes, and anything new goes into a folder of its own.
"""

import functools
import re
from pathlib import Path

from kerneltui.runtime.library import INCLUDE_FOLDER

_ROOT = Path(__file__).with_name(INCLUDE_FOLDER)
_NAMED = re.compile(r'["<](kt/[\w./]{1,80})[">]')  # anywhere, since a macro may hold the name
_NOT_FOUND = re.compile(r"error: (kt/\S{1,80}): No such file")
_SIBLING = re.compile(r'^#include "(\w+\.cuh)"', re.M)


@functools.cache
def library() -> dict[str, str]:
    """Every header, by the name that a kernel includes."""
    return {path.relative_to(_ROOT).as_posix(): path.read_text("utf-8") for path in sorted(_ROOT.glob("kt/*/*.cuh"))}


def headers_of(kernel: str) -> dict[str, str]:
    """The headers that a kernel needs, by their paths beside it."""
    needed = list(library().keys() & _NAMED.findall(kernel))
    for name in needed:
        siblings = (f"{name.rpartition('/')[0]}/{file}" for file in _SIBLING.findall(library()[name]))
        needed.extend(sibling for sibling in siblings if sibling not in needed)
    return {f"{INCLUDE_FOLDER}/{name}": library()[name] for name in sorted(needed)}


def missing_header(log: str) -> str | None:
    """Why a build failed, if it asked for a header that the library does not have."""
    found = _NOT_FOUND.search(log)
    return f"this release's header library has no {found[1]}. It has {', '.join(library())}" if found else None
