"""From the profiler's trace of a call to each kernel's part of its time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from msgspec.structs import replace

from kerneltui.build.compiler import short_name
from kerneltui.records.hardware import Device
from kerneltui.records.verdict import KernelInfo


def kernels_in(events: Sequence[Any], owns: Callable[[str], bool], device: Device) -> tuple[KernelInfo, ...]:
    """The slowest first. A moment counts once, for the kernel that started first: one that was launched early, and
    waits for it, would otherwise seem to take as long.
    """
    launches: dict[str, list[Any]] = {}
    on_gpu = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    busy_until = float("-inf")
    for event in sorted(on_gpu, key=lambda event: event["ts"]):
        overlap = min(event["dur"], max(0.0, busy_until - event["ts"]))
        busy_until = max(busy_until, event["ts"] + event["dur"])
        launches.setdefault(short_name(event["name"]), []).append(event | {"overlap": overlap})
    kernels = [
        _summary(name, runs, runs[0]["cat"] == "kernel" and owns(runs[0]["name"]), device)
        for name, runs in launches.items()
    ]
    return tuple(sorted(kernels, key=lambda kernel: -(kernel.time_ms or 0)))


def with_packing(first: Sequence[KernelInfo], later: Sequence[KernelInfo]) -> tuple[KernelInfo, ...]:
    """The kernels of an instance's first call. What a later call does not launch went into repacking the weights."""
    again = {kernel.name: kernel for kernel in later}

    def packing_ms(kernel: KernelInfo) -> float:
        steady = again.get(kernel.name, KernelInfo(kernel.name))
        fewer = later and (steady.launches or 0) < (kernel.launches or 0)
        return max(0.0, (kernel.time_ms or 0.0) - (steady.time_ms or 0.0)) if fewer else 0.0

    return tuple(replace(kernel, packing_ms=packing_ms(kernel)) for kernel in first)


def _summary(name: str, runs: list[Any], own: bool, device: Device) -> KernelInfo:
    facts = max(runs, key=lambda run: run["dur"]).get("args", {})
    registers, shared, block = facts.get("registers per thread"), facts.get("shared memory"), facts.get("block")
    return KernelInfo(
        name,
        own,
        registers,
        shared_bytes=shared,
        time_ms=sum(run["dur"] - run["overlap"] for run in runs) / 1000,
        overlap_ms=sum(run["overlap"] for run in runs) / 1000,
        launches=len(runs),
        grid=tuple(facts["grid"]) if "grid" in facts else None,
        block=tuple(block) if block else None,
        occupancy=occupancy(device, torch.Size(block).numel(), registers, shared or 0) if block and registers else None,
    )


def occupancy(device: Device, threads: int, registers: int, shared_bytes: int) -> float:
    """Resident warps over the most that a multiprocessor holds. Each block also takes 1 KB of shared memory."""
    warps, most_warps = -(-threads // 32), device.threads_per_unit // 32
    blocks = min(
        32,
        most_warps // warps,
        device.registers_per_unit // (-(-registers // 8) * 256) // warps,
        device.shared_bytes_per_unit // (shared_bytes + 1024),
    )
    return max(1, blocks) * warps / most_warps
