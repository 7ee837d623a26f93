"""Takes one small kernel through the real builder and judge."""

import os
import re
from collections.abc import AsyncIterator

from kerneltui.build.builder import Builder
from kerneltui.build.languages import language_for
from kerneltui.cli.doctor.finding import Finding
from kerneltui.hardware.targets import TARGETS
from kerneltui.judge.interface import JudgeSpec
from kerneltui.judge.placement import open_pool
from kerneltui.records.candidate import Candidate
from kerneltui.records.counters import KERNEL
from kerneltui.records.errors import KerneltuiError
from kerneltui.records.hardware import TargetName
from kerneltui.records.problem import Problem
from kerneltui.runtime.toolchain import find_cuda_tool

CHECK = "build and launch"

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return 2 * x

def get_inputs():
    return [torch.randn(1 << 18)]

def get_init_inputs():
    return []
"""
MODEL = """
import kernel
import torch

class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        kernel.twice(x, y, x.numel())
        return y
"""

# Advice only. Compilers and drivers give these causes in no other form than words.
_FIXES = {
    r"unsupported (GNU|clang) version": "Install a g++ that this nvcc supports, and name it in NVCC_CCBIN",
    r"omp\.h|-fopenmp|lg?omp": "Install the compiler's OpenMP library (libomp-dev for clang), or set CXX=g++",
    r"c\+\+20": "Install g++ 11 or later, and name it in CXX",
    r"(cuda_\w+\.h|nv/target|lcudart|lcudadevrt)": "Install the toolkit's cudart, crt and cccl parts beside nvcc",
    r"Unsupported \.version": "Install nvcc, nvvm and crt of one and the same CUDA release",
    r"no kernel image": "Install a torch that is built for this GPU",
    r"out of memory": "Wait for the card's other jobs, or choose another with --gpus",
    r"failed to map segment": "Set TMPDIR to a folder that is not mounted noexec",
}


def fix_for(reason: str) -> str:
    known = (fix for pattern, fix in _FIXES.items() if re.search(pattern, reason))
    return next(known, "See that `python -c 'import torch'` and the compilers above work in this shell")


async def try_kernel(target: TargetName) -> AsyncIterator[Finding]:
    pool = open_pool(JudgeSpec(Problem("doctor", PROBLEM), target))
    try:
        device = (await pool.start()).device
        build = await Builder(device, cached=False).build(Candidate(MODEL, language_for(target).sample_kernel))
        verdict = build.failure or await pool.judge(build)
        if verdict.outcome != "correct":
            yield Finding(CHECK, "failed", f"{verdict.outcome}: {verdict.reason}", fix_for(verdict.reason))
            return
        yield Finding(CHECK, "ok", f"a small kernel was built, checked and timed on {device.name}")
        if TARGETS[target].uses_card:
            yield profiler(bool(find_cuda_tool("ncu")), KERNEL in await pool.counters(build), os.geteuid() == 0)
    except (KerneltuiError, OSError) as error:
        yield Finding(CHECK, "failed", str(error), fix_for(str(error)))
    finally:
        await pool.close()


def profiler(installed: bool, read_counters: bool, root: bool) -> Finding:
    if not installed:
        detail = "Nsight Compute was not found, so diagnoses go without hardware counters"
        return Finding("ncu", "note", detail, "To have them, install it and put `ncu` on the PATH")
    if read_counters:
        return Finding("ncu", "ok", "it may read hardware counters")
    fix = (
        "Start the container with `--cap-add SYS_ADMIN`, and stop other profilers such as DCGM"
        if root
        else "Have `options nvidia NVreg_RestrictProfilingToAdminUsers=0` added to /etc/modprobe.d, and reboot"
    )
    return Finding("ncu", "warning", "it read no hardware counters, so diagnoses go without them", fix)
