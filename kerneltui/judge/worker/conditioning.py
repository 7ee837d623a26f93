"""How much of an error the inputs explain: no kernel is accurate where rounding them already moves the answer."""

import math
import secrets
from typing import Any

import torch

from kerneltui.judge.worker import compare
from kerneltui.judge.worker.reference import Reference
from kerneltui.judge.worker.variations import Spread
from kerneltui.records.problem import Grade

# How far rounding may move an input: a few units in the last place of fp32, or one rounding to the grade.
_NUDGE: dict[Grade, float] = {"fp32": 2**-20, "tf32": 2**-11, "bf16": 2**-8}
_VOTES = 6  # other draws that must agree on whether one is unlucky


def slack(reference: Reference, inputs: list[Any], answer: list[torch.Tensor], grade: Grade) -> list[torch.Tensor]:
    """How far each element moves when the inputs move by a rounding. Opposite moves find both sides of a tie."""
    found = [torch.zeros_like(compare.flat(want), dtype=torch.float32) for want in answer]
    discrete = not all(want.is_floating_point() or want.is_complex() for want in answer)
    size = max(_NUDGE[grade], compare.FLOOR["fp32"] if discrete else 0)
    for seed in (secrets.randbits(62) for _ in range(3)):
        for nudge in (size, -size):
            moved = reference.answer(inputs, nudge, seed)
            for so_far, now, want in zip(found, moved, answer, strict=True):
                if now.shape == want.shape:
                    compare.widen_slack(so_far, now, want)
    for moves, want in zip(found, answer, strict=True):
        if len(moves) and want.is_floating_point():  # three tries leave some elements nearly still by chance
            moves.clamp_(min=float(moves[:: len(moves) // 100_003 * 2 + 1].median()))
    return found


def unlucky(
    reference: Reference, inputs: list[Any], want: torch.Tensor, spread: Spread | None, output: int, times: float
) -> bool:
    """Whether these inputs magnify rounding `times` as much as most draws of their kind do.

    A sum of both signs now and then cancels to almost nothing. Its rounding error stays what it always is, and looks
    large only beside that result.
    """
    times = max(times, 2.0)  # less than that is within the noise of these measurements
    moves = [_magnification(reference, inputs, want, output) for _ in range(2)]
    if max(moves) < times / 100:  # most wrong outputs end here
        return False
    moves += [_magnification(reference, inputs, want, output) for _ in range(6)]
    own = math.hypot(*moves) / math.sqrt(len(moves))
    if 2 * own < times:  # nothing cancels, whatever other draws do
        return False
    votes = {True: 0, False: 0}
    while max(votes.values()) < _VOTES:
        other = reference.draw(spread)
        votes[_magnification(reference, other, reference.answer(other)[output], output) * times < own] += 1
    return votes[True] == _VOTES


def _magnification(reference: Reference, inputs: list[Any], want: torch.Tensor, output: int) -> float:
    """The relative change of an output over that of the inputs, for one random rounding."""
    moved = reference.answer(inputs, _NUDGE["fp32"], secrets.randbits(62))[output]
    if moved.shape != want.shape:
        return 0.0
    return compare.measure(moved, want).overall / (_NUDGE["fp32"] / math.sqrt(3))  # a nudge is uniform
