# Fused linear + ReLU + linear + LayerNorm through chained wgmma.
# A program owns two halves of 64 rows (4 warps, two programs an SM) with one 64x128 FP32 accumulator each.
# The weights stream by TMA in hidden chunks of 64, and the hidden tile never leaves the registers.
# One half of x stays in registers, so that three weight stages fit twice on an SM.
# arch: sm_90
# tune: CONFIG = 1, 0, 2, 3, 4, 5
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

# warps, row halves, first half of x in registers, hidden chunk, stages, programs an SM
SHAPES = (
    (4, 2, True, 64, 3, 2),
    (8, 2, False, 64, 4, 1),
    (16, 1, False, 64, 4, 1),
    (8, 2, True, 64, 4, 1),
    (8, 1, True, 128, 3, 1),
    (8, 1, False, 64, 2, 2),
)
SMS = 132


@triton.jit
def prefetch(pointer, wanted, BYTES: tl.constexpr):
    # One thread asks for a contiguous range to be brought into L2.
    tl.inline_asm_elementwise(
        "{ .reg .pred pf_p; .reg .b32 pf_t; mov.u32 pf_t, %tid.x; setp.lt.u32 pf_p, pf_t, $3; "
        "@pf_p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
        "=r,l,r,r",
        [pointer.to(tl.int64), tl.full((), BYTES, tl.int32), wanted.to(tl.int32)],
        dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def in_registers(tile):
    # An identity, after which the tile is a register operand of wgmma.
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], dtype=tl.float16, is_pure=True, pack=2)


@triton.jit
def bias_relu(h, bias):
    # Two instructions for two elements. NaN is kept.
    return tl.inline_asm_elementwise(
        "{ .reg .b32 br_t, br_one; cvt.rn.f16x2.f32 br_t, $2, $1; mov.b32 br_one, 0x3C003C00; "
        "fma.rn.relu.f16x2 $0, br_t, br_one, $3; }",
        "=r,r,r,r", [h, bias], dtype=tl.float16, is_pure=True, pack=2)


@triton.jit
def layer_norm(acc, gamma, beta, eps, F: tl.constexpr):
    mean = tl.sum(acc, 1) * (1.0 / F)
    d = acc - mean[:, None]
    rstd = tl.rsqrt(tl.sum(d * d, 1) * (1.0 / F) + eps)
    return (d * rstd[:, None] * gamma[None, :] + beta[None, :]).to(tl.float16)


@triton.jit
def mlp_norm_kernel(w1_desc, w2_desc, y_desc, x, w1, w2, b1, b2, gamma, beta, eps,
                    TILES: tl.constexpr, WAVE: tl.constexpr, F: tl.constexpr, H: tl.constexpr,
                    HM: tl.constexpr, HALVES: tl.constexpr, XREG: tl.constexpr, BH: tl.constexpr):
    pid = tl.program_id(0)
    row = pid * (HM * HALVES)
    cols = tl.arange(0, F)
    chunk = tl.arange(0, BH)
    tile = tl.arange(0, HM)[:, None] * F + cols[None, :]
    x_tile = x + row * F

    # The first programs bring the weights into L2 while x is on its way.
    if pid < 32:
        prefetch(w1 + pid * (F * H // 32), pid < 32, F * H // 16)
        prefetch(w2 + pid * (F * H // 32), pid < 32, F * H // 16)
        prefetch(b1, pid == 0, H * 2)
        prefetch(b2, pid == 1, F * 2)
        prefetch(gamma, pid == 2, F * 2)
        prefetch(beta, pid == 3, F * 2)

    if HALVES == 2:
        prefetch(x_tile, pid < WAVE, HM * F * 2)
    bias2 = tl.load(b2 + cols)
    if HALVES == 2:
        xb = tl.load(x_tile + HM * F + tile, cache_modifier=".cg")
    xa = tl.load(x_tile + tile, cache_modifier=".cg")
    if XREG:
        xa = in_registers(xa)

    acc_a = tl.broadcast_to(bias2.to(tl.float32)[None, :], (HM, F))
    if HALVES == 2:
        acc_b = tl.broadcast_to(bias2.to(tl.float32)[None, :], (HM, F))

    has_next = pid + WAVE < TILES
    x_next = x + tl.minimum(pid + WAVE, TILES - 1) * (HM * HALVES * F)

    for i in range(0, H // BH):
        up = w1_desc.load([i * BH, 0])
        down = w2_desc.load([0, i * BH])
        bias1 = tl.broadcast_to(tl.load(b1 + i * BH + chunk)[None, :], (HM, BH))
        ha = bias_relu(tl.dot(xa, tl.trans(up)), bias1)
        acc_a = tl.dot(ha, tl.trans(down), acc_a)
        if HALVES == 2:
            hb = bias_relu(tl.dot(xb, tl.trans(up)), bias1)
            acc_b = tl.dot(hb, tl.trans(down), acc_b)
        # The next wave's rows come into L2 while the memory bus is idle.
        prefetch(x_next, has_next & (i == 1), HM * HALVES * F * 2)

    g = tl.load(gamma + cols).to(tl.float32)
    b = tl.load(beta + cols).to(tl.float32)
    y_desc.store([row, 0], layer_norm(acc_a, g, b, eps, F))
    if HALVES == 2:
        y_desc.store([row + HM, 0], layer_norm(acc_b, g, b, eps, F))


def mlp_norm(x, w1, b1, w2, b2, gamma, beta, y, eps):
    warps, halves, xreg, chunk, stages, resident = SHAPES[CONFIG]
    rows, features = x.shape
    hidden = w1.shape[0]
    half_rows = 16 * warps
    tiles = rows // (half_rows * halves)
    options = {"maxnreg": 128} if warps * resident == 16 else {}
    mlp_norm_kernel[(tiles,)](
        TensorDescriptor.from_tensor(w1, [chunk, features]),
        TensorDescriptor.from_tensor(w2, [features, chunk]),
        TensorDescriptor.from_tensor(y, [half_rows, features]),
        x, w1, w2, b1, b2, gamma, beta, eps,
        TILES=tiles, WAVE=SMS * resident, F=features, H=hidden,
        HM=half_rows, HALVES=halves, XREG=xreg, BH=chunk,
        num_warps=warps, num_stages=stages, **options)
