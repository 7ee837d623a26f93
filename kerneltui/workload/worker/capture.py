"""One run of the workload that writes a few calls of each block to files, so that no more than one is in memory."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from kerneltui.judge.worker.common.tensors import distinct
from kerneltui.runtime.block.describe import UndescribableError
from kerneltui.runtime.weights import weights_of
from kerneltui.workload.worker.forms import CallReader
from kerneltui.workload.worker.groups import Group, Instance
from kerneltui.workload.worker.survey import Call
from kerneltui.workload.worker.watching import CallId, watched

MAX_CALL_BYTES = 2 << 30  # of one call's inputs and outputs
MAX_TOTAL_BYTES = 16 << 30  # of all recorded calls
_SEVERAL_BELOW_BYTES = 256 << 20
_UNSTEADY = "the workload calls it differently from run to run. Seed what is random in run(model)"


def choose_samples(groups: Sequence[Group]) -> None:
    """The largest call of each block, then that of its first, middle and last instance. Earlier blocks come first."""
    left = MAX_TOTAL_BYTES
    for group in groups:
        if group.reason:
            continue
        largest: dict[str, Call] = {}
        for call in group.calls:
            if call.tensor_bytes > largest.setdefault(call.id.path, call).tensor_bytes:
                largest[call.id.path] = call
        first, paths = max(largest.values(), key=lambda call: call.tensor_bytes), group.paths
        chosen = [first.id.path]
        if first.tensor_bytes < _SEVERAL_BELOW_BYTES:
            chosen += [paths[0], paths[len(paths) // 2], paths[-1]]
        samples = [largest[path] for path in dict.fromkeys(chosen)]
        if first.tensor_bytes > MAX_CALL_BYTES:
            size = first.tensor_bytes / 2**30
            group.reason = f"a call's tensors take {size:.1f} GB, and the limit is {MAX_CALL_BYTES >> 30} GB"
        elif (needed := sum(call.tensor_bytes for call in samples)) > left:
            group.reason = f"blocks of a larger share took all {MAX_TOTAL_BYTES >> 30} GB for recorded calls"
        else:
            group.samples, left = samples, left - needed


def save(tensors: Any, path: Path) -> None:
    """For the owner alone. A reader that has the old file mapped keeps it."""
    path.unlink(missing_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        torch.save(tensors, file)


def sample_file(folder: Path, group: Group, place: int, part: str) -> Path:
    """`part` is "before" or "after", for the call's tensors, or "weights"."""
    return folder / f"{group.name}.{place}.{part}.pt"


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """Saving a view would save all that it is a view of."""
    return distinct(tensor.detach()).to("cpu", copy=True, memory_format=torch.contiguous_format)


def capture(
    modules: Mapping[str, torch.nn.Module],
    instances: Mapping[str, Instance],
    groups: Sequence[Group],
    run: Callable[[], object],
    folder: Path,
) -> None:
    """A block whose calls do not come as they did in the survey gets that as its reason."""
    wanted = {call.id: (group, place) for group in groups for place, call in enumerate(group.samples)}

    def watcher(id: CallId, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if id not in wanted:
            return forward(*args, **kwargs)
        (group, place), module = wanted[id], modules[id.path]
        try:
            reader = CallReader(type(module), instances[id.path].index, args, kwargs, group.counters)
        except UndescribableError:
            return forward(*args, **kwargs)
        save(list(map(_compact, reader.tensors)), sample_file(folder, group, place, "before"))
        if group.phase == "training" and id.number:  # an optimizer may have moved them since the run began
            weights = {name: weight.detach() for name, weight in weights_of(module).items()}
            save(weights, sample_file(folder, group, place, "weights"))
        result = forward(*args, **kwargs)
        try:
            if (reader.form(result), reader.layouts) == (group.form, group.samples[place].layouts):
                save(list(map(_compact, reader.tensors)), sample_file(folder, group, place, "after"))
                del wanted[id]
        except UndescribableError:
            pass
        return result

    with watched({id.path: modules[id.path] for id in wanted}, watcher):
        run()
    for group, _ in wanted.values():
        group.reason = _UNSTEADY
