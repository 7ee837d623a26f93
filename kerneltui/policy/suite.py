"""A suite's decisions and figures: whose turn it is, what the turn may spend, and what has been gained. Pure."""

import statistics
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from kerneltui.policy.budget import lost_usage, usage_with_lost
from kerneltui.policy.pending import Stage, pending
from kerneltui.policy.stopping import GAIN, Stop, stop_reason
from kerneltui.records.base import Record
from kerneltui.records.config import SearchConfig
from kerneltui.records.models import Usage
from kerneltui.records.session import Session
from kerneltui.records.suite import Suite
from kerneltui.records.verdict import Verdict

FIRST_ROUND_GETS = 0.5  # of the time above the floor, as a guess; it only orders the turns
FLAT_ROUND_LEAVES = 0.5  # of the hope in a search, for each round in a row that gained nothing


class Score(Record, omit_defaults=False):
    """A problem with no correct kernel is a miss in `fast_1`, and is not in `geomean`."""

    problems: int
    correct: int
    fast_1: float | None  # the share that is correct and faster; None while a correct one lacks its figure
    geomean: float | None


class Allowance(Record):
    """The totals that one session's usage may reach in its turn. None is no limit."""

    tokens: int | None = None
    usd: float | None = None

    def limit(self, config: SearchConfig) -> SearchConfig:
        tokens = self.tokens and min(self.tokens, config.max_tokens or self.tokens)
        usd = self.usd and min(self.usd, config.max_usd or self.usd)
        return replace(config, max_tokens=tokens or config.max_tokens, max_usd=usd or config.max_usd)

    def exceeds(self, other: "Allowance") -> bool:
        return (self.tokens or 0) > (other.tokens or 0) or (self.usd or 0.0) > (other.usd or 0.0) * (1 + 1e-6)


def suite_usage(suite: Suite) -> Usage:
    return sum(_usages(suite, usage_with_lost).values(), Usage())


def committed(session: Session) -> Usage:
    """With every request that has no answer at its reservation."""
    return sum((lost_usage(request) for request in session.requests.values() if not request.answered), session.usage)


def _usages(suite: Suite, of: Callable[[Session], Usage]) -> dict[str, Usage]:
    """The suite's own record stands in for a session that is gone, or is an older copy."""
    read = {name: of(session) for name, session in suite.sessions.items()}
    return read | {name: was for name, was in suite.spent.items() if was.tokens > read.get(name, Usage()).tokens}


def allowance(suite: Suite, name: str, running: dict[str, Allowance], sharers: int) -> Allowance:
    """One of `sharers` equal parts of what is neither spent nor allowed to a running turn, on top of its own usage.

    A session never passes its allowance, and the allowances never add up to more than the budget.
    """
    config, own, used = suite.config, committed(suite.sessions[name]), _usages(suite, committed)
    holdings = [(used.get(key, Usage()), running.get(key, Allowance())) for key in suite.members]
    tokens = usd = None  # a setting must be above 0, and the least that it can be pays for no request
    if config.max_tokens is not None:
        held = sum(max(usage.tokens, allowed.tokens or 0) for usage, allowed in holdings)
        tokens = max(1, own.tokens + max(0, config.max_tokens - held) // sharers)
    if config.max_usd is not None:
        taken = sum(max(usage.cost_usd or 0.0, allowed.usd or 0.0) for usage, allowed in holdings)
        usd = max(1e-12, (own.cost_usd or 0.0) + max(0.0, config.max_usd - taken) / sharers)
    return Allowance(tokens, usd)


def met_budget(session: Session) -> bool:
    """Whether that is how its last turn ended, and no command, such as a higher budget, has come since."""
    return session.stop_cause == "budget" and session.updated <= session.ticked


def budget_words(suite: Suite) -> str:
    """For a suite whose sessions have all met the end of its budget."""
    config, usage = suite.config, suite_usage(suite)
    parts = [f"{usage.tokens:,} of {config.max_tokens:,} tokens"] if config.max_tokens else []
    parts += [f"${usage.cost_usd or 0.0:,.2f} of ${config.max_usd:,.2f}"] if config.max_usd else []
    if not parts:
        return "every search that is left has reached its budget"
    return f"reached the budget: {' and '.join(parts)}. The rest is too small for a request"


def out_of_time(suite: Suite, now: float) -> Stop | None:
    minutes = suite.config.max_minutes
    running = suite.running_seconds + (now - suite.ticked if suite.state == "running" else 0.0)
    over = minutes and running >= 60 * minutes
    return Stop("budget", f"reached the time budget: {minutes:g} minutes") if over else None


def next_stage(session: Session) -> Stage | None:
    """Which kind of work a session waits for. None when it has reached an end of its own."""
    waiting = pending(session)
    if waiting and waiting[0] == "write" and not session.open_round and stop_reason(session):
        return None
    return waiting and waiting[0]


def queue(suite: Suite, stage: Stage | None = None) -> list[str]:
    """The members that have work for this stage, in the order of their turns.

    The favoured come first. Then comes a round that is open, since it is partly paid for.
    """

    def rank(name: str) -> tuple[bool, bool, float]:
        return name in suite.favoured, bool(suite.sessions[name].open_round), expected_gain(suite, name)

    def has_work(session: Session) -> bool:
        waiting = next_stage(session)
        return stage in (None, waiting) if waiting else session.state != "done"  # it has yet to record its end

    names = [name for name in suite.members if name in suite.sessions and name not in suite.skipped]
    return sorted((name for name in names if has_work(suite.sessions[name])), key=rank, reverse=True)


def expected_gain(suite: Suite, name: str) -> float:
    """What one more round is likely to save: a part of the whole run's time, or of a problem's own.

    That is the time still above the floor, of which each round gets less than the one before.
    """
    member, session = suite.members[name], suite.sessions[name]
    share = 1.0 if member.share is None else member.share
    verdict, baseline = _best(session), session.baseline
    if verdict and verdict.speedup:
        above_floor = 1 - min(1.0, verdict.limit_share or 0.0)
        room = share / max(1.0, verdict.speedup) * above_floor if member.share is not None else above_floor
    elif member.most_gain:
        room = 1 - 1 / member.most_gain
    else:
        room = share * (1 - min(1.0, baseline.limit_ms / baseline.eager_ms) if baseline and session.rounds else 1.0)
    return room * FIRST_ROUND_GETS / (1 + session.finished_rounds) * FLAT_ROUND_LEAVES ** _flat_rounds(session)


def _flat_rounds(session: Session) -> int:
    record, flat = 0.0, 0
    for round_ in session.rounds[: session.finished_rounds]:
        branches = (session.branches[key] for key in round_.branches)
        top = max((branch.speedup or 0.0 for branch in branches if not branch.pruned), default=0.0)
        record, flat = (top, 0) if top > record * (1 + GAIN) else (record, flat + 1)
    return flat


def _best(session: Session | None) -> Verdict | None:
    return session.branches[session.best].verdict if session and session.best else None


def best_is_disturbed(session: Session | None) -> bool:
    verdict = _best(session)
    return bool(verdict and verdict.disturbed)


def any_best_is_disturbed(sessions: Mapping[str, Session]) -> bool:
    """If so, a geometric mean or a projection from them is too."""
    return any(map(best_is_disturbed, sessions.values()))


def best_speedup(suite: Suite, name: str, strongest: bool = False) -> float | None:
    """Over eager, or over the strongest PyTorch once that is measured."""
    session = suite.sessions.get(name)
    if not session or not (verdict := _best(session)) or not verdict.timing:
        return None
    if strongest:
        return session.strongest.speedup(verdict.timing) if session.strongest else None
    return verdict.timing.speedup


def projected_speedup(suite: Suite) -> float | None:
    """Of the whole run over eager, if each block gained there what its best kernel gains alone."""
    gains = [(member.share, best_speedup(suite, name)) for name, member in suite.members.items()]
    saved = [share * (1 - 1 / max(1.0, speedup)) for share, speedup in gains if share and speedup]
    return 1 / max(1e-3, 1 - sum(saved)) if saved else None


def kernels(suite: Suite) -> dict[str, str]:
    """Each member's best branch."""
    return {name: session.best for name, session in suite.sessions.items() if session.best}


def check_is_current(suite: Suite) -> bool:
    """Whether the end-to-end check was made, and with today's best kernels."""
    made = suite.end_to_end is not None and suite.end_to_end.verdict != "failed"
    return made and suite.checked_kernels == kernels(suite)


def score(suite: Suite, strongest: bool = False) -> Score:
    """Every problem that was given counts, refused ones too. Of a workload, the blocks that were chosen do."""
    names = [name for name, member in suite.members.items() if member.session or not suite.workload]
    correct = [best_speedup(suite, name, strongest) for name in names if best_speedup(suite, name)]
    return _score(len(names), correct)


def rivals_are_timed(suite: Suite) -> bool:
    """Until they are, the score against the strongest PyTorch may fall."""
    return all(session.all_rivals_timed for session in suite.sessions.values() if session.best)


def _score(problems: int, correct: Sequence[float | None]) -> Score:
    known = [speedup for speedup in correct if speedup]
    if len(known) < len(correct) or not problems:
        return Score(problems, len(correct), None, None)
    geomean = statistics.geometric_mean(known) if known else None
    return Score(problems, len(correct), sum(speedup > 1 for speedup in known) / problems, geomean)


def refusal_of(suite: Suite, name: str) -> str:
    """Why a member has no search, or why the judge would not take its problem. Empty otherwise."""
    session = suite.sessions.get(name)
    if session and not session.baseline and session.stop_cause == "error":
        return session.reason
    return suite.members[name].reason or suite.unreadable.get(name, "")


def member_state(suite: Suite, name: str) -> str:
    """One word: unsearched, unreadable, refused, skipped, running, waiting, queued, stopped or done."""
    if not (session := suite.sessions.get(name)):
        return "unreadable" if name in suite.unreadable else "unsearched" if suite.workload else "refused"
    if session.state in ("running", "waiting"):
        return session.state
    if name in suite.skipped:
        return "skipped"
    if refusal_of(suite, name):
        return "refused"
    if not next_stage(session) or (suite.state == "done" and session.stop_cause != "error"):
        return "done"
    aside = session.stop_cause in ("error", "operator") and session.updated > suite.started
    return "queued" if suite.state in ("running", "waiting") and not aside else "stopped"
