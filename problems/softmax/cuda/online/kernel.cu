// One block a row, two passes: the maximum and the sum come from one read, by rescaling the sum as the maximum grows.
// tune: BLOCK = 512, 256, 1024
#include <cuda_runtime.h>

#include <cfloat>
#include <cmath>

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

__global__ void __launch_bounds__(BLOCK) softmax_rows(const float* __restrict__ x, float* __restrict__ y, int cols) {
  x += size_t(blockIdx.x) * cols;
  y += size_t(blockIdx.x) * cols;

  Stats own = no_values();
#pragma unroll 4
  for (int i = threadIdx.x; i < cols; i += BLOCK) own = merge(own, {x[i], 1.0f});
  const Stats row = block_merge(own);

  const float inverse = 1.0f / row.sum;
#pragma unroll 4
  for (int i = threadIdx.x; i < cols; i += BLOCK) y[i] = __expf(x[i] - row.max) * inverse;
}

extern "C" void softmax(const float* x, float* y, int rows, int cols, cudaStream_t stream) {
  if (rows == 0) return;
  softmax_rows<<<rows, BLOCK, 0, stream>>>(x, y, cols);
}
