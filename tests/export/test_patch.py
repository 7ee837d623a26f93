"""A patch of the shipped workload's block. Its kernel is real, and its verdict is made up."""

import asyncio
import copy
import inspect
import pickle
import random
import subprocess
import sys
import warnings
import weakref
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch import nn

from kerneltui import paths
from kerneltui.build.candidate import load_candidate
from kerneltui.export.formats import export
from kerneltui.export.request import SuiteSource
from kerneltui.records.candidate import Candidate
from kerneltui.records.end_to_end import BlockOutcome, EndToEnd
from kerneltui.records.errors import InputError
from kerneltui.runtime import block as block_runtime
from kerneltui.runtime.block.describe import Describer
from kerneltui.runtime.block.structure import structure_of
from kerneltui.workload.end_to_end import AUTOTUNE_SECONDS, check_end_to_end
from kerneltui.workload.source import load_workload
from tests.export.kit import import_package, served, start_search
from tests.judge.kit import model as candidate_model

pytestmark = pytest.mark.filterwarnings("ignore:.*runs the PyTorch reference")
BLOCK = paths.shipped("workloads") / "tiny_mlp" / "gated_block"
WORKLOAD = load_workload("tiny_mlp")
PROBLEM = """\
import torch
from block_runtime import Block
from tiny_mlp import GatedBlock

rows = 16
BLOCK = Block({description!r}, __file__, calls="recorded.pt", weights="weights.pt")


class Model(GatedBlock):
    def __init__(self):
        BLOCK.build(self)

    def forward(self, x):
        return BLOCK.run(self, super().forward, x)


def get_inputs():
    return BLOCK.inputs(x=((rows, 32), (32, 1), torch.float32))


def get_init_inputs():
    return []
"""


def run_workload(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
    exec(compile(WORKLOAD.path.read_text(), WORKLOAD.path, "exec"), vars(module))
    module.DEVICE = "cpu"
    return module


async def searched(folder, change=lambda candidate: candidate, phase="forward", **facts):
    """The problem is what a profile writes, without the seconds that one takes. A decoding step has one token."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        structure, _ = structure_of(run_workload(monkeypatch, "tiny_mlp").GatedBlock())
    description = {
        **{"phase": phase, "autocast": None, "index": None, "index_path": (), "names": [], "frozen": ()},
        "call": Describer().describe(((torch.empty(0),), {}), ""),
        **{"inputs": 1, "result": ("tensor", 1), "updates": (), "outputs": (1,), "instances": []},
        **{"module": structure.template, "weights": list(map(tuple, structure.weights))},
    }
    files = {
        f"block_runtime/{path.name}": path.read_text() for path in Path(block_runtime.__file__).parent.glob("*.py")
    }
    files["tiny_mlp.py"] = WORKLOAD.path.read_text()
    source = PROBLEM.format(description=description)
    if phase == "decode":
        source = source.replace("(rows, 32), (32, 1)", "(rows, 1, 32), (32, 32, 1)")
    search = await start_search(folder, source=source, files=files, ranges={"rows": (4, 16)})
    await search.add(candidate=change(load_candidate(BLOCK / "cpu" / "port", "cpu")), **facts)
    return search


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    async def write(folder):
        async with (search := await searched(folder, keeps_weights=False)).file:
            await export("patch", [search.file], folder, package="gated_patch")
        return folder / "gated_patch"

    return asyncio.run(write(tmp_path_factory.mktemp("patch")))


@pytest.fixture(scope="module")
def patch(place):
    return import_package(place)


@pytest.fixture
def work(monkeypatch, no_gradients):
    """The user's file, under another name than it was profiled with."""
    return run_workload(monkeypatch, "my_program")


def same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
async def test_a_block_may_be_in_triton(tmp_path, work, monkeypatch):
    pytest.importorskip("triton")  # before the switch, so that other tests get its usual self
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    kernel = "import triton, triton.language as tl\n@triton.jit\ndef copy(x, y):\n"
    kernel += "    at = tl.program_id(0) * 32 + tl.arange(0, 32)\n    tl.store(y + at, tl.load(x + at))\n"
    forward = "kernel.copy[(len(x),)](super().forward(x), y := torch.empty_like(x))\nreturn y"
    async with (search := await searched(tmp_path, lambda _: Candidate(candidate_model(forward), kernel))).file:
        await export("patch", [search.file], tmp_path, package="triton_patch")
    patch, model = import_package(tmp_path / "triton_patch"), work.get_model()
    wanted = work.run(model)
    with served(patch):
        same(work.run(patch.apply(model)), wanted)


def test_apply_keeps_the_model_and_remove_restores_it(patch, work):
    model = work.get_model()
    wanted, attributes = work.run(model), [dict(vars(part)) for part in model.modules()]
    state, signature = model.state_dict(keep_vars=True), inspect.signature(model[0].forward)
    before = patch.stats()["kernel"]
    with served(patch):
        assert patch.apply(patch.apply(model)) is model
        same(work.run(model), wanted)
    assert patch.stats()["kernel"] - before == 8 * 3
    assert [(key, id(it)) for key, it in model.state_dict(keep_vars=True).items()] == [
        (key, id(it)) for key, it in state.items()
    ]
    assert type(model[0]) is work.GatedBlock
    assert inspect.signature(model[0].forward) == signature
    counts = patch.stats()
    assert [vars(part) for part in patch.remove(model).modules()] == attributes
    same(work.run(model), wanted)
    assert patch.stats() == counts


def calls(patch):
    return patch.stats()["kernel"] + sum(patch.stats()["fallback"].values())


def scale_by_hook(block):
    return block.up.register_forward_hook(lambda module, inputs, y: y * 2)


CHANGES = {
    "unrecorded write": lambda block: block.up.weight.data.mul_(-1.1),
    "new parameter": lambda block: setattr(block, "scale", nn.Parameter(block.scale * 0.9)),
    "hook": scale_by_hook,
    "no hooks": lambda block: block.up._forward_hooks.clear(),
    "own hook": lambda block: block.register_forward_pre_hook(lambda module, inputs: inputs[0] * 0.9),
    "replaced forward": lambda block: setattr(block.gate, "forward", lambda x: x.repeat(1, 2)),
    "no replaced forward": lambda block: vars(block.gate).pop("forward", None),
    "wrapped": lambda block: setattr(block, "down", nn.Sequential(block.down, nn.Tanh())),
    "round trip": lambda block: block.half().float(),
    "train": lambda block: block.train(),
}


@pytest.mark.parametrize("seed", range(4))
def test_any_changes_give_pytorchs_result(patch, work, seed):
    draw, (model, reference) = random.Random(seed), (work.get_model()[:2] for _ in range(2))
    patch.apply(model)
    for _ in range(12):
        name, at = draw.choice([*CHANGES, "apply again", "remove and apply"]), draw.randrange(2)
        if name in CHANGES:
            CHANGES[name](model[at]), CHANGES[name](reference[at])
        else:
            patch.apply(patch.remove(model) if name.startswith("remove") else model)
        x, before = torch.randn(draw.choice([4, 7, 16, 40]), work.WIDTH), calls(patch)
        same(model(x), reference(x))
        assert calls(patch) - before == sum("forward" in vars(block) for block in model)


def test_each_cause_is_counted_and_ends_with_its_cause(patch, work, monkeypatch):
    model, x = patch.apply(work.get_model()[:1]), torch.randn(9, work.WIDTH)
    with served(patch, "inputs"):
        model(x.expand(2, -1, -1))
    with served(patch, "call"):
        model[0](x=x)
    with served(patch, "gradients"), torch.enable_grad():
        assert model(x).requires_grad
    with served(patch, "module"), scale_by_hook(model[0]):
        model(x)
    with served(patch, "module"), monkeypatch.context() as changing:
        changing.setattr(work.GatedBlock, "forward", lambda self, x: x + 1)
        same(model(x), x + 1)
    work.GatedBlock._checked_once = True
    with served(patch):
        model.double().float()(x)


async def test_a_prompt_is_counted_without_a_warning_where_the_kernel_is_for_decoding(tmp_path, work):
    async with (search := await searched(tmp_path, phase="decode", keeps_weights=False)).file:
        await export("patch", [search.file], tmp_path, package="decode_patch")
    patch = import_package(tmp_path / "decode_patch")
    block, prompt = patch.apply(work.get_model()[0]), torch.randn(4, 5, work.WIDTH)
    with warnings.catch_warnings(action="error"), served(patch, "prefill"):
        same(block(prompt), work.GatedBlock.forward(block, prompt))
    with pytest.warns(patch.FallbackWarning, match="inputs"):
        block(torch.randn(99, 1, work.WIDTH))


def test_a_frozen_model_refuses_a_change_until_it_is_refreshed(patch, work):
    model, reference = patch.apply(work.get_model(), frozen=True), work.get_model()
    work.run(model)
    for side in (model, reference):
        side[3].scale.mul_(2)
    with pytest.raises(patch.FrozenError, match=r"gated_patch\.refresh\(model\)"):
        work.run(model)
    with served(patch):
        same(work.run(patch.refresh(model)), work.run(reference))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_runs_on_its_own_attributes(patch, work, duplicate):
    block, x = patch.apply(work.get_model()[0]), torch.randn(4, work.WIDTH)
    block(x)
    twin = duplicate(block)
    assert vars(twin).keys() == vars(work.GatedBlock()).keys()
    twin._modules = twin._modules | {"down": nn.Linear(work.HIDDEN, work.WIDTH)}
    same(twin(x), work.GatedBlock.forward(twin, x))


def test_the_kernel_holds_no_weight_that_the_model_let_go(patch, work):
    block = patch.apply(work.get_model()[0])
    block(torch.randn(4, work.WIDTH))
    memory = weakref.ref(block.up.weight.untyped_storage())
    block.double()
    assert memory() is None


def test_a_mapped_weight_is_moved_and_one_that_is_shared_is_not(patch, work, tmp_path):
    block, x = work.get_model()[0], torch.randn(4, work.WIDTH)
    wanted, values = block(x), block.up.weight.detach().numpy().tobytes()
    (tmp_path / "weights").write_bytes(bytes(24) + values)
    file = torch.UntypedStorage.from_file(str(tmp_path / "weights"), False, 24 + len(values))
    block.up.weight = mapped = nn.Parameter(torch.empty(0).set_(file[24:]).view(work.HIDDEN, -1).detach())
    flat = torch.cat([torch.zeros(1), block.scale])
    block.scale = nn.Parameter(flat[1:])
    with served(patch):
        same(patch.apply(block)(x), wanted)
        flat.zero_()
        same(block(x), x)
    assert block.up.weight is mapped
    assert mapped.data_ptr() % 64 == 0


def test_other_patches(patch, work):
    model, x = work.get_model()[:2], torch.randn(4, work.WIDTH)
    model[0].forward = torch.neg
    with pytest.warns(patch.FallbackWarning, match="replaced the forward of 0"):
        patch.apply(model)
    inner = model[1].forward
    model[1].forward = lambda x: inner(x) * 2
    wanted = work.GatedBlock.forward(model[1], -x) * 2
    with served(patch):
        same(model(x), wanted)
    same(patch.remove(model)(x), wanted)
    with pytest.warns(patch.FallbackWarning, match="no GatedBlock"):
        patch.apply(nn.ReLU())
    with pytest.raises(TypeError, match="got a dict"):
        patch.apply({})


@pytest.mark.slow
def test_it_compiles_without_a_break(patch, work):
    model, reference = patch.apply(work.get_model()), work.get_model()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with served(patch):
        same(compiled(x := nn.Buffer(torch.randn(9, work.WIDTH))), reference(x))
        same(work.run(compiled), work.run(reference))
    for side in (model, reference):
        side[1].down = nn.Sequential(side[1].down, nn.Tanh())
    same(work.run(compiled), work.run(reference))
    counts = patch.stats()
    patch.remove(model)
    same(work.run(compiled), work.run(reference))
    assert patch.stats() == counts


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_like_layers_share_a_graph_and_each_is_held_to_the_block(patch, work, dynamic):
    graphs, x = [], torch.randn(9, work.WIDTH)
    model, reference = patch.apply(work.get_model()[:3]), work.get_model()[:3]

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    for block in model:
        block.compile(backend=backend, fullgraph=True, dynamic=dynamic)
    with served(patch):
        same(model(x), reference(x))
    assert len(graphs) == 1
    for value in (work.HIDDEN + 1, float(work.HIDDEN)):
        model[2].up.out_features = value
        with served(patch, "module"):
            same(model[2](x), reference[2](x))
    with served(patch):
        same(model[:2](x), reference[:2](x))


@pytest.mark.slow
def test_its_check_passes_without_kerneltui(place):
    code = "import runpy, sys; sys.modules['kerneltui'] = None; runpy.run_module('gated_patch.check', None, '__main__')"
    run = subprocess.run([sys.executable, "-c", code], cwd=place.parent, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "correct" in run.stdout


def test_it_holds_no_tensor(place):
    assert {path.suffix for path in place.rglob("*.*")} <= {".py", ".pyc", ".json", ".md", ".toml", ".cpp", ".so"}


async def test_a_suites_patch_holds_what_its_check_kept(tmp_path, new_search):
    async def written(*blocks, verdict="correct"):
        check = EndToEnd(
            verdict, "no reason", 1.0, 2.0, 2.0, "torch.compile", 1.5, 1.5, blocks=blocks, disturbed="busy"
        )
        return await export("patch", [search.file, other.file], tmp_path, suite=SuiteSource("mine", check))

    other = await new_search()
    await other.add()
    async with (search := await searched(tmp_path)).file:
        await search.add(speedup=3, candidate=load_candidate(BLOCK / "cpu" / "port", "cpu"))
        out = BlockOutcome(other.file.name, "b1", "it does not help")
        with pytest.raises(InputError, match=r"no block to put in a patch\n.* is left out: it does not help"):
            await written(out, verdict="no_gain")
        with pytest.raises(InputError, match="could not be made: no reason"):
            await written(out, verdict="failed")
        with pytest.raises(InputError, match="did not search a block"):
            await written(BlockOutcome(other.file.name, "b1"))
        said = await written(BlockOutcome(search.file.name, "b1"), out)
    for words in (
        "1.50× the strongest PyTorch (torch.compile)",
        "left out: it does not help",
        "holds b1",
        "was disturbed: busy",
    ):
        assert words in said
        assert words in (tmp_path / "mine" / "README.md").read_text()
    assert [path.name for path in (tmp_path / "mine" / "blocks").glob("*/")] == ["affine"]


@pytest.mark.slow
async def test_the_check_blames_a_kernel_that_ends_its_process_and_confines_it(tmp_path, monkeypatch):
    def with_line(line):
        return lambda it: type(it)(f"{it.model}\n{line}\n", it.kernel, it.tune)

    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    (private := tmp_path / "private.txt").write_text("mine")
    changes = [with_line(""), with_line("import os; os._exit(3)"), with_line(f"open({str(private)!r})")]
    searches = [await searched(tmp_path, change, keeps_weights=False) for change in changes]
    for search in searches:
        await search.file.close()
    check = await check_end_to_end(WORKLOAD, [search.file.path for search in searches], "cpu")
    good, ends, reads = check.blocks
    assert (good.kernel_calls, good.fallbacks) == (24, 0)
    assert "exit status 3" in ends.left_out
    assert "PermissionError" in reads.left_out


SLOW_UNLESS_PATCHED = """
import time

_run = run


def run(model):
    time.sleep(0 if "_kernel_swap" in vars(model[0]) else 0.05)
    return _run(model)
"""


@pytest.mark.slow
async def test_an_autotuner_that_runs_out_of_time_costs_only_its_own_figure(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCH_COMPILE_DISABLE", raising=False)
    monkeypatch.setitem(AUTOTUNE_SECONDS, "cpu", 0.01)
    (path := tmp_path / "tiny_mlp.py").write_text(WORKLOAD.path.read_text() + SLOW_UNLESS_PATCHED)
    await (search := await searched(tmp_path, keeps_weights=False)).file.close()
    check = await check_end_to_end(load_workload(str(path)), [search.file.path], "cpu")
    assert "max-autotune gave no result in 0.01 seconds" in check.reason
    assert (check.verdict, [form.name for form in check.forms]) == ("correct", ["eager", "torch.compile"])
