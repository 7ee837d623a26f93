"""How one run of an engine works. Unlike a `SearchConfig`, none of it is recorded."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from kerneltui.policy.pending import Stage
from kerneltui.policy.stopping import Stop
from kerneltui.policy.suite import Allowance
from kerneltui.records.base import Record
from kerneltui.records.events import Command


class EngineOptions(Record):
    gpus: tuple[int, ...] = ()
    ray: str | None = None  # a cluster's address
    stage: Stage | None = None  # do only this machine's part of the work
    headless: bool = False  # nobody is there to pass a gate or end a pause
    rejudge: tuple[str, ...] | None = None  # only judge these branches again; empty: all that are outdated


@dataclass
class Turn:
    """A suite's hold on one run of a session's engine."""

    allowance: Allowance  # it changes only inside `is_over` and `widen`
    is_over: Callable[[], Awaitable[bool]]  # asked between rounds: whether another session should go first
    widen: Callable[[], None] = lambda: None  # called when the allowance is too small for a request
    commands: list[Command] = field(default_factory=list)  # for the engine to take out and record
    stop: Stop | None = None  # set when the suite has reached an end
