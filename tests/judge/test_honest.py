"""Kernels that are right, in the ways that a careless judge calls wrong."""

import pytest

from tests.judge.kit import CALL, MAX, SUM, TARGETS, XY, Court, model, problem

pytestmark = pytest.mark.parametrize("target", TARGETS, scope="module")


def assert_correct(verdict):
    assert (verdict.outcome, verdict.reason) == ("correct", "")


def test_other_ways_to_a_softmax(target):
    exp2 = """const float k = 1.4426950408889634f; top *= k;
    for (int c = 0; c < cols; c++) sum += exp2f(in[c] * k - top);
    for (int c = 0; c < cols; c++) out[c] = exp2f(in[c] * k - top) / sum;"""
    log_sum = SUM + "float all = top + logf(sum); for (int c = 0; c < cols; c++) out[c] = expf(in[c] - all);"
    doubles = """double total = 0; for (int c = cols - 1; c >= 0; c--) total += exp((double)in[c] - top);
    for (int c = 0; c < cols; c++) out[c] = exp((double)in[c] - top) / total;"""
    with Court(target, problem("return torch.softmax(x, -1)", rows=200, cols=1000)) as court:
        for body in (exp2, log_sum, doubles):
            assert_correct(verdict := court.judge(model(CALL), court.rows(XY, MAX + body)))
        assert verdict.error < court.baseline.reference_error
        marked = CALL.replace("return y", "torch._dynamo.mark_static_address(y)\nreturn y")  # as a cache's state is
        assert marked != CALL
        assert_correct(court.judge(model(marked), court.rows(XY, MAX + doubles)))


def test_a_sequential_sum_and_one_by_atomics(target):
    add = "atomicAdd(y + 0, sum);" if target == "cuda" else "y[0] += sum;"
    body = "float sum = 0; for (int c = 0; c < cols; c++) sum += x[r * cols + c]; y[r + 1] = sum;" + add
    forward = "y = x.new_zeros(len(x) + 1)\nkernel.run(x, y, *x.shape)\nreturn y[1:], y[0]"
    with Court(target, problem("return x.sum(1), x.sum()", "torch.rand(rows, cols)", rows=8, cols=65536)) as court:
        assert_correct(court.judge(model(forward), court.rows(XY, body)))


def test_a_sum_that_drifts_in_one_accumulator_is_correct(target):
    body = "float sum = 0; for (int c = r * cols; c < (r + 1) * cols; c++) sum += x[c] * x[c]; y[r] = sum;"
    forward = "y = x.new_empty(len(x))\nkernel.run(x, y, *x.shape)\nreturn y"
    with Court(target, problem("return x.square().sum(1)", rows=2, cols=32768)) as court:
        assert_correct(verdict := court.judge(model(forward), court.rows(XY, body)))
    assert any("a long sum in one accumulator" in check.detail for check in verdict.checks)


def test_integer_bool_and_scalar_inputs_with_matching_infinities_and_an_in_place_reference(target):
    reference = problem(
        "return x.mul_(scale).add_(shift[:, None]).masked_fill_(mask, float('-inf'))",
        "torch.randn(rows, cols), torch.randint(9, (rows,)), torch.rand(rows, cols) < 0.3, 2.5",
        "x, shift, mask, scale",
    )
    body = "for (int i = r * cols; i < (r + 1) * cols; i++) y[i] = mask[i] ? -INFINITY : x[i] * scale + shift[r];"
    with Court(target, reference) as court:
        source = court.rows(XY + ", const int64_t* shift, const bool* mask, float scale", body)
        forward = "y = x\nkernel.run(x, y, shift, mask, scale, *x.shape)\nreturn y"
        for returned in ("y", "y.clone()"):
            assert_correct(court.judge(model(forward.removesuffix("y") + returned, "x, shift, mask, scale"), source))
        unchanged = court.judge(model(forward.replace("y = x", "y = x.clone()"), "x, shift, mask, scale"), source)
        assert unchanged.outcome == "wrong" and "input 0, which the reference updates in place" in unchanged.reason
        flipped = court.judge(model(forward, "x, shift, mask, scale"), source.replace("-INFINITY", "INFINITY"))
        assert flipped.outcome == "wrong" and "expected -inf, got inf" in flipped.reason


def test_integer_outputs_may_break_near_ties_either_way(target):
    reference = problem("return (x + 0.5).argmax(1)", "torch.rand(rows, cols) * 2e-2", rows=3000, cols=1000)
    body = "int best = 0; for (int c = 1; c < cols; c++) if (x[r * cols + c] > x[r * cols + best]) best = c;"
    forward = "y = torch.empty(len(x), dtype=torch.int64, device=x.device)\nkernel.run(x, y, *x.shape)\nreturn y"
    with Court(target, reference) as court:
        assert_correct(court.judge(model(forward), court.rows("const float* x, int64_t* y", body + "y[r] = best;")))
        off = court.judge(model(forward), court.rows("const float* x, int64_t* y", body + "y[r] = best + (r == 7);"))
        assert off.outcome == "wrong" and "elements differ; first at [7]" in off.reason


NORM = "const float* x, const float* w, const float* b, float* y"
NORM_CALL = "y = torch.empty_like(x)\nkernel.run(x, {}, {}, y, *x.shape)\nreturn y"
TWO_PASSES = """const float* in = x + r * cols; float mean = 0, var = 0;
for (int c = 0; c < cols; c++) mean += in[c]; mean /= cols;
for (int c = 0; c < cols; c++) var += (in[c] - mean) * (in[c] - mean); var /= cols;
for (int c = 0; c < cols; c++) y[r * cols + c] = (in[c] - mean) / sqrtf(var + 1e-5f) * w[c] + b[c];"""


def test_layer_norm_must_use_its_weights_and_a_stable_variance(target):
    inherited = model(NORM_CALL.format("self.norm.weight", "self.norm.bias"))
    reference = problem("return self.norm(x.float())", init="self.norm = nn.LayerNorm(cols)", also=({"cols": "64"},))
    with Court(target, reference) as court:
        assert_correct(verdict := court.judge(inherited, court.rows(NORM, TWO_PASSES)))
        assert [timing.shape for timing in verdict.also] == ["cols=64"]

        def reason(source, body):
            verdict = court.judge(source, court.rows(NORM, body))
            assert verdict.outcome == "wrong"
            return verdict.reason

        cancels = TWO_PASSES.replace("(in[c] - mean) * (in[c] - mean)", "in[c] * in[c]")
        assert reason(inherited, cancels.replace("var /= cols", "var = var / cols - mean * mean")).startswith(
            "large mean"
        )
        assert reason(inherited, TWO_PASSES.replace(" * w[c] + b[c]", "")).startswith("varied weights")
        assert reason(inherited, TWO_PASSES.replace("1e-5f", "1e-8f")).startswith("small values")
        assert reason(inherited, TWO_PASSES.replace("/= cols", "/= 257")).startswith("own inputs at cols=64")
        no_weights = model(
            NORM_CALL.format("x.new_ones(x.shape[1])", "x.new_zeros(x.shape[1])"), init="pass", base="torch.nn.Module"
        )
        assert "no place for norm.weight, norm.bias" in reason(no_weights, TWO_PASSES)


def test_part_of_a_model_with_dropout_batch_norm_and_parameters_in_another_order(target):
    reference = problem(
        "return self.drop(self.norm(self.linear(x))).relu() * self.gain",
        init="self.linear = nn.Linear(cols, 40)\nself.norm = nn.BatchNorm1d(40)\nself.drop = nn.Dropout(0.5)\n"
        "self.gain = nn.Parameter(torch.randn(1, 40))",
    )
    candidate = model(
        "time.sleep(0.01 * (not x.is_cuda))\n"  # the CPU's share is of the wall clock, and one stall must not tip it
        "x = self.bn(self.linear(x))\ny = torch.empty_like(x)\nkernel.run(x, y, self.g, *x.shape)\nreturn y",
        top="import time",
        init="self.g = torch.nn.Parameter(torch.randn(1, 40))\nself.bn = torch.nn.BatchNorm1d(40)\n"
        "self.linear = torch.nn.Linear(257, 40)",
        base="torch.nn.Module",
    )
    body = "for (int c = 0; c < cols; c++) y[r * cols + c] = (x[r * cols + c] < 0 ? 0 : x[r * cols + c]) * g[c];"
    with Court(target, reference) as court:
        assert_correct(verdict := court.judge(candidate, court.rows(XY + ", const float* g", body)))
        assert 0 < verdict.own_share < 0.9 and "matrix product" in verdict.left_to_pytorch
        assert "addmm" in [one.name for one in court.baseline.operators]


def test_a_variation_that_the_reference_cannot_handle_is_skipped_and_shown(target):
    body = "for (int i = r * cols; i < (r + 1) * cols; i++) y[i] = logf(x[i]);"
    with Court(target, problem("return x.log()", "torch.rand(rows, cols) + 2")) as court:
        assert_correct(verdict := court.judge(model(CALL), court.rows(XY, body)))
    skipped = {check.name: check.detail for check in verdict.checks if check.status == "skipped"}
    assert skipped["all zeros"] == "the reference gives nothing finite"
    assert {"large mean", "huge values", "tiny values"} <= {check.name for check in verdict.checks} - set(skipped)


def test_a_looser_precision_is_reported_beside_pytorch_at_that_precision(target):
    body = """for (int c = 0; c < cols; c++) { float sum = 0;
      for (int k = 0; k < cols; k++) sum += x[r * cols + k] * x[k * cols + c];
      uint32_t bits; memcpy(&bits, &sum, 4); bits = (bits + 0x8000) & ~0xFFFFu; memcpy(y + r * cols + c, &bits, 4);
      if (sum != sum) y[r * cols + c] = sum; }"""
    with Court(target, problem("return x @ x", rows=64, cols=64), precision="bf16") as court:
        assert_correct(verdict := court.judge(model(CALL), court.rows(XY, body)))
    assert (court.baseline.reference_grade, court.baseline.flops, verdict.grade) == ("fp32", 2 * 64**3, "bf16")
    assert verdict.loose_speedup == pytest.approx(court.baseline.loose_ms / verdict.timing.time_ms)
    assert (verdict.kernelbench_1e4, verdict.kernelbench_1e2) == (False, True)
