"""A NaN in an input must reach the outputs that it reaches in PyTorch, and no other sample."""

from typing import Any

import torch

from kerneltui.judge.worker.accuracy.reference.operations import Observer, Operation


class ThroughAttention(Observer):
    """Gives NaN where a query or key is not finite. PyTorch's fused attention may take such a row for a masked one."""

    def after(self, operation: Operation, result: Any) -> None:
        if operation.is_attention and not operation.name.endswith("backward"):
            query, key = operation.arguments["query"], operation.arguments["key"]
            heads = (~key.isfinite()).flatten(-2).any(-1).repeat_interleave(query.shape[-3] // key.shape[-3], -1)
            result[0].data.masked_fill_((~query.isfinite().all(-1) | heads[..., None])[..., None], torch.nan)


def lost(got: torch.Tensor, want: torch.Tensor, pytorch: torch.Tensor) -> torch.Tensor:
    return want.isnan() & pytorch.isnan() & ~got.isnan()


def excused(got: torch.Tensor, want: torch.Tensor, pytorch: torch.Tensor) -> torch.Tensor:
    """Within a sample that holds a NaN it may spread, as it does through a tile that is padded with zeros."""
    reached = want.isnan() | pytorch.isnan()
    samples = reached.flatten(1).any(1).view(-1, *[1] * (want.dim() - 1)) if want.dim() > 1 else reached
    return reached | (samples & got.isnan())
