"""Candidates as files: a folder of two, or one KernelBench-style file."""

from collections.abc import Sequence
from pathlib import Path

from kerneltui.build.directives import bake
from kerneltui.build.languages import LANGUAGES, TRITON, language_for, language_of
from kerneltui.build.languages.interface import Language
from kerneltui.records.candidate import Candidate, is_triton
from kerneltui.records.errors import InputError
from kerneltui.records.hardware import TargetName
from kerneltui.text import read_source

MODEL_FILE = "model.py"


def load_candidate(path: Path, target: TargetName) -> Candidate:
    """Read a candidate's folder, either of its files, or a single KernelBench-style file."""
    path = path.expanduser()
    if not path.exists():
        raise InputError(f"the candidate {path} does not exist")
    folder = path if path.is_dir() else path.parent
    present = [language for language in LANGUAGES if _holds_kernel(folder / language.kernel_file, language)]
    named = [language for language in present if path.name == language.kernel_file and path.is_file()]
    if path.is_file() and not named and not (path.name == MODEL_FILE and present):
        if path.suffix != ".py":
            raise InputError(f"{path} is not a candidate: give a .py file, or a folder with {_files(target)}")
        return Candidate(read_source(path))
    usable = [language for language in named or present if language is TRITON or language.target == target]
    if present and not usable:
        other = (named or present)[0].target
        raise InputError(f"{folder} holds a {other} kernel, and the target is {target}. Use --target {other}")
    if len(usable) > 1:
        first, second = (language.kernel_file for language in usable)
        raise InputError(f"{folder} holds both {first} and {second}. Name the one that you mean")
    if not usable and (folder / MODEL_FILE).is_file() and is_triton(model := read_source(folder / MODEL_FILE)):
        return Candidate(model)
    if not usable or not (folder / MODEL_FILE).is_file():
        raise InputError(f"{folder} is not a candidate: it needs {_files(target)}")
    kernel = read_source(folder / usable[0].kernel_file)
    if not kernel.strip():
        raise InputError(f"{folder / usable[0].kernel_file} is empty")
    return Candidate(read_source(folder / MODEL_FILE), kernel)


def all_in_triton(paths: Sequence[Path]) -> bool:
    """Asked before the target is chosen, so a fault of a candidate is left for `load_candidate` to tell."""
    try:
        return all(load_candidate(path, TRITON.target).in_triton for path in paths)
    except InputError:
        return False


def _holds_kernel(file: Path, language: Language) -> bool:
    """kernel.py is also a likely name for a KernelBench-style file, which defines ModelNew itself."""
    if not file.is_file() or language is not TRITON:
        return file.is_file()
    return is_triton(source := read_source(file)) and "class ModelNew" not in source


def save_candidate(candidate: Candidate, folder: Path, target: TargetName) -> None:
    """Write the two files. Tuned values become the defaults of their `// tune:` lines."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MODEL_FILE).write_text(candidate.model, encoding="utf-8")
    if candidate.kernel:
        file = folder / language_of(candidate, target).kernel_file
        file.write_text(bake(candidate.kernel, candidate.tune), encoding="utf-8")


def _files(target: TargetName) -> str:
    return f"{language_for(target).kernel_file} and {MODEL_FILE}, or a {TRITON.kernel_file} in Triton and {MODEL_FILE}"
