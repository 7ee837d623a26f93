"""The end-to-end check's comparisons and choices, in this process. Plain functions stand for a patch's blocks."""

import itertools
import math
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from kerneltui.hardware.locks import CPU, DeviceLock
from kerneltui.records.errors import InputError
from kerneltui.workload.worker.check import forms, selection
from kerneltui.workload.worker.check.answers import Answers
from kerneltui.workload.worker.check.bench import Bench
from kerneltui.workload.worker.check.clock import covered, in_turn, is_faster
from kerneltui.workload.worker.check.effects import Effects, errors_of

MODEL = """\
import torch
from torch import nn


def get_model():
    return nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 50)).to({dtype})


def run(model):
"""
FORWARD = """
    with torch.no_grad():
        return {"y": [model[1:](torch.randn(8, 16, dtype=model[1].weight.dtype) + torch.rand_like(model[1].bias))]}
"""
GENERATE = """
    tokens = [torch.tensor([1])]
    with torch.inference_mode():
        for _ in range(6):
            tokens.append(torch.multinomial(model(tokens[-1]).float().softmax(-1), 1)[0])
    return torch.cat(tokens)
"""
TRAIN = """
    optimizer, tokens = torch.optim.SGD(model.parameters(), 1.0), torch.randint(50, (32,))
    loss = nn.functional.cross_entropy(model(tokens).float(), tokens)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()
"""


@pytest.fixture
def bench_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "argv", sys.argv.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)

    def make(run, dtype=torch.float32):
        (path := tmp_path / "checked_work.py").write_text(MODEL.format(dtype=dtype) + run)
        return Bench(path, "cpu", DeviceLock(CPU))

    yield make
    sys.modules.pop("checked_work", None)


def changed(bench, change):
    model = bench.copy()
    model[1].register_forward_hook(lambda module, inputs, y: change(y))
    return model


@pytest.mark.parametrize("run", [FORWARD, GENERATE, TRAIN], ids=["forward", "generate", "train"])
@pytest.mark.parametrize(("dtype", "least", "most"), [(torch.float32, 1e-9, 1e-5), (torch.bfloat16, 1e-4, 5e-2)])
def test_answers_are_in_higher_precision(bench_of, run, dtype, least, most):
    answers = Answers(bench := bench_of(run, dtype))
    assert not answers.notes
    assert least < answers.reference_error < most
    assert answers.compare(bench.copy(), 0).excess <= 1
    assert answers.compare(changed(bench, lambda y: y + most * 20 * y.roll(1, -1)), 1e-5).excess > 1


def test_generation_is_compared_by_the_logits_of_the_same_tokens(bench_of):
    answers, seen = Answers(bench := bench_of(GENERATE)), []
    model = changed(bench, lambda y: -y)
    model.register_forward_pre_hook(lambda module, inputs: seen.append(int(inputs[0])))
    assert "the logits of call" in answers.compare(model, 1e-5).words
    assert seen == answers.first.outputs["the output"][:-1].tolist()


def test_a_wrong_gradient_is_found_behind_a_right_loss(bench_of):
    answers = Answers(bench := bench_of(TRAIN))
    found = answers.compare(changed(bench, lambda y: y.detach() + (y - y.detach()) * 1.01), 1e-5)
    assert found.excess > 1
    assert "the gradient of" in found.words


def test_a_workload_that_cannot_be_widened_has_pytorch_for_its_answer(bench_of):
    answers = Answers(bench := bench_of("    assert model[1].weight.dtype == torch.float32" + FORWARD))
    assert "PyTorch's own results" in answers.notes[0]
    assert answers.compare(changed(bench, lambda y: y + 1e-2 * y.roll(1, -1)), 1e-5).excess > 1


@pytest.mark.parametrize(
    ("run", "cause"),
    [("    return None", "nothing to compare"), ("    torch.seed()" + FORWARD, "other results each time")],
)
def test_a_workload_that_proves_nothing_is_refused(bench_of, run, cause):
    with pytest.raises(InputError, match=cause):
        Answers(bench_of(run))


def test_masks_nans_and_shapes():
    def error(got, wanted):
        return errors_of(Effects({"y": got}), Effects({"y": wanted}), got.device)["y"]

    wanted = torch.tensor([3.0, 4.0, torch.finfo(torch.float32).min, math.nan])
    assert error(torch.tensor([3.0, 4.5, -65504, math.nan]).half(), wanted) == pytest.approx(0.1)
    assert error(torch.tensor([3.0, 4.0, 0, math.nan]), wanted) > 1
    assert error(torch.tensor([math.nan, 4.0, -math.inf, math.nan]), wanted) == math.inf
    assert error(wanted[:3], wanted) == math.inf


def test_a_gain_must_be_more_than_chance():
    assert is_faster([1] * 8 + [3], [2] * 9)
    assert not is_faster([1] * 5 + [5] * 4, [2] * 9)


def test_kernels_that_overlap_count_once():
    assert covered([(10, 14), (1, 5), (2, 3), (4, 7)]) == 10


def test_the_compiled_form_of_generate_overrules_the_workload():
    generate = forms._with_static_cache(lambda **options: options)
    assert generate(disable_compile=True) == {"cache_implementation": "static", "disable_compile": False}
    assert generate(past_key_values="its own") == {"past_key_values": "its own", "disable_compile": False}


def test_blocks_that_are_wrong_or_do_not_help_are_left_out(bench_of, monkeypatch):
    def fails(y):
        raise ValueError("no such size")

    changes = {"off": lambda y: y + 1e-2 * y.roll(1, -1), "raises": fails}
    saved_ms = {"good": 3, "also": 1, "slow": -2, "idle": 0, "unused": 0, "off": 5, "raises": 5}

    def swap_in(model, blocks, frozen):
        model.ms = 10 - sum(saved_ms[block.name] for block in blocks)
        for block in blocks:
            model[1].register_forward_hook(lambda module, inputs, y, name=block.name: changes.get(name, torch.clone)(y))
        return [1] * len(blocks)

    def block(name):
        stats = {"kernel": 0 if name == "unused" else 4, "fallback": {}}
        return SimpleNamespace(name=name, TOLERANCE=1e-5, stats=lambda: stats)

    monkeypatch.setattr(selection, "in_turn", lambda _, models, *more: [[getattr(it, "ms", 10)] * 9 for it in models])
    bench, patch = bench_of(FORWARD), selection.Patch(SimpleNamespace(block=block, swap_in=swap_in), False)
    found = selection.select(bench, Answers(bench), patch, list(saved_ms))
    assert (found.reference_ms, found.time_ms) == (10, 6)
    assert {name: it.left_out.partition(":")[0] for name, it in found.blocks.items()} == {
        **dict.fromkeys(["good", "also"], ""),
        **dict.fromkeys(["slow", "idle"], "it does not help"),
        **dict.fromkeys(["off", "raises"], "it is wrong in the workload"),
        "unused": "its kernel never ran",
    }
    assert "no such size" in found.blocks["raises"].left_out


MASKED_WHEN_TRACED = """
    with torch.no_grad():
        return model(torch.randn(2, 4))


class Layer(nn.Module):
    def forward(self, x, mask):
        return x.sin()


class Trunk(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Layer()

    def forward(self, x):
        return self.layer(x, torch.ones(1) if torch.compiler.is_compiling() else None)


get_model = lambda: nn.Sequential(Trunk(), nn.Linear(4, 4))
"""


@pytest.mark.slow
def test_the_compiler_is_kept_out_of_a_caller_that_it_would_change(bench_of, monkeypatch):
    calls, compile = [], torch.compile

    def kernel(x, mask):
        calls.extend([1] * (mask is None))
        return x.sin()

    def swap_in(model, blocks, frozen):
        model[0].layer.forward = kernel
        return [1]

    def milliseconds(model):
        parts = [model, model[0], model[0].layer]
        return 10 - sum("forward" in vars(part) for part in parts) - 2 * (model[0].layer.forward is kernel)

    block = SimpleNamespace(TOLERANCE=1e-5, stats=lambda: {"kernel": len(calls), "fallback": {}})
    swap = SimpleNamespace(block=lambda name: block, swap_in=swap_in, swaps_in=lambda model: [(model[0].layer, None)])
    monkeypatch.delenv("TORCH_COMPILE_DISABLE", raising=False)
    monkeypatch.setattr(torch, "compile", lambda function, mode: compile(function, backend="eager"))
    monkeypatch.setattr(forms, "in_turn", lambda _, models, **how: [[milliseconds(it)] * 9 for it in models])
    bench = bench_of(MASKED_WHEN_TRACED)
    with torch._dynamo.config.patch(disable=False, recompile_limit=8):
        found = forms.time_forms(bench, Answers(bench), selection.Patch(swap, False), ["layer"])
    assert found.notes == ("under torch.compile, layer fell back",)
    assert (found.strongest, found.strongest_ms, found.time_ms) == ("torch.compile of each block", 7, 5)
    assert found.compiled.endswith("torch.compiler.disable on the forward of .0")


@pytest.mark.parametrize(
    ("on_gpu", "generates", "times", "name", "mode"),
    [
        (False, False, {"default": 8}, "torch.compile max-autotune", "max-autotune-no-cudagraphs"),
        (True, False, {"default": 8, "reduce-overhead": 9}, "torch.compile max-autotune", "max-autotune-no-cudagraphs"),
        (True, False, {"default": 8, "reduce-overhead": 7}, "torch.compile max-autotune + CUDA graphs", "max-autotune"),
        (True, True, {}, "static cache + torch.compile max-autotune", "max-autotune"),
    ],
)
def test_max_autotune_follows_the_strongest_form_and_counts(
    bench_of, monkeypatch, on_gpu, generates, times, name, mode
):
    def in_form(model, form, answers):
        model.ms = (times | {mode: 4}).get(form.mode or form.step_mode, 9)
        return model

    bench, kept, alarms = bench_of(FORWARD), [], []
    answers, block = Answers(bench), SimpleNamespace(TOLERANCE=1e-5)
    calls, swap = itertools.count(), SimpleNamespace(block=lambda name: block, swap_in=lambda *given: [1])
    vars(bench).update(on_gpu=on_gpu, generates=generates, wait=lambda: None, peak_bytes=lambda model: None)
    monkeypatch.setattr(forms, "_in_form", in_form)
    monkeypatch.setattr(forms, "gpu_ms", lambda bench, model: 1.0)
    monkeypatch.setattr(forms, "alarm", lambda seconds: nullcontext(alarms.append(seconds)))
    monkeypatch.setattr(forms, "in_turn", lambda _, models, **how: [[getattr(it, "ms", 10)] * 9 for it in models])
    monkeypatch.setattr(selection.Patch, "calls", lambda self, names: dict.fromkeys(names, next(calls)))
    with torch._dynamo.config.patch(recompile_limit=8):
        found = forms.time_forms(bench, answers, selection.Patch(swap, False), ["layer"], 600, kept.append)
    assert (found.strongest, found.strongest_ms, found.gpu_ms, alarms) == (name, 4, 1.0, [600])
    assert not any("no result" in note for note in found.notes)
    [before] = kept
    assert (before.strongest_ms, before.gpu_ms) == (min([*times.values(), 9]), None)
    assert before.notes[-1] == f"{name} gave no result in 600 seconds"


def test_a_timing_on_busy_cores_says_so_and_a_hidden_load_fails_nothing(bench_of, monkeypatch):
    def hidden():
        raise PermissionError

    bench, busy = bench_of(FORWARD), iter(range(0, 10**6, 1000))
    monkeypatch.setattr("kerneltui.workload.worker.check.clock._MOST_ROUNDS", 1)
    monkeypatch.setattr("kerneltui.hardware.cpu.busy_seconds", lambda: next(busy))
    in_turn(bench, [bench.copy()])
    assert bench.disturbed.startswith("other processes used")
    monkeypatch.setattr("kerneltui.hardware.cpu.busy_seconds", hidden)
    assert in_turn(bench, [bench.copy()])[0] and not bench.disturbed
