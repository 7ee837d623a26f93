"""The files of a package that runs one branch without kerneltui. The module and KernelBench exports both hold one."""

import ast
import hashlib
import json
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from kerneltui import runtime
from kerneltui.build.candidate import MODEL_FILE
from kerneltui.build.directives import bake, parse_directives
from kerneltui.build.headers import headers_of
from kerneltui.build.languages import language_for, language_of
from kerneltui.build.prototypes import parse_prototypes
from kerneltui.export.request import ChosenBranch
from kerneltui.hardware.targets import TARGETS
from kerneltui.problem.ranges import judged_ranges
from kerneltui.problem.sizes import override
from kerneltui.records.errors import InputError
from kerneltui.records.report import sizes_words

MANIFEST_FILE = "manifest.json"


def runtime_files(*left_out: str) -> dict[str, str]:
    """The runtime package as it is, but for the named files of `drop_in`, and the folders that serve workloads."""
    root = Path(runtime.__file__).parent
    paths = sorted({*root.glob("*.py"), *root.glob("drop_in/*.py")} - {root / "drop_in" / name for name in left_out})
    return {f"runtime/{path.relative_to(root)}": path.read_text("utf-8") for path in paths}


def shapes(result: ChosenBranch) -> list[dict[str, str]]:
    """The sizes of the main shape, then of each `--also` shape."""
    main = result.session.problem.sizes | result.baseline.sizes
    return [main, *(main | also for also in result.session.problem.also)]


def manifest(result: ChosenBranch) -> dict[str, Any]:
    """What `runtime.drop_in` knows of the search."""
    candidate, device, problem = result.candidate, result.baseline.device, result.session.problem
    ranges = judged_ranges(result.baseline)
    identity = repr((problem.source, sorted(problem.files.items()), shapes(result)))
    if ranges or result.session.config.backward:
        identity += repr((ranges, result.session.config.backward))
    in_float32 = any(tensor.dtype == "float32" for tensor in (*result.baseline.inputs, *result.baseline.weights))
    directives = parse_directives(candidate.kernel)
    macros = directives.macros(candidate.tune)
    flags = [] if candidate.in_triton else language_for(device.target).flags(device, macros, directives.flags)
    return {
        "session": result.name,
        "branch": result.branch.id,
        "target": device.target,
        "on_gpu": TARGETS[device.target].uses_card,
        "devices": [device.name],
        "problem_digest": hashlib.sha256(identity.encode()).hexdigest()[:12],
        "needs": list(problem.needs),
        "judged": not result.verdict.outdated,
        "keeps_weights": result.verdict.keeps_weights,
        "changes_weights": result.verdict.changes_weights,
        "frozen": result.session.config.frozen,
        "reference_uses_tf32": TARGETS[device.target].uses_card
        and in_float32
        and result.baseline.reference_grade == "tf32",
        "shapes": shapes(result),
        "ranges": ranges,
        "timed": [{"sizes": sizes, "slower": sizes in slower_sizes(result)} for sizes in result.baseline.timed_sizes],
        "backward": result.session.config.backward,
        "gradients": list(result.baseline.gradients),
        "statistics": list(result.baseline.updated_buffers),
        "tolerance": _tolerance(result),
        "kernel": language_of(candidate, device.target).kernel_file if candidate.kernel else None,
        "triton": candidate.in_triton,
        "macros": macros,
        "flags": [flag for flag in flags if not flag.startswith("-gencode")],  # that follows the GPU at hand
        "prototypes": {} if candidate.in_triton else msgspec.to_builtins(parse_prototypes(candidate.kernel)),
    }


def slower_sizes(result: ChosenBranch) -> list[dict[str, int]]:
    """The timed sizes at which PyTorch eager was faster, beyond a tie."""
    return [shape.sizes for shape in result.verdict.shapes if shape.timing.speedup_high < 1]


def notes_on(result: ChosenBranch, freeze: str = "model.freeze()") -> list[str]:
    """What its user must know before relying on the measured time."""
    notes = []
    if result.verdict.outdated:
        notes.append(
            f"{result.branch.id} passed only an older, weaker set of checks, so this export runs PyTorch in the "
            f"kernel's place. Run `kerneltui rejudge {result.name}`, then export again"
        )
    if slower := slower_sizes(result):
        where = "every size" if len(slower) == len(result.verdict.shapes) else "; ".join(map(sizes_words, slower))
        notes.append(f"PyTorch was faster at {where}, so this export runs PyTorch there and nearby")
    if result.verdict.keeps_weights and result.session.config.backward:
        notes.append("It packs its weights on every call, and its time includes that")
    elif result.verdict.keeps_weights and result.session.config.frozen:
        notes.append(f"It was timed with frozen weights. Until {freeze}, it packs them again on every call")
    elif result.verdict.keeps_weights:
        notes.append(f"It packs its weights on every call, and its time includes that. {freeze} packs them once")
    return notes


def _tolerance(result: ChosenBranch) -> float:
    """How far from PyTorch's answer a correct one may be: what the judge allowed, plus PyTorch's own error."""
    allowed = next((check.allowed for check in result.verdict.checks if check.allowed), 0.0)
    return max(allowed, result.verdict.error or 0.0) + result.baseline.reference_error


def source_files(result: ChosenBranch) -> dict[str, str]:
    """The candidate, the problem at each of its shapes, and the manifest."""
    problem, candidate, target = result.session.problem, result.candidate, result.baseline.device.target
    files = {MODEL_FILE: candidate.model, MANIFEST_FILE: json.dumps(manifest(result), indent=1) + "\n"}
    if candidate.kernel:
        files[language_of(candidate, target).kernel_file] = bake(candidate.kernel, candidate.tune)
    if candidate.kernel and not candidate.in_triton:
        files[language_for(target).unit_file] = language_for(target).unit
    files |= headers_of(candidate.kernel)
    for name, text in problem.files.items():
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or not name.endswith(".py"):
            raise InputError(f"{result.name} holds a problem file named {name!r}, which has no place in a package")
        files[f"reference/{name}"] = text
    for number, sizes in enumerate(shapes(result)):
        source = ast.unparse(override(ast.parse(problem.source), sizes)) + "\n" if sizes else problem.source
        files[f"reference/shape_{number}.py"] = source
    if ranges := judged_ranges(result.baseline):
        sizes = shapes(result)[0] | {name: f"__sizes__[{name!r}]" for name in ranges}
        files["reference/shape_ranged.py"] = ast.unparse(override(ast.parse(problem.source), sizes)) + "\n"
    return files
