"""NVIDIA cards and their readings. A query that fails reads None."""

import ctypes
import functools
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from kerneltui.records.hardware import Sample

POWER_CAP = "power cap"  # normal under tensor-core load; the other reasons are not
_THROTTLES = {0x4: POWER_CAP, 0x8: "hardware slowdown", 0x20: "heat (driver)", 0x40: "heat", 0x80: "power brake"}


@dataclass(frozen=True)
class Card:
    index: int  # as nvidia-smi numbers it
    uuid: str
    name: str

    @property
    def label(self) -> str:
        return f"GPU {self.index}"


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


@functools.cache
def _started() -> bool:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


def _handle(card: Card) -> Any:
    return _ask(pynvml.nvmlDeviceGetHandleByUUID, card.uuid) if _started() else None


def cards() -> list[Card]:
    """The cards that CUDA would show this process, in its order."""
    found = []
    for index in range(_started() and (_ask(pynvml.nvmlDeviceGetCount) or 0)):
        handle = _ask(pynvml.nvmlDeviceGetHandleByIndex, index)
        if handle is not None and (card_uuid := _ask(pynvml.nvmlDeviceGetUUID, handle)):
            found.append(Card(index, card_uuid, _ask(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU"))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return found
    if len({card.name for card in found}) > 1:  # CUDA then counts the fastest first, and NVML by bus
        answer = subprocess.run([sys.executable, "-m", __name__], capture_output=True, text=True, check=False)
        visible = answer.stdout.strip() or visible
    return select(found, visible)


def select(found: list[Card], visible: str) -> list[Card]:
    """Apply a CUDA_VISIBLE_DEVICES list: positions or UUID prefixes, up to the first that names nothing."""
    chosen: list[Card] = []
    for name in (part.strip() for part in visible.split(",")):
        if name.isdigit():
            matches = found[int(name) : int(name) + 1]
        elif name.startswith("MIG-") and found:
            matches = [Card(len(chosen), name, f"{found[0].name} MIG")]
        else:
            matches = [card for card in found if name and card.uuid.startswith(name)]
        if len(matches) != 1:
            break
        chosen += matches
    return chosen


def _processes(handle: Any) -> list[Any] | None:
    processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    return None if processes is None else list(processes)


def _strangers(seen: list[Any], ours: Collection[int], every_pid: Collection[int]) -> list[Any]:
    """Inside a container NVML gives the host's process ids. Then only a surplus over ours can be told."""
    if any(pid in ours for pid in every_pid):
        return [process for process in seen if process.pid not in ours]
    return seen[len(ours) :]


def sample(card: Card, ours: Collection[int] = ()) -> Sample:
    """Read a card. `ours` are this search's processes that use it."""
    handle = _handle(card)
    if handle is None:
        return Sample(time.time(), card.label, card.name)
    rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    power = _ask(pynvml.nvmlDeviceGetPowerUsage, handle)
    limit = _ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle)
    reasons = _ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle) or 0
    running = _processes(handle)
    others = None if running is None else _strangers(running, ours, [process.pid for process in running])
    return Sample(
        time.time(),
        card.label,
        card.name,
        utilization=rates and float(rates.gpu),
        memory_used=memory and memory.used,
        memory_total=memory and memory.total,
        power_w=power and round(power / 1000, 1),
        power_limit_w=limit and limit / 1000,
        temperature_c=_ask(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
        sm_mhz=_ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
        memory_mhz=_ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_MEM),
        throttles=tuple(name for bit, name in _THROTTLES.items() if reasons & bit),
        others=None if others is None else len(others),
        others_memory=None if others is None else sum(process.usedGpuMemory or 0 for process in others),
    )


def busy_strangers(card: Card, ours: Collection[int], since: float) -> int | None:
    """How many other processes ran kernels since a time. None when some are there and the driver cannot say."""
    handle = _handle(card)
    running = (handle is not None and _processes(handle)) or []
    pids = [process.pid for process in running]
    if not _strangers(running, ours, pids):
        return 0
    readings = _ask(pynvml.nvmlDeviceGetProcessUtilization, handle, int(since * 1e6))
    if readings is None:
        return None
    busy = {reading.pid: reading for reading in readings if reading.smUtil and reading.pid in pids}
    return len(_strangers(list(busy.values()), ours, pids))


def uses_cuda(pid: int) -> bool:
    """Whether a process of ours has started CUDA. NVML cannot say so from inside a container."""
    return any(str(link.readlink()) == "/dev/nvidia-uvm" for link in Path(f"/proc/{pid}/fd").iterdir())


def exclusive(card: Card) -> bool:
    """Whether the card's compute mode allows fewer than the two contexts of a judge and its runner."""
    handle = _handle(card)
    return handle is not None and bool(_ask(pynvml.nvmlDeviceGetComputeMode, handle))


def _print_cuda_order() -> None:
    """Run in a process of its own, because starting CUDA cannot be undone."""
    driver, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0:
        uuids = [uuid.UUID(bytes=raw.raw) for device in range(count.value) if driver.cuDeviceGetUuid(raw, device) == 0]
        print(",".join(f"GPU-{value}" for value in uuids))


if __name__ == "__main__":
    _print_cuda_order()
