// Single-pass LayerNorm as a steady stream. 128 cooperative blocks; block b owns the 16 KB tiles n * 128 + b,
// 8 of them an item. Weight and bias stay in registers as 16-bit fixed point with one scale for 16 values.
// x passes through a ring of 14 bulk-copied tiles. A step normalizes tile n and takes the statistics of
// tile n + LEAD, so the exchange (one spare warp, polled global slots) ends before it is needed.
// arch: sm_90a
// tune: LEAD = 11, 10, 12, 9
// tune: STREAM_STORES = 1, 0
// tune: STREAM_LOADS = 1, 0
#include <cuda_runtime.h>
#include <cooperative_groups.h>
#include <cstdint>

#define DEV __device__ __forceinline__
using u64 = unsigned long long;

constexpr int ITEMS = 16, BLOCKS = 128, SLICE = 32768, ITEM = BLOCKS * SLICE;
constexpr int WORKERS = 256, WARPS = WORKERS / 32, THREADS = WORKERS + 128;
constexpr int SLOTS = 14, TILE_BYTES = 16384, TILE_VECS = TILE_BYTES / 16, TILES = 8 * ITEMS;
constexpr int FULL = SLOTS * TILE_BYTES, EMPTY = FULL + 8 * SLOTS;
constexpr int PARTIAL_READY = EMPTY + 8 * SLOTS, TOTAL_READY = PARTIAL_READY + 8 * ITEMS;  // each is used once
constexpr int OFF_PARTIAL = FULL + 512, OFF_TOTAL = OFF_PARTIAL + 16 * ITEMS * WARPS;
constexpr int SMEM_BYTES = OFF_TOTAL + 16 * ITEMS;
static_assert(SMEM_BYTES <= 232448, "shared memory");
constexpr u64 UNSET = ~0ull, LOAD_POLICY = STREAM_LOADS ? 0x12F0000000000000ull : 0x1000000000000000ull;
constexpr float COUNT = SLICE / WORKERS;  // values of an item in one thread

DEV void bar_init(uint32_t bar, uint32_t count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}
DEV void bar_arrive(uint32_t bar) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(bar) : "memory"); }
DEV void bar_wait(uint32_t bar, uint32_t parity) {
  asm volatile("{\n.reg .pred p;\nWAIT_LOOP:\n"
               "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
               "@p bra WAIT_DONE;\nbra WAIT_LOOP;\nWAIT_DONE:\n}" ::"r"(bar), "r"(parity) : "memory");
}
DEV void load_tile(const float* x, uint32_t base, uint32_t n, uint32_t slot) {
  const uint32_t bar = base + FULL + 8 * slot;
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(TILE_BYTES) : "memory");
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;"
               ::"r"(base + slot * TILE_BYTES), "l"(x + (n * BLOCKS + blockIdx.x) * (TILE_BYTES / 4)),
                 "r"(TILE_BYTES), "r"(bar), "l"(LOAD_POLICY) : "memory");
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

// The leading end of the stream: sums about a pivot of the thread's own.
struct Statistics {
  float pivot = 0.f, s0 = 0.f, s1 = 0.f, q0 = 0.f, q1 = 0.f;
  uint32_t slot = 0, parity = 0, item = 0;

  // Takes the next tile, which is tile j of its item.
  DEV void take(uint8_t* smem, uint32_t base, int j) {
    const int tid = threadIdx.x;
    bar_wait(base + FULL + 8 * slot, parity);
    const float4* src = reinterpret_cast<const float4*>(smem) + slot * TILE_VECS + tid;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float4 v = src[i * WORKERS];
      if (i == 0 && j == 0) {
        pivot = v.x;
        s0 = s1 = q0 = q1 = 0.f;
      }
      const float d0 = v.x - pivot, d1 = v.y - pivot, d2 = v.z - pivot, d3 = v.w - pivot;
      s0 += d0 + d1;
      s1 += d2 + d3;
      q0 = fmaf(d0, d0, fmaf(d1, d1, q0));
      q1 = fmaf(d2, d2, fmaf(d3, d3, q1));
    }
    if (++slot == SLOTS) {
      slot = 0;
      parity ^= 1;
    }
    if (j == 7) {  // hand over (the warp's pivot, the mean relative to it, M2)
      const float sum = s0 + s1, shift = sum * (1.f / COUNT), common = __shfl_sync(0xffffffffu, pivot, 0);
      float2 stat = make_float2((pivot - common) + shift, fmaxf(fmaf(-sum, shift, q0 + q1), 0.f));
      stat = merge_lanes<32>(stat, COUNT);
      if ((tid & 31) == 0) {
        reinterpret_cast<float4*>(smem + OFF_PARTIAL)[item * WARPS + (tid >> 5)] =
            make_float4(common, stat.x, stat.y, 0.f);
        bar_arrive(base + PARTIAL_READY + 8 * item);
      }
      __syncwarp();
      item++;
    }
  }
};

// `magic` holds 0x4B000000. It arrives with each item's statistics, which keeps the decoding inside the loop.
DEV float decode(uint32_t pair, bool high, uint32_t magic, float scale) {
  return (__uint_as_float(__byte_perm(pair, magic, high ? 0x7632 : 0x7610)) - 8421376.f) * scale;
}
// total = (origin, rstd, offset, magic); scale = (of the weight, of the bias).
DEV float normalize(float v, const float4& total, uint32_t w, uint32_t b, bool high, const float2& scale) {
  const uint32_t magic = __float_as_uint(total.w);
  return fmaf(fmaf(v - total.x, total.y, total.z), decode(w, high, magic, scale.x), decode(b, high, magic, scale.y));
}

DEV void work(const uint4* __restrict__ codes, const float2* __restrict__ scales, float* __restrict__ y,
              uint8_t* smem, uint32_t base) {
  const int tid = threadIdx.x;
  uint4 code[8][4];  // for each tile: 16 weights, then 16 biases
  float2 scale[8];
#pragma unroll
  for (int j = 0; j < 8; j++) {
#pragma unroll
    for (int i = 0; i < 4; i++) code[j][i] = __ldcs(codes + (blockIdx.x * 32 * WORKERS + tid) + (4 * j + i) * WORKERS);
    scale[j] = __ldcs(scales + (blockIdx.x * 8 * WORKERS + tid) + j * WORKERS);
  }

  Statistics statistics;
#pragma unroll
  for (int m = 0; m < LEAD; m++) statistics.take(smem, base, m & 7);

  float4* dst = reinterpret_cast<float4*>(y) + (blockIdx.x * TILE_VECS + tid);
  uint32_t slot = 0;
#pragma unroll 1
  for (int item = 0; item < ITEMS; item++) {
    bar_wait(base + TOTAL_READY + 8 * item, 0);
    const float4 total = reinterpret_cast<const float4*>(smem + OFF_TOTAL)[item];
#pragma unroll
    for (int j = 0; j < 8; j++) {
      const float4* src = reinterpret_cast<const float4*>(smem) + slot * TILE_VECS + tid;
      float4 v[4];
#pragma unroll
      for (int i = 0; i < 4; i++) v[i] = src[i * WORKERS];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const uint4 w = code[j][i >> 1], b = code[j][2 + (i >> 1)];
        const uint32_t w0 = (i & 1) ? w.z : w.x, w1 = (i & 1) ? w.w : w.y;
        const uint32_t b0 = (i & 1) ? b.z : b.x, b1 = (i & 1) ? b.w : b.y;
        float4 r;
        r.x = normalize(v[i].x, total, w0, b0, false, scale[j]);
        r.y = normalize(v[i].y, total, w0, b0, true, scale[j]);
        r.z = normalize(v[i].z, total, w1, b1, false, scale[j]);
        r.w = normalize(v[i].w, total, w1, b1, true, scale[j]);
        if (STREAM_STORES) __stcs(dst + i * WORKERS, r);
        else dst[i * WORKERS] = r;
      }
      __syncwarp();
      if ((tid & 31) == 0) bar_arrive(base + EMPTY + 8 * slot);
      if (++slot == SLOTS) slot = 0;
      dst += BLOCKS * TILE_VECS;
      if (8 * item + j + LEAD < TILES) statistics.take(smem, base, (j + LEAD) & 7);
    }
  }
}

// One warp merges the block's partials, publishes them, and gathers those of all blocks.
DEV void exchange_statistics(const float* __restrict__ x, u64* exchange, float eps, uint8_t* smem, uint32_t base) {
  const int lane = threadIdx.x & 31;
  const float origins = __ldg(x + (lane & (ITEMS - 1)) * ITEM);  // means are relative to an item's first value
#pragma unroll 1
  for (int item = 0; item < ITEMS; item++) {
    const float origin = __shfl_sync(0xffffffffu, origins, item);
    bar_wait(base + PARTIAL_READY + 8 * item, 0);
    const float4 p = reinterpret_cast<const float4*>(smem + OFF_PARTIAL)[item * WARPS + (lane & (WARPS - 1))];
    float2 stat = merge_lanes<WARPS>(make_float2((p.x - origin) + p.y, p.z), 32.f * COUNT);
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
    if (lane == 0) {
      const float rstd = rsqrtf(fmaf(stat.y, 1.f / ITEM, eps));
      reinterpret_cast<float4*>(smem + OFF_TOTAL)[item] = make_float4(origin, rstd, -stat.x * rstd, 8388608.f);
      bar_arrive(base + TOTAL_READY + 8 * item);
    }
    __syncwarp();
  }
}

__global__ void __launch_bounds__(THREADS, 1)
layernorm_kernel(const float* __restrict__ x, const uint4* __restrict__ codes, const float2* __restrict__ scales,
                 float* __restrict__ y, u64* exchange, float eps) {
  extern __shared__ __align__(128) uint8_t smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const int tid = threadIdx.x;
  const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);

  if (tid == WORKERS) {
    for (int i = 0; i < SLOTS; i++) bar_init(base + FULL + 8 * i, 1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    for (int n = 0; n < 8; n++) load_tile(x, base, n, n);
  }
  if (tid < ITEMS) {
    publish(exchange + tid * BLOCKS + blockIdx.x, UNSET);
    if (tid < SLOTS) bar_init(base + EMPTY + 8 * tid, WARPS);
    bar_init(base + PARTIAL_READY + 8 * tid, WARPS);
    bar_init(base + TOTAL_READY + 8 * tid, 1);
  }
  cooperative_groups::this_grid().sync();

  if (warp < WARPS) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    work(codes, scales, y, smem, base);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == WARPS + 1) {
      exchange_statistics(x, exchange, eps, smem, base);
    } else if (tid == WORKERS) {
      uint32_t slot = 8, parity = 1;
#pragma unroll 1
      for (uint32_t n = 8; n < TILES; n++) {
        if (n >= SLOTS) bar_wait(base + EMPTY + 8 * slot, parity);
        load_tile(x, base, n, slot);
        if (++slot == SLOTS) {
          slot = 0;
          parity ^= 1;
        }
      }
    }
  }
}

extern "C" void layernorm(const float* x, const void* codes, const float* scales, float* y, void* exchange,
                          float eps, cudaStream_t stream) {
  static bool ready = false;
  if (!ready) {
    cudaFuncSetAttribute(layernorm_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
    ready = true;
  }
  void* args[] = {&x, &codes, &scales, &y, &exchange, &eps};
  cudaLaunchCooperativeKernel((const void*)layernorm_kernel, dim3(BLOCKS), dim3(THREADS), args, SMEM_BYTES, stream);
}
