import asyncio
import copy
import json
import runpy
import shutil
import stat
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

from kerneltui import paths
from kerneltui.cli.profile import fitted_table
from kerneltui.problem.source import load_problem
from kerneltui.records.errors import InputError
from kerneltui.workload.profile import profile
from kerneltui.workload.source import load_workload, shipped_workloads
from kerneltui.workload.worker.survey import survey
from tests.workload import decoder


def kerneltui(*arguments):
    done = subprocess.run([sys.executable, "-m", "kerneltui", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def profiled(source, folder):
    (folder / "work.py").write_text(source)
    found = asyncio.run(profile(load_workload(str(folder / "work.py")), folder / "out", "cpu"))
    return {block.name: block for block in found.blocks}


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    out = tmp_path_factory.mktemp("profile")
    found = json.loads(kerneltui("profile", decoder.__file__, "--json", "--target", "cpu", "--out", out))
    assert found["total_ms"] > 0
    return {block["name"]: block for block in found["blocks"]}


@pytest.fixture
def load(monkeypatch):
    def run(path):
        monkeypatch.syspath_prepend(Path(path).parent)
        return runpy.run_path(str(path))

    yield run
    for name in [name for name in sys.modules if name.startswith("block_") or name == "decoder"]:
        del sys.modules[name]


def test_a_profile_groups_calls_and_writes_problems_that_a_patch_can_use(blocks, load, tmp_path):
    """One test, so that one process makes the profile."""
    decode = blocks["layer_decode"]
    assert (decode["class"], decode["phase"], decode["calls"]) == ("Layer", "decode", 9)
    assert decode["modules"] == ["0.0", "0.1", "0.2"]
    assert decode["within"] == []
    shares = [block["share"] for block in blocks.values()]
    assert shares == sorted(shares, reverse=True)
    assert 0 < sum(shares) <= 1

    reasons = {name: block["reason"] for name, block in blocks.items() if not block["problem"]}
    assert reasons.keys() == {"noisy", "private", "by_depth", "remembers", "logs"}
    assert reasons["logs"].endswith("cannot hold: log, a Logger; settings.out, a PosixPath")
    assert "other values than the recorded ones" in blocks["splits"]["unpatchable"]
    assert "forward changes last" in reasons["remembers"]
    assert "random numbers" in reasons["noisy"]
    assert reasons["private"].startswith("act is")
    assert "does not give what 4 gave" in reasons["by_depth"]

    folder, loaded = Path(decode["problem"]).parent, load_problem(decode["problem"]).problem
    assert loaded.ranges == {"cache_keys_dim0": (5, 7)}
    assert loaded.needs == ("recorded.pt", "weights.pt")
    assert {stat.S_IMODE((folder / name).stat().st_mode) for name in loaded.needs} == {0o600}
    assert "class Layer" in loaded.context
    assert "| mm | [1, 4] [4, 4] | 1 |" in loaded.context
    assert str(decoder.MARK)[:6] not in loaded.source + loaded.context + loaded.files["block_layer_decode.py"]
    assert str(folder.parent) not in repr(loaded)
    assert not list(folder.parent.glob(".recording*"))
    bare = shutil.copytree(folder, folder.parent.with_name("bare"), ignore=shutil.ignore_patterns("recorded.pt"))
    with pytest.raises(InputError, match=r"lacks its recorded tensors in recorded\.pt"):
        load_problem(str(bare))

    prefill = load(blocks["layer_prefill"]["problem"])
    x, bias = prefill["get_inputs"]()
    assert (x.stride(), bias.stride()) == ((1, 5), (0, 1))
    assert torch.equal(bias, torch.full((5, 4), decoder.MARK))
    layers = decoder.get_model()[0].requires_grad_(False)
    drawn = {prefill["Model"]().weight.sum().item() for _ in range(60)}
    assert drawn == {layer.weight.sum().item() for layer in layers}

    bare = shutil.copytree(folder, tmp_path / "bare", ignore=(without_tensors := shutil.ignore_patterns("*.pt")))
    problem = load(bare / "problem.py")
    block, model = problem["BLOCK"], problem["Model"]()
    assert len(model(*problem["get_inputs"]())) == 2
    cache, x, bias = decoder.Cache(3), torch.randn(1, 4), torch.randn(1, 4)
    assert block.flatten(layers[0], (x,), {"cache": cache, "gain": 0.5, "bias": bias}) is None
    decoder.step(layers, torch.randn(6, 4), cache)
    theirs, keywords = copy.deepcopy(cache), {"cache": cache, "gain": 0.5, "bias": bias}
    assert block.flatten(layers[2], (x,), keywords | {"gain": 0.25}) is None
    model.load_state_dict(layers[2].state_dict())
    got = block.restore(layers[2], (x,), keywords, model(*block.flatten(layers[2], (x,), keywords)))
    wanted = layers[2](x, **keywords | {"cache": theirs})
    assert type(got) is decoder.Output
    assert torch.equal(got.states, wanted.states)
    assert [entry.count for entry in cache.layers] == [6, 6, 7]
    assert all(torch.equal(a.keys, b.keys) for a, b in zip(cache.layers, theirs.layers, strict=True))

    configured = load(blocks["configured"]["problem"])
    assert "private" not in repr(configured["DESCRIPTION"])
    assert configured["BLOCK"].mismatch(decoder.Configured()) == ""
    assert load(blocks["packs"]["problem"])["get_inputs"]()[1].tolist() == [3]
    bare = shutil.copytree(Path(blocks["packs"]["problem"]).parent, tmp_path / "packs", ignore=without_tensors)
    assert load(bare / "problem.py")["get_inputs"]()[1].tolist() == [1]

    assert [block.mismatch(layer) for layer in layers] == ["", "", ""]
    layers[0].extra = 1
    assert block.mismatch(layers[0]) == "extra is new"
    assert block.mismatch(layers[1].double()).startswith("weight is float64")


COUNTING = """
import torch

class Cache:
    count = 0

class Step(torch.nn.Module):
    def forward(self, x, cache):
        cache.count += 1
        return x.sin() / cache.count

def get_model():
    return Step().eval()

def run(model):
    (cache := Cache()).count = 0
    return [model(torch.ones(4), cache) for _ in range(5)]
"""


@pytest.mark.slow
def test_a_counter_that_follows_no_size_gets_a_range(load, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "work", work := ModuleType("work"))
    exec(COUNTING, vars(work))
    problem = load(profiled(COUNTING, tmp_path)["step"].problem)
    assert problem["RANGES"] == {"cache_count_as_length_dim0": (1, 5)}
    block, step, cache, x = problem["BLOCK"], work.Step(), work.Cache(), torch.randn(4)
    cache.count = 2
    got = block.restore(step, (x, cache), {}, problem["Model"]()(*block.flatten(step, (x, cache), {})))
    assert cache.count == 3
    assert torch.equal(got, x.sin() / 3)


@pytest.mark.slow
def test_torch_compile_traces_flatten_and_restore(blocks, load):
    block, layers, cache = load(blocks["layer_decode"]["problem"])["BLOCK"], decoder.get_model()[0], decoder.Cache(3)
    decoder.step(layers, torch.randn(6, 4), cache)

    @torch.compile(backend="eager", fullgraph=True)
    def call(x, **keywords):
        x, keys, bias = block.flatten(layers[1], (x,), keywords)
        return block.restore(layers[1], (x,), keywords, (x + bias, torch.cat([keys, x]))).states

    assert torch.equal(call(torch.ones(1, 4), cache=cache, gain=0.5, bias=torch.ones(1, 4)), torch.full((1, 4), 2.0))
    assert (cache.layers[1].count, len(cache.layers[1].keys)) == (7, 7)


@pytest.mark.slow
def test_the_shipped_workloads_entries_are_correct_for_its_block(tmp_path):
    (tmp_path / "gated_block/block_runtime").mkdir(parents=True)
    (tmp_path / "gated_block/mine.txt").write_text("kept")
    assert "gated_block" in kerneltui("profile", "tiny_mlp", "--target", "cpu", "--out", tmp_path)
    assert (tmp_path / "gated_block/mine.txt").read_text() == "kept"
    entries = sorted(paths.shipped("workloads").glob("tiny_mlp/gated_block/cpu/*"))
    lines = kerneltui("eval", tmp_path / "gated_block", *entries, "--target", "cpu", "--json").splitlines()
    assert [json.loads(line)["verdict"] for line in lines] == ["correct"] * 2


TRAINING = """
import torch
from torch import nn

def get_model():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 2)).to(DEVICE)

def run(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for rows in (6, 9):
        model(torch.randn(rows, 4, device=DEVICE)).square().mean().backward()
        optimizer.step()

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
"""


@pytest.mark.slow
def test_training_steps_count_their_backward_pass_and_may_move_the_weights(tmp_path):
    found = profiled(TRAINING, tmp_path)
    assert {block.phase for block in found.values()} == {"training"}
    assert {name for name, block in found.items() if block.reason} == {"sequential_training", "dropout_training"}
    assert found["linear_training"].launches > found["linear_training"].calls


@pytest.mark.gpu
@pytest.mark.parametrize("source", [TRAINING, paths.shipped("workloads").joinpath("tiny_mlp.py").read_text()], ids=len)
def test_a_profile_on_a_gpu(source, tmp_path):
    (tmp_path / "work.py").write_text(source)
    found = asyncio.run(profile(load_workload(str(tmp_path / "work.py")), tmp_path / "out", "cuda"))
    assert all(block.problem or "dropout" in block.reason for block in found.blocks), found
    assert all(0 < block.floor_ms <= block.time_ms for block in found.blocks), found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "run", "said"),
    [
        ("3", "0", "must return a torch.nn.Module, and it returned a int"),
        ("torch.nn.ReLU()", "1 / 0", r"run\(model\) fails: ZeroDivisionError.*\n    work.py:3"),
        ("torch.nn.ReLU()", "0", "calls neither the model"),
    ],
)
def test_a_faulty_workload_is_refused_with_the_cause(model, run, said, tmp_path):
    with pytest.raises(InputError, match=said):
        profiled(f"import torch\ndef get_model(): return {model}\ndef run(model): return {run}\n", tmp_path)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attribute", "result", "said"),
    [("None", "None", "returns no tensor"), ("threading.Lock()", "y", "copy.deepcopy"), ("None", "y", None)],
)
def test_a_profile_tells_early_that_no_patch_could_be_checked(attribute, result, said, tmp_path):
    (tmp_path / "work.py").write_text(
        "import threading, torch\n"
        f"def get_model():\n    (model := torch.nn.Tanh()).held = {attribute}\n    return model\n"
        f"def run(model):\n    y = model(torch.randn(4))\n    return {result}\n"
    )
    found = asyncio.run(profile(load_workload(str(tmp_path / "work.py")), tmp_path / "out", "cpu"))
    assert found.blocks[0].problem
    assert said in found.uncheckable if said else not found.uncheckable


def test_a_workload_is_read_without_running_it(tmp_path):
    assert [load_workload(name).name for name in shipped_workloads()] == shipped_workloads()
    with pytest.raises(InputError, match="Did you mean tiny_mlp"):
        load_workload("tinymlp")
    (tmp_path / "work.py").write_text("raise SystemExit\ndef get_model(): ...\n")
    with pytest.raises(InputError, match=r"lacks run\(model\)"):
        load_workload(str(tmp_path / "work.py"))


def test_one_pass_that_fills_its_own_cache_is_no_decoding():
    class Cache(decoder.Cache):
        def get_seq_length(self, layer_idx=0):  # as in transformers
            return self.layers[layer_idx].count

    layers = decoder.get_model()[0]
    calls = survey(dict(layers.named_children()), lambda: decoder.step(layers, torch.ones(2, 4), Cache(3)))
    assert [call.phase for call in calls] == ["forward"] * 3


def test_a_narrow_terminal_loses_columns_and_no_line_wraps():
    rows = [["new_gelu_activation_prefill", "14.3%", 5, 10, 80, 63.17, 63.17, 0.1463, "1.17×", "[1, 3, 3072], …"]]
    narrow, wide = fitted_table(rows, 80), fitted_table(rows, 200)
    assert max(map(len, narrow)) <= 80 and "most gain" in narrow[0] and "shapes" in wide[0]
