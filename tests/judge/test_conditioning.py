"""Inputs that cancel by chance excuse their rounding error, and nothing else."""

import random
import secrets
import sys

import pytest

from kerneltui.judge.worker.case import Case
from kerneltui.judge.worker.cpu import CpuBackend
from kerneltui.judge.worker.reference import Reference
from kerneltui.judge.worker.variations import Spread
from tests.judge.kit import problem

SMALL = Spread(0, 1e-3)
USUAL_SUM = 1e-3 * 4096**0.5


@pytest.fixture
def case(tmp_path, monkeypatch):
    """Makes a seeded draw that adds up to `total` times the usual sum."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "problem", None)
    monkeypatch.setattr(secrets, "randbits", random.Random(1).getrandbits)

    def make(forward, total):
        (tmp_path / "problem.py").write_text(problem(forward, rows=1, cols=4096).source)
        reference = Reference(tmp_path, {}, "", CpuBackend())
        [x] = reference.draw(SMALL)
        x += (total * USUAL_SUM - x.double().sum()) / x.numel()
        reference.outputs = reference.eager([x])
        return Case(reference, [x], SMALL)

    return make


@pytest.mark.parametrize("use", ["{}", "x * {}", "x / {}"])
@pytest.mark.parametrize(
    ("total", "error", "status"),
    [(0.02, 1e-5, "passed"), (0.002, 1e-5, "passed"), (0.02, 3e-4, "failed"), (1.0, 8e-5, "failed")],
)
def test_a_sum_is_held_to_the_error_that_its_usual_size_allows(case, use, total, error, status):
    drawn = case("return " + use.format("x.sum()"), total)
    [x] = drawn.inputs
    got = eval(use.format("off"), {"x": x, "off": (x.double().sum() + error * USUAL_SUM).float()})
    check = drawn.check("small values", [got], "fp32")
    assert check.error > check.allowed
    assert check.status == status


def test_cancelling_on_every_draw_is_no_bad_luck(case):
    reference = case("return x - x.mean()", 1.0).reference
    drawn = Case.drawn(reference, Spread(1e3, 0.1))
    check = drawn.check("large mean", [(drawn.answer[0] + 0.01).float()], "fp32")
    assert (check.status, check.error) == ("failed", pytest.approx(0.1, rel=0.1))
