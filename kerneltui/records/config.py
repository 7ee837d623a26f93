"""The settings of one search."""

import math
from typing import Literal

import msgspec

from kerneltui.records.base import Record
from kerneltui.records.hardware import LanguageName, TargetName
from kerneltui.records.models import ModelSpec
from kerneltui.records.problem import Precision

Strategy = Literal["search", "best-of-n"]
DEMANDS = ("precision", "max_error", "frozen", "backward")  # with the problem, these say what a kernel must do


class SearchConfig(Record, omit_defaults=False):
    """Stored whole, so that a later release may choose other defaults."""

    target: TargetName
    precision: Precision = "auto"
    models: tuple[ModelSpec, ...] = ()  # none: ideas and branches come from the bank
    rounds: int = 5
    ideas: int = 4
    branches: int = 2
    beam: int = 3
    repairs: int = 2
    gate: float | Literal["auto", "wait"] = "auto"  # auto: 30 s while a screen is attached, else none
    hold_ideas: bool = False  # wait after ideas arrive, before code is paid for
    max_tokens: int | None = None
    max_usd: float | None = None
    max_minutes: float | None = None
    timeout: float = 60.0  # seconds to run one branch
    tune: int = 8  # `// tune:` settings to try a round
    plateau: int = 5  # stop after this many rounds without a gain; 0 never does
    near_limit: float = 0.0  # stop at this share of the hardware limit; 0 never does
    fresh: bool = False  # start from nothing, without the bank
    max_error: float | None = None  # a tighter relative error than the grade's
    frozen: bool = False  # the weights never change, so a kernel may pack them once
    backward: bool = False  # forward and backward, in training mode
    strategy: Strategy = "search"
    language: LanguageName | None = None  # that the models write; by default the target's

    def __post_init__(self) -> None:
        for name in (
            "rounds",
            "ideas",
            "branches",
            "beam",
            "max_tokens",
            "max_usd",
            "max_minutes",
            "timeout",
            "max_error",
        ):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be a number above 0, not {value}")
        for name in ("repairs", "gate", "tune", "plateau", "near_limit"):
            if not isinstance(value := getattr(self, name), str) and not 0 <= value < math.inf:
                raise ValueError(f"{name} must be 0 or more, not {value}")
        if self.near_limit > 1:
            raise ValueError(f"near_limit is a share of the limit, from 0 to 1, not {self.near_limit}")
        if self.frozen and self.backward:
            raise ValueError("frozen and backward exclude each other, since training changes the weights")
        if self.models and not (self.thinkers and self.writers):
            raise ValueError("one model must think of ideas and one must write: check the models' roles")

    @property
    def independent(self) -> bool:
        """Whether this is the control: every round is a round 0 that knows nothing of the others or of the bank."""
        return self.strategy == "best-of-n"

    @property
    def thinkers(self) -> list[ModelSpec]:
        return [model for model in self.models if model.role != "write"]

    @property
    def writers(self) -> list[ModelSpec]:
        return [model for model in self.models if model.role != "ideas"]

    def changed(self, changes: dict[str, object]) -> "SearchConfig":
        return msgspec.convert(msgspec.to_builtins(self) | changes, SearchConfig)
