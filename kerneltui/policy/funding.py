"""How many of a suite's searches its budget can carry at once, and which. Pure.

The figures are estimates, and only decide who runs. What may be spent is `suite.allowance`'s to say.
"""

import heapq
import itertools
import math
from collections.abc import Iterator

from kerneltui.llm.prices import cost
from kerneltui.policy.suite import Allowance, expected_gain, queue, suite_usage
from kerneltui.records.models import Usage
from kerneltui.records.session import Session
from kerneltui.records.suite import Suite

REQUEST_GUESS = Usage(input_tokens=10_000, output_tokens=10_000)  # until a round has been paid for
HEADROOM = 2  # times its cost, for a round, since its requests reserve more than they spend
LONGEST_PLAN = 10_000  # rounds


def funded(suite: Suite) -> set[str]:
    """The members that would get their next round if the budget went to one round after another, the best first."""
    names, config, spent = queue(suite), suite.config, suite_usage(suite)
    tokens = config.max_tokens and config.max_tokens - spent.tokens
    usd = config.max_usd and config.max_usd - (spent.cost_usd or 0.0)
    if (count := _rounds_in(suite, tokens, usd)) == math.inf:
        return set(names)
    plan = heapq.merge(*(_rounds_ahead(suite, name) for name in names), reverse=True)
    return {name for *_, name in itertools.islice(plan, max(0, int(min(count, LONGEST_PLAN))))}


def _rounds_ahead(suite: Suite, name: str) -> Iterator[tuple[bool, bool, float, str]]:
    """Each with its rank, as `queue` would give it then."""
    session, gain = suite.sessions[name], expected_gain(suite, name)
    had = session.finished_rounds
    for more in range(max(1, session.config.rounds - had)):
        yield name in suite.favoured, bool(session.open_round) and not more, gain * (1 + had) / (1 + had + more), name


def parts_in(suite: Suite, offer: Allowance, own: Usage) -> float:
    """Into how many parts an offer can be split, each with room for a round. `own` is what it includes as spent."""
    tokens, usd = offer.tokens and offer.tokens - own.tokens, offer.usd and offer.usd - (own.cost_usd or 0.0)
    return _rounds_in(suite, tokens, usd) / HEADROOM


def _rounds_in(suite: Suite, tokens: int | None, usd: float | None) -> float:
    if tokens is None and usd is None:
        return math.inf
    sessions = suite.sessions.values()
    rounds = [paid for session in sessions if (paid := _last_round(session)).tokens]
    rounds = rounds or [_guessed_round(session) for session in itertools.islice(sessions, 1)]
    total = sum(rounds, Usage())
    pairs = (tokens, total.tokens), (usd, total.cost_usd)
    return min((left * len(rounds) / each for left, each in pairs if left is not None and each), default=math.inf)


def _last_round(session: Session) -> Usage:
    keys = session.rounds[session.finished_rounds - 1].requests if session.finished_rounds else ()
    return sum((answer.usage for key in keys if (answer := session.requests[key].answered)), Usage())


def _guessed_round(session: Session) -> Usage:
    config = session.config
    requests = 1 + config.ideas * config.branches if config.models else 0
    usd = max((cost(model, REQUEST_GUESS) or 0.0 for model in config.models), default=0.0)
    return Usage(input_tokens=requests * REQUEST_GUESS.tokens, cost_usd=requests * usd)
