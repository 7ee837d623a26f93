"""Runs a suite's engine as the flags ask: in the foreground with progress lines, detached, or under the screen."""

import asyncio
import contextlib
import json
import time
from collections.abc import Iterable
from pathlib import Path

import click

from kerneltui.cli.common.progress import Printer
from kerneltui.cli.common.screen import watch
from kerneltui.cli.common.suite_summary import overview, subject, suite_json
from kerneltui.cli.common.text import line, shell_name
from kerneltui.policy.suite import score
from kerneltui.records import events as ev
from kerneltui.records.session import Session
from kerneltui.records.suite import Suite, SuiteEvent
from kerneltui.search.options import EngineOptions
from kerneltui.store.suites import read_suite
from kerneltui.suite.detach import start_suite
from kerneltui.suite.engine import run_suite


def start(path: Path, options: EngineOptions, detach: bool, as_json: bool) -> int:
    """Returns the exit status."""
    if options.headless:
        return run_suite_here(path, options, as_json)
    asyncio.run(start_suite(path, options))
    if detach:
        report_detached_suite(path, as_json)
    else:
        watch(path)
    return 0


def report_detached_suite(path: Path, as_json: bool) -> None:
    name = shell_name(path)
    click.echo(json.dumps(suite_json(path.stem, asyncio.run(read_suite(path)))) if as_json else path.stem)
    click.echo(f"Detached. Watch it: kerneltui attach {name}. End it: kerneltui steer {name} stop", err=True)


def run_suite_here(path: Path, options: EngineOptions, as_json: bool) -> int:
    """A suite has failed if it is done with no correct kernel, or if each is wrong in the model."""

    def tell(suite: Suite, event: SuiteEvent) -> None:
        if isinstance(event, ev.StateChanged):
            with contextlib.suppress(OSError):  # a closed pipe must not end a suite
                for text in (_json_lines if as_json else _lines)(path, suite, event):
                    click.echo(text)

    ending = asyncio.run(run_suite(path, options, listener=lambda one: _MemberPrinter(one, True, as_json), tell=tell))
    suite, said, status = asyncio.run(read_suite(path)), ending.reason, ending.status
    if ending.state == "done" and not score(suite).correct:
        said, status = "the suite ended with no correct branch", 1
    elif ending.state == "done" and suite.end_to_end and suite.end_to_end.verdict == "wrong":
        said, status = f"the patch is wrong: {suite.end_to_end.reason}", 1
    if status:
        click.echo(f"kerneltui: {line(said)}", err=True)
    return status


def _json_lines(path: Path, suite: Suite, event: ev.StateChanged) -> Iterable[str]:
    kind = "started" if event.starting else {"done": "ended", "stopped": "ended", "waiting": "waiting"}.get(event.state)
    head = {"event": f"suite_{kind}", "session": path.stem, "time": suite.updated}
    return [json.dumps(head | suite_json(path.stem, suite))] if kind else []


def _lines(path: Path, suite: Suite, event: ev.StateChanged) -> Iterable[str]:
    if event.state in ("done", "stopped"):
        return ["", *overview(path, suite, brief=True)]
    said = f"suite {path.stem}: {subject(suite)}" if event.starting else event.reason
    if event.state == "waiting":
        said = f"waiting: {said}. To go on: kerneltui steer {shell_name(path)} continue"
    return [f"{time.strftime('%H:%M:%S')} {line(said)}"]


class _MemberPrinter(Printer):
    def describe(self, session: Session, event: ev.Event) -> list[str]:
        """A session starts and ends at each of its turns, and it is the suite that the user resumes."""
        if isinstance(event, ev.StateChanged) and event.state in ("done", "stopped"):
            return [] if event.cause == "turn" else [f"{event.state}: {event.reason}"]
        return [] if isinstance(event, ev.StateChanged) else super().describe(session, event)
