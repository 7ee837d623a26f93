import torch
import kernel
from problem import Model


class ModelNew(Model):
    exchange = None

    def forward(self, x):
        if self.exchange is None:
            # Two rows of 128 words with the phase tag 3, which is also the tag that every launch leaves behind.
            self.exchange = torch.full((2 * 128 * 2,), 3, dtype=torch.int32, device=x.device)
        x = x.contiguous()
        y = torch.empty_like(x)
        kernel.layernorm(x, self.norm.weight.detach(), self.norm.bias.detach(), y, self.exchange, float(self.norm.eps))
        return y
