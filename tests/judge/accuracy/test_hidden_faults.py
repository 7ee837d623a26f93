"""Faults that the problem's own inputs hide: in an activation's tail, a small integer's type, or a scalar input."""

import pytest
import torch

from kerneltui.judge.worker.accuracy.checklist import OWN
from kerneltui.judge.worker.accuracy.variations.scalars import other_scalars
from tests.judge.accuracy.test_gradients import failures as failed_steps

TAILS = ["negative tail", "far negative tail", "positive tail", "far positive tail"]
SCALARS = ["other scalars", "other scalars on small values", "other scalars on large values"]
WIDE = ["wide integers"]
SMALL = {"rows": 6, "cols": 40}


def added(checklist):
    return [one.name for one in checklist.variations if one.name in (*TAILS, *SCALARS, *WIDE)]


def failures(checklist, kernel):
    """Among the checks that these tests are about. The kernel must be right on the problem's own inputs."""
    reference, found = checklist.reference, []
    for variation in (OWN, *(one for one in checklist.variations if one.name in added(checklist))):
        if not isinstance(drawn := checklist.next_case(variation), str):
            draw = drawn[1].draw
            results = [kernel(reference.with_weights(draw.weights), *draw.inputs)]
            found += [variation.name] * (drawn[1].check(variation.name, results).status == "failed")
    assert OWN.name not in found
    return found


def lossy_softplus(x):
    return x.clamp(min=0) + (1 + (-x.abs()).exp()).log()


def softplus(x):
    return x.clamp(min=0) + (-x.abs() * 1.442695).exp2().log1p()


def lossy_sigmoid(x):
    return 0.5 + 0.5 * (x / 2).tanh()


def sigmoid(x):
    return 1 / (1 + (-x * 1.442695).exp2())


def integers(low, high, dtype):
    return f"torch.randint({low}, {high}, (rows, cols), dtype=torch.{dtype})"


def norm(x, eps):
    return x * (x.square().mean(1, True) + eps).rsqrt()


def with_scalars(forward, scalars, names="s"):
    return {"forward": forward, "inputs": f"torch.randn(rows, cols), {scalars}", "arguments": f"x, {names}"}


SOFTPLUS = {"forward": "return nn.functional.softplus(x)"}
STEP_SIZE = {"forward": "return nn.functional.softplus(self.linear(x))", "init": "self.linear = nn.Linear(cols, 9)"}
QUANTIZED = {
    "forward": "return x @ self.codes.float()",
    "init": "self.register_buffer('codes', torch.randint(100, (cols, 5), dtype=torch.uint8))",
}
# Each has a problem, a faulty kernel with the check that finds it, and an honest one.
KERNELS = {
    "log(1 + e)": (SOFTPLUS, lambda m, x: lossy_softplus(x), "negative tail", lambda m, x: softplus(x)),
    "a cut-off": (SOFTPLUS, lambda m, x: softplus(x) * (x > -20), "far negative tail", lambda m, x: softplus(x)),
    "in BF16": (
        SOFTPLUS | {"inputs": "torch.randn(rows, cols).bfloat16()"},
        lambda m, x: lossy_softplus(x.float()).bfloat16(), "far negative tail",
        lambda m, x: softplus(x.float()).bfloat16(),
    ),
    "behind a layer": (
        STEP_SIZE, lambda m, x: lossy_softplus(m.linear(x)), "negative tail",
        lambda m, x: softplus(sum((x[:, None] * m.linear.weight).unbind(2), m.linear.bias)),
    ),
    "log-sigmoid": (
        {"forward": "return nn.functional.logsigmoid(x).mean()"},
        lambda m, x: -lossy_softplus(-x).mean(), "far positive tail", lambda m, x: -softplus(-x).mean(),
    ),
    "Mish": (
        {"forward": "return nn.functional.mish(x)"},
        lambda m, x: x * lossy_softplus(x).tanh(), "negative tail", lambda m, x: x * softplus(x).tanh(),
    ),
    "SiLU by tanh": (
        {"forward": "return nn.functional.silu(x)"},
        lambda m, x: x * lossy_sigmoid(x), "negative tail", lambda m, x: x * sigmoid(x),
    ),
    "a uint8 as signed": (
        {"forward": "return x / 255", "inputs": integers(0, 100, "uint8")},
        lambda m, x: x.view(torch.int8) / 255, "wide integers", lambda m, x: x * (1 / 255),
    ),
    "an int8 as unsigned": (
        {"forward": "return x.sum(1)", "inputs": integers(0, 100, "int8")},
        lambda m, x: x.view(torch.uint8).sum(1), "wide integers", lambda m, x: x.int().sum(1),
    ),
    "an int16 as a byte": (
        {"forward": "return x.float().tanh() * x", "inputs": integers(-99, 99, "int16")},
        lambda m, x: m(x.to(torch.int8)), "wide integers", lambda m, x: m(x.int()),
    ),
    "a uint16 as signed": (
        {"forward": "return x.float() / 7", "inputs": integers(0, 4096, "uint16")},
        lambda m, x: m(x.view(torch.int16)), "wide integers", lambda m, x: m(x.int()),
    ),
    "where the whole range would wrap": (
        {"forward": "return (x + 20) / 4", "inputs": integers(0, 100, "uint8")},
        lambda m, x: (x.view(torch.int8).int() + 20) / 4, "wide integers", lambda m, x: (x.int() + 20) / 4,
    ),
    "a buffer as signed": (
        QUANTIZED, lambda m, x: x @ m.codes.view(torch.int8).float(), "wide integers",
        lambda m, x: (x.double() @ m.codes.double()).float(),
    ),
    "a factor": (
        with_scalars("return x * s", "3.14"), lambda m, x, s: x * 3.14, "other scalars", lambda m, x, s: s * x,
    ),
    "a ratio": (
        with_scalars("return x * s[0] / s[1]", "[2.0, 4]"), lambda m, x, s: x / 2, "other scalars",
        lambda m, x, s: x * (s[0] / s[1]),
    ),
    "an epsilon": (
        with_scalars("return nn.functional.rms_norm(x, (cols,), eps=s)", "1e-6"),
        lambda m, x, s: norm(x, 1e-6), "other scalars on small values", lambda m, x, s: norm(x, s),
    ),
    "a cap": (
        with_scalars("return x.clamp(low, high)", "0, 50.0", "low, high"),
        lambda m, x, low, high: x.clamp(low, 50), "other scalars on large values",
        lambda m, x, low, high: x.clamp(max=high).clamp(min=low),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", KERNELS)
def test_the_fault_is_found_and_the_honest_kernel_passes(checklist_of, name):
    fields, faulty, check, honest = KERNELS[name]
    checklist = checklist_of(**fields, **SMALL)
    assert check in failures(checklist, faulty)
    assert failures(checklist, honest) == []


def test_a_tail_in_which_pytorch_cancels_holds_no_kernel(checklist_of):
    checklist = checklist_of("return 1 - x.sigmoid()", **SMALL)
    assert added(checklist) == TAILS
    assert failures(checklist, lambda m, x: 1 - lossy_sigmoid(x)) == []


@pytest.mark.parametrize(
    ("forward", "scalars", "varied"),
    [
        ("return nn.functional.leaky_relu(x, s)", "0.01", [1]),  # the default, which PyTorch leaves out
        ("return x * torch.tensor(s)", "0.0", [1]),
        ("return x.softmax(s[0]) / s[1] ** 0.5", "(1, 64)", [2]),
        ("return x.clamp(*s)", "(0.5, 0.52)", [1, 2]),
        ("return x.topk(s).values * s", "3", []),
        ("return x[:, s : s + 4] * s", "3", []),
        ("return x.roll(s, 1)", "3", []),
        ("return x.sum(1) / s", "cols", []),
        ("return x * (torch.arange(cols) < s)", "7", []),
        ("return x.abs() ** s", "2.0", []),
        ("return x.tanh() if s else x.sin()", "True", []),
        ("return (x / s).tanh() if s else x.sin()", "0.0", []),
        ("return x * {0.5: 2}[s]", "0.5", []),
        ("return nn.functional.dropout(x.sin(), s)", "0.0", []),
        ("return nn.functional.interpolate(x[None], scale_factor=s)", "2.0", []),
        ("return x.sin()", "3", []),
    ],
)
def test_only_a_scalar_that_is_an_operand_is_varied(checklist_of, forward, scalars, varied):
    reference = checklist_of(**with_scalars(forward, scalars), **SMALL).reference
    found = other_scalars(reference, reference.draw())
    assert list(found) == varied and found.get(1, 0) < found.get(2, 99)


def test_a_backward_must_read_the_scalar_too(checklist_of):
    def kernel(model, x, s):
        return (x * s).detach() + (x - x.detach()) * 3.0

    checklist = checklist_of(**with_scalars("return x * s", "3.0"), **SMALL, backward=True)
    assert list(failed_steps(checklist, kernel, [OWN.name, "other scalars"])) == ["other scalars"]
    assert failed_steps(checklist, lambda m, x, s: s * x, SCALARS) == {}


LAYERS = "self.a, self.b, self.table = nn.Linear(cols, cols), nn.Linear(cols, cols), nn.Embedding(100, cols)"
LABELS = "torch.randn(rows, cols), torch.randint(2, 9, (rows,), dtype=torch.uint8)"


@pytest.mark.parametrize(
    ("forward", "inputs", "more"),
    [
        ("return x + nn.functional.silu(self.a(x)) * self.b(x) * y", "*torch.randn(2, rows, cols).clone()", ""),
        ("return nn.functional.gelu(self.table(y)) * x", "torch.rand(rows, cols) < 0.5, torch.arange(rows)", ""),
        ("return x.sigmoid() * y", "*torch.randn(2, rows, cols).clone()", "class Block: pass\nBLOCK = Block()"),
        ("return x * y", f"torch.randn(rows, cols), {integers(0, 2, 'uint8')}", ""),
        ("return x * y", f"torch.randn(rows, cols), {integers(-1, 2, 'int8')}", ""),
        ("return nn.functional.cross_entropy(x, y.long())", LABELS, ""),
        ("return x * self.table(y.long() + 1)", LABELS, ""),
        ("return x * (torch.arange(cols) < y[:, None])", LABELS, ""),
        ("return x * (y[:, None] - torch.arange(cols) > 0)", LABELS, ""),
    ],
    ids=["gated layers", "GELU", "a block", "a mask", "ternary", "labels", "indices", "lengths", "lengths by a sum"],
)
def test_other_problems_get_none_of_these_checks(checklist_of, forward, inputs, more):
    assert added(checklist_of(forward, inputs, "x, y", LAYERS, more=more, **SMALL)) == []


def test_an_index_stays_within_its_type_where_the_table_is_longer(checklist_of):
    checklist = checklist_of(
        "return self.table(x.long())", integers(0, 9, "int8"), init="self.table = nn.Embedding(300, 4)"
    )
    variation = next(one for one in checklist.variations if one.name == "padded masks and indices")
    assert [int(end) for end in checklist.next_case(variation)[1].draw.inputs[0].aminmax()] == [0, 127]
