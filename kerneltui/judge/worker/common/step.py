"""A training step as one call, so that it is checked and timed as a forward call is.

Its inputs are the model's and then a `Request`. It returns the outputs, the inputs' gradients and the parameters'.
Running statistics arrive in the request and are updated there, so a step leaves nothing behind in the model.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from kerneltui.judge.worker.common.tensors import distinct, map_tensors, output_leaves, strided_copy, tensors_in, write

Schedule = Literal["once", "no_grad", "retained", "overwritten", "accumulated", "nested", "crossed"]
"""The last three take two batches: step by step, or both forwards and then the backwards, in reverse or in turn."""

Gradients = dict[str, torch.Tensor]
"""For "output 0" and so on, and for an "input 0" that forward updates in place."""


@dataclass(frozen=True)
class StepPlan:
    inputs: tuple[int, ...]  # places among the input tensors, of those whose gradient is a result
    parameters: tuple[str, ...]  # likewise, by the reference's names
    frozen: frozenset[int | str] = frozenset()  # those of both that need none this time, and get zeros
    schedule: Schedule = "once"

    @property
    def names(self) -> tuple[str, ...]:
        """Of the gradients, in the order in which they are returned."""
        return (*(f"input {place}" for place in self.inputs), *self.parameters)


class Batch(NamedTuple):
    inputs: list[Any]
    gradients: Gradients


class Request(NamedTuple):
    statistics: dict[str, torch.Tensor]  # first, so that their places among the tensors never change
    gradients: Gradients
    plan: StepPlan
    second: Batch | None = None


class DetachedError(RuntimeError):
    """Something that has a gradient in the reference cannot be differentiated."""


def request_in(inputs: Sequence[Any]) -> Request | None:
    return inputs[-1] if inputs and isinstance(inputs[-1], Request) else None


def forward_inputs(inputs: Sequence[Any]) -> list[Any]:
    return list(inputs[:-1] if request_in(inputs) else inputs)


class _Tap(torch.autograd.Function):
    """Stands for the layers before the model. A leaf could not be updated in place, and might copy its gradient."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, found: dict[int, Any], given: dict[int, torch.Tensor]) -> Any:
        ctx.set_materialize_grads(False)
        ctx.found, ctx.places = found, list(given)
        return tuple(tensor.detach() for tensor in given.values())

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        ctx.found.update(zip(ctx.places, gradients, strict=True))
        return None, None, None


class Pass:
    """One forward call, and the backward that may follow it."""

    def __init__(self, forward: Callable[..., Any], batch: Batch, plan: StepPlan, device: torch.device) -> None:
        self._gradients, self._plan, inputs = batch.gradients, plan, batch.inputs
        self.found: dict[int, torch.Tensor | None] = {}  # the inputs' gradients
        given = tensors_in(inputs)
        if wanted := {place: given[place] for place in plan.inputs if place not in plan.frozen}:
            anchor = torch.zeros(0, device=device, requires_grad=True)
            for place, tapped in zip(wanted, _Tap.apply(anchor, self.found, wanted), strict=True):  # type: ignore[no-untyped-call]
                given[place] = tapped
            remaining = iter(given)
            inputs = map_tensors(lambda _: next(remaining), inputs)
        self.returned = forward(*inputs)
        self.outputs = output_leaves(self.returned, device)
        self.ends = {f"output {place}": output for place, output in enumerate(self.outputs)}
        self.ends |= {f"input {place}": tensor for place, tensor in enumerate(given)}

    def backward(self, retain: bool = False) -> None:
        ends, gradients = [], []
        for name, gradient in self._gradients.items():
            if (end := self.ends.get(name)) is None:  # the comparison says that outputs are missing
                continue
            if end.requires_grad:
                ends.append(end)
                gradients.append(_fitted(gradient, end))
            elif not self._plan.frozen:
                raise DetachedError(f"{name} does not require grad")
        if ends:
            torch.autograd.backward(ends, gradients, retain_graph=retain)


def _fitted(gradient: torch.Tensor, end: torch.Tensor) -> torch.Tensor:
    """An output's shape may depend on the values."""
    if gradient.shape == end.shape:
        return gradient
    values = gradient.flatten() if gradient.numel() else gradient.new_ones(1)
    return values.repeat(-(-end.numel() // len(values)))[: end.numel()].view(end.shape)


class Step:
    """`forward` is called in the model's place, as a compiled form of it is. `names` gives the model's own name for
    each of the reference's weights, where they may differ.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        device: torch.device,
        forward: Callable[..., Any] | None = None,
        names: Mapping[str, str] | None = None,
    ) -> None:
        self._forward, self._device = model if forward is None else forward, device
        parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())
        names = {name: name for name in (*parameters, *buffers)} if names is None else names
        self._parameters = {name: parameters[own] for name, own in names.items() if own in parameters}
        self._buffers = {
            name: (model.get_submodule(own.rpartition(".")[0])._buffers, own.rpartition(".")[2])
            for name, own in names.items()
            if own in buffers
        }
        self.before_backward: Callable[[], object] = lambda: None
        self.on_return: Callable[[object], object] = lambda _: None  # is shown what forward returned, not yet flat

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        request: Request = inputs[-1]
        plan, first = request.plan, Batch(list(inputs[:-1]), request.gradients)
        if missing := [name for name in plan.parameters if name not in self._parameters]:
            raise DetachedError(f"it has no parameter for {', '.join(missing[:6])}")
        parameters = {name: self._parameters[name] for name in plan.parameters}
        for name, parameter in parameters.items():
            if parameter.requires_grad == (name in plan.frozen):
                parameter.requires_grad_(name not in plan.frozen)
        try:
            with self._holding(request.statistics), torch.set_grad_enabled(plan.schedule != "no_grad"):
                passes = self._run(first, request, list(parameters.values()))
            given = tensors_in(first.inputs)
            return [
                *(output.detach() for output in passes[0].outputs),
                *(_total([one.found.get(place) for one in passes], given[place]) for place in plan.inputs),
                *(_total([parameter.grad], parameter) for parameter in parameters.values()),
            ]
        finally:
            for parameter in parameters.values():
                parameter.grad = None
            torch.clear_autocast_cache()  # an outer autocast would spare the next step its casts of the weights

    def _run(self, first: Batch, request: Request, parameters: list[torch.nn.Parameter]) -> list[Pass]:
        schedule = request.plan.schedule
        one = Pass(self._forward, first, request.plan, self._device)
        self.on_return(one.returned)
        self.before_backward()
        if schedule == "retained":
            _backward_twice(one, parameters)
        elif schedule == "overwritten":
            _backward_after_overwriting(one, parameters)
        elif schedule in ("once", "accumulated"):
            one.backward()
        if request.second is None:
            return [one]
        inputs = map_tensors(strided_copy, request.second.inputs)  # forward may update them
        two = Pass(self._forward, Batch(inputs, request.second.gradients), request.plan, self._device)
        for waiting in {"nested": (two, one), "crossed": (one, two)}.get(schedule, (two,)):
            waiting.backward()
        return [one, two]

    @contextmanager
    def _holding(self, statistics: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """The model's buffers lie in these tensors meanwhile, which costs the device nothing."""
        held = []
        for name in statistics.keys() & self._buffers.keys():
            owner, key = self._buffers[name]
            buffer = owner[key]
            assert buffer is not None
            held.append((owner, key, buffer, buffer.data, statistics[name]))
            buffer.data = statistics[name]
        try:
            yield
        finally:
            for owner, key, buffer, own, given in held:
                now = owner[key]
                if now is not None and now.data_ptr() != given.data_ptr():  # forward made a new tensor for it
                    given.copy_(now.detach())
                owner[key], buffer.data = buffer, own
                if buffer.grad_fn:  # it was updated from values that need a gradient
                    buffer.detach_()


def _backward_twice(one: Pass, parameters: list[torch.nn.Parameter]) -> None:
    """Leaves the second gradients, as autograd itself hands them over: a write to `.grad` would miss every hook."""
    handed: dict[int, torch.Tensor | None] = {}
    with ExitStack() as hooks:
        for place, parameter in enumerate(parameters):
            if parameter.requires_grad:
                hook = parameter.register_hook(lambda gradient, place=place: handed.update({place: gradient}))
                hooks.callback(hook.remove)
        one.backward(retain=True)
        first = map_tensors(torch.clone, (dict(one.found), handed))
        with suppress(RuntimeError):  # a backward that uses up what was saved may say so, as autograd does
            one.backward()
            first = one.found, handed
    one.found = first[0]
    for place, parameter in enumerate(parameters):
        parameter.grad = first[1].get(place)


def _backward_after_overwriting(one: Pass, parameters: list[torch.nn.Parameter]) -> None:
    """The next layer may work in place. A backward that needs the outputs may raise, and then runs on the true ones."""
    outputs = [output.detach() for output in one.outputs if output.requires_grad]  # they count the same versions
    values = [strided_copy(output) for output in outputs]
    with torch.autograd.grad_mode._unsafe_preserve_version_counter(tuple(outputs)):
        try:
            for output in outputs:
                distinct(output).mul_(-2)
            one.backward(retain=True)
            return
        except RuntimeError:
            for parameter in parameters:
                parameter.grad = None
        finally:
            for output, value in zip(outputs, values, strict=True):
                write(output, value)
    one.backward()


def _total(gradients: list[torch.Tensor | None], of: torch.Tensor) -> torch.Tensor:
    found = [gradient.detach().to_dense() for gradient in gradients if gradient is not None]
    if not found:
        return torch.zeros((), dtype=of.dtype, device=of.device).expand(of.shape)
    return sum(found[1:], found[0])
