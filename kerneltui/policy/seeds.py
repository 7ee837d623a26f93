"""Which branches seed the next round."""

from kerneltui.records.events import BankEntry
from kerneltui.records.session import Branch, Session

WEAR = 0.9  # what is left of a branch's claim after each round that it has seeded
KINSHIP = 0.8  # and after each seed of the same structure that is already chosen


def choose_seeds(session: Session) -> list[str]:
    """The operator's promotions, the best, one newcomer with another structure, then a varied rest."""
    config = session.config
    if config.independent:
        return []
    chosen = _promoted(session)
    width = min(config.ideas, max(config.beam, len(chosen) + 1))
    if not config.models:
        return _bank_seeds(session, chosen, width)
    field = [b for b in session.branches.values() if b.speedup and not b.pruned]
    if session.best and len(chosen) < width and all(b.id != session.best for b in chosen):
        chosen.append(session.branches[session.best])
    if len(chosen) < width and (newcomer := _newcomer(session, _unlike(field, chosen), chosen)):
        chosen.append(newcomer)
    while len(chosen) < width and (rest := _unlike(field, chosen)):
        chosen.append(max(rest, key=lambda branch: _claim(branch, chosen)))
    return [branch.id for branch in chosen]


def _promoted(session: Session) -> list[Branch]:
    """Those promoted, and the mended form of one that was promoted before it was correct."""
    chosen = [session.branches[b] for b in session.promotions]
    if not session.rounds and session.config.models:  # a kernel given to start from does, whatever the bank holds
        chosen += [b for b in session.branches.values() if b.kind == "seed" and b not in chosen]
    for seed in (session.branches[b] for b in (session.rounds[-1].seeds if session.rounds else ())):
        if seed.promoted and not seed.speedup:
            mended = [b for b in session.subtree(seed) if isinstance(b, Branch) and b.idea == seed.idea and b.speedup]
            chosen += [b for b in mended[-1:] if b not in chosen]
    return [branch for branch in chosen if branch.verdict and not branch.pruned]


def _unlike(field: list[Branch], chosen: list[Branch]) -> list[Branch]:
    """Without other attempts at a chosen idea, and without copies of chosen code."""
    ideas = {branch.idea for branch in chosen}
    codes = {branch.same_as or branch.id for branch in chosen}
    return [branch for branch in field if branch.idea not in ideas and (branch.same_as or branch.id) not in codes]


def _newcomer(session: Session, field: list[Branch], chosen: list[Branch]) -> Branch | None:
    """A structure is often slower at first, so the fastest new one gets a second round whatever its rank."""
    tried = {b.family for b in session.branches.values() if b.seeded} | {b.family for b in chosen}
    new = [b for b in field if b.round == len(session.rounds) - 1 and b.family not in tried]
    return max(new, key=lambda branch: branch.speedup or 0.0, default=None)


def _claim(branch: Branch, chosen: list[Branch]) -> float:
    kin = sum(other.family == branch.family for other in chosen)
    return (branch.speedup or 0.0) * WEAR**branch.seeded * KINSHIP**kin


def _bank_seeds(session: Session, promoted: list[Branch], width: int) -> list[str]:
    """With no model, only a branch with untried entries below it has anything to give."""
    field = [b for b in session.branches.values() if b.verdict and not b.pruned and b.kind == "write"]
    field = [b for b in field if b not in promoted and untried_entries(session, b.id)]
    field.sort(key=lambda branch: branch.speedup or 0.0, reverse=True)
    room = width - sum(bool(untried_entries(session, branch.id)) for branch in promoted)
    return [branch.id for branch in promoted + field[: max(0, room)]]


def untried_entries(session: Session, seed: str | None) -> list[BankEntry]:
    """The bank entries below a branch, or with None the bank's roots, that are not yet ideas."""
    above = session.ideas[session.branches[seed].idea].entry if seed else None
    tried = {idea.entry for idea in session.ideas.values()}
    entries = session.bank.entries if session.bank else ()
    return [entry for entry in entries if entry.parent == above and entry.name not in tried]


def next_entries(session: Session, seeds: list[str]) -> list[tuple[str | None, BankEntry]]:
    """The bank entries of a round with these seeds, each with the branch that it hangs under."""
    offered = {entry.name: (seed, entry) for seed in [*seeds, None] for entry in untried_entries(session, seed)}
    return list(offered.values())[: session.config.ideas]


def idea_shares(session: Session, seeds: list[str]) -> dict[str | None, int]:
    """How many ideas each seed gets, the first ones most. With no correct seed, the ideas are whole designs."""
    correct: list[str | None] = [seed for seed in seeds if session.branches[seed].speedup]
    takers = correct or [None]
    each, extra = divmod(session.config.ideas, len(takers))
    return {seed: max(1, each + (place < extra)) for place, seed in enumerate(takers)}
