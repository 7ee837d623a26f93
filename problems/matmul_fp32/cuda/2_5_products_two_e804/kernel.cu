// FP32 matmul as two FP16 products and one FP8 product.
// Each row of A and column of B is scaled by a power of two. With d = 1/416, a scaled value is x = (1-d) h + d u,
// where h and u are halves. For y = (1-d) g + d v:  x y = (1-d) h g + d u v - d (1-d) (u-h) (v-g).
// A tile sums the last term in FP8 from p = e4m3((u-h) / 8), continues with u v on the same accumulators,
// and then adds h g in runs of 64 k with FP32 additions, as two 64x128 halves for each warpgroup.
// Tiles are 128x256 with 128 bytes of K a stage, 4 stages, in clusters of 2 along M with B multicast.
// A first kernel encodes the operands of the first output quadrant; spare warps of the GEMM encode the rest.
// Packed layout: [64 panels: A, then B transposed][160 steps: 32 of p, 64 of u, 64 of h][128 lines][128 bytes].
// arch: sm_90a
// tune: TAKE_TURNS = 1, 0
// tune: DEFER = 4, 2, 0
// tune: PREP_OCCUPANCY = 3, 2
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cuda.h>
#include <cooperative_groups.h>
#include <cstdint>

namespace cg = cooperative_groups;

constexpr int DIM = 4096;
constexpr int EARLY = DIM / 2;  // rows of A and columns of B that are encoded before the GEMM starts
constexpr int BOX_BYTES = 128 * 128;
constexpr int FP8_STEPS = DIM / 128;
constexpr int FP16_STEPS = DIM / 64;
constexpr int STEPS = FP8_STEPS + 2 * FP16_STEPS;
constexpr int U_TO_H = FP16_STEPS * BOX_BYTES;
constexpr unsigned ALL = 0xffffffffu;

constexpr float GAIN = 416.f;                                // 1 / d
constexpr float AFTER_FP8 = (float)(-64.0 * 415.0 / 416.0);  // -(1-d), and the factor 8 of each p
constexpr float AFTER_CROSS = (float)(1.0 / 415.0);          // d / (1-d)
constexpr float AFTER_MAIN = (float)(415.0 / 416.0);         // 1-d

__device__ __forceinline__ void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// ---------------------------------------------------------------- encoding

constexpr int PREP_SMEM = 512 * 32 * 4;
constexpr int PREP_B_BLOCKS = EARLY / 32 * 8;
constexpr int PREP_A_BLOCKS = EARLY / 4;

// Lines 0..4095 are rows of A, and lines 4096..8191 are columns of B.
__device__ __forceinline__ uint32_t packed_offset(int line, int step) {
  return (uint32_t)((line >> 7) * STEPS + step) * BOX_BYTES + (line & 127) * 128;
}
__device__ __forceinline__ uint32_t p_offset(int line, int k) { return packed_offset(line, k >> 7) + (k & 127); }
__device__ __forceinline__ uint32_t u_offset(int line, int k) {
  return packed_offset(line, FP8_STEPS + (k >> 6)) + (k & 63) * 2;
}

// The power of two that puts amax in [2^14, 2^15), and its inverse.
__device__ __forceinline__ void line_scale(float amax, float& scale, float& inverse) {
  const int e = min(max(__float_as_int(amax) >> 23, 15), 254);
  scale = __int_as_float((268 - e) << 23);
  inverse = __int_as_float((e - 14) << 23);
}

__device__ __forceinline__ float max_abs(float m, const float4& v) {
  return fmaxf(m, fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))));
}

// Encodes two values, and returns their two FP8 bytes.
__device__ __forceinline__ uint16_t encode2(float a, float b, float scale, uint32_t& h_bits, uint32_t& u_bits) {
  a *= scale;
  b *= scale;
  const __half2 h = __floats2half2_rn(a, b);
  const float2 hf = __half22float2(h);
  const __half2 u = __floats2half2_rn(fmaf(GAIN, a - hf.x, hf.x), fmaf(GAIN, b - hf.y, hf.y));
  const float2 uf = __half22float2(u);
  h_bits = *reinterpret_cast<const uint32_t*>(&h);
  u_bits = *reinterpret_cast<const uint32_t*>(&u);
  uint16_t p;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(p) : "f"((uf.y - hf.y) * 0.125f), "f"((uf.x - hf.x) * 0.125f));
  return p;
}

__device__ __forceinline__ uint32_t join(uint16_t low, uint16_t high) {
  uint32_t r;
  asm("mov.b32 %0, {%1, %2};" : "=r"(r) : "h"(low), "h"(high));
  return r;
}

__device__ __forceinline__ void store_encoded4(uint8_t* p_dst, uint8_t* u_dst, const float4& v, float scale) {
  uint2 h, u;
  const uint16_t p0 = encode2(v.x, v.y, scale, h.x, u.x);
  const uint16_t p1 = encode2(v.z, v.w, scale, h.y, u.y);
  *reinterpret_cast<uint32_t*>(p_dst) = join(p0, p1);
  *reinterpret_cast<uint2*>(u_dst) = u;
  *reinterpret_cast<uint2*>(u_dst + U_TO_H) = h;
}

__device__ __forceinline__ void store_encoded8(uint8_t* p_dst, uint8_t* u_dst, const float (&x)[8], float scale) {
  uint4 h, u;
  const uint16_t p0 = encode2(x[0], x[1], scale, h.x, u.x);
  const uint16_t p1 = encode2(x[2], x[3], scale, h.y, u.y);
  const uint16_t p2 = encode2(x[4], x[5], scale, h.z, u.z);
  const uint16_t p3 = encode2(x[6], x[7], scale, h.w, u.w);
  *reinterpret_cast<uint2*>(p_dst) = make_uint2(join(p0, p1), join(p2, p3));
  *reinterpret_cast<uint4*>(u_dst) = u;
  *reinterpret_cast<uint4*>(u_dst + U_TO_H) = h;
}

__global__ void __cluster_dims__(8, 1, 1) __launch_bounds__(256, PREP_OCCUPANCY)
encode_early(const float* __restrict__ A, const float* __restrict__ B, uint8_t* __restrict__ packed,
             float* __restrict__ inverse_scale, int* __restrict__ counters) {
  extern __shared__ float4 strip_tile[];
  __shared__ float warp_max[8][32];
  __shared__ float block_max[32];
  __shared__ float column_scale[32];

  asm volatile("griddepcontrol.launch_dependents;");
  const int tid = threadIdx.x, lane = tid & 31, warp = tid >> 5;

  if (blockIdx.x >= PREP_B_BLOCKS) {
    // Four rows of A, two warps a row.
    if (blockIdx.x == PREP_B_BLOCKS && tid < 2) counters[tid] = 0;
    const int row = ((int)blockIdx.x - PREP_B_BLOCKS) * 4 + (warp >> 1);
    const int t = tid & 63;
    const float4* src = reinterpret_cast<const float4*>(A + (size_t)row * DIM) + t;
    float4 v[16];
#pragma unroll
    for (int i = 0; i < 16; i++) v[i] = __ldcs(src + 64 * i);
    float m = 0.f;
#pragma unroll
    for (int i = 0; i < 16; i++) m = max_abs(m, v[i]);
    m = __uint_as_float(__reduce_max_sync(ALL, __float_as_uint(m)));
    if (lane == 0) block_max[warp] = m;
    __syncthreads();
    float scale, inverse;
    line_scale(fmaxf(m, block_max[warp ^ 1]), scale, inverse);
    if (t == 0) inverse_scale[row] = inverse;
    uint8_t* p_dst = packed + p_offset(row, 4 * t);
    uint8_t* u_dst = packed + u_offset(row, 4 * t);
#pragma unroll
    for (int i = 0; i < 16; i++) store_encoded4(p_dst + i * 2 * BOX_BYTES, u_dst + i * 4 * BOX_BYTES, v[i], scale);
    return;
  }

  // 512 k x 32 columns of B. The cluster covers the whole strip.
  cg::cluster_group cluster = cg::this_cluster();
  const int rank = blockIdx.x & 7;
  const int col0 = (int)(blockIdx.x >> 3) * 32;
  {
    const int quad = tid & 7, r = tid >> 3;
    const float4* src = reinterpret_cast<const float4*>(B + (size_t)(rank * 512 + r) * DIM + col0) + quad;
    float4 v[16];
#pragma unroll
    for (int i = 0; i < 16; i++) v[i] = __ldcs(src + i * 32 * (DIM / 4));
    float m[4] = {0.f, 0.f, 0.f, 0.f};
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const int k = r + 32 * i;
      strip_tile[k * 8 + (quad ^ ((r >> 3) + 4 * (i & 1)))] = v[i];  // swizzled by (k / 8) % 8
      m[0] = fmaxf(m[0], fabsf(v[i].x));
      m[1] = fmaxf(m[1], fabsf(v[i].y));
      m[2] = fmaxf(m[2], fabsf(v[i].z));
      m[3] = fmaxf(m[3], fabsf(v[i].w));
    }
#pragma unroll
    for (int c = 0; c < 4; c++) {
      m[c] = fmaxf(m[c], __shfl_xor_sync(ALL, m[c], 8));
      m[c] = fmaxf(m[c], __shfl_xor_sync(ALL, m[c], 16));
      if (lane < 8) warp_max[warp][lane * 4 + c] = m[c];
    }
  }
  __syncthreads();
  if (warp == 0) {
    float m = 0.f;
#pragma unroll
    for (int w = 0; w < 8; w++) m = fmaxf(m, warp_max[w][lane]);
    block_max[lane] = m;
  }
  cluster.sync();
  if (warp == 0) {
    float m = 0.f;
#pragma unroll
    for (int peer = 0; peer < 8; peer++) m = fmaxf(m, cluster.map_shared_rank(&block_max[0], peer)[lane]);
    float scale, inverse;
    line_scale(m, scale, inverse);
    column_scale[lane] = scale;
    if (rank == 0) inverse_scale[DIM + col0 + lane] = inverse;
  }
  __syncthreads();
  cluster_arrive();

  // A warp encodes 64 k. Eight lanes write one 128-byte line of u and of h, and half a line of p.
  const int group = lane & 7;
  const int local_k = warp * 64 + group * 8;
#pragma unroll
  for (int j = 0; j < 2; j++) {
    const int quad = (lane >> 3) + 4 * j;
    float x[4][8];
#pragma unroll
    for (int e = 0; e < 8; e++) {
      const float4 f = strip_tile[(local_k + e) * 8 + (quad ^ group)];
      x[0][e] = f.x;
      x[1][e] = f.y;
      x[2][e] = f.z;
      x[3][e] = f.w;
    }
    const int line = DIM + col0 + quad * 4, k = rank * 512 + local_k;
    uint8_t* p_dst = packed + p_offset(line, k);
    uint8_t* u_dst = packed + u_offset(line, k);
#pragma unroll
    for (int c = 0; c < 4; c++) store_encoded8(p_dst + c * 128, u_dst + c * 128, x[c], column_scale[quad * 4 + c]);
  }
  cluster_wait();  // the peers have finished reading block_max
}

// ---------------------------------------------------------------- encoding under the GEMM

constexpr int GEMM_BLOCKS = 128;
constexpr int SPARE_WARPS = 3;

// Named barriers. The first two take one id for each consumer warpgroup.
constexpr int SCALE_BARRIER = 1;
constexpr int TURN_BARRIER = 3;
constexpr int SPARE_BARRIER = 5;

// Makes a warp's stores visible to the TMA loads of all blocks, and counts the warp as done.
__device__ __forceinline__ void publish(int* counter, int lane) {
  asm volatile("fence.proxy.async.global;" ::: "memory");
  __threadfence();
  __syncwarp();
  if (lane == 0) asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
  __syncwarp();
}

__device__ __forceinline__ void wait_published(const int* counter) {
  int done;
  do {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(done) : "l"(counter) : "memory");
  } while (done < GEMM_BLOCKS * SPARE_WARPS);
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// The block's 16 late rows of A. A warp reads a row twice, the second time from L2.
__device__ __forceinline__ void encode_late_rows(const float* A, uint8_t* packed, float* inverse_scale, int spare,
                                                 int lane) {
#pragma unroll 1
  for (int r = spare; r < 16; r += SPARE_WARPS) {
    const int row = EARLY + (int)blockIdx.x * 16 + r;
    const float4* src = reinterpret_cast<const float4*>(A + (size_t)row * DIM) + lane;
    if (lane == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(src), "r"(DIM * 4) : "memory");
    __syncwarp();
    float m = 0.f;
#pragma unroll 1
    for (int i = 0; i < 32; i += 8) {
      float4 v[8];
#pragma unroll
      for (int j = 0; j < 8; j++) v[j] = __ldcg(src + i * 32 + j * 32);
#pragma unroll
      for (int j = 0; j < 8; j++) m = max_abs(m, v[j]);
    }
    float scale, inverse;
    line_scale(__uint_as_float(__reduce_max_sync(ALL, __float_as_uint(m))), scale, inverse);
    if (lane == 0) inverse_scale[row] = inverse;
    uint8_t* p_dst = packed + p_offset(row, 4 * lane);
    uint8_t* u_dst = packed + u_offset(row, 4 * lane);
#pragma unroll 1
    for (int i = 0; i < 32; i += 8) {
      float4 v[8];
#pragma unroll
      for (int j = 0; j < 8; j++) v[j] = __ldcs(src + j * 32);
#pragma unroll
      for (int j = 0; j < 8; j++) store_encoded4(p_dst + j * BOX_BYTES, u_dst + j * 2 * BOX_BYTES, v[j], scale);
      src += 8 * 32;
      p_dst += 8 * BOX_BYTES;
      u_dst += 16 * BOX_BYTES;
    }
  }
}

// The block's 16 late columns of B. A thread owns two columns, and the warps share K.
__device__ __forceinline__ void encode_late_columns(const float* B, uint8_t* packed, float* inverse_scale,
                                                    float2* maxima, int spare, int lane) {
  const int pair = lane & 7, group = lane >> 3;
  const int col = EARLY + (int)blockIdx.x * 16 + pair * 2;
  float m0 = 0.f, m1 = 0.f;
#pragma unroll 1
  for (int k = spare * 64; k < DIM; k += SPARE_WARPS * 64) {
    const float2* src = reinterpret_cast<const float2*>(B + (size_t)(k + group) * DIM + col);
    float2 v[16];
#pragma unroll
    for (int i = 0; i < 16; i++) v[i] = __ldcg(src + i * 4 * (DIM / 2));
#pragma unroll
    for (int i = 0; i < 16; i++) {
      m0 = fmaxf(m0, fabsf(v[i].x));
      m1 = fmaxf(m1, fabsf(v[i].y));
    }
  }
#pragma unroll
  for (int o = 8; o <= 16; o <<= 1) {
    m0 = fmaxf(m0, __shfl_xor_sync(ALL, m0, o));
    m1 = fmaxf(m1, __shfl_xor_sync(ALL, m1, o));
  }
  if (lane < 8) maxima[spare * 8 + pair] = make_float2(m0, m1);
  __syncwarp();
  asm volatile("bar.sync %0, %1;" ::"n"(SPARE_BARRIER), "n"(SPARE_WARPS * 32) : "memory");
#pragma unroll
  for (int w = 0; w < SPARE_WARPS; w++) {
    const float2 m = maxima[w * 8 + pair];
    m0 = fmaxf(m0, m.x);
    m1 = fmaxf(m1, m.y);
  }
  float scale0, scale1, inverse0, inverse1;
  line_scale(m0, scale0, inverse0);
  line_scale(m1, scale1, inverse1);
  if (spare == 0 && lane < 8) *reinterpret_cast<float2*>(inverse_scale + DIM + col) = make_float2(inverse0, inverse1);

  // Descending order starts with the values that are still in L2.
#pragma unroll 1
  for (int k0 = DIM - 32 * (spare + 1); k0 >= 0; k0 -= 32 * SPARE_WARPS) {
    const int k = k0 + group * 8;
    const float2* src = reinterpret_cast<const float2*>(B + (size_t)k * DIM + col);
    float x0[8], x1[8];
#pragma unroll
    for (int e = 0; e < 8; e++) {
      const float2 f = __ldcs(src + e * (DIM / 2));
      x0[e] = f.x;
      x1[e] = f.y;
    }
    if (k0 >= 32 * SPARE_WARPS) {
      // Each lane prefetches both sectors of one row of the warp's next batch.
      const float* next = B + (size_t)(k0 - 32 * SPARE_WARPS + lane) * DIM + (col & ~15);
      asm volatile("prefetch.global.L2 [%0];" ::"l"(next));
      asm volatile("prefetch.global.L2 [%0];" ::"l"(next + 8));
    }
    uint8_t* p_dst = packed + p_offset(DIM + col, k);
    uint8_t* u_dst = packed + u_offset(DIM + col, k);
    store_encoded8(p_dst, u_dst, x0, scale0);
    store_encoded8(p_dst + 128, u_dst + 128, x1, scale1);
  }
}

// ---------------------------------------------------------------- GEMM

constexpr int STAGES = 4;
constexpr int TILES = 4;
constexpr int STAGE_BYTES = 3 * BOX_BYTES;
constexpr int STAGING_OFFSET = STAGES * STAGE_BYTES;
constexpr int SCALE_OFFSET = STAGING_OFFSET + 8 * 4096;
constexpr int BARRIER_OFFSET = SCALE_OFFSET + 2 * 1024;
constexpr int MAXIMA_OFFSET = BARRIER_OFFSET + 2 * STAGES * 8;
constexpr int GEMM_SMEM = MAXIMA_OFFSET + SPARE_WARPS * 16 * 4;
constexpr int DIRECT = 8 - DEFER;  // 32-column chunks stored at once; the others go out during the next tile
constexpr int HELD = DEFER > 0 ? DEFER : 1;

__device__ __forceinline__ void mbar_init(uint32_t bar, uint32_t count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}

__device__ __forceinline__ void mbar_wait(uint32_t bar, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred p;\n"
      "WAIT_LOOP:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@p bra WAIT_DONE;\n"
      "bra WAIT_LOOP;\n"
      "WAIT_DONE:\n}" ::"r"(bar), "r"(parity)
      : "memory");
}

// Every phase is a multiple of 8 steps long, so the stage and the parity depend only on the step within it.
__device__ __forceinline__ void wait_step(uint32_t full, int step) { mbar_wait(full + 8 * (step & 3), (step >> 2) & 1); }

__device__ __forceinline__ void mbar_arrive_cluster(uint32_t bar, bool active) {
  asm volatile(
      "{\n.reg .pred p;\n"
      "setp.ne.b32 p, %1, 0;\n"
      "@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}" ::"r"(bar), "r"((int)active)
      : "memory");
}

// The warpgroups alternate on the tensor cores, so that one adds its run while the other multiplies.
__device__ __forceinline__ void wait_turn(int group) {
  if (TAKE_TURNS) asm volatile("bar.sync %0, 256;" ::"r"(TURN_BARRIER + group) : "memory");
}
__device__ __forceinline__ void pass_turn(int group) {
  if (TAKE_TURNS) asm volatile("bar.arrive %0, 256;" ::"r"(TURN_BARRIER + (group ^ 1)) : "memory");
}

__device__ __forceinline__ float load_scale(const float* p) {
  float v;
  asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(v) : "l"(p) : "memory");
  return v;
}

// The low word of a descriptor. The high word is constant: stride 1024, 128-byte swizzle.
constexpr uint32_t DESC_HIGH = 0x40000040u;
__device__ __forceinline__ uint32_t desc_low(uint32_t address) { return ((address & 0x3FFFF) >> 4) | (1u << 16); }

#define REGS_LOW                                                     \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"           \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31," \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define REGS_HIGH                                                                \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,"             \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,"             \
  "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define ACC8(d, i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define ACC32(d, i) ACC8(d, i), ACC8(d, i + 8), ACC8(d, i + 16), ACC8(d, i + 24)
#define ACC128(d) ACC32(d, 0), ACC32(d, 32), ACC32(d, 64), ACC32(d, 96)

__device__ __forceinline__ void wgmma_fp8_n256(float (&d)[128], uint32_t a, uint32_t b) {
  asm volatile(
      "{\n.reg .pred p;\n.reg .b64 da, db;\n"
      "setp.ne.b32 p, %131, 0;\n"
      "mov.b64 da, {%128, %130};\n"
      "mov.b64 db, {%129, %130};\n"
      "wgmma.mma_async.sync.aligned.m64n256k32.f32.e4m3.e4m3 {" REGS_LOW "," REGS_HIGH "}, da, db, p, 1, 1;\n}"
      : ACC128(d)
      : "r"(a), "r"(b), "r"(DESC_HIGH), "n"(1));
}

__device__ __forceinline__ void wgmma_fp16_n256(float (&d)[128], uint32_t a, uint32_t b) {
  asm volatile(
      "{\n.reg .pred p;\n.reg .b64 da, db;\n"
      "setp.ne.b32 p, %131, 0;\n"
      "mov.b64 da, {%128, %130};\n"
      "mov.b64 db, {%129, %130};\n"
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {" REGS_LOW "," REGS_HIGH "}, da, db, p, 1, 1, 0, 0;\n}"
      : ACC128(d)
      : "r"(a), "r"(b), "r"(DESC_HIGH), "n"(1));
}

template <int ACCUMULATE>
__device__ __forceinline__ void wgmma_fp16_n128(float (&d)[64], uint32_t a, uint32_t b) {
  asm volatile(
      "{\n.reg .pred p;\n.reg .b64 da, db;\n"
      "setp.ne.b32 p, %67, 0;\n"
      "mov.b64 da, {%64, %66};\n"
      "mov.b64 db, {%65, %66};\n"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" REGS_LOW "}, da, db, p, 1, 1, 0, 0;\n}"
      : ACC32(d, 0), ACC32(d, 32)
      : "r"(a), "r"(b), "r"(DESC_HIGH), "n"(ACCUMULATE));
}

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving arithmetic on these registers across this point.
template <int COUNT>
__device__ __forceinline__ void pin(float (&d)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(d[i])::"memory");
}

// Waits for a phase's last products, releases its last stage, and weights the sums for the next phase.
__device__ __forceinline__ void finish_phase(float (&sum)[128], float factor, uint32_t release, bool releases) {
  wgmma_wait<0>();
  pin(sum);
  mbar_arrive_cluster(release + 8 * 3, releases);
#pragma unroll
  for (int i = 0; i < 128; i++) sum[i] *= factor;
  pin(sum);
}

// Each wave covers one output quadrant, in the order (0,0), (1,0), (1,1), (0,1).
__device__ __forceinline__ int tile_row(int t) {
  const int quadrant = (t ^ (t >> 1)) & 1;
  return quadrant * EARLY + (int)(blockIdx.x & 15) * 128;
}
__device__ __forceinline__ int tile_col(int t) { return (t >> 1) * EARLY + (int)(blockIdx.x >> 4) * 256; }

// The smaller factor comes first, so that the intermediate overflows only if the result does.
__device__ __forceinline__ float unscale(float x, float r, float c) { return x * fminf(r, c) * fmaxf(r, c); }

// Applies the row and column scales to the 32-column chunk c of the sums.
__device__ __forceinline__ void scale_chunk(float (&out)[16], const float (&sum)[128], int c, const float2* columns,
                                            float top, float bottom) {
#pragma unroll
  for (int j = 0; j < 4; j++) {
    const float2 s = columns[c * 16 + j * 4];
    const int i = 16 * c + 4 * j;
    out[4 * j + 0] = unscale(sum[i + 0], top, s.x);
    out[4 * j + 1] = unscale(sum[i + 1], top, s.y);
    out[4 * j + 2] = unscale(sum[i + 2], bottom, s.x);
    out[4 * j + 3] = unscale(sum[i + 3], bottom, s.y);
  }
}

// One warp stores 16 rows x 32 columns through one of its two swizzled staging buffers. Chunks come in order.
__device__ __forceinline__ void store_chunk(const float (&v)[16], int c, const CUtensorMap* map, uint32_t staging,
                                            int row, int col, int lane) {
  const uint32_t buffer = staging + (c & 1) * 2048;
  if (lane == 0) asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
  __syncwarp();
  const int r = lane >> 2, q = lane & 3;
#pragma unroll
  for (int j = 0; j < 4; j++) {
    const uint32_t address = buffer + r * 128 + (((2 * j + (q >> 1)) ^ r) << 4) + (q & 1) * 8;
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(v[4 * j]), "f"(v[4 * j + 1]) : "memory");
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address + 1024), "f"(v[4 * j + 2]), "f"(v[4 * j + 3])
                 : "memory");
  }
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncwarp();
  if (lane == 0) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];" ::"l"(map),
                 "r"(buffer), "r"(col + 32 * c), "r"(row)
                 : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }
  __syncwarp();
}

// All 128 blocks must be resident together, because they wait for each other's late lines.
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
gemm_three_phases(const __grid_constant__ CUtensorMap packed_map, const __grid_constant__ CUtensorMap out_map,
                  const float* A, const float* B, uint8_t* packed, float* inverse_scale, int* counters) {
  extern __shared__ __align__(1024) uint8_t gemm_smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(gemm_smem);
  const uint32_t full = base + BARRIER_OFFSET, empty = full + STAGES * 8;
  const int tid = threadIdx.x, lane = tid & 31;
  const int warp = __shfl_sync(ALL, tid >> 5, 0);

  if (tid == 0) {
    for (int s = 0; s < STAGES; s++) {
      mbar_init(full + 8 * s, 1);
      mbar_init(empty + 8 * s, 16);  // eight consumer warps in each of two blocks
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    asm volatile("prefetch.tensormap [%0];" ::"l"(&packed_map) : "memory");
    asm volatile("prefetch.tensormap [%0];" ::"l"(&out_map) : "memory");
  }
  __syncwarp();
  cluster_arrive();
  cluster_wait();
  asm volatile("griddepcontrol.wait;" ::: "memory");

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    if (warp > 0) {
      encode_late_rows(A, packed, inverse_scale, warp - 1, lane);
      publish(counters, lane);
      encode_late_columns(B, packed, inverse_scale, reinterpret_cast<float2*>(gemm_smem + MAXIMA_OFFSET), warp - 1,
                          lane);
      publish(counters + 1, lane);
    } else if (lane == 0) {
      const int rank = blockIdx.x & 1;
#pragma unroll 1
      for (int t = 0; t < TILES; t++) {
        if (t == 1 || t == 2) wait_published(counters + t - 1);
        const int a_line = tile_row(t) * STEPS;
        const int b_line = (DIM + tile_col(t) + rank * 128) * STEPS;
#pragma unroll 1
        for (int step = 0; step < STEPS; step++) {
          const int s = step & 3;
          const uint32_t stage = base + s * STAGE_BYTES, bar = full + 8 * s;
          mbar_wait(empty + 8 * s, ((step >> 2) & 1) ^ 1);
          asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(STAGE_BYTES)
                       : "memory");
          asm volatile(
              "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
              " [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(stage + (1 + rank) * BOX_BYTES),
              "l"(&packed_map), "r"(bar), "r"(0), "r"(b_line + step * 128), "h"((uint16_t)3)
              : "memory");
          asm volatile(
              "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
              " [%0], [%1, {%3, %4}], [%2];" ::"r"(stage),
              "l"(&packed_map), "r"(bar), "r"(0), "r"(a_line + step * 128)
              : "memory");
        }
      }
    }
    __syncwarp();
    cluster_arrive();
    cluster_wait();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    const int consumer_warp = warp - 4, group = consumer_warp >> 2;
    const uint32_t staging = base + STAGING_OFFSET + consumer_warp * 4096;
    const uint32_t a_base = desc_low(base + group * (BOX_BYTES / 2)), b_base = desc_low(base + BOX_BYTES);
    float2* column_scales = reinterpret_cast<float2*>(gemm_smem + SCALE_OFFSET + group * 1024);

    // Lanes 0 and 1 release a stage in blocks 0 and 1 of the cluster.
    uint32_t release;
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(release) : "r"(empty), "r"(lane & 1));
    const bool releases = lane < 2;
    if (group == 1) pass_turn(group);

    float held[HELD][16];  // live from the epilogue to the end of phase 1, while no run needs registers
#pragma unroll
    for (int c = 0; c < HELD; c++) {
#pragma unroll
      for (int i = 0; i < 16; i++) held[c][i] = 0.f;
    }
    int row = 0, col = 0;  // position of the previous tile until phase 3 starts

#pragma unroll 1
    for (int t = 0; t < TILES; t++) {
      float sum[128];
#pragma unroll
      for (int i = 0; i < 128; i++) sum[i] = 0.f;
      pin(sum);

      // Phase 1: the second-order term in FP8, interleaved with the previous tile's deferred stores.
#pragma unroll 1
      for (int step = 0; step < FP8_STEPS; step++) {
        const uint32_t stage = (step & 3) * (STAGE_BYTES / 16);
        wait_step(full, step);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < 4; k++) wgmma_fp8_n256(sum, a_base + stage + 2 * k, b_base + stage + 2 * k);
        wgmma_commit();
        wgmma_wait<1>();
        mbar_arrive_cluster(release + 8 * ((step + 3) & 3), releases && step > 0);
        if (t > 0 && (step & 7) == 5) {
#pragma unroll
          for (int c = 0; c < DEFER; c++)
            if ((step >> 3) == c) store_chunk(held[c], DIRECT + c, &out_map, staging, row, col, lane);
        }
      }
      finish_phase(sum, AFTER_FP8, release, releases);

      // Phase 2: u v, which carries both cross terms.
#pragma unroll 1
      for (int step = 0; step < FP16_STEPS; step++) {
        const uint32_t stage = (step & 3) * (STAGE_BYTES / 16);
        wait_step(full, step);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < 4; k++) wgmma_fp16_n256(sum, a_base + stage + 2 * k, b_base + stage + 2 * k);
        wgmma_commit();
        wgmma_wait<1>();
        mbar_arrive_cluster(release + 8 * ((step + 3) & 3), releases && step > 0);
      }
      finish_phase(sum, AFTER_CROSS, release, releases);

      // The tile's scales were published before its first stage was loaded.
      row = tile_row(t) + consumer_warp * 16;
      col = tile_col(t);
      float top = load_scale(inverse_scale + row + (lane >> 2));
      float bottom = load_scale(inverse_scale + row + (lane >> 2) + 8);
      const float left = load_scale(inverse_scale + DIM + col + 2 * (tid & 127));
      const float right = load_scale(inverse_scale + DIM + col + 2 * (tid & 127) + 1);

      // Phase 3: h g in runs of 64 k, each added to the sums with rounding to nearest.
      float run[64];
#pragma unroll
      for (int i = 0; i < 64; i++) run[i] = 0.f;
      wait_step(full, 0);
#pragma unroll 1
      for (int step = 0; step < FP16_STEPS; step++) {
        const int s = step & 3;
        const uint32_t a = a_base + s * (STAGE_BYTES / 16);
#pragma unroll
        for (int part = 0; part < 2; part++) {
          const uint32_t b = b_base + s * (STAGE_BYTES / 16) + part * (BOX_BYTES / 16);
          wait_turn(group);
          pin(run);
          wgmma_fence();
          wgmma_fp16_n128<0>(run, a, b);
          wgmma_fp16_n128<1>(run, a + 2, b + 2);
          wgmma_fp16_n128<1>(run, a + 4, b + 4);
          wgmma_fp16_n128<1>(run, a + 6, b + 6);
          wgmma_commit();
          pass_turn(group);
          // The last step checks its own stage again, which it has not yet released.
          if (part == 1) wait_step(full, min(step + 1, FP16_STEPS - 1));
          wgmma_wait<0>();
          pin(run);
          if (part == 1) mbar_arrive_cluster(release + 8 * s, releases);
#pragma unroll
          for (int i = 0; i < 64; i++) sum[part * 64 + i] += run[i];
          pin(sum);
        }
      }

      column_scales[tid & 127] = make_float2(left, right);
      asm volatile("bar.sync %0, 128;" ::"r"(SCALE_BARRIER + group) : "memory");
      const float2* columns = column_scales + (lane & 3);
      top *= AFTER_MAIN;
      bottom *= AFTER_MAIN;
#pragma unroll
      for (int c = 0; c < DIRECT; c++) {
        float v[16];
        scale_chunk(v, sum, c, columns, top, bottom);
        store_chunk(v, c, &out_map, staging, row, col, lane);
      }
#pragma unroll
      for (int c = 0; c < DEFER; c++) scale_chunk(held[c], sum, DIRECT + c, columns, top, bottom);
    }

    if (group == 0) wait_turn(group);  // takes the other warpgroup's last arrival
    cluster_arrive();
#pragma unroll
    for (int c = 0; c < DEFER; c++) store_chunk(held[c], DIRECT + c, &out_map, staging, row, col, lane);
    if (lane == 0) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    __syncwarp();
    cluster_wait();
  }
}

// ---------------------------------------------------------------- host

static CUtensorMap make_map(CUtensorMapDataType type, void* data, cuuint64_t width, cuuint64_t height,
                            cuuint64_t pitch, cuuint32_t box_width, cuuint32_t box_height) {
  CUtensorMap map;
  const cuuint64_t dims[2] = {width, height};
  const cuuint64_t strides[1] = {pitch};
  const cuuint32_t box[2] = {box_width, box_height};
  const cuuint32_t element_strides[2] = {1, 1};
  cuTensorMapEncodeTiled(&map, type, 2, data, dims, strides, box, element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE,
                         CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

extern "C" void matmul_split(const float* a, const float* b, float* c, void* packed_space, float* inverse_scale,
                             void* counter_space, cudaStream_t stream) {
  static bool configured = false;
  if (!configured) {
    cudaFuncSetAttribute(encode_early, cudaFuncAttributeMaxDynamicSharedMemorySize, PREP_SMEM);
    cudaFuncSetAttribute(gemm_three_phases, cudaFuncAttributeMaxDynamicSharedMemorySize, GEMM_SMEM);
    configured = true;
  }
  uint8_t* packed = static_cast<uint8_t*>(packed_space);
  int* counters = static_cast<int*>(counter_space);

  encode_early<<<PREP_B_BLOCKS + PREP_A_BLOCKS, 256, PREP_SMEM, stream>>>(a, b, packed, inverse_scale, counters);

  const CUtensorMap packed_map =
      make_map(CU_TENSOR_MAP_DATA_TYPE_UINT8, packed, 128, (cuuint64_t)2 * DIM * STEPS, 128, 128, 128);
  const CUtensorMap out_map = make_map(CU_TENSOR_MAP_DATA_TYPE_FLOAT32, c, DIM, DIM, DIM * 4, 32, 16);

  cudaLaunchAttribute attribute;
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(GEMM_BLOCKS);
  config.blockDim = dim3(384);
  config.dynamicSmemBytes = GEMM_SMEM;
  config.stream = stream;
  config.attrs = &attribute;
  config.numAttrs = 1;
  cudaLaunchKernelEx(&config, gemm_three_phases, packed_map, out_map, a, b, packed, inverse_scale, counters);
}
