// Exponentials go to a scratch row that stays in cache. The output is written once, by non-temporal stores on x86
// with AVX and by ordinary ones elsewhere.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>
#ifdef __AVX__
#include <immintrin.h>
#endif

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

static void write_scaled(const float* from, float* to, int count, float factor) {
  int i = 0;
#ifdef __AVX__
  for (; i < count && uintptr_t(to + i) % 32 != 0; ++i) to[i] = from[i] * factor;
  const __m256 factors = _mm256_set1_ps(factor);
  for (; i + 8 <= count; i += 8) _mm256_stream_ps(to + i, _mm256_mul_ps(_mm256_loadu_ps(from + i), factors));
  _mm_sfence();
#endif
  for (; i < count; ++i) to[i] = from[i] * factor;
}

static void softmax_row(const float* x, float* y, int cols, float* scratch) {
  const float top = max_of(x, cols);
  double total = 0.0;
  for (int start = 0; start < cols; start += CHUNK) {
    const int end = start + std::min(CHUNK, cols - start);
    float sum = 0.0f;
#pragma omp simd reduction(+ : sum)
    for (int i = start; i < end; ++i) {
      scratch[i] = exp_negative(x[i] - top);
      sum += scratch[i];
    }
    total += sum;
  }
  write_scaled(scratch, y, cols, float(1.0 / total));
}

extern "C" void softmax(const float* x, float* y, int rows, int cols) {
#pragma omp parallel
  {
    std::vector<float> scratch(cols);
#pragma omp for schedule(static)
    for (int row = 0; row < rows; ++row) {
      softmax_row(x + size_t(row) * cols, y + size_t(row) * cols, cols, scratch.data());
    }
  }
}
