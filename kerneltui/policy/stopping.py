"""When a search has reached one of its ends, and which."""

from typing import NamedTuple

from kerneltui.policy.budget import spent
from kerneltui.policy.seeds import choose_seeds, next_entries
from kerneltui.records.events import StopCause
from kerneltui.records.session import Session
from kerneltui.text import plural

GAIN = 0.01  # less than this over the best so far is no gain


class Stop(NamedTuple):
    cause: StopCause
    reason: str


def stop_reason(session: Session) -> Stop | None:
    """Why no further round should start."""
    config = session.config
    if not config.models and session.bank and session.bank.replay and not next_entries(session, choose_seeds(session)):
        only_own = session.seed and not session.bank.entries
        return Stop("bank", "your kernels are judged" if only_own else "the bank has no more entries to try")
    if len(session.rounds) >= config.rounds:
        return Stop("rounds", f"reached the round limit: {plural(config.rounds, 'round')}")
    if not config.models:
        return None
    if why := spent(config, session.usage):
        return Stop("budget", why)
    # A wish of the operator's is worth a round whatever the figures say.
    promoted = any(not session.branches[branch].pruned for branch in session.promotions)
    if len(session.rounds) <= session.extended_at or session.hints or promoted:
        return None
    return _near_limit(session) or _plateau(session)


def out_of_time(session: Session, now: float) -> Stop | None:
    minutes = session.config.max_minutes
    running = session.running_seconds + (now - session.ticked if session.state == "running" else 0.0)
    over = minutes and running >= 60 * minutes
    return Stop("budget", f"reached the time budget: {minutes:g} minutes") if over else None


def _near_limit(session: Session) -> Stop | None:
    """A best that the operator knew of when adding rounds does not stop them."""
    best = session.branches.get(session.best or "")
    share = best.verdict.limit_share if best and best.verdict and best.round >= session.extended_at else None
    if share and 0 < session.config.near_limit <= share:
        return Stop("limit", f"near the hardware limit: the best runs at {share:.0%} of it")
    return None


def _plateau(session: Session) -> Stop | None:
    record, since = 0.0, session.extended_at
    for round_ in session.rounds:
        branches = (session.branches[key] for key in round_.branches)
        top = max((branch.speedup or 0.0 for branch in branches if not branch.pruned), default=0.0)
        if top > record * (1 + GAIN):
            record, since = top, max(since, round_.number + 1)
    flat = len(session.rounds) - since
    if 0 < session.config.plateau <= flat:
        return Stop("plateau", f"reached a plateau: no gain in {plural(flat, 'round')}")
    return None
