"""Builds one case of the header library and checks it against torch: `python -m` this with the case's name.

A case has a process of its own, so that a hang or a broken context costs no other. Operands are small integers, which
makes every right answer exact.
"""

import asyncio
import sys
import tempfile

import msgspec
import torch

from kerneltui.build.builder import Builder
from kerneltui.build.prototypes import parse_prototypes
from kerneltui.records.candidate import Candidate
from kerneltui.records.hardware import Device
from kerneltui.runtime import binding
from tests.build.blocks.sources import FORMS, SOURCES

NAN = float("nan")
# m, n, k, batch: one tile, the least, ragged, padded, batched twice, and many tiles of 1, 3 and 18 k-steps.
SHAPES = [(128, 256, 64, 1), (1, 8, 8, 1), (304, 520, 200, 1), (203, 333, 77, 1), (136, 264, 72, 2), (400, 72, 520, 3)]
SHAPES += [(5000, 2056, 64, 1), (4000, 3000, 136, 1), (4360, 4104, 1096, 1)]
wrong = []


def integers(*shape, dtype=torch.float32):
    return torch.randint(-2, 3, shape, device="cuda").to(dtype)


def poisoned(*shape, dtype=torch.float32):
    return torch.full(shape, NAN, dtype=dtype, device="cuda")


def same(name, got, expected, within=0.0):
    got, expected = torch.atleast_2d(got.double(), expected.double())
    bad = ~torch.isclose(got, expected, rtol=within, atol=within, equal_nan=True)
    print(f"{name}: {f'{int(bad.sum())} of {bad.numel()} WRONG' if bad.any() else 'right'}")
    if bad.any():
        wrong.append(name)
        places = bad.nonzero()
        print(f"  {int((got.isnan() & bad).sum())} of them NaN, between {places.amin(0).tolist()} and", end=" ")
        print(places.amax(0).tolist())
        print("  rows % 128:", (places[:, -2] % 128).unique().tolist()[:24])
        print("  columns // 8:", (places[:, -1] // 8).unique().tolist()[:40])
        print("  (place, got, expected):", [(p, got[*p].item(), expected[*p].item()) for p in places[:4].tolist()])


def refused(name, call, words):
    try:
        call()
    except RuntimeError as error:
        assert words in str(error), error
    else:
        wrong.append(f"{name} was not refused")


def warps(kernel):
    for number, dtype in enumerate([torch.float16, torch.bfloat16, torch.float32]):
        x = torch.randn(256, device="cuda").to(dtype)
        x[:3] = torch.tensor([NAN, float("-inf"), 6e4])
        wide, back, again = poisoned(256), poisoned(256, dtype=dtype), poisoned(256, dtype=dtype)
        kernel.vectors(x, wide, back, again, 256, number)
        same(f"vectors of {dtype}", torch.stack([wide, back, again]), torch.stack([x, x * 3, x * 3]))
    for threads in (32, 96, 1024):
        x, y = integers(5, threads) * 9 + integers(5, threads), poisoned(5, threads, 7)
        x[0, -1], x[1], x[2], x[3] = NAN, x[1] - 99, x[2] + 99, float("-inf")
        kernel.reductions(x, y, 5, threads)
        kinds = [(width, kind) for width in (threads, 32) for kind in (torch.sum, torch.amax, torch.amin)]
        parts = [kind(x.view(5, -1, width), 2).repeat_interleave(width, 1) for width, kind in [*kinds, (4, torch.sum)]]
        same(f"reductions over {threads}", y, torch.stack(parts, 2))
    for dtype in (torch.float16, torch.bfloat16):
        (a, b), c = integers(2, 16, 16, dtype=dtype), poisoned(4, 16, 16)
        kernel.fragments(a, b, c, dtype == torch.bfloat16)
        a[15], b[15] = 0, 0
        same(f"mma of {dtype}", c, torch.stack([x.float() @ y.float() for x in (a, a.T) for y in (b.T, b)]))
    a, b, c = integers(16, 8), integers(8, 8), poisoned(16, 8)
    kernel.tf32(a * (1 - 2**-13), b, c)
    same("mma in TF32, rounded", c, a @ b)


def copies(kernel):
    x, y = integers(100, 64), poisoned(64)
    kernel.ring(x, y, 100)
    same("ring", y, x.sum(0))
    for rank in (2, 4, 5):
        x, y, seen = torch.randn(12, 36, device="cuda"), poisoned(13, 36), poisoned(2, 16, 32)
        kernel.boxes(x, y, seen, 36, rank)
        same(f"multicast of rank {rank}", seen, torch.nn.functional.pad(x[4:, 8:], (0, 4, 0, 8)).expand(2, -1, -1))
        same(f"store of rank {rank}", y, torch.nn.functional.pad(x[4:, 8:], (8, 0, 4, 1), value=NAN))
    refused("an odd pitch", lambda: kernel.boxes(x, y, seen, 35, 2), "multiples of 16 bytes")
    kernel.chain(x := torch.zeros(1, device="cuda"), 20)
    same("dependent launches", x, torch.full_like(x, 20))


def wgmma(kernel, dtype):
    for n in range(16, 257, 16):
        a, b, v = (integers(*shape, dtype=dtype) for shape in [(64, 64), (n, 64), (64, n)])
        kernel.run(a, b, v, c := poisoned(2, 64, n), n)
        same(f"N = {n} from shared memory", c[0], a.float() @ b.float().T)
        same(f"N = {n} from registers", c[1], a.float() @ v.float())


def stored(matrices):
    """With rows padded by NaN to a multiple of 8."""
    return torch.nn.functional.pad(matrices, (0, -matrices.shape[-1] % 8), value=NAN).contiguous()


def gemm(kernel, form):
    dtype, out = getattr(torch, form.dtype), getattr(torch, form.out or "float32")
    for m, n, k, batch in SHAPES:
        print(name := f"m, n, k, batch = {m}, {n}, {k}, {batch}", end=" starts; ")
        a, b = integers(batch, m, k, dtype=dtype), integers(1 if batch == 3 else batch, k, n, dtype=dtype)
        bias, tally, c = integers(n + 1), torch.zeros(batch, m, device="cuda"), stored(poisoned(batch * m + 1, n))
        operands = [stored(a if form.a == "mk" else a.mT), stored(b if form.b == "kn" else b.mT), c := c.to(out)]
        pitches = [x.shape[-1] * (n == 333 or m == 1) for x in operands]
        kernel.run(*operands, bias, tally, m, n, k, batch, *pitches, batch == 3)
        expected, counted = a.float() @ b.float(), torch.zeros_like(tally)
        if form.epilogue in ("Tiles", "Both"):
            counted, expected = counted + expected.sum(2), 2 * expected
        if form.epilogue in ("Pairs", "Both"):
            rows, matrices = torch.arange(m, device="cuda") % 7, torch.arange(batch, device="cuda")
            counted, expected = counted + (n + 1) // 2, expected + bias[:n] + (rows + matrices[:, None])[..., None]
        expected = expected.to(out).view(-1, n) if form.out else poisoned(batch * m, n)
        same(f"C at {name}", c[:, :n], torch.cat([expected, poisoned(1, n)]))
        if form.epilogue:
            same("  its tally", tally, counted)
    refused("k = 0", lambda: kernel.run(*operands, bias, tally, m, n, 0, 1, 0, 0, 0, False), "k is 0")


def main(case):
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    build = asyncio.run(Builder(Device("cuda", "test", arch)).build(Candidate("", SOURCES[case])))
    assert not build.failure, build.log
    torch.manual_seed(0)
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(build.library)
        file.flush()
        kernel = binding.load(file.name, msgspec.to_builtins(parse_prototypes(SOURCES[case])), {}, "cuda")
    if case in FORMS:
        gemm(kernel, FORMS[case])
    elif case.startswith("wgmma"):
        wgmma(kernel, getattr(torch, case.partition("-")[2]))
    else:
        {"warps": warps, "copies": copies}[case](kernel)
    sys.exit(f"wrong: {wrong}" if wrong else 0)


if __name__ == "__main__":
    main(sys.argv[1])
