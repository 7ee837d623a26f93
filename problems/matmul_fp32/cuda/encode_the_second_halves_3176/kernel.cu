// FP32 matmul as one FP16 product plus one FP8 product that holds both cross terms.
// Each row of A and column of B is scaled by a power of two and encoded as h = half(x), p = e4m3(x) and
// l = e4m3(4096 (x - h)). The GEMM sums pA*lB + lA*pB, scales that by 2^-12, and continues with hA*hB.
// Kernel 1 encodes the first 2048 rows of A and columns of B; three spare warps of each GEMM block encode the rest.
// Tiles are 128x256 with 128 bytes of K a stage, 4 stages, in clusters of 2 along M with B multicast.
// Packed layout: [64 panels: A, then B transposed][128 steps: 64 FP8, then 64 FP16][128 lines][128 bytes].
// arch: sm_90a
// tune: DEFER = 2, 3
// tune: AHEAD = 5, 0
// tune: PACE = 1, 0
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cuda.h>
#include <cooperative_groups.h>
#include <cstdint>

namespace cg = cooperative_groups;

constexpr int DIM = 4096, MID = 2048;
constexpr int BOX_BYTES = 128 * 128;
constexpr int PHASE_STEPS = 64;
constexpr int STEPS = 2 * PHASE_STEPS;
constexpr size_t HALF_OFFSET = (size_t)PHASE_STEPS * BOX_BYTES;
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr int COUNTER_STRIDE = 32;  // words between the counters of A's and B's second halves

__device__ __forceinline__ void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

__device__ __forceinline__ void prefetch_l2(const void* src, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(src), "r"(bytes) : "memory");
}

// ---------------------------------------------------------------- encoding

constexpr int PREP_SMEM = 512 * 32 * 4;
constexpr int PREP_B_BLOCKS = 512;
constexpr int PREP_A_BLOCKS = 512;

// Lines 0..4095 are rows of A, and lines 4096..8191 are columns of B.
__device__ __forceinline__ size_t packed_offset(int line, int step) {
  return (size_t)((line >> 7) * STEPS + step) * BOX_BYTES + (line & 127) * 128;
}

// The power of two that puts amax in [128, 256), and its inverse.
__device__ __forceinline__ void line_scale(float amax, float& scale, float& inverse) {
  const int e = min(max(__float_as_int(amax) >> 23, 8), 254);
  scale = __int_as_float((261 - e) << 23);
  inverse = __int_as_float((e - 7) << 23);
}

__device__ __forceinline__ float largest(const float4& v) {
  return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
}

__device__ __forceinline__ void track_columns(float (&m)[4], const float4& v) {
  m[0] = fmaxf(m[0], fabsf(v.x));
  m[1] = fmaxf(m[1], fabsf(v.y));
  m[2] = fmaxf(m[2], fabsf(v.z));
  m[3] = fmaxf(m[3], fabsf(v.w));
}

__device__ __forceinline__ uint32_t pack_e4m3(float a, float b, float c, float d) {
  uint32_t r;
  asm("{\n.reg .b16 lo, hi;\n"
      "cvt.rn.satfinite.e4m3x2.f32 lo, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 hi, %4, %3;\n"
      "mov.b32 %0, {lo, hi};\n}"
      : "=r"(r)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return r;
}

struct Code {
  uint32_t h01, h23, p, l;
};

__device__ __forceinline__ Code encode4(float a, float b, float c, float d, float scale) {
  a *= scale;
  b *= scale;
  c *= scale;
  d *= scale;
  const __half2 h01 = __floats2half2_rn(a, b), h23 = __floats2half2_rn(c, d);
  const float2 f01 = __half22float2(h01), f23 = __half22float2(h23);
  Code r;
  r.h01 = *reinterpret_cast<const uint32_t*>(&h01);
  r.h23 = *reinterpret_cast<const uint32_t*>(&h23);
  r.p = pack_e4m3(a, b, c, d);
  r.l = pack_e4m3((a - f01.x) * 4096.f, (b - f01.y) * 4096.f, (c - f23.x) * 4096.f, (d - f23.y) * 4096.f);
  return r;
}

// Four values of a row of A, in the FP8 order (p, l).
__device__ __forceinline__ void store_row_piece(uint8_t* dst, const float4& v, float scale) {
  const Code c = encode4(v.x, v.y, v.z, v.w, scale);
  *reinterpret_cast<uint2*>(dst) = make_uint2(c.p, c.l);
  *reinterpret_cast<uint2*>(dst + HALF_OFFSET) = make_uint2(c.h01, c.h23);
}

// Eight values of a column of B, in the FP8 order (l, p, l, p).
__device__ __forceinline__ void store_column_piece(uint8_t* dst, const float (&x)[8], float scale) {
  const Code lo = encode4(x[0], x[1], x[2], x[3], scale);
  const Code hi = encode4(x[4], x[5], x[6], x[7], scale);
  *reinterpret_cast<uint4*>(dst) = make_uint4(lo.l, lo.p, hi.l, hi.p);
  *reinterpret_cast<uint4*>(dst + HALF_OFFSET) = make_uint4(lo.h01, lo.h23, hi.h01, hi.h23);
}

__global__ void __cluster_dims__(8, 1, 1) __launch_bounds__(256, 3)
encode_first_halves(const float* __restrict__ A, const float* __restrict__ B, uint8_t* __restrict__ packed,
                    float* __restrict__ inverse_scale, unsigned* __restrict__ counters) {
  extern __shared__ float4 strip_tile[];
  __shared__ float warp_max[8][32];
  __shared__ float block_max[32];
  __shared__ float column_scale[32];

  asm volatile("griddepcontrol.launch_dependents;");
  const int tid = threadIdx.x, lane = tid & 31, warp = tid >> 5;
  if (blockIdx.x == 0 && tid < 2) counters[COUNTER_STRIDE * tid] = 0;

  if (blockIdx.x >= PREP_B_BLOCKS) {
    // Four rows of A, two warps a row.
    const int row = (PREP_B_BLOCKS + PREP_A_BLOCKS - 1 - (int)blockIdx.x) * 4 + (warp >> 1);
    const int t = tid & 63;
    const float4* src = reinterpret_cast<const float4*>(A + (size_t)row * DIM) + t;
    float4 v[16];
#pragma unroll
    for (int i = 0; i < 16; i++) v[i] = __ldcs(src + 64 * i);
    float m = 0.f;
#pragma unroll
    for (int i = 0; i < 16; i++) m = fmaxf(m, largest(v[i]));
    m = __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(m)));
    if (lane == 0) block_max[warp] = m;
    __syncthreads();
    float scale, inverse;
    line_scale(fmaxf(m, block_max[warp ^ 1]), scale, inverse);
    if (t == 0) inverse_scale[row] = inverse;
    uint8_t* dst = packed + packed_offset(row, t >> 4) + (t & 15) * 8;
#pragma unroll
    for (int i = 0; i < 16; i++) store_row_piece(dst + i * 4 * BOX_BYTES, v[i], scale);
    return;
  }

  // 512 k x 32 columns of B. The cluster covers the whole strip.
  cg::cluster_group cluster = cg::this_cluster();
  const int rank = blockIdx.x & 7;
  const int col0 = (PREP_B_BLOCKS / 8 - 1 - (int)(blockIdx.x >> 3)) * 32;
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
      track_columns(m, v[i]);
    }
#pragma unroll
    for (int c = 0; c < 4; c++) {
      m[c] = fmaxf(m[c], __shfl_xor_sync(ALL_LANES, m[c], 8));
      m[c] = fmaxf(m[c], __shfl_xor_sync(ALL_LANES, m[c], 16));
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

  // A warp encodes one step of 64 k. Eight lanes write one 128-byte line.
  const int group = lane & 7;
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
    uint8_t* dst = packed + packed_offset(DIM + col0 + quad * 4, rank * 8 + warp) + group * 16;
#pragma unroll
    for (int c = 0; c < 4; c++) store_column_piece(dst + c * 128, x[c], column_scale[quad * 4 + c]);
  }
  cluster_wait();  // the peers have finished reading block_max
}

// ---------------------------------------------------------------- GEMM layout

constexpr int GEMM_BLOCKS = 128;
constexpr int STAGES = 4;
constexpr int TILES = 4;
constexpr int STAGE_BYTES = 3 * BOX_BYTES;
constexpr int STAGING_OFFSET = STAGES * STAGE_BYTES;
constexpr int SCALE_OFFSET = STAGING_OFFSET + 8 * 4096;
constexpr int BARRIER_OFFSET = SCALE_OFFSET + 2 * 1024;
constexpr int PROGRESS_OFFSET = BARRIER_OFFSET + 2 * STAGES * 8;
constexpr int ROW_MAX_OFFSET = PROGRESS_OFFSET + 16;
constexpr int COLUMN_MAX_OFFSET = ROW_MAX_OFFSET + 32;
constexpr int GEMM_SMEM = COLUMN_MAX_OFFSET + 192;
constexpr int DIRECT = 8 - DEFER;  // 32-column chunks stored at once; the others go out during the next tile
constexpr int CONSUMER_REGS = DEFER == 3 ? 208 : 200;
constexpr int PRODUCER_REGS = 504 - 2 * CONSUMER_REGS;
static_assert(GEMM_SMEM <= 232448, "shared memory budget");

// ---------------------------------------------------------------- converter warps (96 threads)

__device__ __forceinline__ void converter_barrier() {
  __syncwarp();
  asm volatile("bar.sync 3, 96;" ::: "memory");
}

// Waits until the block's TMA thread has reached `step`, which spreads the converters' memory traffic.
// The rows of A are first needed at step 128 and the columns of B at step 256; every target lies before those.
__device__ __forceinline__ void keep_pace(uint8_t* smem, int step) {
#if PACE
  while (*reinterpret_cast<volatile int*>(smem + PROGRESS_OFFSET) < step) __nanosleep(200);
  __syncwarp();
#endif
}

__device__ __forceinline__ void publish(unsigned* counter, int tid) {
  __threadfence();
  asm volatile("fence.proxy.async;" ::: "memory");
  converter_barrier();
  if (tid == 0) asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(1) : "memory");
  __syncwarp();
}

// The block's 16 rows of A's second half, each held in the registers of all three warps.
__device__ __forceinline__ void convert_rows(const float* A, uint8_t* packed, float* inverse_scale, uint8_t* smem,
                                             int warp, int lane) {
  const int tid = warp * 32 + lane;
#pragma unroll 1
  for (int r = 0; r < 16; r++) {
    keep_pace(smem, 6 * r);
    const int row = MID + blockIdx.x * 16 + r;
    const float4* src = reinterpret_cast<const float4*>(A + (size_t)row * DIM) + tid;
    float4 v[11];
#pragma unroll
    for (int i = 0; i < 10; i++) v[i] = __ldcs(src + 96 * i);
    v[10] = make_float4(0.f, 0.f, 0.f, 0.f);
    if (warp < 2) v[10] = __ldcs(src + 960);
    if (tid == 64 && r < 15) prefetch_l2(A + (size_t)(row + 1) * DIM, DIM * 4);
    __syncwarp();

    float m = 0.f;
#pragma unroll
    for (int i = 0; i < 11; i++) m = fmaxf(m, largest(v[i]));
    m = __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(m)));
    float* maxima = reinterpret_cast<float*>(smem + ROW_MAX_OFFSET) + 4 * (r & 1);
    if (lane == 0) maxima[warp] = m;
    converter_barrier();
    float scale, inverse;
    line_scale(fmaxf(fmaxf(maxima[0], maxima[1]), maxima[2]), scale, inverse);
    if (tid == 0) inverse_scale[row] = inverse;

    uint8_t* dst = packed + packed_offset(row, tid >> 4) + (tid & 15) * 8;
#pragma unroll
    for (int i = 0; i < 10; i++) store_row_piece(dst + i * 6 * BOX_BYTES, v[i], scale);
    if (warp < 2) store_row_piece(dst + 60 * BOX_BYTES, v[10], scale);
  }
}

// The block's 16 columns of B's second half. Four lanes lie across the columns and eight along k.
__device__ __forceinline__ void convert_columns(const float* B, uint8_t* packed, float* inverse_scale, uint8_t* smem,
                                                int warp, int lane) {
  const int across = 4 * (lane & 3), along = lane >> 2;
  const int col = MID + blockIdx.x * 16 + across;
  float* maxima = reinterpret_cast<float*>(smem + COLUMN_MAX_OFFSET) + across;

  // First pass: maxima, 128 rows a warp at a time.
  float m[4] = {0.f, 0.f, 0.f, 0.f};
#pragma unroll 1
  for (int chunk = warp; chunk < 32; chunk += 3) {
    keep_pace(smem, 96 + ((chunk * 21) >> 4));
    const float* src = B + (size_t)(chunk * 128 + along) * DIM + col;
    float4 v[16];
#pragma unroll
    for (int i = 0; i < 16; i++) v[i] = __ldcg(reinterpret_cast<const float4*>(src + 8 * i * DIM));
#pragma unroll
    for (int i = 0; i < 16; i++) track_columns(m, v[i]);
  }
#pragma unroll
  for (int c = 0; c < 4; c++) {
#pragma unroll
    for (int mask = 4; mask < 32; mask <<= 1) m[c] = fmaxf(m[c], __shfl_xor_sync(ALL_LANES, m[c], mask));
    if (along == 0) maxima[warp * 16 + c] = m[c];
  }
  converter_barrier();
  float scale[4];
#pragma unroll
  for (int c = 0; c < 4; c++) {
    float inverse;
    line_scale(fmaxf(fmaxf(maxima[c], maxima[16 + c]), maxima[32 + c]), scale[c], inverse);
    if (warp == 0 && along == 0) inverse_scale[DIM + col + c] = inverse;
  }

  // Second pass: one step of 64 k a warp, backwards so that it starts on rows still in L2.
#pragma unroll 1
  for (int n = warp; n < PHASE_STEPS; n += 3) {
    keep_pace(smem, 138 + ((n * 21) >> 4));
    const int step = PHASE_STEPS - 1 - n;
    const float* src = B + (size_t)(step * 64 + along * 8) * DIM + col;
    float x[4][8];
#pragma unroll
    for (int e = 0; e < 8; e++) {
      const float4 f = __ldcs(reinterpret_cast<const float4*>(src + e * DIM));
      x[0][e] = f.x;
      x[1][e] = f.y;
      x[2][e] = f.z;
      x[3][e] = f.w;
    }
    uint8_t* dst = packed + packed_offset(DIM + col, step) + along * 16;
#pragma unroll
    for (int c = 0; c < 4; c++) store_column_piece(dst + c * 128, x[c], scale[c]);
  }
}

// ---------------------------------------------------------------- GEMM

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

__device__ __forceinline__ uint64_t smem_desc(uint32_t address) {
  return (uint64_t)((address & 0x3FFFF) >> 4) | (1ull << 16) | (64ull << 32) | (1ull << 62);
}

#define ACC_REGS                                                                        \
  "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"                             \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"                    \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"                    \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,"                    \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,"                    \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,"                    \
  "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,"        \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127}"
#define ACC8(d, i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define ACC32(d, i) ACC8(d, i), ACC8(d, i + 8), ACC8(d, i + 16), ACC8(d, i + 24)
#define ACC128(d) ACC32(d, 0), ACC32(d, 32), ACC32(d, 64), ACC32(d, 96)

__device__ __forceinline__ void wgmma_fp8(float (&d)[128], uint64_t a, uint64_t b, int accumulate) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %130, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n256k32.f32.e4m3.e4m3 " ACC_REGS ", %128, %129, p, 1, 1;\n}"
      : ACC128(d)
      : "l"(a), "l"(b), "r"(accumulate));
}

__device__ __forceinline__ void wgmma_fp16(float (&d)[128], uint64_t a, uint64_t b) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %130, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 " ACC_REGS ", %128, %129, p, 1, 1, 0, 0;\n}"
      : ACC128(d)
      : "l"(a), "l"(b), "r"(1));
}

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving accumulator arithmetic across this point.
__device__ __forceinline__ void pin(float (&d)[128]) {
#pragma unroll
  for (int i = 0; i < 128; i++) asm volatile("" : "+f"(d[i])::"memory");
}

// Each wave covers one output quadrant, in the order (0,0), (1,0), (1,1), (0,1).
__device__ __forceinline__ int tile_row(int t) {
  const int quadrant = (t ^ (t >> 1)) & 1;
  return quadrant * MID + (int)(blockIdx.x & 15) * 128;
}
__device__ __forceinline__ int tile_col(int t) { return (t >> 1) * MID + (int)(blockIdx.x >> 4) * 256; }

// Index of the first box of the panels that the block loads for tile t.
__device__ __forceinline__ int first_box_a(int t) { return (tile_row(t) >> 7) * STEPS; }
__device__ __forceinline__ int first_box_b(int t) {
  return (((DIM + tile_col(t)) >> 7) + (int)(blockIdx.x & 1)) * STEPS;
}

// The TMA thread: fills the ring for all four tiles.
__device__ __forceinline__ void produce(const CUtensorMap* map, const uint8_t* packed, const unsigned* counters,
                                        uint8_t* smem) {
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const uint32_t full = base + BARRIER_OFFSET, empty = full + STAGES * 8;
  const uint32_t b_offset = (1 + (blockIdx.x & 1)) * BOX_BYTES;
#pragma unroll 1
  for (int t = 0; t < TILES; t++) {
    if (t == 1 || t == 2) {  // the first uses of A's and of B's second half
      unsigned count;
      do {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                     : "=r"(count)
                     : "l"(counters + COUNTER_STRIDE * (t - 1))
                     : "memory");
      } while (count < GEMM_BLOCKS);
      asm volatile("fence.proxy.async;" ::: "memory");
    }
    const int box_a = first_box_a(t), box_b = first_box_b(t);
#pragma unroll 1
    for (int step = 0; step < STEPS; step++) {
      const int s = step & 3;
      const uint32_t stage = base + s * STAGE_BYTES, bar = full + 8 * s;
      mbar_wait(empty + 8 * s, ((step >> 2) & 1) ^ 1);
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(STAGE_BYTES) : "memory");
      asm volatile(
          "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
          " [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(stage + b_offset),
          "l"(map), "r"(bar), "r"(0), "r"((box_b + step) * 128), "h"((uint16_t)3)
          : "memory");
      asm volatile(
          "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%3, %4}], [%2];" ::"r"(stage),
          "l"(map), "r"(bar), "r"(0), "r"((box_a + step) * 128)
          : "memory");
#if AHEAD > 0
      // Eight blocks load each box, and each of them prefetches an eighth of it.
      const bool wraps = step + AHEAD >= STEPS;
      const int next_t = t + wraps, next_step = step + AHEAD - (wraps ? STEPS : 0);
      if (next_t < TILES) {
        prefetch_l2(packed + (size_t)(first_box_a(next_t) + next_step) * BOX_BYTES + (blockIdx.x >> 4) * 2048, 2048);
        prefetch_l2(packed + (size_t)(first_box_b(next_t) + next_step) * BOX_BYTES + ((blockIdx.x & 15) >> 1) * 2048,
                    2048);
      }
#endif
#if PACE
      *reinterpret_cast<volatile int*>(smem + PROGRESS_OFFSET) = t * STEPS + step;
#endif
    }
  }
  // The block stays alive until the peer's last releases have landed.
#pragma unroll 1
  for (int s = 0; s < STAGES; s++) mbar_wait(empty + 8 * s, 1);
}

// Applies the row and column scales to the 32-column chunk c of the accumulators.
__device__ __forceinline__ void scale_chunk(float (&out)[16], const float (&acc)[128], int c, const float2* columns,
                                            float top, float bottom) {
#pragma unroll
  for (int j = 0; j < 4; j++) {
    const float2 s = columns[c * 16 + j * 4];
    out[4 * j + 0] = acc[16 * c + 4 * j + 0] * top * s.x;
    out[4 * j + 1] = acc[16 * c + 4 * j + 1] * top * s.y;
    out[4 * j + 2] = acc[16 * c + 4 * j + 2] * bottom * s.x;
    out[4 * j + 3] = acc[16 * c + 4 * j + 3] * bottom * s.y;
  }
}

// One warp stores 16 rows x 32 columns through one of its two swizzled staging buffers.
__device__ __forceinline__ void store_chunk(const float (&v)[16], int c, const CUtensorMap* map, uint32_t staging,
                                            int row, int col, int lane) {
  const uint32_t buffer = staging + (c & 1) * 2048;
  if (lane == 0) asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
  __syncwarp();
  const int r = lane >> 2, q = lane & 3;
  const uint32_t first = buffer + r * 128 + (((q >> 1) ^ r) << 4) + (q & 1) * 8;
#pragma unroll
  for (int j = 0; j < 4; j++) {
    const uint32_t address = first ^ (32 * j);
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

// Warp 0 feeds the ring, warps 1..3 encode the second halves, and warps 4..11 multiply.
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
gemm_fp8_fp16(const __grid_constant__ CUtensorMap packed_map, const __grid_constant__ CUtensorMap out_map,
              const float* A, const float* B, uint8_t* packed, float* inverse_scale, unsigned* counters) {
  extern __shared__ __align__(1024) uint8_t gemm_smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(gemm_smem);
  const uint32_t full = base + BARRIER_OFFSET, empty = full + STAGES * 8;
  const int tid = threadIdx.x, lane = tid & 31;
  const int warp = __shfl_sync(ALL_LANES, tid >> 5, 0);

  if (tid == 0) {
    for (int s = 0; s < STAGES; s++) {
      mbar_init(full + 8 * s, 1);
      mbar_init(empty + 8 * s, 16);  // eight consumer warps in each of two blocks
    }
    *reinterpret_cast<volatile int*>(gemm_smem + PROGRESS_OFFSET) = 0;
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
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGS));
    if (warp == 0) {
      if (lane == 0) produce(&packed_map, packed, counters, gemm_smem);
    } else {
      convert_rows(A, packed, inverse_scale, gemm_smem, warp - 1, lane);
      publish(counters, tid - 32);
      convert_columns(B, packed, inverse_scale, gemm_smem, warp - 1, lane);
      publish(counters + COUNTER_STRIDE, tid - 32);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGS));
    const int consumer_warp = warp - 4, group = consumer_warp >> 2;
    const uint32_t staging = base + STAGING_OFFSET + consumer_warp * 4096;
    const uint32_t a_base = base + group * (BOX_BYTES / 2), b_base = base + BOX_BYTES;
    float2* column_scales = reinterpret_cast<float2*>(gemm_smem + SCALE_OFFSET + group * 1024);

    // Lanes 0 and 1 release a stage in blocks 0 and 1 of the cluster.
    uint32_t release;
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(release) : "r"(empty), "r"(lane & 1));
    const bool releases = lane < 2;

    float acc[128], held[DEFER][16];
#pragma unroll
    for (int i = 0; i < 128; i++) acc[i] = 0.f;
#pragma unroll
    for (int c = 0; c < DEFER; c++) {
#pragma unroll
      for (int i = 0; i < 16; i++) held[c][i] = 0.f;
    }
    int row = 0, col = 0;  // position of the latest finished tile until the FP8 phase ends

#pragma unroll 1
    for (int t = 0; t < TILES; t++) {
      // FP8 cross terms, interleaved with the previous tile's deferred stores.
      pin(acc);
#pragma unroll 1
      for (int step = 0; step < PHASE_STEPS; step++) {
        const int s = step & 3;
        const uint64_t a = smem_desc(a_base + s * STAGE_BYTES), b = smem_desc(b_base + s * STAGE_BYTES);
        mbar_wait(full + 8 * s, (step >> 2) & 1);
        wgmma_fence();
        wgmma_fp8(acc, a, b, step);
#pragma unroll
        for (int k = 1; k < 4; k++) wgmma_fp8(acc, a + 2 * k, b + 2 * k, 1);
        wgmma_commit();
        wgmma_wait<1>();
        mbar_arrive_cluster(release + 8 * ((step + 3) & 3), releases && step > 0);
        if (t > 0 && (step & 7) == 7) {
#pragma unroll
          for (int c = 0; c < DEFER; c++)
            if ((step >> 3) == c) store_chunk(held[c], DIRECT + c, &out_map, staging, row, col, lane);
        }
      }
      wgmma_wait<0>();
      pin(acc);
      mbar_arrive_cluster(release + 8 * 3, releases);
#pragma unroll
      for (int i = 0; i < 128; i++) acc[i] *= 1.f / 4096.f;
      pin(acc);

      // The TMA thread acquired these lines' counter before it filled this tile's first stage.
      row = tile_row(t) + consumer_warp * 16;
      col = tile_col(t);
      const float top = __ldcg(inverse_scale + row + (lane >> 2));
      const float bottom = __ldcg(inverse_scale + row + (lane >> 2) + 8);
      const float2 column_pair = __ldcg(reinterpret_cast<const float2*>(inverse_scale + DIM + col) + (tid & 127));

      // FP16 main product.
#pragma unroll 1
      for (int step = 0; step < PHASE_STEPS; step++) {
        const int s = step & 3;
        const uint64_t a = smem_desc(a_base + s * STAGE_BYTES), b = smem_desc(b_base + s * STAGE_BYTES);
        mbar_wait(full + 8 * s, (step >> 2) & 1);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < 4; k++) wgmma_fp16(acc, a + 2 * k, b + 2 * k);
        wgmma_commit();
        wgmma_wait<1>();
        mbar_arrive_cluster(release + 8 * ((step + 3) & 3), releases && step > 0);
      }
      column_scales[tid & 127] = column_pair;
      asm volatile("bar.sync %0, 128;" ::"r"(1 + group) : "memory");
      wgmma_wait<0>();
      pin(acc);
      mbar_arrive_cluster(release + 8 * 3, releases);

      const float2* columns = column_scales + (lane & 3);
#pragma unroll
      for (int c = 0; c < DIRECT; c++) {
        float v[16];
        scale_chunk(v, acc, c, columns, top, bottom);
        store_chunk(v, c, &out_map, staging, row, col, lane);
      }
#pragma unroll
      for (int c = 0; c < DEFER; c++) scale_chunk(held[c], acc, DIRECT + c, columns, top, bottom);
    }

#pragma unroll
    for (int c = 0; c < DEFER; c++) store_chunk(held[c], DIRECT + c, &out_map, staging, row, col, lane);
    if (lane == 0) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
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

// `scratch` holds the packed operands, then 8192 inverse scales, then two counters 128 bytes apart.
extern "C" void matmul_split(const float* a, const float* b, float* c, void* scratch, cudaStream_t stream) {
  uint8_t* packed = static_cast<uint8_t*>(scratch);
  float* inverse_scale = reinterpret_cast<float*>(packed + (size_t)64 * STEPS * BOX_BYTES);
  unsigned* counters = reinterpret_cast<unsigned*>(inverse_scale + 2 * DIM);

  static bool configured = false;
  if (!configured) {
    cudaFuncSetAttribute(encode_first_halves, cudaFuncAttributeMaxDynamicSharedMemorySize, PREP_SMEM);
    cudaFuncSetAttribute(gemm_fp8_fp16, cudaFuncAttributeMaxDynamicSharedMemorySize, GEMM_SMEM);
    configured = true;
  }

  encode_first_halves<<<PREP_B_BLOCKS + PREP_A_BLOCKS, 256, PREP_SMEM, stream>>>(a, b, packed, inverse_scale,
                                                                                counters);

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
  cudaLaunchKernelEx(&config, gemm_fp8_fp16, packed_map, out_map, a, b, packed, inverse_scale, counters);
}
