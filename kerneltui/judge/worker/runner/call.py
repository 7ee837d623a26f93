"""One forward call, between guard bands or under the clock, and what it did besides giving values."""

import gc
import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kerneltui.judge.worker.common import tensors
from kerneltui.judge.worker.common.faults import CandidateFault
from kerneltui.judge.worker.common.step import request_in
from kerneltui.judge.worker.common.tensors import Slot
from kerneltui.judge.worker.common.watch import Watch
from kerneltui.judge.worker.device.interface import Backend
from kerneltui.judge.worker.runner.messages import Call, Packed, Report
from kerneltui.judge.worker.runner.own_kernels import Meter
from kerneltui.judge.worker.runner.tamper import TamperCheck, flushes_subnormals

_KEPT = "memory: forward keeps its output, so a later call can overwrite it. Return a new tensor from each call"
_KEPT_IN_TRAINING = (
    "memory: an output or a gradient is kept after the step, so a later one can overwrite it. Return new tensors, and "
    "save an output with ctx.save_for_backward: as an attribute of ctx it is never freed"
)


class Caller:
    def __init__(self, backend: Backend, inbox: torch.Tensor, outbox: torch.Tensor, meter: Meter) -> None:
        self._backend, self._inbox, self._outbox, self._meter = backend, inbox, outbox, meter
        self._tamper_check = TamperCheck()
        self._last_outputs: list[torch.UntypedStorage] = []  # held through the next call, as a user may hold them
        self._released: list[StorageWeakRef] = []

    def call(self, model: Callable[..., Any], weights: Sequence[torch.Tensor], order: Call) -> Report:
        backend, meter, nest = self._backend, self._meter, order.inputs.nest
        buffer = self._input_buffer(order.inputs.size, order.watched)
        inputs, watch = tensors.unpack(nest, buffer), Watch(backend.device)
        request = request_in(inputs)
        source, context = self._inbox[: order.inputs.size], watch if order.watched else nullcontext()
        names: list[str] = []
        if request and order.watched:  # a step flattens what forward returns. No stand-in is watched
            model = partial(model, on_return=lambda returned: names.extend(tensors.output_names(returned)))
        meter.calls = meter.nanoseconds = 0
        backend.start_clock(lambda: buffer.copy_(source), order.lead)  # the values arrive just before the clock starts
        with context:
            result = model(*inputs)
        backend.stop_clock()
        calls, outputs, slots = meter.calls, self._plain_outputs(result), tensors.slots_in(nest)
        results = [*outputs, *(slots[place].view(buffer) for place in order.updated)]
        glimpses = [_glimpse(one) for one in results]
        reading = backend.read_clock()
        if replaced := self._tamper_check.broken():
            raise CandidateFault("rejected", f"the candidate replaced {replaced}")
        if order.watched and not buffer.is_cuda and flushes_subnormals():
            reason = (
                "the kernel leaves subnormal numbers switched off, which changes its caller's results. Restore that"
            )
            raise CandidateFault("rejected", reason)
        sent = self._send(results)
        if meter.calls != calls or not all(map(tensors.same_bytes, glimpses, map(_glimpse, results))):
            raise CandidateFault("rejected", "work went on after forward returned, where no clock would see it")
        if trespass := watch.trespass() or _changed_input(slots, buffer, source, order):
            raise CandidateFault("wrong", f"memory: {trespass}")
        layouts = tensors.layouts_of(
            outputs, [slot.view(buffer) for slot in slots], weights, names or tensors.output_names(result)
        )
        self._hold(
            [output for output, layout in zip(outputs, layouts, strict=True) if not layout.shares],
            _KEPT_IN_TRAINING if request else _KEPT,
        )
        if request:  # autograd takes a gradient in any layout
            layouts = layouts[: len(layouts) - len(request.plan.names)]
        backend.synchronize()
        return Report(
            results=sent,
            layouts=tuple(layouts),
            reading=reading,
            own_calls=calls,
            own_ms=meter.nanoseconds / 1e6,
            custom_calls=watch.custom_calls,
            work=dict(watch.work),
        )

    def inputs(self, packed: Packed) -> Any:
        return tensors.unpack(packed.nest, self._input_buffer(packed.size, False).copy_(self._inbox[: packed.size]))

    def release_outputs(self) -> None:
        self._released += map(StorageWeakRef, self._last_outputs)
        self._last_outputs = []

    def _hold(self, outputs: list[torch.Tensor], reason: str) -> None:
        """Earlier outputs must be gone by now. These are poisoned, so that no later call can build on them."""
        storages = [output.untyped_storage() for output in outputs if output.numel()]
        if any(new.data_ptr() == old.data_ptr() for new in storages for old in self._last_outputs):
            raise CandidateFault("wrong", reason)
        self.release_outputs()
        if not all(storage.expired() for storage in self._released):
            gc.collect()
            if not all(storage.expired() for storage in self._released):
                raise CandidateFault("wrong", reason)
        for storage in storages:
            torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).fill_(tensors.POISON)
        self._released, self._last_outputs = [], storages

    def _input_buffer(self, size: int, moved: bool) -> torch.Tensor:
        """At a new address for each check, which finds a kernel that holds on to a pointer."""
        shift = tensors.ALIGN * random.SystemRandom().randrange(256 if moved else 1)
        return torch.empty(size + 256 * tensors.ALIGN, dtype=torch.uint8, device=self._backend.device)[shift:][:size]

    def _plain_outputs(self, result: object) -> list[torch.Tensor]:
        try:
            outputs = tensors.output_leaves(result, self._backend.device)
        except TypeError as error:
            raise CandidateFault("wrong", str(error)) from error
        for output in outputs:
            marked = vars(output).keys() - {"_dynamo_static_input_type"}  # transformers marks a cache's states so
            if type(output) not in (torch.Tensor, torch.nn.Parameter) or marked or output.layout != torch.strided:
                kind = type(output).__name__
                raise CandidateFault("rejected", f"forward returned a {kind} that is not a plain dense tensor")
            if output.device != self._backend.device:
                raise CandidateFault("wrong", f"the output is on {output.device}, expected {self._backend.device}")
        return outputs

    def _send(self, results: list[torch.Tensor]) -> tuple[Slot, ...]:
        slots, size = tensors.lay_out([torch.empty(one.shape, dtype=one.dtype, device="meta") for one in results])
        if size > len(self._outbox):
            forms = ", ".join(f"{slot.dtype} of shape {slot.shape}" for slot in slots)
            raise CandidateFault("wrong", f"the output is larger than the reference's: {forms}")
        for slot, result in zip(slots, results, strict=True):
            slot.view(self._outbox).copy_(result)
        return tuple(slots)


def _glimpse(output: torch.Tensor) -> torch.Tensor:
    """A few elements from all over, taken in microseconds."""
    steps = [1] * output.dim()
    room = 1024
    for axis in sorted(range(output.dim()), key=lambda axis: output.shape[axis]):
        kept = max(1, min(output.shape[axis], room, 32 if output.dim() > 1 else room))
        steps[axis], room = max(1, output.shape[axis] // kept), max(1, room // kept)
    picks = tuple(slice((size - 1) % step, None, step) for size, step in zip(output.shape, steps, strict=True))
    return output[picks].clone(memory_format=torch.contiguous_format)


def _changed_input(slots: list[Slot], buffer: torch.Tensor, source: torch.Tensor, order: Call) -> str:
    updated = order.updated
    for place in updated:  # put back, so that a write between the elements of a strided one shows
        tensors.write(slots[place].view(buffer), slots[place].view(source))
    if tensors.same_bytes(buffer, source):
        return ""
    for place, slot in enumerate(slots):
        part = slice(slot.offset, slot.end)
        if not tensors.same_bytes(buffer[part], source[part]):
            if (request := request_in(order.inputs.nest)) and slot in request.gradients.values():
                return "an output gradient was changed, which other layers may use too. Write to a new tensor"
            if place in updated:
                return f"the kernel wrote between the elements of input {place}, whose strides are {slot.stride}"
            return f"input {place} was changed. Write results to a new tensor"
    for place, (start, end) in enumerate(tensors.gaps(slots, len(buffer))):
        if not buffer[start:end].equal(source[start:end]):
            return f"the kernel wrote outside input {max(0, place - 1)}"
    return ""
