"""A block's tensors: the recorded ones where their files are at hand, and else made-up ones of the same layouts."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch


def read(path: Path) -> Any:
    """None if there is no such file. It is mapped, so only what is used gets read."""
    return _read(str(path), path.stat().st_mtime_ns) if path.is_file() else None


@functools.lru_cache(maxsize=2)
def _read(path: str, changed: int) -> Any:
    return torch.load(path, map_location="cpu", mmap=True, weights_only=True)


def draw(choices: Sequence[Any]) -> Any:
    """By torch's generator, which is the one that a judge seeds."""
    return choices[int(torch.randint(len(choices), (), device="cpu"))]


def laid_out(
    shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, values: torch.Tensor | None, weight: bool = False
) -> torch.Tensor:
    """A new tensor on the default device. Along each axis, `values` are cut off or repeated to fit."""
    distinct = [size if step != 0 else 1 for size, step in zip(shape, stride, strict=True)]
    made = torch.empty_strided(distinct, stride, dtype=dtype)
    if not made.is_meta:
        made.copy_(_made_up(distinct, dtype, weight) if values is None else _fitted(values, distinct))
    return made.expand(*shape) if any(step == 0 for step in stride) else made


def at_least_one(inputs: list[torch.Tensor], *places: int) -> list[torch.Tensor]:
    """For lengths and counts, which are made up as 0 like any other integer. Recorded ones stay as they are."""
    for place in places:
        given = inputs[place]
        inputs[place] = laid_out(given.shape, given.stride(), given.dtype, given.clamp(min=1))
    return inputs


def _fitted(values: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    for axis, size in enumerate(shape):
        if size <= values.shape[axis]:
            values = values.narrow(axis, 0, size)
        else:
            values = values.index_select(axis, torch.arange(size, device="cpu") % values.shape[axis])
    return values


def _made_up(shape: Sequence[int], dtype: torch.dtype, weight: bool) -> torch.Tensor:
    """Masks let everything through, indices are 0, and a weight that may be a variance is positive."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.full(shape, dtype == torch.bool)
    if weight and len(shape) < 2:
        return torch.rand(shape) + 0.5
    return torch.randn(shape) / (max(1, torch.Size(shape[1:]).numel()) ** 0.5 if weight else 1)
