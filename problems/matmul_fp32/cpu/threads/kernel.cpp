// The loops of the port, with the rows of C shared out among the cores.
#include <algorithm>
#include <cstddef>

extern "C" void matmul(const float* a, const float* b, float* c, int m, int k, int n) {
#pragma omp parallel for schedule(static)
  for (int i = 0; i < m; ++i) {
    float* out = c + size_t(i) * n;
    std::fill_n(out, n, 0.0f);
    for (int p = 0; p < k; ++p) {
      const float factor = a[size_t(i) * k + p];
      const float* row = b + size_t(p) * n;
      for (int j = 0; j < n; ++j) out[j] += factor * row[j];
    }
  }
}
