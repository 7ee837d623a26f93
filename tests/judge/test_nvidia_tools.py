"""What compute-sanitizer and Nsight Compute say."""

import asyncio

from kerneltui.hardware import nvml
from kerneltui.judge import nvidia_tools
from kerneltui.judge.counters import filters, read_launches, read_load
from kerneltui.judge.nvidia_tools import FINISHED, read_sanitizer
from kerneltui.records.counters import joined, parted
from kerneltui.records.verdict import KernelInfo


def test_only_a_reported_fault_fails_the_sanitizer():
    fault = "========= Invalid __global__ write of size 4 bytes\n=========     at rows+0x70\n"
    assert read_sanitizer(1, fault).detail == "Invalid __global__ write of size 4 bytes; at rows+0x70"
    logs = [(1, fault), (0, f"{FINISHED}\n========= ERROR SUMMARY: 0 errors"), (None, ""), (1, "Device not supported")]
    assert [read_sanitizer(*log).status for log in logs] == ["failed", "passed", "skipped", "skipped"]


def report_of(*launches):
    rows = [("ID", "Kernel Name", "Block Size", "Grid Size", "Metric Name", "Metric Value")]
    for number, (name, nanoseconds) in enumerate(launches):
        launch = number, name, "(384, 1, 1)", "(132, 1, 1)"
        rows.append((*launch, "gpu__time_duration.sum", f"{nanoseconds:,}"))
        rows.append((*launch, "dram__throughput.avg.pct_of_peak_sustained_elapsed", f"8{number}.25"))
        rows.append((*launch, "sm__cycles_elapsed.avg.per_second", "1,755,000,123.5"))
        rows.append((*launch, "lts__throughput.avg.pct_of_peak_sustained_elapsed", "n/a"))
    return "==PROF== Connected\n" + "\n".join(",".join(f'"{cell}"' for cell in row) for row in rows)


def test_every_launch_that_matters_has_counters_and_like_ones_share_them():
    gemm = "void gemm<4>(float*)"
    first = report_of(("pack(float*)", 900), (gemm, 100_000), (gemm, 300_000), (gemm, 104_000))
    launches = read_launches([first, report_of(("step(int)", 50_000))])
    assert [(one["kernel"], one.get("which of its launches")) for one in launches] == [
        ("gemm<4>", "2"),
        ("gemm<4>", "1, 3"),
        ("step", None),
    ]
    assert launches[2] == {
        "kernel": "step",
        "time alone, ms": "0.05",
        "clock, MHz": "1755",
        "memory throughput, % of peak": "80.2",
    }
    assert parted(joined(launches, {"power, W": "690"})) == (launches, {"power, W": "690"})
    assert joined(read_launches(["==ERROR== ERR_NVGPUCTRPERM", ""]), read_load([])) == {}


def test_ncu_is_asked_only_about_own_kernels_that_matter_and_a_loop_does_not_crowd_them_out():
    kernels = [
        KernelInfo("step", time_ms=5, launches=500),
        KernelInfo("kt::gemm_kernel<A::B, 1>", time_ms=2, launches=12),
        KernelInfo("at::native::reduce_kernel<4>", False, time_ms=2, launches=1),
        KernelInfo("last", time_ms=1, launches=1),
        KernelInfo("(3 others)", time_ms=1),
        KernelInfo("tiny", time_ms=0.01, launches=1),
    ]
    assert filters(kernels) == [
        ["--kernel-name", r"regex:\b(last|gemm_kernel)\b", "--launch-count", "32"],
        ["--kernel-name", r"regex:\b(step)\b", "--launch-count", "8"],
    ]
    assert filters([]) == [["--launch-count", "8"]]


async def test_the_card_is_read_only_while_it_is_kept_busy(tmp_path, monkeypatch):
    marker, clocks, readings = tmp_path / "loaded", iter([1400, 1500, 1410]), []

    def load(card):
        assert marker.exists()
        return nvml.Load(next(clocks), 1980, None, 700.0, (nvml.POWER_CAP,))

    monkeypatch.setattr(nvml, "load", load)
    loop = asyncio.get_running_loop()
    loop.call_later(0.01, marker.touch)
    await nvidia_tools._read_card(None, marker, loop.create_future(), readings)
    assert not marker.exists()
    assert read_load(readings) == {
        "clock, MHz": "1410",
        "top clock, MHz": "1980",
        "power limit, W": "700",
        "held back by": "power cap",
    }
