"""Valid problems of rarer kinds load, pass against themselves, and still find a wrong kernel."""

import pytest
import torch

from kerneltui.records.errors import InputError
from tests.judge.accuracy.test_gradients import failures as failed_steps
from tests.judge.accuracy.test_values import failures

SMALL = {"rows": 9, "cols": 20}


def itself(model, *inputs):
    return model(*inputs)


def test_a_float64_problem_is_judged(checklist_of):
    checklist = checklist_of("return x.softmax(-1)", "torch.randn(rows, cols).double()", **SMALL)
    assert not failures(checklist, itself)
    assert "large values" in failures(checklist, lambda model, x: x.exp() / x.exp().sum(-1, True))


def test_complex_inputs_are_varied_and_complex_outputs_keep_a_nan(checklist_of):
    checklist = checklist_of("return x * x.abs()", "torch.rand(rows, cols, dtype=torch.cfloat)", **SMALL)
    assert not failures(checklist, itself)
    assert "both signs" in failures(checklist, lambda model, x: torch.complex(x.real.abs(), x.imag) * x.abs())
    assert "NaN" in failures(checklist, lambda model, x: model(x.masked_fill(x.isnan(), 0)))
    assert not failures(checklist_of("return torch.fft.rfft(x)", **SMALL), itself)


def test_an_rms_norm_keeps_the_epsilon_of_its_own_type(checklist_of):
    checklist = checklist_of(
        "return self.norm(x)", "torch.randn(rows, cols) / 100", init="self.norm = nn.RMSNorm(cols)", **SMALL
    )

    def with_epsilon(epsilon):
        return lambda model, x: x * (x.square().mean(-1, True) + epsilon).rsqrt() * model.norm.weight

    assert checklist.own_grade == "fp32"
    assert not failures(checklist, with_epsilon(2**-23))
    assert "tiny values" in failures(checklist, with_epsilon(1e-12))


def test_a_mask_at_the_end_of_the_range_is_matched_and_hides_no_error(checklist_of):
    checklist = checklist_of(
        "return x.sin().masked_fill(mask, torch.finfo(x.dtype).min)",
        "torch.randn(rows, cols), torch.rand(rows, cols) < 0.3",
        "x, mask",
        **SMALL,
    )
    assert not failures(checklist, itself)
    assert "own inputs" in failures(checklist, lambda model, x, mask: model(x * 1.001, mask))


@pytest.mark.parametrize(("dtype", "bits", "mask"), [("float32", "int32", 2**31 - 1), ("bfloat16", "int16", 2**15 - 1)])
def test_a_reference_may_work_on_the_bits_of_a_float(checklist_of, dtype, bits, mask):
    forward = f"return (x.view(torch.{bits}) & {mask}).view(torch.{dtype}).sqrt()"
    checklist = checklist_of(forward, f"torch.randn(rows, cols).to(torch.{dtype})", **SMALL)
    assert not failures(checklist, lambda model, x: x.abs().sqrt())


def test_a_sparse_tensor_is_refused_by_its_name(checklist_of):
    with pytest.raises(InputError, match="edges is not a dense tensor"):
        checklist_of("return self.edges @ x", init="self.register_buffer('edges', torch.eye(rows).to_sparse())")
    with pytest.raises(InputError, match="input 0 is not a dense tensor"):
        checklist_of("return x.to_dense().sin()", "torch.eye(rows).to_sparse()")


@pytest.mark.parametrize(
    "labels", ["torch.randint(cols, (rows,))", "torch.arange(rows).masked_fill(torch.arange(rows) > 6, -100)"]
)
def test_padded_labels_hold_the_index_that_the_loss_ignores(checklist_of, labels):
    checklist = checklist_of(
        "return nn.functional.cross_entropy(x, t)", f"torch.randn(rows, cols), {labels}", "x, t", **SMALL
    )

    def counts_every_row(model, x, t):
        assert ((t == -100) | (t >= 0)).all()
        return torch.nn.functional.cross_entropy(x, t, reduction="sum") / len(t)

    assert not failures(checklist, itself)
    assert {"other masks and indices", "padded masks and indices"} <= checklist.known.keys()
    assert "padded masks and indices" in failures(checklist, counts_every_row)


def test_an_extreme_must_not_start_at_a_finite_number(checklist_of):
    largest, least = (checklist_of(f"return x.{name}(1)", **SMALL) for name in ("amax", "amin"))
    assert not failures(largest, itself)
    assert "huge negative mean" in failures(largest, lambda model, x: model(x).clamp(min=-1e9))
    assert "whole lines masked" in failures(largest, lambda model, x: model(x).clamp(min=-3.4e38))
    assert "huge mean" in failures(least, lambda model, x: model(x).clamp(max=1e9))


def test_a_row_that_is_masked_whole_with_the_lowest_number_costs_no_check(checklist_of):
    masked = "x.masked_fill(torch.arange(rows)[:, None] == 0, torch.finfo(x.dtype).min)"
    checklist = checklist_of(f"return {masked}.softmax(-1)", **SMALL)

    def without_the_maximum(model, x):
        return torch.cat([model(x)[:1], x[1:].exp() / x[1:].exp().sum(-1, True)])

    assert not failures(checklist, itself)
    assert "large values" in failures(checklist, without_the_maximum)


def test_a_batch_norm_needs_its_epsilon(checklist_of):
    checklist = checklist_of("return self.norm(x)", init="self.norm = nn.BatchNorm1d(cols)", **SMALL)

    def folded(epsilon):
        def forward(model, x):
            scale = model.norm.weight * (model.norm.running_var + epsilon).rsqrt()
            return x * scale + (model.norm.bias - model.norm.running_mean * scale)

        return forward

    assert not failures(checklist, folded(1e-5))
    assert "uneven variances" in failures(checklist, folded(0))


def test_a_mask_must_hold_on_large_values(checklist_of):
    inputs = "torch.rand(rows, cols), torch.zeros(rows, cols, dtype=torch.bool)"
    checklist = checklist_of("return x.masked_fill(mask, -torch.inf).softmax(1)", inputs, "x, mask", rows=33, cols=12)
    assert not failures(checklist, itself)
    assert "masks on large values" in failures(checklist, lambda model, x, mask: (x - 1e4 * mask).softmax(1))


def test_a_float64_problem_needs_float64_unless_a_grade_is_chosen(checklist_of):
    def in_float32(model, x):
        return model(x.float()).double()

    parts = "return x.var(1)", "torch.randn(rows, cols).double()"
    checklist = checklist_of(*parts, **SMALL)
    assert not failures(checklist, lambda model, x: sum((x - x.mean(1, True)).square().unbind(1)) / 19)
    assert "float64 allows 1.0e-10" in failures(checklist, in_float32)["own inputs"]
    assert "own inputs" not in failures(checklist_of(*parts, precision="fp32", **SMALL), in_float32)


def test_autocast_does_not_narrow_an_answer_in_float32(checklist_of):
    reference = checklist_of("with torch.autocast('cpu', torch.bfloat16):\n    return x @ x.T", **SMALL).reference
    draw = reference.draw()
    exact = reference.answer(draw)[0]
    reference.answer_dtype = torch.float32  # as where float64 does not fit
    assert torch.allclose(reference.answer(draw)[0].double(), exact, atol=1e-4)
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("backward", [False, True])
def test_a_nan_that_fused_attention_drops_may_stay_in_its_sample(checklist_of, backward):
    def attend(model, q, k, v):
        k, v = (one.repeat_interleave(2, 1) for one in (k, v))
        return (q @ k.mT / 4).softmax(-1) @ v

    def leak(model, q, k, v):
        return attend(model, q, k, v) + 0 * q.sum()

    checklist = checklist_of(
        "return nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)",
        "torch.randn(4, 4, 1, 16), *torch.randn(2, 4, 2, 2, 16).clone()",
        "q, k, v",
        backward=backward,
    )
    names = ["NaN in input 0", "NaN in input 1", *["masks in input 0"] * (not backward)]
    assert failed_steps(checklist, attend, names) == {}
    assert list(failed_steps(checklist, leak, names[:2])) == names[:1]


def test_a_nan_that_never_enters_the_attention_must_stay_out(checklist_of):
    forward = "return nn.functional.scaled_dot_product_attention(q.nan_to_num(), k, k)"
    checklist = checklist_of(forward, "*torch.randn(2, 4, 2, 3, 16).clone()", "q, k")
    assert failed_steps(checklist, lambda m, q, k: (q @ k.mT / 4).softmax(-1) @ k, ["NaN in input 0"])
