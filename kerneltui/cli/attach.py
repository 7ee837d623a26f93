"""kerneltui attach"""

import sys
from pathlib import Path

import click

from kerneltui.cli.options import complete_session
from kerneltui.records.errors import InputError


def has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def watch(path: Path | None) -> None:
    """Open the screen on a session, or on home."""
    if not has_terminal():
        raise InputError("the screen needs a terminal (over SSH: ssh -t). `kerneltui list` and `show` print text")
    from kerneltui.tui import app

    app.watch(path)


@click.command("attach")
@click.argument("name", required=False, shell_complete=complete_session)
def command(name: str | None) -> None:
    """Watch a live search, or review a past one.

    NAME may be a session file's path. Without it: the one running search, or else the home screen.
    """
    from kerneltui.store import catalog
    from kerneltui.store.lock import engine_alive

    live = [catalog.find_session(name)] if name else list(filter(engine_alive, catalog.session_paths()))
    watch(live[0] if len(live) == 1 else None)
