"""`kerneltui new`: a starter problem, or a starter candidate for a problem."""

import os
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import click

from kerneltui.cli.common.options import TARGET, complete_problem, confirm_url, range_option
from kerneltui.records.errors import InputError
from kerneltui.records.hardware import LanguageName

if TYPE_CHECKING:
    from kerneltui.hardware.targets import AskedTarget


@click.command("new")
@click.argument("path", type=click.Path(path_type=Path))
@click.option("--for", "problem", metavar="PROBLEM", shell_complete=complete_problem, help="Write a candidate for it.")
@click.option("--target", type=TARGET, default="auto", help="The candidate's target.")
@click.option("--language", type=click.Choice(get_args(LanguageName)), help="The candidate's. [default: the target's]")
@click.option("--set", "sets", multiple=True, metavar="NAME=VALUE", help="Override a size of the problem.")
@range_option
@click.option("--backward", is_flag=True, help="For training: a candidate gets an autograd.Function.")
def command(
    path: Path,
    problem: str | None,
    target: "AskedTarget",
    language: LanguageName | None,
    sets: tuple[str, ...],
    ranges: tuple[str, ...],
    backward: bool,
) -> None:
    """Write a starter problem, or a starter candidate for one.

    A problem goes to PATH if that ends in .py, else to PATH/problem.py. A candidate is the folder PATH; its problem
    runs once, to learn the shapes of its inputs, weights and outputs. Nothing is overwritten.
    """
    if problem is not None:
        _new_candidate(path.expanduser(), problem, target, language, sets, ranges, backward)
    elif sets or language or target != "auto":
        raise InputError("--language, --target and --set describe a candidate, so they need --for PROBLEM")
    else:
        _new_problem(path.expanduser(), ranges, backward)


def _new_problem(path: Path, ranges: tuple[str, ...], backward: bool) -> None:
    from kerneltui.cli.starters import problem_starter

    file = path if path.suffix == ".py" else path / "problem.py"
    _write({file: problem_starter(ranges)})
    flag = " --backward" * backward
    click.echo(f"Wrote {file}. Put your operation and its sizes in it, then:")
    click.echo(f"  kerneltui run {_word(path)}{flag} --model MODEL")
    click.echo(f"  kerneltui new my_kernel --for {_word(path)}{flag}    # or begin with a kernel of your own")


def _new_candidate(
    folder: Path,
    spec: str,
    asked: "AskedTarget",
    language: LanguageName | None,
    sets: tuple[str, ...],
    ranges: tuple[str, ...],
    backward: bool,
) -> None:
    import asyncio

    from kerneltui.build.candidate import MODEL_FILE
    from kerneltui.build.languages import LANGUAGES, language_named
    from kerneltui.build.languages.choice import choose_target_for
    from kerneltui.cli.starters import candidate_starter
    from kerneltui.hardware.targets import TARGETS, choose_target
    from kerneltui.judge.interface import JudgeSpec
    from kerneltui.judge.placement import open_pool
    from kerneltui.problem.source import load_problem
    from kerneltui.records.problem import Baseline

    if folder.suffix in (".py", *(Path(one.kernel_file).suffix for one in LANGUAGES)):
        raise InputError(f"a candidate is a folder of two files, so give a folder, such as {folder.with_suffix('')}")
    needs_card = asked != "auto" and TARGETS[asked].uses_card  # its starter can be written without one
    here = choose_target("auto" if needs_card else asked)[0]
    target = choose_target_for(language, asked, elsewhere=True)[0] if language else here if asked == "auto" else asked
    _refuse_existing(folder / name for name in (language_named(language, target).kernel_file, MODEL_FILE))
    problem, data_dir = load_problem(spec, sets, confirm=confirm_url, ranges=ranges)

    async def measure() -> Baseline:
        pool = open_pool(JudgeSpec(problem, here, data_dir=data_dir, backward=backward))
        try:
            return await pool.start()
        finally:
            await pool.close()

    click.echo(f"Running {problem.name} once to learn its shapes…", err=True)
    files = candidate_starter(problem.name, asyncio.run(measure()), target, backward, language)
    _write({folder / name: text for name, text in files.items()})
    flags = "".join(f" --set {shlex.quote(size)}" for size in sets)
    flags += "".join(f" --range {shlex.quote(span)}" for span in ranges) + " --backward" * backward
    flags += "" if asked == "auto" else f" --target {asked}"
    click.echo(f"Wrote {' and '.join(str(folder / name) for name in files)}. Fill in their TODOs, then:")
    click.echo(f"  kerneltui eval {_word(spec)} {_word(folder)}{flags}")
    click.echo(f"  kerneltui run {_word(spec)} --seed {_word(folder)}{flags} --model MODEL")


def _word(value: object) -> str:
    return shlex.quote(str(value))


def _refuse_existing(files: Iterable[Path]) -> None:
    for file in files:
        if os.path.lexists(file):
            raise InputError(f"{file} exists already. Choose another path, or remove it first")


def _write(files: Mapping[Path, str]) -> None:
    _refuse_existing(files)
    for file, text in files.items():
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("x", encoding="utf-8") as out:
                out.write(text)
        except (FileExistsError, NotADirectoryError):
            raise InputError(f"cannot write {file}: a file stands where its folder should be") from None
        except OSError as error:
            raise InputError(f"cannot write {file}: {error.strerror}") from None
