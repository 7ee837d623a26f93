"""The blocks' recorded tensors, which stay on this machine and are made again when they are missing."""

import shutil
import tempfile
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path, PurePosixPath

from kerneltui import paths
from kerneltui.hardware.targets import TARGETS
from kerneltui.judge.placement import choose_cards
from kerneltui.problem.source import companions, parse_source
from kerneltui.records.errors import InputError
from kerneltui.records.hardware import TargetName
from kerneltui.records.problem import Problem
from kerneltui.records.suite import Suite
from kerneltui.sandbox.scratch import ScratchFolder
from kerneltui.settings.local_state import is_own, keep_local_state, load_local_state
from kerneltui.store.lock import engine_alive, engine_lock
from kerneltui.text import read_source
from kerneltui.workload.blocks import Profile
from kerneltui.workload.profile import profile
from kerneltui.workload.source import Workload

NOT_ON_RAY = "a workload and its recorded tensors stay on this machine, so --ray does not apply"


def recorded_folder(suite_id: str) -> Path:
    return paths.home() / "recorded" / suite_id


def _root() -> Path:
    paths.home().mkdir(0o700, parents=True, exist_ok=True)
    (root := recorded_folder("")).mkdir(0o700, exist_ok=True)
    return root


@contextmanager
def claimed(suite_id: str) -> Iterator[None]:
    """Hold a folder until its suite exists, and delete those of suites that were killed before they did."""
    with engine_lock((root := _root()) / suite_id):
        for folder in root.glob("[0-9a-f]" * len(suite_id)):
            if not engine_alive(folder) and not is_own(folder.name):
                shutil.rmtree(folder, ignore_errors=True)
        yield


def stored(workload: Workload) -> Problem:
    """The workload as a suite carries it: its code, and the names of the data files beside it."""
    source = read_source(workload.path)
    return Problem(workload.name, source, *companions(parse_source(source, workload.path.name), workload.path.parent))


@contextmanager
def workload_of(suite: Suite) -> Iterator[Workload]:
    """The user's file while it is as the suite has it, since it may find things by its place. Else the suite's copy."""
    kept = suite.workload
    assert kept
    data_dir, name = load_local_state(suite.id).data_dir, f"{kept.name}.py"
    if data_dir and _unchanged(original := Workload(kept.name, Path(data_dir, name)), kept):
        yield original
        return
    for part in map(PurePosixPath, (name, *kept.files, *kept.needs)):
        if part.is_absolute() or ".." in part.parts:
            raise InputError(f"the suite's workload names a file outside its folder: {part}")
    if lacking := [need for need in kept.needs if not (data_dir and Path(data_dir, need).exists())]:
        raise InputError(f"the workload needs {', '.join(lacking)}. Name the folder that holds that with --data")
    with ScratchFolder("suite") as folder:
        for file, text in (kept.files | {name: kept.source}).items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(text, encoding="utf-8")
        for need in kept.needs:
            if not (link := folder / need).exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(Path(data_dir, need))
        yield Workload(kept.name, folder / name)


def _unchanged(workload: Workload, kept: Problem) -> bool:
    with suppress(InputError):
        now = stored(workload)
        return (now.source, now.files) == (kept.source, kept.files) and set(kept.needs) <= set(now.needs)
    return False


@asynccontextmanager
async def profiled(
    workload: Workload,
    suite_id: str,
    target: TargetName,
    gpus: Collection[int],
    only: Sequence[str],
    classes: Sequence[str] = (),
) -> AsyncIterator[tuple[Profile, Path]]:
    """A profile in a draft folder. What `keep` has not taken from there is deleted."""
    (home := _root() / suite_id).mkdir(0o700, exist_ok=True)
    for stale in home.glob(".draft-*"):  # of a profile that was killed
        shutil.rmtree(stale, ignore_errors=True)
    card = choose_cards(tuple(gpus))[0] if TARGETS[target].uses_card else None
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=home) as draft:
        yield await profile(workload, Path(draft), target, card, only, classes), Path(draft)


def keep(draft: Path, suite_id: str, block: str) -> Path:
    """A block's folder appears whole or not at all."""
    shutil.rmtree(folder := recorded_folder(suite_id) / block, ignore_errors=True)
    return (draft / block).rename(folder)


def missing_tensors(suite: Suite) -> list[str]:
    """The members whose recorded files are not on this machine."""
    home, sessions = recorded_folder(suite.id), suite.sessions if suite.workload else {}
    return [name for name, one in sessions.items() if not all((home / name / n).exists() for n in one.problem.needs)]


async def restore_tensors(suite: Suite, gpus: Collection[int]) -> None:
    """Run the workload if any are missing, and tell the sessions where theirs are."""
    if missing := missing_tensors(suite):
        classes = [suite.members[name].class_name for name in missing]
        with workload_of(suite) as workload:
            async with profiled(workload, suite.id, suite.config.target, gpus, missing, classes) as (found, draft):
                blocks = {block.name: block for block in found.blocks}
                for name in missing:
                    if not (block := blocks.get(name)) or not block.problem:
                        why = block.reason if block else "it does not run that block"
                        raise InputError(f"the workload does not give the tensors of {name} on this machine: {why}")
                    keep(draft, suite.id, name)
    for name, session in suite.sessions.items() if suite.workload else ():
        keep_local_state(session.id, data_dir=str(recorded_folder(suite.id) / name))
