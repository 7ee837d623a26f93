"""The story of one branch: each step that led to it, with its idea, time and gain."""

from kerneltui.records.session import Branch, Session
from kerneltui.tui.lines import Line
from kerneltui.tui.views import figures, nodes
from kerneltui.tui.views.table import Column

METER = 16
COLUMNS = (
    Column("round", 5, right=True), Column("branch", 7), Column("idea", 30, stretch=True),
    Column("category", 11, optional=5), Column("by", 14, optional=4), Column("time", 8, right=True, optional=2),
    Column("", METER, optional=3), Column("of strongest", 13, right=True),
    Column("of eager", 8, right=True), Column("gain", 5, right=True),
)  # fmt: skip


def steps(session: Session, branch: str) -> list[list[Line]]:
    """The cells of each step, oldest first. A gain is over the last correct step."""
    line = session.lineage(branch)
    fastest = max(step.speedup or 0 for step in line)
    rows, before = [], None
    for step in line:
        idea, ratio = session.ideas[step.idea], nodes.gain_over(session, step, before)
        timing = step.verdict.timing if step.verdict and step.speedup else None
        rows.append([
            [(str(step.round), "muted")],
            [nodes.glyph(session, step), (f" {step.id}", "")],
            _change(session, step) or [nodes.glyph(session, idea), (" ", ""), *nodes.label(session, idea)],
            [(idea.category, "muted")],
            [(step.model, "muted")],
            [(figures.millis(timing.time_ms), "")] if timing else [],
            figures.meter(step.speedup / fastest, METER, "best", " ") if step.speedup else [],
            *_speeds(session, step),
            figures.gain(ratio) if ratio else [],
        ])  # fmt: skip
        before = step.id if timing else before
    return rows


def _speeds(session: Session, step: Branch) -> list[Line]:
    """Against the strongest, and against eager."""
    if not step.speedup:
        return [[("failed", "bad")] if step.verdict else nodes.result(session, step), []]
    if not session.strongest:
        return [[("not measured", "muted")], nodes.result(session, step)]
    return [nodes.result(session, step) + nodes.so_far(session), [(figures.percent(step.speedup), "muted")]]


def _change(session: Session, step: Branch) -> Line:
    """A repair or a tuning continues the idea above it."""
    if step.kind not in ("repair", "tune"):
        return []
    return [("  repaired" if step.kind == "repair" else f"  tuned {nodes.tuned_values(session, step)}", "muted")]
