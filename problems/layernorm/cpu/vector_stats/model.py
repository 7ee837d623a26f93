import kernel
import torch
from problem import Model


class ModelNew(Model):
    def forward(self, x):
        y = torch.empty_like(x)
        kernel.layernorm(x, self.norm.weight, self.norm.bias, y, x.shape[0], self.norm.weight.numel(), self.norm.eps)
        return y
