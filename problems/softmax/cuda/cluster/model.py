import kernel
import torch
from problem import Model


class ModelNew(Model):
    def forward(self, x):
        y = torch.empty_like(x)
        kernel.softmax(x, y, x.shape[0], x.shape[1])
        return y
