"""`--as report`: one HTML page that needs no network and runs no script."""

import difflib
import time
from collections import Counter
from dataclasses import dataclass

import pygments
from markupsafe import Markup
from pygments.formatters.html import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from kerneltui.build.candidate import MODEL_FILE
from kerneltui.build.directives import bake
from kerneltui.build.languages import LANGUAGES, language_of
from kerneltui.export import chart
from kerneltui.export.ledger import ledger
from kerneltui.export.package import slower_sizes
from kerneltui.export.rendering import printable, render
from kerneltui.export.request import ExportFiles, ExportRequest, choose_branch, standing
from kerneltui.records.session import Branch, Session
from kerneltui.store.file import SessionFile

_LEXERS = {language.kernel_file: language.lexer for language in LANGUAGES}
_DIFF_CLASSES = {"+": "added", "-": "removed", "@": "hunk"}


@dataclass(frozen=True)
class LineageStep:
    branch: Branch
    diffs: dict[str, list[tuple[str, str]]]  # by file: each line's class and text


async def make(request: ExportRequest) -> ExportFiles:
    file = request.files[0]
    session = await file.load()
    # A search with no correct branch is worth a report too.
    result = await choose_branch(file, session, request.branch) if request.branch or session.best else None
    lineage = session.lineage(result.branch.id) if result else []
    steps = []
    texts: dict[str, str] = {}
    for branch in lineage:
        before, texts = texts, await _texts(file, session, branch) or texts
        diffs = {name: _diff(before.get(name, ""), text) for name, text in texts.items() if text != before.get(name)}
        steps.append(LineageStep(branch, diffs))
    page = render(
        "report.html",
        name=file.name,
        session=session,
        result=result,
        date=time.strftime("%Y-%m-%d", time.gmtime(session.created)),
        outcomes=Counter(standing(branch) for branch in session.branches.values() if branch.verdict),
        chart=chart.chart(session, lineage),
        by_size=result and chart.size_chart(result.verdict, session.strongest),
        slower=result and slower_sizes(result),
        frame=chart,
        steps=steps,
        ledger=ledger(session),
        sources={
            name: _highlight(name, text) for name, text in (texts | {"problem.py": session.problem.source}).items()
        },
    )
    return ExportFiles(request.out, {request.out: page})


async def _texts(file: SessionFile, session: Session, branch: Branch) -> dict[str, str]:
    if not branch.source:
        return {}
    candidate = await file.candidate(branch.source)
    texts = {
        language_of(candidate, session.config.target).kernel_file: bake(candidate.kernel, candidate.tune),
        MODEL_FILE: candidate.model,
    }
    return {name: text for name, text in texts.items() if text}


def _diff(before: str, after: str) -> list[tuple[str, str]]:
    lines = list(difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm=""))[2:]
    return [(_DIFF_CLASSES.get(line[0], "same"), line) for line in lines]


def _highlight(name: str, text: str) -> Markup:
    """The formatter escapes the text."""
    lexer = get_lexer_by_name(_LEXERS.get(name, "python"))
    return Markup(pygments.highlight(str(printable(text)), lexer, HtmlFormatter(nowrap=True)))
