"""The geometry of the report's charts: every correct branch by round, and one branch by size."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from kerneltui.records.session import Branch, Session
from kerneltui.records.strongest import EAGER, Strongest
from kerneltui.records.verdict import Verdict

WIDTH, HEIGHT = 960, 340
LEFT, RIGHT, TOP, BOTTOM = 56, 800, 16, 292
LABEL_HEIGHT = 16


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    branch: Branch


@dataclass(frozen=True)
class Level:
    y: float
    speedup: float
    name: str = ""
    label_y: float = 0.0


@dataclass(frozen=True)
class SvgChart:
    dots: list[Dot]
    line: list[Dot]  # the lineage
    steps: list[tuple[float, float]]  # the best so far
    grid: list[Level]
    baselines: list[Level]
    rounds: list[tuple[float, int]]
    logarithmic: bool


@dataclass(frozen=True)
class Curve:
    against: str
    points: list[tuple[float, float, float]]  # x, y and the speedup, at each timed size


@dataclass(frozen=True)
class SizeChart:
    curves: list[Curve]  # against the strongest first
    grid: list[Level]
    even: float  # the height of 100%
    labels: list[tuple[float, list[str]]]  # a line for each range
    logarithmic: bool


def size_chart(verdict: Verdict, strongest: Strongest | None) -> SizeChart | None:
    """The timed sizes are spread on a log scale, so they are evenly apart here."""
    if not verdict.shapes:
        return None
    speeds = {strongest.name: strongest.by_size(verdict)} if strongest else {}
    speeds[EAGER] = [shape.timing.speedup for shape in verdict.shapes]
    shown = [1.0, *itertools.chain(*speeds.values())]
    logarithmic = max(shown) > 8
    ticks, y = log_axis(min(shown), max(shown)) if logarithmic else _linear_axis(max(shown))
    count = len(verdict.shapes)
    places = [round(LEFT + (place + 0.5) * (RIGHT - LEFT) / count, 1) for place in range(count)]
    return SizeChart(
        [Curve(name, list(zip(places, map(y, values), values, strict=True))) for name, values in speeds.items()],
        [Level(y(tick), tick) for tick in ticks],
        y(1.0),
        [(x, [f"{size:,}" for size in shape.sizes.values()]) for x, shape in zip(places, verdict.shapes, strict=True)],
        logarithmic,
    )


def baselines(session: Session) -> dict[str, float]:
    """The speed of each, over PyTorch eager's."""
    found = {EAGER: 1.0}
    if session.strongest and session.strongest.name != EAGER:
        found["strongest"] = session.strongest.lead
    if session.baseline and session.baseline.limit_ms:
        found["limit"] = session.baseline.eager_ms / session.baseline.limit_ms
    return found


def chart(session: Session, lineage: list[Branch]) -> SvgChart:
    by_round: dict[int, list[Branch]] = {}
    for branch in session.branches.values():
        if branch.speedup and not branch.pruned:
            by_round.setdefault(branch.round, []).append(branch)
    levels = baselines(session)
    speeds = [*levels.values(), *(branch.speedup or 0 for branches in by_round.values() for branch in branches)]
    logarithmic = max(speeds) > 8
    ticks, y = log_axis(min(speeds), max(speeds)) if logarithmic else _linear_axis(max(speeds))
    count = max(len(session.rounds), max(by_round, default=0) + 1)
    column = (RIGHT - LEFT) / count

    dots, steps, best = {}, [], 0.0
    for number in range(count):
        branches, left = by_round.get(number, []), LEFT + number * column
        for place, branch in enumerate(branches):
            x = left + column * (0.1 + 0.8 * (place + 0.5) / len(branches))
            dots[branch.id] = Dot(round(x, 1), y(branch.speedup or 0), branch)
        if best := max([best, *(branch.speedup or 0 for branch in branches)]):
            steps += [(round(left, 1), y(best)), (round(left + column, 1), y(best))]

    named: list[Level] = []
    for name, speedup in sorted(levels.items(), key=lambda level: level[1]):  # from the bottom, pushing labels apart
        named.append(
            Level(y(speedup), speedup, name, min(y(speedup), named[-1].label_y - LABEL_HEIGHT if named else BOTTOM))
        )
    return SvgChart(
        list(dots.values()),
        [dots[branch.id] for branch in lineage if branch.id in dots],
        steps,
        [Level(y(tick), tick) for tick in ticks],
        named,
        [(round(LEFT + (number + 0.5) * column, 1), number) for number in range(0, count, math.ceil(count / 25))],
        logarithmic,
    )


def height_of(share: float) -> float:
    return round(BOTTOM - share * (BOTTOM - TOP), 1)


def share_of(height: float) -> float:
    return (BOTTOM - height) / (BOTTOM - TOP)


def _linear_axis(most: float) -> tuple[list[float], Callable[[float], float]]:
    top = most * 1.12
    step = next(step for step in (0.25, 0.5, 1.0, 2.0) if top / step <= 6)
    return [step * n for n in range(int(top / step) + 1)], lambda value: height_of(value / top)


def log_axis(least: float, most: float) -> tuple[list[float], Callable[[float], float]]:
    low, high = math.log10(least / 1.4), math.log10(most * 1.4)
    marks = itertools.product(range(math.floor(low), math.ceil(high)), (1, 2, 5) if high - low < 3.5 else (1,))
    ticks = [tick for power, mark in marks if low <= math.log10(tick := mark * 10.0**power) <= high]
    return ticks, lambda value: height_of((math.log10(value) - low) / (high - low))
