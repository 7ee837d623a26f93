// A thread copies a panel of B, two vectors wide, into a contiguous block, then sums all the tiles of C below it in
// registers, ROWS rows at a time.
// tune: ROWS = 6, 4
#include <algorithm>
#include <cstddef>
#include <vector>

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

struct alignas(4 * LANES) PanelRow {
  float values[COLS];
};

// A ROWS x COLS tile of C, summed in registers. Only `rows` x `cols` of it lies inside C.
static void multiply_tile(const float* a, const PanelRow* panel, float* c, int k, int n, int rows, int cols) {
  const float* a_row[ROWS];
  for (int i = 0; i < ROWS; ++i) a_row[i] = a + size_t(std::min(i, rows - 1)) * k;

  Vector sum[ROWS][2] = {};
  for (int p = 0; p < k; ++p) {
    const Vector* b_row = reinterpret_cast<const Vector*>(panel[p].values);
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
    for (int j = 0; j < cols; ++j) c[size_t(i) * n + j] = tile[i][j];
  }
}

extern "C" void matmul(const float* a, const float* b, float* c, int m, int k, int n) {
#pragma omp parallel
  {
    std::vector<PanelRow> panel(k);
#pragma omp for schedule(static)
    for (int j = 0; j < n; j += COLS) {
      const int cols = std::min(COLS, n - j);
      for (int p = 0; p < k; ++p) {
        for (int q = 0; q < COLS; ++q) panel[p].values[q] = q < cols ? b[size_t(p) * n + j + q] : 0.0f;
      }
      for (int i = 0; i < m; i += ROWS) {
        multiply_tile(a + size_t(i) * k, panel.data(), c + size_t(i) * n + j, k, n, std::min(ROWS, m - i), cols);
      }
    }
  }
}
