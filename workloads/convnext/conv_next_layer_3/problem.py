"""ConvNextLayer in the forward phase, as `kerneltui profile` cut it out of a model.

Model has that class's submodules, weights and attributes. Its forward puts plain tensors into the recorded call, and
returns the call's new tensors:

    forward(features)
    returns output0
"""

import torch
from block_conv_next_layer_3 import DESCRIPTION
from block_runtime import Block
from transformers.models.convnext.modeling_convnext import ConvNextLayer

BLOCK = Block(DESCRIPTION, __file__, calls="recorded.pt", weights="weights.pt")


class Model(ConvNextLayer):
    def __init__(self):
        BLOCK.build(self)

    def forward(self, features):
        return BLOCK.run(self, super().forward, features)


def get_inputs():
    """Recorded values. Each entry is a shape, its strides and a dtype."""
    return BLOCK.inputs(
        features=((64, 384, 14, 14), (75264, 1, 5376, 384), torch.float16),
    )


def get_init_inputs():
    return []
