// Fused linear + ReLU + linear + LayerNorm. 128 CTAs, two passes of 256 rows, four warpgroups of 64 rows.
// The hidden dimension goes in chunks of 64: 8 x m64n64k16 from shared memory, then 4 x m64n128k16 with
// A in registers. Five weight slots are walked 0..7 and then 7..0; the last warp to leave a slot refills it.
// arch: sm_90a
// tune: MERGE = 0, 1
// tune: PREFETCH_STEP = 3, 1, 5
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cuda.h>
#include <cstdint>

constexpr uint32_t X_TILE = 16384, SLOT = 32768, PARAM_BYTES = 2560;
constexpr uint32_t OFF_W = 4 * X_TILE, OFF_B1 = OFF_W + 5 * SLOT;
constexpr uint32_t OFF_B2 = OFF_B1 + 1024, OFF_GAMMA = OFF_B2 + 512, OFF_BETA = OFF_GAMMA + 512;
constexpr uint32_t X_FULL = OFF_B1 + PARAM_BYTES, W_FULL = X_FULL + 32, OFF_COUNT = W_FULL + 48;
constexpr int SMEM_BYTES = OFF_COUNT + 32;

#define DEV __device__ __forceinline__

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
DEV void bulk_load(uint32_t dst, const void* src, uint32_t bytes, uint32_t bar) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(dst), "l"(src), "r"(bytes), "r"(bar) : "memory");
}
DEV void prefetch_l2(const void* src, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(src), "r"(bytes) : "memory");
}
DEV void load_x(uint32_t base, const CUtensorMap* map, int wg, int row) {
  const uint32_t bar = base + X_FULL + 8 * wg;
  bar_expect(bar, X_TILE);
#pragma unroll
  for (int i = 0; i < 2; i++)
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
                 ::"r"(base + wg * X_TILE + i * 8192), "l"(map), "r"(bar), "r"(64 * i), "r"(row) : "memory");
}
DEV void load_w(uint32_t base, const uint8_t* weights, int chunk, int slot) {
  const uint32_t bar = base + W_FULL + 8 * slot;
  bar_expect(bar, SLOT);
  bulk_load(base + OFF_W + slot * SLOT, weights + chunk * SLOT, SLOT, bar);
}

// ---------------------------------------------------------------- products
#define ACC8(c, d, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define ACC32(c, d, i) ACC8(c, d, i), ACC8(c, d, i + 8), ACC8(c, d, i + 16), ACC8(c, d, i + 24)
#define READ_WRITE(v) "+f"(v)
#define WRITE_ONLY(v) "=f"(v)
#define MMA_N64                                                                  \
  "{\n.reg .pred p;\n.reg .b64 da, db;\n"                                        \
  "setp.ne.b32 p, %35, 0;\n"                                                     \
  "mov.b64 da, {%32, %34};\n"                                                    \
  "mov.b64 db, {%33, %34};\n"                                                    \
  "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "                          \
  "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"                      \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, da, db, p, 1, 1, 0, 0;\n}\n"

constexpr uint32_t DESC_HI = 0x40000040u;  // 128-byte swizzle, stride offset 1024
DEV uint32_t desc_lo(uint32_t addr) { return ((addr & 0x3FFFF) >> 4) | (1u << 16); }

DEV void gemm_up(float (&h)[32], uint32_t a, uint32_t b) {
  asm volatile(MMA_N64 : ACC32(WRITE_ONLY, h, 0) : "r"(a), "r"(b), "r"(DESC_HI), "r"(0));
#pragma unroll
  for (int k = 1; k < 8; k++) {
    const uint32_t step = (k >> 2) * 512 + (k & 3) * 2;
    asm volatile(MMA_N64 : ACC32(READ_WRITE, h, 0) : "r"(a + step), "r"(b + step), "r"(DESC_HI), "r"(1));
  }
}
DEV void gemm_down(float (&y)[64], const uint32_t (&p)[16], uint32_t b) {
#pragma unroll
  for (int k = 0; k < 4; k++)
    asm volatile(
        "{\n.reg .pred p;\n.reg .b64 db;\n"
        "setp.ne.b32 p, %70, 0;\n"
        "mov.b64 db, {%68, %69};\n"
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
        "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
        "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"
        "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"
        "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, "
        "{%64,%65,%66,%67}, db, p, 1, 1, 0;\n}\n"
        : ACC32(READ_WRITE, y, 0), ACC32(READ_WRITE, y, 32)
        : "r"(p[4 * k]), "r"(p[4 * k + 1]), "r"(p[4 * k + 2]), "r"(p[4 * k + 3]), "r"(b + 2 * k), "r"(DESC_HI), "r"(1));
}
DEV void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void mma_finish() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}
template <int N>
DEV void pin(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(d[i])::"memory");
}

// ---------------------------------------------------------------- elementwise parts
DEV uint32_t pack(float lo, float hi) {
  uint32_t r;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
  return r;
}
DEV void activate(uint32_t (&p)[16], const float (&h)[32], uint32_t bias_addr) {
#pragma unroll
  for (int g = 0; g < 2; g++) {
    uint32_t b[4];
    asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(bias_addr + 16 * g));
#pragma unroll
    for (int t = 0; t < 8; t++) {
      const int i = 8 * g + t;
      asm volatile("fma.rn.relu.f16x2 %0, %1, %2, %3;"
                   : "=r"(p[i]) : "r"(pack(h[2 * i], h[2 * i + 1])), "r"(0x3C003C00u), "r"(b[t >> 1]));
    }
  }
}
DEV void load8(float (&v)[8], uint32_t addr) {
#pragma unroll
  for (int i = 0; i < 8; i += 4)
    asm volatile("ld.shared.v4.f32 {%0,%1,%2,%3}, [%4];"
                 : "=f"(v[i]), "=f"(v[i + 1]), "=f"(v[i + 2]), "=f"(v[i + 3]) : "r"(addr + 4 * i) : "memory");
}
DEV float quad_sum(float v) {
  v += __shfl_xor_sync(~0u, v, 1);
  return v + __shfl_xor_sync(~0u, v, 2);
}
// Accumulator 16g + 4j + 2r + e of quad lane q is feature 32g + 8q + 2j + e of the thread's row r.
DEV void norm_and_store(float (&y)[64], uint32_t params, uint4* out) {
  float s[4] = {y[0], y[1], y[2], y[3]};
#pragma unroll
  for (int i = 4; i < 64; i++) s[i & 3] += y[i];
  const float mean0 = quad_sum(s[0] + s[1]) * (1.f / 128), mean1 = quad_sum(s[2] + s[3]) * (1.f / 128);
  s[0] = s[1] = s[2] = s[3] = 0.f;
#pragma unroll
  for (int i = 0; i < 64; i++) {
    y[i] -= (i & 2) ? mean1 : mean0;
    s[i & 3] = fmaf(y[i], y[i], s[i & 3]);
  }
  const float rstd[2] = {rsqrtf(quad_sum(s[0] + s[1]) * (1.f / 128) + 1e-5f),
                         rsqrtf(quad_sum(s[2] + s[3]) * (1.f / 128) + 1e-5f)};
#pragma unroll
  for (int g = 0; g < 4; g++) {
    float gamma[8], beta[8];
    load8(gamma, params + OFF_GAMMA + 128 * g);
    load8(beta, params + OFF_BETA + 128 * g);
#pragma unroll
    for (int r = 0; r < 2; r++) {
      uint32_t v[4];
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const int i = 16 * g + 4 * j + 2 * r;
        v[j] = pack(fmaf(y[i] * rstd[r], gamma[2 * j], beta[2 * j]),
                    fmaf(y[i + 1] * rstd[r], gamma[2 * j + 1], beta[2 * j + 1]));
      }
      out[r * 8 * 16 + 4 * g] = make_uint4(v[0], v[1], v[2], v[3]);
    }
  }
}

DEV int slot_of(int chunk) { return chunk >= 5 ? chunk - 5 : chunk; }

__global__ void __launch_bounds__(512, 1)
mlp_norm_kernel(const __grid_constant__ CUtensorMap map_x, const uint8_t* __restrict__ x,
                const uint8_t* __restrict__ weights, uint4* __restrict__ out) {
  extern __shared__ __align__(1024) uint8_t smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  int* counts = reinterpret_cast<int*>(smem + OFF_COUNT);
  const int tid = threadIdx.x;
  const int wg = __shfl_sync(~0u, tid >> 7, 0);
  const int row0 = blockIdx.x * 512;

  if (tid == 0) {
#pragma unroll
    for (int i = 0; i < 9; i++)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(base + X_FULL + 8 * i) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    bar_expect(base + W_FULL, SLOT + PARAM_BYTES);
    load_x(base, &map_x, 0, row0);
    bulk_load(base + OFF_W, weights, SLOT, base + W_FULL);
    bulk_load(base + OFF_B1, weights + 8 * SLOT, PARAM_BYTES, base + W_FULL);
  } else if (tid == 32) {
    prefetch_l2(weights + blockIdx.x * 2048, 2048);
  } else if (tid >= 64 && tid < 72) {
    counts[tid - 64] = 0;
  }
  __syncthreads();
  if (tid == 384) {  // the order of these loads staggers the warpgroups
#pragma unroll
    for (int i = 1; i < 4; i++) {
      load_x(base, &map_x, i, row0 + 64 * i);
      load_w(base, weights, i, i);
    }
    load_w(base, weights, 4, 4);
  }
  __syncwarp();

  const uint32_t params = base + (tid & 3) * 32;
  const uint32_t x_desc = desc_lo(base + wg * X_TILE), w_desc = desc_lo(base + OFF_W);

#pragma unroll 1
  for (int pass = 0; pass < 2; pass++) {
    float y[64], h[32];
    uint32_t p[16];
    int chunk = pass ? 7 : 0;

    bar_wait(base + X_FULL + 8 * wg, pass);
    bar_wait(base + W_FULL + 8 * slot_of(chunk), pass);
    mma_fence();
    gemm_up(h, x_desc, w_desc + slot_of(chunk) * (SLOT >> 4));
    mma_finish();
    pin(h);
#pragma unroll
    for (int g = 0; g < 4; g++) {
      float b[8];
      load8(b, params + OFF_B2 + 128 * g);
#pragma unroll
      for (int i = 0; i < 16; i++) y[16 * g + i] = b[2 * (i >> 2) + (i & 1)];
    }
    pin(y);

#pragma unroll 1
    for (int step = 0; step < 7; step++) {
      const int next = pass ? chunk - 1 : chunk + 1;
      const int slot = slot_of(chunk), next_slot = slot_of(next);
      // Chunks 5-7 are the second use of their slots; all others are a first or third use.
      const uint32_t next_parity = next >= 5 ? 1 : 0;
      activate(p, h, params + OFF_B1 + chunk * 128);
#if MERGE
      bar_wait(base + W_FULL + 8 * next_slot, next_parity);
#endif
      pin(y);
      mma_fence();
      gemm_down(y, p, w_desc + slot * (SLOT >> 4) + 1024);
#if !MERGE
      mma_finish();
      pin(y);
      bar_wait(base + W_FULL + 8 * next_slot, next_parity);
      mma_fence();
#endif
      gemm_up(h, x_desc, w_desc + next_slot * (SLOT >> 4));
      mma_finish();
      pin(h);
      pin(y);

      if (step < 3 && (tid & 31) == 0) {
        if (atomicAdd(counts + 4 * pass + step, 1) == 15) load_w(base, weights, pass ? chunk - 5 : chunk + 5, slot);
      }
      if (pass == 0 && step == PREFETCH_STEP && (tid & 127) == 0)
        prefetch_l2(x + (size_t)(row0 + 256 + 64 * wg) * 256, X_TILE);
      __syncwarp();
      chunk = next;
    }

    if (pass == 0) {  // this warpgroup's x tile is dead: fetch the next
      asm volatile("bar.sync %0, 128;" ::"r"(1 + wg) : "memory");
      if ((tid & 127) == 0) load_x(base, &map_x, wg, row0 + 256 + 64 * wg);
      __syncwarp();
    }
    activate(p, h, params + OFF_B1 + chunk * 128);
    pin(y);
    mma_fence();
    gemm_down(y, p, w_desc + slot_of(chunk) * (SLOT >> 4) + 1024);
    mma_finish();
    pin(y);

    const int row = row0 + 256 * pass + (tid >> 5) * 16 + ((tid & 31) >> 2);
    norm_and_store(y, params, out + row * 16 + (tid & 3));
  }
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
