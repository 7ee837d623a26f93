"""A narrow FP16 feed-forward block on many rows: linear, ReLU, linear, LayerNorm."""

import torch
from torch import nn

rows = 65536
features = 128
hidden = 512

CPU_SIZES = {"rows": 256}


class Model(nn.Module):
    def __init__(self, features, hidden):
        super().__init__()
        self.up = nn.Linear(features, hidden, dtype=torch.float16)
        self.down = nn.Linear(hidden, features, dtype=torch.float16)
        self.norm = nn.LayerNorm(features, dtype=torch.float16)

    def forward(self, x):
        return self.norm(self.down(torch.relu(self.up(x))))


def get_inputs():
    return [torch.randn(rows, features, dtype=torch.float16)]


def get_init_inputs():
    return [features, hidden]
