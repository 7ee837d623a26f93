"""Which tabs the source pane offers for a node, and the document behind each."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

from kerneltui.build.languages import TRITON, language_for
from kerneltui.build.languages.interface import Language
from kerneltui.policy.unapplied import written_from
from kerneltui.records.errors import InputError
from kerneltui.records.events import Noted, Source
from kerneltui.records.session import Branch, Idea, RecordedRequest, Session
from kerneltui.records.strongest import rival_words
from kerneltui.tui.views import documents
from kerneltui.tui.views.documents import Document, ErrorMark


class Texts(Protocol):
    async def text(self, ref: str) -> str: ...

    async def stream(self, request: str) -> str: ...


def language(session: Session, source: Source) -> Language:
    return TRITON if source.triton else language_for(session.config.target)


def tabs_of(session: Session, node_id: str) -> dict[str, str]:
    """Their names and labels. The first is shown when the chosen one is not offered."""
    node = session.node(node_id)
    if node is None:
        return {"problem": "problem.py", "notes": "notes"}
    talk = {"prompt": "prompt", "reply": "reply"} if request_of(session, node) else {}
    if isinstance(node, Idea):
        return {"idea": "idea", **talk}
    if node.source is None:
        return {"reply": "reply", **talk}
    kernel = {"kernel": language(session, node.source).kernel_file} if node.source.kernel else {}
    return {**kernel, "model": "model.py", "diff": "diff", **talk, "log": "log", "asm": "asm"}


def request_of(session: Session, node: Idea | Branch) -> RecordedRequest | None:
    if isinstance(node, Branch):
        return session.requests.get(node.request or "")
    if node.origin != "model":
        return None
    asked = session.rounds[node.round].requests if node.round < len(session.rounds) else []
    for request in map(session.requests.__getitem__, reversed(asked)):
        if request.asked.task == "ideas" and (request.asked.branch, request.asked.model) == (node.parent, node.model):
            return request
    return None


def diff_base(session: Session, branch: Branch, mark: str | None) -> Branch | None:
    return session.branches.get(mark) if mark and mark != branch.id else written_from(session, branch)


async def faults_of(texts: Texts, branch: Branch) -> list[ErrorMark]:
    if not branch.verdict or branch.verdict.outcome == "correct":
        return []
    return documents.faults(f"{await texts.text(branch.build.log) if branch.build else ''}\n{branch.verdict.reason}")


async def load(texts: Texts, session: Session, node_id: str, tab: str, mark: str | None, width: int) -> Document:
    node = session.node(node_id)
    if node is None:
        return _notes(session, width) if tab == "notes" else documents.code(session.problem.source, "python")
    if tab in ("prompt", "reply"):
        return await _talk(texts, request_of(session, node), tab, width)
    if isinstance(node, Idea):
        return _idea(session, node, width)
    source = node.source or Source("")
    if tab == "diff":
        return await _diff(texts.text, session, source, diff_base(session, node, mark), width)
    if tab in ("kernel", "model"):
        ref, lexer = (source.kernel, language(session, source).lexer) if tab == "kernel" else (source.model, "python")
        return documents.code(await texts.text(ref), lexer, width)
    if node.build is None:
        return documents.notice(f"{node.id} has not been built.", width)
    if tab == "log":
        log = await texts.text(node.build.log)
        return documents.log(log, width) if log else documents.notice("The compiler had nothing to say.", width)
    assembly = await texts.text(node.build.assembly)
    if not assembly:
        return documents.notice(f"No assembly was recorded for {node.id}.", width)
    return documents.code(assembly, "ptx" if ".address_size" in assembly else "sass")


async def _talk(texts: Texts, request: RecordedRequest | None, tab: str, width: int) -> Document:
    if request is None:
        return documents.notice("Its source has not arrived yet.", width)
    if tab == "prompt":
        system, user = await texts.text(request.asked.system), await texts.text(request.asked.user)
        return documents.prose(f"# User\n\n{user}\n\n# System\n\n{system}", width)
    if answered := request.answered:
        failure = f"The request failed: {answered.error}\n\n" if answered.error else ""
        return documents.prose(failure + await texts.text(answered.reply), width)
    so_far = await texts.stream(request.asked.request)
    return documents.prose(so_far or f"Waiting for {request.asked.model}…", width, growing=True)


async def _diff(
    text: Callable[[str], Awaitable[str]], session: Session, new: Source, base: Branch | None, width: int
) -> Document:
    if base is None or base.source is None:
        return documents.notice("It has no parent. Mark another branch to compare the two.", width)
    old = base.source
    kernels = [await text(source.kernel) for source in (old, new)]
    tuned = (_tuned(kernels[0], old), _tuned(kernels[1], new)) if old.tune or new.tune else ("", "")
    files = [
        ("tuned values", "", tuned[0], tuned[1]),
        (language(session, new).kernel_file, language(session, new).lexer, kernels[0], kernels[1]),
        ("model.py", "python", await text(old.model), await text(new.model)),
    ]
    document = documents.diff(files)
    return document if document.rows else documents.notice(f"Its source is the same as that of {base.id}.", width)


def _tuned(kernel: str, source: Source) -> str:
    """The values that it was built with, the defaults among them."""
    from kerneltui.build.directives import parse_directives

    values = source.tune
    with suppress(InputError):
        values = parse_directives(kernel).macros(source.tune)
    return "".join(f"{name} = {value}\n" for name, value in values.items())


def _idea(session: Session, idea: Idea, width: int) -> Document:
    author = {"model": idea.model, "operator": "the operator", "bank": "the bank"}[idea.origin]
    facts = [f"Round {idea.round}", idea.category, f"from {author}", f"on {idea.parent}" if idea.parent else ""]
    long = idea.origin == "operator" and len(idea.title) > width  # a hint is all title
    title, body = ("Hint", f"{idea.title}\n\n{idea.rationale}") if long else (idea.title, idea.rationale)
    return documents.prose(f"# {title}\n\n{' · '.join(filter(None, facts))}\n\n{body}", width)


def _notes(session: Session, width: int) -> Document:
    lines = [session.target_reason, *(session.baseline.notes if session.baseline else ())]
    lines += [rival_words(rival) for rival in session.rivals if not rival.time_ms]
    for recorded in session.notes:
        if isinstance(note := recorded.event, Noted):
            level = "" if note.level == "info" else f"{note.level}: "
            lines.append(f"{time.strftime('%H:%M:%S', time.localtime(recorded.time))} {level}{note.text}")
    text = "\n".join(filter(None, [*lines, session.reason]))
    return documents.log(text, width) if text else documents.notice("The engine has noted nothing.", width)
