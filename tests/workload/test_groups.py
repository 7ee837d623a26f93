"""How calls become blocks, in this process."""

import pytest
import torch
from torch import nn

from kerneltui.runtime.block.describe import UndescribableError
from kerneltui.runtime.block.structure import at_any_rate, difference, structure_of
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


class DropPath(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def forward(self, x):
        return x if not self.rate or not self.training else x * torch.rand(()).gt(self.rate)


class ScalingDropout(DropPath):
    def forward(self, x):
        return x * (1 - self.rate)


def stack(drop, *rates):
    return nn.ModuleList(nn.Sequential(nn.LeakyReLU(0.5), drop(rate)) for rate in rates)


@pytest.mark.parametrize(("drop", "counts"), [(DropPath, [1, 3]), (ScalingDropout, [1, 1, 1, 1])])
def test_layers_are_alike_whatever_the_rates_of_their_idle_dropouts(drop, counts):
    layers = stack(drop, 0.0, 0.1, 0.2, 0.3)
    groups = grouped(layers, lambda: [layer(torch.ones(4)) for layer in layers])
    assert [len(group.paths) for name, group in groups.items() if name.startswith("sequential")] == counts


def test_a_patch_passes_over_those_rates_and_no_other_number():
    layers = stack(DropPath, 0.1, 0.2, 0.3)
    group = grouped(layers, lambda: [layer(torch.ones(4)) for layer in layers])["sequential"]
    layers[2][0].negative_slope = 0.25
    first, second, third = (structure_of(layer)[0].template for layer in layers)
    assert difference(first, second).startswith("1.rate differs")
    assert difference(at_any_rate(first, group.idle), second) == ""
    assert difference(at_any_rate(first, group.idle), third).startswith("0.negative_slope differs")


def test_a_refusal_says_what_to_change():
    def note_attention(*_):
        return None

    (hooked := nn.Sequential(nn.Tanh()))[0].register_forward_hook(note_attention)
    with pytest.raises(UndescribableError, match="0 has a hook, note_attention"):
        structure_of(hooked)
    with pytest.raises(UndescribableError, match=r"0 has a parametrization.*remove_parametrizations"):
        structure_of(nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_that_packs_its_batch_is_told_how_not_to():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 2)
    groups = grouped(model, lambda: model(torch.ones(1, 3, 4), src_key_padding_mask=torch.arange(3)[None] > 1))
    assert "enable_nested_tensor=False" in groups["transformer_encoder_layer"].reason


def test_a_block_that_a_patch_would_pass_by_is_marked():
    def reasons(model):
        modules = dict(model.named_modules())
        groups = group_calls(survey(modules, run), read_instances(modules)[0])
        return {group.name: group.unpatchable for group in groups}

    def run():
        model(torch.ones(2, 4)).sum().backward()

    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Dropout(0.0), nn.BatchNorm1d(4).eval())
    found = reasons(model)
    assert found["linear"] == ""
    assert "with 2 in eval mode" in found["sequential_training"]
    model = nn.Sequential(nn.Sequential(*model[:2]), nn.Linear(4, 4))
    assert "training mode with no backward pass" in reasons(model)["sequential"]
    model[0].eval()
    assert reasons(model)["sequential"] == ""
    model[0][0].mask = torch.ones(4)
    assert reasons(model)["sequential"].startswith("0.mask is neither a parameter nor a buffer")
