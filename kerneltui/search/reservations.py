"""Shares a search's budget among its requests: which may start, and what each holds while it is in flight."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from kerneltui.llm.prices import estimate_usage, most_prompt_tokens
from kerneltui.policy import budget, pending
from kerneltui.records.base import Record
from kerneltui.records.config import SearchConfig
from kerneltui.records.models import ModelSpec, Prompt, Usage
from kerneltui.records.session import Session
from kerneltui.search.options import Turn


@dataclass(eq=False)
class Claim:
    """A request that wants to start."""

    choose: Callable[[], ModelSpec]  # asked anew each time, since the operator may change the models
    prompt: Prompt
    branch: str | None  # the branch to write; for ideas, the seed
    cut_at: int = 0  # the cap that cut off its last reply
    _prompt_tokens: dict[str, int] = field(default_factory=dict)

    def prompt_tokens(self, spec: ModelSpec) -> int:
        if spec.api not in self._prompt_tokens:
            self._prompt_tokens[spec.api] = most_prompt_tokens(spec, self.prompt)
        return self._prompt_tokens[spec.api]


class Reservation(Record):
    spec: ModelSpec
    usage: Usage  # with no budget, only the estimate of the prompt
    cap: int | None = None  # None with no budget
    lowered: bool = False  # the cap is below the model's own, to share the budget


class Reservations:
    """No method waits, so two requests never decide on the same money."""

    def __init__(self, session: Session, turn: Turn | None = None) -> None:
        self._session, self._turn = session, turn
        self._held: dict[Claim, Reservation] = {}
        self._costs: defaultdict[str, budget.ModelCosts] = defaultdict(budget.ModelCosts)
        self._shortfall: tuple[SearchConfig, str] | None = None
        self.waiting: set[Claim] = set()
        for request in session.requests.values():
            if request.answered and request.answered.reply:
                self._costs[request.asked.model].learn_length(request.asked.task, request.answered.usage)

    @property
    def _limits(self) -> SearchConfig:
        """In a suite, the session's budgets are lowered to what its turn may spend."""
        return self._turn.allowance.limit(self._session.config) if self._turn else self._session.config

    @property
    def out_of_budget(self) -> str | None:
        """Why no further request can start. It holds until the operator changes a setting, or the engine restarts."""
        config = self._session.config
        short = self._shortfall[1] if self._shortfall and self._shortfall[0] is config else None
        return budget.spent(self._limits, self._session.usage) or short

    def reserve(self, claim: Claim) -> Reservation | None:
        """Hold the most that a waiting request can cost. None if it must wait on, or the budget has run out."""
        session, spec = self._session, claim.choose()
        limited = budget.is_limited(self._limits)
        if limited and self._turn and not self._held and (self._cap(claim) or 0) < self._demand(claim).enough:
            self._turn.widen()
        if not limited:
            self._held[claim] = Reservation(spec, estimate_usage(spec, claim.prompt, ""))
        elif cap := self._cap(claim):
            demand = self._demand(claim)
            self._held[claim] = Reservation(spec, demand.reservation(cap), cap, lowered=cap < demand.ceiling)
        elif not self._held and not self._others_may_start():
            self._shortfall = session.config, budget.shortfall(self._limits, session.usage, self._demand(claim))
        return self._held.get(claim)

    def release(self, claim: Claim) -> None:
        """Call this once the request's usage is in the session, or if it never went out."""
        self._held.pop(claim, None)

    def learn(self, claim: Claim, usage: Usage) -> None:
        """Take in the bill of a reply that came to its end, or that passed its reservation."""
        held = self._held[claim]
        self._costs[held.spec.name].learn_length(claim.prompt.task, usage)
        self._costs[held.spec.name].learn_bill(held.spec, usage, held.usage)

    def _demand(self, claim: Claim) -> budget.Demand:
        spec = claim.choose()
        return self._costs[spec.name].demand(spec, claim.prompt.task, claim.prompt_tokens(spec), claim.cut_at)

    def _cap(self, claim: Claim) -> int | None:
        session, spec, held = self._session, claim.choose(), self._held.values()
        if any(other.cap is None for other in held):  # it left before there was a budget, and may cost anything
            return None
        if (free_slots := spec.max_concurrent - sum(other.spec.name == spec.name for other in held)) < 1:
            return None
        committed = sum((other.usage for other in held), session.usage)
        sharers = min(free_slots, self._seeds_to_ask() if claim.prompt.task == "ideas" else len(self._to_write()))
        return budget.choose_cap(self._limits, committed, self._demand(claim), sharers, len(held))

    def _seeds_to_ask(self) -> int:
        round_ = self._session.open_round
        return len(pending.ideas_due(self._session, round_)) - len(self._held) if round_ else 1

    def _to_write(self) -> set[str]:
        """The branches that need a request. Each will come to wait here, once its prompt is made."""
        in_flight = {claim.branch for claim in self._held}
        return {b.id for b in pending.unfinished(self._session) if not b.source and b.id not in in_flight}

    def _others_may_start(self) -> bool:
        """One request with a huge prompt must not end the search while the rest still pays for others."""
        on_their_way = self._to_write() - {claim.branch for claim in self.waiting}
        return bool(on_their_way) or any(self._cap(claim) for claim in self.waiting)
