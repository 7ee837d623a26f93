"""What only a GPU shows: streams, CUDA graphs, and the shipped kernels through their exports."""

import asyncio
import importlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace

from kerneltui import paths
from kerneltui.bank.entries import read_folders
from kerneltui.build.directives import bake
from kerneltui.records.hardware import Device
from kerneltui.records.verdict import RULES
from kerneltui.store.file import SessionFile
from tests.export.block import BLOCK, agree, block_candidate, twins
from tests.export.kit import served, this_gpu, write_package

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_gradients"), pytest.mark.filterwarnings("ignore")]


def warm(package):
    model, reference = twins(package, "cuda")
    assert agree(model, reference, device="cuda") and agree(model, reference, device="cuda")
    return model, reference


def capture(model):
    x, graph = torch.randn(4, 16, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = model(x)
    return lambda fresh: (x.copy_(fresh), graph.replay(), y.clone())[-1]


@pytest.mark.parametrize("style", ["reads", "keeps"])
def test_it_passes_its_check_in_every_mode(block, style):
    check = importlib.import_module(f"{block(style, 'cuda').__name__}.runtime.drop_in.check")
    torch._dynamo.utils.counters.clear()
    assert all(check.check(0, mode, frozen, 1) for mode in check.MODES for frozen in (False, True))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_reduce_overhead_replays_the_kernel_and_sees_a_refresh(block):
    model, reference = twins(package := block("keeps", "cuda"), "cuda")
    torch.compiler.reset()
    run = torch.compile(model.freeze(), fullgraph=True, mode="reduce-overhead")
    for _ in range(2):
        before = package.stats()["kernel"]
        with served(package):
            assert all(agree(run, reference, device="cuda") for _ in range(6))
        assert package.stats()["kernel"] - before == 2  # the warm-up and the capture
        model.fc.weight.neg_(), reference.fc.weight.neg_()
        model.refresh()


def test_streams_and_graphs_take_turns(block):
    """Two models share a library, and all calls of one share its scratch."""
    model, reference = warm(package := block("reads", "cuda"))
    inputs, streams = torch.randn(24, 4, 16, device="cuda"), [torch.cuda.Stream() for _ in range(3)]
    with served(package):
        for make_runs in (lambda: [model] * 3, lambda: [capture(model), capture(model), model]):
            runs, results = make_runs(), []
            torch.cuda.synchronize()
            for place, x in enumerate(inputs):
                with torch.cuda.stream(streams[place % 3]):
                    results.append(runs[place % 3](x))
            torch.cuda.synchronize()
            torch.testing.assert_close(torch.stack(results), reference(inputs), rtol=1e-4, atol=1e-4)


def test_a_graph_holds_the_reference_if_the_call_waits_for_the_gpu_unless_it_is_frozen(block):
    model, reference = warm(package := block("waits", "cuda"))
    torch.compiler.reset()
    with served(package, "capture"):
        replay = capture(model)
    run = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        model.fc.weight.data.neg_(), reference.fc.weight.neg_()
        assert agree(replay, reference, device="cuda") and agree(run, reference, device="cuda")
    model.freeze()
    with served(package):
        assert agree(model, reference, device="cuda") and agree(model, reference, device="cuda")
        assert agree(capture(model), reference, device="cuda")
    with pytest.raises(RuntimeError, match="would replay its old weights"):
        model.refresh()


def test_another_gpu_gets_the_reference_until_the_check_accepts_it(exported, monkeypatch):
    candidate, facts = block_candidate("reads", "cuda")
    package = exported(BLOCK, candidate, "cuda", Device("cuda", "Another GPU", "sm_75"), facts)
    with served(package, "device"), pytest.warns(package.FallbackWarning, match="--accept"):
        warm(package)
    package.runtime.drop_in.admission.device_refusal.cache_clear()
    monkeypatch.setattr(sys, "argv", ["check", "--accept"])
    importlib.import_module(f"{package.__name__}.check").main()
    assert torch.cuda.get_device_name() in (package.runtime.drop_in.sources.FOLDER / "manifest.json").read_text()


async def shipped_verdict(name, candidate):
    """The session's baseline, and its verdict on the candidate. Without a current one, the worst is assumed."""
    async with await SessionFile.open(paths.shipped("sessions") / f"{name}.ktui", writable=False) as file:
        session = await file.load()
        for branch in session.branches.values():
            if branch.speedup and not branch.outdated:
                judged = await file.candidate(branch.source)
                if (bake(judged.kernel, judged.tune), judged.model) == (candidate.kernel, candidate.model):
                    return session.baseline, branch.verdict
    best = session.branches[session.best].verdict
    return session.baseline, replace(best, rules=RULES, keeps_weights=bool(session.baseline.weights))


def best_entries(device, plain):
    """The likeliest entry of each shipped problem and task: the plain tasks, or those with ranges and the like."""
    for folder in sorted(path.parent for path in paths.shipped("problems").glob("*/problem.py")):
        for task, bank in read_folders([folder], "cuda").usable_on(device).by_task():
            if plain == (not task.words):
                yield folder, bank.favourites(1)[0]


def write_entry(out, folder, entry, device):
    """As a module. Returns its folder, and the options of each run of its check."""
    task = entry.facts.task
    baseline, verdict = asyncio.run(shipped_verdict(folder.name + "-triton" * task.triton, entry.candidate))
    facts = {name: getattr(verdict, name) for name in ("checks", "error", "keeps_weights", "changes_weights", "shapes")}
    given = {"baseline": replace(baseline, device=device)}
    given |= {"measured": {"gradients": baseline.gradients}} if task.backward else {}
    source = (folder / "problem.py").read_text()
    place = write_package(out / entry.name, source, entry.candidate, "cuda", device, facts, **given)
    if task.backward or not verdict.keeps_weights:
        return place, [["--mode=all"]]
    # One that packs its weights may wait for the GPU to do so, and then only runs in a graph when it is frozen.
    return place, [["--mode=eager", "--mode=compile", "--mode=concurrent"], ["--mode=all", "--frozen"]]


@pytest.mark.parametrize("plain", [True, False], ids=["plain", "ranges_backward_triton"])
def test_the_banks_best_kernels_pass_their_check_in_every_mode(tmp_path, plain):
    def check(folder, entry):
        place, runs = write_entry(tmp_path / folder.name, folder, entry, device)
        command = [sys.executable, "-m", f"{place.name}.check", "--repeats=3"]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes = [subprocess.Popen([*command, *options], cwd=place.parent, **output) for options in runs]
        said = "".join(process.communicate()[0][-8000:] for process in processes)
        print(f"{folder.name}/{entry.name}\n{said}")
        return not any(process.returncode for process in processes)

    chosen = list(best_entries(device := this_gpu(), plain))
    with ThreadPoolExecutor(len(chosen)) as pool:
        passed = list(pool.map(check, *zip(*chosen, strict=True)))
    assert [entry.name for (_, entry), good in zip(chosen, passed, strict=True) if not good] == []
