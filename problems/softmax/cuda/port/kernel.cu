// A plain port. One block of 256 threads takes a row in three passes: maximum, sum, output.
#include <cuda_runtime.h>

#include <cmath>

constexpr int BLOCK = 256;

// A tree in shared memory. Every thread gets the result.
template <typename Op>
__device__ float block_reduce(float value, Op op) {
  __shared__ float partial[BLOCK];
  partial[threadIdx.x] = value;
  __syncthreads();
  for (int half = BLOCK / 2; half > 0; half /= 2) {
    if (threadIdx.x < half) partial[threadIdx.x] = op(partial[threadIdx.x], partial[threadIdx.x + half]);
    __syncthreads();
  }
  return partial[0];
}

__global__ void softmax_rows(const float* x, float* y, int cols) {
  x += size_t(blockIdx.x) * cols;
  y += size_t(blockIdx.x) * cols;

  float top = -INFINITY;
  for (int i = threadIdx.x; i < cols; i += BLOCK) top = fmaxf(top, x[i]);
  top = block_reduce(top, [](float a, float b) { return fmaxf(a, b); });
  __syncthreads();  // all threads have the maximum before the next reduction starts

  float sum = 0.0f;
  for (int i = threadIdx.x; i < cols; i += BLOCK) sum += expf(x[i] - top);
  sum = block_reduce(sum, [](float a, float b) { return a + b; });

  for (int i = threadIdx.x; i < cols; i += BLOCK) y[i] = expf(x[i] - top) / sum;
}

extern "C" void softmax(const float* x, float* y, int rows, int cols, cudaStream_t stream) {
  if (rows == 0) return;
  softmax_rows<<<rows, BLOCK, 0, stream>>>(x, y, cols);
}
