"""Sessions and suites side by side, as `plot` reports them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kerneltui.cli.common.suite_summary import fast_p_json
from kerneltui.cli.common.summary import read_session
from kerneltui.cli.common.text import line, plot_lines, table_lines
from kerneltui.export.plot import MARKS, Plot, fast_p_plot, tokens_plot
from kerneltui.policy import curves
from kerneltui.policy.suite import any_best_is_disturbed, score
from kerneltui.records.errors import InputError
from kerneltui.records.session import Session
from kerneltui.records.suite import Suite
from kerneltui.store.catalog import find_session, find_suite, is_suite
from kerneltui.store.suites import read_suite
from kerneltui.text import plural


@dataclass(frozen=True)
class Arm:
    """A session, or a suite."""

    name: str
    strategy: str
    sessions: dict[str, Session]  # by problem
    suite: Suite | None = None

    def curve(self, strongest: bool) -> curves.Curve:
        each = [curves.session_curve(session, strongest) for session in self.sessions.values()]
        return curves.mean_curve(each) if self.suite else each[0]

    def notes(self) -> list[str]:
        """What a reader must know before comparing it with another."""
        all_ = self.sessions.values()
        bests = [verdict for one in all_ if one.best and (verdict := one.branches[one.best].verdict)]
        origins = {idea.origin for one in all_ for idea in one.ideas.values()}
        problems = score(self.suite).problems if self.suite else 1
        facts = {
            f"{len(bests)} of {problems} correct": len(bests) < problems,
            "uses the bank": "bank" in origins or any(one.bank and one.bank.similar for one in all_),
            "steered": "operator" in origins or any(one.cuts or one.rules for one in all_),
            "tokens estimated": any(one.usage.estimated for one in all_),
            "outdated": any(verdict.outdated for verdict in bests),
            "disturbed": any_best_is_disturbed(self.sessions),
        }
        return [words for words, holds in facts.items() if holds]


@dataclass(frozen=True)
class Comparison:
    arms: Sequence[Arm]
    strongest: bool
    note: str = ""

    @property
    def against(self) -> str:
        return "the strongest PyTorch" if self.strongest else "eager"

    def plots(self) -> list[Plot]:
        scored = {line(arm.name): arm.suite and curves.speedups(arm.suite, self.strongest) for arm in self.arms}
        speedups = {name: found for name, found in scored.items() if found}
        by_tokens = tokens_plot({line(arm.name): arm.curve(self.strongest) for arm in self.arms}, self.against)
        return [by_tokens, fast_p_plot(speedups)] if speedups else [by_tokens]

    def _pairs(self) -> Iterator[tuple[Arm, list[curves.Pair]]]:
        first, *others = self.arms
        return ((other, curves.at_equal_tokens(first.sessions, other.sessions, self.strongest)) for other in others)

    def lines(self) -> Iterator[str]:
        for plot in self.plots():
            yield from (*plot_lines(plot), "")
        rows = []
        for mark, arm in zip(MARKS, self.arms, strict=False):
            curve = arm.curve(self.strongest)
            best = _times(curve.at(curve.tokens))
            rows.append([f"{mark} {arm.name}", arm.strategy, f"{curve.tokens:,}", best, ", ".join(arm.notes())])
        yield from table_lines(["name", "strategy", "tokens", f"over {self.against}", ""], rows)
        for other, pairs in self._pairs():
            yield from _at_equal_tokens(self.arms[0].name, other.name, pairs) if pairs else ()
            if unlike := (self.arms[0].sessions.keys() & other.sessions.keys()) - {pair.problem for pair in pairs}:
                names = ", ".join(sorted(unlike))
                yield "\n" + line(f"not compared with {other.name}, since the code, task or device differs: {names}")
        yield from [f"\n{line(self.note)}"] * bool(self.note)

    def as_json(self) -> dict[str, object]:
        equal = [
            {
                "name": self.arms[0].name,
                "other": other.name,
                "ratio": curves.mean_ratio(pairs),
                "problems": [msgspec.structs.asdict(pair) | {"ratio": pair.ratio} for pair in pairs],
            }
            for other, pairs in self._pairs()
        ]
        against = "strongest" if self.strongest else "eager"
        return {"against": against, "curves": [self._arm_json(arm) for arm in self.arms], "equal_tokens": equal}

    def _arm_json(self, arm: Arm) -> dict[str, object]:
        curve = arm.curve(self.strongest)
        return {
            "name": arm.name,
            "kind": "suite" if arm.suite else "session",
            "strategy": arm.strategy,
            "tokens": curve.tokens,
            "speedup": curve.at(curve.tokens),
            "points": [step._asdict() | {"branch": step.branch or None} for step in curve.steps],
            "fast_p": arm.suite and fast_p_json(arm.suite, self.strongest),
            "notes": arm.notes(),
        }


def _at_equal_tokens(name: str, other: str, pairs: Sequence[curves.Pair]) -> Iterator[str]:
    ratio, both = curves.mean_ratio(pairs), sum(bool(pair.ratio) for pair in pairs)
    said = f"{name} is {_times(ratio)} as fast as {other}" if ratio else f"{name} or {other} had no correct kernel yet"
    mean = f", as a geometric mean of {plural(both, 'problem')} that both solved" * (len(pairs) > 1 and both > 0)
    yield "\n" + line(f"at equal tokens, {said}{mean}")
    rows = [[p.problem, f"{p.tokens:,}", *map(_times, (p.speedup, p.other_speedup, p.ratio))] for p in pairs]
    yield from table_lines(["problem", "tokens", name, other, "ratio"], rows)


def _times(figure: float | None) -> str:
    return f"{figure:.2f}×" if figure else "-"


async def read_comparison(names: Sequence[str], against: str | None) -> Comparison:
    paths = list(dict.fromkeys(find_suite(name) or find_session(name) for name in names))
    if len(paths) > len(MARKS):
        raise InputError(f"a plot takes {len(MARKS)} sessions or suites at most, and these are {len(paths)}")
    stems = [path.stem for path in paths]
    arms = [await _read_arm(path.stem if stems.count(path.stem) == 1 else str(path), path) for path in paths]
    untimed = [arm.name for arm in arms if any(one.best and not one.all_rivals_timed for one in arm.sessions.values())]
    if not untimed or against == "eager":
        return Comparison(arms, strongest=against != "eager")
    why = f"not all of PyTorch's forms are timed in {', '.join(untimed)}. `kerneltui rejudge` times the rest"
    if against:
        raise InputError(why)
    return Comparison(arms, strongest=False, note=f"This is against eager, since {why}.")


async def _read_arm(name: str, path: Path) -> Arm:
    if is_suite(path):
        suite = await read_suite(path)
        return Arm(name, suite.config.strategy, suite.sessions, suite)
    session = await read_session(path)
    return Arm(name, session.config.strategy, {session.problem.name: session})
