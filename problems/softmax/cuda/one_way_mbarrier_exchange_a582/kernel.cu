// Softmax with one read and one write. A cluster of 8 blocks owns a row; a block (256 threads x 8 float4)
// moves its 32 KB with one bulk load and one bulk store. Each warp sends its (max, sum) to every block
// with st.async, and a block waits only on its own mbarrier.
// arch: sm_90a
// tune: RESIDENT = 4, 3, 5, 2
// tune: LOAD_EVICT = 0, 1
// tune: STORE_EVICT = 0, 1
#include <cuda_runtime.h>
#include <cfloat>
#include <cstdint>

#define DEV __device__ __forceinline__

constexpr int ROWS = 4096, COLS = 65536, CLUSTER = 8, THREADS = 256;
constexpr int SLICE4 = COLS / 4 / CLUSTER;  // float4 in a block
constexpr int VECS = SLICE4 / THREADS;
constexpr int WARPS = THREADS / 32, ENTRIES = CLUSTER * WARPS;
constexpr uint32_t SLICE_BYTES = SLICE4 * 16, TABLE_BYTES = ENTRIES * 8;
constexpr uint32_t TABLE = SLICE_BYTES, FULL = TABLE + TABLE_BYTES, EXCHANGE = FULL + 8;
// Padded, so that exactly RESIDENT blocks fit an SM.
constexpr int SMEM_BYTES = (228 / RESIDENT - 2) * 1024;
static_assert(SMEM_BYTES >= EXCHANGE + 8, "shared memory too small");
constexpr uint64_t EVICT_FIRST = 0x12F0000000000000ull, EVICT_NORMAL = 0x1000000000000000ull;
constexpr uint64_t LOAD_POLICY = LOAD_EVICT ? EVICT_FIRST : EVICT_NORMAL;
constexpr uint64_t STORE_POLICY = STORE_EVICT ? EVICT_FIRST : EVICT_NORMAL;
constexpr float LOG2E = 1.4426950408889634f;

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

DEV void bar_init(uint32_t bar) { asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(bar) : "memory"); }
DEV void bar_expect(uint32_t bar, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
DEV void bar_wait(uint32_t bar) {
  uint32_t done;
  do {
    asm volatile("{\n.reg .pred p;\nmbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0;\nselp.u32 %0, 1, 0, p;\n}"
                 : "=r"(done) : "r"(bar) : "memory");
  } while (!done);
}
DEV void proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, RESIDENT)
softmax_kernel(const float4* __restrict__ x, float4* __restrict__ y) {
  extern __shared__ __align__(128) uint8_t smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const int tid = threadIdx.x, lane = tid & 31, warp = tid >> 5, rank = blockIdx.x % CLUSTER;
  float4* mine = reinterpret_cast<float4*>(smem) + tid;

  if (tid == 0) {
    bar_init(base + FULL);
    bar_init(base + EXCHANGE);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    proxy_fence();
    bar_expect(base + EXCHANGE, TABLE_BYTES);
    bar_expect(base + FULL, SLICE_BYTES);
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;"
                 ::"r"(base), "l"(x + (size_t)blockIdx.x * SLICE4), "r"(SLICE_BYTES), "r"(base + FULL),
                 "l"(LOAD_POLICY) : "memory");
  }
  __syncthreads();
  // Every peer has started and set up its barriers. This hides under the load.
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
  bar_wait(base + FULL);

  float4 v[VECS];
#pragma unroll
  for (int i = 0; i < VECS; i++) v[i] = mine[THREADS * i];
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

  if (lane < CLUSTER) {
    uint32_t peer;
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(peer) : "r"(base), "r"(lane));
    const uint64_t both = ((uint64_t)__float_as_uint(s) << 32) | __float_as_uint(m);
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
                 ::"r"(peer + TABLE + 8 * (rank * WARPS + warp)), "l"(both), "r"(peer + EXCHANGE) : "memory");
  }
  __syncwarp();
  bar_wait(base + EXCHANGE);  // all 64 entries are here, so no peer touches this block again

  const float4 e = reinterpret_cast<const float4*>(smem + TABLE)[lane];  // two entries
  const float row_max = warp_max(fmaxf(e.x, e.z));
  const float row_sum = warp_sum(e.y * exp_fast(e.x - row_max) + e.w * exp_fast(e.z - row_max));
  const float scale = __fdividef(exp_fast(m - row_max), row_sum);

#pragma unroll
  for (int i = 0; i < VECS; i++)
    mine[THREADS * i] = make_float4(v[i].x * scale, v[i].y * scale, v[i].z * scale, v[i].w * scale);
  proxy_fence();
  __syncthreads();
  if (tid == 0) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;"
                 ::"l"(y + (size_t)blockIdx.x * SLICE4), "r"(base), "r"(SLICE_BYTES), "l"(STORE_POLICY) : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  }
}

extern "C" void softmax(const float* x, float* y, cudaStream_t stream) {
  cudaFuncSetAttribute(softmax_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
  cudaFuncSetAttribute(softmax_kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100);
  softmax_kernel<<<ROWS * CLUSTER, THREADS, SMEM_BYTES, stream>>>((const float4*)x, (float4*)y);
}
