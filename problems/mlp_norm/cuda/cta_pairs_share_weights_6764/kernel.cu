// Fused linear + ReLU + linear + LayerNorm. 128 CTAs, two passes of 256 rows, four warpgroups of 64 rows.
// The hidden dimension goes in chunks of 128. Up: 8 x m64n128k16 with a packed FP16 accumulator, which is
// activated in place and becomes the A operand of down: 8 x m64n128k16 with FP32 sums.
// Eight 32 KB weight pieces share five slots; the last warp to leave a slot refills it. A pair of CTAs
// multicasts the initial pieces 1-4. W2 and its bias are centered in advance, so rows have mean zero.
// ORDER, in a pass's last chunk: 0 free running, 1 turns at the down product, 2 warpgroups go in pairs.
// arch: sm_90a
// tune: CLUSTER = 2, 1
// tune: ORDER = 2, 1, 0
// tune: PREFETCH_CHUNK = 1, 0, 2
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cuda.h>
#include <cstdint>

constexpr uint32_t X_TILE = 16384, SLOT = 32768, HALF_SLOT = SLOT / 2, PARAM_BYTES = 2048;
constexpr uint32_t OFF_W = 4 * X_TILE, OFF_B1 = OFF_W + 5 * SLOT;
constexpr uint32_t OFF_B2 = OFF_B1 + 1024, OFF_GAMMA = OFF_B2 + 512, OFF_BETA = OFF_GAMMA + 256;
// LATE_FULL covers the second K half of the first x tile and of the first piece, and the parameters.
constexpr uint32_t X_FULL = OFF_B1 + PARAM_BYTES, W_FULL = X_FULL + 32, LATE_FULL = W_FULL + 40;
constexpr uint32_t OFF_COUNT = LATE_FULL + 8;
constexpr int SMEM_BYTES = OFF_COUNT + 32;

#define DEV __device__ __forceinline__

// Read afresh, so that addresses derived from it do not stay in registers across the products.
DEV uint32_t thread_id() {
  uint32_t t;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(t));
  return t;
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
// Warpgroup w waits at named barrier 4 + 4 pass + w for warpgroup w - ORDER.
DEV void turn_wait(int pass, int wg) {
  asm volatile("{\n.reg .pred p;\nsetp.ge.s32 p, %1, %2;\n@p bar.sync %0, 256;\n}"
               ::"r"(4 + 4 * pass + wg), "r"(wg), "n"(ORDER) : "memory");
}
DEV void turn_pass(int pass, int wg) {
  asm volatile("{\n.reg .pred p;\nsetp.lt.s32 p, %1, %2;\n@p bar.arrive %0, 256;\n}"
               ::"r"(4 + 4 * pass + wg + ORDER), "r"(wg), "n"(4 - ORDER) : "memory");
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

// Piece 2c is chunk c of the up weights, and piece 2c + 1 that of the down weights.
__host__ __device__ constexpr int slot_of(int piece) { return piece >= 5 ? piece - 5 : piece; }

DEV void load_w(uint32_t base, const uint8_t* weights, int piece) {
  const uint32_t bar = base + W_FULL + 8 * slot_of(piece), dst = base + OFF_W + slot_of(piece) * SLOT;
  bar_expect(bar, SLOT);
  bulk_load(dst, weights + piece * SLOT, HALF_SLOT, bar);
  bulk_load(dst + HALF_SLOT, weights + piece * SLOT + HALF_SLOT, HALF_SLOT, bar);
}
// The first fill of slots 1-4: each CTA of a pair sends one half to both, and expects the whole piece.
DEV void load_w_shared(uint32_t base, const uint8_t* weights, int piece) {
  if (CLUSTER == 2) {
    const uint32_t bar = base + W_FULL + 8 * piece, offset = piece * SLOT + (blockIdx.x & 1) * HALF_SLOT;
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
DEV void leave_slot(int* count, uint32_t base, const uint8_t* weights, int next_piece) {
  if ((thread_id() & 31) == 0) {
    if (atomicAdd(count, 1) == 15) load_w(base, weights, next_piece);
  }
  __syncwarp();
}

// ---------------------------------------------------------------- products
#define ACC8(c, d, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define ACC32(c, d, i) ACC8(c, d, i), ACC8(c, d, i + 8), ACC8(c, d, i + 16), ACC8(c, d, i + 24)
#define FLOAT_UPDATE(v) "+f"(v)
#define FLOAT_WRITE(v) "=f"(v)
#define HALF_UPDATE(v) "+r"(v)
#define HALF_WRITE(v) "=r"(v)
#define MMA_UP                                                                   \
  "{\n.reg .pred p;\n.reg .b64 da, db;\n"                                        \
  "setp.ne.b32 p, %35, 0;\n"                                                     \
  "mov.b64 da, {%32, %34};\n"                                                    \
  "mov.b64 db, {%33, %34};\n"                                                    \
  "wgmma.mma_async.sync.aligned.m64n128k16.f16.f16.f16 "                         \
  "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"                      \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, da, db, p, 1, 1, 0, 0;\n}\n"
#define MMA_DOWN                                                                 \
  "{\n.reg .pred p;\n.reg .b64 db;\n"                                            \
  "setp.ne.b32 p, %70, 0;\n"                                                     \
  "mov.b64 db, {%68, %69};\n"                                                    \
  "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "                         \
  "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"                      \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"             \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"             \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, "           \
  "{%64,%65,%66,%67}, db, p, 1, 1, 0;\n}\n"

constexpr uint32_t DESC_HI = 0x40000040u;  // 128-byte swizzle, stride offset 1024
DEV uint32_t desc_lo(uint32_t addr) { return ((addr & 0x3FFFF) >> 4) | (1u << 16); }

template <int FROM, int TO>
DEV void gemm_up(uint32_t (&h)[32], uint32_t a, uint32_t b) {
#pragma unroll
  for (int k = FROM; k < TO; k++) {
    const uint32_t ak = a + (k >> 2) * 512 + (k & 3) * 2, bk = b + (k >> 2) * 1024 + (k & 3) * 2;
    if (k == 0) asm volatile(MMA_UP : ACC32(HALF_WRITE, h, 0) : "r"(ak), "r"(bk), "r"(DESC_HI), "n"(0));
    else asm volatile(MMA_UP : ACC32(HALF_UPDATE, h, 0) : "r"(ak), "r"(bk), "r"(DESC_HI), "n"(1));
  }
}
template <bool FIRST>
DEV void gemm_down(float (&y)[64], const uint32_t (&h)[32], uint32_t b) {
#pragma unroll
  for (int k = 0; k < 8; k++) {
    const uint32_t bk = b + (k >> 2) * 1024 + (k & 3) * 2;
    if (FIRST && k == 0)
      asm volatile(MMA_DOWN : ACC32(FLOAT_WRITE, y, 0), ACC32(FLOAT_WRITE, y, 32)
                   : "r"(h[0]), "r"(h[1]), "r"(h[2]), "r"(h[3]), "r"(bk), "r"(DESC_HI), "n"(0));
    else
      asm volatile(MMA_DOWN : ACC32(FLOAT_UPDATE, y, 0), ACC32(FLOAT_UPDATE, y, 32)
                   : "r"(h[4 * k]), "r"(h[4 * k + 1]), "r"(h[4 * k + 2]), "r"(h[4 * k + 3]),
                     "r"(bk), "r"(DESC_HI), "n"(1));
  }
}
DEV void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEV void mma_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }
DEV void pin(float (&d)[64]) {
#pragma unroll
  for (int i = 0; i < 64; i++) asm volatile("" : "+f"(d[i])::"memory");
}
DEV void pin(uint32_t (&d)[32]) {
#pragma unroll
  for (int i = 0; i < 32; i++) asm volatile("" : "+r"(d[i])::"memory");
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
#pragma unroll
  for (int g = 0; g < 4; g++) {
    uint32_t b[4];
    load4(b, bias_addr + 64 * g);
#pragma unroll
    for (int t = 0; t < 8; t++)
      asm volatile("fma.rn.relu.f16x2 %0, %0, %1, %2;" : "+r"(h[8 * g + t]) : "r"(0x3C003C00u), "r"(b[t >> 1]));
  }
}
DEV float quad_sum(float v) {
  v += __shfl_xor_sync(~0u, v, 1);
  return v + __shfl_xor_sync(~0u, v, 2);
}
// Accumulator 16g + 4j + 2r + e of quad lane q is feature 32g + 8q + 2j + e of the thread's row r.
DEV void norm_and_store(float (&y)[64], uint32_t base, uint4* out, int first_row) {
  const uint32_t tid = thread_id(), q = tid & 3;
  float s[4] = {0.f, 0.f, 0.f, 0.f};
#pragma unroll
  for (int n = 0; n < 8; n++) {
    uint32_t b[4];
    load4(b, base + OFF_B2 + 32 * q + 128 * (n >> 1) + 16 * (n & 1));
#pragma unroll
    for (int i = 0; i < 8; i++) {
      y[8 * n + i] += __uint_as_float(b[2 * (i >> 2) + (i & 1)]);
      s[i & 3] = fmaf(y[8 * n + i], y[8 * n + i], s[i & 3]);
    }
  }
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
struct Context {
  uint32_t base;
  int* counts;
  const CUtensorMap* map_x;
  const uint8_t* x;
  const uint8_t* weights;
};

// Pass 0 walks the pieces 0..7, and pass 1 walks 6, 7, 4, 5, 2, 3, 0, 1.
template <int PASS, int STEP>
DEV void run_chunk(float (&y)[64], const Context& c) {
  constexpr int chunk = PASS ? 3 - STEP : STEP;
  constexpr int up_slot = slot_of(2 * chunk), down_slot = slot_of(2 * chunk + 1);
  const uint32_t base = c.base;
  const int wg = warpgroup();
  const uint32_t x_desc = desc_lo(base) + wg * (X_TILE >> 4), w_desc = desc_lo(base + OFF_W);
  const uint32_t up_desc = w_desc + up_slot * (SLOT >> 4);
  uint32_t h[32];

  if (STEP == 0) bar_wait(base + X_FULL + 8 * wg, PASS);
  // Pieces 5-7 are the second use of their slots; all others are a first or third use.
  bar_wait(base + W_FULL + 8 * up_slot, chunk == 3 ? 1 : 0);
  if (ORDER == 2 && STEP == 3) turn_wait(PASS, wg);
  mma_fence();
  if constexpr (PASS == 0 && STEP == 0) {
    gemm_up<0, 4>(h, x_desc, up_desc);
    mma_commit();
    mma_wait();
    pin(h);
    bar_wait(base + LATE_FULL, 0);
    mma_fence();
    gemm_up<4, 8>(h, x_desc, up_desc);
  } else {
    gemm_up<0, 8>(h, x_desc, up_desc);
  }
  mma_commit();
  mma_wait();
  pin(h);

  if (PASS == 0 && STEP == 0) {
    if (thread_id() == 0) {
      load_w_shared(base, c.weights, 3);
      load_w_shared(base, c.weights, 4);
    }
    __syncwarp();
  }
  if (STEP == 0) leave_slot(c.counts + 4 * PASS, base, c.weights, PASS ? 1 : 5);
  if (PASS == 0 && STEP == 1) leave_slot(c.counts + 2, base, c.weights, 7);
  if (PASS == 0 && STEP == 3) {  // this warpgroup's x tile is dead: fetch the next
    asm volatile("bar.sync %0, 128;" ::"r"(1 + wg) : "memory");
    if ((thread_id() & 127) == 0) load_x(base, c.map_x, wg, blockIdx.x * 512 + 256 + 64 * wg);
    __syncwarp();
  }

  activate(h, base + OFF_B1 + chunk * 256 + (thread_id() & 3) * 16);
  pin(h);

  bar_wait(base + W_FULL + 8 * down_slot, chunk >= 2 ? 1 : 0);
  if (ORDER == 1 && STEP == 3) turn_wait(PASS, wg);
  mma_fence();
  gemm_down<STEP == 0>(y, h, w_desc + down_slot * (SLOT >> 4));
  mma_commit();
  if (ORDER != 0 && STEP == 3) turn_pass(PASS, wg);
  mma_wait();
  pin(y);

  if (STEP == 0) leave_slot(c.counts + 4 * PASS + 1, base, c.weights, PASS ? 2 : 6);
  if (PASS == 1 && STEP == 1) leave_slot(c.counts + 6, base, c.weights, 0);
  if (PASS == 0 && STEP == PREFETCH_CHUNK) {
    if ((thread_id() & 127) == 0) prefetch_l2(c.x + (size_t)(blockIdx.x * 512 + 256 + 64 * wg) * 256, X_TILE);
    __syncwarp();
  }
}

template <int PASS>
DEV void run_pass(const Context& c, uint4* out) {
  float y[64];
  run_chunk<PASS, 0>(y, c);
  run_chunk<PASS, 1>(y, c);
  run_chunk<PASS, 2>(y, c);
  run_chunk<PASS, 3>(y, c);
  if (PASS == 0) cluster_arrive();  // every multicast piece has landed here
  norm_and_store(y, c.base, out, blockIdx.x * 512 + 256 * PASS);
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
  int* counts = reinterpret_cast<int*>(smem + OFF_COUNT);
  const int tid = threadIdx.x, row0 = blockIdx.x * 512;

  if (tid == 0) {
#pragma unroll
    for (int i = 0; i < 10; i++)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(base + X_FULL + 8 * i) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    bar_expect(base + X_FULL, X_TILE / 2);
    load_box(base, &map_x, 0, row0, base + X_FULL);
    bar_expect(base + W_FULL, HALF_SLOT);
    bulk_load(base + OFF_W, weights, HALF_SLOT, base + W_FULL);
    bar_expect(base + LATE_FULL, X_TILE / 2 + HALF_SLOT + PARAM_BYTES);
    load_box(base + X_TILE / 2, &map_x, 64, row0, base + LATE_FULL);
    bulk_load(base + OFF_W + HALF_SLOT, weights + HALF_SLOT, HALF_SLOT, base + LATE_FULL);
    bulk_load(base + OFF_B1, weights + 8 * SLOT, PARAM_BYTES, base + LATE_FULL);
  } else if (tid == 32) {
    prefetch_l2(weights + blockIdx.x * 2048, 2048);
    prefetch_l2(x + (size_t)row0 * 256, X_TILE);  // does not wait for the tensor map
    if (blockIdx.x == 0) prefetch_l2(weights + 8 * SLOT, PARAM_BYTES);
  } else if (tid >= 64 && tid < 72) {
    counts[tid - 64] = 0;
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

  const Context c = {base, counts, &map_x, x, weights};
  run_pass<0>(c, out);
  run_pass<1>(c, out);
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
