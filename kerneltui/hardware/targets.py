"""Where kernels run: what differs between the targets, and the choice of one. It never imports torch."""

import importlib.util
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kerneltui.hardware import nvml
from kerneltui.records.errors import InputError
from kerneltui.records.hardware import TargetName
from kerneltui.runtime.toolchain import find_cxx, find_nvcc

AskedTarget = Literal["auto", "cuda", "cpu"]
NO_IPC = "WSL2 has no CUDA IPC, by which a judge shares memory with the kernel's process"
NO_SLICE = "the GPU is in MIG mode and has no slice for this process"


@dataclass(frozen=True)
class Target:
    """What the rest of kerneltui may know of a kind of device. Records hold only its name.

    How a worker shares memory and reads the clock there is in `judge.worker.device`, and what the kernels are written
    in is in `build.languages`.
    """

    name: TargetName
    label: str
    units: str  # what `Device.units` counts
    uses_card: bool  # judges sit on NVIDIA cards, with NVML, the profilers and the sanitizer
    shares_host_cores: bool  # builds and torch.compile take time from the kernels
    smaller_sizes: bool  # a problem's CPU_SIZES apply
    tied_to_device: bool  # a session goes on only on the model of device that it was measured on


CUDA = Target(
    "cuda", "GPU", "multiprocessors", uses_card=True, shares_host_cores=False, smaller_sizes=False, tied_to_device=True
)
CPU = Target("cpu", "CPU", "cores", uses_card=False, shares_host_cores=True, smaller_sizes=True, tied_to_device=False)
TARGETS: dict[TargetName, Target] = {target.name: target for target in (CUDA, CPU)}


def choose_target(asked: AskedTarget) -> tuple[TargetName, str]:
    """The target, and why."""
    if not find_cxx():
        raise InputError("no C++ compiler was found, and both targets need one. Install g++, or name one in CXX")
    if asked == "cpu":
        return "cpu", "asked for with --target"
    lacking = cuda_lacks()
    if not lacking:
        return "cuda", "asked for with --target" if asked == "cuda" else f"found {nvml.cards()[0].name} and nvcc"
    if asked == "cuda":
        raise InputError(f"the cuda target cannot run: {lacking}. See `kerneltui doctor`, or use --target cpu")
    return "cpu", lacking


def cuda_lacks(nvcc: bool = True) -> str:
    """What keeps the cuda target from running here, if anything does. Triton needs no nvcc."""
    if not nvml.cards():
        return NO_SLICE if nvml.without_slices() else "no NVIDIA GPU is visible"
    if under_wsl():
        return NO_IPC
    if not torch_cuda_version():
        return "the installed torch is built without CUDA"
    return "" if not nvcc or find_nvcc() else "nvcc was not found"


def under_wsl() -> bool:
    """A container on Docker Desktop for Windows runs on the same kernel."""
    return "microsoft" in platform.release().lower()


def torch_cuda_version() -> str | None:
    spec = importlib.util.find_spec("torch")
    if not spec or not spec.origin:
        return None
    found = re.search(r"^cuda\b.*= *['\"]([\d.]+)", Path(spec.origin).with_name("version.py").read_text(), re.M)
    return found[1] if found else None
