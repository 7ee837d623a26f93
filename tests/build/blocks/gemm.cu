// One form of kt::gemm, chosen by macros. The epilogues count their work in `tally`, a value for each row.
#include <kt/v1/gemm.cuh>

struct Pairs {
  const float* bias;
  float* tally;
  int m;
  __device__ float2 operator()(float2 v, kt::At at) const {
    atomicAdd(tally + at.batch * m + at.row, 1.f);
    const float2 b = kt::load2(bias + at.col);
    return {v.x + b.x + at.row % 7 + at.batch, v.y + b.y + at.row % 7 + at.batch};
  }
};

struct Tiles {
  const float* bias;
  float* tally;
  int m;
  __device__ void operator()(float (&d)[WIDTH / 2], kt::At at) const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < WIDTH / 2; i++) sums[i / 2 % 2] += d[i], d[i] *= 2;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float sum = kt::warp_sum<4>(sums[half]);
      if (at.row + 8 * half < m && kt::lane_id() % 4 == 0) atomicAdd(tally + at.batch * m + at.row + 8 * half, sum);
    }
  }
};

struct Both {
  const float* bias;
  float* tally;
  int m;
  __device__ void operator()(float (&d)[WIDTH / 2], kt::At at) const { Tiles{bias, tally, m}(d, at); }
  __device__ float2 operator()(float2 v, kt::At at) const { return Pairs{bias, tally, m}(v, at); }
};

extern "C" void run(const void* a, const void* b, void* c, const float* bias, float* tally, int m, int n, int k,
                    int batch, int lda, int ldb, int ldc, bool one_b, cudaStream_t stream) {
  kt::Gemm g{m, n, k, batch, lda, ldb, ldc};
  if (one_b) g.stride_b = 0, g.dependent = true;
  kt::gemm<kt::LAYOUT_A, kt::LAYOUT_B, WIDTH, BLOCKS>((const IN*)a, (const IN*)b, OUT, g, stream, EPILOGUE);
}
