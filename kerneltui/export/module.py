"""`--as module`: a folder that holds an importable package."""

import importlib.util
import keyword
import re
import sys
from pathlib import Path

from kerneltui.build.builder import Builder, can_build
from kerneltui.build.headers import headers_of
from kerneltui.build.languages import COMPILED, LANGUAGES
from kerneltui.build.languages.cuda import build_arch
from kerneltui.export.package import MANIFEST_FILE, manifest, notes_on, runtime_files, source_files
from kerneltui.export.rendering import render
from kerneltui.export.request import ChosenBranch, ExportFiles, ExportRequest, choose_branch
from kerneltui.hardware.targets import TARGETS
from kerneltui.records.errors import InputError, KerneltuiError
from kerneltui.runtime.library import library_name
from kerneltui.settings.file import load_settings

_CHECK = 'from .runtime.drop_in.check import main\n\nif __name__ == "__main__":\n    main()\n'
_INIT = '''"""A model-written kernel as a drop-in for its PyTorch reference. See README.md."""

from .runtime.drop_in.fallbacks import FallbackWarning, stats
from .runtime.drop_in.frozen import FrozenError
from .runtime.drop_in.module import ModelNew

__all__ = ["FallbackWarning", "FrozenError", "ModelNew", "stats"]
'''
_PROJECT_FILE = "pyproject.toml"
PATCH_FILE = "patch.json"
_LEFT_BY_PIP = (".build", "*.egg-info")
_GENERATED = (
    *("runtime", "include/kt", "kernel-*.so", "reference/shape_*.py", "*__pycache__", *_LEFT_BY_PIP),
    *(language.kernel_file for language in LANGUAGES),
    *(language.unit_file for language in COMPILED),
)
_NEEDED_BY_TORCH = ("torch", "triton", "numpy", "kerneltui")


async def make(request: ExportRequest) -> ExportFiles:
    file, out = request.files[0], request.out
    result = await choose_branch(file, await file.load(), request.branch)
    name = package_name(request.package, file.name)
    files = await module_files(result)
    files["README.md"] = render("readme.md", package=name, result=result, notes=notes_on(result))
    notes = [
        f"After `pip install {(out / name).absolute()}`, or with {out} on the Python path: from {name} import ModelNew",
        f"Check it: python -m {name}.check",
        *notes_on(result),
        *build_notes(result),
    ]
    if needs := result.session.problem.needs:
        notes.append(f"Copy the problem's data to {out / name / 'reference'}: {', '.join(needs)}")
    return as_package(out, name, files, notes)


async def module_files(result: ChosenBranch) -> dict[str, str | bytes]:
    """All that runs, by its path in the package."""
    sources, facts, device = source_files(result), manifest(result), result.baseline.device
    files: dict[str, str | bytes] = {**runtime_files(), **sources, "__init__.py": _INIT, "check.py": _CHECK}
    if facts["kernel"] and not facts["triton"] and can_build(device.target):
        arch = build_arch(device) if TARGETS[device.target].uses_card else None
        headers = list(headers_of(result.candidate.kernel).values())
        files[library_name(sources[facts["kernel"]], facts["flags"], arch, headers)] = await _build(result)
    return files


def build_notes(result: ChosenBranch) -> list[str]:
    if result.candidate.in_triton:
        return ["It needs Triton, which compiles the kernels at their first call. Without it the package runs PyTorch"]
    unbuilt = result.candidate.kernel and not can_build(result.baseline.device.target)
    return ["This machine has no compiler for the kernel, so the package builds it on first use"] if unbuilt else []


def as_package(out: Path, name: str, files: dict[str, str | bytes], notes: list[str]) -> ExportFiles:
    """The files in the folder `out/name`, with what pip needs."""
    if _is_installed(name):
        notes = [*notes, f"A module named {name} is installed here, and one of the two will hide the other"]
    files = files | {_PROJECT_FILE: render("pyproject.txt", folders={name: "."})}
    placed = {out / name / path: content for path, content in files.items()}
    generated = _GENERATED if _is_export(out / name) else ()
    if generated and (out / name / PATCH_FILE).is_file():
        generated = (*generated, "blocks", PATCH_FILE)
    return ExportFiles(out / name, placed, notes, extras=_project_of_folder(out, name), generated=generated)


def package_name(asked: str | None, session_name: str) -> str:
    """By default the session's name as an identifier, with a prefix if it would hide another module."""
    if asked:
        if not _is_usable(asked):
            raise InputError(f"--package {asked}: give a Python identifier that is not the name of a well-known module")
        return asked
    name = re.sub(r"\W", "_", session_name, flags=re.ASCII)
    while not _is_usable(name) or _is_installed(name):
        name = f"kernel_{name}"
    return name


def _is_usable(name: str) -> bool:
    taken = name in sys.stdlib_module_names or name in _NEEDED_BY_TORCH or name.startswith("__")
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and not taken


def _is_installed(name: str) -> bool:
    """An export does not count, so that the next one keeps its name. Nor does what lies in the working folder."""
    if not (spec := importlib.util.find_spec(name)):
        return False
    places = [Path(place).absolute() for place in spec.submodule_search_locations or [spec.origin or name]]
    return not all(_is_export(place) or place.parent == Path.cwd() for place in places)


def _is_export(folder: Path) -> bool:
    marks = [(MANIFEST_FILE, "reference/shape_0.py"), (PATCH_FILE, "runtime/patch/swap.py")]
    return any(all((folder / name).is_file() for name in names) for names in marks)


def _project_of_folder(out: Path, name: str) -> dict[Path, str | bytes]:
    """Lets pip take `out` itself, unless that holds anything of the user's."""
    others = [path for path in out.glob("[!.]*") if path.name != name and not any(map(path.match, _LEFT_BY_PIP))]
    names = sorted({name, *(path.name for path in others if _is_export(path) and _is_usable(path.name))})
    text = render("pyproject.txt", folders={name: name for name in names})
    project = out / _PROJECT_FILE
    if project.is_file() and not project.is_symlink():
        ours = project.read_bytes().startswith(text.partition("\n")[0].encode())
    else:
        ours = all(path.name in names for path in others)
    return {project: text} if ours else {}


async def _build(result: ChosenBranch) -> bytes:
    # The cache knows the session's processor, and a cpu build is for this machine's.
    device = result.baseline.device
    builder = Builder(device, load_settings().include_dirs, cached=TARGETS[device.target].tied_to_device)
    build = await builder.build(result.candidate)
    if build.failure:
        raise KerneltuiError(f"{result.branch.id} does not build on this machine: {build.failure.reason}")
    return build.library
