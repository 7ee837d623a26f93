"""The workbench: a session with the user's own kernel and no model."""

import math

from kerneltui.policy.history import tunings
from kerneltui.records.config import SearchConfig
from kerneltui.records.session import Branch, Session
from kerneltui.records.verdict import Verdict

UNWATCHED_SECONDS = 3600.0  # after which a forgotten workbench gives its device back


def is_workbench(session: Session) -> bool:
    return bool(session.seed and not session.config.models and session.bank and session.bank.replay)


def own_kernels(session: Session) -> list[Branch]:
    """The user's that are worth tuning and profiling, the latest first. A copy may list other values to try."""
    own = [branch for branch in reversed(session.branches.values()) if branch.kind in ("seed", "submit")]
    return [branch for branch in own if branch.speedup and not (branch.pruned or branch.outdated)]


def fastest_setting(session: Session, branch: Branch) -> Branch:
    settings = [branch, *(trial for trial in tunings(session, branch) if not trial.pruned)]
    return max(settings, key=lambda one: (one.id == session.best, one.speedup or 0.0))


def gain_over_yours(session: Session | None) -> float | None:
    """The best's speedup over the user's kernel as they gave it."""
    if not session or not session.best or not session.seed:
        return None
    best, yours = (session.branches[key].speedup for key in (session.best, session.seed))
    return best / yours if best and yours else None


def against_yours(session: Session | None) -> str:
    """Whether to switch, for a table's cell. Empty without a kernel of the user's."""
    if not session or not session.seed or not (yours := session.branches[session.seed].verdict):
        return ""
    if session.best == session.seed:
        return "keep yours"
    if not yours.speedup:
        return "yours fails"
    best = session.branches[session.best].verdict if session.best else None
    return switch_words(best, yours) if best else ""


def switch_words(other: Verdict, yours: Verdict) -> str:
    """Of two correct verdicts."""
    assert other.timing and yours.timing
    gain = other.timing.speedup / yours.timing.speedup - 1
    if other.timing.beats(yours.timing):
        return f"{gain:+.0%}"
    in_doubt = gain > 0 and (other.timing.disturbed or yours.timing.disturbed)  # their intervals are then too wide
    return f"{gain:+.0%} (disturbed)" if in_doubt else "keep yours"


def patience(config: SearchConfig, headless: bool) -> float:
    """The seconds that it waits for the next kernel with no screen attached. A script waits only if it asks to."""
    if config.gate == "wait":
        return math.inf
    if not headless:
        return UNWATCHED_SECONDS
    return 0.0 if config.gate == "auto" else config.gate
