"""What the command line, the screen and the prompts all say of a verdict."""

from collections.abc import Mapping

from kerneltui.records.problem import Baseline
from kerneltui.records.strongest import EAGER, Strongest, so_far
from kerneltui.records.verdict import Timing, Verdict

OUTDATED = "It passed only an older, weaker set of checks."
KEEPS_WEIGHTS = "It keeps something made from its weights. Unless they are frozen, its time includes following them."


def faster_timing(verdict: Verdict) -> Timing | None:
    """Its timing on the other kind of inputs, if that is faster beyond a tie than the one that ranks."""
    ranked, other = verdict.timing, verdict.other_timing
    return other if verdict.speedup and ranked and other and other.beats(ranked) else None


def inputs_of(timing: Timing) -> str:
    return timing.inputs or "the problem's inputs"


def sizes_words(sizes: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in sizes.items())


def judged_sizes(baseline: Baseline) -> dict[str, str]:
    """Every size that differs from the file. One with a range reads LOW..HIGH."""
    timed = baseline.timed_sizes
    return baseline.sizes | {name: f"{low}..{timed[-1][name]}" for name, low in (timed[0] if timed else {}).items()}


def size_lines(verdict: Verdict, strongest: Strongest | None) -> list[str]:
    """One for each timed size of the ranges."""
    lines = [f"{shape.timing.speedup:.0%} of eager" for shape in verdict.shapes]
    if strongest and strongest.name != EAGER:
        over = strongest.by_size(verdict)
        lines = [
            f"{share:.0%} of the strongest{so_far(strongest)}, {line}" for share, line in zip(over, lines, strict=True)
        ]
    return [
        f"{sizes_words(shape.sizes)}: {shape.timing.time_ms:.4g} ms, {line}"
        for shape, line in zip(verdict.shapes, lines, strict=True)
    ]


def bytes_words(size: float) -> str:
    unit, name = next((pair for pair in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")) if size >= pair[0]), (1, "B"))
    return f"{size / unit:.{'3g' if size < 999 * unit else '0f'}} {name}"


def memory_words(verdict: Verdict) -> str:
    """Empty where it was not measured."""
    if verdict.peak_bytes is None:
        return ""
    eager = "" if verdict.reference_peak_bytes is None else f", eager's {bytes_words(verdict.reference_peak_bytes)}"
    return f"peak memory {bytes_words(verdict.peak_bytes)}{eager}"


def verdict_json(candidate: str, verdict: Verdict | None, strongest: Strongest | None = None) -> dict[str, object]:
    """The object that `eval --json` prints, and `show --json` for each branch."""
    timing = verdict.timing if verdict and verdict.outcome == "correct" else None
    other = faster_timing(verdict) if verdict else None
    return {
        "candidate": candidate,
        "verdict": verdict and verdict.outcome,
        "reason": verdict and verdict.reason,
        "precision": verdict and verdict.grade,
        "error": verdict and verdict.error,
        "time_ms": timing and timing.time_ms,
        "reference_ms": timing and timing.reference_ms,
        "speedup": timing and timing.speedup,
        "speedup_low": timing and timing.speedup_low,
        "speedup_high": timing and timing.speedup_high,
        "own_share": verdict and verdict.own_share,
        "limit_share": verdict and verdict.limit_share,
        "kernelbench_1e4": verdict and verdict.kernelbench_1e4,
        "kernelbench_1e2": verdict and verdict.kernelbench_1e2,
        "warnings": verdict and list(verdict.warnings),
        "outdated": verdict and verdict.outdated,
        "disturbed": timing and (timing.disturbed or None),
        "keeps_weights": verdict and verdict.keeps_weights,
        "inputs": timing and (timing.inputs or None),
        "other_timing": other and _timing_json(other),
        "strongest": strongest and strongest.name,
        "strongest_ms": strongest and (strongest.ms_beside(timing) if timing else strongest.time_ms),
        "speedup_strongest": strongest and timing and strongest.speedup(timing),
        "strongest_final": bool(strongest and strongest.final),
        "shapes": _shapes_json(verdict, strongest) if verdict and timing else [],
        "peak_bytes": verdict and verdict.peak_bytes,
        "reference_peak_bytes": verdict and verdict.reference_peak_bytes,
    }


def _shapes_json(verdict: Verdict, strongest: Strongest | None) -> list[dict[str, object]]:
    over = strongest.by_size(verdict) if strongest else None
    return [
        {
            "sizes": shape.sizes,
            "time_ms": shape.timing.time_ms,
            "reference_ms": shape.timing.reference_ms,
            "speedup": shape.timing.speedup,
            "speedup_strongest": over and over[place],
        }
        for place, shape in enumerate(verdict.shapes)
    ]


def _timing_json(timing: Timing) -> dict[str, object]:
    return {
        "inputs": timing.inputs or None,
        "time_ms": timing.time_ms,
        "reference_ms": timing.reference_ms,
        "speedup": timing.speedup,
    }
