"""kerneltui show"""

import json
from collections.abc import Iterator
from pathlib import Path

import click

from kerneltui.build.languages import language_of
from kerneltui.cli.common.options import complete_session
from kerneltui.cli.common.text import about_strongest, limit, line, printable, result
from kerneltui.records.errors import InputError
from kerneltui.records.report import size_lines
from kerneltui.records.session import Branch, Idea, Session
from kerneltui.records.strongest import rival_words


@click.command("show")
@click.argument("name", shell_complete=complete_session)
@click.option("--json", "as_json", is_flag=True, help="Print one object.")
@click.option("--branch", metavar="ID", help="Print this branch's idea, diagnosis and source. `best` names the best.")
def command(name: str, as_json: bool, branch: str | None) -> None:
    """Print a session's state, ideas and branches, or a suite's result and searches."""
    import asyncio

    from kerneltui.cli.common.summary import read_session, session_json
    from kerneltui.store.catalog import find_session, find_suite

    if branch is None and (suite := find_suite(name)):
        click.echo(asyncio.run(_suite(suite, as_json)))
        return
    path = find_session(name)
    session = asyncio.run(read_session(path))
    if branch is not None:
        click.echo(asyncio.run(_one_branch(path, session, branch, as_json)))
    elif as_json:
        click.echo(json.dumps(session_json(path.stem, session)))
    else:
        click.echo("\n".join(_overview(path.stem, session)))


async def _suite(path: Path, as_json: bool) -> str:
    from kerneltui.cli.common.suite_summary import overview, suite_json
    from kerneltui.store.suites import read_suite

    suite = await read_suite(path)
    return json.dumps(suite_json(path.stem, suite)) if as_json else "\n".join(overview(path, suite))


def _overview(name: str, session: Session) -> Iterator[str]:
    from kerneltui.cli.common.summary import spending
    from kerneltui.policy.budget import usage_with_lost
    from kerneltui.policy.outdated import all_outdated
    from kerneltui.policy.seeds import choose_seeds
    from kerneltui.problem.ranges import describe_ranges, judged_ranges
    from kerneltui.text import plural

    config, baseline = session.config, session.baseline
    yield line(f"{name}: {session.problem.name} on {baseline.device.name if baseline else config.target}")
    yield line(f"{session.state}: {session.reason}" if session.reason else session.state)
    yield f"{session.finished_rounds} of {config.rounds} rounds, {spending(usage_with_lost(session))}"
    if baseline:
        yield about_strongest(name, session)
        yield f"eager {baseline.eager_ms:.4g} ms, {limit(baseline)}, grade {baseline.grade}"
        yield from (f"  {line(rival_words(rival), 200)}" for rival in session.rivals)
    demands = ["frozen weights"] * config.frozen + [f"error at most {config.max_error}"] * bool(config.max_error)
    demands += ["forward and backward"] * config.backward + ["best-of-n: independent attempts"] * config.independent
    if ranges := judged_ranges(baseline) if baseline else session.problem.ranges:
        demands.append(f"{describe_ranges(ranges)} (times are geometric means)")
    if demands:
        yield line(", ".join(demands))
    if outdated := all_outdated(session):
        yield f"{plural(len(outdated), 'branch')} passed only older checks: kerneltui rejudge {line(name)}"
    if (best := session.branches.get(session.best or "")) and best.verdict:
        yield f"best {best.id}: {result(best, session.strongest)}"
        yield from (f"  {line(size)}" for size in size_lines(best.verdict, session.strongest))
    if not session.open_round and session.state != "done" and (seeds := choose_seeds(session)):
        yield f"next seeds: {', '.join(seeds)}"
    waits = "" if config.models else ", waiting for a model"
    yield from (f"hint{waits}: {line(hint.text)}" for hint in session.hints.values())
    yield from (f"standing rule: {line(rule.text)}" for rule in session.rules.values())
    number = None
    for idea in sorted(session.ideas.values(), key=lambda idea: idea.round):
        if idea.round != number:
            yield f"\nround {(number := idea.round)}"
        where = f" on {idea.parent}" if idea.parent else ""
        label = line(idea.category) or idea.origin
        yield f"  {idea.id}{where} [{label}] {line(idea.title, 200)}{_marks(session, idea)}"
        for branch in (session.branches[key] for key in idea.branches):
            how = f"{branch.kind} of {branch.parent}" if branch.kind in ("repair", "tune") else line(branch.model)
            yield f"    {branch.id} ({how}) {result(branch, session.strongest, 100)}{_marks(session, branch)}"


def _marks(session: Session, node: Idea | Branch) -> str:
    marks = {"best": node.id == session.best, "pruned": node.pruned, "promoted": getattr(node, "promoted", False)}
    return "".join(f"  [{mark}]" for mark, holds in marks.items() if holds)


async def _one_branch(path: Path, session: Session, key: str, as_json: bool) -> str:
    from kerneltui.build.directives import bake
    from kerneltui.cli.common.summary import branch_json
    from kerneltui.policy.diagnosis import diagnose
    from kerneltui.store.file import SessionFile

    if not (branch := session.branches.get(session.best or "" if key == "best" else key)) or not session.baseline:
        raise InputError(f"{path.stem} has no branch {key}")
    idea, diagnosis, files = session.ideas[branch.idea], diagnose(session.baseline, branch, session.strongest), {}
    if branch.source:
        async with await SessionFile.open(path, writable=False) as file:
            candidate = await file.candidate(branch.source)
        if candidate.kernel:
            files[language_of(candidate, session.config.target).kernel_file] = bake(candidate.kernel, candidate.tune)
        files["model.py"] = candidate.model
    if as_json:
        about = {"title": idea.title, "rationale": idea.rationale, "diagnosis": diagnosis, "files": files}
        return json.dumps(branch_json(session, branch) | about)
    heading = f"{branch.id}, round {branch.round}, by {branch.model}{_marks(session, branch)}: {idea.title}"
    sections = [heading, idea.rationale, "\n".join(diagnosis), *(f"--- {name}\n{text}" for name, text in files.items())]
    return printable("\n\n".join(filter(None, sections)))
