"""The ways that judging a candidate ends early, and the errors that are the reference's."""

import torch

from kerneltui.records.verdict import Outcome

_CUDA_OUT_OF_MEMORY = 2  # as torch.AcceleratorError numbers it
# What a reference raises on values or sizes that it is not meant for. Running out of memory is a RuntimeError too.
REFERENCE_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError)


class CandidateFault(Exception):
    """The candidate's own doing. It becomes the verdict."""

    def __init__(self, outcome: Outcome, reason: str, placed: bool = False) -> None:
        super().__init__(reason)
        self.outcome, self.reason = outcome, reason
        self.placed = placed  # the reason already names the shape


class Cancelled(Exception):
    """The engine no longer wants the answer."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether the device's memory ran out, in this error or in one that caused it."""
    while error:
        if isinstance(error, torch.OutOfMemoryError) or getattr(error, "error_code", None) == _CUDA_OUT_OF_MEMORY:
            return True
        error = error.__cause__ or getattr(error, "inner_exception", None)  # as torch.compile wraps it
    return False
