"""Finds the blocks that are right in the workload and make it faster."""

import math
import statistics
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from msgspec.structs import replace

from kerneltui.judge.worker.common.loading import explain
from kerneltui.workload.check_protocol import BlockFinding, Findings
from kerneltui.workload.worker.check.answers import Answers, Comparison
from kerneltui.workload.worker.check.bench import Bench
from kerneltui.workload.worker.check.clock import in_turn, is_faster, speedup

_AFTER_A_TIE = 4  # times as many more rounds


class Patch:
    """`swap` is `runtime.patch.swap` of the package, so what is checked is what an export holds."""

    def __init__(self, swap: Any, frozen: bool) -> None:
        self._swap, self._frozen = swap, frozen

    def on_copy(self, bench: Bench, names: Sequence[str]) -> tuple[torch.nn.Module, float]:
        """A patched model, and the error that the judge's tolerances explain: each instance adds an independent one."""
        model, blocks = bench.copy(), [self._swap.block(name) for name in names]
        counts = self._swap.swap_in(model, blocks, self._frozen)
        return model, math.hypot(*(block.TOLERANCE * n**0.5 for block, n in zip(blocks, counts, strict=True)))

    def paths(self, model: torch.nn.Module) -> tuple[str, ...]:
        """Of the modules that are patched."""
        swapped = {module for module, _ in self._swap.swaps_in(model)}
        return tuple(path for path, module in model.named_modules() if module in swapped)

    def calls(self, names: Sequence[str]) -> dict[str, int]:
        return {name: self.counts(name)[0] for name in names}

    def counts(self, name: str) -> tuple[int, dict[str, int]]:
        """The block's kernel calls and fallbacks so far."""
        stats = self._swap.block(name).stats()
        return stats["kernel"], stats["fallback"]


def _compared(bench: Bench, answers: Answers, patch: Patch, names: Sequence[str]) -> Comparison:
    """The worse of two runs, since the first sets the kernels up and later ones take shortcuts."""
    try:
        model, floor = patch.on_copy(bench, names)
        return max((answers.compare(model, floor) for _ in range(2)), key=lambda it: it.excess)
    except Exception as error:
        bench.wait()  # raises if the device is lost, which ends the process
        return Comparison(math.inf, math.inf, f"the run fails: {explain(error, 'model.py')}")


def _alone(bench: Bench, answers: Answers, patch: Patch, name: str) -> tuple[BlockFinding, Comparison]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        comparison = _compared(bench, answers, patch, [name])
    if comparison.excess > 1:
        return BlockFinding(f"it is wrong in the workload: {comparison.words}", wrong=True), comparison
    calls, fallbacks = patch.counts(name)
    finding = BlockFinding(kernel_calls=calls // 2, fallbacks=sum(fallbacks.values()) // 2)
    if calls:
        return finding, comparison
    said = [str(it.message).partition("): ")[2] for it in caught if it.category.__name__ == "FallbackWarning"]
    unsaid = f"it fell back ({', '.join(fallbacks)})" if fallbacks else "the workload calls no module that it fits"
    why = "; ".join(filter(None, said)) or unsaid
    return replace(finding, left_out=f"its kernel never ran: {why}"), comparison


def _timed(bench: Bench, models: Sequence[torch.nn.Module]) -> list[list[float]]:
    """The second model has all blocks. A tie with another gets more rounds, since noise must not cost a block."""
    first, ours, *rest = times = in_turn(bench, models)
    if all(is_faster(ours, other) or is_faster(other, ours) for other in (first, *rest)):
        return times
    return [old + new for old, new in zip(times, in_turn(bench, models, _AFTER_A_TIE), strict=True)]


def select(bench: Bench, answers: Answers, patch: Patch, names: Sequence[str]) -> Findings:
    """Each block is checked alone. Then the worst is left out, one at a time, until the rest are right together and
    the run is slower without any one of them."""
    alone = {name: _alone(bench, answers, patch, name) for name in names}
    found = {name: finding for name, (finding, _) in alone.items()}
    while kept := [name for name, finding in found.items() if not finding.left_out]:
        together = _compared(bench, answers, patch, kept) if kept[1:] else alone[kept[0]][1]
        if together.excess > 1:
            worst = max(kept, key=lambda name: alone[name][1].excess)
            why = f"it is wrong together with the other blocks: {together.words}"
            found[worst] = replace(found[worst], left_out=why, wrong=True)
            continue
        sets = [kept, *([other for other in kept if other != name] for name in kept if kept[1:])]
        plain, ours, *without = _timed(bench, [answers.plain, *(patch.on_copy(bench, it)[0] for it in sets)])
        rivals = dict(zip(kept, without or [plain], strict=True))
        idle = [name for name in kept if not (is_faster(ours, rivals[name]) and is_faster(ours, plain))]
        if not idle:
            times = statistics.median(plain), statistics.median(ours)
            findings = Findings(times[0], answers.reference_error, found, times[1], together.error)
            return replace(findings, notes=answers.notes, disturbed=bench.disturbed)
        worst = min(idle, key=lambda name: speedup(ours, rivals[name]))
        times = statistics.median(ours), statistics.median(rivals[worst])
        tie = ", which is a tie" if times[0] < times[1] else ""
        why = f"it does not help: a run takes {times[0]:.4g} ms with it and {times[1]:.4g} ms without{tie}"
        found[worst] = replace(found[worst], left_out=why)
    return Findings(statistics.median(in_turn(bench, [answers.plain])[0]), answers.reference_error, found)
