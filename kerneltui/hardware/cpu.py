"""The processor and its load."""

import os
import platform
import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

from kerneltui.records.hardware import Device, Sample

LABEL = "CPU"
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_FEATURES = (
    "sse4_2",
    "avx",
    "avx2",
    "fma",
    "f16c",
    "avx512f",
    "avx512_bf16",
    "avx512_fp16",
    "amx_tile",
    "asimd",
    "sve",
)


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0))


def _info(key: str) -> str:
    found = re.search(rf"^(?:{key})\s*:\s*(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return found[1].strip() if found else ""


def _data_cache_bytes() -> list[int]:
    """The smallest first."""
    sizes = []
    for cache in _CACHES.glob("index*"):
        with suppress(OSError, ValueError):
            if (cache / "type").read_text().strip() != "Instruction":
                sizes.append(int((cache / "size").read_text().strip().removesuffix("K")) * 1024)
    return sorted(sizes)


def describe(software: str = "") -> Device:
    flags = _info("flags|Features").split()
    *inner_caches, last_cache = _data_cache_bytes() or [0]
    return Device(
        "cpu",
        _info("model name") or platform.machine(),
        platform.machine(),
        units=cores(),
        memory_bytes=psutil.virtual_memory().total,
        cache_bytes=last_cache,
        inner_cache_bytes=tuple(inner_caches),
        features=tuple(feature for feature in _FEATURES if feature in flags),
        software=software,
    )


def busy_seconds() -> float:
    """Processor time that anything has used on our cores since the machine started."""
    ours = os.sched_getaffinity(0)
    return sum(t.user + t.nice + t.system for core, t in enumerate(psutil.cpu_times(percpu=True)) if core in ours)


class LoadMeter:
    """Each sample gives the load since the one before."""

    def __init__(self) -> None:
        self._name = describe().name
        self._last = time.monotonic(), busy_seconds()

    def sample(self) -> Sample:
        (then, busy_then), (now, busy) = self._last, (time.monotonic(), busy_seconds())
        load = None
        if now - then > 0.05:  # the kernel counts in hundredths of a second
            load, self._last = round(min(100.0, 100 * (busy - busy_then) / (now - then) / cores()), 1), (now, busy)
        memory = psutil.virtual_memory()
        used = memory.total - memory.available
        return Sample(time.time(), LABEL, self._name, utilization=load, memory_used=used, memory_total=memory.total)
