"""A session or a suite in one row of the home screen, and the little that its preview needs."""

from dataclasses import dataclass, field
from pathlib import Path

from kerneltui.policy.budget import usage_with_lost
from kerneltui.policy.suite import any_best_is_disturbed, best_speedup, rivals_are_timed, score, suite_usage
from kerneltui.records.session import Session
from kerneltui.records.suite import Suite
from kerneltui.tui.lines import Line, paragraphs, plain
from kerneltui.tui.views import chart, figures, lineage, members, nodes, status, suite_status, table
from kerneltui.tui.views.chart import Chart
from kerneltui.tui.views.documents import Document
from kerneltui.tui.views.table import Column

MEMBERS = 40  # of a suite, in its preview
RIVAL = 16  # cells
COLUMNS = (
    Column("name", 16, stretch=True), Column("state", 9), Column("problem", 15, optional=4),
    Column("device", 16, optional=2), Column("models", 18, optional=6), Column("rounds", 6, right=True, optional=2),
    Column("branches", 8, right=True, optional=4), Column("best", 6, right=True), Column("of", RIVAL),
    Column("of eager", 8, right=True, optional=1),
    Column("tokens", 6, right=True, optional=5), Column("cost", 7, right=True, optional=3),
    Column("changed", 8, right=True),
)  # fmt: skip


@dataclass
class Summary:
    path: Path
    cells: list[Line] = field(default_factory=list)  # all but the name and the age
    changed: float | None = None  # None for a shipped one
    steps: list[list[Line]] = field(default_factory=list)
    chart: Chart | None = None
    source: Document = field(default_factory=Document)  # of the best branch
    problem: str = ""  # why the file cannot be read
    rationale: str = ""  # of the best branch's idea
    suite: Suite | None = None


def summarize(path: Path, session: Session, shipped: bool, source: Document) -> Summary:
    usage, best = usage_with_lost(session), session.branches.get(session.best or "")
    cells = [
        status.state(session),
        [(session.problem.name, "")],
        [(status.device(session), "")],
        [(", ".join(spec.name for spec in session.config.models) or "the bank", "muted")],
        [(str(session.finished_rounds), ""), (f"/{session.config.rounds}", "muted")],
        [(str(len(session.branches)), "")],
        nodes.result(session, best) if best else [],
        nodes.rival(session, RIVAL) if best else [],
        [(figures.percent(best.speedup), "muted")] if best and best.speedup else [],
        [(figures.tokens(usage), "")] if usage.tokens else [],
        [(figures.dollars(usage.cost_usd), "")] if usage.cost_usd else [],
    ]
    steps = lineage.steps(session, best.id) if best else []
    rationale = session.ideas[best.idea].rationale[:4000] if best else ""
    changed = None if shipped else session.updated
    return Summary(path, cells, changed, steps, chart.of(session), source, rationale=rationale)


def summarize_suite(path: Path, suite: Suite, shipped: bool) -> Summary:
    """Its figure is the measured one for a workload, and else the geometric mean."""
    usage, check, sessions = suite_usage(suite), suite.end_to_end, suite.sessions.values()
    if not suite.workload:
        eager, strongest, rival = score(suite).geomean, score(suite, strongest=True).geomean, "strongest"
    else:
        eager, strongest = (check.speedup, check.speedup_strongest) if check else (None, None)
        rival = nodes.short_name(check.strongest) if check and check.strongest else ""
    early = bool(strongest) and not (suite.workload or rivals_are_timed(suite))
    mark = "*" * (not suite.workload and any_best_is_disturbed(suite.sessions))
    cells = [
        status.state(suite),
        [(suite_status.subject(suite), "")],
        [(suite_status.device(suite), "")],
        [(", ".join(spec.name for spec in suite.config.models) or "the bank", "muted")],
        [(str(sum(session.finished_rounds for session in sessions)), "")],
        [(str(sum(len(session.branches) for session in sessions)), "")],
        [(figures.percent(strongest or eager) + mark, "best bold")] if eager else [],
        [(rival if strongest else "eager", "muted"), (" so far" * early, "warn")] if eager else [],
        [(figures.percent(eager), "muted")] if eager else [],
        [(figures.tokens(usage), "")] if usage.tokens else [],
        [(figures.dollars(usage.cost_usd), "")] if usage.cost_usd else [],
    ]
    changed = None if shipped else max([suite.updated, *(session.updated for session in sessions)])
    return Summary(path, cells, changed, suite=suite)


def row(summary: Summary, now: float, width: int) -> Line:
    cells = summary.cells or [[("✗ damaged" if summary.problem else "", "bad")], *[[] for _ in COLUMNS[3:]]]
    age = "" if not summary.cells else "shipped" if summary.changed is None else _age(now - summary.changed)
    name = [(summary.path.stem, "bold"), (" suite" * bool(summary.suite), "info")]
    return table.row(COLUMNS, [name, *cells, [(age, "muted")]], width)


def _age(seconds: float) -> str:
    for size, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= size:
            return f"{seconds // size:.0f}{unit} ago"
    return "now"


def matches(summary: Summary, words: str) -> bool:
    shipped = "shipped" if summary.cells and summary.changed is None else ""
    text = " ".join([summary.path.stem, shipped, "suite" * bool(summary.suite), *map(plain, summary.cells[:4])]).lower()
    return all(word in text for word in words.lower().split())


def story(summary: Summary, width: int) -> list[Line]:
    if summary.problem:
        return paragraphs(summary.problem, width, "bad")
    if suite := summary.suite:
        names = [name for name, member in suite.members.items() if member.session or not suite.workload][:MEMBERS]
        fastest = max([1.0, *(best_speedup(suite, name) or 0.0 for name in names)])
        rows = [members.row(suite, name, fastest, width) for name in names]
        gains = suite_status.gains(suite, width)
        return [*gains, [], table.header(members.columns(suite, width), width), *rows]
    if not summary.steps:
        return paragraphs("No branch is correct yet.", width, "muted")
    steps = [table.row(lineage.COLUMNS, step, width) for step in summary.steps]
    why = paragraphs(summary.rationale, width, "muted")
    return [table.header(lineage.COLUMNS, width), *steps, *([[], *why] if why else [])]
