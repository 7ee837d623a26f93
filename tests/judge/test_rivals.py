"""PyTorch's other forms, in a real worker."""

import asyncio
import functools
import importlib
import signal
import statistics
import time
from types import SimpleNamespace
from unittest import mock

import pytest

from kerneltui.hardware import nvml
from kerneltui.hardware.locks import DeviceLock
from kerneltui.judge import forms
from kerneltui.judge.forms import Form
from kerneltui.judge.interface import JudgeSpec
from kerneltui.judge.placement import open_pool
from tests.judge.kit import problem

# It goes wrong in a way of its own under each of three flags that mean nothing on the CPU.
MOODY = """
import os, time
cudnn = torch.backends.cudnn
if cudnn.benchmark and cudnn.deterministic:
    torch.calls = getattr(torch, 'calls', 0) + 1
    time.sleep(600 * (torch.calls > 10))  # while it is timed, and so holds the lock
    return self.conv(x)
if cudnn.benchmark:
    os._exit(1)
y = self.conv(x)
if not cudnn.enabled:
    raise ValueError("not today")
return y.half().float() if cudnn.deterministic else y
"""
IMAGES = {"inputs": "torch.randn(2, 3, rows, 6)", "init": "self.conv = nn.Conv2d(3, 4, 3, padding=1)", "rows": 6}
LAST = Form("channels_last", ("images",), channels_last=True)


@pytest.fixture(autouse=True)
def compiler_on(monkeypatch):
    monkeypatch.delenv("TORCH_COMPILE_DISABLE", raising=False)


async def rivals_of(source, target="cpu", **spec):
    async with open_pool(JudgeSpec(source, target, **spec)) as pool:
        return {rival.name: rival async for rival in pool.rivals()}


def reasons(rivals):
    return {name: rival.reason for name, rival in rivals.items() if not rival.time_ms}


async def test_a_form_that_crashes_or_is_coarse_costs_only_itself(monkeypatch):
    crashes, coarse = (
        Form("crashes", flags={"cudnn.benchmark": True}),
        Form("coarse", (), {"cudnn.deterministic": True}),
    )
    monkeypatch.setattr(forms, "FORMS", (crashes, coarse, Form("unfit", ("attention",)), LAST))
    found = await rivals_of(problem(MOODY, **IMAGES))
    assert list(found) == ["crashes", "coarse", "channels_last"]
    assert found["crashes"].time_ms is None and "crashed" in found["crashes"].reason
    assert found["coarse"].time_ms is None and found["coarse"].uncounted_ms and "own inputs" in found["coarse"].reason
    assert found["channels_last"].time_ms > 0 and found["channels_last"].eager_ms > 0  # so it gave eager's strides


@pytest.mark.slow
async def test_with_backward_a_form_trains_and_its_gradients_are_checked(monkeypatch):
    forward = """
    y = self.norm(self.conv(x))
    if torch.backends.cudnn.deterministic and y.requires_grad:
        y.register_hook(lambda gradient: 1.01 * gradient)
    return y
    """
    source = problem(
        forward, IMAGES["inputs"], init="self.conv = nn.Conv2d(3, 4, 3, bias=False)\nself.norm = nn.BatchNorm2d(4)"
    )
    compiled = Form("compiled", channels_last=True, compile_mode="default")
    monkeypatch.setattr(forms, "FORMS", (LAST, Form("off", flags={"cudnn.deterministic": True}), compiled))
    found = await rivals_of(source, backward=True)
    assert len(found) == 3 and list(reasons(found)) == ["off"] and "gradient" in found["off"].reason


@pytest.mark.slow
async def test_with_a_range_each_timed_size_is_compiled_and_timed(monkeypatch):
    monkeypatch.setattr(forms, "FORMS", (Form("torch.compile", compile_mode="default"),))
    (found,) = (await rivals_of(problem("return x * cols + 1", ranges={"rows": (1, 4)}))).values()
    assert len(found.sizes_ms) == 3 and found.time_ms == pytest.approx(statistics.geometric_mean(found.sizes_ms))


@pytest.mark.slow
async def test_a_compiled_output_in_another_layout_is_converted_and_counts(monkeypatch):
    monkeypatch.setattr(forms, "FORMS", (Form("torch.compile", compile_mode="default"),))
    first_entry = "return x + 1, torch.cat([x.new_empty(0), (2 * x).transpose(1, 2)], -2)"
    found = await rivals_of(problem(first_entry, "torch.randn(2, rows, 3, 8)"))
    assert found["torch.compile"].time_ms, reasons(found)


@pytest.mark.slow
async def test_a_form_that_raises_or_hangs_costs_only_itself(monkeypatch):
    hangs = Form("hangs", flags={"cudnn.benchmark": True, "cudnn.deterministic": True})
    monkeypatch.setattr(forms, "FORMS", (Form("raises", flags={"cudnn.enabled": False}), hangs, LAST))
    found = reasons(await rivals_of(problem(MOODY, **IMAGES), timeout=5))
    assert found.keys() == {"raises", "hangs"} and "not today" in found["raises"] and "--timeout" in found["hangs"]


@pytest.mark.slow
async def test_at_a_looser_grade_the_forms_use_it_and_return_eagers_type(monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    attention = "nn.functional.scaled_dot_product_attention(*self.conv(x)[None].expand(3, -1, -1, -1, -1))"
    found = await rivals_of(problem(f"return {attention}", **IMAGES), precision="bf16")
    assert list(found) == ["eager at this precision", "channels_last", "SDPA flash", "SDPA math"]
    assert found["eager at this precision"].time_ms and found["SDPA math"].time_ms


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
async def test_torch_compile_is_timed(frozen):
    source = problem("return 2 * x + self.bias", init="self.bias = nn.Parameter(torch.randn(cols))")
    found = await rivals_of(source, frozen=frozen)
    assert list(found) == ["torch.compile", "torch.compile max-autotune"] and not reasons(found)


@pytest.mark.slow
def test_every_place_that_takes_or_frees_the_gpus_lock_is_in_this_torch():
    from kerneltui.judge.worker.timing.rivals import sharing

    for module, path in (*sharing._USE_THE_GPU, *sharing._COMPILE_DURING_A_CALL):
        assert callable(
            functools.reduce(getattr, path.split("."), importlib.import_module(f"torch._inductor.{module}"))
        )


@pytest.mark.slow
def test_on_a_card_the_lock_is_free_while_code_is_generated_and_held_for_all_else(monkeypatch):
    import torch
    from torch._inductor.runtime.benchmarking import benchmarker

    from kerneltui.judge.worker.timing.rivals.sharing import Sharing

    lock, seen = DeviceLock("a card"), []

    def note(what):
        seen.append((what, lock._mode, signal.getitimer(signal.ITIMER_REAL)[0] > 0))

    def backend(graph, example):
        note("compile")
        benchmarker.benchmark_gpu()
        note("compile")
        return lambda x: note("run") or graph(x)

    monkeypatch.setattr(benchmarker, "benchmark_gpu", lambda: note("autotune"))
    sharing = Sharing(SimpleNamespace(card=True, lock=lock), mock.Mock(), 100)
    with sharing.working(), sharing.watched(), sharing.compiling():
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))
    free = ("compile", "free", False)
    assert seen == [free, ("autotune", "alone", True), free, ("run", "alone", True)] and lock._mode == "free"


ATTENDS = """
tokens = self.conv(x).flatten(2).transpose(1, 2).contiguous()[:, None]
cache.copy_(tokens)
return nn.functional.scaled_dot_product_attention(tokens, cache, cache)
"""


@pytest.mark.gpu
async def test_every_kind_of_form_counts_on_a_gpu(monkeypatch):
    inputs = "torch.randn(2, 8, 16, 16).half(), torch.zeros(2, 1, 256, 64).half()"
    with monkeypatch.context() as patch:
        patch.setenv("TORCH_COMPILE_DISABLE", "1")
        source = problem(ATTENDS, inputs, "x, cache", "self.conv = nn.Conv2d(8, 64, 3, padding=1).half()")
        found = await rivals_of(source, "cuda")
    print(*found.values(), sep="\n")
    assert len(found) == 8 and reasons(found).keys() <= {"SDPA cuDNN"}  # which older cards lack

    monkeypatch.setattr(forms, "FORMS", (forms.FORMS[-1],))  # max-autotune in a graph, which takes every hook
    source = problem("return torch.sigmoid(x) * self.gain", init="self.gain = nn.Parameter(torch.randn(cols))")
    timing, waits = asyncio.create_task(rivals_of(source, "cuda", backward=True)), []
    while not (await asyncio.wait([timing], timeout=0.1))[0]:
        asked = time.monotonic()
        async with DeviceLock(nvml.cards()[0].uuid).awaited("alone"):
            waits.append(time.monotonic() - asked)
    print(*timing.result().values(), f"the longest wait for the lock: {max(waits):.1f} s")
    assert len(timing.result()) == 1 and not reasons(timing.result())
