"""Finds the built kernel, and builds it only when none fits the source and the hardware."""

import ctypes
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from _thread import RLock
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .toolchain import find_cxx, find_nvcc

INCLUDE_FOLDER = "include"  # beside a kernel, for the headers that it carries
_loading = RLock()
_copies: list[tempfile.TemporaryDirectory[str]] = []  # removed when the process ends


class BuildError(RuntimeError):
    """The kernel had to be built, and could not be."""


def library_name(source: str, flags: Sequence[str], arch: str | None, headers: Sequence[str] = ()) -> str:
    """`arch` is a GPU's, such as "90a". None stands for this machine's processor."""
    key = hashlib.sha256(repr((source, list(flags), arch or _processor(), *sorted(headers))).encode()).hexdigest()
    return f"kernel-{key[:16]}.so"


def _processor() -> str:
    """The instructions that -march=native may use."""
    features = None
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        features = next((line for line in lines if re.match(r"(flags|Features)\s*:", line)), None)
    return f"{platform.machine()} {features}"


def find_library(kernel: Path, flags: Sequence[str], arch: str | None) -> Path:
    """The library beside the kernel, else the one among torch's built extensions, else a new one there.

    Each call gives a library that nobody else in the process has, since a kernel may keep state in its globals.
    """
    headers = [path.read_text("utf-8") for path in kernel.with_name(INCLUDE_FOLDER).rglob("*.cuh")]
    name = library_name(kernel.read_text("utf-8"), flags, arch, headers)
    with _loading:
        if library := _loaded(kernel.with_name(name), arch):
            return library
        from torch.utils.cpp_extension import get_default_build_root  # slow to import

        cached = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root(), "kerneltui", name).absolute()
        if library := _loaded(cached, arch):
            return library
        build(kernel, flags, arch, cached)
        return _unshared(cached)


def _loaded(library: Path, arch: str | None) -> Path | None:
    with suppress(OSError):  # it is absent, or was built against a newer system
        open_library(str(library := _unshared(library)), on_gpu=bool(arch))
        return library
    return None


def _unshared(library: Path) -> Path:
    """The library, or a copy if it is loaded already: for another device, or by another import of the package."""
    with suppress(OSError):
        ctypes.CDLL(str(library), os.RTLD_NOLOAD)
        _copies.append(folder := tempfile.TemporaryDirectory(prefix="kernel-"))
        return Path(shutil.copy(library, folder.name))
    return library


def open_library(path: str, on_gpu: bool) -> ctypes.CDLL:
    """Leaves the thread's floating-point modes as they were. A library that was linked with -ffast-math sets them."""
    if on_gpu:
        ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)  # the library leaves the driver's symbols open
    libm, modes = ctypes.CDLL("libm.so.6"), ctypes.create_string_buffer(256)  # more than any fenv_t
    libm.fegetenv(modes)
    library = ctypes.CDLL(path)
    libm.fesetenv(modes)
    return library


def build(kernel: Path, flags: Sequence[str], arch: str | None, library: Path) -> None:
    compiler = find_nvcc() if arch else find_cxx()
    if not compiler:
        raise BuildError(
            f"{kernel.name} has to be built for this machine, and {'nvcc' if arch else 'g++'} was not found"
        )
    command = [str(compiler), *flags, f"-I{kernel.with_name(INCLUDE_FOLDER)}", str(kernel.with_stem("unit"))]
    if arch:  # NVIDIA's wheels keep their libraries where nvcc does not look
        command += [f"-gencode=arch=compute_{arch},code=sm_{arch}", f"-L{compiler.parent.parent / 'lib'}"]
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:  # other processes may be building it too
        draft = Path(folder, library.name)
        run = subprocess.run([*command, "-o", draft], capture_output=True, text=True, errors="replace")
        if run.returncode:
            raise BuildError(f"{kernel.name} does not build here:\n{(run.stderr + run.stdout)[:2000]}")
        draft.replace(library)
