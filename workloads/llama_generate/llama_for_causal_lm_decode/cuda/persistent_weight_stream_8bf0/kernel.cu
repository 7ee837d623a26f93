// One persistent kernel for a whole Llama decode step.
// Blocks 0..127 stream the weights: one producer thread runs ahead of all dependencies, with 16 KB bulk copies into a
// ring of 7 slots of 32 KB (8 rows of 2048, or 2 rows of 8192), and with paced L2 prefetches when the ring is full.
// 8 consumer warps keep the activation in FP32 registers, 8 columns a thread.
// Blocks 128..131 do attention on tensor cores, two KV heads each and 64 keys a warp, with the cache loaded ahead.
// Stages hand over FP32 words whose low 5 bits hold layer + 1, so there is no grid barrier, fence or memset.
// arch: sm_90a
// tune: FLIGHT = 5, 4, 3, 8
// tune: AHEAD = 8, 0, 4, 12
// tune: PACE = 930, 800, 1080
#include <cuda_runtime.h>
#include <cuda_bf16.h>
#include <cstdint>
#include <cstring>

// FLIGHT: chunks in flight for an SM. AHEAD: chunks prefetched beyond the ring. PACE: cycles between prefetches.
constexpr int LAYERS = 16, KEYS = 255;
constexpr int STREAM_BLOCKS = 128, ATTENTION_BLOCKS = 4, THREADS = 288;
constexpr int SLOTS = 7, SLOT_BYTES = 32768, CHUNK_BYTES = 16384, LAYER_CHUNKS = 58;
constexpr int FINISHER = 3;  // the consumer warp that does the epilogues
constexpr unsigned ALL_LANES = 0xffffffffu;

// Shared memory of a streaming block, in bytes.
constexpr int PART_AT = SLOTS * SLOT_BYTES;
constexpr int SQUARES_AT = PART_AT + 2048;
constexpr int FULL_AT = SQUARES_AT + 32;
constexpr int EMPTY_AT = FULL_AT + 16 * SLOTS;
constexpr int SHARED_BYTES = 231680;
static_assert(EMPTY_AT + 8 * SLOTS <= SHARED_BYTES, "shared memory");

// Shared memory of one KV head in an attention block, in bytes.
constexpr int KV_PITCH = 144, V_AT = 256 * KV_PITCH, Q_AT = 2 * V_AT, MERGE_AT = Q_AT + 8 * KV_PITCH, HEAD_BYTES = 81920;

// Handoff buffers, in words.
constexpr int BUF_QKV = 0, BUF_ATT = 3072, BUF_MID = 5120, BUF_OUT = 7168, BUF_ACT = 9216;

struct Layer {
  const char* in_norm;
  const char* w[7];  // q, k, v, o, gate, up, down
  const char* post_norm;
};
struct Weights {
  Layer layer[LAYERS + 1];  // the last entry holds the final norm and lm_head
  const char* embed;
  const char* inv_freq;
};
struct Cache {
  char* keys;
  char* values;
  long long* length;
};
struct Params {
  const long long* ids;
  const unsigned char* mask;
  const long long* position;
  uint32_t* scratch;
  __nv_bfloat16* logits;
  int freq_bf16;
  int redo;  // 1 if the step is being repeated, so that the lengths are already advanced
  Weights weights;
  Cache cache[LAYERS];
};

// ---------------------------------------------------------------- primitives

__device__ __forceinline__ void mbar_init(uint32_t bar, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}
__device__ __forceinline__ bool mbar_test(uint32_t bar, uint32_t parity) {
  uint32_t ok;
  asm volatile("{\n.reg .pred p;\nmbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(ok) : "r"(bar), "r"(parity) : "memory");
  return ok != 0;
}
__device__ __forceinline__ void mbar_wait(uint32_t bar, uint32_t parity) {
  uint32_t ok;
  do {
    asm volatile("{\n.reg .pred p;\nmbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.u32 %0, 1, 0, p;\n}"
                 : "=r"(ok) : "r"(bar), "r"(parity) : "memory");
  } while (!ok);
}
__device__ __forceinline__ void mbar_arrive(uint32_t bar) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(bar) : "memory");
}
__device__ __forceinline__ void named_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
__device__ __forceinline__ uint32_t cycles() {
  uint32_t t;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(t));
  return t;
}
__device__ __forceinline__ uint4 load_constant16(const char* p) {
  uint4 v;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p) : "memory");
  return v;
}
__device__ __forceinline__ uint4 peek4(const uint32_t* p) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p) : "memory");
  return v;
}
__device__ __forceinline__ uint32_t peek(const uint32_t* p) {
  uint32_t v;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(v) : "l"(p) : "memory");
  return v;
}
__device__ __forceinline__ void publish(uint32_t* p, float value, uint32_t tag) {
  const uint32_t word = (__float_as_uint(value) & ~31u) | tag;
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(p), "r"(word) : "memory");
}
__device__ __forceinline__ float untag(uint32_t word) { return __uint_as_float(word & ~31u); }

// Where a column lies in a handoff buffer, so that each 16-byte poll of a warp is contiguous.
__device__ __forceinline__ int place(int col) { return (col & ~255) | ((col & 4) << 5) | ((col & 248) >> 1) | (col & 3); }

__device__ __forceinline__ void unpack8(const uint4& v, float (&f)[8]) {
  f[0] = __uint_as_float(v.x << 16);
  f[1] = __uint_as_float(v.x & 0xffff0000u);
  f[2] = __uint_as_float(v.y << 16);
  f[3] = __uint_as_float(v.y & 0xffff0000u);
  f[4] = __uint_as_float(v.z << 16);
  f[5] = __uint_as_float(v.z & 0xffff0000u);
  f[6] = __uint_as_float(v.w << 16);
  f[7] = __uint_as_float(v.w & 0xffff0000u);
}
__device__ __forceinline__ float lanes_sum(float v) {
#pragma unroll
  for (int d = 16; d > 0; d >>= 1) v += __shfl_xor_sync(ALL_LANES, v, d);
  return v;
}

// A block's share of the 16032 slots of lm_head.
__device__ __forceinline__ int head_first(int b) { return b * 125 + min(b, 32); }
__device__ __forceinline__ int head_slots(int b) { return b < 32 ? 126 : 125; }

// ---------------------------------------------------------------- producer

__device__ __forceinline__ const char* chunk_address(const Params& P, int b, int i) {
  int l = i / LAYER_CHUNKS, matrix, chunk;
  const int c = i - l * LAYER_CHUNKS;
  if (l >= LAYERS) {
    l = LAYERS;
    matrix = 0;
    chunk = 2 * head_first(b) + i - LAYERS * LAYER_CHUNKS;
  } else if (c < 6) {
    const int q = b * 6 + c;
    matrix = q < 512 ? 0 : (q < 640 ? 1 : 2);
    chunk = q < 512 ? q : (q & 127);
  } else if (c < 10) {
    matrix = 3;
    chunk = b * 4 + c - 6;
  } else if (c < 42) {  // 16 rows of gate, then 16 of up, four times
    const int q = c - 10;
    matrix = 4 + ((q >> 2) & 1);
    chunk = b * 16 + (q >> 3) * 4 + (q & 3);
  } else {
    matrix = 6;
    chunk = b * 16 + c - 42;
  }
  return P.weights.layer[l].w[matrix] + (size_t)chunk * CHUNK_BYTES;
}

__device__ __forceinline__ void stream_weights(const Params& P, uint32_t shared, int b) {
  uint64_t policy;
  asm volatile("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  const int total = LAYERS * LAYER_CHUNKS + 2 * head_slots(b);
  int next = 0, requested = 0;  // chunks copied to the ring, and chunks asked of HBM
  int at = 0, oldest = 0;       // ring positions of the next copy and of the oldest one in flight
  uint32_t lap = 0, oldest_lap = 0, last = cycles();
  const char* source = chunk_address(P, b, 0);
  while (next < total) {
    const bool room = (at & 1) || mbar_test(shared + EMPTY_AT + (at >> 1) * 8, lap ^ 1);
    if (room && (next < FLIGHT || mbar_test(shared + FULL_AT + oldest * 8, oldest_lap))) {
      const uint32_t bar = shared + FULL_AT + at * 8;
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(CHUNK_BYTES) : "memory");
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                   ::"r"(shared + at * CHUNK_BYTES), "l"(source), "r"(CHUNK_BYTES), "r"(bar), "l"(policy) : "memory");
      if (next >= FLIGHT && ++oldest == 2 * SLOTS) {
        oldest = 0;
        oldest_lap ^= 1;
      }
      if (++at == 2 * SLOTS) {
        at = 0;
        lap ^= 1;
      }
      ++next;
      if (requested < next) {
        requested = next;
        last = cycles();
      }
      source = chunk_address(P, b, next);
    }
    // Keep HBM at its rate while the ring is full, and until the copies have caught up with the prefetches.
    if (AHEAD > 0 && (!room || requested > next) && requested < total && requested < next + AHEAD) {
      const uint32_t now = cycles(), since = now - last;
      if (since >= (uint32_t)PACE) {
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(chunk_address(P, b, requested)), "r"(CHUNK_BYTES) : "memory");
        ++requested;
        last = since < 2u * PACE ? last + PACE : now;
      }
    }
  }
}

// ---------------------------------------------------------------- consumers

struct Consumer {
  unsigned char* memory;
  uint32_t shared;
  uint32_t* scratch;
  int block, tid, warp, lane;
  int slot, flip;
  uint32_t lap;
};

// Waits for this thread's 8 columns in each of G groups of 2048.
template <int G>
__device__ __forceinline__ void receive(const Consumer& c, int buffer, uint32_t tag, float (&x)[8 * G]) {
  const uint32_t* p = c.scratch + buffer + c.warp * 256 + c.lane * 4;
  uint4 v[2 * G];
#pragma unroll
  for (int i = 0; i < 2 * G; ++i) v[i] = peek4(p + (i >> 1) * 2048 + (i & 1) * 128);
  while (true) {
    uint32_t stale[2 * G], any = 0;
#pragma unroll
    for (int i = 0; i < 2 * G; ++i) {
      stale[i] = ((v[i].x ^ tag) | (v[i].y ^ tag) | (v[i].z ^ tag) | (v[i].w ^ tag)) & 31u;
      any |= stale[i];
    }
    if (!__any_sync(ALL_LANES, any != 0)) break;
    __nanosleep(40);
#pragma unroll
    for (int i = 0; i < 2 * G; ++i)
      if (stale[i]) v[i] = peek4(p + (i >> 1) * 2048 + (i & 1) * 128);
  }
#pragma unroll
  for (int i = 0; i < 2 * G; ++i) {
    x[4 * i] = untag(v[i].x);
    x[4 * i + 1] = untag(v[i].y);
    x[4 * i + 2] = untag(v[i].z);
    x[4 * i + 3] = untag(v[i].w);
  }
}

// The first half of RMSNorm: applies the weight, and leaves the warp's sum of squares for the epilogue.
__device__ __forceinline__ void weigh(const Consumer& c, float (&x)[8], const uint4& weight) {
  float w[8], squares = 0.f;
  unpack8(weight, w);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    squares = fmaf(x[i], x[i], squares);
    x[i] *= w[i];
  }
  squares = lanes_sum(squares);
  if (c.lane == 0) reinterpret_cast<float*>(c.memory + SQUARES_AT)[c.warp] = squares;
}
__device__ __forceinline__ float inverse_rms(const Consumer& c) {
  const float4* p = reinterpret_cast<const float4*>(c.memory + SQUARES_AT);
  const float4 a = p[0], b = p[1];
  return rsqrtf((((a.x + a.y) + (a.z + a.w)) + ((b.x + b.y) + (b.z + b.w))) * (1.f / 2048.f) + 1e-5f);
}

// One step of the transposing butterfly: lanes without `bit` collect a, and those with it collect b.
__device__ __forceinline__ float trade(float a, float b, int lane, int bit) {
  const bool upper = (lane & bit) != 0;
  return (upper ? b : a) + __shfl_xor_sync(ALL_LANES, upper ? a : b, bit);
}
// The warp's sum for row lane / (4 G) of a slot.
template <int G>
__device__ __forceinline__ float join(const float (&s)[8], int lane) {
  float r;
  if constexpr (G == 1) {
    const float a0 = trade(s[0], s[4], lane, 16), a1 = trade(s[1], s[5], lane, 16);
    const float a2 = trade(s[2], s[6], lane, 16), a3 = trade(s[3], s[7], lane, 16);
    const float b0 = trade(a0, a2, lane, 8), b1 = trade(a1, a3, lane, 8);
    r = trade(b0, b1, lane, 4);
  } else {
    r = trade((s[0] + s[1]) + (s[2] + s[3]), (s[4] + s[5]) + (s[6] + s[7]), lane, 16);
    r += __shfl_xor_sync(ALL_LANES, r, 8);
    r += __shfl_xor_sync(ALL_LANES, r, 4);
  }
  r += __shfl_xor_sync(ALL_LANES, r, 2);
  r += __shfl_xor_sync(ALL_LANES, r, 1);
  return r;
}

// Multiplies the next slots (at most 32 rows of 2048 G columns) by x. Lane r of the finisher gets row r.
template <int G>
__device__ __forceinline__ float project(Consumer& c, const float (&x)[8 * G], int slots) {
  constexpr int ROWS = 8 / G;
  float* part = reinterpret_cast<float*>(c.memory + PART_AT) + c.flip * 256;
  c.flip ^= 1;
  const int mine = c.warp * 32 + c.lane / (4 * G);
  const bool writer = (c.lane & (4 * G - 1)) == 0;
  float s[8];
#pragma unroll
  for (int j = 0; j < 8; ++j) s[j] = 0.f;
#pragma unroll 1
  for (int n = 0; n < slots; ++n) {
    mbar_wait(c.shared + FULL_AT + c.slot * 16, c.lap);
    mbar_wait(c.shared + FULL_AT + c.slot * 16 + 8, c.lap);
    const uint4* tile = reinterpret_cast<const uint4*>(c.memory + c.slot * SLOT_BYTES) + c.tid;
    uint4 packed[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) packed[j] = tile[j * 256];
    const float previous = join<G>(s, c.lane);  // the slot before, beside this one's loads and products
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      float w[8];
      unpack8(packed[j], w);
      float sum = w[0] * x[(j % G) * 8];
#pragma unroll
      for (int i = 1; i < 8; ++i) sum = fmaf(w[i], x[(j % G) * 8 + i], sum);
      s[j] = sum;
    }
    if (writer && n > 0) part[mine + (n - 1) * ROWS] = previous;
    __syncwarp();
    if (c.lane == 0) mbar_arrive(c.shared + EMPTY_AT + c.slot * 8);
    if (++c.slot == SLOTS) {
      c.slot = 0;
      c.lap ^= 1;
    }
  }
  const float final_rows = join<G>(s, c.lane);
  if (writer) part[mine + (slots - 1) * ROWS] = final_rows;
  __syncwarp();
  named_sync(1, 256);
  float total = 0.f;
  if (c.warp == FINISHER && c.lane < slots * ROWS) {
    const float* p = part + c.lane;
    total = ((p[0] + p[32]) + (p[64] + p[96])) + ((p[128] + p[160]) + (p[192] + p[224]));
  }
  return total;
}

__device__ __forceinline__ void stage_qkv(Consumer& c, float (&x)[8], const uint4& norm, uint32_t tag) {
  weigh(c, x, norm);
  const float sum = project<1>(c, x, 3);
  if (c.warp == FINISHER && c.lane < 24) publish(c.scratch + BUF_QKV + c.block * 24 + c.lane, sum * inverse_rms(c), tag);
}

__device__ __forceinline__ void stage_o_proj(Consumer& c, float& residual, uint32_t tag) {
  float x[8];
  receive<1>(c, BUF_ATT, tag, x);
  residual += project<1>(c, x, 2);
  if (c.warp == FINISHER && c.lane < 16) publish(c.scratch + BUF_MID + place(c.block * 16 + c.lane), residual, tag);
}

__device__ __forceinline__ void stage_gate_up(Consumer& c, const uint4& norm, uint32_t tag) {
  float x[8];
  receive<1>(c, BUF_MID, tag, x);
  weigh(c, x, norm);
#pragma unroll 1
  for (int group = 0; group < 4; ++group) {
    const float sum = project<1>(c, x, 4);
    if (c.warp == FINISHER) {
      const float gate = sum * inverse_rms(c);
      const float up = __shfl_xor_sync(ALL_LANES, gate, 16);
      const float act = __fdividef(gate, 1.f + __expf(-gate)) * up;
      if (c.lane < 16) publish(c.scratch + BUF_ACT + place(c.block * 64 + group * 16 + c.lane), act, tag);
    }
  }
}

__device__ __forceinline__ void stage_down(Consumer& c, float& residual, uint32_t tag) {
  float x[32];
  receive<4>(c, BUF_ACT, tag, x);
  residual += project<4>(c, x, 8);
  if (c.warp == FINISHER && c.lane < 16) publish(c.scratch + BUF_OUT + place(c.block * 16 + c.lane), residual, tag);
}

__device__ __forceinline__ void stage_lm_head(Consumer& c, float (&x)[8], const uint4& norm, __nv_bfloat16* logits) {
  weigh(c, x, norm);
  const int first = head_first(c.block), count = head_slots(c.block);
#pragma unroll 1
  for (int done = 0; done < count; done += 4) {
    const int slots = min(4, count - done);
    const float sum = project<1>(c, x, slots);
    if (c.warp == FINISHER && c.lane < 8 * slots) logits[(first + done) * 8 + c.lane] = __float2bfloat16(sum * inverse_rms(c));
  }
}

__device__ __forceinline__ void consume(const Params& P, unsigned char* memory, uint32_t shared) {
  Consumer c;
  c.memory = memory;
  c.shared = shared;
  c.scratch = P.scratch;
  c.block = blockIdx.x;
  c.tid = threadIdx.x;
  c.warp = c.tid >> 5;
  c.lane = c.tid & 31;
  c.slot = 0;
  c.flip = 0;
  c.lap = 0;

  const char* row = P.weights.embed + P.ids[0] * 4096;
  uint4 in_norm = load_constant16(P.weights.layer[0].in_norm + c.tid * 16);
  uint4 post_norm = load_constant16(P.weights.layer[0].post_norm + c.tid * 16);
  float residual = __bfloat162float(reinterpret_cast<const __nv_bfloat16*>(row)[c.block * 16 + (c.lane & 15)]);
  float x[8];
  unpack8(load_constant16(row + c.tid * 16), x);

#pragma unroll 1
  for (int l = 0; l < LAYERS; ++l) {
    const uint32_t tag = l + 1;
    stage_qkv(c, x, in_norm, tag);
    // The next layer's cold loads go out while attention runs elsewhere.
    in_norm = load_constant16(P.weights.layer[l + 1].in_norm + c.tid * 16);
    const uint4 next_post_norm = load_constant16(P.weights.layer[l + 1].post_norm + c.tid * 16);
    stage_o_proj(c, residual, tag);
    stage_gate_up(c, post_norm, tag);
    post_norm = next_post_norm;
    stage_down(c, residual, tag);
    receive<1>(c, BUF_OUT, tag, x);
  }
  // Every attention block has read every length by now.
  if (c.block == STREAM_BLOCKS - 1 && c.tid < LAYERS && !P.redo)
    atomicAdd(reinterpret_cast<unsigned long long*>(P.cache[c.tid].length), 1ull);
  __syncwarp();
  stage_lm_head(c, x, in_norm, P.logits);
}

// ---------------------------------------------------------------- attention

__device__ __forceinline__ void load_matrix(uint32_t (&r)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
}
__device__ __forceinline__ void load_matrix_transposed(uint32_t (&r)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
}
__device__ __forceinline__ void mma_bf16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
__device__ __forceinline__ uint32_t transpose8x8(uint32_t v) {
  uint32_t r;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(r) : "r"(v));
  return r;
}
// A float as the sum of two bf16: the leading part in the low half, and the rest in the high half.
__device__ __forceinline__ uint32_t split_bf16(float v) {
  const __nv_bfloat16 lead = __float2bfloat16(v);
  const __nv_bfloat16 rest = __float2bfloat16(v - __bfloat162float(lead));
  return (uint32_t)__bfloat16_as_ushort(lead) | ((uint32_t)__bfloat16_as_ushort(rest) << 16);
}

// Four warps serve a KV head. Keys (then dimensions) are the rows of the products, and columns 2h and 2h + 1 hold
// the two bf16 parts of query head h. The new token stays in registers, and joins in the final merge.
__device__ __forceinline__ void stage_attention(const Params& P, unsigned char* memory, uint32_t shared) {
  const int group = threadIdx.x >> 7, t = threadIdx.x & 127, w = t >> 5, lane = t & 31;
  const int g = lane >> 2, h = lane & 3;
  const int kv_head = ((int)blockIdx.x - STREAM_BLOCKS) * 2 + group, head = kv_head * 4 + w;
  memory += group * HEAD_BYTES;
  shared += group * HEAD_BYTES;
  const float minus_inf = __uint_as_float(0xff800000u);

  uint32_t visible = 0;  // bit i is for key 64 w + 8 i + g
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int key = 64 * w + 8 * i + g;
    const unsigned char m = P.mask[min(key, KEYS - 1)];
    visible |= (uint32_t)(m != 0 && key < KEYS) << i;
  }
  const float frequency = P.freq_bf16 ? __bfloat162float(reinterpret_cast<const __nv_bfloat16*>(P.weights.inv_freq)[lane])
                                      : reinterpret_cast<const float*>(P.weights.inv_freq)[lane];
  long long length = *P.cache[0].length;
  float sine, cosine;
  sincosf(frequency * (float)P.position[0], &sine, &cosine);

  const uint32_t k_address = shared + (64 * w + (lane & 15)) * KV_PITCH + (lane >> 4) * 16;
  const uint32_t v_address = shared + V_AT + (64 * w + (lane & 7) + (lane >> 4) * 8) * KV_PITCH + ((lane >> 3) & 1) * 16;
  float* merge = reinterpret_cast<float*>(memory + MERGE_AT);  // [warp][head][64 sums, maximum, total, padding]

#pragma unroll 1
  for (int l = 0; l < LAYERS; ++l) {
    const uint32_t tag = l + 1;
    length -= P.redo;
    const int pos = (length >= 0 && length < KEYS) ? (int)length : -1;
    char* keys = P.cache[l].keys + kv_head * (KEYS * 128);
    char* values = P.cache[l].values + kv_head * (KEYS * 128);
#pragma unroll 4
    for (int j = 0; j < 16; ++j) {
      const int index = j * 128 + t, row = index >> 3;
      const bool cached = row < KEYS && row != pos;
      const int from = cached ? index * 16 : 0, bytes = cached ? 16 : 0;
      const uint32_t to = shared + row * KV_PITCH + (index & 7) * 16;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(keys + from), "r"(bytes) : "memory");
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to + V_AT), "l"(values + from), "r"(bytes) : "memory");
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    const float new_bias = (pos >= 0 && P.mask[max(pos, 0)] != 0) ? 0.f : minus_inf;
    if (l + 1 < LAYERS) length = *P.cache[l + 1].length;
    uint32_t live = visible;
    if (pos >= 0 && (pos >> 6) == w && (pos & 7) == g) live &= ~(1u << ((pos >> 3) & 7));
    asm volatile("cp.async.wait_group 0;" ::: "memory");
    __syncwarp();
    named_sync(1 + group, 128);

    // All of K and half of V wait in registers.
    uint32_t kf[4][4][4], vf[4][4][4];  // [16 keys][16 dimensions]
#pragma unroll
    for (int m = 0; m < 4; ++m)
#pragma unroll
      for (int d = 0; d < 4; ++d) load_matrix(kf[m][d], k_address + m * 16 * KV_PITCH + d * 32);
#pragma unroll
    for (int m = 0; m < 2; ++m)
#pragma unroll
      for (int d = 0; d < 4; ++d) load_matrix_transposed(vf[m][d], v_address + m * 16 * KV_PITCH + d * 32);

    const uint32_t* q_words = P.scratch + BUF_QKV + head * 64 + lane;
    const uint32_t* k_words = P.scratch + BUF_QKV + 2048 + kv_head * 64 + lane;
    uint32_t in[6];
    while (true) {
      in[0] = peek(q_words);
      in[1] = peek(q_words + 32);
      in[2] = peek(k_words);
      in[3] = peek(k_words + 32);
      in[4] = peek(k_words + 512);
      in[5] = peek(k_words + 544);
      uint32_t stale = 0;
#pragma unroll
      for (int i = 0; i < 6; ++i) stale |= in[i] ^ tag;
      if (!__any_sync(ALL_LANES, (stale & 31u) != 0)) break;
    }
    const float q0 = untag(in[0]) * cosine - untag(in[1]) * sine, q1 = untag(in[1]) * cosine + untag(in[0]) * sine;
    const float k0 = untag(in[2]) * cosine - untag(in[3]) * sine, k1 = untag(in[3]) * cosine + untag(in[2]) * sine;
    const float v0 = untag(in[4]), v1 = untag(in[5]);
    {
      unsigned short* q = reinterpret_cast<unsigned short*>(memory + Q_AT + 2 * w * KV_PITCH);
      const uint32_t a = split_bf16(q0), b = split_bf16(q1);
      q[lane] = (unsigned short)a;
      q[lane + 32] = (unsigned short)b;
      q[KV_PITCH / 2 + lane] = (unsigned short)(a >> 16);
      q[KV_PITCH / 2 + lane + 32] = (unsigned short)(b >> 16);
    }
    named_sync(1 + group, 128);

    float products[4][4];
#pragma unroll
    for (int m = 0; m < 4; ++m)
#pragma unroll
      for (int i = 0; i < 4; ++i) products[m][i] = 0.f;
    const uint32_t* q_parts = reinterpret_cast<const uint32_t*>(memory + Q_AT + g * KV_PITCH) + h;
#pragma unroll
    for (int d = 0; d < 4; ++d) {
      const uint32_t b0 = q_parts[d * 8], b1 = q_parts[d * 8 + 4];
#pragma unroll
      for (int m = 0; m < 4; ++m) mma_bf16(products[m], kf[m][d], b0, b1);
    }
#pragma unroll
    for (int m = 2; m < 4; ++m)
#pragma unroll
      for (int d = 0; d < 4; ++d) load_matrix_transposed(vf[m][d], v_address + m * 16 * KV_PITCH + d * 32);
    const float new_score = lanes_sum(q0 * k0 + q1 * k1) * 0.125f + new_bias;

    // Softmax over the warp's 64 keys. A NaN score travels on in its weight.
    float score[8], top = minus_inf;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float dot = products[i >> 1][2 * (i & 1)] + products[i >> 1][2 * (i & 1) + 1];
      score[i] = dot * 0.125f + (((live >> i) & 1u) ? 0.f : minus_inf);
      top = fmaxf(top, score[i]);
    }
#pragma unroll
    for (int d = 4; d < 32; d <<= 1) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, d));
    const float shift = top == minus_inf ? 0.f : top;
    float total = 0.f;
    uint32_t weights[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float p = __expf(score[i] - shift);
      total += p;
      weights[i] = transpose8x8(split_bf16(p));
    }
    float out[4][4];
#pragma unroll
    for (int d = 0; d < 4; ++d)
#pragma unroll
      for (int i = 0; i < 4; ++i) out[d][i] = 0.f;
#pragma unroll
    for (int m = 0; m < 4; ++m)
#pragma unroll
      for (int d = 0; d < 4; ++d) mma_bf16(out[d], vf[m][d], weights[2 * m], weights[2 * m + 1]);
#pragma unroll
    for (int d = 4; d < 32; d <<= 1) total += __shfl_xor_sync(ALL_LANES, total, d);
    float* mine = merge + (w * 4 + h) * 72;
#pragma unroll
    for (int d = 0; d < 4; ++d) {
      mine[16 * d + g] = out[d][0] + out[d][1];
      mine[16 * d + 8 + g] = out[d][2] + out[d][3];
    }
    if (g == 0) {
      mine[64] = top;
      mine[65] = total;
    }
    __syncwarp();
    named_sync(1 + group, 128);

    // Warp w merges query head w.
    float peak = new_score;
#pragma unroll
    for (int i = 0; i < 4; ++i) peak = fmaxf(peak, merge[(i * 4 + w) * 72 + 64]);
    if (peak == minus_inf) peak = 0.f;
    float sum = __expf(new_score - peak), o0 = sum * v0, o1 = sum * v1;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* p = merge + (i * 4 + w) * 72;
      const float factor = __expf(p[64] - peak);
      sum = fmaf(factor, p[65], sum);
      o0 = fmaf(factor, p[lane], o0);
      o1 = fmaf(factor, p[lane + 32], o1);
    }
    const float inverse = sum == 0.f ? 0.f : __fdividef(1.f, sum);
    publish(P.scratch + BUF_ATT + place(head * 64 + lane), o0 * inverse, tag);
    publish(P.scratch + BUF_ATT + place(head * 64 + 32 + lane), o1 * inverse, tag);

    if (pos >= 0 && w < 2) {
      __nv_bfloat16* row = reinterpret_cast<__nv_bfloat16*>(w == 0 ? keys : values) + pos * 64;
      row[lane] = __float2bfloat16(w == 0 ? k0 : v0);
      row[lane + 32] = __float2bfloat16(w == 0 ? k1 : v1);
    }
    // Let this layer's handoffs pass before the next layer's cache is fetched.
    if (l + 1 < LAYERS) __nanosleep(2000);
  }
}

// ---------------------------------------------------------------- kernel

__global__ void __launch_bounds__(THREADS, 1) llama_decode_step(const __grid_constant__ Params P) {
  extern __shared__ __align__(128) unsigned char block_memory[];
  const uint32_t shared = (uint32_t)__cvta_generic_to_shared(block_memory);
  if (blockIdx.x >= STREAM_BLOCKS) {
    if (threadIdx.x < 256) stage_attention(P, block_memory, shared);
    return;
  }
  if (threadIdx.x == 256) {
#pragma unroll
    for (int i = 0; i < 2 * SLOTS; ++i) mbar_init(shared + FULL_AT + i * 8, 1);
#pragma unroll
    for (int i = 0; i < SLOTS; ++i) mbar_init(shared + EMPTY_AT + i * 8, 8);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  if (threadIdx.x < 256) {
    consume(P, block_memory, shared);
  } else if (threadIdx.x == 256) {
    stream_weights(P, shared, blockIdx.x);
  }
}

// weight_table and cache_table are host addresses of 155 and 48 device pointers.
extern "C" void decode(const void* ids, const void* mask, const void* position, void* logits, long long scratch,
                       long long weight_table, long long cache_table, int freq_bf16, int redo, cudaStream_t stream) {
  static_assert(sizeof(Weights) == 155 * 8 && sizeof(Cache) == 24, "table layout");
  static bool prepared[64] = {};
  int device = 0;
  cudaGetDevice(&device);
  if (!prepared[device & 63]) {
    cudaFuncSetAttribute(llama_decode_step, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED_BYTES);
    prepared[device & 63] = true;
  }
  Params P;
  P.ids = static_cast<const long long*>(ids);
  P.mask = static_cast<const unsigned char*>(mask);
  P.position = static_cast<const long long*>(position);
  P.scratch = reinterpret_cast<uint32_t*>(scratch);
  P.logits = static_cast<__nv_bfloat16*>(logits);
  P.freq_bf16 = freq_bf16;
  P.redo = redo;
  memcpy(&P.weights, reinterpret_cast<const void*>(weight_table), sizeof(P.weights));
  memcpy(P.cache, reinterpret_cast<const void*>(cache_table), sizeof(P.cache));
  void* arguments[] = {&P};
  cudaLaunchCooperativeKernel((const void*)llama_decode_step, dim3(STREAM_BLOCKS + ATTENTION_BLOCKS), dim3(THREADS),
                              arguments, SHARED_BYTES, stream);
}
