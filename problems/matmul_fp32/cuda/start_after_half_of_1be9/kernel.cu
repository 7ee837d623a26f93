// FP32 matmul as one FP16 product plus one FP8 product that holds both cross terms.
// Each row of A and column of B is scaled by a power of two and encoded as h = half(x), p = e4m3(x) and
// l = e4m3(4096 (x - h)). The GEMM sums pA*lB + lA*pB, scales that by 2^-12, and continues with hA*hB.
// Kernel 1 encodes k < SPLIT of the first 2048 rows and columns, with scales that leave two bits of headroom.
// Three spare warps of each GEMM block encode the rest and check every value. If one exceeds the headroom, the
// block's lines are encoded again with their true maxima, and the first tile is computed again at the end.
// Tiles are 128x256 with 128 bytes of K a stage, 4 stages, in clusters of 2 along M with B multicast.
// Packed layout: [64 panels: A, then B transposed][128 steps: 64 FP8, then 64 FP16][128 lines][128 bytes].
// arch: sm_90a
// tune: SPLIT = 1536, 2048, 2560
// tune: SPAN = 42, 26
// tune: STREAM_HALVES = 1, 0
// tune: AHEAD = 5, 0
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
constexpr int SPLIT_STEP = SPLIT / 64;
constexpr size_t HALF_OFFSET = (size_t)PHASE_STEPS * BOX_BYTES;
constexpr unsigned ALL_LANES = 0xffffffffu;

constexpr int EXACT = 0, GUESSED = 2;  // bits of headroom for a line's true maximum and for a prefix's
constexpr float SCALED_LIMIT = 256.f;  // the encoding is valid below this magnitude

// Words of the synchronization area.
constexpr int ROWS_DONE = 0;      // blocks that have finished A's second half
constexpr int COLUMNS_DONE = 32;  // blocks that have finished B's second half
constexpr int CHUNKS_DONE = 64;   // 64 bits: for each late chunk of 512 k, a 12-bit count of finished warps
constexpr int REDO = 96;          // 1 if the first tile must be computed again
constexpr int SYNC_WORDS = 128;

__device__ __forceinline__ void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

__device__ __forceinline__ void prefetch_l2(const void* src, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(src), "r"(bytes) : "memory");
}

// ---------------------------------------------------------------- encoding

constexpr int PREP_SMEM = 512 * 32 * 4;
constexpr int PARTS = SPLIT / 512;  // blocks in a cluster of kernel 1
constexpr int PREP_B_BLOCKS = 64 * PARTS;
constexpr int PREP_A_BLOCKS = (MID / 4 + PARTS - 1) / PARTS * PARTS;

// Lines 0..4095 are rows of A, and lines 4096..8191 are columns of B.
__device__ __forceinline__ size_t packed_offset(int line, int step) {
  return (size_t)((line >> 7) * STEPS + step) * BOX_BYTES + (line & 127) * 128;
}

// The power of two that puts amax in [128, 256) / 2^HEADROOM.
template <int HEADROOM>
__device__ __forceinline__ float line_scale(float amax) {
  const int e = min(max(__float_as_int(amax) >> 23, 8), 254);
  return __int_as_float((261 - HEADROOM - e) << 23);
}

// The exact inverse of a power of two.
__device__ __forceinline__ float invert(float power) { return __int_as_float((254 << 23) - __float_as_int(power)); }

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

// The halves are needed later than the FP8 bytes, so they may leave L2 first.
template <typename T>
__device__ __forceinline__ void store_halves(uint8_t* dst, T value) {
#if STREAM_HALVES
  __stcs(reinterpret_cast<T*>(dst + HALF_OFFSET), value);
#else
  *reinterpret_cast<T*>(dst + HALF_OFFSET) = value;
#endif
}

// Four values of a row of A, in the FP8 order (p, l).
__device__ __forceinline__ void store_row_piece(uint8_t* dst, const float4& v, float scale) {
  const Code c = encode4(v.x, v.y, v.z, v.w, scale);
  *reinterpret_cast<uint2*>(dst) = make_uint2(c.p, c.l);
  store_halves(dst, make_uint2(c.h01, c.h23));
}

// Eight values of a column of B, in the FP8 order (l, p, l, p).
__device__ __forceinline__ void store_column_piece(uint8_t* dst, const float (&x)[8], float scale) {
  const Code lo = encode4(x[0], x[1], x[2], x[3], scale);
  const Code hi = encode4(x[4], x[5], x[6], x[7], scale);
  *reinterpret_cast<uint4*>(dst) = make_uint4(lo.l, lo.p, hi.l, hi.p);
  store_halves(dst, make_uint4(lo.h01, lo.h23, hi.h01, hi.h23));
}

__global__ void __cluster_dims__(PARTS, 1, 1) __launch_bounds__(256, 3)
encode_prefixes(const float* __restrict__ A, const float* __restrict__ B, uint8_t* __restrict__ packed,
                float* __restrict__ inverse_scale, unsigned* __restrict__ sync) {
  extern __shared__ float4 strip_tile[];
  __shared__ float warp_max[8][32];
  __shared__ float block_max[32];
  __shared__ float column_scale[32];

  asm volatile("griddepcontrol.launch_dependents;");
  const int tid = threadIdx.x, lane = tid & 31, warp = tid >> 5;
  if (blockIdx.x == 0 && tid < SYNC_WORDS) sync[tid] = 0;

  if (blockIdx.x >= PREP_B_BLOCKS) {
    // Four rows of A, two warps a row.
    constexpr int PIECES = SPLIT / 256;
    const int row0 = ((int)blockIdx.x - PREP_B_BLOCKS) * 4;
    if (row0 >= MID) return;  // padding up to a whole cluster
    const int row = row0 + (warp >> 1), t = tid & 63;
    const float4* src = reinterpret_cast<const float4*>(A + (size_t)row * DIM) + t;
    float4 v[PIECES];
#pragma unroll
    for (int i = 0; i < PIECES; i++) v[i] = __ldcs(src + 64 * i);
    float m = 0.f;
#pragma unroll
    for (int i = 0; i < PIECES; i++) m = fmaxf(m, largest(v[i]));
    m = __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(m)));
    if (lane == 0) block_max[warp] = m;
    __syncthreads();
    const float scale = line_scale<GUESSED>(fmaxf(m, block_max[warp ^ 1]));
    if (t == 0) inverse_scale[row] = invert(scale);
    uint8_t* dst = packed + packed_offset(row, t >> 4) + (t & 15) * 8;
#pragma unroll
    for (int i = 0; i < PIECES; i++) store_row_piece(dst + i * 4 * BOX_BYTES, v[i], scale);
    return;
  }

  // 512 k x 32 columns of B. The cluster covers the strip's prefix.
  cg::cluster_group cluster = cg::this_cluster();
  const int rank = blockIdx.x % PARTS;
  const int col0 = (blockIdx.x / PARTS) * 32;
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
    for (int peer = 0; peer < PARTS; peer++) m = fmaxf(m, cluster.map_shared_rank(&block_max[0], peer)[lane]);
    const float scale = line_scale<GUESSED>(m);
    column_scale[lane] = scale;
    if (rank == 0) inverse_scale[DIM + col0 + lane] = invert(scale);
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
constexpr int DEFER = 2;           // 32-column chunks of a tile that go out during the next tile
constexpr int DIRECT = 8 - DEFER;  // those stored at once
constexpr int CONSUMER_REGS = 200, PRODUCER_REGS = 104;
constexpr int LATE_JOBS = PHASE_STEPS - SPLIT_STEP;  // eight for each late chunk
constexpr unsigned CONVERTER_WARPS = 3 * GEMM_BLOCKS;
static_assert(GEMM_SMEM <= 232448, "shared memory budget");
static_assert(LATE_JOBS <= 40, "five chunk counts fit in 64 bits");

struct Buffers {
  const float* A;
  const float* B;
  uint8_t* packed;
  float* inverse_scale;
  unsigned* sync;
};

// ---------------------------------------------------------------- converter warps (96 threads)

__device__ __forceinline__ void converter_barrier() {
  __syncwarp();
  asm volatile("bar.sync 3, 96;" ::: "memory");
}

// A barrier that also tells whether any converter thread saw a scaled magnitude that is too large.
__device__ __forceinline__ bool any_overflow(float top) {
  int any;
  __syncwarp();
  asm volatile("{\n.reg .pred p, q;\nsetp.ne.s32 p, %1, 0;\nbar.red.or.pred q, 4, 96, p;\nselp.s32 %0, 1, 0, q;\n}"
               : "=r"(any)
               : "r"((int)(top >= SCALED_LIMIT))
               : "memory");
  return any != 0;
}

// Waits until the block's TMA thread has reached `step`, which spreads the converters' memory traffic.
// Every target lies before the step that needs the data.
__device__ __forceinline__ void keep_pace(uint8_t* smem, int step) {
  while (*reinterpret_cast<volatile int*>(smem + PROGRESS_OFFSET) < step) __nanosleep(200);
  __syncwarp();
}

__device__ __forceinline__ void publish(unsigned* counter, int tid) {
  __threadfence();
  asm volatile("fence.proxy.async;" ::: "memory");
  converter_barrier();
  if (tid == 0) asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(1) : "memory");
  __syncwarp();
}

// The cluster's two blocks own 32 neighbouring columns. Each prefetches half of their 64 rows of one step.
__device__ __forceinline__ void prefetch_columns(const CUtensorMap* b_map, int col0, int step) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(b_map), "r"(col0 & ~31),
               "r"(step * 64 + (int)(blockIdx.x & 1) * 32)
               : "memory");
}

// One step of 16 columns for a warp: four lanes lie across the columns and eight along k.
__device__ __forceinline__ void load_columns(float (&x)[4][8], const Buffers& g, int col0, int step, int lane) {
  const float* src = g.B + (step * 64 + (lane >> 2) * 8) * DIM + col0 + 4 * (lane & 3);
#pragma unroll
  for (int e = 0; e < 8; e++) {
    const float4 f = __ldcs(reinterpret_cast<const float4*>(src + e * DIM));
    x[0][e] = f.x;
    x[1][e] = f.y;
    x[2][e] = f.z;
    x[3][e] = f.w;
  }
}

// Encodes that step and returns the thread's largest scaled magnitude.
__device__ __forceinline__ float store_columns(const float (&x)[4][8], const float (&scale)[4], const Buffers& g,
                                               int col0, int step, int lane) {
  uint8_t* dst = g.packed + packed_offset(DIM + col0 + 4 * (lane & 3), step) + (lane >> 2) * 16;
  float top = 0.f;
#pragma unroll
  for (int c = 0; c < 4; c++) {
    float m = fabsf(x[c][0]);
#pragma unroll
    for (int e = 1; e < 8; e++) m = fmaxf(m, fabsf(x[c][e]));
    top = fmaxf(top, m * scale[c]);
    store_column_piece(dst + c * 128, x[c], scale[c]);
  }
  return top;
}

// Encodes k >= SPLIT of 16 rows and 16 columns with the scales of kernel 1, in ascending chunks of 512 k.
// A warp's job is 2 rows x 512 k and one step of the columns. Returns the thread's largest scaled magnitude.
__device__ __forceinline__ float finish_lines(const Buffers& g, const CUtensorMap* b_map, uint8_t* smem, int line0,
                                              int warp, int lane) {
  const float row_scale = invert(__ldcg(g.inverse_scale + line0 + (lane & 15)));
  const float4 inverse = __ldcg(reinterpret_cast<const float4*>(g.inverse_scale + DIM + line0) + (lane & 3));
  const float scale[4] = {invert(inverse.x), invert(inverse.y), invert(inverse.z), invert(inverse.w)};
  float top = 0.f;
#pragma unroll 1
  for (int job = warp; job < LATE_JOBS; job += 3) {
    keep_pace(smem, job * SPAN / LATE_JOBS);
    const int next = job + 3;
    if (lane == 0 && next < LATE_JOBS) {
      const float* ahead = g.A + (line0 + 2 * (next & 7)) * DIM + SPLIT + 512 * (next >> 3);
      prefetch_l2(ahead, 2048);
      prefetch_l2(ahead + DIM, 2048);
      prefetch_columns(b_map, line0, SPLIT_STEP + next);
    }
    __syncwarp();

    const int chunk = job >> 3, pair = 2 * (job & 7);
    const float4* src = reinterpret_cast<const float4*>(g.A + (line0 + pair) * DIM + SPLIT + 512 * chunk) + lane;
    float4 v[2][4];
    float x[4][8];
#pragma unroll
    for (int r = 0; r < 2; r++) {
#pragma unroll
      for (int i = 0; i < 4; i++) v[r][i] = __ldcs(src + r * (DIM / 4) + 32 * i);
    }
    load_columns(x, g, line0, SPLIT_STEP + job, lane);

    uint8_t* dst = g.packed + packed_offset(line0 + pair, SPLIT_STEP + 8 * chunk + (lane >> 4)) + (lane & 15) * 8;
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const float s = __shfl_sync(ALL_LANES, row_scale, pair + r);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        top = fmaxf(top, largest(v[r][i]) * s);
        store_row_piece(dst + r * 128 + i * 2 * BOX_BYTES, v[r][i], s);
      }
    }
    top = fmaxf(top, store_columns(x, scale, g, line0, SPLIT_STEP + job, lane));

    if ((next >> 3) != chunk) {  // the warp's last job in this chunk
      asm volatile("fence.proxy.async.global;" ::: "memory");
      __syncwarp();
      if (lane == 0)
        asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(g.sync + CHUNKS_DONE), "l"(1ull << (12 * chunk))
                     : "memory");
      __syncwarp();
    }
  }
  return top;
}

// Encodes 16 whole rows with their true maxima, each held in the registers of all three warps.
template <bool PACED>
__device__ __forceinline__ void convert_rows(const Buffers& g, uint8_t* smem, int row0, int warp, int lane) {
  const int tid = warp * 32 + lane;
#pragma unroll 1
  for (int r = 0; r < 16; r++) {
    if (PACED) keep_pace(smem, SPAN + 4 + r * (108 - SPAN) / 15);  // the last at step 112, due at 128
    const int row = row0 + r;
    const float4* src = reinterpret_cast<const float4*>(g.A + (size_t)row * DIM) + tid;
    float4 v[11];
#pragma unroll
    for (int i = 0; i < 10; i++) v[i] = __ldcs(src + 96 * i);
    v[10] = make_float4(0.f, 0.f, 0.f, 0.f);
    if (warp < 2) v[10] = __ldcs(src + 960);
    if (tid == 64 && r < 15) prefetch_l2(g.A + (size_t)(row + 1) * DIM, DIM * 4);
    __syncwarp();

    float m = 0.f;
#pragma unroll
    for (int i = 0; i < 11; i++) m = fmaxf(m, largest(v[i]));
    m = __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(m)));
    float* maxima = reinterpret_cast<float*>(smem + ROW_MAX_OFFSET) + 4 * (r & 1);
    if (lane == 0) maxima[warp] = m;
    converter_barrier();
    const float scale = line_scale<EXACT>(fmaxf(fmaxf(maxima[0], maxima[1]), maxima[2]));
    if (tid == 0) g.inverse_scale[row] = invert(scale);

    uint8_t* dst = g.packed + packed_offset(row, tid >> 4) + (tid & 15) * 8;
#pragma unroll
    for (int i = 0; i < 10; i++) store_row_piece(dst + i * 6 * BOX_BYTES, v[i], scale);
    if (warp < 2) store_row_piece(dst + 60 * BOX_BYTES, v[10], scale);
  }
}

// Encodes 16 whole columns and returns the thread's largest scaled magnitude. With GUESS, the scales come from
// the first 384 k and the work is paced over the second tile. Without it, they come from the true maxima.
template <bool GUESS>
__device__ __forceinline__ float convert_columns(const Buffers& g, const CUtensorMap* b_map, uint8_t* smem, int col0,
                                                 int warp, int lane) {
  const int across = 4 * (lane & 3), along = lane >> 2;
  float* maxima = reinterpret_cast<float*>(smem + COLUMN_MAX_OFFSET) + across;

  if (GUESS) keep_pace(smem, 124);
  float m[4] = {0.f, 0.f, 0.f, 0.f};
#pragma unroll 1
  for (int k0 = warp * 128; k0 < (GUESS ? 384 : DIM); k0 += 384) {
    const float* src = g.B + (k0 + along) * DIM + col0 + across;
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
    scale[c] = line_scale<(GUESS ? GUESSED : EXACT)>(fmaxf(fmaxf(maxima[c], maxima[16 + c]), maxima[32 + c]));
    if (warp == 0 && along == 0) g.inverse_scale[DIM + col0 + across + c] = invert(scale[c]);
  }

  float top = 0.f;
#pragma unroll 1
  for (int step = warp; step < PHASE_STEPS; step += 3) {
    if (GUESS) {
      keep_pace(smem, 132 + ((step * 25) >> 4));  // the last at step 230, due at 256
      if (lane == 0 && step + 3 < PHASE_STEPS) prefetch_columns(b_map, col0, step + 3);
      __syncwarp();
    }
    float x[4][8];
    load_columns(x, g, col0, step, lane);
    top = fmaxf(top, store_columns(x, scale, g, col0, step, lane));
  }
  return top;
}

// The block owns 16 lines of each half of A and of B.
__device__ __forceinline__ void convert(const Buffers& g, const CUtensorMap* b_map, uint8_t* smem, int warp, int lane) {
  const int tid = warp * 32 + lane, line0 = blockIdx.x * 16;
  if (any_overflow(finish_lines(g, b_map, smem, line0, warp, lane))) {
    convert_rows<false>(g, smem, line0, warp, lane);
    convert_columns<false>(g, b_map, smem, line0, warp, lane);
    if (tid == 0) g.sync[REDO] = 1;
  }
  convert_rows<true>(g, smem, MID + line0, warp, lane);
  publish(g.sync + ROWS_DONE, tid);  // this also covers the lines encoded again, and the flag

  if (any_overflow(convert_columns<true>(g, b_map, smem, MID + line0, warp, lane)))
    convert_columns<false>(g, b_map, smem, MID + line0, warp, lane);
  publish(g.sync + COLUMNS_DONE, tid);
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

__device__ __forceinline__ int load_redo(const Buffers& g) {
  int redo;
  asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(redo) : "l"(g.sync + REDO) : "memory");
  return redo;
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

// Each wave covers one output quadrant, in the order (0,0), (1,0), (1,1), (0,1). Tile 4 repeats tile 0.
__device__ __forceinline__ int tile_row(int t) {
  const int quadrant = (t ^ (t >> 1)) & 1;
  return quadrant * MID + (int)(blockIdx.x & 15) * 128;
}
__device__ __forceinline__ int tile_col(int t) { return ((t >> 1) & 1) * MID + (int)(blockIdx.x >> 4) * 256; }

// Index of the first box of the panels that the block loads for tile t.
__device__ __forceinline__ int first_box_a(int t) { return (tile_row(t) >> 7) * STEPS; }
__device__ __forceinline__ int first_box_b(int t) {
  return (((DIM + tile_col(t)) >> 7) + (int)(blockIdx.x & 1)) * STEPS;
}

// The FP8 steps of tile 0 whose boxes the converters write just in time.
__device__ __forceinline__ bool is_streamed(int t, int step) {
  return t == 0 && step >= SPLIT_STEP && step < PHASE_STEPS;
}

// The TMA thread: fills the ring for all tiles.
__device__ __forceinline__ void produce(const CUtensorMap* map, const Buffers& g, uint8_t* smem) {
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const uint32_t full = base + BARRIER_OFFSET, empty = full + STAGES * 8;
  const uint32_t b_offset = (1 + (blockIdx.x & 1)) * BOX_BYTES;
  unsigned long long chunk_counts = 0;
  int redo = 0;
#pragma unroll 1
  for (int t = 0; t < TILES + redo; t++) {
    if (t == 2) redo = load_redo(g);  // final since ROWS_DONE was acquired
    if (t == 1 || t == 2) {           // the first uses of A's and of B's second half
      const unsigned* counter = g.sync + (t == 1 ? ROWS_DONE : COLUMNS_DONE);
      unsigned count;
      do {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
      } while (count < GEMM_BLOCKS);
      asm volatile("fence.proxy.async;" ::: "memory");
    }
    const int box_a = first_box_a(t), box_b = first_box_b(t);
#pragma unroll 1
    for (int step = 0; step < STEPS; step++) {
      if ((step & 7) == 0 && is_streamed(t, step)) {
        const int shift = 12 * ((step - SPLIT_STEP) >> 3);
        if (((unsigned)(chunk_counts >> shift) & 4095u) < CONVERTER_WARPS) {
          do {
            asm volatile("ld.acquire.gpu.global.u64 %0, [%1];"
                         : "=l"(chunk_counts)
                         : "l"(g.sync + CHUNKS_DONE)
                         : "memory");
          } while (((unsigned)(chunk_counts >> shift) & 4095u) < CONVERTER_WARPS);
          asm volatile("fence.proxy.async.global;" ::: "memory");
        }
      }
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
      // A streamed box is skipped until its chunk is known to be written.
      const bool wraps = step + AHEAD >= STEPS;
      const int next_t = t + wraps, next_step = step + AHEAD - (wraps ? STEPS : 0);
      bool wanted = next_t < TILES + redo;
      if (is_streamed(next_t, next_step))
        wanted = ((unsigned)(chunk_counts >> (12 * ((next_step - SPLIT_STEP) >> 3))) & 4095u) >= CONVERTER_WARPS;
      if (wanted) {
        prefetch_l2(g.packed + (size_t)(first_box_a(next_t) + next_step) * BOX_BYTES + (blockIdx.x >> 4) * 2048, 2048);
        prefetch_l2(g.packed + (size_t)(first_box_b(next_t) + next_step) * BOX_BYTES + ((blockIdx.x & 15) >> 1) * 2048,
                    2048);
      }
#endif
      *reinterpret_cast<volatile int*>(smem + PROGRESS_OFFSET) = t * STEPS + step;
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

// Warp 0 feeds the ring, warps 1..3 encode, and warps 4..11 multiply.
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
gemm_fp8_fp16(const __grid_constant__ CUtensorMap packed_map, const __grid_constant__ CUtensorMap out_map,
              const __grid_constant__ CUtensorMap b_map, const __grid_constant__ Buffers g) {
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
    asm volatile("prefetch.tensormap [%0];" ::"l"(&b_map) : "memory");
  }
  __syncwarp();
  cluster_arrive();
  cluster_wait();
  asm volatile("griddepcontrol.wait;" ::: "memory");

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGS));
    if (warp == 0) {
      if (lane == 0) produce(&packed_map, g, gemm_smem);
    } else {
      convert(g, &b_map, gemm_smem, warp - 1, lane);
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
    int tiles = TILES;

#pragma unroll 1
    for (int t = 0; t < tiles; t++) {
      // The first result of a repeated tile must have landed before it is overwritten.
      if (t == TILES) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");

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

      // From tile 1 on, the scales and the flag are final: the TMA thread acquired their counter before it
      // filled the tile's first stage. Tile 0 sees changed scales only if it is going to be repeated.
      row = tile_row(t) + consumer_warp * 16;
      col = tile_col(t);
      const float top = __ldcg(g.inverse_scale + row + (lane >> 2));
      const float bottom = __ldcg(g.inverse_scale + row + (lane >> 2) + 8);
      const float2 column_pair = __ldcg(reinterpret_cast<const float2*>(g.inverse_scale + DIM + col) + (tid & 127));
      const int redo = load_redo(g);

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
      tiles = TILES + __shfl_sync(ALL_LANES, redo, 0);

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

static CUtensorMap make_map(CUtensorMapDataType type, const void* data, cuuint64_t width, cuuint64_t height,
                            cuuint64_t pitch, cuuint32_t box_width, cuuint32_t box_height,
                            CUtensorMapL2promotion promotion) {
  CUtensorMap map;
  const cuuint64_t dims[2] = {width, height};
  const cuuint64_t strides[1] = {pitch};
  const cuuint32_t box[2] = {box_width, box_height};
  const cuuint32_t element_strides[2] = {1, 1};
  cuTensorMapEncodeTiled(&map, type, 2, const_cast<void*>(data), dims, strides, box, element_strides,
                         CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, promotion,
                         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

// `scratch` holds the packed operands, then 8192 inverse scales, then the synchronization words.
extern "C" void matmul_split(const float* a, const float* b, float* c, void* scratch, cudaStream_t stream) {
  Buffers g;
  g.A = a;
  g.B = b;
  g.packed = static_cast<uint8_t*>(scratch);
  g.inverse_scale = reinterpret_cast<float*>(g.packed + (size_t)64 * STEPS * BOX_BYTES);
  g.sync = reinterpret_cast<unsigned*>(g.inverse_scale + 2 * DIM);

  static bool configured = false;
  if (!configured) {
    cudaFuncSetAttribute(encode_prefixes, cudaFuncAttributeMaxDynamicSharedMemorySize, PREP_SMEM);
    cudaFuncSetAttribute(gemm_fp8_fp16, cudaFuncAttributeMaxDynamicSharedMemorySize, GEMM_SMEM);
    configured = true;
  }

  encode_prefixes<<<PREP_B_BLOCKS + PREP_A_BLOCKS, 256, PREP_SMEM, stream>>>(a, b, g.packed, g.inverse_scale, g.sync);

  const CUtensorMapDataType f32 = CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  const CUtensorMap packed_map = make_map(CU_TENSOR_MAP_DATA_TYPE_UINT8, g.packed, 128, (cuuint64_t)2 * DIM * STEPS,
                                          128, 128, 128, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
  const CUtensorMap out_map = make_map(f32, c, DIM, DIM, DIM * 4, 32, 16, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
  const CUtensorMap b_map = make_map(f32, b, DIM, DIM, DIM * 4, 32, 32, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);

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
  cudaLaunchKernelEx(&config, gemm_fp8_fp16, packed_map, out_map, b_map, g);
}
