"""C++ with OpenMP, for the cpu target."""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kerneltui.build.languages.native import C_TYPES, MAX_ASSEMBLY, NativeLanguage
from kerneltui.records.errors import KerneltuiError
from kerneltui.records.hardware import Device
from kerneltui.runtime.toolchain import find_cxx
from kerneltui.text import read_log

# Given -ffast-math itself, g++ before 13 and clang link in a constructor that makes the thread which loads the
# library flush subnormals to zero. Its parts do not. The macro lets glibc offer its vector functions.
_FAST_MATH = (
    "-fno-math-errno", "-fno-trapping-math", "-fno-signed-zeros", "-fassociative-math", "-freciprocal-math",
    "-ffinite-math-only", "-D__FAST_MATH__=1",
)  # fmt: skip
_SAMPLE = """
#include <omp.h>
extern "C" void twice(const float* x, float* y, int n) {
#pragma omp parallel for
  for (int i = 0; i < n; ++i) y[i] = 2 * x[i];
}
"""


class Cpp(NativeLanguage):
    name = "cpp"
    label = "C++"
    lexer = "cpp"
    target = "cpu"
    kernel_file = "kernel.cpp"
    unit_file = "unit.cpp"
    unit = '#include "kernel.cpp"\n'
    standard = "c++20"
    element_types = C_TYPES | {"float16": "uint16_t", "bfloat16": "uint16_t"}  # not every compiler has the types
    sample_kernel = _SAMPLE

    def find_compiler(self) -> Path:
        if not (cxx := find_cxx()):
            raise KerneltuiError("no C++ compiler was found. Install g++, or name one in CXX")
        return cxx

    def flags(self, device: Device, macros: Mapping[str, str], asked: Sequence[str]) -> list[str]:
        spelled: list[str] = []
        for place, flag in enumerate(asked):
            if flag != "-ffast-math":
                spelled.append(flag)
            elif "-fno-fast-math" not in asked[place:]:
                spelled += _FAST_MATH
        return super().flags(device, macros, spelled)

    def device_flags(self, device: Device) -> list[str]:
        return ["-march=native", "-fopenmp", "-fPIC", "-Wl,-Bsymbolic,-s"]

    def report_flags(self, compiler: Path) -> list[str]:
        return ["-save-temps=obj", "-fdiagnostics-color=never"]

    async def assembly(self, folder: Path, compiling: asyncio.Future[Any]) -> str:
        await asyncio.wait([compiling])
        return next((read_log(kept, MAX_ASSEMBLY) for kept in folder.glob("*unit.s")), "")
