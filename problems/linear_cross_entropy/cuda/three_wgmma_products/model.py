import torch
import kernel
from problem import Model

TOKENS, WIDTH, VOCABULARY = 4096, 2048, 128256


class LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, labels):
        device = hidden.device
        e = torch.empty((VOCABULARY // 64, TOKENS, 64), dtype=torch.bfloat16, device=device)
        scratch = torch.empty(5 * TOKENS + 32, dtype=torch.int32, device=device)
        links = torch.empty(VOCABULARY + TOKENS, dtype=torch.int32, device=device)
        inverse = torch.empty(2 * TOKENS + 1, dtype=torch.float32, device=device)
        loss = torch.empty((), dtype=torch.float32, device=device)
        kernel.loss_forward(hidden, weight, labels, e, scratch, links, inverse, loss)
        ctx.save_for_backward(hidden, weight, e, inverse, labels, links)
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dloss):
        hidden, weight, e, inverse, labels, links = ctx.saved_tensors
        dhidden = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        dweight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        scaled = torch.empty_like(hidden)
        counter = torch.empty(4, dtype=torch.int32, device=hidden.device)
        exact = None if dweight is None else torch.empty((TOKENS, WIDTH), dtype=torch.float32, device=hidden.device)
        kernel.loss_backward(
            dloss.contiguous(), hidden, weight, e, inverse, labels, links, scaled, exact, counter, dhidden, dweight
        )
        return dhidden, dweight, None


class ModelNew(Model):
    def forward(self, hidden, labels):
        weight = self.head.weight
        assert hidden.shape == (TOKENS, WIDTH) and weight.shape == (VOCABULARY, WIDTH)
        return LinearCrossEntropy.apply(hidden.contiguous(), weight.contiguous(), labels.contiguous())
