"""Problems and candidates of every form that the judge takes. Most candidates here are plain Python, to save builds."""

import importlib
import random
import sys
from types import SimpleNamespace

import pytest
import torch

from kerneltui.records.candidate import Candidate
from tests.export.kit import reference_of, served

pytestmark = [pytest.mark.usefixtures("no_gradients"), pytest.mark.filterwarnings("ignore")]


def source(forward, inputs="[torch.randn(4, 8)]", setup="", arguments="x"):
    return f"""\
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        {setup}

    def forward(self, {arguments}):
        {forward}


def get_inputs():
    return {inputs}


def get_init_inputs():
    return []
"""


def candidate(forward, setup="", arguments="x"):
    model = source(forward, setup=setup, arguments=arguments).replace("Model(nn.Module)", "ModelNew(Model)")
    return Candidate("from problem import Model\n" + model)


@pytest.fixture
def pair(exported):
    """An exported model, its reference and the package. By default the candidate is the reference."""

    def make(problem, written=None, **options):
        written = written or Candidate("from problem import Model as ModelNew\n")
        package = exported(problem, written, facts={"keeps_weights": False}, **options)
        torch.manual_seed(3)
        model = package.ModelNew().eval()
        torch.manual_seed(3)
        return model, reference_of(package)().eval(), package

    return make


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def same(*results):
    torch.testing.assert_close(*results, check_stride=True)
    return True


def test_an_update_in_place_is_never_lost(pair):
    forward = "store.mul_(0.5).add_(x); return store * store, store"
    one_pass = candidate("new = store * 0.5 + x; store.data.copy_(new); return [new * new, new]", arguments="x, store")
    model, reference, package = pair(
        source(forward, "[torch.randn(4, 8), torch.randn(4, 8)]", "", "x, store"), one_pass
    )
    for run in (model, compiled(model)):
        for start in (0, 0, 3):
            x, pool = torch.randn(4, 8), torch.randn(40)
            ours, theirs = (side[start : start + 32].view(4, 8) for side in (pool, pool.clone()))
            with served(package):
                result = run(x, ours)
            assert same(result, reference(x, theirs)) and same(ours, theirs) and ours._version > 0
            assert type(result) is tuple and result[1].data_ptr() == ours.data_ptr()
    for run in (lambda z: model(z, z[:]), compiled(lambda z: model(z, z))):
        with served(package, "inputs"):
            assert same(run(x.clone()), reference(*[x.clone()] * 2))
    with pytest.raises(RuntimeError, match="overlaps another"):
        compiled(lambda z: model(z.detach(), z))(x)
    overlapping, luck = sys.modules[f"{package.__name__}.runtime.drop_in.instance"].overlapping, random.Random(0)
    for _ in range(200):
        spans = [range(start := luck.randrange(30), start + luck.randrange(8)) for _ in range(4)]
        written = luck.sample(range(4), 2)
        expected = any(set(spans[one]) & set(spans[other]) for one in written for other in range(4) if other != one)
        assert overlapping(SimpleNamespace(written=written), [pool[it.start : it.stop] for it in spans]) == expected
    ours, theirs = torch.randn(2, 4, 8).repeat(2, 1, 1, 1)
    with served(package):
        assert same(compiled(lambda z: model(*z))(ours), reference(*theirs)) and same(ours, theirs)


@pytest.mark.parametrize(
    "inputs",
    ["torch.randn(4, 16)[:, 3:11]", "torch.randn(8).expand(4, 8)", "torch.randn(8, 4).T.to(torch.float8_e4m3fn)"],
)
def test_inputs_and_outputs_have_the_problems_own_strides(pair, inputs):
    model, reference, package = pair(source("return (x.float() * 2).T", f"[{inputs}]"))
    x = eval(inputs)
    with served(package):
        assert same(model(x), reference(x)) and same(compiled(model)(x), reference(x))
        assert importlib.import_module(f"{package.__name__}.runtime.drop_in.check").check(0, "eager", False, 1)
    with served(package, "inputs"):
        assert same(model(x.contiguous()), reference(x.contiguous()))


def test_a_result_has_the_references_form_and_memory_of_its_own(pair):
    problem = source("return {'z': x.clone(), 'a': (None, x[1:]), 'n': 3}")
    model, reference, package = pair(problem, candidate("return x[1:].clone(), torch.tensor(3), x"))
    x = torch.randn(4, 8)
    with served(package):
        result = model(x)
    assert same(result, reference(x)) and list(result) == ["z", "a", "n"] and type(result["n"]) is int
    assert result["z"].data_ptr() != x.data_ptr() and result["a"][1].data_ptr() == x[1:].data_ptr()
    with served(package, "transform"):
        assert same(compiled(model)(x), reference(x))


def test_compiled_it_promises_only_what_it_can_keep(pair):
    x = torch.randn(4, 8)
    for written in ("return (x * 2)[:, ::2].T", "return (x[:, ::2] * 2).T"):  # with PyTorch's gaps, and without
        model, reference, package = pair(source("return (x * 2)[:, ::2].T"), candidate(written))
        with served(package):
            (operator,) = package.runtime.drop_in.traced._OPERATORS.values()
            torch.library.opcheck(operator, (x, [], 0), test_utils=("test_schema", "test_faketensor"))
            assert same(operator(x, [], 0), reference(x).clone())
    model, reference, package = pair(source("return x[x > 0]"))
    with served(package):
        assert same(model(x), reference(x)) and same(model(-x), reference(-x))
    with served(package, "transform"):
        assert same(torch.compile(model, backend="eager")(x), reference(x))


def test_scalars_nests_and_keywords_are_part_of_the_call(pair):
    problem = source("return (x['a'] + x['b'][0]) * s", "[{'a': torch.ones(2), 'b': [torch.ones(2)]}, 2.0]", "", "x, s")
    model, reference, package = pair(problem)
    x = {"a": torch.randn(2), "b": [torch.randn(2)]}
    with served(package):
        for result in (model(x, 2.0), model(x, s=2.0), model(s=2.0, x=x), compiled(model)(x, s=2.0)):
            assert same(result, reference(x, 2.0))
    with served(package, "inputs"):
        for inputs in ((x, 3.0), (x, torch.tensor(2.0)), (x | {"b": x["b"] * 2}, 2.0)):
            assert same(model(*inputs), reference(*inputs))


@pytest.mark.parametrize("values", ["torch.arange(8.0)", "torch.randn(8)"])
def test_a_plain_tensor_attribute_must_hold_the_verified_values(pair, values):
    baked = candidate("return x * self.baked", "self.baked = self.mask.clone()")
    model, reference, package = pair(source("return x * self.mask", setup=f"self.mask = {values}"), baked)
    x, run = torch.randn(4, 8), compiled(model)
    with served(package):
        assert same(model(x), reference(x)) and same(model(x), reference(x))
    assert same(run(x), reference(x))
    model.mask.data.add_(1), reference.mask.add_(1)
    with served(package, "module"):
        assert same(model(x), reference(x)) and same(run(x), reference(x))


def test_settings_of_every_kind_are_watched(pair):
    setup = (
        "import functools, types, numpy; self.config = types.SimpleNamespace(power=2); self.table = numpy.ones(2); "
        "self.act, self.twice = functools.partial(nn.functional.leaky_relu, negative_slope=0.5), lambda y: y * 2"
    )
    forward = "return self.twice(self.act(x)) ** self.config.power * float(self.table[0])"
    model, reference, package = pair(source(forward, setup=setup + "; self.extra = []"))
    changes = [
        lambda side: setattr(side.config, "power", 3),
        lambda side: side.table.fill(5),
        lambda side: side.act.keywords.update(negative_slope=0.1),
        lambda side: setattr(side, "twice", lambda y: y * 3),
        lambda side: side.extra.extend([side.extra] * 2),
    ]
    for change in changes:
        x, model, reference = torch.randn(4, 8), type(model)(), type(reference)()
        with served(package):
            assert same(model(x), reference(x)) and same(model(x), reference(x))
        change(model), change(reference)
        with served(package, "module"):
            assert same(model(x), reference(x))


def test_an_attribute_that_the_reference_only_looks_for_counts(pair):
    setup = "import types; self.config = types.SimpleNamespace(power=2); "
    setup += "self.act, self.f = nn.functional.gelu, lambda y: -y"
    forward = "return self.f(self.act(x)) ** self.config.power / getattr(self, 'heat', 1)"
    model, reference, package = pair(source(forward, setup=setup))
    x, run = torch.randn(4, 8), compiled(model)
    with served(package):
        assert same(model(x), reference(x)) and same(run(x), reference(x))
    model.heat = reference.heat = 2
    with served(package, "module"):
        assert same(model(x), reference(x)) and same(run(x), reference(x))


@pytest.mark.parametrize(
    ("layer", "call", "modal"),
    [
        ("nn.LSTM(8, 8)", "self.layer(x)[0]", True),
        ("nn.BatchNorm1d(8)", "self.layer(x)", True),
        ("nn.TransformerEncoderLayer(8, 2, 8)", "self.layer(x)", True),
        ("nn.LayerNorm(8)", "self.layer(x) if x.sum() < 1e9 else x", True),
        ("nn.LayerNorm(8)", "self.layer(x)", False),
    ],
)
def test_torchs_layers_keep_the_kernel_and_training_matters_only_where_it_is_read(pair, layer, call, modal):
    model, reference, package = pair(source(f"return {call}", setup=f"self.layer = {layer}"))
    x = torch.randn(4, 8)
    with served(package):
        assert same(model(x), reference(x))
        for weight in (*model.parameters(), *reference.parameters()):
            weight.data.mul_(0.5)
        assert same(model(x), reference(x))
    with served(package, "training" if modal else "kernel"):
        model.train()(x)


@pytest.mark.parametrize(
    ("setup", "forward", "by"),
    [
        ("self.double()", "return x * self.w.float()", "kernel"),
        ("del self.unused", "return x * self.w", "kernel"),
        ("self.packed = self.w.data * 1; del self.w", "return x * self.packed", "weights"),
    ],
)
def test_a_candidate_may_hold_its_weights_in_its_own_way(pair, setup, forward, by):
    weights = "self.w, self.unused = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(3))"
    model, reference, package = pair(source("return x * self.w", setup=weights), candidate(forward, setup))
    with served(package, by):
        for x in torch.randn(4, 4, 8):
            assert same(model(x), reference(x))
            model.w.data.add_(1), reference.w.add_(1)


def test_frozen_models_do_not_share_what_a_kernel_packs_into_globals(exported):
    packing = "Model.packed = Model.packed if self.ready else self.w * 1; self.ready = True; return x * Model.packed"
    problem = source("return x * self.w", setup="self.w = nn.Parameter(torch.randn(8))")
    package = exported(problem, candidate(packing, "self.ready = False"))
    models, x = [package.ModelNew().freeze() for _ in range(2)], torch.randn(4, 8)
    with served(package):
        assert all(same(model(x), x * model.w) for model in models * 2)


def test_a_problem_with_files_keeps_its_names_to_itself(pair):
    files = {"parts/__init__.py": "from .sizes import ROWS\n", "parts/sizes.py": "ROWS = 4\n"}
    problem = "import parts.sizes\nfrom parts import ROWS\n" + source("return x + 1", "[torch.randn(ROWS, 8)]")
    model, _, package = pair(problem, files=files)
    with served(package):
        assert same(model(torch.zeros(4, 8)), torch.ones(4, 8))
    assert not {"kernel", "problem", "model", "parts"} & sys.modules.keys()


@pytest.mark.parametrize(
    ("switch", "on", "off"),
    [(torch.set_default_dtype, torch.float64, torch.float32), (torch.use_deterministic_algorithms, True, False)],
)
def test_a_switch_that_changes_pytorchs_result_falls_back_even_if_it_came_before_the_import(pair, switch, on, off):
    switch(on)
    try:
        model, reference, package = pair(source("return x * torch.full((8,), 0.1)"))
        with served(package, "settings"):
            assert same(model(x := torch.randn(4, 8, dtype=torch.float32)), reference(x))
    finally:
        switch(off)
    with served(package):
        assert same(model(x), reference(x))
