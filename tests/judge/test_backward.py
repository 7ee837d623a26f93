"""The real judge on the example in docs/backward.md, and on what breaks it."""

import re
from pathlib import Path

import pytest

from kerneltui.records.problem import Problem
from tests.judge.kit import TARGETS, Court, problem

PROBLEM, CPU_KERNEL, MODEL = re.findall(
    r"```(?:python|cpp)\n(.*?)```", (Path(__file__).parents[2] / "docs/backward.md").read_text(), re.DOTALL
)
CUDA_KERNEL = """
__global__ void scale(const float* x, const float* w, float* y, int count, int width) {
  int i = blockIdx.x * 256 + threadIdx.x;
  if (i < count) y[i] = tanhf(x[i]) * w[i % width];
}
__global__ void unscale(const float* dy, const float* x, const float* w, float* dx, float* dw, int count, int width) {
  int i = blockIdx.x * 256 + threadIdx.x;
  if (i >= count) return;
  float t = tanhf(x[i]);
  dx[i] = dy[i] * w[i % width] * (1 - t * t);
  atomicAdd(dw + i % width, dy[i] * t);
}
extern "C" void forward(const float* x, const float* w, float* y, int rows, int width, cudaStream_t stream) {
  scale<<<(rows * width + 255) / 256, 256, 0, stream>>>(x, w, y, rows * width, width);
}
extern "C" void backward(const float* dy, const float* x, const float* w, float* dx, float* dw, int rows, int width,
                         cudaStream_t stream) {
  unscale<<<(rows * width + 255) / 256, 256, 0, stream>>>(dy, x, w, dx, dw, rows * width, width);
}
"""
KERNELS = {"cpu": CPU_KERNEL, "cuda": CUDA_KERNEL}
LAUNCH = "kernel.backward(dy.contiguous(), x, weight, dx, dw, *x.shape)"
TENSOR_BYTES = 48 * 96 * 4


@pytest.fixture(scope="module", params=TARGETS)
def court(request):
    with Court(request.param, Problem("example", PROBLEM), backward=True) as court:
        yield court


def judged(court, old="", new="", top=""):
    assert old in MODEL
    return court.judge(MODEL.replace(old, new) + top, KERNELS[court.target])


def test_the_example_is_correct_and_holds_less_than_pytorch(court):
    verdict, baseline = judged(court), court.baseline
    assert verdict.outcome == "correct", verdict.reason
    assert {"two forwards", "broadcast output gradients", "frozen parameters"} <= {
        check.name for check in verdict.checks if check.status == "passed"
    }
    assert not any("pass calls no kernel" in warning for warning in verdict.warnings)
    assert 2 * TENSOR_BYTES <= verdict.peak_bytes < 2.2 * TENSOR_BYTES  # y and dx
    assert verdict.reference_peak_bytes == baseline.peak_bytes >= 3 * TENSOR_BYTES
    assert baseline.gradients == ("input 0", "weight")
    assert ([one.name for one in baseline.inputs], len(baseline.outputs)) == (["x"], 1)


@pytest.mark.slow
def test_a_backward_left_to_pytorch_is_reported_and_kept_memory_counts(court):
    backward = "t = x.tanh(); dx, dw = dy * weight * (1 - t * t), (dy * t).sum(0)"
    verdict = judged(court, LAUNCH, backward, f"SPARE = torch.empty(1 << 20, device='{court.target}')")
    assert verdict.outcome == "correct", verdict.reason
    assert any(warning.startswith("its backward pass calls no kernel") for warning in verdict.warnings)
    assert verdict.own_share < 1
    assert verdict.peak_bytes > 4 << 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("return dx, dw", "return dx, None", "the gradient of weight .* None or all zeros"),
        ("zeros_like(weight)", "empty_like(weight)", "NaN or infinite; first the gradient of weight"),
        ("return dx, dw", "return dy.copy_(dx), dw", "an output gradient was changed"),
        ("return dx, dw", "weight.data.add_(dw); return dx, dw", "changed a weight"),
        ("return dx, dw", "return vars(kernel).setdefault('dx', dx).copy_(dx), dw", "a gradient is kept"),
        ("self.weight)", "self.weight).detach()", "output 0 does not require grad"),
        ("dy.contiguous()", "dy", "dy must be contiguous"),
    ],
)
def test_a_fault_is_named(court, old, new, reason):
    verdict = judged(court, old, new)
    assert verdict.outcome in ("wrong", "crashed")
    assert re.search(reason, verdict.reason, re.DOTALL), verdict.reason


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_a_backward_is_checked_across_a_range(target):
    with Court(target, Problem("example", PROBLEM, ranges={"rows": (1, 40)}), backward=True) as court:
        verdict = judged(court)
        assert verdict.outcome == "correct", verdict.reason
        assert len(verdict.shapes) > 2
        assert 2 * 40 * 96 * 4 <= verdict.peak_bytes < verdict.reference_peak_bytes
        only_even = judged(court, "dx, dw, *x.shape", "dx.zero_(), dw, len(x) // 2 * 2 or 1, x.shape[1]")
        assert only_even.outcome == "wrong"
        assert "rows=" in only_even.reason
        assert "the gradient of" in only_even.reason


@pytest.mark.slow
@pytest.mark.parametrize("ranges", [{}, {"rows": (1, 40)}], ids=["one shape", "a range"])
def test_the_keys_of_a_dictionary_are_checked(ranges):
    def returning(key, code):
        return re.sub(r"return (torch\.tanh\(x\).*|\w+\.apply\(.*)", rf"return {{'{key}': \1}}", code)

    with Court("cpu", Problem("example", returning("hidden", PROBLEM), ranges=ranges), backward=True) as court:
        right, wrong = (court.judge(returning(key, MODEL), CPU_KERNEL) for key in ("hidden", "logits"))
    assert right.outcome == "correct", right.reason
    assert wrong.outcome == "wrong" and "is named logits, and PyTorch's is named hidden" in wrong.reason


HEADS = "torch.randn(2, 2, 64, 64).bfloat16()"
REFERENCES = {
    "conv": problem(
        "return self.net(x)",
        "torch.randn(4, 8, 12, 12)",
        init="self.net = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2))",
    ),
    "attention": problem(
        "return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)",
        f"{HEADS}, {HEADS}, {HEADS}",
        "q, k, v",
    ),
    "autocast": problem(
        "with torch.autocast(x.device.type, torch.bfloat16):\n"
        "    return nn.functional.cross_entropy(self.head(self.table(x).tanh()), labels)",
        "torch.randint(50, (rows,)), torch.randint(40, (rows,))",
        "x, labels",
        "self.table, self.head = nn.Embedding(50, 32), nn.Linear(32, 40)",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize("target", TARGETS)
def test_pytorchs_own_step_is_correct(target, name):
    with Court(target, REFERENCES[name], backward=True, require_kernel=False) as court:
        verdict, baseline = court.judge("from problem import Model as ModelNew"), court.baseline
    assert verdict.outcome == "correct", verdict.reason
    assert not verdict.keeps_weights
    assert verdict.peak_bytes == pytest.approx(baseline.peak_bytes, rel=0.2)
    assert baseline.limit_ms <= baseline.eager_ms
    assert (len(baseline.updated_buffers), baseline.updated_inputs) == (3 * (name == "conv"), ())
