import torch
import kernel
from problem import Model


def swizzle(m):
    """Rows of 64 halves in the 128-byte swizzle, as 8 flat images."""
    m = m.reshape(-1, 8, 8, 8)
    i = torch.arange(8, device=m.device)
    return m[:, i[:, None], i[:, None] ^ i[None, :]].reshape(8, -1)


def as_bytes(t):
    return t.detach().contiguous().view(-1).view(torch.uint8)


class ModelNew(Model):
    packed = None

    def pack(self):
        w1, w2 = self.up.weight.detach(), self.down.weight.detach()
        # Fragment order -> feature, so that a thread owns 8 consecutive features.
        perm = torch.arange(128, device=w1.device).view(4, 4, 4, 2).permute(0, 2, 1, 3).reshape(-1)
        w1 = swizzle(w1[:, perm].reshape(8, 64, 2, 64).permute(0, 2, 1, 3).contiguous())
        w2 = swizzle(w2[perm].reshape(128, 8, 64).permute(1, 0, 2).contiguous())
        b1 = self.up.bias.detach().reshape(8, 8, 4, 2).permute(0, 2, 1, 3)
        parts = [torch.cat([w1, w2], dim=1), b1, self.down.bias.float(), self.norm.weight, self.norm.bias]
        self.packed = torch.cat([as_bytes(p) for p in parts])

    def forward(self, x):
        if self.packed is None:
            self.pack()
        x = x.contiguous()
        y = torch.empty_like(x)
        kernel.mlp_norm(x, self.packed, y, float(self.norm.eps))
        return y
