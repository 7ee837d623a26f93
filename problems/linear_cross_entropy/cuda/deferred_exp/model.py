import torch
import kernel
from problem import Model

TOKENS, WIDTH, VOCABULARY = 4096, 2048, 128256
SCRATCH_WORDS = 32 + (2 + VOCABULARY // 256) * TOKENS  # struct Scratch
STATS_WORDS = 3 * TOKENS + VOCABULARY + 4  # struct Stats


class LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, labels):
        device = hidden.device
        e = torch.empty((VOCABULARY // 64, TOKENS, 64), dtype=torch.bfloat16, device=device)
        scaled = torch.empty_like(hidden)
        scratch = torch.empty(SCRATCH_WORDS, dtype=torch.int32, device=device)
        stats = torch.empty(STATS_WORDS, dtype=torch.int32, device=device)
        loss = torch.empty((), dtype=torch.float32, device=device)
        kernel.loss_forward(hidden, weight, labels, e, scaled, scratch, stats, loss)
        ctx.save_for_backward(hidden, weight, labels, e, scaled, stats)
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dloss):
        hidden, weight, labels, e, scaled, stats = ctx.saved_tensors
        device = hidden.device
        dhidden = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        dweight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        label_sums = None if dweight is None else torch.empty((TOKENS, WIDTH), dtype=torch.float32, device=device)
        counter = torch.empty(4, dtype=torch.int32, device=device)
        kernel.loss_backward(
            dloss.contiguous(), hidden, weight, labels, e, scaled, stats, label_sums, counter, dhidden, dweight
        )
        return dhidden, dweight, None


class ModelNew(Model):
    def forward(self, hidden, labels):
        weight = self.head.weight
        assert hidden.shape == (TOKENS, WIDTH) and weight.shape == (VOCABULARY, WIDTH)
        return LinearCrossEntropy.apply(hidden.contiguous(), weight.contiguous(), labels.contiguous())
