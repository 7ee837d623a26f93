// Online softmax, one block a row, with 16-byte accesses. The second pass runs backwards to meet what L2 still holds.
// tune: BLOCK = 1024, 512, 256
#include <cuda_runtime.h>

#include <cfloat>
#include <cmath>
#include <cstdint>

// The maximum of some values, and the sum of exp(value - max) over them.
struct Stats {
  float max;
  float sum;
};

// Starts at -FLT_MAX, because -inf minus -inf would be NaN.
__device__ __forceinline__ Stats no_values() { return {-FLT_MAX, 0.0f}; }

__device__ __forceinline__ Stats merge(Stats a, Stats b) {
  const float top = fmaxf(a.max, b.max);
  return {top, a.sum * __expf(a.max - top) + b.sum * __expf(b.max - top)};
}

// Every lane gets the result.
__device__ __forceinline__ Stats warp_merge(Stats own) {
  float top = own.max;
  for (int step = 16; step > 0; step /= 2) top = fmaxf(top, __shfl_xor_sync(0xffffffff, top, step));
  float sum = own.sum * __expf(own.max - top);
  for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(0xffffffff, sum, step);
  return {top, sum};
}

// Every thread gets the result.
__device__ __forceinline__ Stats block_merge(Stats own) {
  __shared__ Stats of_warp[BLOCK / 32];
  const int lane = threadIdx.x % 32;
  own = warp_merge(own);
  if (lane == 0) of_warp[threadIdx.x / 32] = own;
  __syncthreads();
  return warp_merge(lane < BLOCK / 32 ? of_warp[lane] : no_values());
}

// W floats that move in one access: 4 where rows are 16-byte aligned, else 1.
template <int W>
struct alignas(4 * W) Pack {
  float v[W];
};

template <int W>
__device__ __forceinline__ Stats stats_of(Pack<W> pack) {
  Stats stats = no_values();
  for (int k = 0; k < W; ++k) stats.max = fmaxf(stats.max, pack.v[k]);
  for (int k = 0; k < W; ++k) stats.sum += __expf(pack.v[k] - stats.max);
  return stats;
}

template <int W>
__device__ __forceinline__ Pack<W> normalized(Pack<W> pack, float row_max, float inverse_sum) {
  for (int k = 0; k < W; ++k) pack.v[k] = __expf(pack.v[k] - row_max) * inverse_sum;
  return pack;
}

template <int W>
__global__ void __launch_bounds__(BLOCK) softmax_rows(const float* __restrict__ x, float* __restrict__ y, int cols) {
  const auto* in = reinterpret_cast<const Pack<W>*>(x + size_t(blockIdx.x) * cols);
  auto* out = reinterpret_cast<Pack<W>*>(y + size_t(blockIdx.x) * cols);
  const int packs = cols / W;
  const int thread = threadIdx.x;

  Stats own = no_values();
#pragma unroll 4
  for (int i = thread; i < packs; i += BLOCK) own = merge(own, stats_of(in[i]));
  const Stats row = block_merge(own);

  const float inverse = 1.0f / row.sum;
#pragma unroll 4
  for (int i = packs - 1 - thread; i >= 0; i -= BLOCK) out[i] = normalized(in[i], row.max, inverse);
}

extern "C" void softmax(const float* x, float* y, int rows, int cols, cudaStream_t stream) {
  if (rows == 0) return;
  const bool aligned = cols % 4 == 0 && (uintptr_t(x) | uintptr_t(y)) % 16 == 0;
  if (aligned) {
    softmax_rows<4><<<rows, BLOCK, 0, stream>>>(x, y, cols);
  } else {
    softmax_rows<1><<<rows, BLOCK, 0, stream>>>(x, y, cols);
  }
}
