// Persistent FP16 GEMM on all 132 SMs: BK = 64, four TMA stages, one producer and two consumers, FP32 sums.
// Blocks 0-127 compute C transposed, so that wgmma's N runs along the rows of C: three tiles of 248 rows x 128
// columns (m64n248k16), then one of 256 x 128. A cluster is two adjacent column tiles and multicasts the rows of a.
// Blocks 128-131 compute the remaining strip, rows 3968-4095 x columns 0-3071, as three 128 x 256 tiles each.
// A finished narrow tile is held as packed halves and drained (stmatrix.trans + TMA store, 64 x 64 a warpgroup)
// during the first k-steps of the next tile, one chunk every GAP steps.
// arch: sm_90a
// tune: GAP = 2, 4, 8
// tune: REVERSE = 1, 0
// tune: PROMOTE = 1, 0
#include <cuda.h>
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cstdint>

constexpr int DIM = 4096, NARROW = 248, MAIN_BLOCKS = 128, STRIP_ROW = 16 * NARROW;
constexpr int STAGES = 4, STAGE_BYTES = 49152, BOX_BYTES = 8192;
constexpr int MAIN_B = 32768, STRIP_B = 16384;  // where b starts in a stage; a starts at 0
constexpr int OFF_OUT = STAGES * STAGE_BYTES, OFF_BAR = OFF_OUT + 4 * BOX_BYTES, SMEM = OFF_BAR + 128;
constexpr int FULL = OFF_BAR, EMPTY = OFF_BAR + 8 * STAGES;

#define DEV __device__ __forceinline__

// ---------------------------------------------------------------- barriers and copies

DEV void bar_wait(uint32_t bar, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred p;\n"
      "WAIT_LOOP:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@p bra WAIT_DONE;\n"
      "bra WAIT_LOOP;\n"
      "WAIT_DONE:\n}" ::"r"(bar), "r"(parity) : "memory");
}
DEV void bar_expect(uint32_t bar, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
// Lanes 0 and 1 arrive in blocks 0 and 1 of the cluster.
DEV void release_stage(uint32_t bar, int lane) {
  asm volatile("{\n.reg .pred p;\nsetp.lt.s32 p, %1, 2;\n@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}"
               ::"r"(bar), "r"(lane) : "memory");
}
DEV void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEV void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
DEV void prefetch_map(const CUtensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }
DEV void tma_load(uint32_t dst, const CUtensorMap* map, uint32_t bar, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               ::"r"(dst), "l"(map), "r"(bar), "r"(x), "r"(y) : "memory");
}
DEV void tma_multicast(uint32_t dst, const CUtensorMap* map, uint32_t bar, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
               "[%0], [%1, {%3, %4}], [%2], %5;"
               ::"r"(dst), "l"(map), "r"(bar), "r"(x), "r"(y), "h"((unsigned short)3) : "memory");
}
DEV void wait_stores_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// ---------------------------------------------------------------- schedule

// Waves 0 and 1 are 8 x 16 tiles in columns 0-2047. Waves 2 and 3 are 16 x 8 tiles in 1024 columns each.
DEV int tile_row(int wave) {
  const int b = blockIdx.x;
  return wave < 2 ? (8 * wave + (b >> 4)) * NARROW : (b >> 3) * (wave == 2 ? NARROW : 256);
}
DEV int tile_col(int wave) {
  const int b = blockIdx.x;
  return wave < 2 ? (b & 15) * 128 : 1024 * wave + (b & 7) * 128;
}
DEV int strip_col(int wave) { return (4 * wave + (int)blockIdx.x - MAIN_BLOCKS) * 256; }
// Odd waves walk K backwards, and so start on what is still in L2.
DEV int depth_of(int wave, int k) { return 64 * ((REVERSE && (wave & 1)) ? 63 - k : k); }

// ---------------------------------------------------------------- products

#define ACC4(C, i) C(d[i]), C(d[i + 1]), C(d[i + 2]), C(d[i + 3])
#define ACC12(C, i) ACC4(C, i), ACC4(C, i + 4), ACC4(C, i + 8)
#define ACC60(C, i) ACC12(C, i), ACC12(C, i + 12), ACC12(C, i + 24), ACC12(C, i + 36), ACC12(C, i + 48)
#define ACC124(C) ACC60(C, 0), ACC60(C, 60), ACC4(C, 120)
#define ACC128(C) ACC124(C), ACC4(C, 124)
#define READ_WRITE(x) "+f"(x)
#define WRITE_ONLY(x) "=f"(x)
#define REGS124                                                                                        \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "                             \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "                   \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "                   \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "                   \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "                   \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "                   \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, "       \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123"
// The descriptors' high word: 128-byte swizzle, stride offset 1024.
#define MMA_TEXT(shape, regs, a, b, a_step, b_step, keep, trans_a, trans_b)                            \
  "{\n.reg .pred p;\n.reg .b32 la, lb, hi;\n.reg .b64 da, db;\nmov.b32 hi, 0x40000040;\n"              \
  "setp.ne.b32 p, " keep ", 0;\nadd.u32 la, " a ", " a_step ";\nadd.u32 lb, " b ", " b_step ";\n"      \
  "mov.b64 da, {la, hi};\nmov.b64 db, {lb, hi};\n"                                                     \
  "wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 {" regs "}, da, db, p, 1, 1, " trans_a ", " trans_b ";\n}"
#define MMA_248 MMA_TEXT("m64n248k16", REGS124, "%124", "%125", "%126", "%127", "%128", "%129", "%130")
#define MMA_256 \
  MMA_TEXT("m64n256k16", REGS124 ", %124, %125, %126, %127", "%128", "%129", "%130", "%131", "%132", "%133", "%134")
#define MMA_INPUTS \
  "r"(a_lo), "r"(b_lo), "r"(a_step), "r"(b_step), "n"(FIRST ? 0 : 1), "n"(SWAP ? 1 : 0), "n"(SWAP ? 0 : 1)

// k16 step i of stage s. SWAP: wgmma's A operand is a box of b and its B operand is rows of a. FIRST overwrites d.
template <int N, bool SWAP, bool FIRST>
DEV void wgmma(float (&d)[N / 2], uint32_t a_lo, uint32_t b_lo, int s, int i) {
  const int a_step = s * (STAGE_BYTES / 16) + (SWAP ? 128 : 2) * i;
  const int b_step = s * (STAGE_BYTES / 16) + (SWAP ? 2 : 128) * i;
  if constexpr (N == NARROW) {
    if constexpr (FIRST) {
      asm volatile(MMA_248 : ACC124(WRITE_ONLY) : MMA_INPUTS);
    } else {
      asm volatile(MMA_248 : ACC124(READ_WRITE) : MMA_INPUTS);
    }
  } else {
    if constexpr (FIRST) {
      asm volatile(MMA_256 : ACC128(WRITE_ONLY) : MMA_INPUTS);
    } else {
      asm volatile(MMA_256 : ACC128(READ_WRITE) : MMA_INPUTS);
    }
  }
}

// Waits for the stage of k-step k and issues its four products as one group.
template <int N, bool SWAP, bool FIRST>
DEV void issue(float (&acc)[N / 2], uint32_t base, uint32_t a_lo, uint32_t b_lo, int k) {
  const int s = k & 3;
  bar_wait(base + FULL + 8 * s, (k >> 2) & 1);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  wgmma<N, SWAP, FIRST>(acc, a_lo, b_lo, s, 0);
#pragma unroll
  for (int i = 1; i < 4; i++) wgmma<N, SWAP, false>(acc, a_lo, b_lo, s, i);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// ---------------------------------------------------------------- consumers

struct Consumer {
  uint32_t base, release;  // shared memory, and the empty barriers of block lane & 1
  int wg, warp, lane;      // warp counts within the warpgroup
};

DEV uint32_t staging(const Consumer& c, int j) { return c.base + OFF_OUT + (2 * c.wg + (j & 1)) * BOX_BYTES; }

// A warpgroup stores chunk j (64 x 64) of its held tile through a swizzled buffer.
// With RECYCLE, the previous chunk's buffer is free for all its warps on return.
template <bool SWAP, bool RECYCLE>
DEV void store_chunk(const uint32_t (&held)[64], int j, const Consumer& c, uint32_t buffer, const CUtensorMap* map,
                     int row, int col) {
  const int lane = c.lane;
#pragma unroll
  for (int t = 0; t < 4; t++) {
    const int n = 16 * j + 4 * t;
    if constexpr (SWAP) {
      const int r = 16 * t + 8 * (lane >> 4) + (lane & 7), piece = 2 * c.warp + ((lane >> 3) & 1);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(buffer + r * 128 + ((piece ^ (lane & 7)) << 4)),
                     "r"(held[n]), "r"(held[n + 1]), "r"(held[n + 2]), "r"(held[n + 3]) : "memory");
    } else {
      const int r = 16 * c.warp + (lane & 15), piece = 2 * t + (lane >> 4);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(buffer + r * 128 + ((piece ^ (lane & 7)) << 4)),
                     "r"(held[n]), "r"(held[n + 1]), "r"(held[n + 2]), "r"(held[n + 3]) : "memory");
    }
  }
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  if constexpr (RECYCLE) wait_stores_read();
  asm volatile("bar.sync %0, 128;" ::"r"(1 + c.wg) : "memory");
  if (c.warp == 0 && lane == 0) {
    const uint64_t evict_first = 0x12F0000000000000ull;
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3}], [%1], %4;"
                 ::"l"(map), "r"(buffer), "r"(col), "r"(row), "l"(evict_first) : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }
  __syncwarp();
}

// Computes one tile into `held`. A main block first drains the narrow tile of wave - 1 from it.
template <int N, bool SWAP>
DEV void run_tile(uint32_t (&held)[64], const Consumer& c, int wave, const CUtensorMap* map_c,
                  const CUtensorMap* map_c56) {
  constexpr int PEELED = SWAP ? 4 * GAP : 1;
  constexpr uint32_t K_MAJOR = 1u << 16, BOXES = (BOX_BYTES / 16) << 16;  // leading offsets
  const uint32_t origin = (c.base & 0x3FFFF) >> 4, own_box = c.wg * (BOX_BYTES / 16);
  const uint32_t a_lo = SWAP ? (origin + MAIN_B / 16 + own_box) | BOXES : (origin + own_box) | K_MAJOR;
  const uint32_t b_lo = SWAP ? origin | K_MAJOR : (origin + STRIP_B / 16) | BOXES;

  float acc[N / 2];
  issue<N, SWAP, true>(acc, c.base, a_lo, b_lo, 0);
  if constexpr (SWAP) {
#pragma unroll
    for (int k = 1; k < PEELED; k++) {
      issue<N, SWAP, false>(acc, c.base, a_lo, b_lo, k);
      asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
      release_stage(c.release + 8 * ((k + 3) & 3), c.lane);
      if (k % GAP == GAP - 1 && wave > 0) {
        const int j = k / GAP;
        store_chunk<true, true>(held, j, c, staging(c, j), j == 3 ? map_c56 : map_c, tile_row(wave - 1) + 64 * j,
                                tile_col(wave - 1) + 64 * c.wg);
      }
    }
  }
#pragma unroll 1
  for (int k = PEELED; k < 64; k++) {
    issue<N, SWAP, false>(acc, c.base, a_lo, b_lo, k);
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    release_stage(c.release + 8 * ((k + 3) & 3), c.lane);
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int i = 0; i < N / 2; i++) asm volatile("" : "+f"(acc[i])::"memory");
  release_stage(c.release + 8 * 3, c.lane);
#pragma unroll
  for (int i = 0; i < N / 4; i++)
    asm volatile("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(held[i]) : "f"(acc[2 * i + 1]), "f"(acc[2 * i]));
}

__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
gemm(const __grid_constant__ CUtensorMap map_a, const __grid_constant__ CUtensorMap map_a120,
     const __grid_constant__ CUtensorMap map_b, const __grid_constant__ CUtensorMap map_c,
     const __grid_constant__ CUtensorMap map_c56) {
  extern __shared__ __align__(1024) unsigned char smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const int warp = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0), lane = threadIdx.x & 31;
  const bool strip = blockIdx.x >= MAIN_BLOCKS;

  if (threadIdx.x == 32) {
    prefetch_map(&map_a);
    prefetch_map(&map_a120);
    prefetch_map(&map_b);
    prefetch_map(&map_c);
    prefetch_map(&map_c56);
  }
  if (threadIdx.x == 0) {
#pragma unroll
    for (int s = 0; s < STAGES; s++) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(base + FULL + 8 * s) : "memory");
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 16;" ::"r"(base + EMPTY + 8 * s) : "memory");
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  cluster_arrive();
  cluster_wait();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 0) {
      if (strip) {
#pragma unroll 1
        for (int wave = 0; wave < 3; wave++) {
          const int col = strip_col(wave);
#pragma unroll 1
          for (int k = 0; k < 64; k++) {
            const int s = k & 3, depth = depth_of(wave, k);
            const uint32_t bar = base + FULL + 8 * s, dst = base + s * STAGE_BYTES;
            bar_wait(base + EMPTY + 8 * s, ((k >> 2) & 1) ^ 1);
            bar_expect(bar, STAGE_BYTES);
            tma_load(dst, &map_a, bar, depth, STRIP_ROW);
#pragma unroll
            for (int i = 0; i < 4; i++) tma_load(dst + STRIP_B + i * BOX_BYTES, &map_b, bar, col + 64 * i, depth);
          }
        }
      } else {
        const int rank = blockIdx.x & 1;
#pragma unroll 1
        for (int wave = 0; wave < 4; wave++) {
          const int row = tile_row(wave) + 128 * rank, col = tile_col(wave);
          const CUtensorMap* rows_map = (rank == 1 && wave < 3) ? &map_a120 : &map_a;
          const uint32_t bytes = (wave < 3 ? NARROW : 256) * 128 + 2 * BOX_BYTES;
#pragma unroll 1
          for (int k = 0; k < 64; k++) {
            const int s = k & 3, depth = depth_of(wave, k);
            const uint32_t bar = base + FULL + 8 * s, dst = base + s * STAGE_BYTES;
            bar_wait(base + EMPTY + 8 * s, ((k >> 2) & 1) ^ 1);
            bar_expect(bar, bytes);
            tma_multicast(dst + rank * 16384, rows_map, bar, depth, row);
#pragma unroll
            for (int i = 0; i < 2; i++) tma_load(dst + MAIN_B + i * BOX_BYTES, &map_b, bar, col + 64 * i, depth);
          }
        }
      }
      // Stay until both blocks have released every stage: no remote arrival is then outstanding.
#pragma unroll 1
      for (int s = 0; s < STAGES; s++) bar_wait(base + EMPTY + 8 * s, 1);
    }
    __syncwarp();
    cluster_arrive();
    cluster_wait();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Consumer c;
    c.base = base;
    c.wg = (warp >> 2) - 1;
    c.warp = warp & 3;
    c.lane = lane;
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(c.release) : "r"(base + EMPTY), "r"(lane & 1));
    uint32_t held[64];
#pragma unroll
    for (int i = 0; i < 64; i++) held[i] = 0;

    if (strip) {
#pragma unroll 1
      for (int wave = 0; wave < 3; wave++) {
        run_tile<256, false>(held, c, wave, &map_c, &map_c56);
#pragma unroll
        for (int j = 0; j < 4; j++)
          store_chunk<false, true>(held, j, c, staging(c, j), &map_c, STRIP_ROW + 64 * c.wg, strip_col(wave) + 64 * j);
      }
    } else {
#pragma unroll 1
      for (int wave = 0; wave < 3; wave++) run_tile<NARROW, true>(held, c, wave, &map_c, &map_c56);
      run_tile<256, true>(held, c, 3, &map_c, &map_c56);
      // Warpgroup w stages its last tile in stage w of the ring, after that stage's final release.
      bar_wait(base + EMPTY + 8 * c.wg, 1);
      __syncwarp();
#pragma unroll
      for (int j = 0; j < 4; j++)
        store_chunk<true, false>(held, j, c, base + c.wg * STAGE_BYTES + j * BOX_BYTES, &map_c, tile_row(3) + 64 * j,
                                 tile_col(3) + 64 * c.wg);
    }
    cluster_arrive();
    wait_stores_read();
    cluster_wait();
  }
}

static CUtensorMap make_map(const half* p, int box_rows) {
  CUtensorMap map;
  const cuuint64_t dims[2] = {DIM, DIM};
  const cuuint64_t strides[1] = {DIM * 2};
  const cuuint32_t box[2] = {64, (cuuint32_t)box_rows};
  const cuuint32_t steps[2] = {1, 1};
  cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, (void*)p, dims, strides, box, steps,
                         CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                         PROMOTE ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

extern "C" void matmul(const half* a, const half* b, half* c, cudaStream_t stream) {
  static bool ready = false;
  if (!ready) {
    cudaFuncSetAttribute(gemm, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM);
    ready = true;
  }
  const CUtensorMap map_a = make_map(a, 128), map_a120 = make_map(a, NARROW - 128), map_b = make_map(b, 64);
  const CUtensorMap map_c = make_map(c, 64), map_c56 = make_map(c, NARROW - 192);
  gemm<<<MAIN_BLOCKS + 4, 384, SMEM, stream>>>(map_a, map_a120, map_b, map_c, map_c56);
}
