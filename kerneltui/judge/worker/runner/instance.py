"""A candidate's model, given its weights and called in the same ways as in an export."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kerneltui.judge.worker.common.faults import CandidateFault
from kerneltui.judge.worker.common.step import DetachedError, Step, request_in
from kerneltui.judge.worker.common.tensors import as_words, strided_copy, tensors_in
from kerneltui.judge.worker.runner.messages import Renewal
from kerneltui.runtime.instances import unused_copy
from kerneltui.runtime.weights import pair, weights_of

_DETACHED = "Inherit from Model, call the kernels in a torch.autograd.Function, and pass every parameter to its `apply`"


class CandidateInstance:
    """The model that it is made from is never called, so a copy of it has yet to repack its weights."""

    def __init__(
        self, model: torch.nn.Module, weights: Mapping[str, torch.Tensor], renewal: Renewal, device: torch.device
    ) -> None:
        own = weights_of(model)
        names = pair(weights, own)
        self.unplaced = tuple(name for name in weights if name not in names)
        self._model, self._renewal, self._names, self._device = model, renewal, names, device
        self._step: tuple[torch.nn.Module, Step] | None = None
        self._weights = {name: own[own_name] for name, own_name in names.items()}
        for name, weight in self._weights.items():  # in new memory, so that a view from `__init__` misses them here too
            weight.data = torch.empty_like(weight).copy_(weights[name])
        self._given = self._snapshot()
        self._kept = unused_copy(model, renewal.clone_weights)

    def __call__(
        self,
        *inputs: Any,
        before_backward: Callable[[], object] = lambda: None,
        on_return: Callable[[object], object] = lambda _: None,
        renew: bool = True,
    ) -> Any:
        """With a request after the inputs, it is a training step."""
        model = unused_copy(self._model, self._renewal.clone_weights) if renew and self.repacks else self._kept
        if not request_in(inputs):
            return model(*inputs)
        if not self._step or self._step[0] is not model:
            self._step = model, Step(model, self._device, names=self._names)
        self._step[1].before_backward, self._step[1].on_return = before_backward, on_return
        try:
            return self._step[1](*inputs)
        except DetachedError as error:
            raise CandidateFault("wrong", f"ModelNew cannot be trained: {error}. {_DETACHED}") from None

    @property
    def repacks(self) -> bool:
        """Whether every call is an instance's first."""
        return self._renewal.every_call

    def overwrite(self, weights: Mapping[str, torch.Tensor]) -> None:
        """In place, and without torch recording it, as a fused optimizer does."""
        for name in self._weights.keys() & weights.keys():
            self._weights[name].data.copy_(weights[name])
        self._given = self._snapshot()
        if self._renewal.on_new_weights:
            self._kept = unused_copy(self._model, self._renewal.clone_weights)

    @property
    def weights(self) -> list[torch.Tensor]:
        return [*weights_of(self._model).values(), *weights_of(self._kept).values()]

    def kept_bytes(self) -> int:
        """Of the tensors other than the weights that the modules and the candidate's files hold from call to call."""
        held: list[object] = [vars(module) for module in self._kept.modules()]
        names = vars(sys.modules[type(self._model).__module__])
        held += [names, vars(sys.modules["kernel"]) if "kernel" in sys.modules else {}]
        held += [*(dict(vars(value)) for value in names.values() if isinstance(value, type))]
        dense = [one for one in tensors_in(held) if one.device == self._device and one.layout == torch.strided]
        sizes = {one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in dense}
        weights = {weight.untyped_storage().data_ptr() for weight in self._weights.values()}
        return sum(size for address, size in sizes.items() if address not in weights)

    def changed_weights(self) -> bool:
        """Raises CandidateFault if a training step did."""
        if (changed := self._changed_weights()) and self._step:
            raise CandidateFault("wrong", "memory: the step changed a weight, which only the optimizer may do")
        return changed

    def _changed_weights(self) -> bool:
        pairs = list(zip(self._weights.values(), self._given, strict=True))
        if any(_form(weight) != form for weight, (form, _) in pairs):
            return True
        differences = [torch.ne(*as_words(weight, values)).any() for weight, (_, values) in pairs]
        return bool(differences) and bool(torch.stack(differences).any())  # one wait for the device, not thousands

    def _snapshot(self) -> list[tuple[object, torch.Tensor]]:
        return [(_form(one), strided_copy(one)) for one in self._weights.values()]


def _form(weight: torch.Tensor) -> object:
    return weight.data_ptr(), weight.shape, weight.stride(), weight.dtype
