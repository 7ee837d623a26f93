"""An export over ranges runs the kernel on just those inputs that the problem gives at some size in them."""

import functools
import importlib
import itertools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from kerneltui.records.candidate import Candidate
from tests.export.kit import import_package, reference_of, served, timings, write_package
from tests.export.test_package import checked

pytestmark = [pytest.mark.usefixtures("no_gradients"), pytest.mark.filterwarnings("ignore")]
PROBLEM = """\
import torch
torch.manual_seed(0)
batch, seq = 2, 8
twice = 2 * seq

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(4))

    def forward(self, x, *rest):
        {body}

get_inputs = lambda: [{inputs}]
get_init_inputs = lambda: []
"""
BODY = "return x * self.gain + rest[0].sum() + rest[1]"
INPUTS = "torch.randn(seq, 4), torch.randn(twice + 1), seq"
RANGES = {"seq": (1, 300)}
GROWS_ITS_SCRATCH = """
SCRATCH = []
class ModelNew(Model):
    def forward(self, x):
        if not SCRATCH or len(SCRATCH[0]) < len(x):
            SCRATCH[:] = [x.new_empty(x.shape)]
        return SCRATCH[0][: len(x)].copy_(x) * self.gain
"""
GROWING = {"inputs": "torch.randn(seq, 4)", "body": "return x * self.gain", "model": GROWS_ITS_SCRATCH}


def ranged(folder, ranges=RANGES, inputs=INPUTS, body=BODY, model="class ModelNew(Model): ...", **options):
    candidate = Candidate(f"from problem import Model\n{model}\n", "")
    source = PROBLEM.format(inputs=inputs, body=body)
    package = import_package(write_package(folder, source, candidate, ranges=ranges, **options))
    model, reference = package.ModelNew(), reference_of(package)()
    model.load_state_dict(reference.state_dict())
    return model, reference, package


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    """PyTorch was faster at the two smallest timed sizes, 1 and 3, and it was a tie at the largest."""
    shapes = timings(RANGES, lambda seq: 0.5 if seq < 4 else 0.995 if seq == 300 else 2)
    return ranged(tmp_path_factory.mktemp("ranged"), facts={"shapes": shapes}, also=({"seq": "500"},))


def inputs_at(seq):
    return torch.randn(seq, 4), torch.randn(2 * seq + 1), seq


def agree(model, reference, *inputs):
    torch.testing.assert_close(model(*inputs), reference(*inputs), check_stride=True)


def test_it_serves_the_whole_range_without_running_the_problem_again(usual, monkeypatch):
    model, reference, package = usual
    monkeypatch.setattr(package.runtime.drop_in.ranged, "problem_with", None)
    with served(package):
        for seq in (*range(4, 301), 500, 7):
            agree(model, reference, *inputs_at(seq))
    with served(package, "slower"):
        for seq in (1, 2, 1):
            agree(model, reference, *inputs_at(seq))


@pytest.mark.parametrize(
    "inputs",
    [
        inputs_at(301),
        inputs_at(0),
        (torch.randn(9, 4), torch.randn(21), 9),
        (torch.randn(9, 4), torch.randn(19), 10),
        (torch.randn(9, 4), torch.randn(19), 9.0),
        (torch.randn(9, 1), torch.randn(19), 9),
        (torch.randn(9, 8)[:, :4], torch.randn(19), 9),
        (torch.randn(9, 4).double(), torch.randn(19), 9),
        (*inputs_at(9), None),
    ],
)
def test_inputs_that_no_size_gives_fall_back(usual, inputs):
    model, reference, package = usual
    for _ in range(3):
        agree(model, reference, *inputs_at(9))
    with served(package, "inputs"):
        agree(model, reference, *inputs)


def test_a_change_after_a_call_is_seen_at_every_size(usual):
    _, reference, package = usual
    model = package.ModelNew()
    for seq in (5, 6, 7):
        model(*inputs_at(seq))
    model.gain.data = reference.gain.detach().clone()
    with served(package):
        agree(model, reference, *inputs_at(8))
        agree(model, reference, torch.randn(37)[1:].view(9, 4), torch.randn(19), 9)
    with torch.enable_grad(), served(package, "gradients"):
        assert model(*inputs_at(8)).requires_grad
    with torch.autocast("cpu"), served(package, "autocast"):
        model(*inputs_at(8))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_dynamic_graph_serves_the_range(usual, backend):
    model, reference, package = usual
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    run = torch.compile(lambda *inputs: model(*inputs) * 2, backend=counter, fullgraph=True, dynamic=True)
    check = functools.partial(agree, run, lambda *inputs: reference(*inputs) * 2)
    with served(package):
        for seq in (17, 4, 300, 64, 5):
            check(*inputs_at(seq))
    with served(package, "inputs"):
        check(torch.randn(9, 4), torch.randn(21), 9)
    assert counter.frame_count == 1
    with served(package, "inputs"):
        for seq in (301, 400):
            check(*inputs_at(seq))
    with served(package, "slower"):
        check(*inputs_at(2))
    assert counter.frame_count == 3


@pytest.mark.slow
def test_a_program_with_a_dynamic_size_holds_the_kernel(tmp_path):
    model, reference, package = ranged(tmp_path, inputs="torch.randn(seq, 4)", body="return (x * self.gain).T")
    example, sizes = torch.randn(6, 4), torch.export.ShapesCollection()
    sizes[example] = {0: torch.export.Dim("n")}
    program = torch.export.export(model, (example,), dynamic_shapes=sizes).module()
    for cause, seq in (("kernel", 33), ("inputs", 301)):
        with served(package, cause):
            agree(program, reference, torch.randn(seq, 4))


@pytest.mark.parametrize(
    "rows",
    [
        "batch * seq",
        *(
            pytest.param(rows, marks=pytest.mark.slow)
            for rows in ("(seq + 3) // 4 * 4 + 40 * batch", "30 - seq", "seq if seq % 3 else 50", "len(range(seq)) * 2")
        ),
    ],
)
def test_derived_sizes_are_served_exactly(tmp_path, rows):
    ranges = {"batch": (1, 3), "seq": (2, 13)}
    model, reference, package = ranged(tmp_path, ranges, f"torch.randn({rows}, 4)", "return x * self.gain")
    verified = {eval(rows, {"batch": b, "seq": s}) for b, s in itertools.product(range(1, 4), range(2, 14))}
    state = torch.get_rng_state()
    for size in range(1, 140):
        with served(package, "kernel" if size in verified else "inputs"):
            agree(model, reference, torch.ones(size, 4))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
def test_updates_and_views_follow_the_size(tmp_path):
    body = "rest[0][-1] = x[0] * self.gain; return rest[0][1:], x + 1"
    model, reference, package = ranged(tmp_path, {"seq": (2, 40)}, "torch.randn(1, 4), torch.randn(seq, 4)", body)
    with served(package):
        for seq in (2, 9, 40, 9):
            x, cache = torch.randn(1, 4), torch.randn(seq, 4)
            got, wanted = model(x, cache), reference(x, other := cache.clone())
            torch.testing.assert_close((got, cache), (wanted, other))
            assert got[0].data_ptr() == cache[1:].data_ptr()


@pytest.mark.slow
def test_compiled_it_updates_a_cache_and_leaves_slower_corners_to_pytorch(tmp_path):
    ranges, body = {"batch": (2, 9), "seq": (2, 40)}, "rest[0][:, -1] = x * self.gain; return rest[0].sum(1)"
    facts = {"shapes": timings(ranges, lambda batch, seq: 0.5 if (batch, seq) == (9, 2) else 2)}
    model, reference, package = ranged(
        tmp_path, ranges, "torch.randn(batch, 4), torch.randn(batch, seq, 4)", body, facts=facts
    )
    torch.compiler.reset()
    run = torch.compile(model, fullgraph=True, dynamic=True)
    for cause, batch, seq in (("kernel", 5, 30), ("slower", 9, 2), ("slower", 8, 2), ("kernel", 2, 3)):
        x, cache = torch.randn(batch, 4), torch.randn(batch, seq, 4)
        with served(package, cause):
            torch.testing.assert_close((run(x, cache), cache), (reference(x, other := cache.clone()), other))


@pytest.mark.slow
def test_a_result_never_shares_an_inputs_memory_at_some_size(tmp_path):
    model = "class ModelNew(Model):\n def forward(self, x): return x[0] if len(x) == 1 else x.sum(0)"
    model, _, package = ranged(tmp_path, inputs="torch.randn(seq, 4)", body="return x.sum(0)", model=model)
    with served(package):
        for seq in (5, 5, 5, 1):
            assert model(x := torch.randn(seq, 4)).data_ptr() != x.data_ptr()


@pytest.mark.slow
def test_its_check_covers_the_range(tmp_path, monkeypatch, capsys):
    shapes = timings(RANGES, lambda seq: 0.5 if seq < 4 else 2)
    assert not checked(ranged(tmp_path, facts={"shapes": shapes})[2], monkeypatch, "--mode", "all")
    assert all(f"seq={seq}: correct" in text for text in [capsys.readouterr().out] for seq in (1, 2, 299, 300))
    wrong = "class ModelNew(Model):\n def forward(self, x, *r): return super().forward(x, *r) + (len(x) == 299)"
    assert checked(ranged(tmp_path, model=wrong)[2], monkeypatch) == 1
    assert "seq=299: WRONG" in capsys.readouterr().out


@pytest.mark.gpu
def test_on_a_gpu_the_compilers_graphs_hold_the_kernel_and_a_users_the_reference(tmp_path):
    model, reference, package = ranged(tmp_path, **GROWING, target="cuda")
    model, reference, graph = model.cuda(), reference.cuda(), torch.cuda.CUDAGraph()
    torch.compiler.reset()
    run = torch.compile(lambda x: model(x + 1) - 1, fullgraph=True, dynamic=True, mode="reduce-overhead")
    with served(package):
        for seq in (9, 9, 9, 300, 300, 300, 1, 17, 9):
            agree(model, reference, x := torch.randn(seq, 4, device="cuda"))
            agree(run, lambda x: reference(x + 1) - 1, x)
    calls = package.stats()["kernel"]
    agree(run, lambda x: reference(x + 1) - 1, x)
    assert package.stats()["kernel"] == calls  # a replay
    with served(package, "capture"), torch.cuda.graph(graph):
        y = model(x)
    graph.replay()
    torch.testing.assert_close(y, reference(x))


def test_for_the_compilers_graphs_no_size_moves_the_scratch_of_another(tmp_path, monkeypatch):
    model, reference, package = ranged(tmp_path, **GROWING)
    runtime = package.runtime.drop_in
    monkeypatch.setattr(runtime.traced, "_compiler_makes_graphs", lambda device: True)
    monkeypatch.setattr(runtime.traced, "_MOST_HELD_SIZES", 2)
    run = torch.compile(lambda x: model(x), fullgraph=True, dynamic=True, backend="eager")
    with served(package):
        for seq in (9, 300, 17, 20, 9):
            agree(run, reference, torch.randn(seq, 4))
    instances = runtime.operators.kept_for([model.gain]).instances._live.values()
    scratch = [(len(one._forward.__globals__["SCRATCH"][0]), one.capturable) for one in instances]
    assert scratch == [(9, True), (300, True), (20, False)]


def test_a_point_is_found_in_few_steps(usual):
    solver_of = importlib.import_module(f"{usual[2].__name__}.runtime.drop_in.points").Solver
    asked = []

    def numbers_at(point):
        asked.append(point)
        return 2, point[0] * point[1], point[1] ** 2

    solver = solver_of([(1, 2**31 - 1)] * 2, numbers_at)
    asked.clear()
    assert next(solver.points(numbers_at((77, 123_456)), 64)) == (77, 123_456) and len(asked) < 100
