"""The cuda target's shared memory and clock, through the driver API, which no patch of torch can reach."""

import ctypes
import statistics
from collections.abc import Callable
from itertools import pairwise
from time import perf_counter_ns
from types import SimpleNamespace
from typing import Any

import torch

# By name, so that the check for tampering covers them.
from cuda.bindings.driver import (
    CUdevice_attribute,
    CUevent_flags,
    CUipcMem_flags,
    CUipcMemHandle,
    CUresult,
    CUstream,
    cuCtxGetCurrent,
    cuCtxRecordEvent,
    cuCtxSynchronize,
    cuCtxWaitEvent,
    cuDeviceGetAttribute,
    cuDriverGetVersion,
    cuEventCreate,
    cuEventElapsedTime,
    cuEventQuery,
    cuEventRecord,
    cuGetErrorString,
    cuIpcGetMemHandle,
    cuIpcOpenMemHandle,
    cuMemAlloc,
    cuMemsetD32Async,
    cuStreamWaitEvent,
)

from kerneltui.judge.worker.device.interface import Peaks, Reading, clock
from kerneltui.records.hardware import Device

# About 1.5 ms. A process that has just woken up can take a millisecond to queue a few cuBLAS calls, and the GPU's
# wait for them would count as their time.
_LEAD_CYCLES = 3_000_000
_WAKE_UP_MS = 0.05  # with an older driver, a device that stays busy longer than this had work on another stream
_IPC_HANDLE_BYTES = 64
# Dense FP16 operations of one multiprocessor's tensor cores in a cycle, by compute capability.
_HALF_FLOPS = {(7, 0): 1024, (7, 5): 1024, (8, 0): 2048, (8, 6): 1024, (8, 9): 1024, (9, 0): 4096, (10, 0): 8192}
_STREAM = CUstream(0)  # PyTorch's default
_STEPS, _STEP_CYCLES = 32, 500_000  # about 8 ms in all: several of the turns that the driver gives each process


def takes_turns() -> bool:
    """Whether another process keeps the device busy now. Its turns leave gaps between equal steps of ours."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_STEPS + 1)]
    torch.cuda._sleep(_LEAD_CYCLES)
    for event in events:
        event.record()
        torch.cuda._sleep(_STEP_CYCLES)
    queued_late = events[_STEPS // 8].query()  # then the gaps may be Python's
    torch.cuda.synchronize()
    steps: list[float] = [start.elapsed_time(end) for start, end in pairwise(events)]
    usual = statistics.median(steps)
    return not queued_late and sum(step > 2 * usual for step in steps) > 1 and sum(steps) > 1.25 * _STEPS * usual


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned beside its status, if there is one."""
    status, *values = result
    if status != CUresult.CUDA_SUCCESS:
        error = torch.OutOfMemoryError if status == CUresult.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
        raise error(f"CUDA error: {(cuGetErrorString(status)[1] or b'unknown').decode()}")
    return values[0] if values else None


class CudaBackend:
    copies, copy_bytes, has_tensor_cores = 5, 1 << 30, True

    def __init__(self) -> None:
        self.device = torch.device("cuda", 0)
        self._properties: Any = torch.cuda.get_device_properties(0)
        self._flush = torch.empty(max(4 * self._properties.L2_cache_size, 64 << 20), dtype=torch.uint8, device="cuda")
        self._stream = torch.cuda.default_stream()
        self._context = checked(cuCtxGetCurrent())
        self._start, self._stop, self._late = (checked(cuEventCreate(0)) for _ in range(3))
        self._all = checked(cuEventCreate(CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self._joins = checked(cuDriverGetVersion()) >= 12050  # one event can stand for every stream
        self._queuing, self._outran = 0, False

    def describe(self) -> Device:
        found = self._properties
        return Device(
            "cuda",
            found.name,
            f"sm_{found.major}{found.minor}",
            units=found.multi_processor_count,
            memory_bytes=found.total_memory,
            cache_bytes=found.L2_cache_size,
            shared_bytes_per_block=found.shared_memory_per_block_optin,
            shared_bytes_per_unit=found.shared_memory_per_multiprocessor,
            registers_per_unit=found.regs_per_multiprocessor,
            threads_per_unit=found.max_threads_per_multi_processor,
            software=f"torch {torch.__version__}, CUDA {torch.version.cuda}",
        )

    def peaks(self) -> Peaks | None:
        found, named = self._properties, CUdevice_attribute
        kilohertz, memory_kilohertz, bus_bits = (
            checked(cuDeviceGetAttribute(attribute, 0))
            for attribute in (
                named.CU_DEVICE_ATTRIBUTE_CLOCK_RATE,
                named.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
                named.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
            )
        )
        if not (memory_kilohertz and bus_bits):
            return None
        empty, launched = ([clock(self, run) for _ in range(7)] for run in (lambda: None, lambda: torch.cuda._sleep(0)))
        return Peaks(
            bytes_per_s=2 * memory_kilohertz * 1e3 * bus_bits / 8,
            half_flops_per_s=_HALF_FLOPS.get((found.major, found.minor), 0)
            * found.multi_processor_count
            * kilohertz
            * 1e3,
            cache_bytes=found.L2_cache_size,
            launch_ms=max(0.0, min(launched) - statistics.median(empty)),
        )

    def share(self, size: int) -> tuple[torch.Tensor, bytes | int]:
        address = checked(cuMemAlloc(size))
        handle = checked(cuIpcGetMemHandle(address))
        return self._wrap(int(address), size), ctypes.string_at(handle.getPtr(), _IPC_HANDLE_BYTES)

    def attach(self, handle: bytes | int, size: int) -> torch.Tensor:
        assert isinstance(handle, bytes)
        opened = CUipcMemHandle()
        ctypes.memmove(opened.getPtr(), handle, _IPC_HANDLE_BYTES)
        address = checked(cuIpcOpenMemHandle(opened, CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))
        return self._wrap(int(address), size)

    def _wrap(self, address: int, size: int) -> torch.Tensor:
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self.device)

    def claim_workspaces(self) -> None:
        """Cut later from a large cached block, cuBLAS's would keep all of that block."""
        square = torch.ones(64, 64, device=self.device)
        torch.addmm(square[0], square @ square, square)

    def synchronize(self) -> None:
        checked(cuCtxSynchronize())

    def start_clock(self, prepare: Callable[[], object], lead: bool = True) -> None:
        torch.cuda.set_stream(self._stream)
        if lead:
            torch.cuda._sleep(_LEAD_CYCLES)
        prepare()
        checked(cuMemsetD32Async(self._flush.data_ptr(), 0, len(self._flush) // 4, _STREAM))
        checked(cuEventRecord(self._start, _STREAM))
        if self._joins:  # no stream may begin before the clock
            checked(cuCtxWaitEvent(self._context, self._start))
        self._queuing = perf_counter_ns()

    def stop_clock(self) -> None:
        self._queuing = perf_counter_ns() - self._queuing
        if self._joins:  # the clock waits for every stream
            checked(cuCtxRecordEvent(self._context, self._all))
            checked(cuStreamWaitEvent(_STREAM, self._all, 0))
        checked(cuEventRecord(self._stop, _STREAM))
        self._outran = cuEventQuery(self._start)[0] == CUresult.CUDA_SUCCESS
        if not self._joins:
            self.synchronize()
            checked(cuEventRecord(self._late, _STREAM))

    def read_clock(self) -> Reading:
        self.synchronize()
        ms = self._elapsed(self._stop)
        late = ms if self._joins else self._elapsed(self._late)
        return Reading(late if late - ms > _WAKE_UP_MS else ms, self._queuing / 1e6, self._outran)

    def _elapsed(self, until: object) -> float:
        return float(checked(cuEventElapsedTime(self._start, until)))

    def peak_bytes(self, run: Callable[[], object]) -> int:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        self.synchronize()
        return torch.cuda.max_memory_allocated() - before

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0]

    def release_memory(self) -> None:
        torch.cuda.empty_cache()
