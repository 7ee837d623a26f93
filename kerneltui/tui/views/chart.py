"""The best of each round as columns, with the baselines as lines behind them."""

from collections.abc import Sequence
from typing import NamedTuple

from kerneltui.records.session import Session
from kerneltui.tui.lines import Line, Span, join, measure
from kerneltui.tui.views import figures, nodes

AXIS = 7
RECORD = 1.01  # a smaller step is within the noise of a timing


class Mark(NamedTuple):
    name: str
    speedup: float
    line: str
    tone: str


class Chart(NamedTuple):
    best: list[float]  # the speedup of each round's best; 0 where nothing was correct
    rounds: int
    marks: list[Mark]
    lead: float = 1.0  # the speedup that reads as 100%


def of(session: Session, known: Sequence[float] = ()) -> Chart:
    """`known` is the best of the first rounds, where nothing has changed."""
    best = list(known)
    for round_ in session.rounds[len(best) :]:
        top = nodes.best_of(session, round_.branches)
        best.append(top.speedup or 0.0 if top and not top.pruned else 0.0)
    marks = [Mark("eager", 1.0, "─", "muted")]
    if (lead := nodes.lead(session)) > 1:
        marks.insert(0, Mark(nodes.short_name(nodes.against(session)), lead, "┄", "info"))
    if (baseline := session.baseline) and baseline.limit_ms:
        verdict = session.branches[session.best].verdict if session.best else None
        eager_ms = verdict.timing.reference_ms if verdict and verdict.timing else baseline.eager_ms  # as in its pane
        marks.append(Mark("limit", eager_ms / baseline.limit_ms, "═", "operator"))
    return Chart(best, max(len(best), 1 if session.state == "done" else session.config.rounds), marks, lead)


def legend(chart: Chart, width: int) -> Line:
    parts = [[(f"{mark.line} {mark.name} {mark.speedup / chart.lead:.0%}", mark.tone)] for mark in chart.marks]
    full, others = join(parts, "  "), join(parts[1:], "  ")
    short = join(([(f"{mark.line} {mark.name}", mark.tone)] for mark in chart.marks), " ")
    return next((line for line in (full, others) if 0 < measure(line) <= width), short)


def describe(chart: Chart, width: int, height: int) -> list[Line]:
    best, room = [speedup / chart.lead for speedup in chart.best], max(1, width - AXIS)
    marks = [mark._replace(speedup=mark.speedup / chart.lead) for mark in chart.marks]
    top = max(*best, *(mark.speedup for mark in marks if mark.name != "limit"), 1.0)
    top = max(top, *(mark.speedup for mark in marks if mark.speedup < 2.5 * top))  # a far limit would flatten all
    step = max(1, min(9, room // chart.rounds))
    shown = range(max(0, len(best) - room // step), len(best))
    tones = ["best" if best[number] > RECORD * max(best[:number], default=0) else "muted" for number in shown]
    lines = columns(list(zip(best[shown.start :], tones, strict=True)), marks, top, step, room, max(1, height - 1))
    every = -(-(len(str(chart.rounds)) + 1) // step)
    gap = " " * (step - _thickness(step))
    numbers = (
        (gap + str(n).center(_thickness(step))).ljust(every * step) for n in range(shown.start, chart.rounds, every)
    )
    return [*lines, [("round ".rjust(AXIS) + "".join(numbers)[:room], "muted")]]


def columns(
    values: list[tuple[float, str]], marks: list[Mark], top: float, step: int, room: int, rows: int
) -> list[Line]:
    """Each value in its tone, `step` cells apart. Of two marks on one row, the first shows."""
    levels = {min(rows - 1, int(m.speedup / top * rows)): m for m in reversed(marks) if m.speedup <= top}
    lines = []
    for row in reversed(range(rows)):
        mark = levels.get(row)
        behind = (mark.line, mark.tone) if mark else (" ", "")
        line = [(f"{figures.percent(mark.speedup) if mark else '':>{AXIS - 1}} ", behind[1])]
        for value, tone in values:
            line += _cell(value, top, row, rows, step, tone, behind)
        lines.append([*line, (behind[0] * (room - step * len(values)), behind[1])])
    return lines


def under_column(text: str, step: int) -> str:
    return text.center(_thickness(step)).rjust(step)


def _thickness(step: int) -> int:
    return max(1, step - 1 - (step > 6))


def _cell(value: float, top: float, row: int, rows: int, step: int, tone: str, behind: Span) -> Line:
    thickness = _thickness(step)
    gap = (behind[0] * (step - thickness), behind[1])
    foot, block = (figures.block(value / top, r, rows) if value else " " for r in (0, row))
    caption = figures.percent(value).center(thickness)
    if value and len(caption) == thickness and row == (foot != "█"):  # in the column's foot, or above a low one
        return [gap, (caption, f"{tone} {'match' if foot == '█' else 'bold'}")]
    return [(behind[0] * step, behind[1])] if block == " " else [gap, (block * thickness, tone)]
