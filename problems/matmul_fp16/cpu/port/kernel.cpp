// A plain port: both matrices are widened to FP32, and a row of C is a sum of scaled rows of B.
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

extern "C" void matmul(const uint16_t* a, const uint16_t* b, uint16_t* c, int m, int k, int n) {
  const std::vector<float> left = widened(a, size_t(m) * k), right = widened(b, size_t(k) * n);
#pragma omp parallel for schedule(static)
  for (int i = 0; i < m; ++i) {
    std::vector<float> sum(n);
    for (int p = 0; p < k; ++p) {
      const float factor = left[size_t(i) * k + p];
      for (int j = 0; j < n; ++j) sum[j] += factor * right[size_t(p) * n + j];
    }
    std::transform(sum.begin(), sum.end(), c + size_t(i) * n, narrow);
  }
}
