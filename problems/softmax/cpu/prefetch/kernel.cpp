// While a row's exponentials keep the vector unit busy, prefetches bring in the next row, STEP values at a time.
// tune: STEP = 128, 64, 256
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

constexpr int LINE = 16;  // floats in a cache line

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

// Independent running maxima, so that no comparison waits for the one before.
static float max_of(const float* x, int count) {
  constexpr int LANES = 32;
  float tops[LANES];
  std::fill_n(tops, LANES, -INFINITY);
  int i = 0;
  for (; i + LANES <= count; i += LANES) {
#pragma omp simd
    for (int k = 0; k < LANES; ++k) tops[k] = x[i + k] > tops[k] ? x[i + k] : tops[k];
  }
  for (; i < count; ++i) tops[0] = std::max(tops[0], x[i]);
  return *std::max_element(tops, tops + LANES);
}

static void softmax_row(const float* x, float* y, int cols, const float* next_x, float* next_y) {
  const float top = max_of(x, cols);

  double total = 0.0;
  int start = 0;
  for (; start + STEP <= cols; start += STEP) {
    for (int i = start; i < start + STEP; i += LINE) {
      __builtin_prefetch(next_x + i, 0, 2);
      __builtin_prefetch(next_y + i, 1, 2);
    }
    float sum = 0.0f;
#pragma omp simd reduction(+ : sum)
    for (int i = start; i < start + STEP; ++i) {
      y[i] = exp_negative(x[i] - top);
      sum += y[i];
    }
    total += sum;
  }
  for (int i = start; i < cols; ++i) {
    y[i] = exp_negative(x[i] - top);
    total += y[i];
  }

  const float inverse = float(1.0 / total);
#pragma omp simd
  for (int i = 0; i < cols; ++i) y[i] *= inverse;
}

extern "C" void softmax(const float* x, float* y, int rows, int cols) {
#pragma omp parallel for schedule(static)
  for (int row = 0; row < rows; ++row) {
    const size_t here = size_t(row) * cols, next = size_t(std::min(row + 1, rows - 1)) * cols;
    softmax_row(x + here, y + here, cols, x + next, y + next);
  }
}
