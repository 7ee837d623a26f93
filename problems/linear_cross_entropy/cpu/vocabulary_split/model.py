import torch
import kernel
from problem import Model


class HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, labels):
        tokens = labels.numel()
        vocabulary, width = weight.shape
        tp, kp, vp = (tokens + 15) & -16, (width + 15) & -16, (vocabulary + 5) // 6 * 6
        block = int(kernel.BLOCK)
        saved = torch.empty(tp * (vp + 5) + 2 * (tp + block) * kp, dtype=torch.float32)
        loss = torch.empty((), dtype=torch.float32)
        kernel.head_forward(hidden, weight, labels, saved, loss, tokens, width, vocabulary)
        ctx.save_for_backward(hidden, weight, labels, saved)
        ctx.sizes = tokens, width, vocabulary, 2 * ((2 * tp + block) * kp + block * (tp + 16))
        return loss

    @staticmethod
    def backward(ctx, grad):
        if torch.is_grad_enabled():  # only create_graph needs the wrapper
            return backward_once(ctx, grad)
        hidden, weight, labels, saved = ctx.saved_tensors
        tokens, width, vocabulary, floats = ctx.sizes
        dhidden = torch.empty_like(hidden)
        dweight = torch.empty_like(weight)
        scratch = torch.empty(floats, dtype=torch.float32)
        kernel.head_backward(
            grad.contiguous(), hidden, weight, labels, saved, scratch, dhidden, dweight, tokens, width, vocabulary
        )
        return dhidden, dweight, None


backward_once = torch.autograd.function.once_differentiable(HeadLoss.backward)
# The base class's apply, without the Python layer that serves functorch.
head_loss = super(torch.autograd.Function, HeadLoss).apply


class ModelNew(Model):
    def forward(self, hidden, labels):
        return head_loss(hidden.contiguous(), self._modules["head"]._parameters["weight"], labels.contiguous())
