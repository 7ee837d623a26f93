"""LayerNorm over the last three axes of an FP32 batch, with a weight and a bias."""

import torch
from torch import nn

batch = 16
features = 64
height = 256
width = 256

CPU_SIZES = {"features": 32, "height": 64, "width": 64}


class Model(nn.Module):
    def __init__(self, normalized_shape):
        super().__init__()
        self.norm = nn.LayerNorm(normalized_shape)

    def forward(self, x):
        return self.norm(x)


def get_inputs():
    return [torch.randn(batch, features, height, width)]


def get_init_inputs():
    return [(features, height, width)]
