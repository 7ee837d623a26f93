"""Parts a block's calls where their tensors lie too differently in memory for one problem to stand for them all."""

from collections import defaultdict
from collections.abc import Sequence

from kerneltui.workload.shapes import Layout, fit

MOST_PARTS = 4
_MOST_TRIED = 16  # kinds of layout, since each try fits all the calls again
Layouts = tuple[Layout, ...]  # of one call's inputs


def parts_of(calls: Sequence[Layouts]) -> list[set[Layouts]]:
    """The part with the most calls first. The last one takes the calls that are left over.

    A first layer may get a transposed input, and a sliding window's cache becomes a slice once it is full.
    """
    if _one_problem_serves(distinct := set(calls)):
        return [distinct]
    by_gaps: dict[object, list[Layouts]] = defaultdict(list)
    for call in calls:
        by_gaps[tuple(map(_gaps, call))].append(call)
    parts: list[set[Layouts]] = []
    for place, like in enumerate(sorted(by_gaps.values(), key=len, reverse=True)):
        tried = parts if place < _MOST_TRIED else []
        if fitting := next((part for part in tried if _one_problem_serves({*part, *like})), None):
            fitting.update(like)
        elif len(parts) < MOST_PARTS:
            parts.append(set(like))
        else:
            parts[-1].update(like)
    return parts


def _one_problem_serves(calls: set[Layouts]) -> bool:
    if len(ordered := sorted(calls)) == 1:
        return True
    return all(map(fit([f"x{place}" for place in range(len(ordered[0]))], ordered).serves, ordered))


def _gaps(layout: Layout) -> tuple[tuple[int, float], ...]:
    """Its axes from the innermost on, each with the room that the one before leaves unused."""
    found, inner_size, inner_stride = [], 1, 1
    for stride, axis, size in sorted(
        (stride, axis, size) for axis, (size, stride) in enumerate(zip(*layout, strict=True))
    ):
        if size > 1 and stride:
            found.append((axis, stride / inner_stride - inner_size))
            inner_size, inner_stride = size, stride
        elif size > 1:
            found.append((axis, -1))
    return tuple(found)
