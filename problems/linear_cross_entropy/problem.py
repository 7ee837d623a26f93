"""A language model's BF16 head and its loss: linear, then cross-entropy. Search it with --backward."""

import torch
from torch import nn

tokens = 4096
width = 2048
vocabulary = 128256

CPU_SIZES = {"tokens": 64, "width": 128, "vocabulary": 1000}


class Model(nn.Module):
    def __init__(self, width, vocabulary):
        super().__init__()
        self.head = nn.Linear(width, vocabulary, bias=False, dtype=torch.bfloat16)

    def forward(self, hidden, labels):
        return nn.functional.cross_entropy(self.head(hidden).float(), labels)


def get_inputs():
    return [torch.randn(tokens, width, dtype=torch.bfloat16), torch.randint(vocabulary, (tokens,))]


def get_init_inputs():
    return [width, vocabulary]
