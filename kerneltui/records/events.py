"""Everything that can happen in a session. The class name is the stored tag."""

from typing import Literal

from kerneltui.records.base import Record, Ref
from kerneltui.records.config import SearchConfig
from kerneltui.records.models import Task, Usage
from kerneltui.records.problem import Baseline, Problem, Rival
from kerneltui.records.verdict import KernelInfo, Verdict

Origin = Literal["model", "operator", "bank"]
State = Literal["running", "waiting", "stopped", "done"]
StopCause = Literal[
    "rounds", "budget", "plateau", "limit", "bank",  # done
    "stage", "operator", "signal", "error", "rejudged", "turn",  # stopped
]  # fmt: skip
Kind = Literal["write", "repair", "tune", "seed", "submit"]
CATEGORIES = ("memory", "async", "precision", "compute", "parallelism", "control")


class Source(Record):
    """A candidate whose texts are in the session's text table."""

    model: Ref
    kernel: Ref = ""
    tune: dict[str, str] = {}
    triton: bool = False  # as the texts say


class BankEntry(Record):
    name: str
    title: str
    source: Source
    category: str = ""
    rationale: str = ""
    parent: str | None = None  # the nearest entry above it that fits the device
    problem: str = ""  # set on an entry of another, similar problem


class Tagged(Record, tag=True):
    pass


# What the engine records.


class SessionCreated(Tagged):
    problem: Problem
    config: SearchConfig
    target_reason: str = ""  # why `--target auto` chose this target
    version: str = ""
    id: str = ""  # random; it finds what this machine keeps privately for the session


class StateChanged(Tagged):
    state: State
    reason: str = ""  # why it waits or stopped, or what it is busy with
    starting: bool = False  # the first event of an engine
    cause: StopCause | None = None  # of an end; `reason` says it in words


class Noted(Tagged):
    text: str
    level: Literal["info", "warning", "error"] = "info"


class Measured(Tagged):
    baseline: Baseline


class RivalsTimed(Tagged):
    """More of PyTorch's other forms. One replaces an earlier one of its name."""

    rivals: tuple[Rival, ...] = ()
    final: bool = False  # none is left to time


class CompileTimed(Tagged):
    """The one rival of sessions from before RivalsTimed. Its result was not checked."""

    time_ms: float | None  # None when torch.compile failed
    reason: str = ""


class BankListed(Tagged):
    """What the bank gave this session, copied in so that the search can go on elsewhere."""

    entries: tuple[BankEntry, ...] = ()
    similar: tuple[BankEntry, ...] = ()
    replay: bool = False  # there was no model, so the entries are the whole search and not its starting points


class RoundStarted(Tagged):
    """Pending hints and promotions take effect here, and can no longer be undone."""

    round: int
    seeds: tuple[str, ...] = ()


class RoundFinished(Tagged):
    round: int


class GateChanged(Tagged):
    """The gate opened or moved its deadline. It closes with the next state other than `waiting`."""

    kind: Literal["round", "ideas"] = "round"  # before the next round, or after its ideas arrived
    deadline: float | None = None  # None: until the operator continues
    held: bool = False  # by a key press


class Asked(Tagged):
    """A request went out. Its reply streams under the same id."""

    request: str
    task: Task
    round: int
    model: str
    system: Ref
    user: Ref
    branch: str | None = None  # the branch being written; for ideas, the seed
    reserved: Usage = Usage()  # what it counts as if its bill never arrives; under a budget, the most it can cost


class Answered(Tagged):
    request: str
    reply: Ref
    usage: Usage = Usage()
    error: str = ""
    interrupted: bool = False  # cut short through no fault of the request, so it is asked again


class IdeaAdded(Tagged):
    id: str  # "i3"
    round: int
    title: str
    origin: Origin
    category: str = ""
    rationale: str = ""
    parent: str | None = None  # the seed
    model: str = ""
    hint: int | None = None  # the number of the Hinted event that it came from
    entry: str = ""  # the bank entry that it came from


class BranchAdded(Tagged):
    id: str  # "b14"
    round: int
    idea: str
    model: str  # who writes it: a model's name, "bank", "operator" or "tuner"
    parent: str | None = None  # the seed; for a repair or a tuning, the branch that it changes
    kind: Kind = "write"
    command: int | None = None  # the number of the Submitted event that it came from


class BranchWritten(Tagged):
    id: str
    source: Source
    rewrite: bool = False  # it keeps little of its seed's kernel: a new structure


class BranchBuilt(Tagged):
    id: str
    log: Ref = ""
    assembly: Ref = ""
    fingerprint: str = ""  # of the compiled code and model.py; empty when the build failed
    kernels: tuple[KernelInfo, ...] = ()


class BranchJudged(Tagged):
    """A later verdict on the same branch replaces the earlier one."""

    id: str
    verdict: Verdict
    same_as: str | None = None  # the branch whose verdict was reused


class BranchCancelled(Tagged):
    id: str
    reason: str = ""


class BranchResumed(Tagged):
    """A cancelled branch goes on, because it was restored or the budget was raised."""

    id: str


class BranchProfiled(Tagged):
    id: str
    counters: dict[str, str] = {}  # from Nsight Compute


# What the operator commands. Any process may append these.


class Pruned(Tagged):
    id: str  # a branch or an idea


class Restored(Tagged):
    id: str


class Promoted(Tagged):
    id: str


class Hinted(Tagged):
    text: str
    on: str | None = None  # a branch; None is the best when the round starts
    standing: bool = False  # a rule for every prompt from now on, not an idea


class Undone(Tagged):
    command: int  # the number of a Pruned, Promoted or Hinted event


class IdeaEdited(Tagged):
    id: str
    title: str
    rationale: str = ""


class Submitted(Tagged):
    source: Source
    parent: str | None = None
    seed: bool = False  # given with --seed: the user's own kernel, which gains are shown against


class Configured(Tagged):
    changes: dict[str, object]  # fields of SearchConfig


class Paused(Tagged):
    reason: str = ""  # set when the engine pauses itself


class Continued(Tagged):
    """Ends a pause, and passes an open gate."""


class StopRequested(Tagged):
    pass


Command = (
    Pruned | Restored | Promoted | Hinted | Undone | IdeaEdited | Submitted | Configured
    | Paused | Continued | StopRequested
)  # fmt: skip
Event = (
    SessionCreated | StateChanged | Noted | Measured | CompileTimed | RoundStarted | RoundFinished | GateChanged
    | Asked | Answered | IdeaAdded | BranchAdded | BranchWritten | BranchBuilt | BranchJudged | BranchCancelled
    | BankListed | BranchResumed | BranchProfiled | RivalsTimed | Command
)  # fmt: skip


class RecordedEvent(Record):
    """An event with its place in the session."""

    number: int
    time: float
    event: Event
