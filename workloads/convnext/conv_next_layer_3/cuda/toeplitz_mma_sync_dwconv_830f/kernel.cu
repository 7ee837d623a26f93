// ConvNeXt layer in two kernels.
// dwconv_mma: 32 channels of 8 images a block, a channel pair a warp. Each filter row is a 16x16 Toeplitz
// matrix, multiplied by an image row of 8 images with mma.sync m16n8k16.
// fused_mlp: LayerNorm in place, then the MLP transposed (weights are M, 96 tokens are N), m64n96k16, hidden in
// 12 chunks of 128 that stay on chip, with a one-MUFU GELU. Weights stream through 6 multicast stages of [128][64].
// arch: sm_90a
// tune: STORE_ROWS = 4, 8, 16
// tune: DRAIN = 1, 0
// tune: EARLY = 1, 0
#include <cuda.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <cstdint>
#include <cstdio>

#define DEV __device__ __forceinline__

constexpr int CH = 384, HID = 1536, TOKENS = 12544;

// ---------------------------------------------------------------- primitives
DEV uint32_t smem_addr(const void* p) { return (uint32_t)__cvta_generic_to_shared(p); }
DEV void bar_init(uint32_t bar, uint32_t count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}
DEV void bar_expect(uint32_t bar, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
DEV void bar_wait(uint32_t bar, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred p;\nLAB_WAIT:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@p bra LAB_DONE;\nbra LAB_WAIT;\nLAB_DONE:\n}" ::"r"(bar), "r"(parity) : "memory");
}
// Lanes 0 and 1 each arrive in one block of the cluster.
DEV void release(uint32_t remote, uint32_t lane) {
  asm volatile("{\n.reg .pred p;\nsetp.lt.u32 p, %1, 2;\n@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}" ::"r"(remote),
               "r"(lane) : "memory");
}
DEV void fence_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEV void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEV void sync_consumers() { asm volatile("bar.sync 1, 256;" ::: "memory"); }
DEV void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEV void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
DEV uint4 lds16(uint32_t addr) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(addr) : "memory");
  return v;
}
DEV void sts16(uint32_t addr, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(addr), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}
DEV void prefetch_l2(const void* src, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(src), "r"(bytes) : "memory");
}
DEV void prefetch_map(const CUtensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }
DEV void tma_load(uint32_t dst, const CUtensorMap* map, uint32_t bar, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];" ::"r"(dst),
               "l"(map), "r"(bar), "r"(x), "r"(y) : "memory");
}
DEV void tma_multicast(uint32_t dst, const CUtensorMap* map, uint32_t bar, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(dst), "l"(map), "r"(bar), "r"(x), "r"(y), "h"((uint16_t)3) : "memory");
}
DEV void tma_store(const CUtensorMap* map, uint32_t src, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];" ::"l"(map), "r"(src), "r"(x),
               "r"(y) : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}
DEV uint32_t pack2(float a, float b) {
  uint32_t r;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(a), "f"(b));
  return r;
}
DEV float2 unpack2(uint32_t v) { return __half22float2(*reinterpret_cast<const __half2*>(&v)); }
DEV void unpack8(uint4 u, float* v) {
  const float2 a = unpack2(u.x), b = unpack2(u.y), c = unpack2(u.z), d = unpack2(u.w);
  v[0] = a.x; v[1] = a.y; v[2] = b.x; v[3] = b.y;
  v[4] = c.x; v[5] = c.y; v[6] = d.x; v[7] = d.y;
}
DEV float lds_float(uint32_t addr) {
  float v;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(v) : "r"(addr) : "memory");
  return v;
}
DEV void sts_float2(uint32_t addr, float2 v) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(addr), "f"(v.x), "f"(v.y) : "memory");
}
DEV void store_transposed(uint32_t addr, const uint32_t (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(addr), "r"(r[0]), "r"(r[1]),
               "r"(r[2]), "r"(r[3]) : "memory");
}
DEV void load_transposed(uint32_t (&r)[4], uint32_t addr) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(addr) : "memory");
}

// ---------------------------------------------------------------- depthwise convolution
constexpr int ROW = 14 * CH;     // halves in an image row
constexpr int IMAGE = 14 * ROW;  // halves in an image
constexpr int PLANE = 14 * 512;  // bytes of a channel pair: [14 rows][32 slots] of 16 bytes
constexpr int C_BYTES = 16 * PLANE + 128;
constexpr int C_BLOCKS = 96;

// These two loads give zeros where they are not valid.
DEV void load_pixel(uint32_t (&v)[4], const half* p, bool valid) {
  v[0] = v[1] = v[2] = v[3] = 0;
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %5, 0;\n"
      "@p ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];\n}"
      : "+r"(v[0]), "+r"(v[1]), "+r"(v[2]), "+r"(v[3])
      : "l"(p), "r"((uint32_t)valid)
      : "memory");
}
DEV uint32_t load_tap(const half* p, bool valid) {
  uint32_t v = 0;
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %2, 0;\n@p ld.global.nc.u16 %0, [%1];\n}"
               : "+r"(v) : "l"(p), "r"((uint32_t)valid) : "memory");
  return v;
}
// a holds a0 to a2 of a Toeplitz matrix, whose a3 equals a0.
DEV void mma_toeplitz(float (&d)[4], const uint32_t (&a)[3], const uint32_t (&b)[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %4}, {%7, %8}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(b[0]), "r"(b[1]));
}
// Splits a slot (four pixels of a channel pair) into the B fragments of the two channels.
DEV void load_row(uint32_t (&b)[2][2], uint32_t addr) {
  const uint4 v = lds16(addr);
  b[0][0] = __byte_perm(v.x, v.y, 0x5410);
  b[0][1] = __byte_perm(v.z, v.w, 0x5410);
  b[1][0] = __byte_perm(v.x, v.y, 0x7632);
  b[1][1] = __byte_perm(v.z, v.w, 0x7632);
}

__global__ void __launch_bounds__(512, 1)
dwconv_mma(const half* __restrict__ x, const half* __restrict__ cw, const half* __restrict__ cb, half* __restrict__ out,
           const half* gamma, const half* beta, const half* w1, const half* b1, const half* w2, const half* b2,
           const half* scale) {
  extern __shared__ __align__(128) unsigned char conv_smem[];
  const uint32_t base = smem_addr(conv_smem);
  const int tid = threadIdx.x, lane = tid & 31, warp = tid >> 5;
  const int channel0 = (blockIdx.x % 12) * 32, image0 = (blockIdx.x / 12) * 8;
  // To move pixels, a thread takes 8 channels (q) of one slot, in rows y0 + 4 r.
  const int q = tid & 3, slot = (tid >> 2) & 31, sg = slot >> 2, st = slot & 3, y0 = tid >> 7;
  const uint32_t mover = base + q * (4 * PLANE + 32) + y0 * 512 + slot * 16;
  const int origin = image0 * IMAGE + y0 * ROW + channel0 + 8 * q;

  // The warp's 14 filter rows: this lane has taps j - 1 and j of rows 4 i + lane / 8.
  uint32_t tap_lo[4], tap_hi[4];
  {
    const int j = lane & 7;
    const half* p = cw + (channel0 + 2 * warp) * 49 + (lane >> 3) * 7 + j;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool valid = i < 3 || lane < 16;
      tap_lo[i] = load_tap(p + 28 * i - 1, valid && j > 0);
      tap_hi[i] = load_tap(p + 28 * i, valid && j < 7);
    }
  }
  const uint32_t bias_bits = reinterpret_cast<const uint32_t*>(cb)[channel0 / 2 + warp];

  {
    uint32_t v[4][4][4];  // [round][pixel][channel pair]
    const half* src = x + origin + sg * IMAGE + 2 * st * CH;
#pragma unroll
    for (int r = 0; r < 4; ++r)
#pragma unroll
      for (int i = 0; i < 4; ++i)
        load_pixel(v[r][i], src + 4 * r * ROW + ((i & 1) + 8 * (i >> 1)) * CH, (r < 3 || y0 < 2) && (i < 2 || st < 3));
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      if (r < 3 || y0 < 2) {
#pragma unroll
        for (int j = 0; j < 4; ++j) sts16(mover + j * PLANE + r * 2048, v[r][0][j], v[r][1][j], v[r][2][j], v[r][3][j]);
      }
    }
  }
  __syncthreads();

  if (tid == 0) {
    constexpr int SHARE = CH * HID / C_BLOCKS;
    prefetch_l2(w1 + blockIdx.x * SHARE, SHARE * 2);
    prefetch_l2(w2 + blockIdx.x * SHARE, SHARE * 2);
    if (blockIdx.x == 0) {
      prefetch_l2(gamma, CH * 2);
      prefetch_l2(beta, CH * 2);
      prefetch_l2(b1, HID * 2);
      prefetch_l2(b2, CH * 2);
      prefetch_l2(scale, CH * 2);
    }
  }
  __syncwarp();

  // T[xout][xin] = w[xin - xout + 3]. In each lane just one of a0, a1 and a2 meets the band.
  uint32_t a[14][3];
  {
    const int d = 2 * (lane & 3) - (lane >> 2) + 3;
#pragma unroll
    for (int r = 0; r < 14; ++r) {
      const uint32_t mine = __byte_perm(tap_lo[r >> 2], tap_hi[r >> 2], 0x5410);
      const uint32_t pair = __shfl_sync(0xffffffffu, mine, (r & 3) * 8 + ((d + 1) & 7));
      a[r][0] = (d >= -1 && d <= 6) ? pair : 0u;
      a[r][1] = d >= 7 ? pair : 0u;
      a[r][2] = d <= -2 ? pair : 0u;
    }
  }
  const float2 bias = unpack2(bias_bits);
  const uint32_t own = base + warp * PLANE + (warp >> 2) * 32 + lane * 16;
  half* const dst = out + origin + 2 * st * IMAGE + sg * CH;

  uint32_t in[14][2][2];  // at most 7 rows are live
#pragma unroll
  for (int y = 0; y < 3; ++y) load_row(in[y], own + y * 512);
#pragma unroll
  for (int y = 0; y < 14; ++y) {
    if (y + 3 < 14) load_row(in[y + 3], own + (y + 3) * 512);
    float d0[4] = {bias.x, bias.x, bias.x, bias.x}, d1[4] = {bias.y, bias.y, bias.y, bias.y};
#pragma unroll
    for (int ky = 0; ky < 7; ++ky) {
      const int i = y + ky - 3;
      if (i >= 0 && i < 14) {
        mma_toeplitz(d0, a[ky], in[i][0]);
        mma_toeplitz(d1, a[7 + ky], in[i][1]);
      }
    }
    // Word i of slot (g, t) is now x = g + 8 (i / 2) of image 2 t + i % 2.
    sts16(own + y * 512, pack2(d0[0], d1[0]), pack2(d0[1], d1[1]), pack2(d0[2], d1[2]), pack2(d0[3], d1[3]));

    if ((y + 1) % STORE_ROWS == 0 || y == 13) {
      __syncthreads();
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        if (4 * r / STORE_ROWS == y / STORE_ROWS && (r < 3 || y0 < 2)) {
          const uint32_t at = mover + r * 2048;
          const uint4 p0 = lds16(at), p1 = lds16(at + PLANE), p2 = lds16(at + 2 * PLANE), p3 = lds16(at + 3 * PLANE);
          half* const row = dst + 4 * r * ROW;
          *reinterpret_cast<uint4*>(row) = make_uint4(p0.x, p1.x, p2.x, p3.x);
          *reinterpret_cast<uint4*>(row + IMAGE) = make_uint4(p0.y, p1.y, p2.y, p3.y);
          if (sg < 6) {
            *reinterpret_cast<uint4*>(row + 8 * CH) = make_uint4(p0.z, p1.z, p2.z, p3.z);
            *reinterpret_cast<uint4*>(row + IMAGE + 8 * CH) = make_uint4(p0.w, p1.w, p2.w, p3.w);
          }
        }
      }
      __syncwarp();
    }
  }
}

// ---------------------------------------------------------------- LayerNorm + fused MLP
constexpr int TILE = 96 * 128;  // bytes of [96 tokens][64]
constexpr int STAGE = 16384;
constexpr int M_X = 0;
constexpr int M_H = 6 * TILE;
constexpr int M_RING = M_H + 4 * TILE;
constexpr int M_B1 = M_RING + 6 * STAGE;
constexpr int M_B2 = M_B1 + HID * 4;
constexpr int M_SCALE = M_B2 + CH * 4;
constexpr int M_FULL = M_SCALE + CH * 4;
constexpr int M_EMPTY = M_FULL + 48;
constexpr int M_XBAR = M_EMPTY + 48;
constexpr int M_RBAR = M_XBAR + 48;
constexpr int M_BYTES = M_FULL + 256 + 1024;
static_assert(M_BYTES <= 232448 && C_BYTES <= 232448, "shared memory");

template <int PENDING>
DEV void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }
DEV void pin(float (&d)[48]) {
#pragma unroll
  for (int i = 0; i < 48; ++i) asm volatile("" : "+f"(d[i])::"memory");
}
DEV uint32_t descriptor(uint32_t addr) { return ((addr & 0x3FFFF) >> 4) | 0x10000; }

#define D8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
// a and b are the low words of K-major, 128-byte swizzled descriptors. The offsets count 16 bytes.
DEV void wgmma96(float (&d)[48], uint32_t a, uint32_t a_off, uint32_t b, uint32_t b_off, uint32_t keep) {
  asm volatile(
      "{\n.reg .pred p;\n.reg .b32 la, lb, hi;\n.reg .b64 da, db;\n"
      "setp.ne.b32 p, %52, 0;\n"
      "add.u32 la, %48, %49;\nadd.u32 lb, %50, %51;\nmov.b32 hi, 0x40000040;\n"
      "mov.b64 da, {la, hi};\nmov.b64 db, {lb, hi};\n"
      "wgmma.mma_async.sync.aligned.m64n96k16.f32.f16.f16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47}, "
      "da, db, p, 1, 1, 0, 0;\n}"
      : D8(0), D8(8), D8(16), D8(24), D8(32), D8(40)
      : "r"(a), "r"(a_off), "r"(b), "r"(b_off), "r"(keep)
      : "memory");
}

struct Pipe {
  uint32_t base, weights, remote, lane;
  // Multiplies ring slot s by a token tile. On return the stage before it has finished, and is released.
  DEV void stage(float (&d)[48], int s, uint32_t parity, uint32_t b, int tile, uint32_t keep, bool free_last = true) const {
    bar_wait(base + M_FULL + 8 * s, parity);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int k = 0; k < 4; ++k) wgmma96(d, weights, s * (STAGE / 16) + 2 * k, b, tile * (TILE / 16) + 2 * k, k ? 1u : keep);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    wgmma_wait<1>();
    if (free_last) release(remote + 8 * ((s + 5) % 6), lane);
  }
};

// Two sums at once, each over half a warp.
DEV void sum16(float (&v)[2]) {
#pragma unroll
  for (int m = 8; m; m >>= 1) {
    const float a = __shfl_xor_sync(0xffffffffu, v[0], m), b = __shfl_xor_sync(0xffffffffu, v[1], m);
    v[0] += a;
    v[1] += b;
  }
}

// Normalizes the X tiles in place, 32 tokens at a time as they arrive: half a warp a token, 24 channels a thread.
DEV void layer_norm(uint32_t base, int tid, const uint4 (&gamma)[3], const uint4 (&beta)[3]) {
  float g[24], b[24];
#pragma unroll
  for (int k = 0; k < 3; ++k) {
    unpack8(gamma[k], g + 8 * k);
    unpack8(beta[k], b + 8 * k);
  }
  const int sub = tid & 15, token = tid >> 4;
  const uint32_t first = base + M_X + (sub >> 3) * TILE + token * 128 + (((sub ^ token) & 7) << 4);
#pragma unroll 1
  for (int group = 0; group < 3; ++group) {
    bar_wait(base + M_XBAR + 8 * group, 0);
    const uint32_t at = first + group * 4096;
    float v[2][24], total[2], square[2];
#pragma unroll
    for (int r = 0; r < 2; ++r)
#pragma unroll
      for (int k = 0; k < 3; ++k) unpack8(lds16(at + r * 2048 + 2 * k * TILE), v[r] + 8 * k);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float s[4] = {v[r][0], v[r][1], v[r][2], v[r][3]};
#pragma unroll
      for (int k = 4; k < 24; ++k) s[k & 3] += v[r][k];
      total[r] = (s[0] + s[1]) + (s[2] + s[3]);
    }
    sum16(total);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float mean = total[r] * (1.f / CH);
      mean = fmaf(fmaf(mean, -(float)CH, total[r]), 1.f / CH, mean);  // exact for a constant pixel
      float m[4] = {0.f, 0.f, 0.f, 0.f};
#pragma unroll
      for (int k = 0; k < 24; ++k) {
        v[r][k] -= mean;
        m[k & 3] = fmaf(v[r][k], v[r][k], m[k & 3]);
      }
      square[r] = (m[0] + m[1]) + (m[2] + m[3]);
    }
    sum16(square);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float rstd = rsqrtf(fmaf(square[r], 1.f / CH, 1e-6f));
#pragma unroll
      for (int k = 0; k < 24; ++k) v[r][k] = fmaf(v[r][k] * rstd, g[k], b[k]);
#pragma unroll
      for (int k = 0; k < 3; ++k)
        sts16(at + r * 2048 + 2 * k * TILE, pack2(v[r][8 * k], v[r][8 * k + 1]), pack2(v[r][8 * k + 2], v[r][8 * k + 3]),
              pack2(v[r][8 * k + 4], v[r][8 * k + 5]), pack2(v[r][8 * k + 6], v[r][8 * k + 7]));
    }
  }
}

// max(x, 0) - |x| 2^P(|x|), where P is log2 of the normal tail. P falls monotonically, so it needs no clamp.
DEV float gelu(float x) {
  const float a = fabsf(x);
  float p = fmaf(a, -2.204183e-6f, 6.910457e-5f);
  p = fmaf(p, a, -0.000990546f);
  p = fmaf(p, a, 0.00874801f);
  p = fmaf(p, a, -0.05446416f);
  p = fmaf(p, a, -0.45794508f);
  p = fmaf(p, a, -1.15144926f);
  p = fmaf(p, a, -1.f);
  float e;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(e) : "f"(p));
  return fmaf(-a, e, fmaxf(x, 0.f));
}

// Tokens 16 s to 16 s + 15 of this warp's 16 hidden rows.
DEV void gelu_slice(const float (&d)[48], int s, float bias0, float bias1, uint32_t dst) {
  uint32_t r[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float b = (i & 1) ? bias1 : bias0;
    r[i] = pack2(gelu(d[8 * s + 2 * i] + b), gelu(d[8 * s + 2 * i + 1] + b));
  }
  store_transposed(dst + 2048 * s, r);
}

// Adds 64 channels of the result to the residual in place, and stores them.
DEV void finish_block(const float (&d)[48], int block, uint32_t base, uint32_t spot, uint32_t row_addr, int wg,
                      const CUtensorMap* map) {
  const float bias0 = lds_float(row_addr + M_B2 + block * 512), bias1 = lds_float(row_addr + M_B2 + block * 512 + 32);
  const float scale0 = lds_float(row_addr + M_SCALE + block * 512), scale1 = lds_float(row_addr + M_SCALE + block * 512 + 32);
  const uint32_t at = spot + M_X + 2 * block * TILE;
  uint32_t r[6][4];
#pragma unroll
  for (int s = 0; s < 6; ++s) load_transposed(r[s], at + 2048 * s);
#pragma unroll
  for (int s = 0; s < 6; ++s) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float b = (i & 1) ? bias1 : bias0, g = (i & 1) ? scale1 : scale0;
      const float2 v = unpack2(r[s][i]);
      r[s][i] = pack2(fmaf(d[8 * s + 2 * i] + b, g, v.x), fmaf(d[8 * s + 2 * i + 1] + b, g, v.y));
    }
    store_transposed(at + 2048 * s, r[s]);
  }
  fence_async();
  asm volatile("bar.sync %0, 128;" ::"r"(2 + wg) : "memory");
  if ((threadIdx.x & 127) == 0) tma_store(map, base + M_X + (2 * block + wg) * TILE, (2 * block + wg) * 64, blockIdx.x * 96);
  __syncwarp();
}

__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
fused_mlp(const __grid_constant__ CUtensorMap map_xn, const __grid_constant__ CUtensorMap map_w1,
          const __grid_constant__ CUtensorMap map_w2, const __grid_constant__ CUtensorMap map_res,
          const __grid_constant__ CUtensorMap map_out, const half* __restrict__ b1, const half* __restrict__ b2,
          const half* __restrict__ scale, const half* __restrict__ gamma, const half* __restrict__ beta) {
  extern __shared__ __align__(128) unsigned char mlp_smem[];
  const uint32_t base = (smem_addr(mlp_smem) + 1023) & ~1023u;
  const int tid = threadIdx.x;
  const int wg = __shfl_sync(0xffffffffu, tid >> 7, 0);

  if (tid == 256) {
    prefetch_map(&map_xn);
    prefetch_map(&map_w1);
#pragma unroll
    for (int s = 0; s < 6; ++s) {
      bar_init(base + M_FULL + 8 * s, 1);
      bar_init(base + M_EMPTY + 8 * s, 16);
      if (s < 3) bar_init(base + M_XBAR + 8 * s, 1);
    }
    bar_init(base + M_RBAR, 1);
    fence_init();
    fence_async();
    // The tokens go first: the weights are not needed until they are normalized.
    asm volatile("griddepcontrol.wait;" ::: "memory");
#pragma unroll 1
    for (int group = 0; group < 3; ++group) {
      const uint32_t bar = base + M_XBAR + 8 * group;
      bar_expect(bar, 6 * 4096);
#pragma unroll
      for (int s = 0; s < 6; ++s)
        tma_load(base + M_X + s * TILE + group * 4096, &map_xn, bar, 64 * s, blockIdx.x * 96 + group * 32);
    }
    prefetch_map(&map_w2);
    prefetch_map(&map_res);
    prefetch_map(&map_out);
  }
  uint4 gamma_bits[3] = {}, beta_bits[3] = {};
  if (wg < 2) {
    uint32_t v[3], u = 0, g = 0;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      v[i] = reinterpret_cast<const uint32_t*>(b1)[tid + 256 * i];
      gamma_bits[i] = reinterpret_cast<const uint4*>(gamma)[(tid & 15) + 16 * i];
      beta_bits[i] = reinterpret_cast<const uint4*>(beta)[(tid & 15) + 16 * i];
    }
    if (tid < 192) {
      u = reinterpret_cast<const uint32_t*>(b2)[tid];
      g = reinterpret_cast<const uint32_t*>(scale)[tid];
    }
#pragma unroll
    for (int i = 0; i < 3; ++i) sts_float2(base + M_B1 + 8 * (tid + 256 * i), unpack2(v[i]));
    if (tid < 192) {
      sts_float2(base + M_B2 + 8 * tid, unpack2(u));
      sts_float2(base + M_SCALE + 8 * tid, unpack2(g));
    }
  }
  __syncwarp();
  __syncthreads();
  cluster_arrive();
  cluster_wait();

  if (wg == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (tid == 256) {
      const int rank = blockIdx.x & 1;
      // Passes: G1(0), then G1(c + 1) and G2(c) for c = 0..10, then G2(11).
#pragma unroll 1
      for (int pass = 0; pass < 24; ++pass) {
        const bool up = pass == 0 || ((pass & 1) && pass != 23);
        const int hidden = (up ? (pass + 1) >> 1 : (pass - 1) >> 1) * 128;
#pragma unroll 1
        for (int s = 0; s < 6; ++s) {
          const uint32_t full = base + M_FULL + 8 * s, dst = base + M_RING + s * STAGE + rank * 8192;
          bar_wait(base + M_EMPTY + 8 * s, (pass & 1) ^ 1);
          bar_expect(full, STAGE);
          if (up) tma_multicast(dst, &map_w1, full, 64 * s, hidden + rank * 64);
          else tma_multicast(dst, &map_w2, full, hidden + (s & 1) * 64, (s >> 1) * 128 + rank * 64);
        }
        if (pass == 22) {  // all of the last G1 has been released, so Xn is dead
          bar_expect(base + M_RBAR, 6 * TILE);
#pragma unroll 1
          for (int s = 0; s < 6; ++s) tma_load(base + M_X + s * TILE, &map_res, base + M_RBAR, 64 * s, blockIdx.x * 96);
        }
      }
    }
    __syncwarp();
    cluster_arrive();
    cluster_wait();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    const int lane = tid & 31, warp = (tid >> 5) & 3;
    layer_norm(base, tid, gamma_bits, beta_bits);
    fence_async();
    __syncwarp();
    sync_consumers();

    Pipe pipe;
    pipe.base = base;
    pipe.weights = descriptor(base + M_RING + wg * 8192);
    pipe.lane = lane;
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(pipe.remote) : "r"(base + M_EMPTY), "r"(lane & 1));
    const uint32_t x_desc = descriptor(base + M_X), h_desc = descriptor(base + M_H);
    // This lane's row for the transposed matrix moves, in this warpgroup's tile of a pair.
    const uint32_t spot = base + wg * TILE + (8 * (lane >> 4) + (lane & 7)) * 128 +
                          (((2 * warp + ((lane >> 3) & 1)) ^ (lane & 7)) << 4);
    const uint32_t row_addr = base + 4 * (wg * 64 + warp * 16 + (lane >> 2));

    float h[48], acc0[48], acc1[48], acc2[48];
#pragma unroll
    for (int i = 0; i < 48; ++i) h[i] = acc0[i] = acc1[i] = acc2[i] = 0.f;
    pin(h);
    pin(acc0);
    pin(acc1);
    pin(acc2);

    // The first hidden chunk borrows acc0, so that its GELU can run beside the second chunk's products.
#pragma unroll
    for (int s = 0; s < 6; ++s) {
      pipe.stage(acc0, s, 0, x_desc, s, s > 0, s > 0);
    }
    wgmma_wait<0>();
    pin(acc0);
    float bias0 = lds_float(row_addr + M_B1), bias1 = lds_float(row_addr + M_B1 + 32);
#if !EARLY
#pragma unroll
    for (int s = 0; s < 6; ++s) gelu_slice(acc0, s, bias0, bias1, spot + M_H);
#endif

#pragma unroll 1
    for (int c = 0; c < 11; ++c) {
#pragma unroll
      for (int s = 0; s < 6; ++s) {
        pipe.stage(h, s, 1, x_desc, s, s > 0);
#if EARLY
        if (c == 0) gelu_slice(acc0, s, bias0, bias1, spot + M_H);
#endif
      }
      fence_async();
      sync_consumers();  // H(c) is written, and H(c - 1) is no longer read

      bias0 = lds_float(row_addr + M_B1 + (c + 1) * 512);
      bias1 = lds_float(row_addr + M_B1 + (c + 1) * 512 + 32);
      const uint32_t src = h_desc + (c & 1) * (2 * TILE / 16);
      const uint32_t dst = spot + M_H + ((c & 1) ^ 1) * (2 * TILE);
      const uint32_t keep = c > 0;
      pipe.stage(acc0, 0, 0, src, 0, keep);
      pin(h);
      gelu_slice(h, 0, bias0, bias1, dst);
      pipe.stage(acc0, 1, 0, src, 1, 1);
      gelu_slice(h, 1, bias0, bias1, dst);
      pipe.stage(acc1, 2, 0, src, 0, keep);
      gelu_slice(h, 2, bias0, bias1, dst);
      pipe.stage(acc1, 3, 0, src, 1, 1);
      gelu_slice(h, 3, bias0, bias1, dst);
      pipe.stage(acc2, 4, 0, src, 0, keep);
      gelu_slice(h, 4, bias0, bias1, dst);
      pipe.stage(acc2, 5, 0, src, 1, 1);
      gelu_slice(h, 5, bias0, bias1, dst);
#if DRAIN
      wgmma_wait<0>();
#endif
    }

    fence_async();
    sync_consumers();
    const uint32_t src = h_desc + 2 * TILE / 16;
    pipe.stage(acc0, 0, 1, src, 0, 1);
    pipe.stage(acc0, 1, 1, src, 1, 1, false);
    pipe.stage(acc1, 2, 1, src, 0, 1, false);
    pin(acc0);
    bar_wait(base + M_RBAR, 0);
    finish_block(acc0, 0, base, spot, row_addr, wg, &map_out);
    pipe.stage(acc1, 3, 1, src, 1, 1, false);
    pipe.stage(acc2, 4, 1, src, 0, 1, false);
    pin(acc1);
    finish_block(acc1, 1, base, spot, row_addr, wg, &map_out);
    pipe.stage(acc2, 5, 1, src, 1, 1, false);
    wgmma_wait<0>();
    pin(acc2);
    cluster_arrive();
    finish_block(acc2, 2, base, spot, row_addr, wg, &map_out);
    if ((tid & 127) == 0) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    __syncwarp();
    cluster_wait();
  }
}

// ---------------------------------------------------------------- host
static CUtensorMap make_map(const half* p, int cols, int rows, int box_rows) {
  CUtensorMap map;
  const cuuint64_t dims[2] = {(cuuint64_t)cols, (cuuint64_t)rows}, strides[1] = {(cuuint64_t)cols * 2};
  const cuuint32_t box[2] = {64, (cuuint32_t)box_rows}, steps[2] = {1, 1};
  const CUresult r = cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, (void*)p, dims, strides, box, steps,
                                            CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (r != CUDA_SUCCESS) fprintf(stderr, "cuTensorMapEncodeTiled failed: %d\n", (int)r);
  return map;
}

// A map depends only on its address and its kind, so it is encoded only when that pair is new.
enum MapKind { MAP_SCRATCH = 1, MAP_TOKENS, MAP_W1, MAP_W2 };
struct MapEntry {
  uint64_t key, words[16];
};

static CUtensorMap cached_map(const half* p, MapKind kind) {
  static thread_local MapEntry cache[256][2];
  const uint64_t key = (uint64_t)p * 8 + kind;
  MapEntry* set = cache[(key * 0x9E3779B97F4A7C15ull) >> 56];
  CUtensorMap map;
  for (int way = 0; way < 2; ++way) {
    if (set[way].key == key) {
      for (int i = 0; i < 16; ++i) map.opaque[i] = set[way].words[i];
      return map;
    }
  }
  if (kind == MAP_W1) map = make_map(p, CH, HID, 64);
  else if (kind == MAP_W2) map = make_map(p, HID, CH, 64);
  else map = make_map(p, CH, TOKENS, kind == MAP_SCRATCH ? 32 : 96);
  set[1] = set[0];
  set[0].key = key;
  for (int i = 0; i < 16; ++i) set[0].words[i] = map.opaque[i];
  return map;
}

extern "C" void convnext_layer(long long x_address, const half* cw, const half* cb, const half* gamma, const half* beta,
                               const half* w1, const half* b1, const half* w2, const half* b2, const half* scale,
                               half* xn, long long y_address, cudaStream_t stream) {
  const half* x = reinterpret_cast<const half*>(x_address);
  const half* y = reinterpret_cast<const half*>(y_address);
  static bool ready[64];
  int device = 0;
  cudaGetDevice(&device);
  if (!ready[device & 63]) {
    cudaFuncSetAttribute(dwconv_mma, cudaFuncAttributeMaxDynamicSharedMemorySize, C_BYTES);
    cudaFuncSetAttribute(fused_mlp, cudaFuncAttributeMaxDynamicSharedMemorySize, M_BYTES);
    ready[device & 63] = true;
  }
  const CUtensorMap map_xn = cached_map(xn, MAP_SCRATCH), map_res = cached_map(x, MAP_TOKENS);
  const CUtensorMap map_out = cached_map(y, MAP_TOKENS);
  const CUtensorMap map_w1 = cached_map(w1, MAP_W1), map_w2 = cached_map(w2, MAP_W2);

  dwconv_mma<<<C_BLOCKS, 512, C_BYTES, stream>>>(x, cw, cb, xn, gamma, beta, w1, b1, w2, b2, scale);

  cudaLaunchAttribute attribute;
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(132);
  config.blockDim = dim3(384);
  config.dynamicSmemBytes = M_BYTES;
  config.stream = stream;
  config.attrs = &attribute;
  config.numAttrs = 1;
  cudaLaunchKernelEx(&config, fused_mlp, map_xn, map_w1, map_w2, map_res, map_out, b1, b2, scale, gamma, beta);
}
