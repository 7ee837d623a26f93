"""GatedBlock in the forward phase, as `kerneltui profile` cut it out of a model.

Model has that class's submodules, weights and attributes. Its forward puts plain tensors into the recorded call, and
returns the call's new tensors:

    forward(x)
    returns output0
"""

import torch
from block_gated_block import DESCRIPTION
from block_runtime import Block
from tiny_mlp import GatedBlock

x_dim0 = 16
RANGES = {"x_dim0": (4, 16)}
BLOCK = Block(DESCRIPTION, __file__, calls="recorded.pt", weights="weights.pt")


class Model(GatedBlock):
    def __init__(self):
        BLOCK.build(self)

    def forward(self, x):
        return BLOCK.run(self, super().forward, x)


def get_inputs():
    """Recorded values. Each entry is a shape, its strides and a dtype."""
    return BLOCK.inputs(
        x=((x_dim0, 32), (32, 1), torch.float32),
    )


def get_init_inputs():
    return []
