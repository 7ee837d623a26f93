// Single-pass LayerNorm without start-up barriers. 128 resident blocks of 8 warps; a warp owns 8 pieces of 2 KB
// of every item, interleaved so that the grid sweeps memory in dense 2 MB windows.
// The weight and half of the bias stay in registers, the rest of the bias in 64 KB of shared memory.
// Each warp streams x through its own ring of 10 pieces, so the next item is on its way during the exchange.
// Statistics meet in two alternating rows of phase-tagged words, which stay hot in L2 and need no reset.
// POLICY: 0 evict-first loads and stores, 1 default both, 2 evict-first loads only, 3 evict-first stores only.
// arch: sm_90a
// tune: POLICY = 0, 1, 2, 3
// tune: PREFETCH_PIECES = 2, 0, 4, 6
// tune: INTERLEAVE = 1, 0
#include <cuda_runtime.h>
#include <cstdint>

#define DEV __device__ __forceinline__
using u64 = unsigned long long;

constexpr int THREADS = 256, WARPS = THREADS / 32;
constexpr int ITEMS = 16, BLOCKS = 128, SLICE = 32768, ITEM = BLOCKS * SLICE;
constexpr int PIECE = 512, PIECE_BYTES = 4 * PIECE, PIECES = 8, SLOTS = 10;
constexpr int REG_PIECES = 4;  // pieces of the bias that stay in registers
constexpr int PIECE_STRIDE = INTERLEAVE ? BLOCKS * WARPS * PIECE : WARPS * PIECE;  // in floats
constexpr int BLOCK_STRIDE = INTERLEAVE ? WARPS * PIECE : SLICE;
constexpr int WARP_BYTES = (SLOTS + PIECES - REG_PIECES) * PIECE_BYTES;  // the ring, then the bias
constexpr int OFF_BAR = WARPS * WARP_BYTES, OFF_PART = OFF_BAR + WARPS * 128;
constexpr int SMEM_BYTES = OFF_PART + 8 * (WARPS + 1);
constexpr u64 EVICT_FIRST = 0x12F0000000000000ull, EVICT_NORMAL = 0x1000000000000000ull;
constexpr u64 X_POLICY = (POLICY == 0 || POLICY == 2) ? EVICT_FIRST : EVICT_NORMAL;
constexpr bool STREAM_STORES = POLICY == 0 || POLICY == 3;
constexpr unsigned FULL = 0xffffffffu;

// ---------------------------------------------------------------- the rings
DEV void bar_wait(uint32_t bar, uint32_t parity) {
  asm volatile("{\n.reg .pred p;\nWAIT_LOOP:\n"
               "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
               "@p bra WAIT_DONE;\nbra WAIT_LOOP;\nWAIT_DONE:\n}" ::"r"(bar), "r"(parity) : "memory");
}
DEV void bar_expect(uint32_t bar, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
DEV void copy_piece(uint32_t dst, const float* src, uint32_t bar, u64 policy) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;" ::"r"(dst), "l"(src), "r"(PIECE_BYTES), "r"(bar), "l"(policy) : "memory");
}
// Piece n of a warp is piece n % 8 of item n / 8.
DEV uint32_t piece_offset(uint32_t n) { return (n / PIECES) * ITEM + (n % PIECES) * PIECE_STRIDE; }

DEV void fill_slot(uint32_t ring, uint32_t bars, uint32_t slot, const float* src) {
  bar_expect(bars + 8 * slot, PIECE_BYTES);
  copy_piece(ring + slot * PIECE_BYTES, src, bars + 8 * slot, X_POLICY);
}
DEV float4 lds128(uint32_t addr) {
  float4 v;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "r"(addr) : "memory");
  return v;
}
DEV float4 load_once(const float* p) {
  float4 v;
  asm volatile("ld.global.cs.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "l"(p) : "memory");
  return v;
}

// ---------------------------------------------------------------- statistics
// Chan's merge of two (mean, M2) pairs of `count` values each.
DEV float2 merge(float2 a, float2 b, float count) {
  const float d = a.x - b.x;
  return make_float2(0.5f * (a.x + b.x), fmaf(d * d, 0.5f * count, a.y + b.y));
}
template <int LANES>
DEV float2 merge_lanes(float2 a, float count) {
#pragma unroll
  for (int o = 1; o < LANES; o *= 2)
    a = merge(a, make_float2(__shfl_xor_sync(FULL, a.x, o), __shfl_xor_sync(FULL, a.y, o)), count * o);
  return a;
}
DEV void peek2(u64& a, u64& b, const u64* p) {
  asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];" : "=l"(a), "=l"(b) : "l"(p) : "memory");
}
// A word has M2 in its low half, with the phase tag in the last two bits, and the mean in its high half.
DEV float2 unpack(u64 v) {
  return make_float2(__uint_as_float((uint32_t)(v >> 32)), __uint_as_float((uint32_t)v & ~3u));
}
// One warp publishes the block's statistics and merges those of all blocks.
// A row's tag counts 0, 1, 2, 3 twice in a launch, so every launch finds the tag 3 and waits for 0.
// A block overwrites a row only after all have published in the other, and so have finished with this one.
DEV float2 exchange_stats(float2 stat, u64* exchange, uint32_t item, int lane) {
  u64* row = exchange + (item & 1) * BLOCKS;
  const uint32_t tag = (item >> 1) & 3;
  if (lane == 0) {
    const u64 word = ((u64)__float_as_uint(stat.x) << 32) | (__float_as_uint(stat.y) & ~3u) | tag;
    asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(row + blockIdx.x), "l"(word) : "memory");
  }
  __syncwarp();
  u64 v0 = 0, v1 = 0, v2 = 0, v3 = 0;
  bool need_low = true, need_high = true;
  do {
    if (need_low) peek2(v0, v1, row + 2 * lane);
    if (need_high) peek2(v2, v3, row + 2 * lane + 64);
    need_low = ((((uint32_t)v0 ^ tag) | ((uint32_t)v1 ^ tag)) & 3) != 0;
    need_high = ((((uint32_t)v2 ^ tag) | ((uint32_t)v3 ^ tag)) & 3) != 0;
  } while (__any_sync(FULL, need_low || need_high));
  stat = merge(merge(unpack(v0), unpack(v1), SLICE), merge(unpack(v2), unpack(v3), SLICE), 2.f * SLICE);
  return merge_lanes<32>(stat, 4.f * SLICE);
}

__global__ void __launch_bounds__(THREADS, 1)
layernorm_kernel(const float* __restrict__ x, const float* __restrict__ weight, const float* __restrict__ bias,
                 float* __restrict__ y, u64* exchange, float eps) {
  extern __shared__ __align__(128) uint8_t smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const int lane = threadIdx.x & 31;
  const int warp = __shfl_sync(FULL, threadIdx.x >> 5, 0);
  const uint32_t ring = base + warp * WARP_BYTES, bars = base + OFF_BAR + warp * 128;
  const uint32_t own = blockIdx.x * BLOCK_STRIDE + warp * PIECE;
  float2* partial = reinterpret_cast<float2*>(smem + OFF_PART);

  // The first item and all the weights are requested at once, with no barrier before them.
  if (lane == 0) {
#pragma unroll
    for (int i = 0; i <= SLOTS; i++)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(bars + 8 * i) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#pragma unroll 1
    for (uint32_t n = 0; n < PIECES; n++) fill_slot(ring, bars, n, x + (own + n * PIECE_STRIDE));
    bar_expect(bars + 8 * SLOTS, (PIECES - REG_PIECES) * PIECE_BYTES);
#pragma unroll 1
    for (uint32_t p = REG_PIECES; p < PIECES; p++)
      copy_piece(ring + (SLOTS + p - REG_PIECES) * PIECE_BYTES, bias + (own + p * PIECE_STRIDE), bars + 8 * SLOTS,
                 EVICT_FIRST);
    if (blockIdx.x == 0) asm volatile("prefetch.global.L2 [%0];" ::"l"(exchange + 32 * warp) : "memory");
  }
  __syncwarp();

  float origin = __ldg(x);  // all means are relative to the item's first value
  float4 w[4 * PIECES], b[4 * REG_PIECES];
  {
    const float* my_weight = weight + (own + 4 * lane);
    const float* my_bias = bias + (own + 4 * lane);
#pragma unroll
    for (int k = 0; k < 4 * PIECES; k++) w[k] = load_once(my_weight + (k >> 2) * PIECE_STRIDE + (k & 3) * 128);
#pragma unroll
    for (int k = 0; k < 4 * REG_PIECES; k++) b[k] = load_once(my_bias + (k >> 2) * PIECE_STRIDE + (k & 3) * 128);
  }
  if (lane == 0) {
#pragma unroll
    for (uint32_t n = PIECES; n < SLOTS; n++) fill_slot(ring, bars, n, x + (own + piece_offset(n)));
  }
  __syncwarp();

  const uint32_t mine = ring + 16 * lane;
#pragma unroll 1
  for (uint32_t item = 0; item < ITEMS; item++) {
    // Statistics about a pivot of the thread's own.
    float pivot = 0.f, s0 = 0.f, s1 = 0.f, q0 = 0.f, q1 = 0.f;
#pragma unroll 1
    for (uint32_t p = 0; p < PIECES; p++) {
      const uint32_t n = PIECES * item + p, slot = n % SLOTS;
      bar_wait(bars + 8 * slot, (n / SLOTS) & 1);
      float4 v[4];
#pragma unroll
      for (int i = 0; i < 4; i++) v[i] = lds128(mine + slot * PIECE_BYTES + 512 * i);
      if (p == 0) pivot = v[0].x;
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const float d0 = v[i].x - pivot, d1 = v[i].y - pivot, d2 = v[i].z - pivot, d3 = v[i].w - pivot;
        s0 += d0 + d1;
        s1 += d2 + d3;
        q0 = fmaf(d0, d0, fmaf(d1, d1, q0));
        q1 = fmaf(d2, d2, fmaf(d3, d3, q1));
      }
    }
    // Keep DRAM busy through the exchange with the pieces that have no slot yet.
    if (PREFETCH_PIECES > 0 && lane == 0 && item + 1 < ITEMS) {
#pragma unroll 1
      for (int p = SLOTS - PIECES; p < SLOTS - PIECES + PREFETCH_PIECES; p++)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                     ::"l"(x + (own + (item + 1) * ITEM + p * PIECE_STRIDE)), "r"(PIECE_BYTES) : "memory");
    }
    __syncwarp();

    constexpr float COUNT = 16.f * PIECES;
    const float sum = s0 + s1, shift = sum * (1.f / COUNT);
    float2 stat = make_float2((pivot - origin) + shift, fmaxf(fmaf(-sum, shift, q0 + q1), 0.f));
    stat = merge_lanes<32>(stat, COUNT);
    if (lane == 0) partial[warp] = stat;
    __syncthreads();
    if (warp == 0) {
      stat = merge_lanes<WARPS>(partial[lane & (WARPS - 1)], 32.f * COUNT);
      stat = exchange_stats(stat, exchange, item, lane);
      const float r = rsqrtf(fmaf(stat.y, 1.f / ITEM, eps));
      if (lane == 0) partial[WARPS] = make_float2(-stat.x * r, r);
    }
    if (item == 0) bar_wait(bars + 8 * SLOTS, 0);
    __syncthreads();

    // Normalize a piece into registers, refill its slot, and only then store it.
    const float2 total = partial[WARPS];
    const float offset = total.x, rstd = total.y;
    const float next_origin = __ldg(x + min(item + 1, (uint32_t)ITEMS - 1) * ITEM);
    const uint32_t at = own + item * ITEM;
    float4* dst = reinterpret_cast<float4*>(y + at) + lane;
    uint32_t slot = (PIECES * item) % SLOTS;
#pragma unroll
    for (int p = 0; p < PIECES; p++) {
      float4 v[4];
#pragma unroll
      for (int i = 0; i < 4; i++) v[i] = lds128(mine + slot * PIECE_BYTES + 512 * i);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int k = 4 * p + i;
        float4 c;
        if (p < REG_PIECES) c = b[k % (4 * REG_PIECES)];
        else c = lds128(mine + (SLOTS + p - REG_PIECES) * PIECE_BYTES + 512 * i);
        v[i].x = fmaf(fmaf(v[i].x - origin, rstd, offset), w[k].x, c.x);
        v[i].y = fmaf(fmaf(v[i].y - origin, rstd, offset), w[k].y, c.y);
        v[i].z = fmaf(fmaf(v[i].z - origin, rstd, offset), w[k].z, c.z);
        v[i].w = fmaf(fmaf(v[i].w - origin, rstd, offset), w[k].w, c.w);
      }
      __syncwarp();
      if (lane == 0 && item + (p + SLOTS) / PIECES < ITEMS)
        fill_slot(ring, bars, slot, x + (at + piece_offset(p + SLOTS)));
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; i++) {
        if (STREAM_STORES) __stcs(dst + p * (PIECE_STRIDE / 4) + 32 * i, v[i]);
        else dst[p * (PIECE_STRIDE / 4) + 32 * i] = v[i];
      }
      slot = slot == SLOTS - 1 ? 0 : slot + 1;
    }
    origin = next_origin;
  }
}

extern "C" void layernorm(const float* x, const float* weight, const float* bias, float* y, void* exchange,
                          float eps, cudaStream_t stream) {
  static int sms = 0;
  if (sms == 0) {
    int device = 0;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
    cudaFuncSetAttribute(layernorm_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
  }
  // With an SM for every block, a plain launch makes all of them resident. Otherwise the cooperative one refuses.
  void* args[] = {&x, &weight, &bias, &y, &exchange, &eps};
  if (sms >= BLOCKS)
    cudaLaunchKernel((const void*)layernorm_kernel, dim3(BLOCKS), dim3(THREADS), args, SMEM_BYTES, stream);
  else
    cudaLaunchCooperativeKernel((const void*)layernorm_kernel, dim3(BLOCKS), dim3(THREADS), args, SMEM_BYTES, stream);
}
