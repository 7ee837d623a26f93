"""The source of one attempt."""

import re

from kerneltui.records.base import Record

_IMPORTS_TRITON = re.compile(r"^[ \t]*+(?:from[ \t]++|import[ \t]++(?:[\w. ]++,[ \t]*+)*?)triton\b", re.M)


class Candidate(Record):
    model: str  # model.py, or the whole of a KernelBench-style file
    kernel: str = ""  # kernel.cu, kernel.cpp or kernel.py; empty for a KernelBench-style file
    tune: dict[str, str] = {}  # `// tune:` values that differ from the defaults

    @property
    def in_triton(self) -> bool:
        return is_triton(self.kernel or self.model)


def is_triton(source: str) -> bool:
    """A file's text says what it is written in, so one session can hold branches in several languages."""
    return "triton" in source and bool(_IMPORTS_TRITON.search(source))
