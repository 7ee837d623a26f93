// wgmma at every N: c[0] = a x b' with both in shared memory, and c[1] = a x v with a in registers and v transposed.
#include <kt/v1/mma.cuh>
#include <kt/v1/wgmma.cuh>

template <int N>
__global__ void products(const __grid_constant__ CUtensorMap a, const __grid_constant__ CUtensorMap b,
                         const __grid_constant__ CUtensorMap v, float* c) {
  extern __shared__ __align__(1024) unsigned char shared[];
  const uint32_t tile_a = kt::shared_address(shared), tile_b = tile_a + 8192, tile_v = tile_b + 32768;
  const uint32_t bar = tile_v + 32768;
  const int warp = kt::warp_id(), lane = kt::lane_id();
  if (threadIdx.x == 0) kt::bar_init(bar, 1);
  __syncthreads();
  if (threadIdx.x == 0) {
    kt::bar_expect(bar, bar - tile_a);
    kt::tma_load(tile_a, a, bar, 0, 0);
    kt::tma_load(tile_b, b, bar, 0, 0);
    for (int i = 0; i < 4; i++) kt::tma_load(tile_v + 8192 * i, v, bar, 64 * i, 0);
  }
  __syncwarp();
  kt::bar_wait(bar, 0);
  uint32_t held[16];
  for (int k = 0; k < 4; k++)
    kt::ldmatrix(held + 4 * k, tile_a + kt::swizzled(16 * warp + lane % 16, 32 * k + lane / 16 * 16));
  float d[N / 2] = {};
#pragma unroll
  for (int form = 0; form < 2; form++) {
    kt::pin(d);
    kt::wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; k++) {
      if (form == 0) kt::wgmma<IN>(d, kt::k_major(tile_a).step(k), kt::k_major(tile_b).step(k), k > 0);
      else kt::wgmma<IN>(d, held + 4 * k, kt::transposed(tile_v).step(k), k > 0);
    }
    kt::wgmma_commit();
    kt::wgmma_wait();
    kt::pin(d);
    float* own = c + (64 * form + 16 * warp + lane / 4) * N + 2 * (lane % 4);
#pragma unroll
    for (int i = 0; i < N / 2; i++) own[8 * (i / 2 % 2) * N + 8 * (i / 4) + i % 2] = d[i];
  }
}

template <int N = 16>
void run_at(int n, const CUtensorMap& a, const CUtensorMap& b, const CUtensorMap& v, float* c, cudaStream_t stream) {
  if (n == N) kt::launch(products<N>, {1, 128, 8192 + 2 * 32768 + 8}, stream, a, b, v, c);
  else if constexpr (N < 256) run_at<N + 16>(n, a, b, v, c, stream);
}

extern "C" void run(const void* a, const void* b, const void* v, float* c, int n, cudaStream_t stream) {
  run_at(n, kt::tensor_map((const IN*)a, {64, 64}, {64}, {64, 64}),
         kt::tensor_map((const IN*)b, {64, n}, {64}, {64, 256}),
         kt::tensor_map((const IN*)v, {n, 64}, {n}, {64, 64}), c, stream);
}
