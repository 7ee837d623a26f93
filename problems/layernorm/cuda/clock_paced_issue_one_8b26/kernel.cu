// Single-pass LayerNorm that sweeps memory in address order at a pace set by the global timer. 128 resident blocks
// with 8 streaming warps; in each step the 1024 warps take adjacent tiles of 2 KB, so an item is 8 contiguous windows.
// Warp g refills and stores at g / 1024 of the step's period, so the read and write fronts ascend smoothly.
// An item starts on schedule, or OFFSET_NS after the last block has posted its statistics if that is later.
// Every warp streams x through a private ring of 14 bulk copies. Weight and bias stay in 128 registers as pairs of
// 16-bit fixed-point values (a midpoint and a step for each thread); weights that pack badly are read as FP32.
// Statistics run LEAD tiles ahead of the output, and a separate warp exchanges them through polled global slots.
// Calls alternate between two sets of slots, and each call clears the other set. No result depends on the timer.
// STORE_MODE: 0 default, 1 .cs.
// arch: sm_90a
// tune: PERIOD_NS = 1440, 1400, 1480, 1520
// tune: OFFSET_NS = 3000, 1500, 4000
// tune: LEAD = 12, 11
// tune: STORE_MODE = 1, 0
#include <cuda_runtime.h>
#include <cstdint>

#define DEV __device__ __forceinline__
using u64 = unsigned long long;

constexpr int ITEMS = 16, BLOCKS = 128, WARPS = 8, THREADS = 384, SLICE = 32768, ITEM = BLOCKS * SLICE;
constexpr int TILE_BYTES = 2048, TILE_VECS = TILE_BYTES / 16, PER_TILE = TILE_VECS / 32;
constexpr int STEPS = 8, SLOTS = 14, TILES = ITEMS * STEPS;
constexpr int WINDOW = BLOCKS * WARPS * TILE_VECS;  // float4 that the grid covers in a step
constexpr int VECS = STEPS * PER_TILE;              // float4 of an item that a thread owns
constexpr int SET_WORDS = ITEMS * BLOCKS * 4;       // one 32-byte sector for each item and block
constexpr int REFILL_STEPS = TILES - SLOTS;         // later steps only write, and take half the period
constexpr int PACED_STEPS = TILES - 6;
constexpr int MAX_WAIT_NS = 5000, MAX_SPINS = 512;
// A warp's shared memory is its ring and a barrier for each slot.
constexpr int OFF_BAR = SLOTS * TILE_BYTES, WARP_BYTES = OFF_BAR + 128;
// One buffer of each kind is enough: a warp publishes item i + 1 only after it has read the result of item i.
constexpr int OFF_PART = WARPS * WARP_BYTES, OFF_RESULT = OFF_PART + 64;
constexpr int PART_BAR = OFF_RESULT + 16, RESULT_BAR = PART_BAR + 8, SMEM_BYTES = RESULT_BAR + 8;
constexpr u64 UNSET = ~0ull, EVICT_FIRST = 0x12F0000000000000ull;
static_assert(SMEM_BYTES <= 232448 && LEAD >= STEPS && LEAD < SLOTS, "layout");

DEV void bar_init(uint32_t bar, uint32_t count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}
DEV void bar_wait(uint32_t bar, uint32_t parity) {
  asm volatile("{\n.reg .pred p;\nWAIT_LOOP:\n"
               "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
               "@p bra WAIT_DONE;\nbra WAIT_LOOP;\nWAIT_DONE:\n}" ::"r"(bar), "r"(parity) : "memory");
}
DEV void bar_arrive(uint32_t bar) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(bar) : "memory"); }
// Requests tile n of the warp whose first tile is at `x`.
DEV void load_tile(const float4* x, uint32_t ring, uint32_t n, uint32_t slot) {
  const uint32_t bar = ring + OFF_BAR + 8 * slot;
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(TILE_BYTES) : "memory");
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;"
               ::"r"(ring + slot * TILE_BYTES), "l"(x + n * WINDOW), "r"(TILE_BYTES), "r"(bar), "l"(EVICT_FIRST)
               : "memory");
}
DEV float4 lds128(uint32_t addr) {
  float4 v;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "r"(addr) : "memory");
  return v;
}
DEV void store(float4* dst, float4 v) {
  if (STORE_MODE == 1) __stcs(dst, v);
  else *dst = v;
}
DEV u64 peek(const u64* p) {
  u64 v;
  asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(v) : "l"(p) : "memory");
  return v;
}
DEV void post(u64* p, u64 v) { asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(p), "l"(v) : "memory"); }
DEV float2 unpack(u64 v) { return make_float2(__uint_as_float((uint32_t)v), __uint_as_float((uint32_t)(v >> 32))); }

DEV uint32_t timer_ns() {
  uint32_t t;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(t)::"memory");
  return t;
}
// Returns at once if the deadline has passed or is more than MAX_WAIT_NS away.
DEV void wait_until(uint32_t deadline) {
#pragma unroll 1
  for (int spin = 0; spin < MAX_SPINS; spin++)
    if (deadline - timer_ns() - 1u >= (uint32_t)MAX_WAIT_NS) break;
}
// The scheduled time of step n, counted from step 0.
DEV uint32_t step_time(uint32_t n) { return (n + (n < REFILL_STEPS ? n : REFILL_STEPS)) * (PERIOD_NS / 2); }

// The first two words of a block's sector: its statistics, and the time at which it posted them.
struct Message {
  u64 stat = UNSET, stamp = UNSET;

  DEV bool missing() const { return stat == UNSET || stamp == UNSET; }
  DEV void poll(const u64* p) {
    if (missing())
      asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];" : "=l"(stat), "=l"(stamp) : "l"(p) : "memory");
  }
  DEV int after(uint32_t t) const { return (int)((uint32_t)stamp - t); }
};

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

// Sums about a pivot of the thread's own.
struct Moments {
  float pivot = 0.f, sum = 0.f, squares = 0.f;

  DEV void add_tile(uint32_t ring, uint32_t n, bool first) {
    const uint32_t slot = n % SLOTS;
    bar_wait(ring + OFF_BAR + 8 * slot, (n / SLOTS) & 1);
    const uint32_t src = ring + slot * TILE_BYTES + 16 * (threadIdx.x & 31);
#pragma unroll
    for (int i = 0; i < PER_TILE; i++) {
      const float4 v = lds128(src + 512 * i);
      if (first && i == 0) {
        pivot = v.x;
        sum = squares = 0.f;
      }
      const float d0 = v.x - pivot, d1 = v.y - pivot, d2 = v.z - pivot, d3 = v.w - pivot;
      sum += (d0 + d1) + (d2 + d3);
      squares += fmaf(d0, d0, d1 * d1) + fmaf(d2, d2, d3 * d3);
    }
  }
};

// Hands the warp's statistics to the exchange warp, without waiting.
DEV void publish(const Moments& m, float origin, uint32_t base, int warp) {
  constexpr float COUNT = 4.f * VECS;
  const float shift = m.sum * (1.f / COUNT);
  float2 stat = make_float2((m.pivot - origin) + shift, fmaxf(fmaf(-m.sum, shift, m.squares), 0.f));
  stat = merge_lanes<32>(stat, COUNT);
  if ((threadIdx.x & 31) == 0) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(base + OFF_PART + 8 * warp), "f"(stat.x), "f"(stat.y)
                 : "memory");
    bar_arrive(base + PART_BAR);
  }
  __syncwarp();
}

// The exchange warp: block statistics out, and the item's scale, offset and start time back.
DEV void run_exchange(uint32_t base, u64* state, float eps) {
  const int lane = threadIdx.x & 31;
  u64* epoch = state + 2 * SET_WORDS + 4 * blockIdx.x;
  const uint32_t set = __shfl_sync(0xffffffffu, (uint32_t)peek(epoch) & 1, 0);
  u64* slots = state + set * SET_WORDS;
#pragma unroll
  for (int i = lane; i < 4 * ITEMS; i += 32)
    post(state + (set ^ 1) * SET_WORDS + ((i >> 2) * BLOCKS + blockIdx.x) * 4 + (i & 3), UNSET);
  if (lane == 0) post(epoch, set ^ 1);
  __syncwarp();

  uint32_t start = 0;  // the same in every block
#pragma unroll 1
  for (uint32_t item = 0; item < ITEMS; item++, slots += 4 * BLOCKS) {
    bar_wait(base + PART_BAR, item & 1);
    float2 stat;
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                 : "=f"(stat.x), "=f"(stat.y) : "r"(base + OFF_PART + 8 * (lane & 7)) : "memory");
    const uint32_t now = __shfl_sync(0xffffffffu, timer_ns(), 0);
    stat = merge_lanes<WARPS>(stat, 128.f * VECS);
    const u64 word = ((u64)(__float_as_uint(stat.y) & 0x7fffffffu) << 32) | __float_as_uint(stat.x);
    if (lane < 4) post(slots + 4 * blockIdx.x + lane, lane == 1 ? (u64)now : word);
    __syncwarp();

    const u64* row = slots + 4 * lane;
    Message m0, m1, m2, m3;
    while (true) {
      m0.poll(row);
      m1.poll(row + 128);
      m2.poll(row + 256);
      m3.poll(row + 384);
      if (!__any_sync(0xffffffffu, m0.missing() || m1.missing() || m2.missing() || m3.missing())) break;
      __nanosleep(100);
    }

    const int latest = max(max(m0.after(now), m1.after(now)), max(m2.after(now), m3.after(now)));
    const uint32_t earliest = now + (uint32_t)__reduce_max_sync(0xffffffffu, latest) + OFFSET_NS;
    if (item == 0 || (item + 1 < ITEMS && (int)(earliest - start) > 0)) start = earliest;

    stat = merge(merge(unpack(m0.stat), unpack(m1.stat), SLICE), merge(unpack(m2.stat), unpack(m3.stat), SLICE),
                 2.f * SLICE);
    stat = merge_lanes<32>(stat, 4.f * SLICE);
    if (lane == 0) {
      // The decoding constant 2^23 travels with the result, so that decoding cannot be hoisted out of the item loop.
      const float rstd = rsqrtf(fmaf(stat.y, 1.f / ITEM, eps));
      asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                   ::"r"(base + OFF_RESULT), "r"(__float_as_uint(rstd)), "r"(__float_as_uint(-stat.x * rstd)),
                     "r"(0x4B000000u), "r"(start) : "memory");
      bar_arrive(base + RESULT_BAR);
    }
    __syncwarp();
    start += step_time((item + 1) * STEPS) - step_time(item * STEPS);
  }
}

// scale = (weight step, weight midpoint, bias step, bias midpoint).
DEV float affine(float t, uint32_t word, uint32_t magic, const float4& scale) {
  constexpr float ZERO = 8388608.f + 32768.f;
  const float w = fmaf(__uint_as_float(__byte_perm(word, magic, 0x7610)) - ZERO, scale.x, scale.y);
  const float b = fmaf(__uint_as_float(__byte_perm(word, magic, 0x7632)) - ZERO, scale.z, scale.w);
  return fmaf(t, w, b);
}

// Zero, available only once the shared loads of the whole warp have returned. The low bit of `magic` is clear,
// which the compiler cannot know.
DEV uint32_t zero_after(const float4 (&v)[PER_TILE], uint32_t magic) {
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < PER_TILE; i++) bits |= __float_as_uint(v[i].w);
  return __ballot_sync(0xffffffffu, bits != 0) & magic & 1u;
}

// PACKED: `weight` holds the packed words and `bias` each thread's scales.
template <bool PACKED>
__global__ void __launch_bounds__(THREADS, 1)
layernorm_kernel(const float4* __restrict__ x, const float4* __restrict__ weight, const float4* __restrict__ bias,
                 float4* __restrict__ y, u64* state, float eps) {
  extern __shared__ __align__(128) uint8_t smem[];
  const int tid = threadIdx.x, lane = tid & 31;
  const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem), ring = base + warp * WARP_BYTES;
  const uint32_t place = blockIdx.x * WARPS + warp;  // the warp's tile in every window
  const uint32_t first = place * TILE_VECS;
  const float4* stream = x + first;

  if (warp < WARPS && lane == 0) {
#pragma unroll
    for (int i = 0; i < SLOTS; i++) bar_init(ring + OFF_BAR + 8 * i, 1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#pragma unroll
    for (int n = 0; n < STEPS; n++) load_tile(stream, ring, n, n);
  } else if (tid == 32 * WARPS) {
    bar_init(base + PART_BAR, WARPS);
    bar_init(base + RESULT_BAR, 1);
  }
  __syncthreads();

  if (warp >= WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    if (warp == WARPS) run_exchange(base, state, eps);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    float origin = __ldg(reinterpret_cast<const float*>(x));  // all means are relative to the item's first value
    uint4 words[VECS];
    float4 scale = make_float4(0.f, 0.f, 0.f, 0.f);
    if constexpr (PACKED) {
      scale = __ldcs(bias + blockIdx.x * (32 * WARPS) + tid);
      const uint4* src = reinterpret_cast<const uint4*>(weight) + first + lane;
#pragma unroll
      for (int k = 0; k < VECS; k++)
        asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[k].x), "=r"(words[k].y), "=r"(words[k].z), "=r"(words[k].w)
                     : "l"(src + (k / PER_TILE) * WINDOW + (k % PER_TILE) * 32) : "memory");
    }
    if (lane == 0) {
#pragma unroll
      for (int n = STEPS; n < SLOTS; n++) load_tile(stream, ring, n, n);
    }
    __syncwarp();

    Moments m;
#pragma unroll 1
    for (uint32_t n = 0; n < STEPS; n++) m.add_tile(ring, n, n == 0);
    publish(m, origin, base, warp);
#pragma unroll 1
    for (uint32_t n = STEPS; n < LEAD; n++) m.add_tile(ring, n, n == STEPS);

    const uint32_t phase = place * PERIOD_NS / (BLOCKS * WARPS);

#pragma unroll 1
    for (uint32_t item = 0; item < ITEMS; item++) {
      const uint32_t n0 = item * STEPS;
      const float next_origin = __ldg(reinterpret_cast<const float*>(x) + (item + 1 < ITEMS ? item + 1 : item) * ITEM);
      bar_wait(base + RESULT_BAR, item & 1);
      const float4 result = lds128(base + OFF_RESULT);
      const float rstd = result.x, offset = result.y;
      const uint32_t magic = __float_as_uint(result.z);
      uint32_t step_start = __float_as_uint(result.w);
      float4* dst = y + (n0 * WINDOW + first + lane);

#pragma unroll
      for (int j = 0; j < STEPS; j++) {
        const uint32_t n = n0 + j, slot = n % SLOTS;
        const uint32_t src = ring + slot * TILE_BYTES + 16 * lane;
        float4 v[PER_TILE];
#pragma unroll
        for (int i = 0; i < PER_TILE; i++) v[i] = lds128(src + 512 * i);
        const uint32_t free_slot = slot + zero_after(v, magic);
#pragma unroll
        for (int i = 0; i < PER_TILE; i++) {
          const float4 t = make_float4(fmaf(v[i].x - origin, rstd, offset), fmaf(v[i].y - origin, rstd, offset),
                                       fmaf(v[i].z - origin, rstd, offset), fmaf(v[i].w - origin, rstd, offset));
          if constexpr (PACKED) {
            const uint4 p = words[j * PER_TILE + i];
            v[i] = make_float4(affine(t.x, p.x, magic, scale), affine(t.y, p.y, magic, scale),
                               affine(t.z, p.z, magic, scale), affine(t.w, p.w, magic, scale));
          } else {
            const uint32_t at = first + lane + j * WINDOW + 32 * i;
            const float4 w = __ldcg(weight + at), b = __ldcg(bias + at);
            v[i] = make_float4(fmaf(t.x, w.x, b.x), fmaf(t.y, w.y, b.y), fmaf(t.z, w.z, b.z), fmaf(t.w, w.w, b.w));
          }
        }

        // At the warp's deadline the refill goes out, and then the stores.
        const bool refill = n < REFILL_STEPS;
        if (n < PACED_STEPS) wait_until(step_start + (refill ? phase : phase / 2));
        step_start += refill ? PERIOD_NS : PERIOD_NS / 2;
        __syncwarp();
        if (lane == 0 && refill) load_tile(stream, ring, n + SLOTS, free_slot);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < PER_TILE; i++) store(dst + j * WINDOW + 32 * i, v[i]);

        if (n + LEAD < TILES) {
          m.add_tile(ring, n + LEAD, (j + LEAD) % STEPS == 0);
          if ((j + LEAD) % STEPS == STEPS - 1) publish(m, next_origin, base, warp);
        }
      }
      origin = next_origin;
    }
  }
}

template <bool PACKED>
static void launch(const float* x, const void* weight, const void* bias, float* y, void* state, float eps,
                   cudaStream_t stream) {
  static bool ready = false;
  if (!ready) {
    cudaFuncSetAttribute(layernorm_kernel<PACKED>, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
    ready = true;
  }
  layernorm_kernel<PACKED><<<BLOCKS, THREADS, SMEM_BYTES, stream>>>(
      (const float4*)x, (const float4*)weight, (const float4*)bias, (float4*)y, (u64*)state, eps);
}

extern "C" void layernorm(const float* x, const void* weight, const void* bias, float* y, void* state, float eps,
                          int packed, cudaStream_t stream) {
  if (packed) launch<true>(x, weight, bias, y, state, eps, stream);
  else launch<false>(x, weight, bias, y, state, eps, stream);
}
