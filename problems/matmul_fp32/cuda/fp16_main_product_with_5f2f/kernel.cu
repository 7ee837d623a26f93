// FP32 product as one FP16 product plus exact INT8 cross terms: C = Ha Hb + 16 (Qa Rb + Ra Qb).
// A prepass scales rows of A and columns of B, and writes 128 stages of 128 bytes of K: 64 INT8, then 64 FP16.
// GEMM: persistent 128x256 tiles, 4 stages of 48 KB, clusters of 2 with B multicast, a producer and two consumers.
// arch: sm_90a
// tune: PACK_BLOCKS = 2, 3
// tune: INTERLEAVE = 0, 1
// tune: PDL = 1, 0
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cuda.h>
#include <cooperative_groups.h>
#include <cstdint>

namespace cg = cooperative_groups;
#define DEV __device__ __forceinline__

constexpr int DIM = 4096;
constexpr uint32_t A_BYTES = 16384, B_BYTES = 32768, STAGE = A_BYTES + B_BYTES;
constexpr uint32_t OFF_OUT = 4 * STAGE, FULL = OFF_OUT + 32768, EMPTY = FULL + 32;
constexpr int SMEM_BYTES = EMPTY + 32 + 1024;
constexpr float TOP = 32512.f;

DEV void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
DEV void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// ---------------------------------------------------------------- prepass

DEV uint32_t low_bytes(float a, float b, float c, float d) {
  return __byte_perm(__byte_perm(__float_as_uint(a), __float_as_uint(b), 0x0040),
                     __byte_perm(__float_as_uint(c), __float_as_uint(d), 0x0040), 0x5410);
}
struct Split {
  uint32_t h0, h1, q, r;
};
DEV Split split4(float a, float b, float c, float d, float scale) {
  constexpr float MAGIC = 12582912.f;  // adding it rounds to an integer in the low bits
  constexpr float Q = 1.f / 256.f, LIMIT = 127.f / 16.f;
  a *= scale, b *= scale, c *= scale, d *= scale;
  const __half2 h0 = __floats2half2_rn(a, b), h1 = __floats2half2_rn(c, d);
  const float2 f0 = __half22float2(h0), f1 = __half22float2(h1);
  auto residual = [=](float e) { return fmaf(fminf(e, LIMIT), 16.f, MAGIC); };
  Split s;
  s.h0 = *reinterpret_cast<const uint32_t*>(&h0);
  s.h1 = *reinterpret_cast<const uint32_t*>(&h1);
  s.q = low_bytes(fmaf(a, Q, MAGIC), fmaf(b, Q, MAGIC), fmaf(c, Q, MAGIC), fmaf(d, Q, MAGIC));
  s.r = low_bytes(residual(a - f0.x), residual(b - f0.y), residual(c - f1.x), residual(d - f1.y));
  return s;
}

// Packed A: [32 tiles][128 stages: Q, R, H][128 rows][128 bytes, swizzled].
// Packed B: [16 tiles][128 stages: R, Q, H][8 chunks][256 columns][16 bytes].
__global__ void __cluster_dims__(8, 1, 1) __launch_bounds__(256, PACK_BLOCKS)
pack_kernel(const float* __restrict__ a, const float* __restrict__ b, uint8_t* __restrict__ pa,
            uint8_t* __restrict__ pb, float* __restrict__ scales) {
  __shared__ float partial[8][32];
  __shared__ float block_max[32];
  if (PDL) asm volatile("griddepcontrol.launch_dependents;");
  const int lane = threadIdx.x & 31, warp = threadIdx.x >> 5;
  const int cluster = blockIdx.x >> 3, rank = blockIdx.x & 7;
  const bool is_b = INTERLEAVE ? (cluster & 8) == 0 : cluster < 128;
  const int group = INTERLEAVE ? (cluster >> 4) * 8 + (cluster & 7) : cluster & 127;

  if (is_b) {
    // A cluster holds 32 columns; a thread holds 64 values of one column.
    const int n = group * 32 + lane, k0 = rank * 512 + warp * 64;
    const float* src = b + (size_t)k0 * DIM + n;
    float v[64];
#pragma unroll
    for (int i = 0; i < 64; i++) v[i] = __ldcs(src + i * DIM);
    float m = 1e-30f;
#pragma unroll
    for (int i = 0; i < 64; i++) m = fmaxf(m, fabsf(v[i]));
    partial[warp][lane] = m;
    __syncthreads();
    if (warp == 0) {
#pragma unroll
      for (int i = 1; i < 8; i++) m = fmaxf(m, partial[i][lane]);
      block_max[lane] = m;
    }
    cluster_arrive();
    cluster_wait();
#pragma unroll
    for (int i = 0; i < 8; i++) m = fmaxf(m, cg::this_cluster().map_shared_rank(&block_max[0], i)[lane]);
    cluster_arrive();
    const float scale = __fdividef(TOP, m);
    if (k0 == 0) scales[DIM + n] = m * (1.f / TOP);
    uint4* tile = reinterpret_cast<uint4*>(pb + (size_t)(n >> 8) * 128 * B_BYTES) + (n & 255);
    uint4* bytes = tile + (k0 / 16) * 256;
    uint4* halves = tile + (512 + k0 / 8) * 256;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      Split s[4];
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const int e = 16 * i + 4 * j;
        s[j] = split4(v[e], v[e + 1], v[e + 2], v[e + 3], scale);
      }
      bytes[i * 256] = make_uint4(s[0].r, s[1].r, s[2].r, s[3].r);
      bytes[(256 + i) * 256] = make_uint4(s[0].q, s[1].q, s[2].q, s[3].q);
      halves[2 * i * 256] = make_uint4(s[0].h0, s[0].h1, s[1].h0, s[1].h1);
      halves[(2 * i + 1) * 256] = make_uint4(s[2].h0, s[2].h1, s[3].h0, s[3].h1);
    }
    cluster_wait();
  } else {
    // Two warps a row. The last rows come first, so that the GEMM's first rows are the freshest in L2.
    const int row = ((127 - group) * 8 + rank) * 4 + (warp >> 1), part = warp & 1;
    const float4* src = reinterpret_cast<const float4*>(a + (size_t)row * DIM) + part * 512 + lane;
    float4 v[16];
#pragma unroll
    for (int i = 0; i < 16; i++) v[i] = __ldcs(src + 32 * i);
    float m = 1e-30f;
#pragma unroll
    for (int i = 0; i < 16; i++)
      m = fmaxf(m, fmaxf(fmaxf(fabsf(v[i].x), fabsf(v[i].y)), fmaxf(fabsf(v[i].z), fabsf(v[i].w))));
    m = __uint_as_float(__reduce_max_sync(0xffffffffu, __float_as_uint(m)));
    if (lane == 0) block_max[warp] = m;
    __syncthreads();
    m = fmaxf(m, block_max[warp ^ 1]);
    const float scale = __fdividef(TOP, m);
    if (part == 0 && lane == 0) scales[row] = m * (1.f / TOP);
    uint8_t* tile = pa + (size_t)(row >> 7) * 128 * A_BYTES + (row & 127) * 128;
    const int swizzle = (row & 7) << 4;
    uint8_t* bytes = tile + part * 16 * A_BYTES + ((lane * 4) ^ swizzle);
    uint8_t* halves = tile + (64 + part * 32 + (lane >> 4)) * A_BYTES + (((lane & 15) * 8) ^ swizzle);
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const Split s = split4(v[i].x, v[i].y, v[i].z, v[i].w, scale);
      *reinterpret_cast<uint32_t*>(bytes + i * A_BYTES) = s.q;
      *reinterpret_cast<uint32_t*>(bytes + (32 + i) * A_BYTES) = s.r;
      *reinterpret_cast<uint2*>(halves + 2 * i * A_BYTES) = make_uint2(s.h0, s.h1);
    }
  }
}

// ---------------------------------------------------------------- GEMM

DEV void bar_init(uint32_t bar, uint32_t count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}
DEV void bar_wait(uint32_t bar, uint32_t parity) {
  asm volatile("{\n.reg .pred p;\nWAIT_LOOP:\n"
               "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
               "@p bra WAIT_DONE;\nbra WAIT_LOOP;\nWAIT_DONE:\n}" ::"r"(bar), "r"(parity) : "memory");
}
// Lanes 0 and 1 of each warp arrive, each at one block of the cluster.
DEV void bar_release(uint32_t cluster_bar, int lane) {
  asm volatile("{\n.reg .pred p;\nsetp.lt.s32 p, %1, 2;\n@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}"
               ::"r"(cluster_bar), "r"(lane) : "memory");
}
DEV void pin(uint32_t (&d)[128]) {
#pragma unroll
  for (int i = 0; i < 128; i++) asm volatile("" : "+r"(d[i])::"memory");
}

#define ACC8(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3]), \
                "+r"(d[i + 4]), "+r"(d[i + 5]), "+r"(d[i + 6]), "+r"(d[i + 7])
#define ACC32(i) ACC8(i), ACC8(i + 8), ACC8(i + 16), ACC8(i + 24)
#define ACC128 ACC32(0), ACC32(32), ACC32(64), ACC32(96)
#define REGS                                                                            \
  "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"                             \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"                    \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"                    \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,"                    \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,"                    \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,"                    \
  "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,"        \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127}"

template <bool INT8>
DEV void mma(uint32_t (&d)[128], uint64_t a, uint64_t b) {
  if constexpr (INT8)
    asm volatile("{\n.reg .pred p;\nsetp.eq.b32 p, 0, 0;\n"
                 "wgmma.mma_async.sync.aligned.m64n256k32.s32.s8.s8 " REGS ", %128, %129, p;\n}"
                 : ACC128 : "l"(a), "l"(b));
  else
    asm volatile("{\n.reg .pred p;\nsetp.eq.b32 p, 0, 0;\n"
                 "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 " REGS ", %128, %129, p, 1, 1, 0, 0;\n}"
                 : ACC128 : "l"(a), "l"(b));
}

// 64 stages, which is a whole and even number of trips around the ring.
template <bool INT8>
DEV void run_stages(uint32_t (&d)[128], uint32_t base, int wg, uint32_t empty, int lane) {
  const uint32_t a_lo = (((base + wg * 8192) & 0x3FFFF) >> 4) | (1u << 16);
  const uint32_t b_lo = (((base + A_BYTES) & 0x3FFFF) >> 4) | (256u << 16);
  constexpr uint64_t A_HI = 0x40000040ull << 32;  // 128-byte swizzle, stride offset 1024
  constexpr uint64_t B_HI = 8ull << 32;           // no swizzle, stride offset 128, leading offset 4096
  pin(d);
#pragma unroll 1
  for (int it = 0; it < 64; it++) {
    const uint32_t st = it & 3, offset = st * (STAGE >> 4);
    bar_wait(base + FULL + 8 * st, (it >> 2) & 1);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int k = 0; k < 4; k++)
      mma<INT8>(d, A_HI | (uint32_t)(a_lo + offset + 2 * k), B_HI | (uint32_t)(b_lo + offset + 512 * k));
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    bar_release(empty + 8 * ((it + 3) & 3), it > 0 ? lane : 2);
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(d);
  bar_release(empty + 24, lane);
}

// Each wave covers a 2048x2048 square.
DEV int tile_m(int wave) { return (blockIdx.x & 15) + 16 * (wave >> 1); }
DEV int tile_n(int wave) { return (blockIdx.x >> 4) + ((wave == 0 || wave == 3) ? 8 : 0); }

__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
gemm_kernel(const uint8_t* pa, const uint8_t* pb, const float* scales, const __grid_constant__ CUtensorMap map_c) {
  extern __shared__ uint8_t smem_raw[];
  const uint32_t base = ((uint32_t)__cvta_generic_to_shared(smem_raw) + 1023u) & ~1023u;
  const int warp = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0), lane = threadIdx.x & 31;
  if (threadIdx.x == 0) {
    for (int i = 0; i < 4; i++) {
      bar_init(base + FULL + 8 * i, 1);
      bar_init(base + EMPTY + 8 * i, 16);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  cluster_arrive();
  cluster_wait();
  if (PDL) asm volatile("griddepcontrol.wait;" ::: "memory");

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 0) {
      const uint32_t share = (blockIdx.x & 1) * (B_BYTES / 2);
#pragma unroll 1
      for (int wave = 0; wave < 4; wave++) {
        const uint8_t* src_a = pa + (size_t)tile_m(wave) * 128 * A_BYTES;
        const uint8_t* src_b = pb + (size_t)tile_n(wave) * 128 * B_BYTES + share;
#pragma unroll 1
        for (int it = 0; it < 128; it++, src_a += A_BYTES, src_b += B_BYTES) {
          const uint32_t st = it & 3, full = base + FULL + 8 * st, dst = base + st * STAGE;
          bar_wait(base + EMPTY + 8 * st, ((it >> 2) & 1) ^ 1);
          asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full), "r"(STAGE) : "memory");
          asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                       " [%0], [%1], %2, [%3], %4;"
                       ::"r"(dst + A_BYTES + share), "l"(src_b), "r"(B_BYTES / 2), "r"(full), "h"((uint16_t)3)
                       : "memory");
          asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                       ::"r"(dst), "l"(src_a), "r"(A_BYTES), "r"(full) : "memory");
        }
      }
    }
    __syncwarp();
    cluster_arrive();
    cluster_wait();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const int cw = warp - 4, g = lane >> 2, t = lane & 3;
    uint32_t empty;
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(empty) : "r"(base + EMPTY), "r"(lane & 1));
    const uint32_t staging = base + OFF_OUT + cw * 4096;
    const uint32_t lane_addr = staging + g * 128 + ((t * 8) ^ (g << 4));

#pragma unroll 1
    for (int wave = 0; wave < 4; wave++) {
      const int row = tile_m(wave) * 128 + cw * 16, col = tile_n(wave) * 256;
      // The warp holds the tile's column scales, eight a lane.
      const float row0 = __ldcg(scales + row + g), row1 = __ldcg(scales + row + g + 8);
      float col_scale[8];
#pragma unroll
      for (int c = 0; c < 8; c++) col_scale[c] = __ldcg(scales + DIM + col + 32 * c + lane);

      uint32_t d[128];
#pragma unroll
      for (int i = 0; i < 128; i++) d[i] = 0;
      run_stages<true>(d, base, cw >> 2, empty, lane);
#pragma unroll
      for (int i = 0; i < 128; i++) d[i] = __float_as_uint(16.f * (float)(int)d[i]);
      run_stages<false>(d, base, cw >> 2, empty, lane);

      // Each warp stores 16x32 pieces through two buffers of its own.
#pragma unroll
      for (int c = 0; c < 8; c++) {
        if (lane == 0) asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
        __syncwarp();
#pragma unroll
        for (int j = 0; j < 4; j++) {
          const float s0 = __shfl_sync(0xffffffffu, col_scale[c], 8 * j + 2 * t);
          const float s1 = __shfl_sync(0xffffffffu, col_scale[c], 8 * j + 2 * t + 1);
          const int i = 16 * c + 4 * j;
          const uint32_t addr = (lane_addr ^ (j << 5)) + (c & 1) * 2048;
          asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(addr), "f"(__uint_as_float(d[i]) * row0 * s0),
                       "f"(__uint_as_float(d[i + 1]) * row0 * s1) : "memory");
          asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(addr + 1024),
                       "f"(__uint_as_float(d[i + 2]) * row1 * s0), "f"(__uint_as_float(d[i + 3]) * row1 * s1)
                       : "memory");
        }
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncwarp();
        if (lane == 0) {
          asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
                       ::"l"(&map_c), "r"(staging + (c & 1) * 2048), "r"(col + 32 * c), "r"(row) : "memory");
          asm volatile("cp.async.bulk.commit_group;" ::: "memory");
        }
      }
      __syncwarp();
    }
    if (lane == 0) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    __syncwarp();
    cluster_arrive();
    cluster_wait();
  }
}

extern "C" void matmul(const float* a, const float* b, void* pa, void* pb, float* scales, float* c,
                       cudaStream_t stream) {
  CUtensorMap map_c;
  cuuint64_t dims[2] = {DIM, DIM}, strides[1] = {DIM * 4};
  cuuint32_t box[2] = {32, 16}, elem[2] = {1, 1};
  cuTensorMapEncodeTiled(&map_c, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, c, dims, strides, box, elem,
                         CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE,
                         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  cudaFuncSetAttribute(gemm_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);

  pack_kernel<<<2048, 256, 0, stream>>>(a, b, (uint8_t*)pa, (uint8_t*)pb, scales);

  cudaLaunchAttribute attr;
  attr.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attr.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(128);
  config.blockDim = dim3(384);
  config.dynamicSmemBytes = SMEM_BYTES;
  config.stream = stream;
  config.attrs = &attr;
  config.numAttrs = PDL ? 1 : 0;
  cudaLaunchKernelEx(&config, gemm_kernel, (const uint8_t*)pa, (const uint8_t*)pb, (const float*)scales, map_c);
}
