// Persistent flash attention: one TMA producer warpgroup and three rotating consumer warpgroups.
// Tile: 192 query rows (64 a consumer) x 128 keys; two stages each of K and V; lazy rescaling of O.
// A head is 21 full tiles and one short tile of 64 rows.
// ORDER: 0 free running, 1 a turn covers PV and the next QK, 2 a turn covers PV, 3 a turn covers QK.
// arch: sm_90a
// tune: ORDER = 2, 1, 0, 3
// tune: UNROLL = 1, 2
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cuda.h>
#include <cstdint>

constexpr int LEN = 4096, HEADS = 128, STEPS = 32, GRID = 132, STEP_UNROLL = UNROLL;
constexpr uint32_t OFF_Q = 0, OFF_K = 49152, OFF_V = OFF_K + 65536, OFF_O = OFF_V + 65536;
constexpr uint32_t OFF_BAR = OFF_O + 49152;
constexpr uint32_t K_FULL = OFF_BAR, V_FULL = OFF_BAR + 16, K_EMPTY = OFF_BAR + 32, V_EMPTY = OFF_BAR + 48;
constexpr uint32_t Q_FULL = OFF_BAR + 64, Q_EMPTY = OFF_BAR + 96;
constexpr int SMEM_BYTES = OFF_BAR + 128 + 1024;
constexpr uint64_t EVICT_FIRST = 0x12F0000000000000ull, EVICT_NORMAL = 0x1000000000000000ull;

#define DEV __device__ __forceinline__

DEV void bar_init(uint32_t bar, uint32_t count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}
DEV void bar_expect(uint32_t bar, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
// One arrival a warp.
DEV void bar_release(uint32_t bar, int lane) {
  asm volatile("{\n.reg .pred p;\nsetp.eq.s32 p, %1, 0;\n@p mbarrier.arrive.shared::cta.b64 _, [%0];\n}"
               ::"r"(bar), "r"(lane) : "memory");
}
DEV void bar_wait(uint32_t bar, uint32_t parity) {
  asm volatile("{\n.reg .pred p;\nWAIT_LOOP:\n"
               "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
               "@p bra WAIT_DONE;\nbra WAIT_LOOP;\nWAIT_DONE:\n}" ::"r"(bar), "r"(parity) : "memory");
}
DEV void turn_wait(int id) { asm volatile("bar.sync %0, 256;" ::"r"(id) : "memory"); }
DEV void turn_pass(int id) { asm volatile("bar.arrive %0, 256;" ::"r"(id) : "memory"); }

DEV void tma_load(uint32_t dst, const CUtensorMap* map, uint32_t bar, int x, int y, uint64_t hint) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%3, %4}], [%2], %5;"
               ::"r"(dst), "l"(map), "r"(bar), "r"(x), "r"(y), "l"(hint) : "memory");
}
DEV void tma_store(const CUtensorMap* map, uint32_t src, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3}], [%1], %4;"
               ::"l"(map), "r"(src), "r"(x), "r"(y), "l"(EVICT_FIRST) : "memory");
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

#define ACC8(C, i) C(d[i]), C(d[i + 1]), C(d[i + 2]), C(d[i + 3]), C(d[i + 4]), C(d[i + 5]), C(d[i + 6]), C(d[i + 7])
#define ACC64(C) ACC8(C, 0), ACC8(C, 8), ACC8(C, 16), ACC8(C, 24), ACC8(C, 32), ACC8(C, 40), ACC8(C, 48), ACC8(C, 56)
#define READ_WRITE(x) "+f"(x)
#define WRITE_ONLY(x) "=f"(x)
#define WGMMA                                                                         \
  "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "                              \
  "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"                           \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"                  \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"                  \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, "

// The high word is constant: 128-byte swizzle and a stride offset of 1024.
DEV uint64_t desc(uint32_t lo) { return (0x40000040ull << 32) | lo; }
DEV uint32_t desc_lo(uint32_t addr, uint32_t leading) { return ((addr & 0x3FFFF) >> 4) | ((leading >> 4) << 16); }

DEV void mma_qk_first(float (&d)[64], uint64_t a, uint64_t b) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, 0, 0;\n" WGMMA "%64, %65, p, 1, 1, 0, 0;\n}"
               : ACC64(WRITE_ONLY) : "l"(a), "l"(b));
}
DEV void mma_qk(float (&d)[64], uint64_t a, uint64_t b) {
  asm volatile("{\n.reg .pred p;\nsetp.eq.b32 p, 0, 0;\n" WGMMA "%64, %65, p, 1, 1, 0, 0;\n}"
               : ACC64(READ_WRITE) : "l"(a), "l"(b));
}
DEV void mma_pv(float (&d)[64], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint64_t b) {
  asm volatile("{\n.reg .pred p;\nsetp.eq.b32 p, 0, 0;\n" WGMMA "{%64,%65,%66,%67}, %68, p, 1, 1, 1;\n}"
               : ACC64(READ_WRITE) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(b));
}

DEV float ex2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
DEV uint32_t pack(float lo, float hi) {
  uint32_t r;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
  return r;
}
DEV float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(0xffffffffu, x, 1));
  return fmaxf(x, __shfl_xor_sync(0xffffffffu, x, 2));
}
DEV float quad_sum(float x) {
  x += __shfl_xor_sync(0xffffffffu, x, 1);
  return x + __shfl_xor_sync(0xffffffffu, x, 2);
}

// A round covers six heads (the last, two). Blocks 0..43 run 22 rounds and share all the short tiles.
struct Tile {
  int row;  // first query row, counted over all heads
  bool is_short;
};
DEV Tile get_tile(int r) {
  int b = blockIdx.x;
  if (b < 44) b = (b + 132 - 6 * r) % 44;
  const int shorts = r < 21 ? 6 : 2;
  const int f = b - shorts;
  Tile t;
  t.is_short = f < 0;
  t.row = f < 0 ? (6 * r + b) * LEN + 4032 : (6 * r + f / 21) * LEN + (f % 21) * 192;
  return t;
}

// The rotation: take and pass the turn around the two products.
DEV void before_qk(int j, int me) { if (ORDER == 3 || (ORDER == 1 && j == 0)) turn_wait(me); }
DEV void after_qk(int next) { if (ORDER == 3 || ORDER == 1) turn_pass(next); }
DEV void before_pv(int me) { if (ORDER == 1 || ORDER == 2) turn_wait(me); }
DEV void after_pv(int j, int next) { if (ORDER == 2 || (ORDER == 1 && j == STEPS - 1)) turn_pass(next); }

__global__ void __launch_bounds__(512, 1)
attention_kernel(const __grid_constant__ CUtensorMap map_q, const __grid_constant__ CUtensorMap map_k,
                 const __grid_constant__ CUtensorMap map_v, const __grid_constant__ CUtensorMap map_o) {
  extern __shared__ uint8_t smem_raw[];
  const uint32_t base = ((uint32_t)__cvta_generic_to_shared(smem_raw) + 1023u) & ~1023u;
  const int warp = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0);
  const int lane = threadIdx.x & 31;
  const int rounds = blockIdx.x < 44 ? 22 : 21;

  if (threadIdx.x == 0) {
    for (int i = 0; i < 2; i++) {
      bar_init(base + K_FULL + 8 * i, 1);
      bar_init(base + V_FULL + 8 * i, 1);
      bar_init(base + K_EMPTY + 8 * i, 12);
      bar_init(base + V_EMPTY + 8 * i, 12);
    }
    for (int i = 0; i < 3; i++) {
      bar_init(base + Q_FULL + 8 * i, 1);
      bar_init(base + Q_EMPTY + 8 * i, 4);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();

  if (warp < 4) {
    // Producers: warp 0 streams K and V, warps 1..3 load Q for one consumer each.
    asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    if (lane == 0) {
      if (warp == 0) {
#pragma unroll 1
        for (int r = 0; r < rounds; r++) {
          const int head_row = get_tile(r).row & ~(LEN - 1);
#pragma unroll 1
          for (int j = 0; j < STEPS; j++) {
            const uint32_t st = j & 1, parity = ((j >> 1) & 1) ^ 1;
            const uint32_t bars = base + 8 * st, buf = base + 32768 * st;
            const int y = head_row + j * 128;
            bar_wait(bars + K_EMPTY, parity);
            bar_expect(bars + K_FULL, 32768);
            tma_load(buf + OFF_K, &map_k, bars + K_FULL, 0, y, EVICT_NORMAL);
            tma_load(buf + OFF_K + 16384, &map_k, bars + K_FULL, 64, y, EVICT_NORMAL);
            bar_wait(bars + V_EMPTY, parity);
            bar_expect(bars + V_FULL, 32768);
            tma_load(buf + OFF_V, &map_v, bars + V_FULL, 0, y, EVICT_NORMAL);
            tma_load(buf + OFF_V + 16384, &map_v, bars + V_FULL, 64, y, EVICT_NORMAL);
          }
        }
      } else {
        const int w = warp - 1;
        const uint32_t bars = base + 8 * w, buf = base + OFF_Q + 16384 * w;
        uint32_t parity = 1;
#pragma unroll 1
        for (int r = 0; r < rounds; r++) {
          const Tile t = get_tile(r);
          if (t.is_short && w != 0) continue;
          while (true) {  // a long wait: sleep between polls
            uint32_t done;
            asm volatile("{\n.reg .pred p;\nmbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
                         "selp.u32 %0, 1, 0, p;\n}" : "=r"(done) : "r"(bars + Q_EMPTY), "r"(parity) : "memory");
            if (done) break;
            __nanosleep(100);
          }
          parity ^= 1;
          bar_expect(bars + Q_FULL, 16384);
          tma_load(buf, &map_q, bars + Q_FULL, 0, t.row + 64 * w, EVICT_FIRST);
          tma_load(buf + 8192, &map_q, bars + Q_FULL, 64, t.row + 64 * w, EVICT_FIRST);
        }
      }
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
    constexpr float SCALE = 0.08838834764831845f * 1.4426950408889634f;
    const int w = (warp >> 2) - 1;
    const int me = 1 + w, next = w == 2 ? 1 : 2 + w;
    const uint32_t q_lo = desc_lo(base + OFF_Q + 16384 * w, 16);
    uint32_t q_parity = 0;
    if (ORDER != 0 && w == 2) turn_pass(1);

#pragma unroll 1
    for (int r = 0; r < rounds; r++) {
      const Tile t = get_tile(r);
      if (t.is_short && w != 0) {
        // No rows here: only keep the barriers moving.
#pragma unroll 1
        for (int j = 0; j < STEPS; j++) {
          const uint32_t bars = base + 8 * (j & 1), parity = (j >> 1) & 1;
          bar_wait(bars + K_FULL, parity);
          __syncwarp();
          before_qk(j, me);
          after_qk(next);
          bar_release(bars + K_EMPTY, lane);
          bar_wait(bars + V_FULL, parity);
          __syncwarp();
          before_pv(me);
          after_pv(j, next);
          bar_release(bars + V_EMPTY, lane);
        }
        continue;
      }

      float o[64];
#pragma unroll
      for (int i = 0; i < 64; i++) o[i] = 0.f;
      float m0 = -1e30f, m1 = -1e30f, l0 = 0.f, l1 = 0.f;  // reference maxima (log2 units) and sums
      bar_wait(base + Q_FULL + 8 * w, q_parity);
      q_parity ^= 1;

#pragma unroll STEP_UNROLL
      for (int j = 0; j < STEPS; j++) {
        const uint32_t st = j & 1, parity = (j >> 1) & 1;
        const uint32_t bars = base + 8 * st;
        const uint32_t k_lo = desc_lo(base + OFF_K, 16) + 2048 * st;
        const uint32_t v_lo = desc_lo(base + OFF_V, 16384) + 2048 * st;

        // S = Q K^T
        float s[64];
        bar_wait(bars + K_FULL, parity);
        before_qk(j, me);
        mma_fence();
        mma_qk_first(s, desc(q_lo), desc(k_lo));
#pragma unroll
        for (int k = 1; k < 8; k++)
          mma_qk(s, desc(q_lo + (k >> 2) * 512 + (k & 3) * 2), desc(k_lo + (k >> 2) * 1024 + (k & 3) * 2));
        mma_commit();
        after_qk(next);
        mma_wait();
        pin(s);
        bar_release(bars + K_EMPTY, lane);
        bar_release(base + Q_EMPTY + 8 * w, lane | (j ^ (STEPS - 1)));  // only after the last QK

        // Maxima of this thread; the quad is consulted only when the reference must move.
        float a0 = fmaxf(s[0], s[1]), a1 = fmaxf(s[2], s[3]), b0 = fmaxf(s[4], s[5]), b1 = fmaxf(s[6], s[7]);
#pragma unroll
        for (int i = 8; i < 64; i += 8) {
          a0 = fmaxf(a0, fmaxf(s[i], s[i + 1]));
          a1 = fmaxf(a1, fmaxf(s[i + 2], s[i + 3]));
          b0 = fmaxf(b0, fmaxf(s[i + 4], s[i + 5]));
          b1 = fmaxf(b1, fmaxf(s[i + 6], s[i + 7]));
        }
        a0 = __fmul_rn(fmaxf(a0, b0), SCALE);
        a1 = __fmul_rn(fmaxf(a1, b1), SCALE);
        if (__any_sync(0xffffffffu, fmaxf(a0 - m0, a1 - m1) > 8.f)) {
          const float n0 = fmaxf(m0, quad_max(a0)), n1 = fmaxf(m1, quad_max(a1));
          const float f0 = ex2(m0 - n0), f1 = ex2(m1 - n1);
          m0 = n0;
          m1 = n1;
          l0 *= f0;
          l1 *= f1;
#pragma unroll
          for (int i = 0; i < 64; i++) o[i] *= (i & 2) ? f1 : f0;
        }

        uint32_t p[32];
#pragma unroll
        for (int i = 0; i < 16; i++) {
          const float e0 = ex2(fmaf(s[4 * i], SCALE, -m0)), e1 = ex2(fmaf(s[4 * i + 1], SCALE, -m0));
          const float e2 = ex2(fmaf(s[4 * i + 2], SCALE, -m1)), e3 = ex2(fmaf(s[4 * i + 3], SCALE, -m1));
          l0 += e0 + e1;
          l1 += e2 + e3;
          p[2 * i] = pack(e0, e1);
          p[2 * i + 1] = pack(e2, e3);
        }
        asm volatile("" : "+f"(l0), "+f"(l1));
        pin(p);
        pin(o);

        // O += P V
        bar_wait(bars + V_FULL, parity);
        before_pv(me);
        mma_fence();
#pragma unroll
        for (int k = 0; k < 8; k++)
          mma_pv(o, p[4 * k], p[4 * k + 1], p[4 * k + 2], p[4 * k + 3], desc(v_lo + 128 * k));
        mma_commit();
        after_pv(j, next);
        mma_wait();
        pin(o);
        bar_release(bars + V_EMPTY, lane);
      }

      // Each warp normalizes, stages and stores its own 16 rows.
      const float i0 = __fdividef(1.f, quad_sum(l0)), i1 = __fdividef(1.f, quad_sum(l1));
      const uint32_t stage = base + OFF_O + 4096 * (warp - 4);
      if (lane == 0) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
      __syncwarp();
      uint32_t lane_addr = stage + (lane & 15) * 128 + (((lane >> 4) ^ (lane & 7)) << 4);
      asm volatile("" : "+r"(lane_addr));
#pragma unroll
      for (int g = 0; g < 8; g++) {
        const uint32_t addr = (lane_addr ^ ((g & 3) << 5)) + (g >> 2) * 2048;
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     ::"r"(addr), "r"(pack(o[8 * g] * i0, o[8 * g + 1] * i0)),
                     "r"(pack(o[8 * g + 2] * i1, o[8 * g + 3] * i1)),
                     "r"(pack(o[8 * g + 4] * i0, o[8 * g + 5] * i0)),
                     "r"(pack(o[8 * g + 6] * i1, o[8 * g + 7] * i1)) : "memory");
      }
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncwarp();
      if (lane == 0) {
        const int y = t.row + 16 * (warp - 4);
        tma_store(&map_o, stage, 0, y);
        tma_store(&map_o, stage + 2048, 64, y);
        asm volatile("cp.async.bulk.commit_group;" ::: "memory");
      }
      __syncwarp();
    }
    if (ORDER != 0 && w == 0) turn_wait(1);  // absorb the last pass
    if (lane == 0) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  }
}

static CUtensorMap make_map(const void* ptr, unsigned box_rows) {
  CUtensorMap map;
  cuuint64_t dims[2] = {128, (cuuint64_t)HEADS * LEN};
  cuuint64_t strides[1] = {256};
  cuuint32_t box[2] = {64, box_rows};
  cuuint32_t elem[2] = {1, 1};
  cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, const_cast<void*>(ptr), dims, strides, box, elem,
                         CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                         CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

extern "C" void attention(const void* q, const void* k, const void* v, void* out, cudaStream_t stream) {
  cudaFuncSetAttribute(attention_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
  const CUtensorMap mq = make_map(q, 64), mk = make_map(k, 128), mv = make_map(v, 128), mo = make_map(out, 16);
  attention_kernel<<<GRID, 512, SMEM_BYTES, stream>>>(mq, mk, mv, mo);
}
