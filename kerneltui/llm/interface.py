"""What the engine sees of a model."""

from collections.abc import Callable
from typing import Protocol

from kerneltui.records.base import Record
from kerneltui.records.errors import KerneltuiError
from kerneltui.records.models import ModelSpec, Prompt, Usage

OnText = Callable[[str], None]


class Reply(Record):
    text: str
    usage: Usage  # of every try that it took
    cut_off: bool = False  # it reached the output cap or the end of the context


class ModelError(KerneltuiError):
    """A request gave no reply. `usage` is what it cost all the same."""

    def __init__(self, message: str, usage: Usage | None = None) -> None:
        super().__init__(message)
        self.usage = usage or Usage()


class ModelUnavailableError(ModelError):
    """No request can succeed until someone acts: a bad key, a spent quota, a dead endpoint."""


class RequestFailedError(ModelError):
    """This request failed, and others may still succeed."""


class Model(Protocol):
    spec: ModelSpec

    async def check(self) -> None:
        """Find what can be found wrong without spending. Raises InputError or ModelUnavailableError."""

    async def ask(self, prompt: Prompt, on_text: OnText) -> Reply:
        """Get one reply. `on_text` gets the whole text so far. Calls may overlap, and cancelling ends one at once."""

    async def close(self) -> None: ...
