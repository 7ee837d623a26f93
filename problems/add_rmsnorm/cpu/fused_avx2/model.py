import torch
import kernel
from problem import Model

TILE = 4096  # as in kernel.cpp


class AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, weight):
        x = x.contiguous()
        y = torch.empty_like(x)
        hidden = torch.empty_like(x)
        kernel.add_norm_forward(x, residual.contiguous(), weight, y, hidden, x.numel(), weight.numel())
        ctx.save_for_backward(hidden, weight)
        return y, hidden

    @staticmethod
    def backward(ctx, dy, dhidden):
        if torch.is_grad_enabled():  # only create_graph needs the wrapper
            return backward_once(ctx, dy, dhidden)
        hidden, weight = ctx.saved_tensors
        n = weight.numel()
        dx = torch.empty_like(hidden)
        dweight = torch.empty_like(weight)
        scratch = torch.empty(2 * n + 32, dtype=torch.float32) if n > TILE else None
        kernel.add_norm_backward(
            dy.contiguous(), dhidden.contiguous(), hidden, weight, dx, dweight, scratch, hidden.numel(), n
        )
        return dx, dx, dweight


backward_once = torch.autograd.function.once_differentiable(AddNorm.backward)
# The base class's apply, without the Python layer that serves functorch.
add_norm = super(torch.autograd.Function, AddNorm).apply


class ModelNew(Model):
    def forward(self, x, residual):
        return add_norm(x, residual, self._modules["norm"]._parameters["weight"])
