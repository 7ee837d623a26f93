"""The worker's calls of one candidate: it hands over each draw, and learns how the candidate treats its weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import torch

from kerneltui.judge.worker.accuracy.checklist import Checklist
from kerneltui.judge.worker.accuracy.reference.model import Draw, Weights
from kerneltui.judge.worker.common import tensors
from kerneltui.judge.worker.common.faults import CandidateFault
from kerneltui.judge.worker.common.tensors import OutputLayout
from kerneltui.judge.worker.context import Context
from kerneltui.judge.worker.runner import messages
from kerneltui.judge.worker.runner.client import RunnerClient
from kerneltui.judge.worker.runner.messages import Packed, Renewal, Report
from kerneltui.judge.worker.sweep import Size
from kerneltui.problem.ranges import describe_ranges
from kerneltui.records.verdict import Check, Outcome

SELF_BUILD_SECONDS = 900.0
_ROOMY = 512  # tensors below this part of a card's memory leave too little in caches to matter


class Calls:
    """Making one loads the candidate into the runner. It and every method may raise CandidateFault.

    One instance serves all calls, with its weights overwritten in place, until that gives a wrong result. From then
    on the candidate `keeps_weights`, and is renewed as an export would renew it.
    """

    def __init__(
        self, context: Context, checklist: Checklist, runner: RunnerClient, checks: list[Check], builds_itself: bool
    ) -> None:
        self.context, self.checklist, self.reference = context, checklist, checklist.reference
        self.keeps_weights = self.changes_weights = False
        self._runner, self._checks = runner, checks
        self._written: Weights = {}  # those in the runner that differ from the model's own
        self._overwritten = False  # since the instance was made
        self.reference.new_weights()

        turns = context.turns
        self.sweep = context.sweep if checklist is context.checklists[0] else None
        self._size: Size | None = None  # inside `at`
        self._idle_ms = self._measure_idle(3)
        self._idle_at: dict[Size | None, dict[bool, float]] = {}
        for size in self.sweep.timed[:-1] if self.sweep else ():
            with self.at(size):
                self._idle_at[size] = self._measure_idle(1)
        runner.trusted = False
        runner.allow(SELF_BUILD_SECONDS if builds_itself else context.spec.timeout)
        with turns.lock.held("free") if builds_itself and turns.card else turns.working():
            runner.ask(messages.Load(context.problem_folder, self.reference.sizes, self._withheld()))
        self.renew_time()
        self.unplaced = self.instantiate()

    @property
    def idle_ms(self) -> dict[bool, float]:
        """What a call costs outside the runner's clock, with and without a lead."""
        return self._idle_at.get(self._size, self._idle_ms)

    @contextmanager
    def at(self, size: Size) -> Iterator[None]:
        """With ranges: inside it, all draws are of that size, and a fault names it."""
        assert self.sweep
        try:
            with self.sweep.at(size) as self.checklist:
                self._size = size
                yield
        except CandidateFault as fault:
            if not fault.placed:
                fault.reason, fault.placed = f"at {size.label}: {fault.reason}", True
            raise
        finally:
            self.checklist, self._size = self.sweep.largest.checklist, None

    def make_room(self) -> None:
        """With ranges: each process keeps the blocks that it has freed, which are too small for the next size."""
        context = self.context
        needed = sum(self._size.shared_bytes) if self._size else context.shared.size
        if context.turns.card and needed > context.baseline.device.memory_bytes // _ROOMY:
            context.backend.release_memory()
            self._runner.ask(messages.ReleaseMemory())

    def renew_time(self) -> None:
        """The calls from here on may take `--timeout` together."""
        self._runner.allow(self.context.spec.timeout)

    def instantiate(self, kernels_off: bool = False) -> tuple[str, ...]:
        """Returns the names of the weights that found no place in it."""
        renewal = Renewal(
            every_call=self.keeps_weights and not self.context.spec.frozen,
            on_new_weights=self.keeps_weights,
            clone_weights=self.changes_weights,
        )
        self._written, self._overwritten = {}, False
        order = messages.Instantiate(
            self.reference.seed, self._put(self.reference.weights), renewal, kernels_off, self.context.spec.backward
        )
        return self._runner.ask(order).unplaced

    def may_be_stale(self) -> bool:
        """After a wrong result: whether a new instance could do better. If so, the runner now has one."""
        if self.keeps_weights or not self._overwritten:
            return False
        self.keeps_weights = True
        self.instantiate()
        return True

    def watched(self, draw: Draw) -> Report:
        """A call between guard bands. A candidate that repacks its weights in place is then called again on copies."""
        context = self.context
        if context.cramped:
            context.backend.release_memory()
        self._write_weights(draw.weights)
        report = self._ask_call(self._put(draw.inputs), watched=True)
        if context.cramped:
            self._runner.ask(messages.ReleaseMemory())
        context.turns.waiting()
        context.turns.lock.give_way(context.backend.synchronize)  # on the CPU, where checks may take minutes
        if report.changed_weights and not self.changes_weights:
            self.keeps_weights = self.changes_weights = True
            self.instantiate()
            return self.watched(draw)
        return report

    def timed(self, draw: Draw, lead: bool) -> Report:
        self._write_weights(draw.weights)
        return self._ask_call(self._put(draw.inputs), lead=lead)

    def profiled(self, draw: Draw) -> Report:
        return self._runner.ask(messages.Profile(self._put(draw.inputs)))

    def weighed(self) -> Report:
        return self._runner.ask(messages.Weigh(self._put(self.reference.draw().inputs)))

    def force_config(self, place: int | None) -> None:
        self._runner.ask(messages.ForceConfig(place))

    def outside_clock(self, report: Report) -> float:
        """The part of the last call that the worker's own clock saw and the runner's did not."""
        return 1000 * self._runner.last_seconds - report.reading.ms

    def results(self, report: Report) -> list[torch.Tensor]:
        try:
            return [slot.view(self.context.shared.outbox) for slot in report.results]
        except (AttributeError, TypeError, RuntimeError) as error:
            raise CandidateFault("rejected", "the candidate wrote to the judge's channel") from error

    def record(self, check: Check, advice: str = "", outcome: Outcome = "wrong") -> None:
        """A failed check ends the trial."""
        label = self._size.label if self._size and check.status == "failed" else self.checklist.label
        self._checks.append(msgspec.structs.replace(check, name=f"{check.name} at {label}") if label else check)
        if check.status == "failed":
            raise CandidateFault(
                outcome, f"{self._checks[-1].name}: {check.detail}{advice and '. '}{advice}", placed=True
            )

    def wrong_layout(self, report: Report) -> str:
        """Of outputs whose number and shapes are right."""
        behaviour = self.reference.behaviour
        for place, (got, want) in enumerate(zip(report.layouts, behaviour.layouts, strict=False)):
            which = f"output {place}" if len(behaviour.layouts) > 1 else "the output"
            if got.name and want.name and got.name != want.name:
                return f"{which} is named {got.name}, and PyTorch's is named {want.name}"
            if got.shares and got.shares != want.shares:
                return f"{which} shares its memory with {got.shares}, and PyTorch's does not. Return a new tensor"
            if not _same_strides(got, want):
                return f"{which} has strides {got.stride}, and PyTorch's has {want.stride}, which a caller may count on"
        return ""

    def _measure_idle(self, repeats: int) -> dict[bool, float]:
        behaviour = self.reference.behaviour
        self._runner.ask(messages.StandIn(behaviour.results[: len(behaviour.layouts)]))
        inputs = self.reference.draw().inputs
        self._ask_call(self._put(inputs))
        return {  # each is handed its inputs as a timed call is, since the device must then change processes
            lead: max(self.outside_clock(self._ask_call(self._put(inputs), lead=lead)) for _ in range(repeats))
            for lead in (True, False)
        }

    def _withheld(self) -> dict[str, str]:
        if not self.sweep:
            return {}
        cause = f"which is one value for all of {describe_ranges(self.sweep.ranges)}. Take sizes from the inputs"
        return {name: f"model.py reads problem.{name}, {cause}" for name in self.sweep.varying}

    def _write_weights(self, weights: Weights) -> None:
        if weights is not self._written and (names := weights.keys() | self._written.keys()):
            new = {name: weights.get(name, self.reference.weights[name]) for name in names}
            self._runner.ask_uncharged(messages.Overwrite(self._put(new)))
            self._written, self._overwritten = weights, True

    def _put(self, values: Any) -> Packed:
        packed = Packed(*tensors.pack(values, self.context.shared.inbox))
        self.context.backend.synchronize()
        return packed

    def _ask_call(self, inputs: Packed, watched: bool = False, lead: bool = False) -> Report:
        return self._runner.ask(messages.Call(inputs, self.reference.behaviour.updated, watched, lead))


def _same_strides(got: OutputLayout, want: OutputLayout) -> bool:
    """Where PyTorch returns a view with gaps, a dense tensor with its axes in the same order serves every caller."""
    if not all(got.shape):
        return True
    if got.shape != want.shape:  # it depends on the values
        return _order(got) == _order(want) or min(*got.shape, *want.shape) < 2
    dense = torch.empty_like(torch.empty_strided(want.shape, want.stride, device="meta")).stride()
    return any(_long_axes(got.shape, got.stride) == _long_axes(want.shape, stride) for stride in (want.stride, dense))


def _long_axes(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    return [stride for length, stride in zip(shape, strides, strict=False) if length > 1]


def _order(layout: OutputLayout) -> list[int]:
    return sorted(range(len(layout.stride)), key=lambda axis: -layout.stride[axis])
