import torch
import kernel
from problem import Model


def swizzle(t):
    """[4 chunks, 2 halves of K, 128 rows, 64 halves] -> the same with 16-byte piece c of row r at c ^ (r % 8)."""
    t = t.contiguous().view(8, 128, 8, 8)
    r = torch.arange(128, device=t.device).view(128, 1)
    c = torch.arange(8, device=t.device).view(1, 8)
    index = (c ^ (r % 8)).view(1, 128, 8, 1).expand(8, 128, 8, 8)
    return torch.gather(t, 2, index).reshape(4, 16384)


def as_bytes(t):
    return t.contiguous().view(-1).view(torch.uint8)


class ModelNew(Model):
    packed = None

    def repack(self):
        # Centering over the output features makes every row's mean zero.
        w2 = self.down.weight.detach().float()
        w2 = (w2 - w2.mean(dim=0, keepdim=True)).half()
        b2 = self.down.bias.detach().float()
        b2 = b2 - b2.mean()
        # W1: [chunk, half of K, hidden unit, 64]
        w1 = self.up.weight.detach().reshape(4, 128, 2, 64).permute(0, 2, 1, 3)
        # W2: feature 32g + 8q + 2j + e goes to row 32g + 8j + 2q + e; then [chunk, half of K, row, 64]
        w2 = w2.reshape(4, 4, 4, 2, 512).permute(0, 2, 1, 3, 4).reshape(128, 4, 2, 64)
        w2 = w2.permute(1, 2, 0, 3)
        weights = torch.cat([swizzle(w1), swizzle(w2)], dim=1)
        # b1: [chunk, 32 columns, quad lane, 8 columns, pair]
        b1 = self.up.bias.detach().reshape(4, 4, 4, 4, 2).permute(0, 1, 3, 2, 4)
        parts = [weights, b1, b2, self.norm.weight.detach(), self.norm.bias.detach()]
        self.packed = torch.cat([as_bytes(t) for t in parts])

    def forward(self, x):
        if self.packed is None:
            self.repack()
        x = x.contiguous()
        out = torch.empty_like(x)
        kernel.mlp_norm(x, self.packed, out)
        return out
