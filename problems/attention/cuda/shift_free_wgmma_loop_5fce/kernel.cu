// Shift-free flash attention with a guarded exact redo.
// Main kernel: 66 persistent clusters of 2 CTAs. A CTA has a TMA producer and two ping-pong consumers of
// 64 query rows; K and V tiles of 128 keys are multicast. Q is prescaled and kept in registers, so the softmax
// is just p = ex2(s). The wgmma pipeline (m64n128k16, A from registers) runs on across work items.
// A row is valid if its sum lies in [64, 60000]. The two leftover items are split 16 ways over the keys.
// Finish kernel: combines the split items, and redoes invalid 128-row tiles with an online softmax.
// TURNS: the turn passes 1 after both products, 2 after the first, 0 no turns.
// arch: sm_90a
// tune: TURNS = 1, 2, 0
// tune: UNROLL = 1, 2
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cuda.h>
#include <cstdint>

#define DEV __device__ __forceinline__

constexpr int LEN = 4096, ROWS = 128 * LEN, STEP_UNROLL = UNROLL;
constexpr int CLUSTERS = 66, ROUNDS = 31, PARTS = 16;
constexpr int TAIL_ROW = CLUSTERS * ROUNDS * 256, TAIL_ROWS = ROWS - TAIL_ROW, TAIL_TILE = TAIL_ROW / 128;
static_assert(TAIL_ROWS == 512, "two leftover items");
constexpr unsigned FULL = 0xffffffffu;
constexpr float SCALE = 0.08838834764831845f * 1.4426950408889634f;

constexpr uint32_t TILE = 32768, BOX = 16384;
constexpr uint32_t OFF_Q = 0, OFF_K = TILE, OFF_V = 3 * TILE, OFF_O = 5 * TILE, OFF_BAR = 6 * TILE;
constexpr uint32_t K_FULL = OFF_BAR, V_FULL = OFF_BAR + 16, K_EMPTY = OFF_BAR + 32, V_EMPTY = OFF_BAR + 48;
constexpr uint32_t Q_FULL = OFF_BAR + 64;
constexpr int MAIN_SMEM = OFF_BAR + 128;

// ---------------------------------------------------------------- small helpers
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
  x = fmaxf(x, __shfl_xor_sync(FULL, x, 1));
  return fmaxf(x, __shfl_xor_sync(FULL, x, 2));
}
DEV float quad_sum(float x) {
  x += __shfl_xor_sync(FULL, x, 1);
  return x + __shfl_xor_sync(FULL, x, 2);
}
DEV bool valid_sum(float l) { return l >= 64.f && l <= 60000.f; }
DEV void load_frag(uint32_t (&r)[4], uint32_t addr) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(addr) : "memory");
}
// Moves a lane's swizzled offset to the 16-column group g; the two 64-column halves are `half_bytes` apart.
DEV uint32_t at_group(uint32_t offset, int g, uint32_t half_bytes) {
  return (offset ^ ((g & 3) << 5)) + (g >> 2) * half_bytes;
}

// ---------------------------------------------------------------- barriers and TMA
DEV void bar_init(uint32_t bar, uint32_t count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}
DEV void bar_expect(uint32_t bar, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
DEV void bar_wait(uint32_t bar, uint32_t parity) {
  asm volatile("{\n.reg .pred p;\nWAIT_LOOP:\n"
               "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
               "@p bra WAIT_DONE;\nbra WAIT_LOOP;\nWAIT_DONE:\n}" ::"r"(bar), "r"(parity) : "memory");
}
// Lanes 0 and 1 arrive, each at its own CTA of the pair.
DEV void release(uint32_t cluster_bar, uint32_t lane) {
  asm volatile("{\n.reg .pred p;\nsetp.lt.u32 p, %1, 2;\n@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}"
               ::"r"(cluster_bar), "r"(lane) : "memory");
}
DEV void cluster_sync() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }
DEV void turn_wait(int wg) { asm volatile("bar.sync %0, 256;" ::"r"(1 + wg) : "memory"); }
DEV void turn_pass(int wg) { asm volatile("bar.arrive %0, 256;" ::"r"(2 - wg) : "memory"); }

DEV void fetch_q(uint32_t base, const CUtensorMap* map, int row) {
  bar_expect(base + Q_FULL, TILE);
#pragma unroll
  for (int i = 0; i < 2; i++)
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
                 ::"r"(base + OFF_Q + i * BOX), "l"(map), "r"(base + Q_FULL), "r"(64 * i), "r"(row) : "memory");
}
DEV void multicast(uint32_t dst, const CUtensorMap* map, uint32_t bar, int col, int row) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%3, %4}], [%2], %5;"
               ::"r"(dst), "l"(map), "r"(bar), "r"(col), "r"(row), "h"((uint16_t)3) : "memory");
}

// ---------------------------------------------------------------- wgmma
#define ACC8(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                   "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define ACC32(d, i) ACC8(d, i), ACC8(d, i + 8), ACC8(d, i + 16), ACC8(d, i + 24)

// d (+)= a * B over 128 values of k. TRANS = 0: B is a K tile. TRANS = 1: B is a V tile.
template <int TRANS>
DEV void product(float (&d)[64], const uint32_t (&a)[32], uint32_t desc, uint32_t accumulate) {
#pragma unroll
  for (int k = 0; k < 8; k++) {
    const uint32_t lo = desc + (TRANS ? k * 128 : (k >> 2) * (BOX >> 4) + (k & 3) * 2);
    asm volatile(
        "{\n.reg .pred p;\n.reg .b64 db;\n"
        "setp.ne.b32 p, %70, 0;\n"
        "mov.b64 db, {%68, %69};\n"
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
        "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
        "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"
        "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"
        "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, "
        "{%64,%65,%66,%67}, db, p, 1, 1, %71;\n}\n"
        : ACC32(d, 0), ACC32(d, 32)
        : "r"(a[4 * k]), "r"(a[4 * k + 1]), "r"(a[4 * k + 2]), "r"(a[4 * k + 3]), "r"(lo), "r"(0x40000040u),
          "r"(k == 0 ? accumulate : 1u), "n"(TRANS));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
DEV void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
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

// ---------------------------------------------------------------- the consumer
struct Context {
  uint32_t base, remote;    // this CTA's shared memory, and that of CTA (lane & 1)
  uint32_t k_desc, v_desc;  // low descriptor words of stage 0
  uint32_t lane, frag;      // frag: the lane's ldmatrix / stmatrix offset in a 16-row box
  int wg, warp;
};

DEV void load_q(uint32_t (&q)[32], const Context& c, int round) {
  bar_wait(c.base + Q_FULL, round & 1);
#pragma unroll
  for (int g = 0; g < 8; g++) {
    uint32_t r[4];
    load_frag(r, c.base + OFF_Q + c.warp * 2048 + at_group(c.frag, g, BOX));
#pragma unroll
    for (int e = 0; e < 4; e++) {
      const float2 f = __half22float2(*reinterpret_cast<const __half2*>(&r[e]));
      q[4 * g + e] = pack(f.x * SCALE, f.y * SCALE);
    }
  }
  pin(q);
}
DEV void exponentiate(float (&s)[64], float (&l)[4]) {
#pragma unroll
  for (int i = 0; i < 64; i++) {
    s[i] = ex2(s[i]);
    l[i & 3] += s[i];
  }
  pin(s);
}
DEV void pack_p(uint32_t (&p)[32], const float (&s)[64]) {
#pragma unroll
  for (int i = 0; i < 32; i++) p[i] = pack(s[2 * i], s[2 * i + 1]);
  pin(p);
}

// The scores of tile n and the P V product of tile n - 1. Tiles are counted across work items.
DEV void step(float (&o)[64], float (&s)[64], uint32_t (&p)[32], const uint32_t (&q)[32], float (&l)[4],
              const Context& c, uint32_t n, uint32_t accumulate) {
  const uint32_t ks = n & 1, vs = ks ^ 1;
  bar_wait(c.base + V_FULL + 8 * vs, ((n - 1) >> 1) & 1);
  bar_wait(c.base + K_FULL + 8 * ks, (n >> 1) & 1);
  if (TURNS != 0) turn_wait(c.wg);
  pin(s);
  pin(o);
  mma_fence();
  product<0>(s, q, c.k_desc + ks * (TILE >> 4), 0);
  if (TURNS == 2) turn_pass(c.wg);
  mma_fence();
  product<1>(o, p, c.v_desc + vs * (TILE >> 4), accumulate);
  if (TURNS == 1) turn_pass(c.wg);
  mma_wait<1>();
  pin(s);
  release(c.remote + K_EMPTY + 8 * ks, c.lane);
  exponentiate(s, l);
  mma_wait<0>();
  pin(o);
  release(c.remote + V_EMPTY + 8 * vs, c.lane);
  pin(s);
  pack_p(p, s);
}

// Normalizes and stores a warp's 16 rows, and records whether they must be redone.
DEV void store_rows(const float (&o)[64], float l0, float l1, const Context& c, const CUtensorMap* map,
                    uint8_t* flags, int row) {
  l0 = quad_sum(l0);
  l1 = quad_sum(l1);
  const bool good = __all_sync(FULL, valid_sum(l0) && valid_sum(l1));
  const float a = __fdividef(1.f, l0), b = __fdividef(1.f, l1);
  const uint32_t staging = c.base + OFF_O + c.warp * 4096;
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
#pragma unroll
  for (int g = 0; g < 8; g++)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
                 ::"r"(staging + at_group(c.frag, g, 2048)),
                   "r"(pack(o[8 * g] * a, o[8 * g + 1] * a)), "r"(pack(o[8 * g + 2] * b, o[8 * g + 3] * b)),
                   "r"(pack(o[8 * g + 4] * a, o[8 * g + 5] * a)), "r"(pack(o[8 * g + 6] * b, o[8 * g + 7] * b))
                 : "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncwarp();
  if (c.lane == 0) {
#pragma unroll
    for (int i = 0; i < 2; i++)
      asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
                   ::"l"(map), "r"(staging + i * 2048), "r"(64 * i), "r"(row) : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    flags[row >> 4] = good ? 0 : 1;
  }
  __syncwarp();
}

// First query row of a cluster's work item. Round ROUNDS is a sixteenth of a leftover item.
DEV int item_row(int cluster, int round) {
  return round < ROUNDS ? (cluster + CLUSTERS * round) * 256 : TAIL_ROW + (cluster / PARTS) * 256;
}

__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
attention_main(const __grid_constant__ CUtensorMap map_q, const __grid_constant__ CUtensorMap map_k,
               const __grid_constant__ CUtensorMap map_v, const __grid_constant__ CUtensorMap map_o,
               uint8_t* flags, float* part_o, float* part_l) {
  extern __shared__ __align__(1024) char smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const int tid = threadIdx.x;
  const int warp = __shfl_sync(FULL, tid >> 5, 0);
  const int cluster = blockIdx.x >> 1, rank = blockIdx.x & 1;
  const int last = cluster < 2 * PARTS ? ROUNDS : ROUNDS - 1;

  if (tid == 0) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      bar_init(base + K_FULL + 8 * i, 1);
      bar_init(base + V_FULL + 8 * i, 1);
      bar_init(base + K_EMPTY + 8 * i, 16);
      bar_init(base + V_EMPTY + 8 * i, 16);
    }
    bar_init(base + Q_FULL, 1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    fetch_q(base, &map_q, item_row(cluster, 0) + 128 * rank);
  }
  __syncwarp();
  cluster_sync();
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (warp < 2 && (tid & 31) == 0) {  // warp 0 loads K and Q, warp 1 loads V
      const CUtensorMap* map = warp == 0 ? &map_k : &map_v;
      const uint32_t dst = base + OFF_K + warp * (OFF_V - OFF_K) + rank * BOX;
      const uint32_t full = base + K_FULL + warp * (V_FULL - K_FULL);
#pragma unroll 1
      for (int round = 0; round <= last; round++) {
        const int steps = round < ROUNDS ? 32 : 2;
        const int key = (item_row(cluster, round) & ~(LEN - 1)) + (round < ROUNDS ? 0 : (cluster % PARTS) * 256);
#pragma unroll 1
        for (int j = 0; j < steps; j++) {  // items begin at multiples of 32 tiles, so j gives stage and phase
          const uint32_t stage = j & 1;
          bar_wait(full + (K_EMPTY - K_FULL) + 8 * stage, ((j >> 1) & 1) ^ 1);
          bar_expect(full + 8 * stage, TILE);
          multicast(dst + stage * TILE, map, full + 8 * stage, 64 * rank, key + 128 * j);
          // K tile 6 has been released, so every consumer holds this item's Q in registers.
          if (j == 8 && warp == 0 && round < last) fetch_q(base, &map_q, item_row(cluster, round + 1) + 128 * rank);
        }
      }
    }
    __syncwarp();
    cluster_sync();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    Context c;
    c.base = base;
    c.lane = tid & 31;
    c.warp = warp - 4;
    c.wg = c.warp >> 2;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(c.remote) : "r"(base), "r"(c.lane & 1));
    c.k_desc = (((base + OFF_K) & 0x3FFFF) >> 4) | (1u << 16);
    c.v_desc = (((base + OFF_V) & 0x3FFFF) >> 4) | ((BOX >> 4) << 16);
    c.frag = (c.lane & 15) * 128 + (((c.lane >> 4) ^ (c.lane & 7)) << 4);
    const int own_row = 128 * rank + 16 * c.warp;

    float o[64], s[64], l[4] = {0.f, 0.f, 0.f, 0.f};
    uint32_t q[32], p[32];
#pragma unroll
    for (int i = 0; i < 64; i++) o[i] = s[i] = 0.f;
    if (TURNS != 0 && c.wg == 1) turn_pass(1);

    // The very first scores.
    load_q(q, c, 0);
    bar_wait(base + K_FULL, 0);
    pin(s);
    pin(o);
    mma_fence();
    product<0>(s, q, c.k_desc, 0);
    mma_wait<0>();
    pin(s);
    release(c.remote + K_EMPTY, c.lane);
    exponentiate(s, l);
    pack_p(p, s);

#pragma unroll 1
    for (int round = 0;; round++) {
      const uint32_t steps = round < ROUNDS ? 32 : 2;
      step(o, s, p, q, l, c, 1, 0);
#pragma unroll STEP_UNROLL
      for (uint32_t j = 2; j < steps; j++) step(o, s, p, q, l, c, j, 1);
      if (round == last) break;

      // This item's last P V runs with the next item's first scores.
      const float l0 = l[0] + l[1], l1 = l[2] + l[3];
      l[0] = l[1] = l[2] = l[3] = 0.f;
      load_q(q, c, round + 1);
      step(o, s, p, q, l, c, 32, 1);
      store_rows(o, l0, l1, c, &map_o, flags, item_row(cluster, round) + own_row);
    }

    // The very last P V: tile 31 of a whole item, or tile 1 of a split one.
    bar_wait(base + V_FULL + 8, last == ROUNDS ? 0 : 1);
    pin(o);
    mma_fence();
    product<1>(o, p, c.v_desc + (TILE >> 4), 1);
    mma_wait<0>();
    pin(o);
    if (TURNS != 0 && c.wg == 0) turn_wait(0);  // takes up the last pass

    const int row = item_row(cluster, last) + own_row;
    if (last < ROUNDS) {
      store_rows(o, l[0] + l[1], l[2] + l[3], c, &map_o, flags, row);
    } else {
      const int slot = (cluster % PARTS) * TAIL_ROWS + (row - TAIL_ROW) + (c.lane >> 2);
      const float l0 = quad_sum(l[0] + l[1]), l1 = quad_sum(l[2] + l[3]);
      if ((c.lane & 3) == 0) {
        part_l[slot] = l0;
        part_l[slot + 8] = l1;
      }
      float* dst = part_o + slot * 128 + 2 * (c.lane & 3);
#pragma unroll
      for (int i = 0; i < 32; i++)
        *reinterpret_cast<float2*>(dst + (i & 1) * 8 * 128 + (i >> 1) * 8) = make_float2(o[2 * i], o[2 * i + 1]);
    }
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    __syncwarp();
    cluster_sync();
  }
}

// ---------------------------------------------------------------- the exact path: online softmax, mma.sync
constexpr int ROW_BYTES = 256, KV_BYTES = 64 * ROW_BYTES, WARP_BYTES = 32 * ROW_BYTES, Q_BYTES = 4 * WARP_BYTES;
constexpr int FINISH_BLOCKS = 264, FINISH_SMEM = Q_BYTES + 4 * KV_BYTES;

template <int BYTES>
DEV void copy_tile(uint32_t dst, const char* src) {
#pragma unroll
  for (int i = 0; i < BYTES; i += 2048)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(dst + i), "l"(src + i) : "memory");
  asm volatile("cp.async.commit_group;" ::: "memory");
}
DEV void copy_wait() { asm volatile("cp.async.wait_group 0;" ::: "memory"); }
DEV void load_frag_trans(uint32_t (&r)[4], uint32_t addr) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(addr) : "memory");
}
DEV void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
               "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
// A row is 256 bytes, and its 16-byte chunk c lies at chunk c ^ (row % 8).
DEV uint32_t swizzle(int row, int chunk) { return row * ROW_BYTES + ((chunk ^ (row & 7)) << 4); }

// Register e of the probability fragment for keys 16 g .. 16 g + 15 of one 16-row tile.
DEV uint32_t probabilities(const float (&s)[8][4], const float (&m)[2], float (&l)[2], int g, int e) {
  const int n = 2 * g + (e >> 1), h = e & 1;
  const float e0 = ex2(fmaf(s[n][2 * h], SCALE, -m[h]));
  const float e1 = ex2(fmaf(s[n][2 * h + 1], SCALE, -m[h]));
  l[h] += e0 + e1;
  return pack(e0, e1);
}

// 128 query rows, 32 a warp, 64 keys a step.
DEV void exact_tile(const char* q, const char* k, const char* v, char* out, char* smem, uint32_t tile) {
  constexpr uint32_t AT_K = Q_BYTES, AT_V = AT_K + 2 * KV_BYTES;
  constexpr int STEPS = LEN / 64;
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const int tid = threadIdx.x, lane = tid & 31;
  const int warp = __shfl_sync(FULL, tid >> 5, 0);
  const uint32_t block_offset = tile * (uint32_t)Q_BYTES;
  const uint32_t kv_offset = (block_offset & ~(uint32_t)(LEN * ROW_BYTES - 1)) + tid * 16;
  const uint32_t copy_dst = base + swizzle(tid >> 4, tid & 15);

  copy_tile<Q_BYTES>(copy_dst, q + block_offset + tid * 16);
  copy_tile<KV_BYTES>(copy_dst + AT_K, k + kv_offset);
  copy_tile<KV_BYTES>(copy_dst + AT_V, v + kv_offset);

  const uint32_t qv_lane = swizzle(lane & 15, lane >> 4);
  const uint32_t k_lane = swizzle((lane & 7) + 8 * (lane >> 4), (lane >> 3) & 1);
  const uint32_t q_base = base + warp * WARP_BYTES;

  float o[2][16][4];
  float m[2][2], l[2][2];  // reference maxima (log2 units) and this thread's partial sums
#pragma unroll
  for (int t = 0; t < 2; t++) {
    m[t][0] = m[t][1] = -1e30f;
    l[t][0] = l[t][1] = 0.f;
#pragma unroll
    for (int n = 0; n < 16; n++) o[t][n][0] = o[t][n][1] = o[t][n][2] = o[t][n][3] = 0.f;
  }

#pragma unroll 1
  for (int j = 0; j < STEPS; j++) {
    const uint32_t stage = (j & 1) * KV_BYTES, other = KV_BYTES - stage;
    const uint32_t k_base = base + AT_K + stage, v_base = base + AT_V + stage;
    const uint32_t next = kv_offset + ((j + 1) & (STEPS - 1)) * KV_BYTES;  // the last one wraps, unused

    copy_wait();
    __syncthreads();
    copy_tile<KV_BYTES>(copy_dst + AT_K + other, k + next);
    copy_tile<KV_BYTES>(copy_dst + AT_V + other, v + next);

    float s[2][8][4];
#pragma unroll
    for (int t = 0; t < 2; t++) {
#pragma unroll
      for (int n = 0; n < 8; n++) s[t][n][0] = s[t][n][1] = s[t][n][2] = s[t][n][3] = 0.f;
    }
#pragma unroll
    for (int g = 0; g < 8; g++) {
      uint32_t a[2][4];
      load_frag(a[0], q_base + at_group(qv_lane, g, 128));
      load_frag(a[1], q_base + at_group(qv_lane, g, 128) + 16 * ROW_BYTES);
#pragma unroll
      for (int n = 0; n < 4; n++) {
        uint32_t b[4];
        load_frag(b, k_base + at_group(k_lane, g, 128) + n * 16 * ROW_BYTES);
        mma(s[0][2 * n], a[0], b[0], b[1]);
        mma(s[1][2 * n], a[1], b[0], b[1]);
        mma(s[1][2 * n + 1], a[1], b[2], b[3]);
        mma(s[0][2 * n + 1], a[0], b[2], b[3]);
      }
    }

    // The reference moves only when a maximum has grown by more than 2^8.
    float top[2][2];
#pragma unroll
    for (int t = 0; t < 2; t++) {
#pragma unroll
      for (int h = 0; h < 2; h++) {
        float x = fmaxf(s[t][0][2 * h], s[t][0][2 * h + 1]);
#pragma unroll
        for (int n = 1; n < 8; n++) x = fmaxf(x, fmaxf(s[t][n][2 * h], s[t][n][2 * h + 1]));
        top[t][h] = __fmul_rn(x, SCALE);
      }
    }
    const float growth = fmaxf(fmaxf(top[0][0] - m[0][0], top[0][1] - m[0][1]),
                               fmaxf(top[1][0] - m[1][0], top[1][1] - m[1][1]));
    if (__any_sync(FULL, growth > 8.f)) {
#pragma unroll
      for (int t = 0; t < 2; t++) {
#pragma unroll
        for (int h = 0; h < 2; h++) {
          const float moved = fmaxf(m[t][h], quad_max(top[t][h]));
          const float f = ex2(m[t][h] - moved);
          m[t][h] = moved;
          l[t][h] *= f;
#pragma unroll
          for (int n = 0; n < 16; n++) {
            o[t][n][2 * h] *= f;
            o[t][n][2 * h + 1] *= f;
          }
        }
      }
    }

#pragma unroll
    for (int g = 0; g < 4; g++) {
      uint32_t p[2][4];
#pragma unroll
      for (int e = 0; e < 8; e++) p[e >> 2][e & 3] = probabilities(s[e >> 2], m[e >> 2], l[e >> 2], g, e & 3);
#pragma unroll
      for (int n = 0; n < 8; n++) {
        uint32_t b[4];
        load_frag_trans(b, v_base + at_group(qv_lane, n, 128) + g * 16 * ROW_BYTES);
        mma(o[0][2 * n], p[0], b[0], b[1]);
        mma(o[1][2 * n], p[1], b[0], b[1]);
        mma(o[1][2 * n + 1], p[1], b[2], b[3]);
        mma(o[0][2 * n + 1], p[0], b[2], b[3]);
      }
    }
  }
  copy_wait();

#pragma unroll
  for (int t = 0; t < 2; t++) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const float inv = __fdividef(1.f, quad_sum(l[t][h]));
      char* dst = out + block_offset + (32 * warp + 16 * t + 8 * h + (lane >> 2)) * ROW_BYTES + 4 * (lane & 3);
#pragma unroll
      for (int n = 0; n < 16; n++)
        *reinterpret_cast<uint32_t*>(dst + 16 * n) = pack(o[t][n][2 * h] * inv, o[t][n][2 * h + 1] * inv);
    }
  }
  __syncthreads();
}

__global__ void __launch_bounds__(128, 2)
attention_finish(const char* q, const char* k, const char* v, char* out, const unsigned long long* flags,
                 const float* part_o, const float* part_l) {
  extern __shared__ __align__(1024) char smem[];
  const int tid = threadIdx.x, lane = tid & 31, block = blockIdx.x;
  asm volatile("griddepcontrol.wait;" ::: "memory");

  // Bit i < 16 of `redo` stands for tile block + 264 i, and bit 16 for a leftover tile.
  const int mine = block + FINISH_BLOCKS * lane;
  unsigned long long flag = 0;
  if (mine < TAIL_TILE) flag = __ldcg(flags + mine);

  bool redo_tail = false;
  if (block < TAIL_ROWS / 2) {  // two leftover rows a block; the 64 blocks of a tile reach the same verdict
    const int row = 2 * block + (tid >> 6), col = 2 * (tid & 63);
    float check = 0.f, l = 0.f, x = 0.f, y = 0.f;
#pragma unroll
    for (int i = 0; i < PARTS; i++) {
      check += __ldcg(part_l + i * TAIL_ROWS + (block >> 6) * 128 + tid);
      l += __ldcg(part_l + i * TAIL_ROWS + row);
      const float2 t = __ldcg(reinterpret_cast<const float2*>(part_o + (i * TAIL_ROWS + row) * 128 + col));
      x += t.x;
      y += t.y;
    }
    if (__syncthreads_and(valid_sum(check))) {
      const float inv = __fdividef(1.f, l);
      *reinterpret_cast<uint32_t*>(out + (size_t)(TAIL_ROW + row) * ROW_BYTES + 2 * col) = pack(x * inv, y * inv);
    } else {
      redo_tail = (block & 63) == 0;
    }
  }
  uint32_t redo = __ballot_sync(FULL, flag != 0) | (redo_tail ? 1u << 16 : 0u);

#pragma unroll 1
  while (redo != 0) {
    const int i = __ffs(redo) - 1;
    redo &= redo - 1;
    exact_tile(q, k, v, out, smem, i < 16 ? block + FINISH_BLOCKS * i : TAIL_TILE + (block >> 6));
  }
}

// ---------------------------------------------------------------- host
static CUtensorMap make_map(const void* data, uint32_t box_rows) {
  CUtensorMap map;
  cuuint64_t dims[2] = {128, (cuuint64_t)ROWS}, strides[1] = {256};
  cuuint32_t box[2] = {64, box_rows}, steps[2] = {1, 1};
  cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, const_cast<void*>(data), dims, strides, box, steps,
                         CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                         CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

extern "C" void attention(const void* q, const void* k, const void* v, void* out, void* flags, float* part_o,
                          float* part_l, cudaStream_t stream) {
  cudaFuncSetAttribute(attention_main, cudaFuncAttributeMaxDynamicSharedMemorySize, MAIN_SMEM);
  cudaFuncSetAttribute(attention_finish, cudaFuncAttributeMaxDynamicSharedMemorySize, FINISH_SMEM);
  const CUtensorMap map_q = make_map(q, 128), map_k = make_map(k, 128), map_v = make_map(v, 128);
  const CUtensorMap map_o = make_map(out, 16);
  attention_main<<<2 * CLUSTERS, 384, MAIN_SMEM, stream>>>(map_q, map_k, map_v, map_o, (uint8_t*)flags, part_o, part_l);

  cudaLaunchAttribute attribute;
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(FINISH_BLOCKS);
  config.blockDim = dim3(128);
  config.dynamicSmemBytes = FINISH_SMEM;
  config.stream = stream;
  config.attrs = &attribute;
  config.numAttrs = 1;
  cudaLaunchKernelEx(&config, attention_finish, (const char*)q, (const char*)k, (const char*)v, (char*)out,
                     (const unsigned long long*)flags, (const float*)part_o, (const float*)part_l);
}
