// A plain port. Heads run in parallel; within one, each query gets its scores, their softmax and the sum of values.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <vector>

// FP16 by its bits, because not every compiler has the type.
static inline float widen(uint16_t half) {
  const uint32_t rest = uint32_t(half & 0x7fff) << 13;
  const bool finite = rest < 0x0f800000;
  const float size = finite ? std::bit_cast<float>(rest) * 0x1p112f : std::bit_cast<float>(rest | 0x7f800000);
  return half & 0x8000 ? -size : size;
}

static inline uint16_t narrow(float value) {
  const uint32_t sign = std::signbit(value) ? 0x8000 : 0, bits = std::bit_cast<uint32_t>(std::fabs(value));
  if (!(std::fabs(value) < 65520.0f)) return sign | (std::isnan(value) ? 0x7e00 : 0x7c00);
  if (std::fabs(value) < 0x1p-14f) return sign | std::lrint(std::fabs(value) * 0x1p24f);
  return sign | (((bits + 0xfff + (bits >> 13 & 1)) >> 13) - (112 << 10));  // to the nearest, ties to even
}

static std::vector<float> widened(const uint16_t* halves, size_t count) {
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = widen(halves[i]);
  return values;
}

static float dot(const float* a, const float* b, int count) {
  float sum = 0.0f;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

extern "C" void attention(const uint16_t* q, const uint16_t* k, const uint16_t* v, uint16_t* out, int heads, int length,
                          int dim) {
  const size_t size = size_t(length) * dim;
  const float scale = 1.0f / std::sqrt(float(dim));
#pragma omp parallel for schedule(static)
  for (int head = 0; head < heads; ++head) {
    const std::vector<float> queries = widened(q + head * size, size);
    const std::vector<float> keys = widened(k + head * size, size);
    const std::vector<float> values = widened(v + head * size, size);
    std::vector<float> scores(length), sum(dim);
    for (size_t i = 0; i < size_t(length); ++i) {
      for (size_t j = 0; j < size_t(length); ++j) scores[j] = dot(&queries[i * dim], &keys[j * dim], dim);
      const float top = *std::max_element(scores.begin(), scores.end());

      float total = 0.0f;
      std::fill(sum.begin(), sum.end(), 0.0f);
      for (size_t j = 0; j < size_t(length); ++j) {
        const float weight = std::exp((scores[j] - top) * scale);
        total += weight;
        for (int d = 0; d < dim; ++d) sum[d] += weight * values[j * dim + d];
      }
      for (int d = 0; d < dim; ++d) out[head * size + i * dim + d] = narrow(sum[d] / total);
    }
  }
}
