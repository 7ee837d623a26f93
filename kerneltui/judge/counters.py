"""Which launches Nsight Compute is asked about, and what its report and the card's readings come to."""

import csv
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kerneltui.build.compiler import short_name
from kerneltui.hardware.nvml import Load
from kerneltui.records.counters import KERNEL, Figures
from kerneltui.records.verdict import KernelInfo

MATTERS = 0.02  # of the kernels' time
MOST_SHOWN = 10
_MOST_LAUNCHES, _OF_A_LOOP, _MOST_RUNS = 32, 8, 3  # each launch is replayed several times
_ALIKE = 1.2  # launches of one kernel on one grid whose times are this close are taken to do the same work
_TIME, _CLOCK = "gpu__time_duration.sum", "sm__cycles_elapsed.avg.per_second"
_STALL = "smsp__average_warps_issue_stalled_{}_per_issue_active.ratio"
_METRICS = {
    "dram__throughput.avg.pct_of_peak_sustained_elapsed": "memory throughput, % of peak",
    "lts__throughput.avg.pct_of_peak_sustained_elapsed": "L2 throughput, % of peak",
    "l1tex__throughput.avg.pct_of_peak_sustained_elapsed": "L1 and shared memory throughput, % of peak",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed": "tensor cores active, %",
    "smsp__issue_active.avg.pct_of_peak_sustained_active": "issue slots used, %",
    "sm__warps_active.avg.pct_of_peak_sustained_active": "achieved occupancy, %",
    "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum": "shared memory bank conflicts",
    _STALL.format("long_scoreboard"): "warps stalled on global memory, per issue",
    _STALL.format("short_scoreboard"): "warps stalled on shared memory, per issue",
    _STALL.format("barrier"): "warps stalled at barriers, per issue",
}
OPTIONS = ["--csv", "--profile-from-start", "off", "--clock-control", "none", "--print-units", "base"]
OPTIONS += ["--metrics", ",".join([_TIME, _CLOCK, *_METRICS])]


class _Launch(NamedTuple):
    kernel: str
    shape: str
    values: dict[str, float]

    @property
    def ms(self) -> float:
        return self.values.get(_TIME, 0.0) / 1e6


def filters(kernels: Sequence[KernelInfo]) -> list[list[str]]:
    """The options of each run of ncu, which together reach every kernel of the candidate's own that matters.

    ncu stops after a count of launches. So a kernel that is launched in a loop gets a run of its own, where it cannot
    use up the count of those that follow it.
    """
    least = MATTERS * sum(kernel.time_ms or 0.0 for kernel in kernels)
    launches, wanted = Counter[str](), []
    for kernel in kernels:
        if kernel.own and (name := kernel.name.partition("<")[0].rpartition("::")[2]).isidentifier():
            launches[name] += kernel.launches or 1  # ncu knows every instance of a template by one name
            wanted += [name] if (kernel.time_ms or 0.0) + kernel.overlap_ms >= least else []
    if not wanted:
        return [["--launch-count", str(_OF_A_LOOP)]]
    together: list[str] = []
    for name in sorted(dict.fromkeys(wanted), key=launches.__getitem__):
        if sum(launches[one] for one in [*together, name]) <= _MOST_LAUNCHES:
            together.append(name)
    runs = [(together, _MOST_LAUNCHES)] if together else []
    runs += [([name], _OF_A_LOOP) for name in dict.fromkeys(wanted) if name not in together]
    return [
        ["--kernel-name", rf"regex:\b({'|'.join(names)})\b", "--launch-count", str(count)]
        for names, count in runs[:_MOST_RUNS]
    ]


def read_launches(logs: Sequence[str]) -> list[Figures]:
    """Those that matter, the slowest first. Like launches count as one."""
    groups: list[list[_Launch]] = []
    launches = [launch for log in logs for launch in _launches_in(log)]
    for launch in launches:
        if group := next((group for group in groups if _alike(group[0], launch)), None):
            group.append(launch)
        else:
            groups.append([launch])
    least = MATTERS * sum(launch.ms for launch in launches)
    slowest = sorted(groups, key=lambda group: -sum(launch.ms for launch in group))[:MOST_SHOWN]
    return [_figures(group, launches) for group in slowest if sum(launch.ms for launch in group) >= least]


def _launches_in(log: str) -> list[_Launch]:
    launches: dict[str, _Launch] = {}
    for row in csv.DictReader(line for line in log.splitlines() if line.startswith('"')):
        if re.fullmatch(r"\d[\d,]*(\.\d+)?", value := row.get("Metric Value") or ""):
            new = _Launch(short_name(row["Kernel Name"]), f"{row.get('Grid Size')} {row.get('Block Size')}", {})
            launches.setdefault(row["ID"], new).values[row["Metric Name"]] = float(value.replace(",", ""))
    return list(launches.values())


def _alike(one: _Launch, other: _Launch) -> bool:
    return one[:2] == other[:2] and max(one.ms, other.ms) <= _ALIKE * min(one.ms, other.ms)


def _figures(group: Sequence[_Launch], launches: Sequence[_Launch]) -> Figures:
    first = group[0]
    figures = {KERNEL: first.kernel}
    if len(same_kernel := [launch for launch in launches if launch.kernel == first.kernel]) > 1:
        places = [str(place) for place, launch in enumerate(same_kernel, 1) if any(launch is one for one in group)]
        figures["which of its launches"] = ", ".join(places)
    figures["time alone, ms"] = f"{first.ms:.4g}"
    if _CLOCK in first.values:
        figures["clock, MHz"] = f"{first.values[_CLOCK] / 1e6:.0f}"
    values = first.values
    return figures | {
        label: f"{values[metric]:.1f}".removesuffix(".0") for metric, label in _METRICS.items() if metric in values
    }


def read_load(readings: Sequence[Load]) -> Figures:
    """The middle one of each figure that the driver gave."""

    def middle(values: Sequence[float | None]) -> str:
        known = [value for value in values if value]
        return f"{statistics.median(known):.0f}" if known else ""

    figures = {
        "clock, MHz": middle([one.mhz for one in readings]),
        "top clock, MHz": middle([one.top_mhz for one in readings]),
        "power, W": middle([one.watts for one in readings]),
        "power limit, W": middle([one.limit_watts for one in readings]),
        "held back by": ", ".join(dict.fromkeys(reason for one in readings for reason in one.throttles)),
    }
    return {label: figure for label, figure in figures.items() if figure}
