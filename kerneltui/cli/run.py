"""kerneltui run"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kerneltui.cli.common import options
from kerneltui.cli.common.screen import watch

if TYPE_CHECKING:
    from kerneltui.search.options import EngineOptions


@click.command("run")
@click.argument("problem", required=False, shell_complete=options.complete_problem)
@click.option("--name", default="", metavar="NAME", help="Of the session. [default: the problem's]")
@options.problem_options
@options.language_option
@options.model_options
@click.option("--seed", "seeds", multiple=True, type=Path, metavar="CANDIDATE", help="Start from your own kernel.")
@click.option("--from", "origin", metavar="NAME[:ID]", help="Take a session's problem, and its best or that branch.")
@click.option("--fresh/--no-fresh", default=None, help="Start from nothing, without the bank.")
@click.option("--hint", "hints", multiple=True, metavar="TEXT", help="An idea for round 0, word for word.")
@options.search_options
@options.engine_options
def command(**flags: Any) -> None:
    """Start a search and watch it.

    PROBLEM is a shipped name, a path or an https URL. With no model, ideas and branches come from the bank, and a
    --seed is judged, tuned and profiled. It then waits for your next kernel, unless it is headless.
    """
    from kerneltui.cli.common.new_search import created, engine_options, new_search
    from kerneltui.cli.common.trust import require_trust
    from kerneltui.cli.doctor.quick import warn_or_fail
    from kerneltui.control.create import create_session

    if not flags["problem"] and not flags["origin"]:
        raise click.UsageError("name a PROBLEM. `kerneltui problems` lists the shipped ones")
    new, engine = new_search(flags), engine_options(flags)
    if new.origin and not flags["trust"]:
        require_trust(new.origin, models=False)
    path = created(lambda new: create_session(new, options.confirm_url, warn_or_fail), new)
    _start(path, engine, flags["detach"], flags["as_json"])


def _start(path: Path, engine: "EngineOptions", detach: bool, as_json: bool) -> None:
    import asyncio

    from kerneltui.control.create import discard_if_unmeasured
    from kerneltui.control.detach import start_engine
    from kerneltui.records.errors import KerneltuiError

    if engine.headless:
        from kerneltui.cli.common.progress import run_here

        if status := run_here([path], engine, as_json):
            asyncio.run(discard_if_unmeasured(path))
        sys.exit(status)
    click.echo(f"{path.stem}: loading the problem and timing PyTorch…", err=True)
    try:
        asyncio.run(start_engine(path, engine, until_measured=True))
    except KerneltuiError:
        asyncio.run(discard_if_unmeasured(path))
        raise
    except KeyboardInterrupt:
        click.echo(f"\nThe search goes on. To end it: kerneltui steer {path.stem} stop", err=True)
        return
    if detach:
        from kerneltui.cli.common.progress import report_detached

        report_detached(path, as_json)
    else:
        watch(path)
