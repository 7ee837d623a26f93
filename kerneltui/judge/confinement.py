"""The sandbox of a process that runs a candidate: a runner, or the profilers' target."""

import os
import tempfile
from pathlib import Path

import msgspec

from kerneltui import paths
from kerneltui.hardware.targets import TARGETS
from kerneltui.judge.interface import JudgeSpec
from kerneltui.records.base import Record
from kerneltui.sandbox import confine
from kerneltui.sandbox.access import Access, named_access, python_access, rules_for, system_access
from kerneltui.sandbox.environment import model_cache_environment, offline_environment, scratch_environment

PROBLEM_FOLDER = "problem"  # in a worker's scratch folder
_HANDOVER = "sandbox.json"


class _Handover(Record):
    access: Access
    environment: dict[str, str]


def standing_access(spec: JudgeSpec) -> Access:
    """What a candidate may read whatever the problem loads. Call it before the problem adds to `sys.path`."""
    data = [str(Path(spec.data_dir, name)) for name in spec.problem.needs if spec.data_dir]
    return system_access() | python_access() | named_access([*spec.readable, *data])


def enter_sandbox(spec: JudgeSpec, folder: Path, access: Access) -> None:
    """From here on this process writes only in `folder`, and reads only that and `access`."""
    os.environ.update(scratch_environment(folder) | offline_environment(folder))
    tempfile.tempdir = None
    confine.confine(**rules_for(access, folder, gpu=TARGETS[spec.target].uses_card))


def prepare_sandbox_under_tool(folder: Path, access: Access) -> None:
    """Called in the engine. A profiler gets `folder` for a home, so its target is told here of the user's."""
    environment = model_cache_environment() | {"KERNELTUI_CACHE": str(paths.cache_dir())}
    (folder / _HANDOVER).write_bytes(msgspec.json.encode(_Handover(access, environment)))


def enter_sandbox_under_tool(spec: JudgeSpec, folder: Path) -> None:
    handover = msgspec.json.decode((folder / _HANDOVER).read_bytes(), type=_Handover)
    confine.die_with_parent()
    os.environ.update(handover.environment)
    enter_sandbox(spec, folder, standing_access(spec) | handover.access)
