"""Holds one form to a kernel's precision, and times it in turn with eager."""

import functools
import os
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch._inductor import config as inductor_config

from kerneltui.hardware import cpu
from kerneltui.judge.forms import Form
from kerneltui.judge.interface import JudgeSpec
from kerneltui.judge.worker.accuracy.case import Case
from kerneltui.judge.worker.accuracy.checklist import OWN, Checklist
from kerneltui.judge.worker.accuracy.reference.training import open_reference
from kerneltui.judge.worker.accuracy.variations.stream import changing_inputs
from kerneltui.judge.worker.common import loading
from kerneltui.judge.worker.common.faults import Cancelled, is_out_of_memory
from kerneltui.judge.worker.device import BACKENDS
from kerneltui.judge.worker.timing import medians
from kerneltui.judge.worker.timing.rivals.instance import FormInstance, axis_order, has_order
from kerneltui.judge.worker.timing.rivals.sharing import Sharing
from kerneltui.judge.worker.timing.turns import DeviceTurns
from kerneltui.problem import sizes as size_rules
from kerneltui.records.errors import InputError
from kerneltui.records.problem import Rival

_TIMING_SECONDS = 0.3
_MOST_COMPILERS = 8
_DRAWS = 4  # at a tiny size, a single draw may be beyond PyTorch by chance
_LEAST_CALL_SECONDS = 10.0  # a first call loads libraries, whatever --timeout is


class _Measured(NamedTuple):
    ms: float
    eager_ms: float
    fault: str  # the first check that it failed


class Bench:
    """Serves one form after another. After one that raised, its process is of no more use."""

    def __init__(self, spec: JudgeSpec, folder: Path, turns: DeviceTurns) -> None:
        self._spec, self._folder, self._turns = spec, folder, turns
        self._timer: ThreadPoolExecutor | None = None
        if not turns.card:  # priority belongs to a thread, so the one that times keeps a kernel's
            self._timer = ThreadPoolExecutor(1)
            self._timer.submit(torch.set_grad_enabled, False).result()
            os.nice(10)
        else:  # a timing on a GPU needs few cores
            inductor_config.compile_threads = threads = max(1, min(_MOST_COMPILERS, cpu.cores() // 4))
            os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(threads)
        with turns.lock.held("alone" if turns.card else "free"):
            self._backend = BACKENDS[spec.target]()
            self._backend.claim_workspaces()
        self._sharing = Sharing(turns, self._backend, max(spec.timeout, _LEAST_CALL_SECONDS))
        self._main: Checklist | None = None  # the other sizes' are not kept, as each holds a model
        self._modules = 0

    def measure(self, form: Form, timed_sizes: Sequence[dict[str, int]]) -> Rival:
        """Raises only where the fault is not the form's."""
        points = [{name: str(value) for name, value in point.items()} for point in timed_sizes] or [{}]
        found: list[_Measured] = []
        for point in reversed(points):  # the largest is the main size
            with self._sharing.working():
                checklist = self._checklist(point) if found or not self._main else self._main
                self._main = self._main or checklist
                try:
                    found.insert(0, self._at_one_size(form, checklist, thorough=not found))
                    self._tidy(checklist)
                except Cancelled:
                    raise
                except Exception as error:
                    if is_out_of_memory(error) and self._others_hold_the_memory():
                        raise
                    cause = "it runs out of memory" if is_out_of_memory(error) else loading.explain(error, "")
                    return Rival(form.name, None, _at(checklist, cause))
        ms = statistics.geometric_mean(one.ms for one in found)
        eager_ms = statistics.geometric_mean(one.eager_ms for one in found)
        if fault := next((one.fault for one in reversed(found) if one.fault), ""):
            return Rival(form.name, None, fault, eager_ms, uncounted_ms=ms)
        return Rival(form.name, ms, eager_ms=eager_ms, sizes_ms=tuple(one.ms for one in found) if timed_sizes else ())

    def _checklist(self, point: dict[str, str]) -> Checklist:
        spec = self._spec
        reference = open_reference(self._folder, loading.main_sizes(spec) | point, self._backend, spec.backward)
        # torch.compile finds a function's globals by the name of its module, and each size has its own.
        self._modules += 1
        reference.problem.__name__ = f"problem_{self._modules}"
        sys.modules[reference.problem.__name__] = reference.problem

        def make() -> Checklist:
            return Checklist(reference, size_rules.describe(point), spec.precision, spec.max_error, self._main)

        for _ in range(_DRAWS - 1):
            with suppress(InputError):
                return make()
        return make()

    def _at_one_size(self, form: Form, checklist: Checklist, thorough: bool) -> _Measured:
        fault = ""
        with ExitStack() as stack:
            self._tidy(checklist)
            instance = FormInstance(form, checklist, self._spec.frozen, self._sharing, stack)
            for name, case in _cases(checklist, thorough):
                if not (instance.frozen and case.draw.weights):
                    fault = _fault(instance, name, case)
                del case
                if fault:
                    break
                self._sharing.give_way(functools.partial(self._tidy, checklist))
            instance.results(checklist.reference.draw())  # back to the model's own weights
            with self._sharing.timing():
                attempt = functools.partial(self._time, instance, checklist)
                timed = functools.partial(self._turns.repeats.until_clean, attempt, lambda one: one[2], insist=False)
                ms, eager_ms, _ = self._timer.submit(timed).result() if self._timer else timed()
        return _Measured(ms, eager_ms, fault and _at(checklist, fault))

    def _time(self, instance: FormInstance, checklist: Checklist) -> tuple[float, float, str]:
        """The form's time, eager's, and what disturbed them."""
        reference, ours, eager = checklist.reference, medians.Series(self._spec.backward), medians.Series()
        lookout, clock_ms = self._turns.lookout(), medians.empty_clock_ms(self._backend)
        draws, started = changing_inputs(reference.draw, False), time.perf_counter()
        while not medians.enough(len(ours.times), time.perf_counter() - started, _TIMING_SECONDS):
            instance.time(ours, draw := next(draws))
            eager.call(self._backend, reference.with_weights({}), reference.safe_copy(draw.inputs))
            self._turns.waiting()
        times = [max(ms, ours.hidden_ms) for ms in ours.times]
        ms, eager_ms = (medians.interval(side, clock_ms).median for side in (times, eager.times))
        return ms, eager_ms, lookout.disturbance(ours.times)

    def _tidy(self, checklist: Checklist) -> None:
        checklist.reference.release_memory()
        self._backend.release_memory()

    def _others_hold_the_memory(self) -> bool:
        if not self._turns.card:
            return False
        ours = torch.cuda.memory_reserved()
        return self._backend.free_bytes() + ours < self._backend.describe().memory_bytes // 2


def _cases(checklist: Checklist, thorough: bool) -> Iterator[tuple[str, Case]]:
    """Those that show the grade. A form that only loses a NaN, say, is still what a user runs, and a fair rival."""
    yield OWN.name, checklist.case(OWN.recipes[0])
    plain = [one for one in checklist.variations if thorough and all(recipe.kind.plain for recipe in one.recipes)]
    for variation in plain:
        if not isinstance(found := checklist.next_case(variation), str):
            yield variation.name, found[1]
        del found


def _fault(instance: FormInstance, name: str, case: Case) -> str:
    results, layouts = instance.results(case.draw)
    if (check := case.check(name, results)).status == "failed":
        return f"{name}: {check.detail}"
    for place, (got, want) in enumerate(zip(layouts, case.reference.behaviour.layouts, strict=False)):
        if got.shares and got.shares != want.shares:
            return f"layout: output {place} shares its memory with {got.shares}, and eager's does not"
        if (
            got.shape == want.shape
            and all(want.stride)
            and not has_order(got.shape, got.stride, axis_order(want.stride))
        ):
            return f"layout: output {place} has strides {got.stride}, and eager's has {want.stride}"
    return ""


def _at(checklist: Checklist, reason: str) -> str:
    return f"at {checklist.label}: {reason}" if checklist.label else reason
