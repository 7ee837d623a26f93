"""The ideas of each round, newest first, under the operator's wishes that have not taken effect."""

from kerneltui.records.session import Session
from kerneltui.tui.lines import Line, spread, toned
from kerneltui.tui.views import figures, nodes

# A row's key is an idea's id, or one of these prefixes and a number or id.
ROUND, HINT, PROMOTION = "round:", "hint:", "promotion:"


def rows(session: Session, by_round: dict[int, list[str]]) -> list[str]:
    keys = [f"{HINT}{number}" for number in (*session.hints, *session.rules)]
    keys += [f"{PROMOTION}{branch}" for branch in session.promotions]
    for number in sorted({*range(len(session.rounds)), *by_round}, reverse=True):
        keys.append(f"{ROUND}{number}")
        keys += by_round.get(number, ())
    return keys


def row(session: Session, key: str, width: int) -> Line:
    if key.startswith(ROUND):
        return _round(session, int(key.removeprefix(ROUND)), width)
    if key.startswith(HINT):
        return _hint(session, int(key.removeprefix(HINT)), width)
    if key.startswith(PROMOTION):
        return spread([(f"▲ {key.removeprefix(PROMOTION)}", "operator")], [("seeds next", "muted")], width)
    idea = session.ideas[key]
    left = [nodes.glyph(session, idea), (" ", ""), *nodes.label(session, idea)]
    correct = sum(session.branches[branch].speedup is not None for branch in idea.branches)
    right = [(f"{idea.category}  ", "muted")] if width >= 72 else []
    right += [(f"{correct}/{len(idea.branches)}" if idea.branches else "   ", "muted")]
    outcome: Line = [("", "")]
    if best := nodes.best_of(session, idea.branches):
        ratio = nodes.gain_over(session, best, idea.parent)
        outcome = figures.gain(ratio) if ratio else nodes.result(session, best)
        if ratio:
            outcome = [(outcome[0][0] + "*" * best.disturbed + "?" * best.outdated, outcome[0][1])]
    right += [(f" {outcome[0][0]:>5}", outcome[0][1])]
    return spread(left, toned(right, "faint") if idea.pruned else right, width)


def _round(session: Session, number: int, width: int) -> Line:
    round_ = session.rounds[number] if number < len(session.rounds) else None
    seeds = f" on {', '.join(round_.seeds)}" if round_ and round_.seeds else ""
    thinking = round_ and not round_.ideas and round_.finished is None and session.state == "running"
    right = [(" thinking…", "warn")] if thinking else []
    return spread([(f"round {number}", "muted bold"), (f"{seeds} ", "muted")], right, width, ("╌", "faint"))


def _hint(session: Session, number: int, width: int) -> Line:
    hint = session.hints.get(number) or session.rules.get(number)
    if hint is None:  # it has just taken effect
        return spread([], [], width)
    when = "every round" if hint.standing else "next" if width < 38 else f"next, on {hint.on or 'the best'}"
    right = [(when, "muted")] if session.config.models else [("waits for a model", "warn")]
    return spread([(f"{'§' if hint.standing else '✎'} {hint.text}", "operator")], right, width)
