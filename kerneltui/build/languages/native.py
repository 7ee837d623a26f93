"""What C++ and CUDA share: one compiler run makes a library, whose `extern "C"` functions model.py calls."""

import asyncio
import hashlib
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kerneltui.build import compiler, headers
from kerneltui.build.languages.interface import BUILD_SECONDS, LIBRARY, CompiledLanguage, CompileJob
from kerneltui.build.result import Build, failed_build
from kerneltui.records.hardware import Device
from kerneltui.runtime.library import INCLUDE_FOLDER
from kerneltui.sandbox.environment import tool_environment
from kerneltui.sandbox.process import run_tool

MAX_ASSEMBLY = 240_000
C_TYPES = {
    "float32": "float", "float64": "double", "bool": "bool", "uint8": "uint8_t",
    "int8": "int8_t", "int16": "int16_t", "int32": "int32_t", "int64": "int64_t",
}  # fmt: skip
_MAX_LIBRARY_BYTES = 128 << 20


class NativeLanguage(CompiledLanguage):
    standard: str  # unless the kernel's `// flags:` name another

    @abstractmethod
    def device_flags(self, device: Device) -> list[str]:
        """The flags that make a loadable library for the device."""

    @abstractmethod
    def report_flags(self, compiler: Path) -> list[str]:
        """The flags that keep the object file and the assembly. They must not change the library."""

    @abstractmethod
    async def assembly(self, folder: Path, compiling: asyncio.Future[Any]) -> str:
        """What to show of the compiled code. It is called while the compiler runs."""

    def flags(self, device: Device, macros: Mapping[str, str], asked: Sequence[str]) -> list[str]:
        standard = [] if any("std=" in flag for flag in asked) else [f"-std={self.standard}"]
        level = [] if any(re.fullmatch(r"-O\d", flag) for flag in asked) else ["-O3"]
        defines = [f"-D{name}={value}" for name, value in macros.items()]
        return ["-shared", *standard, *level, *self.device_flags(device), *defines, *asked]

    async def compile(self, job: CompileJob) -> Build:
        for name, text in headers.headers_of(job.candidate.kernel).items():
            (job.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (job.folder / name).write_text(text, encoding="utf-8")
        includes = [f"-I{Path(folder).expanduser().absolute()}" for folder in job.include_dirs]
        options = [*job.flags, *self.report_flags(job.compiler), f"-I{INCLUDE_FOLDER}", *includes]
        compiling = asyncio.create_task(job.run([str(job.compiler), *options, self.unit_file, "-o", LIBRARY]))
        (status, log), assembly = await asyncio.gather(compiling, self.assembly(job.folder, compiling))
        if status is None:
            return failed_build(job.candidate, f"the compiler ran for over {BUILD_SECONDS:.0f} s", log=log)
        if status:
            reason = headers.missing_header(log) or compiler.first_errors(log, job.candidate.kernel)
            return failed_build(job.candidate, reason, log=log)
        if objection := await _objection(job.folder):
            return failed_build(job.candidate, objection, "rejected", log)
        library = (job.folder / LIBRARY).read_bytes()
        return Build(
            job.candidate,
            library=library,
            log=log,
            assembly=assembly,
            fingerprint=hashlib.sha256(library).hexdigest(),
            kernels=compiler.kernel_resources(log),
        )


async def _objection(folder: Path) -> str | None:
    """Why a library that was built may not be judged."""
    if (folder / LIBRARY).stat().st_size > _MAX_LIBRARY_BYTES:
        return "the built library is over 128 MB"
    unit = next(folder.glob("*unit.o"))
    borrowed = compiler.borrowed_symbols(await _undefined(folder, "-D", LIBRARY), await _undefined(folder, unit.name))
    if borrowed:
        return f"the kernel uses {', '.join(borrowed[:4])}, which it does not define. It may not call other libraries"
    return None


async def _undefined(folder: Path, *arguments: str) -> str:
    return (await run_tool(["nm", "-u", *arguments], folder, tool_environment(folder), 30, 1 << 20))[1]
