"""Triton candidates for the kit's softmax."""

import importlib.util

import pytest

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")

ROWS = """
@triton.jit
def rows(x, y, cols, BLOCK: tl.constexpr):
    at = tl.program_id(0) * cols + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < cols
    values = tl.load(x + at, inside, float("-inf"))
    e = tl.exp(values - tl.max(values, 0))
    tl.store(y + at, e / tl.sum(e, 0), inside)
"""
KERNEL = f"""# tune: WARPS = 4, 2
import triton
import triton.language as tl
{ROWS}
def run(x, y, count, cols):
    rows[(count,)](x, y, cols, BLOCK=triton.next_power_of_2(cols), num_warps=WARPS)
"""
ONE_FILE = f"""import torch, triton, triton.language as tl

@triton.autotune([triton.Config({{"BLOCK": 512}}), triton.Config({{"BLOCK": 1024}}, num_warps=8)], key=["cols"]){ROWS}
class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        rows[lambda meta: (len(x),)](x, y, x.shape[1])
        return y
"""
TRAINED_KERNEL = f"""{KERNEL}
@triton.jit
def rows_backward(y, dy, dx, cols, BLOCK: tl.constexpr):
    at = tl.program_id(0) * cols + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < cols
    p, g = tl.load(y + at, inside, 0.0), tl.load(dy + at, inside, 0.0)
    tl.store(dx + at, p * (g - tl.sum(p * g, 0)), inside)

def backward(y, dy, dx, count, cols):
    rows_backward[(count,)](y, dy, dx, cols, BLOCK=triton.next_power_of_2(cols))
"""
TRAINED_MODEL = """import torch
import kernel
from problem import Model

class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = torch.empty_like(x)
        kernel.run(x, y, *x.shape)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        dx = torch.empty_like(y)
        kernel.backward(y, dy.contiguous(), dx, *y.shape)
        return dx

class ModelNew(Model):
    def forward(self, x):
        return Softmax.apply(x)
"""
