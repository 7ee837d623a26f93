"""`--as dataset`: JSON Lines for training, one judged branch a line."""

import hashlib
from collections.abc import Callable
from typing import Any

import msgspec

from kerneltui.build.directives import bake
from kerneltui.build.languages import language_of
from kerneltui.export.ledger import improves
from kerneltui.export.request import ExportFiles, ExportRequest, Only, find_branch, standing
from kerneltui.problem.ranges import describe_ranges, judged_ranges
from kerneltui.problem.sizes import describe
from kerneltui.records.errors import InputError
from kerneltui.records.report import OUTDATED, sizes_words
from kerneltui.records.session import Branch, Session
from kerneltui.store.file import SessionFile
from kerneltui.text import plural

Row = dict[str, Any]
FILTERS: dict[Only, Callable[[Session, Branch], bool]] = {
    "all": lambda session, branch: True,
    "correct": lambda session, branch: standing(branch) == "correct",
    "improving": lambda session, branch: standing(branch) == "correct" and improves(session, branch),
    "repairs": lambda session, branch: branch.kind == "repair" and standing(branch) == "correct",
}
_REASONS = {"outdated": OUTDATED, "pruned": "It was called correct, and then pruned."}


async def make(request: ExportRequest) -> ExportFiles:
    rows: dict[bytes, Row] = {}
    pruned: set[bytes] = set()  # code that is not to be called correct, in whichever session it turns up again
    passed = outdated = 0
    for file in request.files:
        session = await file.load()
        chosen = session.lineage(find_branch(file, session, request.branch).id) if request.branch else None
        for branch in session.branches.values():
            if branch.source and standing(branch) == "pruned":
                pruned.add(_identity(await _row(file, session, branch)))
        for branch in chosen or session.branches.values():
            outdated += standing(branch) == "outdated"
            if branch.source and branch.verdict and FILTERS[request.only](session, branch):
                row, passed = await _row(file, session, branch), passed + 1
                key = _identity(row)
                rows[key] = max(rows.get(key, row), row, key=_worth)
    rows = {key: row for key, row in rows.items() if key not in pruned or row["verdict"] != "correct"}
    remedy = f"{plural(outdated, 'branch')} passed only older checks: `kerneltui rejudge` judges them again"
    if not rows:
        under = f" under --only {request.only}" * (request.only != "all")
        raise InputError(f"there is no judged branch to export{under}" + f". {remedy}" * bool(outdated))
    lines = msgspec.json.Encoder().encode_lines(_typed_first(list(rows.values())))
    notes = [f"Rows: {len(rows)}. Duplicates left out: {passed - len(rows)}", *[remedy] * bool(outdated)]
    return ExportFiles(request.out, {request.out: lines}, notes)


async def _row(file: SessionFile, session: Session, branch: Branch) -> Row:
    idea, baseline = session.ideas[branch.idea], session.baseline
    parent = await _outcome(file, session, session.branches.get(branch.parent or ""))
    return {
        "session": file.name,
        "branch": branch.id,
        "round": branch.round,
        "kind": branch.kind,
        "model": branch.model,
        "problem": session.problem.name,
        "problem_source": session.problem.source,
        "sizes": describe(baseline.sizes if baseline else session.problem.sizes),
        "ranges": describe_ranges(judged_ranges(baseline) if baseline else session.problem.ranges),
        "backward": session.config.backward,
        "strongest": session.strongest.name if session.strongest else "",
        "reference_peak_bytes": baseline.peak_bytes if baseline else None,
        "target": session.config.target,
        "hardware": baseline.device.name if baseline else "",
        "precision": baseline.grade if baseline else "",
        "idea": {"title": idea.title, "category": idea.category, "rationale": idea.rationale, "origin": idea.origin},
        **{f"parent_{key}": value for key, value in parent.items()},
        "messages": await _messages(file, session, branch),
        **await _outcome(file, session, branch),
        "improved": FILTERS["improving"](session, branch),
        "pruned": branch.pruned,
    }


async def _outcome(file: SessionFile, session: Session, branch: Branch | None) -> Row:
    candidate = await file.candidate(branch.source) if branch and branch.source else None
    verdict, label = (branch.verdict, standing(branch)) if branch else (None, "")
    timing = verdict.timing if verdict and label == "correct" else None
    return {
        "source": {
            "kernel": bake(candidate.kernel, candidate.tune) if candidate else "",
            "model": candidate.model if candidate else "",
        },
        "language": language_of(candidate, session.config.target).name if candidate else "",
        "verdict": label,
        "reason": _REASONS.get(label, verdict.reason) if verdict else "",
        "speedup_strongest": session.strongest.speedup(timing) if timing and session.strongest else None,
        "speedup": timing.speedup if timing else None,
        "time_ms": timing.time_ms if timing else None,
        "disturbed": timing.disturbed if timing else "",
        "peak_bytes": verdict.peak_bytes if verdict and timing else None,
        "shapes": [
            {"sizes": sizes_words(shape.sizes), "time_ms": shape.timing.time_ms, "speedup": shape.timing.speedup}
            for shape in (verdict.shapes if verdict and timing else ())
        ],
    }


async def _messages(file: SessionFile, session: Session, branch: Branch) -> list[dict[str, str]]:
    request = session.requests.get(branch.request or "")
    if not (request and request.answered):
        return []
    texts = {"system": request.asked.system, "user": request.asked.user, "assistant": request.answered.reply}
    return [{"role": role, "content": await file.text(ref)} for role, ref in texts.items()]


def _worth(row: Row) -> tuple[bool, ...]:
    """Which of two rows with the same code to keep: the one whose label is safest, then the one that teaches more."""
    return row["verdict"] == "pruned", row["verdict"] != "outdated", bool(row["messages"])


def _identity(row: Row) -> bytes:
    """The same code, whatever its spacing, for the same task on the same hardware."""
    code = [row["source"]["kernel"].split(), [line.rstrip() for line in row["source"]["model"].split("\n") if line]]
    task = [row[key] for key in ("problem_source", "sizes", "ranges", "backward", "hardware", "precision")]
    return hashlib.sha256(msgspec.json.encode([task, code])).digest()


def _typed_first(rows: list[Row]) -> list[Row]:
    """Loaders take each column's type from the start of the file, so rows that show the types go there."""
    showing = {next((n for n, row in enumerate(rows) if row[key] not in (None, [])), 0) for key in rows[0]}
    return [rows[n] for n in sorted(range(len(rows)), key=lambda n: n not in showing)]
