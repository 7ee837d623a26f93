// A warp's tensor-core products (mma.sync), their fragments, and cp.async. For sm_80 and later.
#pragma once
#include "core.cuh"

namespace kt {

// Copies 16 bytes from global to shared memory, or writes zeros there and reads nothing.
KT_DEV void cp_async16(void* shared, const void* global, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(shared_address(shared)), "l"(global), "r"(valid ? 16 : 0) : "memory");
}
KT_DEV void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending = 0>
KT_DEV void cp_async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory"); }

// Four 8 x 8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTranspose = false>
KT_DEV void ldmatrix(uint32_t* r, uint32_t address) {
  if constexpr (kTranspose)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
}

namespace detail {
// The quarters of a 16 x 16 tile, down first or across first.
template <bool kDown, bool kTranspose, class Type>
KT_DEV void load_quarters(uint32_t* r, const Type* tile, int pitch) {
  static_assert(sizeof(Type) == 2, "fragments are loaded from 16-bit tiles");
  const int lane = lane_id();
  const int row = kDown ? lane & 15 : (lane & 7) + 8 * (lane >> 4), piece = kDown ? lane >> 4 : (lane >> 3) & 1;
  ldmatrix<kTranspose>(r, shared_address(tile) + 2 * row * pitch + 16 * piece);
}
}  // namespace detail

// a[4] from a 16 x 16 tile in shared memory. `pitch` is in elements: 8 more than a multiple of 16 has no bank conflict.
template <LayoutA kLayout = mk, class Type>
KT_DEV void load_a(uint32_t* a, const Type* tile, int pitch) {
  detail::load_quarters<kLayout == mk, kLayout == km>(a, tile, pitch);
}

// b[4] from such a tile: b is the operand for columns 0-7 of the product, and b + 2 for columns 8-15.
template <LayoutB kLayout = nk, class Type>
KT_DEV void load_b(uint32_t* b, const Type* tile, int pitch) {
  detail::load_quarters<kLayout == kn, kLayout == kn>(b, tile, pitch);
}

#define KT_MMA(shape, type)                                                      \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "   \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                  \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// d[4] += a[4] x b[2]: m16n8k16 for a 16-bit type, and m16n8k8 in TF32 for float. With g = lane / 4 and t = lane % 4:
//   d[i]         row g + 8 * (i / 2), column 2 * t + i % 2
//   16-bit a[i]  row g + 8 * (i % 2), k = 2 * t + 8 * (i / 2) and the next
//   16-bit b[i]  column g, k = 2 * t + 8 * i and the next
//   TF32 a[i]    row g + 8 * (i % 2), k = t + 4 * (i / 2)
//   TF32 b[i]    column g, k = t + 4 * i
template <class Type>
KT_DEV void mma(float* d, const uint32_t* a, const uint32_t* b) {
  static_assert(is_16_bit<Type> || std::is_same_v<Type, float>, "kt::mma takes __half, __nv_bfloat16 or float");
  if constexpr (is_half<Type>) KT_MMA("m16n8k16", "f16");
  else if constexpr (is_16_bit<Type>) KT_MMA("m16n8k16", "bf16");
  else KT_MMA("m16n8k8", "tf32");
}
#undef KT_MMA

// Rounds to the nearest TF32. The tensor cores would cut the low bits off, which biases a sum.
KT_DEV uint32_t to_tf32(float v) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(v));
  return bits;
}

}  // namespace kt
