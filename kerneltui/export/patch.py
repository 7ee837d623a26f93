"""`--as patch`: a package that puts the kernels of a workload's blocks into a model."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kerneltui import runtime
from kerneltui.export.module import PATCH_FILE, as_package, build_notes, module_files, package_name
from kerneltui.export.package import MANIFEST_FILE, notes_on
from kerneltui.export.rendering import render
from kerneltui.export.request import ChosenBranch, ExportFiles, ExportRequest, choose_branch
from kerneltui.problem.source import is_block
from kerneltui.records.end_to_end import EndToEnd
from kerneltui.records.errors import InputError

_CHECK = 'from .runtime.patch.check import main\n\nif __name__ == "__main__":\n    main()\n'
_INIT = '''"""Model-written kernels for the blocks of a PyTorch model. See README.md."""

from .runtime.patch.package import apply, refresh, remove, stats
from .runtime.patch.swap import FallbackWarning, FrozenError

__all__ = ["FallbackWarning", "FrozenError", "apply", "refresh", "remove", "stats"]
'''


class PatchBlock(NamedTuple):
    name: str  # of its package in `blocks/`
    result: ChosenBranch
    files: dict[str, str | bytes]


async def make(request: ExportRequest) -> ExportFiles:
    check = request.suite.check if request.suite else None
    blocks: list[PatchBlock] = []
    for result in await _chosen(request, check):
        blocks.append(await patch_block(result, blocks))
    if len(targets := sorted({block.result.baseline.device.target for block in blocks})) > 1:
        raise InputError(f"a patch is for one target, and these sessions are for {' and '.join(targets)}")
    name, out = package_name(request.package, request.suite.name if request.suite else blocks[0].name), request.out
    frozen = any(block.result.session.config.frozen for block in blocks)
    notes = _notes(request, check, blocks)
    files = patch_files(blocks) | {"__init__.py": _INIT, "check.py": _CHECK}
    files[PATCH_FILE] = json.dumps({"blocks": [block.name for block in blocks]}, indent=1) + "\n"
    files["README.md"] = render("patch.md", package=name, blocks=blocks, notes=notes, frozen=frozen)
    use = f"import {name}; {name}.apply(model{', frozen=True' * frozen})"
    first = [
        f"After `pip install {(out / name).absolute()}`, or with {out} on the Python path: {use}",
        f"Check it: python -m {name}.check",
    ]
    built = dict.fromkeys(note for block in blocks for note in build_notes(block.result))
    return as_package(out, name, files, [*first, *notes, *built])


async def _chosen(request: ExportRequest, check: EndToEnd | None) -> list[ChosenBranch]:
    """The branches that the suite's check kept. Without a check, the best of each session."""
    if suite := request.suite:
        if request.branch:
            raise InputError(f"--branch takes one session, and {suite.name} is a suite")
        if check and check.verdict == "failed":
            raise InputError(
                f"the end-to-end check of {suite.name} could not be made: {check.reason}\n"
                f"Once that is mended, run `kerneltui rejudge {suite.name}`"
            )
    kept = {block.session: block.branch for block in check.kept} if check else None
    if missing := set(kept or ()) - {file.name for file in request.files}:
        raise InputError(f"the patch needs the session {min(missing)}, which is not beside its suite")
    chosen = []
    for file in request.files:
        session = await file.load()
        if kept is not None and file.name in kept:
            chosen.append(await choose_branch(file, session, kept[file.name]))
        elif kept is None and (session.best or not suite):
            chosen.append(await choose_branch(file, session, request.branch))
    if not chosen:
        reasons = _left_out(check) if check else ["No search has a correct kernel"]
        raise InputError("\n".join([f"{suite.name if suite else 'it'} has no block to put in a patch", *reasons]))
    return chosen


async def patch_block(result: ChosenBranch, others: Sequence[PatchBlock]) -> PatchBlock:
    """A module export of the block, under a name that none of the others has. It builds the kernel."""
    problem = result.session.problem
    if not is_block(problem):
        raise InputError(
            f"{result.name} did not search a block of a workload, so no patch can place its kernel. Export it "
            "with --as module, or start from `kerneltui optimize WORKLOAD`"
        )
    name = _free_name(problem.name, [block.name for block in others])
    files = await module_files(result) | _runtime("patch/__init__.py", "patch/served.py", "patch/alignment.py")
    files[MANIFEST_FILE] = json.dumps(json.loads(files[MANIFEST_FILE]) | {"in_patch": True}, indent=1) + "\n"
    return PatchBlock(name, result, files)


def _free_name(wanted: str, taken: Sequence[str]) -> str:
    name = re.sub(r"\W|^(?=\d)|^$", "_", wanted, flags=re.ASCII)
    while name in taken:
        name += "_"
    return name


def patch_files(blocks: Sequence[PatchBlock]) -> dict[str, str | bytes]:
    """The blocks and the code that swaps them in. Recorded tensors are no part of a session, so none can be here."""
    files = _runtime("__init__.py", "patch/__init__.py", "patch/swap.py", "patch/package.py", "patch/check.py")
    files["blocks/__init__.py"] = '"""A module export for each block."""\n'
    return files | {f"blocks/{block.name}/{path}": content for block in blocks for path, content in block.files.items()}


def _runtime(*names: str) -> dict[str, str | bytes]:
    return {f"runtime/{name}": (Path(runtime.__file__).parent / name).read_text("utf-8") for name in names}


def _left_out(check: EndToEnd) -> list[str]:
    return [f"{block.session} is left out: {block.left_out}" for block in check.blocks if block.left_out]


def _notes(request: ExportRequest, check: EndToEnd | None, blocks: Sequence[PatchBlock]) -> list[str]:
    """What was measured, and what the patch's user must know before relying on that."""
    if check and check.speedup:
        against = f"{check.speedup:.2f}× the workload as it is"
        if check.speedup_strongest:
            against = f"{check.speedup_strongest:.2f}× the strongest PyTorch ({check.strongest}) and {against}"
        how = check.compiled and f", with {check.compiled} on the patched model"
        notes = [f"End to end, a run took {check.time_ms:.4g} ms{how}: {against}"]
        notes += [*[f"That timing was disturbed: {check.disturbed}"] * bool(check.disturbed), *_left_out(check)]
    else:
        remedy = f". `kerneltui rejudge {request.suite.name}` does that" if request.suite else ""
        notes = [f"These kernels passed the judge block by block, and were not checked in the workload{remedy}"]
    for name, result, _ in blocks:
        notes += [f"{name}: {note}" for note in notes_on(result, freeze="apply(model, frozen=True)")]
        if check and request.suite and result.branch.id != result.session.best:
            notes.append(
                f"{name}: the patch holds {result.branch.id}, which was checked, and {result.session.best} is now the "
                f"best. `kerneltui rejudge {request.suite.name}` checks that one"
            )
    return notes
