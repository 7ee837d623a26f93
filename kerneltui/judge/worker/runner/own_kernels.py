"""Counts and times the calls of a candidate's own kernels, and switches them off to see whether they matter."""

import ctypes
import json
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter_ns
from types import ModuleType
from typing import Any

import torch
from msgspec.structs import replace

from kerneltui.judge.worker.common.tensors import map_tensors
from kerneltui.judge.worker.runner.launches import kernels_in
from kerneltui.records.hardware import Device
from kerneltui.records.verdict import KernelInfo


class Meter:
    def __init__(self) -> None:
        self.calls = 0
        self.nanoseconds = 0
        self.off = False
        self.triton_spills: dict[str, int] = {}  # in bytes, of each Triton kernel of its own as it was last launched

    def metered(self, function: Callable[..., Any], instead: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            self.calls += 1
            started = perf_counter_ns()
            result = (instead if self.off else function)(*arguments, **options)
            self.nanoseconds += perf_counter_ns() - started
            return result

        return call

    def meter_module(self, module: ModuleType, returns_tensors: bool = False) -> ModuleType:
        switch_off = _on_copies if returns_tensors else _skipped
        for name, function in list(vars(module).items()):
            if callable(function) and not isinstance(function, type):
                setattr(module, name, self.metered(function, switch_off(function)))
        return module

    def meter_frameworks(self, source: str, folder: Path) -> None:
        """For kernels that model.py builds itself. The source only says which slow imports are worth making."""
        self._meter_libraries(folder)
        if "cpp_extension" in source:
            from torch.utils import cpp_extension

            for name in ("load_inline", "load"):
                setattr(cpp_extension, name, self._metering(getattr(cpp_extension, name)))

    def _meter_libraries(self, folder: Path) -> None:
        """Those that it makes in its own folder and opens with ctypes, as an exported KernelBench file does."""
        open_library = ctypes.CDLL.__init__

        def opened(library: Any, name: Any, *arguments: Any, **options: Any) -> None:
            open_library(library, name, *arguments, **options)
            if name and Path(os.fsdecode(name)).is_relative_to(folder):
                kind = library._FuncPtr
                kind.__call__ = self.metered(kind.__call__, _skipped(kind.__call__))

        ctypes.CDLL.__init__ = opened  # type: ignore[method-assign, assignment]

    def _metering(self, load: Callable[..., Any]) -> Callable[..., Any]:
        def loaded(*arguments: Any, **options: Any) -> Any:
            module = load(*arguments, **options)
            return self.meter_module(module, True) if isinstance(module, ModuleType) else module

        return loaded

    def profile(self, run: Callable[[], object], folder: Path, device: Device) -> tuple[KernelInfo, ...]:
        """The GPU's kernels in one call, slowest first. Empty where the profiler is not allowed."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            run()
            torch.cuda.synchronize()
        with tempfile.NamedTemporaryFile(suffix=".json", dir=folder) as trace:
            profiler.export_chrome_trace(trace.name)
            events = json.loads(Path(trace.name).read_bytes())["traceEvents"]
        libraries = (path for path in folder.rglob("*.so") if "triton" not in str(path.relative_to(folder)))
        binaries = b"".join(path.read_bytes() for path in libraries)
        kernels = kernels_in(events, lambda signature: self._owns(signature, binaries), device)
        return tuple(replace(kernel, spill_bytes=self.triton_spills.get(kernel.name)) for kernel in kernels)

    def _owns(self, signature: str, binaries: bytes) -> bool:
        """A library holds the name of each kernel that was compiled into it."""
        name = re.split(r"[<(]", signature.replace("(anonymous namespace)::", ""))[0].split()[-1]
        if name.startswith("at::"):
            return False
        last = name.rpartition("::")[2]
        return (
            last in self.triton_spills or f"{len(last)}{last}".encode() in binaries or f"{last}\0".encode() in binaries
        )


def _skipped(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that takes no tensor still answers, since it may give a size. One that takes addresses does not."""
    return lambda *arguments: 0 if any(map(_points_at_memory, arguments)) else function(*arguments)


def _points_at_memory(value: object) -> bool:
    return isinstance(value, torch.Tensor) or (isinstance(value, int) and value >= 1 << 40)


def _on_copies(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function with no effect on its arguments, and zeros in what it returns."""

    def call(*arguments: Any, **options: Any) -> Any:
        arguments, options = map_tensors(torch.clone, (arguments, options))
        return map_tensors(torch.zeros_like, function(*arguments, **options))

    return call
