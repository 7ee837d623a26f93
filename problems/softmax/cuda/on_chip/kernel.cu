// One block of 1024 threads keeps its row on chip: 32 values a thread in registers, the next part in shared memory
// by asynchronous copies. Whatever fits in neither is read twice.
#include <cuda_pipeline_primitives.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>

constexpr int BLOCK = 1024;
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

// Every thread gets the result.
__device__ __forceinline__ Stats block_merge(Stats own) {
  __shared__ Stats of_warp[BLOCK / 32];
  const int lane = threadIdx.x % 32;
  own = warp_merge(own);
  if (lane == 0) of_warp[threadIdx.x / 32] = own;
  __syncthreads();
  return warp_merge(lane < BLOCK / 32 ? of_warp[lane] : no_values());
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
__global__ void __launch_bounds__(BLOCK)
    softmax_rows(const float* __restrict__ x, float* __restrict__ y, int cols, int staged_packs) {
  constexpr int HELD = VALUES / W;
  constexpr int FIRST_STAGED = HELD * BLOCK;
  extern __shared__ float4 shared[];
  auto* staged = reinterpret_cast<Pack<W>*>(shared);
  const auto* in = reinterpret_cast<const Pack<W>*>(x + size_t(blockIdx.x) * cols);
  auto* out = reinterpret_cast<Pack<W>*>(y + size_t(blockIdx.x) * cols);
  const int packs = cols / W;
  const int thread = threadIdx.x;
  const int first_streamed = FIRST_STAGED + staged_packs;

  // A thread reads back only what it copied itself, so no barrier is needed.
  for (int i = thread; i < staged_packs; i += BLOCK) {
    __pipeline_memcpy_async(&staged[i], &in[FIRST_STAGED + i], sizeof(Pack<W>));
  }
  __pipeline_commit();

  // All loads go out before the first use. Places past the row's end hold -inf, whose exponential is 0.
  Pack<W> held[HELD];
#pragma unroll
  for (int j = 0; j < HELD; ++j) {
    for (int k = 0; k < W; ++k) held[j].v[k] = -INFINITY;
    if (thread + j * BLOCK < packs) held[j] = in[thread + j * BLOCK];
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

#pragma unroll 2
  for (int i = first_streamed + thread; i < packs; i += BLOCK) own = merge(own, stats_of(in[i]));
  __pipeline_wait_prior(0);
#pragma unroll 2
  for (int i = thread; i < staged_packs; i += BLOCK) own = merge(own, stats_of(staged[i]));
  const Stats row = block_merge(own);

  const float inverse = 1.0f / row.sum;
  const float factor = __expf(held_max - row.max) * inverse;
#pragma unroll
  for (int j = 0; j < HELD; ++j) {
    for (int k = 0; k < W; ++k) held[j].v[k] *= factor;
    if (thread + j * BLOCK < packs) out[thread + j * BLOCK] = held[j];
  }
  for (int i = first_streamed + thread; i < packs; i += BLOCK) out[i] = normalized(in[i], row.max, inverse);
  for (int i = thread; i < staged_packs; i += BLOCK) out[FIRST_STAGED + i] = normalized(staged[i], row.max, inverse);
}

template <int W>
void launch(const float* x, float* y, int rows, int cols, cudaStream_t stream) {
  int device = 0, limit = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  const int room = (limit - 1024) / 4;  // in floats, less what block_merge takes
  const int staged_packs = std::min(std::max(cols - BLOCK * VALUES, 0), room) / W;
  const int bytes = staged_packs * sizeof(Pack<W>);
  cudaFuncSetAttribute(softmax_rows<W>, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  softmax_rows<W><<<rows, BLOCK, bytes, stream>>>(x, y, cols, staged_packs);
}

extern "C" void softmax(const float* x, float* y, int rows, int cols, cudaStream_t stream) {
  if (rows == 0) return;
  const bool aligned = cols % 4 == 0 && (uintptr_t(x) | uintptr_t(y)) % 16 == 0;
  if (aligned) {
    launch<4>(x, y, rows, cols, stream);
  } else {
    launch<1>(x, y, rows, cols, stream);
  }
}
