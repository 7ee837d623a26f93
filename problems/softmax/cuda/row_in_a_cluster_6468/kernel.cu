// Softmax with one read and one write. A 65536-wide row lives in the registers of a cluster
// (by default 8 blocks x 256 threads x 8 float4). Each warp pushes its (max, sum) into every
// block's table through distributed shared memory; one cluster barrier, then scale and store.
// arch: sm_90a
// tune: CLUSTER = 8, 4
// tune: THREADS = 256, 512, 1024
// tune: LOAD_HINT = 0, 1, 2
// tune: STORE_HINT = 0, 1
#include <cuda_runtime.h>
#include <cooperative_groups.h>
#include <cfloat>

constexpr int ROWS = 4096, COLS = 65536;
constexpr int SLICE4 = COLS / 4 / CLUSTER;  // float4 in a block
constexpr int VECS = SLICE4 / THREADS;
constexpr int WARPS = THREADS / 32, ENTRIES = CLUSTER * WARPS;
constexpr int MIN_BLOCKS = (VECS <= 2 ? 2048 : VECS <= 8 ? 1024 : 512) / THREADS;
constexpr float LOG2E = 1.4426950408889634f;

__device__ __forceinline__ float exp_fast(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x * LOG2E));
  return y;
}
__device__ __forceinline__ float warp_max(float v) {
#pragma unroll
  for (int d = 16; d > 0; d >>= 1) v = fmaxf(v, __shfl_xor_sync(0xffffffffu, v, d));
  return v;
}
__device__ __forceinline__ float warp_sum(float v) {
#pragma unroll
  for (int d = 16; d > 0; d >>= 1) v += __shfl_xor_sync(0xffffffffu, v, d);
  return v;
}
__device__ __forceinline__ float4 load4(const float4* p) {
#if LOAD_HINT == 0
  return __ldg(p);
#elif LOAD_HINT == 1
  return __ldcs(p);
#else
  float4 v;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "l"(p));
  return v;
#endif
}

__global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, MIN_BLOCKS)
softmax_kernel(const float4* __restrict__ x, float4* __restrict__ y) {
  __shared__ float2 table[ENTRIES];
  const int lane = threadIdx.x & 31, warp = threadIdx.x >> 5, rank = blockIdx.x % CLUSTER;
  // A warp owns one contiguous run.
  const size_t at = (size_t)blockIdx.x * SLICE4 + warp * (32 * VECS) + lane;

  float4 v[VECS];
#pragma unroll
  for (int i = 0; i < VECS; i++) v[i] = load4(x + at + 32 * i);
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
  for (int i = 0; i < VECS; i++) {
    const float4 o = make_float4(v[i].x * scale, v[i].y * scale, v[i].z * scale, v[i].w * scale);
    if (STORE_HINT) __stcs(y + at + 32 * i, o);
    else y[at + 32 * i] = o;
  }
}

extern "C" void softmax(const float* x, float* y, cudaStream_t stream) {
  softmax_kernel<<<ROWS * CLUSTER, THREADS, 0, stream>>>((const float4*)x, (float4*)y);
}
