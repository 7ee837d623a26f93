import torch
import kernel
from problem import Model

ZERO = 363  # the index of an appended zero weight

# The two (channel, row) pairs that each plane interleaves.
PLANES = [
    ((0, 0), (0, 1)),
    ((1, 0), (1, 1)),
    ((2, 0), (2, 1)),
    ((0, 2), (1, 2)),
    ((0, 3), (1, 3)),
    ((2, 2), (2, 3)),
]


def tap(c, kh, kw):
    return c * 121 + kh * 11 + kw if 0 <= kh < 11 and 0 <= kw < 11 else ZERO


def k_order():
    order = []
    for group in range(8):
        dy, pair = divmod(group, 3)
        for dx in range(3):
            for half in range(2):
                for e in range(8):
                    c, r = PLANES[2 * pair + half][(e >> 1) & 1]
                    order.append(tap(c, 4 * dy + r, 4 * dx + 2 * (e >> 2) + (e & 1)))
    order += [tap(2, 10, k - 2) for k in range(16)]
    return order


class ModelNew(Model):
    packed = None
    affine = None

    def repack(self):
        w = self.conv.weight.detach().float().reshape(96, 363)
        # A power-of-two scale for each channel keeps the weights within FP16's range.
        top = w.abs().amax(dim=1).clamp_min(1e-30)
        scale = torch.exp2(torch.ceil(torch.log2(top)))
        padded = torch.zeros(96, 364, dtype=torch.float32, device=w.device)
        padded[:, :363] = w / scale.view(96, 1)
        t = padded[:, torch.tensor(k_order(), device=w.device)].contiguous()
        # (warp, row half, g, step, k half, t, e) -> (warp, step, g, t, k half, row half, e)
        t = t.view(6, 2, 8, 25, 2, 4, 2).permute(0, 3, 2, 5, 4, 1, 6).contiguous()
        self.packed = t.half().contiguous()
        self.affine = torch.stack([scale, self.conv.bias.detach().float()], dim=1).contiguous()

    def forward(self, x):
        if self.packed is None:
            self.repack()
        y = torch.empty((100, 96, 27, 27), dtype=torch.float32, device=x.device)
        kernel.conv_pool(x.contiguous(), self.packed, self.affine, y)
        return y
