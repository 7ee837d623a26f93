"""The user's model, copies of it that share its weights, and one run of any of them."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._dynamo.callback import CallbackArgs, CallbackTrigger, callback_handler

from kerneltui.hardware.locks import DeviceLock
from kerneltui.hardware.nvml import Card
from kerneltui.judge.worker.common.loading import seed_everything
from kerneltui.records.errors import InputError
from kerneltui.runtime.weights import weights_of
from kerneltui.workload.worker import child

SEED = 0
_COMPILING = (CallbackTrigger.DYNAMO, CallbackTrigger.LAZY_BACKWARD)


def copy_of(
    model: torch.nn.Module, path: Path, change: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor
) -> torch.nn.Module:
    """It has the model's own tensors, but for those of which `change` makes new ones. Raises InputError."""
    attributes = [value for module in model.modules() for value in vars(module).values()]
    memo: dict[int, Any] = {}
    for tensor in (*weights_of(model).values(), *attributes):
        if isinstance(tensor, torch.Tensor) and id(tensor) not in memo:
            with torch.no_grad():
                new = change(tensor)
            wrap = new is not tensor and isinstance(tensor, torch.nn.Parameter)
            memo[id(tensor)] = torch.nn.Parameter(new, tensor.requires_grad) if wrap else new
    with child.blamed(path, "copy.deepcopy(model)"):
        return copy.deepcopy(model, memo)


class Bench:
    """Only copies are run, so each starts as `get_model()` left the model. Raises InputError."""

    def __init__(self, path: Path, target: str, lock: DeviceLock, card: Card | None = None) -> None:
        self.path, self.on_gpu, self._lock, self.card = path, target == "cuda", lock, card
        seed_everything(SEED)
        with lock.held("free"):  # its imports take many seconds
            self._workload = child.load(path)
        with child.blamed(path, "get_model()"):
            self.model: torch.nn.Module = self._workload.get_model()
        if not isinstance(self.model, torch.nn.Module):
            raise InputError(f"get_model() must return a torch.nn.Module, and returned a {type(self.model).__name__}")
        if any(map(torch.nn.parameter.is_lazy, weights_of(self.model).values())):
            with child.blamed(path, "run(model)"):  # a lazy module makes its weights in its first call
                self._workload.run(self.model)
        self.device = torch.device(target)
        self.warm: WeakKeyDictionary[torch.nn.Module, float] = WeakKeyDictionary()  # the milliseconds of a run
        self.disturbed = ""  # what disturbed the latest timing, if anything did
        self.generates = hasattr(self.model, "generation_config")  # until a run shows that it calls no generate()
        self._saved = {name: self.kept(weight) for name, weight in weights_of(self.model).items()}

    def kept(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy. It stays on a GPU that is three quarters empty, since a large model's take seconds to move."""
        tensor = tensor.detach().to_dense()
        if tensor.is_cuda:
            free, total = torch.cuda.mem_get_info(tensor.device)
            if free - tensor.nbytes > total * 3 // 4:
                return tensor.clone()
        return tensor.to("cpu", copy=True)

    def copy(self, change: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor) -> torch.nn.Module:
        return copy_of(self.model, self.path, change)

    def rewind(self, model: torch.nn.Module) -> None:
        """Undoes what earlier runs did to the weights, such as an optimizer's steps."""
        for name, weight in weights_of(model).items():
            if (saved := self._saved.get(name)) is not None and saved.shape == weight.shape:
                saved = saved.to(weight.device, weight.dtype)
                if not torch.equal(weight, saved):  # a write would spoil a frozen copy
                    weight.data.copy_(saved)

    def prepare(self, model: torch.nn.Module) -> None:
        """Every run draws the same numbers, and starts with no gradients and an idle device."""
        seed_everything(SEED)
        model.zero_grad()
        self.wait()
        self._lock.give_way(self.wait)

    def work(self, model: torch.nn.Module) -> Any:
        """The model itself acts as the copy meanwhile, since a pipeline or a trainer that holds it will call that."""
        own = vars(self.model)
        object.__setattr__(self.model, "__dict__", vars(model))
        try:
            result = self._workload.run(model)
        finally:
            object.__setattr__(self.model, "__dict__", own)
        self.wait()
        return result

    def run(self, model: torch.nn.Module) -> Any:
        self.prepare(model)
        return self.work(model)

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def alone(self) -> AbstractContextManager[None]:
        return self._lock.held("alone")

    def peak_bytes(self, model: torch.nn.Module) -> int | None:
        """The most that a run holds of a GPU's memory beyond the weights. A CUDA graph's own memory is not seen."""
        if not self.on_gpu:
            return None
        self.prepare(model)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.work(model)
        return torch.cuda.max_memory_allocated() - before

    def leave_gpu_while_compiling(self) -> None:
        """A compilation takes minutes, in which no other session could time a kernel."""
        unlocked = ExitStack()

        def leave(reason: CallbackArgs) -> None:
            if self.on_gpu and reason.callback_trigger in _COMPILING:
                self.wait()
                unlocked.enter_context(self._lock.held("free"))

        callback_handler.register_start_callback(leave)
        callback_handler.register_end_callback(lambda _: unlocked.close())
