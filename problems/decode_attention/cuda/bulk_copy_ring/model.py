import torch
import kernel
from problem import Model


class ModelNew(Model):
    def forward(self, query, key, value, key_cache, value_cache):
        out = torch.empty_like(query)
        batch, kv_heads, length, _ = key_cache.shape
        kernel.decode_attention(query, key, value, key_cache, value_cache, out, batch * kv_heads, length)
        return out
