// Linear + cross-entropy as three BF16 wgmma products, with no pass over the logits.
// Forward stores E = exp(logit - r) as [vocabulary/64][tokens][64], with 0 for the label, and sums its rows.
// Backward is dH = E W and dW = E^T (H / S) in one kernel. The label's term (p - 1) is added in FP32: to dH in the
// epilogue, and to the labelled rows of dW by a small kernel. All products are persistent: clusters of two
// blocks draw 256x256 tiles from a counter, a block does 128x256x64 steps (4 stages, B multicast), and a tile's
// epilogue runs from 64 packed registers during the first 8 steps of the next tile.
// Row blocks that leave the safe range are redone with their true maximum.
// arch: sm_90a
// tune: GROUP_M = 16, 8
// tune: STORE_HINT = 1, 0
// tune: LOAD_HINT = 0, 1
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <cstdint>
#include <cstdio>
#include <cstdlib>

#define DEV __device__ __forceinline__

constexpr int TOKENS = 4096, WIDTH = 2048, VOCAB = 128256;
constexpr int VOCAB_TILES = VOCAB / 256;
constexpr int FWD_TILES = 16 * VOCAB_TILES, DH_TILES = 128, DW_TILES = 8 * VOCAB_TILES;
constexpr int BLOCKS = 132;

// Saved for backward. `inverse` holds each row's 1 / S, then 1 / count, then each row's p_label - 1.
constexpr int OWN_TERM = TOKENS + 1;
// `links` lists the tokens of each label: a first token for each label, then a next one for each token; -1 ends.
constexpr int NEXT_TOKEN = VOCAB;

// Shared memory, as offsets from a base aligned to 1024 bytes.
constexpr uint32_t STAGE = 49152, B_OFF = 16384, OUT_OFF = 4 * STAGE;
constexpr uint32_t FULL = OUT_OFF + 32768, EMPTY = FULL + 32, TILE_BAR = FULL + 64, TILE_ID = FULL + 80;
constexpr int SMEM_BYTES = FULL + 128 + 1024;

constexpr uint64_t L2_NORMAL = 0x1000000000000000ull, L2_FIRST = 0x12F0000000000000ull;
constexpr uint64_t STORE_POLICY = STORE_HINT ? L2_FIRST : L2_NORMAL;
constexpr uint64_t STREAM_POLICY = LOAD_HINT ? L2_FIRST : L2_NORMAL;

// Forward's scratch space.
struct Rows {
  float ref[TOKENS];      // the reference r
  float others[TOKENS];   // the sum of E without the label's entry
  float shifted[TOKENS];  // the label's logit - r, from the first pass
  float logit[TOKENS];    // the label's logit, from the maximum pass
  int label[TOKENS];      // 0 for ignored rows
  int redo[16];           // a flag for each 256 rows
  int counter[4];
};

// ---------------------------------------------------------------- primitives

DEV void bar_init(uint32_t bar, uint32_t count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}
DEV void bar_expect(uint32_t bar, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
DEV void bar_wait(uint32_t bar, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred p;\nWAIT_LOOP:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@p bra WAIT_DONE;\nbra WAIT_LOOP;\nWAIT_DONE:\n}\n" ::"r"(bar), "r"(parity) : "memory");
}
DEV uint32_t map_rank(uint32_t address, uint32_t rank) {
  uint32_t remote;
  asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}
DEV void cluster_sync() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}
DEV void tma_load(uint32_t dst, const CUtensorMap* map, int x, int y, uint32_t bar, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(dst), "l"(map), "r"(x), "r"(y), "r"(bar), "l"(policy) : "memory");
}
DEV void tma_multicast(uint32_t dst, const CUtensorMap* map, int x, int y, uint32_t bar, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(dst), "l"(map), "r"(x), "r"(y), "r"(bar), "h"((uint16_t)3),
      "l"(policy) : "memory");
}
DEV void tma_store(const CUtensorMap* map, int x, int y, uint32_t src, uint64_t policy) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2}], [%3], %4;"
               ::"l"(map), "r"(x), "r"(y), "r"(src), "l"(policy) : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}
DEV uint32_t pack_bf16(float low, float high) {
  uint32_t r;
  asm volatile("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  return r;
}
DEV uint32_t pack_f16(float low, float high) {
  uint32_t r;
  asm volatile("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  return r;
}
DEV float2 unpack_f16(uint32_t u) {
  float2 r;
  asm volatile("{\n.reg .b16 lo, hi;\nmov.b32 {lo, hi}, %2;\ncvt.f32.f16 %0, lo;\ncvt.f32.f16 %1, hi;\n}\n"
               : "=f"(r.x), "=f"(r.y) : "r"(u));
  return r;
}
DEV float bf16_low(uint32_t u) { return __uint_as_float(u << 16); }
DEV float bf16_high(uint32_t u) { return __uint_as_float(u & 0xffff0000u); }
DEV float fast_exp(float x) {
  float r;
  asm volatile("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x * 1.4426950408889634f));
  return r;
}
DEV float minus_infinity() { return __uint_as_float(0xff800000u); }
// A load that stays where it is written, well ahead of its use.
DEV uint32_t load_early(const void* p) {
  uint32_t r;
  asm volatile("ld.global.b32 %0, [%1];" : "=r"(r) : "l"(__cvta_generic_to_global(p)) : "memory");
  return r;
}

#define ACC4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define ACC16(i) ACC4(i), ACC4(i + 4), ACC4(i + 8), ACC4(i + 12)
#define ACC64(i) ACC16(i), ACC16(i + 16), ACC16(i + 32), ACC16(i + 48)

// a and b are the descriptors' low words. The high word is the 128-byte swizzle and a stride offset of 1024.
template <int TA, int TB>
DEV void wgmma(float (&d)[128], uint32_t a, uint32_t b, int accumulate) {
  const uint64_t da = 0x4000004000000000ull | a, db = 0x4000004000000000ull | b;
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %130, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "
      "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "
      "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "
      "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, "
      "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
      "}, %128, %129, p, 1, 1, %131, %132;\n}\n"
      : ACC64(0), ACC64(64)
      : "l"(da), "l"(db), "r"(accumulate), "n"(TA), "n"(TB)
      : "memory");
}
DEV void pin(float (&d)[128]) {
#pragma unroll
  for (int i = 0; i < 128; i++) asm volatile("" : "+f"(d[i])::"memory");
}

// ---------------------------------------------------------------- the shared skeleton

DEV uint32_t setup() {
  extern __shared__ __align__(16) unsigned char smem[];
  const uint32_t base = ((uint32_t)__cvta_generic_to_shared(smem) + 1023u) & ~1023u;
  if (threadIdx.x == 0) {
    for (int s = 0; s < 4; s++) {
      bar_init(base + FULL + 8 * s, 1);
      bar_init(base + EMPTY + 8 * s, 16);  // 8 consumer warps in each of 2 blocks
    }
    bar_init(base + TILE_BAR, 1);
    bar_init(base + TILE_BAR + 8, 1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  cluster_sync();
  return base;
}

// Takes a tile from the counter. Nothing waits for the result until it is used.
DEV int draw_tile(int* counter) { return (int)atomicInc((unsigned*)counter, 0x7fffffffu); }

// The cluster's i-th tile. Two slots are enough: tile i is shared after all loads of tile i - 1 were issued,
// and by then every warp of both blocks has read tile i - 1.
DEV int read_tile(uint32_t base, uint32_t i) {
  bar_wait(base + TILE_BAR + 8 * (i & 1), (i >> 1) & 1);
  int id;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(id) : "r"(base + TILE_ID + 4 * (i & 1)) : "memory");
  return id;
}
// Both producers call this, and rank 0 supplies the id.
DEV int share_tile(uint32_t base, uint32_t i, int rank, int id) {
  const uint32_t bar = base + TILE_BAR + 8 * (i & 1), slot = base + TILE_ID + 4 * (i & 1);
  bar_expect(bar, 4);
  if (rank == 0) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const uint32_t remote_slot = map_rank(slot, r), remote_bar = map_rank(bar, r);
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                   ::"r"(remote_slot), "r"(id), "r"(remote_bar) : "memory");
    }
  }
  return read_tile(base, i);
}
// Waits until both blocks have released the stage of step `it`, and arms its full barrier.
DEV uint32_t acquire_stage(uint32_t base, uint32_t it) {
  bar_wait(base + EMPTY + 8 * (it & 3), ((it >> 2) & 1) ^ 1);
  const uint32_t full = base + FULL + 8 * (it & 3);
  bar_expect(full, STAGE);
  return full;
}

struct Consumer {
  uint32_t base, it, tiles, a_desc, b_desc, remote_empty, out, out_lane;
  int lane;

  DEV Consumer(uint32_t base_, int warp) {  // warp is 0 to 7
    base = base_;
    it = 0;
    tiles = 0;
    lane = threadIdx.x & 31;
    a_desc = ((base + (warp >> 2) * 8192) & 0x3FFFF) >> 4;
    b_desc = ((base + B_OFF) & 0x3FFFF) >> 4;
    remote_empty = map_rank(base + EMPTY, lane & 1);
    out = base + OUT_OFF + warp * 4096;
    out_lane = out + (lane & 15) * 128 + (((lane >> 4) ^ (lane & 7)) << 4);
  }
  DEV int next_tile() { return __shfl_sync(0xffffffffu, read_tile(base, tiles++), 0); }

  // Releases the stage of step it - 1 in both blocks.
  DEV void release_previous() {
    asm volatile("{\n.reg .pred p;\nsetp.lt.s32 p, %1, 2;\n@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}\n"
                 ::"r"(remote_empty + 8 * ((it - 1) & 3)), "r"(lane) : "memory");
  }

  // One step of 64 along K. It stays in flight on return.
  template <int TA, int TB>
  DEV void step(float (&acc)[128], bool first) {
    asm volatile("" : "+r"(it));  // keeps the descriptors of all stages from being hoisted into registers
    const uint32_t s = it & 3;
    const uint32_t a = a_desc + s * (STAGE >> 4) + ((TA ? 512u : 1u) << 16);
    const uint32_t b = b_desc + s * (STAGE >> 4) + ((TB ? 512u : 1u) << 16);
    bar_wait(base + FULL + 8 * s, (it >> 2) & 1);
    if (first) pin(acc);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int k = 0; k < 4; k++)
      wgmma<TA, TB>(acc, a + k * (TA ? 128 : 2), b + k * (TB ? 128 : 2), (first && k == 0) ? 0 : 1);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    if (!first) {
      asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
      release_previous();
    }
    it++;
  }

  // The remaining steps of a tile. The accumulators are complete on return.
  template <int TA, int TB>
  DEV void finish(float (&acc)[128], int steps) {
#pragma unroll 1
    for (int k = 0; k < steps; k++) step<TA, TB>(acc, false);
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(acc);
    release_previous();
  }

  // Stages piece p (32 columns of the warp's 16 rows). An odd piece sends its 64 columns to (x, y).
  DEV void store_piece(int p, const uint32_t (&v)[8], const CUtensorMap* map, int x, int y) {
    const uint32_t buffer = ((p >> 1) & 1) * 2048;
    if ((p & 1) == 0) {
      if (lane == 0) asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
      __syncwarp();
    }
#pragma unroll
    for (int s = 0; s < 2; s++)
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"((out_lane ^ (uint32_t)((2 * (p & 1) + s) << 5)) + buffer), "r"(v[4 * s]), "r"(v[4 * s + 1]),
                   "r"(v[4 * s + 2]), "r"(v[4 * s + 3]) : "memory");
    if (p & 1) {
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncwarp();
      if (lane == 0) tma_store(map, x, y, out + buffer, STORE_POLICY);
      __syncwarp();
    }
  }
  DEV void drain() {
    if (lane == 0) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  }
};

// ---------------------------------------------------------------- forward

DEV int forward_m(int id) { return id / (GROUP_M * VOCAB_TILES) * GROUP_M + id % GROUP_M; }
DEV int forward_n(int id) { return id % (GROUP_M * VOCAB_TILES) / GROUP_M; }

// The label's column in the tile less the thread's own offset, if this thread holds it, and else -1.
DEV int label_position(int label, int n, int lane) {
  const int col = label - n * 256 - 2 * (lane & 3);
  return ((unsigned)col < 256u && (col & 6) == 0) ? col : -1;
}

// Piece p of the deferred epilogue: takes out the label, exponentiates, sums and stores. `row` is the warp's first.
DEV void exp_piece(Consumer& c, int p, const uint32_t (&packed)[64], const int (&hit)[2], float (&sum)[2], int row,
                   int n, const CUtensorMap* map_e, Rows* rows) {
  uint32_t v[8];
#pragma unroll
  for (int j = 0; j < 8; j++) v[j] = packed[8 * p + j];
#pragma unroll
  for (int h = 0; h < 2; h++) {
    if ((hit[h] >> 5) == p) {
      const uint32_t keep = (hit[h] & 1) ? 0x0000ffffu : 0xffff0000u;
      uint32_t found = 0;
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const uint32_t u = v[2 * j + h];
        const bool here = ((hit[h] >> 3) & 3) == j;
        found = here ? u : found;
        v[2 * j + h] = here ? ((u & keep) | (0xfc00fc00u & ~keep)) : u;
      }
      const float2 x = unpack_f16(found);
      rows->shifted[row + (c.lane >> 2) + 8 * h] = (hit[h] & 1) ? x.y : x.x;
    }
  }
  __syncwarp();
  if (p == 0) sum[0] = sum[1] = 0.f;
#pragma unroll
  for (int j = 0; j < 8; j++) {
    const float2 x = unpack_f16(v[j]);
    const float e0 = fast_exp(x.x), e1 = fast_exp(x.y);
    sum[j & 1] += e0 + e1;
    v[j] = pack_bf16(e0, e1);
  }
  c.store_piece(p, v, map_e, 0, (n * 4 + (p >> 1)) * TOKENS + row);
  if (p == 7) {
    // Even lanes collect the upper row, and odd lanes the one 8 below.
    const bool odd = c.lane & 1;
    float total = (odd ? sum[1] : sum[0]) + __shfl_xor_sync(0xffffffffu, odd ? sum[0] : sum[1], 1);
    total += __shfl_xor_sync(0xffffffffu, total, 2);
    if ((c.lane & 2) == 0)
      asm volatile("red.global.add.f32 [%0], %1;"
                   ::"l"(__cvta_generic_to_global(&rows->others[row + (c.lane >> 2) + (odd ? 8 : 0)])), "f"(total)
                   : "memory");
    __syncwarp();
  }
}

// Pass 0 makes E for all rows. Passes 1 (MAXIMUM) and 2 redo the flagged row blocks.
template <bool MAXIMUM>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
forward_product(const __grid_constant__ CUtensorMap map_h, const __grid_constant__ CUtensorMap map_w,
                const __grid_constant__ CUtensorMap map_e, Rows* rows, int pass) {
  uint32_t wanted = 0xffffffffu;
  if (pass != 0) {
    wanted = __ballot_sync(0xffffffffu, rows->redo[threadIdx.x & 15] != 0);
    if (wanted == 0) return;
  }
  const uint32_t base = setup();
  const int rank = blockIdx.x & 1;
  const int warp = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0);

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 0) {
      uint32_t it = 0;
      int next = 0;
      if (rank == 0) next = draw_tile(&rows->counter[pass]);
      for (uint32_t i = 0;; i++) {
        if (rank == 0) {
          while (next < FWD_TILES && !((wanted >> forward_m(next)) & 1)) next = draw_tile(&rows->counter[pass]);
        }
        const int id = share_tile(base, i, rank, next);
        if (id >= FWD_TILES) break;
        if (rank == 0) next = draw_tile(&rows->counter[pass]);
        const int a_row = forward_m(id) * 256 + rank * 128, b_row = forward_n(id) * 256 + rank * 128;
#pragma unroll 1
        for (int k = 0; k < WIDTH; k += 64, it++) {
          const uint32_t full = acquire_stage(base, it), dst = base + (it & 3) * STAGE;
          tma_multicast(dst + B_OFF + rank * 16384, &map_w, k, b_row, full, STREAM_POLICY);
          tma_load(dst, &map_h, k, a_row, full, L2_NORMAL);
        }
      }
    }
    cluster_sync();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Consumer c(base, warp - 4);
    const int row_in_tile = rank * 128 + (warp - 4) * 16;
    float acc[128];
#pragma unroll
    for (int i = 0; i < 128; i++) acc[i] = 0.f;

    if constexpr (MAXIMUM) {
#pragma unroll 1
      for (int id = c.next_tile(); id < FWD_TILES; id = c.next_tile()) {
        c.step<0, 0>(acc, true);
        c.finish<0, 0>(acc, WIDTH / 64 - 1);
#pragma unroll
        for (int h = 0; h < 2; h++) {
          const int row = forward_m(id) * 256 + row_in_tile + (c.lane >> 2) + 8 * h;
          const int hit = label_position(rows->label[row], forward_n(id), c.lane);
          float top = minus_infinity(), logit = 0.f;
#pragma unroll
          for (int j = 0; j < 32; j++) {
            const float v0 = acc[4 * j + 2 * h], v1 = acc[4 * j + 2 * h + 1];
            top = fmaxf(top, fmaxf(v0, v1));  // a NaN shows again in the next pass
            logit = hit == 8 * j ? v0 : logit;
            logit = hit == 8 * j + 1 ? v1 : logit;
          }
          if (hit >= 0) rows->logit[row] = logit;
          top = fmaxf(top, __shfl_xor_sync(0xffffffffu, top, 1));
          top = fmaxf(top, __shfl_xor_sync(0xffffffffu, top, 2));
          if ((c.lane & 3) == 0) {
            if (__float_as_int(top) >= 0) atomicMax((int*)&rows->ref[row], __float_as_int(top));
            else atomicMin((unsigned*)&rows->ref[row], __float_as_uint(top));
          }
          __syncwarp();
        }
      }
    } else {
      uint32_t packed[64];
#pragma unroll
      for (int j = 0; j < 64; j++) packed[j] = 0;
      int hit[2] = {-1, -1};
      float sum[2] = {0.f, 0.f};
      int row = -1, n = 0;  // the tile in `packed`; none while row < 0
#pragma unroll 1
      for (int id = c.next_tile(); id < FWD_TILES; id = c.next_tile()) {
#pragma unroll
        for (int p = 0; p < 8; p++) {
          c.step<0, 0>(acc, p == 0);
          if (row >= 0) exp_piece(c, p, packed, hit, sum, row, n, &map_e, rows);
        }
        row = forward_m(id) * 256 + row_in_tile;
        n = forward_n(id);
        const int mine = row + (c.lane >> 2);
        const float r0 = __uint_as_float(load_early(&rows->ref[mine]));
        const float r1 = __uint_as_float(load_early(&rows->ref[mine + 8]));
        const int label0 = (int)load_early(&rows->label[mine]);
        const int label1 = (int)load_early(&rows->label[mine + 8]);
        c.finish<0, 0>(acc, WIDTH / 64 - 8);
#pragma unroll
        for (int j = 0; j < 64; j++) {
          const float r = (j & 1) ? r1 : r0;
          packed[j] = pack_f16(acc[2 * j] - r, acc[2 * j + 1] - r);
        }
        hit[0] = label_position(label0, n, c.lane);
        hit[1] = label_position(label1, n, c.lane);
      }
      if (row >= 0) {
#pragma unroll
        for (int p = 0; p < 8; p++) exp_piece(c, p, packed, hit, sum, row, n, &map_e, rows);
      }
      c.drain();
    }
    cluster_sync();
  }
}

DEV bool is_valid(long long label) { return label >= 0 && label < VOCAB; }
DEV float dot2(uint32_t a, uint32_t b) { return bf16_low(a) * bf16_low(b) + bf16_high(a) * bf16_high(b); }
DEV float warp_sum(float v) {
#pragma unroll
  for (int o = 16; o > 0; o >>= 1) v += __shfl_xor_sync(0xffffffffu, v, o);
  return v;
}

// A warp for each row: the label's logit is the row's reference. It also empties the labels' lists.
__global__ void __launch_bounds__(256)
prepare_rows(const uint4* __restrict__ hidden, const uint4* __restrict__ weight, const long long* __restrict__ labels,
             Rows* rows, int* __restrict__ links) {
  const int word = blockIdx.x * 256 + threadIdx.x;
  if (word < VOCAB) links[word] = -1;
  const int row = blockIdx.x * 8 + (threadIdx.x >> 5), lane = threadIdx.x & 31;
  const int label = is_valid(labels[row]) ? (int)labels[row] : 0;
  float s = 0.f;
#pragma unroll
  for (int j = 0; j < 8; j++) {
    const uint4 a = hidden[row * 256 + j * 32 + lane], b = weight[(size_t)label * 256 + j * 32 + lane];
    s += (dot2(a.x, b.x) + dot2(a.y, b.y)) + (dot2(a.z, b.z) + dot2(a.w, b.w));
  }
  s = warp_sum(s);
  if (lane == 0) {
    rows->ref[row] = s;
    rows->others[row] = 0.f;
    rows->label[row] = label;
  }
  if (blockIdx.x == 0 && threadIdx.x < 4) rows->counter[threadIdx.x] = 0;
}

// Flags and resets the blocks of 256 rows that left the safe range.
__global__ void __launch_bounds__(256) check_rows(Rows* rows) {
  const int row = blockIdx.x * 256 + threadIdx.x;
  const bool safe = rows->others[row] < 4294967296.f && fabsf(rows->shifted[row]) <= 0.25f;
  const int redo = __syncthreads_or(!safe);
  if (threadIdx.x == 0) rows->redo[blockIdx.x] = redo;
  if (redo) {
    rows->ref[row] = minus_infinity();
    rows->others[row] = 0.f;
  }
}

DEV float shifted_label(const Rows* rows, int row) {
  return rows->redo[row >> 8] ? rows->logit[row] - rows->ref[row] : rows->shifted[row];
}

// Block 0 makes the loss and inverse[TOKENS] = 1 / count. Blocks 1 to 32 save 1 / S and p_label - 1, and link tokens.
__global__ void __launch_bounds__(1024)
finish_rows(const Rows* __restrict__ rows, const long long* __restrict__ labels, int* __restrict__ links,
            float* __restrict__ inverse, float* __restrict__ loss) {
  if (blockIdx.x > 0) {
    if (threadIdx.x < 128) {
      const int row = (blockIdx.x - 1) * 128 + threadIdx.x, label = rows->label[row];
      const bool valid = is_valid(labels[row]);
      const float others = rows->others[row], sum = others + expf(shifted_label(rows, row));
      inverse[row] = valid ? 1.f / sum : 0.f;
      inverse[OWN_TERM + row] = valid ? -others / sum : 0.f;
      links[NEXT_TOKEN + row] = valid ? atomicExch(&links[label], row) : -1;
    }
    return;
  }
  __shared__ float totals[32], counts[32];
  float total = 0.f, count = 0.f;
#pragma unroll
  for (int j = 0; j < 4; j++) {
    const int row = j * 1024 + threadIdx.x;
    const float x = shifted_label(rows, row), own = expf(x), others = rows->others[row];
    const float term = x > -1.f ? log1pf(others / own) : logf(others + own) - x;
    if (is_valid(labels[row])) {
      total += term;
      count += 1.f;
    }
  }
  total = warp_sum(total);
  count = warp_sum(count);
  if ((threadIdx.x & 31) == 0) {
    totals[threadIdx.x >> 5] = total;
    counts[threadIdx.x >> 5] = count;
  }
  __syncthreads();
  if (threadIdx.x < 32) {
    total = warp_sum(totals[threadIdx.x]);
    count = warp_sum(counts[threadIdx.x]);
    if (threadIdx.x == 0) {
      *loss = total / count;
      inverse[TOKENS] = count > 0.f ? 1.f / count : 0.f;
    }
  }
}

// ---------------------------------------------------------------- backward

DEV uint32_t scale2(uint32_t u, float s) { return pack_bf16(bf16_low(u) * s, bf16_high(u) * s); }

// scaled = hidden / S, four rows a block. It also starts the tile counter.
__global__ void __launch_bounds__(256)
scale_hidden(const uint4* __restrict__ hidden, const float* __restrict__ inverse, uint4* __restrict__ scaled,
             int* counter, int first_tile) {
  uint4 v[4];
  float s[4];
#pragma unroll
  for (int j = 0; j < 4; j++) {
    v[j] = hidden[(blockIdx.x * 4 + j) * 256 + threadIdx.x];
    s[j] = inverse[blockIdx.x * 4 + j];
  }
#pragma unroll
  for (int j = 0; j < 4; j++)
    scaled[(blockIdx.x * 4 + j) * 256 + threadIdx.x] =
        make_uint4(scale2(v[j].x, s[j]), scale2(v[j].y, s[j]), scale2(v[j].z, s[j]), scale2(v[j].w, s[j]));
  if (blockIdx.x == 0 && threadIdx.x == 0) *counter = first_tile;
}

DEV void plain_piece(Consumer& c, int p, const uint32_t (&packed)[64], const CUtensorMap* map, int row, int col) {
  uint32_t v[8];
#pragma unroll
  for (int j = 0; j < 8; j++) v[j] = packed[8 * p + j];
  c.store_piece(p, v, map, col + (p >> 1) * 64, row);
}

// Tiles below DH_TILES are those of dH, and the rest, up to end_tile, those of dW. Width runs fastest in both.
// A row of dW that is some token's label also goes to `exact` in FP32, at the row of the first token of its list.
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
backward_products(const __grid_constant__ CUtensorMap map_e, const __grid_constant__ CUtensorMap map_w,
                  const __grid_constant__ CUtensorMap map_scaled, const __grid_constant__ CUtensorMap map_dh,
                  const __grid_constant__ CUtensorMap map_dw, const float* __restrict__ inverse,
                  const float* __restrict__ dloss, const uint32_t* __restrict__ weight,
                  const long long* __restrict__ labels, const int* __restrict__ links, float2* __restrict__ exact,
                  int* counter, int end_tile) {
  const uint32_t base = setup();
  const int rank = blockIdx.x & 1;
  const int warp = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0);

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 0) {
      uint32_t it = 0;
      int next = 0;
      if (rank == 0) next = draw_tile(counter);
      for (uint32_t i = 0;; i++) {
        const int id = share_tile(base, i, rank, next);
        if (id >= end_tile) break;
        const int col = (id & 7) * 256 + rank * 128;
        if (id < DH_TILES) {
          const int token = (id >> 3) * 256 + rank * 128;
#pragma unroll 1
          for (int k = 0; k < VOCAB / 64; k++, it++) {
            const uint32_t full = acquire_stage(base, it), dst = base + (it & 3) * STAGE;
            const uint32_t b = dst + B_OFF + rank * 16384;
            tma_multicast(b, &map_w, col, k * 64, full, L2_NORMAL);
            tma_multicast(b + 8192, &map_w, col + 64, k * 64, full, L2_NORMAL);
            tma_load(dst, &map_e, 0, k * TOKENS + token, full, L2_NORMAL);
            tma_load(dst + 8192, &map_e, 0, k * TOKENS + token + 64, full, L2_NORMAL);
          }
          if (rank == 0) next = draw_tile(counter);  // a long tile reserves none ahead
        } else {
          if (rank == 0) next = draw_tile(counter);
          const int panel = (((id - DH_TILES) >> 3) * 4 + rank * 2) * TOKENS;
#pragma unroll 1
          for (int k = 0; k < TOKENS; k += 64, it++) {
            const uint32_t full = acquire_stage(base, it), dst = base + (it & 3) * STAGE;
            const uint32_t b = dst + B_OFF + rank * 16384;
            tma_load(dst, &map_e, 0, panel + k, full, STREAM_POLICY);
            tma_load(dst + 8192, &map_e, 0, panel + TOKENS + k, full, STREAM_POLICY);
            tma_multicast(b, &map_scaled, col, k, full, L2_NORMAL);
            tma_multicast(b + 8192, &map_scaled, col + 64, k, full, L2_NORMAL);
          }
        }
      }
    }
    cluster_sync();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Consumer c(base, warp - 4);
    const int row_in_tile = rank * 128 + (warp - 4) * 16;
    const float factor = dloss[0] * inverse[TOKENS];
    float acc[128];
#pragma unroll
    for (int i = 0; i < 128; i++) acc[i] = 0.f;

    int id = c.next_tile();
#pragma unroll 1
    for (; id < DH_TILES; id = c.next_tile()) {
      const int token = (id >> 3) * 256 + row_in_tile;
      float scale[2], own[2];
      int label[2];
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const int mine = token + (c.lane >> 2) + 8 * h;
        scale[h] = factor * inverse[mine];
        own[h] = factor * inverse[OWN_TERM + mine];
        label[h] = is_valid(labels[mine]) ? (int)labels[mine] : 0;
      }
      c.step<0, 1>(acc, true);
      c.finish<0, 1>(acc, VOCAB / 64 - 1);
      uint32_t w[64];  // the labels' rows of the weight, laid out as the accumulators' pairs
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const uint32_t* source = weight + (label[h] * (WIDTH / 2) + (id & 7) * 128 + (c.lane & 3));
#pragma unroll
        for (int j = 0; j < 32; j++) w[2 * j + h] = load_early(source + 4 * j);
      }
#pragma unroll
      for (int p = 0; p < 8; p++) {
        uint32_t v[8];
#pragma unroll
        for (int j = 0; j < 8; j++) {
          const int q = 8 * p + j, h = j & 1;
          v[j] = pack_bf16(fmaf(own[h], bf16_low(w[q]), acc[2 * q] * scale[h]),
                           fmaf(own[h], bf16_high(w[q]), acc[2 * q + 1] * scale[h]));
        }
        c.store_piece(p, v, &map_dh, (id & 7) * 256 + (p >> 1) * 64, token);
      }
    }

    uint32_t packed[64];
#pragma unroll
    for (int j = 0; j < 64; j++) packed[j] = 0;
    int row = -1, col = 0;  // the tile in `packed`; none while row < 0
#pragma unroll 1
    for (; id < end_tile; id = c.next_tile()) {
#pragma unroll
      for (int p = 0; p < 8; p++) {
        c.step<1, 1>(acc, p == 0);
        if (row >= 0) plain_piece(c, p, packed, &map_dw, row, col);
      }
      row = ((id - DH_TILES) >> 3) * 256 + row_in_tile;
      col = (id & 7) * 256;
      int first[2];
#pragma unroll
      for (int h = 0; h < 2; h++) first[h] = (int)load_early(links + row + (c.lane >> 2) + 8 * h);
      c.finish<1, 1>(acc, TOKENS / 64 - 8);
#pragma unroll
      for (int h = 0; h < 2; h++) {
        if (first[h] >= 0) {
          float2* target = exact + (first[h] * (WIDTH / 2) + (col >> 1) + (c.lane & 3));
#pragma unroll
          for (int j = 0; j < 32; j++) target[4 * j] = make_float2(acc[4 * j + 2 * h], acc[4 * j + 2 * h + 1]);
        }
        __syncwarp();
      }
#pragma unroll
      for (int j = 0; j < 64; j++) packed[j] = pack_bf16(acc[2 * j] * factor, acc[2 * j + 1] * factor);
    }
    if (row >= 0) {
#pragma unroll
      for (int p = 0; p < 8; p++) plain_piece(c, p, packed, &map_dw, row, col);
    }
    c.drain();
    cluster_sync();
  }
}

// A block for each token. The first token of a label's list adds (p_label - 1) * hidden of the whole list to the
// FP32 sums, and writes that row of dW anew.
__global__ void __launch_bounds__(256)
add_label_rows(const uint4* __restrict__ hidden, const long long* __restrict__ labels, const int* __restrict__ links,
               const float* __restrict__ inverse, const float* __restrict__ dloss, const float4* __restrict__ exact,
               uint4* __restrict__ dweight) {
  const int first = blockIdx.x;
  const long long label = labels[first];
  if (!is_valid(label) || links[label] != first) return;
  const float factor = dloss[0] * inverse[TOKENS];
  const float4 a = exact[first * 512 + 2 * threadIdx.x], b = exact[first * 512 + 2 * threadIdx.x + 1];
  float s[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  int token = first;
  do {
    const uint4 x = hidden[token * 256 + threadIdx.x];
    const float own = inverse[OWN_TERM + token];
    token = links[NEXT_TOKEN + token];
    const uint32_t u[4] = {x.x, x.y, x.z, x.w};
#pragma unroll
    for (int j = 0; j < 4; j++) {
      s[2 * j] = fmaf(own, bf16_low(u[j]), s[2 * j]);
      s[2 * j + 1] = fmaf(own, bf16_high(u[j]), s[2 * j + 1]);
    }
  } while (token >= 0);
  dweight[label * 256 + threadIdx.x] =
      make_uint4(pack_bf16(s[0] * factor, s[1] * factor), pack_bf16(s[2] * factor, s[3] * factor),
                 pack_bf16(s[4] * factor, s[5] * factor), pack_bf16(s[6] * factor, s[7] * factor));
}

// ---------------------------------------------------------------- host

constexpr uint64_t E_ROWS = (uint64_t)(VOCAB / 64) * TOKENS;

// A row-major BF16 matrix, in boxes of 64 columns.
static CUtensorMap make_map(const void* data, uint64_t rows, uint64_t cols, uint32_t box_rows) {
  CUtensorMap map;
  const cuuint64_t dims[2] = {cols, rows}, strides[1] = {cols * 2};
  const cuuint32_t box[2] = {64, box_rows}, steps[2] = {1, 1};
  const CUresult result = cuTensorMapEncodeTiled(
      &map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, const_cast<void*>(data), dims, strides, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    fprintf(stderr, "cuTensorMapEncodeTiled failed with %d\n", (int)result);
    abort();
  }
  return map;
}

extern "C" void loss_forward(const void* hidden, const void* weight, const void* labels, void* e, void* scratch,
                             void* links, float* inverse, float* loss, cudaStream_t stream) {
  Rows* rows = (Rows*)scratch;
  prepare_rows<<<TOKENS / 8, 256, 0, stream>>>((const uint4*)hidden, (const uint4*)weight, (const long long*)labels,
                                               rows, (int*)links);
  const CUtensorMap map_h = make_map(hidden, TOKENS, WIDTH, 128);
  const CUtensorMap map_w = make_map(weight, VOCAB, WIDTH, 128);
  const CUtensorMap map_e = make_map(e, E_ROWS, 64, 16);
  cudaFuncSetAttribute(forward_product<false>, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
  forward_product<false><<<BLOCKS, 384, SMEM_BYTES, stream>>>(map_h, map_w, map_e, rows, 0);
  check_rows<<<16, 256, 0, stream>>>(rows);
  cudaFuncSetAttribute(forward_product<true>, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
  forward_product<true><<<BLOCKS, 384, SMEM_BYTES, stream>>>(map_h, map_w, map_e, rows, 1);
  forward_product<false><<<BLOCKS, 384, SMEM_BYTES, stream>>>(map_h, map_w, map_e, rows, 2);
  finish_rows<<<33, 1024, 0, stream>>>(rows, (const long long*)labels, (int*)links, inverse, loss);
}

// dhidden or dweight may be null. Its tiles are then left out, and its map is never used.
extern "C" void loss_backward(const float* dloss, const void* hidden, const void* weight, const void* e,
                              const float* inverse, const void* labels, const void* links, void* scaled, void* exact,
                              void* counter, void* dhidden, void* dweight, cudaStream_t stream) {
  const int first_tile = dhidden ? 0 : DH_TILES, end_tile = dweight ? DH_TILES + DW_TILES : DH_TILES;
  scale_hidden<<<TOKENS / 4, 256, 0, stream>>>((const uint4*)hidden, inverse, (uint4*)scaled, (int*)counter,
                                               first_tile);
  const CUtensorMap map_e = make_map(e, E_ROWS, 64, 64);
  const CUtensorMap map_w = make_map(weight, VOCAB, WIDTH, 64);
  const CUtensorMap map_scaled = make_map(scaled, TOKENS, WIDTH, 64);
  const CUtensorMap map_dh = dhidden ? make_map(dhidden, TOKENS, WIDTH, 16) : map_scaled;
  const CUtensorMap map_dw = dweight ? make_map(dweight, VOCAB, WIDTH, 16) : map_scaled;
  cudaFuncSetAttribute(backward_products, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
  backward_products<<<BLOCKS, 384, SMEM_BYTES, stream>>>(map_e, map_w, map_scaled, map_dh, map_dw, inverse, dloss,
                                                         (const uint32_t*)weight, (const long long*)labels,
                                                         (const int*)links, (float2*)exact, (int*)counter, end_tile);
  if (dweight)
    add_label_rows<<<TOKENS, 256, 0, stream>>>((const uint4*)hidden, (const long long*)labels, (const int*)links,
                                               inverse, dloss, (const float4*)exact, (uint4*)dweight);
}
