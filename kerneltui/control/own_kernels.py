"""Which problem each `--seed` is for, where a command has several problems."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from kerneltui.build.candidate import load_candidate
from kerneltui.records.candidate import Candidate
from kerneltui.records.errors import InputError
from kerneltui.records.hardware import TargetName

OwnKernels = dict[str, dict[str, Candidate]]  # by the problem's name, and then by path
_NAMED = 10  # problems, in a message


def own_kernels(
    seeds: Sequence[Path], names: Collection[str], target: TargetName, searched: Collection[str] = ()
) -> OwnKernels:
    """A seed is NAME=CANDIDATE, a candidate that is named after its problem, or a folder of such.

    With one problem, or only one that is `searched`, any candidate is for that one.
    """
    found: OwnKernels = {}
    for seed in seeds:
        for name, path in _places(seed, names, searched or names):
            found.setdefault(name, {})[str(path)] = load_candidate(path, target)
    return found


def _places(seed: Path, names: Collection[str], searched: Collection[str]) -> list[tuple[str, Path]]:
    name, equals, rest = str(seed).partition("=")
    exists = os.path.lexists(seed := seed.expanduser())
    if equals and not exists and name in names:
        return [(name, Path(rest))]
    if not exists and not equals:
        raise InputError(f"the candidate {seed} does not exist")
    if exists:
        inside = [(name, seed / f"{name}{suffix}") for name in names for suffix in ("", ".py")]
        if inside := [(name, path) for name, path in inside if os.path.lexists(path) and path.name != "model.py"]:
            return inside
        if (stem := seed.name.removesuffix(".py")) in names or len(searched) == 1:
            return [(stem if stem in names else next(iter(searched)), seed)]
    known = ", ".join(list(names)[:_NAMED]) + ", …" * (len(names) > _NAMED)
    raise InputError(f"--seed {seed}: say what it is for, as NAME=CANDIDATE. The names are {known}")
