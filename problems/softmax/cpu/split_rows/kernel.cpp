// All threads work on one row at a time, a slice each, and meet at a barrier after each reduction.
#include <algorithm>
#include <cmath>
#include <cstddef>

static void softmax_row(const float* x, float* y, int cols) {
  float top = -INFINITY;
  double sum = 0.0;
#pragma omp parallel
  {
#pragma omp for schedule(static) reduction(max : top)
    for (int i = 0; i < cols; ++i) top = std::max(top, x[i]);

#pragma omp for schedule(static) reduction(+ : sum)
    for (int i = 0; i < cols; ++i) {
      y[i] = std::exp(x[i] - top);
      sum += y[i];
    }

    const float inverse = float(1.0 / sum);
#pragma omp for schedule(static) nowait
    for (int i = 0; i < cols; ++i) y[i] *= inverse;
  }
}

extern "C" void softmax(const float* x, float* y, int rows, int cols) {
  for (int row = 0; row < rows; ++row) softmax_row(x + size_t(row) * cols, y + size_t(row) * cols, cols);
}
