"""Reads what the checks need to know of this machine, in milliseconds and without importing torch."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pynvml

from kerneltui import paths
from kerneltui.build.languages import TRITON
from kerneltui.hardware import nvml
from kerneltui.hardware.targets import torch_cuda_version, under_wsl
from kerneltui.records.base import Record
from kerneltui.records.errors import KerneltuiError
from kerneltui.runtime.toolchain import find_cxx, find_nvcc
from kerneltui.sandbox.confine import landlock_abi
from kerneltui.sandbox.syscalls import syscall_filter

Version = tuple[int, ...]  # empty when it is not known


class Gpu(Record):
    label: str
    name: str
    arch: str = ""
    exclusive: bool = False


class Tool(Record):
    path: str
    version: Version = ()  # empty when it does not start
    banner: str = ""


class Folder(Record):
    holds: str
    path: str
    variable: str  # the one that moves it
    free_bytes: int
    writable: bool = True


class Machine(Record):
    driver: str = ""
    driver_error: str = ""  # NVML's words when it does not start
    driver_outdated: bool = False  # the loaded driver is not the installed one
    wsl: bool = False
    driver_cuda: Version = ()
    has_card: bool = False  # on the bus, whether or not a driver shows it
    visible: str | None = None  # CUDA_VISIBLE_DEVICES
    gpus: tuple[Gpu, ...] = ()
    without_slices: tuple[int, ...] = ()  # GPUs in MIG mode
    torch: str = ""
    torch_cuda: Version = ()
    nvcc: Tool | None = None
    nvcc_archs: tuple[str, ...] = ()
    cxx: Tool | None = None
    triton: str = ""
    triton_lacks: str = ""  # what keeps it from running, with the remedy
    landlock: int = 0
    seccomp: bool = True
    folders: tuple[Folder, ...] = ()


def read_machine() -> Machine:
    driver, driver_cuda, driver_error = _driver()
    nvcc, cxx = find_nvcc(), find_cxx()
    return Machine(
        driver=driver,
        driver_error=str(driver_error or ""),
        driver_outdated=getattr(driver_error, "value", None) == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH,
        wsl=under_wsl(),
        driver_cuda=driver_cuda,
        has_card=_has_card(),
        visible=os.environ.get("CUDA_VISIBLE_DEVICES"),
        gpus=tuple(Gpu(card.label, card.name, nvml.arch(card), nvml.exclusive(card)) for card in nvml.cards()),
        without_slices=tuple(nvml.without_slices()),
        torch=next((found.version for found in importlib.metadata.distributions(name="torch")), ""),
        torch_cuda=parse_version(torch_cuda_version() or ""),
        nvcc=_tool(nvcc, r"release ([\d.]+)") if nvcc else None,
        nvcc_archs=tuple(re.findall(r"sm_\d+", _printed(nvcc, "--list-gpu-code"))) if nvcc else (),
        cxx=_tool(cxx, r"(?:\) |version )(\d+\.[\d.]+)") if cxx else None,
        triton=next((found.version for found in importlib.metadata.distributions(name="triton")), ""),
        triton_lacks=TRITON.lacks(TRITON.target),
        landlock=landlock_abi(),
        seccomp=_has_seccomp(),
        folders=(
            _folder("sessions", paths.home(), "KERNELTUI_HOME"),
            _folder("the build cache", paths.cache_dir(), "KERNELTUI_CACHE"),
            _folder("builds", Path(tempfile.gettempdir()), "TMPDIR"),
        ),
    )


def parse_version(text: str) -> Version:
    return tuple(int(part) for part in re.findall(r"\d+", text)[:2])


def _driver() -> tuple[str, Version, Exception | None]:
    try:
        pynvml.nvmlInit()
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        return pynvml.nvmlSystemGetDriverVersion(), (cuda // 1000, cuda % 1000 // 10), None
    except pynvml.NVMLError as error:
        return "", (), error


def _has_seccomp() -> bool:
    try:
        return bool(syscall_filter())
    except KerneltuiError:
        return False


def _has_card() -> bool:
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with suppress(OSError):
            if (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text()[:4] == "0x03":
                return True
    return False


def _printed(program: Path, option: str) -> str:
    try:
        return subprocess.check_output(
            [program, option], stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=20, errors="replace"
        )
    except (OSError, subprocess.SubprocessError):
        return ""


def _tool(program: Path, pattern: str) -> Tool:
    text = _printed(program, "--version")
    found = re.search(pattern, text)
    return Tool(str(program), parse_version(found[1]) if found else (), text.partition("\n")[0])


def _folder(holds: str, path: Path, variable: str) -> Folder:
    """A folder that is not there yet is judged by the nearest one above it."""
    nearest = next(folder for folder in (path, *path.parents) if os.access(folder, os.F_OK))
    writable = nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
    return Folder(holds, str(path), variable, shutil.disk_usage(nearest).free, writable)
