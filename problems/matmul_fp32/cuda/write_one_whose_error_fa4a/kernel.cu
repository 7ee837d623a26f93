// FP32 matmul as three FP16 products: low*high + high*low + high*high.
// Each row of A and column of B is scaled by a power of two and split into h = half(x) and l = half(x - h).
// Tensor cores sum runs of 32 k, cross terms first, and each run is added to separate FP32 sums.
// Tiles are 128x256 with 32 k a stage, 4 stages, in clusters of 2 along M with B multicast.
// Each of two warpgroups computes its 64x256 part as two 64x128 halves.
// A first kernel splits the operands of the first output quadrant; spare warps of the GEMM split the rest.
// Packed layout: [64 panels: A, then B transposed][128 steps][128 lines][32 high halves, 32 low halves].
// arch: sm_90a
// tune: TAKE_TURNS = 1, 0
// tune: PREP_OCCUPANCY = 3, 2
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cuda.h>
#include <cooperative_groups.h>
#include <cstdint>

namespace cg = cooperative_groups;

constexpr int DIM = 4096;
constexpr int EARLY = DIM / 2;  // rows of A and columns of B that are split before the GEMM starts
constexpr int BOX_BYTES = 128 * 128;
constexpr int STEPS = DIM / 32;
constexpr int LOW_OFFSET = 64;
constexpr unsigned ALL = 0xffffffffu;

__device__ __forceinline__ void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// ---------------------------------------------------------------- splitting

constexpr int PREP_SMEM = 512 * 32 * 4;
constexpr int PREP_B_BLOCKS = EARLY / 32 * 8;
constexpr int PREP_A_BLOCKS = EARLY / 4;

// Lines 0..4095 are rows of A, and lines 4096..8191 are columns of B.
__device__ __forceinline__ uint32_t packed_offset(int line, int step) {
  return (uint32_t)((line >> 7) * STEPS + step) * BOX_BYTES + (line & 127) * 128;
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

__device__ __forceinline__ void split2(float a, float b, float scale, uint32_t& high, uint32_t& low) {
  a *= scale;
  b *= scale;
  const __half2 h = __floats2half2_rn(a, b);
  const float2 f = __half22float2(h);
  const __half2 l = __floats2half2_rn(a - f.x, b - f.y);
  high = *reinterpret_cast<const uint32_t*>(&h);
  low = *reinterpret_cast<const uint32_t*>(&l);
}

__device__ __forceinline__ void store_split4(uint8_t* dst, const float4& v, float scale) {
  uint2 high, low;
  split2(v.x, v.y, scale, high.x, low.x);
  split2(v.z, v.w, scale, high.y, low.y);
  *reinterpret_cast<uint2*>(dst) = high;
  *reinterpret_cast<uint2*>(dst + LOW_OFFSET) = low;
}

__device__ __forceinline__ void store_split8(uint8_t* dst, const float (&x)[8], float scale) {
  uint4 high, low;
  split2(x[0], x[1], scale, high.x, low.x);
  split2(x[2], x[3], scale, high.y, low.y);
  split2(x[4], x[5], scale, high.z, low.z);
  split2(x[6], x[7], scale, high.w, low.w);
  *reinterpret_cast<uint4*>(dst) = high;
  *reinterpret_cast<uint4*>(dst + LOW_OFFSET) = low;
}

__global__ void __cluster_dims__(8, 1, 1) __launch_bounds__(256, PREP_OCCUPANCY)
split_early(const float* __restrict__ A, const float* __restrict__ B, uint8_t* __restrict__ packed,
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
    uint8_t* dst = packed + packed_offset(row, t >> 3) + (t & 7) * 8;
#pragma unroll
    for (int i = 0; i < 16; i++) store_split4(dst + i * 8 * BOX_BYTES, v[i], scale);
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

  // A warp splits two steps. Four lanes write one 128-byte line.
  const int group = lane & 7;
  const int step = (rank * 8 + warp) * 2 + (group >> 2);
#pragma unroll
  for (int j = 0; j < 2; j++) {
    const int quad = (lane >> 3) + 4 * j;
    float x[4][8];
#pragma unroll
    for (int e = 0; e < 8; e++) {
      const float4 f = strip_tile[(warp * 64 + group * 8 + e) * 8 + (quad ^ group)];
      x[0][e] = f.x;
      x[1][e] = f.y;
      x[2][e] = f.z;
      x[3][e] = f.w;
    }
    uint8_t* dst = packed + packed_offset(DIM + col0 + quad * 4, step) + (group & 3) * 16;
#pragma unroll
    for (int c = 0; c < 4; c++) store_split8(dst + c * 128, x[c], column_scale[quad * 4 + c]);
  }
  cluster_wait();  // the peers have finished reading block_max
}

// ---------------------------------------------------------------- splitting under the GEMM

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
__device__ __forceinline__ void split_late_rows(const float* A, uint8_t* packed, float* inverse_scale, int spare,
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
    uint8_t* dst = packed + packed_offset(row, lane >> 3) + (lane & 7) * 8;
#pragma unroll 1
    for (int i = 0; i < 32; i += 8) {
      float4 v[8];
#pragma unroll
      for (int j = 0; j < 8; j++) v[j] = __ldcs(src + j * 32);
#pragma unroll
      for (int j = 0; j < 8; j++) store_split4(dst + j * 4 * BOX_BYTES, v[j], scale);
      src += 8 * 32;
      dst += 32 * BOX_BYTES;
    }
  }
}

// The block's 16 late columns of B. A thread owns two columns, and the warps share K.
__device__ __forceinline__ void split_late_columns(const float* B, uint8_t* packed, float* inverse_scale,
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
  for (int step = STEPS - 1 - spare; step >= 0; step -= SPARE_WARPS) {
    const float2* src = reinterpret_cast<const float2*>(B + (size_t)(step * 32 + group * 8) * DIM + col);
    float x0[8], x1[8];
#pragma unroll
    for (int e = 0; e < 8; e++) {
      const float2 f = __ldcs(src + e * (DIM / 2));
      x0[e] = f.x;
      x1[e] = f.y;
    }
    uint8_t* dst = packed + packed_offset(DIM + col, step) + group * 16;
    store_split8(dst, x0, scale0);
    store_split8(dst + 128, x1, scale1);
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
__device__ __forceinline__ uint32_t desc_low(uint32_t address) { return ((address & 0x3FFFF) >> 4) | (1u << 16); }

#define ACC_REGS                                                     \
  "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"          \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31," \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}"
#define ACC8(d, i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define ACC32(d, i) ACC8(d, i), ACC8(d, i + 8), ACC8(d, i + 16), ACC8(d, i + 24)

template <int ACCUMULATE>
__device__ __forceinline__ void wgmma_fp16(float (&d)[64], uint32_t a, uint32_t b) {
  asm volatile(
      "{\n.reg .pred p;\n.reg .b64 da, db;\n"
      "setp.ne.b32 p, %67, 0;\n"
      "mov.b64 da, {%64, %66};\n"
      "mov.b64 db, {%65, %66};\n"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 " ACC_REGS ", da, db, p, 1, 1, 0, 0;\n}"
      : ACC32(d, 0), ACC32(d, 32)
      : "r"(a), "r"(b), "r"(0x40000040u), "n"(ACCUMULATE));
}

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Keeps the compiler from moving arithmetic on these registers across this point.
__device__ __forceinline__ void pin(float (&d)[64]) {
#pragma unroll
  for (int i = 0; i < 64; i++) asm volatile("" : "+f"(d[i])::"memory");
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
__device__ __forceinline__ void scale_chunk(float (&out)[16], const float (&sum)[2][64], int c, const float2* columns,
                                            float top, float bottom) {
#pragma unroll
  for (int j = 0; j < 4; j++) {
    const float2 s = columns[c * 16 + j * 4];
    const int i = 16 * (c & 3) + 4 * j;
    out[4 * j + 0] = unscale(sum[c >> 2][i + 0], top, s.x);
    out[4 * j + 1] = unscale(sum[c >> 2][i + 1], top, s.y);
    out[4 * j + 2] = unscale(sum[c >> 2][i + 2], bottom, s.x);
    out[4 * j + 3] = unscale(sum[c >> 2][i + 3], bottom, s.y);
  }
}

// One warp stores 16 rows x 32 columns through one of its two swizzled staging buffers.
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
gemm_fp16x3(const __grid_constant__ CUtensorMap packed_map, const __grid_constant__ CUtensorMap out_map,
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
      split_late_rows(A, packed, inverse_scale, warp - 1, lane);
      publish(counters, lane);
      split_late_columns(B, packed, inverse_scale, reinterpret_cast<float2*>(gemm_smem + MAXIMA_OFFSET), warp - 1,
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
          // Odd tiles walk K backwards, and so start on operands that the previous tile left in L2.
          const int k_line = ((t & 1) ? STEPS - 1 - step : step) * 128;
          mbar_wait(empty + 8 * s, ((step >> 2) & 1) ^ 1);
          asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(STAGE_BYTES)
                       : "memory");
          asm volatile(
              "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
              " [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(stage + (1 + rank) * BOX_BYTES),
              "l"(&packed_map), "r"(bar), "r"(0), "r"(b_line + k_line), "h"((uint16_t)3)
              : "memory");
          asm volatile(
              "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
              " [%0], [%1, {%3, %4}], [%2];" ::"r"(stage),
              "l"(&packed_map), "r"(bar), "r"(0), "r"(a_line + k_line)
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

#pragma unroll 1
    for (int t = 0; t < TILES; t++) {
      float sum[2][64], run[64];
#pragma unroll
      for (int i = 0; i < 64; i++) sum[0][i] = sum[1][i] = run[i] = 0.f;

      // Once the tile's first stage has arrived, its scales are published too.
      mbar_wait(full, 0);
      const int row = tile_row(t) + consumer_warp * 16, col = tile_col(t);
      const float top = load_scale(inverse_scale + row + (lane >> 2));
      const float bottom = load_scale(inverse_scale + row + (lane >> 2) + 8);
      const float left = load_scale(inverse_scale + DIM + col + 2 * (tid & 127));
      const float right = load_scale(inverse_scale + DIM + col + 2 * (tid & 127) + 1);

#pragma unroll 1
      for (int step = 0; step < STEPS; step++) {
        const int s = step & 3;
        const uint32_t a = a_base + s * (STAGE_BYTES / 16);
        mbar_wait(full + 8 * s, (step >> 2) & 1);
#pragma unroll
        for (int part = 0; part < 2; part++) {
          const uint32_t b = b_base + s * (STAGE_BYTES / 16) + part * (BOX_BYTES / 16);
          wait_turn(group);
          pin(run);
          wgmma_fence();
          // Offsets 0 and 2 address the high halves, 4 and 6 the low halves.
          wgmma_fp16<0>(run, a + 4, b);
          wgmma_fp16<1>(run, a + 6, b + 2);
          wgmma_fp16<1>(run, a, b + 4);
          wgmma_fp16<1>(run, a + 2, b + 6);
          wgmma_fp16<1>(run, a, b);
          wgmma_fp16<1>(run, a + 2, b + 2);
          wgmma_commit();
          pass_turn(group);
          wgmma_wait();
          pin(run);
          if (part == 1) mbar_arrive_cluster(release + 8 * s, releases);
#pragma unroll
          for (int i = 0; i < 64; i++) sum[part][i] += run[i];
          pin(sum[part]);
        }
      }

      column_scales[tid & 127] = make_float2(left, right);
      asm volatile("bar.sync %0, 128;" ::"r"(SCALE_BARRIER + group) : "memory");
      const float2* columns = column_scales + (lane & 3);
#pragma unroll
      for (int c = 0; c < 8; c++) {
        float v[16];
        scale_chunk(v, sum, c, columns, top, bottom);
        store_chunk(v, c, &out_map, staging, row, col, lane);
      }
    }

    if (group == 0) wait_turn(group);  // takes the other warpgroup's last arrival
    cluster_arrive();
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
    cudaFuncSetAttribute(split_early, cudaFuncAttributeMaxDynamicSharedMemorySize, PREP_SMEM);
    cudaFuncSetAttribute(gemm_fp16x3, cudaFuncAttributeMaxDynamicSharedMemorySize, GEMM_SMEM);
    configured = true;
  }
  uint8_t* packed = static_cast<uint8_t*>(packed_space);
  int* counters = static_cast<int*>(counter_space);

  split_early<<<PREP_B_BLOCKS + PREP_A_BLOCKS, 256, PREP_SMEM, stream>>>(a, b, packed, inverse_scale, counters);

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
  cudaLaunchKernelEx(&config, gemm_fp16x3, packed_map, out_map, a, b, packed, inverse_scale, counters);
}
