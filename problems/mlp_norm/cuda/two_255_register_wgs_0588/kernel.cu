// Fused linear + ReLU + linear + LayerNorm. 128 CTAs, two passes of 256 rows. Two warpgroups each interleave
// two 64-row tiles A and B, so that one tile's product runs under the other's activation or LayerNorm.
// The hidden dimension goes in chunks of 128. Up: 8 x m64n128k16 with a packed FP16 accumulator, which is
// activated in place and becomes the A operand of down: 8 x m64n128k16 with FP32 sums.
// Eight 32 KB weight pieces share five slots; the last warp to leave a slot refills it.
// W2 and b2 are centred over the features, so LayerNorm needs only a sum of squares.
// MODE: 0 interleaved, passes in a loop; 1 interleaved, unrolled and carried across the passes; 2 paired batches.
// ORDER: 1 lets warpgroup 0 go first in the very last down products.
// arch: sm_90a
// tune: MODE = 0, 1, 2
// tune: ORDER = 1, 0
// tune: PREFETCH_CHUNK = 1, 0, 2
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cuda.h>
#include <cstdint>

constexpr uint32_t X_TILE = 16384, SLOT = 32768, PARAM_BYTES = 2048;
constexpr uint32_t OFF_W = 4 * X_TILE, OFF_B1 = OFF_W + 5 * SLOT;
constexpr uint32_t OFF_B2 = OFF_B1 + 1024, OFF_GAMMA = OFF_B2 + 512, OFF_BETA = OFF_GAMMA + 256;
constexpr uint32_t X_FULL = OFF_B1 + PARAM_BYTES, W_FULL = X_FULL + 32, OFF_COUNT = W_FULL + 48;
constexpr int SMEM_BYTES = OFF_COUNT + 32;
constexpr bool CARRY = MODE == 1;
constexpr int PASS_UNROLL = CARRY ? 2 : 1;

#define DEV __device__ __forceinline__

// ---------------------------------------------------------------- barriers and copies
DEV void bar_expect(uint32_t bar, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
DEV void bar_wait(uint32_t bar, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred p;\n"
      "WAIT_LOOP:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@p bra WAIT_DONE;\n"
      "bra WAIT_LOOP;\n"
      "WAIT_DONE:\n}\n" ::"r"(bar), "r"(parity) : "memory");
}
DEV void turn_wait(int active) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.s32 p, %0, 0;\n@p bar.sync 3, 256;\n}" ::"r"(active) : "memory");
}
DEV void turn_pass(int active) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.s32 p, %0, 0;\n@p bar.arrive 3, 256;\n}" ::"r"(active) : "memory");
}
DEV void group_sync(int wg) { asm volatile("bar.sync %0, 128;" ::"r"(1 + wg) : "memory"); }
DEV void bulk_load(uint32_t dst, const void* src, uint32_t bytes, uint32_t bar) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(dst), "l"(src), "r"(bytes), "r"(bar) : "memory");
}
DEV void prefetch_l2(const void* src, uint32_t bytes, int active = 1) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.s32 p, %2, 0;\n@p cp.async.bulk.prefetch.L2.global [%0], %1;\n}"
               ::"l"(src), "r"(bytes), "r"(active) : "memory");
}
DEV void load_x(uint32_t base, const CUtensorMap* map, int tile, int row, int active = 1) {
  const uint32_t bar = base + X_FULL + 8 * tile, dst = base + tile * X_TILE;
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.s32 p, %7, 0;\n"
      "@p mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], 16384;\n"
      "@p cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2, {%4, %6}], [%3];\n"
      "@p cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2, {%5, %6}], [%3];\n}"
      ::"r"(dst), "r"(dst + 8192), "l"(map), "r"(bar), "r"(0), "r"(64), "r"(row), "r"(active) : "memory");
}
// Piece 2c is chunk c of the up weights, and piece 2c + 1 that of the down weights. Pieces 0-4 start in slots 0-4.
DEV void load_w(uint32_t base, const uint8_t* weights, int piece, uint32_t extra_bytes = 0) {
  const uint32_t bar = base + W_FULL + 8 * piece, dst = base + OFF_W + piece * SLOT;
  bar_expect(bar, SLOT + extra_bytes);
  bulk_load(dst, weights + piece * SLOT, SLOT / 2, bar);
  bulk_load(dst + SLOT / 2, weights + piece * SLOT + SLOT / 2, SLOT / 2, bar);
}
// The last of the 8 warps to leave a slot loads the next piece into it.
DEV void leave_slot(uint32_t base, int counter, int slot, const uint8_t* weights, int next_piece) {
  asm volatile(
      "{\n.reg .pred p, q;\n.reg .u32 n;\n"
      "setp.eq.u32 p, %4, 0;\n"
      "mov.u32 n, 0;\n"
      "@p atom.shared.add.u32 n, [%0], 1;\n"
      "setp.eq.u32 q, n, 7;\n"
      "@q mbarrier.arrive.expect_tx.shared::cta.b64 _, [%1], 32768;\n"
      "@q cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%2], [%3], %5, [%1];\n}"
      ::"r"(base + OFF_COUNT + 4 * counter), "r"(base + W_FULL + 8 * slot), "r"(base + OFF_W + slot * SLOT),
        "l"(weights + next_piece * SLOT), "r"(threadIdx.x & 31), "r"(32768u) : "memory");
  __syncwarp();
}

// Pass 0 walks the pieces 0..7, and pass 1 walks 6, 7, 4, 5, 2, 3, 0, 1. One hex digit a position, lowest first.
DEV int slot_at(int pass, int position) {
  return pass ? (0x42310421u >> (4 * position)) & 7 : (0x21043210u >> (4 * position)) & 7;
}
DEV int parity_at(int pass, int position) {
  return pass ? (0x10001011u >> (4 * position)) & 1 : (0x11100000u >> (4 * position)) & 1;
}
// The slots of positions 0, 1 and 2 are refilled: with pieces 5, 6, 7 in pass 0, and 2, 0, 1 in pass 1.
DEV void leave_position(uint32_t base, const uint8_t* weights, int pass, int position) {
  if (position < 3)
    leave_slot(base, 3 * pass + position, slot_at(pass, position), weights, pass ? (position + 2) % 3 : 5 + position);
}

// ---------------------------------------------------------------- products
#define ACC8(c, d, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define ACC32(c, d, i) ACC8(c, d, i), ACC8(c, d, i + 8), ACC8(c, d, i + 16), ACC8(c, d, i + 24)
#define FLOAT_UPDATE(v) "+f"(v)
#define FLOAT_WRITE(v) "=f"(v)
#define HALF_UPDATE(v) "+r"(v)
#define HALF_WRITE(v) "=r"(v)
// The descriptors' high word: 128-byte swizzle, stride offset 1024.
#define MMA_UP(ACCUMULATE)                                                       \
  "{\n.reg .pred p;\n.reg .b32 la, lb, hi;\n.reg .b64 da, db;\n"                 \
  "setp.ne.b32 p, " ACCUMULATE ", 0;\n"                                          \
  "mov.b32 hi, 0x40000040;\nadd.u32 la, %32, %34;\nadd.u32 lb, %33, %35;\n"      \
  "mov.b64 da, {la, hi};\nmov.b64 db, {lb, hi};\n"                               \
  "wgmma.mma_async.sync.aligned.m64n128k16.f16.f16.f16 "                         \
  "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"                      \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, da, db, p, 1, 1, 0, 0;\n}\n"
#define MMA_DOWN(ACCUMULATE)                                                     \
  "{\n.reg .pred p;\n.reg .b32 lb, hi;\n.reg .b64 db;\n"                         \
  "setp.ne.b32 p, " ACCUMULATE ", 0;\n"                                          \
  "mov.b32 hi, 0x40000040;\nadd.u32 lb, %68, %69;\nmov.b64 db, {lb, hi};\n"      \
  "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "                         \
  "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"                      \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"             \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"             \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, "           \
  "{%64,%65,%66,%67}, db, p, 1, 1, 0;\n}\n"

DEV uint32_t desc_lo(uint32_t addr) { return ((addr & 0x3FFFF) >> 4) | (1u << 16); }
DEV void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int N>
DEV void mma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(N) : "memory"); }
DEV void pin(float (&d)[64]) {
#pragma unroll
  for (int i = 0; i < 64; i++) asm volatile("" : "+f"(d[i])::"memory");
}
DEV void pin(uint32_t (&d)[32]) {
#pragma unroll
  for (int i = 0; i < 32; i++) asm volatile("" : "+r"(d[i])::"memory");
}

// Each product is one committed group.
DEV void gemm_up(uint32_t (&h)[32], uint32_t a, uint32_t b) {
  mma_fence();
  asm volatile(MMA_UP("0") : ACC32(HALF_WRITE, h, 0) : "r"(a), "r"(b), "r"(0), "r"(0));
#pragma unroll
  for (int k = 1; k < 8; k++)
    asm volatile(MMA_UP("1") : ACC32(HALF_UPDATE, h, 0)
                 : "r"(a), "r"(b), "r"((k >> 2) * 512 + (k & 3) * 2), "r"((k >> 2) * 1024 + (k & 3) * 2));
  mma_commit();
}
DEV void gemm_down(float (&y)[64], const uint32_t (&h)[32], uint32_t b, bool first) {
  mma_fence();
#pragma unroll
  for (int k = 0; k < 8; k++) {
    if (first && k == 0) {
      asm volatile(MMA_DOWN("0") : ACC32(FLOAT_WRITE, y, 0), ACC32(FLOAT_WRITE, y, 32)
                   : "r"(h[0]), "r"(h[1]), "r"(h[2]), "r"(h[3]), "r"(b), "r"(0));
    } else {
      asm volatile(MMA_DOWN("1") : ACC32(FLOAT_UPDATE, y, 0), ACC32(FLOAT_UPDATE, y, 32)
                   : "r"(h[4 * k]), "r"(h[4 * k + 1]), "r"(h[4 * k + 2]), "r"(h[4 * k + 3]),
                     "r"(b), "r"((k >> 2) * 1024 + (k & 3) * 2));
    }
  }
  mma_commit();
}

// ---------------------------------------------------------------- elementwise parts
DEV uint32_t pack(float lo, float hi) {
  uint32_t r;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
  return r;
}
DEV void load4(uint32_t (&v)[4], uint32_t addr) {
  asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "r"(addr) : "memory");
}
// Register i holds the hidden units 8 (i / 2) + 2 q and the next, of the thread's row i % 2.
DEV void activate(uint32_t (&h)[32], uint32_t bias_addr) {
  pin(h);
#pragma unroll
  for (int g = 0; g < 4; g++) {
    uint32_t b[4];
    load4(b, bias_addr + 64 * g);
#pragma unroll
    for (int t = 0; t < 8; t++)
      asm volatile("fma.rn.relu.f16x2 %0, %1, %2, %3;"
                   : "=r"(h[8 * g + t]) : "r"(h[8 * g + t]), "r"(0x3C003C00u), "r"(b[t >> 1]));
  }
  pin(h);
}
DEV float quad_sum(float v) {
  v += __shfl_xor_sync(~0u, v, 1);
  return v + __shfl_xor_sync(~0u, v, 2);
}
DEV float rsqrt_fast(float v) {
  float r;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(v));
  return r;
}
// Accumulator 16g + 4j + 2r + e of quad lane q is feature 32g + 8q + 2j + e of the thread's row r.
DEV void norm_and_store(float (&y)[64], uint32_t params, float eps, uint4* out) {
  pin(y);
  float z[64], s[4] = {0.f, 0.f, 0.f, 0.f};
#pragma unroll
  for (int g = 0; g < 8; g++) {
    uint32_t b[4];
    load4(b, params + OFF_B2 + 64 * g);
#pragma unroll
    for (int i = 0; i < 8; i++) {
      z[8 * g + i] = y[8 * g + i] + __uint_as_float(b[2 * (i >> 2) + (i & 1)]);
      s[i & 3] = fmaf(z[8 * g + i], z[8 * g + i], s[i & 3]);
    }
  }
  const float rstd[2] = {rsqrt_fast(fmaf(quad_sum(s[0] + s[1]), 1.f / 128, eps)),
                         rsqrt_fast(fmaf(quad_sum(s[2] + s[3]), 1.f / 128, eps))};
#pragma unroll
  for (int g = 0; g < 4; g++) {
    uint32_t gamma[4], beta[4];
    load4(gamma, params + OFF_GAMMA + 64 * g);
    load4(beta, params + OFF_BETA + 64 * g);
#pragma unroll
    for (int r = 0; r < 2; r++) {
      uint32_t v[4];
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const int i = 16 * g + 4 * j + 2 * r;
        asm("fma.rn.f16x2 %0, %1, %2, %3;"
            : "=r"(v[j]) : "r"(pack(z[i] * rstd[r], z[i + 1] * rstd[r])), "r"(gamma[j]), "r"(beta[j]));
      }
      out[r * 8 * 16 + 4 * g] = make_uint4(v[0], v[1], v[2], v[3]);
    }
  }
}

__global__ void __launch_bounds__(256, 1)
mlp_norm_kernel(const __grid_constant__ CUtensorMap map_x, const uint8_t* __restrict__ x,
                const uint8_t* __restrict__ weights, uint4* __restrict__ out, float eps) {
  extern __shared__ __align__(1024) uint8_t smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const int tid = threadIdx.x;
  const int wg = __shfl_sync(~0u, tid >> 7, 0);
  const int row0 = blockIdx.x * 512;

  if (tid == 0) {
#pragma unroll
    for (int i = 0; i < 9; i++)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(base + X_FULL + 8 * i) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    load_x(base, &map_x, 0, row0);
    load_w(base, weights, 0, PARAM_BYTES);
    bulk_load(base + OFF_B1, weights + 8 * SLOT, PARAM_BYTES, base + W_FULL);
  } else if (tid == 32) {
    prefetch_l2(weights + blockIdx.x * 2048, 2048);
    prefetch_l2(x + (size_t)row0 * 256, X_TILE);  // does not wait for the tensor map
    if (blockIdx.x == 0) prefetch_l2(weights + 8 * SLOT, PARAM_BYTES);
  } else if (tid >= 64 && tid < 72) {
    reinterpret_cast<int*>(smem + OFF_COUNT)[tid - 64] = 0;
  }
  __syncthreads();
  if (tid == 128) {  // the order of these loads staggers the warpgroups
    load_x(base, &map_x, 1, row0 + 64);
    load_w(base, weights, 1);
    load_x(base, &map_x, 2, row0 + 128);
    load_x(base, &map_x, 3, row0 + 192);
#pragma unroll
    for (int piece = 2; piece < 5; piece++) load_w(base, weights, piece);
  }
  __syncwarp();

  const uint32_t params = base + (tid & 3) * 16, x_bar = base + X_FULL + 16 * wg;
  const uint32_t xa = desc_lo(base + 2 * wg * X_TILE), xb = xa + (X_TILE >> 4), w_desc = desc_lo(base + OFF_W);
  const int next_row = row0 + 256 + 128 * wg;
  uint4* const mine = out + (row0 + 128 * wg + ((tid >> 5) & 3) * 16 + ((tid & 31) >> 2)) * 16 + (tid & 3);
  float ya[64], yb[64];

#pragma unroll PASS_UNROLL
  for (int pass = 0; pass < 2; pass++) {
    const int fetch = pass == 0 && (tid & 127) == 0;  // this thread fetches the next x tiles

#pragma unroll
    for (int step = 0; step < 4; step++) {
      const int up = 2 * step, down = up + 1;
      const uint32_t w_up = w_desc + slot_at(pass, up) * (SLOT >> 4);
      const uint32_t w_down = w_desc + slot_at(pass, down) * (SLOT >> 4);
      const uint32_t bias = params + OFF_B1 + (pass ? 3 - step : step) * 256;
      uint32_t ha[32], hb[32];

      // Up A, behind the previous down B.
      if (step == 0) bar_wait(x_bar, pass);
      bar_wait(base + W_FULL + 8 * slot_at(pass, up), parity_at(pass, up));
      gemm_up(ha, xa, w_up);
      if (MODE != 2 && step > 0) {
        mma_wait<1>();
        pin(yb);
      }
      if (CARRY && step == 0 && pass == 1) {
        mma_wait<1>();
        norm_and_store(yb, params, eps, mine + 64 * 16);
      }

      // Up B, with the activation of A under it.
      if (step == 0) bar_wait(x_bar + 8, pass);
      gemm_up(hb, xb, w_up);
      if (step > 0) leave_position(base, weights, pass, up - 1);
      mma_wait<(MODE == 2 ? 0 : 1)>();
      if (step == 3) {  // tile A of x is dead
        group_sync(wg);
        load_x(base, &map_x, 2 * wg, next_row, fetch);
        if (MODE == 2) load_x(base, &map_x, 2 * wg + 1, next_row + 64, fetch);
        __syncwarp();
      }
      activate(ha, bias);
      if (MODE == 2) activate(hb, bias);

      // Down A, with the activation of B under it.
      bar_wait(base + W_FULL + 8 * slot_at(pass, down), parity_at(pass, down));
      if (ORDER && step == 3) turn_wait(pass & wg);
      gemm_down(ya, ha, w_down, step == 0);
      if (MODE != 2) {
        mma_wait<1>();
        if (step == 3) {  // tile B of x is dead
          group_sync(wg);
          load_x(base, &map_x, 2 * wg + 1, next_row + 64, fetch);
          __syncwarp();
        }
        activate(hb, bias);
      }

      // Down B.
      gemm_down(yb, hb, w_down, step == 0);
      if (ORDER && step == 3) turn_pass(pass & (wg ^ 1));
      leave_position(base, weights, pass, up);
      if (step == PREFETCH_CHUNK) {
        prefetch_l2(x + (size_t)next_row * 256, X_TILE, fetch);
        prefetch_l2(x + (size_t)next_row * 256 + X_TILE, X_TILE, fetch);
        __syncwarp();
      }
      mma_wait<(MODE == 2 ? 0 : 1)>();
      pin(ya);
      if (MODE == 2) pin(yb);
    }

    norm_and_store(ya, params, eps, mine + 256 * pass * 16);
    if (!CARRY || pass == 1) {
      mma_wait<0>();
      norm_and_store(yb, params, eps, mine + (256 * pass + 64) * 16);
    }
  }
}

extern "C" void mlp_norm(const void* x, const void* weights, void* out, float eps, cudaStream_t stream) {
  CUtensorMap map;
  cuuint64_t dims[2] = {128, 65536}, strides[1] = {256};
  cuuint32_t box[2] = {64, 64}, steps[2] = {1, 1};
  cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, const_cast<void*>(x), dims, strides, box, steps,
                         CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                         CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  cudaFuncSetAttribute(mlp_norm_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
  mlp_norm_kernel<<<128, 256, SMEM_BYTES, stream>>>(map, (const uint8_t*)x, (const uint8_t*)weights, (uint4*)out, eps);
}
