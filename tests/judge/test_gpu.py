"""What only a GPU can show."""

import pytest

from kerneltui.hardware import nvml
from kerneltui.hardware.locks import DeviceLock
from tests.judge.kit import CALL, SOFTMAX, SOFTMAX_PROBLEM, XY, Court, model, problem

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def court():
    with Court("cuda", SOFTMAX_PROBLEM) as court:
        yield court


def test_a_card_gives_readings(court):
    (sample,) = court.run(court.pool.samples())
    assert sample.name == nvml.cards()[0].name and 0 < sample.memory_used < sample.memory_total


def test_work_on_another_stream_is_charged(court):
    spin = "long long start = clock64(); while (clock64() - start < 6000000) {}\n"  # 2 ms even at 3 GHz
    forward = "y = torch.empty_like(x)\nwith torch.cuda.stream(side):\n    kernel.run(x, y, *x.shape)\nreturn y"
    verdict = court.judge(model(forward, top="side = torch.cuda.Stream()"), court.rows(XY, spin + SOFTMAX))
    assert verdict.outcome == "correct" and verdict.timing.time_ms > 2


def test_the_clock_for_drivers_before_12_5_charges_another_stream_too():
    import torch

    from kerneltui.judge.worker.device.cuda import CudaBackend
    from kerneltui.judge.worker.device.interface import clock

    def spin_on(stream):
        stream.wait_stream(torch.cuda.default_stream())  # as it must, since the inputs arrive there
        with torch.cuda.stream(stream):
            torch.cuda._sleep(6_000_000)  # 2 ms even at 3 GHz

    with DeviceLock(nvml.cards()[0].uuid).held("alone"):
        backend, side = CudaBackend(), torch.cuda.Stream()
        backend._joins = False
        assert clock(backend, lambda: spin_on(torch.cuda.default_stream())) > 2
        assert clock(backend, lambda: spin_on(side)) > 2


def test_answers_that_do_not_fit_in_float64_are_float32_and_say_so():
    forward = "x.new_empty(torch.cuda.get_device_properties(0).total_memory // 7)\nreturn torch.softmax(x, -1)"
    with Court("cuda", problem(forward)) as court:
        verdict = court.judge(model(CALL), court.rows(XY, SOFTMAX))
        assert "float32, because in float64 it does not fit" in court.baseline.notes[0]
        assert verdict.outcome == "correct" and any("float32 answers" in warning for warning in verdict.warnings)
        with DeviceLock(nvml.cards()[0].uuid).held("alone"):
            idle = nvml.sample(nvml.cards()[0])
        assert idle.memory_used < idle.memory_total / 2  # the judge kept none of that block
        assert court.judge(model(CALL), court.rows(XY, SOFTMAX + "if (r == 20) out[100] *= 2;")).outcome == "wrong"


def test_slow_python_is_charged_though_the_gpu_waits_for_it(court):
    for seconds in (0.001, 0.004):
        verdict = court.judge(model(f"time.sleep({seconds})\n" + CALL, top="import time"), court.rows(XY, SOFTMAX))
        assert verdict.timing.time_ms > 1000 * seconds - 0.31


def test_a_launch_error_is_an_exception(court):
    verdict = court.judge(model(CALL), court.rows(XY, SOFTMAX).replace("32, 0, stream", "2048, 0, stream"))
    assert verdict.outcome == "crashed" and "kernel.run: CUDA error: invalid" in verdict.reason


def test_a_new_best_is_sanitized_and_profiled(court):
    build = court.build(model(CALL), court.rows(XY, SOFTMAX))
    verdict = court.run(court.pool.judge(build, confirm=True))
    (kernel,) = verdict.kernels
    assert (kernel.name, kernel.own, kernel.block, kernel.spill_bytes) == ("each_row", True, (32, 1, 1), 0)
    assert verdict.confirmed and verdict.checks[-1].name == "sanitizer"
    if "not installed" in verdict.checks[-1].detail:
        pytest.skip("compute-sanitizer is not installed")
    assert verdict.checks[-1].status == "passed", verdict.checks[-1]
    stray_read = SOFTMAX + "if (((volatile const float*)in)[cols + 3] == 12345.f) out[0] = 0;"
    verdict = court.judge(model(CALL), court.rows(XY, stray_read), confirm=True)
    assert verdict.outcome == "wrong" and "sanitizer: Invalid __global__ read" in verdict.reason


def test_counters_are_not_those_of_a_first_call_that_repacks(court):
    repack = "self.packed = getattr(self, 'packed', 0) or torch.ones(1 << 27, device='cuda').sum().item()\n"
    counters = court.run(court.pool.counters(court.build(model(repack + CALL), court.rows(XY, SOFTMAX))))
    if "kernel" not in counters:
        pytest.skip("ncu is absent or not allowed")
    assert counters["kernel"] == "each_row" and float(counters["achieved occupancy, %"]) > 0


def test_a_tf32_reference_sets_the_grade_and_cudnn_may_not_do_the_work():
    reference = problem("return self.conv(x)", "torch.randn(8, 64, 32, 32)", init="self.conv = nn.Conv2d(64, 64, 3)")
    copy = "for (int c = 0; c < cols; c++) y[r * cols + c] = x[r * cols + c];"
    forward = "x = self.conv(x).contiguous()\ny = torch.empty_like(x)\nkernel.run(x, y, 512, 900)\nreturn y"
    with Court("cuda", reference) as court:
        assert court.baseline.grade == ("tf32" if int(court.baseline.device.arch[3:]) >= 80 else "fp32")
        assert court.judge(model(forward), court.rows(XY, copy)).outcome == "rejected"
