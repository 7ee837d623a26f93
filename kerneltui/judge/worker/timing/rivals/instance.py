"""A copy of the reference's model, in one form and at one size."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar, cast

import torch
from torch._functorch import config as autograd_config
from torch._inductor import config as inductor_config
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_flatten, tree_unflatten

from kerneltui.judge.forms import Form
from kerneltui.judge.worker.accuracy.checklist import Checklist
from kerneltui.judge.worker.accuracy.reference import precision
from kerneltui.judge.worker.accuracy.reference.model import Draw, Weights
from kerneltui.judge.worker.common import tensors
from kerneltui.judge.worker.timing.medians import Series
from kerneltui.judge.worker.timing.rivals.graphs import Graphed
from kerneltui.judge.worker.timing.rivals.sharing import Sharing
from kerneltui.runtime.weights import weights_of

T = TypeVar("T")
_Expected = tuple[torch.dtype, list[int]]  # of an output: its type, and its axes from the outermost in memory
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class FormInstance:
    """Making one compiles and warms it up. It and every method may raise whatever PyTorch does."""

    def __init__(self, form: Form, checklist: Checklist, frozen: bool, sharing: Sharing, stack: ExitStack) -> None:
        self._form, self._checklist, self._sharing = form, checklist, sharing
        self._reference = reference = checklist.reference
        self.frozen = frozen and bool(form.compile_mode)  # it would miss a change of its weights
        self._written: Weights = {}
        self._graph: Graphed | None = None
        # cuDNN keeps its choices for each thread, and would not tune a convolution that eager has run in this one.
        self._thread = stack.enter_context(ThreadPoolExecutor(1)) if form.flags else None

        reference.with_weights({})
        self._model = copy.deepcopy(reference.model)
        self._weights = weights_of(self._model)
        if form.channels_last:
            for weight in self._weights.values():
                weight.data = _channels_last(weight.data)
        self._run = reference.runnable(self._model)
        if form.compile_mode:
            stack.callback(torch.compiler.reset)
        draw = reference.draw()
        expected = _outputs_of(reference.model, lambda: reference.eager(draw))
        self._in_its_thread(lambda: self._warm_up(draw, expected))

    def results(self, draw: Draw) -> tuple[list[torch.Tensor], list[tensors.OutputLayout]]:
        """As `Reference.eager` gives them, and how the outputs are laid out. A gradient may have any strides."""
        reference = self._reference
        for name in draw.weights.keys() | self._written.keys():
            tensors.write(self._weights[name].data, draw.weights.get(name, reference.weights[name]))
        self._written = draw.weights
        inputs = self._staged(draw)
        results = reference.results(self._call(lambda: self._run(*inputs)), inputs)
        request = reference.behaviour.request
        outputs = results[: len(reference.behaviour.layouts) - (len(request.plan.names) if request else 0)]
        return results, tensors.layouts_of(outputs, tensors.tensors_in(inputs), list(self._weights.values()))

    def time(self, series: Series, draw: Draw) -> None:
        """With the weights of the last `results`."""
        inputs = self._staged(draw)
        self._call(lambda: series.call(self._reference.backend, self._run, inputs))

    def _warm_up(self, draw: Draw, expected: list[_Expected]) -> None:
        form, reference, forward = self._form, self._reference, self._model
        if reference.backend.device.type == "cuda":
            torch.cuda.synchronize()  # a new thread has no context yet, and the clock calls the driver
        with self._sharing.watched(), self._settings():
            found = _outputs_of(forward, lambda: self._run(*self._staged(draw)))
        if form.channels_last or found != expected:
            forward = _AsEager(forward, expected, form.channels_last and not reference.behaviour.updated)
        with self._sharing.watched(), self._sharing.compiling() if form.compile_mode else nullcontext():
            if form.compile_mode:
                forward = self._compiled(forward, draw, expected)
            self._run = reference.runnable(self._model, forward)
            if form.graphs:
                self._run = self._graph = Graphed(self._run, draw.inputs, reference.behaviour.updated, self._settings)
            else:
                with self._settings():
                    self._run(*self._staged(draw))
            reference.backend.synchronize()

    def _compiled(self, forward: torch.nn.Module, draw: Draw, expected: list[_Expected]) -> torch.nn.Module:
        """The compiler may lay an output out otherwise than eager does, as it does the first entry of a cache."""
        compiled = cast(torch.nn.Module, torch.compile(forward, mode=self._form.compile_mode))
        noted = torch.nn.Module()  # a hook on the compiled module itself would be traced
        noted.forward = compiled.__call__
        with self._settings():
            found = _outputs_of(noted, lambda: self._reference.runnable(self._model, noted)(*self._staged(draw)))
        return compiled if found == expected else _AsEager(compiled, expected, False)

    def _staged(self, draw: Draw) -> list[Any]:
        return self._graph.staged(draw.inputs) if self._graph else self._reference.safe_copy(draw.inputs)

    def _call(self, work: Callable[[], T]) -> T:
        def call() -> T:
            with self._sharing.watched(), self._settings():
                result = work()
                self._reference.backend.synchronize()
            return result

        return self._in_its_thread(call)

    def _in_its_thread(self, work: Callable[[], T]) -> T:
        return self._thread.submit(work).result() if self._thread else work()

    @contextmanager
    def _settings(self) -> Iterator[None]:
        form, checklist = self._form, self._checklist
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))  # a backward stays in this thread
            stack.enter_context(
                precision.at_grade(checklist.tolerance.grade, checklist.own_grade, self._reference.backend.device)
            )
            for path, value in form.flags.items():
                *owners, name = path.split(".")
                owner = functools.reduce(getattr, owners, torch.backends)
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            if form.attention:
                stack.enter_context(sdpa_kernel(getattr(SDPBackend, form.attention)))
            if form.compile_mode:
                stack.enter_context(inductor_config.patch(freezing=self.frozen))
                # That cache would give back a graph that was traced under another attention backend.
                stack.enter_context(autograd_config.patch(enable_autograd_cache=False))
            yield


class _AsEager(torch.nn.Module):
    """Takes and returns tensors as eager does. A kernel must too, so the conversions are part of the time."""

    def __init__(self, model: torch.nn.Module, expected: Sequence[_Expected], channels_last: bool) -> None:
        super().__init__()
        self.model, self.expected, self.channels_last = model, expected, channels_last

    def forward(self, *inputs: Any) -> Any:
        if self.channels_last:
            inputs = tuple(_channels_last(one) if isinstance(one, torch.Tensor) else one for one in inputs)
        if isinstance(returned := self.model(*inputs), torch.Tensor):  # the usual case, at the least cost to the host
            return _as_expected(returned, *self.expected[0])
        leaves, nest = tree_flatten(returned)
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        for place, expected in zip(places, self.expected, strict=True):
            leaves[place] = _as_expected(leaves[place], *expected)
        return tree_unflatten(leaves, nest)


def _outputs_of(model: torch.nn.Module, run: Callable[[], object]) -> list[_Expected]:
    found: list[_Expected] = []

    def note(module: torch.nn.Module, inputs: Any, returned: Any) -> None:
        found[:] = [(one.dtype, axis_order(one.stride())) for one in tensors.tensors_in(returned)]

    with model.register_forward_hook(note):
        run()
    return found


def axis_order(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def has_order(shape: Sequence[int], strides: Sequence[int], order: Sequence[int]) -> bool:
    """An axis of one element, or one that is broadcast, may stand anywhere."""
    steps = [strides[axis] for axis in order if shape[axis] > 1 and strides[axis]]
    return all(steps[place] >= steps[place + 1] for place in range(len(steps) - 1))


def _as_expected(tensor: torch.Tensor, dtype: torch.dtype, order: list[int]) -> torch.Tensor:
    tensor = tensor.to(dtype)
    if has_order(tensor.shape, tensor.stride(), order):
        return tensor
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    layout = _CHANNELS_LAST.get(tensor.dim())
    return tensor.to(memory_format=layout) if layout and tensor.is_floating_point() else tensor
