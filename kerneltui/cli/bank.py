"""kerneltui bank"""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kerneltui.cli.common import options
from kerneltui.cli.common.text import line, of_strongest, print_table

if TYPE_CHECKING:
    from kerneltui.control.rejudge_bank import JudgedEntry
    from kerneltui.hardware.targets import AskedTarget
    from kerneltui.records.verdict import Verdict


@click.group("bank")
def command() -> None:
    """Add kernels to the bank, or judge its best again."""


@command.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True, shell_complete=options.complete_session)
@click.option(
    "--to",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder of problems or blocks. [default: your bank]",
)
@click.option("--branch", "ends", multiple=True, metavar="ID", help="The line that ends here. [default: the best]")
@click.option(
    "--sides", type=options.ANY_COUNT, default=3, show_default=True, metavar="N", help="Side branches to add."
)
def add(names: tuple[str, ...], to: Path | None, ends: tuple[str, ...], sides: int) -> None:
    """Add a session's winning line and its instructive side branches.

    A suite's name stands for those of its sessions that have a correct kernel.
    """
    import asyncio

    from kerneltui.bank.add import add_to_bank
    from kerneltui.records.errors import InputError
    from kerneltui.store.catalog import find_session, find_suite
    from kerneltui.store.file import SessionFile
    from kerneltui.store.suites import read_suite, session_path

    def sessions_of(name: str) -> list[Path]:
        if ends or not (path := find_suite(name)):
            return [find_session(name)]
        suite = asyncio.run(read_suite(path))
        if not (found := [session_path(path, suite.members[key]) for key, one in suite.sessions.items() if one.best]):
            raise InputError(f"{path.stem} has no correct branch to add")
        return found

    async def add_from(path: Path) -> list[Path]:
        async with await SessionFile.open(path, writable=False) as file:
            return await add_to_bank(file, await file.load(), to, sides, ends)

    for path in [path for name in names for path in sessions_of(name)]:
        try:
            added = asyncio.run(add_from(path))
        except OSError as error:
            raise InputError(f"cannot write {error.filename}: {error.strerror}") from None
        click.echo("\n".join(f"added {entry}" for entry in added) or f"the bank already has the kernels of {path.stem}")


@command.command()
@click.argument("problems", metavar="[PROBLEM]...", nargs=-1, shell_complete=options.complete_problem)
@click.option("--target", type=options.TARGET, default="auto", help="Where kernels run.")
@options.named_seed_option
@click.option("--top", type=options.COUNT, default=2, show_default=True, metavar="N", help="Entries to try a problem.")
@click.option("--all", "every", is_flag=True, help="Judge every entry, and print a row for each.")
@click.option("--compile/--no-compile", "compiled", default=True, help="Time PyTorch's other forms, which is slow.")
@click.option("--wait", type=options.COUNT, metavar="SECONDS", help="For those, a problem. [default: no limit]")
@click.option("--json", "as_json", is_flag=True, help="Print one object a line.")
def judge(
    problems: tuple[str, ...],
    target: "AskedTarget",
    seeds: tuple[Path, ...],
    top: int,
    every: bool,
    compiled: bool,
    wait: int | None,
    as_json: bool,
) -> None:
    """Judge the bank's best kernels again on this device, and print the table.

    Each is judged as it was found: over its ranges, with the backward pass, or with frozen weights. A --seed is
    judged beside each, so that you see whether to switch.
    """
    import asyncio

    from kerneltui.control.own_kernels import own_kernels
    from kerneltui.control.rejudge_bank import fastest, judge_bank
    from kerneltui.hardware.targets import choose_target
    from kerneltui.problem.source import load_problem, shipped_problems

    def note(text: str) -> None:
        click.echo(text, err=True)

    chosen, why = choose_target(target)
    note(f"target {chosen}: {why}")
    loaded = [load_problem(name, confirm=options.confirm_url) for name in problems or shipped_problems()]
    own = own_kernels(seeds, dict.fromkeys(one.problem.name for one in loaded), chosen)
    groups = asyncio.run(judge_bank(loaded, chosen, None if every else top, wait if compiled else 0, note, own))
    rows = [
        (result, next((one.verdict for one in fastest(group, yours=True) if one.verdict.speedup), None))
        for group in filter(None, groups)
        for result in (group if every else [*fastest(group), *(one for one in group if one.yours)])
    ]
    results = [result for result, _ in rows]
    if as_json:
        for result, yours in rows:
            speedup = result.verdict.speedup
            click.echo(
                json.dumps(result.as_json() | {"speedup_seed": speedup and yours and speedup / (yours.speedup or 1)})
            )
    elif results:
        device = results[0].baseline.device
        click.echo(f"{device.name}, {device.software}")
        header = ["problem", "entry", "ms", "error", "of the strongest", "of eager", "of the limit"]
        table = [_row(result) + [_over_yours(result, yours)] * bool(own) for result, yours in rows]
        print_table(header + ["over yours"] * bool(own), table)
        for failed in (result for result in results if not result.verdict.speedup):
            click.echo(f"\n{line(f'{failed.problem} {failed.entry}')}: {line(failed.verdict.reason, 2000)}")
    fit = {(one.problem, one.entry) for one in results if one.yours and one.verdict.speedup}  # for one task or more
    passed = all(one.verdict.speedup or (one.yours and (one.problem, one.entry) in fit) for one in results)
    sys.exit(0 if results and None not in groups and passed else 1)


def _over_yours(result: "JudgedEntry", yours: "Verdict | None") -> str:
    from kerneltui.policy.workbench import switch_words

    return switch_words(result.verdict, yours) if yours and result.verdict.speedup and not result.yours else "-"


def _row(result: "JudgedEntry") -> list[str]:
    verdict, words = result.verdict, result.task.words
    names = [f"{result.problem} ({words})" if words else result.problem, "yours: " * result.yours + result.entry]
    if not verdict.speedup or not verdict.timing:
        return [*names, verdict.outcome, "-", "-", "-", "-"]
    shares = (f"{share:.0%}" if share else "-" for share in (verdict.speedup, verdict.limit_share))
    error = "-" if verdict.error is None else f"{verdict.error:.1e}"
    time = f"{verdict.timing.time_ms:.4g}" + " (disturbed)" * bool(verdict.timing.disturbed)
    return [*names, time, error, of_strongest(verdict.timing, result.strongest), *shares]
