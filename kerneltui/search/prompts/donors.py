"""Branches that another may take a stage from: those offered to ideas, and those that an idea names as `@b12`."""

import re

from kerneltui.policy.diagnosis import launches
from kerneltui.policy.history import best_of, clip
from kerneltui.records.session import Branch, Idea, Session

OFFERED = 5
NAMED = 2  # each is a whole source in the prompt
_NAME = re.compile(r"(?<!\w)@(b\d+)\b")  # a bare b1 is as often a bias, and b32 a type of PTX


def mentioned(title: str, rationale: str) -> list[str]:
    return list(dict.fromkeys(_NAME.findall(f"{title}\n{rationale}")))


def named(session: Session, idea: Idea) -> list[str]:
    """Without the idea's own seed. Pruned code does not come back this way."""
    if session.config.independent:
        return []
    names = mentioned(idea.title, idea.rationale)
    found = (session.branches.get(name) for name in names if name != idea.parent)
    return [branch.id for branch in found if branch and branch.source and not branch.pruned][:NAMED]


def offered(session: Session, seed: str | None) -> list[str]:
    """A line each for the fastest branches off the seed's line that have several stages, with the time of each."""
    if not seed:
        return []
    line = {branch.idea for branch in session.lineage(seed)}
    bests = (best_of(session, idea) for idea in session.ideas.values() if idea.id not in line)
    field = [b for b in bests if b and not (b.pruned or b.outdated or b.same_as) and len(_stages(b)) > 1]
    return [
        f"@{branch.id}, {clip(session.ideas[branch.idea].title, 120)}: {', '.join(_stages(branch))}"
        for branch in sorted(field, key=lambda branch: -(branch.speedup or 0.0))[:OFFERED]
    ]


def _stages(branch: Branch) -> list[str]:
    kernels = launches(branch.verdict.kernels if branch.verdict else ())
    return [f"{clip(kernel.name, 60)} {kernel.time_ms:.4g} ms" for kernel in kernels if kernel.own and kernel.time_ms]
