import kernel
import torch
from problem import Model


class ModelNew(Model):
    def forward(self, x):
        y = torch.empty_like(x)
        weights = [tensor for layer in (self.up, self.down, self.norm) for tensor in (layer.weight, layer.bias)]
        kernel.mlp_norm(x, *weights, y, x.shape[0], x.shape[1], self.up.out_features, self.norm.eps)
        return y
