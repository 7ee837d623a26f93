// Two passes on one thread: the maximum and the sum come from one read, by rescaling the sum as the maximum grows.
#include <cfloat>
#include <cmath>
#include <cstddef>

static void softmax_row(const float* x, float* y, int cols) {
  float top = -FLT_MAX;  // not -inf, because -inf minus -inf would be NaN
  double sum = 0.0;
  for (int i = 0; i < cols; ++i) {
    if (x[i] > top) {
      sum *= std::exp(double(top) - x[i]);
      top = x[i];
    }
    sum += std::exp(x[i] - top);
  }

  const float inverse = float(1.0 / sum);
  for (int i = 0; i < cols; ++i) y[i] = std::exp(x[i] - top) * inverse;
}

extern "C" void softmax(const float* x, float* y, int rows, int cols) {
  for (int row = 0; row < rows; ++row) softmax_row(x + size_t(row) * cols, y + size_t(row) * cols, cols);
}
