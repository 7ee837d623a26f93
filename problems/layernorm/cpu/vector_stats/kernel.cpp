// Samples in parallel, two passes: vectorized statistics, then the output in FP32.
#include <algorithm>
#include <cmath>
#include <numeric>

// The mean is split in two floats, so that a large mean costs no accuracy.
struct Stats {
  float mean_high, mean_low, scale;
};

// One pass. Sums are taken around the first value and in FP64, so the variance does not cancel. The lanes are
// independent sums, which the compiler maps to whatever vectors the processor has.
static Stats stats_of(const float* x, long size, double eps) {
  constexpr int LANES = 16;
  const double shift = x[0];
  double sums[LANES] = {}, squares[LANES] = {};
  long i = 0;
  for (; i + LANES <= size; i += LANES) {
#pragma omp simd
    for (int k = 0; k < LANES; ++k) {
      const double offset = x[i + k] - shift;
      sums[k] += offset;
      squares[k] += offset * offset;
    }
  }
  double sum = std::accumulate(sums, sums + LANES, 0.0), square = std::accumulate(squares, squares + LANES, 0.0);
  for (; i < size; ++i) {
    sum += x[i] - shift;
    square += (x[i] - shift) * (x[i] - shift);
  }
  const double mean = shift + sum / size, variance = std::max(square / size - (sum / size) * (sum / size), 0.0);
  return {float(mean), float(mean - float(mean)), float(1.0 / std::sqrt(variance + eps))};
}

extern "C" void layernorm(const float* x, const float* weight, const float* bias, float* y, int rows, long size,
                          double eps) {
#pragma omp parallel for schedule(static)
  for (int row = 0; row < rows; ++row) {
    const float* in = x + row * size;
    float* out = y + row * size;
    const Stats s = stats_of(in, size, eps);
#pragma omp simd
    for (long i = 0; i < size; ++i) out[i] = (in[i] - s.mean_high - s.mean_low) * s.scale * weight[i] + bias[i];
  }
}
