// A direct convolution. Each position of the output sums all its filters at once; output rows run in parallel.
#include <algorithm>
#include <vector>

struct Shape {
  int channels, height, width, filters, size, stride, padding;
};

// From [filter][tap] to [tap][filter], so that the innermost loop runs along memory.
static std::vector<float> by_tap(const float* weight, Shape s) {
  const size_t taps = size_t(s.channels) * s.size * s.size;
  std::vector<float> turned(taps * s.filters);
  for (int f = 0; f < s.filters; ++f) {
    for (size_t tap = 0; tap < taps; ++tap) turned[tap * s.filters + f] = weight[f * taps + tap];
  }
  return turned;
}

// All filters at one position of the output.
static void convolve_at(const float* image, const float* weight, const float* bias, Shape s, int row, int col,
                        float* __restrict__ sum) {
  const int top = row * s.stride - s.padding, left = col * s.stride - s.padding;
  std::fill_n(sum, s.filters, 0.0f);
  for (size_t c = 0; c < size_t(s.channels); ++c) {
    for (int i = std::max(0, -top); i < std::min(s.size, s.height - top); ++i) {
      for (int j = std::max(0, -left); j < std::min(s.size, s.width - left); ++j) {
        const float value = image[(c * s.height + top + i) * s.width + left + j];
        const float* taps = weight + ((c * s.size + i) * s.size + j) * s.filters;
        for (int f = 0; f < s.filters; ++f) sum[f] += value * taps[f];
      }
    }
  }
  for (int f = 0; f < s.filters; ++f) sum[f] += bias[f];
}

extern "C" void conv2d(const float* x, const float* weight, const float* bias, float* y, int batch, int channels,
                       int height, int width, int filters, int out_height, int out_width, int size, int stride,
                       int padding) {
  const Shape shape{channels, height, width, filters, size, stride, padding};
  const std::vector<float> turned = by_tap(weight, shape);
#pragma omp parallel for collapse(2) schedule(static)
  for (int n = 0; n < batch; ++n) {
    for (int row = 0; row < out_height; ++row) {
      std::vector<float> sum(filters);
      for (int col = 0; col < out_width; ++col) {
        convolve_at(x + size_t(n) * channels * height * width, turned.data(), bias, shape, row, col, sum.data());
        for (int f = 0; f < filters; ++f) y[((size_t(n) * filters + f) * out_height + row) * out_width + col] = sum[f];
      }
    }
  }
}
