"""What a language must provide."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kerneltui.build.result import Build
from kerneltui.records.candidate import Candidate
from kerneltui.records.errors import DiskFullError, KerneltuiError
from kerneltui.records.hardware import Device, LanguageName, TargetName
from kerneltui.sandbox.access import Access, confined_command
from kerneltui.sandbox.environment import tool_environment
from kerneltui.sandbox.process import run_tool
from kerneltui.sandbox.scratch import has_room

LIBRARY = "kernel.so"
BUILD_SECONDS = 300.0


@dataclass(frozen=True, kw_only=True)
class CompileJob:
    """One candidate to compile, in a folder that holds its kernel file and the unit."""

    candidate: Candidate
    device: Device
    compiler: Path
    flags: Sequence[str]
    include_dirs: Sequence[str]
    folder: Path
    access: Access

    async def run(self, command: Sequence[str]) -> tuple[int | None, str]:
        """Run a compiler in the sandbox. Returns its exit status, None after BUILD_SECONDS, and what it printed."""
        confined = confined_command(command, self.access, self.folder)
        environment = tool_environment(self.folder) | {"LC_ALL": "C"}
        status, log = await run_tool(confined, self.folder, environment, BUILD_SECONDS)
        if status and not has_room():
            raise DiskFullError("the temporary folder has no room for builds. Free some space, or set TMPDIR")
        return status, log


class Language:
    """How kernels of one language are named and shown. A new one is a file here, and a line in LANGUAGES.

    A language holds no state and never imports torch, so the engine, the TUI and the exporters may all use it. Where
    its kernels run is the matter of a `hardware.targets.Target`.
    """

    name: LanguageName
    label: str
    lexer: str  # also the label of its code blocks
    target: TargetName
    kernel_file: str

    def runs_on(self, target: TargetName) -> bool:
        return target == self.target

    def lacks(self, target: TargetName) -> str:
        """What this machine lacks for the language beyond what the target needs, with the remedy."""
        return ""


class CompiledLanguage(Language, ABC):
    """One whose kernel file becomes a library before it is judged."""

    unit_file: str  # what the compiler is given: it includes the kernel file
    unit: str  # the text of that file
    element_types: Mapping[str, str]  # by the name of a torch dtype, for the starters of `kerneltui new`
    sample_kernel: str  # for `kerneltui doctor`: `twice(x, y, n)` doubles n floats

    @abstractmethod
    def find_compiler(self) -> Path:
        """Raises KerneltuiError, with the remedy, when this machine has none."""

    @abstractmethod
    def flags(self, device: Device, macros: Mapping[str, str], asked: Sequence[str]) -> list[str]:
        """The flags that decide what the library does, with no path in them. Exports are built with them too."""

    @abstractmethod
    async def compile(self, job: CompileJob) -> Build:
        """Called in the engine, or on a Ray node. Whatever reads the kernel must go through `job.run`.

        A fault of the candidate comes back inside the build. One of this machine raises KerneltuiError or OSError.
        """

    def has_compiler(self) -> bool:
        try:
            return bool(self.find_compiler())
        except KerneltuiError:
            return False
