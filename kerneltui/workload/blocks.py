"""What a profile says of a workload. It holds no tensor."""

from typing import Literal

from kerneltui.records.base import Record
from kerneltui.records.hardware import TargetName

Phase = Literal["forward", "prefill", "decode", "training"]


class Block(Record, rename={"class_name": "class"}):
    """A module of the model, with all its like instances, in one phase. Times and counts are for one whole run."""

    name: str
    class_name: str
    modules: tuple[str, ...]  # "" is the model itself
    phase: Phase
    calls: int
    share: float
    problem: str | None  # the absolute path of its problem.py
    reason: str | None  # why it has none
    time_ms: float = 0.0
    host_ms: float = 0.0  # that Python takes to start its work
    launches: int = 0  # of kernels on a GPU, and of operators on the CPU
    floor_ms: float = 0.0  # 0 where it is unknown
    most_gain: float = 1.0  # the whole run's speedup with this block at its floor
    shapes: tuple[str, ...] = ()
    leaf: bool = False  # it has no submodule
    unserved: int = 0  # calls whose sizes its problem lacks, so that a kernel gains nothing on them
    unpatchable: str = ""  # why a patch would never run a kernel for its problem
    within: tuple[str, ...] = ()  # the blocks in whose calls any of its own are made

    @property
    def backward(self) -> bool:
        return self.phase == "training"


class Profile(Record):
    total_ms: float
    blocks: tuple[Block, ...]  # the largest share first
    uncheckable: str = ""  # why the end-to-end check would fail, whatever the kernels


class ProfileRequest(Record):
    workload: str
    out: str
    samples: str  # an empty folder in `out`, which is removed afterwards
    target: TargetName
    lock: str  # the device's name in `hardware.locks`
    only: tuple[str, ...] = ()  # if any: just the blocks of these names, classes or paths get a problem
    classes: tuple[str, ...] = ()  # if any: just these are looked at, and nothing is timed


NOT_NAMED = "--block does not name it"


def encloses(outer: Block, inner: Block) -> bool:
    return outer.name in inner.within


def overlap(one: Block, other: Block) -> bool:
    """Whether a kernel for one would do some of the other's work."""
    return encloses(one, other) or encloses(other, one)
