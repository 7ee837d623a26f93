// Portable LayerNorm. Single pass where the device can hold 256 blocks of 128 threads and 96 KB at once:
// a block owns 16384 positions of every item, with the weight and half of the bias in registers, and the
// rest of the bias and the current item in shared memory. Each thread refills its own slots by cp.async as
// it normalizes them; statistics meet in polled global slots while an L2 prefetch keeps DRAM busy.
// Smaller devices take a two-pass path that needs no residency.
// arch: sm_80
// tune: PREFETCH_KB = 32, 16, 24, 48, 0
// tune: PREFETCH_AT = 2, 0, 4
// tune: PREFETCH_STRIDE = 64, 128, 32
// tune: STREAM_STORES = 1, 0
#include <cuda_runtime.h>
#include <cooperative_groups.h>
#include <cstdint>

#define DEV __device__ __forceinline__
using u64 = unsigned long long;

constexpr int ITEMS = 16, BLOCKS = 256, SLICE = 16384, ITEM = BLOCKS * SLICE;
constexpr int THREADS = 128, WARPS = THREADS / 32, VECS = SLICE / 4 / THREADS, PER_GROUP = VECS / 4;
constexpr int OFF_BIAS = SLICE * 4, OFF_PART = OFF_BIAS + SLICE * 2, SMEM_BYTES = OFF_PART + 16 * WARPS;
constexpr u64 UNSET = ~0ull;
static_assert(SMEM_BYTES <= 99 * 1024, "shared memory budget");

DEV void copy16(uint32_t dst, const float4* src) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(dst), "l"(src) : "memory");
}
DEV void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for quarter g of the four that are in flight.
DEV void wait_quarter(int g) {
  if (g == 0) asm volatile("cp.async.wait_group 3;" ::: "memory");
  else if (g == 1) asm volatile("cp.async.wait_group 2;" ::: "memory");
  else if (g == 2) asm volatile("cp.async.wait_group 1;" ::: "memory");
  else asm volatile("cp.async.wait_group 0;" ::: "memory");
}
// Brings the end of a slice into L2, so that its last copies land quickly.
DEV void prefetch_tail(const float* slice) {
  const char* p = reinterpret_cast<const char*>(slice + SLICE) - PREFETCH_KB * 1024 + threadIdx.x * PREFETCH_STRIDE;
  constexpr int STEP = THREADS * PREFETCH_STRIDE, BYTES = PREFETCH_KB * 1024;
#pragma unroll
  for (int o = 0; o < BYTES; o += STEP)
    if (o + STEP <= BYTES || o + (int)threadIdx.x * PREFETCH_STRIDE < BYTES)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(p + o) : "memory");
}
DEV u64 peek(const u64* p) {
  u64 v;
  asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(v) : "l"(p) : "memory");
  return v;
}
DEV void publish(u64* p, u64 v) { asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(p), "l"(v) : "memory"); }
DEV u64 pack(float2 s) { return ((u64)(__float_as_uint(s.y) & 0x7fffffffu) << 32) | __float_as_uint(s.x); }
DEV float2 unpack(u64 v) { return make_float2(__uint_as_float((uint32_t)v), __uint_as_float((uint32_t)(v >> 32))); }

// Chan's merge of two (mean, M2) pairs of `count` values each.
DEV float2 merge(float2 a, float2 b, float count) {
  const float d = a.x - b.x;
  return make_float2(0.5f * (a.x + b.x), fmaf(d * d, 0.5f * count, a.y + b.y));
}
// Merges the pairs of all 128 threads, each of `count` values.
DEV float2 merge_block(float2 a, float count, float2* scratch) {
#pragma unroll
  for (int o = 1; o < 32; o *= 2)
    a = merge(a, make_float2(__shfl_xor_sync(0xffffffffu, a.x, o), __shfl_xor_sync(0xffffffffu, a.y, o)), count * o);
  if ((threadIdx.x & 31) == 0) scratch[threadIdx.x >> 5] = a;
  __syncthreads();
  return merge(merge(scratch[0], scratch[1], 32.f * count), merge(scratch[2], scratch[3], 32.f * count), 64.f * count);
}

// A thread's sums about a pivot of its own.
struct Sums {
  float pivot = 0.f, s0 = 0.f, s1 = 0.f, q0 = 0.f, q1 = 0.f;
  DEV void add(float4 v) {
    const float d0 = v.x - pivot, d1 = v.y - pivot, d2 = v.z - pivot, d3 = v.w - pivot;
    s0 += d0 + d1;
    s1 += d2 + d3;
    q0 = fmaf(d0, d0, fmaf(d1, d1, q0));
    q1 = fmaf(d2, d2, fmaf(d3, d3, q1));
  }
  // (mean - origin, M2); the origin is the item's first value.
  DEV float2 finish(float origin) const {
    const float sum = s0 + s1, shift = sum * (1.f / (4 * VECS));
    return make_float2((pivot - origin) + shift, fmaxf(fmaf(-sum, shift, q0 + q1), 0.f));
  }
};

DEV void store_normalized(float4* dst, float4 v, float4 w, float4 b, float origin, float rstd, float offset) {
  v.x = fmaf(fmaf(v.x - origin, rstd, offset), w.x, b.x);
  v.y = fmaf(fmaf(v.y - origin, rstd, offset), w.y, b.y);
  v.z = fmaf(fmaf(v.z - origin, rstd, offset), w.z, b.z);
  v.w = fmaf(fmaf(v.w - origin, rstd, offset), w.w, b.w);
  if (STREAM_STORES) __stcs(dst, v);
  else *dst = v;
}

// ---- Single pass.
__global__ void __launch_bounds__(THREADS, 2)
resident_kernel(const float* __restrict__ x, const float* __restrict__ weight, const float* __restrict__ bias,
                float* __restrict__ y, u64* exchange, float eps) {
  extern __shared__ __align__(128) uint8_t smem[];
  const int tid = threadIdx.x;
  const uint32_t slot = (uint32_t)__cvta_generic_to_shared(smem) + tid * 16;
  const float4* held = reinterpret_cast<const float4*>(smem) + tid;
  float2* scratch = reinterpret_cast<float2*>(smem + OFF_PART);
  const int mine = blockIdx.x * (SLICE / 4) + tid;
  const float4* x4 = reinterpret_cast<const float4*>(x);
  const float4* b4 = reinterpret_cast<const float4*>(bias) + mine;

  if (tid < ITEMS) publish(exchange + tid * BLOCKS + blockIdx.x, UNSET);
#pragma unroll
  for (int k = 0; k < VECS; k++) {
    copy16(slot + k * THREADS * 16, x4 + mine + k * THREADS);
    if (k % PER_GROUP == PER_GROUP - 1 && k != VECS - 1) commit();
  }
#pragma unroll
  for (int k = 0; k < VECS / 2; k++) copy16(slot + OFF_BIAS + k * THREADS * 16, b4 + (VECS / 2 + k) * THREADS);
  commit();
  cooperative_groups::this_grid().sync();

  float origin = __ldg(x);
  float4 w[VECS], b[VECS / 2];
#pragma unroll
  for (int k = 0; k < VECS; k++) w[k] = __ldcs(reinterpret_cast<const float4*>(weight) + mine + k * THREADS);
#pragma unroll
  for (int k = 0; k < VECS / 2; k++) b[k] = __ldcs(b4 + k * THREADS);

#pragma unroll 1
  for (int item = 0; item < ITEMS; item++) {
    const bool more = item + 1 < ITEMS;
    const int next = more ? item + 1 : item;
    Sums sums;
#pragma unroll 1
    for (int g = 0; g < 4; g++) {
      if (g == PREFETCH_AT && more) prefetch_tail(x + (next * ITEM + blockIdx.x * SLICE));
      wait_quarter(g);
      const float4* src = held + g * PER_GROUP * THREADS;
#pragma unroll
      for (int i = 0; i < PER_GROUP; i++) {
        const float4 v = src[i * THREADS];
        if (i == 0 && g == 0) sums.pivot = v.x;
        sums.add(v);
      }
    }
    float2 stat = merge_block(sums.finish(origin), 4.f * VECS, scratch);
    u64* row = exchange + item * BLOCKS;
    if (tid == 0) publish(row + blockIdx.x, pack(stat));
    __syncwarp();
    if (PREFETCH_AT == 4 && more) prefetch_tail(x + (next * ITEM + blockIdx.x * SLICE));
    const float next_origin = __ldg(x + next * ITEM);

    u64 v0 = UNSET, v1 = UNSET;
    do {
      if (v0 == UNSET) v0 = peek(row + tid);
      if (v1 == UNSET) v1 = peek(row + tid + THREADS);
    } while (__any_sync(0xffffffffu, v0 == UNSET || v1 == UNSET));
    stat = merge_block(merge(unpack(v0), unpack(v1), SLICE), 2.f * SLICE, scratch + WARPS);
    const float rstd = rsqrtf(fmaf(stat.y, 1.f / ITEM, eps)), offset = -stat.x * rstd;

    // Normalize four vectors at a time, and refill their slots at once.
    float4* dst = reinterpret_cast<float4*>(y) + (item * (ITEM / 4) + mine);
    const float4* src = x4 + (next * (ITEM / 4) + mine);
#pragma unroll
    for (int k0 = 0; k0 < VECS; k0 += 4) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int k = k0 + i;
        float4 c;
        if (k < VECS / 2) c = b[k % (VECS / 2)];
        else c = held[OFF_BIAS / 16 + (k - VECS / 2) * THREADS];
        store_normalized(dst + k * THREADS, held[k * THREADS], w[k], c, origin, rstd, offset);
      }
      if (more) {
#pragma unroll
        for (int i = 0; i < 4; i++) copy16(slot + (k0 + i) * THREADS * 16, src + (k0 + i) * THREADS);
      }
      if ((k0 + 4) % PER_GROUP == 0) commit();
    }
    origin = next_origin;
  }
}

// ---- Two passes: statistics of each slice, their merge for each item, and the normalization.
__global__ void __launch_bounds__(THREADS) slice_kernel(const float* __restrict__ x, u64* __restrict__ exchange) {
  __shared__ float2 scratch[WARPS];
  const float4* src = reinterpret_cast<const float4*>(x) + (blockIdx.x * (SLICE / 4) + threadIdx.x);
  const float origin = __ldg(x + (blockIdx.x / BLOCKS) * ITEM);
  Sums sums;
#pragma unroll 1
  for (int g = 0; g < 4; g++) {
    float4 v[PER_GROUP];
#pragma unroll
    for (int i = 0; i < PER_GROUP; i++) v[i] = __ldg(src + (g * PER_GROUP + i) * THREADS);
    if (g == 0) sums.pivot = v[0].x;
#pragma unroll
    for (int i = 0; i < PER_GROUP; i++) sums.add(v[i]);
  }
  const float2 stat = merge_block(sums.finish(origin), 4.f * VECS, scratch);
  if (threadIdx.x == 0) exchange[blockIdx.x] = pack(stat);
}

__global__ void __launch_bounds__(THREADS)
item_kernel(const float* __restrict__ x, const u64* __restrict__ exchange, float4* __restrict__ totals, float eps) {
  __shared__ float2 scratch[WARPS];
  const u64* row = exchange + blockIdx.x * BLOCKS + threadIdx.x;
  const float2 stat = merge_block(merge(unpack(row[0]), unpack(row[THREADS]), SLICE), 2.f * SLICE, scratch);
  const float rstd = rsqrtf(fmaf(stat.y, 1.f / ITEM, eps));
  if (threadIdx.x == 0) totals[blockIdx.x] = make_float4(x[blockIdx.x * ITEM], rstd, -stat.x * rstd, 0.f);
}

__global__ void __launch_bounds__(256)
apply_kernel(const float4* __restrict__ x, const float4* __restrict__ weight, const float4* __restrict__ bias,
             const float4* __restrict__ totals, float4* __restrict__ y) {
  const int p = blockIdx.x * 256 + threadIdx.x;
  const float4 w = __ldcs(weight + p), b = __ldcs(bias + p);
#pragma unroll 1
  for (int first = ITEMS - 4; first >= 0; first -= 4) {
    float4 v[4];
#pragma unroll
    for (int i = 0; i < 4; i++) v[i] = __ldcs(x + (first + i) * (ITEM / 4) + p);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float4 t = __ldg(totals + first + i);
      store_normalized(y + (first + i) * (ITEM / 4) + p, v[i], w, b, t.x, t.y, t.z);
    }
  }
}

static bool fits_on_chip() {
  int device = 0, sms = 0, cooperative = 0, per_sm = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
  cudaDeviceGetAttribute(&cooperative, cudaDevAttrCooperativeLaunch, device);
  cudaFuncSetAttribute(resident_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, resident_kernel, THREADS, SMEM_BYTES);
  return cooperative && sms * per_sm >= BLOCKS;
}

extern "C" void layernorm(const float* x, const float* weight, const float* bias, float* y, void* exchange,
                          float eps, cudaStream_t stream) {
  static const bool resident = fits_on_chip();
  if (resident) {
    void* args[] = {&x, &weight, &bias, &y, &exchange, &eps};
    cudaLaunchCooperativeKernel((const void*)resident_kernel, dim3(BLOCKS), dim3(THREADS), args, SMEM_BYTES, stream);
  } else {
    u64* slices = (u64*)exchange;
    float4* totals = (float4*)(slices + ITEMS * BLOCKS);
    slice_kernel<<<ITEMS * BLOCKS, THREADS, 0, stream>>>(x, slices);
    item_kernel<<<ITEMS, THREADS, 0, stream>>>(x, slices, totals, eps);
    apply_kernel<<<ITEM / 4 / 256, 256, 0, stream>>>((const float4*)x, (const float4*)weight, (const float4*)bias,
                                                     totals, (float4*)y);
  }
}
