// Softmax with one read and one write. A 65536-wide row lives in the registers of a cluster
// (8 blocks x 256 threads x 8 float4), with one exchange of (max, sum) through distributed shared memory.
// Each block prefetches into L2 the contiguous 32 KB slice that lies AHEAD rows on, so that DRAM
// sees long bursts in address order and the demand loads hit L2.
// arch: sm_90a
// tune: AHEAD = 16, 8, 32, 0
// tune: RESIDENT = 4, 3, 2
// tune: LOAD_POLICY = 0, 1, 2
#include <cuda_runtime.h>
#include <cooperative_groups.h>
#include <cfloat>
#include <cstdint>

#define DEV __device__ __forceinline__

constexpr int ROWS = 4096, COLS = 65536, CLUSTER = 8, THREADS = 256, BLOCKS = ROWS * CLUSTER;
constexpr int SLICE4 = COLS / 4 / CLUSTER;  // float4 in a block
constexpr int VECS = SLICE4 / THREADS;
constexpr int WARPS = THREADS / 32, ENTRIES = CLUSTER * WARPS;
constexpr float LOG2E = 1.4426950408889634f;

// Unused shared memory limits residency: 3 blocks fit a carve-out of 132 KB, and 2 fit one of 100 KB.
constexpr int PAD_BYTES = RESIDENT == 4 ? 0 : 40 * 1024;
constexpr int CARVEOUT_PERCENT = RESIDENT == 3 ? 57 : 43;

// L2 policy of the demand loads: 0 normal, 1 evict first, 2 evict last.
constexpr uint64_t POLICY = LOAD_POLICY == 0   ? 0x1000000000000000ull
                            : LOAD_POLICY == 1 ? 0x12F0000000000000ull
                                               : 0x14F0000000000000ull;

DEV float exp_fast(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x * LOG2E));
  return y;
}
DEV float warp_max(float v) {
#pragma unroll
  for (int d = 16; d > 0; d >>= 1) v = fmaxf(v, __shfl_xor_sync(0xffffffffu, v, d));
  return v;
}
DEV float warp_sum(float v) {
#pragma unroll
  for (int d = 16; d > 0; d >>= 1) v += __shfl_xor_sync(0xffffffffu, v, d);
  return v;
}
DEV float4 load4(const float4* p) {
  float4 v;
  asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.f32 {%0,%1,%2,%3}, [%4], %5;"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "l"(p), "l"(POLICY));
  return v;
}
DEV void prefetch_slice(const float4* p) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(p), "r"(SLICE4 * 16) : "memory");
}

__global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, 4)
softmax_kernel(const float4* __restrict__ x, float4* __restrict__ y) {
  __shared__ float2 table[ENTRIES];
  const int lane = threadIdx.x & 31, warp = threadIdx.x >> 5, rank = blockIdx.x % CLUSTER;
  const size_t at = (size_t)blockIdx.x * SLICE4 + threadIdx.x;

  float4 v[VECS];
#pragma unroll
  for (int i = 0; i < VECS; i++) v[i] = load4(x + at + THREADS * i);

  const unsigned later = blockIdx.x + AHEAD * CLUSTER;
  if (AHEAD > 0 && threadIdx.x == 0 && later < BLOCKS) prefetch_slice(x + (size_t)later * SLICE4);
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");

  float m = -FLT_MAX;
#pragma unroll
  for (int i = 0; i < VECS; i++) m = fmaxf(m, fmaxf(fmaxf(v[i].x, v[i].y), fmaxf(v[i].z, v[i].w)));
  m = warp_max(m);
  float s = 0.f;
#pragma unroll
  for (int i = 0; i < VECS; i++) {
    v[i].x = exp_fast(v[i].x - m);
    v[i].y = exp_fast(v[i].y - m);
    v[i].z = exp_fast(v[i].z - m);
    v[i].w = exp_fast(v[i].w - m);
    s += (v[i].x + v[i].y) + (v[i].z + v[i].w);
  }
  s = warp_sum(s);

  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");  // every peer has started
  cooperative_groups::cluster_group cluster = cooperative_groups::this_cluster();
  if (lane < CLUSTER) *cluster.map_shared_rank(&table[rank * WARPS + warp], lane) = make_float2(m, s);
  __syncwarp();
  cluster.sync();

  float2 e[ENTRIES / 32];
  float row_max = -FLT_MAX, row_sum = 0.f;
#pragma unroll
  for (int j = 0; j < ENTRIES / 32; j++) {
    e[j] = table[32 * j + lane];
    row_max = fmaxf(row_max, e[j].x);
  }
  row_max = warp_max(row_max);
#pragma unroll
  for (int j = 0; j < ENTRIES / 32; j++) row_sum = fmaf(e[j].y, exp_fast(e[j].x - row_max), row_sum);
  const float scale = __fdividef(exp_fast(m - row_max), warp_sum(row_sum));

#pragma unroll
  for (int i = 0; i < VECS; i++)
    y[at + THREADS * i] = make_float4(v[i].x * scale, v[i].y * scale, v[i].z * scale, v[i].w * scale);
}

extern "C" void softmax(const float* x, float* y, cudaStream_t stream) {
  if (PAD_BYTES > 0)
    cudaFuncSetAttribute(softmax_kernel, cudaFuncAttributePreferredSharedMemoryCarveout, CARVEOUT_PERCENT);
  softmax_kernel<<<BLOCKS, THREADS, PAD_BYTES, stream>>>((const float4*)x, (float4*)y);
}
