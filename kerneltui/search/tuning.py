"""Sweeps the `// tune:` values of the best branches. It costs no tokens, and each trial is judged in full."""

from kerneltui.build.directives import parse_directives
from kerneltui.policy.history import tunings
from kerneltui.policy.tuning import next_settings, worth_tuning
from kerneltui.records import events as ev
from kerneltui.records.session import Branch, Round
from kerneltui.search.journal import Journal


async def next_trials(journal: Journal, round_: Round) -> list[ev.Event]:
    """The next trials as branches; none when the round's cap is used or nothing is left to try."""
    session = journal.session
    room = session.config.tune - sum(session.branches[key].kind == "tune" for key in round_.branches)
    for branch in worth_tuning(session, round_) if room > 0 else ():
        if events := await trials_of(journal, branch, round_.number, room):
            return events
    return []


async def trials_of(journal: Journal, branch: Branch, number: int, room: int) -> list[ev.Event]:
    """The next of one branch's sweep, at most `room`, for the round of that number."""
    assert branch.source
    directives = parse_directives(await journal.file.text(branch.source.kernel))
    tried = {  # the sweep goes on around the fastest, which must not be a pruned one
        tuple(directives.macros(b.source.tune).values()): 0.0 if b.pruned else b.speedup or 0.0
        for b in [branch, *tunings(journal.session, branch)]
        if b.source
    }
    events: list[ev.Event] = []
    for setting in next_settings(list(directives.tune.values()), tried, room):
        values = dict(zip(directives.tune, setting, strict=True))
        source = ev.Source(branch.source.model, branch.source.kernel, values, branch.source.triton)
        trial = ev.BranchAdded(journal.new_id("b"), number, branch.idea, "tuner", branch.id, kind="tune")
        events += [trial, ev.BranchWritten(trial.id, source)]
    return events
