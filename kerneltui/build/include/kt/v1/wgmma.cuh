// A warpgroup's tensor-core products (wgmma) on tiles with the 128-byte swizzle. For sm_90a.
#pragma once
#include "pipeline.cuh"
#include "wgmma_forms.cuh"

namespace kt {

// An operand in shared memory, as TMA writes it with the 128-byte swizzle, aligned to 1024 bytes.
// K-major, it has one row of 64 values of k for each m or n. Transposed, it is boxes 64 wide, with one row for each k.
template <bool kTransposed>
struct Operand {
  uint32_t low;  // of the descriptor: the address and the leading offset

  // Its k-th slice of 16 values of k. A K-major tile has four.
  KT_DEV Operand step(int k) const { return {low + k * (kTransposed ? 128 : 2)}; }
  KT_DEV Operand offset(int bytes) const { return {low + (bytes >> 4)}; }
  // The high word: the 128-byte swizzle, and 1024 bytes from 8 rows to the next 8.
  KT_DEV uint64_t descriptor() const { return (0x40000040ull << 32) | low; }
};

KT_DEV Operand<false> k_major(uint32_t tile) { return {((tile & 0x3FFFF) >> 4) | (1u << 16)}; }
// `box_bytes` is the distance from one box to the next along m or n.
KT_DEV Operand<true> transposed(uint32_t tile, int box_bytes = 8192) {
  return {((tile & 0x3FFFF) >> 4) | ((uint32_t)box_bytes >> 4 << 16)};
}

// d[N / 2] = a (64 x 16) x b (16 x N), plus d if `keep`. N is a multiple of 16 up to 256.
// Thread t of the warpgroup has d[i] at row 16 * (t / 32) + t % 32 / 4 + 8 * (i / 2 % 2),
// and column 8 * (i / 4) + 2 * (t % 4) + i % 2.
template <class Type, int kCount, bool kTransA, bool kTransB>
KT_DEV void wgmma(float (&d)[kCount], Operand<kTransA> a, Operand<kTransB> b, bool keep = true) {
  static_assert(is_16_bit<Type> && kCount % 8 == 0 && kCount <= 128, "kt::wgmma: a 16-bit T, and N = 16, 32, ... 256");
  detail::from_shared<is_half<Type>, kTransA, kTransB>(d, a.descriptor(), b.descriptor(), keep);
}

// The same with a[4] in registers: eight consecutive accumulators of another product, packed in pairs.
template <class Type, int kCount, bool kTransB>
KT_DEV void wgmma(float (&d)[kCount], const uint32_t* a, Operand<kTransB> b, bool keep = true) {
  static_assert(is_16_bit<Type> && kCount % 8 == 0 && kCount <= 128, "kt::wgmma: a 16-bit T, and N = 16, 32, ... 256");
  detail::from_registers<is_half<Type>, kTransB>(d, a, b.descriptor(), keep);
}

// The order is fence, products, commit, wait.
KT_DEV void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
KT_DEV void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending = 0>
KT_DEV void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory"); }

// Keeps the compiler from moving a use of these registers across this point: after a wait, or before a fence.
template <int kCount>
KT_DEV void pin(float (&d)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i++) asm volatile("" : "+f"(d[i])::"memory");
}
template <int kCount>
KT_DEV void pin(uint32_t (&a)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i++) asm volatile("" : "+r"(a[i])::"memory");
}

// A whole warpgroup calls one, first in its branch of a kernel with __launch_bounds__(threads, 1).
template <int kCount>
KT_DEV void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount)); }
template <int kCount>
KT_DEV void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount)); }

// A warp writes 16 rows of 128 bytes of its accumulators to a swizzled tile, for tma_store or as a K-major operand:
// 64 columns from 16 packed pairs, or 32 columns from 16 floats.
KT_DEV void stage_rows(uint32_t tile, const uint32_t* packed) {
  const int lane = lane_id();
#pragma unroll
  for (int i = 0; i < 4; i++)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(tile + swizzled(lane & 15, 32 * i + 16 * (lane >> 4))), "r"(packed[4 * i]),
                   "r"(packed[4 * i + 1]), "r"(packed[4 * i + 2]), "r"(packed[4 * i + 3]) : "memory");
}
KT_DEV void stage_rows(uint32_t tile, const float* d) {
  const int lane = lane_id();
#pragma unroll
  for (int i = 0; i < 8; i++)
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};"
                 ::"r"(tile + 1024 * (i & 1) + swizzled(lane >> 2, 32 * (i >> 1) + 8 * (lane & 3))), "f"(d[2 * i]),
                   "f"(d[2 * i + 1]) : "memory");
}

}  // namespace kt
