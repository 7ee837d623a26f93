"""Profiles a workload, and writes its blocks as problems."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec

from kerneltui.hardware import locks
from kerneltui.hardware.nvml import Card
from kerneltui.hardware.targets import TARGETS
from kerneltui.judge.placement import choose_cards
from kerneltui.records.errors import InputError
from kerneltui.records.hardware import TargetName
from kerneltui.workload.blocks import Profile, ProfileRequest
from kerneltui.workload.process import run_child
from kerneltui.workload.source import Workload

PROFILE_FILE = "profile.json"


async def profile(
    workload: Workload,
    out: Path,
    target: TargetName,
    card: Card | None = None,
    only: Sequence[str] = (),
    classes: Sequence[str] = (),
) -> Profile:
    """Each block's problem goes to `out/NAME/problem.py`, over that of an earlier profile. Raises InputError.

    Without a card, the cuda target takes the least busy one. `only` and `classes` are a `ProfileRequest`'s.
    """
    out = out.expanduser().absolute()
    try:
        out.mkdir(0o700, parents=True, exist_ok=True)
        recording = tempfile.TemporaryDirectory(prefix=".recording-", dir=out)
    except OSError as error:
        raise InputError(f"cannot write to the folder {out}: {error.strerror}") from error
    with recording as samples:
        card = (card or choose_cards(())[0]) if TARGETS[target].uses_card else None
        lock = card.uuid if card else locks.CPU
        request = ProfileRequest(str(workload.path), str(out), samples, target, lock, tuple(only), tuple(classes))
        found = await run_child("kerneltui.workload.worker.profiler", request, Profile, card)
    (out / PROFILE_FILE).write_bytes(msgspec.json.encode(found))
    return found
