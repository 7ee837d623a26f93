import torch
import kernel
from problem import Model


def swizzle(t):
    """[8 chunks, 128 rows, 64 halves] -> the same with 16-byte piece c of row r at c ^ (r % 8)."""
    t = t.contiguous().view(8, 128, 8, 8)
    r = torch.arange(128, device=t.device).view(128, 1)
    c = torch.arange(8, device=t.device).view(1, 8)
    index = (c ^ (r % 8)).view(1, 128, 8, 1).expand(8, 128, 8, 8)
    return torch.gather(t, 2, index).reshape(8, 8192)


def as_bytes(t):
    return t.contiguous().view(-1).view(torch.uint8)


class ModelNew(Model):
    packed = None

    def repack(self):
        # W1: [chunk, half of K, hidden unit, 64]
        w1 = self.up.weight.detach().reshape(8, 64, 2, 64).permute(0, 2, 1, 3).reshape(8, 128, 64)
        # W2: feature 32g + 8q + 2j + e goes to row 32g + 8j + 2q + e; then [chunk, row, 64]
        w2 = self.down.weight.detach().reshape(4, 4, 4, 2, 512).permute(0, 2, 1, 3, 4).reshape(128, 8, 64)
        w2 = w2.permute(1, 0, 2)
        weights = torch.cat([swizzle(w1), swizzle(w2)], dim=1)
        # b1: [chunk, quad lane, column group, pair]
        b1 = self.up.bias.detach().reshape(8, 8, 4, 2).permute(0, 2, 1, 3)
        rest = torch.cat([self.down.bias.detach(), self.norm.weight.detach(), self.norm.bias.detach()]).float()
        self.packed = torch.cat([as_bytes(weights), as_bytes(b1), as_bytes(rest)])

    def forward(self, x):
        if self.packed is None:
            self.repack()
        x = x.contiguous()
        out = torch.empty_like(x)
        kernel.mlp_norm(x, self.packed, out)
        return out
