// The three passes of the port with less arithmetic: __expf, one division a thread, reductions by shuffles.
// tune: BLOCK = 512, 256, 1024
#include <cuda_runtime.h>

#include <cmath>

// Every thread gets the result. `of_warp` holds one value a warp.
template <typename Op>
__device__ float block_reduce(float value, float neutral, float* of_warp, Op op) {
  const int lane = threadIdx.x % 32;
  for (int step = 16; step > 0; step /= 2) value = op(value, __shfl_xor_sync(0xffffffff, value, step));
  if (lane == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = lane < BLOCK / 32 ? of_warp[lane] : neutral;
  for (int step = 16; step > 0; step /= 2) value = op(value, __shfl_xor_sync(0xffffffff, value, step));
  return value;
}

__global__ void __launch_bounds__(BLOCK) softmax_rows(const float* __restrict__ x, float* __restrict__ y, int cols) {
  __shared__ float maxima[BLOCK / 32], sums[BLOCK / 32];
  x += size_t(blockIdx.x) * cols;
  y += size_t(blockIdx.x) * cols;

  float top = -INFINITY;
  for (int i = threadIdx.x; i < cols; i += BLOCK) top = fmaxf(top, x[i]);
  top = block_reduce(top, -INFINITY, maxima, [](float a, float b) { return fmaxf(a, b); });

  float sum = 0.0f;
  for (int i = threadIdx.x; i < cols; i += BLOCK) sum += __expf(x[i] - top);
  const float inverse = 1.0f / block_reduce(sum, 0.0f, sums, [](float a, float b) { return a + b; });

  for (int i = threadIdx.x; i < cols; i += BLOCK) y[i] = __expf(x[i] - top) * inverse;
}

extern "C" void softmax(const float* x, float* y, int rows, int cols, cudaStream_t stream) {
  if (rows == 0) return;
  softmax_rows<<<rows, BLOCK, 0, stream>>>(x, y, cols);
}
