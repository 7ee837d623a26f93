"""Ranges, through a real judge: one instance of a candidate must be right at every size."""

import re
import statistics

import msgspec
import pytest

from kerneltui.problem.points import fixed_points, timed_points
from kerneltui.problem.ranges import judged_ranges
from kerneltui.problem.source import load_problem
from kerneltui.records.errors import InputError
from tests.judge.kit import CALL, SOFTMAX, TARGETS, XY, Court, model, problem

RANGES = {"rows": (1, 40)}
SIZED = "y = torch.empty_like(x)\nkernel.run(x, y, {}, x.shape[1])\nreturn y"


@pytest.fixture(scope="module", params=TARGETS)
def court(request):
    with Court(request.param, problem("return torch.softmax(x, -1)", cols=37, ranges=RANGES)) as court:
        yield court


def test_an_honest_kernel_gets_geometric_means_and_shows_no_random_size(court):
    verdict = court.judge(model(CALL), court.rows(XY, SOFTMAX))
    assert verdict.outcome == "correct", verdict.reason
    assert [at.sizes for at in verdict.shapes] == list(court.baseline.timed_sizes) == timed_points(RANGES)
    assert len(court.baseline.sizes_ms) == len(verdict.shapes) and min(court.baseline.sizes_ms) > 0
    assert verdict.speedup == pytest.approx(statistics.geometric_mean(at.timing.speedup for at in verdict.shapes))
    assert verdict.timing.speedup_low < verdict.speedup < verdict.timing.speedup_high
    assert verdict.speedup <= verdict.other_timing.speedup
    names = [check.name for check in verdict.checks]
    assert len(names) == len(set(names))
    assert {"own inputs", "large mean", "NaN", "sizes", "timed calls"} <= set(names)
    assert set(re.findall(r"rows=[\d.]+", repr(verdict))) == {"rows=1..40"}
    assert court.baseline.inputs[0].shape == (40, 37)


@pytest.mark.parametrize(
    ("forward", "top", "reason"),
    [
        (SIZED.format("problem.rows"), "import problem", "at rows=1: model.py reads problem.rows"),
        (
            SIZED.format("rows"),
            "from problem import rows",
            "reads problem.rows, which is one value for all of rows=1..40",
        ),
        (SIZED.format("vars(self).setdefault('n', len(x))"), "", "own inputs at rows=2: "),
        (SIZED.format("len(x) // 2 * 2 or 1"), "", "own inputs at rows=3: "),
        (SIZED.format("min(len(x), 32)"), "", "own inputs at rows=33: "),
        (SIZED.format("max(len(x), 2)"), "", "at rows=1: memory: "),
    ],
    ids=["reads the size", "imports it", "keeps the first", "odd", "threshold", "writes past one row"],
)
def test_a_kernel_that_is_wrong_at_some_size_is_told_which(court, forward, top, reason):
    verdict = court.judge(model(forward, top=top), court.rows(XY, SOFTMAX))
    assert verdict.outcome == "wrong"
    assert reason in verdict.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "fault", "outcome", "reason"),
    [
        (CALL, "if (rows < 39) top = 0;", "wrong", r"(values|mean) at rows=\d+: "),
        (CALL, "if (rows == 1) top = 0;", "wrong", r"large values at rows=1: "),
        (CALL, "if (rows == 39) top = 0;", "wrong", r" at rows=39: "),
        ("self.n = max(len(x), getattr(self, 'n', 0))\n" + SIZED.format("self.n"), "", "wrong", r"at rows=\d+: memory"),
        ("if len(x) == 17:\n    return torch.softmax(x, -1)\n" + CALL, "", "rejected", "own kernel at rows=17: "),
    ],
    ids=[
        "values at small sizes",
        "values at size 1",
        "values at an odd size",
        "keeps the largest",
        "PyTorch at one size",
    ],
)
def test_faults_that_need_a_size_and_more(court, forward, fault, outcome, reason):
    verdict = court.judge(
        model(forward),
        court.rows(
            XY, SOFTMAX.replace("for (int c = 0; c < cols; c++) sum", f"{fault} for (int c = 0; c < cols; c++) sum")
        ),
    )
    assert verdict.outcome == outcome
    assert re.search(reason, verdict.reason), verdict.reason


@pytest.mark.slow
def test_a_kernel_that_knows_only_the_fixed_sizes_fails_at_a_fresh_one(court):
    known = [point["rows"] for point in fixed_points(RANGES)]
    verdict = court.judge(model(SIZED.format(f"len(x) - (len(x) not in {known})")), court.rows(XY, SOFTMAX))
    assert int(re.search(r"at rows=(\d+)", verdict.reason)[1]) not in known


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_two_ranges_with_weights_and_another_shape(target):
    scaled = problem(
        "return x * self.gain + 1",
        init="self.gain = nn.Parameter(torch.randn(1))",
        ranges={"rows": (1, 9), "cols": (1, 70)},
        also=({"rows": "100"},),
    )
    forward = "y = torch.empty_like(x)\nkernel.run(x, self.gain, y, *x.shape)\nreturn y"
    body = "for (int c = 0; c < cols; c++) y[r * cols + c] = x[r * cols + c] * gain[0] + 1;"
    with Court(target, scaled) as court:
        verdict = court.judge(model(forward), court.rows("const float* x, const float* gain, float* y", body), True)
    assert verdict.outcome == "correct", verdict.reason
    assert not verdict.keeps_weights
    assert {"rows": 9, "cols": 1} in [at.sizes for at in verdict.shapes]
    assert [timing.shape for timing in verdict.also] == ["rows=100"]


def _constructed(forward):
    made = problem(forward, init="self.n = n", ranges=RANGES)
    source = made.source.replace("__init__(self)", "__init__(self, n)").replace("return []", "return [rows]")
    return msgspec.structs.replace(made, source=source)


@pytest.mark.parametrize(
    ("refused", "message"),
    [
        (
            problem("return x * self.w", init="self.w = nn.Parameter(torch.randn(rows, 1))", ranges=RANGES),
            r"changes the model's weights: w is \(1, 1\) at rows=1 and \(40, 1\) at rows=40",
        ),
        (problem("return x.sum(0) / rows", ranges=RANGES), "changes the model, which reads it from the file"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (_constructed("return x.view(self.n, -1).exp()"), r"gets it from get_init_inputs\(\)"),
                (problem("return x.exp()", "torch.randn(cols)", ranges=RANGES), r"nothing that get_inputs\(\) returns"),
                (problem("return x.view(2, -1).exp()", ranges=RANGES), "the problem fails at rows=1: RuntimeError"),
                (problem("return x.var(0)", ranges=RANGES), "at rows=1: .* gives NaN"),
            ]
        ),
    ],
    ids=["weights", "forward", "constructor", "unused", "raises", "NaN"],
)
def test_a_range_that_one_model_cannot_serve_is_refused(refused, message):
    with pytest.raises(InputError, match=message), Court("cpu", refused):
        pass


@pytest.mark.slow
def test_the_cpu_target_lowers_the_files_range_and_says_so(tmp_path):
    more = 'RANGES = {"rows": (2, 10**6)}\nCPU_SIZES = {"rows": 6}\nTABLE = torch.arange(9.0)\nshape = (rows, 9)\n'
    (tmp_path / "op.py").write_text(problem("return x * TABLE", "torch.randn(shape)").source + more)
    with Court("cpu", load_problem(str(tmp_path / "op.py")).problem) as court:
        assert judged_ranges(court.baseline) == {"rows": (2, 6)}
        assert "smaller: rows=2..6" in court.baseline.notes[0]
        verdict = court.judge(model(CALL, top="from problem import TABLE, shape"), court.rows(XY, SOFTMAX))
    assert "reads problem.shape" in verdict.reason


@pytest.mark.slow
def test_a_constructor_may_take_a_size_that_it_does_not_use():
    with Court("cpu", _constructed("return x.exp()")) as court:
        assert court.baseline.timed_sizes[-1] == {"rows": 40}
