"""Loads a written problem as a judge does, and holds it to the recorded calls."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from kerneltui.judge.worker.accuracy import compare
from kerneltui.judge.worker.accuracy.checklist import Checklist
from kerneltui.judge.worker.accuracy.reference import precision
from kerneltui.judge.worker.accuracy.reference.training import open_reference
from kerneltui.judge.worker.accuracy.trivial import refuse_if_trivial
from kerneltui.judge.worker.common import loading
from kerneltui.judge.worker.common.faults import REFERENCE_ERRORS
from kerneltui.judge.worker.common.tensors import distinct, output_leaves, same_bytes, write
from kerneltui.judge.worker.device.interface import Backend
from kerneltui.problem.source import WEIGHTS_FILE
from kerneltui.records.errors import InputError
from kerneltui.runtime.block import recorded
from kerneltui.runtime.weights import weights_of
from kerneltui.workload.worker.capture import sample_file
from kerneltui.workload.worker.groups import Group, Instance

_FLOAT64_BELOW_BYTES = 64 << 20  # of a call's tensors and weights. Only a small block can be a trivial one.


def build(folder: Path, group: Group, device: torch.device) -> torch.nn.Module:
    """With another seed than the workload's runs had, so that dropout cannot give what it gave there."""
    problem = loading.run_problem(folder, {})
    return loading.build_model(problem.Model, problem, 1, device, group.phase == "training")


def call(model: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    with torch.no_grad():
        return output_leaves(model(*inputs), inputs[0].device)


def sample_inputs(group: Group, place: int, samples: Path, device: torch.device) -> list[torch.Tensor]:
    values = recorded.read(sample_file(samples, group, place, "before"))
    with device:
        return [
            recorded.laid_out(shape, stride, one.dtype, one)
            for (shape, stride), one in zip(group.samples[place].layouts, values, strict=True)
        ]


def check_calls(
    model: Any, folder: Path, group: Group, instances: Mapping[str, Instance], samples: Path, device: torch.device
) -> None:
    """With the weights of each recorded instance, it must give what that instance gave. Raises InputError."""
    for place, sample in enumerate(group.samples):
        if place and group.instance.plain_tensors:
            break
        _load_weights(model, folder, instances[sample.id.path], sample_file(samples, group, place, "weights"))
        inputs, before = sample_inputs(group, place, samples, device), _random_state(device)
        held = _held_tensors(model)
        outputs = call(model, inputs)
        for name, (tensor, version) in _held_tensors(model).items():
            # A judge compares values, and the recorded call writes those that are there already.
            if name not in held or held[name][0] is not tensor or (held[name][1] != version and not model.training):
                raise InputError(f"it keeps state in itself: forward changes {name}. Pass that as an argument")
        after = recorded.read(sample_file(samples, group, place, "after"))
        wanted = [*after[: len(inputs)], *(after[number] for number in group.form.outputs)]
        if not all(_alike(got, want.to(device)) for got, want in zip([*inputs, *outputs], wanted, strict=True)):
            if not torch.equal(before, _random_state(device)):
                raise InputError(
                    "it draws random numbers, so no kernel can be checked against it. For dropout, set the rate to 0"
                )
            advice = ". It is in training mode: call model.eval()" * (group.instance.training and not model.training)
            raise InputError(f"cut out, it does not give what {sample.id.path or 'the model'} gave in the run{advice}")


def _held_tensors(model: torch.nn.Module) -> dict[str, tuple[torch.Tensor, int]]:
    """Each with its count of changes in place, which in training are the running statistics'."""
    return {
        f"{path}.{name}".lstrip("."): (value, value._version)
        for path, module in model.named_modules()
        for name, value in (vars(module) | module._parameters | module._buffers).items()
        if isinstance(value, torch.Tensor)
    }


def _load_weights(model: torch.nn.Module, folder: Path, instance: Instance, at_the_call: Path) -> None:
    own = weights_of(model)
    if (values := recorded.read(at_the_call)) is None:
        stored, keys = recorded.read(folder / WEIGHTS_FILE), instance.tensor_paths
        values = {name: stored[keys[name]] for name in own}
    with torch.no_grad():
        for name, weight in own.items():
            write(weight, values[name])


def _random_state(device: torch.device) -> torch.Tensor:
    return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device.type == "cuda" else [])])


def _alike(got: torch.Tensor, want: torch.Tensor) -> bool:
    """PyTorch may take another kernel where no gradient is needed, and atomic additions come in any order."""
    got = distinct(got)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    loosest = compare.floor("tf32" if precision.dtype_grade([want]) == "fp32" else "bf16")
    return same_bytes(got, want) or compare.measure(got, want).within(loosest)


def works_throughout(
    model: torch.nn.Module, folder: Path, ranges: Mapping[str, tuple[int, int]], device: torch.device
) -> bool:
    """At every corner of the ranges, and at an odd size within them, which a reshape may refuse."""
    within = tuple(min(low + 1, high) for low, high in ranges.values())
    for point in dict.fromkeys([within, *itertools.product(*ranges.values())]):
        problem = loading.run_problem(folder, dict(zip(ranges, map(str, point), strict=True)))
        try:
            call(model, loading.draw_inputs(problem, device))
        except REFERENCE_ERRORS:
            return False
    return True


def counts_among_inputs(
    model: torch.nn.Module, folder: Path, calls: Sequence[Sequence[torch.Tensor]], device: torch.device
) -> list[int]:
    """The inputs whose made-up values must be 1, and not 0. Raises InputError if neither will do.

    A patch has no recorded values, and runs the block on none or on made-up ones when it is imported.
    """
    integers = [place for place, one in enumerate(calls[0]) if not (one.is_floating_point() or one.is_complex())]
    if not integers or device.type != "cpu":  # a GPU does not survive an index that is out of range
        return []
    given = loading.draw_inputs(loading.run_problem(folder, {}), device)
    positive = [place for place in integers if all(bool(call[place].gt(0).all()) for call in calls)]
    for counts in ([], [place for place in positive if given[place].dtype != torch.bool]):
        inputs = [recorded.laid_out(one.shape, one.stride(), one.dtype, None) for one in given]
        try:
            call(model, recorded.at_least_one(inputs, *counts))
            return counts
        except REFERENCE_ERRORS as error:
            why = loading.explain(error, "").splitlines()[0]
    raise InputError(f"it fails on other values than the recorded ones, which a patch does not have: {why}")


def admit(folder: Path, group: Group, backend: Backend) -> None:
    """Raises the InputError with which a judge would refuse the problem."""
    reference = open_reference(folder, {}, backend, group.phase == "training")
    if group.samples[0].tensor_bytes + group.instance.all_bytes < _FLOAT64_BELOW_BYTES:
        refuse_if_trivial(Checklist(reference, "", "auto", None, None))
