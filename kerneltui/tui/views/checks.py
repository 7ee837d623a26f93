"""What the judge found: of a branch, of an idea's branches, or of the problem itself."""

import re

from kerneltui.problem.ranges import describe_ranges, judged_ranges
from kerneltui.records.counters import KERNEL, parted
from kerneltui.records.problem import TensorInfo
from kerneltui.records.report import KEEPS_WEIGHTS, OUTDATED, bytes_words, faster_timing, inputs_of
from kerneltui.records.session import Branch, Idea, Session
from kerneltui.records.strongest import strongest_words
from kerneltui.records.verdict import Check, KernelInfo, Timing, Verdict
from kerneltui.text import plural
from kerneltui.tui.lines import Line, fit, flow, join, paragraphs, spread, wrap
from kerneltui.tui.views import figures, nodes, sizes

STATUS = {"passed": ("✓", "good"), "failed": ("✗", "bad"), "warned": ("!", "warn"), "skipped": ("–", "muted")}
WAITING = {
    "writing": "Its model is writing it.",
    "building": "It is with the compiler.",
    "judging": "It is built, and waits for its checks and timing.",
    "cancelled": "It was cancelled before it was judged.",
}


def describe(session: Session, node_id: str, width: int, height: int) -> list[Line]:
    """The fullest account that fits; when none does, the compact one, which scrolls."""
    node = session.node(node_id)
    for roomy in (True, False):
        if isinstance(node, Branch):
            sections = _branch(session, node, width, height, roomy)
        else:
            sections = _idea(session, node, width) if node else _problem(session, width)
        sections = [section for section in sections if section]
        spaced = [line for section in sections for line in [[], *section]][1:]
        if len(spaced) <= height:
            return spaced
    return [line for section in sections for line in section]


def _branch(session: Session, branch: Branch, width: int, height: int, roomy: bool) -> list[list[Line]]:
    verdict = branch.verdict
    if verdict is None:
        head = [nodes.glyph(session, branch), (" ", ""), *nodes.result(session, branch)]
        story = paragraphs(WAITING[branch.stage], width, "muted") if session.state == "running" else []
        return [[head, *story], _kernels(branch.build.kernels if branch.build else (), width)]
    return [
        _summary(verdict, width, roomy),
        *(_speed(session, branch, verdict, width, min(6, max(3, height // 5))) if verdict.speedup else []),
        _warnings(verdict, width),
        _check_table(verdict.checks, width) if roomy else flow(map(_chip, verdict.checks), width),
        _kernels(verdict.kernels or (branch.build.kernels if branch.build else ()), width),
        _kernelbench(verdict, width),
        _counters(branch.counters or {}, verdict.kernels, width),
    ]


def _speed(session: Session, branch: Branch, verdict: Verdict, width: int, rows: int) -> list[list[Line]]:
    """The pictures come first, so that a small pane shows them without scrolling."""
    race, notes = _race(session, width, branch, verdict.timing), _timing_notes(session, branch, verdict, width)
    pictures = [sizes.plot(session, verdict, width, rows), _memory(branch, verdict, width)]
    if not any(pictures):
        return [race + notes, sizes.listing(session, verdict, width)]
    return [race, *pictures, notes, sizes.listing(session, verdict, width)]


def _summary(verdict: Verdict, width: int, roomy: bool) -> list[Line]:
    mark, tone, words = ("?", "warn", "outdated") if verdict.outdated else nodes.OUTCOMES[verdict.outcome]
    parts: list[Line] = [
        [(f"{mark} {words}", f"{tone} bold")],
        [(verdict.grade or "", "")],
        [(plural(len(verdict.warnings), "warning"), "warn")] if verdict.warnings else [],
        [("error ", "muted"), (figures.error(verdict.error), "")] if verdict.error is not None else [],
        [("re-timed", "muted")] if verdict.confirmed else [],
    ]
    lines = flow(parts, width, " · ")[: None if roomy else 1] + paragraphs(verdict.reason, width)
    lines += paragraphs(f"{OUTDATED} It is judged again before it seeds.", width, "warn") if verdict.outdated else []
    return lines + _mismatch([check for check in verdict.checks if check.status == "failed"], width)


def _mismatch(checks: list[Check], width: int) -> list[Line]:
    if not (mismatch := next((check.mismatch for check in checks if check.mismatch), None)):
        return []
    where = [(f"output {mismatch.output} at ", "muted"), (str(list(mismatch.index)), "")]
    return flow([where, _fact("expected", mismatch.expected), _fact("got", mismatch.got, "bad")], width)


def _warnings(verdict: Verdict, width: int) -> list[Line]:
    warnings = list(verdict.warnings)
    if verdict.timing and (cause := verdict.timing.disturbed) and not any(cause in said for said in warnings):
        warnings.append(cause)
    return [line for warning in warnings for line in wrap([(f"! {warning}", "warn")], width, 2)]


def _fact(name: str, value: str, tone: str = "") -> Line:
    return [(f"{name} ", "muted"), (value, tone)]


def _race(session: Session, width: int, branch: Branch | None = None, timing: Timing | None = None) -> list[Line]:
    """Bars of speed for the branch and its baselines, with the strongest PyTorch as 100%."""
    baseline = session.baseline
    eager = timing.reference_ms if timing else baseline.eager_ms if baseline else 0.0
    strongest = eager / nodes.lead(session)
    runners = [
        (branch.id, timing.time_ms, "best" if branch.id == session.best else "good") if branch and timing else None,
        (nodes.short_name(nodes.against(session)), strongest, "info") if strongest < eager else None,
        ("eager", eager, "muted"),
        ("limit", baseline.limit_ms, "operator") if baseline else None,
    ]
    timed = [runner for runner in runners if runner and runner[1] > 0]
    fastest = min((ms for _, ms, _ in timed), default=0.0)
    label = max(8, min(width // 3, 1 + max((len(name) for name, _, _ in timed), default=0)))
    return [
        [
            *fit([(name, tone)], label - 1),
            (" ", ""),
            *figures.meter(fastest / ms, max(0, width - label - 16), tone, " "),
            (f"{figures.millis(ms):>9}", ""),
            (f"{figures.percent(strongest / ms):>7}", tone),
        ]
        for name, ms, tone in timed
    ]


def _memory(branch: Branch, verdict: Verdict, width: int) -> list[Line]:
    own, eager = verdict.peak_bytes, verdict.reference_peak_bytes
    if own is None or eager is None:
        return []
    bars = [(branch.id, own, "good" if own <= eager else "warn"), ("eager", eager, "muted")]
    return [[("Peak memory", "bold")]] + [
        [
            *fit([(name, tone)], 8),
            *figures.meter(size / max(own, eager, 1), max(0, width - 24), tone, " "),
            (f"{bytes_words(size):>9}", ""),
            (f"{figures.percent(size / eager) if eager else '':>7}", tone),
        ]
        for name, size, tone in bars
    ]


def _rivals(session: Session, width: int) -> list[Line]:
    lines = wrap([(strongest_words(session.strongest), "muted")], width)
    for rival in session.rivals:
        time = (figures.millis(rival.time_ms), "") if rival.time_ms else ("does not count", "warn")
        lines.append(spread([(rival.name, "info" if rival.name == nodes.against(session) else "")], [time], width))
    return lines


def _timing_notes(session: Session, branch: Branch, verdict: Verdict, width: int) -> list[Line]:
    parts, lead = [], nodes.lead(session)
    if timing := verdict.timing:
        low, high = timing.speedup_low / lead, timing.speedup_high / lead
        parts.append(_fact("95% interval", f"{low:.{int(high < 5)}%}–{high:.{int(high < 5)}%}"))
        parts += [[(figures.percent(timing.speedup), ""), (" of eager", "muted")]] if lead > 1 else []
    if nodes.ties_best(session, branch):
        parts.append([(f"a tie with {session.best}", "muted")])
    if ratio := nodes.gain_over(session, branch, branch.parent):
        parts.append([*figures.gain(ratio), (f" over {branch.parent}", "muted")])
    shares = {
        "of the estimated limit" if (verdict.limit_share or 0) > 1 else "of the limit": verdict.limit_share,
        "of PyTorch at this precision": verdict.loose_speedup,
        "in its own kernels": verdict.own_share if (verdict.own_share or 1) < 0.995 else None,
    }
    parts += [[(figures.percent(share), ""), (f" {words}", "muted")] for words, share in shares.items() if share]
    parts += [_fact(also.shape, f"{figures.millis(also.time_ms)} {also.speedup:.0%} of eager") for also in verdict.also]
    lines = flow(parts, width, " · ")
    if timing and (other := faster_timing(verdict)):
        ranks = [(figures.percent(timing.speedup / lead), ""), (f" on {inputs_of(timing)}, which ranks", "muted")]
        beside = [(figures.percent(other.speedup / lead), ""), (f" on {inputs_of(other)}", "muted")]
        lines = [*wrap(ranks, width, 2), *wrap(beside, width, 2), *lines]
    return lines + (paragraphs(KEEPS_WEIGHTS, width, "muted") if verdict.keeps_weights else [])


def _chip(check: Check) -> Line:
    mark, tone = STATUS[check.status]
    return [(f"{mark} ", tone), (check.name, "" if check.status == "passed" else tone)]


def _check_table(checks: tuple[Check, ...], width: int) -> list[Line]:
    lines = []
    for check in checks:
        figures_ = [(figures.error(check.error), "bad" if check.status == "failed" else "")]
        if check.error is not None and check.allowed is not None:
            figures_.append(
                (f" {'≤' if check.error <= check.allowed else '>'} {figures.error(check.allowed)}", "muted")
            )
        lines.append(spread(_chip(check), figures_, width))
        if check.detail and check.status in ("warned", "skipped"):  # a failure's detail is the verdict's reason
            lines += wrap([("  ", ""), (check.detail, "muted")], width, 2)
        if check.status == "warned":
            lines += [[("  ", ""), *line] for line in _mismatch([check], width - 2)]
    return lines


def _kernels(kernels: tuple[KernelInfo, ...], width: int) -> list[Line]:
    lines = []
    for kernel in kernels:
        time = [(figures.millis(kernel.time_ms), "")] if kernel.time_ms else []
        lines.append(spread([(kernel.name, "info" if kernel.own else "muted")], time, width))
        spills = [(f"{kernel.spill_bytes} B spilled", "warn")] if kernel.spill_bytes else [("no spills", "muted")]
        facts = [
            [(f"{kernel.registers} regs", "muted")] if kernel.registers is not None else [],
            spills if kernel.spill_bytes is not None else [],
            [(f"{kernel.occupancy:.0%} occupancy", "muted")] if kernel.occupancy is not None else [],
            [(f"{kernel.shared_bytes / 1024:.3g} KiB shared", "muted")] if kernel.shared_bytes else [],
        ]
        lines += [[("  ", ""), *line] for line in flow(facts, width - 2, " · ")]
    return lines


def _counters(counters: dict[str, str], kernels: tuple[KernelInfo, ...], width: int) -> list[Line]:
    def rows(found: dict[str, str]) -> list[Line]:
        return [spread([(key, "muted")], [(value, "")], width) for key, value in found.items() if key != KERNEL]

    launches, load = parted(counters)
    own = [re.split(r"[<(]", kernel.name)[0].rpartition("::")[2] for kernel in kernels if kernel.own]
    lines = []
    for launch in launches:
        name = launch.get(KERNEL, "")
        lines.append(fit([("Nsight Compute ", "bold"), (name, "info")], width))
        if name and own and not any(kernel in name for kernel in own):
            lines += wrap([("! these are not of a kernel of this branch", "warn")], width, 2)
        lines += rows(launch)
    return lines + ([fit([("Called without a pause", "bold")], width), *rows(load)] if load else [])


def _kernelbench(verdict: Verdict, width: int) -> list[Line]:
    tests = {"1e-4": verdict.kernelbench_1e4, "1e-2": verdict.kernelbench_1e2}
    marks = [
        [STATUS["passed" if passed else "failed"], (f" {name}", "")]
        for name, passed in tests.items()
        if passed is not None
    ]
    return flow([[("KernelBench's test", "muted")], *marks], width) if marks else []


def _idea(session: Session, idea: Idea, width: int) -> list[list[Line]]:
    branches = [session.branches[branch] for branch in idea.branches]
    rows = [
        spread([nodes.glyph(session, b), (" ", ""), *nodes.label(session, b)], nodes.result(session, b), width)
        for b in branches
    ]
    best = nodes.best_of(session, idea.branches)
    race = _race(session, width, best, best.verdict.timing) if best and best.verdict else []
    return [rows or [[("No branch yet.", "muted")]], race]


def _problem(session: Session, width: int) -> list[list[Line]]:
    baseline = session.baseline
    if baseline is None:
        return [paragraphs("PyTorch has not been measured yet.", width, "muted")]
    rule = [_fact("must reach", baseline.grade), _fact("PyTorch's error", figures.error(baseline.reference_error))]
    rule += [_fact("error at most", figures.error(session.config.max_error))] if session.config.max_error else []
    rule += [_fact("weights", "frozen")] if session.config.frozen else []
    rule += [_fact("passes", "forward and backward")] if session.config.backward else []
    rule += [_fact("at every size in", describe_ranges(judged_ranges(baseline)))] if baseline.timed_sizes else []
    rule += [_fact("eager's peak memory", bytes_words(baseline.peak_bytes))] if baseline.peak_bytes else []
    rule += [] if baseline.limit_ms else [_fact("limit", "unknown")]
    groups = {"in": baseline.inputs, "out": baseline.outputs, "weight": baseline.weights}
    tensors = [spread(_fact(f"{role:<3}", t.name), _shape(t), width) for role, group in groups.items() for t in group]
    notes = [line for note in baseline.notes for line in wrap([("! ", "warn"), (note, "")], width, 2)]
    about = join([[(baseline.device.name, "muted")], [(baseline.device.software, "muted")]])
    return [
        flow(rule, width, " · "),
        _race(session, width),
        _rivals(session, width),
        tensors,
        notes,
        wrap(about, width),
    ]


def _shape(tensor: TensorInfo) -> Line:
    return [("×".join(map(str, tensor.shape or ())), ""), (f" {tensor.dtype}", "muted")]
