"""What the end-to-end check asks of the workload's process, and what comes back."""

from typing import Literal

from kerneltui.hardware.nvml import Card
from kerneltui.records.base import Record
from kerneltui.records.end_to_end import FormRun
from kerneltui.records.hardware import TargetName
from kerneltui.sandbox.access import Access


class CheckRequest(Record):
    """Each stage has a process of its own.

    survey   runs the workload with no kernel and no sandbox, to learn what it reads. Answered by a Survey.
    blocks   finds the blocks that are right and help. Answered by Findings.
    forms    times those beside PyTorch's other forms. Answered by Findings.
    """

    stage: Literal["survey", "blocks", "forms"]
    workload: str  # its path
    target: TargetName
    card: Card | None
    package: str = ""  # the patch's folder
    blocks: tuple[str, ...] = ()  # those of the patch to try
    frozen: bool = False
    access: Access = Access()  # what the workload reads
    autotune_seconds: float = 0.0  # for max-autotune; with 0 it is not tried


class Survey(Record):
    access: Access
    seconds: float  # to make the model and run it


class BlockFinding(Record):
    left_out: str = ""
    wrong: bool = False
    kernel_calls: int = 0
    fallbacks: int = 0


class Findings(Record):
    reference_ms: float
    reference_error: float
    blocks: dict[str, BlockFinding] = {}
    time_ms: float | None = None  # None if no block is left
    error: float | None = None
    compiled: str = ""
    strongest: str | None = None
    strongest_ms: float | None = None
    notes: tuple[str, ...] = ()
    peak_bytes: int | None = None
    gpu_ms: float | None = None
    forms: tuple[FormRun, ...] = ()
    disturbed: str = ""
