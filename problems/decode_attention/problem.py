"""One BF16 decoding step of grouped-query attention. The new key and value go into the cache's last place."""

import torch
from torch import nn

batch = 8
heads = 32
kv_heads = 8
head_dim = 128
tokens = 32768  # in the cache, the new one included

RANGES = {"tokens": (1, 32768)}
CPU_SIZES = {"batch": 2, "tokens": 128}


class Model(nn.Module):
    def forward(self, query, key, value, key_cache, value_cache):
        key_cache[:, :, -1:] = key
        value_cache[:, :, -1:] = value
        return nn.functional.scaled_dot_product_attention(query, key_cache, value_cache, enable_gqa=True)


def get_inputs():
    new, cached = (batch, kv_heads, 1, head_dim), (batch, kv_heads, tokens, head_dim)
    shapes = [(batch, heads, 1, head_dim), new, new, cached, cached]
    return [torch.randn(shape, dtype=torch.bfloat16) for shape in shapes]


def get_init_inputs():
    return []
