"""A branch's hardware readings, which are stored as one flat mapping of labels to figures.

The slowest launch has the bare labels. Those of each further launch start with its rank, as in "2: kernel", and those
of the card under load with "load: ".
"""

from collections.abc import Mapping, Sequence

Figures = dict[str, str]
KERNEL = "kernel"
_LOAD = "load"


def joined(launches: Sequence[Figures], load: Figures) -> Figures:
    groups = {f"{rank}: " if rank > 1 else "": launch for rank, launch in enumerate(launches, 1)} | {f"{_LOAD}: ": load}
    return {prefix + label: figure for prefix, group in groups.items() for label, figure in group.items()}


def parted(counters: Mapping[str, str]) -> tuple[list[Figures], Figures]:
    """The launches, slowest first, and the card under load."""
    groups: dict[str, Figures] = {}
    for key, figure in counters.items():
        group, _, label = key.rpartition(": ")
        groups.setdefault(group, {})[label] = figure
    load = groups.pop(_LOAD, {})
    return list(groups.values()), load
