// Conversions, 16-byte vectors, reductions that keep NaN, and launches. For any GPU.
// No name in this library is in capitals, since a kernel's tuned macros, such as BN or STAGES, would replace it.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#define KT_DEV __device__ __forceinline__
#define KT_TAKE_REFUSAL() kt::take_refusal()

namespace kt {

// How the operands of A[M][K] x B[K][N] lie in memory. The second letter is the contiguous axis.
enum LayoutA { mk, km };
enum LayoutB { nk, kn };

template <class Type>
constexpr bool is_half = std::is_same_v<Type, __half>;
template <class Type>
constexpr bool is_16_bit = is_half<Type> || std::is_same_v<Type, __nv_bfloat16>;

KT_DEV int thread_in_block() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
KT_DEV int lane_id() {
  int lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}
// The shuffle tells the compiler that the whole warp has one value.
KT_DEV int warp_id() { return __shfl_sync(0xffffffffu, thread_in_block() >> 5, 0); }
KT_DEV uint32_t shared_address(const void* p) { return (uint32_t)__cvta_generic_to_shared(p); }

// ---------------------------------------------------------------- conversions

// Two values as one register, the first in the low half.
template <class Type>
KT_DEV uint32_t pack(float first, float second) {
  static_assert(is_16_bit<Type>, "kt::pack takes __half or __nv_bfloat16");
  if constexpr (is_half<Type>) {
    const __half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class Type, int kPairs>
KT_DEV void pack_pairs(const float* v, uint32_t* packed) {
#pragma unroll
  for (int i = 0; i < kPairs; i++) packed[i] = pack<Type>(v[2 * i], v[2 * i + 1]);
}

template <class Type>
KT_DEV float2 unpack(uint32_t bits) {
  static_assert(is_16_bit<Type>, "kt::unpack takes __half or __nv_bfloat16");
  if constexpr (is_half<Type>) return __half22float2(reinterpret_cast<const __half2&>(bits));
  else return make_float2(__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000u));
}

// Two neighbours of a float or 16-bit array, from an even index.
template <class Type>
KT_DEV float2 load2(const Type* p) {
  if constexpr (std::is_same_v<Type, float>) return *reinterpret_cast<const float2*>(p);
  else return unpack<Type>(*reinterpret_cast<const uint32_t*>(p));
}

template <class Type>
KT_DEV void store2(Type* p, float2 v) {
  if constexpr (std::is_same_v<Type, float>) *reinterpret_cast<float2*>(p) = v;
  else *reinterpret_cast<uint32_t*>(p) = pack<Type>(v.x, v.y);
}

// 16 bytes as 4 or 8 floats.
template <class Type>
KT_DEV void unpack16(uint4 bits, float* v) {
  const uint32_t words[4] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
  for (int i = 0; i < 4; i++) {
    if constexpr (std::is_same_v<Type, float>) {
      v[i] = __uint_as_float(words[i]);
    } else {
      const float2 pair = unpack<Type>(words[i]);
      v[2 * i] = pair.x;
      v[2 * i + 1] = pair.y;
    }
  }
}

template <class Type>
KT_DEV uint4 pack16(const float* v) {
  if constexpr (std::is_same_v<Type, float>)
    return make_uint4(__float_as_uint(v[0]), __float_as_uint(v[1]), __float_as_uint(v[2]), __float_as_uint(v[3]));
  else
    return make_uint4(pack<Type>(v[0], v[1]), pack<Type>(v[2], v[3]), pack<Type>(v[4], v[5]), pack<Type>(v[6], v[7]));
}

template <class Type>
KT_DEV void load16(const Type* p, float* v) { unpack16<Type>(*reinterpret_cast<const uint4*>(p), v); }
template <class Type>
KT_DEV void store16(Type* p, const float* v) { *reinterpret_cast<uint4*>(p) = pack16<Type>(v); }

// ---------------------------------------------------------------- reductions

// fmaxf and fminf drop a NaN. These return it, as PyTorch does.
KT_DEV float max_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || a > b ? a : b;
#endif
}

KT_DEV float min_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || a < b ? a : b;
#endif
}

// Over each group of kWidth neighbouring lanes. The whole warp calls it, and every lane gets its group's result.
template <int kWidth = 32, class Combine>
KT_DEV float warp_reduce(float v, Combine combine) {
  static_assert(kWidth >= 1 && kWidth <= 32 && (kWidth & (kWidth - 1)) == 0, "WIDTH is a power of two up to 32");
#pragma unroll
  for (int distance = kWidth / 2; distance; distance /= 2) v = combine(v, __shfl_xor_sync(0xffffffffu, v, distance));
  return v;
}

// Over a block of whole warps. Every thread calls it and gets the result. Calls may follow each other directly.
template <class Combine>
KT_DEV float block_reduce(float v, float identity, Combine combine) {
  __shared__ float partial[32];
  const int lane = lane_id(), warps = (blockDim.x * blockDim.y * blockDim.z) >> 5;
  v = warp_reduce(v, combine);
  __syncthreads();
  if (lane == 0) partial[thread_in_block() >> 5] = v;
  __syncthreads();
  return warp_reduce(lane < warps ? partial[lane] : identity, combine);
}

namespace detail {
struct Sum {
  KT_DEV float operator()(float a, float b) const { return a + b; }
};
struct Max {
  KT_DEV float operator()(float a, float b) const { return max_nan(a, b); }
};
struct Min {
  KT_DEV float operator()(float a, float b) const { return min_nan(a, b); }
};
}  // namespace detail

template <int kWidth = 32>
KT_DEV float warp_sum(float v) { return warp_reduce<kWidth>(v, detail::Sum{}); }
template <int kWidth = 32>
KT_DEV float warp_max(float v) { return warp_reduce<kWidth>(v, detail::Max{}); }
template <int kWidth = 32>
KT_DEV float warp_min(float v) { return warp_reduce<kWidth>(v, detail::Min{}); }
KT_DEV float block_sum(float v) { return block_reduce(v, 0.f, detail::Sum{}); }
KT_DEV float block_max(float v) { return block_reduce(v, __uint_as_float(0xff800000u), detail::Max{}); }
KT_DEV float block_min(float v) { return block_reduce(v, __uint_as_float(0x7f800000u), detail::Min{}); }

// ---------------------------------------------------------------- launches

// Static, not inline: the loader would share an inline variable between all the kernels of a process.
static thread_local const char* refusal = nullptr;

// Makes the current call from model.py raise with this text.
static inline void refuse(const char* why) {
  if (!refusal) refusal = why;
}

static inline const char* take_refusal() {
  const char* why = refusal;
  refusal = nullptr;
  return why;
}

static inline int sm_count() {
  int device = 0, count = 1;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
  return count;
}

struct Launch {
  dim3 grid, block;
  int shared_bytes = 0;
  bool dependent = false;  // sm_90: may start before the previous kernel ends, so it must call wait_for_previous()
};

// Allows the dynamic shared memory, and launches unless something was refused, such as a tensor map.
template <class... Parameters, class... Arguments>
static void launch(void (*kernel)(Parameters...), Launch shape, cudaStream_t stream, const Arguments&... arguments) {
  if (refusal) return;
  if (shape.shared_bytes > 32768)  // static shared memory counts towards the 48 KB too
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes);
  cudaLaunchAttribute overlap = {};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = shape.grid;
  config.blockDim = shape.block;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream;
  config.attrs = &overlap;
  config.numAttrs = shape.dependent ? 1 : 0;
  cudaLaunchKernelEx(&config, kernel, arguments...);
}

// Returns once the previous kernel has ended and its writes are visible.
KT_DEV void wait_for_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A dependent launch may start once every block has called this or ended.
KT_DEV void let_next_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace kt
