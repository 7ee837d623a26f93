"""Where the time goes: PyTorch's operators, a candidate's kernels, and the card's own rates."""

import subprocess
import time

import msgspec
import pytest
import torch

from kerneltui.judge.worker.runner.launches import kernels_in, with_packing
from kerneltui.judge.worker.timing import on_chip
from kerneltui.judge.worker.timing.operators import operator_times
from kerneltui.judge.worker.verdict import _merged
from kerneltui.records.counters import parted
from kerneltui.records.hardware import Device
from kerneltui.records.verdict import KernelInfo, own_share
from kerneltui.runtime.toolchain import find_cuda_tool
from tests.judge.kit import Court, model, problem


def traced(*events):
    trace = [
        {"name": name, "ts": start, "dur": micros, "cat": "gpu_memset" if name == "Memset (Device)" else "kernel"}
        for name, start, micros in events
    ]
    return kernels_in([{"cat": "cuda_runtime"}, *trace], lambda name: "at::" not in name, Device("cuda", "H", "sm_90"))


def test_a_kernel_that_waits_for_an_earlier_one_is_not_charged_for_that():
    kernels = traced(("at::sum(int)", 20, 390), ("MemoryBound(int)", 10, 390), ("Memset (Device)", 0, 5))
    assert [(one.name, one.own, one.time_ms, one.overlap_ms) for one in kernels] == [
        ("MemoryBound", True, 0.39, 0),
        ("at::sum", False, 0.01, 0.38),
        ("Memset", False, 0.005, 0),
    ]
    assert own_share(kernels) == pytest.approx(0.975)


def test_what_only_a_first_call_launches_is_repacking():
    first = traced(("at::cat()", 0, 800), ("at::copy()", 800, 50), ("norm()", 850, 140), ("at::copy()", 990, 10))
    kernels = with_packing(first, traced(("norm()", 0, 130), ("at::copy()", 130, 10)))
    assert [one.packing_ms for one in kernels] == pytest.approx([0.8, 0, 0.05])
    assert own_share(kernels) == pytest.approx(14 / 15)
    assert with_packing(first, ()) == first  # the second profile saw nothing


def test_a_verdict_keeps_the_time_of_kernels_that_it_has_no_room_for():
    kept = _merged((), tuple(KernelInfo(f"k{n}", n % 2 == 0, time_ms=1) for n in range(40)))
    assert len(kept) == 26 and sum(one.time_ms for one in kept if one.own) == 20


def test_each_operator_is_counted_by_its_shapes_and_a_backward_pass_too():
    x, w = torch.randn(8, 16), torch.randn(4, 16, requires_grad=True)

    @torch.enable_grad()
    def step():
        y = torch.nn.functional.linear(x, w)
        for _ in range(7):
            y = y.view(8, 4).sin()
        y.sum().backward()

    times = operator_times(step, x.device)
    calls = {(one.name, one.shapes): one.calls for one in times}
    assert calls["mm", "[8, 16] [16, 4]"] == 1 and calls["sin", "[8, 4]"] == calls["cos", "[8, 4]"] == 7
    assert not {"view", "t"} & {one.name for one in times}
    assert [one.time_ms for one in times] == sorted((one.time_ms for one in times), reverse=True)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_operator_on_a_nested_tensor_is_counted_without_its_shape():
    nested = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)])
    assert ("relu", "") in {(one.name, one.shapes) for one in operator_times(nested.relu, nested.device)}


@pytest.mark.skipif(not find_cuda_tool("ptxas"), reason="needs ptxas")
def test_the_kernels_that_measure_rates_assemble(tmp_path):
    subprocess.run([find_cuda_tool("ptxas"), "-arch=sm_90", on_chip.PTX, "-o", tmp_path / "rates"], check=True)
    assert all(name in (tmp_path / "rates").read_bytes() for name in (b"read_l2", b"read_shared"))


STAGES = """
#include <kt/v1/core.cuh>
namespace stage {
template <int STEP> __global__ void nothing() {}
template <bool LAST>
__global__ void scale(const float* x, const float* w, float* y) {
  kt::let_next_start();
  kt::wait_for_previous();
  const size_t i = blockIdx.x * 1024ull + threadIdx.x;
  y[i] = LAST ? x[i] * 2 : x[i] * w[threadIdx.x];
}
}
extern "C" void run(const float* x, const float* w, float* y, int rows, cudaStream_t stream) {
  for (int i = 0; i < 9; i++) stage::nothing<1><<<1, 1, 0, stream>>>();
  kt::launch(stage::scale<false>, {dim3(rows), 1024}, stream, x, w, y);
  kt::launch(stage::scale<true>, {dim3(rows), 1024}, stream, y, w, y);
}
"""


@pytest.mark.gpu
def test_on_a_card_the_whole_account_is_given():
    weight = "self.w = nn.Parameter(torch.randn(cols))"
    reference = problem("return x * self.w * 2", init=weight, rows=32768, cols=1024)
    forward = "if not hasattr(self, 'packed'):\n    self.packed = self.w.repeat(32768, 1).amax(0)\n"
    forward += "y = torch.empty_like(x)\nkernel.run(x, self.packed, y, len(x))\nreturn y"
    with Court("cuda", reference) as court:
        baseline, build = court.baseline, court.build(model(forward), STAGES)
        verdict = court.run(court.pool.judge(build))
        started = time.monotonic()
        counters = court.run(court.pool.counters(msgspec.structs.replace(build, kernels=verdict.kernels)))
    launches, load = parted(counters)
    print(f"eager {baseline.eager_ms} ms, {baseline.operators}", f"{verdict.reason} {verdict.kernels}", sep="\n")
    print(f"L2 {baseline.l2_bytes_per_s:.3g} and shared memory {baseline.shared_bytes_per_s:.3g} bytes a second")
    print(f"own share {verdict.own_share}; counters in {time.monotonic() - started:.1f} s", *launches, load, sep="\n")
    assert [one.name for one in baseline.operators] == ["mul", "mul"]
    assert baseline.l2_bytes_per_s > 0 and baseline.shared_bytes_per_s > 0
    assert verdict.keeps_weights and verdict.packing_ms > 0 and verdict.own_share == pytest.approx(1)
    assert float(load["clock, MHz"]) > 0 and float(load["power, W"]) > 0
    if not launches:
        pytest.skip("ncu is absent or not allowed")
    assert len({one["kernel"] for one in launches if "scale" in one["kernel"]}) == 2
