"""What a worker asks of a runner, and what comes back.

Orders are pickled, since the worker is trusted. Reports are plain data, since a candidate could write one.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kerneltui.judge.worker.common.tensors import OutputLayout, Slot
from kerneltui.judge.worker.device.interface import Reading
from kerneltui.records.base import Record
from kerneltui.records.verdict import KernelInfo, Outcome

LOG = "runner.log"
MAX_REPORT_BYTES = 8 << 20


@dataclass(frozen=True)
class Packed:
    """Values that lie in the inbox."""

    nest: Any  # with a slot in the place of each tensor
    size: int


@dataclass(frozen=True)
class Attach:
    """The first order: open the shared memory."""

    handle: bytes | None  # None where the runner inherited a file for it
    inbox_bytes: int
    outbox_bytes: int


@dataclass(frozen=True)
class StandIn:
    """Stand in for a candidate that takes no time, so that the worker learns what a call itself costs."""

    outputs: list[torch.Tensor]  # on the meta device


@dataclass(frozen=True)
class Load:
    """Run the problem's file and the candidate's. From here on, the runner is not trusted."""

    problem_folder: Path
    sizes: Mapping[str, str]
    withheld: Mapping[str, str]  # the names that follow a range, each with the reason to give if it is read


@dataclass(frozen=True)
class Renewal:
    """When the instance is replaced by one that has yet to repack its weights."""

    every_call: bool
    on_new_weights: bool
    clone_weights: bool


@dataclass(frozen=True)
class Instantiate:
    seed: int
    weights: Packed
    renewal: Renewal
    kernels_off: bool
    training: bool = False


@dataclass(frozen=True)
class Overwrite:
    weights: Packed


@dataclass(frozen=True)
class Call:
    inputs: Packed
    updated: tuple[int, ...]  # the inputs that the reference updates in place, which are results too
    watched: bool = False  # with guard bands and a count of PyTorch's work, and so not timed
    lead: bool = False


@dataclass(frozen=True)
class Profile:
    inputs: Packed


@dataclass(frozen=True)
class Weigh:
    """One training step, for its peak memory and the calls of each pass."""

    inputs: Packed


@dataclass(frozen=True)
class ReleaseMemory:
    pass


@dataclass(frozen=True)
class ForceConfig:
    """Have each autotuned Triton kernel take its configuration at that place. With None they choose again."""

    place: int | None


@dataclass(frozen=True)
class Compile:
    """The only order to a compiler: answer the request in its folder."""


Order = (
    Attach | StandIn | Load | Instantiate | Overwrite | Call | Profile | Weigh | ReleaseMemory | ForceConfig | Compile
)


class Report(Record, kw_only=True):
    fault: tuple[Outcome, str] | None = None
    out_of_memory: bool = False
    results: tuple[Slot, ...] = ()
    layouts: tuple[OutputLayout, ...] = ()
    reading: Reading = Reading(0.0)
    own_calls: int = 0
    own_ms: float = 0.0  # on the host
    custom_calls: int = 0  # of operators that the candidate registered with PyTorch
    work: dict[str, int] = {}
    changed_weights: bool = False
    unplaced: tuple[str, ...] = ()  # weights with no counterpart
    kernels: tuple[KernelInfo, ...] = ()
    backward_calls: int = 0  # among `own_calls`
    peak_bytes: int | None = None
    configs: int = 0  # of the autotuned Triton kernel that has most
    forced_configs: str = ""
    compile: bytes = b""  # with this, it is no report yet: the runner waits for the answer, and then goes on
