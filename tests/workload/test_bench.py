import sys

import pytest
import torch

from kerneltui.hardware.locks import CPU, DeviceLock
from kerneltui.workload.worker.check.bench import Bench

PIPELINE = """
import torch

MODEL = torch.nn.Sequential(torch.nn.ReLU())

def get_model():
    return MODEL

def run(model):
    return MODEL(torch.ones(1))
"""


@pytest.fixture
def bench_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in (("path", [*sys.path]), ("argv", [*sys.argv]), ("dont_write_bytecode", True)):
        monkeypatch.setattr(sys, name, value)

    def make(source):
        (path := tmp_path / "benched_work.py").write_text(source)
        return Bench(path, "cpu", DeviceLock(CPU))

    yield make
    sys.modules.pop("benched_work", None)


def test_a_workload_that_holds_its_model_as_a_pipeline_does_runs_the_copy(bench_of):
    bench = bench_of(PIPELINE)
    patched = bench.copy()
    patched[0].forward = torch.neg
    assert [bench.run(model).item() for model in (patched, bench.copy(), patched)] == [-1, 1, -1]
    assert bench.model(torch.ones(1)).item() == 1
