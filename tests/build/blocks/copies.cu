// The blocks of pipeline.cuh.
#include <kt/v1/pipeline.cuh>

// Warp 0 feeds rows of 64 floats through a ring of three, and two warps sum the columns.
__global__ void sum_columns(const float* x, float* y, int rows) {
  __shared__ __align__(128) float stages[3][64], sums[64];
  __shared__ uint64_t bars[6];
  kt::Ring<3> ring{kt::shared_address(bars)};
  if (threadIdx.x == 0) ring.init(2);
  __syncthreads();
  if (kt::warp_id() > 0) {
    float sum = 0;
    for (int row = 0; row < rows; row++, ring.advance()) {
      ring.wait();
      sum += stages[ring.stage][threadIdx.x - 32];
      ring.release(ring.stage);
    }
    sums[threadIdx.x - 32] = sum;
    kt::fence_async();
    kt::sync_threads(1, 64);
    if (threadIdx.x == 32) {
      kt::bulk_store(y, kt::shared_address(sums), 256);
      kt::store_commit();
      kt::store_wait();
    }
  } else if (threadIdx.x == 0) {
    for (int row = 0; row < rows; row++, ring.advance())
      kt::bulk_load(kt::shared_address(stages[ring.stage]), x + 64 * row, 256, ring.acquire(256));
    ring.finish();
  }
}

extern "C" void ring(const float* x, float* y, int rows, cudaStream_t stream) {
  sum_columns<<<1, 96, 0, stream>>>(x, y, rows);
}

// A box of 16 x 32 floats comes to both blocks. Each writes what it sees, and the second stores the box to `to`.
template <class... Zeros>
__global__ void __cluster_dims__(2, 1, 1)
move_box(const __grid_constant__ CUtensorMap from, const __grid_constant__ CUtensorMap to, float* seen,
         Zeros... zeros) {
  __shared__ __align__(1024) unsigned char box[2048];
  __shared__ uint64_t barrier;
  const uint32_t bar = kt::shared_address(&barrier);
  if (threadIdx.x == 0) kt::bar_init(bar, 2), kt::bar_expect(bar, 2048);
  kt::cluster_sync();
  if (threadIdx.x == 1) kt::bar_arrive(bar);
  if (threadIdx.x == 0 && blockIdx.x == 0) kt::tma_multicast<2>(kt::shared_address(box), from, bar, 8, 4, zeros...);
  kt::bar_wait(bar, 0);
  seen[512 * blockIdx.x + threadIdx.x] = *(float*)(box + kt::swizzled(threadIdx.x / 32, threadIdx.x % 32 * 4));
  if (threadIdx.x == 0 && blockIdx.x == 1) {
    kt::tma_store(to, kt::shared_address(box), 8, 4, zeros...);
    kt::store_commit();
    kt::store_wait();
  }
  kt::cluster_sync();
}

// x and y are 12 x `cols`.
extern "C" void boxes(const float* x, float* y, float* seen, int cols, int rank, cudaStream_t stream) {
  const int all = 12 * cols;
  const auto map = [&](const float* p) {
    return rank == 2   ? kt::tensor_map(p, {cols, 12}, {cols}, {32, 16})
           : rank == 4 ? kt::tensor_map(p, {cols, 12, 1, 1}, {cols, all, all}, {32, 16, 1, 1})
                       : kt::tensor_map(p, {cols, 12, 1, 1, 1}, {cols, all, all, all}, {32, 16, 1, 1, 1});
  };
  if (rank == 2) kt::launch(move_box<>, {2, 512}, stream, map(x), map(y), seen);
  else if (rank == 4) kt::launch(move_box<int, int>, {2, 512}, stream, map(x), map(y), seen, 0, 0);
  else kt::launch(move_box<int, int, int>, {2, 512}, stream, map(x), map(y), seen, 0, 0, 0);
}

__global__ void add_one_slowly(float* x) {
  kt::let_next_start();
  kt::wait_for_previous();
  const float v = __ldcg(x);
  __nanosleep(20000);
  *x = v + 1;
}

extern "C" void chain(float* x, int count, cudaStream_t stream) {
  for (int i = 0; i < count; i++) kt::launch(add_one_slowly, {1, 1, 100000, true}, stream, x);
}
