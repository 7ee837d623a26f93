import kernel
import torch
from problem import Model


class ModelNew(Model):
    def forward(self, q, k, v):
        batch, heads, length, dim = q.shape
        out = torch.empty_like(q)
        kernel.attention(q, k, v, out, batch * heads, length, dim)
        return out
