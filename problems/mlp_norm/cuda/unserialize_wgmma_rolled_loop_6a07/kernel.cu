// Fused linear + ReLU + linear + LayerNorm. 128 CTAs, two passes of 256 rows, four warpgroups of 64 rows.
// One rolled loop walks hidden chunks of 128. Up: m64n{SUB}k16 into a packed FP16 accumulator that starts as b1.
// After an in-place ReLU it is the A operand of down: m64n128k16 into FP32 sums that start as b2.
// Eight 32 KB weight pieces share five slots; the last warp to leave a slot refills it. A pair of CTAs
// multicasts the initial pieces 1-4. W2 and its bias are centered in advance, so rows have mean zero.
// SUB: hidden units of one up product. DOWN_STEPS: the most k16 steps in one group of down products.
// ORDER, in a pass's last chunk: 0 free running, 1 turns at the down product, 2 warpgroups go in pairs.
// arch: sm_90a
// tune: SUB = 128, 64
// tune: ORDER = 2, 1, 0
// tune: DOWN_STEPS = 8, 4
// tune: CLUSTER = 2, 1
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cuda.h>
#include <cstdint>

constexpr uint32_t X_TILE = 16384, SLOT = 32768, HALF_SLOT = SLOT / 2, PARAM_BYTES = 2048;
constexpr uint32_t OFF_W = 4 * X_TILE, OFF_B1 = OFF_W + 5 * SLOT;
constexpr uint32_t OFF_B2 = OFF_B1 + 1024, OFF_GAMMA = OFF_B2 + 512, OFF_BETA = OFF_GAMMA + 256;
constexpr uint32_t X_FULL = OFF_B1 + PARAM_BYTES, W_FULL = X_FULL + 32, PARAM_FULL = W_FULL + 40;
constexpr uint32_t OFF_COUNT = PARAM_FULL + 8;
constexpr int SMEM_BYTES = OFF_COUNT + 64;

constexpr int H_REGS = SUB / 4, SUBS = 128 / SUB;
constexpr int GROUP_STEPS = DOWN_STEPS < SUB / 16 ? DOWN_STEPS : SUB / 16, GROUPS = SUB / 16 / GROUP_STEPS;

// Nibble i belongs to iteration i = 4 pass + step. Piece 2c is chunk c of the up weights, 2c + 1 of the down weights.
constexpr uint32_t CHUNK_OF = 0x01233210u, UP_SLOT = 0x02411420u, DOWN_SLOT = 0x13022031u;
constexpr uint32_t UP_REFILL = 0xFFF1FF75u, DOWN_REFILL = 0xFF02FFF6u, NO_PIECE = 15;

#define DEV __device__ __forceinline__

DEV uint32_t nibble(uint32_t table, uint32_t i) { return (table >> (4 * i)) & 15; }

// Read afresh, so that addresses derived from them do not stay in registers across the products.
DEV uint32_t thread_id() {
  uint32_t t;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(t));
  return t;
}
DEV uint32_t block_id() {
  uint32_t b;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(b));
  return b;
}
DEV int warpgroup() { return __shfl_sync(~0u, (int)(thread_id() >> 7), 0); }

// ---------------------------------------------------------------- barriers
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
// In a pass's last chunk (iteration 3 or 7), warpgroup w waits at named barrier it + 2 + w for warpgroup w - ORDER.
DEV void turn_wait(uint32_t it, int wg) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.s32 p, %1, 0;\n@p bar.sync %0, 256;\n}"
               ::"r"(it + 2 + wg), "r"((int)((it & 3) == 3 && wg >= ORDER)) : "memory");
}
DEV void turn_pass(uint32_t it, int wg) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.s32 p, %1, 0;\n@p bar.arrive %0, 256;\n}"
               ::"r"(it + 2 + wg + ORDER), "r"((int)((it & 3) == 3 && wg < 4 - ORDER)) : "memory");
}
DEV void cluster_arrive() {
  if (CLUSTER == 2) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
DEV void cluster_wait() {
  if (CLUSTER == 2) asm volatile("barrier.cluster.wait;" ::: "memory");
}

// ---------------------------------------------------------------- loads
DEV void bulk_load(uint32_t dst, const void* src, uint32_t bytes, uint32_t bar) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(dst), "l"(src), "r"(bytes), "r"(bar) : "memory");
}
DEV void prefetch_l2(const void* src, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(src), "r"(bytes) : "memory");
}
DEV void load_box(uint32_t dst, const CUtensorMap* map, int column, int row, uint32_t bar) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               ::"r"(dst), "l"(map), "r"(bar), "r"(column), "r"(row) : "memory");
}
DEV void load_x(uint32_t base, const CUtensorMap* map, int wg, int row) {
  const uint32_t bar = base + X_FULL + 8 * wg;
  bar_expect(bar, X_TILE);
  load_box(base + wg * X_TILE, map, 0, row, bar);
  load_box(base + wg * X_TILE + X_TILE / 2, map, 64, row, bar);
}
DEV void load_w(uint32_t base, const uint8_t* weights, uint32_t piece) {
  const uint32_t slot = piece >= 5 ? piece - 5 : piece, bar = base + W_FULL + 8 * slot;
  bar_expect(bar, SLOT);
  bulk_load(base + OFF_W + slot * SLOT, weights + piece * SLOT, SLOT, bar);
}
// The first fill of slots 1-4: each CTA of a pair sends one half to both, and expects the whole piece.
DEV void load_w_shared(uint32_t base, const uint8_t* weights, int piece) {
  if (CLUSTER == 2) {
    const uint32_t bar = base + W_FULL + 8 * piece, offset = piece * SLOT + (block_id() & 1) * HALF_SLOT;
    bar_expect(bar, SLOT);
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1], %2, [%3], %4;"
                 ::"r"(base + OFF_W + offset), "l"(weights + offset), "r"(HALF_SLOT), "r"(bar), "h"((uint16_t)3)
                 : "memory");
  } else {
    load_w(base, weights, piece);
  }
}
// The last of the 16 warps to leave a slot loads the next piece into it.
DEV void leave_slot(uint32_t counter, uint32_t base, const uint8_t* weights, uint32_t next_piece) {
  if (next_piece != NO_PIECE) {
    if ((thread_id() & 31) == 0) {
      uint32_t before;
      asm volatile("atom.shared.inc.u32 %0, [%1], 255;" : "=r"(before) : "r"(base + OFF_COUNT + 4 * counter) : "memory");
      if (before == 15) load_w(base, weights, next_piece);
    }
    __syncwarp();
  }
}

// ---------------------------------------------------------------- products
#define ACC8(c, d, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define ACC16(c, d, i) ACC8(c, d, i), ACC8(c, d, i + 8)
#define ACC32(c, d, i) ACC16(c, d, i), ACC16(c, d, i + 16)
#define AS_FLOAT(v) "+f"(v)
#define AS_HALVES(v) "+r"(v)
#define REGS_0 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define REGS_16 "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define REGS_32 "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define REGS_48 "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

// Descriptors are one base plus an immediate. The high word: 128-byte swizzle, stride offset 1024.
#define MMA_BEGIN "{\n.reg .pred p;\n.reg .b32 lo, hi;\n.reg .b64 da, db;\nmov.b32 hi, 0x40000040;\nsetp.ne.b32 p, hi, 0;\n"
#define DESC(name, from, offset) "add.u32 lo, " from ", " #offset ";\nmov.b64 " name ", {lo, hi};\n"
#define MMA_FENCE "wgmma.fence.sync.aligned;\n"
#define MMA_COMMIT "wgmma.commit_group.sync.aligned;\n"
#define MMA_WAIT "wgmma.wait_group.sync.aligned 0;\n"
#define UP_128(a, b) DESC("da", "%32", a) DESC("db", "%33", b) \
  "wgmma.mma_async.sync.aligned.m64n128k16.f16.f16.f16 {" REGS_0 "," REGS_16 "}, da, db, p, 1, 1, 0, 0;\n"
#define UP_64(a, b) DESC("da", "%16", a) DESC("db", "%17", b) \
  "wgmma.mma_async.sync.aligned.m64n64k16.f16.f16.f16 {" REGS_0 "}, da, db, p, 1, 1, 0, 0;\n"
#define UP_PRODUCT(STEP) MMA_BEGIN MMA_FENCE STEP(0, 0) STEP(2, 2) STEP(4, 4) STEP(6, 6) \
  STEP(512, 1024) STEP(514, 1026) STEP(516, 1028) STEP(518, 1030) MMA_COMMIT MMA_WAIT "}\n"
#define DOWN(a, b) DESC("db", "%64", b)                                                                   \
  "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" REGS_0 "," REGS_16 "," REGS_32 "," REGS_48 "}, " \
  "{" a "}, db, p, 1, 1, 0;\n"
#define DOWN_LOW DOWN("%65,%66,%67,%68", 0) DOWN("%69,%70,%71,%72", 2) \
                 DOWN("%73,%74,%75,%76", 4) DOWN("%77,%78,%79,%80", 6)
#define DOWN_HIGH DOWN("%81,%82,%83,%84", 1024) DOWN("%85,%86,%87,%88", 1026) \
                  DOWN("%89,%90,%91,%92", 1028) DOWN("%93,%94,%95,%96", 1030)
#define AS_INPUT(v) "r"(v)

DEV uint32_t desc_lo(uint32_t addr) { return ((addr & 0x3FFFF) >> 4) | (1u << 16); }

// h += x W1, complete on return.
DEV void gemm_up(uint32_t (&h)[H_REGS], uint32_t a, uint32_t b) {
#if SUB == 128
  asm volatile(UP_PRODUCT(UP_128) : ACC32(AS_HALVES, h, 0) : "r"(a), "r"(b) : "memory");
#else
  asm volatile(UP_PRODUCT(UP_64) : ACC16(AS_HALVES, h, 0) : "r"(a), "r"(b) : "memory");
#endif
}
// Issues and commits one group of y += h W2.
DEV void gemm_down(float (&y)[64], const uint32_t (&h)[H_REGS], int group, uint32_t b) {
#if SUB == 128 && DOWN_STEPS == 8
  asm volatile(MMA_BEGIN MMA_FENCE DOWN_LOW DOWN_HIGH MMA_COMMIT "}\n"
               : ACC32(AS_FLOAT, y, 0), ACC32(AS_FLOAT, y, 32) : "r"(b), ACC32(AS_INPUT, h, 0) : "memory");
#else
  asm volatile(MMA_BEGIN MMA_FENCE DOWN_LOW MMA_COMMIT "}\n"
               : ACC32(AS_FLOAT, y, 0), ACC32(AS_FLOAT, y, 32) : "r"(b), ACC16(AS_INPUT, h, 16 * group) : "memory");
#endif
}
DEV void finish_down(float (&y)[64]) {
  asm volatile(MMA_WAIT : ACC32(AS_FLOAT, y, 0), ACC32(AS_FLOAT, y, 32) : : "memory");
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
DEV void start_hidden(uint32_t (&h)[H_REGS], uint32_t bias_addr) {
#pragma unroll
  for (int g = 0; g < H_REGS / 8; g++) {
    uint32_t b[4];
    load4(b, bias_addr + 64 * g);
#pragma unroll
    for (int t = 0; t < 8; t++) asm volatile("mov.b32 %0, %1;" : "=r"(h[8 * g + t]) : "r"(b[t >> 1]));
  }
}
DEV void activate(uint32_t (&h)[H_REGS], int group) {
#pragma unroll
  for (int i = 0; i < 4 * GROUP_STEPS; i++)
    asm volatile("max.f16x2 %0, %0, %1;" : "+r"(h[4 * GROUP_STEPS * group + i]) : "r"(0u));
}
// Accumulator 16g + 4j + 2r + e of quad lane q is feature 32g + 8q + 2j + e of the thread's row r.
DEV void start_output(float (&y)[64], uint32_t base) {
  const uint32_t addr = base + OFF_B2 + 32 * (thread_id() & 3);
#pragma unroll
  for (int n = 0; n < 8; n++) {
    uint32_t b[4];
    load4(b, addr + 128 * (n >> 1) + 16 * (n & 1));
#pragma unroll
    for (int i = 0; i < 8; i++) asm volatile("mov.b32 %0, %1;" : "=f"(y[8 * n + i]) : "r"(b[2 * (i >> 2) + (i & 1)]));
  }
}
DEV float quad_sum(float v) {
  v += __shfl_xor_sync(~0u, v, 1);
  return v + __shfl_xor_sync(~0u, v, 2);
}
DEV void norm_and_store(const float (&y)[64], uint32_t base, uint4* out, uint32_t first_row) {
  const uint32_t tid = thread_id(), q = tid & 3;
  float s[4] = {0.f, 0.f, 0.f, 0.f};
#pragma unroll
  for (int i = 0; i < 64; i++) s[i & 3] = fmaf(y[i], y[i], s[i & 3]);
  const float rstd[2] = {rsqrtf(quad_sum(s[0] + s[1]) * (1.f / 128) + 1e-5f),
                         rsqrtf(quad_sum(s[2] + s[3]) * (1.f / 128) + 1e-5f)};
  out += (first_row + (tid >> 5) * 16 + ((tid & 31) >> 2)) * 16 + q;
#pragma unroll
  for (int g = 0; g < 4; g++) {
    uint32_t gamma[4], beta[4];
    load4(gamma, base + OFF_GAMMA + 16 * q + 64 * g);
    load4(beta, base + OFF_BETA + 16 * q + 64 * g);
#pragma unroll
    for (int r = 0; r < 2; r++) {
      uint32_t v[4];
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const int i = 16 * g + 4 * j + 2 * r;
        asm("fma.rn.f16x2 %0, %1, %2, %3;"
            : "=r"(v[j]) : "r"(pack(y[i] * rstd[r], y[i + 1] * rstd[r])), "r"(gamma[j]), "r"(beta[j]));
      }
      out[r * 8 * 16 + 4 * g] = make_uint4(v[0], v[1], v[2], v[3]);
    }
  }
}

// ---------------------------------------------------------------- one chunk of 128 hidden units
// The loads that may start once iteration `it` has finished its up product.
DEV void after_up(uint32_t it, int wg, uint32_t base, const CUtensorMap* map_x, const uint8_t* weights) {
  if (it == 0) {
    if (thread_id() == 0) {
      load_w_shared(base, weights, 3);
      load_w_shared(base, weights, 4);
    }
    __syncwarp();
  }
  leave_slot(it, base, weights, nibble(UP_REFILL, it));
  if (it == 3) {  // this warpgroup's x tile is dead: fetch the next
    asm volatile("bar.sync %0, 128;" ::"r"(1 + wg) : "memory");
    if ((thread_id() & 127) == 0) load_x(base, map_x, wg, block_id() * 512 + 256 + 64 * wg);
    __syncwarp();
  }
}

// Pass 0 walks the pieces 0..7, and pass 1 walks 6, 7, 4, 5, 2, 3, 0, 1.
// Pieces 5-7 are the second use of their slots; all others are a first or third use.
DEV void run_chunk(float (&y)[64], uint32_t it, uint32_t base, const CUtensorMap* map_x, const uint8_t* x,
                   const uint8_t* weights) {
  const uint32_t chunk = nibble(CHUNK_OF, it), up_slot = nibble(UP_SLOT, it), down_slot = nibble(DOWN_SLOT, it);
  const int wg = warpgroup();
  const uint32_t w_desc = desc_lo(base + OFF_W);

#pragma unroll
  for (int sub = 0; sub < SUBS; sub++) {
    uint32_t h[H_REGS];
    start_hidden(h, base + OFF_B1 + chunk * 256 + sub * 128 + (thread_id() & 3) * 16);
    if (sub == 0) {
      if ((it & 3) == 0) bar_wait(base + X_FULL + 8 * wg, it >> 2);
      bar_wait(base + W_FULL + 8 * up_slot, chunk == 3 ? 1 : 0);
      if (ORDER == 2) turn_wait(it, wg);
    }
    gemm_up(h, desc_lo(base) + wg * (X_TILE >> 4), w_desc + up_slot * (SLOT >> 4) + sub * 512);
    if (sub == SUBS - 1) after_up(it, wg, base, map_x, weights);
    if (sub == 0) bar_wait(base + W_FULL + 8 * down_slot, chunk >> 1);

#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      if (ORDER == 1 && sub == SUBS - 1 && group == 0) turn_wait(it, wg);
      activate(h, group);
      gemm_down(y, h, group, w_desc + down_slot * (SLOT >> 4) + (sub + group) * 1024);
      if (ORDER != 0 && sub == SUBS - 1 && group == GROUPS - 1) turn_pass(it, wg);
      finish_down(y);
    }
  }

  leave_slot(8 + it, base, weights, nibble(DOWN_REFILL, it));
  if (it == 1) {
    if ((thread_id() & 127) == 0) prefetch_l2(x + (block_id() * 512 + 256 + 64 * wg) * 256, X_TILE);
    __syncwarp();
  }
}

__global__ void
#if CLUSTER == 2
__cluster_dims__(2, 1, 1)
#endif
__launch_bounds__(512, 1)
mlp_norm_kernel(const __grid_constant__ CUtensorMap map_x, const uint8_t* __restrict__ x,
                const uint8_t* __restrict__ weights, uint4* __restrict__ out) {
  extern __shared__ __align__(1024) uint8_t smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const int tid = threadIdx.x, row0 = blockIdx.x * 512;

  if (tid == 0) {
#pragma unroll
    for (int i = 0; i < 10; i++)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(base + X_FULL + 8 * i) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    bar_expect(base + PARAM_FULL, PARAM_BYTES);
    bulk_load(base + OFF_B1, weights + 8 * SLOT, PARAM_BYTES, base + PARAM_FULL);
    load_x(base, &map_x, 0, row0);
    load_w(base, weights, 0);
  } else if (tid == 32) {
    prefetch_l2(weights + blockIdx.x * 2048, 2048);
    prefetch_l2(x + (size_t)row0 * 256, X_TILE);  // does not wait for the tensor map
    if (blockIdx.x == 0) prefetch_l2(weights + 8 * SLOT, PARAM_BYTES);
  } else if (tid >= 64 && tid < 80) {
    reinterpret_cast<uint32_t*>(smem + OFF_COUNT)[tid - 64] = 0;
  }
  __syncthreads();
  cluster_arrive();
  if (tid == 384) load_x(base, &map_x, 1, row0 + 64);
  __syncwarp();
  cluster_wait();
  if (tid == 384) {  // the order of these loads staggers the warpgroups
    load_w_shared(base, weights, 1);
    load_x(base, &map_x, 2, row0 + 128);
    load_x(base, &map_x, 3, row0 + 192);
    load_w_shared(base, weights, 2);
  }
  __syncwarp();
  bar_wait(base + PARAM_FULL, 0);

  uint32_t it = 0;
#pragma unroll 1
  do {
    float y[64];
    start_output(y, base);
#pragma unroll 1
    do {
      run_chunk(y, it, base, &map_x, x, weights);
      it++;
    } while ((it & 3) != 0);
    if (it == 4) cluster_arrive();  // every multicast piece has landed here
    norm_and_store(y, base, out, block_id() * 512 + 64 * (it - 4));
  } while (it < 8);
  cluster_wait();
}

extern "C" void mlp_norm(const void* x, const void* weights, void* out, cudaStream_t stream) {
  CUtensorMap map;
  cuuint64_t dims[2] = {128, 65536}, strides[1] = {256};
  cuuint32_t box[2] = {64, 64}, steps[2] = {1, 1};
  cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, const_cast<void*>(x), dims, strides, box, steps,
                         CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                         CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  cudaFuncSetAttribute(mlp_norm_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
  mlp_norm_kernel<<<128, 512, SMEM_BYTES, stream>>>(map, (const uint8_t*)x, (const uint8_t*)weights, (uint4*)out);
}
