import torch
import kernel
from problem import Model


def as_bytes(t):
    return t.contiguous().view(-1).view(torch.uint8)


class ModelNew(Model):
    packed = None

    def repack(self):
        # Each 512 bytes are one ldmatrix.x4: [column tile, half of K, column, 8 halves].
        # W1: [group of 16 hidden units, k-step, fragment]
        w1 = self.up.weight.detach().reshape(32, 2, 8, 8, 2, 8).permute(0, 3, 1, 4, 2, 5).reshape(32, 2048)
        # W2: feature 32g + 8q + 2j + e goes to row 32g + 8j + 2q + e; then [group, 16 rows, fragment]
        w2 = self.down.weight.detach().reshape(4, 4, 4, 2, 512).permute(0, 2, 1, 3, 4).reshape(8, 2, 8, 32, 2, 8)
        w2 = w2.permute(3, 0, 1, 4, 2, 5).reshape(32, 2048)
        weights = torch.cat([w1, w2], dim=1)
        # b1: [chunk, quad lane, column tile, pair]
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
