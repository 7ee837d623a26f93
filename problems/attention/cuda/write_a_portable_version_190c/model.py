import torch
import kernel
from problem import Model


class ModelNew(Model):
    def forward(self, q, k, v):
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        out = torch.empty_like(q)
        kernel.attention(q, k, v, out)
        return out
