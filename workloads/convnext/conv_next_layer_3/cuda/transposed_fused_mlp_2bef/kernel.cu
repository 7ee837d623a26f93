// ConvNeXt layer in two kernels.
// dwconv_ln: half an image a block, one channel a thread, two mirrored 7x7 quadrants, then LayerNorm.
// fused_mlp: the MLP transposed (weights are M, 96 tokens are N), m64n96k16, hidden in 12 chunks of 128
// that stay on chip. Weights stream through 6 multicast stages of [128][64].
// arch: sm_90a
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
DEV void bulk_load(uint32_t dst, const void* src, uint32_t bytes, uint32_t bar) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(dst),
               "l"(src), "r"(bytes), "r"(bar) : "memory");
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

// ---------------------------------------------------------------- depthwise convolution + LayerNorm
constexpr int ROW = 14 * CH;  // halves in an image row
constexpr int C_OUT = 10 * ROW * 2;
constexpr int C_W = C_OUT + 7 * ROW * 2;
constexpr int C_GAMMA = C_W + CH * 49 * 2;
constexpr int C_BETA = C_GAMMA + CH * 2;
constexpr int C_BAR = C_BETA + CH * 2;
constexpr int C_BYTES = C_BAR + 64;

DEV float sum16(float v) {
#pragma unroll
  for (int m = 8; m; m >>= 1) v += __shfl_xor_sync(0xffffffffu, v, m);
  return v;
}

__global__ void __launch_bounds__(384, 1)
dwconv_ln(const half* __restrict__ x, const half* __restrict__ cw, const half* __restrict__ cb,
          const half* __restrict__ gamma, const half* __restrict__ beta, half* __restrict__ xn, const half* w1,
          const half* b1, const half* w2, const half* b2, const half* scale) {
  extern __shared__ __align__(128) unsigned char conv_smem[];
  const uint32_t base = smem_addr(conv_smem), bars = base + C_BAR;
  const int tid = threadIdx.x, image = blockIdx.x >> 1;
  const bool flip = blockIdx.x & 1;

  if (tid == 0) {
#pragma unroll
    for (int i = 0; i < 6; ++i) bar_init(bars + 8 * i, 1);
    fence_init();
    fence_async();
    bar_expect(bars + 40, CH * 51 * 2);
    bulk_load(base + C_W, cw, CH * 49 * 2, bars + 40);
    bulk_load(base + C_GAMMA, gamma, CH * 2, bars + 40);
    bulk_load(base + C_BETA, beta, CH * 2, bars + 40);
#pragma unroll 1
    for (int i = 0; i < 10; ++i) {
      const uint32_t bar = bars + 8 * (i >> 1);
      if (!(i & 1)) bar_expect(bar, ROW * 4);
      bulk_load(base + i * ROW * 2, x + (image * 14 + (flip ? 13 - i : i)) * ROW, ROW * 2, bar);
    }
  }
  const half bias_half = cb[tid];
  __syncthreads();
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");

  bar_wait(bars + 40, 0);
  float w[7][7];
  {
    const half* p = reinterpret_cast<const half*>(conv_smem + C_W) + tid * 49;
#pragma unroll
    for (int ky = 0; ky < 7; ++ky) {
      const half* r = p + (flip ? 6 - ky : ky) * 7;
#pragma unroll
      for (int kx = 0; kx < 7; ++kx) w[ky][kx] = __half2float(r[kx]);
    }
  }
  const float bias = __half2float(bias_half);

#pragma unroll 1
  for (int q = 0; q < 2; ++q) {
    half* const first = reinterpret_cast<half*>(conv_smem) + tid + q * 13 * CH;
    const int step = CH - 2 * CH * q;
    float acc[7][7];
#pragma unroll
    for (int o = 0; o < 7; ++o)
#pragma unroll
      for (int j = 0; j < 7; ++j) acc[o][j] = bias;

#pragma unroll
    for (int pair = 0; pair < 5; ++pair) {
      bar_wait(bars + 8 * pair, 0);
      float in[2][10];
#pragma unroll
      for (int r = 0; r < 2; ++r)
#pragma unroll
        for (int j = 0; j < 10; ++j) in[r][j] = __half2float((first + j * step)[(2 * pair + r) * ROW]);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int i = 2 * pair + r;
#pragma unroll
        for (int j = 0; j < 10; ++j)
#pragma unroll
          for (int o = 0; o < 7; ++o)
#pragma unroll
            for (int ox = 0; ox < 7; ++ox) {
              const int ky = i - o + 3, kx = j - ox + 3;
              if (ky >= 0 && ky < 7 && kx >= 0 && kx < 7) acc[o][ox] = fmaf(in[r][j], w[ky][kx], acc[o][ox]);
            }
        if (i >= 3) {
#pragma unroll
          for (int ox = 0; ox < 7; ++ox) (first + ox * step)[C_OUT / 2 + (i - 3) * ROW] = __float2half_rn(acc[i - 3][ox]);
        }
      }
    }

    // Mirror the filter for the right quadrant.
#pragma unroll
    for (int ky = 0; ky < 7; ++ky)
#pragma unroll
      for (int kx = 0; kx < 3; ++kx) {
        const float t = w[ky][kx];
        w[ky][kx] = w[ky][6 - kx];
        w[ky][6 - kx] = t;
      }
    if (q == 0 && tid == 0) {
      constexpr int SHARE = CH * HID / 128;
      prefetch_l2(w1 + blockIdx.x * SHARE, SHARE * 2);
      prefetch_l2(w2 + blockIdx.x * SHARE, SHARE * 2);
      if (blockIdx.x == 0) {
        prefetch_l2(b1, HID * 2);
        prefetch_l2(b2, CH * 2);
        prefetch_l2(scale, CH * 2);
      }
    }
    __syncwarp();
  }

  // LayerNorm: half a warp a pixel, 24 channels a thread.
  const int sub = tid & 15;
  float g[24], b[24];
#pragma unroll
  for (int k = 0; k < 3; ++k) {
    unpack8(reinterpret_cast<const uint4*>(conv_smem + C_GAMMA)[sub + 16 * k], g + 8 * k);
    unpack8(reinterpret_cast<const uint4*>(conv_smem + C_BETA)[sub + 16 * k], b + 8 * k);
  }
  __syncthreads();
#pragma unroll 1
  for (int p = tid >> 4; p < 98; p += 24) {
    float v[24];
#pragma unroll
    for (int k = 0; k < 3; ++k) unpack8(reinterpret_cast<const uint4*>(conv_smem + C_OUT)[p * 48 + sub + 16 * k], v + 8 * k);
    float s[4] = {v[0], v[1], v[2], v[3]};
#pragma unroll
    for (int k = 4; k < 24; ++k) s[k & 3] += v[k];
    const float total = sum16((s[0] + s[1]) + (s[2] + s[3]));
    float mean = total * (1.f / CH);
    mean = fmaf(fmaf(mean, -(float)CH, total), 1.f / CH, mean);  // exact for a constant pixel
    float m[4] = {0.f, 0.f, 0.f, 0.f};
#pragma unroll
    for (int k = 0; k < 24; ++k) {
      v[k] -= mean;
      m[k & 3] = fmaf(v[k], v[k], m[k & 3]);
    }
    const float rstd = rsqrtf(fmaf(sum16((m[0] + m[1]) + (m[2] + m[3])), 1.f / CH, 1e-6f));
#pragma unroll
    for (int k = 0; k < 24; ++k) v[k] = fmaf(v[k] * rstd, g[k], b[k]);
    const int o = p / 14;
    const int token = image * 196 + (flip ? 13 - o : o) * 14 + (p - o * 14);
    uint4* dst = reinterpret_cast<uint4*>(xn + token * CH) + sub;
#pragma unroll
    for (int k = 0; k < 3; ++k)
      dst[16 * k] = make_uint4(pack2(v[8 * k], v[8 * k + 1]), pack2(v[8 * k + 2], v[8 * k + 3]),
                               pack2(v[8 * k + 4], v[8 * k + 5]), pack2(v[8 * k + 6], v[8 * k + 7]));
  }
}

// ---------------------------------------------------------------- fused MLP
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
          const half* __restrict__ scale) {
  extern __shared__ __align__(128) unsigned char mlp_smem[];
  const uint32_t base = (smem_addr(mlp_smem) + 1023) & ~1023u;
  const int tid = threadIdx.x;
  const int wg = __shfl_sync(0xffffffffu, tid >> 7, 0);

  if (tid == 256) {
    prefetch_map(&map_w1);
    prefetch_map(&map_xn);
    prefetch_map(&map_w2);
    prefetch_map(&map_res);
    prefetch_map(&map_out);
  }
  if (tid == 0) {
#pragma unroll
    for (int s = 0; s < 6; ++s) {
      bar_init(base + M_FULL + 8 * s, 1);
      bar_init(base + M_EMPTY + 8 * s, 16);
      bar_init(base + M_XBAR + 8 * s, 1);
    }
    bar_init(base + M_RBAR, 1);
    fence_init();
    fence_async();
  }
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
        if (pass == 0) {
          asm volatile("griddepcontrol.wait;" ::: "memory");
#pragma unroll 1
          for (int s = 0; s < 6; ++s) {
            bar_expect(base + M_XBAR + 8 * s, TILE);
            tma_load(base + M_X + s * TILE, &map_xn, base + M_XBAR + 8 * s, 64 * s, blockIdx.x * 96);
          }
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
    {
      uint32_t v[3], u = 0, g = 0;
#pragma unroll
      for (int i = 0; i < 3; ++i) v[i] = reinterpret_cast<const uint32_t*>(b1)[tid + 256 * i];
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
      __syncwarp();
      sync_consumers();
    }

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
      bar_wait(base + M_XBAR + 8 * s, 0);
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

extern "C" void convnext_layer(const half* x, const half* cw, const half* cb, const half* gamma, const half* beta,
                               const half* w1, const half* b1, const half* w2, const half* b2, const half* scale,
                               half* xn, half* y, cudaStream_t stream) {
  cudaFuncSetAttribute(dwconv_ln, cudaFuncAttributeMaxDynamicSharedMemorySize, C_BYTES);
  cudaFuncSetAttribute(fused_mlp, cudaFuncAttributeMaxDynamicSharedMemorySize, M_BYTES);
  const CUtensorMap map_xn = make_map(xn, CH, TOKENS, 96), map_res = make_map(x, CH, TOKENS, 96);
  const CUtensorMap map_out = make_map(y, CH, TOKENS, 96);
  const CUtensorMap map_w1 = make_map(w1, CH, HID, 64), map_w2 = make_map(w2, HID, CH, 64);

  dwconv_ln<<<128, 384, C_BYTES, stream>>>(x, cw, cb, gamma, beta, xn, w1, b1, w2, b2, scale);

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
  cudaLaunchKernelEx(&config, fused_mlp, map_xn, map_w1, map_w2, map_res, map_out, b1, b2, scale);
}
