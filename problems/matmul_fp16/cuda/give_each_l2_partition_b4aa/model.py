import torch
import kernel
from problem import Model

# The probed lines, the latencies of up to 256 SMs, and each cluster's SM.
PROBE_WORDS = 128 * 1056 + 256 * 128 + 64


class ModelNew(Model):
    tickets = None

    def forward(self, a, b):
        if self.tickets is None:
            scratch = torch.zeros(PROBE_WORDS, dtype=torch.int32, device=a.device)
            kernel.find_sides(scratch)
            # Two 16-bit counts in one word, which the last cluster of every call resets.
            self.tickets = torch.zeros(32, dtype=torch.int32, device=a.device)
        c = torch.empty((4096, 4096), dtype=torch.float16, device=a.device)
        kernel.matmul(a.contiguous(), b.contiguous(), c, self.tickets)
        return c
