"""What the judge says of a candidate."""

from collections.abc import Sequence
from typing import Literal

from kerneltui.records.base import Record
from kerneltui.records.problem import Grade

Outcome = Literal["correct", "wrong", "rejected", "build_failed", "crashed", "timeout"]
CheckStatus = Literal["passed", "failed", "warned", "skipped"]  # only verdicts under rules 1 hold "warned"
RULES = 2  # the edition of the judge's checks; raise it when a kernel that passed before may now fail


class Mismatch(Record):
    output: int
    index: tuple[int, ...]
    expected: str  # text, because JSON has no NaN
    got: str


class Check(Record):
    name: str
    status: CheckStatus
    error: float | None = None  # relative L2 against the float64 answer
    allowed: float | None = None
    worst: float | None = None  # the worst element, relative to its size plus the output's scale
    reference_error: float | None = None
    detail: str = ""
    mismatch: Mismatch | None = None


class Timing(Record):
    """Medians in milliseconds with their 95% intervals. The reference was timed in turn with the candidate."""

    time_ms: float
    low_ms: float
    high_ms: float
    reference_ms: float
    reference_low_ms: float
    reference_high_ms: float
    samples: int = 0
    shape: str = ""  # for an --also shape, such as "rows=1000"
    disturbed: str = ""  # what disturbed every try, if anything did
    inputs: str = ""  # the values that it was timed on, where they are not the problem's own

    @property
    def speedup(self) -> float:
        return self.reference_ms / self.time_ms

    @property
    def speedup_low(self) -> float:
        return self.reference_low_ms / self.high_ms

    @property
    def speedup_high(self) -> float:
        return self.reference_high_ms / self.low_ms

    def beats(self, other: "Timing") -> bool:
        """Whether this is faster beyond doubt. Overlapping intervals are a tie."""
        return self.speedup_low > other.speedup_high


class SizeTiming(Record):
    sizes: dict[str, int]
    timing: Timing


class KernelInfo(Record):
    """One GPU kernel: what the compiler said of it and, once it ran, what the profiler saw."""

    name: str
    own: bool = True  # false for PyTorch's and its libraries'
    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None
    time_ms: float | None = None  # all its launches in one forward call, less `overlap_ms`
    launches: int | None = None
    grid: tuple[int, ...] | None = None
    block: tuple[int, ...] | None = None
    occupancy: float | None = None  # the most that its registers, shared memory and block size allow, 0 to 1
    overlap_ms: float = 0.0  # while a kernel that started earlier still ran
    packing_ms: float = 0.0  # of `time_ms`, spent on repacking weights


def own_share(kernels: Sequence[KernelInfo]) -> float | None:
    """Of the time that the call's work takes on the GPU. Repacking weights is not that work, nor is a memset."""
    work = [(kernel.own, (kernel.time_ms or 0) - kernel.packing_ms) for kernel in kernels if kernel.name != "Memset"]
    total = sum(ms for _, ms in work)
    return sum(ms for own, ms in work if own) / total if total else None


class Verdict(Record):
    outcome: Outcome
    reason: str = ""
    grade: Grade | None = None
    error: float | None = None  # on the problem's own inputs
    checks: tuple[Check, ...] = ()
    timing: Timing | None = None
    also: tuple[Timing, ...] = ()
    kernels: tuple[KernelInfo, ...] = ()
    own_share: float | None = None  # of the time, spent in the candidate's own kernels; on a GPU, see `own_share`
    limit_share: float | None = None  # the roofline floor over the candidate's time
    loose_speedup: float | None = None  # over PyTorch at the demanded precision, when that is looser than its own
    kernelbench_1e4: bool | None = None
    kernelbench_1e2: bool | None = None
    warnings: tuple[str, ...] = ()
    confirmed: bool = False  # it had the extra steps of a new best: a second timing and the sanitizer
    device: str = ""  # as in Sample.device
    rules: int = 1  # the edition of the checks that gave it
    other_timing: Timing | None = None  # on the second kind of inputs; `timing` is the one with the lower speedup
    keeps_weights: bool = False  # an instance holds on to something made from its weights, so it misses a change
    changes_weights: bool = False  # it repacks them in place, so it must be given copies
    shapes: tuple[SizeTiming, ...] = ()  # with ranges, at each timed size; `timing` is then their geometric mean
    peak_bytes: int | None = None  # with --backward: the most that both passes hold beyond inputs and weights
    reference_peak_bytes: int | None = None
    left_to_pytorch: tuple[str, ...] | None = None  # the kinds of operation that it still computes, where that is known

    @property
    def packing_ms(self) -> float:
        return sum(kernel.packing_ms for kernel in self.kernels)

    @property
    def outdated(self) -> bool:
        """Whether it was called correct by fewer checks than today's, and so has to be judged again."""
        return self.outcome == "correct" and self.rules < RULES

    @property
    def disturbed(self) -> bool:
        return bool(self.timing and self.timing.disturbed)

    @property
    def speedup(self) -> float | None:
        return self.timing.speedup if self.timing and self.outcome == "correct" else None
