import torch
import kernel
from problem import Model

# Mask bits (16 bytes a thread) and a count of key blocks, for up to four tiles of 64 queries a sample.
SCRATCH_WORDS = 256 * 4 * (128 * 4 + 1)


class ModelNew(Model):
    def forward(self, hidden_states, attention_mask):
        x = hidden_states.contiguous()
        length = x.shape[1]
        parts = self._modules
        attention = parts["attention"]._modules
        heads = attention["self"]._modules
        mix = attention["output"]._modules
        last = parts["output"]._modules
        q, k, v = heads["query"], heads["key"], heads["value"]
        dense, norm1 = mix["dense"], mix["LayerNorm"]
        up = parts["intermediate"]._modules["dense"]
        down, norm2 = last["dense"], last["LayerNorm"]
        out = torch.empty_like(x)
        scratch = torch.empty(SCRATCH_WORDS, dtype=torch.int32, device=x.device) if length > 64 else None
        kernel.bert_layer(
            x, attention_mask.contiguous(),
            q.weight, q.bias, k.weight, k.bias, v.weight, v.bias,
            dense.weight, dense.bias, norm1.weight, norm1.bias,
            up.weight, up.bias, down.weight, down.bias, norm2.weight, norm2.bias,
            out, scratch, length,
        )
        return out
