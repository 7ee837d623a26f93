import torch
import kernel
from problem import Model


class ModelNew(Model):
    def forward(self, query, key, value, key_cache, value_cache):
        b, kv, t, d = key_cache.shape
        out = torch.empty_like(query)
        scratch = torch.empty(8 * (d + t + 32), dtype=torch.float32) if d + t > 480 else None
        kernel.decode(query, key, value, key_cache, value_cache, out, scratch, b * kv, query.shape[1] // kv, t, d)
        return out
