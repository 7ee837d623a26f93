"""From a block's recorded calls to its checked problem."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from kerneltui.judge.worker.common.loading import explain
from kerneltui.judge.worker.device.interface import Backend
from kerneltui.judge.workspace import PROBLEM_FILE
from kerneltui.problem.source import BLOCK_RUNTIME, CALLS_FILE, CONTEXT_FILE, WEIGHTS_FILE
from kerneltui.records.errors import InputError, disk_is_full
from kerneltui.runtime.block import recorded
from kerneltui.runtime.block.describe import UndescribableError
from kerneltui.workload.shapes import candidates
from kerneltui.workload.worker import checking, writing
from kerneltui.workload.worker.capture import sample_file, save
from kerneltui.workload.worker.context import write_context
from kerneltui.workload.worker.groups import Group, Instance


@dataclass(frozen=True)
class Cutter:
    workload: Path
    out: Path
    samples: Path  # a folder in `out`, with the recorded calls and the weights
    instances: Mapping[str, Instance]
    backend: Backend

    def cut_out(self, group: Group) -> Path | None:
        """The problem's file, or None with the group's reason set. Its files replace an earlier profile's."""
        final, folder = self.out / group.name, self.samples / group.name
        if final.exists() and not (final / BLOCK_RUNTIME).is_dir() and not group.reason:
            raise InputError(f"{final} is in the way, and no profile wrote it. Give another --out")
        if not group.reason:
            folder.mkdir(0o700)
            try:
                with _importing_from(folder):
                    self._write(group, folder)
            except (InputError, UndescribableError) as error:
                group.reason = str(error)
            except Exception as error:  # the user's classes may raise anything
                if disk_is_full(error):
                    raise
                group.reason = f"cut out, it fails: {explain(error, '')}"
            if group.reason and group.unpatchable:  # the wrong mode may be the cause
                group.reason = f"{group.reason.rstrip('.')}. Also, {group.unpatchable}"
            self.backend.release_memory()
        for path in self.samples.glob(f"{group.name}.*.pt"):
            path.unlink()
        if group.reason:
            return None
        final.mkdir(0o700, exist_ok=True)
        for path in sorted(folder.rglob("*")):  # file by file, since the user may keep candidates there
            moved = final / path.relative_to(folder)
            if path.is_dir() and not path.is_symlink():
                moved.mkdir(exist_ok=True)
            else:
                path.replace(moved)
        return final / PROBLEM_FILE

    def _write(self, group: Group, folder: Path) -> None:
        device, description = self.backend.device, writing.describe_block(group, self.instances)
        writing.write_support(folder, group.name, description, self.workload, self.samples / WEIGHTS_FILE)
        calls = [recorded.read(sample_file(self.samples, group, at, "before")) for at in range(len(group.samples))]
        save(calls, folder / CALLS_FILE)
        model = None
        layouts = [call.layouts for call in group.calls]
        for shapes in candidates(writing.input_names(group.form), layouts, group.samples[0].layouts):
            (folder / PROBLEM_FILE).write_text(writing.problem_source(group, description, shapes), "utf-8")
            if model is None:
                with _blaming_stand_ins(group):
                    model = checking.build(folder, group, device)
                    checking.check_calls(model, folder, group, self.instances, self.samples, device)
            if not shapes.ranges or checking.works_throughout(model, folder, shapes.ranges, device):
                break
        assert model is not None
        try:
            if counts := checking.counts_among_inputs(model, folder, calls, device):
                (folder / PROBLEM_FILE).write_text(writing.problem_source(group, description, shapes, counts), "utf-8")
        except InputError as error:
            group.unpatchable = group.unpatchable or str(error)
        served = set(filter(shapes.serves, set(layouts)))
        group.served = [call for call in group.calls if call.layouts in served]
        context = write_context(
            model, lambda: checking.sample_inputs(group, 0, self.samples, device), group.phase == "training"
        )
        (folder / CONTEXT_FILE).write_text(context, "utf-8")
        del model
        with torch.set_grad_enabled(group.phase == "training"):
            checking.admit(folder, group, self.backend)


@contextmanager
def _blaming_stand_ins(group: Group) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        structure = group.instance.structure
        if isinstance(structure, str) or not structure.left_behind or disk_is_full(error):
            raise
        said = str(error) if isinstance(error, InputError) else f"cut out, it fails: {explain(error, '')}"
        lacks = "; ".join(structure.left_behind[:3])
        raise InputError(f"{said.splitlines()[0]}. It may need what a problem cannot hold: {lacks}") from error


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    before = list(sys.path)
    try:
        with chdir(folder):
            yield
    finally:
        sys.path[:] = before
