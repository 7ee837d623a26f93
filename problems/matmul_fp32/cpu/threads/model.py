import kernel
from problem import Model


class ModelNew(Model):
    def forward(self, a, b):
        (m, k), n = a.shape, b.shape[1]
        c = a.new_empty(m, n)
        kernel.matmul(a, b, c, m, k, n)
        return c
