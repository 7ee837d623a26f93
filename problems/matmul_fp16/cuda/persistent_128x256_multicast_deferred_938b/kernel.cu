// Persistent FP16 GEMM: 128 blocks, four 128x256 tiles each, BK = 64, four TMA stages,
// clusters of 2 along M with B multicast, one producer and two m64n256k16 consumers.
// A finished tile is held as packed halves and drained (stmatrix + TMA store, 16x64 per warp)
// during the first k-steps of the next tile.
// arch: sm_90a
// tune: GAP = 2, 1, 4
// tune: REVERSE = 1, 0
// tune: PROMOTE = 1, 0
#include <cuda.h>
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cstdint>

constexpr int DIM = 4096;
constexpr int STAGES = 4, A_BYTES = 16384, STAGE_BYTES = 49152;
constexpr int OFF_OUT = STAGES * STAGE_BYTES, OFF_BAR = OFF_OUT + 32768, SMEM = OFF_BAR + 128;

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
// Lanes 0 and 1 arrive in blocks 0 and 1 of the cluster.
DEV void release_stage(uint32_t bar, int lane) {
  asm volatile("{\n.reg .pred p;\nsetp.lt.s32 p, %1, 2;\n@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}"
               ::"r"(bar), "r"(lane) : "memory");
}
DEV void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
DEV void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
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
DEV int tile_row(int wave) { return (wave >> 1) * 2048 + (blockIdx.x & 15) * 128; }
DEV int tile_col(int wave) { return ((wave ^ (wave >> 1)) & 1) * 2048 + (blockIdx.x >> 4) * 256; }

__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
gemm(const __grid_constant__ CUtensorMap map_a, const __grid_constant__ CUtensorMap map_b,
     const __grid_constant__ CUtensorMap map_c) {
  extern __shared__ __align__(1024) unsigned char smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const uint32_t full = base + OFF_BAR, empty = full + 8 * STAGES;
  const int warp = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0), lane = threadIdx.x & 31;

  if (threadIdx.x == 32) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map_a) : "memory");
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map_b) : "memory");
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map_c) : "memory");
  }
  if (threadIdx.x == 0) {
#pragma unroll
    for (int s = 0; s < STAGES; s++) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(full + 8 * s) : "memory");
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 16;" ::"r"(empty + 8 * s) : "memory");
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  cluster_wait();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 0) {
      const int rank = blockIdx.x & 1;
#pragma unroll 1
      for (int wave = 0; wave < 4; wave++) {
        const int row = tile_row(wave), col = tile_col(wave);
#pragma unroll 1
        for (int k = 0; k < 64; k++) {
          const int s = k & 3;
          // Odd waves walk K backwards, and so start on what is still in L2.
          const int depth = 64 * ((REVERSE && (wave & 1)) ? 63 - k : k);
          const uint32_t bar = full + 8 * s, dst = base + s * STAGE_BYTES;
          bar_wait(empty + 8 * s, ((k >> 2) & 1) ^ 1);
          asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                       ::"r"(bar), "r"(STAGE_BYTES) : "memory");
#pragma unroll
          for (int i = 0; i < 2; i++) {
            const int box = 2 * rank + i;
            asm volatile(
                "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                "[%0], [%1, {%3, %4}], [%2], %5;"
                ::"r"(dst + A_BYTES + box * 8192), "l"(&map_b), "r"(bar), "r"(col + box * 64), "r"(depth),
                  "h"((unsigned short)3) : "memory");
          }
          asm volatile(
              "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
              ::"r"(dst), "l"(&map_a), "r"(bar), "r"(depth), "r"(row) : "memory");
        }
      }
      // Stay until both blocks have released every stage: no remote arrival is then outstanding.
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
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(release) : "r"(empty), "r"(lane & 1));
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
          release_stage(release + 8 * ((k + 3) & 3), lane);
        }
        if (k % GAP == GAP - 1 && wave > 0)
          drain(held, k / GAP, staging, &map_c, tile_row(wave - 1) + 16 * w, tile_col(wave - 1), lane);
      }
#pragma unroll 1
      for (int k = 4 * GAP; k < 64; k++) {
        issue(acc, full, desc_a, desc_b, k, false);
        asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
        release_stage(release + 8 * ((k + 3) & 3), lane);
      }
      asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
      pin(acc);
      release_stage(release + 8 * 3, lane);
#pragma unroll
      for (int i = 0; i < 64; i++)
        asm volatile("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(held[i]) : "f"(acc[2 * i + 1]), "f"(acc[2 * i]));
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#pragma unroll
    for (int j = 0; j < 4; j++) drain(held, j, staging, &map_c, tile_row(3) + 16 * w, tile_col(3), lane);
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
  static bool ready = false;
  if (!ready) {
    cudaFuncSetAttribute(gemm, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM);
    ready = true;
  }
  const CUtensorMap map_a = make_map(a, 128), map_b = make_map(b, 64), map_c = make_map(c, 16);
  gemm<<<128, 384, SMEM, stream>>>(map_a, map_b, map_c);
}
