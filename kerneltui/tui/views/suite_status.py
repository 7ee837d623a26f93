"""The lines above and below a suite's members: what it has gained and spent, and where it stands."""

from collections import Counter

from kerneltui.policy.suite import (
    any_best_is_disturbed,
    check_is_current,
    projected_speedup,
    rivals_are_timed,
    score,
    suite_usage,
)
from kerneltui.records.strongest import EAGER
from kerneltui.records.suite import Suite
from kerneltui.text import plural
from kerneltui.tui.keys import Keymap
from kerneltui.tui.lines import Line, clip, flow, join, measure, spread
from kerneltui.tui.views import figures, members, status


def subject(suite: Suite) -> str:
    return suite.workload.name if suite.workload else plural(len(suite.members), "problem")


def device(suite: Suite) -> str:
    measured = (session for session in suite.sessions.values() if session.baseline)
    return next(map(status.device, measured), suite.config.target)


def header(name: str, suite: Suite, loaded: bool, width: int) -> list[Line]:
    """Totals wait until every session is read."""
    run = [(figures.millis(suite.total_ms), ""), (" a run", "muted")] if suite.total_ms else []
    place = join(
        [
            [(name, "bold"), (f" {subject(suite)}" * (subject(suite) != name), "muted")],
            run,
            clip([(device(suite), "")], 26),
        ]
    )
    place = join([place, status.strategy(suite.config)])
    spent = status.spent(suite.config, suite_usage(suite), suite.running_seconds) if loaded else []
    below = gains(suite, width) if loaded else [clip([("reading its sessions…", "muted")], width)]
    return [spread(place, join([spent, status.state(suite)]), width), *below]


def gains(suite: Suite, width: int) -> list[Line]:
    """On one line where they fit."""
    lines = _run_gains(suite) if suite.workload else _scores(suite)
    return [both] if measure(both := join(lines, "   ")) <= width else [clip(line, width) for line in lines]


def _run_gains(suite: Suite) -> list[Line]:
    projected, check = projected_speedup(suite), suite.end_to_end
    hope = [(figures.percent(projected), "bold"), (" of eager", "")] if projected else [("no kernel yet", "muted")]
    if not check:
        found = [("nothing" if suite.state == "done" else "when the searches end", "muted")]
    elif not check.speedup:
        found = [(check.verdict.replace("_", " "), "warn bold"), (f": {check.reason}" * bool(check.reason), "warn")]
    elif check.speedup_strongest and check.strongest not in (None, EAGER):
        found = [(figures.percent(check.speedup_strongest), "best bold"), (f" of {check.strongest}", "")]
        found.append((f", {figures.percent(check.speedup)} of eager", "muted"))
    else:
        found = [(figures.percent(check.speedup), "best bold"), (" of eager", "")]
    found += [(", disturbed", "warn")] * bool(check and check.disturbed)
    hope += [(", disturbed", "warn")] * any_best_is_disturbed(suite.sessions)
    stale = check and check.verdict != "failed" and not check_is_current(suite)
    label = ("measured with earlier kernels ", "warn") if stale else ("measured ", "muted")
    return [[("projected ", "muted"), *hope], [label, *found]]


def _scores(suite: Suite) -> list[Line]:
    eager = score(suite)
    lines = [[(f"{eager.correct} of {eager.problems}", "bold"), (" correct", "")]]
    rival = "the strongest" + " so far" * (not rivals_are_timed(suite))
    for name, result in ((rival, score(suite, strongest=True)), (EAGER, eager)):
        if result.geomean and result.fast_1 is not None:
            faster = f", faster on {figures.percent(result.fast_1)}"
            mean = (figures.percent(result.geomean), "best bold" if len(lines) == 1 else "bold")
            lines.append([("geomean ", "muted"), mean, (f" of {name}", ""), (faster, "muted")])
    lines[-1] += [(", disturbed", "warn")] * any_best_is_disturbed(suite.sessions)
    return [join(lines[:2], "   "), *lines[2:]]


def tally(suite: Suite) -> Line:
    counts = Counter(members.state(suite, name) for name in suite.members)
    return join([(f"{counts[word]} {word}", "muted")] for word in members.STATES if counts[word])


def held(suite: Suite) -> bool:
    """Whether it, or one of its searches, waits for the operator."""
    return suite.paused or any(s.state == "waiting" and (s.paused or s.gate) for s in suite.sessions.values())


def outlook(name: str, suite: Suite, keymap: Keymap, writable: bool, width: int) -> list[Line]:
    """Why the suite is not running, and what to do next."""
    if suite.stop_requested and suite.state in ("running", "waiting"):
        return [[("Stopping…", "warn bold")]]
    if suite.state == "running" and not held(suite):
        return flow([[(suite.reason, "muted")]], width)[:2]
    if writable and suite.state != "done":
        advice = status.hints(keymap, go="continue")
    else:
        gained = suite.end_to_end and suite.end_to_end.kept
        advice = [(f"kerneltui export {name} --as patch --out FOLDER", "info")] if gained else []
    mode = [] if writable else [("read-only", "muted")]
    return flow([status.state(suite), [(suite.reason, "")], mode, advice], width)[:3]
