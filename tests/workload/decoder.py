"""What makes real workloads hard to cut up: a cache, keywords, output objects, strides and changing sizes."""

import logging
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy
import torch
from torch import nn

MARK = 0.7310586  # in the user's data


class Entry:
    def __init__(self):
        self.keys, self.count = None, 0


class Cache:
    def __init__(self, layers):
        self.layers = [Entry() for _ in range(layers)]

    def get_seq_length(self):
        return self.layers[-1].count


@dataclass
class Output:
    states: torch.Tensor
    note: str = "done"


class Layer(nn.Module):
    def __init__(self, layer_idx):
        super().__init__()
        self.layer_idx = layer_idx
        self.weight = nn.Parameter(torch.randn(4, 4))

    def forward(self, x, *, cache, gain=1.0, bias=None):
        entry, keys = cache.layers[self.layer_idx], x @ self.weight
        entry.keys = keys if entry.keys is None else torch.cat([entry.keys, keys])
        entry.count, entry.dtype = entry.count + len(x), keys.dtype  # which is another in float64
        return Output(torch.tanh(gain * x + bias + entry.keys.sum(0) / entry.count))


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x)


class Private(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = lambda x: x.relu()

    def forward(self, x):
        return self.act(x)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(1, 4))

    def forward(self, x):
        return x.cos() + self.last.copy_(x)


class ByDepth(nn.Module):
    def __init__(self, layer_idx):
        super().__init__()
        self.layer_idx = layer_idx

    def forward(self, x):
        return x.sin() / (self.layer_idx + 1)


class Configured(nn.Module):
    def __init__(self):
        super().__init__()
        self.settings = SimpleNamespace(out=Path("private"), power=numpy.int64(3))
        self.log = logging.getLogger("work")

    def forward(self, x):
        return x.sin() ** self.settings.power


class Logs(Configured):
    def forward(self, x):
        self.log.debug("called")
        return x.sin()


class Packs(nn.Module):
    def forward(self, x, lengths):
        return nn.utils.rnn.pad_packed_sequence(nn.utils.rnn.pack_padded_sequence(x.T, lengths), total_length=4)[
            0
        ].cos()


class Splits(nn.Module):
    def forward(self, x, lengths):
        return torch.cat([part.cumsum(1) for part in x.split(lengths.tolist(), 1)], 1)


def get_model():
    torch.manual_seed(0)
    layers = nn.ModuleList(map(Layer, range(3)))
    others = Noisy(), Private(), ByDepth(0), ByDepth(1), Remembers(), Configured(), Logs(), Packs(), Splits()
    return nn.ModuleList([layers, *others]).eval()


def step(layers, x, cache):
    bias = torch.full((1, 4), MARK).expand(len(x), 4)
    for layer in layers:
        x = layer(x, cache=cache, gain=0.5, bias=bias).states
    return x


@torch.no_grad()
def run(model):
    cache = Cache(3)
    x = step(model[0], torch.randn(4, 5).T, cache)
    for _ in range(3):
        x = step(model[0], x[-1:].contiguous(), cache)
    return [part(x) for part in model[1:-2]], model[-2](x, torch.tensor([3])), model[-1](x, torch.tensor([1, 3]))
