"""Chooses between the cuda and cpu targets, without importing torch."""

import importlib.util
import re
from pathlib import Path
from typing import Literal

from kerneltui.hardware import nvml
from kerneltui.hardware.toolchain import find_cxx, find_nvcc
from kerneltui.records.errors import InputError
from kerneltui.records.hardware import Target


def choose_target(asked: Literal["auto", "cuda", "cpu"]) -> tuple[Target, str]:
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


def cuda_lacks() -> str:
    """What keeps the cuda target from running here, if anything does."""
    if not nvml.cards():
        return "no NVIDIA GPU is visible"
    if not torch_cuda_version():
        return "the installed torch is built without CUDA"
    return "" if find_nvcc() else "nvcc was not found"


def torch_cuda_version() -> str | None:
    spec = importlib.util.find_spec("torch")
    if not spec or not spec.origin:
        return None
    found = re.search(r"^cuda\b.*= *['\"]([\d.]+)", Path(spec.origin).with_name("version.py").read_text(), re.M)
    return found[1] if found else None
