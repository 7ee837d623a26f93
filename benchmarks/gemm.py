"""The header library's GEMM beside PyTorch's, on a Hopper GPU.

    python benchmarks/gemm.py

Calls take turns, each with a cold L2, and the median counts. Exits with 1 if a result is wrong, or if the best tile
width for a shape reaches less than 95% of PyTorch's speed.
"""

import asyncio
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple

import msgspec
import torch
from torch.nn import functional

from kerneltui.build.builder import Builder
from kerneltui.build.prototypes import parse_prototypes
from kerneltui.records.candidate import Candidate
from kerneltui.records.hardware import Device
from kerneltui.runtime import binding

LEAST_SHARE = 0.95
TURNS = 40
KERNEL = """
#include <kt/v1/gemm.cuh>
using T = {type};

struct BiasGelu {{
  const T* bias;
  __device__ static float gelu(float x) {{ return 0.5f * x * (1 + erff(x * 0.70710678f)); }}
  __device__ float2 operator()(float2 v, kt::At at) const {{
    const float2 b = kt::load2(bias + at.col);
    return {{gelu(v.x + b.x), gelu(v.y + b.y)}};
  }}
}};

extern "C" void product(const T* a, const T* b, const T* bias, T* c, int m, int n, int k, cudaStream_t stream) {{
  kt::gemm<kt::{a}, kt::{b}, {width}>(a, b, c, {{m, n, k}}, stream, {epilogue});
}}
"""


class Case(NamedTuple):
    m: int
    n: int
    k: int
    a: str
    b: str
    dtype: torch.dtype
    widths: tuple[int, ...] = (256,)
    gelu: bool = False

    def source(self, width: int) -> str:
        element = "half" if self.dtype == torch.float16 else "__nv_bfloat16"
        epilogue = "BiasGelu{bias}" if self.gelu else "kt::NoEpilogue{}"
        return KERNEL.format(type=element, a=self.a, b=self.b, width=width, epilogue=epilogue)


CASES = [
    Case(4096, 4096, 4096, "mk", "kn", torch.float16),
    Case(4096, 4096, 4096, "mk", "nk", torch.bfloat16),
    Case(4096, 4096, 4096, "km", "kn", torch.bfloat16),
    Case(4096, 2048, 8192, "mk", "nk", torch.bfloat16),
    Case(65536, 384, 1536, "mk", "nk", torch.float16, (192, 128)),
    Case(32768, 1536, 384, "mk", "nk", torch.float16, (256, 192, 128), gelu=True),
]


async def build_all(device: Device) -> dict[str, ModuleType]:
    builder, kernels = Builder(device), {}
    sources = list({case.source(width) for case in CASES for width in case.widths})
    for build in await asyncio.gather(*(builder.build(Candidate("", source)) for source in sources)):
        if build.failure:
            sys.exit(build.log)
        prototypes = msgspec.to_builtins(parse_prototypes(build.candidate.kernel))
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(build.library)
            file.flush()
            kernels[build.candidate.kernel] = binding.load(file.name, prototypes, {}, "cuda")
    return kernels


def medians_ms(calls: list[Callable[[], object]]) -> list[float]:
    filler = torch.empty(512 << 20, dtype=torch.uint8, device="cuda")
    events = [[[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(TURNS)] for _ in calls]
    for turn in range(TURNS):
        for call, pairs in zip(calls, events, strict=True):
            filler.zero_()
            pairs[turn][0].record()
            call()
            pairs[turn][1].record()
    torch.cuda.synchronize()
    return [statistics.median(start.elapsed_time(end) for start, end in pairs) for pairs in events]


def measure(case: Case, kernels: dict[str, ModuleType]) -> bool:
    m, n, k = case[:3]
    draw = partial(torch.randn, dtype=case.dtype, device="cuda")
    a, b, bias = draw((m, k) if case.a == "mk" else (k, m)), draw((k, n) if case.b == "kn" else (n, k)), draw(n)
    left, right = a if case.a == "mk" else a.T, b if case.b == "kn" else b.T

    def reference() -> torch.Tensor:
        return functional.gelu(torch.addmm(bias, left, right)) if case.gelu else torch.matmul(left, right)

    expected, outputs = reference().float(), [draw(m, n) for _ in case.widths]
    products = [kernels[case.source(width)].product for width in case.widths]
    ours = [partial(product, a, b, bias, c, m, n, k) for product, c in zip(products, outputs, strict=True)]
    torch_ms, *times = medians_ms([reference, *ours])
    errors = [float((c - expected).norm() / expected.norm()) for c in outputs]
    name = f"{m} × {n} × {k}, {case.a} {case.b}, {str(case.dtype).removeprefix('torch.')}{', bias, GELU' * case.gelu}"
    for width, ms, error in zip(case.widths, times, errors, strict=True):
        print(
            f"{name:<48} BN {width}: {ms:.4f} ms, {2e-9 * m * n * k / ms:3.0f} TFLOP/s. PyTorch {torch_ms:.4f} ms. "
            f"{torch_ms / ms:.2f}×, difference {error:.0e}",
            flush=True,
        )
    return all(error < torch.finfo(case.dtype).eps for error in errors) and torch_ms / min(times) >= LEAST_SHARE


def main() -> None:
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        sys.exit("This needs a Hopper GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    kernels = asyncio.run(build_all(Device("cuda", torch.cuda.get_device_name(), "sm_90")))
    met = [measure(case, kernels) for case in CASES]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
