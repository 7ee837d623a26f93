// Llama decoder layer, forward and backward. SwiGLU runs both ways on helper warps of a persistent wgmma GEMM:
// 128x256x64 tiles, clusters of 2 that multicast B, 4 TMA stages, two consumer warpgroups, one producer warp and three
// helper warps. Consumers hand a tile over in two halves of 64 rows through 32 KB of staging, and the helpers do the
// elementwise work beside the next tile's products. Norms, residuals and RoPE are one pass each.
// arch: sm_90a
// tune: TILE_GROUP = 8, 16
// tune: HANDOFF_STEP = 15, 18
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <cstdint>
#include <cstdio>
#include <kt/v1/wgmma.cuh>

typedef __nv_bfloat16 bf16;

constexpr int TOKENS = 4096, SEQ = 2048, HID = 2048, INTER = 8192, GU = 2 * INTER, QKV = 3072, KV = 512;

// ---------------------------------------------------------------- small tools

__device__ __forceinline__ uint32_t round_pair(float a, float b) {
  uint32_t r;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(b), "f"(a));
  return r;
}
__device__ __forceinline__ void widen(const uint4& v, float* f) {
  f[0] = __uint_as_float(v.x << 16), f[1] = __uint_as_float(v.x & 0xffff0000u);
  f[2] = __uint_as_float(v.y << 16), f[3] = __uint_as_float(v.y & 0xffff0000u);
  f[4] = __uint_as_float(v.z << 16), f[5] = __uint_as_float(v.z & 0xffff0000u);
  f[6] = __uint_as_float(v.w << 16), f[7] = __uint_as_float(v.w & 0xffff0000u);
}
__device__ __forceinline__ uint4 narrow(const float* f) {
  return make_uint4(round_pair(f[0], f[1]), round_pair(f[2], f[3]), round_pair(f[4], f[5]), round_pair(f[6], f[7]));
}
__device__ __forceinline__ uint4 get8(const bf16* p) { return __ldg(reinterpret_cast<const uint4*>(p)); }
__device__ __forceinline__ uint4 get8_once(const bf16* p) { return __ldcs(reinterpret_cast<const uint4*>(p)); }
__device__ __forceinline__ void put8(bf16* p, uint4 v) { *reinterpret_cast<uint4*>(p) = v; }
__device__ __forceinline__ void put8_once(bf16* p, uint4 v) { __stcs(reinterpret_cast<uint4*>(p), v); }
__device__ __forceinline__ uint4 get8_shared(uint32_t a) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(a) : "memory");
  return v;
}
__device__ __forceinline__ void fetch_to_l2(const bf16* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }
__device__ __forceinline__ float sum_lanes(float v) {
#pragma unroll
  for (int o = 16; o > 0; o >>= 1) v += __shfl_xor_sync(0xffffffffu, v, o);
  return v;
}
__device__ __forceinline__ float logistic(float g) {
  float e, s;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(e) : "f"(g * -1.4426950408889634f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(s) : "f"(1.f + e));
  return s;
}

__device__ __forceinline__ void mb_init(uint32_t bar, uint32_t count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}
__device__ __forceinline__ void mb_wait(uint32_t bar, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred p;\nMB_AGAIN:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@p bra MB_DONE;\nbra MB_AGAIN;\nMB_DONE:\n}" ::"r"(bar), "r"(parity) : "memory");
}
// One arrival for the whole warp.
__device__ __forceinline__ void mb_warp_arrive(uint32_t bar, int lane) {
  __syncwarp();
  asm volatile("{\n.reg .pred p;\nsetp.eq.s32 p, %1, 0;\n@p mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::"r"(bar), "r"(lane) : "memory");
}
// Lanes 0 and 1 each arrive at the cluster address that they hold.
__device__ __forceinline__ void mb_pair_arrive(uint32_t remote, int lane) {
  asm volatile("{\n.reg .pred p;\nsetp.lt.s32 p, %1, 2;\n@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}" ::"r"(remote), "r"(lane) : "memory");
}
__device__ __forceinline__ void meet_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}
__device__ __forceinline__ void box_load(uint32_t dst, const CUtensorMap* map, uint32_t bar, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               ::"r"(dst), "l"(map), "r"(bar), "r"(x), "r"(y) : "memory");
}
__device__ __forceinline__ void box_load_both(uint32_t dst, const CUtensorMap* map, uint32_t bar, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%3, %4}], [%2], %5;"
               ::"r"(dst), "l"(map), "r"(bar), "r"(x), "r"(y), "h"((uint16_t)3) : "memory");
}

// ---------------------------------------------------------------- the GEMM with SwiGLU

constexpr int A_BYTES = 16384, STAGE_BYTES = 49152, HALF_BYTES = 32768, K_STEPS = HID / 64;
constexpr int GEMM_SHARED = 4 * STAGE_BYTES + HALF_BYTES + 128 + 1024;

struct Buffers {
  const bf16* saved;  // g|u, read by backward
  bf16* wide;         // g|u in forward, dg|du in backward
  bf16* h;
};

template <bool BACK>
struct Tiling {
  static constexpr int COLS = BACK ? 256 : 128, ACROSS = INTER / COLS, COUNT = ACROSS * (TOKENS / 256);
  static __device__ __forceinline__ int row(int t, int rank) {
    return (t / (TILE_GROUP * ACROSS) * TILE_GROUP + t % TILE_GROUP) * 256 + rank * 128;
  }
  static __device__ __forceinline__ int col(int t) { return t / TILE_GROUP % ACROSS * COLS; }
};

// A half is 64 staged rows of 512 bytes: staged row r is the tile's row 16 (r / 8) + 8 half + r % 8,
// and its 16-byte chunk c lies at c ^ (r % 8).
template <int HALF>
__device__ __forceinline__ void round_half(const float (&acc)[128], uint32_t (&held)[32]) {
#pragma unroll
  for (int c = 0; c < 32; ++c)
    asm volatile("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(held[c]) : "f"(acc[4 * c + 2 * HALF + 1]), "f"(acc[4 * c + 2 * HALF]));
}
__device__ __forceinline__ void stage_half(uint32_t buffer, const uint32_t (&held)[32], int warp, int lane) {
  const uint32_t even = buffer + (warp * 8 + (lane & 7)) * 512 + (((lane >> 3) ^ (lane & 7)) << 4), odd = even ^ 64;
#pragma unroll
  for (int q = 0; q < 8; ++q)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(((q & 1) ? odd : even) + (q >> 1) * 128),
                 "r"(held[4 * q]), "r"(held[4 * q + 1]), "r"(held[4 * q + 2]), "r"(held[4 * q + 3]) : "memory");
}
__device__ __forceinline__ int pair_row(int b) { return (b >> 2) * 16 + (b & 3) * 2; }

// One warp does the elementwise work on the staged row pairs begin, begin + STEP, ... below end.
template <bool BACK, bool WAIT, int STEP>
__device__ __forceinline__ void finish_half(const Buffers& io, uint32_t buffer, int row0, int col0, int begin, int end, int lane,
                                            uint32_t bar, uint32_t parity) {
  if constexpr (!BACK) {
    if (WAIT) mb_wait(bar, parity);
    const int c = lane & 15, j = lane >> 4;
#pragma unroll 2
    for (int b = begin; b < end; b += STEP) {
      const int r = 2 * b + j, row = row0 + pair_row(b) + j, col = col0 + c * 8;
      const uint32_t at = buffer + r * 512 + ((c ^ (r & 7)) << 4);
      const uint4 gv = get8_shared(at), uv = get8_shared(at + 256);
      bf16* out = io.wide + (row * GU + col);
      put8_once(out, gv);
      put8_once(out + INTER, uv);
      float g[8], u[8];
      widen(gv, g);
      widen(uv, u);
#pragma unroll
      for (int i = 0; i < 8; ++i) g[i] = g[i] * logistic(g[i]) * u[i];
      put8_once(io.h + (row * INTER + col), narrow(g));
    }
  } else {
    const int col = col0 + lane * 8;
    const bf16* source = io.saved + (row0 * GU + col);
    const bf16* ahead = io.saved + ((row0 + (lane >> 4)) * GU + col0 + (lane & 15) * 16);
    uint4 next_g[2], next_u[2];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      next_g[j] = get8_once(source + (pair_row(begin) + j) * GU);
      next_u[j] = get8_once(source + (pair_row(begin) + j) * GU + INTER);
    }
    if (WAIT) {
#pragma unroll
      for (int i = 1; i < 4; ++i) {
        fetch_to_l2(ahead + pair_row(begin + i * STEP) * GU);
        fetch_to_l2(ahead + pair_row(begin + i * STEP) * GU + INTER);
      }
      mb_wait(bar, parity);
    }
#pragma unroll 1
    for (int b = begin; b < end; b += STEP) {
      const uint4 gv[2] = {next_g[0], next_g[1]}, uv[2] = {next_u[0], next_u[1]};
      if (b + STEP < end) {
        const bf16* p = source + pair_row(b + STEP) * GU;
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          next_g[j] = get8_once(p + j * GU);
          next_u[j] = get8_once(p + j * GU + INTER);
        }
      }
      if (WAIT && b + 4 * STEP < end) {
        const bf16* p = ahead + pair_row(b + 4 * STEP) * GU;
        fetch_to_l2(p);
        fetch_to_l2(p + INTER);
      }
      const int row = row0 + pair_row(b);
      bf16* out = io.wide + (row * GU + col);
      bf16* out_h = io.h + (row * INTER + col);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int r = 2 * b + j;
        float g[8], u[8], d[8];
        widen(get8_shared(buffer + r * 512 + ((lane ^ (r & 7)) << 4)), d);
        widen(gv[j], g);
        widen(uv[j], u);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float s = logistic(g[i]), act = g[i] * s, up = u[i], dh = d[i];
          g[i] = (dh * up) * fmaf(act, 1.f - s, s);
          u[i] = dh * act;
          d[i] = act * up;
        }
        put8_once(out + j * GU, narrow(g));
        put8_once(out + j * GU + INTER, narrow(u));
        put8_once(out_h + j * INTER, narrow(d));
      }
    }
  }
}

template <bool BACK>
__device__ __forceinline__ void swiglu_gemm(const CUtensorMap* map_a, const CUtensorMap* map_b0, const CUtensorMap* map_b1,
                                            const Buffers& io) {
  using Tiles = Tiling<BACK>;
  extern __shared__ uint8_t gemm_shared[];
  const uint32_t ring = ((uint32_t)__cvta_generic_to_shared(gemm_shared) + 1023u) & ~1023u;
  const uint32_t staging = ring + 4 * STAGE_BYTES;
  const uint32_t full = staging + HALF_BYTES, empty = full + 32, staged = full + 64, drained = full + 72;
  const int warp = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0), lane = threadIdx.x & 31;
  const int rank = blockIdx.x & 1, first = blockIdx.x >> 1, stride = gridDim.x >> 1;

  if (threadIdx.x == 0) {
#pragma unroll
    for (int s = 0; s < 4; ++s) {
      mb_init(full + 8 * s, 1);
      mb_init(empty + 8 * s, 16);
    }
    mb_init(staged, 8);
    mb_init(drained, 3);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  meet_cluster();

  // A tile is 8 whole laps of the ring, so stage and parity follow from k alone.
  if (warp >= 8) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 104;");
    if (warp == 8) {
      if (lane == 0) {
        const CUtensorMap* map_b = rank ? map_b1 : map_b0;
#pragma unroll 1
        for (int t = first; t < Tiles::COUNT; t += stride) {
          const int row = Tiles::row(t, rank), col = Tiles::col(t);
#pragma unroll 1
          for (int k = 0; k < K_STEPS; ++k) {
            const int s = k & 3;
            const uint32_t a = ring + s * STAGE_BYTES, b = a + A_BYTES + rank * 16384, bar = full + 8 * s;
            mb_wait(empty + 8 * s, ((k >> 2) & 1) ^ 1);
            asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(STAGE_BYTES) : "memory");
            if constexpr (BACK) {
              box_load_both(b, map_b, bar, col + rank * 128, k * 64);
              box_load_both(b + 8192, map_b, bar, col + rank * 128 + 64, k * 64);
            } else {
              box_load_both(b, map_b, bar, k * 64, col);
            }
            box_load(a, map_a, bar, k * 64, row);
          }
        }
      }
    } else {
      int t = first;
#pragma unroll 1
      for (; t + stride < Tiles::COUNT; t += stride) {
        const int row = Tiles::row(t, rank), col = Tiles::col(t);
#pragma unroll 1
        for (int part = 0; part < 2; ++part) {
          finish_half<BACK, true, 3>(io, staging, row + 8 * part, col, warp - 9, 32, lane, staged, part);
          mb_warp_arrive(drained, lane);
        }
      }
      if constexpr (BACK) {  // the consumers finish the last tile themselves: bring its g and u near
        const bf16* p = io.saved + (Tiles::row(t, rank) * GU + Tiles::col(t) + (lane >> 4) * INTER + (lane & 15) * 16);
#pragma unroll 1
        for (int r = warp - 9; r < 128; r += 3) fetch_to_l2(p + r * GU);
      }
    }
    meet_cluster();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 200;");
    uint32_t remote_empty;
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote_empty) : "r"(empty), "r"(lane & 1));
    const uint32_t a_offset = (warp >> 2) * 8192;
    float acc[128];
    uint32_t held[32];
#pragma unroll
    for (int i = 0; i < 128; ++i) acc[i] = 0.f;
#pragma unroll
    for (int i = 0; i < 32; ++i) held[i] = 0;
    kt::pin(acc);

    int t = first;
#pragma unroll 1
    while (true) {
      const int handoff = t == first ? -1 : HANDOFF_STEP;
#pragma unroll 1
      for (int k = 0; k < K_STEPS; ++k) {
        const int s = k & 3;
        const uint32_t a = ring + s * STAGE_BYTES + a_offset, b = ring + s * STAGE_BYTES + A_BYTES;
        mb_wait(full + 8 * s, (k >> 2) & 1);
        kt::wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if constexpr (BACK)
            kt::wgmma<bf16>(acc, kt::k_major(a).step(i), kt::transposed(b).step(i), i > 0 || k > 0);
          else
            kt::wgmma<bf16>(acc, kt::k_major(a).step(i), kt::k_major(b).step(i), i > 0 || k > 0);
        }
        kt::wgmma_commit();
        kt::wgmma_wait<1>();
        mb_pair_arrive(remote_empty + 8 * ((k + 3) & 3), k > 0 ? lane : 2);
        if (k == handoff) {  // the second half of the previous tile
          mb_wait(drained, 0);
          stage_half(staging, held, warp, lane);
          mb_warp_arrive(staged, lane);
        }
      }
      kt::wgmma_wait<0>();
      kt::pin(acc);
      mb_pair_arrive(remote_empty + 8 * 3, lane);
      if (t + stride >= Tiles::COUNT) break;
      round_half<0>(acc, held);
      mb_wait(drained, 1);
      stage_half(staging, held, warp, lane);
      mb_warp_arrive(staged, lane);
      round_half<1>(acc, held);
      t += stride;
    }

    // The last tile goes through the idle ring, and each warp finishes its own rows.
    asm volatile("bar.sync 1, 256;" ::: "memory");
    round_half<0>(acc, held);
    stage_half(ring, held, warp, lane);
    round_half<1>(acc, held);
    stage_half(ring + HALF_BYTES, held, warp, lane);
    __syncwarp();
    const int row = Tiles::row(t, rank), col = Tiles::col(t);
#pragma unroll 1
    for (int part = 0; part < 2; ++part)
      finish_half<BACK, false, 1>(io, ring + part * HALF_BYTES, row + 8 * part, col, 4 * warp, 4 * warp + 4, lane, 0, 0);
    meet_cluster();
  }
}

__global__ void __launch_bounds__(384, 1)
gate_up_swiglu_gemm(const __grid_constant__ CUtensorMap a, const __grid_constant__ CUtensorMap gate,
                    const __grid_constant__ CUtensorMap up, bf16* gu, bf16* h) {
  swiglu_gemm<false>(&a, &gate, &up, Buffers{nullptr, gu, h});
}

__global__ void __launch_bounds__(384, 1)
down_back_swiglu_gemm(const __grid_constant__ CUtensorMap a, const __grid_constant__ CUtensorMap down, const bf16* gu, bf16* dgu,
                      bf16* h) {
  swiglu_gemm<true>(&a, &down, &down, Buffers{gu, dgu, h});
}

// ---------------------------------------------------------------- norms

// A warp normalizes the row that it holds.
__device__ __forceinline__ void normalize_row(const uint4 (&v)[8], const bf16* w, bf16* out, float* rstd, float eps, int lane) {
  float sum = 0.f;
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    float f[8], part = 0.f;
    widen(v[j], f);
#pragma unroll
    for (int i = 0; i < 8; ++i) part = fmaf(f[i], f[i], part);
    sum += part;
  }
  const float r = rsqrtf(sum_lanes(sum) * (1.f / HID) + eps);
  if (lane == 0) *rstd = r;
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    float f[8], g[8];
    widen(v[j], f);
    widen(get8(w + j * 256 + lane * 8), g);
#pragma unroll
    for (int i = 0; i < 8; ++i) f[i] = (f[i] * r) * g[i];
    put8(out + j * 256 + lane * 8, narrow(f));
  }
}

// Rows below TOKENS are normalized, and the rest pack Wq|Wk|Wv.
__global__ void __launch_bounds__(128)
input_norm_and_pack(const bf16* __restrict__ x, const bf16* __restrict__ w, const bf16* __restrict__ wq, const bf16* __restrict__ wk,
                    const bf16* __restrict__ wv, bf16* __restrict__ n, float* __restrict__ rstd, bf16* __restrict__ packed, float eps) {
  const int row = blockIdx.x * 4 + (threadIdx.x >> 5), lane = threadIdx.x & 31, p = row - TOKENS;
  const bf16* source = p < 0 ? x + row * HID : p < HID ? wq + p * HID : p < HID + KV ? wk + (p - HID) * HID : wv + (p - HID - KV) * HID;
  uint4 v[8];
#pragma unroll
  for (int j = 0; j < 8; ++j) v[j] = get8_once(source + j * 256 + lane * 8);
  if (p < 0) {
    normalize_row(v, w, n + row * HID, rstd + row, eps, lane);
  } else {
#pragma unroll
    for (int j = 0; j < 8; ++j) put8(packed + p * HID + j * 256 + lane * 8, v[j]);
  }
}

// mid holds the attention's projection, and becomes the residual stream. out gets a copy for the down product to add into.
__global__ void __launch_bounds__(128)
residual_and_norm(const bf16* __restrict__ x, bf16* __restrict__ mid, const bf16* __restrict__ w, bf16* __restrict__ out,
                  bf16* __restrict__ n, float* __restrict__ rstd, float eps) {
  const int row = blockIdx.x * 4 + (threadIdx.x >> 5), lane = threadIdx.x & 31, at = row * HID + lane * 8;
  uint4 v[8], a[8];
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    v[j] = get8_once(x + at + j * 256);
    a[j] = *reinterpret_cast<const uint4*>(mid + at + j * 256);
  }
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    float f[8], g[8];
    widen(v[j], f);
    widen(a[j], g);
#pragma unroll
    for (int i = 0; i < 8; ++i) f[i] += g[i];
    v[j] = narrow(f);
    put8_once(mid + at + j * 256, v[j]);
    put8_once(out + at + j * 256, v[j]);
  }
  normalize_row(v, w, n + row * HID, rstd + row, eps, lane);
}

constexpr int NORM_BLOCKS = 256, NORM_ROWS = TOKENS / NORM_BLOCKS;

// grad holds the gradient of the norm's output, and becomes that of its input plus the residual's. n receives the norm's
// output again, and with TWO it first holds a second term of the gradient. A thread owns 8 columns.
template <bool TWO>
__device__ __forceinline__ void norm_backward_rows(bf16* __restrict__ grad, bf16* __restrict__ n, const bf16* __restrict__ x,
                                                   const bf16* __restrict__ dres, const bf16* __restrict__ w,
                                                   const float* __restrict__ rstd, float* __restrict__ partial) {
  __shared__ __align__(16) float dots[2][2][8];
  const int col = threadIdx.x * 8, warp = threadIdx.x >> 5, lane = threadIdx.x & 31;
  float weight[8], dw[8];
  widen(get8(w + col), weight);
#pragma unroll
  for (int i = 0; i < 8; ++i) dw[i] = 0.f;

  uint4 gv[2], nv[2], xv[2], rv[2];
  float rs[2];
  auto fetch = [&](int step) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int row = (step * NORM_BLOCKS + blockIdx.x) * 2 + j, at = row * HID + col;
      gv[j] = *reinterpret_cast<const uint4*>(grad + at);
      if (TWO) nv[j] = *reinterpret_cast<const uint4*>(n + at);
      xv[j] = get8_once(x + at);
      rv[j] = get8_once(dres + at);
      rs[j] = rstd[row];
    }
  };
  fetch(0);
#pragma unroll 1
  for (int step = 0; step < NORM_ROWS / 2; ++step) {
    const int at = (step * NORM_BLOCKS + blockIdx.x) * 2 * HID + col;
    float d[2][8], unit[2][8];
    const uint4 residual[2] = {rv[0], rv[1]};
    const float r[2] = {rs[0], rs[1]};
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      widen(gv[j], d[j]);
      widen(xv[j], unit[j]);
      if (TWO) {
        float more[8];
        widen(nv[j], more);
#pragma unroll
        for (int i = 0; i < 8; ++i) d[j][i] += more[i];
      }
    }
    if (step + 1 < NORM_ROWS / 2) fetch(step + 1);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      float dot = 0.f, y[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        unit[j][i] *= r[j];
        y[i] = unit[j][i] * weight[i];
        dw[i] = fmaf(d[j][i], unit[j][i], dw[i]);
        d[j][i] *= weight[i];
        dot = fmaf(d[j][i], unit[j][i], dot);
      }
      put8(n + at + j * HID, narrow(y));
      dot = sum_lanes(dot);
      if (lane == 0) dots[step & 1][j][warp] = dot;
    }
    __syncthreads();
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      float mean = 0.f, y[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) mean += dots[step & 1][j][i];
      mean *= 1.f / HID;
      widen(residual[j], y);
#pragma unroll
      for (int i = 0; i < 8; ++i) y[i] = fmaf(r[j], fmaf(-mean, unit[j][i], d[j][i]), y[i]);
      put8(grad + at + j * HID, narrow(y));
    }
  }
  float4* out = reinterpret_cast<float4*>(partial + blockIdx.x * HID + col);
  out[0] = make_float4(dw[0], dw[1], dw[2], dw[3]);
  out[1] = make_float4(dw[4], dw[5], dw[6], dw[7]);
}

__global__ void __launch_bounds__(256, 2)
post_norm_backward(bf16* grad, bf16* n, const bf16* x, const bf16* dres, const bf16* w, const float* rstd, float* partial) {
  norm_backward_rows<true>(grad, n, x, dres, w, rstd, partial);
}

__global__ void __launch_bounds__(256, 2)
input_norm_backward(bf16* grad, bf16* n, const bf16* x, const bf16* dres, const bf16* w, const float* rstd, float* partial) {
  norm_backward_rows<false>(grad, n, x, dres, w, rstd, partial);
}

__global__ void __launch_bounds__(512) norm_weight_sum(const float* __restrict__ partial, bf16* __restrict__ dw) {
  __shared__ float sums[32][17];
  const int c = threadIdx.x & 15, group = threadIdx.x >> 4;
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < NORM_BLOCKS / 32; ++i) sum += partial[(i * 32 + group) * HID + blockIdx.x * 16 + c];
  sums[group][c] = sum;
  __syncthreads();
  const int warp = threadIdx.x >> 5, lane = threadIdx.x & 31;
  sum = sum_lanes(sums[lane][warp]);
  if (lane == 0) dw[blockIdx.x * 16 + warp] = __float2bfloat16(sum);
}

// ---------------------------------------------------------------- RoPE
// A block is one position of both samples. A thread has 8 values of each half of one of 48 heads: 32 of q, 8 of k, 8 of v.

__global__ void __launch_bounds__(192)
rope_and_split(const bf16* __restrict__ qkv, const bf16* __restrict__ cosine, const bf16* __restrict__ sine, bf16* __restrict__ q,
               bf16* __restrict__ k, bf16* __restrict__ v) {
  const int pos = blockIdx.x, head = threadIdx.x >> 2, c = (threadIdx.x & 3) * 8;
  bf16* out = (head < 32 ? q + head * 64 : head < 40 ? k + (head - 32) * 64 : v + (head - 40) * 64) + c;
  const int pitch = head < 32 ? HID : KV;
  uint4 lo[2], hi[2];
#pragma unroll
  for (int b = 0; b < 2; ++b) {
    const bf16* p = qkv + (b * SEQ + pos) * QKV + head * 64 + c;
    lo[b] = get8(p), hi[b] = get8(p + 32);
  }
  if (head < 40) {
    float c0[8], c1[8], s0[8], s1[8];
    widen(get8(cosine + pos * 64 + c), c0);
    widen(get8(cosine + pos * 64 + c + 32), c1);
    widen(get8(sine + pos * 64 + c), s0);
    widen(get8(sine + pos * 64 + c + 32), s1);
#pragma unroll
    for (int b = 0; b < 2; ++b) {
      float x0[8], x1[8], y0[8], y1[8];
      widen(lo[b], x0);
      widen(hi[b], x1);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        y0[i] = x0[i] * c0[i] - x1[i] * s0[i];
        y1[i] = x1[i] * c1[i] + x0[i] * s1[i];
      }
      lo[b] = narrow(y0), hi[b] = narrow(y1);
    }
  }
#pragma unroll
  for (int b = 0; b < 2; ++b) {
    put8(out + (b * SEQ + pos) * pitch, lo[b]);
    put8(out + (b * SEQ + pos) * pitch + 32, hi[b]);
  }
}

template <bool TABLES>
__global__ void __launch_bounds__(192)
rope_backward_and_join(const bf16* __restrict__ dq, const bf16* __restrict__ dk, const bf16* __restrict__ dv,
                       const bf16* __restrict__ qkv, const bf16* __restrict__ cosine, const bf16* __restrict__ sine,
                       bf16* __restrict__ dqkv, bf16* __restrict__ dcos, bf16* __restrict__ dsin) {
  __shared__ __align__(16) float terms[40][132];
  const int pos = blockIdx.x, head = threadIdx.x >> 2, c = (threadIdx.x & 3) * 8;
  const bf16* source = (head < 32 ? dq + head * 64 : head < 40 ? dk + (head - 32) * 64 : dv + (head - 40) * 64) + c;
  const int pitch = head < 32 ? HID : KV;
  uint4 lo[2], hi[2];
#pragma unroll
  for (int b = 0; b < 2; ++b) {
    const bf16* p = source + (b * SEQ + pos) * pitch;
    lo[b] = get8(p), hi[b] = get8(p + 32);
  }
  if (head < 40) {
    const uint4 cos0 = get8(cosine + pos * 64 + c), cos1 = get8(cosine + pos * 64 + c + 32);
    const uint4 sin0 = get8(sine + pos * 64 + c), sin1 = get8(sine + pos * 64 + c + 32);
    if (TABLES) {
      float sum[4][8] = {};
#pragma unroll
      for (int b = 0; b < 2; ++b) {
        const bf16* p = qkv + (b * SEQ + pos) * QKV + head * 64 + c;
        float x0[8], x1[8], g0[8], g1[8];
        widen(get8(p), x0);
        widen(get8(p + 32), x1);
        widen(lo[b], g0);
        widen(hi[b], g1);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          sum[0][i] += g0[i] * x0[i];
          sum[1][i] += g1[i] * x1[i];
          sum[2][i] -= g0[i] * x1[i];
          sum[3][i] += g1[i] * x0[i];
        }
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float4* t = reinterpret_cast<float4*>(&terms[head][j * 32 + c]);
        t[0] = make_float4(sum[j][0], sum[j][1], sum[j][2], sum[j][3]);
        t[1] = make_float4(sum[j][4], sum[j][5], sum[j][6], sum[j][7]);
      }
    }
    float c0[8], c1[8], s0[8], s1[8];
    widen(cos0, c0);
    widen(cos1, c1);
    widen(sin0, s0);
    widen(sin1, s1);
#pragma unroll
    for (int b = 0; b < 2; ++b) {
      float g0[8], g1[8], y0[8], y1[8];
      widen(lo[b], g0);
      widen(hi[b], g1);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        y0[i] = g0[i] * c0[i] + g1[i] * s1[i];
        y1[i] = g1[i] * c1[i] - g0[i] * s0[i];
      }
      lo[b] = narrow(y0), hi[b] = narrow(y1);
    }
  }
#pragma unroll
  for (int b = 0; b < 2; ++b) {
    bf16* p = dqkv + (b * SEQ + pos) * QKV + head * 64 + c;
    put8(p, lo[b]);
    put8(p + 32, hi[b]);
  }
  if (TABLES) {
    __syncthreads();
    if (threadIdx.x < 128) {
      float sum = 0.f;
#pragma unroll
      for (int h = 0; h < 40; ++h) sum += terms[h][threadIdx.x];
      (threadIdx.x < 64 ? dcos : dsin)[pos * 64 + (threadIdx.x & 63)] = __float2bfloat16(sum);
    }
  }
}

// ---------------------------------------------------------------- host

static CUtensorMap box_map(const void* p, int cols, int rows, int box_rows) {
  CUtensorMap map;
  const cuuint64_t dims[2] = {(cuuint64_t)cols, (cuuint64_t)rows}, strides[1] = {(cuuint64_t)cols * 2};
  const cuuint32_t box[2] = {64, (cuuint32_t)box_rows}, steps[2] = {1, 1};
  auto encode = [&] {
    return cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, const_cast<void*>(p), dims, strides, box, steps,
                                  CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = encode();
  if (result != CUDA_SUCCESS) {  // autograd's thread may have no context yet
    int device = 0;
    cudaGetDevice(&device);
    cudaSetDevice(device);
    result = encode();
  }
  if (result != CUDA_SUCCESS) fprintf(stderr, "cuTensorMapEncodeTiled failed: %d\n", (int)result);
  return map;
}

template <class Kernel, class... Args>
static void launch_pairs(Kernel function, int& clusters, cudaStream_t stream, const Args&... args) {
  cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, GEMM_SHARED);
  cudaLaunchAttribute attribute = {};
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim.x = 2;
  attribute.val.clusterDim.y = 1;
  attribute.val.clusterDim.z = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(132);
  config.blockDim = dim3(384);
  config.dynamicSmemBytes = GEMM_SHARED;
  config.stream = stream;
  config.attrs = &attribute;
  config.numAttrs = 1;
  if (clusters == 0) {
    int fit = 0;
    if (cudaOccupancyMaxActiveClusters(&fit, function, &config) != cudaSuccess) cudaGetLastError();
    clusters = fit > 0 && fit < 66 ? fit : 66;
  }
  config.gridDim = dim3(2 * clusters);
  cudaLaunchKernelEx(&config, function, args...);
}

extern "C" void norm_pack(const void* x, const void* w, const void* wq, const void* wk, const void* wv, void* n, float* rstd,
                          void* packed, float eps, cudaStream_t stream) {
  input_norm_and_pack<<<(TOKENS + QKV) / 4, 128, 0, stream>>>((const bf16*)x, (const bf16*)w, (const bf16*)wq, (const bf16*)wk,
                                                              (const bf16*)wv, (bf16*)n, rstd, (bf16*)packed, eps);
}

extern "C" void rope_forward(const void* qkv, const void* cosine, const void* sine, void* q, void* k, void* v, cudaStream_t stream) {
  rope_and_split<<<SEQ, 192, 0, stream>>>((const bf16*)qkv, (const bf16*)cosine, (const bf16*)sine, (bf16*)q, (bf16*)k, (bf16*)v);
}

extern "C" void add_norm(const void* x, void* mid, const void* w, void* out, void* n, float* rstd, float eps, cudaStream_t stream) {
  residual_and_norm<<<TOKENS / 4, 128, 0, stream>>>((const bf16*)x, (bf16*)mid, (const bf16*)w, (bf16*)out, (bf16*)n, rstd, eps);
}

extern "C" void swiglu_forward(const void* n, const void* wg, const void* wu, void* gu, void* h, cudaStream_t stream) {
  static int clusters = 0;
  const CUtensorMap a = box_map(n, HID, TOKENS, 128), gate = box_map(wg, HID, INTER, 128), up = box_map(wu, HID, INTER, 128);
  launch_pairs(gate_up_swiglu_gemm, clusters, stream, a, gate, up, (bf16*)gu, (bf16*)h);
}

extern "C" void swiglu_backward(const void* dy, const void* wd, const void* gu, void* dgu, void* h, cudaStream_t stream) {
  static int clusters = 0;
  const CUtensorMap a = box_map(dy, HID, TOKENS, 128), down = box_map(wd, INTER, HID, 64);
  launch_pairs(down_back_swiglu_gemm, clusters, stream, a, down, (const bf16*)gu, (bf16*)dgu, (bf16*)h);
}

extern "C" void norm_backward(void* grad, void* n, const void* x, const void* dres, const void* w, const float* rstd, float* partial,
                              void* dw, int two, cudaStream_t stream) {
  if (two)
    post_norm_backward<<<NORM_BLOCKS, 256, 0, stream>>>((bf16*)grad, (bf16*)n, (const bf16*)x, (const bf16*)dres, (const bf16*)w, rstd, partial);
  else
    input_norm_backward<<<NORM_BLOCKS, 256, 0, stream>>>((bf16*)grad, (bf16*)n, (const bf16*)x, (const bf16*)dres, (const bf16*)w, rstd, partial);
  if (dw) norm_weight_sum<<<HID / 16, 512, 0, stream>>>(partial, (bf16*)dw);
}

extern "C" void rope_backward(const void* dq, const void* dk, const void* dv, const void* qkv, const void* cosine, const void* sine,
                              void* dqkv, void* dcos, void* dsin, cudaStream_t stream) {
  if (qkv)
    rope_backward_and_join<true><<<SEQ, 192, 0, stream>>>((const bf16*)dq, (const bf16*)dk, (const bf16*)dv, (const bf16*)qkv,
                                                          (const bf16*)cosine, (const bf16*)sine, (bf16*)dqkv, (bf16*)dcos, (bf16*)dsin);
  else
    rope_backward_and_join<false><<<SEQ, 192, 0, stream>>>((const bf16*)dq, (const bf16*)dk, (const bf16*)dv, nullptr,
                                                           (const bf16*)cosine, (const bf16*)sine, (bf16*)dqkv, nullptr, nullptr);
}
