"""The search. Each step reads the session for what is missing and does only that, so a resume is just a run."""

from typing import Literal

from kerneltui.records import events as ev
from kerneltui.records.base import Record
from kerneltui.records.session import Round
from kerneltui.search import gate, stages, tuning
from kerneltui.search.asking import Asker
from kerneltui.search.bench import Bench
from kerneltui.search.budget import spent
from kerneltui.search.crew import Crew
from kerneltui.search.ideas import Ideas
from kerneltui.search.journal import Journal, first_of
from kerneltui.search.parts import Parts
from kerneltui.search.prompting import Prompter
from kerneltui.search.seeds import choose_seeds
from kerneltui.search.settings import Settings, how_to_set_a_model
from kerneltui.search.stock import stock
from kerneltui.search.stopping import stop_reason


class Ending(Record):
    state: Literal["stopped", "done"]
    reason: str
    status: int = 0  # for the process to exit with


class Engine:
    def __init__(self, journal: Journal, options: stages.EngineOptions, settings: Settings, parts: Parts) -> None:
        self.journal, self.session, self.options = journal, journal.session, options
        prompter = Prompter(journal.file, journal.session)
        self.asker = Asker(journal, options, settings, parts.model)
        self.bench = Bench(journal, options, settings, parts)
        self.ideas = Ideas(journal, self.asker, prompter)
        self.crew = Crew(journal, self.asker, prompter, self.bench)

    async def search(self) -> Ending:
        await self._prepare()
        if not self.session.baseline:
            return self._hand_over()
        ending = await first_of(self._rounds(), self.crew.work())
        if self.options.stage == "judge" and ending.state != "done":
            await self.bench.profile(choose_seeds(self.session))
        if not ending.status and (self.options.stage == "judge" or self.session.config.target == "cuda"):
            await self.bench.wait_for_compiled()
        return ending

    async def _rounds(self) -> Ending:
        while True:
            if not self.session.open_round:
                await self.crew.finish()  # the kernels to start from, and any that the operator submitted
                if why := stop_reason(self.session):
                    return Ending("done", why)
                if self.options.stage == "judge" or self.asker.outage or self._lacks_model():
                    return self._hand_over()
                await self.journal.until(lambda: not self.session.paused)
                await self.ideas.start_round()
            if not await self._round(self.session.rounds[-1]):
                return self._hand_over()

    async def _round(self, round_: Round) -> bool:
        """One round, or as much of it as this run can do. Returns whether it was finished."""
        journal, session = self.journal, self.session

        # 1. Ideas on each seed, from a model that sees the seed's measurements and what was tried.
        if asking := bool(stages.ideas_due(session, round_)) and not self.asker.blocked:
            await self.bench.profile(list(round_.seeds))
            await journal.show("asking for ideas")
            await self.ideas.ask(round_)
        if session.config.hold_ideas and stages.unbranched(session, round_) and not self.asker.blocked:
            if asking and self.options.stage:
                return False  # on split machines, the time between two runs is the hold
            if not self.options.stage:
                await gate.after_ideas(journal)
            await journal.record(*self.ideas.from_hints(round_.number))

        # 2. Each idea is written several times, and 3. each branch is built and judged as its reply arrives.
        await journal.show("writing, building and judging")
        await self._grow(round_)
        while self.bench.can_judge and (trials := await tuning.next_trials(journal, round_)):
            await journal.record(*trials)
            await journal.show("tuning")
            await self._grow(round_)
        await self.bench.confirm_best()
        await self._grow(round_)
        if not stages.round_complete(session, round_):
            return False
        await journal.record(ev.RoundFinished(round_.number))

        # 4. The gate, where the operator prunes, hints and promotes. The next round then takes its seeds.
        if not self.options.stage and not self.asker.outage and not stop_reason(session):
            await gate.between_rounds(journal, self.options.headless)
        return True

    async def _grow(self, round_: Round) -> None:
        """An idea that is restored while the others grow gets its branches too."""
        while True:
            await self.ideas.ask(round_)
            await self.ideas.branch_out(round_)
            await self.crew.finish()
            missing = stages.unbranched(self.session, round_) or stages.ideas_due(self.session, round_)
            if not missing or self.asker.blocked:
                return

    async def _prepare(self) -> None:
        session, stage = self.session, self.options.stage
        await self.asker.close_lost_requests()
        judging = not session.baseline or session.open_round or session.submissions or stages.unfinished(session)
        if self.bench.can_judge and (judging or (stage is None and not stop_reason(session))):
            await self.journal.show("starting the judge" if session.baseline else "measuring PyTorch")
            await self.bench.open()
        if session.baseline and session.bank is None:
            await stock(self.journal, replay=not session.config.models and stage is None)
        await self.journal.show("")

    def _lacks_model(self) -> bool:
        session = self.session
        return not session.config.models and not (session.bank and session.bank.replay and not session.open_round)

    def _hand_over(self) -> Ending:
        """Why this run ends with work left."""
        session = self.session
        if self.asker.outage:
            return Ending("stopped", self.asker.outage, 1)
        waiting = stages.pending(session)
        if waiting and waiting[0] == "write" and (why := spent(session.config, session.usage)):
            return Ending("done", why)
        if waiting and waiting[0] == "write" and self.options.stage != "judge" and self._lacks_model():
            return Ending("stopped", f"the search needs a model. {how_to_set_a_model()}", 2)
        return Ending("stopped", f"next is the {waiting[0]} stage: {waiting[1]}" if waiting else "nothing is pending")
