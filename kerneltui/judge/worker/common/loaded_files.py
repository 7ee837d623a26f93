"""Notes the files that a problem or a workload loads, so that a sandbox can let a kernel's process read them."""

from pathlib import Path
from typing import Any

import torch

from kerneltui.problem.source import absolute_paths
from kerneltui.records.problem import Problem
from kerneltui.sandbox.access import Access
from kerneltui.sandbox.loaded import LoadRecorder


def record_loads(problem: Problem, scratch: Path, folder: Path, known: Access) -> None:
    """From now on, for `loaded_access(scratch)`. `folder` holds the problem's file."""
    recorder = LoadRecorder(scratch, folder, known)
    recorder.watch()
    for name in absolute_paths(problem):  # a native library may read them
        recorder.note_file(name)
    from_file = torch.UntypedStorage.from_file

    def noted(*arguments: Any, **options: Any) -> Any:
        recorder.note_file(arguments[0] if arguments else options.get("filename"))
        return from_file(*arguments, **options)

    torch.UntypedStorage.from_file = staticmethod(noted)  # type: ignore[method-assign]  # safetensors maps files by it
