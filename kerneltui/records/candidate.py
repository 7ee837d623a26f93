"""The source of one attempt."""

from kerneltui.records.base import Record


class Candidate(Record):
    model: str  # model.py, or the whole of a KernelBench-style file
    kernel: str = ""  # kernel.cu or kernel.cpp; empty for a KernelBench-style file
    tune: dict[str, str] = {}  # `// tune:` values that differ from the defaults
