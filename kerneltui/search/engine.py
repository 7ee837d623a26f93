"""The search. Each step reads the session for what is missing and does only that, so a resume is just a run."""

import time
from typing import Literal

from kerneltui.hardware.targets import TARGETS
from kerneltui.policy import pending
from kerneltui.policy.disturbed import worth_timing_again
from kerneltui.policy.outdated import outdated_in_use, unproven
from kerneltui.policy.seeds import choose_seeds
from kerneltui.policy.stopping import out_of_time, stop_reason
from kerneltui.records import events as ev
from kerneltui.records.base import Record
from kerneltui.records.errors import KerneltuiError
from kerneltui.records.session import Round
from kerneltui.search import gate, tuning, workbench
from kerneltui.search.bank_seeds import copy_bank_into
from kerneltui.search.branches import BranchTasks
from kerneltui.search.evaluation import Evaluator
from kerneltui.search.ideas import Ideas
from kerneltui.search.journal import Journal, first_of
from kerneltui.search.options import EngineOptions, Turn
from kerneltui.search.prompts.prompting import Prompter
from kerneltui.search.requests import ModelRequests
from kerneltui.search.services import Services
from kerneltui.settings.file import Settings, how_to_set_a_model
from kerneltui.text import plural


class Ending(Record):
    state: Literal["stopped", "done"]
    cause: ev.StopCause
    reason: str
    status: int = 0  # for the process to exit with

    @classmethod
    def after(cls, error: Exception) -> "Ending":
        if isinstance(error, KerneltuiError):
            return cls("stopped", "error", str(error), error.exit_status)
        if isinstance(error, OSError):
            return cls("stopped", "error", f"{error}. Mend that, then resume", 1)
        return cls("stopped", "error", f"a fault in kerneltui: {error!r}", 1)


class Engine:
    def __init__(
        self, journal: Journal, options: EngineOptions, settings: Settings, services: Services, turn: Turn | None = None
    ) -> None:
        self.journal, self.session, self.options, self.turn = journal, journal.session, options, turn
        prompter = Prompter(journal.file, journal.session)
        self.requests = ModelRequests(journal, options, settings, services.model, turn)
        self.evaluator = Evaluator(journal, options, settings, services)
        self.ideas = Ideas(journal, self.requests, prompter)
        self.branches = BranchTasks(journal, self.requests, prompter, self.evaluator)

    async def search(self) -> Ending:
        if self.options.rejudge is not None:
            return await self._only_judge_again(self.options.rejudge)
        await self._prepare()
        if not self.session.baseline or outdated_in_use(self.session):
            return self._hand_over()
        ending = await first_of(self._rounds(), self.branches.work())
        if self.options.stage == "judge" and ending.state != "done":
            await self.evaluator.profile(choose_seeds(self.session))
        slow_compile = TARGETS[self.session.config.target].shares_host_cores
        if not ending.status and (self.options.stage == "judge" or not slow_compile):
            await self.evaluator.wait_for_rivals()
        return ending

    async def _rounds(self) -> Ending:
        rounds_before = self.session.finished_rounds
        while True:
            if not self.session.open_round:
                await self.branches.finish()  # the kernels to start from, and any that the operator submitted
                if await self.evaluator.settle():
                    continue  # a restored branch may have waited for its seed's verdict
                if outdated_in_use(self.session):
                    return self._hand_over()
                if await workbench.improve(self.journal, self.evaluator):
                    continue
                if stop := stop_reason(self.session):
                    alone = not (self.turn or self.options.stage)
                    if alone and await workbench.wait_for_more(self.journal, self.evaluator, self.options.headless):
                        continue
                    return Ending("done", *stop)
                if self.options.stage == "judge" or self._cannot_ask() or self._lacks_model():
                    return self._hand_over()
                if self.session.paused:
                    await self.journal.until(lambda: not self.session.paused)
                    continue  # the operator may have changed the seeds
                if self.session.finished_rounds > rounds_before and await self._turn_is_over():
                    return Ending("stopped", "turn", "it waits for its next turn in the suite")
                await self.ideas.start_round()
            if not await self._round(self.session.rounds[-1]):
                return self._hand_over()

    async def _turn_is_over(self) -> bool:
        if not self.turn or not await self.turn.is_over():
            return False
        await self.evaluator.profile(choose_seeds(self.session))  # so that its next turn can ask with no judge
        return True

    async def _round(self, round_: Round) -> bool:
        """One round, or as much of it as this run can do. Returns whether it was finished."""
        journal, session = self.journal, self.session

        # 1. Ideas on each seed, from a model that sees the seed's measurements and what was tried.
        if asking := bool(pending.ideas_due(session, round_)) and not self.requests.blocked:
            await self.evaluator.profile(list(round_.seeds))
            await journal.show("asking for ideas")
            await self.ideas.ask(round_)
        if session.config.hold_ideas and pending.unbranched(session, round_) and not self.requests.blocked:
            if asking and self.options.stage:
                return False  # on split machines, the time between two runs is the hold
            if not self.options.stage:
                await gate.after_ideas(journal)
            await self.evaluator.settle()
            await journal.record(*self.ideas.from_hints(round_.number))

        # 2. Each idea is written several times, and 3. each branch is built and judged as its reply arrives.
        await journal.show("writing, building and judging")
        await self._grow(round_)
        while self.evaluator.can_judge and (trials := await tuning.next_trials(journal, round_)):
            await journal.record(*trials)
            await journal.show("tuning")
            await self._grow(round_)
        await self.evaluator.time_again(worth_timing_again(session, round_))
        await self.evaluator.settle()
        await self._grow(round_)
        if not pending.round_complete(session, round_):
            return False
        await journal.record(ev.RoundFinished(round_.number))

        # 4. The gate, where the operator prunes, hints and promotes. The next round then takes its seeds.
        if not self.options.stage and not self._cannot_ask() and not stop_reason(session):
            await gate.between_rounds(journal, self.options.headless)
        return True

    async def _grow(self, round_: Round) -> None:
        """An idea that is restored while the others grow gets its branches too."""
        while True:
            await self.ideas.ask(round_)
            await self.ideas.branch_out(round_)
            await self.branches.finish()
            missing = pending.unbranched(self.session, round_) or pending.ideas_due(self.session, round_)
            if not missing or self.requests.blocked:
                return

    async def _prepare(self) -> None:
        session, stage = self.session, self.options.stage
        await self.requests.close_lost_requests()
        judging = not session.baseline or session.open_round or session.submissions or pending.unfinished(session)
        if self.evaluator.can_judge and (judging or (stage is None and not stop_reason(session))):
            await self.journal.show("starting the judge" if session.baseline else "measuring PyTorch")
            await self.evaluator.open()
        if session.baseline and session.bank is None:
            await copy_bank_into(self.journal, replay=not session.config.models and stage is None)
        await self.journal.show("")
        await self.evaluator.settle()

    async def _only_judge_again(self, named: tuple[str, ...]) -> Ending:
        """No request and no round. A search that had reached its end is done again."""
        session = self.session
        if branches := [session.branches[key] for key in named] or unproven(session):
            await self.journal.show("judging again")
            await self.evaluator.judge_again(branches)
            while await self.evaluator.confirm_best():
                pass
            await self.evaluator.wait_for_rivals()
        elif session.baseline and not session.all_rivals_timed:
            await self.journal.show("starting the judge")
            await self.evaluator.open()
            await self.evaluator.wait_for_rivals(to_the_end=True)
        if not session.open_round and (stop := out_of_time(session, time.time()) or stop_reason(session)):
            return Ending("done", *stop)
        return Ending("stopped", "rejudged", f"judged {plural(len(branches), 'branch')} again")

    def _cannot_ask(self) -> bool:
        return bool(self.requests.outage or (self.session.config.models and self.requests.out_of_budget))

    def _lacks_model(self) -> bool:
        session = self.session
        return not session.config.models and not (session.bank and session.bank.replay and not session.open_round)

    def _hand_over(self) -> Ending:
        """Why this run ends with work left."""
        session = self.session
        if self.requests.outage:
            return Ending("stopped", "error", self.requests.outage, 1)
        waiting = pending.pending(session)
        if waiting and waiting[0] == "write" and (why := self.requests.out_of_budget):
            return Ending("done", "budget", why)
        if waiting and waiting[0] == "write" and self.options.stage != "judge" and self._lacks_model():
            return Ending("stopped", "error", f"the search needs a model. {how_to_set_a_model()}", 2)
        said = f"next is the {waiting[0]} stage: {waiting[1]}" if waiting else "nothing is pending"
        return Ending("stopped", "stage", said)
