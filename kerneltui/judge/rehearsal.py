"""Compiles a Triton candidate's kernels for a GPU that this machine lacks, by running it on tensors with no values."""

import asyncio
import sys
from contextlib import suppress

import msgspec

from kerneltui.build.compiler import kernel_resources
from kerneltui.build.languages import TRITON
from kerneltui.build.languages.interface import BUILD_SECONDS
from kerneltui.build.languages.native import MAX_ASSEMBLY
from kerneltui.build.languages.triton import INTERPRET
from kerneltui.build.result import Build, failed_build
from kerneltui.hardware import cpu
from kerneltui.judge.confinement import PROBLEM_FOLDER, prepare_sandbox_under_tool
from kerneltui.judge.interface import JudgeSpec
from kerneltui.judge.launcher import launcher_environment
from kerneltui.judge.workspace import lay_out_candidate, lay_out_problem
from kerneltui.records.base import Record
from kerneltui.records.errors import InputError
from kerneltui.records.hardware import Device
from kerneltui.sandbox.access import Access
from kerneltui.sandbox.environment import scratch_environment
from kerneltui.sandbox.process import run_tool
from kerneltui.sandbox.scratch import ScratchFolder
from kerneltui.text import read_log

ORDER, FINDINGS, CANDIDATE_FOLDER = "order.json", "findings.json", "candidate"


class Order(Record):
    spec: JudgeSpec
    device: Device


class Findings(Record):
    fault: str = ""  # one that the judge would surely meet too
    stopped: str = ""  # anything else that ended it, such as code that needs a tensor's values
    shared_bytes: dict[str, int] = {}  # by kernel
    assembly: str = ""


class Rehearsals:
    """One a core. A candidate can make its own findings up, which spares it nothing: the judge compiles it anew."""

    def __init__(self) -> None:
        self._free = asyncio.Semaphore(cpu.cores())

    async def __call__(self, spec: JudgeSpec, device: Device, build: Build) -> Build:
        """The build with its failure, or with what the compiler said. Unchanged where nothing can be learned."""
        if build.failure or not build.candidate.in_triton or device.target != TRITON.target or TRITON.lacks("cpu"):
            return build
        async with self._free:
            with ScratchFolder("rehearsal") as folder, suppress(InputError, FileNotFoundError, msgspec.DecodeError):
                lay_out_problem(spec, folder / PROBLEM_FOLDER)
                lay_out_candidate(build, folder / CANDIDATE_FOLDER)
                prepare_sandbox_under_tool(folder, Access())
                (folder / ORDER).write_bytes(msgspec.json.encode(Order(spec, device)))
                environment = launcher_environment(None) | scratch_environment(folder) | {"HOME": str(folder)}
                command = [sys.executable, "-P", "-m", "kerneltui.judge.worker.runner.rehearsal"]
                _, log = await run_tool(command, folder, environment | {INTERPRET: "0"}, BUILD_SECONDS)
                found = msgspec.json.decode(read_log(folder / FINDINGS, 4 * MAX_ASSEMBLY), type=Findings)
                return with_findings(build, found, log)
        return build


def with_findings(build: Build, found: Findings, log: str) -> Build:
    if found.fault:
        return failed_build(build.candidate, found.fault[:4000], log=log)
    kernels = {
        kernel.name: msgspec.structs.replace(kernel, shared_bytes=found.shared_bytes.get(kernel.name))
        for kernel in kernel_resources(log)
    }
    log += f"\nWithout a GPU it could not be run to its end: {found.stopped}\n" if found.stopped else ""
    return msgspec.structs.replace(build, log=log, assembly=found.assembly, kernels=tuple(kernels.values()))
