"""CUDA C++, built by nvcc for the card at hand."""

import asyncio
import re
from pathlib import Path
from typing import Any

from kerneltui.build.languages.cpp import Cpp
from kerneltui.build.languages.interface import CompileJob
from kerneltui.build.languages.native import C_TYPES, MAX_ASSEMBLY, NativeLanguage
from kerneltui.build.result import Build
from kerneltui.records.errors import KerneltuiError
from kerneltui.records.hardware import Device
from kerneltui.runtime.toolchain import find_cuda_tool, find_nvcc
from kerneltui.sandbox.process import run_tool
from kerneltui.text import read_log

_SAMPLE = """
#include <cuda_fp16.h>
__global__ void twice_each(const float* x, float* y, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = 2 * x[i];
}
extern "C" void twice(const float* x, float* y, int n, cudaStream_t stream) {
  twice_each<<<(n + 255) / 256, 256, 0, stream>>>(x, y, n);
}
"""


def build_arch(device: Device) -> str:
    """From Hopper on, a GPU's own instructions, such as wgmma, need the `a` variant."""
    number = device.arch.removeprefix("sm_").rstrip("af")
    return f"{number}a" if int(number) >= 90 else number


class Cuda(NativeLanguage):
    name = "cuda"
    label = "CUDA C++"
    lexer = "cuda"
    target = "cuda"
    kernel_file = "kernel.cu"
    unit_file = "unit.cu"
    # The library has its own copy of the CUDA runtime, so only it can say whether a launch failed.
    unit = (
        '#include "kernel.cu"\n'
        'extern "C" const char* kerneltui_last_error() {\n'
        "  cudaError_t status = cudaGetLastError();\n"
        "#ifdef KT_TAKE_REFUSAL\n"
        "  if (const char* why = KT_TAKE_REFUSAL()) return why;\n"
        "#endif\n"
        "  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);\n"
        "}\n"
    )
    standard = "c++17"
    element_types = C_TYPES | {"float16": "__half", "bfloat16": "__nv_bfloat16"}
    sample_kernel = _SAMPLE

    def find_compiler(self) -> Path:
        Cpp().find_compiler()  # nvcc hands the host code to it
        if not (nvcc := find_nvcc()):
            raise KerneltuiError("nvcc was not found. Set CUDA_HOME, or see `kerneltui doctor`")
        return nvcc

    def device_flags(self, device: Device) -> list[str]:
        arch = build_arch(device)
        code = f"-gencode=arch=compute_{arch},code=sm_{arch}"
        return [code, "-Xcompiler=-fPIC", "-Xlinker=-Bsymbolic,-s", "--expt-relaxed-constexpr"]

    def report_flags(self, compiler: Path) -> list[str]:
        # A quarter of a build goes into a device link that nothing needs, and into parsing Bessel functions thrice.
        flags = ["--keep", "-Xptxas=-v", "-nodlink", "-D_GLIBCXX_BITS_SPECFUN_H"]
        wheel_libraries = compiler.parent.parent / "lib"
        return [*flags, f"-L{wheel_libraries}"] if wheel_libraries.is_dir() else flags

    async def compile(self, job: CompileJob) -> Build:
        build = await super().compile(job)
        if build.failure:  # a kernel cannot name an architecture, so ask whether any would have built
            status, _ = await job.run([str(job.compiler), *self.device_flags(job.device), "--dryrun", self.unit_file])
            if status and (await job.run([str(job.compiler), "--dryrun", self.unit_file]))[0] == 0:
                raise KerneltuiError(
                    f"{job.compiler} is too old or too new to build for {job.device.name} (sm_{build_arch(job.device)})"
                    ". Set CUDA_HOME to a toolkit that knows that card. `kerneltui doctor` says more"
                )
        return build

    async def assembly(self, folder: Path, compiling: asyncio.Future[Any]) -> str:
        """SASS where there is a disassembler, which runs while the host code compiles; else PTX."""
        disassembler = find_cuda_tool("nvdisasm")
        while not compiling.done() and not (disassembler and (folder / "unit.fatbin").exists()):
            await asyncio.wait([compiling], timeout=0.05 if disassembler else None)
        if disassembler and (cubin := next(folder.glob("unit*.cubin"), None)):
            status, text = await run_tool([str(disassembler), "-c", cubin.name], folder, {}, 30, 2 * MAX_ASSEMBLY)
            if status == 0:
                return re.sub(r"(?m)^ +(/\*\w+\*/) {9}", r"\1", text)
        await asyncio.wait([compiling])
        return next((read_log(kept, MAX_ASSEMBLY) for kept in folder.glob("unit*.ptx")), "")
