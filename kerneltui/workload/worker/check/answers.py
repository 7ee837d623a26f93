"""The workload's results in higher precision, and the error that is allowed against them."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from kerneltui.judge.worker.accuracy.reference.precision import widen, widened
from kerneltui.judge.worker.accuracy.tolerance import REFERENCE_MULTIPLE, SIXTEEN_BIT_MULTIPLE
from kerneltui.records.errors import InputError
from kerneltui.workload.worker.check.bench import Bench
from kerneltui.workload.worker.check.effects import Effects, effects_of, errors_of, is_exact
from kerneltui.workload.worker.child import blamed

NEAR_TIES = 0.01  # the share of an integer output that may differ
_UNRELATED = 0.1  # PyTorch is not this far from an answer by rounding
_DRAWS = (torch.rand, torch.randn, torch.rand_like, torch.randn_like, torch.normal)


class Comparison(NamedTuple):
    error: float  # the largest of any floating tensor
    excess: float  # the largest error over what is allowed for it; above 1 it is wrong
    words: str  # about that one


class _SameDraws(TorchFunctionMode):
    """One seed gives other numbers in another type, so a widened run draws in the types of a plain one."""

    def __init__(self, usual: torch.dtype, wide: torch.dtype) -> None:
        super().__init__()
        self._default, self._usual, self._wide = torch.get_default_dtype(), usual, wide

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.multinomial, torch.Tensor.multinomial) and args:
            with torch._C.DisableTorchFunction():
                return func(args[0].float(), *args[1:], **kwargs)
        if func not in _DRAWS:
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            args, kwargs = tree_map(self._narrowed, (args, kwargs))
            if not any(isinstance(argument, torch.Tensor) for argument in args):
                kwargs["dtype"] = kwargs.get("dtype") or self._default
            return widen(func(*args, **kwargs), self._wide)

    def _narrowed(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.dtype == self._wide:
            return value.to(self._usual)
        return self._usual if value is self._wide else value


class Answers:
    """They are in float64, or in float32 for a 16-bit model. A workload that cannot run so, or that gives something
    else then, has PyTorch's own results for answers. Raises InputError."""

    def __init__(self, bench: Bench) -> None:
        self._bench, self.plain = bench, bench.copy()
        with blamed(bench.path, "in the check's sandbox, which has no network and no folder to write in, run(model)"):
            self.first = first = effects_of(bench, self.plain)
            if bench.generates and not first.calls:
                bench.generates = False
                self.first = first = effects_of(bench, self.plain)
            self._teacher: list[torch.Tensor] | None = None
            if (first.discrete or bench.generates) and not first.gradients:
                self.first = first = effects_of(bench, self.plain, teacher=())
                self._teacher = list(first.logits.values())
            again = effects_of(bench, self.plain, self._teacher)
        if not first.tensors:
            raise InputError("run(model) returns no tensor and makes no gradient, so there is nothing to compare")
        if not _related(errors_of(again, first, bench.device), first):
            raise InputError(
                "run(model) gives other results each time, though the seeds of torch, NumPy and random are the same. "
                "Make it do the same work on each call"
            )
        sizes = Counter[torch.dtype]({torch.get_default_dtype(): 0})
        for weight in bench.model.parameters():
            sizes[weight.dtype] += weight.numel() * weight.is_floating_point()
        usual = sizes.most_common(1)[0][0]
        self._multiple = SIXTEEN_BIT_MULTIPLE if usual.itemsize <= 2 else REFERENCE_MULTIPLE
        wide = self._widened(usual, torch.float32 if usual.itemsize <= 2 else torch.float64)
        self._answer = wide if wide and _related(errors_of(first, wide, bench.device), wide) else first
        own = [errors_of(run, self._answer, bench.device) for run in (first, again)]
        self._own = {name: max(errors[name] for errors in own) for name in own[0]}
        self._exact = {name for name, tensor in self._answer.tensors.items() if is_exact(tensor)}
        self.reference_error = self._largest(self._own)
        lost = "the workload does not repeat in higher precision, so PyTorch's own results are the answers"
        self.notes = () if self._answer is wide else (lost,)

    def _widened(self, usual: torch.dtype, wide: torch.dtype) -> Effects | None:
        found = None
        with suppress(Exception):  # such as a lack of memory, or an operation that has no such type
            model, draws = self._bench.copy(lambda tensor: widen(tensor, wide)), _SameDraws(usual, wide)
            if self._bench.generates:  # compiling a step for one run would take minutes
                vars(model)["generation_config"].disable_compile = True
            with widened(wide), draws:
                found = effects_of(self._bench, model, self._teacher)
        return found if found and found.tensors.keys() == self.first.tensors.keys() else None

    def _largest(self, errors: dict[str, float]) -> float:
        return max((error for name, error in errors.items() if name not in self._exact), default=0.0)

    def compare(self, model: torch.nn.Module, floor: float) -> Comparison:
        """Runs it once. Each tensor may be off by a multiple of PyTorch's own error, or by `floor`."""
        errors = errors_of(effects_of(self._bench, model, self._teacher), self._answer, self._bench.device)
        allowed = {
            name: max(self._multiple * own, NEAR_TIES if name in self._exact else floor, 1e-300)
            for name, own in self._own.items()
        }
        worst = max(errors, key=lambda name: errors[name] / allowed[name])
        words = f"{worst} is off by {errors[worst]:.1e}, where {allowed[worst]:.1e} is allowed"
        return Comparison(self._largest(errors), errors[worst] / allowed[worst], words)


def _related(errors: dict[str, float], answer: Effects) -> bool:
    """In 16 bits a few gradients may be far off, so those count by their median."""
    gradients = [errors[name] for name in answer.gradients]
    others = [error for name, error in errors.items() if name not in answer.gradients]
    return max([statistics.median(gradients or [0.0]), *others]) <= _UNRELATED and max(errors.values()) < float("inf")
