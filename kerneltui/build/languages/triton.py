"""Triton. kernel.py is Python, and its kernels are compiled when they are first launched, so here it is only read."""

import ast
import importlib.util
import os
import re
import shutil
import sysconfig
from collections.abc import Collection, Iterator
from pathlib import Path

from kerneltui.build.languages.interface import Language
from kerneltui.records.hardware import TargetName

INTERPRET = "TRITON_INTERPRET"
_TUNED = re.compile(r"^[ \t]*+#[ \t]*+tune:[ \t]*+(\w+)", re.M)


def interprets() -> bool:
    """Whether the user has switched on Triton's interpreter, which runs kernels on the cpu target."""
    return os.environ.get(INTERPRET, "").lower() in ("1", "true", "on", "yes", "y")


class Triton(Language):
    name = "triton"
    label = "Triton"
    lexer = "python"
    target = "cuda"
    kernel_file = "kernel.py"

    def runs_on(self, target: TargetName) -> bool:
        return target == self.target or interprets()

    def lacks(self, target: TargetName) -> str:
        if not importlib.util.find_spec("triton"):
            return "Triton is not installed. It comes with torch's CUDA build for Linux, or: pip install triton"
        if target != self.target:
            return ""
        if not any(map(shutil.which, os.environ.get("CC", "").split()[:1] or ("gcc", "clang"))):
            return "Triton builds its launchers with a C compiler, and none was found. Install gcc, or name one in CC"
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            return "Triton builds its launchers against Python.h, which was not found. Install python3-dev"
        return ""


def objection(kernel: ast.Module, tuned: Collection[str]) -> str | None:
    """A fault of kernel.py that running it would not show."""
    for statement in kernel.body:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            written, read = (set(_names(statement, use)) for use in (ast.Store, ast.Load))
            for name in sorted((written - read).intersection(tuned)):
                return (
                    f"kernel.py:{statement.lineno}: it assigns {name}, so the values on its `# tune:` line would have "
                    "no effect. Remove the assignment: the name is defined before the file runs"
                )
    return None


def stray_tune_line(model: str) -> str | None:
    """In a KernelBench-style file, one whose name the file counts on."""
    tree = ast.parse(model)
    undefined = set(_names(tree, ast.Load)) - set(_names(tree, ast.Store))
    for name in _TUNED.findall(model):
        if name in undefined:
            return f"`# tune: {name}` defines nothing in a single file. Move the kernels to a kernel.py beside model.py"
    return None


def _names(tree: ast.AST, use: type[ast.expr_context]) -> Iterator[str]:
    return (node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, use))
