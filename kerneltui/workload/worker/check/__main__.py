"""Answers one CheckRequest. A process that loads a kernel is in a runner's sandbox from its start."""

import functools
import importlib
import os
import sys
import time
from pathlib import Path

from kerneltui.hardware import locks
from kerneltui.hardware.targets import TARGETS
from kerneltui.judge.worker.common.loaded_files import record_loads
from kerneltui.problem.source import companions, parse_source
from kerneltui.records.problem import Problem
from kerneltui.sandbox import confine
from kerneltui.sandbox.access import Access, named_access, python_access, rules_for, system_access
from kerneltui.sandbox.environment import download_environment, offline_environment
from kerneltui.sandbox.loaded import loaded_access
from kerneltui.text import read_source
from kerneltui.workload.check_protocol import CheckRequest, Findings, Survey
from kerneltui.workload.worker import child
from kerneltui.workload.worker.check.answers import Answers
from kerneltui.workload.worker.check.bench import Bench
from kerneltui.workload.worker.check.forms import time_forms
from kerneltui.workload.worker.check.selection import Patch, select


def _survey(path: Path, target: str, scratch: Path, lock: locks.DeviceLock) -> Survey:
    source = read_source(path)
    files, needs = companions(parse_source(source, path.name), path.parent)
    record_loads(Problem(path.name, source, files), scratch, path.parent, system_access() | python_access())
    started = time.monotonic()
    bench = Bench(path, target, lock)
    with child.blamed(path, "run(model)"):
        bench.run(bench.copy())
    named = named_access(str(path.parent / name) for name in (path.name, *files, *needs))
    return Survey(loaded_access(scratch) | named | Access(listable=(str(path.parent),)), time.monotonic() - started)


def _enter_sandbox(request: CheckRequest, scratch: Path) -> None:
    ours = [request.package, *map(str, locks.folder().glob("kerneltui-*.lock"))]
    access = system_access() | python_access() | request.access | Access(tuple(ours))
    access |= Access(listable=(str(Path(request.package).parent),))
    for name in download_environment():  # a proxy's address may hold a password
        del os.environ[name]
    os.environ.update(offline_environment(scratch))
    confine.confine(**rules_for(access, scratch, gpu=TARGETS[request.target].uses_card))


def _answer(request: CheckRequest) -> Survey | Findings:
    scratch, path = Path.cwd(), Path(request.workload)
    lock = locks.DeviceLock(request.card.uuid if request.card else locks.CPU)
    confine.die_with_parent()
    with lock.held("shared"):
        if request.stage == "survey":
            return _survey(path, request.target, scratch, lock)
        _enter_sandbox(request, scratch)
        bench = Bench(path, request.target, lock, request.card)
        bench.leave_gpu_while_compiling()
        answers = Answers(bench)
        sys.path.append(str(Path(request.package).parent))
        patch = Patch(importlib.import_module(f"{Path(request.package).name}.runtime.patch.swap"), request.frozen)
        if request.stage == "blocks":
            return select(bench, answers, patch, request.blocks)
        keep = functools.partial(child.reply_so_far, scratch)
        return time_forms(bench, answers, patch, request.blocks, request.autotune_seconds, keep)


if __name__ == "__main__":
    child.serve(CheckRequest, _answer)
