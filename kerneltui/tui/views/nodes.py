"""One idea or branch in a few words. Every state has its own glyph, so none depends on colour."""

from statistics import mode

from kerneltui.policy.history import tunings, untuned
from kerneltui.records.session import Branch, Idea, Session
from kerneltui.records.strongest import EAGER
from kerneltui.records.verdict import Outcome
from kerneltui.tui.lines import Line, Span, clip, measure, toned
from kerneltui.tui.views import figures

NAMED = 22  # the most room that a tuning's names get in a label
OUTCOMES: dict[Outcome, tuple[str, str, str]] = {  # glyph, tone, words
    "correct": ("✓", "good", "correct"),
    "wrong": ("✗", "bad", "wrong"),
    "rejected": ("⊘", "bad", "rejected"),
    "build_failed": ("!", "warn", "build failed"),
    "crashed": ("↯", "bad", "crashed"),
    "timeout": ("∞", "warn", "timed out"),
}
STAGES = {"writing": "○", "building": "◔", "judging": "◕", "cancelled": "–"}
VERDICT_FILTERS = ("", "correct", "failed", "pending", "pruned")


def glyph(session: Session, node: Idea | Branch) -> Span:
    if node.pruned:
        return "✂", "faint"
    if isinstance(node, Idea):
        return ("✎", "operator") if node.origin == "operator" else ("◆", "info")
    if node.id == session.best:
        return "★", "best bold"
    if node.outdated:
        return "?", "warn"
    if node.verdict:
        return OUTCOMES[node.verdict.outcome][:2]
    return STAGES[node.stage], "faint" if node.cancelled else "warn"


def lead(session: Session) -> float:
    """The speedup over eager that reads as 100%. Until the strongest is measured, figures are against eager."""
    return session.strongest.lead if session.strongest else 1.0


def against(session: Session) -> str:
    return session.strongest.name if session.strongest else EAGER


def short_name(form: str) -> str:
    """A form of PyTorch, for a narrow place."""
    first, *more = form.replace("torch.compile max-", "max-").removeprefix("torch.").split(" + ")
    return first + "+" * bool(more)


def so_far(session: Session) -> Line:
    """Follows a figure that may fall, since some forms of PyTorch are still to be timed."""
    return [(" so far", "warn")] if session.strongest and not session.strongest.final else []


def rival(session: Session, width: int) -> Line:
    """A table's cell. The name gives way to the mark."""
    mark = so_far(session)
    return [*clip([(short_name(against(session)), "muted")], width - measure(mark)), *mark]


def result(session: Session, branch: Branch) -> Line:
    """Its percentage of the strongest PyTorch, or else how it failed or how far it is."""
    if branch.speedup is not None:
        speedup = branch.speedup / lead(session)
        tone = "best bold" if branch.id == session.best else "good" if speedup >= 1 else ""
        said = ("≈" if ties_best(session, branch) else "") + figures.percent(speedup)
        said += "*" * branch.disturbed
        return [(f"{said}?", "warn")] if branch.outdated else [(said, tone)]
    if branch.verdict:
        _, tone, words = OUTCOMES[branch.verdict.outcome]
        return [(words, tone)]
    if branch.cancelled:
        return [("cancelled", "faint")]
    return [(f"{branch.stage}…", "warn")] if session.state == "running" else [(f"awaits {branch.stage}", "muted")]


def ties_best(session: Session, branch: Branch) -> bool:
    """Whether it reads faster than the best, which it would be if their intervals did not overlap."""
    return not branch.pruned and (gain_over(session, branch, session.best) or 0) > 1


def label(session: Session, node: Idea | Branch, on_best_line: bool = False) -> Line:
    """What follows the glyph."""
    weight = "bold" if on_best_line else ""
    if isinstance(node, Idea):
        line = [(node.title, f"{'operator' if node.origin == 'operator' else ''} {weight}")]
    else:
        line = [(node.id, "best bold" if on_best_line else "")]
        line += [(" ▲", "operator bold")] if node.promoted else []
        line += [(f" {node.kind}", "info")] if node.kind in ("repair", "tune", "seed") else []
        author = tuned_values(session, node) or node.model
        if len(author) > NAMED and node.kind == "tune" and node.source:  # cut short, siblings would read the same
            author = _unusual_values(session, node) or author
        line += [(f" {author}", "operator" if node.model == "operator" else "muted")]
        line += [(f" = {node.same_as}", "muted")] if node.same_as else []
    return toned(line, "faint strike" if node.id in session.cuts else "faint") if node.pruned else line


def tuned_values(session: Session, branch: Branch) -> str:
    """What a tuning set, without the values that its parent had set the same."""
    if branch.kind != "tune" or not branch.source:
        return ""
    parent = session.branches.get(branch.parent or "")
    before = parent.source.tune if parent and parent.source else {}
    return " ".join(f"{name}={value}" for name, value in branch.source.tune.items() if before.get(name) != value)


def _unusual_values(session: Session, branch: Branch) -> str:
    """Those of a tuning's values that are not the commonest in its sweep."""
    sweep = [trial.source.tune for trial in tunings(session, untuned(session, branch)) if trial.source]
    values = branch.source.tune if branch.source else {}
    return " ".join(f"{name}={value}" for name, value in values.items() if mode(t.get(name) for t in sweep) != value)


def best_of(session: Session, branches: list[str]) -> Branch | None:
    """The session's best if it is among them, though a tie may read higher. A pruned one only if there is no other."""
    timed = (branch for branch in map(session.branches.__getitem__, branches) if branch.speedup)
    return max(timed, key=lambda branch: (branch.id == session.best, not branch.pruned, branch.speedup), default=None)


def gain_over(session: Session, branch: Branch, other: str | None) -> float | None:
    before = session.branches[other].speedup if other else None
    return branch.speedup / before if branch.speedup and before else None


def matches(session: Session, node_id: str, words: list[str], verdict: str) -> bool:
    """The tree's filter: a class of verdict, and words that must all occur in the node or its idea."""
    node = session.node(node_id)
    if node is None or (verdict and verdict != _verdict_class(node)):
        return False
    if not words:
        return True
    idea = node if isinstance(node, Idea) else session.ideas[node.idea]
    text = f"{node.id} {node.model} {idea.title} {idea.category} {idea.origin}"
    if isinstance(node, Branch):
        text += f" {node.kind} {'outdated' * node.outdated} "
        text += f"{OUTCOMES[node.verdict.outcome][2]} {node.verdict.reason}" if node.verdict else node.stage
    text = text.lower()
    return all(word in text for word in words)


def _verdict_class(node: Idea | Branch) -> str:
    if node.pruned:
        return "pruned"
    if isinstance(node, Idea) or node.stage == "cancelled":
        return ""
    return "pending" if not node.verdict else "correct" if node.verdict.outcome == "correct" else "failed"
