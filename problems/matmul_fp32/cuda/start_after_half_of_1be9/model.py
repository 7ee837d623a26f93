import torch
import kernel
from problem import Model

DIM = 4096
# Packed operands (4 bytes a value), one inverse scale for each line, and 128 synchronization words.
SCRATCH_BYTES = 2 * DIM * DIM * 4 + 2 * DIM * 4 + 512


class ModelNew(Model):
    def forward(self, a, b):
        a = a.contiguous()
        b = b.contiguous()
        c = torch.empty((DIM, DIM), dtype=torch.float32, device=a.device)
        scratch = torch.empty(SCRATCH_BYTES, dtype=torch.uint8, device=a.device)
        kernel.matmul_split(a, b, c, scratch)
        return c
