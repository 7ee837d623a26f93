// ConvNeXt layer in two kernels, chained by programmatic dependent launch. Both products are transposed
// (weights are M, tokens are N), so that each is one even wave on 132 SMs.
// dwconv_ln:  a cluster of 2 an image, one channel a thread; the LayerNorm statistics are swapped in the cluster.
// mlp_stream: both products as one stream of 96 steps through a ring of 6 stages (128 weight rows + 144 tokens, 64 k).
//             Two warpgroups take turns on four up tiles of 128 hidden x 144 tokens, one doing GELU while the other
//             multiplies. The fifth turn is the down tile, 128 channels x 144 tokens with K = 3072. The six blocks
//             of a token block exchange H through L2, with one counter for each round of up tiles.
// H lies as [48 k blocks][396 token groups][8 k chunks][8 tokens][8 k].
// arch: sm_90a
// tune: RELEASE_AFTER = 4, 2, 1
// tune: PREFETCH_AT = 16, 28
#include <cuda.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <cstdint>
#include <cstdio>
#include <mutex>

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
DEV void bar_arrive(uint32_t bar) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(bar) : "memory"); }
DEV void fence_proxies() { asm volatile("fence.proxy.async;" ::: "memory"); }
DEV void prefetch_box(const CUtensorMap* map, int x, int y) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(map), "r"(x), "r"(y) : "memory");
}
DEV void tma_store(const CUtensorMap* map, uint32_t src, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];" ::"l"(map), "r"(src), "r"(x),
               "r"(y) : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}
template <int THREADS>
DEV void named_sync(uint32_t id) { asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(THREADS) : "memory"); }
template <int THREADS>
DEV void named_arrive(uint32_t id) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(THREADS) : "memory"); }
DEV void pass_turn(uint32_t id, uint32_t active) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %1, 0;\n@p bar.arrive %0, 256;\n}" ::"r"(id), "r"(active) : "memory");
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
// A has the 128-byte swizzle, and B_HIGH is the high word of B's descriptor.
template <int B_HIGH>
DEV void wgmma144(float (&d)[72], uint32_t a, uint32_t a_off, uint32_t b, uint32_t b_off) {
  asm volatile(
      "{\n.reg .pred p;\n.reg .b32 la, lb, ha, hb;\n.reg .b64 da, db;\n"
      "setp.ne.b32 p, %76, 0;\n"
      "add.u32 la, %72, %73;\nadd.u32 lb, %74, %75;\nmov.b32 ha, 0x40000040;\nmov.b32 hb, %77;\n"
      "mov.b64 da, {la, ha};\nmov.b64 db, {lb, hb};\n"
      "wgmma.mma_async.sync.aligned.m64n144k16.f32.f16.f16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "
      "%64, %65, %66, %67, %68, %69, %70, %71}, "
      "da, db, p, 1, 1, 0, 0;\n}"
      : D8(0), D8(8), D8(16), D8(24), D8(32), D8(40), D8(48), D8(56), D8(64)
      : "r"(a), "r"(a_off), "r"(b), "r"(b_off), "r"(1), "n"(B_HIGH)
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
          const half* b1, uint32_t* __restrict__ counters) {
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
  if (blockIdx.x == 0 && tid < 88) counters[tid] = 0;  // 22 token blocks x 4 rounds, for mlp_stream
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

// ---------------------------------------------------------------- both products, GELU, scale and residual
constexpr int STAGES = 6, W_STAGE = 16384, T_STAGE = 144 * 128, STAGE = W_STAGE + T_STAGE;
constexpr int M_FULL = STAGES * STAGE;
constexpr int M_EMPTY = M_FULL + 8 * STAGES;
constexpr int M_READY = M_EMPTY + 8 * STAGES;  // four one-shot barriers: a round of H is complete
constexpr int M_BYTES = M_FULL + 128 + 1024;
static_assert(M_BYTES <= 232448 && STAGE % 1024 == 0, "shared memory");
// Named barriers: a warpgroup's turn (2), a round's H is stored (4), and the output tile is staged.
constexpr int BAR_TURN = 1, BAR_STORED = 3, BAR_OUT = 7;

// max(x, 0) - |x| Phi(-|x|), with a polynomial for log2 Phi that falls without bound.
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

// This warp's 16 hidden rows of 144 tokens: each group of 8 tokens is stored as two core matrices.
DEV void gelu_store(const float (&v)[72], uint32_t* dst) {
#pragma unroll
  for (int part = 0; part < 6; ++part) {
    uint32_t packed[6], turned[6];
#pragma unroll
    for (int i = 0; i < 6; ++i) packed[i] = pack2(gelu(v[12 * part + 2 * i]), gelu(v[12 * part + 2 * i + 1]));
#pragma unroll
    for (int i = 0; i < 6; ++i)
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(turned[i]) : "r"(packed[i]));
#pragma unroll
    for (int i = 0; i < 6; ++i) dst[(3 * part + (i >> 1)) * 256 + (i & 1) * 32] = turned[i];
  }
}

// A thread's four rows of a 128-row tile.
DEV void load_rows(unsigned short (&raw)[4], const half* p) {
  raw[0] = load_half(p);
  raw[1] = load_half(p + 8);
  raw[2] = load_half(p + 64);
  raw[3] = load_half(p + 72);
}

DEV void start_with_bias(float (&lo)[72], float (&hi)[72], const unsigned short (&raw)[4]) {
  const float v0 = to_float(raw[0]), v1 = to_float(raw[1]), v2 = to_float(raw[2]), v3 = to_float(raw[3]);
#pragma unroll
  for (int i = 0; i < 72; ++i) {
    lo[i] = (i & 2) ? v1 : v0;
    hi[i] = (i & 2) ? v3 : v2;
  }
  pin(lo);
  pin(hi);
}

// One tile's products, from slot 0 and parity 0. The caller waits for the last step and releases its slot.
template <bool DOWN>
DEV void products(float (&lo)[72], float (&hi)[72], uint32_t base, uint32_t remote, uint32_t signals, uint32_t next_turn) {
  constexpr int LAPS = DOWN ? 8 : 2, B_HIGH = DOWN ? 0x40 : 0x40000040, B_STEP = DOWN ? 16 : 2;
  const uint32_t w_desc = descriptor(base, 1), t_desc = descriptor(base + W_STAGE, DOWN ? 8 : 1);
#pragma unroll 1
  for (int lap = 0; lap < LAPS; ++lap) {
#pragma unroll
    for (int s = 0; s < STAGES; ++s) {
      bar_wait(base + M_FULL + 8 * s, lap & 1);
      // All of this tile's stages have landed, so the other warpgroup may begin to wait for its own.
      if (!DOWN && s == STAGES - 1) pass_turn(next_turn, lap == LAPS - 1);
      const int at = s * (STAGE / 16);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < RELEASE_AFTER; ++k) {
        wgmma144<B_HIGH>(lo, w_desc, at + 2 * k, t_desc, at + B_STEP * k);
        wgmma144<B_HIGH>(hi, w_desc, at + 512 + 2 * k, t_desc, at + B_STEP * k);
      }
      wgmma_commit();
      wgmma_wait<1>();
      release(remote + 8 * ((s + STAGES - 1) % STAGES), (s > 0 || lap > 0) ? signals : 0u);
#if RELEASE_AFTER < 4
      wgmma_fence();
#pragma unroll
      for (int k = RELEASE_AFTER; k < 4; ++k) {
        wgmma144<B_HIGH>(lo, w_desc, at + 2 * k, t_desc, at + B_STEP * k);
        wgmma144<B_HIGH>(hi, w_desc, at + 512 + 2 * k, t_desc, at + B_STEP * k);
      }
      wgmma_commit();
#endif
    }
  }
}

DEV void load_residual(uint32_t (&r)[9][4], uint32_t spot) {
#pragma unroll
  for (int s = 0; s < 9; ++s)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[s][0]), "=r"(r[s][1]), "=r"(r[s][2]), "=r"(r[s][3]) : "r"(spot + 2048 * s) : "memory");
}

// residual + scale * sum, written over the residual.
DEV void stage_output(const float (&acc)[72], const uint32_t (&r)[9][4], uint32_t spot, float scale0, float scale1) {
#pragma unroll
  for (int s = 0; s < 9; ++s) {
    uint32_t y[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float g = (i & 1) ? scale1 : scale0;
      const float2 v = unpack2(r[s][i]);
      y[i] = pack2(fmaf(acc[8 * s + 2 * i], g, v.x), fmaf(acc[8 * s + 2 * i + 1], g, v.y));
    }
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(spot + 2048 * s), "r"(y[0]),
                 "r"(y[1]), "r"(y[2]), "r"(y[3]) : "memory");
  }
}

__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
mlp_stream(const __grid_constant__ CUtensorMap map_xn, const __grid_constant__ CUtensorMap map_w1,
           const __grid_constant__ CUtensorMap map_w2, const __grid_constant__ CUtensorMap map_res,
           const __grid_constant__ CUtensorMap map_out, uint32_t* hidden, uint32_t* counters, const half* b1,
           const half* w2, const half* b2, const half* scale) {
  extern __shared__ __align__(128) unsigned char mlp_smem[];
  const uint32_t base = (smem_addr(mlp_smem) + 1023) & ~1023u;
  const int tid = threadIdx.x, block = blockIdx.x, rank = block & 1;
  const int wg = __shfl_sync(0xffffffffu, tid >> 7, 0);
  const int token_block = block / 6, j = block % 6;
  const int token = token_block * 144, channel = j * 128;

  if (tid == 256) {
    prefetch_map(&map_w1);
    prefetch_map(&map_xn);
  }
  if (tid == 0) {
#pragma unroll
    for (int s = 0; s < STAGES; ++s) {
      bar_init(base + M_FULL + 8 * s, 1);
      bar_init(base + M_EMPTY + 8 * s, 8);
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) bar_init(base + M_READY + 8 * r, 1);
    fence_init();
  }
  __syncthreads();
  cluster_arrive();
  cluster_wait();

  if (wg == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (tid == 256) {
      // The producer. Each block loads its own weights, and half of the tokens for both.
      const uint32_t t_dst = base + W_STAGE + rank * (T_STAGE / 2);
      const int my_token = token + rank * 72;
#pragma unroll 1
      for (int s = 0; s < STAGES; ++s) {
        bar_expect(base + M_FULL + 8 * s, STAGE);
        tma_load(base + s * STAGE, &map_w1, base + M_FULL + 8 * s, 64 * s, channel);
        if (s == 1) {
          // The first two stages are made whole before the other weights queue up.
          wait_for_previous();
          tma_multicast(t_dst, &map_xn, base + M_FULL, 0, my_token);
        }
        if (s >= 1) tma_multicast(t_dst + s * STAGE, &map_xn, base + M_FULL + 8 * s, 64 * s, my_token);
      }
#pragma unroll 1
      for (int lap = 1; lap < 8; ++lap) {
        const int row = (lap >> 1) * 768 + channel;
        if (lap == 6) prefetch_map(&map_w2);
#pragma unroll 1
        for (int s = 0; s < STAGES; ++s) {
          const uint32_t full = base + M_FULL + 8 * s;
          const int k = 64 * ((lap & 1) * STAGES + s);
          bar_wait(base + M_EMPTY + 8 * s, (lap & 1) ^ 1);
          bar_expect(full, STAGE);
          tma_multicast(t_dst + s * STAGE, &map_xn, full, k, my_token);
          tma_load(base + s * STAGE, &map_w1, full, k, row);
          const unsigned piece = lap * STAGES + s - PREFETCH_AT;
          if (piece < 18 && block < 128) prefetch_l2(w2 + block * SHARE + piece * 1024, 2048);
          if (piece == 0 && block == 128) {
            prefetch_l2(b2, CH * 2);
            prefetch_l2(scale, CH * 2);
          }
        }
      }
      const unsigned char* src = reinterpret_cast<const unsigned char*>(hidden) + token_block * T_STAGE + rank * (T_STAGE / 2);
#pragma unroll 1
      for (int lap = 0; lap < 8; ++lap) {
        if ((lap & 1) == 0) bar_wait(base + M_READY + 8 * (lap >> 1), 0);
#pragma unroll 1
        for (int s = 0; s < STAGES; ++s) {
          const uint32_t full = base + M_FULL + 8 * s;
          bar_wait(base + M_EMPTY + 8 * s, (lap & 1) ^ 1);
          bar_expect(full, STAGE);
          bulk_multicast(t_dst + s * STAGE, src, T_STAGE / 2, full);
          tma_load(base + s * STAGE, &map_w2, full, 64 * (lap * STAGES + s), channel);
          src += GROUPS * 1024;
        }
        if (lap == 4) {
          prefetch_map(&map_res);
          prefetch_map(&map_out);
        }
        if (lap == 5 || lap == 6) prefetch_box(&map_res, channel + 64 * (lap - 5), token);
      }
      // Wait for the last releases of both blocks. The first two freed stages take the residual.
#pragma unroll 1
      for (int s = 0; s < STAGES; ++s) {
        bar_wait(base + M_EMPTY + 8 * s, 1);
        if (s < 2) {
          bar_expect(base + M_FULL + 8 * s, T_STAGE);
          tma_load(base + s * STAGE, &map_res, base + M_FULL + 8 * s, channel + 64 * s, token);
        }
      }
    } else if ((tid >> 5) == 9) {
      // The watcher publishes this block's tile of each round, and tells the producer when all six are there.
      wait_for_previous();
#pragma unroll 1
      for (int r = 0; r < 4; ++r) {
        __syncwarp();
        named_sync<160>(BAR_STORED + r);
        if (tid == 288) {
          uint32_t* counter = counters + token_block * 4 + r;
          fence_proxies();
          asm volatile("fence.acq_rel.gpu;" ::: "memory");
          asm volatile("red.relaxed.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(1) : "memory");
          while (true) {
            uint32_t seen;
            asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
            if (seen >= 6) break;
            __nanosleep(200);
          }
          fence_proxies();
          bar_arrive(base + M_READY + 8 * r);
        }
      }
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const int lane = tid & 31, warp = (tid >> 5) & 3;
    const int row = channel + warp * 16 + (lane >> 2);
    const uint32_t remote = in_block(base + M_EMPTY, lane & 1), signals = lane < 2;
    unsigned short raw_bias[4];
    load_rows(raw_bias, b1 + wg * 768 + row);

#pragma unroll 1
    for (int t = 0; t < 2; ++t) {
      const int r = 2 * t + wg;
      float lo[72], hi[72];
      start_with_bias(lo, hi, raw_bias);
      load_rows(raw_bias, (t == 0 ? b1 + (wg + 2) * 768 : b2) + row);  // for the next turn
      if (r > 0) named_sync<256>(BAR_TURN + wg);
      products<false>(lo, hi, base, remote, signals, BAR_TURN + (wg ^ 1));
      wgmma_wait<0>();
      pin(lo);
      pin(hi);
      release(remote + 8 * (STAGES - 1), signals);

      uint32_t* dst = hidden + ((6 * r + j) * 2 * GROUPS + token_block * 18) * 256 + warp * 64 + lane;
      gelu_store(lo, dst);
      gelu_store(hi, dst + GROUPS * 256);
      named_arrive<160>(BAR_STORED + r);
    }

    if (wg == 0) {
      float lo[72], hi[72];
      start_with_bias(lo, hi, raw_bias);
      unsigned short raw_scale[4];
      load_rows(raw_scale, scale + row);
      named_sync<256>(BAR_TURN);
      products<true>(lo, hi, base, remote, signals, 0);

      // The first half of the residual is read while the last products finish.
      const uint32_t spot = base + (8 * (lane >> 4) + (lane & 7)) * 128 + (((2 * warp + ((lane >> 3) & 1)) ^ (lane & 7)) << 4);
      uint32_t res[9][4];
      bar_wait(base + M_FULL, 0);
      load_residual(res, spot);
      wgmma_wait<0>();
      pin(lo);
      pin(hi);
      release(remote + 8 * (STAGES - 1), signals);

      stage_output(lo, res, spot, to_float(raw_scale[0]), to_float(raw_scale[1]));
      fence_async();
      named_sync<128>(BAR_OUT);
      if (tid == 0) tma_store(&map_out, base, channel, token);
      __syncwarp();

      bar_wait(base + M_FULL + 8, 0);
      load_residual(res, spot + STAGE);
      stage_output(hi, res, spot + STAGE, to_float(raw_scale[2]), to_float(raw_scale[3]));
      fence_async();
      named_sync<128>(BAR_OUT);
      if (tid == 0) {
        tma_store(&map_out, base + STAGE, channel + 64, token);
        asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
      }
    }
  }
}

// ---------------------------------------------------------------- host
// Tensor maps of one shape, by address. A map holds only an address and sizes, never values.
constexpr int CACHED = 64;
struct MapCache {
  CUtensorMap maps[CACHED];
  const void* keys[CACHED];
  int next;
};

static const CUtensorMap* find_map(MapCache& cache, const half* p, int cols, int rows, int box_rows) {
  for (int i = 0; i < CACHED; ++i)
    if (cache.keys[i] == p) return &cache.maps[i];
  const int slot = cache.next;
  cache.next = (slot + 1) % CACHED;
  const cuuint64_t dims[2] = {(cuuint64_t)cols, (cuuint64_t)rows}, strides[1] = {(cuuint64_t)cols * 2};
  const cuuint32_t box[2] = {64, (cuuint32_t)box_rows}, steps[2] = {1, 1};
  const CUresult r = cuTensorMapEncodeTiled(&cache.maps[slot], CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, (void*)p, dims, strides, box,
                                            steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (r != CUDA_SUCCESS) fprintf(stderr, "cuTensorMapEncodeTiled failed: %d\n", (int)r);
  cache.keys[slot] = r == CUDA_SUCCESS ? p : nullptr;
  return &cache.maps[slot];
}

// scratch holds xn (3136 x 768 halves), H (3168 x 3072 halves) and the counters.
extern "C" void convnext_layer(long long x_address, long long y_address, const half* cw, const half* cb, const half* gamma,
                               const half* beta, const half* w1, const half* b1, const half* w2, const half* b2,
                               const half* scale, half* scratch, cudaStream_t stream) {
  static std::mutex guard;
  static MapCache xn_maps, w1_maps, w2_maps, res_maps, out_maps;
  static bool prepared = false;
  std::lock_guard<std::mutex> lock(guard);
  if (!prepared) {
    cudaFuncSetAttribute(dwconv_ln, cudaFuncAttributeMaxDynamicSharedMemorySize, C_BYTES);
    cudaFuncSetAttribute(mlp_stream, cudaFuncAttributeMaxDynamicSharedMemorySize, M_BYTES);
    prepared = true;
  }
  const half* x = reinterpret_cast<const half*>(x_address);
  const half* y = reinterpret_cast<const half*>(y_address);
  half* xn = scratch;
  uint32_t* hidden = reinterpret_cast<uint32_t*>(scratch + TOKENS * CH);
  uint32_t* counters = hidden + 48 * GROUPS * 256;

  dwconv_ln<<<128, 416, C_BYTES, stream>>>(x, cw, cb, gamma, beta, xn, w1, b1, counters);

  const CUtensorMap* map_xn = find_map(xn_maps, xn, CH, TOKENS, 72);
  const CUtensorMap* map_w1 = find_map(w1_maps, w1, CH, HID, 128);
  const CUtensorMap* map_w2 = find_map(w2_maps, w2, HID, CH, 128);
  const CUtensorMap* map_res = find_map(res_maps, x, CH, TOKENS, 144);
  const CUtensorMap* map_out = find_map(out_maps, y, CH, TOKENS, 144);

  cudaLaunchAttribute attribute;
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(132);
  config.blockDim = dim3(384);
  config.stream = stream;
  config.attrs = &attribute;
  config.numAttrs = 1;
  config.dynamicSmemBytes = M_BYTES;
  cudaLaunchKernelEx(&config, mlp_stream, *map_xn, *map_w1, *map_w2, *map_res, *map_out, hidden, counters, b1, w2, b2, scale);
}
