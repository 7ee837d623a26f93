// Each thread sums tiles of ROWS rows by two vectors in registers, reading B in place.
// tune: ROWS = 6, 4
#include <algorithm>
#include <cstddef>

// The compiler maps these vectors to what the processor has: AVX-512, AVX, SSE or NEON.
#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

constexpr int COLS = 2 * LANES;  // of a tile

// A ROWS x COLS tile of C, summed in registers. Only its first `rows` rows lie inside C.
static void multiply_tile(const float* a, const float* b, float* c, int k, int n, int rows) {
  const float* a_row[ROWS];
  for (int i = 0; i < ROWS; ++i) a_row[i] = a + size_t(std::min(i, rows - 1)) * k;

  Vector sum[ROWS][2] = {};
  for (int p = 0; p < k; ++p) {
    const Vector* b_row = reinterpret_cast<const Vector*>(b + size_t(p) * n);
    const Vector left = b_row[0], right = b_row[1];
#pragma GCC unroll 16
    for (int i = 0; i < ROWS; ++i) {
      sum[i][0] += a_row[i][p] * left;
      sum[i][1] += a_row[i][p] * right;
    }
  }

  float tile[ROWS][COLS];
#pragma GCC unroll 16
  for (int i = 0; i < ROWS; ++i) {
    *reinterpret_cast<Vector*>(tile[i]) = sum[i][0];
    *reinterpret_cast<Vector*>(tile[i] + LANES) = sum[i][1];
  }
  for (int i = 0; i < rows; ++i) {
    for (int j = 0; j < COLS; ++j) c[size_t(i) * n + j] = tile[i][j];
  }
}

extern "C" void matmul(const float* a, const float* b, float* c, int m, int k, int n) {
#pragma omp parallel for schedule(static)
  for (int i = 0; i < m; i += ROWS) {
    const int rows = std::min(ROWS, m - i);
    int j = 0;
    for (; j + COLS <= n; j += COLS) multiply_tile(a + size_t(i) * k, b + j, c + size_t(i) * n + j, k, n, rows);
    for (; j < n; ++j) {
      for (size_t row = i; row < size_t(i + rows); ++row) {
        float sum = 0.0f;
        for (size_t p = 0; p < size_t(k); ++p) sum += a[row * k + p] * b[p * n + j];
        c[row * n + j] = sum;
      }
    }
  }
}
