"""The rates at which a card's multiprocessors read L2 and shared memory. PyTorch has no kernel that shows them."""

import ctypes
from pathlib import Path

import torch
from cuda.bindings import driver

from kerneltui.judge.worker.device.cuda import checked
from kerneltui.judge.worker.device.interface import Backend, clock

PTX = Path(__file__).with_suffix(".ptx")  # the driver compiles it, so that a judge needs no nvcc
_THREADS, _TURN_BYTES = 1024, 64


def on_chip_rates(backend: Backend, clock_ms: float) -> tuple[float, float]:
    """Bytes a second, of the whole card."""
    device = backend.describe()
    size = max(_THREADS * _TURN_BYTES, 1 << (device.cache_bytes // 4).bit_length() >> 1)  # each half of L2 holds a copy
    data, blocks = torch.zeros(size, dtype=torch.uint8, device=backend.device), 2 * device.units
    module = checked(driver.cuModuleLoadData(PTX.read_bytes() + b"\0"))

    def rate(name: bytes, turns: int) -> float:
        kernel = checked(driver.cuModuleGetFunction(module, name))
        arguments = (data.data_ptr(), size - 16, turns), (ctypes.c_void_p, ctypes.c_uint32, ctypes.c_uint32)

        def launch() -> None:
            checked(driver.cuLaunchKernel(kernel, blocks, 1, 1, _THREADS, 1, 1, 0, driver.CUstream(0), arguments, 0))

        ms = min(clock(backend, launch) for _ in range(3)) - clock_ms
        return 1000 * blocks * _THREADS * _TURN_BYTES * turns / ms

    try:
        return rate(b"read_l2", 256), rate(b"read_shared", 1024)
    finally:
        driver.cuModuleUnload(module)
