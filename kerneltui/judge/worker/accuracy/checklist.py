"""All that a kernel must get right at one shape, and how strictly."""

import functools
import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from kerneltui.judge.worker.accuracy import compare
from kerneltui.judge.worker.accuracy.case import Case, Kind, Results
from kerneltui.judge.worker.accuracy.compare import Errors
from kerneltui.judge.worker.accuracy.reference import precision
from kerneltui.judge.worker.accuracy.reference.domain import LARGEST_SCORE, Domain, OutOfDomainError
from kerneltui.judge.worker.accuracy.reference.model import Draw, Reference
from kerneltui.judge.worker.accuracy.reference.training import TrainingReference, forward_only, with_request
from kerneltui.judge.worker.accuracy.tolerance import FLOAT64_ERROR, Tolerance
from kerneltui.judge.worker.accuracy.training_case import TrainingCase
from kerneltui.judge.worker.accuracy.variations import floats, recipes
from kerneltui.judge.worker.accuracy.variations.catalog import Variation, variations
from kerneltui.judge.worker.accuracy.variations.recipes import Recipe
from kerneltui.judge.worker.accuracy.variations.scalars import other_scalars, with_scalars
from kerneltui.judge.worker.accuracy.variations.sources import Varied, changed, find_sources
from kerneltui.judge.worker.common.faults import REFERENCE_ERRORS
from kerneltui.judge.worker.common.step import Batch
from kerneltui.judge.worker.common.tensors import sample, tensors_in, typical_size
from kerneltui.records.errors import InputError
from kerneltui.records.problem import GRADES, Grade, Precision

_ACCURATE = compare.FLOOR["fp32"] / 10
OWN = Variation("own inputs", (Recipe("", lambda source, tensor, seed: None, Kind(own=True, plain=True)),))


class Checklist:
    """Raises InputError where PyTorch's own answer is no good on the problem's inputs, or the demand cannot be met.

    `main` is the checklist of the shape that ranks, whose grade the others take.
    """

    def __init__(
        self, reference: Reference, label: str, asked: Precision, max_error: float | None, main: "Checklist | None"
    ) -> None:
        self.reference, self.label = reference, label
        self.known: dict[str, list[Errors]] = {}  # PyTorch's own errors on each variation that has been drawn
        self._rungs: dict[str, int] = {}  # the recipes before this one were beyond PyTorch itself
        self._why_skipped: dict[str, str] = {}
        own = reference.draw()
        reference.answer(own)  # settles whether float64 works
        self._sources = find_sources(reference)
        self.variations = list(variations(self._sources, reference.behaviour, other_scalars(reference, own)))
        self.unlike = self._unlike(own)
        self.own_grade: Grade = main.own_grade if main else self._reached_grade()
        held = precision.dtype_grade(reference.behaviour.results)
        grade = self.own_grade if asked == "auto" else asked
        if precision.looser(held, grade):
            raise InputError(f"--precision {asked}: the problem's output type holds only {held}. Use auto or {held}")
        given = [*tensors_in(own.inputs), *reference.weights.values(), *reference.behaviour.results]
        sixteen_bit = precision.dtype_grade(given) != "fp32" and self.own_grade != "fp32"
        self.tolerance = Tolerance(
            grade, chosen=asked != "auto", sixteen_bit=sixteen_bit, longest_sum=reference.behaviour.longest_sum
        )
        case = self.case(OWN.recipes[0], own)
        if isinstance(case.pytorch, str):
            raise InputError(
                f"on the problem's own inputs {case.pytorch}, so no kernel can be checked against it. "
                "Its output may be nothing but rounding noise"
            )
        self.known[OWN.name] = case.pytorch
        self.tolerance = replace(
            self.tolerance, max_error=max_error, usual_error=max(one.overall for one in case.pytorch)
        )
        if max_error:
            _refuse_if_out_of_reach(case, max_error)
        elif asked == "auto" and _all_float64(reference.behaviour.results) and self.tolerance.usual_error < 1e-13:
            self.tolerance = replace(self.tolerance, max_error=FLOAT64_ERROR, float64=True)

    def draw(self, recipe: Recipe) -> Draw:
        reference, seed = self.reference, secrets.randbits(48)

        def change(source: Varied, tensor: torch.Tensor) -> torch.Tensor | None:
            if recipe.bare and source.use == "weight" and source.added and not source.positive:
                return torch.zeros_like(tensor)
            return recipe.change(source, tensor, seed)

        def one() -> Draw:
            drawn = Draw(with_scalars(reference.draw().inputs, recipe.scalars))
            return changed(reference, self._sources, drawn, change)

        def another() -> Batch:
            *inputs, request = one().inputs
            return Batch(inputs, request.gradients)

        draw = one()
        if not isinstance(reference, TrainingReference):
            return draw
        draw = reference.with_statistics(draw)
        return with_request(draw, recipe.step(draw.inputs[-1], another)) if recipe.step else draw

    def case(self, recipe: Recipe, draw: Draw | None = None, timed: bool = False) -> Case:
        """A `timed` draw may use the reserve that the problem's own inputs must leave."""
        again, kind = functools.partial(self.draw, recipe), Kind() if timed else recipe.kind
        make = TrainingCase if self.reference.behaviour.request else Case
        return make(self.reference, self.tolerance, kind, draw or again(), again, self._pytorch_at_grade)

    def recipe_for(self, variation: Variation) -> Recipe | None:
        """The boldest on which PyTorch's answer is good, if there is one."""
        if variation.name not in self.known and isinstance(self.next_case(variation), str):
            return None
        return variation.recipes[self._rungs.get(variation.name, 0)]

    def next_case(self, variation: Variation) -> tuple[Recipe, Case] | str:
        """A new draw by the boldest recipe on which PyTorch's answer is good, or why there is none."""
        for rung in range(self._rungs.get(variation.name, 0), len(variation.recipes)):
            case = self.case(recipe := variation.recipes[rung])
            if variation.name in self.known:
                return recipe, case
            if not (why := self._unfit(recipe, case)):
                assert not isinstance(case.pytorch, str)
                self._rungs[variation.name], self.known[variation.name] = rung, case.pytorch
                return recipe, case
            self._rungs[variation.name], self._why_skipped[variation.name] = rung + 1, why
            del case
        return self._why_skipped.get(variation.name, "the type's range is too narrow")

    def milder_cases(self, variation: Variation, than: Recipe) -> Iterator[tuple[Recipe, Case]]:
        """For a draw that turned out to be beyond PyTorch, though an earlier one of its recipe was not."""
        for recipe in variation.recipes[variation.recipes.index(than) :]:
            if not self._unfit(recipe, case := self.case(recipe)):
                yield recipe, case

    def _pytorch_at_grade(self, draw: Draw) -> Results:
        with precision.at_grade(self.tolerance.grade, self.own_grade, self.reference.backend.device):
            return self.reference.eager(draw)

    def _unfit(self, recipe: Recipe, case: Case) -> str:
        """The cheap run comes first, and keeps a bad index away from the device."""
        try:
            with Domain(LARGEST_SCORE, recipe.no_overflow):
                results = [result for result in self.reference.eager(case.draw) if result.is_floating_point()]
        except OutOfDomainError as error:
            return str(error)
        except torch.OutOfMemoryError:
            raise
        except REFERENCE_ERRORS as error:
            return f"the reference raises {type(error).__name__}"
        if not recipe.kind.nan and any(result.isnan().any() for result in results):
            return "the reference gives NaN or overflows"
        if (
            not recipe.kind.nan
            and results
            and all(result.numel() and sample(result).double().isinf().all() for result in results)
        ):
            return "the reference gives nothing finite"
        if recipe.must_expose and not self._exposes(case.draw, results):
            return "what is added outweighs the work, however large the weights are"
        del results
        if isinstance(case.pytorch, str):
            return case.pytorch
        largest = max(found.overall for found in case.pytorch)
        if recipe.must_be_accurate and largest > max(_ACCURATE, 2 * self.tolerance.usual_error):
            return f"PyTorch's own error is {largest:.1e}"
        return ""

    def _exposes(self, draw: Draw, results: Results) -> bool:
        """Whether the output changes by half or more when the weights of all products are zero."""
        products = [
            str(one.key) for one in self._sources if one.use == "weight" and one.role.summed and len(one.shape) > 1
        ]
        if not products:
            return True
        if self.reference.behaviour.request:
            draw = forward_only(draw)
            results = [one for one in self.reference.eager(draw) if one.is_floating_point()]
        silenced = {name: torch.zeros_like(self.reference.weights[name]) for name in products}
        without = [
            one
            for one in self.reference.eager(Draw(draw.inputs, {**draw.weights, **silenced}))
            if one.is_floating_point()
        ]
        changes = (
            compare.measure(*pair) for pair in zip(without, results, strict=True) if pair[0].shape == pair[1].shape
        )
        return any(change.broken or change.overall > 0.5 for change in changes)

    def _unlike(self, own: Draw) -> Variation | None:
        """A second distribution to time on: centred where the problem's is off centre, and the other way round."""
        given = tensors_in(own.inputs)
        values = [given[one.key] for one in self._sources if one.use == "value" and isinstance(one.key, int)]
        if not values:
            return None
        largest = max(values, key=torch.numel)
        centred = abs(float(sample(largest).double().nan_to_num(0, 0, 0).mean())) < 0.3 * floats.size_of(largest)
        ladder = (
            (recipes.tails(0.5, offset=0.5), recipes.tails(0.5))
            if centred
            else (recipes.unit_normal(), recipes.tails(0.5))
        )
        return Variation("timed on other values", ladder)

    def _forward_draw(self, recipe: Recipe) -> Draw:
        """A gradient does not show the grade, as it jumps where rounding switches a ReLU."""
        return forward_only(self.draw(recipe)) if self.reference.behaviour.request else self.draw(recipe)

    def _reached_grade(self) -> Grade:
        reached = precision.dtype_grade(self.reference.behaviour.results)
        for recipe in (OWN.recipes[0], recipes.signs()):  # on positive values alone, errors cancel
            with suppress(RuntimeError, ValueError):
                again = functools.partial(self._forward_draw, recipe)
                case = Case(self.reference, Tolerance(reached), Kind(own=recipe.kind.own), again(), again, None)
                with Domain():
                    results = self.reference.eager(case.draw)
                for grade in GRADES[GRADES.index(reached) :]:
                    case.tolerance = Tolerance(grade, chosen=True)
                    if case.check("", results).status == "passed":
                        reached = grade
                        break
                del case, results
        return reached


def _all_float64(results: Results) -> bool:
    dtypes = {result.dtype for result in results if result.is_floating_point() or result.is_complex()}
    return bool(dtypes) and dtypes <= {torch.float64, torch.complex128}


def _refuse_if_out_of_reach(case: Case, max_error: float) -> None:
    for want, model in zip(case.answer, case.reference.behaviour.results, strict=True):
        if (
            model.is_floating_point()
            and typical_size(want)
            and (least := compare.measure(want.to(model.dtype), want).overall) > max_error
        ):
            raise InputError(
                f"--max-error {max_error:g}: rounding the exact answer to the output's type already gives {least:.1e}"
            )
