// mbarriers, a ring of stages, bulk copies and tensor maps (TMA). For sm_90 and later.
// Shared memory is named by its 32-bit address, from shared_address().
#pragma once
#include <cuda.h>

#include "core.cuh"

namespace kt {

// ---------------------------------------------------------------- barriers

// One thread calls it. Then the block synchronizes, or the cluster if other blocks use the barrier.
KT_DEV void bar_init(uint32_t bar, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(arrivals) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
KT_DEV void bar_arrive(uint32_t bar) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(bar) : "memory"); }
// Arrives, and makes the phase wait for that many bytes of copies too.
KT_DEV void bar_expect(uint32_t bar, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
// The n-th phase, counted from 0, has the parity n % 2.
KT_DEV void bar_wait(uint32_t bar, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred p;\n"
      "WAIT_LOOP:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@p bra WAIT_DONE;\n"
      "bra WAIT_LOOP;\n"
      "WAIT_DONE:\n}" ::"r"(bar), "r"(parity) : "memory");
}

// Among some whole warps. `id` is 1 to 15; __syncthreads has 0.
KT_DEV void sync_threads(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
// After ordinary stores to shared memory, and before the barrier after which TMA or wgmma reads them.
KT_DEV void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

KT_DEV void cluster_sync() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }
// Orders only the making of barriers, and so does not wait for the thread's stores.
KT_DEV void cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}
// The same place in the shared memory of another block of the cluster.
KT_DEV uint32_t in_block(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// The barriers of kStages buffers that one thread fills and some warps read. Each thread walks with its own copy.
// With kCluster > 1 the blocks multicast to each other, so a stage is free once the readers of all have released it.
template <int kStages, int kCluster = 1>
struct Ring {
  static constexpr int kBytes = 16 * kStages;
  uint32_t bars;  // kBytes of shared memory, aligned to 8
  int stage = 0;
  uint32_t phase = 0;

  // As bar_init. `reader_warps` counts those of one block.
  KT_DEV void init(int reader_warps) const {
#pragma unroll
    for (int s = 0; s < 2 * kStages; s++)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                   ::"r"(bars + 8 * s), "r"(s < kStages ? 1 : reader_warps * kCluster) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  KT_DEV void advance() {
    if (++stage == kStages) stage = 0, phase ^= 1;
  }

  // The producer waits until `stage` is free. Returns the barrier for the copies, which must bring exactly `bytes`.
  KT_DEV uint32_t acquire(uint32_t bytes) const {
    bar_wait(bars + 8 * (kStages + stage), phase ^ 1);
    bar_expect(bars + 8 * stage, bytes);
    return bars + 8 * stage;
  }

  // The producer's last call: no other block then has an arrival on its way to this one.
  KT_DEV void finish() {
#pragma unroll 1
    for (int s = 0; s < kStages; s++, advance()) bar_wait(bars + 8 * (kStages + stage), phase ^ 1);
  }

  // A reader waits until `stage` is filled.
  KT_DEV void wait() const { bar_wait(bars + 8 * stage, phase); }

  // A whole warp has read the last of stage s. Its lane r tells block r.
  KT_DEV void release(int s) const {
    const int lane = lane_id();
    __syncwarp();
    if constexpr (kCluster == 1)
      asm volatile("{\n.reg .pred p;\nsetp.eq.s32 p, %1, 0;\n@p mbarrier.arrive.shared::cta.b64 _, [%0];\n}"
                   ::"r"(bars + 8 * (kStages + s)), "r"(lane) : "memory");
    else
      asm volatile("{\n.reg .pred p;\nsetp.lt.s32 p, %1, %2;\n@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}"
                   ::"r"(in_block(bars + 8 * kStages, lane % kCluster) + 8 * s), "r"(lane), "n"(kCluster) : "memory");
  }
};

// ---------------------------------------------------------------- copies, each issued by one thread

// A contiguous range. Both addresses and the size are multiples of 16 bytes.
KT_DEV void bulk_load(uint32_t shared, const void* global, uint32_t bytes, uint32_t bar) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared), "l"(global), "r"(bytes), "r"(bar) : "memory");
}
KT_DEV void bulk_store(void* global, uint32_t shared, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
               ::"l"(global), "r"(shared), "r"(bytes) : "memory");
}
KT_DEV void store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Until all but the thread's last kPending groups of stores have read their shared memory. Needed before a block ends.
template <int kPending = 0>
KT_DEV void store_wait() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory"); }

constexpr uint64_t evict_normal = 0x1000000000000000ull, evict_first = 0x12F0000000000000ull;

KT_DEV void prefetch_map(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// The coordinates are operands 0 to 4, whatever the rank.
#define KT_TMA_OF(rank, list, before, after, ...)             \
  asm volatile("cp.async.bulk.tensor." rank before list after \
               ::"r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), __VA_ARGS__ : "memory")
#define KT_TMA(...)                                                                        \
  constexpr int kRank = sizeof...(coordinates);                                            \
  static_assert(kRank >= 2 && kRank <= 5, "give 2 to 5 coordinates, the innermost first"); \
  const int at[5] = {(int)coordinates...};                                                 \
  if constexpr (kRank == 2) KT_TMA_OF("2d", "{%0, %1}", __VA_ARGS__);                      \
  else if constexpr (kRank == 3) KT_TMA_OF("3d", "{%0, %1, %2}", __VA_ARGS__);             \
  else if constexpr (kRank == 4) KT_TMA_OF("4d", "{%0, %1, %2, %3}", __VA_ARGS__);         \
  else KT_TMA_OF("5d", "{%0, %1, %2, %3, %4}", __VA_ARGS__)

// One box, from its first element's coordinates. What lies outside the tensor arrives as zeros, and counts as bytes.
template <class... Int>
KT_DEV void tma_load(uint32_t shared, const CUtensorMap& map, uint32_t bar, Int... coordinates) {
  KT_TMA(".shared::cluster.global.mbarrier::complete_tx::bytes [%5], [%6, ", "], [%7];", "r"(shared), "l"(&map),
         "r"(bar));
}

// The same box, to the same place and barrier in every block of the cluster.
template <int kCluster, class... Int>
KT_DEV void tma_multicast(uint32_t shared, const CUtensorMap& map, uint32_t bar, Int... coordinates) {
  if constexpr (kCluster == 1) {
    tma_load(shared, map, bar, coordinates...);
  } else {
    KT_TMA(".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%5], [%6, ", "], [%7], %8;",
           "r"(shared), "l"(&map), "r"(bar), "h"((unsigned short)((1 << kCluster) - 1)));
  }
}

// What lies outside the tensor is not written. store_commit() follows.
template <class... Int>
KT_DEV void tma_store_hinted(const CUtensorMap& map, uint32_t shared, uint64_t eviction, Int... coordinates) {
  KT_TMA(".global.shared::cta.bulk_group.L2::cache_hint [%5, ", "], [%6], %7;", "l"(&map), "r"(shared), "l"(eviction));
}
template <class... Int>
KT_DEV void tma_store(const CUtensorMap& map, uint32_t shared, Int... coordinates) {
  tma_store_hinted(map, shared, evict_normal, coordinates...);
}
#undef KT_TMA
#undef KT_TMA_OF

// Where byte `byte` of a 128-byte row lies in a tile with the 128-byte swizzle. The tile is aligned to 1024 bytes.
KT_DEV uint32_t swizzled(int row, int byte) { return row * 128 + (byte ^ ((row & 7) << 4)); }

// ---------------------------------------------------------------- tensor maps, made on the host

// All in elements, the innermost axis first. `pitches` has the other axes' strides. `swizzle`: 0, 32, 64 or 128 bytes.
// The kernel takes the result as a `const __grid_constant__ CUtensorMap`. A map that cannot be made is refused.
template <class Type, int kRank>
static CUtensorMap tensor_map(const Type* data, const long long (&sizes)[kRank], const long long (&pitches)[kRank - 1],
                              const int (&box)[kRank], int swizzle = 128) {
  static_assert(kRank >= 2 && kRank <= 5, "a tensor map has 2 to 5 axes");
  static_assert(sizeof(Type) == 1 || sizeof(Type) == 2 || sizeof(Type) == 4, "its elements have 1, 2 or 4 bytes");
  cuuint64_t dims[kRank], strides[kRank] = {};
  cuuint32_t sides[kRank], steps[kRank];
  bool aligned = (uintptr_t)data % 16 == 0;
  for (int i = 0; i < kRank; i++) dims[i] = sizes[i], sides[i] = box[i], steps[i] = 1;
  for (int i = 0; i < kRank - 1; i++) aligned &= (strides[i] = pitches[i] * sizeof(Type)) % 16 == 0;
  const auto type = sizeof(Type) == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : sizeof(Type) == 4 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                    : is_half<Type>     ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
                                     : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  const auto pattern = swizzle == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : swizzle == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                       : swizzle == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                       : CU_TENSOR_MAP_SWIZZLE_NONE;
  CUtensorMap map = {};
  const auto encode = [&] {
    return cuTensorMapEncodeTiled(&map, type, kRank, (void*)data, dims, strides, sides, steps,
                                  CU_TENSOR_MAP_INTERLEAVE_NONE, pattern, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  if (!aligned) {
    refuse("a tensor map (kt::tensor_map or kt::gemm) needs an address and pitches that are multiples of 16 bytes");
    return map;
  }
  CUresult status = encode();
  if (int device = 0; status == CUDA_ERROR_INVALID_CONTEXT) {  // autograd's thread may not have used the GPU yet
    cudaGetDevice(&device);
    cudaSetDevice(device);
    status = encode();
  }
  if (status != CUDA_SUCCESS)
    refuse("a tensor map (kt::tensor_map or kt::gemm) needs sizes of 1 or more, box sides of 1 to 256, and an inner "
           "side that is a multiple of 16 bytes and no wider than the swizzle");
  return map;
}

}  // namespace kt
