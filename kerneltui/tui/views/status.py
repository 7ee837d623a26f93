"""The lines above and below the panes: where the search stands, and what it will do next."""

import shlex
from pathlib import Path

from kerneltui.hardware.targets import TARGETS
from kerneltui.policy.budget import usage_with_lost
from kerneltui.policy.plan import Plan
from kerneltui.policy.workbench import is_workbench
from kerneltui.records.config import SearchConfig
from kerneltui.records.models import Usage
from kerneltui.records.report import judged_sizes, sizes_words
from kerneltui.records.session import Session
from kerneltui.records.suite import Suite
from kerneltui.settings.local_state import is_own
from kerneltui.store.catalog import command_word, is_shipped
from kerneltui.text import plural
from kerneltui.tui.keys import Keymap
from kerneltui.tui.lines import Line, clean, clip, flow, join, measure, spread, wrap
from kerneltui.tui.views import figures, nodes

STATES = {"running": ("●", "good"), "waiting": ("◐", "warn"), "stopped": ("■", "muted"), "done": ("✓", "info")}
FOREIGN = "{name} was not made on this machine. Its problem file and kernels would run here, as you."


def device(session: Session) -> str:
    return session.baseline.device.name.removeprefix("NVIDIA ") if session.baseline else session.config.target


def state(session: Session | Suite) -> Line:
    mark, tone = STATES[session.state]
    return [(f"{mark} {'paused' if session.paused and session.state == 'waiting' else session.state}", f"{tone} bold")]


def strategy(config: SearchConfig) -> Line:
    return [(config.strategy, "info")] if config.independent else []


def header(name: str, session: Session, reviewing: bool, width: int) -> list[Line]:
    baseline = session.baseline
    title = [(name, "bold")] + ([] if session.problem.name in name else [(f" {session.problem.name}", "muted")])
    place = join([title, clip([(device(session), "")], 26), [(baseline.grade, "")] if baseline else []])
    place = join([place, [("backward" * session.config.backward, "")], strategy(session.config)])
    mode = [("◀ review", "operator bold")] if reviewing else state(session)
    progress, best = _progress(session), _best(session, width >= 140)
    used = spent(session.config, usage_with_lost(session), session.running_seconds)
    left, right = join([place, progress, best]), join([used, mode])
    if measure(left) + measure(right) + 2 <= width:
        return [spread(left, right, width)]
    return [spread(place, join([progress, mode]), width), spread(best, used, width)]


def _progress(session: Session) -> Line:
    if not session.rounds and is_workbench(session):
        return [("workbench", "muted")]
    if not session.rounds:
        return [(plural(session.config.rounds, "round"), "muted")]
    if session.state == "done":
        return [(plural(len(session.rounds), "round"), "")]
    now = session.rounds[-1]
    line = [(f"round {now.number}", ""), (f" ({now.number + 1} of {session.config.rounds})", "muted")]
    stages = [session.branches[branch].stage for branch in now.branches]
    if now.finished is None and stages:
        done = sum(stage in ("judged", "cancelled") for stage in stages)
        line += [(" ", ""), *figures.meter(done / len(stages), 6, "good"), (f" {done}/{len(stages)}", "muted")]
    return line


def _best(session: Session, roomy: bool) -> Line:
    best = session.branches.get(session.best or "")
    if not best or not best.verdict or not best.verdict.timing:
        return [("no correct kernel yet", "muted")]
    timing, share = best.verdict.timing, best.verdict.limit_share
    limit = "est. limit" if share and share > 1 else "limit"
    details = figures.millis(timing.time_ms) + (f", {figures.percent(share)} of {limit}" if share else "")
    line = [("best ", "muted"), (figures.percent(timing.speedup / nodes.lead(session)), "best bold")]
    line.append((f" of {nodes.against(session) if roomy else nodes.short_name(nodes.against(session))}", ""))
    if not session.all_rivals_timed:
        line.append((" so far" if session.strongest else ", strongest not measured", "muted"))
    elif nodes.lead(session) == 1:
        line.append((", the strongest", "muted"))
    line += [(" outdated", "warn")] if best.outdated else []
    line += [(", disturbed", "warn")] if timing.disturbed else []
    if best.id == session.seed:
        line.append((", yours", "operator"))
    elif ratio := nodes.gain_over(session, best, session.seed):
        line += [(" ", ""), *figures.gain(ratio), (" over yours", "muted")]
    if nodes.lead(session) > 1:
        details = f"{figures.percent(timing.speedup)} of eager, {details}"
    return [*line, (f" ({details})", "muted")]  # last, so that a narrow screen cuts these and not the gain


def spent(config: SearchConfig, usage: Usage, seconds: float) -> Line:
    parts = []
    if usage.tokens or config.max_tokens:
        cap = f"/{figures.count(config.max_tokens)}" if config.max_tokens else ""
        parts.append([(figures.tokens(usage), ""), (f"{cap} tok", "muted")])
    if usage.cost_usd is not None or config.max_usd:
        cap = f"/${config.max_usd:g}" if config.max_usd else ""
        parts.append([(figures.dollars(usage.cost_usd or 0), ""), (cap, "muted")])
    if config.max_minutes:
        parts.append([(f"{seconds / 60:.0f}", ""), (f"/{config.max_minutes:g} min", "muted")])
    return join(parts, " ")


def notices(session: Session, width: int) -> list[Line]:
    """What a newcomer must know to read the figures rightly."""
    target, parts = TARGETS[session.config.target], []
    if not session.config.models and (session.bank.entries if session.bank else not session.seed):
        parts.append(
            [("No model:", "warn bold"), (" ideas and kernels come from the bank, built and timed live.", "warn")]
        )
    if session.target_reason and (not target.uses_card or not session.finished_rounds):
        parts.append([(f"Target {session.config.target}: ", ""), (session.target_reason.rstrip(".") + ".", "muted")])
    if session.baseline and session.baseline.sizes:
        asked = {name: str(high) for name, (_, high) in session.problem.ranges.items()} | session.problem.sizes
        smaller = target.smaller_sizes and session.baseline.sizes.items() - asked.items()
        sizes = sizes_words(judged_sizes(session.baseline))
        sizes += " (speedups are geometric means)" * bool(session.baseline.timed_sizes)
        parts.append([("Smaller sizes: " if smaller else "Sizes: ", ""), (sizes, "muted")])
    return flow((clip(part, 2 * width - 20) for part in parts), width)


def exhausted(session: Session) -> bool:
    """Whether it is done, and has been given neither more rounds nor a kernel to judge since."""
    extended = session.extended_at == len(session.rounds) < session.config.rounds
    return session.state == "done" and not extended and not session.submissions


def outlook(session: Session, plan: Plan | None, keymap: Keymap, now: float, writable: bool, width: int) -> list[Line]:
    """The gate, or why the search is not running."""
    reason = [(session.pause_reason, "bad")] if session.pause_reason else [(session.reason, "")]
    if gate := session.gate:
        return _gate(session, plan, keymap, gate.deadline and gate.deadline - now, width)
    if session.stop_requested and session.state in ("running", "waiting"):
        parts = [[("Stopping…", "warn bold")]]
    elif session.state == "running":
        pausing = [("Pausing when the work under way is done", "warn")] if session.paused else []
        parts = [pausing, [(session.reason, "muted")] if not session.rounds else []]
    elif not writable:
        parts = [state(session), reason, [("read-only", "muted")]]
    elif is_workbench(session) and session.state == "waiting" and not session.paused:
        parts = [[("◐ Waiting for your next kernel", "warn bold")], hints(keymap, edit="edit", plan="add a model")]
    elif is_workbench(session):
        parts = [state(session), reason, hints(keymap, go="continue")]
    elif exhausted(session):
        parts = [state(session), reason, hints(keymap, add_round="add a round")]
    else:
        parts = [state(session), reason, hints(keymap, go="continue")]
    return flow(parts, width)[:4]


def _gate(session: Session, plan: Plan | None, keymap: Keymap, left: float | None, width: int) -> list[Line]:
    gate = session.gate
    if gate and gate.kind == "ideas":
        keys = hints(keymap, go="write them", edit="edit", prune="drop")
        return flow([[("◐ The ideas are held.", "warn bold")], [("No code is paid for yet.", "")], keys], width)
    number = len(session.rounds)
    if left is None or session.paused:
        when = [(f"◐ Round {number} waits for you", "warn bold")]
    elif gate and gate.held:
        when = [
            (f"◐ Round {number} is held", "warn bold"),
            (f": it starts in {figures.clock(left)} without a key", "muted"),
        ]
    else:
        when = [(f"◐ Round {number} in {figures.clock(left)}", "warn bold"), (" (any key holds it)", "muted")]
    lines = flow([when, hints(keymap, go="start now", plan="change")], width)
    return lines + (wrap(plan_summary(session, plan), width)[:2] if plan else [])


def plan_summary(session: Session, plan: Plan) -> Line:
    seeds = [[(seed, ""), (" ", ""), *nodes.result(session, session.branches[seed])] for seed in plan.seeds]
    cost = [f"{figures.count(plan.estimated_tokens)} tok" if plan.estimated_tokens else ""]
    cost += [figures.dollars(plan.estimated_usd) if plan.estimated_usd else ""]
    return join([
        [("seeds ", "muted"), *join(seeds, ", ")] if seeds else [],
        [(f"{plural(plan.ideas, 'idea')}, {plural(plan.branches, 'branch')}", "")],
        [(plural(len(plan.hints), "hint"), "operator")] if plan.hints else [],
        [("about ", "muted"), (" ".join(cost).strip(), "")] if any(cost) else [],
    ])  # fmt: skip


def review(past: Session, live: Session, keymap: Keymap, width: int) -> list[Line]:
    when = f"◀ Round {max(0, len(past.rounds) - 1)}, {figures.clock(past.running_seconds)} into the search"
    behind = f"{plural(len(live.branches) - len(past.branches), 'branch')} still to come"
    behind = behind if len(live.branches) > len(past.branches) else ""
    keys = hints(keymap, earlier="earlier", later="later", back="now")
    return flow([[(when, "operator bold")], [(behind, "muted")], keys], width)


def hints(keymap: Keymap, **labels: str) -> Line:
    return key_hints({keymap[action]: label for action, label in labels.items()})


def key_hints(labels: dict[str, str]) -> Line:
    return join(([(key, "info bold"), (f" {label}", "muted")] for key, label in labels.items()), "  ")


def key_bar(keymap: Keymap, labels: dict[str, str], last: dict[str, str], width: int) -> Line:
    """As many of the keys as fit beside the ones that always show."""
    right = hints(keymap, **last)
    shown = dict(labels)
    while shown and measure(hints(keymap, **shown)) + measure(right) + 2 > width:
        shown.popitem()
    return spread(hints(keymap, **shown), right, width)


def trusted(path: Path, session: Session) -> bool:
    return is_own(session.id) or is_shipped(path)


def foreign_code(path: Path, session: Session) -> str:
    """The warning before an engine starts on someone else's session."""
    warning = FOREIGN.format(name=path.stem)
    uses = {f"{spec.base_url} with the key in ${spec.key_env}" for spec in session.config.models if spec.base_url}
    return f"{warning} It calls {' and '.join(sorted(uses))}." if uses else warning


def farewell(path: Path, session: Session | Suite) -> str:
    """What the terminal says once the screen has closed."""
    name = shlex.quote(clean(command_word(path)))
    kind, gate = ("suite", None) if isinstance(session, Suite) else ("search", session.gate)
    if session.state not in ("running", "waiting") or session.stop_requested:
        now = "stopping" if session.stop_requested else session.state
        return f"The {kind} is {now}. Review it: kerneltui attach {name}"
    waits = session.paused or (gate and gate.deadline is None)
    bench = isinstance(session, Session) and is_workbench(session)
    lines = [
        f"Detached. The {kind} waits for you."
        if waits or (bench and session.state == "waiting")
        else f"Detached. The {kind} goes on."
    ]
    lines += [f"  return:    kerneltui attach {name}"]
    lines += [f"  continue:  kerneltui steer {name} continue"] if waits else []
    lines += [f"  submit:    kerneltui steer {name} submit CANDIDATE"] if bench else []
    return "\n".join([*lines, f"  stop:      kerneltui steer {name} stop"])
