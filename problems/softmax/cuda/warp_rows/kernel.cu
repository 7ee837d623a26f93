// One warp takes a row in three passes and reduces by shuffles. A block holds WARPS rows.
// tune: WARPS = 4, 8
#include <cuda_runtime.h>

#include <cmath>

__global__ void softmax_rows(const float* __restrict__ x, float* __restrict__ y, int rows, int cols) {
  const int row = blockIdx.x * WARPS + threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  if (row >= rows) return;
  x += size_t(row) * cols;
  y += size_t(row) * cols;

  float top = -INFINITY;
  for (int i = lane; i < cols; i += 32) top = fmaxf(top, x[i]);
  for (int step = 16; step > 0; step /= 2) top = fmaxf(top, __shfl_xor_sync(0xffffffff, top, step));

  // A lane adds thousands of terms, so it carries the rounding error along (Kahan).
  float sum = 0.0f, lost = 0.0f;
  for (int i = lane; i < cols; i += 32) {
    const float term = expf(x[i] - top) - lost;
    const float next = sum + term;
    lost = (next - sum) - term;
    sum = next;
  }
  for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(0xffffffff, sum, step);

  const float inverse = 1.0f / sum;
  for (int i = lane; i < cols; i += 32) y[i] = expf(x[i] - top) * inverse;
}

extern "C" void softmax(const float* x, float* y, int rows, int cols, cudaStream_t stream) {
  if (rows == 0) return;
  softmax_rows<<<(rows + WARPS - 1) / WARPS, 32 * WARPS, 0, stream>>>(x, y, rows, cols);
}
