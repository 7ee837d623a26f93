"""A session as of some event: the tree and the operator's standing wishes. `fold` builds it."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from kerneltui.records.config import SearchConfig
from kerneltui.records.events import (
    Answered,
    Asked,
    BankListed,
    BranchBuilt,
    CompileTimed,
    GateChanged,
    Hinted,
    Origin,
    RecordedEvent,
    Source,
    State,
    StopCause,
    Submitted,
)
from kerneltui.records.models import Usage
from kerneltui.records.problem import Baseline, Problem, Rival
from kerneltui.records.strongest import COMPILE, Strongest
from kerneltui.records.verdict import Timing, Verdict

BranchStage = Literal["writing", "building", "judging", "judged", "cancelled"]


class Idea(Struct):
    id: str
    round: int
    title: str
    origin: Origin
    category: str
    rationale: str
    parent: str | None
    model: str
    branches: list[str] = []  # all of them, repairs and tunings too
    pruned: bool = False  # itself, or something above it
    entry: str = ""  # the bank entry that it came from


class Branch(Struct):
    id: str
    round: int
    idea: str
    model: str
    parent: str | None
    kind: str
    ideas: list[str] = []  # the ideas that it seeded
    changes: list[str] = []  # its repairs and tunings
    request: str | None = None
    source: Source | None = None
    build: BranchBuilt | None = None
    verdict: Verdict | None = None
    same_as: str | None = None
    overturned: Timing | None = None  # its timing while it was called correct, if it has since failed
    cancelled: bool = False
    pruned: bool = False  # itself, something above it, or the branch whose code it repeats
    promoted: bool = False
    family: str = ""  # the branch that began its structure
    seeded: int = 0  # how many rounds it has seeded
    counters: dict[str, str] | None = None  # from Nsight Compute; None until asked for

    @property
    def stage(self) -> BranchStage:
        if self.verdict:
            return "judged"
        if self.cancelled:
            return "cancelled"
        return "judging" if self.build else "building" if self.source else "writing"

    @property
    def speedup(self) -> float | None:
        return self.verdict.speedup if self.verdict else None

    @property
    def outdated(self) -> bool:
        return bool(self.verdict and self.verdict.outdated)

    @property
    def disturbed(self) -> bool:
        return bool(self.verdict and self.verdict.disturbed)


class RecordedRequest(Struct):
    asked: Asked
    answered: Answered | None = None


class Round(Struct):
    number: int
    seeds: tuple[str, ...]
    started: float
    finished: float | None = None
    last_event: int = 0  # fold up to here to see the session as this round left it
    ideas: list[str] = []
    branches: list[str] = []
    requests: list[str] = []


class Session(Struct):
    problem: Problem
    config: SearchConfig
    target_reason: str
    created: float
    updated: float = 0.0
    last_event: int = 0
    state: State = "stopped"  # as recorded; `store.load` corrects it when the engine is dead
    reason: str = ""
    stop_cause: StopCause | None = None
    running_seconds: float = 0.0
    baseline: Baseline | None = None
    compiled: CompileTimed | None = None  # torch.compile's default mode, whether or not it counts
    gate: GateChanged | None = None
    rounds: list[Round] = []
    ideas: dict[str, Idea] = {}
    branches: dict[str, Branch] = {}
    requests: dict[str, RecordedRequest] = {}
    notes: list[RecordedEvent] = []  # of Noted
    usage: Usage = Usage()
    best: str | None = None
    seed: str | None = None  # the user's own kernel
    cuts: set[str] = set()  # what the operator pruned; all below these is pruned too
    promotions: list[str] = []  # waiting for the next round
    hints: dict[int, Hinted] = {}  # not yet ideas, by event number
    rules: dict[int, Hinted] = {}  # standing hints
    submissions: dict[int, Submitted] = {}  # not yet branches
    undoable: list[RecordedEvent] = []  # oldest first
    paused: bool = False
    gate_passed: bool = False
    stop_requested: bool = False
    id: str = ""
    pause_reason: str = ""  # set when the engine paused itself
    ticked: float = 0.0  # the time of the engine's last event
    extended_at: int = 0  # how many rounds had started when the operator last set their number
    bank: BankListed | None = None
    unjudged: dict[str, Branch] = {}  # cancelled ones too
    judged_code: dict[str, list[str]] = {}  # the judged branches of each fingerprint, the first judged first
    before_stall: tuple[State, str] | None = None  # the recorded state and reason, while the engine cannot write
    checked_rivals: dict[str, Rival] = {}  # by name
    all_rivals_timed: bool = False
    strongest: Strongest | None = None  # None until it is measured

    @property
    def rivals(self) -> list[Rival]:
        """PyTorch's other forms. An old session's torch.compile is among them until it is timed again."""
        old = {COMPILE: Rival(COMPILE, self.compiled.time_ms, self.compiled.reason)} if self.compiled else {}
        return list((old | self.checked_rivals).values())

    @property
    def open_round(self) -> Round | None:
        return self.rounds[-1] if self.rounds and self.rounds[-1].finished is None else None

    @property
    def finished_rounds(self) -> int:
        return sum(round_.finished is not None for round_ in self.rounds)

    def node(self, node_id: str) -> Idea | Branch | None:
        return self.branches.get(node_id) or self.ideas.get(node_id)

    def above(self, node: Idea | Branch) -> Idea | Branch | None:
        """The tree's parent: an idea hangs under its seed, a repair or tuning under the branch that it changes."""
        if isinstance(node, Branch) and node.kind not in ("repair", "tune"):
            return self.ideas[node.idea]
        return self.branches.get(node.parent or "")

    def below(self, node: Idea | Branch) -> list[Idea | Branch]:
        """The tree's children."""
        if isinstance(node, Idea):
            return [self.branches[b] for b in node.branches if self.above(self.branches[b]) is node]
        return [*(self.branches[b] for b in node.changes), *(self.ideas[i] for i in node.ideas)]

    def subtree(self, node: Idea | Branch) -> Iterator[Idea | Branch]:
        """The node and all below it, parents first."""
        stack = [node]
        while stack:
            yield (top := stack.pop())
            stack.extend(reversed(self.below(top)))

    def twins(self, branch: Branch) -> list[Branch]:
        """The judged branches with this one's compiled code and model.py. All but the first are copies."""
        return [self.branches[b] for b in self.judged_code.get(branch.build.fingerprint, ())] if branch.build else []

    def lineage(self, branch_id: str) -> list[Branch]:
        """The line of branches that led to this one, oldest first."""
        line = [self.branches[branch_id]]
        while parent := line[-1].parent:
            line.append(self.branches[parent])
        return line[::-1]
