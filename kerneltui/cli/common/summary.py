"""A session as `list` and `show` report it."""

from pathlib import Path

from kerneltui.policy.budget import usage_with_lost
from kerneltui.policy.suite import best_is_disturbed
from kerneltui.policy.workbench import gain_over_yours
from kerneltui.problem.ranges import judged_ranges
from kerneltui.records.models import Usage
from kerneltui.records.problem import Rival
from kerneltui.records.report import verdict_json
from kerneltui.records.session import Branch, Idea, Session
from kerneltui.store.file import SessionFile


async def read_session(path: Path) -> Session:
    async with await SessionFile.open(path, writable=False) as file:
        return await file.load()


def spending(usage: Usage) -> str:
    cost = "" if usage.cost_usd is None else f", ${usage.cost_usd:.2f}"
    return f"{'about ' if usage.estimated else ''}{usage.tokens:,} tokens{cost}"


def summary_json(name: str, session: Session) -> dict[str, object]:
    usage, baseline = usage_with_lost(session), session.baseline
    return {
        "name": name,
        "kind": "session",
        "problem": session.problem.name,
        "target": session.config.target,
        "device": baseline and baseline.device.name,
        "state": session.state,
        "stop_reason": (session.reason or None) if session.state in ("stopped", "done") else None,
        "stop_cause": session.stop_cause,
        "waiting_reason": session.reason if session.state == "waiting" else None,
        "rounds": session.finished_rounds,
        "best": session.best,
        "best_speedup": session.branches[session.best].speedup if session.best else None,
        "best_outdated": session.branches[session.best].outdated if session.best else None,
        "best_disturbed": best_is_disturbed(session) if session.best else None,
        "strategy": session.config.strategy,
        "seed": session.seed,
        "best_speedup_seed": gain_over_yours(session),
        "frozen": session.config.frozen,
        "backward": session.config.backward,
        "ranges": judged_ranges(baseline) if baseline else session.problem.ranges,
        "max_error": session.config.max_error,
        "eager_ms": baseline and baseline.eager_ms,
        "compiled_ms": session.compiled and session.compiled.time_ms,
        **strongest_json(session),
        "rivals": [rival_json(rival) for rival in session.rivals],
        "limit_ms": baseline and (baseline.limit_ms or None),
        "hints": [hint.text for hint in session.hints.values()],
        "rules": [rule.text for rule in session.rules.values()],
        "usage": usage_json(usage),
    }


def usage_json(usage: Usage) -> dict[str, object]:
    return {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cost_usd": usage.cost_usd,
        "cached_tokens": usage.cached_tokens,
        "reasoning_tokens": usage.reasoning_tokens,
        "estimated": usage.estimated,
    }


def strongest_json(session: Session) -> dict[str, object]:
    strongest, best = session.strongest, session.branches[session.best].verdict if session.best else None
    return {
        "strongest": strongest and strongest.name,
        "strongest_ms": strongest and strongest.time_ms,
        "strongest_final": session.all_rivals_timed,
        "best_speedup_strongest": strongest and best and best.timing and strongest.speedup(best.timing),
    }


def rival_json(rival: Rival) -> dict[str, object]:
    return {"name": rival.name, "time_ms": rival.time_ms, "reason": rival.reason}


def session_json(name: str, session: Session) -> dict[str, object]:
    return summary_json(name, session) | {
        "ideas": [idea_json(idea) for idea in session.ideas.values()],
        "branches": [branch_json(session, branch) for branch in session.branches.values()],
    }


def idea_json(idea: Idea) -> dict[str, object]:
    return {
        "id": idea.id,
        "round": idea.round,
        "title": idea.title,
        "category": idea.category or None,
        "origin": idea.origin,
        "parent": idea.parent,
        "model": idea.model or None,
        "rationale": idea.rationale,
        "pruned": idea.pruned,
    }


def branch_json(session: Session, branch: Branch) -> dict[str, object]:
    return {
        "id": branch.id,
        "round": branch.round,
        "idea": branch.idea,
        "parent": branch.parent,
        "model": branch.model,
        "pruned": branch.pruned,
        "promoted": branch.promoted,
        "kind": branch.kind,
        "stage": branch.stage,
        "same_as": branch.same_as,
        "tune": branch.source.tune if branch.source else {},
    } | verdict_json(branch.id, branch.verdict, session.strongest)
