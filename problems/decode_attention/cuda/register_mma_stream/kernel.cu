// Grouped-query decoding in one launch. K and V go from global memory straight into mma.m16n8k16 fragments,
// in warp tiles of 16 tokens x 128 dims (g = lane / 4, t = lane % 4).
//   up to 4 tokens: FMAs, a warp per query head.   up to 16: a warp per 32 output dims, no barrier.
//   up to 128: a warp per tile and a block per 64 output dims.
//   longer: two blocks per (batch, kv head), two register tiles per warp, merged through distributed shared memory.
// arch: sm_90a
// tune: EVICT_FIRST = 1, 0
// tune: WARPS = 8, 4
// tune: PREFETCH = 128, 256
// tune: SHORT_WARPS = 2, 4
#include <cuda_runtime.h>
#include <cuda_bf16.h>
#include <cfloat>
#include <cmath>
#include <cstdint>

#define DEV __device__ __forceinline__
#define PARAMS const char* query, const char* key, const char* value, char* kcache, char* vcache, char* out, int tokens
#define ARGS query, key, value, kcache, vcache, out, tokens

constexpr int ROW = 256;                                             // bytes of one token or head
constexpr float SCALE = 0.08838834764831845f * 1.4426950408889634f;  // log2(e) / sqrt(128)
constexpr unsigned ALL = 0xffffffffu;

// ---------------------------------------------------------------- primitives

DEV float weight(float s, float m) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"((s - m) * SCALE));
  return y;
}
DEV float inverse(float l) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(l));
  return l == 0.f ? 0.f : y;
}
DEV uint32_t pack(float a, float b) {
  uint32_t r;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(b), "f"(a));
  return r;
}
DEV float lo(uint32_t x) { return __uint_as_float(x << 16); }
DEV float hi(uint32_t x) { return __uint_as_float(x & 0xffff0000u); }
DEV uint32_t word(const uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }
DEV uint32_t word(const uint2& v, int i) { return i == 0 ? v.x : v.y; }
// Element i of two tokens, in one register.
template <class V>
DEV uint32_t zip(const V& a, const V& b, int i) {
  return __byte_perm(word(a, i >> 1), word(b, i >> 1), (i & 1) ? 0x7632 : 0x5410);
}
DEV float quad_sum(float x) {
  x += __shfl_xor_sync(ALL, x, 1);
  return x + __shfl_xor_sync(ALL, x, 2);
}
DEV void mma(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
DEV uint4 load16(const char* p) {
  uint4 v;
  asm volatile("ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p) : "memory");
  return v;
}
DEV uint2 load8(const char* p) {
  uint2 v;
  asm volatile("ld.global.nc.v2.u32 {%0,%1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(p) : "memory");
  return v;
}
// The predicated loads give zeros where `ok` is false.
DEV uint4 load16_if(const char* p, bool ok) {
  uint4 v = make_uint4(0, 0, 0, 0);
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%4];\n}"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w) : "l"(p), "r"((int)ok) : "memory");
  return v;
}
DEV uint2 load8_if(const char* p, bool ok) {
  uint2 v = make_uint2(0, 0);
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %3, 0;\n@p ld.global.nc.v2.u32 {%0,%1}, [%2];\n}"
               : "+r"(v.x), "+r"(v.y) : "l"(p), "r"((int)ok) : "memory");
  return v;
}

// One (batch, kv head). The last token is always read from key / value, never from the caches.
struct Pair {
  const char *q, *kn, *vn;
  char *kc, *vc, *o;
  int last;
  DEV Pair(int pair, PARAMS) {
    const size_t offset = (size_t)((unsigned)pair * (unsigned)tokens) * ROW;
    q = query + pair * 4 * ROW;
    o = out + pair * 4 * ROW;
    kn = key + pair * ROW;
    vn = value + pair * ROW;
    kc = kcache + offset;
    vc = vcache + offset;
    last = tokens - 1;
  }
  DEV const char* k_row(int token) const { return token < last ? kc + (unsigned)token * ROW : kn; }
  DEV const char* v_row(int token) const { return token < last ? vc + (unsigned)token * ROW : vn; }
  // The cache update, by one warp: lanes 0-15 move the key and lanes 16-31 the value.
  DEV uint4 load_new(int lane, bool ok) const { return load16_if((lane < 16 ? kn : vn) + (lane & 15) * 16, ok); }
  DEV void store_new(int lane, bool ok, uint4 x) const {
    char* p = (lane < 16 ? kc : vc) + (unsigned)last * ROW + (lane & 15) * 16;
    if (ok) *reinterpret_cast<uint4*>(p) = x;
  }
  DEV void load_q(uint4 (&f)[4], int g, int t) const {
#pragma unroll
    for (int j = 0; j < 4; j++) f[j] = load16(q + (g & 3) * ROW + 16 * t + 64 * j);
  }
  DEV void load_k(uint4 (&f)[2][4], int base, int g, int t) const {
#pragma unroll
    for (int n = 0; n < 2; n++) {
      const char* p = k_row(base + 8 * n + g) + 16 * t;
#pragma unroll
      for (int j = 0; j < 4; j++) f[n][j] = load16(p + 64 * j);
    }
  }
};

// The r-th of the four tokens of a tile for which a lane holds scores and values.
DEV int lane_token(int t, int r) { return 2 * t + (r & 1) + 8 * (r >> 1); }

// Scores a 16-token tile for head g & 3, raises the maximum m, and gives the packed weights and this lane's sum of them.
// Rows 0-7 of A hold the first half of each 16-byte chunk of Q, and rows 8-15 the second. Tokens above `limit` are masked.
DEV float tile_weights(const uint4 (&q)[4], const uint4 (&k)[2][4], int t, int limit, float& m, uint32_t (&p)[2]) {
  float a[2][4] = {}, b[2][4] = {};
#pragma unroll
  for (int j = 0; j < 4; j++) {
#pragma unroll
    for (int n = 0; n < 2; n++) {
      mma(a[n], q[j].x, q[j].z, q[j].y, q[j].w, k[n][j].x, k[n][j].y);
      mma(b[n], q[j].x, q[j].z, q[j].y, q[j].w, k[n][j].z, k[n][j].w);
    }
  }
  float s[4];
#pragma unroll
  for (int r = 0; r < 4; r++) s[r] = lane_token(t, r) <= limit ? a[r >> 1][r & 1] + b[r >> 1][2 + (r & 1)] : -INFINITY;
  // m stays above -inf. A NaN score is dropped here, but comes back through its own weight.
  m = fmaxf(m, fmaxf(fmaxf(s[0], s[1]), fmaxf(s[2], s[3])));
  m = fmaxf(m, __shfl_xor_sync(ALL, m, 1));
  m = fmaxf(m, __shfl_xor_sync(ALL, m, 2));
  p[0] = pack(weight(s[0], m), weight(s[1], m));
  p[1] = pack(weight(s[2], m), weight(s[3], m));
  return (lo(p[0]) + hi(p[0])) + (lo(p[1]) + hi(p[1]));
}

// N warps' partial results for 4 heads and 64 dims.
template <int N>
struct alignas(16) Partials {
  float o[N][4][68];
  float2 ml[N][4];
};

// Run by 64 * SPLIT threads: SPLIT neighbours share four outputs.
template <int N, int SPLIT>
DEV void merge(const Partials<N>& part, int tid, char* dst) {
  constexpr int EACH = N / SPLIT;
  const int sub = tid % SPLIT, head = (tid / SPLIT) >> 4, d = ((tid / SPLIT) & 15) * 4;
  float2 ml[EACH];
  float4 o[EACH];
  float m = -FLT_MAX;
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    ml[i] = part.ml[i * SPLIT + sub][head];
    o[i] = *reinterpret_cast<const float4*>(&part.o[i * SPLIT + sub][head][d]);
    m = fmaxf(m, ml[i].x);
  }
#pragma unroll
  for (int x = 1; x < SPLIT; x *= 2) m = fmaxf(m, __shfl_xor_sync(ALL, m, x));
  float sum[5] = {};
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    const float w = weight(ml[i].x, m);
    sum[0] += w * o[i].x;
    sum[1] += w * o[i].y;
    sum[2] += w * o[i].z;
    sum[3] += w * o[i].w;
    sum[4] += w * ml[i].y;
  }
#pragma unroll
  for (int x = 1; x < SPLIT; x *= 2) {
#pragma unroll
    for (int i = 0; i < 5; i++) sum[i] += __shfl_xor_sync(ALL, sum[i], x);
  }
  const float r = inverse(sum[4]);
  if (sub == 0)
    *reinterpret_cast<uint2*>(dst + head * ROW + d * 2) = make_uint2(pack(sum[0] * r, sum[1] * r), pack(sum[2] * r, sum[3] * r));
}

// ---------------------------------------------------------------- 1 to 4 tokens: a warp per query head

template <int T>
__global__ void __launch_bounds__(128, 1) attend_tiny(PARAMS) {
  const unsigned pair = blockIdx.x, tid = threadIdx.x, warp = tid >> 5, column = (tid & 31) * 8;
  const unsigned own = pair * 4 * ROW + tid * 8, fresh = pair * ROW + column, cached = pair * T * ROW + column;
  const uint2 q = load8(query + own);
  uint2 k[T], v[T];
#pragma unroll
  for (int j = 0; j < T; j++) k[j] = load8(j < T - 1 ? kcache + cached + j * ROW : key + fresh);
#pragma unroll
  for (int j = 0; j < T; j++) v[j] = load8(j < T - 1 ? vcache + cached + j * ROW : value + fresh);
  if (warp == 0) *reinterpret_cast<uint2*>(kcache + cached + (T - 1) * ROW) = k[T - 1];
  if (warp == 1) *reinterpret_cast<uint2*>(vcache + cached + (T - 1) * ROW) = v[T - 1];
  uint2* dst = reinterpret_cast<uint2*>(out + own);

  float s[T];
#pragma unroll
  for (int j = 0; j < T; j++)
    s[j] = (lo(q.x) * lo(k[j].x) + hi(q.x) * hi(k[j].x)) + (lo(q.y) * lo(k[j].y) + hi(q.y) * hi(k[j].y));
  if (T == 1) {  // the softmax of one finite score is exactly 1
    if (__all_sync(ALL, fabsf(s[0]) <= FLT_MAX)) {
      *dst = v[0];
      return;
    }
  }
#pragma unroll
  for (int x = 16; x > 0; x >>= 1) {
#pragma unroll
    for (int j = 0; j < T; j++) s[j] += __shfl_xor_sync(ALL, s[j], x);
  }
  float m = -FLT_MAX, l = 0.f, o[4] = {};
#pragma unroll
  for (int j = 0; j < T; j++) m = fmaxf(m, s[j]);
#pragma unroll
  for (int j = 0; j < T; j++) {
    const float w = weight(s[j], m);
    l += w;
    o[0] += w * lo(v[j].x);
    o[1] += w * hi(v[j].x);
    o[2] += w * lo(v[j].y);
    o[3] += w * hi(v[j].y);
  }
  const float r = inverse(l);
  *dst = make_uint2(pack(o[0] * r, o[1] * r), pack(o[2] * r, o[3] * r));
}

// ---------------------------------------------------------------- up to 16 tokens: a warp per 32 output dims

__global__ void __launch_bounds__(32 * SHORT_WARPS, 1) attend_short(PARAMS) {
  const int lane = threadIdx.x & 31, g = lane >> 2, t = lane & 3;
  const int id = blockIdx.x * SHORT_WARPS + (threadIdx.x >> 5), slice = id & 3;
  const Pair pr(id >> 2, ARGS);
  uint4 q[4], k[2][4];
  uint2 v[4];
  const uint4 fresh = pr.load_new(lane, slice == 0);
  pr.load_q(q, g, t);
  pr.load_k(k, 0, g, t);
#pragma unroll
  for (int r = 0; r < 4; r++) {
    const int token = lane_token(t, r);
    v[r] = load8_if(pr.v_row(token) + 64 * slice + 8 * g, token <= pr.last);
  }
  pr.store_new(lane, slice == 0, fresh);

  float m = -FLT_MAX, o[4][4] = {};
  uint32_t p[2];
  const float l = tile_weights(q, k, t, pr.last, m, p);
#pragma unroll
  for (int i = 0; i < 4; i++) mma(o[i], p[0], 0u, p[1], 0u, zip(v[0], v[1], i), zip(v[2], v[3], i));
  const float r = inverse(quad_sum(l));
  if (g < 4)  // column c of product i is dim 4c + i
    *reinterpret_cast<uint4*>(pr.o + g * ROW + 64 * slice + 16 * t) =
        make_uint4(pack(o[0][0] * r, o[1][0] * r), pack(o[2][0] * r, o[3][0] * r),
                   pack(o[0][1] * r, o[1][1] * r), pack(o[2][1] * r, o[3][1] * r));
}

// ---------------------------------------------------------------- 17 to 128 tokens: a warp per tile, a block per 64 dims

template <int N>
__global__ void __launch_bounds__(32 * N, 1) attend_medium(PARAMS) {
  __shared__ Partials<N> part;
  const int tid = threadIdx.x, warp = tid >> 5, lane = tid & 31, g = lane >> 2, t = lane & 3;
  const int side = blockIdx.x & 1, base = warp * 16;
  const Pair pr(blockIdx.x >> 1, ARGS);
  const bool updates = side == 0 && warp == N - 1;
  uint4 q[4], k[2][4], v[4];
  const uint4 fresh = pr.load_new(lane, updates);
  pr.load_k(k, base, g, t);
  pr.load_q(q, g, t);
#pragma unroll
  for (int r = 0; r < 4; r++) {
    const int token = base + lane_token(t, r);
    v[r] = load16_if(pr.v_row(token) + 128 * side + 16 * g, token <= pr.last);
  }
  pr.store_new(lane, updates, fresh);

  float m = -FLT_MAX, o[8][4] = {};
  uint32_t p[2];
  const float l = quad_sum(tile_weights(q, k, t, pr.last - base, m, p));
#pragma unroll
  for (int i = 0; i < 8; i++) mma(o[i], p[0], 0u, p[1], 0u, zip(v[0], v[1], i), zip(v[2], v[3], i));
  // Column c of product i is dim 8c + i. Rows 4-7 repeat rows 0-3, so they store the odd columns.
  float x[8];
#pragma unroll
  for (int i = 0; i < 8; i++) x[i] = g < 4 ? o[i][0] : o[i][1];
  float4* dst = reinterpret_cast<float4*>(&part.o[warp][g & 3][16 * t + 8 * (g >> 2)]);
  dst[0] = make_float4(x[0], x[1], x[2], x[3]);
  dst[1] = make_float4(x[4], x[5], x[6], x[7]);
  if (g < 4 && t == 0) part.ml[warp][g] = make_float2(m, l);
  __syncthreads();
  if (tid < 64) merge<N, 1>(part, tid, pr.o + 128 * side);
}

// ---------------------------------------------------------------- longer caches: a cluster of two blocks per pair

constexpr int SLOTS = 2 * WARPS;  // warps of a pair
constexpr int STEP = 16 * SLOTS;  // tokens between one warp's tiles

DEV uint32_t shared_address(const void* p) { return (uint32_t)__cvta_generic_to_shared(p); }
DEV uint32_t in_block(uint32_t address, int rank) {
  uint32_t r;
  asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(r) : "r"(address), "r"(rank));
  return r;
}
DEV void bar_init(uint32_t bar) { asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(bar) : "memory"); }
DEV void bar_expect(uint32_t bar, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
DEV void bar_wait(uint32_t bar, uint32_t parity) {
  uint32_t done;
  do {
    asm volatile("{\n.reg .pred p;\nmbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.u32 %0, 1, 0, p;\n}"
                 : "=r"(done) : "r"(bar), "r"(parity) : "memory");
  } while (!done);
}
DEV void push4(uint32_t dst, uint32_t bar, float a, float b, float c, float d) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2,%3,%4,%5}, [%1];"
               ::"r"(dst), "r"(bar), "r"(__float_as_uint(a)), "r"(__float_as_uint(b)), "r"(__float_as_uint(c)),
               "r"(__float_as_uint(d)) : "memory");
}
DEV void push2(uint32_t dst, uint32_t bar, float a, float b) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%2,%3}, [%1];"
               ::"r"(dst), "r"(bar), "r"(__float_as_uint(a)), "r"(__float_as_uint(b)) : "memory");
}
DEV uint64_t stream_policy() {
  uint64_t policy;
#if EVICT_FIRST
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
#else
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
#endif
  return policy;
}

struct Tile {
  uint4 k[2][4];  // tokens g + 8n, dims 32j + 8t
  uint4 v[4][2];  // tokens lane_token(t, r), dims 64h + 8g
};

// A warp's online softmax. m and l belong to head g & 3.
// o[h][i][2e + c] is dim 64h + 8g + 2i + e of head (2t + c) & 3.
struct State {
  float m = -FLT_MAX, l = 0.f, o[2][4][4] = {};

  DEV void add(const uint4 (&q)[4], const Tile& x, int t, int limit) {
    const float before = m;
    uint32_t p[2];
    const float sum = tile_weights(q, x.k, t, limit, m, p);
    const float alpha = weight(before, m);
    l = l * alpha + sum;
    const float a0 = __shfl_sync(ALL, alpha, 8 * t), a1 = __shfl_sync(ALL, alpha, 8 * t + 4);
#pragma unroll
    for (int h = 0; h < 2; h++) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        o[h][i][0] *= a0;
        o[h][i][1] *= a1;
        o[h][i][2] *= a0;
        o[h][i][3] *= a1;
        mma(o[h][i], zip(x.v[0][h], x.v[1][h], 2 * i), zip(x.v[0][h], x.v[1][h], 2 * i + 1),
            zip(x.v[2][h], x.v[3][h], 2 * i), zip(x.v[2][h], x.v[3][h], 2 * i + 1), p[0], p[1]);
      }
    }
  }

  // Sends dims 64h to 64h + 63, and m and l, to block h of the cluster.
  DEV void push(Partials<SLOTS>& part, uint32_t bar, int slot, int g, int t) const {
    const int h = t >> 1;
    const uint32_t remote = in_block(bar, h);
    const float total = quad_sum(l);
#pragma unroll
    for (int c = 0; c < 2; c++) {
      float x[8];
#pragma unroll
      for (int d = 0; d < 8; d++) {
        const float first = o[0][d >> 1][2 * (d & 1) + c], second = o[1][d >> 1][2 * (d & 1) + c];
        x[d] = h ? second : first;
      }
      const uint32_t dst = in_block(shared_address(&part.o[slot][2 * (t & 1) + c][8 * g]), h);
      push4(dst, remote, x[0], x[1], x[2], x[3]);
      push4(dst + 16, remote, x[4], x[5], x[6], x[7]);
    }
    const uint32_t dst = in_block(shared_address(&part.ml[slot][g & 3]), h);
    if (g < 4 && (t & 1) == 0) push2(dst, remote, m, total);
  }
};
constexpr uint32_t MERGE_BYTES = SLOTS * 4 * (64 * 4 + 8);  // what each block receives

#if PREFETCH == 256
#define PREFETCH_HINT ".L2::256B"
#else
#define PREFETCH_HINT ".L2::128B"
#endif

DEV uint4 stream16(const char* p, bool ok, uint64_t policy) {
  uint4 v = make_uint4(0, 0, 0, 0);
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n"
               "@p ld.global.nc.L1::no_allocate.L2::cache_hint" PREFETCH_HINT ".v4.u32 {%0,%1,%2,%3}, [%4], %6;\n}"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w) : "l"(p), "r"((int)ok), "l"(policy) : "memory");
  return v;
}

DEV void load_tile(Tile& x, const Pair& pr, int base, int g, int t, uint64_t policy) {
#pragma unroll
  for (int n = 0; n < 2; n++) {
    const int token = base + 8 * n + g;
    const char* p = pr.k_row(token) + 16 * t;
#pragma unroll
    for (int j = 0; j < 4; j++) x.k[n][j] = stream16(p + 64 * j, token <= pr.last, policy);
  }
#pragma unroll
  for (int r = 0; r < 4; r++) {
    const int token = base + lane_token(t, r);
    const char* p = pr.v_row(token) + 16 * g;
#pragma unroll
    for (int h = 0; h < 2; h++) x.v[r][h] = stream16(p + 128 * h, token <= pr.last, policy);
  }
}

__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(32 * WARPS, 1) attend_long(PARAMS) {
  __shared__ Partials<SLOTS> part;
  __shared__ uint64_t merged;
  const int tid = threadIdx.x, lane = tid & 31, g = lane >> 2, t = lane & 3;
  const int warp = __shfl_sync(ALL, tid >> 5, 0);
  const int rank = blockIdx.x & 1, slot = 2 * warp + rank;
  const Pair pr(blockIdx.x >> 1, ARGS);
  const uint32_t bar = shared_address(&merged);
  const uint64_t policy = stream_policy();
  if (tid == 0) {
    bar_init(bar);
    bar_expect(bar, MERGE_BYTES);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");

  int base = 16 * slot;
  Tile a, b;
  uint4 q[4];
  load_tile(a, pr, base, g, t, policy);
  pr.load_q(q, g, t);
  const uint4 fresh = pr.load_new(lane, slot == SLOTS - 1);
  load_tile(b, pr, base + STEP, g, t, policy);
  pr.store_new(lane, slot == SLOTS - 1, fresh);

  State state;
#pragma unroll 1
  for (; base < tokens; base += 2 * STEP) {
    state.add(q, a, t, pr.last - base);
    if (base + STEP >= tokens) break;
    if (base + 2 * STEP < tokens) load_tile(a, pr, base + 2 * STEP, g, t, policy);
    state.add(q, b, t, pr.last - base - STEP);
    if (base + 3 * STEP < tokens) load_tile(b, pr, base + 3 * STEP, g, t, policy);
  }

  __syncwarp();
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");  // both blocks' barriers are ready
  state.push(part, bar, slot, g, t);
  bar_wait(bar, 0);  // no block leaves before all that is sent to it has landed
  merge<SLOTS, WARPS / 2>(part, tid, pr.o + 128 * rank);
}

static void launch_long(PARAMS, int pairs, cudaStream_t stream) {
  attend_long<<<2 * pairs, 32 * WARPS, 0, stream>>>(ARGS);
}

extern "C" void decode_attention(const void* q, const void* k, const void* v, void* kc, void* vc, void* o, int pairs,
                                 int tokens, cudaStream_t stream) {
  const char *query = (const char*)q, *key = (const char*)k, *value = (const char*)v;
  char *kcache = (char*)kc, *vcache = (char*)vc, *out = (char*)o;
  if (tokens <= 4) {
    switch (tokens) {
      case 1: attend_tiny<1><<<pairs, 128, 0, stream>>>(ARGS); break;
      case 2: attend_tiny<2><<<pairs, 128, 0, stream>>>(ARGS); break;
      case 3: attend_tiny<3><<<pairs, 128, 0, stream>>>(ARGS); break;
      default: attend_tiny<4><<<pairs, 128, 0, stream>>>(ARGS); break;
    }
  } else if (tokens <= 16) {
    attend_short<<<4 * pairs / SHORT_WARPS, 32 * SHORT_WARPS, 0, stream>>>(ARGS);
  } else if (tokens <= 128) {
    switch ((tokens + 15) / 16) {
      case 2: attend_medium<2><<<2 * pairs, 64, 0, stream>>>(ARGS); break;
      case 3: attend_medium<3><<<2 * pairs, 96, 0, stream>>>(ARGS); break;
      case 4: attend_medium<4><<<2 * pairs, 128, 0, stream>>>(ARGS); break;
      case 5: attend_medium<5><<<2 * pairs, 160, 0, stream>>>(ARGS); break;
      case 6: attend_medium<6><<<2 * pairs, 192, 0, stream>>>(ARGS); break;
      case 7: attend_medium<7><<<2 * pairs, 224, 0, stream>>>(ARGS); break;
      default: attend_medium<8><<<2 * pairs, 256, 0, stream>>>(ARGS); break;
    }
  } else {
    launch_long(ARGS, pairs, stream);
  }
}
