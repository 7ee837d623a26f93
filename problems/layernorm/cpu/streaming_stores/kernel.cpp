// Samples in parallel, two passes. The output goes out by non-temporal stores on x86 with AVX, and by ordinary ones
// elsewhere.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#ifdef __AVX__
#include <immintrin.h>
#endif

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

static void write_row(const float* x, const float* weight, const float* bias, float* y, long size, Stats s) {
  const auto output = [s](auto value, auto factor, auto offset) {
    return (value - s.mean_high - s.mean_low) * s.scale * factor + offset;
  };
  long i = 0;
#ifdef __AVX__
  for (; i < size && uintptr_t(y + i) % 32 != 0; ++i) y[i] = output(x[i], weight[i], bias[i]);
  for (; i + 8 <= size; i += 8) {
    _mm256_stream_ps(y + i, output(_mm256_loadu_ps(x + i), _mm256_loadu_ps(weight + i), _mm256_loadu_ps(bias + i)));
  }
  _mm_sfence();
#endif
  for (; i < size; ++i) y[i] = output(x[i], weight[i], bias[i]);
}

extern "C" void layernorm(const float* x, const float* weight, const float* bias, float* y, int rows, long size,
                          double eps) {
#pragma omp parallel for schedule(static)
  for (int row = 0; row < rows; ++row) {
    write_row(x + row * size, weight, bias, y + row * size, size, stats_of(x + row * size, size, eps));
  }
}
