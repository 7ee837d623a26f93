// Rows in parallel, with an inline exponential so that the compiler vectorizes all three passes.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

constexpr int CHUNK = 2048;  // values summed in FP32 before they join the FP64 total

// exp(x) for x <= 0 as 2^n * exp(r), with |r| <= ln(2)/2. It has no call and no branch, so loops around it vectorize.
static inline float exp_negative(float x) {
  constexpr float ROUND = 12582912.0f + 127.0f;  // adding it leaves n + 127 in the low bits
  const float shifted = x * 1.44269504f + ROUND;
  const float n = shifted - ROUND;
  const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln(2) in two parts keeps r exact
  const float high_terms = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720));
  const float series = 1 + r * (1 + r * (1.0f / 2 + r * (1.0f / 6 + r * high_terms)));
  const float result = series * __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, shifted) << 23);
  const uint32_t keep = x < -87.0f ? 0u : ~0u;  // below that, 2^n is no normal float
  return __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, result) & keep);
}

static void softmax_row(const float* x, float* y, int cols) {
  float top = -INFINITY;
#pragma omp simd reduction(max : top)
  for (int i = 0; i < cols; ++i) top = x[i] > top ? x[i] : top;

  double total = 0.0;
  for (int start = 0; start < cols; start += CHUNK) {
    const int end = start + std::min(CHUNK, cols - start);
    float sum = 0.0f;
#pragma omp simd reduction(+ : sum)
    for (int i = start; i < end; ++i) {
      y[i] = exp_negative(x[i] - top);
      sum += y[i];
    }
    total += sum;
  }

  const float inverse = float(1.0 / total);
#pragma omp simd
  for (int i = 0; i < cols; ++i) y[i] *= inverse;
}

extern "C" void softmax(const float* x, float* y, int rows, int cols) {
#pragma omp parallel for schedule(static)
  for (int row = 0; row < rows; ++row) softmax_row(x + size_t(row) * cols, y + size_t(row) * cols, cols);
}
