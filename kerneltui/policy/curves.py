"""What a search gave for its tokens, two searches at equal tokens, and a suite's fast_p. Pure."""

import bisect
import itertools
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kerneltui.policy.budget import lost_usage
from kerneltui.policy.suite import best_speedup, score
from kerneltui.records.base import Record
from kerneltui.records.config import DEMANDS
from kerneltui.records.session import Branch, Session
from kerneltui.records.suite import Suite

FAST_P = (0.0, 0.5, 0.8, 1.0, 1.5, 2.0, 3.0, 5.0)


class Step(NamedTuple):
    tokens: int
    speedup: float
    branch: str = ""


class Curve(Record):
    """The best speedup so far. It rises at each step, and is known up to `tokens`."""

    steps: tuple[Step, ...]
    tokens: int

    def at(self, tokens: int) -> float | None:
        reached = bisect.bisect_right(self.steps, tokens, key=lambda step: step.tokens)
        return self.steps[reached - 1].speedup if reached else None


class Pair(Record, omit_defaults=False):
    """One problem in two searches, at the tokens of the one that spent fewer."""

    problem: str
    tokens: int
    speedup: float | None
    other_speedup: float | None

    @property
    def ratio(self) -> float | None:
        return self.speedup / self.other_speedup if self.speedup and self.other_speedup else None


def session_curve(session: Session, strongest: bool) -> Curve:
    """Requests count in the order in which they were asked, so the speed of a server or a judge moves no step.

    A written branch costs all up to its own request. A tuning was chosen from the whole of its round, and costs that.
    """
    spent, total, by_round = {}, 0, [0] * max(1, len(session.rounds))
    for key, request in session.requests.items():
        lost = lost_usage(request).tokens if session.state == "stopped" else 0
        spent[key] = total = total + (request.answered.usage.tokens if request.answered else lost)
        by_round[min(request.asked.round, len(by_round) - 1)] = total

    def cost(branch: Branch) -> int:
        if branch.request:
            return spent[branch.request]
        given = branch.round == 0 and (branch.kind == "seed" or branch.model == "bank")
        return 0 if given else max(by_round[: branch.round + 1])

    lead = session.strongest.lead if strongest and session.strongest else 1.0
    top = session.branches[session.best].speedup if session.best else None  # what ties with it may read higher
    correct = (branch for branch in session.branches.values() if branch.speedup and not branch.pruned)
    found = (Step(cost(branch), min(branch.speedup or 0.0, top or 0.0) / lead, branch.id) for branch in correct)
    return Curve(_records(found), total)


def _records(found: Iterable[Step]) -> tuple[Step, ...]:
    steps: list[Step] = []
    for step in sorted(found, key=lambda step: (step.tokens, -step.speedup)):
        if not steps or step.speedup > steps[-1].speedup:
            steps.append(step)
    return tuple(steps)


def mean_curve(curves: Sequence[Curve]) -> Curve:
    """The geometric mean of those that get a correct kernel, when each may spend the same, by what all then spend.

    Until its first kernel a problem counts as 1, or as that kernel if it is slower.
    """
    solved, steps = [curve for curve in curves if curve.steps], []
    for each in sorted({step.tokens for curve in solved for step in curve.steps}):
        mean = statistics.geometric_mean(curve.at(each) or min(1.0, curve.steps[0].speedup) for curve in solved)
        steps.append(Step(sum(min(each, curve.tokens) for curve in curves), mean))
    return Curve(_records(steps), sum(curve.tokens for curve in curves))


def at_equal_tokens(first: Mapping[str, Session], second: Mapping[str, Session], strongest: bool) -> list[Pair]:
    """Each problem that both have under one name, for the same task on the same device."""
    pairs = []
    for name, session in first.items():
        if name in second and _task(session) == _task(second[name]):
            one, other = session_curve(session, strongest), session_curve(second[name], strongest)
            tokens = min(one.tokens, other.tokens)
            pairs.append(Pair(name, tokens, one.at(tokens), other.at(tokens)))
    return pairs


def _task(session: Session) -> object:
    baseline = session.baseline
    measured = baseline and (baseline.device.name, baseline.inputs, baseline.weights, baseline.timed_sizes)
    code = "" if session.problem.context else session.problem.source  # a block's file is written anew by each profile
    return code, measured, [getattr(session.config, demand) for demand in DEMANDS]


def mean_ratio(pairs: Sequence[Pair]) -> float | None:
    ratios = [pair.ratio for pair in pairs if pair.ratio]
    return statistics.geometric_mean(ratios) if ratios else None


def speedups(suite: Suite, strongest: bool) -> list[float] | None:
    """Of every problem that is scored, slowest first, with 0 for a miss. None while a correct one lacks its figure."""
    if (scored := score(suite, strongest)).fast_1 is None:
        return None
    found = sorted(filter(None, (best_speedup(suite, name, strongest) for name in suite.members)))
    return [*itertools.repeat(0.0, scored.problems - len(found)), *found]


def fast_p(speedups: Sequence[float], p: float) -> float:
    """KernelBench's: the share of the problems that are correct and more than `p` times as fast."""
    return sum(speedup > p for speedup in speedups) / len(speedups)
