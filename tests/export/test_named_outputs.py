"""A forward that returns a dictionary, a dataclass, an object, or a Hugging Face output."""

import importlib.util
import json
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from kerneltui.cli import cli
from kerneltui.judge.worker.common.tensors import output_leaves, output_names
from kerneltui.records.candidate import Candidate
from tests.export.kit import import_package, reference_of, served
from tests.export.test_problems import candidate, compiled, source

pytestmark = pytest.mark.filterwarnings("ignore")

KINDS = """\
import collections, dataclasses


@dataclasses.dataclass(frozen=True, slots=True)
class Result:
    twice: object
    name: str
    loss: object = None


class Cache:
    def __init__(self, keys):
        self.layers, self.ready, self.dtype = [keys], True, keys.dtype

"""
HUGGING_FACE = (
    "from transformers import DynamicCache\nfrom transformers.modeling_outputs import CausalLMOutputWithPast\n"
)
needs_transformers = pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")


def test_what_is_no_tensor_is_named_with_what_to_do():
    cpu, loop = torch.device("cpu"), {}
    with pytest.raises(TypeError, match=r"returned a set as found\.1\. It must return tensors"):
        output_leaves({"found": [torch.ones(1), {2}]}, cpu)
    loop["self"] = loop
    with pytest.raises(TypeError, match="holds itself"):
        output_leaves(loop, cpu)
    assert output_names(({"b": 1, "a": [None, 2.0], "c": "text"}, torch.ones(1))) == ["0.a.1", "0.b", ""]


@pytest.mark.parametrize("wrap", [lambda model: model, pytest.param(compiled, marks=pytest.mark.slow)])
def test_an_export_returns_the_references_kinds_for_a_candidates_dictionaries(exported, wrap, no_gradients):
    problem = KINDS + source("return Result(x * 2, 'twice'), collections.OrderedDict(z=Cache(x + 1), a=x - 1)")
    written = candidate("return {'twice': x * 2}, {'a': x - 1, 'z': {'layers': (x + 1,)}}")
    package, x = exported(problem, written, facts={"keeps_weights": False}), torch.randn(4, 8)
    want = reference_of(package)()(x)
    with served(package):
        result, more = wrap(package.ModelNew().eval())(x)
    assert (type(result), type(more), type(more["z"])) == (type(want[0]), type(want[1]), type(want[1]["z"]))
    assert (result.name, result.loss, list(more), more["z"].ready) == ("twice", None, ["z", "a"], True)
    torch.testing.assert_close([result.twice, more["a"], more["z"].layers], [x * 2, x - 1, [x + 1]])


@pytest.mark.slow
@needs_transformers
@pytest.mark.parametrize("wrap", [lambda model: model, compiled])
def test_an_export_returns_a_hugging_face_output_with_a_cache_that_works(exported, wrap, no_gradients):
    forward = "c = DynamicCache(); c.update(x + 1, x + 2, 0); return CausalLMOutputWithPast(None, x * 2, c)"
    problem = HUGGING_FACE + source(forward, "[torch.randn(1, 2, 4, 8)]")
    package = exported(problem, Candidate("from problem import Model as ModelNew\n"), facts={"keeps_weights": False})
    x = torch.randn(1, 2, 4, 8)
    with served(package):
        out = wrap(package.ModelNew().eval())(x)
    assert type(out).__name__ == "CausalLMOutputWithPast" and list(out) == ["logits", "past_key_values"]
    assert out.loss is None and torch.equal(out[0], x * 2) and torch.equal(out.logits, x * 2)
    assert torch.equal(out.past_key_values.update(x, x, 0)[1], torch.cat([x + 2, x], 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("top", "forward", "flags"),
    [
        (KINDS, "Result(x * 2, 'twice')", ["--backward"]),
        (KINDS, "{'twice': Cache(x * 2)}", []),
        pytest.param(HUGGING_FACE, "CausalLMOutputWithPast(logits=x * 2)", [], marks=needs_transformers),
    ],
    ids=["dataclass", "object", "hugging face"],
)
def test_from_the_starter_to_an_export(tmp_path, monkeypatch, top, forward, flags):
    def kerneltui(*arguments):
        return CliRunner().invoke(cli, arguments, catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    Path("named.py").write_text(top + source(f"return {forward}"))
    flags = [*flags, "--target", "cpu"]
    assert kerneltui("new", "mine", "--for", "named.py", *flags).exit_code == 0
    kernel, model = (Path("mine", name).read_text() for name in ("kernel.cpp", "model.py"))
    kernel = kernel.replace("out[i] = 0;", "out[i] = 2 * x[i];").replace(
        "grad_x[i] = 0;", "grad_x[i] = 2 * grad_out[i];"
    )
    Path("mine/kernel.cpp").write_text(kernel)
    if "--backward" not in flags:
        Path("mine/model.py").write_text(model.replace("return {'", "return {'mis"))
        assert "is named mis" in json.loads(kerneltui("eval", "named.py", "mine", "--json", *flags).stdout)["reason"]
        Path("mine/model.py").write_text(model)
    assert (ran := kerneltui("run", "named.py", "--seed", "mine", *flags)).exit_code == 0, ran.output
    name = f"named_{tmp_path.name[-1]}"
    assert kerneltui("export", "named", "--as", "module", "--out", "out", "--package", name).exit_code == 0
    package, training = import_package(tmp_path / "out" / name), "--backward" in flags
    x = torch.randn(4, 8, requires_grad=training)
    with served(package), torch.set_grad_enabled(training):
        got = package.ModelNew().train(training)(x)
    [leaf], want = output_leaves(got, x.device), reference_of(package)()(x)
    assert type(got) is type(want) and torch.equal(leaf, x * 2)
    assert not training or torch.autograd.grad(leaf.sum(), x)[0].eq(2).all()
