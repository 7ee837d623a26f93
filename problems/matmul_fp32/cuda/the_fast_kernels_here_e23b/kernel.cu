// FP32 product at full FP32 accuracy from three FP16 products.
// Rows of A and columns of B are scaled by a power of two to |x| < 2^15 and split as x = hi + lo. A prepass
// writes [64 k-blocks][hi, lo][4096 rows][128 B], already swizzled. GEMM: 128x256 tiles, clusters of 2 with
// B multicast, one producer and two 64x256 consumer warpgroups that take turns. For each 64 steps of K and
// each 128-column half, a consumer sums lo*hi, hi*lo and then hi*hi from zero on the tensor cores, and adds
// that to its FP32 totals. Rings: 3 slots of A and 4 slots of half a B tile, 32 KB each.
// A_REGS: the parts of A that are held in registers (0 none, 1 hi, 2 both). ORDER: enforce the turns.
// arch: sm_90a
// tune: A_REGS = 1, 0, 2
// tune: ORDER = 1, 0
// tune: USE_PDL = 1, 0
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cooperative_groups.h>
#include <cstdint>

namespace cg = cooperative_groups;
#define DEV __device__ __forceinline__

constexpr int DIM = 4096;
constexpr uint32_t PLANE = DIM * 128;  // bytes of one part of one k-block

// ---------------------------------------------------------------- prepass

DEV float4 load4(const float* p) { return __ldcs(reinterpret_cast<const float4*>(p)); }

// The power of two that brings the maximum m (at least 1e-30) into [2^14, 2^15), and its inverse.
DEV float scale_up(float m) { return __uint_as_float((268u - (__float_as_uint(m) >> 23)) << 23); }
DEV float scale_back(float m) { return __uint_as_float(((__float_as_uint(m) >> 23) - 14u) << 23); }

// Splits 16 values: quarter q of the 64-wide k-block kb. The order of k inside a block is permuted,
// in the same way for A and B.
DEV void split_store(const float (&v)[16], float scale, uint8_t* packed, int row, int kb, int q) {
  uint32_t h[8], l[8];
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const float x0 = v[2 * i] * scale, x1 = v[2 * i + 1] * scale;
    const half2 hi = __floats2half2_rn(x0, x1);
    const float2 f = __half22float2(hi);
    const half2 lo = __floats2half2_rn(x0 - f.x, x1 - f.y);
    h[i] = *reinterpret_cast<const uint32_t*>(&hi);
    l[i] = *reinterpret_cast<const uint32_t*>(&lo);
  }
  const int sw = row & 7;
  uint4* hp = reinterpret_cast<uint4*>(packed + (size_t)(2 * kb) * PLANE + row * 128);
  uint4* lp = hp + PLANE / 16;
  hp[q ^ sw] = make_uint4(h[0], h[1], h[2], h[3]);
  hp[(4 + q) ^ sw] = make_uint4(h[4], h[5], h[6], h[7]);
  lp[q ^ sw] = make_uint4(l[0], l[1], l[2], l[3]);
  lp[(4 + q) ^ sw] = make_uint4(l[4], l[5], l[6], l[7]);
}

// Blocks 0..1023: a cluster owns 32 columns of B. Blocks 1024..2047: 4 rows of A each.
__global__ void __cluster_dims__(8, 1, 1) __launch_bounds__(256, 2)
prepass_kernel(const float* __restrict__ a, const float* __restrict__ b, uint8_t* __restrict__ pa,
               uint8_t* __restrict__ pb, float* __restrict__ scales) {
  __shared__ float warp_max[8][32];
  __shared__ float block_max[8][32];
  if (USE_PDL) asm volatile("griddepcontrol.launch_dependents;");
  const int tid = threadIdx.x, lane = tid & 31, warp = tid >> 5;
  float v[4][16];

  if (blockIdx.x < 1024) {
    cg::cluster_group cluster = cg::this_cluster();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
    const int rank = blockIdx.x & 7, col0 = (blockIdx.x >> 3) * 32;
    const int group = lane & 7, q = lane >> 3, kb = rank * 8 + warp;
    const float* src = b + (size_t)(kb * 64 + 4 * q) * DIM + col0 + 4 * group;
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const float4 f = load4(src + (16 * (i >> 2) + (i & 3)) * DIM);
      v[0][i] = f.x; v[1][i] = f.y; v[2][i] = f.z; v[3][i] = f.w;
    }
#pragma unroll
    for (int c = 0; c < 4; c++) {
      float m = 1e-30f;
#pragma unroll
      for (int i = 0; i < 16; i++) m = fmaxf(m, fabsf(v[c][i]));
      m = fmaxf(m, __shfl_xor_sync(0xffffffffu, m, 8));
      m = fmaxf(m, __shfl_xor_sync(0xffffffffu, m, 16));
      if (q == 0) warp_max[warp][4 * group + c] = m;
    }
    __syncthreads();
    float m = warp_max[0][lane];
#pragma unroll
    for (int w = 1; w < 8; w++) m = fmaxf(m, warp_max[w][lane]);
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");  // every block of the cluster has started
    *cluster.map_shared_rank(&block_max[rank][lane], warp) = m;
    cluster.sync();
#pragma unroll
    for (int r = 0; r < 8; r++) m = fmaxf(m, block_max[r][lane]);
    if (rank == 0 && warp == 0) scales[DIM + col0 + lane] = scale_back(m);
    const float scale = scale_up(m);
#pragma unroll
    for (int c = 0; c < 4; c++) {
      // Columns are permuted so that a GEMM thread ends up with four consecutive ones.
      const int row = col0 + 16 * (group >> 2) + 8 * (c >> 1) + 2 * (group & 3) + (c & 1);
      split_store(v[c], __shfl_sync(0xffffffffu, scale, 4 * group + c), pb, row, kb, q);
    }
  } else {
    const int row0 = (2047 - blockIdx.x) * 4, kb = tid >> 2, q = tid & 3;
    const float* src = a + (size_t)row0 * DIM + kb * 64 + 4 * q;
#pragma unroll
    for (int r = 0; r < 4; r++) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const float4 f = load4(src + r * DIM + 16 * i);
        v[r][4 * i] = f.x; v[r][4 * i + 1] = f.y; v[r][4 * i + 2] = f.z; v[r][4 * i + 3] = f.w;
      }
    }
#pragma unroll
    for (int r = 0; r < 4; r++) {
      float m = 1e-30f;
#pragma unroll
      for (int i = 0; i < 16; i++) m = fmaxf(m, fabsf(v[r][i]));
      m = __uint_as_float(__reduce_max_sync(0xffffffffu, __float_as_uint(m)));
      if (lane == 0) warp_max[r][warp] = m;
    }
    __syncthreads();
#pragma unroll
    for (int r = 0; r < 4; r++) {
      float m = warp_max[r][0];
#pragma unroll
      for (int w = 1; w < 8; w++) m = fmaxf(m, warp_max[r][w]);
      if (tid == 0) scales[row0 + r] = scale_back(m);
      split_store(v[r], scale_up(m), pa, row0 + r, kb, q);
    }
  }
}

// ---------------------------------------------------------------- GEMM

constexpr uint32_t PART = 16384, SLOT = 2 * PART;  // a slot: 128 rows of hi, then 128 rows of lo
constexpr uint32_t OFF_B = 3 * SLOT, OFF_BAR = 7 * SLOT;
constexpr uint32_t A_FULL = OFF_BAR, A_EMPTY = OFF_BAR + 32, B_FULL = OFF_BAR + 64, B_EMPTY = OFF_BAR + 96;
constexpr int SMEM_BYTES = OFF_BAR + 128 + 1024;

DEV void mbar_init(uint32_t bar, uint32_t count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}
DEV void mbar_expect(uint32_t bar) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(SLOT) : "memory");
}
DEV void mbar_wait(uint32_t bar, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred p;\nWAIT_LOOP:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@p bra WAIT_DONE;\nbra WAIT_LOOP;\nWAIT_DONE:\n}" ::"r"(bar), "r"(parity) : "memory");
}
// Lane 0 arrives in this block.
DEV void release_local(uint32_t bar, int lane) {
  asm volatile("{\n.reg .pred p;\nsetp.eq.s32 p, %1, 0;\n@p mbarrier.arrive.shared::cta.b64 _, [%0];\n}"
               ::"r"(bar), "r"(lane) : "memory");
}
// Lanes 0 and 1 arrive in blocks 0 and 1 of the cluster.
DEV void release_cluster(uint32_t cluster_bar, int lane) {
  asm volatile("{\n.reg .pred p;\nsetp.lt.s32 p, %1, 2;\n@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}"
               ::"r"(cluster_bar), "r"(lane) : "memory");
}
DEV void cluster_barrier() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }
DEV void turn_wait(int id) { if (ORDER) asm volatile("bar.sync %0, 256;" ::"r"(id) : "memory"); }
DEV void turn_pass(int id) { if (ORDER) asm volatile("bar.arrive %0, 256;" ::"r"(id) : "memory"); }

DEV void load_part(uint32_t dst, const uint8_t* src, uint32_t bar) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(dst), "l"(src), "r"(PART), "r"(bar) : "memory");
}
DEV void multicast_part(uint32_t dst, const uint8_t* src, uint32_t bar) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
      ::"r"(dst), "l"(src), "r"(PART), "r"(bar), "h"((uint16_t)3) : "memory");
}
DEV void load_frag(uint32_t (&r)[4], uint32_t addr) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(addr) : "memory");
}
DEV void pin(float (&d)[64]) {
#pragma unroll
  for (int i = 0; i < 64; i++) asm volatile("" : "+f"(d[i])::"memory");
}

#define ACC8(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                   "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define ACC64(d) ACC8(d, 0), ACC8(d, 8), ACC8(d, 16), ACC8(d, 24), ACC8(d, 32), ACC8(d, 40), ACC8(d, 48), ACC8(d, 56)
#define WGMMA                                                        \
  "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "             \
  "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"          \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31," \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, "

constexpr uint32_t DESC_HI = 0x40000040u;  // 128-byte swizzle, stride offset 1024

// One k16 step, with A from the registers `a` or from the descriptor `da`.
template <bool FROM_REGS>
DEV void mma(float (&d)[64], const uint32_t (&a)[4], uint32_t da, uint32_t db, int accumulate) {
  if constexpr (FROM_REGS) {
    asm volatile("{\n.reg .pred p;\n.reg .b64 db;\nsetp.ne.b32 p, %70, 0;\nmov.b64 db, {%68, %69};\n"
                 WGMMA "{%64,%65,%66,%67}, db, p, 1, 1, 0;\n}"
                 : ACC64(d)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(db), "r"(DESC_HI), "r"(accumulate));
  } else {
    asm volatile("{\n.reg .pred p;\n.reg .b64 da, db;\nsetp.ne.b32 p, %67, 0;\n"
                 "mov.b64 da, {%64, %66};\nmov.b64 db, {%65, %66};\n"
                 WGMMA "da, db, p, 1, 1, 0, 0;\n}"
                 : ACC64(d) : "r"(da), "r"(db), "r"(DESC_HI), "r"(accumulate));
  }
}

// Each wave covers one 2048 x 2048 quadrant.
DEV int tile_row(int wave) { return (wave >> 1) * 2048 + (blockIdx.x & 15) * 128; }
DEV int tile_col(int wave) { return ((wave ^ (wave >> 1)) & 1) * 2048 + (blockIdx.x >> 4) * 256; }

// Steps through the three slots of A.
DEV void advance(uint32_t& slot, uint32_t& parity) {
  const bool wraps = slot == 2;
  slot = wraps ? 0 : slot + 1;
  parity ^= wraps ? 1u : 0u;
}

__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
gemm_kernel(const uint8_t* pa, const uint8_t* pb, const float* scales, float* c) {
  extern __shared__ __align__(1024) uint8_t smem[];
  const uint32_t base = ((uint32_t)__cvta_generic_to_shared(smem) + 1023) & ~1023u;
  if (threadIdx.x == 0) {
    for (int s = 0; s < 3; s++) {
      mbar_init(base + A_FULL + 8 * s, 1);
      mbar_init(base + A_EMPTY + 8 * s, 8);
    }
    for (int s = 0; s < 4; s++) {
      mbar_init(base + B_FULL + 8 * s, 1);
      mbar_init(base + B_EMPTY + 8 * s, 16);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  cluster_barrier();
  if (USE_PDL) asm volatile("griddepcontrol.wait;" ::: "memory");
  const int group = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 7), 0);

  if (group == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x == 0) {
      const uint32_t rank = blockIdx.x & 1;  // block 0 fetches the hi part of B, block 1 the lo part
      uint32_t slot = 0, parity = 1;
#pragma unroll 1
      for (int t = 0; t < 256; t++) {
        const int wave = t >> 6, k = t & 63;
        const uint8_t* src_a = pa + (2 * k * PLANE + tile_row(wave) * 128);
        const uint32_t full_a = base + A_FULL + 8 * slot;
        mbar_wait(base + A_EMPTY + 8 * slot, parity);
        mbar_expect(full_a);
        load_part(base + slot * SLOT, src_a, full_a);
        load_part(base + slot * SLOT + PART, src_a + PLANE, full_a);
        advance(slot, parity);
#pragma unroll 1
        for (int h = 0; h < 2; h++) {
          const uint32_t s = 2 * (k & 1) + h, full_b = base + B_FULL + 8 * s;
          mbar_wait(base + B_EMPTY + 8 * s, ((k >> 1) & 1) ^ 1);
          mbar_expect(full_b);
          multicast_part(base + OFF_B + s * SLOT + rank * PART,
                         pb + ((2 * k + rank) * PLANE + tile_col(wave) * 128 + h * PART), full_b);
        }
      }
    }
    __syncwarp();
    cluster_barrier();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    const int wg = group - 1, lane = threadIdx.x & 31, warp = (threadIdx.x >> 5) - 4;
    const int me = 1 + wg, other = 2 - wg;
    uint32_t empty_b;
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(empty_b) : "r"(base + B_EMPTY), "r"(lane & 1));
    const uint32_t desc = ((base & 0x3FFFF) >> 4) | (1u << 16);
    const uint32_t frag_addr = base + (16 * warp + (lane & 15)) * 128 + (((lane >> 4) ^ (lane & 7)) << 4);
    uint32_t slot = 0, parity = 0;
    float partial[64];
#pragma unroll
    for (int i = 0; i < 64; i++) partial[i] = 0.f;
    if (wg == 1) turn_pass(1);

#pragma unroll 1
    for (int wave = 0; wave < 4; wave++) {
      float total[2][64];
#pragma unroll
      for (int i = 0; i < 64; i++) total[0][i] = total[1][i] = 0.f;

#pragma unroll 1
      for (int k = 0; k < 64; k++) {
        mbar_wait(base + A_FULL + 8 * slot, parity);
        uint32_t hi[4][4] = {}, lo[4][4] = {};
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const uint32_t addr = (frag_addr + slot * SLOT) ^ (i << 5);
          if (A_REGS >= 1) load_frag(hi[i], addr);
          if (A_REGS == 2) load_frag(lo[i], addr + PART);
        }
        const uint32_t a_hi = desc + slot * (SLOT >> 4) + wg * 512, a_lo = a_hi + (PART >> 4);

#pragma unroll
        for (int h = 0; h < 2; h++) {
          const uint32_t s = 2 * (k & 1) + h;
          const uint32_t b_hi = desc + (OFF_B >> 4) + s * (SLOT >> 4), b_lo = b_hi + (PART >> 4);
          mbar_wait(base + B_FULL + 8 * s, (k >> 1) & 1);
          turn_wait(me);
          pin(partial);
          asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
          // The small products go first, so that only four steps truncate at full size.
#pragma unroll
          for (int i = 0; i < 4; i++) mma<(A_REGS == 2)>(partial, lo[i], a_lo + 2 * i, b_hi + 2 * i, i > 0);
#pragma unroll
          for (int i = 0; i < 4; i++) mma<(A_REGS >= 1)>(partial, hi[i], a_hi + 2 * i, b_lo + 2 * i, 1);
#pragma unroll
          for (int i = 0; i < 4; i++) mma<(A_REGS >= 1)>(partial, hi[i], a_hi + 2 * i, b_hi + 2 * i, 1);
          asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
          turn_pass(other);
          asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
          pin(partial);
          release_cluster(empty_b + 8 * s, lane);
          if (h == 1) release_local(base + A_EMPTY + 8 * slot, lane);
#pragma unroll
          for (int i = 0; i < 64; i++) total[h][i] += partial[i];
          pin(total[h]);
        }
        advance(slot, parity);
      }

      const int row = tile_row(wave) + 16 * warp + (lane >> 2), col = tile_col(wave) + 4 * (lane & 3);
      const float r0 = __ldcg(scales + row), r1 = __ldcg(scales + row + 8);
      float* dst = c + (size_t)row * DIM + col;
#pragma unroll
      for (int h = 0; h < 2; h++) {
        float4 cs[8];
#pragma unroll
        for (int i = 0; i < 8; i++) cs[i] = *reinterpret_cast<const float4*>(scales + DIM + col + 128 * h + 16 * i);
#pragma unroll
        for (int i = 0; i < 8; i++) {
#pragma unroll
          for (int e = 0; e < 2; e++) {
            const float r = e ? r1 : r0;
            const int j = 8 * i + 2 * e;
            const float4 out = make_float4(total[h][j] * r * cs[i].x, total[h][j + 1] * r * cs[i].y,
                                           total[h][j + 4] * r * cs[i].z, total[h][j + 5] * r * cs[i].w);
            __stcs(reinterpret_cast<float4*>(dst + e * 8 * DIM + 128 * h + 16 * i), out);
          }
        }
      }
    }
    if (wg == 0) turn_wait(1);  // absorb the last pass
    cluster_barrier();
  }
}

extern "C" void matmul(const float* a, const float* b, void* pa, void* pb, float* scales, float* c,
                       cudaStream_t stream) {
  cudaFuncSetAttribute(gemm_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
  prepass_kernel<<<2048, 256, 0, stream>>>(a, b, (uint8_t*)pa, (uint8_t*)pb, scales);
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(128);
  config.blockDim = dim3(384);
  config.dynamicSmemBytes = SMEM_BYTES;
  config.stream = stream;
  cudaLaunchAttribute attr;
  attr.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attr.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &attr;
  config.numAttrs = USE_PDL ? 1 : 0;
  cudaLaunchKernelEx(&config, gemm_kernel, (const uint8_t*)pa, (const uint8_t*)pb, (const float*)scales, c);
}
