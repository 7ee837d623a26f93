import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from kerneltui.build.builder import Builder, can_build
from kerneltui.build.prototypes import parse_prototypes
from kerneltui.cli import cli
from kerneltui.cli.starters import candidate_starter
from kerneltui.problem.ranges import ranges_of
from kerneltui.problem.source import load_problem
from kerneltui.records.candidate import Candidate
from kerneltui.records.hardware import Device
from kerneltui.records.problem import Baseline, TensorInfo
from tests.judge.triton_kit import needs_triton
from tests.search.kit import PROBLEM

AWKWARD = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.BatchNorm1d(4))

    def forward(self, new, count, scale, flip, mode):
        y = self.layers(new) * scale + count.sum(1, keepdim=True)
        return (-y if flip else y), y.sum()

def get_inputs():
    return [torch.randn(16, 8), torch.randint(0, 3, (16, 2)), 0.5, True, "fast"]

def get_init_inputs():
    return []
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def kerneltui(*arguments):
    return CliRunner().invoke(cli, arguments, catch_exceptions=False)


def verdicts(*arguments):
    result = kerneltui("eval", *arguments, "--json", "--target", "cpu")
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_a_starter_candidate_is_correct_once_its_todo_is_filled_in():
    assert kerneltui("new", "my op").exit_code == 0
    assert kerneltui("new", "empty", "--for", "my op", "--target", "cpu", "--set", "rows=4").exit_code == 0
    rms_norm = """
        double squares = 0;
        for (int64_t j = 0; j < x_dim1; ++j) squares += std::pow(x[i / x_dim1 * x_dim1 + j], 2);
        out[i] = x[i] / std::sqrt(squares / x_dim1 + 1e-6) * weight[i % x_dim1];
    """
    Path("filled").mkdir()
    Path("filled/model.py").write_text(Path("empty/model.py").read_text())
    Path("filled/kernel.cpp").write_text(Path("empty/kernel.cpp").read_text().replace("out[i] = 0;", rms_norm))
    empty, filled = verdicts("my op", "empty", "filled", "--set", "rows=4,features=33")
    assert (empty["verdict"], filled["verdict"]) == ("wrong", "correct")


@needs_triton
@pytest.mark.slow
def test_a_triton_starter_runs_both_passes_and_is_correct_once_filled_in(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    Path("awkward.py").write_text(AWKWARD)
    assert kerneltui("new", "both", "--for", "awkward.py", "--language", "triton", "--backward").exit_code == 0
    assert verdicts("awkward.py", "both", "--backward")[0]["verdict"] == "wrong"
    Path("twice.py").write_text(PROBLEM)
    assert kerneltui("new", "mine", "--for", "twice.py", "--language", "triton").exit_code == 0
    filled = "tl.where((v := tl.load(x + i, i < count)) <= 0, 0, 2 * v)"
    Path("mine/kernel.py").write_text(
        Path("mine/kernel.py").read_text().replace("tl.zeros([BLOCK], tl.float32)", filled)
    )
    assert verdicts("twice.py", "mine")[0]["verdict"] == "correct"


def test_scalars_nested_weights_tuples_and_reserved_names_reach_the_kernel():
    Path("awkward.py").write_text(AWKWARD)
    assert kerneltui("new", "mine", "--for", "awkward.py", "--target", "cpu").exit_code == 0
    taken = parse_prototypes(Path("mine/kernel.cpp").read_text())["forward"].parameters
    assert [(p.name, p.type, p.pointer) for p in taken[:5]] == [
        ("new2", "float32", True),
        ("count2", "int64", True),
        ("scale", "float64", False),
        ("flip", "bool", False),
        ("layers_0_weight", "float32", True),
    ]
    (verdict,) = verdicts("awkward.py", "mine")
    assert verdict["verdict"] == "wrong", verdict["reason"]


@pytest.mark.parametrize("returns", [True, False])
def test_a_starter_may_write_the_inputs_that_forward_updates(returns):
    inputs = (TensorInfo("step", "3"), *(TensorInfo(name, "float32", (4,)) for name in ("key", "cache", "seen")))
    baseline = Baseline(
        Device("cpu", "any", ""),
        "fp32",
        "fp32",
        0,
        1,
        1,
        inputs=inputs,
        outputs=inputs[1:2] * returns,
        updated_inputs=(1, 2),
    )
    kernel, model = candidate_starter("p", baseline, "cpu").values()
    assert "const float* key," in kernel and "    float* cache," in kernel and " cache,\n" in model
    assert ("of out, and update cache, seen in place" if returns else "of cache, and update seen in place") in kernel
    assert model.endswith("return out\n" if returns else "return None\n")


@pytest.mark.skipif(not can_build("cuda"), reason="needs nvcc")
async def test_a_cuda_starter_compiles_and_takes_what_its_model_passes():
    device = Device("cuda", "A100", "sm_80")
    inputs = (TensorInfo("q", "bfloat16", (2, 3)), TensorInfo("float", "-3"), TensorInfo("mask", "bool", (3,)))
    outputs = (TensorInfo("output", "float16", (2, 3)), TensorInfo("output", "complex64", ()))
    baseline = Baseline(device, "tf32", "tf32", 0, 1, 1, inputs=inputs, outputs=outputs, gradients=("input 0",))
    files = candidate_starter("p", baseline, "cuda", backward=True)
    build = await Builder(device).build(Candidate(files["model.py"], files["kernel.cu"]))
    assert build.failure is None
    for name, half in zip(("forward", "backward"), files["model.py"].split("def backward"), strict=True):
        *taken, stream = parse_prototypes(files["kernel.cu"])[name].parameters
        assert stream.type == "stream"
        assert len(taken) == len(re.findall(r"^ {12}\S", half, re.M)) == 9


def test_a_starter_problem_takes_a_range_that_the_cpu_target_can_run():
    assert kerneltui("new", "wide.py", "--range", "rows=512..2**14").exit_code == 0
    problem = load_problem("wide.py").problem
    assert (ranges_of(problem, False), ranges_of(problem, True)) == ({"rows": (512, 16384)}, {"rows": (512, 1024)})


def test_a_backward_starter_passes_each_function_what_it_takes(monkeypatch):
    import torch

    inputs = (TensorInfo("x", "float32", (2, 8)), TensorInfo("scale", "0.5"), TensorInfo("ctx", "int64", (2,)))
    baseline = Baseline(
        Device("cpu", "CPU", "x86_64"), "fp32", "fp32", 0, 1, 1, inputs=inputs, gradients=("input 0", "bias"),
        outputs=(TensorInfo("output", "float32", (3, 8)),), weights=(TensorInfo("bias", "float32", (3,)),),
        timed_sizes=({"n": 1}, {"n": 8}),
    )  # fmt: skip
    files, counts, made = candidate_starter("p", baseline, "cpu", backward=True), {}, {}
    calls = {name: lambda *passed, name=name: counts.update({name: len(passed)}) for name in ("forward", "backward")}
    monkeypatch.setitem(sys.modules, "kernel", SimpleNamespace(**calls))
    monkeypatch.setitem(sys.modules, "problem", SimpleNamespace(Model=torch.nn.Linear))
    exec(files["model.py"], made)
    model, x = made["ModelNew"](1, 3), torch.ones(2, 5, requires_grad=True)
    (out := model(x, 0.5, torch.arange(2))).sum().backward()
    assert (out.shape, x.grad.shape, model.bias.grad.shape) == ((3, 5), (2, 5), (3,))
    assert counts == {name: len(taken.parameters) for name, taken in parse_prototypes(files["kernel.cpp"]).items()}


@pytest.mark.slow
def test_a_backward_starter_over_a_range_is_correct_once_its_todos_are_filled_in():
    Path("twice.py").write_text(PROBLEM.replace("torch.relu(x) * 2", "x * 2"))
    flags = ("--backward", "--range", "size=1..100")
    assert kerneltui("new", "mine", "--for", "twice.py", "--target", "cpu", *flags).exit_code == 0
    source = Path("mine/kernel.cpp").read_text().replace("out[i] = 0;", "out[i] = 2 * x[i];")
    Path("mine/kernel.cpp").write_text(source)
    assert verdicts("twice.py", "mine", *flags)[0]["verdict"] == "wrong"
    Path("mine/kernel.cpp").write_text(source.replace("grad_x[i] = 0;", "grad_x[i] = 2 * grad_out[i];"))
    [verdict] = verdicts("twice.py", "mine", *flags)
    assert verdict["verdict"] == "correct", verdict["reason"]
    assert verdict["shapes"][-1]["sizes"] == {"size": 100} and verdict["reference_peak_bytes"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mine/model.py"], "exists already"),
        (["mine", "--for", "softmax"], "exists already"),
        (["mine/model.py/deeper"], "a file stands where"),
        (["other.py", "--for", "softmax"], "give a folder"),
        (["other", "--for", "softmux"], "Did you mean softmax"),
        (["other", "--range", "features=1..8"], "only rows"),
        (["other", "--range", "rows=8"], "NAME=LOW..HIGH"),
        (["other", "--set", "rows=3"], "need --for"),
    ],
)
def test_bad_requests_are_refused_and_change_nothing(arguments, message):
    Path("mine").mkdir()
    Path("mine/model.py").write_text("precious")
    result = kerneltui("new", *arguments)
    assert result.exit_code == 2 and message in result.stderr
    assert {str(path): path.read_text() for path in Path().rglob("*.*")} == {"mine/model.py": "precious"}
