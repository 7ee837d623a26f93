"""A problem, and what the judge measured of it."""

from typing import Literal

from kerneltui.records.base import Record
from kerneltui.records.hardware import Device

Grade = Literal["fp32", "tf32", "bf16"]
GRADES: tuple[Grade, ...] = ("fp32", "tf32", "bf16")  # tightest first; tf32 covers fp16
Precision = Literal["auto", "fp32", "tf32", "bf16"]


class Problem(Record):
    """A KernelBench-style file with all that it takes to run it elsewhere."""

    name: str
    source: str
    files: dict[str, str] = {}  # Python files beside it that it imports, by relative path
    needs: tuple[str, ...] = ()  # data files beside it that it names; they are not copied
    sizes: dict[str, str] = {}  # --set, each value a Python literal
    also: tuple[dict[str, str], ...] = ()  # --also, each applied over `sizes`
    ranges: dict[str, tuple[int, int]] = {}  # --range over the file's RANGES; both ends are included
    context: str = ""  # of a block: the source of the classes that it runs, and PyTorch's time for each operator


class TensorInfo(Record):
    name: str
    dtype: str  # "float32"; for a value that is not a tensor, its repr
    shape: tuple[int, ...] | None = None
    stride: tuple[int, ...] | None = None  # where it is not contiguous


class OperatorTime(Record):
    """All the calls of one of PyTorch's operators on the same shapes, in one call of the reference."""

    name: str
    shapes: str
    calls: int
    time_ms: float


class Baseline(Record):
    """The problem on one device, before any candidate."""

    device: Device
    reference_grade: Grade  # what PyTorch itself reaches
    grade: Grade  # what a branch must reach
    reference_error: float
    eager_ms: float
    limit_ms: float  # a floor from the hardware's peak rates; 0 where it is unknown
    bytes_moved: int = 0  # inputs, weights and outputs, each once
    flops: int = 0  # of matrix products and convolutions
    bytes_per_s: float = 0.0
    flops_per_s: float = 0.0  # PyTorch's rate by the usual way to `grade`
    loose_ms: float | None = None  # PyTorch at `grade`, when that is looser than its own
    sizes: dict[str, str] = {}  # every size that differs from the file, the cpu target's smaller ones too
    inputs: tuple[TensorInfo, ...] = ()
    outputs: tuple[TensorInfo, ...] = ()
    weights: tuple[TensorInfo, ...] = ()
    notes: tuple[str, ...] = ()  # things to tell the user once
    updated_inputs: tuple[int, ...] = ()  # places among the input tensors, of those that forward changes in place
    allowed_error: float | None = None  # on the problem's own inputs
    allowed_worst: float | None = None  # likewise, of one element of the result that is held most strictly
    timed_sizes: tuple[dict[str, int], ...] = ()  # with ranges: where kernels are timed, smallest first
    peak_bytes: int | None = None  # with --backward: the most that PyTorch holds beyond inputs and weights
    gradients: tuple[str, ...] = ()  # with --backward: "input 0" by its place among the input tensors, or a parameter
    updated_buffers: tuple[str, ...] = ()  # with --backward: the running statistics
    operators: tuple[OperatorTime, ...] = ()  # the slowest first; with ranges, at the largest size
    l2_bytes_per_s: float = 0.0  # that a card's multiprocessors read together; 0 where it is unknown
    shared_bytes_per_s: float = 0.0
    launch_ms: float = 0.0  # of a kernel that does nothing; 0 where it is unknown
    sizes_ms: tuple[float, ...] = ()  # PyTorch eager at each of `timed_sizes`
    returns: str = ""  # where the outputs have names: Python that puts them together, such as {'logits': outputs[0]}


class Rival(Record):
    """Another form of PyTorch, such as torch.compile, at the precision that a branch is held to."""

    name: str
    time_ms: float | None  # None when it does not count. With ranges, the geometric mean.
    reason: str = ""  # why it does not count
    eager_ms: float | None = None  # timed in turn with it
    sizes_ms: tuple[float, ...] = ()  # at each of `Baseline.timed_sizes`
    uncounted_ms: float | None = None  # the time of one that ran, and failed a check
