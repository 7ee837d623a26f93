"""compute-sanitizer and Nsight Compute, each on one forward call in a process of its own."""

import asyncio
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from kerneltui.build.result import Build
from kerneltui.hardware import nvml
from kerneltui.hardware.locks import DeviceLock
from kerneltui.hardware.nvml import Card
from kerneltui.judge.confinement import PROBLEM_FOLDER, prepare_sandbox_under_tool
from kerneltui.judge.counters import OPTIONS, filters, read_launches, read_load
from kerneltui.judge.interface import JudgeSpec
from kerneltui.judge.launcher import launcher_environment
from kerneltui.judge.workspace import lay_out_candidate, lay_out_problem
from kerneltui.records.counters import Figures, joined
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
LOADED = "loaded"  # a file that it makes once it has kept the card busy for a while
WARM_UP, UNDER_LOAD = "--warm-up", "--under-load"
_READINGS = 3
_MOST_LOG_BYTES = 2 << 20
FINISHED = "kerneltui: the forward call finished"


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


async def counters(job: Job) -> Figures:
    """The counters of the launches that matter among `job.build.kernels`, and the card's clock and power under load."""
    if not (job.build.library or job.build.candidate.in_triton):
        return {}
    ncu, readings = find_cuda_tool("ncu"), list[nvml.Load]()
    first, *others = [[str(ncu), *OPTIONS, *chosen] for chosen in filters(job.build.kernels)] if ncu else [[]]
    runs = await asyncio.gather(
        _run_under(first, job, COUNTER_SECONDS, WARM_UP, UNDER_LOAD, readings=readings),
        *(_run_under(tool, job, COUNTER_SECONDS, WARM_UP) for tool in others),
    )
    return joined(read_launches([log for _, log in runs]), read_load(readings))


async def _read_card(card: Card, marker: Path, running: asyncio.Future[Any], readings: list[nvml.Load]) -> None:
    """The process keeps the card busy for as long as its marker is there."""
    while not running.done() and not marker.exists():
        await asyncio.sleep(0.02)
    while not running.done() and len(readings) < _READINGS:
        reading = await asyncio.to_thread(nvml.load, card)
        if not marker.exists():
            return
        readings.append(reading)
        await asyncio.sleep(0.05)
    marker.unlink(missing_ok=True)


async def _run_under(
    tool: Sequence[str], job: Job, seconds: float, *arguments: str, readings: list[nvml.Load] | None = None
) -> tuple[int | None, str]:
    """With no tool, the process runs bare."""
    spec, card, build, loaded = job
    with ScratchFolder("tool") as folder:
        lay_out_problem(spec, folder / PROBLEM_FOLDER)
        lay_out_candidate(build, folder / "candidate")
        prepare_sandbox_under_tool(folder, loaded | tool_access(Path(tool[0])) if tool else loaded)
        (folder / "spec.json").write_bytes(msgspec.json.encode(spec))
        environment = launcher_environment(card) | scratch_environment(folder) | {"HOME": str(folder)}
        if WARM_UP not in arguments:  # each tensor is then an allocation of its own, whose ends the sanitizer knows
            environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        command = [*tool, sys.executable, "-P", "-m", "kerneltui.judge.worker.runner.profile_target", *arguments]
        running = asyncio.create_task(run_tool(command, folder, environment, _LONGEST_WAIT_SECONDS, _MOST_LOG_BYTES))
        try:
            while not running.done() and not (folder / READY).exists():  # importing torch needs no lock
                await asyncio.sleep(0.05)
            async with DeviceLock(card.uuid).awaited("alone"):
                (folder / READY).unlink(missing_ok=True)
                async with asyncio.timeout(seconds):
                    if readings is not None:
                        await _read_card(card, folder / LOADED, running, readings)
                    return await running
        except TimeoutError:
            return None, ""
        finally:
            running.cancel()
            await asyncio.wait([running])
