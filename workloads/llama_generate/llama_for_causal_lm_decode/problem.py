"""LlamaForCausalLM in the decode phase, as `kerneltui profile` cut it out of a model.

Model has that class's submodules, weights and attributes. Its forward puts plain tensors into the recorded call, and
returns the call's new tensors:

    forward(input_ids=input_ids, attention_mask=attention_mask, position_ids=position_ids, past_key_values=StaticCache(layers=(StaticLayer(keys=past_key_values_0_keys, values=past_key_values_0_values, is_initialized=True, max_cache_len=255, cumulative_length=past_key_values_0_cumulative_length, dtype=bfloat16, device=device, batch_size=1, num_heads=8, v_head_dim=64, k_head_dim=64), StaticLayer(keys=past_key_values_1_keys, values=past_key_values_1_values, is_initialized=True, max_cache_len=255, cumulative_length=past_key_values_1_cumulative_length, dtype=bfloat16, device=device, batch_size=1, num_heads=8, v_head_dim=64, k_head_dim=64), StaticLayer(keys=past_key_values_2_keys, values=past_key_values_2_values, is_initialized=True, max_cache_len=255, cumulative_length=past_key_values_2_cumulative_length, dtype=bfloat16, device=device, batch_size=1, num_heads=8, v_head_dim=64, k_head_dim=64), StaticLayer(keys=past_key_values_3_keys, values=past_key_values_3_values, is_initialized=True, max_cache_len=255, cumulative_length=past_key_values_3_cumulative_length, dtype=bfloat16, device=device, batch_size=1, num_heads=8, v_head_dim=64, k_head_dim=64), StaticLayer(keys=past_key_values_4_keys, values=past_key_values_4_values, is_initialized=True, max_cache_len=255, cumulative_length=past_key_values_4_cumulative_length, dtype=bfloat16, device=device, batch_size=1, num_heads=8, v_head_dim=64, k_head_dim=64), StaticLayer(keys=past_key_values_5_keys, values=past_key_values_5_values, is_initialized=True, max_cache_len=255, cumulative_length=past_key_values_5_cumulative_length, dtype=bfloat16, device=device, batch_size=1, num_heads=8, v_head_dim=64, k_head_dim=64), StaticLayer(keys=past_key_values_6_keys, values=past_key_values_6_values, is_initialized=True, max_cache_len=255, cumulative_length=past_key_values_6_cumulative_length, dtype=bfloat16, device=device, batch_size=1, num_heads=8, v_head_dim=64, k_head_dim=64), StaticLayer(keys=past_key_values_7_keys, values=past_key_values_7_values, is_initialized=True, max_cache_len=255, cumulative_length=past_key_values_7_cumulative_length, dtype=bfloat16, device=device, batch_size=1, num_heads=8, v_head_dim=64, k_head_dim=64), StaticLayer(keys=past_key_values_8_keys, values=past_key_values_8_values, is_initialized=True, max_cache_len=255, cumulative_length=past_key_values_8_cumulative_length, dtype=bfloat16, device=device, batch_size=1, num_heads=8, v_head_dim=64, k_head_dim=64), StaticLayer(keys=past_key_values_9_keys, values=past_key_values_9_values, is_initialized=True, max_cache_len=255, cumulative_length=past_key_values_9_cumulative_length, dtype=bfloat16, device=device, batch_size=1, num_heads=8, v_head_dim=64, k_head_dim=64), StaticLayer(keys=past_key_values_10_keys, values=past_key_values_10_values, is_initialized=True, max_cache_len=255, cumulative_length=past_key_values_10_cumulative_length, dtype=bfloat16, device=device, batch_size=1, num_heads=8, v_head_dim=64, k_head_dim=64), StaticLayer(keys=past_key_values_11_keys, values=past_key_values_11_values, is_initialized=True, max_cache_len=255, cumulative_length=past_key_values_11_cumulative_length, dtype=bfloat16, device=device, batch_size=1, num_heads=8, v_head_dim=64, k_head_dim=64), StaticLayer(keys=past_key_values_12_keys, values=past_key_values_12_values, is_initialized=True, max_cache_len=255, cumulative_length=past_key_values_12_cumulative_length, dtype=bfloat16, device=device, batch_size=1, num_heads=8, v_head_dim=64, k_head_dim=64), StaticLayer(keys=past_key_values_13_keys, values=past_key_values_13_values, is_initialized=True, max_cache_len=255, cumulative_length=past_key_values_13_cumulative_length, dtype=bfloat16, device=device, batch_size=1, num_heads=8, v_head_dim=64, k_head_dim=64), StaticLayer(keys=past_key_values_14_keys, values=past_key_values_14_values, is_initialized=True, max_cache_len=255, cumulative_length=past_key_values_14_cumulative_length, dtype=bfloat16, device=device, batch_size=1, num_heads=8, v_head_dim=64, k_head_dim=64), StaticLayer(keys=past_key_values_15_keys, values=past_key_values_15_values, is_initialized=True, max_cache_len=255, cumulative_length=past_key_values_15_cumulative_length, dtype=bfloat16, device=device, batch_size=1, num_heads=8, v_head_dim=64, k_head_dim=64)), layer_class_to_replicate=None, offloading=False), use_cache=True, logits_to_keep=1, return_dict=True)
    returns CausalLMOutputWithPast(logits=output0, past_key_values=that argument)
"""

import torch
from block_llama_for_causal_lm_decode import DESCRIPTION
from block_runtime import Block
from transformers.models.llama.modeling_llama import LlamaForCausalLM

BLOCK = Block(DESCRIPTION, __file__, calls="recorded.pt", weights="weights.pt")


class Model(LlamaForCausalLM):
    def __init__(self):
        BLOCK.build(self)

    def forward(self, input_ids, attention_mask, position_ids, past_key_values_0_keys, past_key_values_0_values, past_key_values_0_cumulative_length, past_key_values_1_keys, past_key_values_1_values, past_key_values_1_cumulative_length, past_key_values_2_keys, past_key_values_2_values, past_key_values_2_cumulative_length, past_key_values_3_keys, past_key_values_3_values, past_key_values_3_cumulative_length, past_key_values_4_keys, past_key_values_4_values, past_key_values_4_cumulative_length, past_key_values_5_keys, past_key_values_5_values, past_key_values_5_cumulative_length, past_key_values_6_keys, past_key_values_6_values, past_key_values_6_cumulative_length, past_key_values_7_keys, past_key_values_7_values, past_key_values_7_cumulative_length, past_key_values_8_keys, past_key_values_8_values, past_key_values_8_cumulative_length, past_key_values_9_keys, past_key_values_9_values, past_key_values_9_cumulative_length, past_key_values_10_keys, past_key_values_10_values, past_key_values_10_cumulative_length, past_key_values_11_keys, past_key_values_11_values, past_key_values_11_cumulative_length, past_key_values_12_keys, past_key_values_12_values, past_key_values_12_cumulative_length, past_key_values_13_keys, past_key_values_13_values, past_key_values_13_cumulative_length, past_key_values_14_keys, past_key_values_14_values, past_key_values_14_cumulative_length, past_key_values_15_keys, past_key_values_15_values, past_key_values_15_cumulative_length):
        return BLOCK.run(self, super().forward, input_ids, attention_mask, position_ids, past_key_values_0_keys, past_key_values_0_values, past_key_values_0_cumulative_length, past_key_values_1_keys, past_key_values_1_values, past_key_values_1_cumulative_length, past_key_values_2_keys, past_key_values_2_values, past_key_values_2_cumulative_length, past_key_values_3_keys, past_key_values_3_values, past_key_values_3_cumulative_length, past_key_values_4_keys, past_key_values_4_values, past_key_values_4_cumulative_length, past_key_values_5_keys, past_key_values_5_values, past_key_values_5_cumulative_length, past_key_values_6_keys, past_key_values_6_values, past_key_values_6_cumulative_length, past_key_values_7_keys, past_key_values_7_values, past_key_values_7_cumulative_length, past_key_values_8_keys, past_key_values_8_values, past_key_values_8_cumulative_length, past_key_values_9_keys, past_key_values_9_values, past_key_values_9_cumulative_length, past_key_values_10_keys, past_key_values_10_values, past_key_values_10_cumulative_length, past_key_values_11_keys, past_key_values_11_values, past_key_values_11_cumulative_length, past_key_values_12_keys, past_key_values_12_values, past_key_values_12_cumulative_length, past_key_values_13_keys, past_key_values_13_values, past_key_values_13_cumulative_length, past_key_values_14_keys, past_key_values_14_values, past_key_values_14_cumulative_length, past_key_values_15_keys, past_key_values_15_values, past_key_values_15_cumulative_length)


def get_inputs():
    """Recorded values. Each entry is a shape, its strides and a dtype."""
    return BLOCK.inputs(
        input_ids=((1, 1), (1, 1), torch.int64),
        attention_mask=((1, 1, 1, 255), (255, 255, 255, 1), torch.bool),
        position_ids=((1, 1), (1, 1), torch.int64),
        past_key_values_0_keys=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_0_values=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_0_cumulative_length=((), (), torch.int64),
        past_key_values_1_keys=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_1_values=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_1_cumulative_length=((), (), torch.int64),
        past_key_values_2_keys=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_2_values=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_2_cumulative_length=((), (), torch.int64),
        past_key_values_3_keys=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_3_values=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_3_cumulative_length=((), (), torch.int64),
        past_key_values_4_keys=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_4_values=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_4_cumulative_length=((), (), torch.int64),
        past_key_values_5_keys=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_5_values=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_5_cumulative_length=((), (), torch.int64),
        past_key_values_6_keys=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_6_values=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_6_cumulative_length=((), (), torch.int64),
        past_key_values_7_keys=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_7_values=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_7_cumulative_length=((), (), torch.int64),
        past_key_values_8_keys=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_8_values=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_8_cumulative_length=((), (), torch.int64),
        past_key_values_9_keys=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_9_values=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_9_cumulative_length=((), (), torch.int64),
        past_key_values_10_keys=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_10_values=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_10_cumulative_length=((), (), torch.int64),
        past_key_values_11_keys=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_11_values=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_11_cumulative_length=((), (), torch.int64),
        past_key_values_12_keys=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_12_values=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_12_cumulative_length=((), (), torch.int64),
        past_key_values_13_keys=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_13_values=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_13_cumulative_length=((), (), torch.int64),
        past_key_values_14_keys=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_14_values=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_14_cumulative_length=((), (), torch.int64),
        past_key_values_15_keys=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_15_values=((1, 8, 255, 64), (130560, 16320, 64, 1), torch.bfloat16),
        past_key_values_15_cumulative_length=((), (), torch.int64),
    )


def get_init_inputs():
    return []
