"""Whether two problems are the same block of a model, whichever workload each was cut from. Nothing here runs them.

A block's problem.py gives its inputs, and its description gives the rest. Its name, its weights' values and the
version of the library that it comes from are no part of it. An entry is judged again before it is used.
"""

import ast
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from kerneltui.records.errors import InputError
from kerneltui.records.problem import Problem
from kerneltui.text import read_source

DESCRIPTION_FILE = "description.py"  # beside problem.py, in a block's folder of the bank
_COMPARED = ("phase", "autocast", "call", "updates", "result", "outputs", "module", "weights", "frozen")
# Checkpoints of one architecture differ in these. Where one bears on a block, so does a weight or a module's attribute.
_OF_A_CHECKPOINT = re.compile(r"(torch_)?dtype|id2label|label2id|initializer_range|\w+_token_id")


class BlockIdentity(NamedTuple):
    inputs: tuple[str, ...]  # the code of its sizes, ranges and layouts
    templates: tuple[Any, ...]  # those of `_COMPARED`
    own_modules: frozenset[str]  # the workload's files, as opposed to libraries

    def same_as(self, other: "BlockIdentity") -> bool:
        with suppress(ValueError, TypeError, AttributeError, RecursionError):  # a bank's file may hold anything
            own = self.own_modules | other.own_modules
            return self.inputs == other.inputs and _agree(self.templates, other.templates, own)
        return False


def description_of(problem: Problem) -> str:
    """Empty unless the problem is a block."""
    named = re.search(r"^from (block_\w+) import DESCRIPTION$", problem.source, re.MULTILINE)
    return problem.files.get(f"{named[1]}.py", "") if named else ""


def block_of(problem: Problem) -> BlockIdentity | None:
    return _identity(problem.source, description_of(problem))


def block_in(folder: Path) -> BlockIdentity | None:
    with suppress(InputError):
        return _identity(read_source(folder / "problem.py"), read_source(folder / DESCRIPTION_FILE))
    return None


@lru_cache(maxsize=64)  # `optimize` asks about each folder for each block
def _identity(source: str, description: str) -> BlockIdentity | None:
    with suppress(SyntaxError, ValueError, TypeError, LookupError, RecursionError):
        statements = ast.parse(description).body
        (literal,) = (ast.literal_eval(one.value) for one in statements if isinstance(one, ast.Assign))
        own = frozenset(alias.name for one in statements if isinstance(one, ast.Import) for alias in one.names)
        inputs = (ast.dump(one) for one in ast.parse(source).body if isinstance(one, ast.Assign | ast.FunctionDef))
        return BlockIdentity(tuple(inputs), tuple(literal[key] for key in _COMPARED), own)
    return None


def _agree(one: Any, other: Any, own: frozenset[str]) -> bool:
    """Of two templates. A class may be in another file, and only the code of the user's own must be the same."""
    match one, other:
        case ("module", name, code, fields), ("module", other_name, other_code, other_fields):
            is_own = bool(own & {name.partition(":")[0], other_name.partition(":")[0]})
            if is_own and code != other_code:
                return False
            return _agree(("object", name, fields), ("object", other_name, other_fields), own)
        case ("object" | "record", str(name), fields), ("object" | "record", str(other_name), other_fields):
            ours, theirs = dict(fields), dict(other_fields)  # libraries and checkpoints add attributes of their own
            shared = (key for key in ours.keys() & theirs.keys() if not _OF_A_CHECKPOINT.fullmatch(key))
            same_class = name.partition(":")[2] == other_name.partition(":")[2]
            return same_class and all(_agree(ours[key], theirs[key], own) for key in shared)
        case ("dict", tuple(pairs)), ("dict", tuple(other_pairs)):
            ours, theirs = ({key: item for key, item in side if item is not None} for side in (pairs, other_pairs))
            return ours.keys() == theirs.keys() and all(_agree(ours[key], theirs[key], own) for key in ours)
        case ("again", int()), ("again", int()):  # an added attribute shifts these numbers
            return True
        case (tuple() | list(), tuple() | list()):
            return len(one) == len(other) and all(_agree(a, b, own) for a, b in zip(one, other, strict=True))
    return bool(one == other)
