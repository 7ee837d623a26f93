"""FP16 scaled dot-product attention, not causal."""

import torch
from torch import nn

batch = 4
heads = 32
length = 4096
head_dim = 128

CPU_SIZES = {"batch": 1, "heads": 2, "length": 128}


class Model(nn.Module):
    def forward(self, q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k, v)


def get_inputs():
    shape = (batch, heads, length, head_dim)
    q = torch.randn(shape, dtype=torch.float16)
    k = torch.randn(shape, dtype=torch.float16)
    v = torch.randn(shape, dtype=torch.float16)
    return [q, k, v]


def get_init_inputs():
    return []
