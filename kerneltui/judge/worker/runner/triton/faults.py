"""Triton's errors, in words that name the line and the cause."""

import linecache
import re
import traceback
from pathlib import Path

from kerneltui.build.candidate import MODEL_FILE
from kerneltui.build.languages import TRITON
from kerneltui.judge.worker.common import loading
from kerneltui.text import read_log, scrub

_DIAGNOSTIC = re.compile(r"^.*\berror\b *:.*$", re.M)


def explain(error: BaseException) -> str:
    """An exception of the candidate, with the last line of either of its files that led to it."""
    files = [Path(frame.filename).name for frame in traceback.extract_tb(error.__traceback__)]
    return loading.explain(error, TRITON.kernel_file if TRITON.kernel_file in files else MODEL_FILE)


def compile_fault(error: BaseException, folder: Path, log: Path) -> str | None:
    """Why a kernel of the candidate in the folder did not compile, or does not fit the card. None for other errors.

    `log` is what the process printed, which is where Triton's passes say what they met.
    """
    kinds = {kind.__name__ for kind in type(error).__mro__ if kind.__module__.startswith("triton.")}
    if "CompilationError" in kinds:
        return scrub(_innermost(error, folder))
    if kinds & {"OutOfResources", "PTXASError"}:
        return explain(error)
    if isinstance(error, RuntimeError) and "PassManager::run failed" in str(error):
        said = [line.strip()[-300:] for line in dict.fromkeys(_DIAGNOSTIC.findall(read_log(log)))]
        return scrub("\n".join([*said[:4], explain(error)]))
    return None


def _innermost(error: BaseException, folder: Path) -> str:
    """One error wraps the next for each call on the way, which may end in Triton's own functions."""
    places, message = [], ""
    link: BaseException | None = error
    while link:
        source, line = getattr(link, "src", None), getattr(getattr(link, "node", None), "lineno", None)
        if source and line:
            places += _place(source, line, folder)
        told = getattr(link, "error_message", None) if hasattr(link, "node") else f"{type(link).__name__}: {link}"
        message, link = told or message, link.__cause__
    return "\n".join([f"Triton cannot compile it: {message.strip()[:800] or type(error).__name__}", *places[::-1][:4]])


def _place(function: str, line: int, folder: Path) -> list[str]:
    """Triton counts lines from the function's `def`."""
    lines = function.split("\n")
    for name in (TRITON.kernel_file, MODEL_FILE):
        written = [text.strip() for text in linecache.getlines(str(folder / name))]
        if line <= len(lines) and lines[0].strip() in written:
            return [f"    {name}:{written.index(lines[0].strip()) + line}: {lines[line - 1].strip()[:200]}"]
    return []
