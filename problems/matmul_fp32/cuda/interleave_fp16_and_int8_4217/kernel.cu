// FP32 product from one FP16 and one INT8 product, with no prepass:
// x' = p x, h = fp16(x'), q = int8(g (h + 512 (x' - h))), C = (511 ga gb Ha Hb + Qa Qb) / (512 ga gb pa pb).
// p and g come from a sampled rms, so each matrix is taken to have one scale throughout.
// Persistent 128x256 tiles, 4 TMA stages of 48 KB (k = 64 in FP16, k = 128 in INT8), clusters of 2 with B multicast.
// Each of the four waves covers a quadrant of C. Spare warps split the inputs in units of 16x128, in slabs of 128 k.
// Wave 0 alternates FP16 and INT8 over CHUNKS pieces of K, so that its demand matches the splitters' pace.
// DEFER: the last quarter of a tile stays in registers and is drained under the next tile's products.
// FRONT: units that each consumer warp splits at the start. PUBLISH_FIRST: publish a unit before the next loads.
// arch: sm_90a
// tune: CHUNKS = 4, 2
// tune: DEFER = 1, 0
// tune: PUBLISH_FIRST = 0, 1
// tune: FRONT = 1, 2
#include <cuda.h>
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cstdint>

constexpr int DIM = 4096, PLANE = DIM * DIM;
constexpr int WS_QA = 4 * PLANE, WS_QB = 5 * PLANE;  // workspace bytes: Ha, Hb, Qa, Qb
constexpr int STAGES = 4, A_BYTES = 16384, STAGE_BYTES = 49152;
constexpr int OFF_OUT = STAGES * STAGE_BYTES, OFF_BAR = OFF_OUT + 32768, SMEM = OFF_BAR + 128;
constexpr int BLOCKS = 128, SPLIT_WARPS = 3 * BLOCKS, CONSUMER_WARPS = 8 * BLOCKS;
constexpr int UNITS = 16384, COUNTER_STRIDE = 32;
constexpr int PRODUCER_REGS = DEFER ? 104 : 136, CONSUMER_REGS = DEFER ? 200 : 184;
constexpr float MAGIC = 12582912.f;  // adding 1.5 * 2^23 leaves the rounded value in the low mantissa bits

struct State {
  unsigned done[96 * COUNTER_STRIDE];  // finished units of 32 slabs, for each of waves 0, 1 and 2
  float p[2], g[2];
};
struct Maps {
  CUtensorMap ha, hb, qa, qb, c, a, b;
};

#define DEV __device__ __forceinline__

// Block 0 samples A and block 1 samples B.
__global__ void __launch_bounds__(256)
find_scales(const float* __restrict__ a, const float* __restrict__ b, State* state) {
  __shared__ double sums[8];
  asm volatile("griddepcontrol.launch_dependents;");
  const int t = threadIdx.x, is_b = blockIdx.x;
  const float* src = is_b ? b : a;
  float4 v[4];
#pragma unroll
  for (int i = 0; i < 4; i++)
    v[i] = __ldg(reinterpret_cast<const float4*>(src + (16 * t + (t & 15)) * DIM + ((t * 149) & 255) * 16) + i);
  if (t < 48) state->done[(48 * is_b + t) * COUNTER_STRIDE] = 0;
  double sum = 0.0;
#pragma unroll
  for (int i = 0; i < 4; i++)
    sum += ((double)v[i].x * v[i].x + (double)v[i].y * v[i].y) + ((double)v[i].z * v[i].z + (double)v[i].w * v[i].w);
#pragma unroll
  for (int d = 16; d; d >>= 1) sum += __shfl_xor_sync(0xffffffffu, sum, d);
  if ((t & 31) == 0) sums[t >> 5] = sum;
  __syncthreads();
  if (t == 0) {
#pragma unroll
    for (int i = 1; i < 8; i++) sum += sums[i];
    const float rms = (float)sqrt(sum * (1.0 / 4096.0));
    const int e = min(max(__float_as_int(rms) >> 23, 4), 253);
    const float p = rms > 0.f ? __int_as_float((256 - e) << 23) : 1.f;  // p * rms lies in [4, 8)
    state->p[is_b] = p;
    state->g[is_b] = 28.f / fmaxf(p * rms, 4.f);
  }
}

// ---------------------------------------------------------------- splitting

struct Scales {
  float pa, pb, ga, gb;
};
DEV Scales wait_for_scales(const State* state) {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  const volatile State* s = state;
  Scales r;
  r.pa = s->p[0];
  r.pb = s->p[1];
  r.ga = s->g[0];
  r.gb = s->g[1];
  return r;
}

// Units 0..8191: the first halves of A (rows) and B (columns); then B's second half; then A's.
struct Unit {
  int is_b, row, col, counter;
};
DEV Unit get_unit(int u) {
  const bool first = u < 8192;
  const int j = u & 127, slab = first ? u >> 8 : (u >> 7) & 31, shift = first ? 0 : 2048;
  Unit r;
  r.is_b = first ? (u >> 7) & 1 : (int)(u < 12288);
  r.row = r.is_b ? 128 * slab + 16 * (j >> 4) : shift + 16 * j;
  r.col = r.is_b ? shift + 128 * (j & 15) : 128 * slab;
  r.counter = first ? slab : (u >> 7) - 32;
  return r;
}
DEV void prefetch_unit(int u, const Maps& maps, int lane) {
  if (u < UNITS && lane == 0) {
    const Unit t = get_unit(u);
    const CUtensorMap* map = t.is_b ? &maps.b : &maps.a;
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];"
                 ::"l"(map), "r"(t.col), "r"(t.row) : "memory");
  }
  __syncwarp();
}
DEV void load_unit(float4 (&v)[16], int u, const float* a, const float* b, int lane) {
  const Unit t = get_unit(u);
  const float* src = (t.is_b ? b : a) + t.row * DIM + t.col + 4 * lane;
#pragma unroll
  for (int i = 0; i < 16; i++)
    asm volatile("ld.global.cs.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(v[i].x), "=f"(v[i].y), "=f"(v[i].z), "=f"(v[i].w) : "l"(src + i * DIM) : "memory");
}
DEV int round_small(float v) { return (int)(__float_as_uint(__fadd_rn(v, MAGIC)) - 0x4B400000u); }
DEV uint32_t split_pair(float x, float y, float gx, float gh, int& qx, int& qy) {
  const half2 h = __floats2half2_rn(x, y);
  const float2 f = __half22float2(h);
  qx = round_small(fmaf(f.x, gh, x * gx));
  qy = round_small(fmaf(f.y, gh, y * gx));
  return *reinterpret_cast<const uint32_t*>(&h);
}
DEV void store_unit(const float4 (&v)[16], const Unit& t, const Scales& s, unsigned char* ws, int lane) {
  const float p = t.is_b ? s.pb : s.pa, g = t.is_b ? s.gb : s.ga;
  const float gx = 512.f * g, gh = -511.f * g;
  const int n = t.col + 4 * lane, offset = t.row * DIM + n;
  half* high = reinterpret_cast<half*>(ws) + t.is_b * PLANE + offset;
  uint32_t w[16];
#pragma unroll
  for (int i = 0; i < 16; i++) {
    int q0, q1, q2, q3;
    uint2 h;
    h.x = split_pair(v[i].x * p, v[i].y * p, gx, gh, q0, q1);
    h.y = split_pair(v[i].z * p, v[i].w * p, gx, gh, q2, q3);
    *reinterpret_cast<uint2*>(high + i * DIM) = h;
    asm("{\n.reg .b32 t;\ncvt.pack.sat.s8.s32.b32 t, %4, %3, 0;\ncvt.pack.sat.s8.s32.b32 %0, %2, %1, t;\n}"
        : "=r"(w[i]) : "r"(q0), "r"(q1), "r"(q2), "r"(q3));
  }
  if (t.is_b) {
    // Qb is [n / 256][k / 16][n % 256][16 bytes]: transpose 4x4 blocks of bytes.
    uint32_t c[4][4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const uint32_t t0 = __byte_perm(w[4 * i], w[4 * i + 1], 0x5140);
      const uint32_t t1 = __byte_perm(w[4 * i], w[4 * i + 1], 0x7362);
      const uint32_t t2 = __byte_perm(w[4 * i + 2], w[4 * i + 3], 0x5140);
      const uint32_t t3 = __byte_perm(w[4 * i + 2], w[4 * i + 3], 0x7362);
      c[0][i] = __byte_perm(t0, t2, 0x5410);
      c[1][i] = __byte_perm(t0, t2, 0x7632);
      c[2][i] = __byte_perm(t1, t3, 0x5410);
      c[3][i] = __byte_perm(t1, t3, 0x7632);
    }
    uint4* dst = reinterpret_cast<uint4*>(ws + WS_QB) + ((n >> 8) * 256 + (t.row >> 4)) * 256 + (n & 255);
#pragma unroll
    for (int i = 0; i < 4; i++) dst[i] = make_uint4(c[i][0], c[i][1], c[i][2], c[i][3]);
  } else {
    unsigned char* dst = ws + WS_QA + offset;
#pragma unroll
    for (int i = 0; i < 16; i++) *reinterpret_cast<uint32_t*>(dst + i * DIM) = w[i];
  }
}
DEV void publish_unit(const Unit& t, State* state, int lane) {
  asm volatile("fence.proxy.async.global;" ::: "memory");
  __syncwarp();
  if (lane == 0)
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;"
                 ::"l"(&state->done[t.counter * COUNTER_STRIDE]) : "memory");
  __syncwarp();
}

// ---------------------------------------------------------------- products

DEV void bar_wait(uint32_t bar, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred p;\n"
      "WAIT_LOOP:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@p bra WAIT_DONE;\n"
      "bra WAIT_LOOP;\n"
      "WAIT_DONE:\n}" ::"r"(bar), "r"(parity) : "memory");
}
DEV void remote_arrive(uint32_t bar, int active) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.s32 p, %1, 0;\n@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}"
               ::"r"(bar), "r"(active) : "memory");
}
DEV void cluster_sync() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}
DEV void tma_load(uint32_t dst, const CUtensorMap* map, uint32_t bar, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               ::"r"(dst), "l"(map), "r"(bar), "r"(x), "r"(y) : "memory");
}
DEV void tma_multicast(uint32_t dst, const CUtensorMap* map, uint32_t bar, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
               "[%0], [%1, {%3, %4}], [%2], %5;"
               ::"r"(dst), "l"(map), "r"(bar), "r"(x), "r"(y), "h"((unsigned short)3) : "memory");
}
// Waits until stage k & 3 is free in both blocks, and arms its full barrier.
DEV void claim_stage(uint32_t full, uint32_t empty, int k) {
  bar_wait(empty + 8 * (k & 3), ((k >> 2) & 1) ^ 1);
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(full + 8 * (k & 3)), "r"(STAGE_BYTES) : "memory");
}
DEV void pin(uint32_t (&d)[128]) {
#pragma unroll
  for (int i = 0; i < 128; i++) asm volatile("" : "+r"(d[i])::"memory");
}

#define ACC8(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3]), \
                "+r"(d[i + 4]), "+r"(d[i + 5]), "+r"(d[i + 6]), "+r"(d[i + 7])
#define ACC32(i) ACC8(i), ACC8(i + 8), ACC8(i + 16), ACC8(i + 24)
#define ACC_LIST                                                                                     \
  "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "                          \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "                 \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "                 \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "                 \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "                 \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "                 \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, "     \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127}, "

DEV void wgmma_f16(uint32_t (&d)[128], uint32_t a_lo, uint32_t b_lo, int accumulate) {
  asm volatile(
      "{\n.reg .pred p;\n.reg .b64 da, db;\nsetp.ne.b32 p, %131, 0;\n"
      "mov.b64 da, {%128, %130};\nmov.b64 db, {%129, %130};\n"
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 " ACC_LIST "da, db, p, 1, 1, 0, 1;\n}"
      : ACC32(0), ACC32(32), ACC32(64), ACC32(96)
      : "r"(a_lo), "r"(b_lo), "r"(0x40000040u), "r"(accumulate));
}
// A has the 128-byte swizzle; B has none, and a stride offset of 128.
DEV void wgmma_s8(uint32_t (&d)[128], uint32_t a_lo, uint32_t b_lo) {
  asm volatile(
      "{\n.reg .pred p;\n.reg .b64 da, db;\nsetp.eq.b32 p, 0, 0;\n"
      "mov.b64 da, {%128, %130};\nmov.b64 db, {%129, %131};\n"
      "wgmma.mma_async.sync.aligned.m64n256k32.s32.s8.s8 " ACC_LIST "da, db, p;\n}"
      : ACC32(0), ACC32(32), ACC32(64), ACC32(96)
      : "r"(a_lo), "r"(b_lo), "r"(0x40000040u), "r"(8u));
}

// Stages [begin, end) of one kind. Both bounds are multiples of 8: an even number of trips round the ring.
// `between(k)` runs while the products of stage k are in flight, and must not touch the accumulators.
template <bool INT8, class Between>
DEV void run_pass(uint32_t (&acc)[128], int begin, int end, uint32_t desc_a, uint32_t desc_b, uint32_t full,
                  uint32_t release, int lane, Between between) {
  pin(acc);
  int k = begin;
#pragma unroll 1
  do {
    const int s = k & 3;
    const uint32_t da = desc_a + s * (STAGE_BYTES / 16), db = desc_b + s * (STAGE_BYTES / 16);
    bar_wait(full + 8 * s, (k >> 2) & 1);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if constexpr (INT8) wgmma_s8(acc, da + 2 * i, db + 512 * i);
      else wgmma_f16(acc, da + 2 * i, db + 128 * i, i > 0 ? 1 : k);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    remote_arrive(release + 8 * ((k + 3) & 3), lane < 2 && k > begin);
    between(k);
  } while (++k < end);
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(acc);
  remote_arrive(release + 8 * 3, lane < 2);
}

// Quadrants in the order (0,0), (0,1), (1,1), (1,0).
DEV int tile_row(int wave) { return (wave >> 1) * 2048 + (blockIdx.x & 15) * 128; }
DEV int tile_col(int wave) { return ((wave ^ (wave >> 1)) & 1) * 2048 + (blockIdx.x >> 4) * 256; }
// FP16 stages in one chunk of K.
DEV int chunk_stages(int wave) { return wave == 0 ? 64 / CHUNKS : 64; }

// ---------------------------------------------------------------- output

DEV void finish_piece(float (&x)[16], const uint32_t (&acc)[128], int j, float factor) {
#pragma unroll
  for (int i = 0; i < 16; i++) x[i] = __int2float_rn((int)acc[16 * j + i]) * factor;
}
// Warp w sends piece j (16x32) of a wave's tile through one of its two swizzled 2 KB buffers.
DEV void drain_piece(const float (&x)[16], int j, int wave, uint32_t base, const CUtensorMap* map, int w, int lane) {
  const uint32_t buffer = base + OFF_OUT + w * 4096 + (j & 1) * 2048;
  const int g = lane >> 2, q = lane & 3;
  asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const uint32_t p = buffer + g * 128 + (((2 * i + (q >> 1)) ^ g) << 4) + 8 * (q & 1);
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(p), "f"(x[4 * i]), "f"(x[4 * i + 1]) : "memory");
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(p + 1024), "f"(x[4 * i + 2]), "f"(x[4 * i + 3]) : "memory");
  }
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncwarp();
  if (lane == 0) {
    const uint64_t evict_first = 0x12F0000000000000ull;
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3}], [%1], %4;"
                 ::"l"(map), "r"(buffer), "r"(tile_col(wave) + 32 * j), "r"(tile_row(wave) + 16 * w), "l"(evict_first)
                 : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }
  __syncwarp();
}

__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
gemm(const __grid_constant__ Maps maps, const float* a, const float* b, unsigned char* ws, State* state) {
  extern __shared__ __align__(1024) unsigned char smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const uint32_t full = base + OFF_BAR, empty = full + 8 * STAGES;
  const int warp = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0), lane = threadIdx.x & 31;

  if (threadIdx.x == 0) {
#pragma unroll
    for (int s = 0; s < STAGES; s++) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(full + 8 * s) : "memory");
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 16;" ::"r"(empty + 8 * s) : "memory");
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  cluster_sync();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGS));
    if (warp == 0) {
      // The producer: all lanes poll the slab counters, and lane 0 issues the loads.
      if (lane == 0) {
        asm volatile("prefetch.tensormap [%0];" ::"l"(&maps.ha) : "memory");
        asm volatile("prefetch.tensormap [%0];" ::"l"(&maps.hb) : "memory");
        asm volatile("prefetch.tensormap [%0];" ::"l"(&maps.qa) : "memory");
        asm volatile("prefetch.tensormap [%0];" ::"l"(&maps.qb) : "memory");
        asm volatile("prefetch.tensormap [%0];" ::"l"(&maps.c) : "memory");
      }
      __syncwarp();
      asm volatile("griddepcontrol.wait;" ::: "memory");
      const int rank = blockIdx.x & 1;
#pragma unroll 1
      for (int wave = 0; wave < 4; wave++) {
        const int row = tile_row(wave), col = tile_col(wave), length = chunk_stages(wave);
        const unsigned target = wave == 0 ? 256 : 128;
        int ready = wave == 3 ? 32 : 0;  // slabs known to be complete
#pragma unroll 1
        for (int begin = 0; begin < 64; begin += length) {
          const int end = begin + length;
#pragma unroll 1
          for (int k = begin; k < end; k++) {
            if ((k >> 1) >= ready) {
              const unsigned* flag = &state->done[(32 * wave + lane) * COUNTER_STRIDE];
              do {
                unsigned count;
                asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(flag) : "memory");
                const unsigned missing = __ballot_sync(0xffffffffu, count < target);
                ready = missing ? __ffs(missing) - 1 : 32;
              } while ((k >> 1) >= ready);
              __syncwarp();
              asm volatile("fence.proxy.async.global;" ::: "memory");
            }
            if (lane == 0) {
              const uint32_t bar = full + 8 * (k & 3), dst = base + (k & 3) * STAGE_BYTES;
              claim_stage(full, empty, k);
              tma_load(dst, &maps.ha, bar, k * 64, row);
#pragma unroll
              for (int i = 0; i < 2; i++) {
                const int box = 2 * rank + i;
                tma_multicast(dst + A_BYTES + box * 8192, &maps.hb, bar, col + box * 64, k * 64);
              }
            }
            __syncwarp();
          }
          if (lane == 0) {
#pragma unroll 1
            for (int k = begin >> 1; k < (end >> 1); k++) {
              const uint32_t bar = full + 8 * (k & 3), dst = base + (k & 3) * STAGE_BYTES;
              claim_stage(full, empty, k);
              tma_load(dst, &maps.qa, bar, k * 128, row);
              tma_multicast(dst + A_BYTES + rank * 16384, &maps.qb, bar, 0, (col >> 8) * 1024 + k * 32 + rank * 16);
            }
          }
          __syncwarp();
        }
      }
    } else {
      // The splitters, with one round of L2 prefetch ahead of their loads.
      int u = FRONT * CONSUMER_WARPS + (warp - 1) * BLOCKS + blockIdx.x;
      float4 v[16];
      load_unit(v, u, a, b, lane);
      const Scales scales = wait_for_scales(state);
      prefetch_unit(u + SPLIT_WARPS, maps, lane);
#pragma unroll 1
      while (true) {
        const Unit t = get_unit(u);
        store_unit(v, t, scales, ws, lane);
        u += SPLIT_WARPS;
        if (u >= UNITS) {
          publish_unit(t, state, lane);
          break;
        }
        if (!PUBLISH_FIRST) load_unit(v, u, a, b, lane);
        prefetch_unit(u + SPLIT_WARPS, maps, lane);
        publish_unit(t, state, lane);
        if (PUBLISH_FIRST) load_unit(v, u, a, b, lane);
      }
    }
    __syncwarp();
    cluster_sync();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGS));
    const int w = warp - 4;
    const CUtensorMap* map_c = &maps.c;

    // The consumers split the first slabs before their accumulators are live.
    float to_fixed, to_float, factor;
    {
      const int first = w * BLOCKS + blockIdx.x;
      float4 v[16];
      load_unit(v, first, a, b, lane);
      const Scales scales = wait_for_scales(state);
#pragma unroll
      for (int i = 0; i < FRONT; i++) {
        const Unit t = get_unit(first + i * CONSUMER_WARPS);
        store_unit(v, t, scales, ws, lane);
        if (i + 1 < FRONT) load_unit(v, first + (i + 1) * CONSUMER_WARPS, a, b, lane);
        publish_unit(t, state, lane);
      }
      const float gg = scales.ga * scales.gb;
      to_fixed = gg * (511.f / 512.f);
      const float r = __fdividef(1.f, to_fixed);  // one Newton step makes it accurate to the last bit
      to_float = fmaf(fmaf(-to_fixed, r, 1.f), r, r) * (1.f / 512.f);
      factor = __fdividef(__fdividef(__fdividef(1.f / 512.f, gg), scales.pa), scales.pb);
    }

    uint32_t release;  // lanes 0 and 1 free a stage in blocks 0 and 1 of the cluster
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(release) : "r"(empty), "r"(lane & 1));
    const uint32_t origin = (base & 0x3FFFF) >> 4;
    const uint32_t desc_a = (origin + (w >> 2) * 512) | (1u << 16);
    const uint32_t desc_hb = (origin + A_BYTES / 16) | (512u << 16);
    const uint32_t desc_qb = (origin + A_BYTES / 16) | (256u << 16);
    uint32_t acc[128];
    float held6[16], held7[16];
#pragma unroll
    for (int i = 0; i < 128; i++) acc[i] = 0;
#pragma unroll
    for (int i = 0; i < 16; i++) held6[i] = held7[i] = 0.f;

#pragma unroll 1
    for (int wave = 0; wave < 4; wave++) {
      const int length = chunk_stages(wave);
      int begin = 0;
#pragma unroll 1
      while (true) {
        const int end = begin + length;
        run_pass<false>(acc, begin, end, desc_a, desc_hb, full, release, lane, [&](int k) {
          if (DEFER && wave > 0) {
            if (k == 3) drain_piece(held6, 6, wave - 1, base, map_c, w, lane);
            if (k == 7) drain_piece(held7, 7, wave - 1, base, map_c, w, lane);
          }
        });
        // To int32, in steps of 512.
#pragma unroll
        for (int i = 0; i < 128; i++)
          acc[i] = __float_as_uint(fmaf(__uint_as_float(acc[i]), to_fixed, MAGIC)) * 512u + 0x80000000u;
        run_pass<true>(acc, begin >> 1, end >> 1, desc_a, desc_qb, full, release, lane, [](int) {});
        if (end == 64) break;
        // Back to FP32 for the next chunk.
#pragma unroll
        for (int i = 0; i < 128; i++) acc[i] = __float_as_uint(__int2float_rn((int)acc[i]) * to_float);
        begin = end;
      }

#pragma unroll
      for (int j = 0; j < (DEFER ? 6 : 8); j++) {
        float x[16];
        finish_piece(x, acc, j, factor);
        drain_piece(x, j, wave, base, map_c, w, lane);
      }
      if (DEFER) {
        finish_piece(held6, acc, 6, factor);
        finish_piece(held7, acc, 7, factor);
#pragma unroll
        for (int i = 0; i < 16; i++) asm volatile("" : "+f"(held6[i]), "+f"(held7[i])::"memory");
      }
    }
    if (DEFER) {
      drain_piece(held6, 6, 3, base, map_c, w, lane);
      drain_piece(held7, 7, 3, base, map_c, w, lane);
    }
    if (lane == 0) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    __syncwarp();
    cluster_sync();
  }
}

static CUtensorMap make_map(const void* p, CUtensorMapDataType type, int bytes, int cols, int rows,
                            int box_cols, int box_rows, bool swizzle) {
  CUtensorMap map;
  const cuuint64_t dims[2] = {(cuuint64_t)cols, (cuuint64_t)rows};
  const cuuint64_t strides[1] = {(cuuint64_t)cols * bytes};
  const cuuint32_t box[2] = {(cuuint32_t)box_cols, (cuuint32_t)box_rows};
  const cuuint32_t steps[2] = {1, 1};
  // A chunk holds whole pairs of slabs, so a promoted line pair of Qa is read only after both are written.
  cuTensorMapEncodeTiled(&map, type, 2, const_cast<void*>(p), dims, strides, box, steps,
                         CU_TENSOR_MAP_INTERLEAVE_NONE,
                         swizzle ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                         CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

extern "C" void matmul(const float* a, const float* b, float* c, void* workspace, void* state_bytes,
                       cudaStream_t stream) {
  static bool ready = false;
  if (!ready) {
    cudaFuncSetAttribute(gemm, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM);
    ready = true;
  }
  State* state = static_cast<State*>(state_bytes);
  unsigned char* ws = static_cast<unsigned char*>(workspace);

  Maps maps;
  maps.ha = make_map(ws, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, DIM, DIM, 64, 128, true);
  maps.hb = make_map(ws + 2 * PLANE, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, DIM, DIM, 64, 64, true);
  maps.qa = make_map(ws + WS_QA, CU_TENSOR_MAP_DATA_TYPE_UINT8, 1, DIM, DIM, 128, 128, true);
  maps.qb = make_map(ws + WS_QB, CU_TENSOR_MAP_DATA_TYPE_UINT32, 4, 256, PLANE / 1024, 256, 16, false);
  maps.c = make_map(c, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 4, DIM, DIM, 32, 16, true);
  maps.a = make_map(a, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 4, DIM, DIM, 128, 16, false);
  maps.b = make_map(b, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 4, DIM, DIM, 128, 16, false);

  find_scales<<<2, 256, 0, stream>>>(a, b, state);

  cudaLaunchAttribute attribute = {};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(BLOCKS);
  config.blockDim = dim3(384);
  config.dynamicSmemBytes = SMEM;
  config.stream = stream;
  config.attrs = &attribute;
  config.numAttrs = 1;
  cudaLaunchKernelEx(&config, gemm, maps, a, b, ws, state);
}
