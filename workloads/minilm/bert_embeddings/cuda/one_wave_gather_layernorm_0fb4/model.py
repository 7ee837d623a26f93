import torch
import kernel
from problem import Model


class ModelNew(Model):
    def forward(self, input_ids):
        batch, length = input_ids.shape
        words = self.word_embeddings.weight
        out = torch.empty((batch, length, words.shape[1]), dtype=words.dtype, device=input_ids.device)
        kernel.bert_embeddings(
            input_ids.contiguous(), self.position_ids, self.token_type_ids, words,
            self.position_embeddings.weight, self.token_type_embeddings.weight,
            self.LayerNorm.weight, self.LayerNorm.bias, out, length, float(self.LayerNorm.eps))
        return out
