"""`eval --watch`: judges again what is saved."""

import time
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, NoReturn

import click

from kerneltui.build.candidate import MODEL_FILE, load_candidate
from kerneltui.build.languages import LANGUAGES
from kerneltui.cli.common.eval_judge import EvalJudge
from kerneltui.cli.common.saves import Saves
from kerneltui.judge.interface import JudgeSpec
from kerneltui.problem.source import find_problem
from kerneltui.records.errors import KerneltuiError
from kerneltui.search.journal import first_of

_PROBLEM = "\0"  # its group of files, by a name that no candidate has


def saves_of(problem: str, candidates: Sequence[str]) -> Saves:
    own = [] if "://" in problem else [find_problem(problem)]
    return Saves({_PROBLEM: own} | {name: _files_of(Path(name).expanduser()) for name in candidates})


def _files_of(candidate: Path) -> list[Path]:
    names = [MODEL_FILE, *(language.kernel_file for language in LANGUAGES)]
    if candidate.is_dir():
        return [candidate / name for name in names]
    return [candidate.parent / name for name in names] if candidate.name in names else [candidate]


async def until_interrupted(work: Coroutine[Any, Any, None]) -> None:
    from kerneltui.control.engine_process import on_signals

    await first_of(work, on_signals().wait())


async def keep_judging(bench: EvalJudge, saves: Saves, read_spec: Callable[[], JudgeSpec]) -> NoReturn:
    """What cannot be read or run is reported, and waits for its next save."""
    own = next(iter(saves.groups[_PROBLEM]), None)
    candidates = [name for name in saves.groups if name != _PROBLEM]
    while True:
        if own and (problem := bench.spec and bench.spec.problem):
            saves.follow(_PROBLEM, [own, *(own.parent / name for name in (*problem.files, *problem.needs))])
        click.echo("Watching for a save. Ctrl-C ends it.", err=True)
        changed = await saves.next()
        names = candidates if _PROBLEM in changed or not bench.spec else changed
        saved = ["the problem" if name == _PROBLEM else name for name in changed]
        click.echo(f"\n{time.strftime('%H:%M:%S')} saved: {', '.join(saved)}", err=True)
        try:
            if _PROBLEM in changed or not bench.spec:
                await bench.close()
                await bench.open(read_spec())
        except KerneltuiError as error:
            bench.cannot_judge(names, str(error))
            continue
        assert bench.spec
        for name in names:
            bench.verdicts.pop(name, None)
            try:
                await bench.judge([(name, load_candidate(Path(name), bench.spec.target))])
            except KerneltuiError as error:
                bench.cannot_judge([name], str(error))
