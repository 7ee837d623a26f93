"""Asking before someone else's session or suite runs here."""

import asyncio
from collections.abc import Iterator
from pathlib import Path

import click

from kerneltui.cli.common.summary import read_session
from kerneltui.cli.common.text import printable
from kerneltui.records.errors import InputError
from kerneltui.records.problem import Problem
from kerneltui.records.session import Session
from kerneltui.records.suite import Suite
from kerneltui.settings.local_state import is_own
from kerneltui.store.catalog import is_shipped, is_suite
from kerneltui.store.suites import read_suite


def require_trust(path: Path, models: bool) -> None:
    """Show what would run, and ask. With `models`, also where a session or a suite would send the user's keys."""
    found: list[Session | Suite]
    if is_shipped(path):
        return
    if is_suite(path):
        suite = asyncio.run(read_suite(path))
        found = [suite, *suite.sessions.values()]
    else:
        found = [asyncio.run(read_session(path))]
    if not (foreign := [one for one in found if not is_own(one.id)]):
        return
    problems = filter(None, (one.workload if isinstance(one, Suite) else one.problem for one in foreign))
    lines = [*dict.fromkeys(text for problem in problems for text in _code(problem, is_suite(path)))]
    lines += [f"\n{path.stem} was not made here. The code above and its kernels would run on this machine, as you."]
    lines += dict.fromkeys(
        f"It would send the key in ${spec.key_env} to {spec.base_url or 'your default endpoint'}."
        for one in (foreign if models else ())
        for spec in one.config.models
        if spec.api != "command"
    )
    click.echo(printable("\n".join(lines)), err=True)
    try:
        if click.confirm("Run it?", err=True):
            return
    except click.Abort:  # there is nobody to answer
        click.echo(err=True)
    kind = "suite" if is_suite(path) else "session"
    raise InputError(f"{path.stem} is someone else's {kind}, and was not run. --trust runs it without asking")


def _code(problem: Problem, named: bool) -> Iterator[str]:
    yield f"# {problem.name if named else 'problem'}.py\n{problem.source}"
    yield from (f"# {name}\n{source}" for name, source in problem.files.items())
    yield from (f"{name} = {value}" for shape in (problem.sizes, *problem.also) for name, value in shape.items())
