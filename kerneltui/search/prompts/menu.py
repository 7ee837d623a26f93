"""A changing part of the menu of techniques, and the categories that a request leans toward."""

import random
import re
import tomllib
from collections.abc import Set

import msgspec

from kerneltui.hardware.targets import CUDA
from kerneltui.policy.diagnosis import memory_bound
from kerneltui.records.base import Record
from kerneltui.records.errors import InputError
from kerneltui.records.events import CATEGORIES
from kerneltui.records.problem import Baseline, Problem
from kerneltui.records.session import Session

DENSE = 16  # operations for each byte that must move; below it, tensor cores wait for memory whatever feeds them
_CONVOLUTION = re.compile(r"conv(_?transpose)?\dd|convolution", re.I)
PER_CATEGORY = 2  # drawn at random, beside those that are always shown


class Technique(Record, forbid_unknown_fields=True):
    category: str
    text: str
    target: str = CUDA.name
    arch: tuple[int, int] = (0, 9999)  # the first and last sm number that have it
    needs: str = ""  # one of `traits`
    grades: tuple[str, ...] = ()  # the demanded grades that it suits; none is all
    always: bool = False


class _Menu(Record, forbid_unknown_fields=True):
    technique: tuple[Technique, ...]


def parse_menu(text: str) -> tuple[Technique, ...]:
    try:
        return msgspec.convert(tomllib.loads(text), _Menu).technique
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        raise InputError(f"the prompt file menu.toml: {error}") from None


def sm_number(arch: str) -> int:
    found = re.match(r"sm_(\d+)", arch)
    return int(found[1]) if found else 0


def traits(problem: Problem, baseline: Baseline) -> set[str]:
    """What kind of work the problem is, for the techniques and references that suit only some."""
    if not baseline.flops:
        return {"no products"}
    filters = any(len(weight.shape or ()) > 2 for weight in baseline.weights)  # of a model that a library builds
    convolves = filters or _CONVOLUTION.search(f"{problem.source}\n{problem.context}")
    density = "dense products" if baseline.flops >= DENSE * baseline.bytes_moved else "thin products"
    return {"products", density, *["convolution"] * bool(convolves)}


def draw(menu: tuple[Technique, ...], baseline: Baseline, kinds: Set[str], key: str) -> list[Technique]:
    """The same key draws the same part."""
    chance = random.Random(key)
    usable = [technique for technique in menu if technique.needs in ("", *kinds) and _suits(technique, baseline)]
    drawn = []
    for category in CATEGORIES:
        optional = [t for t in usable if t.category == category and not t.always]
        drawn += [t for t in usable if t.category == category and t.always]
        drawn += chance.sample(optional, min(PER_CATEGORY, len(optional)))
    return drawn


def _suits(technique: Technique, baseline: Baseline) -> bool:
    return (
        technique.target == baseline.device.target
        and technique.arch[0] <= sm_number(baseline.device.arch) <= technique.arch[1]
        and (not technique.grades or baseline.grade in technique.grades)
    )


def neglected(session: Session, place: int, count: int) -> list[str]:
    """The least tried categories. Each seed of a round starts at another place in that order."""
    tried = [idea.category for idea in session.ideas.values() if not session.config.independent]
    first = "memory" if session.baseline and memory_bound(session.baseline) else "compute"
    order = sorted(CATEGORIES, key=lambda category: (tried.count(category), category != first))
    return [order[(place * count + step) % len(order)] for step in range(min(count, len(order)))]
