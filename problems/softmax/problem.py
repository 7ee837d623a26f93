"""Softmax over long FP32 rows."""

import torch
from torch import nn

rows = 4096
cols = 65536

CPU_SIZES = {"rows": 256, "cols": 8192}


class Model(nn.Module):
    def forward(self, x):
        return torch.softmax(x, dim=-1)


def get_inputs():
    return [torch.randn(rows, cols)]


def get_init_inputs():
    return []
