"""The start of a round: its seeds, the operator's hints, ideas from a model or the bank, and their branches."""

from collections.abc import Sequence

from kerneltui.llm.interface import Reply
from kerneltui.llm.parsing.replies import ProposedIdea, parse_ideas
from kerneltui.policy.history import clip
from kerneltui.policy.pending import ideas_due, unbranched
from kerneltui.policy.repeats import is_second_try, near_twin, same_idea, spent_titles
from kerneltui.policy.seeds import choose_seeds, next_entries
from kerneltui.records import events as ev
from kerneltui.records.models import ModelSpec
from kerneltui.records.session import Idea, Round
from kerneltui.search.journal import Journal, all_of, first_of
from kerneltui.search.prompts.donors import mentioned
from kerneltui.search.prompts.prompting import Prompter
from kerneltui.search.requests import ModelRequests
from kerneltui.text import plural

IN_TURN = 2  # seeds that are asked one by one; the rest go together, so that a wide beam does not slow a round


class Ideas:
    def __init__(self, journal: Journal, requests: ModelRequests, prompter: Prompter) -> None:
        self._journal, self._session, self._requests, self._prompter = journal, journal.session, requests, prompter

    async def start_round(self) -> None:
        session = self._session
        number, seeds = len(session.rounds), choose_seeds(session)
        entries = [] if session.config.models else next_entries(session, seeds)
        await self._journal.record(
            ev.RoundStarted(number, tuple(seeds)),
            *self.from_hints(number),
            *(bank_idea(self._journal, entry, number, seed) for seed, entry in entries),
        )

    def from_hints(self, number: int) -> list[ev.IdeaAdded]:
        """Each hint word for word, on its branch or else the best.

        A hint waits for a model to write it, and for its branch to be judged by today's checks.
        """
        session, ideas = self._session, []
        for key, hint in session.hints.items() if session.config.models else ():
            parent = hint.on if hint.on and not session.branches[hint.on].pruned else session.best
            parent = None if session.config.independent else parent
            if parent and session.branches[parent].outdated:
                continue
            ideas.append(
                ev.IdeaAdded(self._journal.new_id("i"), number, hint.text, "operator", parent=parent, hint=key)
            )
        return ideas

    async def ask(self, round_: Round) -> None:
        """One request a seed. Asked at once they propose the same, so each sees what those before it have taken."""
        due = list(ideas_due(self._session, round_))
        for seeds in [*([seed] for seed in due[:IN_TURN]), due[IN_TURN:]]:
            await all_of(first_of(self._ask_of(round_, seed), self._pruned(seed)) for seed in seeds)

    async def _pruned(self, seed: str | None) -> None:
        await self._journal.until(lambda: seed and self._session.branches[seed].pruned)

    async def _ask_of(self, round_: Round, seed: str | None) -> None:
        place = round_.seeds.index(seed) if seed else 0

        def choose() -> ModelSpec:
            thinkers = self._session.config.thinkers
            return thinkers[(round_.number + place) % len(thinkers)]

        async def digest(spec: ModelSpec, reply: Reply) -> Sequence[ev.Event]:
            return self._keep_new(parse_ideas(reply.text), round_, seed, count or 0, spec.name)

        def refuse(why: str) -> Sequence[ev.Event]:
            return [ev.Noted(f"no ideas came for {seed or 'a first design'}: {why}", "warning")]

        while not self._requests.blocked and (count := ideas_due(self._session, round_).get(seed)):
            await self._requests.ask(choose, await self._prompter.ideas(seed, count, place), seed, digest, refuse)

    def _keep_new(
        self, proposed: list[ProposedIdea], round_: Round, seed: str | None, count: int, model: str
    ) -> list[ev.Event]:
        spent, kept = spent_titles(self._session, seed), list[str]()
        taken = [self._session.ideas[key] for key in round_.ideas]
        taken = [idea for idea in taken if idea.origin == "model" and idea.parent != seed]
        events: list[ev.Event] = []
        repeats = []
        for idea in proposed:
            if len(events) == count:
                break
            twin = any(near_twin(other, idea.title, idea.rationale) for other in taken)
            cures = is_second_try(self._session, idea.title, mentioned(idea.title, idea.rationale))
            if twin or any(same_idea(idea.title, title) for title in (kept if cures else spent + kept)):
                repeats.append(clip(idea.title, 60))
                continue
            kept.append(idea.title)
            events.append(
                ev.IdeaAdded(
                    id=self._journal.new_id("i"),
                    round=round_.number,
                    title=idea.title,
                    origin="model",
                    category=idea.category,
                    rationale=idea.rationale,
                    parent=seed,
                    model=model,
                )
            )
        if repeats:
            events.append(ev.Noted(f"dropped {plural(len(repeats), 'repeated idea')}: {'; '.join(repeats[:5])}"))
        return events

    async def branch_out(self, round_: Round) -> None:
        """Give each new idea its branches. The writers take turns."""
        session, events = self._session, list[ev.Event]()
        entries = {entry.name: entry for entry in session.bank.entries} if session.bank else {}
        writers = session.config.writers
        turn = round_.number
        for idea in unbranched(session, round_):
            if idea.entry:
                events += bank_branch(self._journal, idea, entries[idea.entry])
            elif writers and not self._requests.blocked:
                for _ in range(session.config.branches):
                    writer, turn = writers[turn % len(writers)], turn + 1
                    key = self._journal.new_id("b")
                    events.append(ev.BranchAdded(key, round_.number, idea.id, writer.name, idea.parent))
        await self._journal.record(*events)


def bank_idea(journal: Journal, entry: ev.BankEntry, number: int, seed: str | None) -> ev.IdeaAdded:
    return ev.IdeaAdded(
        id=journal.new_id("i"),
        round=number,
        title=entry.title,
        origin="bank",
        category=entry.category,
        rationale=entry.rationale,
        parent=seed,
        model="bank",
        entry=entry.name,
    )


def bank_branch(journal: Journal, idea: Idea | ev.IdeaAdded, entry: ev.BankEntry) -> list[ev.Event]:
    branch = ev.BranchAdded(journal.new_id("b"), idea.round, idea.id, "bank", parent=idea.parent)
    return [branch, ev.BranchWritten(branch.id, entry.source)]
