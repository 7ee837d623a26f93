"""Follows inputs and weights through the reference, to the operations that decide which values they should get."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kerneltui.judge.worker.accuracy.reference.operations import COPIES, Observer, Operation, memory_of
from kerneltui.judge.worker.accuracy.reference.roles import Key
from kerneltui.judge.worker.common.tensors import tensors_in

# Each falls towards zero on one side, where PyTorch keeps its digits. GELU is not here, as PyTorch's loses them.
_LOGARITHMIC = {"softplus", "log_sigmoid_forward", "mish", "logaddexp", "log1p"}
WITH_TAILS = _LOGARITHMIC | {"sigmoid", "silu", "glu", "exp", "erfc"}
_CENTRES = re.compile(r".*(norm|softmax).*")
_ARITHMETIC = re.compile(
    r"add|r?sub|mul|div|neg|abs|relu|sum|mean|cat|stack|constant_pad_nd|where|clamp(_m..)?|a?m(in|ax)(imum)?"
    r"|bitwise_.*|__[lr]shift__?|(_int_|add|b)?mm|convolution|.*pool.d.*|.*_like|new_.*"
)
_ORDERS, _EQUALITIES = ("lt", "le", "gt", "ge"), ("eq", "ne")
_POSITIONS: Key = -1  # stands for what `arange` makes, which a length is held against


class Flow(Observer):
    """To be entered for one forward call on the tensors that it was made with."""

    def __init__(self, given: Mapping[Key, torch.Tensor], followed: Sequence[Key]) -> None:
        super().__init__()
        self.found: set[Key] = set()
        self._keys = {memory_of(given[key]): {key} for key in followed}

    def _keys_in(self, values: Any) -> set[Key]:
        return {key for tensor in tensors_in(values) for key in self._keys.get(memory_of(tensor), ())}

    def _hand_on(self, keys: set[Key], result: Any) -> None:
        for tensor in tensors_in(result):
            self._keys[memory_of(tensor)] = keys


class Tails(Flow):
    """Finds, for each function with a tail, one tensor whose mean moves that function's argument.

    That is the first of the `values` to get there. Behind a product or a norm it is a bias, but not for the gates that
    ordinary layers have there, such as SiLU.
    """

    def __init__(self, given: Mapping[Key, torch.Tensor], values: Sequence[Key], biases: Sequence[Key]) -> None:
        super().__init__(given, [*values, *biases])
        self._values, self._biases = values, biases

    def after(self, operation: Operation, result: Any) -> None:
        given = operation.arguments
        centres = operation.summed_axes or _CENTRES.fullmatch(operation.name)
        keys = self._keys_in([value for name, value in given.items() if not centres or operation.adds(name)])
        if operation.name in WITH_TAILS:
            choices = [*self._values, *(reversed(self._biases) if operation.name in _LOGARITHMIC else ())]
            self.found.update([key for key in choices if key in keys][:1])
        self._hand_on(keys, result)


class Quantities(Flow):
    """Finds the integer tensors that are only computed with, so that any value of their type is valid.

    The others are indices, labels or lengths, or may be.
    """

    def __init__(self, given: Mapping[Key, torch.Tensor], integers: Sequence[Key]) -> None:
        super().__init__(given, integers)
        self.found = set(integers)

    def after(self, operation: Operation, result: Any) -> None:
        name, tensors = operation.name, tensors_in(operation.arguments)
        keys = {_POSITIONS} if name == "arange" else self._keys_in(tensors)
        if _POSITIONS in keys or name in _EQUALITIES or (name in _ORDERS and len(tensors) > 1):
            self.found -= keys
        elif not (name in COPIES or name in _ORDERS or _ARITHMETIC.fullmatch(name)):
            self.found -= self._keys_in([tensor for tensor in tensors if not tensor.is_floating_point()])
        goes_on = name not in _ORDERS and not operation.summed_axes
        self._hand_on(keys if goes_on else set(), result)
