"""How calls become blocks, in this process."""

import torch
from torch import nn

from kerneltui.workload.worker.groups import group_calls, read_instances
from kerneltui.workload.worker.survey import survey


def grouped(model, run):
    modules = dict(model.eval().named_modules())
    with torch.no_grad():
        calls = survey(modules, run)
    return {group.name: group for group in group_calls(calls, read_instances(modules)[0])}


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Sequential(nn.Linear(4, 4)), nn.Tanh()

    def forward(self, x, mask=None):
        return self.decoder(x)


def test_blocks_nest_as_their_calls_do_and_not_as_their_modules():
    model, x = Translator(), torch.ones(4)
    groups = grouped(model, lambda: (model(model.encoder(x)), model(x, mask=x + 1)))
    assert {name: group.within for name, group in groups.items()} == {
        "sequential": (),
        "linear": ("sequential",),
        "translator": (),
        "translator_2": (),
        "tanh": ("translator", "translator_2"),
    }


class StateCache:
    """A recurrent layer's part of a cache. It has no length, and numbers its states."""

    def __init__(self):
        self.states, self.width = {0: torch.zeros(4)}, torch.tensor(4)


class Cache:
    def __init__(self, layers):
        self.layers = [StateCache() for _ in range(layers)]


class Recurrent(nn.Module):
    def __init__(self, layer_idx):
        super().__init__()
        self.layer_idx = layer_idx

    def forward(self, x, memory):
        return memory.layers[self.layer_idx].states[0].add_(x).tanh()


def test_recurrent_layers_decode_and_get_all_of_their_own_entry():
    layers, cache = nn.ModuleList(map(Recurrent, range(3))), Cache(3)
    groups = grouped(layers, lambda: [layer(torch.ones(4), cache) for _ in range(3) for layer in layers])
    assert {name: len(group.calls) for name, group in groups.items()} == {"recurrent_prefill": 3, "recurrent_decode": 6}
    paths = [one.path for one in groups["recurrent_decode"].form.inputs]
    assert paths == ["x", "memory.layers.states.0", "memory.layers.width"]
