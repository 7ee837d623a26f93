"""The members of a suite: a row each, and what the chosen one has found. A workload's members are its blocks."""

from kerneltui.policy.budget import usage_with_lost
from kerneltui.policy.suite import best_speedup, check_is_current, member_state, refusal_of
from kerneltui.policy.workbench import against_yours
from kerneltui.records.suite import Member, Suite
from kerneltui.text import plural
from kerneltui.tui.lines import Line, flow, paragraphs, toned
from kerneltui.tui.views import figures, lineage, nodes, status, table
from kerneltui.tui.views.table import Column

STATES = status.STATES | {
    "queued": ("○", ""), "skipped": ("✂", "muted"), "unsearched": ("·", "faint"),
    "refused": ("⊘", "bad"), "unreadable": ("✗", "bad"),
}  # fmt: skip
PATHS = 3  # of a block's instances, named


def columns(suite: Suite, width: int) -> tuple[Column, ...]:
    bar = max(10, width // 6)
    return (
        Column("block" if suite.workload else "problem", 18, stretch=True),
        Column("share of the run" if bar >= 16 else "of the run", bar) if suite.workload else Column("over eager", bar),
        Column("", 4, right=True) if suite.workload else Column("", 1),
        Column("state", 12), Column("rounds", 6, right=True, optional=2), Column("best", 7, right=True),
        Column("of", _rival_width(width)), Column("of eager", 8, right=True, optional=3),
        Column("branches", 8, right=True, optional=6),
        Column("cost", 7, right=True, optional=4), Column("patch" if suite.workload else "", 8, optional=5),
    )  # fmt: skip


def _rival_width(width: int) -> int:
    return 21 if width >= 130 else 15


def state(suite: Suite, name: str) -> str:
    unread = suite.members[name].session and name not in suite.sessions and name not in suite.unreadable
    return "" if unread else member_state(suite, name)


def row(suite: Suite, name: str, fastest: float, width: int) -> Line:
    """`fastest` is the speedup that fills the bar of a problem."""
    member, session, word = suite.members[name], suite.sessions.get(name), state(suite, name)
    layout, speedup = columns(suite, width), best_speedup(suite, name)
    mark = [("▲ ", "operator bold")] * (name in suite.favoured) + [("✂ ", "muted")] * (name in suite.skipped)
    cells = [[*mark, (name, "bold" if member.session and name not in suite.skipped else "muted")]]
    if member.share is not None:
        cells += [_bar(member, speedup, layout[1].width), [(figures.percent(member.share), "")]]
    else:
        tone = "good" if speedup and speedup > 1 else "muted"
        cells += [figures.meter(speedup / fastest, layout[1].width, tone, " ") if speedup else [], []]
    cells.append([(f"{STATES[word][0]} {word}", STATES[word][1])] if word else [("reading…", "faint")])
    if session:
        best, usage = session.branches.get(session.best or ""), usage_with_lost(session)
        cells += [
            [(str(session.finished_rounds), ""), (f"/{session.config.rounds}", "muted")],
            nodes.result(session, best) if best else [],
            nodes.rival(session, _rival_width(width)) if best else [],
            [(figures.percent(speedup), "muted")] if speedup else [],
            [(str(len(session.branches)), "")],
            [(figures.dollars(usage.cost_usd), "")] if usage.cost_usd else [],
            _in_patch(suite, member)[:1],
        ]
    return table.row(layout, cells + [[]] * (len(layout) - len(cells)), width)


def _bar(member: Member, speedup: float | None, width: int) -> Line:
    """A block's share of the run. The part that its best kernel would save is hollow."""
    share = min(1.0, member.share or 0.0)
    whole = round(share * width)
    saved = min(whole - 1, round(whole * (1 - 1 / speedup))) if whole and speedup and speedup > 1 else 0
    tone = "info" if member.session else "faint"
    return [("▇" * (whole - saved) or "▏", tone), ("░" * saved, "good")]


def _in_patch(suite: Suite, member: Member) -> Line:
    """The first span is short, for a column."""
    blocks = suite.end_to_end.blocks if suite.end_to_end else ()
    if not (block := next((block for block in blocks if block.session == member.session), None)):
        return []
    if block.left_out:
        return [("left out", "warn"), (f" of the patch: {block.left_out}", "warn")]
    calls = f"{plural(block.kernel_calls, 'call')} and {plural(block.fallbacks, 'fallback')} a run"
    return [("kept", "good"), (f" in the patch as {block.branch}, with {calls}", "")]


def matches(suite: Suite, name: str, words: str) -> bool:
    member = suite.members[name]
    text = f"{name} {member.class_name} {member.phase} {state(suite, name)}".lower()
    return all(word in text for word in words.lower().split())


def describe(suite: Suite, name: str, width: int) -> list[Line]:
    member, session = suite.members[name], suite.sessions.get(name)
    lines = flow(_facts(suite, member), width, " · ")
    if why := refusal_of(suite, name):
        lines += paragraphs(why[:2000], width, "muted" if state(suite, name) == "unsearched" else "bad")
    elif session and (session.pause_reason or session.stop_cause == "error"):
        lines += paragraphs((session.pause_reason or session.reason)[:2000], width, "bad")
    outcome = _in_patch(suite, member)
    lines += flow([outcome if check_is_current(suite) else toned(outcome, "muted")], width)
    if session and session.best:
        steps = [table.row(lineage.COLUMNS, step, width) for step in lineage.steps(session, session.best)]
        lines += [table.header(lineage.COLUMNS, width), *steps]
    elif session and not why:
        lines += paragraphs("No branch is correct yet.", width, "muted")
    return lines


def _facts(suite: Suite, member: Member) -> list[Line]:
    facts = [member.class_name, member.phase]
    if member.modules:
        more = f" and {len(member.modules) - PATHS} more" * (len(member.modules) > PATHS)
        facts.append(", ".join(path or "the whole model" for path in member.modules[:PATHS]) + more)
    if member.share and suite.total_ms:
        facts.append(f"{figures.millis(member.share * suite.total_ms)} a run")
    if member.most_gain:
        facts.append(f"at its floor, the run would reach {figures.percent(member.most_gain)} of eager")
    yours = against_yours(suite.sessions.get(member.name))
    said = f"the best is {yours} over yours" if yours.startswith("+") else yours
    return [[(said, "operator")], *([(fact, "muted")] for fact in facts)]
