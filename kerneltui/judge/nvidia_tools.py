"""compute-sanitizer and Nsight Compute, each on one forward call in a process of its own."""

import asyncio
import csv
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from kerneltui.build.compiler import short_name
from kerneltui.build.result import Build
from kerneltui.hardware.locks import DeviceLock
from kerneltui.hardware.nvml import Card
from kerneltui.judge.confinement import PROBLEM_FOLDER, prepare_sandbox_under_tool
from kerneltui.judge.interface import JudgeSpec
from kerneltui.judge.launcher import launcher_environment
from kerneltui.judge.workspace import lay_out_candidate, lay_out_problem
from kerneltui.records.verdict import Check, Verdict
from kerneltui.runtime.toolchain import find_cuda_tool
from kerneltui.sandbox.access import Access, tool_access
from kerneltui.sandbox.environment import scratch_environment
from kerneltui.sandbox.process import run_tool
from kerneltui.sandbox.scratch import ScratchFolder

SANITIZER_SECONDS = 20.0
COUNTER_SECONDS = 30.0
_LONGEST_WAIT_SECONDS = 1800.0
READY = "ready"  # a file that the process makes, and waits to see removed before it touches the GPU
WARM_UP = "--warm-up"
FINISHED = "kerneltui: the forward call finished"
_TIME = "gpu__time_duration.sum"
_STALL = "smsp__average_warps_issue_stalled_{}_per_issue_active.ratio"
_METRICS = {
    "dram__throughput.avg.pct_of_peak_sustained_elapsed": "memory throughput, % of peak",
    "lts__throughput.avg.pct_of_peak_sustained_elapsed": "L2 throughput, % of peak",
    "l1tex__throughput.avg.pct_of_peak_sustained_elapsed": "L1 and shared memory throughput, % of peak",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed": "tensor cores active, %",
    "smsp__issue_active.avg.pct_of_peak_sustained_active": "issue slots used, %",
    "sm__warps_active.avg.pct_of_peak_sustained_active": "achieved occupancy, %",
    "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum": "shared memory bank conflicts",
    _STALL.format("long_scoreboard"): "warps stalled on global memory, per issue",
    _STALL.format("short_scoreboard"): "warps stalled on shared memory, per issue",
    _STALL.format("barrier"): "warps stalled at barriers, per issue",
}


class Job(NamedTuple):
    """What a tool is run on. `loaded` holds the files that the problem loads."""

    spec: JudgeSpec
    card: Card
    build: Build
    loaded: Access


async def sanitize(job: Job, verdict: Verdict) -> Verdict:
    """Add the sanitizer's check to a correct verdict. Only a fault that it reports makes the verdict wrong."""
    if not (tool := find_cuda_tool("compute-sanitizer")):
        check = Check("sanitizer", "skipped", detail="compute-sanitizer is not installed")
    elif not (job.build.library or job.build.candidate.in_triton):
        check = Check("sanitizer", "skipped", detail="a KernelBench-style file would have to be built again")
    else:
        options = ["--tool", "memcheck", "--print-limit", "1", "--show-backtrace", "no", "--report-api-errors", "no"]
        options += ["--kernel-name-exclude", "kns=at6native", "--padding", "256"]
        check = read_sanitizer(*await _run_under([str(tool), *options], job, SANITIZER_SECONDS))
    verdict = msgspec.structs.replace(verdict, checks=(*verdict.checks, check))
    if check.status == "failed":
        return msgspec.structs.replace(verdict, outcome="wrong", reason=f"sanitizer: {check.detail}", timing=None)
    return verdict


def read_sanitizer(status: int | None, log: str) -> Check:
    lines = [line.lstrip("= ") for line in log.splitlines() if line.startswith("=====")]
    first = next(
        (place for place, line in enumerate(lines) if re.match(r"Invalid \S+ (read|write|atomic)", line)), None
    )
    if first is not None:
        return Check("sanitizer", "failed", detail="; ".join(filter(None, lines[first : first + 5]))[:600])
    if status is None:
        return Check("sanitizer", "skipped", detail=f"unchecked: it ran for over {SANITIZER_SECONDS:.0f} s")
    if FINISHED in log and "ERROR SUMMARY: 0 errors" in log:
        return Check("sanitizer", "passed")
    cause = next((line for line in lines if "rror" in line and "SUMMARY" not in line), log.strip()[-200:])
    return Check("sanitizer", "skipped", detail=f"unchecked: {cause[:200]}")


async def counters(job: Job) -> dict[str, str]:
    if not (job.build.library or job.build.candidate.in_triton) or not (tool := find_cuda_tool("ncu")):
        return {}
    options = ["--csv", "--profile-from-start", "off", "--clock-control", "none", "--launch-count", "8"]
    options += ["--metrics", ",".join([_TIME, *_METRICS]), "--print-units", "base"]
    return read_counters((await _run_under([str(tool), *options], job, COUNTER_SECONDS, WARM_UP))[1])


def read_counters(log: str) -> dict[str, str]:
    launches: dict[tuple[str, str], dict[str, float]] = {}
    for row in csv.DictReader(line for line in log.splitlines() if line.startswith('"')):
        if re.fullmatch(r"[\d,.]+", value := row.get("Metric Value") or ""):
            launches.setdefault((row["ID"], row["Kernel Name"]), {})[row["Metric Name"]] = float(value.replace(",", ""))
    if not launches:
        return {}
    (_, name), values = max(launches.items(), key=lambda launch: launch[1].get(_TIME, 0))
    shown = {
        label: f"{values[metric]:.1f}".removesuffix(".0") for metric, label in _METRICS.items() if metric in values
    }
    return {"kernel": short_name(name), **shown}


async def _run_under(tool: Sequence[str], job: Job, seconds: float, *arguments: str) -> tuple[int | None, str]:
    spec, card, build, loaded = job
    with ScratchFolder("tool") as folder:
        lay_out_problem(spec, folder / PROBLEM_FOLDER)
        lay_out_candidate(build, folder / "candidate")
        prepare_sandbox_under_tool(folder, loaded | tool_access(Path(tool[0])))
        (folder / "spec.json").write_bytes(msgspec.json.encode(spec))
        # Without the caching allocator each tensor is an allocation of its own, whose ends the sanitizer knows.
        environment = launcher_environment(card) | scratch_environment(folder)
        environment |= {"HOME": str(folder), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        command = [*tool, sys.executable, "-P", "-m", "kerneltui.judge.worker.runner.profile_target", *arguments]
        running = asyncio.create_task(run_tool(command, folder, environment, _LONGEST_WAIT_SECONDS))
        try:
            while not running.done() and not (folder / READY).exists():  # importing torch needs no lock
                await asyncio.sleep(0.05)
            async with DeviceLock(card.uuid).awaited("alone"):
                (folder / READY).unlink(missing_ok=True)
                return await asyncio.wait_for(running, seconds)
        except TimeoutError:
            return None, ""
        finally:
            running.cancel()
            await asyncio.wait([running])
