"""Stops a call of the reference on values that it is not meant for, before they can do harm.

On a GPU an index out of range is an assertion, which would end the worker's CUDA context.
"""

import math
from collections.abc import Callable

import torch

from kerneltui.judge.worker.accuracy.reference.operations import Observer, Operation

# A softmax scales its scores in FP32, as PyTorch's own fused attention does. Beyond this, the rounding of that one
# product overflows the exponential.
LARGEST_SCORE = 2.0**30
_MASKED = -1e38  # below this, a row's maximum says that all of it is masked, with the lowest number of its type
SMALL_INTEGERS = (torch.uint8, torch.int8, torch.uint16, torch.int16)
_NARROW_INTEGERS = (*SMALL_INTEGERS, torch.int32)
_INTEGER_ARITHMETIC: dict[str, Callable[..., torch.Tensor]] = {
    name: getattr(torch, name) for name in ("add", "sub", "rsub", "mul", "neg", "abs", "mm", "bmm")
}


class OutOfDomainError(ValueError):
    pass


class Domain(Observer):
    """With `no_overflow`, an integer must not wrap: PyTorch's answer is then no better than any other."""

    def __init__(self, largest_score: float = math.inf, no_overflow: bool = False) -> None:
        super().__init__()
        self._largest_score, self._no_overflow = largest_score, no_overflow

    def before(self, operation: Operation) -> None:
        given = operation.arguments
        for _, index, size in operation.lookups:
            lowest = -size if operation.name in ("index", "index_put") else 0
            if index.numel() and not lowest <= index.min() <= index.max() < size:
                raise OutOfDomainError("an index is out of range")
        if operation.name == "binary_cross_entropy" and not all(
            0 <= given[name].min() <= given[name].max() <= 1 for name in ("self", "target")
        ):
            raise OutOfDomainError("a probability lies outside 0 to 1")
        if self._largest_score < math.inf and _largest_score(operation) > self._largest_score:
            raise OutOfDomainError("the scores of a softmax pass 1e9")
        if self._no_overflow and _overflows(operation):
            raise OutOfDomainError("an integer overflows")


def _overflows(operation: Operation) -> bool:
    given = operation.arguments
    if operation.name == "_to_copy":
        operands, dtype = [given["self"]], given.get("dtype")
    elif operation.name == "copy":
        operands, dtype = [given["src"]], given["self"].dtype
    elif operation.name in _INTEGER_ARITHMETIC:
        operands = [given[name] for name in ("self", "other", "mat2") if name in given]
        dtype = torch.result_type(operands[0], operands[-1])
    else:
        return False
    if dtype not in _NARROW_INTEGERS:
        return False
    wide = [one.double() if isinstance(one, torch.Tensor) else one for one in operands]
    exact = _INTEGER_ARITHMETIC.get(operation.name, torch.trunc)(*wide)
    return bool(((exact < torch.iinfo(dtype).min) | (exact > torch.iinfo(dtype).max)).any())


def _largest_score(operation: Operation) -> float:
    """Masked scores do not count, however large: only each row's maximum does."""
    given = operation.arguments
    if operation.name in ("_softmax", "_safe_softmax", "_log_softmax", "logsumexp") and given["self"].numel():
        highest = given["self"].amax(given["dim"])
        return _largest(highest.masked_fill(highest < _MASKED, 0))
    if operation.is_attention and given["query"].numel() and given["key"].numel():
        return _largest(given["query"]) * _largest(given["key"])
    return 0.0


def _largest(tensor: torch.Tensor) -> float:
    return float(tensor.abs().nan_to_num_(0, 0, 0).amax())
