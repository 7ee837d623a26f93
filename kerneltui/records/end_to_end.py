"""What a workload gained from a patch."""

from typing import Literal

from kerneltui.records.base import Record


class BlockOutcome(Record):
    session: str  # the name of the block's search
    branch: str = ""  # the one that was tried
    left_out: str = ""  # why it is not in the patch
    kernel_calls: int = 0  # in one run of the workload
    fallbacks: int = 0


class FormRun(Record):
    """The workload in one of PyTorch's forms that passed the check."""

    name: str
    time_ms: float
    peak_bytes: int | None = None  # beyond the weights; None on the CPU, and for a CUDA graph
    gpu_ms: float | None = None  # in which the GPU works, and does not wait for the host; only of the strongest


class EndToEnd(Record):
    """Times are of one `run(model)`, by the wall clock. `time_ms` and the speedups are None unless it is "correct".

    correct   the patch holds a block, reproduces the outputs, and is faster than the workload as it is
    no_gain   no block is left, and one at least was correct or none had a kernel
    wrong     every block that ran gave wrong outputs
    failed    the check could not be made
    """

    verdict: Literal["correct", "no_gain", "wrong", "failed"]
    reason: str = ""
    time_ms: float | None = None
    reference_ms: float | None = None  # the workload as it is
    speedup: float | None = None
    strongest: str | None = None
    strongest_ms: float | None = None
    speedup_strongest: float | None = None
    compiled: str = ""  # the form of torch.compile in which the patched model was faster, and took `time_ms`
    error: float | None = None  # relative, against a run in higher precision
    reference_error: float | None = None  # PyTorch's own
    blocks: tuple[BlockOutcome, ...] = ()
    peak_bytes: int | None = None
    gpu_ms: float | None = None
    forms: tuple[FormRun, ...] = ()  # the workload as it is comes first
    disturbed: str = ""  # what disturbed the timing, if anything did

    @property
    def kept(self) -> tuple[BlockOutcome, ...]:
        return tuple(block for block in self.blocks if not block.left_out)
