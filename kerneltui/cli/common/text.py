"""Plain text for the terminal."""

import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kerneltui.records.problem import Baseline
from kerneltui.records.report import faster_timing, inputs_of, memory_words
from kerneltui.records.session import Branch, Session
from kerneltui.records.strongest import Strongest, so_far, speed_words, strongest_words
from kerneltui.records.verdict import Timing

if TYPE_CHECKING:
    from kerneltui.export.plot import Plot


def line(text: str, size: int = 10_000) -> str:
    """Text from a model or a compiler as one line, with no escape code."""
    clean = "".join(char if char.isprintable() else "\ufffd" for char in " ".join(text.split()))
    return clean if len(clean) <= size else f"{clean[: size - 1]}…"


def printable(text: str) -> str:
    """Lines from a model or a stranger, with no escape code."""
    return "".join(char if char.isprintable() or char in "\n\t" else "\ufffd" for char in text)


def shell_name(path: Path) -> str:
    """How a command that the user may paste names a session or a suite."""
    from kerneltui.store.catalog import command_word

    return shlex.quote(command_word(path))


def table_lines(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[line(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    click.echo("\n".join(table_lines(header, rows)))


def plot_lines(plot: "Plot", rows_a_tick: int = 3) -> list[str]:
    from kerneltui.export.plot import as_text

    return as_text(plot, min(120, shutil.get_terminal_size().columns), rows_a_tick)


def result(branch: Branch, strongest: Strongest | None, size: int = 160) -> str:
    verdict = branch.verdict
    if not verdict:
        return branch.stage
    if not (branch.speedup and verdict.timing):
        return f"{verdict.outcome}: {line(verdict.reason, size)}"
    share = f", {verdict.limit_share:.0%} of the limit" if verdict.limit_share else ""
    said = f"{speed_words(verdict.timing, strongest)} ({verdict.timing.time_ms:.4g} ms{share})"
    if other := faster_timing(verdict):
        said += f" on {inputs_of(verdict.timing)}, {other.speedup:.0%} of eager on {inputs_of(other)}"
    said += f", {memory}" if (memory := memory_words(verdict)) else ""
    said += ", disturbed" * bool(verdict.timing.disturbed)
    return (
        line(said) + ", keeps something made from its weights" * verdict.keeps_weights + ", outdated" * verdict.outdated
    )


def of_strongest(timing: Timing, strongest: Strongest | None) -> str:
    """A table's cell."""
    if not strongest:
        return "not measured"
    return f"{strongest.speedup(timing):.0%} of {strongest.name}{so_far(strongest)}"


def about_strongest(name: str, session: Session) -> str:
    """With the command that finishes the measuring, once no engine is at it."""
    idle = session.state in ("stopped", "done") and not session.all_rivals_timed
    return line(strongest_words(session.strongest) + f". To time its other forms: kerneltui rejudge {name}" * idle)


def limit(baseline: Baseline) -> str:
    return f"limit {baseline.limit_ms:.4g} ms" if baseline.limit_ms else "limit unknown"
