"""Decides whether results are right for one draw of inputs and weights."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from kerneltui.judge.worker.accuracy import compare, conditioning, nans, reasons
from kerneltui.judge.worker.accuracy.compare import Errors
from kerneltui.judge.worker.accuracy.reference.model import Draw, Reference
from kerneltui.judge.worker.accuracy.scales import SMALLEST_SIZE, local_scale
from kerneltui.judge.worker.accuracy.tolerance import REFERENCE_MULTIPLE, Tolerance
from kerneltui.judge.worker.common.faults import REFERENCE_ERRORS
from kerneltui.judge.worker.common.tensors import dtype_name, typical_size
from kerneltui.records.verdict import Check

USELESS_ERROR = 0.05  # where PyTorch is this far off, the values are beyond the reference itself
Results = Sequence[torch.Tensor]


@dataclass(frozen=True)
class Kind:
    """What the comparison must know of how a draw was made."""

    own: bool = False  # by the problem itself
    plain: bool = False  # well-conditioned, so the work can be told from what is added to it
    alike: bool = False  # the values, or their exponentials, are nearly equal
    uneven: bool = False  # parts of it differ in size, and each part's error counts against its own
    nan: bool = False  # an input holds a NaN


class _Weighed(NamedTuple):
    failing: int | None  # the first result that nothing excuses
    errors: list[Errors]
    limits: list[Errors]
    excuse: str = ""


class Case:
    """Costly things are worked out only when needed: most results pass at the tolerance's floor.

    `again` makes another draw of the same kind. `pytorch_at_grade` gives PyTorch's results under the same demand as
    the kernel's; without it, PyTorch's own error allows nothing, which is how the reference's grade is found.
    """

    def __init__(
        self,
        reference: Reference,
        tolerance: Tolerance,
        kind: Kind,
        draw: Draw,
        again: Callable[[], Draw],
        pytorch_at_grade: Callable[[Draw], Results] | None,
    ) -> None:
        self.reference, self.tolerance, self.kind, self.draw = reference, tolerance, kind, draw
        self._again, self._pytorch_at_grade = again, pytorch_at_grade
        self._exact: tuple[list[torch.Tensor], list[torch.Tensor | None]] | None = None

    @property
    def answer(self) -> list[torch.Tensor]:
        """Divided by the local scale, if the draw is uneven."""
        return self._answer_and_scales()[0]

    def forget_answer(self) -> None:
        self._exact = None

    def _answer_and_scales(self) -> tuple[list[torch.Tensor], list[torch.Tensor | None]]:
        if self._exact is None:
            answer, models = self.reference.answer(self.draw), self.reference.behaviour.results
            scales = [
                local_scale(want, model.dtype) if self.kind.uneven and want.numel() and _inexact(model) else None
                for want, model in zip(answer, models, strict=True)
            ]
            self._exact = list(map(_divided, answer, scales)), scales
        return self._exact

    def _scaled(self, results: Results) -> list[torch.Tensor]:
        return list(map(_divided, results, self._answer_and_scales()[1]))

    def _moved(self, nudge: float, seed: int) -> list[torch.Tensor]:
        return self._scaled(self.reference.answer(self.draw, nudge, seed))

    def _comparable(self, results: Results, pytorch: Results | None) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Results and answer on one scale, made equal wherever anything may stand. `pytorch` is for a NaN's reach."""
        got, answer = self._scaled(results), list(self.answer)
        for place, free in enumerate(self.reference.unwritten(self.draw) or ()):
            got[place] = torch.where(free, answer[place], got[place])
        for place, theirs in enumerate(pytorch or ()):
            if not _inexact(theirs):  # an integer cannot hold a NaN
                got[place] = answer[place]
                continue
            free = nans.excused(got[place], answer[place], theirs)
            got[place], answer[place] = (side.masked_fill(free, 0) for side in (got[place], answer[place]))
        return got, answer

    @functools.cached_property
    def pytorch(self) -> list[Errors] | str:
        """PyTorch's own errors, or why its answer is no good on this draw."""
        assert self._pytorch_at_grade
        try:
            results, answer = self._pytorch_at_grade(self.draw), self.answer
        except torch.OutOfMemoryError:
            raise
        except REFERENCE_ERRORS as error:
            return f"the reference raises {type(error).__name__}"
        if [result.shape for result in results] != [want.shape for want in answer]:
            return "the shape of the reference's output depends on rounding"
        errors = self._pytorchs_errors(results)
        if any(found.broken and _inexact(want) for found, want in zip(errors, answer, strict=True)):
            return "the reference gives NaN or overflows"
        if any(found.overall > self._useless(place) for place, found in enumerate(errors)):
            return f"PyTorch's own error is {max(found.overall for found in errors):.1e}"
        if not self.kind.own and self._underflows(answer):
            return "the reference underflows"
        return errors

    def check(self, name: str, results: Results, known: Sequence[Errors] | None = None) -> Check:
        """`known` are PyTorch's errors on an earlier draw of this kind, which are only shown."""
        if wrong_form := self._wrong_form(results):
            return Check(name, "failed", detail=wrong_form)
        theirs = self._pytorch_at_grade(self.draw) if self.kind.nan and self._pytorch_at_grade else None
        if theirs and (lost := self._lost_nan(name, results, theirs)):
            return lost
        got, answer = self._comparable(results, theirs)
        measured = list(map(compare.measure, got, answer))
        if (
            self._pytorch_at_grade
            and self.reference.behaviour.roles.attends
            and any(found.broken for found in measured)
        ):
            got, answer = self._comparable(self._without_dropped_nans(results), theirs)
            measured = list(map(compare.measure, got, answer))
        shares = self.reference.work_shares(self.draw) if self.kind.plain else [1.0] * len(got)
        limits = self._limits(shares)
        if self._pytorch_at_grade and _first_beyond(measured, limits) is not None:
            if isinstance(self.pytorch, str):
                return Check(name, "skipped", detail=self.pytorch)
            known, limits = self.pytorch, self._limits(shares, self.pytorch)
        if (weighed := self._weigh(got, answer, measured, limits, known)) is None:
            return Check(name, "skipped", detail="rounding decides most of the answer")
        output, errors, limits, detail = weighed
        at = None
        if output is not None:
            scale = self._answer_and_scales()[1][output]
            at = reasons.mismatch(output, results[output], answer[output], errors[output].place, scale)
            place = reasons.where(at, self.reference.name_of(output))
            detail = reasons.explain(errors[output], limits[output], place, results[output], self.tolerance)
            if shares[output] < 0.25 and not errors[output].broken:
                detail += f". Only {shares[output]:.2g} of it is computed, and the error counts against that part"
        shown = max(range(len(got)), key=lambda place: measured[place].overall) if output is None else output
        return Check(
            name,
            "passed" if output is None else "failed",
            error=None if measured[shown].broken and output is not None else _finite(measured[shown].overall),
            allowed=limits[shown].overall,
            worst=_finite(measured[shown].worst),
            reference_error=known[shown].overall if known else None,
            detail=detail,
            mismatch=at,
        )

    def _weigh(
        self,
        got: Results,
        answer: list[torch.Tensor],
        errors: list[Errors],
        limits: list[Errors],
        known: Sequence[Errors] | None,
    ) -> _Weighed | None:
        """Looks for an excuse, the cheapest first. None where rounding decides most of the answer."""
        if (output := _first_beyond(errors, limits)) is None:
            return _Weighed(None, errors, limits)
        if self.kind.alike and _first_beyond(errors, self._with_drift(limits)) is None:
            return _Weighed(None, errors, limits, "within what a long sum in one accumulator explains")
        demanded = self.kind.own and errors[output].overall > (self.tolerance.max_error or math.inf)
        if demanded or (errors[output].broken and _inexact(got[output])):
            return _Weighed(output, errors, limits)
        slack = self._slack(answer)
        if self._pytorch_at_grade and any(found.broken for found in known or ()):
            limits = self._with_pytorchs_misses(limits, slack)
        limits = self._with_drift(limits) if self.kind.alike else limits
        if (unexcused := self._unexcused(got, answer, slack, limits)) is None:
            return None
        return _Weighed(
            self._first_unexplained(unexcused, limits), unexcused, limits, "within what rounding the inputs explains"
        )

    def roughly_right(self, results: Results, known: Sequence[Errors]) -> bool:
        """Without the costly search for an excuse."""
        if self._wrong_form(results):
            return False
        errors = list(map(compare.measure, *self._comparable(results, None)))
        return _first_beyond(errors, self._limits([1.0] * len(errors), known)) is None

    def _pytorchs_errors(self, results: Results) -> list[Errors]:
        return list(map(compare.measure, *self._comparable(results, results if self.kind.nan else None)))

    def _underflows(self, answer: Results) -> bool:
        return any(0 < typical_size(want) < SMALLEST_SIZE for want in answer)

    def _useless(self, result: int) -> float:
        return USELESS_ERROR

    def _has_near_ties(self) -> bool:
        return not all(map(_inexact, self.answer))

    def _limits(self, shares: Sequence[float], pytorch: Sequence[Errors] | None = None) -> list[Errors]:
        return [
            self.tolerance.limit(want.numel(), pytorch[place] if pytorch else None, shares[place], self.kind.own)
            for place, want in enumerate(self.answer)
        ]

    def _with_drift(self, limits: Sequence[Errors]) -> list[Errors]:
        drift = self.tolerance.drift
        return [
            Errors(max(old.overall, drift), max(old.worst, compare.WORST_OVER_OVERALL * drift), old.broken)
            for old in limits
        ]

    def _with_pytorchs_misses(self, limits: list[Errors], slack: list[torch.Tensor]) -> list[Errors]:
        assert self._pytorch_at_grade
        misses = map(compare.measure, self._scaled(self._pytorch_at_grade(self.draw)), self.answer, slack)
        pairs = zip(limits, misses, strict=True)
        return [Errors(old.overall, old.worst, REFERENCE_MULTIPLE * missed.broken) for old, missed in pairs]

    def _slack(self, answer: list[torch.Tensor]) -> list[torch.Tensor]:
        """An element that is small because its terms cancel is held to their size, up to that of the whole output."""
        tolerance = self.tolerance
        slack = conditioning.slack(self._moved, answer, tolerance.nudge, self._has_near_ties())
        for moves, want, scale in zip(slack, answer, self._answer_and_scales()[1], strict=True):
            if scale is not None and not want.is_complex():
                whole = compare.length_of(compare.flat(want * scale)) / math.sqrt(want.numel())
                terms = moves * (tolerance.coarse / tolerance.nudge / compare.SLACK_MULTIPLE)
                torch.maximum(moves, terms.clamp_(max=tolerance.coarse * whole / scale.flatten().float()), out=moves)
        return slack

    def _unexcused(
        self, got: Results, answer: list[torch.Tensor], slack: list[torch.Tensor], limits: Sequence[Errors]
    ) -> list[Errors] | None:
        """The errors that rounding does not explain. None where it decides most of the answer."""

        def beyond(more: list[torch.Tensor] | None = None) -> list[Errors]:
            excuses = slack if more is None else map(torch.maximum, slack, more)
            return [compare.measure(*pair, self.tolerance.coarse) for pair in zip(got, answer, excuses, strict=True)]

        errors = beyond()
        if (output := _first_beyond(errors, limits)) is None:
            return errors

        def chaotic(moves: list[torch.Tensor]) -> bool:
            plausible = errors[output].overall <= 2  # as far as two answers of one size can lie apart
            return not self.kind.own and plausible and conditioning.covers_most(moves[output], answer[output])

        def could_matter(moves: list[torch.Tensor]) -> bool:
            return chaotic(moves) or _first_beyond(beyond(moves), limits) is None

        if (jumps := conditioning.jumps(self._moved, answer, self.tolerance.grade, could_matter)) is None:
            return errors
        return None if chaotic(jumps) else beyond(jumps)

    def _first_unexplained(self, errors: Sequence[Errors], limits: Sequence[Errors]) -> int | None:
        for place, (found, allowed) in enumerate(zip(errors, limits, strict=True)):
            if found.within(allowed):
                continue
            times = max(found.overall / allowed.overall, found.worst / allowed.worst)
            others = (self._another()._magnification(place) for _ in itertools.count())
            if found.broken or not conditioning.unlucky(functools.partial(self._magnification, place), others, times):
                return place
        return None

    def _another(self) -> "Case":
        return type(self)(self.reference, self.tolerance, self.kind, self._again(), self._again, self._pytorch_at_grade)

    def _magnification(self, output: int) -> float:
        return conditioning.magnification(self._moved, self.answer[output], output)

    def _without_dropped_nans(self, results: Results) -> Results:
        """PyTorch's values stand in where the kernel kept a NaN that PyTorch's attention dropped."""
        assert self._pytorch_at_grade
        if isinstance(self.pytorch, str):
            return results
        pytorch = self._pytorch_at_grade(self.draw)
        with nans.ThroughAttention():
            kept = self._pytorch_at_grade(self.draw)
        return [
            torch.where(got.isnan() & nans.excused(got, reached, theirs), theirs, got)
            if _inexact(got) and got.element_size() > 1 and got.shape == reached.shape
            else got
            for got, reached, theirs in zip(results, kept, pytorch, strict=True)
        ]

    def _lost_nan(self, name: str, results: Results, pytorch: Results) -> Check | None:
        for output, (got, want, theirs) in enumerate(zip(results, self.answer, pytorch, strict=True)):
            if _inexact(got) and (count := int((lost := nans.lost(got, want, theirs)).sum())):
                first = int(compare.flat(lost).argmax()) * (2 if got.is_complex() else 1)
                at = reasons.mismatch(output, got, want, first, None)
                place = reasons.where(at, self.reference.name_of(output))
                return Check(
                    name, "failed", detail=f"{count} elements must be NaN and are not; first {place}", mismatch=at
                )
        return None

    def _wrong_form(self, results: Results) -> str:
        behaviour = self.reference.behaviour
        if len(results) != len(self.answer):
            returned, expected = (len(side) - len(behaviour.updated) for side in (results, self.answer))
            return f"forward returned {returned} tensors, expected {expected}"
        for place, (tensor, want, model) in enumerate(zip(results, self.answer, behaviour.results, strict=True)):
            which = self.reference.name_of(place) or "the output"
            if tensor.shape != want.shape:
                return f"{which} has shape {tuple(tensor.shape)}, expected {tuple(want.shape)}"
            if tensor.dtype != model.dtype:
                return f"{which} is {dtype_name(tensor.dtype)}, expected {dtype_name(model.dtype)}"
        return ""


def _inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _divided(tensor: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
    tensor = tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor
    if scale is None or scale.shape != tensor.shape:
        return tensor
    return (tensor.float() if tensor.element_size() == 2 else tensor) / scale


def _finite(number: float) -> float | None:
    return number if number < math.inf else None


def _first_beyond(errors: Sequence[Errors], limits: Sequence[Errors]) -> int | None:
    return next((place for place, found in enumerate(errors) if not found.within(limits[place])), None)
