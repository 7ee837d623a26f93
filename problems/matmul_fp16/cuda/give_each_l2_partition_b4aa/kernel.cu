// Persistent FP16 GEMM: 128 blocks, four 128x256 tiles each, BK = 64, four TMA stages,
// clusters of 2 along M with B multicast, one producer and two m64n256k16 consumers.
// The SMs of one L2 partition (a side) own one half of C's rows, and cover 1024x2048 of it in a wave.
// A probe at the first call finds the sides. Every position is taken exactly once, whatever it finds.
// A finished tile is held as packed halves and drained (stmatrix + TMA store, 16x64 per warp)
// during the first k-steps of the next tile.
// TICKETS: 1 clusters draw their positions by side, 0 they use a permutation from a dry run.
// EVICT: the operand that the next wave does not use is loaded with evict_first.
// arch: sm_90a
// tune: TICKETS = 1, 0
// tune: EVICT = 0, 1
// tune: PROMOTE = 1, 0
#include <cuda.h>
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cstdint>
#include <vector>

constexpr int DIM = 4096, CLUSTERS = 64, THREADS = 384;
constexpr int STAGES = 4, A_BYTES = 16384, STAGE_BYTES = 49152;
constexpr int GAP = 2;  // k-steps between two drained chunks
constexpr int OFF_OUT = STAGES * STAGE_BYTES, OFF_BAR = OFF_OUT + 32768;
constexpr int OFF_PLACE_BAR = OFF_BAR + 64, OFF_PLACE = OFF_BAR + 80, SMEM = OFF_BAR + 128;
constexpr uint64_t EVICT_FIRST = 0x12F0000000000000ull, EVICT_NORMAL = 0x1000000000000000ull;
constexpr int MAX_SMS = 256;

struct Placement {
  uint32_t side[MAX_SMS / 32];  // one bit for each smid
  uint8_t position[CLUSTERS];   // the permutation for TICKETS = 0
};

#define DEV __device__ __forceinline__

DEV uint32_t sm_id() {
  uint32_t id;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
  return id % MAX_SMS;
}
DEV uint32_t in_block(uint32_t addr, uint32_t rank) {
  uint32_t mapped;
  asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(addr), "r"(rank));
  return mapped;
}
DEV void bar_expect(uint32_t bar, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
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
DEV void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEV void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
DEV void pin(float (&d)[128]) {
#pragma unroll
  for (int i = 0; i < 128; i++) asm volatile("" : "+f"(d[i])::"memory");
}

// ---------------------------------------------------------------- products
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
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3}], [%1], %4;"
                 ::"l"(map), "r"(buffer), "r"(col + 64 * j), "r"(row), "l"(EVICT_FIRST) : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }
  __syncwarp();
}

// ---------------------------------------------------------------- positions
// Bit 5 of a position is the half of C, bits 3-4 the cluster's row in a wave, and bits 0-2 its column.
// The waves cover the half in the order (0,0), (0,1), (1,1), (1,0).
DEV int tile_row(int position, int wave) {
  return (position >> 5) * 2048 + (wave >> 1) * 1024 + ((position >> 3) & 3) * 256 + (blockIdx.x & 1) * 128;
}
DEV int tile_col(int position, int wave) { return ((wave ^ (wave >> 1)) & 1) * 2048 + (position & 7) * 256; }

// `counts` is the ticket word before this cluster's draw. Side 0 counts up from 0, and side 1 down from 63.
DEV void announce_position(uint32_t base, uint32_t* tickets, uint32_t counts, uint32_t side) {
  const uint32_t low = counts & 0xffffu, high = counts >> 16;
  const uint32_t position = side ? CLUSTERS - 1 - high : low;
#pragma unroll
  for (uint32_t rank = 0; rank < 2; rank++) {
    const uint32_t dst = in_block(base + OFF_PLACE, rank), bar = in_block(base + OFF_PLACE_BAR, rank);
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                 ::"r"(dst), "r"(position), "r"(bar) : "memory");
  }
  if (low + high == CLUSTERS - 1)
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(tickets), "r"(0u) : "memory");
}
DEV int get_position(uint32_t base, const Placement& placement) {
#if TICKETS
  int position;
  bar_wait(base + OFF_PLACE_BAR, 0);
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(position) : "r"(base + OFF_PLACE) : "memory");
  return position;
#else
  return placement.position[blockIdx.x >> 1];
#endif
}

__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(THREADS, 1)
gemm(const __grid_constant__ CUtensorMap map_a, const __grid_constant__ CUtensorMap map_b,
     const __grid_constant__ CUtensorMap map_c, const __grid_constant__ Placement placement, uint32_t* tickets) {
  extern __shared__ __align__(1024) unsigned char smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const uint32_t full = base + OFF_BAR, empty = full + 8 * STAGES;
  const int warp = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0), lane = threadIdx.x & 31;

  const bool draws = TICKETS && threadIdx.x == 64 && (blockIdx.x & 1) == 0;
  uint32_t side = 0, counts = 0;
  if (draws) {
    const uint32_t sm = sm_id();
    side = (placement.side[sm >> 5] >> (sm & 31)) & 1;
    asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], %2;"
                 : "=r"(counts) : "l"(tickets), "r"(1u << (16 * side)) : "memory");
  }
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
    if (TICKETS) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(base + OFF_PLACE_BAR) : "memory");
      bar_expect(base + OFF_PLACE_BAR, 4);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  cluster_arrive();
  cluster_wait();
  if (draws) announce_position(base, tickets, counts, side);
  __syncwarp();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 0) {
      const int rank = blockIdx.x & 1, position = get_position(base, placement);
#pragma unroll 1
      for (int wave = 0; wave < 4; wave++) {
        const int row = tile_row(position, wave), col = tile_col(position, wave);
        // Waves 1 and 3 keep the rows of A of the wave before them, and wave 2 keeps the columns of B.
        const uint64_t policy_a = (EVICT && (wave & 1)) ? EVICT_FIRST : EVICT_NORMAL;
        const uint64_t policy_b = (EVICT && !(wave & 1)) ? EVICT_FIRST : EVICT_NORMAL;
#pragma unroll 1
        for (int k = 0; k < 64; k++) {
          const int s = k & 3;
          // Odd waves walk K backwards, and so start on what is still in L2.
          const int depth = 64 * ((wave & 1) ? 63 - k : k);
          const uint32_t bar = full + 8 * s, dst = base + s * STAGE_BYTES;
          bar_wait(empty + 8 * s, ((k >> 2) & 1) ^ 1);
          bar_expect(bar, STAGE_BYTES);
#pragma unroll
          for (int i = 0; i < 2; i++) {
            const int box = 2 * rank + i;
            asm volatile(
                "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                ".L2::cache_hint [%0], [%1, {%3, %4}], [%2], %5, %6;"
                ::"r"(dst + A_BYTES + box * 8192), "l"(&map_b), "r"(bar), "r"(col + box * 64), "r"(depth),
                  "h"((unsigned short)3), "l"(policy_b) : "memory");
          }
          asm volatile(
              "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
              "[%0], [%1, {%3, %4}], [%2], %5;"
              ::"r"(dst), "l"(&map_a), "r"(bar), "r"(depth), "r"(row), "l"(policy_a) : "memory");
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
    const int position = __shfl_sync(0xffffffffu, get_position(base, placement), 0);
    const uint32_t release = in_block(empty, lane & 1);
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
          drain(held, k / GAP, staging, &map_c, tile_row(position, wave - 1) + 16 * w, tile_col(position, wave - 1), lane);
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
    cluster_arrive();
#pragma unroll
    for (int j = 0; j < 4; j++)
      drain(held, j, staging, &map_c, tile_row(position, 3) + 16 * w, tile_col(position, 3), lane);
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    cluster_wait();
  }
}

// ---------------------------------------------------------------- finding the sides
// Scratch words, all zero at first: the probed lines, the latencies [smid][line], and each cluster's smid.
constexpr int LINES = 128, LINE_STRIDE = 1056;
constexpr int LATENCY_AT = LINES * LINE_STRIDE, LATENCY_WORDS = MAX_SMS * LINES;

// One thread an SM times chains of atomics, which execute in the line's home partition.
__global__ void probe_latency(uint32_t* scratch) {
  uint32_t* latency = scratch + LATENCY_AT + sm_id() * LINES;
#pragma unroll 1
  for (int i = 0; i < LINES; i++) {
    const int line = (i + blockIdx.x) % LINES;
    uint32_t best = ~0u, zero = 0;
#pragma unroll 1
    for (int trial = 0; trial < 4; trial++) {
      const long long start = clock64();
#pragma unroll 1
      for (int link = 0; link < 8; link++)
        asm volatile("atom.relaxed.gpu.global.exch.b32 %0, [%1], %2;"
                     : "=r"(zero) : "l"(scratch + line * LINE_STRIDE + zero), "r"(0u) : "memory");
      const uint32_t cycles = (uint32_t)(clock64() - start);
      if (trial > 0 && cycles < best) best = cycles;
    }
    latency[line] = best;
  }
}

// Has the launch shape of the product, and lingers so that all clusters are resident together.
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(THREADS, 1) record_sms(uint32_t* sm_of_cluster) {
  if (threadIdx.x == 0) {
    if ((blockIdx.x & 1) == 0) sm_of_cluster[blockIdx.x >> 1] = sm_id();
    const long long start = clock64();
    while (clock64() - start < 50000) __nanosleep(200);
  }
  __syncthreads();
}

// Splits the SMs by the sign of the correlation of their centered latency vectors.
static void split_sides(const uint32_t* latency, Placement& result) {
  std::vector<int> sms;
  for (int sm = 0; sm < MAX_SMS; sm++)
    if (latency[sm * LINES] != 0) sms.push_back(sm);
  const int count = (int)sms.size();
  if (count == 0) return;

  std::vector<double> v(count * LINES), line_mean(LINES, 0.0);
  for (int s = 0; s < count; s++) {
    const uint32_t* row = latency + sms[s] * LINES;
    double mean = 0.0;
    for (int l = 0; l < LINES; l++) mean += (double)row[l] / LINES;
    for (int l = 0; l < LINES; l++) {
      v[s * LINES + l] = row[l] - mean;
      line_mean[l] += (row[l] - mean) / count;
    }
  }
  for (int i = 0; i < count * LINES; i++) v[i] -= line_mean[i % LINES];

  // The reference is the first SM's vector, and then the difference between the two groups.
  std::vector<double> reference(v.begin(), v.begin() + LINES);
  std::vector<uint32_t> side(count, 0u);
  for (int pass = 0; pass < 4; pass++) {
    std::vector<double> next(LINES, 0.0);
    for (int s = 0; s < count; s++) {
      double dot = 0.0;
      for (int l = 0; l < LINES; l++) dot += v[s * LINES + l] * reference[l];
      side[s] = dot < 0.0 ? 1u : 0u;
      for (int l = 0; l < LINES; l++) next[l] += side[s] ? -v[s * LINES + l] : v[s * LINES + l];
    }
    reference = next;
  }
  for (int s = 0; s < count; s++) result.side[sms[s] >> 5] |= side[s] << (sms[s] & 31);
}

static Placement found_placement;

// Set-up for the first call. What it finds describes the card, not the inputs.
extern "C" void find_sides(void* scratch_words, cudaStream_t stream) {
  uint32_t* scratch = (uint32_t*)scratch_words;
  cudaFuncSetAttribute(gemm, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM);
  cudaFuncSetAttribute(probe_latency, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM);
  cudaFuncSetAttribute(record_sms, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM);
  int device = 0, sm_count = 132;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&sm_count, cudaDevAttrMultiProcessorCount, device);

  probe_latency<<<sm_count, 1, SMEM, stream>>>(scratch);
  record_sms<<<2 * CLUSTERS, THREADS, SMEM, stream>>>(scratch + LATENCY_AT + LATENCY_WORDS);
  std::vector<uint32_t> host(LATENCY_WORDS + CLUSTERS, 0u);
  cudaMemcpyAsync(host.data(), scratch + LATENCY_AT, host.size() * sizeof(uint32_t), cudaMemcpyDeviceToHost, stream);
  cudaStreamSynchronize(stream);

  Placement result = {};
  split_sides(host.data(), result);
  int low = 0, high = CLUSTERS - 1;
  for (int c = 0; c < CLUSTERS; c++) {
    const uint32_t sm = host[LATENCY_WORDS + c] % MAX_SMS;
    result.position[c] = (uint8_t)(((result.side[sm >> 5] >> (sm & 31)) & 1) ? high-- : low++);
  }
  found_placement = result;
}

// ---------------------------------------------------------------- launch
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

extern "C" void matmul(const half* a, const half* b, half* c, void* tickets, cudaStream_t stream) {
  const CUtensorMap map_a = make_map(a, 128), map_b = make_map(b, 64), map_c = make_map(c, 16);
  gemm<<<2 * CLUSTERS, THREADS, SMEM, stream>>>(map_a, map_b, map_c, found_placement, (uint32_t*)tickets);
}
