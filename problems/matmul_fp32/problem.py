"""The product of two FP32 matrices."""

import torch
from torch import nn

M = 4096
K = 4096
N = 4096

CPU_SIZES = {"M": 512, "K": 512, "N": 512}


class Model(nn.Module):
    def forward(self, a, b):
        return torch.matmul(a, b)


def get_inputs():
    return [torch.randn(M, K), torch.randn(K, N)]


def get_init_inputs():
    return []
