"""With no model, the engine tunes and profiles the user's own kernels, and then waits for the next."""

import time

from kerneltui.policy.history import tunings
from kerneltui.policy.pending import unfinished
from kerneltui.policy.workbench import fastest_setting, is_workbench, own_kernels, patience
from kerneltui.search.evaluation import Evaluator
from kerneltui.search.journal import Journal
from kerneltui.search.tuning import trials_of

WAITING = "for your next kernel"


async def improve(journal: Journal, evaluator: Evaluator) -> bool:
    """Add the next tunings, or with none left take the counters. Returns whether there are branches to judge."""
    session = journal.session
    if not is_workbench(session) or not evaluator.can_judge:
        return False
    known = len(session.branches)
    for branch in own_kernels(session):
        room = session.config.tune - len(tunings(session, branch))
        if room > 0 and (trials := await trials_of(journal, branch, max(0, len(session.rounds) - 1), room)):
            await journal.record(*trials)
            await journal.show("tuning")
            return True
    fastest = [fastest_setting(session, branch) for branch in own_kernels(session)]
    await evaluator.profile([branch.same_as or branch.id for branch in fastest])
    return len(session.branches) > known or any(branch.source for branch in unfinished(session))


async def wait_for_more(journal: Journal, evaluator: Evaluator, headless: bool) -> bool:
    """Returns whether the operator gave it something to do, such as a kernel or a model."""
    session = journal.session

    def wishes() -> object:
        return len(session.branches), set(session.cuts), session.config

    if not is_workbench(session) or not (seconds := patience(session.config, headless)):
        return False
    before = wishes()
    await evaluator.open()  # so that the next kernel meets a warm judge
    await journal.show("", waiting_for=WAITING)
    watched = time.monotonic()
    while wishes() == before and time.monotonic() - watched < seconds:
        await journal.idle(min(1.0, seconds))
        if await journal.file.last_key() is not None:
            watched = time.monotonic()
    await journal.show("judging", waiting_for="")
    return wishes() != before
