"""Writes a session's winning line, and its instructive side branches, into a bank folder."""

import asyncio
import hashlib
import json
import math
import re
import shutil
import tempfile
from collections.abc import Sequence, Set
from pathlib import Path

import msgspec

from kerneltui.bank.blocks import DESCRIPTION_FILE, description_of
from kerneltui.bank.entries import BankKernel, EntryFacts, folders_of, holding, read_folders, user_bank
from kerneltui.bank.pruned import pruned_kernels, source_digest
from kerneltui.bank.task import KernelTask, task_of
from kerneltui.build.candidate import save_candidate
from kerneltui.build.directives import bake, parse_directives, without_tuning
from kerneltui.hardware.targets import TARGETS
from kerneltui.policy.history import best_of
from kerneltui.records.candidate import Candidate, is_triton
from kerneltui.records.errors import InputError
from kerneltui.records.problem import Problem
from kerneltui.records.session import Branch, Session
from kerneltui.store.file import SessionFile

# Instructions that older cards lack, for kernels whose writer did not say so. The first match decides.
_NEEDS = (
    (re.compile(r"tcgen05\."), "{arch}a"),
    (re.compile(r"wgmma\.|setmaxnreg\."), "sm_90a"),
    (
        re.compile(r"__cluster_dims__|this_cluster|cp\.async\.bulk|cuTensorMap|shared::cluster|ClusterDim|stmatrix"),
        "sm_90",
    ),
)
_JOINING_WORDS = {"a", "an", "and", "as", "by", "for", "from", "in", "of", "on", "over", "per", "the", "to", "with"}


def line_of(session: Session, branch_id: str) -> list[Branch]:
    """One correct branch for each idea on the way: its mended and tuned form. Outdated ones are left out."""
    steps = (b for b in session.lineage(branch_id) if b.speedup and b.source and not b.outdated)
    return list({branch.idea: branch for branch in steps}.values())


def side_branches(session: Session, line: list[Branch], count: int) -> list[Branch]:
    """Roads not taken from the line: the fastest, with other categories and structures first."""
    on_line = {branch.idea for branch in line}
    forks = [
        best
        for idea in session.ideas.values()
        if idea.id not in on_line and (not idea.parent or session.branches[idea.parent].idea in on_line)
        if (best := best_of(session, idea)) and not (best.pruned or best.same_as or best.outdated)
    ]
    forks.sort(key=lambda branch: -(branch.speedup or 0.0))
    kinds = [(branch.family, session.ideas[branch.idea].category) for branch in forks]
    order = sorted(range(len(forks)), key=lambda place: kinds[place] in kinds[:place])
    return [forks[place] for place in order[:count]]


async def add_to_bank(
    file: SessionFile, session: Session, root: Path | None = None, sides: int = 0, ends: Sequence[str] = ()
) -> list[Path]:
    """Add the lines that end in `ends`, or in the best. Returns the entries that it wrote.

    No kernel is added twice for a task, not even with other tuned values. Faster ones replace those of its entry.
    """
    if not (ends := ends or ([session.best] if session.best else [])):
        raise InputError(f"{file.name} has no correct branch to add")
    for end in ends:
        if not (branch := session.branches.get(end)) or not branch.speedup:
            raise InputError(f"{file.name} has no correct branch {end}")
        if branch.pruned:
            raise InputError(f"{end} of {file.name} is pruned, so it cannot join the bank")
        if branch.outdated:
            raise InputError(f"{end} of {file.name} passed only older checks. First: kerneltui rejudge {file.name}")
    lines = [line_of(session, end) for end in ends]
    chosen = [branch for line in lines for branch in line] + side_branches(session, lines[0], sides)
    target, folder = session.config.target, _folder(session.problem, root)
    bank = read_folders([folder] if root else folders_of(session.problem), target)
    task = task_of(session.problem, session.config)
    known = [entry for entry in bank.entries.values() if _as(task, entry.candidate) == entry.facts.task]
    pruned = await asyncio.to_thread(pruned_kernels)
    names: dict[str, str] = {}  # by idea
    added = []
    for branch in chosen:
        assert branch.source
        stored = await file.candidate(branch.source)
        candidate = Candidate(stored.model, _labelled(bake(stored.kernel, stored.tune), session))
        if not (candidate.kernel or candidate.in_triton):  # a load_inline file is no bank entry
            continue
        above = [names[b.idea] for b in session.lineage(branch.id) if b.idea in names and b.idea != branch.idea]
        facts = _facts(session, task, branch, above[-1] if above else None)
        name = _name(facts.title, candidate, task)
        if (entry := _merged(BankKernel(name, facts, candidate), known, pruned.keys())) not in known:
            known = [*(other for other in known if other.name != entry.name), entry]
            added.append(folder / target / entry.name)
            _write(added[-1], session, entry.candidate, entry.facts)
        names[branch.idea] = entry.name
    return list(dict.fromkeys(added))


def _merged(new: BankKernel, known: Sequence[BankKernel], pruned: Set[str]) -> BankKernel:
    """The entry that stands for a kernel: itself, or one that differs at most in tuned values, with the faster ones."""
    digest, code = source_digest(new.candidate), _untuned_digest(new.candidate)
    twins = {source_digest(entry.candidate): entry for entry in known if _untuned_digest(entry.candidate) == code}
    if digest in twins:
        return twins[digest]
    offered = (entry for key, entry in twins.items() if key not in pruned)
    if not (twin := max(offered, key=lambda entry: entry.facts.speedup or 0.0, default=None)):
        return new
    if twin.facts.device == new.facts.device and (new.facts.speedup or 0.0) > (twin.facts.speedup or math.inf):
        return BankKernel(twin.name, msgspec.structs.replace(twin.facts, speedup=new.facts.speedup), new.candidate)
    return twin


def _untuned_digest(candidate: Candidate) -> str:
    return source_digest(Candidate(candidate.model, without_tuning(candidate.kernel)))


def _as(task: KernelTask, candidate: Candidate) -> KernelTask:
    """A line may change its language on the way."""
    return msgspec.structs.replace(task, triton=candidate.in_triton)


def _folder(problem: Problem, root: Path | None) -> Path:
    """Two problems of one name get a folder each in the user's bank, and two blocks do so anywhere."""
    banks, description = root or user_bank(), description_of(problem)
    name = re.sub(r"[^\w.+-]", "_", problem.name).lstrip(".") or "problem"
    if description and (known := holding(problem, sorted(banks.glob("*/")))):  # its name may be another now
        return known[0]
    if (root and not description) or not (banks / name / "problem.py").exists() or holding(problem, [banks / name]):
        return banks / name
    return banks / f"{name}-{hashlib.sha256((problem.source + description).encode()).hexdigest()[:6]}"


def _name(title: str, candidate: Candidate, task: KernelTask) -> str:
    """The title's first words. One kernel can be an entry for several tasks, so its digest covers the task."""
    words = re.findall(r"[a-z0-9]+", re.split(r"[,:;(]\s", title.lower())[0])[:4]
    while words and words[-1] in _JOINING_WORDS:
        words.pop()
    digest = hashlib.sha256((source_digest(candidate) + task.words).encode()).hexdigest()
    return f"{'_'.join(words)[:40] or 'entry'}_{digest[:4]}"


def _facts(session: Session, task: KernelTask, branch: Branch, parent: str | None) -> EntryFacts:
    idea = session.ideas[branch.idea]
    assert session.baseline and branch.speedup
    author = "operator" if branch.model == "operator" else "model-written"
    speedup, device = round(branch.speedup, 3), session.baseline.device.name
    return EntryFacts(
        title=idea.title,
        category=idea.category,
        rationale=idea.rationale,
        parent=parent,
        author=author,
        speedup=speedup,
        device=device,
        ranges=task.ranges,
        backward=task.backward,
        frozen=task.frozen,
    )


def _write(path: Path, session: Session, candidate: Candidate, facts: EntryFacts) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not (problem_file := path.parents[1] / "problem.py").exists():
        if description := description_of(session.problem):
            problem_file.with_name(DESCRIPTION_FILE).write_text(description, encoding="utf-8")
        problem_file.write_text(session.problem.source, encoding="utf-8")
    draft = Path(tempfile.mkdtemp(prefix=".", dir=path.parents[1]))
    try:
        save_candidate(candidate, draft / path.name, session.config.target)
        fields = {key: value for key, value in msgspec.structs.asdict(facts).items() if value}
        lines = (f"{key} = {_toml(value)}\n" for key, value in fields.items())
        (draft / path.name / "entry.toml").write_text("".join(lines).replace("\x7f", ""), encoding="utf-8")
        if path.exists():  # it takes other tuned values
            for written in (draft / path.name).iterdir():
                written.replace(path / written.name)
        else:
            (draft / path.name).rename(path)
    finally:
        shutil.rmtree(draft)


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_toml(key)} = {_toml(item)}' for key, item in value.items())} }}"
    return json.dumps(value, ensure_ascii=False)


def _labelled(kernel: str, session: Session) -> str:
    """The kernel with an `// arch:` line, if it needs one and has none."""
    on_card = TARGETS[session.config.target].uses_card
    if not on_card or not session.baseline or not kernel or is_triton(kernel) or parse_directives(kernel).arch:
        return kernel
    code = re.sub(r"//.*", "", kernel)
    if "__CUDA_ARCH__" in code:  # it chooses by itself
        return kernel
    needs = next((arch for pattern, arch in _NEEDS if pattern.search(code)), None)
    return f"// arch: {needs.format(arch=session.baseline.device.arch)}\n{kernel}" if needs else kernel
