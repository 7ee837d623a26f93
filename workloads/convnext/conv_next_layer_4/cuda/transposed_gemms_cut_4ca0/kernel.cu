// ConvNeXt layer in three kernels, chained by programmatic dependent launch. Both products are transposed
// (weights are M, tokens are N), so that each is one even wave on 132 SMs.
// dwconv_ln:     a cluster of 2 an image, one channel a thread; the LayerNorm statistics are swapped in the cluster.
// up_gelu:       96 resident tokens x 768 hidden a block, as 6 tiles of 128 x 96; GELU runs beside the next tile.
// down_residual: 128 channels x 144 tokens a block, K = 3072.
// H lies as [48 k blocks][396 token groups][8 k chunks][8 tokens][8 k].
// arch: sm_90a
// tune: DOWN_STAGES = 6, 4
// tune: PREFETCH_AT = 16, 48
#include <cuda.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <cstdint>
#include <cstdio>

#define DEV __device__ __forceinline__

constexpr int CH = 768, HID = 3072, TOKENS = 3136, GROUPS = 396;
constexpr int SHARE = CH * HID / 128;  // halves of a weight matrix that one block prefetches: 9 x 2048

// ---------------------------------------------------------------- primitives
DEV uint32_t smem_addr(const void* p) { return (uint32_t)__cvta_generic_to_shared(p); }
DEV uint32_t in_block(uint32_t addr, uint32_t rank) {
  uint32_t r;
  asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(r) : "r"(addr), "r"(rank));
  return r;
}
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
DEV void bar_wait_cluster(uint32_t bar, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred p;\nLAB_WAIT:\n"
      "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], %1;\n"
      "@p bra LAB_DONE;\nbra LAB_WAIT;\nLAB_DONE:\n}" ::"r"(bar), "r"(parity) : "memory");
}
DEV void release(uint32_t remote, uint32_t active) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %1, 0;\n@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}" ::"r"(remote),
               "r"(active) : "memory");
}
DEV void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEV void fence_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  fence_async();
}
DEV void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEV void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
DEV void let_next_start() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
DEV void wait_for_previous() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEV void bulk_load(uint32_t dst, const void* src, uint32_t bytes, uint32_t bar) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(dst),
               "l"(src), "r"(bytes), "r"(bar) : "memory");
}
DEV void bulk_multicast(uint32_t dst, const void* src, uint32_t bytes, uint32_t bar) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;" ::"r"(dst),
               "l"(src), "r"(bytes), "r"(bar), "h"((uint16_t)3) : "memory");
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
DEV uint32_t pack2(float a, float b) {
  uint32_t r;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(a), "f"(b));
  return r;
}
DEV float2 unpack2(uint32_t v) { return __half22float2(*reinterpret_cast<const __half2*>(&v)); }
DEV float to_float(unsigned short v) { return __half2float(__ushort_as_half(v)); }
DEV unsigned short load_half(const half* p) {
  unsigned short v;
  asm volatile("ld.global.nc.u16 %0, [%1];" : "=h"(v) : "l"(p));
  return v;
}
DEV float shared_half(uint32_t addr) {
  unsigned short v;
  asm volatile("ld.shared.u16 %0, [%1];" : "=h"(v) : "r"(addr) : "memory");
  return to_float(v);
}

DEV void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEV void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }
template <int N>
DEV void pin(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}
// The low word of a descriptor. The leading offset counts 16 bytes.
DEV uint32_t descriptor(uint32_t addr, uint32_t leading) { return ((addr & 0x3FFFF) >> 4) | (leading << 16); }

#define D8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
// Both operands have the 128-byte swizzle.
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
// A has the 128-byte swizzle, and B has none.
DEV void wgmma144(float (&d)[72], uint32_t a, uint32_t a_off, uint32_t b, uint32_t b_off) {
  asm volatile(
      "{\n.reg .pred p;\n.reg .b32 la, lb, ha, hb;\n.reg .b64 da, db;\n"
      "setp.ne.b32 p, %76, 0;\n"
      "add.u32 la, %72, %73;\nadd.u32 lb, %74, %75;\nmov.b32 ha, 0x40000040;\nmov.b32 hb, 0x40;\n"
      "mov.b64 da, {la, ha};\nmov.b64 db, {lb, hb};\n"
      "wgmma.mma_async.sync.aligned.m64n144k16.f32.f16.f16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "
      "%64, %65, %66, %67, %68, %69, %70, %71}, "
      "da, db, p, 1, 1, 0, 0;\n}"
      : D8(0), D8(8), D8(16), D8(24), D8(32), D8(40), D8(48), D8(56), D8(64)
      : "r"(a), "r"(a_off), "r"(b), "r"(b_off), "r"(1)
      : "memory");
}

// ---------------------------------------------------------------- depthwise convolution + LayerNorm
constexpr int PART = 384;  // channels of a block
constexpr int C_W = 49 * PART * 4;
constexpr int C_GAMMA = C_W + PART * 49 * 2;
constexpr int C_BETA = C_GAMMA + PART * 2;
constexpr int C_STATS = C_BETA + PART * 2;
constexpr int C_BAR = C_STATS + 512;
constexpr int C_BYTES = C_BAR + 16;

DEV float sum16(float v) {
#pragma unroll
  for (int m = 8; m; m >>= 1) v += __shfl_xor_sync(0xffffffffu, v, m);
  return v;
}

__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(416, 1)
dwconv_ln(const half* __restrict__ x, const half* __restrict__ cw, const half* __restrict__ cb,
          const half* __restrict__ gamma, const half* __restrict__ beta, half* __restrict__ xn, const half* w1,
          const half* b1) {
  extern __shared__ __align__(128) unsigned char conv_smem[];
  const uint32_t base = smem_addr(conv_smem), weight_bar = base + C_BAR, stats_bar = weight_bar + 8;
  const int tid = threadIdx.x, image = blockIdx.x >> 1, rank = blockIdx.x & 1;

  if (tid == PART) {
    bar_init(weight_bar, 1);
    bar_init(stats_bar, 1);
    fence_init();
    bar_expect(weight_bar, PART * 51 * 2);
    bulk_load(base + C_W, cw + rank * PART * 49, PART * 49 * 2, weight_bar);
    bulk_load(base + C_GAMMA, gamma + rank * PART, PART * 2, weight_bar);
    bulk_load(base + C_BETA, beta + rank * PART, PART * 2, weight_bar);
    bar_expect(stats_bar, 49 * 8);
  }
  const int channel = rank * PART + min(tid, PART - 1);
  const unsigned short raw_bias = load_half(cb + channel);
  unsigned short raw[49];
  {
    const half* src = x + image * 49 * CH + channel;
#pragma unroll
    for (int p = 0; p < 49; ++p) raw[p] = load_half(src + p * CH);
  }
  __syncthreads();
  cluster_arrive();
  let_next_start();
  bar_wait(weight_bar, 0);

  if (tid < PART) {
    float w[49], in[49];
    const half* wp = reinterpret_cast<const half*>(conv_smem + C_W) + tid * 49;
#pragma unroll
    for (int k = 0; k < 49; ++k) w[k] = __half2float(wp[k]);
#pragma unroll
    for (int p = 0; p < 49; ++p) in[p] = to_float(raw[p]);
    const float bias = to_float(raw_bias);
    float* out = reinterpret_cast<float*>(conv_smem) + tid;
#pragma unroll
    for (int o = 0; o < 7; ++o) {
      float acc[7];
#pragma unroll
      for (int ox = 0; ox < 7; ++ox) acc[ox] = bias;
#pragma unroll
      for (int i = 0; i < 7; ++i)
#pragma unroll
        for (int kx = 0; kx < 7; ++kx)
#pragma unroll
          for (int ox = 0; ox < 7; ++ox) {
            const int ky = i - o + 3, j = ox + kx - 3;
            if (ky >= 0 && ky < 7 && j >= 0 && j < 7) acc[ox] = fmaf(in[i * 7 + j], w[ky * 7 + kx], acc[ox]);
          }
#pragma unroll
      for (int ox = 0; ox < 7; ++ox) out[(o * 7 + ox) * PART] = acc[ox];
    }
  } else if (tid == PART) {
    if (blockIdx.x == 0) prefetch_l2(b1, HID * 2);
#pragma unroll 1
    for (int i = 0; i < 9; ++i) prefetch_l2(w1 + blockIdx.x * SHARE + i * 2048, 4096);
  }
  __syncthreads();
  cluster_wait();

  // LayerNorm: half a warp takes two pixels, 24 channels of each a thread.
  const int sub = tid & 15, first = tid >> 4;
  const uint32_t peer_stats = in_block(base + C_STATS, rank ^ 1), peer_bar = in_block(stats_bar, rank ^ 1);
  float v[2][24], mean[2], squares[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int p = min(first + 26 * r, 48);
#pragma unroll
    for (int k = 0; k < 6; ++k) {
      const float4 f = reinterpret_cast<const float4*>(conv_smem)[p * 96 + sub + 16 * k];
      v[r][4 * k] = f.x; v[r][4 * k + 1] = f.y; v[r][4 * k + 2] = f.z; v[r][4 * k + 3] = f.w;
    }
    float s[4] = {v[r][0], v[r][1], v[r][2], v[r][3]};
#pragma unroll
    for (int k = 4; k < 24; ++k) s[k & 3] += v[r][k];
    const float total = sum16((s[0] + s[1]) + (s[2] + s[3]));
    const float guess = total * (1.f / PART);
    mean[r] = fmaf(fmaf(guess, -(float)PART, total), 1.f / PART, guess);
    float m[4] = {0.f, 0.f, 0.f, 0.f};
#pragma unroll
    for (int k = 0; k < 24; ++k) {
      v[r][k] -= mean[r];
      m[k & 3] = fmaf(v[r][k], v[r][k], m[k & 3]);
    }
    squares[r] = sum16((m[0] + m[1]) + (m[2] + m[3]));
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int p = first + 26 * r;
    if (p < 49 && sub < 2)
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(peer_stats + p * 8 + sub * 4),
                   "r"(__float_as_uint(sub ? squares[r] : mean[r])), "r"(peer_bar) : "memory");
  }
  uint2 g[6], b[6];
#pragma unroll
  for (int k = 0; k < 6; ++k) {
    g[k] = reinterpret_cast<const uint2*>(conv_smem + C_GAMMA)[sub + 16 * k];
    b[k] = reinterpret_cast<const uint2*>(conv_smem + C_BETA)[sub + 16 * k];
  }
  __syncwarp();
  bar_wait_cluster(stats_bar, 0);
  cluster_arrive();
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int p = first + 26 * r;
    const float2 other = reinterpret_cast<const float2*>(conv_smem + C_STATS)[min(p, 48)];
    const float shift = 0.5f * (mean[r] - other.x);
    const float rstd = rsqrtf(fmaf(shift, shift, (squares[r] + other.y) * (1.f / CH)) + 1e-6f);
    const float offset = shift * rstd;
    uint2* dst = reinterpret_cast<uint2*>(xn + (image * 49 + min(p, 48)) * CH + rank * PART) + sub;
#pragma unroll
    for (int k = 0; k < 6; ++k) {
      const float2 g0 = unpack2(g[k].x), g1 = unpack2(g[k].y), c0 = unpack2(b[k].x), c1 = unpack2(b[k].y);
      uint2 y;
      y.x = pack2(fmaf(fmaf(v[r][4 * k], rstd, offset), g0.x, c0.x), fmaf(fmaf(v[r][4 * k + 1], rstd, offset), g0.y, c0.y));
      y.y = pack2(fmaf(fmaf(v[r][4 * k + 2], rstd, offset), g1.x, c1.x), fmaf(fmaf(v[r][4 * k + 3], rstd, offset), g1.y, c1.y));
      if (p < 49) dst[16 * k] = y;
    }
  }
  __syncwarp();
  cluster_wait();
}

// ---------------------------------------------------------------- first product + GELU
constexpr int X_TILE = 96 * 128, W_STAGE = 16384, UP_STAGES = 5;
constexpr int U_RING = 12 * X_TILE;
constexpr int U_BIAS = U_RING + UP_STAGES * W_STAGE;
constexpr int U_FULL = U_BIAS + 768 * 2;
constexpr int U_EMPTY = U_FULL + 8 * UP_STAGES;
constexpr int U_XBAR = U_EMPTY + 8 * UP_STAGES;
constexpr int U_BYTES = U_FULL + 256 + 1024;
static_assert(U_BYTES <= 232448, "shared memory");

// max(x, 0) - |x| erfc(|x| / sqrt 2) / 2, with Abramowitz-Stegun 7.1.26.
DEV float gelu(float x) {
  const float a = fabsf(x);
  float t, e;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(t) : "f"(fmaf(a, 0.23164189f, 1.f)));
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(e) : "f"((x * -0.72134752f) * x));
  float p = fmaf(t, -0.5307027145f, 0.7265760135f);
  p = fmaf(p, t, -0.7107068705f);
  p = fmaf(p, t, 0.142248368f);
  p = fmaf(p, t, -0.127414796f);
  return fmaf(p * (a * t), e, fmaxf(x, 0.f));
}

// Token group j of this warp's 16 hidden rows, stored as two core matrices.
DEV void gelu_slice(const float (&v)[48], int j, uint32_t* dst) {
  const uint32_t r0 = pack2(gelu(v[4 * j]), gelu(v[4 * j + 1])), r1 = pack2(gelu(v[4 * j + 2]), gelu(v[4 * j + 3]));
  uint32_t t0, t1;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(t0) : "r"(r0));
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(t1) : "r"(r1));
  dst[j * 256] = t0;
  dst[j * 256 + 32] = t1;
}

__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(288, 1)
up_gelu(const __grid_constant__ CUtensorMap map_xn, const __grid_constant__ CUtensorMap map_w1, const half* b1,
        uint32_t* hidden, const half* w2, const half* b2, const half* scale) {
  extern __shared__ __align__(128) unsigned char up_smem[];
  const uint32_t base = (smem_addr(up_smem) + 1023) & ~1023u;
  const int tid = threadIdx.x, block = blockIdx.x, rank = block & 1;
  const int wg = __shfl_sync(0xffffffffu, tid >> 7, 0);
  const bool solo = block >= 128;
  const int quarter = solo ? block - 128 : (block >> 1) & 3;
  const int token_block = solo ? 32 : (block >> 3) * 2 + rank;

  if (tid == 256) {
    prefetch_map(&map_w1);
    prefetch_map(&map_xn);
  }
  if (tid == 0) {
#pragma unroll
    for (int s = 0; s < UP_STAGES; ++s) {
      bar_init(base + U_FULL + 8 * s, 1);
      bar_init(base + U_EMPTY + 8 * s, solo ? 8 : 16);
    }
#pragma unroll
    for (int s = 0; s < 12; ++s) bar_init(base + U_XBAR + 8 * s, 1);
    fence_init();
  }
  __syncthreads();
  cluster_arrive();
  cluster_wait();
  let_next_start();

  if (wg == 2) {
    if (tid == 256) {
      uint32_t slot = 0, parity = 1;
      int k = 0, row = quarter * 768;
      // The last UP_STAGES turns only wait, so that no block exits while its peer still signals it.
#pragma unroll 1
      for (int it = 0; it < 72 + UP_STAGES; ++it) {
        if (it >= UP_STAGES && it < 12) {
          if (it == UP_STAGES) wait_for_previous();
#pragma unroll 1
          for (int s = it == UP_STAGES ? 0 : it; s <= it; ++s) {
            const uint32_t bar = base + U_XBAR + 8 * s;
            bar_expect(bar, X_TILE + (s == 11 ? 768 * 2 : 0));
            tma_load(base + s * X_TILE, &map_xn, bar, 64 * s, token_block * 96);
            if (s == 11) bulk_load(base + U_BIAS, b1 + quarter * 768, 768 * 2, bar);
          }
        }
        bar_wait(base + U_EMPTY + 8 * slot, parity);
        if (it < 72) {
          const uint32_t full = base + U_FULL + 8 * slot, dst = base + U_RING + slot * W_STAGE;
          bar_expect(full, W_STAGE);
          if (solo) {
            tma_load(dst, &map_w1, full, k, row);
            tma_load(dst + 8192, &map_w1, full, k, row + 64);
          } else {
            tma_multicast(dst + rank * 8192, &map_w1, full, k, row + rank * 64);
          }
          k += 64;
          if (k == CH) {
            k = 0;
            row += 128;
          }
        }
        const unsigned piece = it - PREFETCH_AT;
        if (piece < 18 && !solo) prefetch_l2(w2 + block * SHARE + piece * 1024, 2048);
        if (piece == 18 && block == 0) {
          prefetch_l2(b2, CH * 2);
          prefetch_l2(scale, CH * 2);
        }
        if (++slot == UP_STAGES) {
          slot = 0;
          parity ^= 1;
        }
      }
    }
  } else {
    const int lane = tid & 31, warp = (tid >> 5) & 3;
    const uint32_t remote = in_block(base + U_EMPTY, solo ? rank : (lane & 1));
    const uint32_t signals = lane < (solo ? 1 : 2);
    const uint32_t w_desc = descriptor(base + U_RING + wg * 8192, 1), x_desc = descriptor(base, 1);
    const uint32_t bias_addr = base + U_BIAS + 2 * (wg * 64 + warp * 16 + (lane >> 2));
    uint32_t* dst = hidden + ((quarter * 12 + wg) * GROUPS + token_block * 12) * 256 + warp * 64 + lane;

    float acc[48], last[48];
#pragma unroll
    for (int i = 0; i < 48; ++i) acc[i] = last[i] = 0.f;
    pin(acc);
    uint32_t slot = 0, parity = 0, held = 0;
#pragma unroll 1
    for (int t = 0; t < 6; ++t) {
#pragma unroll
      for (int s = 0; s < 12; ++s) {
        if (t == 0) bar_wait(base + U_XBAR + 8 * s, 0);
        bar_wait(base + U_FULL + 8 * slot, parity);
        const uint32_t a = w_desc + slot * (W_STAGE / 16);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < 4; ++k) wgmma96(acc, a, 2 * k, x_desc, s * (X_TILE / 16) + 2 * k, (s | k) != 0);
        wgmma_commit();
        if (s > 0) {
          wgmma_wait<1>();
          release(remote + 8 * held, signals);
        }
        held = slot;
        const bool wrap = slot == UP_STAGES - 1;
        slot = wrap ? 0 : slot + 1;
        parity ^= wrap ? 1u : 0u;
        if (t > 0) gelu_slice(last, s, dst);
      }
      if (t > 0) dst += 2 * GROUPS * 256;
      const float bias0 = shared_half(bias_addr + t * 256), bias1 = shared_half(bias_addr + t * 256 + 16);
      wgmma_wait<0>();
      pin(acc);
      release(remote + 8 * held, signals);
#pragma unroll
      for (int i = 0; i < 48; ++i) last[i] = acc[i] + ((i & 2) ? bias1 : bias0);
      pin(last);
    }
#pragma unroll
    for (int s = 0; s < 12; ++s) gelu_slice(last, s, dst);
  }
}

// ---------------------------------------------------------------- second product + scale + residual
constexpr int H_STAGE = 144 * 128, D_STAGE = W_STAGE + H_STAGE;
constexpr int D_FULL = DOWN_STAGES * D_STAGE;
constexpr int D_EMPTY = D_FULL + 8 * DOWN_STAGES;
constexpr int D_BYTES = D_FULL + 128 + 1024;
constexpr int LAPS = 48 / DOWN_STAGES;
static_assert(LAPS * DOWN_STAGES == 48 && D_BYTES <= 232448, "ring");

__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(288, 1)
down_residual(const __grid_constant__ CUtensorMap map_w2, const __grid_constant__ CUtensorMap map_res,
              const __grid_constant__ CUtensorMap map_out, const unsigned char* hidden, const half* b2, const half* scale) {
  extern __shared__ __align__(128) unsigned char down_smem[];
  const uint32_t base = (smem_addr(down_smem) + 1023) & ~1023u;
  const int tid = threadIdx.x, rank = blockIdx.x & 1;
  const int wg = __shfl_sync(0xffffffffu, tid >> 7, 0);
  const int token_block = blockIdx.x / 6, channel = (blockIdx.x % 6) * 128;

  if (tid == 256) {
    prefetch_map(&map_w2);
    prefetch_map(&map_res);
    prefetch_map(&map_out);
  }
  if (tid == 0) {
#pragma unroll
    for (int s = 0; s < DOWN_STAGES; ++s) {
      bar_init(base + D_FULL + 8 * s, 1);
      bar_init(base + D_EMPTY + 8 * s, 16);
    }
    fence_init();
  }
  __syncthreads();
  cluster_arrive();
  cluster_wait();

  if (wg == 2) {
    if (tid == 256) {
      const unsigned char* src = hidden + token_block * H_STAGE + rank * (H_STAGE / 2);
      const uint32_t h_dst = base + W_STAGE + rank * (H_STAGE / 2);
#pragma unroll 1
      for (int s = 0; s < DOWN_STAGES; ++s) {
        bar_expect(base + D_FULL + 8 * s, D_STAGE);
        tma_load(base + s * D_STAGE, &map_w2, base + D_FULL + 8 * s, 64 * s, channel);
      }
      wait_for_previous();
#pragma unroll 1
      for (int lap = 0; lap < LAPS; ++lap) {
#pragma unroll 1
        for (int s = 0; s < DOWN_STAGES; ++s) {
          const uint32_t full = base + D_FULL + 8 * s;
          if (lap > 0) {
            bar_wait(base + D_EMPTY + 8 * s, (lap & 1) ^ 1);
            bar_expect(full, D_STAGE);
          }
          bulk_multicast(h_dst + s * D_STAGE, src, H_STAGE / 2, full);
          if (lap > 0) tma_load(base + s * D_STAGE, &map_w2, full, 64 * (lap * DOWN_STAGES + s), channel);
          src += GROUPS * 1024;
        }
      }
      // Wait for the last releases of both blocks. The first two freed stages take the residual.
#pragma unroll 1
      for (int s = 0; s < DOWN_STAGES; ++s) {
        bar_wait(base + D_EMPTY + 8 * s, (LAPS & 1) ^ 1);
        if (s < 2) {
          bar_expect(base + D_FULL + 8 * s, H_STAGE);
          tma_load(base + s * D_STAGE, &map_res, base + D_FULL + 8 * s, channel + 64 * s, token_block * 144);
        }
      }
    }
  } else {
    const int lane = tid & 31, warp = (tid >> 5) & 3;
    const int row = channel + wg * 64 + warp * 16 + (lane >> 2);
    const unsigned short raw_b0 = load_half(b2 + row), raw_b1 = load_half(b2 + row + 8);
    const unsigned short raw_g0 = load_half(scale + row), raw_g1 = load_half(scale + row + 8);
    const uint32_t remote = in_block(base + D_EMPTY, lane & 1), signals = lane < 2;
    const uint32_t w_desc = descriptor(base + wg * 8192, 1), h_desc = descriptor(base + W_STAGE, 8);

    float acc[72];
#pragma unroll
    for (int i = 0; i < 72; ++i) acc[i] = 0.f;
    pin(acc);
#pragma unroll 1
    for (int lap = 0; lap < LAPS; ++lap) {
#pragma unroll
      for (int s = 0; s < DOWN_STAGES; ++s) {
        bar_wait(base + D_FULL + 8 * s, lap & 1);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < 4; ++k) wgmma144(acc, w_desc, s * (D_STAGE / 16) + 2 * k, h_desc, s * (D_STAGE / 16) + 16 * k);
        wgmma_commit();
        wgmma_wait<1>();
        release(remote + 8 * ((s + DOWN_STAGES - 1) % DOWN_STAGES), (s > 0 || lap > 0) ? signals : 0u);
      }
    }

    // The residual is read while the last products finish.
    const uint32_t tile = base + wg * D_STAGE;
    const uint32_t spot = tile + (8 * (lane >> 4) + (lane & 7)) * 128 + (((2 * warp + ((lane >> 3) & 1)) ^ (lane & 7)) << 4);
    bar_wait(base + D_FULL + 8 * wg, LAPS & 1);
    uint32_t r[9][4];
#pragma unroll
    for (int s = 0; s < 9; ++s)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(r[s][0]), "=r"(r[s][1]), "=r"(r[s][2]), "=r"(r[s][3]) : "r"(spot + 2048 * s) : "memory");
    wgmma_wait<0>();
    pin(acc);
    release(remote + 8 * (DOWN_STAGES - 1), signals);

    const float bias0 = to_float(raw_b0), bias1 = to_float(raw_b1), scale0 = to_float(raw_g0), scale1 = to_float(raw_g1);
#pragma unroll
    for (int s = 0; s < 9; ++s) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float b = (i & 1) ? bias1 : bias0, g = (i & 1) ? scale1 : scale0;
        const float2 v = unpack2(r[s][i]);
        r[s][i] = pack2(fmaf(acc[8 * s + 2 * i] + b, g, v.x), fmaf(acc[8 * s + 2 * i + 1] + b, g, v.y));
      }
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(spot + 2048 * s), "r"(r[s][0]),
                   "r"(r[s][1]), "r"(r[s][2]), "r"(r[s][3]) : "memory");
    }
    fence_async();
    asm volatile("bar.sync %0, 128;" ::"r"(1 + wg) : "memory");
    if ((tid & 127) == 0) {
      asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];" ::"l"(&map_out), "r"(tile),
                   "r"(channel + 64 * wg), "r"(token_block * 144) : "memory");
      asm volatile("cp.async.bulk.commit_group;" ::: "memory");
      asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    }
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

extern "C" void convnext_layer(const half* x, const half* cw, const half* cb, const half* gamma, const half* beta,
                               const half* w1, const half* b1, const half* w2, const half* b2, const half* scale,
                               half* xn, half* hidden, half* y, cudaStream_t stream) {
  cudaFuncSetAttribute(dwconv_ln, cudaFuncAttributeMaxDynamicSharedMemorySize, C_BYTES);
  cudaFuncSetAttribute(up_gelu, cudaFuncAttributeMaxDynamicSharedMemorySize, U_BYTES);
  cudaFuncSetAttribute(down_residual, cudaFuncAttributeMaxDynamicSharedMemorySize, D_BYTES);
  const CUtensorMap map_xn = make_map(xn, CH, TOKENS, 96);
  const CUtensorMap map_res = make_map(x, CH, TOKENS, 144), map_out = make_map(y, CH, TOKENS, 144);
  const CUtensorMap map_w1 = make_map(w1, CH, HID, 64), map_w2 = make_map(w2, HID, CH, 128);

  dwconv_ln<<<128, 416, C_BYTES, stream>>>(x, cw, cb, gamma, beta, xn, w1, b1);

  cudaLaunchAttribute attribute;
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(132);
  config.blockDim = dim3(288);
  config.stream = stream;
  config.attrs = &attribute;
  config.numAttrs = 1;
  config.dynamicSmemBytes = U_BYTES;
  cudaLaunchKernelEx(&config, up_gelu, map_xn, map_w1, b1, reinterpret_cast<uint32_t*>(hidden), w2, b2, scale);
  config.dynamicSmemBytes = D_BYTES;
  cudaLaunchKernelEx(&config, down_residual, map_w2, map_res, map_out, reinterpret_cast<const unsigned char*>(hidden), b2, scale);
}
