// A plain port. Rows run in parallel, each through linear, ReLU, linear and LayerNorm in FP32.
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

extern "C" void mlp_norm(const uint16_t* x, const uint16_t* up_weight, const uint16_t* up_bias,
                         const uint16_t* down_weight, const uint16_t* down_bias, const uint16_t* norm_weight,
                         const uint16_t* norm_bias, uint16_t* y, int rows, int features, int hidden, float eps) {
  const std::vector<float> up = widened(up_weight, size_t(hidden) * features);
  const std::vector<float> down = widened(down_weight, size_t(features) * hidden);
#pragma omp parallel for schedule(static)
  for (int row = 0; row < rows; ++row) {
    const std::vector<float> in = widened(x + size_t(row) * features, features);
    std::vector<float> active(hidden), out(features);
    for (int h = 0; h < hidden; ++h) {
      active[h] = std::max(dot(in.data(), &up[size_t(h) * features], features) + widen(up_bias[h]), 0.0f);
    }

    float mean = 0.0f, variance = 0.0f;
    for (int f = 0; f < features; ++f) {
      out[f] = dot(active.data(), &down[size_t(f) * hidden], hidden) + widen(down_bias[f]);
      mean += out[f] / features;
    }
    for (int f = 0; f < features; ++f) variance += (out[f] - mean) * (out[f] - mean) / features;

    const float scale = 1.0f / std::sqrt(variance + eps);
    for (int f = 0; f < features; ++f) {
      y[size_t(row) * features + f] = narrow((out[f] - mean) * scale * widen(norm_weight[f]) + widen(norm_bias[f]));
    }
  }
}
