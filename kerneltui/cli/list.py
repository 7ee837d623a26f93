"""kerneltui list"""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from kerneltui.records.session import Session


@click.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print an array of objects.")
def command(as_json: bool) -> None:
    """List your suites, your sessions and the shipped ones.

    A suite stands for its sessions, which `show` lists. The JSON has them all.
    """
    import asyncio

    from kerneltui.cli.common.suite_summary import list_row, suite_json
    from kerneltui.cli.common.summary import read_session, summary_json
    from kerneltui.cli.common.text import print_table
    from kerneltui.records.errors import KerneltuiError
    from kerneltui.store import catalog
    from kerneltui.store.suites import read_suite, session_path

    objects, rows = [], []
    members: dict[Path, Session] = {}  # a suite comes before its sessions
    for path in catalog.all_paths():
        shipped = {"shipped": catalog.is_shipped(path)}
        try:
            if catalog.is_suite(path):
                suite = asyncio.run(read_suite(path))
                members |= {session_path(path, suite.members[name]): one for name, one in suite.sessions.items()}
                objects.append(suite_json(path.stem, suite) | shipped)
                rows.append(list_row(path, suite))
            else:
                session = members.get(path) or asyncio.run(read_session(path))
                objects.append(summary_json(path.stem, session) | shipped)
                rows += [] if path in members else [_row(path.stem, session, **shipped)]
        except KerneltuiError as error:
            click.echo(f"kerneltui: skipped a file: {error}", err=True)
    if as_json:
        click.echo(json.dumps(objects))
    elif rows:
        print_table(["name", "problem", "device", "state", "rounds", "best, of the strongest", "of eager"], rows)
    else:
        click.echo("No sessions yet. For a first search: kerneltui run softmax")


def _row(name: str, session: "Session", shipped: bool) -> list[object]:
    device = session.baseline.device.name if session.baseline else session.config.target
    state = "shipped" if shipped else session.state
    return [name, session.problem.name, device, state, session.finished_rounds, *_best(session)]


def _best(session: "Session") -> list[str]:
    from kerneltui.cli.common.text import of_strongest

    verdict = session.branches[session.best].verdict if session.best else None
    if not verdict or not (timing := verdict.timing):
        return ["-", "-"]
    marks = " (outdated)" * verdict.outdated + " (disturbed)" * bool(timing.disturbed)
    return [of_strongest(timing, session.strongest), f"{timing.speedup:.0%}{marks}"]
