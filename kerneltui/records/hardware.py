"""A device and its readings."""

from typing import Literal

from kerneltui.records.base import Record

TargetName = Literal["cuda", "cpu"]
LanguageName = Literal["cuda", "cpp", "triton"]


class Device(Record):
    """What builders and prompts need to know of the hardware, also on a machine that does not have it."""

    target: TargetName
    name: str
    arch: str  # "sm_90" on cuda; the machine type, such as "x86_64", on cpu
    units: int = 0  # multiprocessors, or cores
    memory_bytes: int = 0
    cache_bytes: int = 0  # L2 on cuda, the last level on cpu
    shared_bytes_per_block: int = 0  # with the opt-in
    shared_bytes_per_unit: int = 0
    registers_per_unit: int = 0
    threads_per_unit: int = 0
    features: tuple[str, ...] = ()  # vector extensions on cpu, such as "avx2"
    software: str = ""  # "torch 2.11.0, CUDA 13.0"
    inner_cache_bytes: tuple[int, ...] = ()  # on cpu, of the data caches before the last, from L1 on


class Sample(Record):
    """One reading of one device. None is a query that failed or does not apply."""

    time: float
    device: str  # "GPU 0", "CPU", or "node/GPU 0" for a remote card
    name: str = ""
    utilization: float | None = None  # percent
    memory_used: int | None = None
    memory_total: int | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    temperature_c: float | None = None
    sm_mhz: int | None = None
    memory_mhz: int | None = None
    throttles: tuple[str, ...] = ()
    others: int | None = None  # processes on the card that are not this search's; names stay out of the file
    others_memory: int | None = None
