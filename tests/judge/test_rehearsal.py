"""Triton kernels compiled for an H100 on a machine that has none."""

import pytest

from kerneltui.build.builder import Builder
from kerneltui.judge.interface import JudgeSpec
from kerneltui.judge.rehearsal import Rehearsals
from kerneltui.records.candidate import Candidate
from tests.judge.kit import CALL, SOFTMAX_PROBLEM, model, problem
from tests.judge.triton_kit import KERNEL, ONE_FILE, TRAINED_KERNEL, TRAINED_MODEL, needs_triton
from tests.search.kit import H100

pytestmark = [needs_triton, pytest.mark.slow]
PRODUCT = """
# tune: STAGES = 3, 12
import torch, triton, triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

@triton.jit
def product(a, b, y, K: tl.constexpr):
    acc = tl.zeros([128, 128], tl.float32)
    for k in range(0, K, 64):
        acc = tl.dot(a.load([0, k]), b.load([0, k]).T, acc)
    tl.store(y + tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128), acc)

def run(x):
    assert x.is_cuda and torch.cuda.get_device_properties(x.device).multi_processor_count == 132
    tiles, y = TensorDescriptor.from_tensor(x, [128, 64]), torch.empty(128, 128, device="cuda", dtype=x.dtype)
    product[(1,)](tiles, tiles, y, x.shape[1], num_stages=STAGES)
    return y
"""


async def rehearsed(candidate, reference=SOFTMAX_PROBLEM, **spec):
    return await Rehearsals()(JudgeSpec(reference, "cuda", **spec), H100, await Builder(H100).build(candidate))


async def test_it_reports_resources_and_a_tile_that_does_not_fit():
    reference = problem("return x @ x.T", "torch.randn(128, 4096).half()")
    build = await rehearsed(Candidate(model("return kernel.run(x)"), PRODUCT), reference)
    (kernel,) = build.kernels
    assert (build.failure, kernel.name, kernel.spill_bytes) == (None, "product", 0), build.log
    assert kernel.registers > 128 and kernel.shared_bytes >= 3 * 32768 and "wgmma" in build.assembly
    build = await rehearsed(Candidate(model("return kernel.run(x)"), PRODUCT, {"STAGES": "12"}), reference)
    assert "shared memory" in build.failure.reason and "232448" in build.failure.reason


async def test_it_reaches_the_backward_pass():
    build = await rehearsed(Candidate(TRAINED_MODEL, TRAINED_KERNEL.replace("tl.sum(p", "tl.total(p")), backward=True)
    assert build.failure.outcome == "build_failed" and "kernel.py:21: tl.store(dx" in build.failure.reason


async def test_it_finds_a_size_of_one_that_triton_makes_a_constant():
    kernel = KERNEL.replace("* cols +", "* cols.to(tl.int64) +")
    ranged = problem("return torch.softmax(x, -1)", ranges={"cols": (1, 300)})
    assert (await rehearsed(Candidate(model(CALL), kernel), ranged)).failure.reason.startswith("at cols=1: Triton")


async def test_it_finds_a_missing_argument():
    build = await rehearsed(Candidate(ONE_FILE.replace("(x, y, x.shape[1])", "(x, y)")))
    assert "missing 1 required positional argument: 'cols'" in build.failure.reason


async def test_code_that_needs_values_is_left_to_the_judge():
    build = await rehearsed(Candidate(model("x.max().item()\n" + CALL), KERNEL))
    assert build.failure is None and "could not be run to its end" in build.log
