"""A suite as `list`, `show` and the end of a run report it."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from kerneltui.cli.common.summary import spending, usage_json
from kerneltui.cli.common.text import line, plot_lines, shell_name, table_lines
from kerneltui.policy import curves
from kerneltui.policy import suite as policy
from kerneltui.policy.budget import usage_with_lost
from kerneltui.policy.workbench import against_yours, gain_over_yours
from kerneltui.records.end_to_end import EndToEnd, FormRun
from kerneltui.records.models import Usage
from kerneltui.records.report import bytes_words
from kerneltui.records.strongest import so_far
from kerneltui.records.suite import Suite
from kerneltui.store.catalog import is_shipped
from kerneltui.text import plural


def suite_json(name: str, suite: Suite) -> dict[str, object]:
    return {
        "name": name,
        "kind": "suite",
        "id": suite.id,
        "workload": suite.workload and suite.workload.name,
        "target": suite.config.target,
        "strategy": suite.config.strategy,
        "state": suite.state,
        "stop_reason": (suite.reason or None) if suite.state in ("stopped", "done") else None,
        "stop_cause": suite.stop_cause,
        "waiting_reason": suite.reason if suite.state == "waiting" else None,
        "sessions": [member.session for member in suite.members.values() if member.session],
        "usage": usage_json(policy.suite_usage(suite)),
        "score": msgspec.to_builtins(policy.score(suite)),
        "score_strongest": msgspec.to_builtins(policy.score(suite, strongest=True)),
        "fast_p": fast_p_json(suite, strongest=False),
        "fast_p_strongest": fast_p_json(suite, strongest=True),
        "projected_speedup": policy.projected_speedup(suite),
        "end_to_end": _check_json(suite, suite.end_to_end) if suite.end_to_end else None,
        "members": [_member_json(suite, key) for key in suite.members],
    }


def fast_p_json(suite: Suite, strongest: bool) -> dict[str, float] | None:
    speedups = curves.speedups(suite, strongest)
    return {f"{p:g}": curves.fast_p(speedups, p) for p in curves.FAST_P} if speedups else None


def _usage(suite: Suite, name: str) -> Usage:
    """A member whose session is gone has spent what the suite recorded."""
    return usage_with_lost(suite.sessions[name]) if name in suite.sessions else suite.spent.get(name, Usage())


def _check_json(suite: Suite, check: EndToEnd) -> dict[str, object]:
    parts = {key: list(map(msgspec.structs.asdict, getattr(check, key))) for key in ("blocks", "forms")}
    return msgspec.structs.asdict(check) | parts | {"current": policy.check_is_current(suite)}


def _member_json(suite: Suite, name: str) -> dict[str, object]:
    member, session = suite.members[name], suite.sessions.get(name)
    return {
        "name": name,
        "session": member.session or None,
        "state": policy.member_state(suite, name),
        "reason": policy.refusal_of(suite, name) or None,
        "share": member.share,
        "skipped": name in suite.skipped,
        "favoured": name in suite.favoured,
        "rounds": session.finished_rounds if session else 0,
        "best": session and session.best,
        "speedup": policy.best_speedup(suite, name),
        "speedup_strongest": policy.best_speedup(suite, name, strongest=True),
        "seed": session and session.seed,
        "speedup_seed": gain_over_yours(session),
        "strongest_final": bool(session and session.all_rivals_timed),
        "disturbed": policy.best_is_disturbed(session),
        "usage": usage_json(_usage(suite, name)),
    }


def subject(suite: Suite) -> str:
    searched = plural(policy.score(suite).problems, "block" if suite.workload else "problem")
    return f"{searched} of {suite.workload.name}" if suite.workload else searched


def device_name(suite: Suite) -> str:
    return next((one.baseline.device.name for one in suite.sessions.values() if one.baseline), suite.config.target)


def list_row(path: Path, suite: Suite) -> list[object]:
    """Under the headings of the sessions' table."""
    rounds, check = sum(session.finished_rounds for session in suite.sessions.values()), suite.end_to_end
    if not suite.workload:
        figures = [_percent(policy.score(suite, strongest).geomean) for strongest in (True, False)]
        figures[0] += " (so far)" * (figures[0] != "-" and not policy.rivals_are_timed(suite))
    elif check and check.speedup_strongest:
        figures = [f"{check.speedup_strongest:.0%} of {check.strongest}", _percent(check.speedup)]
    else:
        figures = ["-", _percent(check.speedup if check else None)]
    in_mean = not suite.workload and policy.any_best_is_disturbed(suite.sessions)
    figures[1] += " (disturbed)" * bool(in_mean or (check and check.disturbed))
    state = "shipped" if is_shipped(path) else suite.state
    return [path.stem, f"suite: {subject(suite)}", device_name(suite), state, rounds, *figures]


def _percent(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:.0%}"


def overview(path: Path, suite: Suite, brief: bool = False) -> Iterator[str]:
    """It leads with what was measured of the whole. `brief` keeps that in sight, by leaving out unsearched blocks."""
    yield line(f"{path.stem}: {subject(suite)} on {device_name(suite)}")
    for said in _gain(path, suite) if suite.workload else _scores(suite):
        yield "  " * said.startswith(" ") + line(said)
    state = f"{suite.state}: {suite.reason}" if suite.reason else suite.state
    yield line(state + (f"; {spending(usage)}" if (usage := policy.suite_usage(suite)).tokens else ""))
    yield ""
    header = ["block", "share"] if suite.workload else ["problem"]
    header += ["state", "rounds", "tokens", "of the strongest", "of eager"]
    header += [*["over yours"] * (seeded := _seeded(suite)), "session"]
    shown = [key for key, member in suite.members.items() if member.session or not (brief and suite.workload)]
    yield from table_lines(header, [_row(suite, key, seeded) for key in shown])
    if hidden := len(suite.members) - len(shown):
        yield line(f"and {plural(hidden, 'block')} not searched: kerneltui show {shell_name(path)} says why")
    if not suite.workload and policy.score(suite).correct:
        yield from _fast_p(suite)
    if advice := _next_step(path, suite):
        yield f"\n{line(advice)}"


def _gain(path: Path, suite: Suite) -> Iterator[str]:
    check, current = suite.end_to_end, policy.check_is_current(suite)
    if check and check.speedup and check.time_ms and check.reference_ms:
        over = check.speedup_strongest
        strongest = f"{over:.2f}× the strongest PyTorch ({check.strongest}), " if over else ""
        times = f"{check.time_ms:.4g} ms against {check.reference_ms:.4g}"
        how = check.compiled and f", with {check.compiled} on the patched model"
        yield f"end to end: {strongest}{check.speedup:.2f}× the workload as it is, {times}{how}"
        yield from [f"  that timing was disturbed: {check.disturbed}"] * bool(check.disturbed)
        runs = [FormRun("patched", check.time_ms, check.peak_bytes, check.gpu_ms), *check.forms] if check.forms else []
        for run in runs:
            busy = f", of which the GPU works {run.gpu_ms:.4g}" if run.gpu_ms else ""
            memory = f"; peak memory {bytes_words(run.peak_bytes)}" if run.peak_bytes else ""
            yield f"  {run.name}: {run.time_ms:.4g} ms{busy}{memory}"
    elif check:
        yield f"end to end: {check.verdict.replace('_', ' ')}: {check.reason}"
    else:
        yield "end to end: not measured yet"
    if check and not current and check.verdict != "failed":
        yield "  the best kernels have changed since that was measured"
    if not current and (projected := policy.projected_speedup(suite)):
        idle = suite.state in ("stopped", "done") and not is_shipped(path)
        advice = f". To measure it: kerneltui rejudge {shell_name(path)}" * idle
        yield f"projected from the blocks alone: {projected:.2f}×{advice}"


def _scores(suite: Suite) -> Iterator[str]:
    eager = policy.score(suite)
    yield f"{eager.correct} of {eager.problems} correct ({eager.correct / eager.problems:.0%})"
    rival = "the strongest PyTorch" + " so far" * (not policy.rivals_are_timed(suite))
    doubt = ", disturbed" * policy.any_best_is_disturbed(suite.sessions)
    for against, score in ((rival, policy.score(suite, strongest=True)), ("eager", eager)) if eager.correct else ():
        if score.geomean:
            yield f"against {against}: {score.fast_1:.0%} are faster, geometric mean {score.geomean:.2f}×{doubt}"
        else:
            yield "against the strongest PyTorch: not measured yet"


def _fast_p(suite: Suite) -> Iterator[str]:
    from kerneltui.export.plot import fast_p_plot

    rival = "the strongest" + " so far" * (not policy.rivals_are_timed(suite))
    both = {rival: curves.speedups(suite, True), "eager": curves.speedups(suite, False)}
    known = {f"against {name}": speedups for name, speedups in both.items() if speedups}
    rows = [[name, *(_percent(curves.fast_p(all_, p)) for p in curves.FAST_P)] for name, all_ in known.items()]
    yield from ("", *plot_lines(fast_p_plot(known), rows_a_tick=2), "")
    yield from table_lines(["fast_p, at p =", *(f"{p:g}" for p in curves.FAST_P)], rows)


def _seeded(suite: Suite) -> bool:
    return any(session.seed for session in suite.sessions.values())


def _row(suite: Suite, name: str, seeded: bool) -> list[object]:
    member, session = suite.members[name], suite.sessions.get(name)
    outcomes = suite.end_to_end.blocks if suite.end_to_end else ()
    left_out = next((one.left_out for one in outcomes if one.session == member.session), "")
    note = policy.refusal_of(suite, name) or (left_out and f"left out: {left_out}")
    note = note or "no correct kernel" * bool(session and session.state == "done" and not session.best)
    return [
        name,
        *([_percent(member.share)] if suite.workload else []),
        policy.member_state(suite, name) + ", favoured" * (name in suite.favoured),
        session.finished_rounds if session else "-",
        f"{tokens:,}" if (tokens := _usage(suite, name).tokens) else "-",
        _percent(policy.best_speedup(suite, name, strongest=True))
        + (so_far(session.strongest) if session and session.best else ""),
        _percent(policy.best_speedup(suite, name)) + " (disturbed)" * policy.best_is_disturbed(session),
        *[against_yours(session) or "-"] * seeded,
        line(": ".join(filter(None, [member.session, note])), 200),
    ]


def _next_step(path: Path, suite: Suite) -> str:
    name, verdict = shell_name(path), suite.end_to_end and suite.end_to_end.verdict
    patch = f"for the patch: kerneltui export {name} --as patch --out FOLDER" * (verdict == "correct")
    if is_shipped(path):
        return patch
    if suite.state == "stopped":
        stage = "judge" if policy.queue(suite, "judge") or "the judge stage" in suite.reason else "write"
        return f"to go on: kerneltui resume {name}" + f" --stage {stage}" * (suite.stop_cause == "stage")
    if suite.state == "done" and verdict == "no_gain":
        return f"to measure again, as after a busy spell on the machine: kerneltui rejudge {name}"
    return patch * (suite.state == "done")
