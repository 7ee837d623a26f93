"""Which disturbed timings to take again before they decide the next round's seeds."""

from kerneltui.records.session import Branch, Round, Session


def worth_timing_again(session: Session, round_: Round) -> list[Branch]:
    """The best, then the fastest of the round and its seeds: one more than there will be seeds."""
    keys = dict.fromkeys(key for key in (session.best, *round_.seeds, *round_.branches) if key)
    field = [branch for branch in map(session.branches.__getitem__, keys) if branch.disturbed and not branch.pruned]
    field.sort(key=lambda branch: (branch.id != session.best, -(branch.speedup or 0.0)))
    return field[: session.config.beam + 1]
