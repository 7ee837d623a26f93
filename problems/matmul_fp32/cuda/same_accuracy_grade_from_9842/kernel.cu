// FP32 product at FP32 accuracy from two FP16 products and one INT8 product.
// Rows of A and columns of B are scaled to |x| <= 32752. With h = fp16(x), l = x - h, p = fp16(h + 512 l)
// and q = int8(l * 127/8):  AB = 511/512 h.h + p.p / 512 - 511 l.l, where l.l comes from q.q.
// A prepass writes 160 swizzled planes of [4096 rows][128 B]: 32 of q, 64 of p, 64 of h.
// GEMM: 128x256 tiles, clusters of 2 with B multicast, one producer and two 64x256 consumers that take turns.
// q.q and p.p accumulate directly (n256). h.h is summed from zero over 128 k and 128 columns, then added in FP32.
// A step is two planes. Rings: 3 slots of A and 4 slots of half a step of B, 32 KB each.
// A_REGS: how many of a step's two h planes of A are held in registers. ORDER: enforce the turns.
// arch: sm_90a
// tune: A_REGS = 1, 2, 0
// tune: ORDER = 1, 0
// tune: USE_PDL = 1, 0
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cooperative_groups.h>
#include <cstdint>

namespace cg = cooperative_groups;
#define DEV __device__ __forceinline__

constexpr int DIM = 4096;
constexpr uint32_t PLANE = DIM * 128;  // bytes
constexpr int FIRST_P = 32, FIRST_H = 96, PLANES = 160;

// ---------------------------------------------------------------- prepass

constexpr int PIECE = 32 * 128;  // 32 rows of a plane
constexpr int PREPASS_SMEM = 20 * PIECE;

DEV float4 load4(const float* p) { return __ldcs(reinterpret_cast<const float4*>(p)); }
DEV float scale_up(float m) { return 32752.f / m; }

// Splits 16 values of a 128-wide k-block into one 16-byte chunk of its q plane, of its two p planes and of its
// two h planes (`next` bytes apart). The order of k inside a block is permuted in the same way for A and B.
DEV void split_store(const float (&v)[16], float scale, uint8_t* q_dst, uint8_t* p_dst, uint8_t* h_dst, uint32_t next) {
  uint32_t h[8], p[8], q[8];
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const half2 hi = __floats2half2_rn(v[2 * i] * scale, v[2 * i + 1] * scale);
    const float2 f = __half22float2(hi);
    const float l0 = fmaf(v[2 * i], scale, -f.x), l1 = fmaf(v[2 * i + 1], scale, -f.y);
    const half2 mixed = __floats2half2_rn(fmaf(l0, 512.f, f.x), fmaf(l1, 512.f, f.y));
    h[i] = *reinterpret_cast<const uint32_t*>(&hi);
    p[i] = *reinterpret_cast<const uint32_t*>(&mixed);
    // Adding 1.5 * 2^23 leaves the rounded integer in the low byte.
    q[i] = __byte_perm(__float_as_uint(fmaf(l0, 15.875f, 12582912.f)),
                       __float_as_uint(fmaf(l1, 15.875f, 12582912.f)), 0x0040);
  }
  *reinterpret_cast<uint4*>(q_dst) = make_uint4(__byte_perm(q[0], q[1], 0x5410), __byte_perm(q[2], q[3], 0x5410),
                                                __byte_perm(q[4], q[5], 0x5410), __byte_perm(q[6], q[7], 0x5410));
  *reinterpret_cast<uint4*>(p_dst) = make_uint4(p[0], p[1], p[2], p[3]);
  *reinterpret_cast<uint4*>(p_dst + next) = make_uint4(p[4], p[5], p[6], p[7]);
  *reinterpret_cast<uint4*>(h_dst) = make_uint4(h[0], h[1], h[2], h[3]);
  *reinterpret_cast<uint4*>(h_dst + next) = make_uint4(h[4], h[5], h[6], h[7]);
}

// Blocks 0..1023: a cluster owns 32 columns of B. Blocks 1024..2047: 4 rows of A each.
// Value 4i + j of chunk q of k-block kb is k = 128 kb + 32 i + 4 q + j.
__global__ void __cluster_dims__(8, 1, 1) __launch_bounds__(256, 2)
prepass_kernel(const float* __restrict__ a, const float* __restrict__ b, uint8_t* __restrict__ pa,
               uint8_t* __restrict__ pb, float* __restrict__ scales) {
  extern __shared__ __align__(128) uint8_t staging[];  // [4 k-blocks][q, p, p, h, h][PIECE]
  __shared__ float warp_max[8][32];
  __shared__ float block_max[8][32];
  if (USE_PDL) asm volatile("griddepcontrol.launch_dependents;");
  const int tid = threadIdx.x, lane = tid & 31, warp = tid >> 5;
  float v[4][16];

  if (blockIdx.x < 1024) {
    cg::cluster_group cluster = cg::this_cluster();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
    const int rank = blockIdx.x & 7, col0 = (blockIdx.x >> 3) * 32;
    const int group = lane & 7, q = (tid >> 3) & 7, kb = rank * 4 + (warp >> 1);
    const float* src = b + (size_t)(kb * 128 + 4 * q) * DIM + col0 + 4 * group;
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const float4 f = load4(src + (32 * (i >> 2) + (i & 3)) * DIM);
      v[0][i] = f.x; v[1][i] = f.y; v[2][i] = f.z; v[3][i] = f.w;
    }
#pragma unroll
    for (int c = 0; c < 4; c++) {
      float m = 1e-30f;
#pragma unroll
      for (int i = 0; i < 16; i++) m = fmaxf(m, fabsf(v[c][i]));
      m = fmaxf(m, __shfl_xor_sync(0xffffffffu, m, 8));
      m = fmaxf(m, __shfl_xor_sync(0xffffffffu, m, 16));
      if (lane < 8) warp_max[warp][4 * group + c] = m;
    }
    __syncthreads();
    float m = warp_max[0][lane];
#pragma unroll
    for (int w = 1; w < 8; w++) m = fmaxf(m, warp_max[w][lane]);
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");  // every block of the cluster has started
    *cluster.map_shared_rank(&block_max[rank][lane], warp) = m;
    cluster.sync();
#pragma unroll
    for (int r = 0; r < 8; r++) m = fmaxf(m, block_max[r][lane]);
    const float scale = scale_up(m);
    uint8_t* pieces = staging + (warp >> 1) * (5 * PIECE);
#pragma unroll
    for (int c = 0; c < 4; c++) {
      // Columns are permuted so that a GEMM thread ends up with four consecutive ones.
      const int row = 16 * (group >> 2) + 8 * (c >> 1) + 2 * (group & 3) + (c & 1);
      uint8_t* dst = pieces + row * 128 + ((q ^ (row & 7)) << 4);
      split_store(v[c], __shfl_sync(0xffffffffu, scale, 4 * group + c), dst, dst + PIECE, dst + 3 * PIECE, PIECE);
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    asm volatile("bar.sync %0, 64;" ::"r"(1 + (warp >> 1)) : "memory");  // the two warps of this k-block
    if (rank == 0 && warp == 1) scales[DIM + col0 + lane] = 1.f / scale;
    if ((tid & 63) == 0) {
      const uint32_t from = (uint32_t)__cvta_generic_to_shared(pieces);
#pragma unroll
      for (int i = 0; i < 5; i++) {
        const int plane = i == 0 ? kb : i < 3 ? FIRST_P + 2 * kb + i - 1 : FIRST_H + 2 * kb + i - 3;
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                     ::"l"(pb + (size_t)plane * PLANE + col0 * 128), "r"(from + i * PIECE), "r"(PIECE) : "memory");
      }
      asm volatile("cp.async.bulk.commit_group;" ::: "memory");
      asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    }
  } else {
    const int row0 = (2047 - blockIdx.x) * 4, kb = tid >> 3, q = tid & 7;
    const float* src = a + (size_t)row0 * DIM + kb * 128 + 4 * q;
#pragma unroll
    for (int r = 0; r < 4; r++) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const float4 f = load4(src + r * DIM + 32 * i);
        v[r][4 * i] = f.x; v[r][4 * i + 1] = f.y; v[r][4 * i + 2] = f.z; v[r][4 * i + 3] = f.w;
      }
    }
#pragma unroll
    for (int r = 0; r < 4; r++) {
      float m = 1e-30f;
#pragma unroll
      for (int i = 0; i < 16; i++) m = fmaxf(m, fabsf(v[r][i]));
      m = __uint_as_float(__reduce_max_sync(0xffffffffu, __float_as_uint(m)));
      if (lane == 0) warp_max[r][warp] = m;
    }
    __syncthreads();
    float m = warp_max[lane & 3][0];
#pragma unroll
    for (int w = 1; w < 8; w++) m = fmaxf(m, warp_max[lane & 3][w]);
    const float scale = scale_up(m);
#pragma unroll
    for (int r = 0; r < 4; r++) {
      const int row = row0 + r;
      uint8_t* dst = pa + (row * 128 + ((q ^ (row & 7)) << 4));
      split_store(v[r], __shfl_sync(0xffffffffu, scale, r), dst + kb * PLANE, dst + (FIRST_P + 2 * kb) * PLANE,
                  dst + (FIRST_H + 2 * kb) * PLANE, PLANE);
    }
    if (tid < 4) scales[row0 + tid] = (511.f / 512.f) / scale;  // includes the weight of h.h
  }
}

// ---------------------------------------------------------------- GEMM

// A slot of A is two planes of 128 rows. A slot of B is one plane of 256 rows (q, p) or two planes of 128 (h).
constexpr uint32_t PART = 16384, SLOT = 2 * PART;
constexpr uint32_t OFF_B = 3 * SLOT, OFF_BAR = 7 * SLOT;
constexpr uint32_t A_FULL = OFF_BAR, A_EMPTY = OFF_BAR + 32, B_FULL = OFF_BAR + 64, B_EMPTY = OFF_BAR + 96;
constexpr int SMEM_BYTES = OFF_BAR + 128 + 1024;

DEV void mbar_init(uint32_t bar, uint32_t count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}
DEV void mbar_expect(uint32_t bar) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(SLOT) : "memory");
}
DEV void mbar_wait(uint32_t bar, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred p;\nWAIT_LOOP:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@p bra WAIT_DONE;\nbra WAIT_LOOP;\nWAIT_DONE:\n}" ::"r"(bar), "r"(parity) : "memory");
}
// Lane 0 arrives in this block.
DEV void release_local(uint32_t bar, int lane) {
  asm volatile("{\n.reg .pred p;\nsetp.eq.s32 p, %1, 0;\n@p mbarrier.arrive.shared::cta.b64 _, [%0];\n}"
               ::"r"(bar), "r"(lane) : "memory");
}
// Lanes 0 and 1 arrive in blocks 0 and 1 of the cluster.
DEV void release_cluster(uint32_t cluster_bar, int lane) {
  asm volatile("{\n.reg .pred p;\nsetp.lt.s32 p, %1, 2;\n@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}"
               ::"r"(cluster_bar), "r"(lane) : "memory");
}
DEV void cluster_barrier() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }
DEV void turn_wait(int id) { if (ORDER) asm volatile("bar.sync %0, 256;" ::"r"(id) : "memory"); }
DEV void turn_pass(int id) { if (ORDER) asm volatile("bar.arrive %0, 256;" ::"r"(id) : "memory"); }

DEV void load_part(uint32_t dst, const uint8_t* src, uint32_t bar) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(dst), "l"(src), "r"(PART), "r"(bar) : "memory");
}
DEV void multicast_part(uint32_t dst, const uint8_t* src, uint32_t bar) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
      ::"r"(dst), "l"(src), "r"(PART), "r"(bar), "h"((uint16_t)3) : "memory");
}
DEV void load_frag(uint32_t (&r)[4], uint32_t addr) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(addr) : "memory");
}
template <int COUNT>
DEV void pin(uint32_t (&d)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(d[i])::"memory");
}

#define ACC8(d, i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3]), \
                   "+r"(d[i + 4]), "+r"(d[i + 5]), "+r"(d[i + 6]), "+r"(d[i + 7])
#define ACC64(d, i) ACC8(d, i), ACC8(d, i + 8), ACC8(d, i + 16), ACC8(d, i + 24), \
                    ACC8(d, i + 32), ACC8(d, i + 40), ACC8(d, i + 48), ACC8(d, i + 56)
#define REGS_LOW                                                     \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"           \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31," \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define REGS_HIGH                                                                \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,"             \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,"             \
  "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define WGMMA_N128 "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" REGS_LOW "}, "
#define WIDE_SETUP                                                 \
  "{\n.reg .pred p;\n.reg .b64 da, db;\nsetp.ne.b32 p, %131, 0;\n" \
  "mov.b64 da, {%128, %130};\nmov.b64 db, {%129, %130};\n"

constexpr uint32_t DESC_HI = 0x40000040u;  // 128-byte swizzle, stride offset 1024

// 32 bytes of K for all 256 columns.
template <bool INTEGER>
DEV void mma_wide(uint32_t (&d)[128], uint32_t da, uint32_t db) {
  if constexpr (INTEGER) {
    asm volatile(WIDE_SETUP
                 "wgmma.mma_async.sync.aligned.m64n256k32.s32.s8.s8 {" REGS_LOW "," REGS_HIGH "}, da, db, p;\n}"
                 : ACC64(d, 0), ACC64(d, 64) : "r"(da), "r"(db), "r"(DESC_HI), "r"(1));
  } else {
    asm volatile(WIDE_SETUP
                 "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {" REGS_LOW "," REGS_HIGH
                 "}, da, db, p, 1, 1, 0, 0;\n}"
                 : ACC64(d, 0), ACC64(d, 64) : "r"(da), "r"(db), "r"(DESC_HI), "r"(1));
  }
}

// One k16 step for 128 columns, with A from the registers `a` or from the descriptor `da`.
template <bool FROM_REGS>
DEV void mma_half(uint32_t (&d)[64], const uint32_t (&a)[4], uint32_t da, uint32_t db, int accumulate) {
  if constexpr (FROM_REGS) {
    asm volatile("{\n.reg .pred p;\n.reg .b64 db;\nsetp.ne.b32 p, %70, 0;\nmov.b64 db, {%68, %69};\n"
                 WGMMA_N128 "{%64,%65,%66,%67}, db, p, 1, 1, 0;\n}"
                 : ACC64(d, 0)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(db), "r"(DESC_HI), "r"(accumulate));
  } else {
    asm volatile("{\n.reg .pred p;\n.reg .b64 da, db;\nsetp.ne.b32 p, %67, 0;\n"
                 "mov.b64 da, {%64, %66};\nmov.b64 db, {%65, %66};\n"
                 WGMMA_N128 "da, db, p, 1, 1, 0, 0;\n}"
                 : ACC64(d, 0) : "r"(da), "r"(db), "r"(DESC_HI), "r"(accumulate));
  }
}

// Each wave covers one 2048 x 2048 quadrant.
DEV int tile_row(int wave) { return (wave >> 1) * 2048 + (blockIdx.x & 15) * 128; }
DEV int tile_col(int wave) { return ((wave ^ (wave >> 1)) & 1) * 2048 + (blockIdx.x >> 4) * 256; }

// Steps through the three slots of A.
DEV void advance(uint32_t& slot, uint32_t& parity) {
  const bool wraps = slot == 2;
  slot = wraps ? 0 : slot + 1;
  parity ^= wraps ? 1u : 0u;
}

// Every phase is a multiple of 4 steps, so B's slot and parity follow from the step within the phase.
struct Consumer {
  uint32_t base, desc, empty_b, frag_addr, slot, parity;
  int wg, lane;

  template <int COUNT>
  DEV void begin_turn(uint32_t (&d)[COUNT], uint32_t s, int k) const {
    mbar_wait(base + B_FULL + 8 * s, (k >> 1) & 1);
    turn_wait(1 + wg);
    pin(d);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  }

  template <int COUNT>
  DEV void end_turn(uint32_t (&d)[COUNT], uint32_t s, bool ends_step) const {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    turn_pass(2 - wg);
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(d);
    release_cluster(empty_b + 8 * s, lane);
    if (ends_step) release_local(base + A_EMPTY + 8 * slot, lane);
  }

  // q.q or p.p, straight into the totals.
  template <bool INTEGER>
  DEV void direct_phase(uint32_t (&total)[128]) {
#pragma unroll 1
    for (int k = 0; k < (INTEGER ? 16 : 32); k++) {
      mbar_wait(base + A_FULL + 8 * slot, parity);
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const uint32_t s = 2 * (k & 1) + h;
        const uint32_t da = desc + slot * (SLOT >> 4) + h * (PART >> 4) + wg * 512;
        const uint32_t db = desc + (OFF_B >> 4) + s * (SLOT >> 4);
        begin_turn(total, s, k);
#pragma unroll
        for (int i = 0; i < 4; i++) mma_wide<INTEGER>(total, da + 2 * i, db + 2 * i);
        end_turn(total, s, h == 1);
      }
      advance(slot, parity);
    }
  }

  // h.h, in short sums that are added to the totals with proper rounding.
  DEV void promoted_phase(uint32_t (&total)[128]) {
    uint32_t partial[64];
#pragma unroll
    for (int i = 0; i < 64; i++) partial[i] = 0;
#pragma unroll 1
    for (int k = 0; k < 32; k++) {
      mbar_wait(base + A_FULL + 8 * slot, parity);
      uint32_t first[4][4] = {}, second[4][4] = {};
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const uint32_t addr = (frag_addr + slot * SLOT) ^ (i << 5);
        if (A_REGS == 2) load_frag(first[i], addr);
        if (A_REGS >= 1) load_frag(second[i], addr + PART);
      }
      const uint32_t da = desc + slot * (SLOT >> 4) + wg * 512;
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const uint32_t s = 2 * (k & 1) + h;
        const uint32_t db = desc + (OFF_B >> 4) + s * (SLOT >> 4);
        begin_turn(partial, s, k);
#pragma unroll
        for (int i = 0; i < 4; i++) mma_half<(A_REGS == 2)>(partial, first[i], da + 2 * i, db + 2 * i, i > 0);
#pragma unroll
        for (int i = 0; i < 4; i++)
          mma_half<(A_REGS >= 1)>(partial, second[i], da + (PART >> 4) + 2 * i, db + (PART >> 4) + 2 * i, 1);
        end_turn(partial, s, h == 1);
#pragma unroll
        for (int i = 0; i < 64; i++)
          asm volatile("add.rn.f32 %0, %0, %1;" : "+r"(total[64 * h + i]) : "r"(partial[i]));
      }
      advance(slot, parity);
    }
  }
};

__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
gemm_kernel(const uint8_t* pa, const uint8_t* pb, const float* scales, float* c) {
  extern __shared__ __align__(1024) uint8_t smem[];
  const uint32_t base = ((uint32_t)__cvta_generic_to_shared(smem) + 1023) & ~1023u;
  if (threadIdx.x == 0) {
    for (int s = 0; s < 3; s++) {
      mbar_init(base + A_FULL + 8 * s, 1);
      mbar_init(base + A_EMPTY + 8 * s, 8);
    }
    for (int s = 0; s < 4; s++) {
      mbar_init(base + B_FULL + 8 * s, 1);
      mbar_init(base + B_EMPTY + 8 * s, 16);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  cluster_barrier();
  if (USE_PDL) asm volatile("griddepcontrol.wait;" ::: "memory");
  const int group = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 7), 0);

  if (group == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x == 0) {
      const uint32_t rank = blockIdx.x & 1;  // each block fetches one part of every slot of B
      uint32_t slot = 0, parity = 1;
#pragma unroll 1
      for (int t = 0; t < 4 * (PLANES / 2); t++) {
        const int wave = (unsigned)t / (PLANES / 2), k = t - wave * (PLANES / 2);
        const uint8_t* src_a = pa + (2 * k * PLANE + tile_row(wave) * 128);
        const uint32_t full_a = base + A_FULL + 8 * slot;
        mbar_wait(base + A_EMPTY + 8 * slot, parity);
        mbar_expect(full_a);
        load_part(base + slot * SLOT, src_a, full_a);
        load_part(base + slot * SLOT + PART, src_a + PLANE, full_a);
        advance(slot, parity);
#pragma unroll 1
        for (uint32_t h = 0; h < 2; h++) {
          const uint32_t s = 2 * (k & 1) + h, full_b = base + B_FULL + 8 * s;
          const uint32_t part = k < FIRST_H / 2 ? h * PLANE + rank * PART : rank * PLANE + h * PART;
          mbar_wait(base + B_EMPTY + 8 * s, ((k >> 1) & 1) ^ 1);
          mbar_expect(full_b);
          multicast_part(base + OFF_B + s * SLOT + rank * PART, pb + (2 * k * PLANE + tile_col(wave) * 128 + part),
                         full_b);
        }
      }
    }
    __syncwarp();
    cluster_barrier();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    const int wg = group - 1, lane = threadIdx.x & 31, warp = (threadIdx.x >> 5) - 4;
    Consumer me;
    me.base = base;
    me.desc = ((base & 0x3FFFF) >> 4) | (1u << 16);
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(me.empty_b) : "r"(base + B_EMPTY), "r"(lane & 1));
    me.frag_addr = base + (16 * warp + (lane & 15)) * 128 + (((lane >> 4) ^ (lane & 7)) << 4);
    me.slot = 0;
    me.parity = 0;
    me.wg = wg;
    me.lane = lane;
    if (wg == 1) turn_pass(1);

#pragma unroll 1
    for (int wave = 0; wave < 4; wave++) {
      uint32_t total[128];
#pragma unroll
      for (int i = 0; i < 128; i++) total[i] = 0;

      me.direct_phase<true>(total);
      constexpr float Q_WEIGHT = (float)(-511.0 * 512.0 / (15.875 * 15.875));
#pragma unroll
      for (int i = 0; i < 128; i++) total[i] = __float_as_uint(__int2float_rn((int)total[i]) * Q_WEIGHT);
      pin(total);
      me.direct_phase<false>(total);
#pragma unroll
      for (int i = 0; i < 128; i++) total[i] = __float_as_uint(__uint_as_float(total[i]) * (1.f / 511.f));
      me.promoted_phase(total);

      const int row = tile_row(wave) + 16 * warp + (lane >> 2), col = tile_col(wave) + 4 * (lane & 3);
      const float r0 = __ldcg(scales + row), r1 = __ldcg(scales + row + 8);
      float* dst = c + (size_t)row * DIM + col;
#pragma unroll
      for (int h = 0; h < 2; h++) {
        float4 cs[8];
#pragma unroll
        for (int i = 0; i < 8; i++) cs[i] = *reinterpret_cast<const float4*>(scales + DIM + col + 128 * h + 16 * i);
#pragma unroll
        for (int i = 0; i < 8; i++) {
#pragma unroll
          for (int e = 0; e < 2; e++) {
            const float r = e ? r1 : r0;
            const int j = 64 * h + 8 * i + 2 * e;
            const float4 out =
                make_float4(__uint_as_float(total[j]) * r * cs[i].x, __uint_as_float(total[j + 1]) * r * cs[i].y,
                            __uint_as_float(total[j + 4]) * r * cs[i].z, __uint_as_float(total[j + 5]) * r * cs[i].w);
            __stcs(reinterpret_cast<float4*>(dst + e * 8 * DIM + 128 * h + 16 * i), out);
          }
        }
      }
    }
    if (wg == 0) turn_wait(1);  // absorb the last pass
    cluster_barrier();
  }
}

extern "C" void matmul(const float* a, const float* b, void* pa, void* pb, float* scales, float* c,
                       cudaStream_t stream) {
  static bool ready = false;
  if (!ready) {
    cudaFuncSetAttribute(prepass_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, PREPASS_SMEM);
    cudaFuncSetAttribute(gemm_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
    ready = true;
  }
  prepass_kernel<<<2048, 256, PREPASS_SMEM, stream>>>(a, b, (uint8_t*)pa, (uint8_t*)pb, scales);
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(128);
  config.blockDim = dim3(384);
  config.dynamicSmemBytes = SMEM_BYTES;
  config.stream = stream;
  cudaLaunchAttribute attr;
  attr.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attr.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &attr;
  config.numAttrs = USE_PDL ? 1 : 0;
  cudaLaunchKernelEx(&config, gemm_kernel, (const uint8_t*)pa, (const uint8_t*)pb, (const float*)scales, c);
}
