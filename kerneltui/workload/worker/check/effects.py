"""What a run gave: its outputs, its gradients and each step's logits. And how far that is from an answer."""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import numpy
import torch

from kerneltui.runtime.block.describe import is_cache
from kerneltui.workload.worker.check.bench import Bench

_CANCELLED = 0.01  # of a usual gradient. A smaller one is mostly rounding, and is measured against this much.
_DEEPEST = 2  # of plain objects within each other, which may lead to all that the process holds
_CHUNK = 1 << 22
Tensors = dict[str, torch.Tensor]


@dataclasses.dataclass
class Effects:
    """By names that a message can use."""

    outputs: Tensors = dataclasses.field(default_factory=dict)
    gradients: Tensors = dataclasses.field(default_factory=dict)  # the first that each parameter got
    logits: Tensors = dataclasses.field(default_factory=dict)  # of each call of the model, if they were asked for
    calls: int = 0  # of the model itself, or steps of generate()
    discrete: bool = False  # the outputs hold tokens, labels or text

    @property
    def tensors(self) -> Tensors:
        return self.logits | self.outputs | self.gradients


def _leaves(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{path}[{key!r}]", depth)
    elif _is_a_holder(value) and depth < _DEEPEST:
        for name, item in vars(value).items():  # its numbers and text may be anything, such as a time
            found = _leaves(item, f"{path}.{name}", depth + 1)
            yield from ((place, leaf) for place, leaf in found if isinstance(leaf, torch.Tensor))
    else:
        yield path, value


def _is_a_holder(value: Any) -> bool:
    """A cache is none, since each form of generate() has its own kind."""
    others = torch.Tensor | str | int | float | ModuleType
    return hasattr(value, "__dict__") and not (isinstance(value, others) or callable(value) or is_cache(value))


def can_be_compared(result: Any) -> bool:
    """Text can, by the logits that it came from."""
    kinds = torch.Tensor | numpy.ndarray | numpy.number | int | float | str
    return any(isinstance(leaf, kinds) for _, leaf in _leaves(result, ""))


def is_exact(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _logits_in(output: Any) -> torch.Tensor | None:
    leaves = [getattr(output, "logits", None), *(leaf for _, leaf in _leaves(output, ""))]
    return next((it for it in leaves if isinstance(it, torch.Tensor) and it.is_floating_point()), None)


@contextmanager
def _at_each_step(called: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """Of transformers' generate(). A hook on the model could be compiled into its step, and slow that."""
    kind = getattr(sys.modules.get("transformers.generation.logits_process"), "LogitsProcessorList", None)

    def process(processors: Any, tokens: torch.Tensor, scores: torch.Tensor, **options: Any) -> Any:
        called(scores)
        return original(processors, tokens, scores, **options)

    with ExitStack() as stack:
        if kind is not None:
            stack.callback(setattr, kind, "__call__", original := kind.__call__)
            kind.__call__ = process
        yield


def effects_of(bench: Bench, model: torch.nn.Module, teacher: Sequence[torch.Tensor] | None = None) -> Effects:
    """One run from the workload's first state.

    With a `teacher`, each call's logits are noted and then replaced by the teacher's for that call. So the run picks
    the teacher's tokens, however it picks them, and a near tie cannot send it another way.
    """
    found = Effects()

    def called(output: Any) -> None:
        found.calls += 1
        if teacher is not None and (logits := _logits_in(output)) is not None:
            step = len(found.logits)
            found.logits[f"the logits of call {step + 1}"] = bench.kept(logits)
            if step < len(teacher) and teacher[step].shape == logits.shape:
                logits.detach().copy_(teacher[step])

    def reached(name: str, gradient: torch.Tensor) -> None:
        if name not in found.gradients:
            found.gradients[name] = bench.kept(gradient)

    bench.rewind(model)
    with ExitStack() as hooks:
        if bench.generates:
            hooks.enter_context(_at_each_step(called))
        else:
            hooks.enter_context(model.register_forward_hook(lambda module, arguments, output: called(output)))
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and not parameter.is_inference():
                hooks.enter_context(parameter.register_hook(partial(reached, f"the gradient of {name}")))
        result = bench.run(model)
    for path, leaf in _leaves(result, "the output"):
        if isinstance(leaf, int | float | numpy.ndarray | numpy.number) and numpy.asarray(leaf).dtype.kind in "biufc":
            leaf = torch.from_numpy(numpy.array(leaf))
        if isinstance(leaf, torch.Tensor):
            found.outputs[path] = bench.kept(leaf)
        found.discrete |= isinstance(leaf, str) or (isinstance(leaf, torch.Tensor) and is_exact(leaf))
    return found


def errors_of(got: Effects, answer: Effects, device: torch.device) -> dict[str, float]:
    """For each of the answer's tensors: the relative L2 error, or for integers the share that differs."""
    sizes = [(_squares(it, it, device)[1], it.numel()) for it in answer.gradients.values()]
    usual = sum(size for size, _ in sizes) / max(1, sum(count for _, count in sizes))
    ours, errors = got.tensors, {}
    for name, wanted in answer.tensors.items():
        given = ours.get(name, torch.zeros_like(wanted) if name in answer.gradients else None)
        if given is None or given.shape != wanted.shape or is_exact(given) != is_exact(wanted):
            errors[name] = math.inf
        elif is_exact(wanted):
            errors[name] = float((given.cpu() != wanted.cpu()).sum()) / max(1, wanted.numel())
        else:
            error, size = _squares(given, wanted, device)
            least = _CANCELLED**2 * usual * wanted.numel() if name in answer.gradients else 0.0
            errors[name] = math.inf if math.isnan(error) else math.sqrt(error / max(size, least, 1e-300))
    return errors


def _squares(given: torch.Tensor, wanted: torch.Tensor, device: torch.device) -> tuple[float, float]:
    """The sums of the squares of the difference and of `wanted`.

    A mask writes its type's lowest number, which is another in each type. Such values count as the same, and as 0.
    """
    pair = [torch.view_as_real(it.resolve_conj()) if it.is_complex() else it for it in (given, wanted)]
    edges = [torch.finfo(it.dtype).max for it in pair]
    error = size = 0.0
    for chunks in zip(*(it.flatten().split(_CHUNK) for it in pair), strict=True):
        ours, theirs = (chunk.to(device).double() for chunk in chunks)
        extreme = theirs.abs() >= min(edges)
        same = (ours.isnan() & theirs.isnan()) | (extreme & (ours * theirs.sign() >= min(edges)))
        error += float(torch.where(same, 0, ours - theirs).square().sum())
        size += float(torch.where(extreme | theirs.isnan(), 0, theirs).square().sum())
    return error, size
