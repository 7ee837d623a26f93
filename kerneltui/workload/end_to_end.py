"""Runs a workload patched and not, and finds out which blocks belong in the patch and what they gain."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from kerneltui.export.patch import PatchBlock, patch_block, patch_files
from kerneltui.export.request import ExportFiles, choose_branch
from kerneltui.export.writing import write
from kerneltui.hardware.nvml import Card
from kerneltui.hardware.targets import TARGETS
from kerneltui.judge.forms import compile_switch
from kerneltui.judge.placement import choose_cards
from kerneltui.records.end_to_end import BlockOutcome, EndToEnd
from kerneltui.records.errors import InputError, KerneltuiError
from kerneltui.records.hardware import TargetName
from kerneltui.sandbox.scratch import ScratchFolder
from kerneltui.store.file import SessionFile
from kerneltui.workload.check_protocol import BlockFinding, CheckRequest, Findings, Survey
from kerneltui.workload.process import run_child
from kerneltui.workload.source import Workload

_CHILD = "kerneltui.workload.worker.check"
_PACKAGE = "checked_patch"
_PATIENCE_SECONDS, _PATIENCE_RUNS = 1800, 50  # for one stage; the runs are for each block
AUTOTUNE_SECONDS = {"cuda": 600.0, "cpu": 0.0}  # on the CPU it tunes only products with frozen weights


async def check_end_to_end(
    workload: Workload, sessions: Sequence[Path], target: TargetName, frozen: bool = False, card: Card | None = None
) -> EndToEnd:
    """Tries the best branch of each session. A fault of the workload or of a kernel is a verdict, and raises nothing.

    Without a card, the cuda target takes the least busy one of the kind that the searches ran on.
    """
    blocks, others = await _best_blocks(sessions)
    if not blocks:
        return EndToEnd("no_gain", "no block has a correct kernel", blocks=tuple(others))
    try:
        if TARGETS[target].uses_card:
            card = card or choose_cards((), blocks[0].result.baseline.device.name)[0]
        with ScratchFolder("patch") as scratch:
            folder = scratch / _PACKAGE
            write(ExportFiles(folder, {folder / path: content for path, content in patch_files(blocks).items()}))
            names, seconds = tuple(block.name for block in blocks), AUTOTUNE_SECONDS[target]
            request = CheckRequest(
                "survey", str(workload.path), target, card, str(folder), names, frozen, autotune_seconds=seconds
            )
            findings, crashed = await _Check().run(request)
    except (KerneltuiError, OSError) as error:
        tried = [BlockOutcome(it.result.name, it.result.branch.id, "the check could not be made") for it in blocks]
        return EndToEnd("failed", str(error), blocks=(*tried, *others))
    return _verdict(findings, crashed | (findings.blocks if findings else {}), blocks, others)


async def _best_blocks(sessions: Sequence[Path]) -> tuple[list[PatchBlock], list[BlockOutcome]]:
    """Those that can be tried, and why the others cannot."""
    blocks: list[PatchBlock] = []
    others = []
    for path in sessions:
        try:
            async with await SessionFile.open(path, writable=False) as file:
                if not (session := await file.load()).best:
                    raise InputError("its search found no correct kernel")
                blocks.append(await patch_block(await choose_branch(file, session, None), blocks))
        except KerneltuiError as error:
            others.append(BlockOutcome(path.stem, left_out=str(error)))
    return blocks, others


class _Check:
    def __init__(self) -> None:
        self._seconds = 0.0

    async def run(self, request: CheckRequest) -> tuple[Findings | None, dict[str, BlockFinding]]:
        """What was found, and the blocks that ended their process. There are no findings if all did."""
        survey = await run_child(_CHILD, request, Survey, request.card)
        self._seconds = _PATIENCE_SECONDS + _PATIENCE_RUNS * survey.seconds * len(request.blocks)
        self._seconds += request.autotune_seconds
        request = replace(request, stage="blocks", access=survey.access)
        crashed: dict[str, BlockFinding] = {}
        try:
            findings = await self._ask(request)
        except InputError:
            raise
        except KerneltuiError as error:
            await self._ask(replace(request, blocks=()))  # raises if the kernels are not to blame
            for name in request.blocks:
                if cause := str(error) if len(request.blocks) == 1 else await self._crash_of(request, name):
                    crashed[name] = BlockFinding(f"with it, {cause}", wrong=True)
            if not (rest := tuple(name for name in request.blocks if name not in crashed)):
                return None, crashed
            findings = await self._ask(replace(request, blocks=rest))
        return await self._with_forms(request, findings), crashed

    async def _crash_of(self, request: CheckRequest, name: str) -> str:
        try:
            await self._ask(replace(request, blocks=(name,)))
        except KerneltuiError as error:
            return str(error)
        return ""

    async def _with_forms(self, request: CheckRequest, findings: Findings) -> Findings:
        """A compiler that fails or hangs costs only the figures against the strongest."""
        if not (kept := tuple(name for name, block in findings.blocks.items() if not block.left_out)):
            return findings
        if switch := compile_switch():
            return replace(findings, notes=(f"PyTorch's other forms are not timed, as {switch} is set",))
        try:
            return replace(await self._ask(replace(request, stage="forms", blocks=kept)), blocks=findings.blocks)
        except KerneltuiError as error:
            return replace(findings, notes=(f"PyTorch's other forms were not timed: {error}",))

    async def _ask(self, request: CheckRequest) -> Findings:
        try:
            async with asyncio.timeout(self._seconds):
                return await run_child(_CHILD, request, Findings, request.card)
        except TimeoutError:
            raise KerneltuiError(f"the workload's process gave no answer in {self._seconds:.0f} seconds") from None


def _verdict(
    findings: Findings | None, found: dict[str, BlockFinding], blocks: list[PatchBlock], others: list[BlockOutcome]
) -> EndToEnd:
    tried = [
        BlockOutcome(block.result.name, block.result.branch.id, it.left_out, it.kernel_calls, it.fallbacks)
        for block in blocks
        if (it := found[block.name])
    ]
    result = EndToEnd("no_gain", "no block makes the workload faster", blocks=(*tried, *others))
    if all(block.wrong for block in found.values()):
        result = replace(result, verdict="wrong", reason="every block is wrong in the workload")
    if findings is None:
        return result
    result = replace(result, reference_ms=findings.reference_ms, reference_error=findings.reference_error)
    if findings.time_ms is None:
        return result
    return replace(
        result,
        verdict="correct",
        reason="; ".join(findings.notes),
        time_ms=findings.time_ms,
        speedup=findings.reference_ms / findings.time_ms,
        strongest=findings.strongest,
        strongest_ms=findings.strongest_ms,
        speedup_strongest=findings.strongest_ms and findings.strongest_ms / findings.time_ms,
        compiled=findings.compiled,
        error=findings.error,
        peak_bytes=findings.peak_bytes,
        gpu_ms=findings.gpu_ms,
        forms=findings.forms,
        disturbed=findings.disturbed,
    )
