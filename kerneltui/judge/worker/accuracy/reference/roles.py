"""How the reference uses each input and weight, so that the judge knows which changes to them mean something."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from kerneltui.judge.worker.accuracy.reference.operations import COPIES, SUMS, Axis, Observer, Operation, memory_of
from kerneltui.judge.worker.common.tensors import tensors_in

Key = int | str
"""An input's place among the input tensors, or a weight's name."""

_UNORDERED = ("topk", "sort", "kthvalue", "median", "nanmedian", "mode")  # PyTorch breaks their ties as it likes
_EXTREMES = re.compile(r"(a|arg|cum)?(max|min)|aminmax|topk|log(cum)?sumexp|.*max_pool.*")


@dataclass
class Role:
    uses: set[str] = field(default_factory=set)  # of "added", "table", "index" and "other"
    summed: dict[int, int] = field(default_factory=dict)  # axes of products; the two that meet get 1 and -1
    bound: int | None = None  # an index must stay below it
    ignored: set[int | None] = field(default_factory=set)  # at each use, the label that a loss skips, or None


class Roles(Observer):
    """To be entered for one forward call on the tensors that it was made with."""

    def __init__(self, given: Mapping[Key, torch.Tensor]) -> None:
        super().__init__()
        self.of = {key: Role() for key in given}
        self.hidden_lengths: set[int] = set()  # of summed axes where a given tensor meets a computed one
        self.sorts = self.looks_up = self.takes_extremes = self.attends = False
        self.names: set[str] = set()  # of the operations
        self._sums: set[object] = set()
        # For each given tensor and copy of one: its key, and the axis that each stride stands for.
        self._origins = {memory_of(tensor): (key, _axes(tensor)) for key, tensor in given.items()}

    def is_sum(self, tensor: torch.Tensor) -> bool:
        return memory_of(tensor) in self._sums

    def before(self, operation: Operation) -> None:
        if operation.name in COPIES or operation.name.endswith("_like") or operation.name.startswith("new_"):
            return
        lookups = list(operation.lookups)
        self.names.add(operation.name)
        self.sorts |= operation.name in _UNORDERED
        self.takes_extremes |= bool(_EXTREMES.fullmatch(operation.name))
        self.attends |= operation.is_attention
        self.looks_up |= bool(lookups)
        for name, value in operation.arguments.items():
            for tensor in tensors_in(value):
                if role := self._role(tensor):
                    sizes = [lookup.size for lookup in lookups if lookup.indices is tensor]
                    table = any(lookup.table is tensor for lookup in lookups)
                    role.uses.add(
                        "index" if sizes else "table" if table else "added" if operation.adds(name) else "other"
                    )
                    role.ignored.add(operation.arguments.get("ignore_index") if name == "target" else None)
                    role.bound = min([*sizes, *filter(None, [role.bound])], default=None)
        if axes := operation.summed_axes or self._multiplied(operation):
            self._meet(*axes)

    def after(self, operation: Operation, result: Any) -> None:
        if operation.name in SUMS:
            self._sums.add(memory_of(result))
        elif operation.name in COPIES:
            original = operation.arguments["self"]
            if self.is_sum(original):
                self._sums.add(memory_of(result))
            if (origin := self._origins.get(memory_of(original))) and result.layout == torch.strided:
                key, axes = origin
                strides = zip(original.stride(), result.stride(), result.shape, strict=True)
                self._origins[memory_of(result)] = (
                    key,
                    {new: axes[old] for old, new, size in strides if old in axes and size > 1},
                )

    def _role(self, tensor: torch.Tensor) -> Role | None:
        origin = self._origins.get(memory_of(tensor))
        return self.of[origin[0]] if origin else None

    def _multiplied(self, operation: Operation) -> tuple[Axis, Axis] | None:
        """Two given tensors whose product may be added up next."""
        factors = [tensor for tensor in tensors_in(operation.arguments) if tensor.dim() and self._role(tensor)]
        if operation.name != "mul" or len(factors) != 2 or factors[0].shape[-1] != factors[1].shape[-1]:
            return None
        return Axis(factors[0], factors[0].dim() - 1), Axis(factors[1], factors[1].dim() - 1)

    def _meet(self, left: Axis, right: Axis) -> None:
        found = []
        for tensor, dim in (right, left):
            key, axes = self._origins.get(memory_of(tensor), ("", {}))
            if axes and tensor.shape[dim] > 1 and tensor.stride(dim) in axes:
                found.append((key, axes[tensor.stride(dim)]))
        for (key, axis), sign in zip(found, (-1, 1), strict=False):
            self.of[key].summed.setdefault(axis, sign)
        if len(found) == 1:
            self.hidden_lengths.add(left.tensor.shape[left.dim])


def _axes(tensor: torch.Tensor) -> dict[int, int]:
    return {tensor.stride(axis): axis for axis in range(tensor.dim()) if tensor.shape[axis] > 1}
