"""Step curves side by side, as text for a terminal and as an SVG file. The frame is that of the report's charts."""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from kerneltui.export import chart
from kerneltui.export.rendering import render
from kerneltui.policy.curves import Curve, fast_p

MARKS = "●○■□▲△◆◇"  # one for each curve, and so the most that a plot takes
OVERLAP = "*"
MOST_P = 10.0  # a speedup beyond it would squeeze all the rest against the axis
_MARGIN = 8  # columns, for the labels of the vertical axis


@dataclass(frozen=True)
class Series:
    name: str
    steps: Sequence[tuple[float, float]]  # from each x on, it has that y
    end: float

    def at(self, x: float) -> float | None:
        reached = bisect.bisect_right(self.steps, x, key=lambda step: step[0])
        return self.steps[reached - 1][1] if reached and x <= self.end else None


@dataclass(frozen=True)
class Axis:
    name: str
    ticks: Mapping[float, str]
    share: Callable[[float], float]  # where a value lies, from 0 to 1


@dataclass(frozen=True)
class Plot:
    series: Sequence[Series]
    x: Axis
    y: Axis
    right: float  # the largest x


def tokens_plot(curves: Mapping[str, Curve], against: str) -> Plot:
    series = [Series(name, [step[:2] for step in curve.steps], curve.tokens) for name, curve in curves.items()]
    speeds = [speed for one in series for _, speed in one.steps] or [1.0]
    name, least, most = f"best speedup over {against}", min(speeds), max(speeds)
    if most > 8 * least:
        ticks, height = chart.log_axis(least, most)
        y = Axis(name, {tick: _times(tick) for tick in ticks}, lambda value: chart.share_of(height(value)))
    else:
        y = _linear(name, least * 0.98, most * 1.02, _times)
    x = _linear("tokens", 0, max(1000, *(one.end for one in series)), _tokens)
    return Plot(series, x, y, max(x.ticks))


def fast_p_plot(speedups: Mapping[str, Sequence[float]]) -> Plot:
    x = _linear("p", 0, min(MOST_P, max(2.0, *itertools.chain(*speedups.values()))), _times)
    series = [
        Series(name, [(p, fast_p(all_, p)) for p in sorted({0.0, *all_}) if p <= max(x.ticks)], max(x.ticks))
        for name, all_ in speedups.items()
    ]
    y = _linear("fast_p: the share that is correct and more than p times as fast", 0, 1, "{:.0%}".format)
    return Plot(series, x, y, max(x.ticks))


def _linear(name: str, least: float, most: float, words: Callable[[float], str]) -> Axis:
    power = 10.0 ** math.floor(math.log10((most - least) / 5))
    step = next(power * mark for mark in (1, 2, 5, 10) if (most - least) / (power * mark) <= 5)
    ticks = [round(step * count, 9) for count in range(math.floor(least / step), math.ceil(most / step) + 1)]
    return Axis(name, {tick: words(tick) for tick in ticks}, lambda value: (value - ticks[0]) / (ticks[-1] - ticks[0]))


def _times(value: float) -> str:
    return f"{value:g}×"


def _tokens(value: float) -> str:
    return f"{value / 1e6:g}M" if value >= 1e6 else f"{value / 1e3:g}k" if value else "0"


def as_text(plot: Plot, width: int, rows_a_tick: int = 3) -> list[str]:
    columns, top = max(30, width - _MARGIN - 4), rows_a_tick * max(4, len(plot.y.ticks) - 1)
    cells = [[" "] * columns for _ in range(top + 1)]
    for mark, series in zip(MARKS, plot.series, strict=False):
        last = round(plot.x.share(series.end) * (columns - 1))
        for column in range(last + 1):
            if (value := series.at(series.end if column == last else plot.right * column / (columns - 1))) is not None:
                row = cells[round(plot.y.share(value) * top)]
                row[column] = mark if row[column] == " " else OVERLAP
    labels = {round(plot.y.share(tick) * top): words for tick, words in plot.y.ticks.items()}
    lines = [
        f"{labels.get(row, ''):>{_MARGIN - 2}} {'┤' if row in labels else '│'}{''.join(cells[row])}".rstrip()
        for row in reversed(range(top + 1))
    ]
    rule, numbers = ["─"] * columns, ""
    for tick, words in plot.x.ticks.items():
        rule[column := round(plot.x.share(tick) * (columns - 1))] = "┬"
        numbers = numbers.ljust(_MARGIN + column - len(words) // 2) + words
    legend = [f"{mark} {series.name}" for mark, series in zip(MARKS, plot.series, strict=False)]
    legend += [f"{OVERLAP} several"] * any(OVERLAP in row for row in cells)
    under = [f"{'└':>{_MARGIN}}{''.join(rule)}", f"{plot.x.name:>{_MARGIN - 2}}{numbers[_MARGIN - 2 :]}"]
    return [plot.y.name, *lines, *under, " " * _MARGIN + "   ".join(legend)]


def as_svg(plots: Sequence[Plot]) -> str:
    """One below the other."""
    return render("plot.svg", plots=plots, frame=chart, corners=_corners)


def _corners(series: Series) -> list[tuple[float, float]]:
    ends = [x for x, _ in series.steps[1:]] + [series.end]
    return [corner for (x, y), end in zip(series.steps, ends, strict=False) for corner in ((x, y), (end, y))]
