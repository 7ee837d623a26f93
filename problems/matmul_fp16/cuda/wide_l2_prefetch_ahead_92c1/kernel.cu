// Persistent FP16 GEMM: 128 blocks, four 128x256 tiles each, BK = 64, four TMA stages, one producer and
// two m64n256k16 consumers. Clusters are 2x2 tiles with A and B multicast if all 32 fit on the chip, and
// otherwise pairs along M with B multicast. Each producer also prefetches its share of the coming slab
// (512 values of K) into L2, in runs of 1 or 2 KB. A finished tile is held as packed halves and drained
// (stmatrix + TMA store, 16x64 per warp) during the first k-steps of the next tile.
// arch: sm_90a
// tune: AHEAD = 1, 2, 0
// tune: CLUSTER = 4, 2
// tune: GAP = 2, 4
// tune: PROMOTE = 1, 0
#include <cuda.h>
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cstdint>

constexpr int DIM = 4096, BLOCKS = 128, STEPS = 256;
constexpr int STAGES = 4, A_BYTES = 16384, STAGE_BYTES = 49152;
constexpr int OFF_OUT = STAGES * STAGE_BYTES, OFF_BAR = OFF_OUT + 32768, SMEM = OFF_BAR + 128;
constexpr int LEAD = 8 * AHEAD + 3;  // k-steps by which the prefetch leads the loads

#define DEV __device__ __forceinline__

DEV void bar_wait(uint32_t bar, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred p;\n"
      "WAIT_LOOP:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@p bra WAIT_DONE;\n"
      "bra WAIT_LOOP;\n"
      "WAIT_DONE:\n}" ::"r"(bar), "r"(parity) : "memory");
}
DEV void expect_stage(uint32_t bar) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(STAGE_BYTES) : "memory");
}
// The first FEEDERS lanes each arrive in one of the blocks that write to this block's stages.
template <int FEEDERS>
DEV void release_stage(uint32_t bar, int lane) {
  asm volatile("{\n.reg .pred p;\nsetp.lt.s32 p, %1, %2;\n@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}"
               ::"r"(bar), "r"(lane), "n"(FEEDERS) : "memory");
}
DEV void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEV void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

DEV void tma_load(uint32_t dst, const CUtensorMap* map, uint32_t bar, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               ::"r"(dst), "l"(map), "r"(bar), "r"(x), "r"(y) : "memory");
}
DEV void tma_multicast(uint32_t dst, const CUtensorMap* map, uint32_t bar, int x, int y, int mask) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
               "[%0], [%1, {%3, %4}], [%2], %5;"
               ::"r"(dst), "l"(map), "r"(bar), "r"(x), "r"(y), "h"((unsigned short)mask) : "memory");
}
DEV void prefetch_l2(const half* p, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(p), "r"(bytes) : "memory");
}

DEV void pin(float (&d)[128]) {
#pragma unroll
  for (int i = 0; i < 128; i++) asm volatile("" : "+f"(d[i])::"memory");
}

#define ACC8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define ACC32(i) ACC8(i), ACC8(i + 8), ACC8(i + 16), ACC8(i + 24)

DEV void wgmma(float (&d)[128], uint32_t a_lo, uint32_t b_lo, int a_step, int b_step, int accumulate) {
  asm volatile(
      "{\n.reg .pred p;\n.reg .b32 la, lb;\n.reg .b64 da, db;\nsetp.ne.b32 p, %131, 0;\n"
      "add.u32 la, %128, %132;\nadd.u32 lb, %129, %133;\n"
      "mov.b64 da, {la, %130};\nmov.b64 db, {lb, %130};\n"
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "
      "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "
      "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "
      "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, "
      "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127}, "
      "da, db, p, 1, 1, 0, 1;\n}"
      : ACC32(0), ACC32(32), ACC32(64), ACC32(96)
      : "r"(a_lo), "r"(b_lo), "r"(0x40000040u), "r"(accumulate), "r"(a_step), "r"(b_step));
}

// Waits for the stage of k-step k and issues its four products as one group.
DEV void issue(float (&acc)[128], uint32_t full, uint32_t desc_a, uint32_t desc_b, int k, bool first) {
  const int s = k & 3;
  bar_wait(full + 8 * s, (k >> 2) & 1);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int i = 0; i < 4; i++)
    wgmma(acc, desc_a, desc_b, s * (STAGE_BYTES / 16) + 2 * i, s * (STAGE_BYTES / 16) + 128 * i, i > 0 || !first);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// A warp stores chunk j (16 rows x 64 columns) through one of its two swizzled 2 KB buffers.
DEV void drain(const uint32_t (&held)[64], int j, uint32_t staging, const CUtensorMap* map, int row, int col, int lane) {
  const uint32_t buffer = staging + (j & 1) * 2048;
  asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const uint32_t p = buffer + (lane & 15) * 128 + (((2 * i + (lane >> 4)) ^ (lane & 7)) << 4);
    const int n = 16 * j + 4 * i;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(p), "r"(held[n]), "r"(held[n + 1]), "r"(held[n + 2]), "r"(held[n + 3]) : "memory");
  }
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncwarp();
  if (lane == 0) {
    const uint64_t evict_first = 0x12F0000000000000ull;
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3}], [%1], %4;"
                 ::"l"(map), "r"(buffer), "r"(col + 64 * j), "r"(row), "l"(evict_first) : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }
  __syncwarp();
}

// Quadrants of C in the order (0,0), (0,1), (1,1), (1,0).
DEV int wave_row(int wave) { return (wave >> 1) * 2048; }
DEV int wave_col(int wave) { return ((wave ^ (wave >> 1)) & 1) * 2048; }
template <int SIZE>
DEV int tile_row(int wave) {
  const int b = blockIdx.x;
  return wave_row(wave) + 128 * (SIZE == 4 ? 2 * ((b >> 2) & 7) + (b & 1) : (b & 15));
}
template <int SIZE>
DEV int tile_col(int wave) {
  const int b = blockIdx.x;
  return wave_col(wave) + 256 * (SIZE == 4 ? 2 * (b >> 5) + ((b >> 1) & 1) : (b >> 4));
}
// Odd waves walk K backwards, and so start on what is still in L2.
DEV int depth_of(int step) { return 64 * ((step & 64) ? 63 - (step & 63) : (step & 63)); }

// This block's share for one step: two of its 16 rows of the slab of A, and half a row of the step's B.
DEV void prefetch_step(const half* a, const half* b, int step) {
  const int wave = step >> 6, depth = depth_of(step), block = blockIdx.x;
  const bool recent = wave > 0 && (step & 63) < 32;  // waves 1 and 3 reuse A, wave 2 reuses B
  if (!(recent && (wave & 1))) {
    const half* p = a + ((wave_row(wave) + 16 * block + 2 * (step & 7)) * DIM + (depth & ~511));
    prefetch_l2(p, 1024);
    prefetch_l2(p + DIM, 1024);
  }
  if (!(recent && wave == 2))
    prefetch_l2(b + ((depth + (block >> 1)) * DIM + wave_col(wave) + (block & 1) * 1024), 2048);
}

template <int SIZE>
__global__ void __launch_bounds__(384, 1)
gemm(const __grid_constant__ CUtensorMap map_a, const __grid_constant__ CUtensorMap map_b,
     const __grid_constant__ CUtensorMap map_c, const half* a, const half* b) {
  constexpr int FEEDERS = SIZE == 4 ? 3 : 2;
  extern __shared__ __align__(1024) unsigned char smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const uint32_t full = base + OFF_BAR, empty = full + 8 * STAGES;
  const int warp = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0), lane = threadIdx.x & 31;
  const int rank = blockIdx.x & (SIZE - 1);

  if (threadIdx.x == 32) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map_a) : "memory");
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map_b) : "memory");
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map_c) : "memory");
  }
  if (threadIdx.x == 0) {
#pragma unroll
    for (int s = 0; s < STAGES; s++) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(full + 8 * s) : "memory");
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(empty + 8 * s), "r"(8 * FEEDERS) : "memory");
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  cluster_arrive();
  if (SIZE == 2 && threadIdx.x == 0) {  // the first tile of A does not involve the peer
    expect_stage(full);
    tma_load(base, &map_a, full, 0, tile_row<SIZE>(0));
  }
  __syncwarp();
  cluster_wait();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 0) {
      const int m = rank & 1, n = rank >> 1;
      int ahead = 8;  // the next step to prefetch
#pragma unroll 1
      for (int step = 0; step < STEPS; step++) {
        const int s = step & 3, depth = depth_of(step);
        const int row = tile_row<SIZE>(step >> 6), col = tile_col<SIZE>(step >> 6);
        const uint32_t bar = full + 8 * s, dst = base + s * STAGE_BYTES;
        const bool started = SIZE == 2 && step == 0;
        bar_wait(empty + 8 * s, ((step >> 2) & 1) ^ 1);
        if (!started) expect_stage(bar);
#pragma unroll
        for (int i = 0; i < 2; i++) {
          const int box = 2 * m + i;
          tma_multicast(dst + A_BYTES + box * 8192, &map_b, bar, col + box * 64, depth, 3 << (2 * n));
        }
        if (SIZE == 4) tma_multicast(dst + n * 8192, &map_a, bar, depth, row + 64 * n, 5 << m);
        else if (!started) tma_load(dst, &map_a, bar, depth, row);

        // One share a step, or two until the lead is built up.
        if (AHEAD > 0 && step >= STAGES - 1) {
          const int end = min(min(ahead + 2, step + LEAD + 1), STEPS);
#pragma unroll 1
          for (; ahead < end; ahead++) prefetch_step(a, b, ahead);
        }
      }
      // Stay until every stage is released: no remote arrival is then outstanding.
#pragma unroll 1
      for (int s = 0; s < STAGES; s++) bar_wait(empty + 8 * s, 1);
    }
    __syncwarp();
    cluster_arrive();
    cluster_wait();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const int w = warp - 4;
    uint32_t release;
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(release) : "r"(empty), "r"(rank ^ (lane & (SIZE - 1))));
    const uint32_t origin = (base & 0x3FFFF) >> 4;
    const uint32_t desc_a = (origin + (w >> 2) * 512) | (1u << 16);
    const uint32_t desc_b = (origin + A_BYTES / 16) | (512u << 16);
    const uint32_t staging = base + OFF_OUT + w * 4096;
    float acc[128];
    uint32_t held[64];
#pragma unroll
    for (int i = 0; i < 128; i++) acc[i] = 0.f;
#pragma unroll
    for (int i = 0; i < 64; i++) held[i] = 0;

#pragma unroll 1
    for (int wave = 0; wave < 4; wave++) {
      pin(acc);
#pragma unroll
      for (int k = 0; k < 4 * GAP; k++) {
        issue(acc, full, desc_a, desc_b, k, k == 0);
        if (k > 0) {
          asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
          release_stage<FEEDERS>(release + 8 * ((k + 3) & 3), lane);
        }
        if (k % GAP == GAP - 1 && wave > 0)
          drain(held, k / GAP, staging, &map_c, tile_row<SIZE>(wave - 1) + 16 * w, tile_col<SIZE>(wave - 1), lane);
      }
#pragma unroll 1
      for (int k = 4 * GAP; k < 64; k++) {
        issue(acc, full, desc_a, desc_b, k, false);
        asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
        release_stage<FEEDERS>(release + 8 * ((k + 3) & 3), lane);
      }
      asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
      pin(acc);
      release_stage<FEEDERS>(release + 8 * 3, lane);
#pragma unroll
      for (int i = 0; i < 64; i++)
        asm volatile("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(held[i]) : "f"(acc[2 * i + 1]), "f"(acc[2 * i]));
    }
    cluster_arrive();
#pragma unroll
    for (int j = 0; j < 4; j++) drain(held, j, staging, &map_c, tile_row<SIZE>(3) + 16 * w, tile_col<SIZE>(3), lane);
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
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
  cudaLaunchAttribute attr = {};
  attr.id = cudaLaunchAttributeClusterDimension;
  attr.val.clusterDim.x = 4;
  attr.val.clusterDim.y = 1;
  attr.val.clusterDim.z = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(BLOCKS);
  config.blockDim = dim3(384);
  config.dynamicSmemBytes = SMEM;
  config.stream = stream;
  config.attrs = &attr;
  config.numAttrs = 1;

  static int size = 0;  // blocks in a cluster
  if (size == 0) {
    cudaFuncSetAttribute(gemm<2>, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM);
    cudaFuncSetAttribute(gemm<4>, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM);
    int resident = 0;
    if (CLUSTER == 4 && cudaOccupancyMaxActiveClusters(&resident, gemm<4>, &config) != cudaSuccess) {
      resident = 0;
      cudaGetLastError();
    }
    size = resident >= BLOCKS / 4 ? 4 : 2;
  }
  attr.val.clusterDim.x = size;

  const CUtensorMap map_a = make_map(a, size == 4 ? 64 : 128), map_b = make_map(b, 64), map_c = make_map(c, 16);
  if (size == 4) cudaLaunchKernelEx(&config, gemm<4>, map_a, map_b, map_c, a, b);
  else cudaLaunchKernelEx(&config, gemm<2>, map_a, map_b, map_c, a, b);
}
