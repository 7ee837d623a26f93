import torch
import kernel
from problem import Model


class ModelNew(Model):
    def forward(self, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        kernel.mlp_norm(x, self.up.weight, self.up.bias, self.down.weight, self.down.bias,
                        self.norm.weight, self.norm.bias, y, float(self.norm.eps))
        return y
