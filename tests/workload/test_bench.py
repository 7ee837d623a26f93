import sys

import pytest
import torch

from kerneltui.hardware.locks import CPU, DeviceLock
from kerneltui.workload.worker.check.bench import Bench
from kerneltui.workload.worker.check.effects import can_be_compared, effects_of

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


LAZY = """
import time, types, torch

class Cache:
    def __init__(self):
        self.keys = torch.ones(1)

def get_model():
    return torch.nn.LazyLinear(2)

def run(model):
    result = types.SimpleNamespace(images=[model(torch.ones(3))], seconds=time.time(), cache=Cache())
    result.again = types.SimpleNamespace(result=result)
    return result
"""


def test_a_lazy_model_is_copied_with_its_weights_and_a_plain_object_is_compared_by_its_tensors(bench_of):
    bench = bench_of(LAZY)
    first, second = (effects_of(bench, bench.copy()).outputs for _ in range(2))
    assert list(first) == ["the output.images[0]"]
    torch.testing.assert_close(first, second)
    assert can_be_compared(bench.run(bench.copy()))
    assert not can_be_compared([None, object()])
