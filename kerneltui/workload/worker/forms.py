"""Takes one call apart into its form, which like calls share, and its tensors and ints, which they need not."""

import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kerneltui.judge.worker.common.tensors import dtype_name
from kerneltui.runtime.block.describe import Describer, UndescribableError
from kerneltui.runtime.block.templates import OWN, Template, has_own


@dataclass(frozen=True)
class Hole:
    """In a template, an int that may differ from call to call."""

    number: int
    path: str


class Input(NamedTuple):
    path: str
    dtype: str
    rank: int
    empty: bool


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class Form(NamedTuple):
    call: Template
    inputs: tuple[Input, ...]
    result: Template
    updates: tuple[tuple[int, Any, Template], ...]
    outputs: tuple[int, ...]
    autocast: str | None


def carrier_of(counter: Hole) -> Input:
    """See `counters`."""
    return Input(f"{counter.path}.as_length", "uint8", 1, False)


class CallReader(Describer):
    """Made before the call, and asked for the `form` after it. Both raise UndescribableError."""

    def __init__(
        self,
        kind: type,
        index: int | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        counters: Sequence[Hole] = (),
    ) -> None:
        super().__init__(index)
        self.integers: list[int] = []
        names, by_place = _parameters(kind)
        paths = [names[place] if place < by_place else f"input{place}" for place in range(len(args))]
        positional = tuple(self.describe(value, path) for value, path in zip(args, paths, strict=True))
        keys = sorted(kwargs, key=lambda key: (names.index(key) if key in names else len(names), key))
        self.note(keywords := {key: kwargs[key] for key in keys})
        self._call = "tuple", (("tuple", positional), ("dict", self.pairs(keywords, "")))
        if len(places := {str(one.device): path for path, one in zip(self.paths, self.tensors, strict=True)}) > 1:
            where = " and ".join(f"{path} is on {device}" for device, path in places.items())
            raise UndescribableError(f"{where}, and a kernel takes all its tensors on one device")
        for counter in counters if self.tensors else ():
            if counter.number >= len(self.integers) or (count := self.integers[counter.number]) < 0:
                raise UndescribableError(f"{counter.path} is no longer a count")
            self.describe(
                self.tensors[0].new_zeros(1, dtype=torch.uint8).as_strided((count + 1,), (0,)), carrier_of(counter).path
            )
        self.layouts = tuple(Layout(tuple(one.shape), one.stride()) for one in self.tensors)
        self._inputs = tuple(
            Input(path, dtype_name(one.dtype), one.dim(), not one.numel())
            for path, one in zip(self.paths, self.tensors, strict=True)
        )
        self._before = [self._entries(number) for number in range(len(self.nodes))]
        device = self.tensors[0].device.type if self.tensors else "cpu"
        self._autocast = dtype_name(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None

    def integer(self, value: int, path: str) -> Template:
        self.integers.append(value)
        return Hole(len(self.integers) - 1, path)

    def form(self, result: Any) -> Form:
        returned, updates = self.describe(result, "its result"), []
        for number, before in enumerate(self._before):
            node, after = self.nodes[number], self._entries(number)
            changed = [key for key, value in after.items() if key not in before or not _same(before[key], value)]
            if isinstance(node, list) and number not in self.owned:
                if changed or len(before) != len(after):
                    updates.append((number, None, self.describe(list(node), "a list that it changes")))
            elif before.keys() - after.keys():
                raise UndescribableError(f"it removes an entry from a {type(node).__name__} that it is given")
            else:
                updates += [(number, key, self.describe(after[key], f"the {key} that it sets")) for key in changed]
        outputs = tuple(range(len(self._inputs), len(self.tensors)))
        if isinstance(result, torch.Tensor) and returned[1] not in outputs:  # it worked in place
            outputs = (returned[1], *outputs)
        return Form(self._call, self._inputs, returned, tuple(updates), outputs, self._autocast)

    def _entries(self, number: int) -> dict[Any, Any]:
        node = self.nodes[number]
        if number in self.owned:
            return {OWN: node[self.index]} if has_own(node, self.index) else {}
        return dict(enumerate(node) if isinstance(node, list) else node if isinstance(node, dict) else vars(node))


def _same(before: Any, after: Any) -> bool:
    return before is after or (type(before) is type(after) and type(before) in (int, float, str) and before == after)


@functools.cache
def _parameters(kind: Any) -> tuple[list[str], int]:
    """Those of its forward, and how many of them come before any `*args`."""
    try:
        parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    except (TypeError, ValueError, AttributeError):
        return [], 0
    return [one.name for one in parameters], sum(one.kind < one.VAR_POSITIONAL for one in parameters)
