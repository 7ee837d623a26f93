"""Exports of Triton kernels: on a GPU, and in Triton's interpreter where there is none."""

import importlib
import sys

import pytest
import torch

from kerneltui.export.formats import export
from kerneltui.records.candidate import Candidate
from tests.export.kit import MODEL, reference_of, served
from tests.judge.triton_kit import needs_triton

KERNEL = """\
# tune: SHIFT = 0, 1
import triton
import triton.language as tl
from problem import width


@triton.jit
def affine_rows(x, w, b, y, COLS: tl.constexpr, SHIFT: tl.constexpr):
    col = tl.arange(0, COLS)
    at = tl.program_id(0) * COLS + col
    tl.store(y + at, tl.load(x + at) * tl.load(w + col) + tl.load(b + col) + SHIFT)


def affine(x, w, b, y, rows, cols):
    affine_rows[(len(x),)](x, w, b, y, COLS=width, SHIFT=SHIFT)
"""
CANDIDATE = Candidate(
    MODEL.replace("import Model, rows", "import Model").replace("y, rows,", "y, 0,"), KERNEL, {"SHIFT": "1"}
)
TRAINED = """\
import kernel
import torch
from problem import Model


class Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale, bias):
        kernel.affine(x, scale * 2, bias, y := torch.empty_like(x), *x.shape)
        ctx.save_for_backward(x, scale)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, scale = ctx.saved_tensors
        kernel.affine(dy.contiguous(), scale * 2, torch.full_like(scale, -1), dx := torch.empty_like(x), *x.shape)
        return dx, 2 * (dy * x).sum(0), dy.sum(0)


class ModelNew(Model):
    def forward(self, x):
        return Affine.apply(x, self.scale, self.bias)
"""


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=[needs_triton, pytest.mark.slow]),
        pytest.param("cuda", marks=[needs_triton, pytest.mark.gpu]),
    ]
)
def target(request, monkeypatch):
    if request.param == "cpu":
        importlib.import_module("triton")  # before the switch, so that other tests get its usual self
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return request.param


def twins(package, device):
    model, reference = package.ModelNew(64).to(device), reference_of(package)(64).to(device)
    model.load_state_dict(reference.state_dict())
    return model, reference


def test_a_module_runs_its_tuned_kernel_plainly_compiled_and_in_a_graph(exported, target, no_gradients):
    package = exported(candidate=CANDIDATE, target=target)
    model, reference = twins(package, target)
    x = torch.randn(4, 64, device=target)
    mode = {"mode": "reduce-overhead"} if target == "cuda" else {"backend": "aot_eager"}
    for run in (model.eval(), torch.compile(model, fullgraph=True, **mode)):
        with served(package):
            for _ in range(3):
                torch.testing.assert_close(run(x.normal_()), reference(x))
    if target == "cuda":
        with served(package), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = model(x)
        x.normal_(), graph.replay()
        torch.testing.assert_close(y, reference(x))


def test_a_module_trains_over_a_range(exported, target):
    measured = {"gradients": ("input 0", "scale", "bias")}
    candidate, facts = Candidate(TRAINED, KERNEL, {"SHIFT": "1"}), {"keeps_weights": False}
    package = exported(candidate=candidate, target=target, facts=facts, measured=measured, ranges={"rows": (1, 9)})
    model, reference = twins(package, target)
    for rows in (1, 7):
        x, found = torch.randn(rows, 64, device=target, requires_grad=True), []
        with served(package):
            for one in (model, reference):
                found.append(torch.autograd.grad(one(x).square().sum(), [x, *one.parameters()]))
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


async def test_a_kernelbench_file_runs_from_text(new_search, tmp_path, target, no_gradients):
    search, names = await new_search(target), {}
    await search.add(candidate=CANDIDATE)
    await export("kernelbench", [search.file], tmp_path / "one.py")
    exec((await search.file.load()).problem.source, names)
    exec((tmp_path / "one.py").read_text(), names)
    model, reference = (names[name](64).to(target) for name in ("ModelNew", "Model"))
    model.load_state_dict(reference.state_dict())
    torch.testing.assert_close(model(x := torch.randn(4, 64, device=target)), reference(x))
    assert names["stats"]()["kernel"] and not names["stats"]()["fallback"]


def test_without_triton_a_module_runs_pytorch_and_says_why(exported, monkeypatch, no_gradients):
    package = exported(candidate=CANDIDATE)
    model, reference = twins(package, "cpu")
    monkeypatch.setitem(sys.modules, "triton", None)
    with served(package, by="build"), pytest.warns(package.FallbackWarning, match="ModuleNotFoundError.*triton"):
        torch.testing.assert_close(model.eval()(x := torch.randn(4, 64)), reference(x))
