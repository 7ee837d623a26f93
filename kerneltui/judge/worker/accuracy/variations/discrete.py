"""New values for masks, indices and other integers, within what the problem shows to be valid."""

from typing import Literal

import torch

from kerneltui.judge.worker.accuracy.variations.sources import Varied

Style = Literal["random", "padded", "shuffled"]
_IGNORE_INDEX = -100  # PyTorch's default
_MOST_KEYS = 1 << 26  # that are sorted to draw without repeats


def redrawn(source: Varied, tensor: torch.Tensor, style: Style) -> torch.Tensor:
    """`shuffled` stays nearest to the problem's own values."""
    if tensor.dtype == torch.bool:
        return _mask(tensor, style)
    if tensor.is_floating_point():  # a buffer of two values
        high = tensor.max()
        return torch.where(_mask(tensor == high, style), high, tensor.min())
    rows = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1).long()
    ignored = next(iter(source.role.ignored)) if len(source.role.ignored) == 1 else None
    if ignored is None and (rows == _IGNORE_INDEX).any() and ((rows >= 0) | (rows == _IGNORE_INDEX)).all():
        ignored = _IGNORE_INDEX  # labels that reach their loss through other operations
    if ignored is not None and ignored < 0:  # it is no end of a range, as the labels between it and 0 are invalid
        rows = rows.where(rows != ignored, rows.max().clamp(min=0))
    bound = source.role.bound if source.role.uses == {"index"} else None
    drawn = _integers(rows, bound and min(bound, torch.iinfo(tensor.dtype).max + 1), style)
    if ignored is not None and style == "padded" and drawn.numel() > 1:
        drawn.view(-1)[torch.randperm(drawn.numel(), device=drawn.device)[: -(-drawn.numel() // 3)]] = ignored
    return drawn.view(tensor.shape)


def widened(tensor: torch.Tensor, whole: bool) -> torch.Tensor:
    """Over the `whole` range of its type, or just far enough to show its sign and width."""
    low, high = torch.iinfo(tensor.dtype).min, torch.iinfo(tensor.dtype).max
    if not whole:
        low, high = (low // 4, high // 4) if low else (int(tensor.int().min()), high // 8 * 5)
    if tensor.numel() < 16:  # chance might leave out the end that shows it
        return torch.full(tensor.shape, low if low < 0 else high, device=tensor.device)
    return _with_ends(torch.randint(low, high + 1, tensor.shape, device=tensor.device), low, high)


def _with_ends(drawn: torch.Tensor, low: int, high: int) -> torch.Tensor:
    """The ends of the range, and many repeats."""
    luck = torch.rand(drawn.shape, device=drawn.device)
    return drawn.masked_fill(luck < 0.3, low).masked_fill(luck > 0.7, high)


def _mask(mask: torch.Tensor, style: Style) -> torch.Tensor:
    if mask.numel() == 1:
        return ~mask
    if style == "random":
        return torch.rand(mask.shape, device=mask.device) < 0.5
    length = mask.shape[-1]
    if style == "padded" and length > 1:  # either value may mean "keep", so each row has both
        ends = torch.randint(1, length, (*mask.shape[:-1], 1), device=mask.device)
        return (torch.arange(length, device=mask.device) < ends) ^ (torch.rand(ends.shape, device=mask.device) < 0.5)
    return mask.gather(-1, torch.rand(mask.shape, device=mask.device).argsort(-1))


def _integers(rows: torch.Tensor, bound: int | None, style: Style) -> torch.Tensor:
    """Offsets stay sorted between the same ends, and indices that never repeat still do not."""
    low, high, length = int(rows.min()), int(rows.max()), rows.shape[1]
    steps = rows.diff()
    offsets = length > 2 and low < high and bool((steps >= 0).all()) and not bool((steps == 1).all())
    unique = length > 1 and bool(rows.sort().values.diff().ne(0).all())
    if style != "shuffled":
        if bound:
            low, high = min(low, 0), bound - 1
        elif low == high:  # a full length, a position, or a mask of ones or zeros
            low, high = (1, high) if high > 1 else (min(low, 0), max(high, 1 if low == 0 else 0))
    choices = high - low + 1
    if unique and style != "shuffled" and len(rows) * choices <= _MOST_KEYS:
        drawn = torch.rand(len(rows), choices, device=rows.device).argsort()[:, :length] + low
    elif unique or style == "shuffled":
        drawn = rows.gather(1, torch.rand(rows.shape, device=rows.device).argsort())
    elif style == "padded" and choices == 2 and length > 1:
        drawn = _mask(rows == high, style).long() + low
    else:
        drawn = torch.randint(low, min(high, 2**63 - 2) + 1, rows.shape, device=rows.device)
        if style == "padded":
            drawn = _with_ends(drawn, low, high)
    if offsets:
        drawn = drawn.clamp(rows[:, :1], rows[:, -1:]).sort().values
        drawn[:, 0], drawn[:, -1] = rows[:, 0], rows[:, -1]
    return drawn
