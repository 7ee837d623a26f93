"""Reading the bank: known-good kernels, each with its idea and parent. The shipped ones, then the user's."""

import ast
import operator
import tomllib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import msgspec

from kerneltui import paths
from kerneltui.bank.blocks import block_in, block_of
from kerneltui.bank.pruned import pruned_kernels, source_digest
from kerneltui.bank.task import KernelTask
from kerneltui.build.candidate import load_candidate
from kerneltui.build.directives import misfit
from kerneltui.records.base import Record
from kerneltui.records.candidate import Candidate
from kerneltui.records.errors import InputError
from kerneltui.records.hardware import Device, TargetName
from kerneltui.records.problem import Problem
from kerneltui.text import read_source

SIMILAR = 0.34  # the share of their operations that two problems must have in common
_NOT_OPERATIONS = {"__init__", "super", "Parameter", "ones", "zeros", "randn", "empty", "half", "to", "Sequential"}
_SYNONYMS = {"linear": "matmul", "mm": "matmul", "bmm": "matmul", "rmsnorm": "layernorm", "logsoftmax": "softmax"}


class EntryFacts(Record):
    """An entry.toml."""

    title: str
    category: str = ""
    rationale: str = ""
    parent: str | None = None
    author: str = "model-written"
    speedup: float | None = None  # where it was found; it only decides which entries are tried first
    device: str = ""
    ranges: dict[str, tuple[int, int]] = {}  # these three say what it was found for
    backward: bool = False
    frozen: bool = False
    triton: bool = False  # as its source says

    @property
    def task(self) -> KernelTask:
        return KernelTask(self.ranges, self.backward, self.frozen, self.triton)


class BankKernel(Record):
    name: str
    facts: EntryFacts
    candidate: Candidate


class ProblemBank(Record):
    """The entries of one problem on one target, and why any others were left out."""

    entries: dict[str, BankKernel] = {}
    skipped: tuple[str, ...] = ()

    def ancestors(self, name: str) -> list[str]:
        """Nearest first. A missing parent or a loop ends the line."""
        line = [name]
        while (parent := self.entries[line[-1]].facts.parent) in self.entries and parent not in line:
            line.append(str(parent))
        return line[1:]

    def where(self, fits: Callable[[KernelTask], bool]) -> "ProblemBank":
        return ProblemBank({name: e for name, e in self.entries.items() if fits(e.facts.task)}, self.skipped)

    def offered_for(self, asked: KernelTask) -> "ProblemBank":
        return self.where(lambda task: task.serves(asked))

    def by_task(self) -> list[tuple[KernelTask, "ProblemBank"]]:
        """The plain task first."""
        tasks = {entry.facts.task.words: entry.facts.task for entry in self.entries.values()}
        return [(task, self.where(partial(operator.eq, task))) for _, task in sorted(tasks.items())]

    def usable_on(self, device: Device, keep_pruned: bool = False) -> "ProblemBank":
        """Without the entries that need another GPU or that the operator pruned. Those below one move up."""
        pruned = {} if keep_pruned else pruned_kernels()
        reasons = {
            name: _misfit(entry, device) or pruned.get(source_digest(entry.candidate))
            for name, entry in self.entries.items()
        }
        kept = {}
        for name, entry in self.entries.items():
            if not reasons[name]:
                parent = next((above for above in self.ancestors(name) if not reasons[above]), None)
                kept[name] = BankKernel(name, msgspec.structs.replace(entry.facts, parent=parent), entry.candidate)
        return ProblemBank(kept, (*self.skipped, *(f"{name}: {why}" for name, why in reasons.items() if why)))

    def favourites(self, count: int) -> list[BankKernel]:
        """The likeliest to be fastest. Speedups compare only within a task, so the most particular task comes first."""
        groups = sorted(self.by_task(), key=lambda group: (not group[0].ranges, not group[0].frozen))
        return [entry for _, bank in groups for entry in bank._favourites(count)][:count]

    def _favourites(self, count: int) -> list[BankKernel]:
        """The best on record in turn with the ends of the longest lines without one."""
        parents = {entry.facts.parent for entry in self.entries.values()}
        known = sorted((e for e in self.entries.values() if e.facts.speedup), key=lambda e: -(e.facts.speedup or 0))
        ends = [e for e in self.entries.values() if not e.facts.speedup and e.name not in parents]
        ends.sort(key=lambda entry: -len(self.ancestors(entry.name)))
        return [entry for place in range(count) for entry in known[place : place + 1] + ends[place : place + 1]][:count]


def _misfit(entry: BankKernel, device: Device) -> str | None:
    try:
        return misfit(entry.candidate.kernel, device)
    except InputError as error:
        return str(error)


def user_bank() -> Path:
    return paths.home() / "bank"


def problem_folders() -> Iterator[Path]:
    for root in (paths.shipped("problems"), user_bank()):
        yield from sorted(path.parent for path in root.glob("*/problem.py"))


def read_folders(folders: list[Path], target: TargetName) -> ProblemBank:
    entries, skipped = {}, []
    for facts_path in (path for folder in folders for path in sorted(folder.glob(f"{target}/*/entry.toml"))):
        name = facts_path.parent.name
        try:
            facts = msgspec.convert(tomllib.loads(read_source(facts_path)), EntryFacts)
            candidate = load_candidate(facts_path.parent, target)
            entries[name] = BankKernel(name, msgspec.structs.replace(facts, triton=candidate.in_triton), candidate)
        except (OSError, ValueError, RecursionError, msgspec.ValidationError, InputError) as error:
            skipped.append(f"{name}: {error}")
    return ProblemBank(entries, tuple(skipped))


def folders_of(problem: Problem) -> list[Path]:
    """Those of the shipped workloads' blocks, of the shipped problems, and of the user's bank."""
    blocks = sorted(path.parent for path in paths.shipped("workloads").glob("*/*/problem.py"))
    return holding(problem, [*blocks, *problem_folders()])


def holding(problem: Problem, folders: Iterable[Path]) -> list[Path]:
    """A problem is known by its code, whatever its file is called. A block is known by its inputs and structure."""
    if block := block_of(problem):
        return [folder for folder in folders if (other := block_in(folder)) and block.same_as(other)]
    code = _code(problem.source)
    return [folder for folder in folders if _code(_source(folder)) == code]


def read_bank(problem: Problem, target: TargetName) -> ProblemBank:
    """For every task. A search takes those `offered_for` its own."""
    return read_folders(folders_of(problem), target)


def similar_entries(
    problem: Problem, asked: KernelTask, device: Device, count: int = 2
) -> list[tuple[str, BankKernel]]:
    """The best entry of each problem that shares most operations with this one, under a name that gives its task.

    These are examples to read. So for a backward pass a forward kernel will do, and this problem's own comes first.
    """
    own, wanted = folders_of(problem), _operations(problem.source)
    scores = {}
    for folder in problem_folders():
        if folder not in own and (theirs := _operations(_source(folder))):
            scores[folder] = len(wanted & theirs) / len(wanted | theirs)

    def example(name: str, folders: list[Path], passes: tuple[bool, ...]) -> list[tuple[str, BankKernel]]:
        bank = read_folders(folders, device.target).usable_on(device)
        for backward in passes:
            for entry in bank.offered_for(msgspec.structs.replace(asked, backward=backward)).favourites(1):
                words = [entry.facts.task.words, "forward only" * (asked.backward and not backward)]
                return [(f"{name} ({said})" if (said := ", ".join(filter(None, words))) else name, entry)]
        return []

    found = example(problem.name, own, (False,)) if asked.backward else []
    for folder in sorted(scores, key=lambda folder: -scores[folder]):
        if scores[folder] >= SIMILAR and len(found) < count:
            found += example(folder.name, [folder], (True, False) if asked.backward else (False,))
    return found


def _source(folder: Path) -> str:
    """Empty if it cannot be read, so that one bad folder stops no search."""
    try:
        return read_source(folder / "problem.py")
    except InputError:
        return ""


def _parse(source: str) -> ast.AST:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Constant(source)


def _code(source: str) -> str:
    return ast.dump(_parse(source))


def _operations(source: str) -> set[str]:
    """The PyTorch functions and layers that a problem's classes call."""
    found = set()
    for node in (n for top in ast.walk(_parse(source)) if isinstance(top, ast.ClassDef) for n in ast.walk(top)):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
            found.add("matmul")
        elif isinstance(node, ast.Call) and isinstance(call := node.func, ast.Attribute):
            name = call.attr.lower().replace("_", "")
            if call.attr not in _NOT_OPERATIONS and ast.unparse(call.value) not in ("self", "BLOCK"):
                found.add(_SYNONYMS.get(name, name))
    return found
