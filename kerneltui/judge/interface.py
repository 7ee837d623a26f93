"""What the engine sees of a judge."""

from collections.abc import Sequence
from typing import Protocol

from kerneltui.build.result import Build
from kerneltui.records.base import Record
from kerneltui.records.errors import KerneltuiError
from kerneltui.records.hardware import Sample, TargetName
from kerneltui.records.problem import Baseline, Precision, Problem, Rival
from kerneltui.records.verdict import Verdict


class JudgeSpec(Record):
    problem: Problem
    target: TargetName
    precision: Precision = "auto"
    timeout: float = 60.0  # seconds that one candidate's code may run, all its calls together
    data_dir: str = ""  # the folder that holds `problem.needs`
    memory_limit: int | None = None  # bytes of RAM for one runner; by default half of the machine's
    require_kernel: bool = True  # off only to judge a reference against itself
    device_name: str = ""  # the model of device that the session was measured on, if there is a choice
    max_error: float | None = None  # a tighter relative error than the grade's
    frozen: bool = False  # the weights never change, so what a candidate makes from them once is not charged
    backward: bool = False  # forward and backward, in training mode
    readable: tuple[str, ...] = ()  # more folders that a candidate may read: the settings' `include_dirs`


class JudgeLostError(KerneltuiError):
    """The judge or its device failed, through no fault of the candidate. Judge it again, here or elsewhere."""


class DeviceBusyError(KerneltuiError):
    """Someone else's job holds the memory that the judge needs. Try again later."""


class Judge(Protocol):
    """Judges on one device, one candidate at a time; calls that overlap wait their turn."""

    label: str  # as in Sample.device

    async def start(self) -> Baseline:
        """Load and measure the problem. Raises InputError when it cannot be searched."""

    async def judge(self, build: Build, confirm: bool = False) -> Verdict:
        """Check and time a build. `confirm` adds the extra steps of a new best. Cancelling ends the run at once."""

    async def next_rival(self, known: Sequence[Rival], compiled: bool) -> Rival | None:
        """Check and time the next of `forms.FORMS` that applies and is not `known`. None when none is left.

        `compiled` allows those that need torch.compile. It is slow, so run it as a background task: judging goes on
        meanwhile. A form that fails in any way comes back with its reason.
        """

    async def counters(self, build: Build) -> dict[str, str]:
        """Nsight Compute's metrics where it may read them, and the card under load, as in `records.counters`.

        They are for the launches that matter among `build.kernels`, so give it those of the verdict.
        """

    async def sample(self) -> Sample:
        """Read the device now."""

    async def close(self) -> None:
        """End the judge's processes and free the device's memory. A later call starts them again."""
