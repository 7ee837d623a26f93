"""NVIDIA cards and their readings. A query that fails reads None."""

import functools
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pynvml

from kerneltui.records.hardware import Sample

POWER_CAP = "power cap"  # normal under tensor-core load; the other reasons are not
_THROTTLES = {0x4: POWER_CAP, 0x8: "hardware slowdown", 0x20: "heat (driver)", 0x40: "heat", 0x80: "power brake"}


@dataclass(frozen=True)
class Card:
    """What one judge sits on: a GPU, or one MIG slice of it."""

    index: int  # of the GPU, as nvidia-smi numbers it
    uuid: str
    name: str
    mig_slice: int | None = None

    @property
    def label(self) -> str:
        return f"GPU {self.index}" if self.mig_slice is None else f"GPU {self.index} MIG {self.mig_slice}"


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


def _gpus() -> Iterator[tuple[int, Any]]:
    for index in range(_started() and (_ask(pynvml.nvmlDeviceGetCount) or 0)):
        if (handle := _ask(pynvml.nvmlDeviceGetHandleByIndex, index)) is not None:
            yield index, handle


def _cards_of(index: int, gpu: Any) -> list[Card]:
    """In MIG mode CUDA cannot use the GPU itself, only its slices."""
    name = _ask(pynvml.nvmlDeviceGetName, gpu) or "NVIDIA GPU"
    if not _in_mig_mode(gpu):
        return [Card(index, gpu_uuid, name)] if (gpu_uuid := _ask(pynvml.nvmlDeviceGetUUID, gpu)) else []
    found = []
    for number in range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, gpu) or 0):
        handle = _ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, number)
        if handle is not None and (slice_uuid := _ask(pynvml.nvmlDeviceGetUUID, handle)):
            own_name = _ask(pynvml.nvmlDeviceGetName, handle) or name  # with its profile, such as "... MIG 1g.10gb"
            found.append(Card(index, slice_uuid, f"{name} MIG" if own_name == name else own_name, number))
    return found


def _in_mig_mode(gpu: Any) -> bool:
    return bool((modes := _ask(pynvml.nvmlDeviceGetMigMode, gpu)) and modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE)


def without_slices() -> list[int]:
    """The GPUs that are in MIG mode and show this process no slice."""
    return [index for index, gpu in _gpus() if _in_mig_mode(gpu) and not _cards_of(index, gpu)]


def cards() -> list[Card]:
    """The cards that this process may use, in CUDA's order."""
    found = [card for index, gpu in _gpus() for card in _cards_of(index, gpu)]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return found
    if visible[:1].isdigit() and len({card.name for card in found}) > 1:  # CUDA counts the fastest first, NVML by bus
        answer = subprocess.run([sys.executable, "-m", __name__], capture_output=True, text=True, check=False)
        if ordered := [card for seen in answer.stdout.split() for card in found if card.uuid.endswith(seen)]:
            return ordered
    return select(found, visible)


def select(found: list[Card], visible: str) -> list[Card]:
    """Apply a CUDA_VISIBLE_DEVICES list: positions or UUID prefixes, up to the first that names nothing."""
    gpus = list(dict.fromkeys(card.index for card in found))
    chosen: list[Card] = []
    for name in (part.strip() for part in visible.split(",")):
        if name.isdigit():  # of a GPU in MIG mode, CUDA takes the first slice
            matches = [card for card in found if [card.index] == gpus[int(name) : int(name) + 1]][:1]
        else:
            matches = [card for card in found if name and card.uuid.startswith(name)]
        if not matches and name.startswith("MIG-GPU-") and found:  # the older spelling, which NVML no longer gives
            matches = [Card(len(chosen), name, f"{found[0].name.partition(' MIG')[0]} MIG", 0)]
        if len(matches) != 1:
            break
        chosen += matches
    return chosen


def arch(card: Card) -> str:
    """Such as "sm_90". Empty when the driver does not say."""
    gpu = _ask(pynvml.nvmlDeviceGetHandleByIndex, card.index)
    version = gpu is not None and _ask(pynvml.nvmlDeviceGetCudaComputeCapability, gpu)
    return f"sm_{version[0]}{version[1]}" if version else ""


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


class Load(NamedTuple):
    """A card at one moment. None is a query that failed."""

    mhz: int | None
    top_mhz: int | None
    watts: float | None
    limit_watts: float | None
    throttles: tuple[str, ...]


def load(card: Card) -> Load:
    """With the power of this moment where the driver gives it. From Ampere on, `sample` has the last second's mean."""
    now, handle = sample(card), _handle(card)
    watts, top_mhz = now.power_w, None
    if handle is not None:
        top_mhz = _ask(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM)
        fields = _ask(pynvml.nvmlDeviceGetFieldValues, handle, [pynvml.NVML_FI_DEV_POWER_INSTANT])
        if fields is not None and fields[0].nvmlReturn == pynvml.NVML_SUCCESS:
            watts = fields[0].value.uiVal / 1000
    return Load(now.sm_mhz, top_mhz, watts, now.power_limit_w, now.throttles)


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
    from cuda.bindings import driver

    driver.cuInit(0)
    for position in range(driver.cuDeviceGetCount()[1] or 0):
        print(uuid.UUID(bytes=driver.cuDeviceGetUuid(driver.cuDeviceGet(position)[1])[1].bytes))


if __name__ == "__main__":
    _print_cuda_order()
