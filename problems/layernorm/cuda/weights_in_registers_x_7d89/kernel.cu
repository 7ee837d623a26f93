// Single-pass LayerNorm. 128 cooperative blocks each own 32768 positions of every item.
// The weight and half of the bias stay in registers, the rest of the bias in 64 KB of shared memory.
// x streams through a ring of 5 x 32 KB bulk copies (an item is 4 groups); statistics meet in polled global slots.
// arch: sm_90a
// tune: THREADS = 256, 512
// tune: PREFETCH_KB = 32, 0, 16, 64
// tune: STREAM_STORES = 1, 0
#include <cuda_runtime.h>
#include <cooperative_groups.h>
#include <cstdint>

#define DEV __device__ __forceinline__
using u64 = unsigned long long;

constexpr int ITEMS = 16, BLOCKS = 128, SLICE = 32768, ITEM = BLOCKS * SLICE;
constexpr int SLOTS = 5, GROUP_BYTES = 32768, GROUP_VECS = GROUP_BYTES / 16;
constexpr int PER_GROUP = GROUP_VECS / THREADS, VECS = 4 * PER_GROUP, WARPS = THREADS / 32;
constexpr int OFF_BIAS = SLOTS * GROUP_BYTES, OFF_BAR = OFF_BIAS + 65536, OFF_PART = OFF_BAR + 64;
constexpr int SMEM_BYTES = OFF_PART + 8 * (WARPS + 1);
constexpr u64 UNSET = ~0ull, EVICT_FIRST = 0x12F0000000000000ull;

DEV void bar_wait(uint32_t bar, uint32_t parity) {
  asm volatile("{\n.reg .pred p;\nWAIT_LOOP:\n"
               "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
               "@p bra WAIT_DONE;\nbra WAIT_LOOP;\nWAIT_DONE:\n}" ::"r"(bar), "r"(parity) : "memory");
}
DEV void bulk_load(uint32_t dst, const float* src, uint32_t bytes, uint32_t bar) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;" ::"r"(dst), "l"(src), "r"(bytes), "r"(bar), "l"(EVICT_FIRST) : "memory");
}
// Group n is quarter n % 4 of this block's slice of item n / 4.
DEV void load_group(const float* x, uint32_t base, uint32_t n, uint32_t slot) {
  bulk_load(base + slot * GROUP_BYTES, x + ((n >> 2) * ITEM + blockIdx.x * SLICE + (n & 3) * (SLICE / 4)),
            GROUP_BYTES, base + OFF_BAR + 8 * slot);
}
DEV u64 peek(const u64* p) {
  u64 v;
  asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(v) : "l"(p) : "memory");
  return v;
}
DEV void publish(u64* p, u64 v) { asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(p), "l"(v) : "memory"); }
DEV float2 unpack(u64 v) { return make_float2(__uint_as_float((uint32_t)v), __uint_as_float((uint32_t)(v >> 32))); }

// Chan's merge of two (mean, M2) pairs of `count` values each.
DEV float2 merge(float2 a, float2 b, float count) {
  const float d = a.x - b.x;
  return make_float2(0.5f * (a.x + b.x), fmaf(d * d, 0.5f * count, a.y + b.y));
}
template <int LANES>
DEV float2 merge_lanes(float2 a, float count) {
#pragma unroll
  for (int o = 1; o < LANES; o *= 2)
    a = merge(a, make_float2(__shfl_xor_sync(0xffffffffu, a.x, o), __shfl_xor_sync(0xffffffffu, a.y, o)), count * o);
  return a;
}

__global__ void __launch_bounds__(THREADS, 1)
layernorm_kernel(const float* __restrict__ x, const float* __restrict__ weight, const float* __restrict__ bias,
                 float* __restrict__ y, u64* exchange, float eps) {
  extern __shared__ __align__(128) uint8_t smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const int tid = threadIdx.x, lane = tid & 31;
  const float4* ring = reinterpret_cast<const float4*>(smem) + tid;
  float2* partial = reinterpret_cast<float2*>(smem + OFF_PART);

  if (tid == 32) {
    for (int i = 0; i <= SLOTS; i++)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(base + OFF_BAR + 8 * i) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    for (int n = 0; n < 4; n++) load_group(x, base, n, n);
    bulk_load(base + OFF_BIAS, bias + blockIdx.x * SLICE + SLICE / 2, 65536, base + OFF_BAR + 8 * SLOTS);
  }
  if (tid < ITEMS) publish(exchange + tid * BLOCKS + blockIdx.x, UNSET);
  cooperative_groups::this_grid().sync();

  float origin = __ldg(x);  // all means are relative to the item's first value
  float4 w[VECS], b[VECS / 2];
#pragma unroll
  for (int i = 0; i < VECS; i++)
    w[i] = __ldcs(reinterpret_cast<const float4*>(weight) + blockIdx.x * (SLICE / 4) + tid + i * THREADS);
#pragma unroll
  for (int i = 0; i < VECS / 2; i++)
    b[i] = __ldcs(reinterpret_cast<const float4*>(bias) + blockIdx.x * (SLICE / 4) + tid + i * THREADS);
  if (tid == 32) load_group(x, base, 4, 4);

#pragma unroll 1
  for (uint32_t item = 0; item < ITEMS; item++) {
    // Statistics about a pivot of the thread's own.
    float pivot = 0.f, s0 = 0.f, s1 = 0.f, q0 = 0.f, q1 = 0.f;
#pragma unroll 1
    for (uint32_t g = 0; g < 4; g++) {
      const uint32_t n = 4 * item + g, slot = n % SLOTS;
      bar_wait(base + OFF_BAR + 8 * slot, (n / SLOTS) & 1);
      const float4* src = ring + slot * GROUP_VECS;
#pragma unroll
      for (int i = 0; i < PER_GROUP; i++) {
        const float4 v = src[i * THREADS];
        if (i == 0 && g == 0) pivot = v.x;
        const float d0 = v.x - pivot, d1 = v.y - pivot, d2 = v.z - pivot, d3 = v.w - pivot;
        s0 += d0 + d1;
        s1 += d2 + d3;
        q0 = fmaf(d0, d0, fmaf(d1, d1, q0));
        q1 = fmaf(d2, d2, fmaf(d3, d3, q1));
      }
    }
    // Keep DRAM busy through the exchange.
    if (PREFETCH_KB > 0 && tid == 32 && item + 1 < ITEMS)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                   ::"l"(x + ((item + 1) * ITEM + blockIdx.x * SLICE + SLICE / 4)),
                   "r"(PREFETCH_KB > 0 ? PREFETCH_KB * 1024 : 16) : "memory");
    constexpr float COUNT = 4.f * VECS;
    const float sum = s0 + s1, shift = sum * (1.f / COUNT);
    float2 stat = make_float2((pivot - origin) + shift, fmaxf(fmaf(-sum, shift, q0 + q1), 0.f));
    stat = merge_lanes<32>(stat, COUNT);
    if (lane == 0) partial[tid >> 5] = stat;
    __syncthreads();

    if (tid < 32) {
      stat = merge_lanes<WARPS>(partial[lane & (WARPS - 1)], 32.f * COUNT);
      u64* row = exchange + item * BLOCKS;
      if (lane == 0)
        publish(row + blockIdx.x, ((u64)(__float_as_uint(stat.y) & 0x7fffffffu) << 32) | __float_as_uint(stat.x));
      __syncwarp();
      u64 v0 = UNSET, v1 = UNSET, v2 = UNSET, v3 = UNSET;
      do {
        if (v0 == UNSET) v0 = peek(row + lane);
        if (v1 == UNSET) v1 = peek(row + lane + 32);
        if (v2 == UNSET) v2 = peek(row + lane + 64);
        if (v3 == UNSET) v3 = peek(row + lane + 96);
      } while (__any_sync(0xffffffffu, v0 == UNSET || v1 == UNSET || v2 == UNSET || v3 == UNSET));
      stat = merge(merge(unpack(v0), unpack(v1), SLICE), merge(unpack(v2), unpack(v3), SLICE), 2.f * SLICE);
      stat = merge_lanes<32>(stat, 4.f * SLICE);
      if (lane == 0) partial[WARPS] = make_float2(stat.x, rsqrtf(fmaf(stat.y, 1.f / ITEM, eps)));
    }
    if (item == 0) bar_wait(base + OFF_BAR + 8 * SLOTS, 0);
    __syncthreads();

    // Normalize a group at a time, and refill its slot at once.
    const float2 total = partial[WARPS];
    const float rstd = total.y, offset = -total.x * total.y;
    const float next_origin = __ldg(x + min(item + 1, (uint32_t)ITEMS - 1) * ITEM);
    float4* dst = reinterpret_cast<float4*>(y) + (item * (ITEM / 4) + blockIdx.x * (SLICE / 4) + tid);
#pragma unroll
    for (int g = 0; g < 4; g++) {
      const uint32_t n = 4 * item + g, slot = n % SLOTS;
      const float4* src = ring + slot * GROUP_VECS;
#pragma unroll
      for (int i = 0; i < PER_GROUP; i++) {
        const int k = g * PER_GROUP + i;
        float4 v = src[i * THREADS], c;
        if (g < 2) c = b[k % (VECS / 2)];
        else c = ring[OFF_BIAS / 16 + (k - VECS / 2) * THREADS];
        v.x = fmaf(fmaf(v.x - origin, rstd, offset), w[k].x, c.x);
        v.y = fmaf(fmaf(v.y - origin, rstd, offset), w[k].y, c.y);
        v.z = fmaf(fmaf(v.z - origin, rstd, offset), w[k].z, c.z);
        v.w = fmaf(fmaf(v.w - origin, rstd, offset), w[k].w, c.w);
        if (STREAM_STORES) __stcs(dst + k * THREADS, v);
        else dst[k * THREADS] = v;
      }
      __syncthreads();
      if (tid == 32 && n + SLOTS < 4 * ITEMS) load_group(x, base, n + SLOTS, slot);
    }
    origin = next_origin;
  }
}

extern "C" void layernorm(const float* x, const float* weight, const float* bias, float* y, void* exchange,
                          float eps, cudaStream_t stream) {
  cudaFuncSetAttribute(layernorm_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
  void* args[] = {&x, &weight, &bias, &y, &exchange, &eps};
  cudaLaunchCooperativeKernel((const void*)layernorm_kernel, dim3(BLOCKS), dim3(THREADS), args, SMEM_BYTES, stream);
}
