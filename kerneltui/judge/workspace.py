"""The folders that a problem and a candidate run in."""

from pathlib import Path

import msgspec

from kerneltui.build.candidate import MODEL_FILE
from kerneltui.build.directives import parse_directives
from kerneltui.build.languages import TRITON
from kerneltui.build.languages.interface import LIBRARY
from kerneltui.build.prototypes import parse_prototypes
from kerneltui.build.result import Build
from kerneltui.judge.interface import JudgeSpec
from kerneltui.records.errors import InputError

PROBLEM_FILE = "problem.py"
MANIFEST = "kernel.json"


def lay_out_problem(spec: JudgeSpec, folder: Path) -> None:
    problem = spec.problem
    for name in (*problem.files, *problem.needs):  # they may come from someone else's session
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise InputError(f"the problem names a file outside its folder: {name}")
    for name, text in (problem.files | {PROBLEM_FILE: problem.source}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    for name in problem.needs:
        source, link = Path(spec.data_dir, name), folder / name
        if not spec.data_dir or not source.exists():
            raise InputError(f"the problem needs the file {name} beside it, and it is not there")
        if not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(source.absolute())


def lay_out_candidate(build: Build, folder: Path) -> None:
    candidate = build.candidate
    files = {MODEL_FILE: candidate.model.encode(errors="replace")}
    if candidate.kernel:
        macros = parse_directives(candidate.kernel).macros(candidate.tune)
        prototypes = {} if candidate.in_triton else parse_prototypes(candidate.kernel)
        files[MANIFEST] = msgspec.json.encode({"prototypes": prototypes, "macros": macros})
        if candidate.in_triton:
            files[TRITON.kernel_file] = candidate.kernel.encode(errors="replace")
        else:
            files[LIBRARY] = build.library
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).unlink(missing_ok=True)  # an earlier run may have left a link in its place
        (folder / name).write_bytes(data)
