"""One run of the workload that notes the form, the phase and the work of every call."""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from kerneltui.judge.worker.common.tensors import distinct, tensors_in
from kerneltui.runtime.block.describe import Describer, UndescribableError, is_cache
from kerneltui.runtime.block.structure import index_of
from kerneltui.workload.blocks import Phase
from kerneltui.workload.worker.forms import CallReader, Form, Layout
from kerneltui.workload.worker.watching import CallId, next_node, watched

_CACHE_KEYWORDS = ("past_key_values", "past_key_value", "kv_cache", "layer_past")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_NO_WORK = ("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh")


@dataclass
class Call:
    id: CallId
    phase: Phase
    caller: CallId | None = None
    form: Form | str = "it raised an error"  # or why it has none
    layouts: tuple[Layout, ...] = ()  # of its inputs
    integers: tuple[int, ...] = ()  # that fill its form's holes
    tensor_bytes: int = 0  # of its inputs and outputs
    operators: int = 0  # these two include its backward pass
    flops: int = 0
    nodes: tuple[int, int] = (0, 0)  # of autograd


def survey(
    modules: Mapping[str, torch.nn.Module], run: Callable[[], object], classes: Collection[str] = ()
) -> list[Call]:
    """In the order in which they start. With `classes`, all others' calls get no form, which saves much time."""
    indices = {path: index_of(module)[0] for path, module in modules.items()}
    calls: list[Call] = []
    running: list[Call] = []
    forms: dict[Form, Form] = {}  # so that thousands of calls hold one
    counter = _WorkCounter()

    def watcher(id: CallId, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        caller = running[-1] if running else None
        phase = caller.phase if caller and caller.phase != "forward" else _phase(args, kwargs, indices[id.path])
        calls.append(call := Call(id, phase, caller.id if caller else None))
        reader = None
        try:
            if not classes or type(modules[id.path]).__name__ in classes:
                reader = CallReader(type(modules[id.path]), indices[id.path], args, kwargs)
        except UndescribableError as error:
            call.form = str(error)
        operators, flops, node = counter.operators, counter.flops, next_node()
        running.append(call)
        try:
            result = forward(*args, **kwargs)
        finally:
            running.pop()
        call.operators, call.flops = counter.operators - operators, counter.flops - flops
        call.nodes = node, next_node()
        try:
            if reader:
                call.layouts, form = reader.layouts, reader.form(result)
                call.form, call.integers = forms.setdefault(form, form), tuple(reader.integers)
                call.tensor_bytes = sum(distinct(one).nbytes for one in reader.tensors)
        except UndescribableError as error:
            call.form = str(error)
        return result

    with watched(modules, watcher), counter:
        run()
    _add_backward(calls, counter)
    if not any(call.phase == "decode" for call in calls):
        for call in calls:
            call.phase = "forward" if call.phase == "prefill" else call.phase
    return calls


def _phase(args: tuple[Any, ...], kwargs: dict[str, Any], index: int | None) -> Phase:
    """A call that gets an empty cache fills it, and one that gets a filled one decodes.

    A layer looks at its own entry, since a model that makes the cache itself has filled those of the layers before.
    """
    for name, value in (*enumerate(args), *kwargs.items()):
        if is_cache(value) or (name in _CACHE_KEYWORDS and value is not None):
            for arguments in ([index], []) if index else ([],):
                with suppress(AttributeError, ValueError, TypeError, IndexError, NotImplementedError):
                    return "decode" if value.get_seq_length(*arguments) else "prefill"  # not every kind has a length
            with suppress(UndescribableError):
                (describer := Describer(index)).describe(value, "")
            return "decode" if any(one.is_floating_point() and one.any() for one in describer.tensors) else "prefill"
    return "forward"


class NodeSums:
    """Adds up something that autograd's nodes did, for any run of them."""

    def __init__(self, by_node: Mapping[int, float]) -> None:
        self._nodes = sorted(by_node)
        self._sums = list(itertools.accumulate((by_node[node] for node in self._nodes), initial=0.0))

    def of(self, nodes: tuple[int, int]) -> float:
        first, end = (bisect.bisect_left(self._nodes, node) for node in nodes)
        return self._sums[end] - self._sums[first]


def _add_backward(calls: Sequence[Call], counter: "_WorkCounter") -> None:
    operators, flops = NodeSums(counter.node_operators), NodeSums(counter.node_flops)
    for call in calls:
        if more := int(operators.of(call.nodes)):
            call.phase = "training"
            call.operators += more
            call.flops += int(flops.of(call.nodes))


@functools.cache
def _is_composite(operator: Any) -> bool:
    """Whether it is only ever made of other operators."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return operator.namespace == "aten" and has_kernel(_COMPOSITE) and not any(map(has_kernel, ("CPU", "CUDA")))


class _WorkCounter(TorchDispatchMode):
    """Counts the operators that do more than make a view, and their products."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operators = self.flops = 0
        self.node_operators: dict[int, int] = defaultdict(int)  # in a backward pass, by autograd's node
        self.node_flops: dict[int, int] = defaultdict(int)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, packet = kwargs or {}, getattr(func, "overloadpacket", None)
        nested = any(one.is_nested for one in tensors_in(args))
        if packet and not nested and torch.is_inference_mode_enabled() and _is_composite(func):
            with self:  # there, operators such as `linear` arrive whole
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        result = func(*args, **kwargs)
        if packet and not func.is_view and packet.__name__ not in _NO_WORK:
            flops = 0
            if packet in flop_registry and not nested:
                with suppress(AssertionError, TypeError, ValueError):  # a formula may not know grouped queries
                    flops = int(flop_registry[packet](*args, **kwargs, out_val=result))
            if node := torch._C._current_autograd_node():
                self.node_operators[node._sequence_nr()] += 1
                self.node_flops[node._sequence_nr()] += flops
            else:
                self.operators, self.flops = self.operators + 1, self.flops + flops
        return result
