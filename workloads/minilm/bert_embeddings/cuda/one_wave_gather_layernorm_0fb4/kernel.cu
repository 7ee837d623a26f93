// Gather + add + LayerNorm in one resident wave (16 warps an SM), without shared memory.
// A warp owns one position and 2 to 32 batch rows. Position + type, gamma and beta stay in its registers
// (12 values a lane). Rows are normalized in pairs while up to DEPTH further rows are in flight.
// tune: DEPTH = 4, 8, 2
// tune: STREAM = 0, 1
// tune: WARPS = 8, 4, 16
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cstdint>
#include <kt/v1/core.cuh>

constexpr int BATCH = 256;
constexpr int WIDTH = 384;
constexpr int VECS = WIDTH / 4;  // 8-byte vectors in a row
constexpr int SM_WARPS = 16;
constexpr unsigned ALL = 0xffffffffu;

struct Row {
  uint2 part[3];
};

// The loads are volatile so that they are issued in the order written.
__device__ __forceinline__ unsigned load_index(const long long* p) {
  unsigned v;  // a valid index lies in the low word
  asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(v) : "l"(p));
  return v;
}

__device__ __forceinline__ Row load_row(const uint2* p) {
  Row r;
#pragma unroll
  for (int j = 0; j < 3; j++)
    asm volatile("ld.global.nc.v2.u32 {%0, %1}, [%2];" : "=r"(r.part[j].x), "=r"(r.part[j].y) : "l"(p + 32 * j));
  return r;
}

__device__ __forceinline__ float2 to_floats(unsigned bits) {
  return __half22float2(*reinterpret_cast<const __half2*>(&bits));
}

__device__ __forceinline__ unsigned to_halves(float a, float b) {
  const __half2 h = __floats2half2_rn(a, b);
  return *reinterpret_cast<const unsigned*>(&h);
}

__device__ __forceinline__ void widen(const Row& r, float (&v)[12]) {
#pragma unroll
  for (int j = 0; j < 3; j++) {
    const float2 a = to_floats(r.part[j].x), b = to_floats(r.part[j].y);
    v[4 * j] = a.x;
    v[4 * j + 1] = a.y;
    v[4 * j + 2] = b.x;
    v[4 * j + 3] = b.y;
  }
}

// Lanes 0-15 get the mean and variance of row a, lanes 16-31 those of row b.
__device__ __forceinline__ void pair_moments(const float (&a)[12], const float (&b)[12], bool upper, float& mean,
                                             float& var) {
  float sa = a[0], sb = b[0], qa = a[0] * a[0], qb = b[0] * b[0];
#pragma unroll
  for (int k = 1; k < 12; k++) {
    sa += a[k];
    sb += b[k];
    qa = fmaf(a[k], a[k], qa);
    qb = fmaf(b[k], b[k], qb);
  }
  float s = (upper ? sb : sa) + __shfl_xor_sync(ALL, upper ? sa : sb, 16);
  float q = (upper ? qb : qa) + __shfl_xor_sync(ALL, upper ? qa : qb, 16);
#pragma unroll
  for (int step = 8; step > 0; step >>= 1) {
    s += __shfl_xor_sync(ALL, s, step);
    q += __shfl_xor_sync(ALL, q, step);
  }
  mean = s * (1.0f / WIDTH);
  var = fmaf(-mean, mean, q * (1.0f / WIDTH));
}

__device__ __forceinline__ void store_row(uint2* p, const float (&v)[12], float scale, float shift,
                                          const float (&gamma)[12], const float (&beta)[12]) {
#pragma unroll
  for (int j = 0; j < 3; j++) {
    float y[4];
#pragma unroll
    for (int k = 0; k < 4; k++) y[k] = fmaf(fmaf(v[4 * j + k], scale, shift), gamma[4 * j + k], beta[4 * j + k]);
    const uint2 packed = make_uint2(to_halves(y[0], y[1]), to_halves(y[2], y[3]));
#if STREAM
    __stcs(p + 32 * j, packed);
#else
    p[32 * j] = packed;
#endif
  }
}

// `rows` is a power of two from D to 32.
template <int D>
__global__ void __launch_bounds__(32 * WARPS, SM_WARPS / WARPS)
embed_layer_norm(const long long* __restrict__ ids, const long long* __restrict__ position_ids,
                 const long long* __restrict__ type_ids, const uint2* __restrict__ words,
                 const uint2* __restrict__ positions, const uint2* __restrict__ types,
                 const uint2* __restrict__ norm_weight, const uint2* __restrict__ norm_bias, uint2* __restrict__ out,
                 int length, int rows, float eps) {
  const unsigned lane = threadIdx.x & 31;
  const unsigned s = blockIdx.x * WARPS + __shfl_sync(ALL, threadIdx.x >> 5, 0);
  if (s >= (unsigned)length) return;
  const unsigned first = blockIdx.y * rows;

  // First trip: the ids, and all that the position needs if the buffers hold their usual values.
  const unsigned id = load_index(ids + ((first + (lane & (rows - 1))) * length + s));
  const unsigned position = load_index(position_ids + s);
  const unsigned usual_type = load_index(type_ids + s);
  Row position_row = load_row(positions + (s * VECS + lane));
  Row type_row = load_row(types + lane);
  const Row gamma_row = load_row(norm_weight + lane);
  const Row beta_row = load_row(norm_bias + lane);

  // Second trip: the first word rows.
  words += lane;
  Row ring[D];
#pragma unroll
  for (int i = 0; i < D; i++) ring[i] = load_row(words + (size_t)__shfl_sync(ALL, id, i) * VECS);

  if (__builtin_expect(position != s || usual_type != 0, 0)) {
    const unsigned type = load_index(type_ids + position);
    position_row = load_row(positions + (position * VECS + lane));
    type_row = load_row(types + (type * VECS + lane));
  }

  float base[12], gamma[12], beta[12];
  {
    float t[12];
    widen(position_row, base);
    widen(type_row, t);
#pragma unroll
    for (int k = 0; k < 12; k++) base[k] += t[k];
  }
  widen(gamma_row, gamma);
  widen(beta_row, beta);

  const bool upper = lane >= 16;
  const unsigned pitch = length * VECS;
  uint2* to = out + ((first * length + s) * VECS + lane);

#pragma unroll 1
  for (int next = D; next <= rows; next += D) {
#pragma unroll
    for (int i = 0; i < D; i += 2) {
      float a[12], b[12];
      widen(ring[i], a);
      widen(ring[i + 1], b);
#pragma unroll
      for (int k = 0; k < 12; k++) {
        a[k] += base[k];
        b[k] += base[k];
      }
      const unsigned id_a = __shfl_sync(ALL, id, (next + i) & 31);
      const unsigned id_b = __shfl_sync(ALL, id, (next + i + 1) & 31);
      if (next < rows) {
        ring[i] = load_row(words + (size_t)id_a * VECS);
        ring[i + 1] = load_row(words + (size_t)id_b * VECS);
      }

      // One pass suffices unless the mean dwarfs the deviation. Then centre the rows and repeat.
      float mean, var;
#pragma unroll 1
      for (int pass = 0;; pass++) {
        pair_moments(a, b, upper, mean, var);
        const bool off_centre = __any_sync(ALL, mean * mean > 16.0f * var);
        if (__builtin_expect(!off_centre || pass == 2, 1)) break;
        const float mean_a = __shfl_sync(ALL, mean, 0), mean_b = __shfl_sync(ALL, mean, 16);
#pragma unroll
        for (int k = 0; k < 12; k++) {
          a[k] -= mean_a;
          b[k] -= mean_b;
        }
      }

      const float scale = rsqrtf((var < 0.0f ? 0.0f : var) + eps);
      const float shift = -mean * scale;
      const float scale_a = __shfl_sync(ALL, scale, 0), shift_a = __shfl_sync(ALL, shift, 0);
      const float scale_b = __shfl_sync(ALL, scale, 16), shift_b = __shfl_sync(ALL, shift, 16);
      store_row(to, a, scale_a, shift_a, gamma, beta);
      store_row(to + pitch, b, scale_b, shift_b, gamma, beta);
      to += 2 * pitch;
    }
  }
}

extern "C" void bert_embeddings(const void* ids, const void* position_ids, const void* type_ids, const half* words,
                                const half* positions, const half* types, const half* norm_weight,
                                const half* norm_bias, half* out, int length, float eps, cudaStream_t stream) {
  const int columns = (length + WARPS - 1) / WARPS;
  const int resident = kt::sm_count() * (SM_WARPS / WARPS);
  int rows = 2;
  while (rows < 32 && columns * (BATCH / rows) > resident) rows *= 2;

  const int depth = rows < DEPTH ? rows : DEPTH;
  auto function = embed_layer_norm<2>;
  if (depth == 4) function = embed_layer_norm<4>;
#if DEPTH == 8
  if (depth == 8) function = embed_layer_norm<8>;
#endif
  function<<<dim3(columns, BATCH / rows), 32 * WARPS, 0, stream>>>(
      (const long long*)ids, (const long long*)position_ids, (const long long*)type_ids, (const uint2*)words,
      (const uint2*)positions, (const uint2*)types, (const uint2*)norm_weight, (const uint2*)norm_bias, (uint2*)out,
      length, rows, eps);
}
