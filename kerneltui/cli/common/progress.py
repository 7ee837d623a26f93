"""Runs engines in the foreground, with a line for each thing that happens."""

import asyncio
import contextlib
import json
import time
from collections.abc import Sequence
from pathlib import Path

import click

from kerneltui.cli.common.progress_json import progress_json
from kerneltui.cli.common.summary import read_session, spending, summary_json
from kerneltui.cli.common.text import about_strongest, limit, line, result, shell_name
from kerneltui.control.engine_process import run_engines
from kerneltui.policy.pending import pending
from kerneltui.policy.workbench import is_workbench
from kerneltui.records import events as ev
from kerneltui.records.errors import KerneltuiError
from kerneltui.records.report import judged_sizes, sizes_words
from kerneltui.records.session import Session
from kerneltui.records.strongest import rival_words, strongest_words
from kerneltui.search import workbench
from kerneltui.search.options import EngineOptions


def run_here(files: Sequence[Path], options: EngineOptions, as_json: bool = False) -> int:
    """Returns the exit status: the worst of them. A search that is done with no correct branch has failed."""
    printers = {path: Printer(path, len(files) > 1, as_json) for path in files}
    endings = asyncio.run(run_engines(files, options, printers.__getitem__))
    status = 0
    for path, ending in zip(files, endings, strict=True):
        if isinstance(ending, KerneltuiError):
            said, code = str(ending), ending.exit_status
        elif ending.state == "done" and not printers[path].best:
            said, code = "the search ended with no correct branch", 1
        else:
            said, code = ending.reason, ending.status
        if code:
            click.echo(f"kerneltui: {printers[path].prefix}{said}", err=True)
        status = max(status, code)
    return status


class Printer:
    def __init__(self, path: Path, named: bool, as_json: bool) -> None:
        self._path, self._as_json = path, as_json
        self.prefix = f"{path.stem}: " if named else ""
        self.best: str | None = None

    def __call__(self, session: Session, recorded: ev.RecordedEvent) -> None:
        self.best = session.best
        for text in self._lines(session, recorded):
            with contextlib.suppress(OSError):  # a closed pipe must not end a search
                click.echo(text)

    def _lines(self, session: Session, recorded: ev.RecordedEvent) -> list[str]:
        if self._as_json:
            return [json.dumps(news) for news in progress_json(self._path.stem, session, recorded)]
        clock = time.strftime("%H:%M:%S", time.localtime(recorded.time))
        texts = self.describe(session, recorded.event)
        return [f"{clock} {self.prefix}{'  ' * text.startswith(' ')}{line(text)}" for text in texts]

    def describe(self, session: Session, event: ev.Event) -> list[str]:
        return describe(shell_name(self._path), session, event)


def report_detached(path: Path, as_json: bool) -> None:
    """Only the name, or its summary, goes to stdout, for a script to keep."""
    session, name = asyncio.run(read_session(path)), shell_name(path)
    click.echo(json.dumps(summary_json(path.stem, session)) if as_json else path.stem)
    click.echo(f"Detached. Watch it: kerneltui attach {name}. End it: kerneltui steer {name} stop", err=True)
    if not session.config.models and (session.seed or session.submissions):
        click.echo(f"With no model, it then waits for more: kerneltui steer {name} submit CANDIDATE", err=True)


def describe(name: str, session: Session, event: ev.Event) -> list[str]:
    match event:
        case ev.StateChanged(starting=True):
            config, why = session.config, f" ({session.target_reason})" if session.target_reason else ""
            models = ", ".join(model.name for model in config.models) or "none"
            return [f"session {name}: {session.problem.name}, target {config.target}{why}, models: {models}"]
        case ev.StateChanged("waiting", workbench.WAITING):
            return [f"waiting {workbench.WAITING}: kerneltui steer {name} submit CANDIDATE. Ctrl-C ends it"]
        case ev.StateChanged("waiting", reason):
            return [f"waiting: {reason}. To go on: kerneltui steer {name} continue"]
        case ev.StateChanged("done" | "stopped"):
            return _ending(name, session)
        case ev.Measured(baseline):
            sizes = sizes_words(judged_sizes(baseline))
            facts = f"eager {baseline.eager_ms:.4g} ms, {limit(baseline)}, grade {baseline.grade}"
            facts += ", forward and backward" * session.config.backward
            return [f"{baseline.device.name}: {facts}" + (f", sizes {sizes}" if sizes else ""), *baseline.notes]
        case ev.RivalsTimed(rivals, final):
            return [line(rival_words(rival), 240) for rival in rivals] + [strongest_words(session.strongest)] * final
        case ev.Noted(text, level):
            return [text if level == "info" else f"{level}: {text}"]
        case ev.RoundStarted(number, seeds):
            waiting = ["a hint waits for a model"] if session.hints and not session.config.models else []
            return [f"round {number}" + (f", seeded by {', '.join(seeds)}" if seeds else ""), *waiting]
        case ev.IdeaAdded():
            where = f" on {event.parent}" if event.parent else ""
            return [f"  {event.id}{where} [{event.category or event.origin}] {line(event.title, 120)}"]
        case ev.BranchJudged(key, _, same_as):
            return [_judged(session, key, same_as)]
        case ev.BranchCancelled(key, reason):
            return [f"  {key} cancelled: {reason}"]
    return []


def _judged(session: Session, key: str, same_as: str | None) -> str:
    branch = session.branches[key]
    tuned = " ".join(f"{name}={value}" for name, value in branch.source.tune.items()) if branch.source else ""
    what = {"repair": f"repair of {branch.parent}", "tune": f"{branch.parent} with {tuned}"}.get(
        branch.kind, branch.idea
    )
    marks = (
        (f", same code as {same_as}" if same_as else "")
        + ", pruned" * branch.pruned
        + (", the best so far" if session.best == key else "")
    )
    return f"  {key} ({what}) {result(branch, session.strongest)}{marks}"


def _ending(name: str, session: Session) -> list[str]:
    if not session.baseline and session.stop_cause == "error":
        return []  # the error says it all
    lines = [f"{session.state}: {session.reason}"]
    if session.rounds or session.best:
        lines += [about_strongest(name, session)] if session.best else []
        branch = session.branches.get(session.best or "")
        best = f"best {branch.id}: {result(branch, session.strongest)}" if branch else "nothing correct yet"
        lines.append(best + (f"; {spending(session.usage)}" if session.usage.tokens else ""))
    if session.state == "done" and session.config.models:
        flag = "with a higher budget" if session.stop_cause == "budget" else f"--rounds {len(session.rounds) + 1}"
        lines.append(f"for more: kerneltui resume {name} {flag}")
    if session.state == "done" and is_workbench(session):
        lines.append(f"for another kernel: kerneltui steer {name} submit CANDIDATE, then kerneltui resume {name}")
    if session.state == "stopped":
        stage = f" --stage {waiting[0]}" if session.stop_cause == "stage" and (waiting := pending(session)) else ""
        lines.append(f"to go on: kerneltui resume {name}{stage}")
    return lines
