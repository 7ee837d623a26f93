// A cluster of 2048 threads, in CLUSTER blocks, holds 65,536 values of a row in registers: one read, one write.
// Warps trade their statistics through distributed shared memory. The rest of a longer row is read twice.
// arch: sm_90
// tune: CLUSTER = 2, 4, 8
#include <cooperative_groups.h>
#include <cuda_runtime.h>

#include <cfloat>
#include <cmath>
#include <cstdint>

constexpr int THREADS = 2048;  // of a cluster
constexpr int BLOCK = THREADS / CLUSTER;
constexpr int VALUES = 32;  // in a thread's registers

// The maximum of some values, and the sum of exp(value - max) over them.
struct Stats {
  float max;
  float sum;
};

// Starts at -FLT_MAX, because -inf minus -inf would be NaN.
__device__ __forceinline__ Stats no_values() { return {-FLT_MAX, 0.0f}; }

__device__ __forceinline__ Stats merge(Stats a, Stats b) {
  const float top = fmaxf(a.max, b.max);
  return {top, a.sum * __expf(a.max - top) + b.sum * __expf(b.max - top)};
}

// Every lane gets the result.
__device__ __forceinline__ Stats warp_merge(Stats own) {
  float top = own.max;
  for (int step = 16; step > 0; step /= 2) top = fmaxf(top, __shfl_xor_sync(0xffffffff, top, step));
  float sum = own.sum * __expf(own.max - top);
  for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(0xffffffff, sum, step);
  return {top, sum};
}

// W floats that move in one access: 4 where rows are 16-byte aligned, else 1.
template <int W>
struct alignas(4 * W) Pack {
  float v[W];
};

template <int W>
__device__ __forceinline__ Stats stats_of(Pack<W> pack) {
  Stats stats = no_values();
  for (int k = 0; k < W; ++k) stats.max = fmaxf(stats.max, pack.v[k]);
  for (int k = 0; k < W; ++k) stats.sum += __expf(pack.v[k] - stats.max);
  return stats;
}

template <int W>
__device__ __forceinline__ Pack<W> normalized(Pack<W> pack, float row_max, float inverse_sum) {
  for (int k = 0; k < W; ++k) pack.v[k] = __expf(pack.v[k] - row_max) * inverse_sum;
  return pack;
}

template <int W>
__global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(BLOCK, 1024 / BLOCK)
    softmax_rows(const float* __restrict__ x, float* __restrict__ y, int cols) {
  constexpr int HELD = VALUES / W;
  __shared__ Stats of_warp[THREADS / 32];
  const auto cluster = cooperative_groups::this_cluster();
  const size_t start = size_t(blockIdx.x / CLUSTER) * cols;
  const auto* in = reinterpret_cast<const Pack<W>*>(x + start);
  auto* out = reinterpret_cast<Pack<W>*>(y + start);
  const int packs = cols / W;
  const int thread = cluster.block_rank() * BLOCK + threadIdx.x;
  const int lane = threadIdx.x % 32;

  // A block must have started before another writes to its shared memory. The loads hide that wait.
  cluster.barrier_arrive();

  // All loads go out before the first use. Places past the row's end hold -inf, whose exponential is 0.
  Pack<W> held[HELD];
#pragma unroll
  for (int j = 0; j < HELD; ++j) {
    for (int k = 0; k < W; ++k) held[j].v[k] = -INFINITY;
    if (thread + j * THREADS < packs) held[j] = in[thread + j * THREADS];
  }

  // Exponentials are taken once, against the thread's own maximum; one factor corrects them at the end.
  Stats own = no_values();
#pragma unroll
  for (int j = 0; j < HELD; ++j) {
    for (int k = 0; k < W; ++k) own.max = fmaxf(own.max, held[j].v[k]);
  }
#pragma unroll
  for (int j = 0; j < HELD; ++j) {
    for (int k = 0; k < W; ++k) {
      held[j].v[k] = __expf(held[j].v[k] - own.max);
      own.sum += held[j].v[k];
    }
  }
  const float held_max = own.max;

#pragma unroll 1
  for (int i = HELD * THREADS + thread; i < packs; i += THREADS) own = merge(own, stats_of(in[i]));

  // Each warp pushes its result to every block. After the barrier all reads are local, so a block may exit early.
  own = warp_merge(own);
  cluster.barrier_wait();
  if (lane < CLUSTER) *cluster.map_shared_rank(&of_warp[thread / 32], lane) = own;
  cluster.sync();
  static_assert(THREADS / 32 == 64, "a lane merges the results of two warps");
  const Stats row = warp_merge(merge(of_warp[lane], of_warp[lane + 32]));

  const float inverse = 1.0f / row.sum;
  const float factor = __expf(held_max - row.max) * inverse;
#pragma unroll
  for (int j = 0; j < HELD; ++j) {
    for (int k = 0; k < W; ++k) held[j].v[k] *= factor;
    if (thread + j * THREADS < packs) out[thread + j * THREADS] = held[j];
  }
  for (int i = HELD * THREADS + thread; i < packs; i += THREADS) out[i] = normalized(in[i], row.max, inverse);
}

extern "C" void softmax(const float* x, float* y, int rows, int cols, cudaStream_t stream) {
  if (rows == 0) return;
  const bool aligned = cols % 4 == 0 && (uintptr_t(x) | uintptr_t(y)) % 16 == 0;
  if (aligned) {
    softmax_rows<4><<<unsigned(rows) * CLUSTER, BLOCK, 0, stream>>>(x, y, cols);
  } else {
    softmax_rows<1><<<unsigned(rows) * CLUSTER, BLOCK, 0, stream>>>(x, y, cols);
  }
}
