"""A BF16 residual add and RMSNorm, as between a transformer's layers. Search it with --backward."""

import torch
from torch import nn

rows = 16384
width = 4096

RANGES = {"rows": (1, 16384)}
CPU_SIZES = {"rows": 64}


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.RMSNorm(width, eps=1e-6, dtype=torch.bfloat16)

    def forward(self, x, residual):
        hidden = x + residual
        return self.norm(hidden), hidden


def get_inputs():
    return [torch.randn(rows, width, dtype=torch.bfloat16), torch.randn(rows, width, dtype=torch.bfloat16)]


def get_init_inputs():
    return [width]
