"""Builds candidates, one compiler a core, each in a sandbox."""

import ast
import asyncio
import functools
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from kerneltui import __version__, paths
from kerneltui.build.cache import BuildCache
from kerneltui.build.directives import misfit, parse_directives
from kerneltui.build.headers import headers_of
from kerneltui.build.languages import TRITON, language_for, triton
from kerneltui.build.languages.choice import obstacle
from kerneltui.build.languages.interface import CompileJob
from kerneltui.build.prototypes import parse_prototypes
from kerneltui.build.result import Build, failed_build
from kerneltui.hardware import cpu, locks
from kerneltui.hardware.targets import TARGETS
from kerneltui.records.candidate import Candidate
from kerneltui.records.errors import InputError
from kerneltui.records.hardware import Device, TargetName
from kerneltui.sandbox.access import named_access, system_access
from kerneltui.sandbox.scratch import ScratchFolder
from kerneltui.text import MAX_SOURCE_BYTES, parse_python


def can_build(target: TargetName) -> bool:
    return language_for(target).has_compiler()


class Builder:
    """Builds for one device, which need not be in this machine."""

    def __init__(self, device: Device, include_dirs: Sequence[str] = (), cached: bool = True) -> None:
        self._shares_cores = TARGETS[device.target].shares_host_cores
        self.slots = cpu.cores() if self._shares_cores else max(1, cpu.cores() - 1)  # one core drives the GPU
        self._device, self._include_dirs = device, include_dirs
        self._language = language_for(device.target)
        self._access = system_access() | named_access(include_dirs)
        self._free = asyncio.Semaphore(self.slots)
        # Headers in the user's folders can change unseen.
        self._cache = BuildCache(paths.cache_dir() / "compiled") if cached and not include_dirs else None

    @functools.cached_property
    def _compiler(self) -> Path:
        """Looked for at the first build that needs it, which one in Triton does not."""
        return self._language.find_compiler()

    @functools.cached_property
    def _identity(self) -> str:
        device = self._device
        return repr((__version__, self._compiler, self._compiler.stat().st_mtime, device.name, device.features))

    async def build(self, candidate: Candidate) -> Build:
        """A fault of the candidate comes back inside the build. One of this machine, such as no compiler, raises."""
        if max(len(candidate.kernel), len(candidate.model)) > MAX_SOURCE_BYTES:
            return failed_build(candidate, "the source is over 1 MB", "rejected")
        try:
            model = ast.dump(parse_python(candidate.model))  # without its comments and layout
            directives = parse_directives(candidate.kernel)
            prototypes = {} if candidate.in_triton else parse_prototypes(candidate.kernel)
        except SyntaxError as error:
            return failed_build(candidate, _syntax_fault("model.py", error))
        except InputError as error:
            return failed_build(candidate, str(error))
        if candidate.in_triton and not TRITON.runs_on(self._device.target):
            return failed_build(candidate, obstacle(TRITON, self._device.target))
        if candidate.in_triton and not candidate.kernel and (reason := triton.stray_tune_line(candidate.model)):
            return failed_build(candidate, reason)
        if not candidate.kernel:  # it builds itself when it is imported
            return Build(candidate, fingerprint=_digest(model))
        if reason := misfit(candidate.kernel, self._device):
            return failed_build(candidate, reason)
        macros = directives.macros(candidate.tune)
        if candidate.in_triton:
            return _read_triton(candidate, model, macros)
        flags = self._language.flags(self._device, macros, directives.flags)
        key = _digest(self._identity, candidate.kernel, *flags, *headers_of(candidate.kernel).values())
        build = self._cache.get(key) if self._cache else None
        if build is None:
            build = await self._compile(candidate, flags)
            if self._cache and not build.failure:
                self._cache.put(key, build)
        if build.failure:
            return build
        read_by_model = {name: value for name, value in macros.items() if name in candidate.model}
        fingerprint = _digest(build.fingerprint, model, repr(read_by_model), repr(prototypes))
        return msgspec.structs.replace(build, candidate=candidate, fingerprint=fingerprint)

    async def _compile(self, candidate: Candidate, flags: Sequence[str]) -> Build:
        language = self._language
        async with self._free, locks.DeviceLock(locks.CPU).awaited("shared" if self._shares_cores else "free"):
            with ScratchFolder("build") as folder:
                (folder / language.kernel_file).write_text(candidate.kernel, encoding="utf-8", errors="replace")
                (folder / language.unit_file).write_text(language.unit)
                job = CompileJob(
                    candidate=candidate,
                    device=self._device,
                    compiler=self._compiler,
                    flags=flags,
                    include_dirs=self._include_dirs,
                    folder=folder,
                    access=self._access,
                )
                return await language.compile(job)


def _read_triton(candidate: Candidate, model: str, macros: Mapping[str, str]) -> Build:
    """Its kernels are compiled as they are launched. So repeats are known by the source, less comments and layout."""
    try:
        tree = parse_python(candidate.kernel)
    except SyntaxError as error:
        return failed_build(candidate, _syntax_fault(TRITON.kernel_file, error))
    if reason := triton.objection(tree, macros):
        return failed_build(candidate, reason)
    kernel = ast.dump(tree)
    read = {name: value for name, value in macros.items() if name in kernel or name in model}
    return Build(candidate, fingerprint=_digest(kernel, model, repr(read)))


def _syntax_fault(file: str, error: SyntaxError) -> str:
    return f"{file}:{error.lineno or 1}: {error.msg}\n    {(error.text or '').strip()[:200]}"


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()[:32]
