"""The arithmetic of errors and timings."""

from types import SimpleNamespace

import psutil
import pynvml
import pytest
import torch

from kerneltui.hardware import cpu, nvml
from kerneltui.judge.worker.accuracy import compare
from kerneltui.judge.worker.accuracy.reference import precision
from kerneltui.judge.worker.device.interface import Reading
from kerneltui.judge.worker.runner.launches import occupancy
from kerneltui.judge.worker.timing import medians
from kerneltui.records.hardware import Device
from kerneltui.records.verdict import Timing
from kerneltui.runtime.weights import pair
from tests.judge.kit import CALL, SOFTMAX, XY, Court, model, problem

CARDS = [nvml.Card(0, "GPU-aa", "A"), nvml.Card(1, "GPU-ab", "A"), nvml.Card(2, "GPU-c", "A")]


def test_errors_are_found_across_chunks():
    want = torch.ones(1_200_000, dtype=torch.float64)
    got = want.float()
    got[1_100_000] = 3
    assert compare.measure(got, want) == compare.Errors(pytest.approx(2 / 1_200_000**0.5), 1.0, 0, 1_100_000)
    assert not compare.close(got, want, compare.floor("bf16"))
    got[600_000] = got[700_000] = want[700_000] = float("inf")
    found = compare.measure(got, want)
    assert (found.broken, found.place) == (1, 600_000)


def test_a_reference_that_casts_to_float_still_runs_in_float64():
    x = torch.rand(2, 3, 5, 4)
    with precision.widened(torch.float64):
        results = [x.float(), x.to(torch.float32), x + torch.ones(4), x.softmax(-1, dtype=torch.float16)]
        attended = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
    assert {result.dtype for result in results} == {torch.float64}
    wide = x.double()
    assert torch.allclose(attended, torch.nn.functional.scaled_dot_product_attention(wide, wide, wide, is_causal=True))


def test_a_reference_that_fails_in_float64_gets_float32_answers_and_says_so():
    reference = problem("assert x.element_size() == 4\nreturn torch.softmax(x, -1)")
    with Court("cpu", reference) as court:
        verdict = court.judge(model(CALL), court.rows(XY, SOFTMAX))
    assert "Answers are computed in float32" in court.baseline.notes[0]
    assert verdict.outcome == "correct" and any("float32 answers" in warning for warning in verdict.warnings)


def test_weights_pair_by_name_then_by_shape_then_in_order():
    def weights(**shapes):
        return {name: torch.empty(size) for name, size in shapes.items()}

    pairs = pair(weights(a=1, b=1, c=2, d=3, e=3, f=4), weights(b=1, a=1, x=3, y=3, z=2))
    assert pairs == {"a": "a", "b": "b", "c": "z", "d": "x", "e": "y"}


def test_the_interval_of_a_median():
    assert medians.interval([9, 1, 8, 2, 7, 3, 6, 4, 5], 0.5) == (4.5, 1.5, 7.5)
    assert medians.interval(range(1, 41), 0) == (20.5, 14, 27)
    assert medians.interval([1.0] * 9, 0) == (1.0, 0.998, 1.002)


def test_the_lead_stays_unless_the_gpu_outran_python_in_every_warm_up():
    def series(*outran):
        made = medians.Series()
        for each in outran:
            made.add(Reading(0.1, 0.8, each))
        return made.lead, made.hidden_ms, made.times

    assert series(True, True, False, True) == (True, pytest.approx(0.5), [0.1])
    assert series(True, True, True, False) == (False, 0, [0.1])


@pytest.mark.parametrize(("training", "charged"), [(False, 1.2), (True, 0.5)])
def test_a_training_step_has_more_free_python_time(training, charged):
    series = medians.Series(training)
    for _ in range(medians.WARM_UP + 1):
        series.add(Reading(0.1, 1.5, False))
    assert series.hidden_ms == pytest.approx(charged)


def test_overlapping_intervals_are_a_tie():
    def timed(ms):
        return Timing(ms, ms - 0.1, ms + 0.1, 2, 2, 2)

    assert not timed(1.0).beats(timed(1.15)) and timed(1.0).beats(timed(1.25))


def test_occupancy():
    h100 = Device("cuda", "", "", registers_per_unit=65536, threads_per_unit=2048, shared_bytes_per_unit=233472)
    assert [occupancy(h100, *use) for use in ((1024, 64, 0), (256, 32, 0), (128, 32, 120_000))] == [0.5, 1, 0.0625]


@pytest.mark.parametrize(("patient", "tries"), [(True, [2, 3, 3, 3, 1, 3]), (False, [2, 3, 1, 3, 1, 3])])
def test_a_disturbed_timing_is_repeated_twice_at_most(patient, tries):
    repeats = medians.Repeats(patient)

    def count(disturbances, insist=False):
        left = list(disturbances)
        repeats.until_clean(lambda: left.pop(0), str.strip, insist)
        return len(disturbances) - len(left)

    assert [count("x xx"), count("xxxx"), count("xxxx"), count("xxxx", True), count(" xxx"), count("xxxx")] == tries


def test_other_load_on_the_cores_disturbs_a_timing(monkeypatch):
    lookout = medians.Lookout(None, [psutil.Process()])
    before = cpu.busy_seconds()
    monkeypatch.setattr(cpu, "busy_seconds", lambda: before + 1000)
    assert lookout.disturbance().startswith("other processes used")


@pytest.mark.parametrize(
    ("throttle", "busy", "gaps", "found"),
    [
        (0x4, [], False, ""),
        (0x40, [], False, "the GPU was throttled: heat"),
        (0, [77], False, "another process used the GPU"),
        (0, [], True, "another process used the GPU"),
    ],
)
def test_what_disturbed_a_timing_on_a_gpu(monkeypatch, throttle, busy, gaps, found):
    monkeypatch.setattr("kerneltui.judge.worker.device.cuda.takes_turns", lambda: gaps)
    answers = {
        pynvml.nvmlDeviceGetCurrentClocksThrottleReasons: throttle,
        pynvml.nvmlDeviceGetComputeRunningProcesses: [SimpleNamespace(pid=77, usedGpuMemory=5)],
        pynvml.nvmlDeviceGetProcessUtilization: [SimpleNamespace(pid=pid, smUtil=40) for pid in busy],
    }
    monkeypatch.setattr(nvml, "_handle", lambda card: "handle")
    monkeypatch.setattr(nvml, "_ask", lambda query, *arguments: answers.get(query))
    assert medians.Lookout(CARDS[0], []).disturbance([1, 1, 1]) == found
    sample = nvml.sample(CARDS[0])
    assert (sample.others, sample.others_memory, sample.power_w, sample.utilization) == (1, 5, None, None)
