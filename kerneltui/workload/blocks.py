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

    @property
    def backward(self) -> bool:
        return self.phase == "training"


class Profile(Record):
    total_ms: float
    blocks: tuple[Block, ...]  # the largest share first


class ProfileRequest(Record):
    workload: str
    out: str
    samples: str  # an empty folder in `out`, which is removed afterwards
    target: TargetName
    lock: str  # the device's name in `hardware.locks`
    only: tuple[str, ...] = ()  # if any: just the blocks of these names, classes or paths get a problem
    classes: tuple[str, ...] = ()  # if any: just these are looked at, and nothing is timed


NOT_NAMED = "--block does not name it"


def holds(outer: str, inner: str) -> bool:
    """Whether the module at one path is, or contains, the one at another."""
    return outer in ("", inner) or inner.startswith(f"{outer}.")


def overlap(one: Block, other: Block) -> bool:
    """Whether a kernel for one may do some of the other's work. An encoder's forward can be a part of a prefill."""
    apart = {one.phase, other.phase} == {"prefill", "decode"} or one.backward != other.backward
    return not apart and any(holds(a, b) or holds(b, a) for a in one.modules for b in other.modules)
