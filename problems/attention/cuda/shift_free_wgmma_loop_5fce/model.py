import torch
import kernel
from problem import Model


class ModelNew(Model):
    def forward(self, q, k, v):
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        out = torch.empty_like(q)
        flags = torch.empty(4096 * 2, dtype=torch.float32, device=q.device)  # one byte for every 16 rows
        part_o = torch.empty(16 * 512 * 128, dtype=torch.float32, device=q.device)
        part_l = torch.empty(16 * 512, dtype=torch.float32, device=q.device)
        kernel.attention(q, k, v, out, flags, part_o, part_l)
        return out
