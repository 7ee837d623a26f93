"""A few plain sentences on where a kernel's time goes, from its measurements."""

import math
from collections.abc import Mapping, Sequence

from kerneltui.policy.history import clip
from kerneltui.records.counters import KERNEL, parted
from kerneltui.records.problem import Baseline
from kerneltui.records.report import KEEPS_WEIGHTS, OUTDATED, faster_timing, inputs_of, memory_words, size_lines
from kerneltui.records.session import Branch
from kerneltui.records.strongest import EAGER, Strongest, so_far
from kerneltui.records.verdict import KernelInfo, SizeTiming, Timing, Verdict

KERNELS = 6  # the slowest ones, which get a sentence each
MOST_KERNELS, MATTERS = 24, 0.01  # and so do more, down to this share of the time


def memory_bound(baseline: Baseline) -> bool:
    """Whether moving the bytes takes longer than the arithmetic, at this device's measured rates."""
    return baseline.flops * baseline.bytes_per_s <= baseline.bytes_moved * baseline.flops_per_s or not baseline.flops


def reachable_ms(baseline: Baseline) -> float | None:
    """The time at the rates measured here. With ranges it is unknown, since the work is counted at one size only."""
    if baseline.timed_sizes or not baseline.bytes_per_s or (baseline.flops and not baseline.flops_per_s):
        return None
    return 1e3 * max(baseline.bytes_moved / baseline.bytes_per_s, baseline.flops / (baseline.flops_per_s or 1))


def diagnose(baseline: Baseline, branch: Branch, strongest: Strongest | None = None) -> list[str]:
    if not (verdict := branch.verdict):
        return ["It has not been judged yet."]
    if verdict.outcome != "correct" or not verdict.timing:
        compiled = [_kernel(baseline, kernel) for kernel in (branch.build.kernels if branch.build else ())[:KERNELS]]
        return [*_failure(verdict), *_before_failing(branch.overturned), *filter(None, compiled)]
    timing = verdict.timing
    said = [f"It takes {timing.time_ms:.4g} ms, {timing.speedup:.0%} of PyTorch eager's speed."]
    if strongest and strongest.name != EAGER:
        rival = f"{strongest.name}, the strongest PyTorch{so_far(strongest)}"
        said.append(f"That is {strongest.speedup(timing):.0%} of the speed of {rival}.")
    said += [OUTDATED] if verdict.outdated else []
    if other := faster_timing(verdict):
        said.append(
            f"That is on {inputs_of(timing)}. On {inputs_of(other)} it takes {other.time_ms:.4g} ms, "
            f"{other.speedup:.0%} of eager's speed, but the lower of the two ranks."
        )
    said += [KEEPS_WEIGHTS] if verdict.keeps_weights else []
    said += _distance(baseline, timing, verdict.shapes)
    if verdict.shapes:
        said.append("Those are geometric means over these sizes, and each counts the same:")
        said += [f"At {size}." for size in size_lines(verdict, strongest)]
        said.append("The figures below are at the largest size.")
        timing = verdict.shapes[-1].timing
    said += [f"{memory[0].upper()}{memory[1:]}."] if (memory := memory_words(verdict)) else []
    kernels = verdict.kernels or (branch.build.kernels if branch.build else ())
    slowest, inside = launches(kernels), sum(kernel.time_ms or 0.0 for kernel in kernels)
    said += filter(None, (_kernel(baseline, kernel, inside if len(kernels) > 1 else 0.0) for kernel in slowest))
    if rest := [kernel.time_ms for kernel in kernels if kernel.time_ms and kernel not in slowest]:
        said.append(f"The other kernels, {len(rest)} in all, take {sum(rest):.4g} ms together.")
    launched = any(kernel.grid for kernel in kernels)  # as opposed to called, on the host
    if launched and 0 < inside < 0.85 * timing.time_ms:
        said.append(f"About {timing.time_ms - inside:.3g} ms passes between kernels: launches and work on the host.")
    said += _outside_own_kernels(verdict, launched)
    if verdict.error is not None:
        said.append(f"Its error is {verdict.error:.1e}, which is {verdict.grade} grade; {baseline.grade} is demanded.")
    said += [f"At {other.shape} it takes {other.time_ms:.4g} ms." for other in verdict.also]
    said += [f"Warning: {clip(warning, 300)}" for warning in verdict.warnings[:3]]
    return said + _readings(branch.counters or {})


def launches(kernels: Sequence[KernelInfo]) -> list[KernelInfo]:
    """The kernels that matter, the slowest first."""
    slowest = sorted(kernels, key=lambda kernel: -(kernel.time_ms or 0.0))
    least = MATTERS * sum(kernel.time_ms or 0.0 for kernel in kernels)
    return slowest[:KERNELS] + [kernel for kernel in slowest[KERNELS:MOST_KERNELS] if (kernel.time_ms or 0.0) > least]


def _outside_own_kernels(verdict: Verdict, on_gpu: bool) -> list[str]:
    said, whole = [], "the time"
    if verdict.packing_ms:
        said.append(
            f"Kernels that repack the weights take {verdict.packing_ms:.3g} ms of every call. Read the weights as they "
            "lie, or pack them with one kernel of your own."
        )
        whole = "the other kernels' time"
    if verdict.own_share is None or verdict.own_share >= 0.95:
        return said
    if verdict.left_to_pytorch:
        rest = f"PyTorch does the rest: {clip(', '.join(verdict.left_to_pytorch), 200)}"
    elif verdict.left_to_pytorch is not None:
        rest = f"they do all the arithmetic, and the rest is {'' if on_gpu else 'Python, allocation, '}copies and fills"
    elif verdict.keeps_weights and not verdict.packing_ms:
        rest = "PyTorch does the rest, which includes any repacking of the weights"
    else:
        rest = "PyTorch does the rest"
    return [*said, f"Only {verdict.own_share:.0%} of {whole} is in its own kernels; {rest}."]


def _readings(counters: Mapping[str, str]) -> list[str]:
    def listed(figures: Mapping[str, str]) -> str:
        return "; ".join(f"{label} {figure}" for label, figure in figures.items())

    profiled, load = parted(counters)
    own = [launch for launch in profiled if not launch.get(KERNEL, "").startswith("at::")]  # PyTorch's teach nothing
    said = [f"Nsight Compute: {listed(launch)}." for launch in own]
    return [*said, f"The card, when it is called without a pause: {listed(load)}."] if load else said


def _distance(baseline: Baseline, timing: Timing, shapes: Sequence[SizeTiming]) -> list[str]:
    if not baseline.limit_ms:
        return []
    seconds = (shapes[-1].timing if shapes else timing).time_ms / 1e3  # bytes and products are counted at the largest
    if memory_bound(baseline):
        bound = "memory-bound"
        reached = baseline.bytes_moved / seconds
        rate = f"{reached / 1e9:,.0f} of {baseline.bytes_per_s / 1e9:,.0f} GB/s on the bytes that must move"
    else:
        bound = "compute-bound"
        rate = f"{baseline.flops / seconds / 1e12:.3g} of {baseline.flops_per_s / 1e12:.3g} TFLOP/s"
    times, where = timing.time_ms / baseline.limit_ms, " at the largest size" if shapes else ""
    return [
        f"The problem is {bound}, with a floor of {baseline.limit_ms:.4g} ms. "
        f"This takes {times:.2f} times that ({1 / times:.0%} of the limit), at {rate}{where}."
    ]


def _kernel(baseline: Baseline, kernel: KernelInfo, all_ms: float = 0.0) -> str:
    facts = []
    if kernel.time_ms is not None:
        count = f" in {kernel.launches} launches" if (kernel.launches or 1) > 1 else ""
        share = f" ({kernel.time_ms / all_ms:.0%} of the kernels' time)" if all_ms else ""
        facts.append(f"{kernel.time_ms:.4g} ms{count}{share}")
    if kernel.overlap_ms > 0.05 * (kernel.time_ms or 0.0):
        facts.append(f"after {kernel.overlap_ms:.3g} ms beside earlier kernels, at work or waiting for them")
    if kernel.packing_ms:
        facts.append(f"{kernel.packing_ms:.3g} ms of it to repack weights")
    if kernel.grid and kernel.block:
        blocks, units = math.prod(kernel.grid), baseline.device.units
        facts.append(f"{blocks} blocks of {math.prod(kernel.block)} threads")
        if blocks < units:
            facts.append(f"which leaves {units - blocks} of {units} multiprocessors idle")
    if kernel.registers is not None:
        facts.append(f"{kernel.registers} registers a thread")
    if kernel.spill_bytes is not None:
        facts.append(f"{kernel.spill_bytes} bytes spilled to local memory" if kernel.spill_bytes else "no spills")
    if kernel.shared_bytes:
        facts.append(f"{kernel.shared_bytes / 1024:.3g} KB of shared memory a block")
    if kernel.occupancy is not None:
        facts.append(f"occupancy at most {kernel.occupancy:.0%}")
    anyones = kernel.name.partition(" ")[0] in ("Memset", "Memcpy")  # the profile does not tell who asked for it
    owner = "Kernel " if kernel.own else "" if anyones else "PyTorch's kernel "
    return f"{owner}{clip(kernel.name, 80)}: {', '.join(facts)}." if facts else ""


def _before_failing(timing: Timing | None) -> list[str]:
    if not timing:
        return []
    return [f"Before this failure was found, it was timed at {timing.time_ms:.4g} ms, {timing.speedup:.0%} of eager."]


def _failure(verdict: Verdict) -> list[str]:
    said = [f"Its verdict is {verdict.outcome}: {verdict.reason[:4000]}"]
    if passed := [check.name for check in verdict.checks if check.status == "passed"]:
        said.append(f"It passed these checks: {', '.join(passed)}.")
    for check in verdict.checks:
        if check.status == "failed" and check.detail not in verdict.reason:
            said.append(f"The check '{check.name}' failed: {clip(check.detail, 400)}")
    return said
