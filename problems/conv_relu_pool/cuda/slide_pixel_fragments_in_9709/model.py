import torch
import kernel
from problem import Model


class ModelNew(Model):
    packed = None
    packed_bias = None

    def pack(self):
        w = self.conv.weight.detach().float()
        # A power of two keeps both the weights and the pooled sums within FP16's range.
        flat = w.reshape(96, -1).double()
        bound = torch.maximum(flat.abs().sum(1).max() / 32, (flat * flat).sum(1).max().sqrt() / 4)
        scale = torch.exp2(torch.ceil(torch.log2(bound.clamp_min(1e-30)))).float()
        lines = torch.zeros(96, 33, 16, dtype=torch.float32, device=w.device)
        lines[:, :, :11] = (w / scale).permute(0, 2, 1, 3).reshape(96, 33, 11)  # line = 3 * ky + c
        # Step 3j + dx, k = 8h + 2t + e: line 4j + t, kx = 4dx + 2h + e.
        main = lines[:, :32, :12].reshape(96, 8, 4, 3, 2, 2)  # n, j, t, dx, h, e
        main = main.permute(1, 3, 0, 4, 2, 5).reshape(24, 96, 2, 8)
        # Last step: line 32, kx = 4t + 2h + e.
        last = lines[:, 32, :].reshape(96, 4, 2, 2).permute(0, 2, 1, 3).reshape(1, 96, 2, 8)
        steps = torch.cat([main, last], 0).reshape(25, 12, 8, 2, 8)
        self.packed = steps.permute(0, 1, 3, 2, 4).contiguous().half()
        bias = torch.zeros(128, dtype=torch.float32, device=w.device)
        bias[:96] = self.conv.bias.detach().float()
        bias[96] = scale
        self.packed_bias = bias

    def forward(self, x):
        if self.packed is None:
            self.pack()
        y = torch.empty((100, 96, 27, 27), dtype=torch.float32, device=x.device)
        kernel.conv_pool(x.contiguous(), self.packed, self.packed_bias, y)
        return y
