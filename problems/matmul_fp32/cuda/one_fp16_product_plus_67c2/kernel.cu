// FP32 product as one FP16 product plus one INT8 correction product.
// Rows of A and columns of B are scaled to |x| <= 111; h = half(x), u = int8(h + 512 (x - h)), and
// x y ~ (511/512) (hx hy + ux uy / 511). A prepass writes [96 k-blocks][4096 rows][128 B], already
// swizzled (32 INT8 blocks, then 64 FP16 blocks). GEMM: 128x256 tiles, clusters of 2 with B multicast,
// 4 stages of 48 KB, one producer and two 64x256 consumer warpgroups.
// arch: sm_90a
// tune: PREP_BLOCKS = 2, 3
// tune: STREAM_LOADS = 1, 0
// tune: USE_PDL = 1, 0
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cooperative_groups.h>
#include <cstdint>

namespace cg = cooperative_groups;
#define DEV __device__ __forceinline__

constexpr int DIM = 4096;
constexpr size_t PLANE = (size_t)DIM * 128;  // bytes of one k-block

// ---------------------------------------------------------------- prepass

DEV float4 load4(const float* p) {
  return STREAM_LOADS ? __ldcs(reinterpret_cast<const float4*>(p)) : __ldg(reinterpret_cast<const float4*>(p));
}

// Splits 16 values: quarter q of the 64-wide k-block kb. The order of k inside a block is permuted,
// in the same way for A and B.
DEV void split_store(const float (&v)[16], float inv, uint8_t* packed, int row, int kb, int q) {
  uint32_t h[8], u[4], pair[8];
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const float x0 = v[2 * i] * inv, x1 = v[2 * i + 1] * inv;
    const half2 hh = __floats2half2_rn(x0, x1);
    const float2 f = __half22float2(hh);
    h[i] = *reinterpret_cast<const uint32_t*>(&hh);
    // Adding 1.5 * 2^23 leaves the rounded integer in the low byte.
    const float u0 = __fadd_rn(fmaf(x0 - f.x, 512.f, f.x), 12582912.f);
    const float u1 = __fadd_rn(fmaf(x1 - f.y, 512.f, f.y), 12582912.f);
    pair[i] = __byte_perm(__float_as_uint(u0), __float_as_uint(u1), 0x0040);
  }
#pragma unroll
  for (int i = 0; i < 4; i++) u[i] = __byte_perm(pair[2 * i], pair[2 * i + 1], 0x5410);
  const int sw = row & 7;
  uint4* hp = reinterpret_cast<uint4*>(packed + (32 + kb) * PLANE + row * 128);
  uint4* up = reinterpret_cast<uint4*>(packed + (kb >> 1) * PLANE + row * 128);
  hp[q ^ sw] = make_uint4(h[0], h[1], h[2], h[3]);
  hp[(4 + q) ^ sw] = make_uint4(h[4], h[5], h[6], h[7]);
  up[(4 * (kb & 1) + q) ^ sw] = make_uint4(u[0], u[1], u[2], u[3]);
}

// Blocks 0..1023: a cluster owns 32 columns of B. Blocks 1024..2047: 4 rows of A each.
__global__ void __cluster_dims__(8, 1, 1) __launch_bounds__(256, PREP_BLOCKS)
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
    if (rank == 0 && warp == 0) scales[DIM + col0 + lane] = m * (1.f / 111.f);
    const float inv = __fdividef(111.f, m);
#pragma unroll
    for (int c = 0; c < 4; c++) {
      // Columns are permuted so that a GEMM thread ends up with four consecutive ones.
      const int row = col0 + 16 * (group >> 2) + 8 * (c >> 1) + 2 * (group & 3) + (c & 1);
      split_store(v[c], __shfl_sync(0xffffffffu, inv, 4 * group + c), pb, row, kb, q);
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
      if (tid == 0) scales[row0 + r] = m * (511.f / 512.f / 111.f);
      split_store(v[r], __fdividef(111.f, m), pa, row0 + r, kb, q);
    }
  }
}

// ---------------------------------------------------------------- GEMM

constexpr uint32_t A_BYTES = 16384, STAGE_BYTES = 49152;
constexpr uint32_t OFF_FULL = 4 * STAGE_BYTES, OFF_EMPTY = OFF_FULL + 32;
constexpr int SMEM_BYTES = OFF_FULL + 64 + 1024;

DEV void mbar_wait(uint32_t bar, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred p;\nWAIT_LOOP:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@p bra WAIT_DONE;\nbra WAIT_LOOP;\nWAIT_DONE:\n}" ::"r"(bar), "r"(parity) : "memory");
}
DEV void arrive_if(uint32_t cluster_bar, bool cond) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %1, 0;\n"
      "@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}" ::"r"(cluster_bar), "r"((uint32_t)cond) : "memory");
}
DEV void cluster_barrier() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}
DEV void pin(uint32_t (&d)[128]) {
#pragma unroll
  for (int i = 0; i < 128; i++) asm volatile("" : "+r"(d[i])::"memory");
}

#define ACC8(d, i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3]), \
                   "+r"(d[i + 4]), "+r"(d[i + 5]), "+r"(d[i + 6]), "+r"(d[i + 7])
#define ACC32(d, i) ACC8(d, i), ACC8(d, i + 8), ACC8(d, i + 16), ACC8(d, i + 24)
#define ACC128(d) ACC32(d, 0), ACC32(d, 32), ACC32(d, 64), ACC32(d, 96)
#define ACC_LIST                                                                          \
  "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"                               \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"                      \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"                      \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,"                      \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,"                      \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,"                      \
  "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,"          \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127}, "
#define MMA_SETUP \
  "{\n.reg .pred p;\n.reg .b64 da, db;\nsetp.ne.b32 p, %131, 0;\nmov.b64 da, {%128, %130};\nmov.b64 db, {%129, %130};\n"

template <bool INT8>
DEV void mma(uint32_t (&d)[128], uint32_t da, uint32_t db, int accumulate) {
  constexpr uint32_t HI = 0x40000040u;  // 128-byte swizzle, stride offset 1024
  if constexpr (INT8) {
    asm volatile(MMA_SETUP "wgmma.mma_async.sync.aligned.m64n256k32.s32.s8.s8 " ACC_LIST "da, db, p;\n}"
                 : ACC128(d) : "r"(da), "r"(db), "r"(HI), "r"(accumulate));
  } else {
    asm volatile(MMA_SETUP "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 " ACC_LIST "da, db, p, 1, 1, 0, 0;\n}"
                 : ACC128(d) : "r"(da), "r"(db), "r"(HI), "r"(accumulate));
  }
}

// One phase of a tile. Its length is a multiple of 8, so it starts at stage 0 with parity 0.
template <bool INT8>
DEV void run_phase(uint32_t (&acc)[128], uint32_t base, int wg, uint32_t empty, bool signals) {
  const uint32_t desc = ((base & 0x3FFFF) >> 4) | (1u << 16);
  pin(acc);
#pragma unroll 1
  for (int k = 0; k < (INT8 ? 32 : 64); k++) {
    const uint32_t s = k & 3, d = desc + s * (STAGE_BYTES >> 4);
    mbar_wait(base + OFF_FULL + 8 * s, (k >> 2) & 1);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < 4; i++)
      mma<INT8>(acc, d + wg * 512 + 2 * i, d + (A_BYTES >> 4) + 2 * i, !INT8 || i > 0 || k > 0);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    arrive_if(empty + 8 * ((k + 3) & 3), signals && k > 0);
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(acc);
  arrive_if(empty + 8 * 3, signals);
}

// Each wave covers one 2048 x 2048 quadrant.
DEV int tile_row(int wave) { return (wave >> 1) * 2048 + (blockIdx.x & 15) * 128; }
DEV int tile_col(int wave) { return ((wave ^ (wave >> 1)) & 1) * 2048 + (blockIdx.x >> 4) * 256; }

__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
gemm_kernel(const uint8_t* pa, const uint8_t* pb, const float* scales, float* c) {
  extern __shared__ __align__(1024) uint8_t smem[];
  const uint32_t base = ((uint32_t)__cvta_generic_to_shared(smem) + 1023) & ~1023u;
  if (threadIdx.x == 0) {
    for (int s = 0; s < 4; s++) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(base + OFF_FULL + 8 * s) : "memory");
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 16;" ::"r"(base + OFF_EMPTY + 8 * s) : "memory");
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  cluster_barrier();
  if (USE_PDL) asm volatile("griddepcontrol.wait;" ::: "memory");
  const int group = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 7), 0);

  if (group == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 0) {
      const int rank = blockIdx.x & 1;
#pragma unroll 1
      for (int wave = 0; wave < 4; wave++) {
        const uint8_t* src_a = pa + tile_row(wave) * 128;
        const uint8_t* src_b = pb + (tile_col(wave) + rank * 128) * 128;
#pragma unroll 1
        for (int k = 0; k < 96; k++, src_a += PLANE, src_b += PLANE) {
          const uint32_t s = k & 3, full = base + OFF_FULL + 8 * s, dst = base + s * STAGE_BYTES;
          mbar_wait(base + OFF_EMPTY + 8 * s, ((k >> 2) & 1) ^ 1);
          asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full), "r"(STAGE_BYTES) : "memory");
          asm volatile(
              "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
              ::"r"(dst + A_BYTES + rank * 16384), "l"(src_b), "r"(16384), "r"(full), "h"((uint16_t)3) : "memory");
          asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                       ::"r"(dst), "l"(src_a), "r"(A_BYTES), "r"(full) : "memory");
        }
      }
    }
    __syncwarp();
    cluster_barrier();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const int wg = group - 1, lane = threadIdx.x & 31, warp = (threadIdx.x >> 5) - 4;
    uint32_t empty;  // lanes 0 and 1 of each warp signal blocks 0 and 1
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(empty) : "r"(base + OFF_EMPTY), "r"(lane & 1));
    uint32_t acc[128];
#pragma unroll
    for (int i = 0; i < 128; i++) acc[i] = 0;

#pragma unroll 1
    for (int wave = 0; wave < 4; wave++) {
      const int row = tile_row(wave) + 16 * warp + (lane >> 2), col = tile_col(wave) + 4 * (lane & 3);
      run_phase<true>(acc, base, wg, empty, lane < 2);
#pragma unroll
      for (int i = 0; i < 128; i++) acc[i] = __float_as_uint(__int2float_rn((int)acc[i]) * (1.f / 511.f));
      const float r0 = __ldcg(scales + row), r1 = __ldcg(scales + row + 8);
      float4 cs[16];
#pragma unroll
      for (int i = 0; i < 8; i++) cs[i] = *reinterpret_cast<const float4*>(scales + DIM + col + 16 * i);
      run_phase<false>(acc, base, wg, empty, lane < 2);
#pragma unroll
      for (int i = 8; i < 16; i++) cs[i] = *reinterpret_cast<const float4*>(scales + DIM + col + 16 * i);

      float* dst = c + (size_t)row * DIM + col;
#pragma unroll
      for (int i = 0; i < 16; i++) {
#pragma unroll
        for (int h = 0; h < 2; h++) {
          const float r = h ? r1 : r0;
          const int j = 8 * i + 2 * h;
          const float4 out = make_float4(__uint_as_float(acc[j]) * r * cs[i].x, __uint_as_float(acc[j + 1]) * r * cs[i].y,
                                         __uint_as_float(acc[j + 4]) * r * cs[i].z, __uint_as_float(acc[j + 5]) * r * cs[i].w);
          *reinterpret_cast<float4*>(dst + h * 8 * DIM + 16 * i) = out;
        }
      }
    }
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
