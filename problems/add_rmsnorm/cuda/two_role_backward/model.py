import torch
import kernel
from problem import Model


class AddRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, weight):
        x = x.contiguous()
        rows = x.numel() // 4096
        y, h = torch.empty_like(x), torch.empty_like(x)
        rstd = torch.empty(rows, dtype=torch.float32, device=x.device)
        kernel.norm_forward(x, residual.contiguous(), weight, y, h, rstd, rows)
        ctx.save_for_backward(h, weight, rstd)
        return y, h

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy, dh):
        h, weight, rstd = ctx.saved_tensors
        rows = rstd.numel()
        dx, dw = torch.empty_like(h), torch.empty_like(weight)
        partial = torch.empty((132, 4096), dtype=torch.float32, device=h.device) if rows > kernel.SPLIT else None
        kernel.norm_backward(dy.contiguous(), dh.contiguous(), h, weight, rstd, dx, dw, partial, rows)
        return dx, dx, dw


class ModelNew(Model):
    def forward(self, x, residual):
        return AddRMSNorm.apply(x, residual, self.norm.weight)
