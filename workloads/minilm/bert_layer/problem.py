"""BertLayer in the forward phase, as `kerneltui profile` cut it out of a model.

Model has that class's submodules, weights and attributes. Its forward puts plain tensors into the recorded call, and
returns the call's new tensors:

    forward(hidden_states, attention_mask, None, encoder_attention_mask=None, past_key_values=None, position_ids=None)
    returns output0
"""

import torch
from block_bert_layer import DESCRIPTION
from block_runtime import Block
from transformers.models.bert.modeling_bert import BertLayer

hidden_states_dim1 = 256
RANGES = {"hidden_states_dim1": (16, 256)}
BLOCK = Block(DESCRIPTION, __file__, calls="recorded.pt", weights="weights.pt")


class Model(BertLayer):
    def __init__(self):
        BLOCK.build(self)

    def forward(self, hidden_states, attention_mask):
        return BLOCK.run(self, super().forward, hidden_states, attention_mask)


def get_inputs():
    """Recorded values. Each entry is a shape, its strides and a dtype."""
    return BLOCK.inputs(
        hidden_states=((256, hidden_states_dim1, 384), (384 * hidden_states_dim1, 384, 1), torch.float16),
        attention_mask=((256, 1, hidden_states_dim1, hidden_states_dim1), (hidden_states_dim1 * hidden_states_dim1, hidden_states_dim1 * hidden_states_dim1, hidden_states_dim1, 1), torch.bool),
    )


def get_init_inputs():
    return []
