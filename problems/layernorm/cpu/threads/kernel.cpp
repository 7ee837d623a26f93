// The three passes of the port, with the samples shared out among the cores.
#include <cmath>

static void normalize_row(const float* x, const float* weight, const float* bias, float* y, long size, double eps) {
  double mean = 0.0, variance = 0.0;
  for (long i = 0; i < size; ++i) mean += x[i];
  mean /= size;
  for (long i = 0; i < size; ++i) variance += (x[i] - mean) * (x[i] - mean);
  const double scale = 1.0 / std::sqrt(variance / size + eps);
  for (long i = 0; i < size; ++i) y[i] = float((x[i] - mean) * scale) * weight[i] + bias[i];
}

extern "C" void layernorm(const float* x, const float* weight, const float* bias, float* y, int rows, long size,
                          double eps) {
#pragma omp parallel for schedule(static)
  for (int row = 0; row < rows; ++row) normalize_row(x + row * size, weight, bias, y + row * size, size, eps);
}
