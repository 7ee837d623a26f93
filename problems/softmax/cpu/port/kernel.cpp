// A plain port on one thread. Each row takes three passes: maximum, exponentials and their sum, scaling.
#include <algorithm>
#include <cmath>
#include <cstddef>

static void softmax_row(const float* x, float* y, int cols) {
  float top = -INFINITY;
  for (int i = 0; i < cols; ++i) top = std::max(top, x[i]);

  double sum = 0.0;
  for (int i = 0; i < cols; ++i) {
    y[i] = std::exp(x[i] - top);
    sum += y[i];
  }

  const float inverse = float(1.0 / sum);
  for (int i = 0; i < cols; ++i) y[i] *= inverse;
}

extern "C" void softmax(const float* x, float* y, int rows, int cols) {
  for (int row = 0; row < rows; ++row) softmax_row(x + size_t(row) * cols, y + size_t(row) * cols, cols);
}
