"""LlamaDecoderLayer in the training phase, as `kerneltui profile` cut it out of a model.

Model has that class's submodules, weights and attributes. Its forward puts plain tensors into the recorded call, and
returns the call's new tensors:

    forward(hidden_states, attention_mask=None, position_ids=position_ids, past_key_values=None, use_cache=False, position_embeddings=(position_embeddings_0, position_embeddings_1))
    returns output0
"""

import torch
from block_llama_decoder_layer_training import DESCRIPTION
from block_runtime import Block
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

BLOCK = Block(DESCRIPTION, __file__, calls="recorded.pt", weights="weights.pt")


class Model(LlamaDecoderLayer):
    def __init__(self):
        BLOCK.build(self)

    def forward(self, hidden_states, position_ids, position_embeddings_0, position_embeddings_1):
        return BLOCK.run(self, super().forward, hidden_states, position_ids, position_embeddings_0, position_embeddings_1)


def get_inputs():
    """Recorded values. Each entry is a shape, its strides and a dtype."""
    return BLOCK.inputs(
        hidden_states=((2, 2048, 2048), (4194304, 2048, 1), torch.bfloat16),
        position_ids=((1, 2048), (2048, 1), torch.int64),
        position_embeddings_0=((1, 2048, 64), (131072, 64, 1), torch.bfloat16),
        position_embeddings_1=((1, 2048, 64), (131072, 64, 1), torch.bfloat16),
    )


def get_init_inputs():
    return []
