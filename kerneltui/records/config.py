"""The settings of one search."""

from typing import Literal

import msgspec

from kerneltui.records.base import Record
from kerneltui.records.hardware import Target
from kerneltui.records.models import ModelSpec
from kerneltui.records.problem import Precision


class SearchConfig(Record, omit_defaults=False):
    """Stored whole, so that a later release may choose other defaults."""

    target: Target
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

    def changed(self, changes: dict[str, object]) -> "SearchConfig":
        return msgspec.convert(msgspec.to_builtins(self) | changes, SearchConfig)
