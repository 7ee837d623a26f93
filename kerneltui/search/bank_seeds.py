"""Copies what the bank has for a problem into a new session."""

import asyncio

from kerneltui.bank.entries import BankKernel, read_bank, similar_entries
from kerneltui.bank.task import task_of
from kerneltui.records import events as ev
from kerneltui.search.ideas import bank_branch, bank_idea
from kerneltui.search.journal import Journal


async def copy_bank_into(journal: Journal, replay: bool) -> None:
    """With `replay` the entries are the whole search. Otherwise the likeliest are judged again as its start."""
    session = journal.session
    assert session.baseline
    if session.config.fresh or session.config.independent:
        await journal.record(ev.BankListed(replay=replay))
        return
    problem, device = session.problem, session.baseline.device
    task = task_of(problem, session.config)
    bank = (await asyncio.to_thread(read_bank, problem, device.target)).offered_for(task).usable_on(device)
    events: list[ev.Event] = [ev.Noted(journal.scrub.text(f"skipped the bank entry {why}")) for why in bank.skipped]
    if replay:
        entries = [await _copy(journal, entry, entry.facts.parent) for entry in bank.entries.values()]
        said = "no model is set, so ideas and branches come from the bank; each is built, checked and timed here"
        await journal.record(*[ev.Noted(said)] * bool(entries), *events, ev.BankListed(tuple(entries), replay=True))
        return
    entries = [await _copy(journal, entry) for entry in bank.favourites(session.config.beam)]
    others = await asyncio.to_thread(similar_entries, problem, task, device)
    similar = [await _copy(journal, entry, problem=name) for name, entry in others]
    events.append(ev.BankListed(tuple(entries), tuple(similar)))
    for entry in entries:
        idea = bank_idea(journal, entry, 0, None)
        events += [idea, *bank_branch(journal, idea, entry)]
    await journal.record(*events)


async def _copy(journal: Journal, entry: BankKernel, parent: str | None = None, problem: str = "") -> ev.BankEntry:
    facts, source = entry.facts, await journal.file.put_candidate(entry.candidate)
    return ev.BankEntry(
        name=entry.name,
        title=facts.title,
        source=source,
        category=facts.category,
        rationale=facts.rationale,
        parent=parent,
        problem=problem,
    )
