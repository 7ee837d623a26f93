"""What was tried and how it went, in a bounded number of lines."""

from collections import Counter

from kerneltui.records.report import faster_timing, inputs_of
from kerneltui.records.session import Branch, Idea, Session

LATEST = 28  # ideas listed from the end
MEMORABLE = 6  # of the older ones: this many of the largest gains, and as many that the operator pruned
REASON = 500  # characters of a failure, enough for the judge's advice at its end
SETTINGS = 10  # of a seed's sweep


def best_of(session: Session, idea: Idea) -> Branch | None:
    correct = [branch for branch in (session.branches[b] for b in idea.branches) if branch.speedup]
    return max(correct, key=lambda branch: branch.speedup or 0.0, default=None)


def untuned(session: Session, branch: Branch) -> Branch:
    """The branch that a tuning was made from, or any other branch itself."""
    return session.branches[branch.parent] if branch.kind == "tune" and branch.parent else branch


def tunings(session: Session, branch: Branch) -> list[Branch]:
    return [change for change in (session.branches[key] for key in branch.changes) if change.kind == "tune"]


def gain(session: Session, idea: Idea) -> float | None:
    """Of the idea's best branch over its seed: 0.25 is a quarter faster."""
    best, seed = best_of(session, idea), session.branches.get(idea.parent or "")
    return best.speedup / seed.speedup - 1 if best and best.speedup and seed and seed.speedup else None


def history(session: Session) -> list[str]:
    ideas = list(session.ideas.values())
    older, latest = ideas[:-LATEST], ideas[-LATEST:]
    winners = sorted(older, key=lambda idea: -(gain(session, idea) or 0.0))[:MEMORABLE]
    pruned = [idea for idea in older if idea.id in session.cuts][-MEMORABLE:]
    shown = {idea.id for idea in winners + pruned}
    lines = [_line(session, idea) for idea in [idea for idea in older if idea.id in shown] + latest]
    if rest := Counter(idea.category or "other" for idea in older if idea.id not in shown):
        lines.insert(0, "older ideas, not listed: " + ", ".join(f"{n} {category}" for category, n in rest.items()))
    return lines


def _line(session: Session, idea: Idea) -> str:
    where = f"round {idea.round}" + (f" on {idea.parent}" if idea.parent else "")
    label = ", ".join(filter(None, [idea.category, {"operator": "operator's", "bank": "bank"}.get(idea.origin)]))
    return f"{where} [{label or 'other'}] {clip(idea.title, 160)} -> {_outcome(session, idea)}"


def _outcome(session: Session, idea: Idea) -> str:
    verdicts = [verdict for b in idea.branches if (verdict := session.branches[b].verdict)]
    best = best_of(session, idea)
    if best and best.verdict and (timing := best.verdict.timing):
        said = f"{best.id} {timing.time_ms:.4g} ms, {timing.speedup:.0%} of eager"
        if other := faster_timing(best.verdict):
            said += f" on {inputs_of(timing)} ({other.time_ms:.4g} ms, {other.speedup:.0%} on {inputs_of(other)})"
        if shapes := [shape.timing.speedup for shape in best.verdict.shapes]:
            said += f" (by size, smallest first: {' '.join(f'{speedup:.0%}' for speedup in shapes)})"
        own = sum(kernel.time_ms or 0.0 for kernel in best.verdict.kernels if kernel.own)
        if best.verdict.keeps_weights and own and not shapes and not session.config.frozen:
            said += f"; it repacks its weights on every call, and its own kernels take {own:.4g} ms"
        change, seed = gain(session, idea), session.branches.get(idea.parent or "")
        if change is not None and seed and seed.verdict and (before := seed.verdict.timing):
            tie = not (timing.beats(before) or before.beats(timing))
            said += ", a tie with its seed" if tie else f", {change:+.1%} speed over its seed"
        said += ", on a disturbed timing" * best.disturbed
        said += ", by older checks that it may now fail" if best.outdated else ""
    elif verdicts:
        earlier = [timing for b in idea.branches if (timing := session.branches[b].overturned)]
        when = "no longer" if earlier else "never"
        said = f"{when} correct ({verdicts[-1].outcome}: {clip(verdicts[-1].reason, REASON)})"
        said += f", timed before at {min(timing.time_ms for timing in earlier):.4g} ms" if earlier else ""
    else:
        said = "not judged" if idea.pruned else "being tried now"
    rejected = idea.pruned or (best and best.pruned)
    return said + ("; pruned by the operator" if rejected else "")


def sweep(session: Session, branch: Branch) -> list[str]:
    """How the `// tune:` values of a branch's code did, the fastest first."""
    written = untuned(session, branch)
    trials = [trial for trial in tunings(session, written) if trial.verdict and not trial.pruned]
    if not trials:
        return []

    def result(trial: Branch) -> str:
        assert trial.source and trial.verdict
        values = " ".join(f"{name}={value}" for name, value in trial.source.tune.items()) or "as first written"
        timing = trial.verdict.timing
        before = f" (timed before at {trial.overturned.speedup:.0%})" if trial.overturned else ""
        return f"{clip(values, 160)}: {f'{timing.speedup:.0%}' if timing else trial.verdict.outcome}{before}"

    ranked = sorted([written, *trials], key=lambda trial: -(trial.speedup or 0.0))[:SETTINGS]
    return [f"Tuned values tried, with their speed against eager: {'; '.join(map(result, ranked))}."]


def clip(text: str, size: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= size else f"{line[: size - 1]}…"
