"""Runs a problem's or a candidate's file, and builds its model."""

import ast
import json
import os
import random
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy
import torch

from kerneltui.build.candidate import MODEL_FILE
from kerneltui.build.languages import TRITON
from kerneltui.build.languages.interface import LIBRARY
from kerneltui.hardware.targets import TARGETS
from kerneltui.judge.interface import JudgeSpec
from kerneltui.judge.worker.common.tensors import map_tensors, restrided
from kerneltui.judge.workspace import MANIFEST, PROBLEM_FILE
from kerneltui.problem import ranges
from kerneltui.problem import sizes as size_rules
from kerneltui.records.hardware import TargetName
from kerneltui.runtime import binding
from kerneltui.runtime.instances import init_arguments
from kerneltui.text import scrub


def main_sizes(spec: JudgeSpec) -> dict[str, str]:
    """The sizes of the shape that ranks."""
    return ranges.main_sizes(spec.problem, TARGETS[spec.target].smaller_sizes)


def _run_module(name: str, path: Path, sizes: Mapping[str, str], /, **defined: object) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(defined, __file__=str(path))
    tree = size_rules.override(ast.parse(path.read_text(encoding="utf-8")), sizes)
    exec(compile(tree, path, "exec"), module.__dict__)
    return module


def run_problem(folder: Path, sizes: Mapping[str, str]) -> ModuleType:
    """Afterwards `import problem` gives this module, and relative paths start beside it."""
    os.chdir(folder)
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    return _run_module("problem", folder / PROBLEM_FILE, sizes)


def load_kernel(folder: Path, target: TargetName) -> ModuleType | None:
    """Afterwards `import kernel` gives this module. A KernelBench-style file has none."""
    if not (folder / MANIFEST).exists():
        return None
    manifest = json.loads((folder / MANIFEST).read_bytes())
    if (folder / TRITON.kernel_file).exists():
        return _run_module("kernel", folder / TRITON.kernel_file, {}, **binding.python_values(manifest["macros"]))
    sys.modules["kernel"] = binding.load(str(folder / LIBRARY), manifest["prototypes"], manifest["macros"], target)
    return sys.modules["kernel"]


def run_candidate(folder: Path) -> ModuleType:
    return _run_module("candidate", folder / MODEL_FILE, {})


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def build_model(
    kind: type, problem: ModuleType, seed: int, device: torch.device, training: bool = False
) -> torch.nn.Module:
    def build() -> Any:
        seed_everything(seed)
        arguments, keywords = init_arguments(problem.get_init_inputs())
        seed_everything(seed)
        return kind(*arguments, **keywords)

    model: torch.nn.Module = _made_on(device, build)
    return model.to(device).train() if training else model.to(device).eval().requires_grad_(False)


def draw_inputs(problem: ModuleType, device: torch.device) -> list[Any]:
    inputs = _made_on(device, problem.get_inputs)
    if not isinstance(inputs, list | tuple):
        raise TypeError(f"get_inputs() must return a list, and it returned a {type(inputs).__name__}")
    return list(map_tensors(lambda tensor: _moved(tensor.detach(), device), inputs))


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    has_strides = tensor.layout == torch.strided and not tensor.is_nested
    return restrided(tensor, tensor, device) if has_strides else tensor.to(device)


def _made_on(device: torch.device, make: Any) -> Any:
    """Random numbers come a thousand times faster on the GPU, but some code works only on the CPU."""
    if device.type != "cpu":
        try:
            with device:
                return make()
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError):
            pass
    return make()


def explain(error: BaseException, file: str) -> str:
    """An exception, with the last line of `file` that led to it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).name == file]
    lines = str(error).strip().splitlines()
    message = lines[0] if lines and lines[0].startswith("CUDA") else "\n".join(lines[:6])
    place = f"\n    {file}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""
    return scrub(f"{type(error).__name__}: {message[:600]}{place}")
