"""BertEmbeddings in the forward phase, as `kerneltui profile` cut it out of a model.

Model has that class's submodules, weights and attributes. Its forward puts plain tensors into the recorded call, and
returns the call's new tensors:

    forward(input_ids=input_ids, token_type_ids=None, position_ids=None, inputs_embeds=None, past_key_values_length=0)
    returns output0
"""

import torch
from block_bert_embeddings import DESCRIPTION
from block_runtime import Block
from transformers.models.bert.modeling_bert import BertEmbeddings

input_ids_dim1 = 256
RANGES = {"input_ids_dim1": (16, 256)}
BLOCK = Block(DESCRIPTION, __file__, calls="recorded.pt", weights="weights.pt")


class Model(BertEmbeddings):
    def __init__(self):
        BLOCK.build(self)

    def forward(self, input_ids):
        return BLOCK.run(self, super().forward, input_ids)


def get_inputs():
    """Recorded values. Each entry is a shape, its strides and a dtype."""
    return BLOCK.inputs(
        input_ids=((256, input_ids_dim1), (input_ids_dim1, 1), torch.int64),
    )


def get_init_inputs():
    return []
