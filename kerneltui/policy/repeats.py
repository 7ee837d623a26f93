"""Whether an idea has been tried, and whether a kernel is a new structure."""

import re

from kerneltui.policy.history import gain
from kerneltui.policy.siblings import slow_try
from kerneltui.records.session import Idea, Session

ALIKE = 0.8  # the share of their words that two titles of one idea have in common
TWIN_WORDS, TWIN_TITLE, TWIN_PLAN = 3, 0.4, 0.3  # in common: words, their share of the shorter title, and of the plans
KEPT = 0.4  # a kernel with less than this share of its lines from its seed is a rewrite
_FILLER = {"a", "an", "the", "to", "of", "in", "on", "for", "with", "and", "by", "use", "using", "via"}


def same_idea(one: str, other: str) -> bool:
    """Titles that differ in a number, such as a tile size, are different ideas."""
    first, second = _words(one), _words(other)
    if any(char.isdigit() for word in first ^ second for char in word):
        return False
    return len(first & second) >= ALIKE * len(first | second)


def near_twin(idea: Idea, title: str, rationale: str) -> bool:
    """Whether another request of the round proposes the same change in other words."""
    first, second = _words(idea.title), _words(title)
    if all(any(map(str.isdigit, word)) for word in first ^ second):
        return first == second
    if len(first & second) < max(TWIN_WORDS, TWIN_TITLE * min(len(first), len(second))):
        return False
    plan, other = _words(idea.rationale), _words(rationale)
    return len(plan & other) >= TWIN_PLAN * len(plan | other)


def _words(title: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"\w+", title.casefold()) if word not in _FILLER}


def spent_titles(session: Session, seed: str | None) -> list[str]:
    """Ideas that must not come again on this seed. One that paid off on another line is worth carrying over."""
    if session.config.independent:
        return []
    applied = {branch.idea for branch in session.lineage(seed)} if seed else set()

    def spent(idea: Idea) -> bool:
        if idea.parent == seed or idea.id in applied or idea.id in session.cuts:
            return True
        return idea.round < len(session.rounds) - 1 and (gain(session, idea) or 0.0) <= 0.01

    return [idea.title for idea in session.ideas.values() if spent(idea)]


def is_second_try(session: Session, title: str, named: list[str]) -> bool:
    """Whether an idea was tried just once, came out slow, and now names that branch to cure it."""
    earlier = [idea for idea in session.ideas.values() if same_idea(title, idea.title)] if named else []
    slow = slow_try(session, earlier[0]) if len(earlier) == 1 else None
    return bool(slow and slow.id in named)


def is_rewrite(kernel: str, seed_kernel: str) -> bool:
    new, old = _lines(kernel), _lines(seed_kernel)
    return len(new & old) < KEPT * len(new)


def _lines(source: str) -> set[str]:
    lines = ("".join(line.partition("//")[0].split()) for line in source.splitlines())
    return {line for line in lines if len(line) > 3}
