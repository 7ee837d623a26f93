// BERT layer in two wgmma kernels (plus a mask packer for S > 64).
//  qkv_attention: a block keeps one head's 96x384 weights and streams 128x64 tiles of X. Two teams of two warpgroups
//    take turns: one projects (m64n96) while the other runs attention in blocks of 64 keys.
//  ffn_tail: out-projection, LN1, FFN and LN2 on 128 rows. Each of two warpgroups holds 64x384 sums and a 64x64 hidden
//    chunk. Weights stream through 5 x 24 KB, refilled by the trailing warpgroup. With few tiles a cluster splits the chunks.
// TMA permutes the rows of Wv, Wo and W2 so that a thread owns 8 adjacent output columns (16-byte loads and stores).
// The context lives in the output buffer, and the tail overwrites it in place.
// arch: sm_90a
// tune: MULTICAST = 2, 1
// tune: ORDERED = 1, 0
// tune: EXP_GELU = 0, 1
#include <cuda.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

#define DEV __device__ __forceinline__
typedef uint32_t u32;
constexpr int BATCH = 256;
constexpr u32 ALL_LANES = 0xffffffffu;

struct Args {
  const half* x;
  const unsigned char* mask;
  const half *bq, *bk, *bv, *b1;
  const half* vec[6];  // bo, LN1 weight, LN1 bias, b2, LN2 weight, LN2 bias
  const half *wo, *w1, *w2;
  half* out;
  uint4* bits;
  int* blocks;
  int S;
};

// ------------------------------------------------------------------------------------------------ primitives

DEV void bar_init(u32 bar, u32 count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}
DEV void bar_init_fence() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEV void bar_expect(u32 bar, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
DEV void bar_wait(u32 bar, u32 parity) {
  asm volatile(
      "{\n.reg .pred p;\nLAB_WAIT:\nmbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@p bra LAB_DONE;\nbra LAB_WAIT;\nLAB_DONE:\n}" ::"r"(bar), "r"(parity) : "memory");
}
// One arrival for this warp in each of the MC blocks.
template <int MC>
DEV void warp_arrive(u32 bar, u32 lane) {
  if constexpr (MC == 1) {
    asm volatile("{\n.reg .pred p;\nsetp.eq.u32 p, %1, 0;\n@p mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::"r"(bar),
                 "r"(lane) : "memory");
  } else {
    asm volatile(
        "{\n.reg .pred p;\n.reg .b32 ra;\nsetp.lt.u32 p, %1, 2;\n@p mapa.shared::cluster.u32 ra, %0, %1;\n"
        "@p mbarrier.arrive.shared::cluster.b64 _, [ra];\n}" ::"r"(bar), "r"(lane) : "memory");
  }
}
DEV void named_sync(int id, int n) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(n) : "memory"); }
DEV void named_arrive(int id, int n) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(n) : "memory"); }
DEV u32 team_or(int id, u32 v) {
  u32 r;
  asm volatile("{\n.reg .pred p, q;\nsetp.ne.u32 p, %1, 0;\nbar.red.or.pred q, %2, 256, p;\nselp.u32 %0, 1, 0, q;\n}"
               : "=r"(r) : "r"(v), "r"(id) : "memory");
  return r;
}
DEV void cluster_barrier() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }
DEV void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEV void let_next_start() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
DEV void wait_for_previous() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEV bool elect_one() {
  u32 r;
  asm volatile("{\n.reg .pred p;\n.reg .b32 rx;\nelect.sync rx|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(r));
  return r != 0;
}
DEV void prefetch_l2(const void* p, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(p), "r"(bytes) : "memory");
}
DEV void prefetch_map(const CUtensorMap* m) { asm volatile("prefetch.tensormap [%0];" ::"l"(m) : "memory"); }

DEV void tma2(u32 dst, const CUtensorMap* m, u32 bar, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               ::"r"(dst), "l"(m), "r"(bar), "r"(x), "r"(y) : "memory");
}
DEV void tma3(u32 dst, const CUtensorMap* m, u32 bar, int x, int y, int z) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];"
               ::"r"(dst), "l"(m), "r"(bar), "r"(x), "r"(y), "r"(z) : "memory");
}
// W1 as (k, row in group, box of k, group of 8 rows).
template <int MC>
DEV void tma_up(u32 dst, const CUtensorMap* m, u32 bar, int box, int group) {
  if constexpr (MC == 1) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %3, %4, %5}], [%2];"
                 ::"r"(dst), "l"(m), "r"(bar), "r"(0), "r"(box), "r"(group) : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%3, %3, %4, %5}], [%2], %6;"
                 ::"r"(dst), "l"(m), "r"(bar), "r"(0), "r"(box), "r"(group), "h"((unsigned short)3) : "memory");
  }
}
// Groups of 32 rows, permuted: position 8j + 2t + e holds row 8t + 2j + e.
template <int MC>
DEV void tma_permuted(u32 dst, const CUtensorMap* m, u32 bar, int k, int group) {
  if constexpr (MC == 1) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%4, %3, %3, %3, %5}], [%2];"
                 ::"r"(dst), "l"(m), "r"(bar), "r"(0), "r"(k), "r"(group) : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%4, %3, %3, %3, %5}], [%2], %6;"
                 ::"r"(dst), "l"(m), "r"(bar), "r"(0), "r"(k), "r"(group), "h"((unsigned short)3) : "memory");
  }
}

DEV uint4 lds16(u32 p) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(p) : "memory");
  return v;
}
DEV float2 lds_pair(u32 p) {
  float2 v;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(v.x), "=f"(v.y) : "r"(p) : "memory");
  return v;
}
DEV void sts16(u32 p, uint4 v) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(p), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}
DEV void sts16_cluster(u32 p, uint4 v) {
  asm volatile("st.shared::cluster.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(p), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}
DEV u32 pack2(float lo, float hi) {
  u32 r;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
  return r;
}
DEV uint4 pack8(const float (&v)[8]) {
  return make_uint4(pack2(v[0], v[1]), pack2(v[2], v[3]), pack2(v[4], v[5]), pack2(v[6], v[7]));
}
DEV void unpack2(u32 w, float& lo, float& hi) {
  const float2 f = __half22float2(*reinterpret_cast<const __half2*>(&w));
  lo = f.x;
  hi = f.y;
}
DEV void unpack8(uint4 w, float (&v)[8]) {
  unpack2(w.x, v[0], v[1]);
  unpack2(w.y, v[2], v[3]);
  unpack2(w.z, v[4], v[5]);
  unpack2(w.w, v[6], v[7]);
}
DEV float ex2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
DEV float rcp(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
DEV float quad_sum(float v) {
  v += __shfl_xor_sync(ALL_LANES, v, 1);
  return v + __shfl_xor_sync(ALL_LANES, v, 2);
}

// ------------------------------------------------------------------------------------------------ wgmma

DEV void wg_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void wg_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int N>
DEV void wg_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(N) : "memory"); }
template <int N>
DEV void pin(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(d[i])::"memory");
}
template <int N>
DEV void pin(u32 (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+r"(d[i])::"memory");
}
// The low word of a descriptor. Offsets added to it count 16 bytes.
DEV u32 descriptor(u32 address) { return ((address & 0x3FFFF) >> 4) | (64u << 16); }

#define F4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define F16(d, i) F4(d, i), F4(d, i + 4), F4(d, i + 8), F4(d, i + 12)
#define F32(d) F16(d, 0), F16(d, 16)
#define F48(d) F32(d), F16(d, 32)
#define F96(d) F48(d), F16(d, 48), F16(d, 64), F16(d, 80)
#define REG16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define REG32 REG16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define REG48 REG32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define REG96                                                              \
  REG48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63" \
        ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
        ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define WG_OPEN(KEEP) "{\n.reg .pred p;\n.reg .b32 dlo, dhi;\n.reg .b64 da, db;\nsetp.ne.b32 p, " KEEP ", 0;\n"
#define WG_DESC(NAME, BASE, OFFSET, HIGH) \
  "add.u32 dlo, " BASE ", " OFFSET ";\nmov.b32 dhi, " HIGH ";\nmov.b64 " NAME ", {dlo, dhi};\n"
#define STRIDE_1K "0x40000040"
#define STRIDE_3K "0x400000C0"

DEV void mma_qkv(float (&d)[48], u32 a, u32 ao, u32 b, u32 bo) {
  asm volatile(WG_OPEN("%52") WG_DESC("da", "%48", "%49", STRIDE_1K) WG_DESC("db", "%50", "%51", STRIDE_1K)
               "wgmma.mma_async.sync.aligned.m64n96k16.f32.f16.f16 {" REG48 "}, da, db, p, 1, 1, 0, 0;\n}"
               : F48(d) : "r"(a), "r"(ao), "r"(b), "r"(bo), "n"(1));
}
template <int KEEP>
DEV void mma_scores(float (&d)[32], const u32* a, u32 b, u32 bo) {
  asm volatile(WG_OPEN("%38") WG_DESC("db", "%36", "%37", STRIDE_1K)
               "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" REG32 "}, {%32,%33,%34,%35}, db, p, 1, 1, 0;\n}"
               : F32(d) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "r"(bo), "n"(KEEP));
}
DEV void mma_values(float (&d)[16], const u32* a, u32 b, u32 bo) {
  asm volatile(WG_OPEN("%22") WG_DESC("db", "%20", "%21", STRIDE_1K)
               "wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {" REG16 "}, {%16,%17,%18,%19}, db, p, 1, 1, 1;\n}"
               : F16(d, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "r"(bo), "n"(1));
}
DEV void mma_out(float (&d)[96], u32 a, u32 ao, u32 b, u32 bo) {
  asm volatile(WG_OPEN("%100") WG_DESC("da", "%96", "%97", STRIDE_1K) WG_DESC("db", "%98", "%99", STRIDE_1K)
               "wgmma.mma_async.sync.aligned.m64n192k16.f32.f16.f16 {" REG96 "}, da, db, p, 1, 1, 0, 0;\n}"
               : F96(d) : "r"(a), "r"(ao), "r"(b), "r"(bo), "n"(1));
}
DEV void mma_up(float (&d)[32], u32 a, u32 ao, u32 b, u32 bo) {
  asm volatile(WG_OPEN("%36") WG_DESC("da", "%32", "%33", STRIDE_1K) WG_DESC("db", "%34", "%35", STRIDE_3K)
               "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" REG32 "}, da, db, p, 1, 1, 0, 0;\n}"
               : F32(d) : "r"(a), "r"(ao), "r"(b), "r"(bo), "n"(1));
}
DEV void mma_down(float (&d)[96], const u32* a, u32 b, u32 bo) {
  asm volatile(WG_OPEN("%102") WG_DESC("db", "%100", "%101", STRIDE_1K)
               "wgmma.mma_async.sync.aligned.m64n192k16.f32.f16.f16 {" REG96 "}, {%96,%97,%98,%99}, db, p, 1, 1, 0;\n}"
               : F96(d) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "r"(bo), "n"(1));
}
DEV void mma_warp(float* d, const u32* a, u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : F4(d, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// ------------------------------------------------------------------------------------------------ mask

// A thread's word for 64 keys: the bit of row g + 8r and key 8j + 2t + e.
DEV constexpr int mask_bit(int j, int r, int e) { return 8 * (j % 4) + 2 * (j / 4) + 4 * r + e; }
DEV u32 nibble(u32 bytes) { return ((bytes * 0x01020408u) >> 24) & 15u; }

// One block for each 64 queries of a sample. Also counts the key blocks up to the last one in use.
__global__ void __launch_bounds__(128) pack_mask(const unsigned char* __restrict__ mask, uint4* __restrict__ bits,
                                                 int* __restrict__ blocks, int S) {
  __shared__ __align__(16) unsigned short flat[1152];
  let_next_start();
  const int tid = threadIdx.x, first = blockIdx.x * 64, sample = blockIdx.y;
  const int start = (sample * S + first) * S, rows = min(64, S - first), skew = start & 15;
  const int chunks = (skew + rows * S + 15) >> 4;
  const uint4* src = reinterpret_cast<const uint4*>(mask + (start - skew));
  uint4 v[9];
#pragma unroll
  for (int i = 0; i < 9; i++) {
    v[i] = make_uint4(0, 0, 0, 0);
    if (tid + 128 * i < chunks) v[i] = __ldcs(src + tid + 128 * i);
  }
#pragma unroll
  for (int i = 0; i < 9; i++)
    flat[tid + 128 * i] = (unsigned short)(nibble(v[i].x) | nibble(v[i].y) << 4 | nibble(v[i].z) << 8 | nibble(v[i].w) << 12);
  __syncthreads();
  const u32* words = reinterpret_cast<const u32*>(flat);
  u32 w[4] = {0, 0, 0, 0};
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int row = min((tid >> 5) * 16 + ((tid & 31) >> 2) + 8 * r, rows - 1);
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int pos = skew + row * S + 32 * i, left = S - 32 * i;
      u32 piece = __funnelshift_r(words[pos >> 5], words[(pos >> 5) + 1], pos & 31);
      piece &= left >= 32 ? 0xffffffffu : left <= 0 ? 0u : (1u << left) - 1u;
      w[i / 2] |= ((piece >> (2 * (tid & 3))) & 0x03030303u) << (2 * (i % 2) + 4 * r);
    }
  }
  const int tile = sample * 4 + blockIdx.x;
  bits[tile * 128 + tid] = make_uint4(w[0], w[1], w[2], w[3]);
  int used = 1;
#pragma unroll
  for (int i = 1; i < 4; i++)
    if (__syncthreads_or(w[i] != 0)) used = i + 1;
  if (tid == 0) blocks[tile] = used;
}

template <int NJ>
DEV u32 read_mask_word(const unsigned char* mask, int S, int sample, int token, int t) {
  u32 v[2][2 * NJ];
  const int left = S - 2 * t;
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const unsigned char* p = mask + ((sample * S + min(token + 8 * r, S - 1)) * S + 2 * t);
#pragma unroll
    for (int i = 0; i < 2 * NJ; i++) {
      const int key = 8 * (i / 2) + i % 2;
      asm volatile("{\n.reg .pred p;\nsetp.gt.s32 p, %2, %3;\nmov.u32 %0, 0;\n@p ld.global.nc.u8 %0, [%1];\n}"
                   : "=r"(v[r][i]) : "l"(p + key), "r"(left), "r"(key));
    }
  }
  u32 word = 0;
#pragma unroll
  for (int r = 0; r < 2; r++) {
#pragma unroll
    for (int i = 0; i < 2 * NJ; i++) word += v[r][i] << mask_bit(i / 2, r, i % 2);
  }
  asm volatile("" : "+r"(word)::"memory");
  return word;
}

// ------------------------------------------------------------------------------------------------ attention

// Q carries 4 * log2(e) / sqrt(32), so the remaining factor of 1/4 is exact.
constexpr float Q_SCALE = 1.0201394465967895f;

template <int NJ, bool FIRST>
DEV void softmax_step(float (&s)[4 * NJ], u32 word, float (&m)[2], float (&l)[2], float (&o)[16], u32 (&p)[2 * NJ]) {
  if (NJ < 8 || !__all_sync(ALL_LANES, word == 0xffffffffu)) {
#pragma unroll
    for (int i = 0; i < 4 * NJ; i++)
      s[i] = (word & (1u << mask_bit(i / 4, i / 2 % 2, i % 2))) ? s[i] : __int_as_float(0xff800000);
  }
  float top[2];
#pragma unroll
  for (int r = 0; r < 2; r++) {
    float even = fmaxf(FIRST ? -1e30f : m[r], s[2 * r]), odd = s[2 * r + 1];
#pragma unroll
    for (int j = 1; j < NJ; j++) {
      even = fmaxf(even, s[4 * j + 2 * r]);
      odd = fmaxf(odd, s[4 * j + 2 * r + 1]);
    }
    top[r] = fmaxf(even, odd);
  }
#pragma unroll
  for (int d = 1; d <= 2; d++) {
#pragma unroll
    for (int r = 0; r < 2; r++) top[r] = fmaxf(top[r], __shfl_xor_sync(ALL_LANES, top[r], d));
  }
#pragma unroll
  for (int r = 0; r < 2; r++) {
    if constexpr (FIRST) {
      l[r] = 0.f;
    } else {
      const float f = ex2((m[r] - top[r]) * 0.25f);
      l[r] *= f;
#pragma unroll
      for (int j = 0; j < 4; j++) {
        o[4 * j + 2 * r] *= f;
        o[4 * j + 2 * r + 1] *= f;
      }
    }
    m[r] = top[r];
    top[r] *= -0.25f;
  }
#pragma unroll
  for (int i = 0; i < 2 * NJ; i++) {
    s[2 * i] = ex2(fmaf(s[2 * i], 0.25f, top[i % 2]));
    s[2 * i + 1] = ex2(fmaf(s[2 * i + 1], 0.25f, top[i % 2]));
    l[i % 2] += s[2 * i] + s[2 * i + 1];
    p[i] = pack2(s[2 * i], s[2 * i + 1]);
  }
}

// 64 queries of a warpgroup against blocks of 64 rows of V|K.
template <bool MANY>
DEV void attend_group(u32 (&q)[8], u32 kv, uint4 bits, int blocks, float (&o)[16], float (&l)[2]) {
  float s[32], m[2] = {0.f, 0.f};
  u32 p[16];
#pragma unroll
  for (int i = 0; i < 32; i++) s[i] = 0.f;
  pin(s);
  pin(q);
  wg_fence();
  mma_scores<0>(s, q, kv, 4);
  mma_scores<1>(s, q + 4, kv, 6);
  wg_commit();
  wg_wait<0>();
  pin(s);
#pragma unroll
  for (int i = 0; i < 16; i++) o[i] = 0.f;
  softmax_step<8, true>(s, bits.x, m, l, o, p);
  if constexpr (MANY) {
    blocks = __shfl_sync(ALL_LANES, blocks, 0);
#pragma unroll 1
    for (int b = 1; b < blocks; b++) {
      pin(s);
      pin(o);
      pin(p);
      wg_fence();
      mma_scores<0>(s, q, kv, 512 + 4);
      mma_scores<1>(s, q + 4, kv, 512 + 6);
#pragma unroll
      for (int k = 0; k < 4; k++) mma_values(o, p + 4 * k, kv, 128 * k);
      wg_commit();
      wg_wait<0>();
      pin(s);
      pin(o);
      kv += 512;
      softmax_step<8, false>(s, bits.y, m, l, o, p);
      bits.y = bits.z;
      bits.z = bits.w;
    }
  }
  pin(o);
  pin(p);
  wg_fence();
#pragma unroll
  for (int k = 0; k < 4; k++) mma_values(o, p + 4 * k, kv, 128 * k);
  wg_commit();
  wg_wait<0>();
  pin(o);
}

// 16 queries of a warp against the 8 * NJ keys of its own sample.
template <int NJ>
DEV void attend_warp(u32 (&q)[8], u32 rows, u32 word, int lane, float (&o)[16], float (&l)[2]) {
  float s[4 * NJ], m[2] = {0.f, 0.f};
  u32 p[2 * NJ], b0, b1, b2, b3;
#pragma unroll
  for (int i = 0; i < 4 * NJ; i++) s[i] = 0.f;
#pragma unroll
  for (int i = 0; i < 16; i++) o[i] = 0.f;
#pragma unroll
  for (int j = 0; j < NJ; j++) {
    const u32 at = rows + (8 * j + (lane & 7)) * 128 + (((4 + (lane >> 3)) ^ (lane & 7)) << 4);
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(b0), "=r"(b1), "=r"(b2), "=r"(b3) : "r"(at) : "memory");
    mma_warp(s + 4 * j, q, b0, b1);
    mma_warp(s + 4 * j, q + 4, b2, b3);
  }
  softmax_step<NJ, true>(s, word, m, l, o, p);
#pragma unroll
  for (int k = 0; k < NJ / 2; k++) {
#pragma unroll
    for (int c = 0; c < 2; c++) {
      const u32 at = rows + (16 * k + (lane & 15)) * 128 + (((2 * c + (lane >> 4)) ^ (lane & 7)) << 4);
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(b0), "=r"(b1), "=r"(b2), "=r"(b3) : "r"(at) : "memory");
      mma_warp(o + 8 * c, p + 4 * k, b0, b1);
      mma_warp(o + 8 * c + 4, p + 4 * k, b2, b3);
    }
  }
}

DEV void store_context(half* out, int S, int sample, int token, int column, float (&o)[16], float (&l)[2]) {
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const float sum = quad_sum(l[r]);
    const float scale = sum == 0.f ? 0.f : rcp(sum);
    float v[8];
#pragma unroll
    for (int i = 0; i < 8; i++) v[i] = o[4 * (i / 2) + 2 * r + i % 2] * scale;
    const uint4 packed = pack8(v);
    if (token + 8 * r < S) *reinterpret_cast<uint4*>(out + ((sample * S + token + 8 * r) * 384 + column)) = packed;
  }
}

constexpr int A_RING = 73728, A_BIAS = 221184, A_BAR = A_BIAS + 384, A_BYTES = A_BAR + 128;

template <int SP>
__global__ void __launch_bounds__(640, 1)
qkv_attention(const __grid_constant__ CUtensorMap map_x, const __grid_constant__ CUtensorMap map_q,
              const __grid_constant__ CUtensorMap map_k, const __grid_constant__ CUtensorMap map_v,
              const __grid_constant__ Args a) {
  constexpr int PASSES = SP == 256 ? 2 : 1, STAGES = SP == 256 ? 5 : 7;
  constexpr int PER = SP < 128 ? 128 / SP : 1, UNITS = BATCH / PER;
  constexpr int A_KV = A_RING + STAGES * 16384;
  extern __shared__ __align__(1024) unsigned char smem[];
  const u32 base = (u32)__cvta_generic_to_shared(smem);
  const u32 full = base + A_BAR, empty = full + 64;
  const int tid = threadIdx.x, lane = tid & 31, warp = __shfl_sync(ALL_LANES, tid >> 5, 0);
  const int head = blockIdx.x % 12, slice = blockIdx.x / 12, count = (UNITS - slice + 10) / 11;
  const int S = a.S;

  if (tid == 512) {
    prefetch_map(&map_x);
    prefetch_map(&map_q);
    prefetch_map(&map_k);
    prefetch_map(&map_v);
  }
  if (tid == 0) {
#pragma unroll
    for (int i = 0; i < STAGES; i++) {
      bar_init(full + 8 * i, 1);
      bar_init(empty + 8 * i, 8);
    }
    bar_init_fence();
  }
  __syncthreads();
  let_next_start();

  if (warp >= 16) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    if (warp == 16) {
      if (elect_one()) {
        u32 slot = 0, phase = 1;
#pragma unroll 1
        for (int n = 0; n < count * PASSES; n++) {
          const int sample = (slice + 11 * (n / PASSES)) * PER, token = 128 * (n % PASSES);
#pragma unroll 1
          for (int kb = 0; kb < 6; kb++) {
            const u32 bar = full + 8 * slot;
            bar_wait(empty + 8 * slot, phase);
            bar_expect(bar, n == 0 ? 16384 + 12288 : 16384);
            tma3(base + A_RING + slot * 16384, &map_x, bar, 64 * kb, token, sample);
            if (n == 0) {  // the resident weights arrive with the first stages
              const u32 w = base + kb * 12288;
              tma2(w, &map_q, bar, 64 * kb, 32 * head);
              tma_permuted<1>(w + 4096, &map_v, bar, 64 * kb, head);
              tma2(w + 8192, &map_k, bar, 64 * kb, 32 * head);
            }
            if (++slot == STAGES) {
              slot = 0;
              phase ^= 1;
            }
          }
        }
      }
    } else if (warp == 17) {
      if (elect_one()) {  // warm L2 with the mask and with the tail's weights
        const int b = blockIdx.x;
        if (SP <= 64) {
          const int piece = (2 * S * S + 15) & ~15, bytes = min(piece, BATCH * S * S - b * piece);
          if (bytes > 0) prefetch_l2(a.mask + b * piece, bytes);
        }
        __nanosleep(2000);
        if (b < 128) {
          prefetch_l2(a.wo + b * 1152, 2304);
          prefetch_l2(a.w1 + b * 4608, 9216);
          prefetch_l2(a.w2 + b * 4608, 9216);
        } else if (b == 128) {
          prefetch_l2(a.b1, 3072);
#pragma unroll
          for (int i = 0; i < 6; i++) prefetch_l2(a.vec[i], 768);
        }
      }
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 112;");
    if (tid < 96) {
      const int permuted = 8 * ((lane >> 1) & 3) + 2 * (lane >> 3) + (lane & 1);
      const half* src = warp == 0 ? a.bq + lane : warp == 1 ? a.bv + permuted : a.bk + lane;
      reinterpret_cast<float*>(smem + A_BIAS)[tid] = __half2float(src[32 * head]);
    }
    named_sync(5, 512);
    if (SP > 64) wait_for_previous();

    const int team = warp >> 3, wg = (warp >> 2) & 1, row = (warp & 7) * 16, t = lane & 3;
    const int token = row % SP + (lane >> 2);
    const u32 kv = base + A_KV + team * PASSES * 16384;
    const u32 x_desc = descriptor(base + A_RING + wg * 8192), w_desc = descriptor(base);

#pragma unroll 1
    for (int n = team; n < count; n += 2) {
      const int sample = (slice + 11 * n) * PER + row / SP;
      uint4 bits = make_uint4(0, 0, 0, 0);
      int blocks = 1;
      if constexpr (SP <= 64) {
        bits.x = read_mask_word<SP / 8>(a.mask, S, sample, token, t);
      } else {
        bits = __ldcg(a.bits + (sample * 4 + wg) * 128 + (tid & 127));
        blocks = __ldcg(a.blocks + sample * 4 + wg);
      }

      // Projection: Q stays in registers, and V|K go to shared memory.
      u32 q[PASSES][8], bad = 0;
      u32 slot = (u32)(n * 6 * PASSES) % STAGES, phase = ((u32)(n * 6 * PASSES) / STAGES) & 1;
#pragma unroll
      for (int pass = 0; pass < PASSES; pass++) {
        float acc[48];
#pragma unroll
        for (int j = 0; j < 12; j++) {
          const float2 b = lds_pair(base + A_BIAS + 8 * t + 32 * j);
          acc[4 * j] = acc[4 * j + 2] = b.x;
          acc[4 * j + 1] = acc[4 * j + 3] = b.y;
        }
        pin(acc);
        if (pass == 0 && n > 0) named_sync(1 + team, 512);  // our turn; the team has also left its old V|K
        u32 previous = 0;
#pragma unroll
        for (int kb = 0; kb < 6; kb++) {
          bar_wait(full + 8 * slot, phase);
          if (pass == PASSES - 1 && kb == 5 && n + 1 < count) named_arrive(2 - team, 512);
          wg_fence();
#pragma unroll
          for (int k = 0; k < 4; k++) mma_qkv(acc, x_desc + slot * 1024, 2 * k, w_desc, kb * 768 + 2 * k);
          wg_commit();
          if (kb > 0) {
            wg_wait<1>();
            warp_arrive<1>(empty + 8 * previous, lane);
          }
          previous = slot;
          if (++slot == STAGES) {
            slot = 0;
            phase ^= 1;
          }
        }
        wg_wait<0>();
        pin(acc);
        warp_arrive<1>(empty + 8 * previous, lane);
#pragma unroll
        for (int c = 0; c < 4; c++) {
          u32 v[4];
#pragma unroll
          for (int i = 0; i < 4; i++) {
            v[i] = pack2(acc[16 + 8 * c + 2 * i], acc[17 + 8 * c + 2 * i]);
            if (SP > 64 && c < 2) bad |= (v[i] & 0x7c007c00u) + 0x04000400u;
          }
          const u32 at = kv + (pass * 128 + row + (lane & 15)) * 128 + (((2 * c + (lane >> 4)) ^ (lane & 7)) << 4);
          asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(at), "r"(v[0]), "r"(v[1]),
                       "r"(v[2]), "r"(v[3]) : "memory");
        }
#pragma unroll
        for (int i = 0; i < 8; i++) q[pass][i] = pack2(acc[2 * i] * Q_SCALE, acc[2 * i + 1] * Q_SCALE);
        pin(q[pass]);
      }

      float o[16], l[2];
      const int column = 32 * head + 8 * t;
      if constexpr (SP <= 32) {
        if (SP == 16) __syncwarp();
        else named_sync(3 + team, 256);
        attend_warp<SP / 8>(q[0], kv + (row / SP) * SP * 128, bits.x, lane, o, l);
        store_context(a.out, S, sample, token, column, o, l);
      } else if constexpr (SP == 64) {
        fence_async();
        named_sync(3 + team, 256);
        attend_group<false>(q[0], descriptor(kv + wg * 8192), bits, 1, o, l);
        store_context(a.out, S, sample, token, column, o, l);
      } else {
        fence_async();
        // A non-finite V must spread even from masked keys, so then no block is skipped.
        const int least = team_or(3 + team, bad & 0x80008000u) ? (S + 63) >> 6 : 1;
        attend_group<true>(q[0], descriptor(kv), bits, max(blocks, least), o, l);
        const bool second = PASSES == 2 && 128 + 64 * wg < S;
        if (second) {
          bits = __ldcg(a.bits + (sample * 4 + 2 + wg) * 128 + (tid & 127));
          blocks = __ldcg(a.blocks + sample * 4 + 2 + wg);
        }
        store_context(a.out, S, sample, token, column, o, l);
        if (second) {
          attend_group<true>(q[PASSES - 1], descriptor(kv), bits, max(blocks, least), o, l);
          store_context(a.out, S, sample, token + 128, column, o, l);
        }
      }
    }
  }
}

// ------------------------------------------------------------------------------------------------ tail

constexpr int T_STAGE = 24576, T_RING = 98304, T_VEC = T_RING + 5 * T_STAGE, T_B1 = T_VEC + 4608;
constexpr int T_FULL = T_B1 + 6144, T_EMPTY = T_FULL + 40, T_CTX = T_EMPTY + 40, T_BYTES = T_FULL + 128;

// Row g + 8r, column 32q + 8t + i of the sums.
#define SUM(q, r, i) acc[(q) / 6][16 * ((q) % 6) + 4 * ((i) / 2) + 2 * (r) + (i) % 2]

// The ring of weights. After issuing step i, a warp of the second warpgroup loads step i + 4 into the slot of step i - 1.
template <int MC>
struct WeightRing {
  u32 base, part, slot, phase;
  DEV u32 previous() const { return slot == 0 ? 4 : slot - 1; }
  DEV u32 wait() const {
    bar_wait(base + T_FULL + 8 * slot, phase);
    return descriptor(base + T_RING) + slot * (T_STAGE / 16);
  }
  DEV void advance() {
    phase ^= (slot == 4 ? 1u : 0u);
    slot = slot == 4 ? 0 : slot + 1;
  }
  DEV void release_previous(u32 lane) const { warp_arrive<MC>(base + T_EMPTY + 8 * previous(), lane); }
  DEV void wait_previous_free() const { bar_wait(base + T_EMPTY + 8 * previous(), slot == 0 ? phase ^ 1 : phase); }
  // 192 rows x 64 k of Wo or W2.
  DEV void load_wide(u32 s, const CUtensorMap* map, int kb, int side) const {
    const u32 bar = base + T_FULL + 8 * s;
    bar_expect(bar, T_STAGE);
    tma_permuted<MC>(base + T_RING + s * T_STAGE + part * 12288, map, bar, 64 * kb, 6 * side + 3 * part);
  }
  // 64 rows x 192 k of W1.
  DEV void load_up(u32 s, const CUtensorMap* map, int chunk, int side) const {
    const u32 bar = base + T_FULL + 8 * s;
    bar_expect(bar, T_STAGE);
    tma_up<MC>(base + T_RING + s * T_STAGE + part * 12288, map, bar, 3 * side, 8 * chunk + 4 * part);
  }
  // Step j of an FFN chunk.
  DEV void refill_chunk(int j, int chunk, const CUtensorMap* w1, const CUtensorMap* w2) const {
    wait_previous_free();
    if (elect_one()) {
      if (j < 2) load_up(previous(), w1, chunk, j);
      else load_wide(previous(), w2, chunk, j - 2);
    }
    __syncwarp();
  }
  // Step i of the out-projection.
  DEV void refill_out(int i, const CUtensorMap* wo) const {
    wait_previous_free();
    if (elect_one()) load_wide(previous(), wo, i / 2, i % 2);
    __syncwarp();
  }
};

DEV float gelu(float x) {
  const float t = fminf(x * x, 49.f);
#if EXP_GELU
  constexpr float C = -2.8853900817779268f;
  const float u = x * fmaf(fmaf(-0.0003515168f * C, t, 0.0370056460f * C), t, 0.7975078843f * C);
  return x * rcp(1.f + ex2(u));
#else
  const float u = x * fmaf(fmaf(-0.0003515168f, t, 0.0370056460f), t, 0.7975078843f);
  float th;
  asm("tanh.approx.f32 %0, %1;" : "=f"(th) : "f"(u));
  const float h = 0.5f * x;
  return fmaf(h, th, h);
#endif
}

// Subtracts the rows' means in place, and gives the reciprocal deviations.
DEV void centre_rows(float (&acc)[2][96], float (&rstd)[2]) {
  constexpr float INV = 1.f / 384.f;
  float part[8], mean[2];
#pragma unroll
  for (int i = 0; i < 8; i++) part[i] = acc[0][i];
#pragma unroll
  for (int i = 8; i < 192; i++) part[i % 8] += acc[i / 96][i % 96];
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const float sum = quad_sum((part[2 * r] + part[2 * r + 1]) + (part[2 * r + 4] + part[2 * r + 5]));
    const float guess = sum * INV;
    mean[r] = fmaf(fmaf(-384.f, guess, sum), INV, guess);
  }
#pragma unroll
  for (int i = 0; i < 8; i++) part[i] = 0.f;
#pragma unroll
  for (int i = 0; i < 192; i++) {
    const float d = acc[i / 96][i % 96] - mean[i / 2 % 2];
    acc[i / 96][i % 96] = d;
    part[i % 8] = fmaf(d, d, part[i % 8]);
  }
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const float sum = quad_sum((part[2 * r] + part[2 * r + 1]) + (part[2 * r + 4] + part[2 * r + 5]));
    rstd[r] = rsqrtf(fmaf(sum, INV, 1e-12f));
  }
}

DEV void load_context(u32 base, const CUtensorMap* map, int wg, int tile) {
  if (elect_one()) {
    const u32 bar = base + T_CTX + 8 * wg;
    bar_expect(bar, 49152);
#pragma unroll
    for (int kb = 0; kb < 6; kb++) tma2(base + wg * 49152 + kb * 8192, map, bar, 64 * kb, tile * 128 + wg * 64);
  }
  __syncwarp();
}

// SPLIT blocks share a tile and divide its chunks, or MC blocks with a tile each share the weights.
template <int SPLIT, int MC>
__global__ void __launch_bounds__(256, 1)
ffn_tail(const __grid_constant__ CUtensorMap map_ctx, const __grid_constant__ CUtensorMap map_wo,
         const __grid_constant__ CUtensorMap map_w1, const __grid_constant__ CUtensorMap map_w2,
         const __grid_constant__ Args a) {
  constexpr int CHUNKS = 24 / SPLIT, OWNED = (8 + SPLIT - 1) / SPLIT;
  extern __shared__ __align__(1024) unsigned char smem[];
  const u32 base = (u32)__cvta_generic_to_shared(smem);
  const int tid = threadIdx.x, lane = tid & 31, warp = __shfl_sync(ALL_LANES, tid >> 5, 0), wg = warp >> 2;
  const int rank = blockIdx.x % SPLIT, first_chunk = rank * CHUNKS;
  const bool owner = SPLIT == 1 || warp / OWNED == rank;
  int tile = blockIdx.x / SPLIT;
  WeightRing<MC> ring{base, blockIdx.x % MC, 0u, 0u};

  {
    uint4 b1 = make_uint4(0, 0, 0, 0), v0 = b1, v1 = b1;
    if (warp < 6) {
      b1 = __ldg(reinterpret_cast<const uint4*>(a.b1) + tid);
      const uint4* src = reinterpret_cast<const uint4*>(a.vec[warp]);
      v0 = __ldg(src + lane);
      v1 = __ldg(src + 32 + (lane & 15));
    }
    if (tid == 192) {
      prefetch_map(&map_wo);
      prefetch_map(&map_ctx);
      prefetch_map(&map_w1);
      prefetch_map(&map_w2);
    }
    if (tid == 224) {
#pragma unroll
      for (int i = 0; i < 5; i++) {
        bar_init(base + T_FULL + 8 * i, 1);
        bar_init(base + T_EMPTY + 8 * i, 8 * MC);
      }
      bar_init(base + T_CTX, 1);
      bar_init(base + T_CTX + 8, 1);
      bar_init_fence();
    }
    __syncwarp();
    if (MC > 1) cluster_barrier();
    else __syncthreads();
    if (warp == 7) {
      if (elect_one()) {
#pragma unroll
        for (int i = 0; i < 4; i++) ring.load_wide(i, &map_wo, i / 2, i % 2);
      }
      __syncwarp();
    }
    if (warp < 6) {
      float f[8];
      unpack8(b1, f);
      float4* dst = reinterpret_cast<float4*>(smem + T_B1) + 2 * tid;
      dst[0] = make_float4(f[0], f[1], f[2], f[3]);
      dst[1] = make_float4(f[4], f[5], f[6], f[7]);
      sts16(base + T_VEC + warp * 768 + lane * 16, v0);
      if (lane < 16) sts16(base + T_VEC + warp * 768 + 512 + lane * 16, v1);
    }
    __syncthreads();
    // Every access to the context and the output follows these loads.
    if ((warp & 3) == 0) {
      wait_for_previous();
      load_context(base, &map_ctx, wg, tile);
    }
  }

  const u32 act = descriptor(base + wg * 49152);
  u32 ctx_phase = 0;
#pragma unroll 1
  while (true) {
    const bool has_next = SPLIT == 1 && tile + (int)gridDim.x < 2 * a.S;
    float acc[2][96];

    // The sums start at x + bo.
    {
      const uint4* src = reinterpret_cast<const uint4*>(a.x) + ((tile * 128 + warp * 16 + (lane >> 2)) * 48 + (lane & 3));
      uint4 raw[12][2];
#pragma unroll
      for (int q = 0; q < 12; q++) {
#pragma unroll
        for (int r = 0; r < 2; r++) raw[q][r] = __ldg(src + r * 384 + q * 4);
      }
#pragma unroll
      for (int q = 0; q < 12; q++) {
        float b[8];
        unpack8(lds16(base + T_VEC + (lane & 3) * 16 + q * 64), b);
#pragma unroll
        for (int r = 0; r < 2; r++) {
          float v[8];
          unpack8(raw[q][r], v);
#pragma unroll
          for (int i = 0; i < 8; i++) SUM(q, r, i) = v[i] + b[i];
        }
      }
    }
    pin(acc[0]);
    pin(acc[1]);

    // Out-projection.
    bar_wait(base + T_CTX + 8 * wg, ctx_phase);
    ctx_phase ^= 1;
#pragma unroll
    for (int i = 0; i < 12; i++) {
      const u32 w = ring.wait();
      wg_fence();
#pragma unroll
      for (int k = 0; k < 4; k++) {
        if (k == 2 && i > 0) {
          wg_commit();
          wg_wait<1>();
          ring.release_previous(lane);
          wg_fence();
        }
        mma_out(acc[i % 2], act, (i / 2) * 512 + 2 * k, w, 2 * k);
      }
      wg_commit();
      if (warp == 4 + i % 4) {
        if (i < 8) ring.refill_out(i + 4, &map_wo);
        else ring.refill_chunk(i - 8, first_chunk, &map_w1, &map_w2);
      }
      ring.advance();
    }
    wg_wait<0>();
    pin(acc[0]);
    pin(acc[1]);
    ring.release_previous(lane);

    // LN1: y replaces the context, and y + b2 stays in the sums.
    {
      float rstd[2];
      centre_rows(acc, rstd);
      named_sync(1 + wg, 128);
      const u32 vec = base + T_VEC + (lane & 3) * 16;
      const u32 dst = base + wg * 49152 + ((warp & 3) * 16 + (lane >> 2)) * 128 + (((lane & 3) ^ (lane >> 2)) << 4);
      const float keep = owner ? 1.f : 0.f;
#pragma unroll
      for (int q = 0; q < 12; q++) {
        float gain[8], shift[8], b2[8];
        unpack8(lds16(vec + 768 + q * 64), gain);
        unpack8(lds16(vec + 2 * 768 + q * 64), shift);
        unpack8(lds16(vec + 3 * 768 + q * 64), b2);
#pragma unroll
        for (int r = 0; r < 2; r++) {
          float y[8];
#pragma unroll
          for (int i = 0; i < 8; i++) {
            y[i] = fmaf(SUM(q, r, i) * rstd[r], gain[i], shift[i]);
            SUM(q, r, i) = SPLIT == 1 ? y[i] + b2[i] : (y[i] + b2[i]) * keep;
          }
          sts16((dst ^ ((q % 2) * 64)) + (q / 2) * 8192 + r * 1024, pack8(y));
        }
      }
      pin(acc[0]);
      pin(acc[1]);
      fence_async();
      named_sync(1 + wg, 128);
    }

    // FFN, 64 hidden columns at a time.
#pragma unroll 1
    for (int c = first_chunk; c < first_chunk + CHUNKS; c++) {
      const bool more = c + 1 < first_chunk + CHUNKS;
      float h[32];
#pragma unroll
      for (int j = 0; j < 8; j++) {
        const float2 b = lds_pair(base + T_B1 + (lane & 3) * 8 + c * 256 + j * 32);
        h[4 * j] = h[4 * j + 2] = b.x;
        h[4 * j + 1] = h[4 * j + 3] = b.y;
      }
      pin(h);
      if (ORDERED && wg == 1) named_sync(3, 256);  // stay behind the first warpgroup, so that the GELUs alternate
#pragma unroll
      for (int j = 0; j < 2; j++) {
        const u32 w = ring.wait();
        wg_fence();
#pragma unroll
        for (int k = 0; k < 12; k++) {
          if (j == 1 && k == 6) {
            wg_commit();
            wg_wait<1>();
            ring.release_previous(lane);
            wg_fence();
          }
          mma_up(h, act, (3 * j + k / 4) * 512 + 2 * (k % 4), w, (k / 4) * 64 + 2 * (k % 4));
        }
        wg_commit();
        if (ORDERED && j == 1 && wg == 0) named_arrive(3, 256);
        if (warp == 4 + j) {
          if (more) ring.refill_chunk(j, c + 1, &map_w1, &map_w2);
          else if (has_next) ring.refill_out(j, &map_wo);
        }
        ring.advance();
      }
      wg_wait<0>();
      pin(h);
      ring.release_previous(lane);

      u32 p[16];
#pragma unroll
      for (int i = 0; i < 16; i++) p[i] = pack2(gelu(h[2 * i]), gelu(h[2 * i + 1]));
      pin(p);

#pragma unroll
      for (int j = 2; j < 4; j++) {
        const u32 w = ring.wait();
        wg_fence();
#pragma unroll
        for (int k = 0; k < 4; k++) {
          if (j == 3 && k == 2) {
            wg_commit();
            wg_wait<1>();
            ring.release_previous(lane);
            wg_fence();
          }
          mma_down(acc[j - 2], p + 4 * k, w, 2 * k);
        }
        wg_commit();
        if (warp == 4 + j) {
          if (more) ring.refill_chunk(j, c + 1, &map_w1, &map_w2);
          else if (has_next) ring.refill_out(j, &map_wo);
        }
        ring.advance();
      }
      wg_wait<0>();
      pin(acc[0]);
      pin(acc[1]);
      ring.release_previous(lane);

      if (has_next && warp == 0) {
        if (elect_one()) {
          const int at = (tile + (int)gridDim.x) * 49152 + c * 2048;
          prefetch_l2(a.x + at, 4096);
          prefetch_l2(a.out + at, 4096);
        }
        __syncwarp();
      }
    }

    if (has_next) {
      named_sync(1 + wg, 128);
      if ((warp & 3) == 0) load_context(base, &map_ctx, wg, tile + (int)gridDim.x);
    }

    // The other ranks send their parts to the dead activation tile of the rows' owner.
    if constexpr (SPLIT > 1) {
      const u32 box = base + (warp % OWNED) * (SPLIT - 1) * 12288 + lane * 16;
      cluster_barrier();
      if (!owner) {
        const int target = warp / OWNED;
        u32 dst;
        asm volatile("mapa.shared::cluster.u32 %0, %1, %2;"
                     : "=r"(dst) : "r"(box + (rank < target ? rank : rank - 1) * 12288), "r"(target));
#pragma unroll
        for (int q = 0; q < 12; q++) {
#pragma unroll
          for (int r = 0; r < 2; r++) {
            float v[8];
#pragma unroll
            for (int i = 0; i < 8; i++) v[i] = SUM(q, r, i);
            sts16_cluster(dst + (2 * q + r) * 512, pack8(v));
          }
        }
      }
      cluster_barrier();
      if (!owner) return;
#pragma unroll 1
      for (int s = 0; s < SPLIT - 1; s++) {
#pragma unroll
        for (int q = 0; q < 12; q++) {
#pragma unroll
          for (int r = 0; r < 2; r++) {
            float v[8];
            unpack8(lds16(box + s * 12288 + (2 * q + r) * 512), v);
#pragma unroll
            for (int i = 0; i < 8; i++) SUM(q, r, i) += v[i];
          }
        }
      }
    }

    // LN2.
    {
      float rstd[2];
      centre_rows(acc, rstd);
      const u32 vec = base + T_VEC + (lane & 3) * 16;
      uint4* dst = reinterpret_cast<uint4*>(a.out) + ((tile * 128 + warp * 16 + (lane >> 2)) * 48 + (lane & 3));
#pragma unroll
      for (int q = 0; q < 12; q++) {
        float gain[8], shift[8];
        unpack8(lds16(vec + 4 * 768 + q * 64), gain);
        unpack8(lds16(vec + 5 * 768 + q * 64), shift);
#pragma unroll
        for (int r = 0; r < 2; r++) {
          float y[8];
#pragma unroll
          for (int i = 0; i < 8; i++) y[i] = fmaf(SUM(q, r, i) * rstd[r], gain[i], shift[i]);
          dst[r * 384 + q * 4] = pack8(y);
        }
      }
    }
    if (!has_next) break;
    tile += (int)gridDim.x;
  }
  // The peer may still arrive on this block's barriers.
  if (MC > 1) asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// ------------------------------------------------------------------------------------------------ host

typedef void (*Stage)(CUtensorMap, CUtensorMap, CUtensorMap, CUtensorMap, Args);

static CUtensorMap encode(const half* p, int rank, const cuuint64_t* dims, const cuuint64_t* strides, const cuuint32_t* box) {
  CUtensorMap map;
  const cuuint32_t steps[5] = {1, 1, 1, 1, 1};
  const CUresult result = cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, rank, (void*)p, dims, strides, box, steps,
                                                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    fprintf(stderr, "cuTensorMapEncodeTiled failed with %d at rank %d\n", (int)result, rank);
    abort();
  }
  return map;
}
static CUtensorMap plain_map(const half* p, cuuint64_t rows, cuuint32_t box_rows) {
  const cuuint64_t dims[2] = {384, rows}, strides[1] = {768};
  const cuuint32_t box[2] = {64, box_rows};
  return encode(p, 2, dims, strides, box);
}
static CUtensorMap permuted_map(const half* p, cuuint64_t k, cuuint32_t groups) {
  const cuuint64_t dims[5] = {k, 2, 4, 4, 12}, strides[4] = {2 * k, 16 * k, 4 * k, 64 * k};
  const cuuint32_t box[5] = {64, 2, 4, 4, groups};
  return encode(p, 5, dims, strides, box);
}
static CUtensorMap up_map(const half* p, cuuint32_t groups) {
  const cuuint64_t dims[4] = {64, 8, 6, 192}, strides[3] = {768, 128, 6144};
  const cuuint32_t box[4] = {64, 8, 3, groups};
  return encode(p, 4, dims, strides, box);
}
static CUtensorMap token_map(const half* p, cuuint64_t S, cuuint32_t tokens) {
  const cuuint64_t dims[3] = {384, S, BATCH}, strides[2] = {768, 768 * S};
  const cuuint32_t box[3] = {64, tokens, 128 / tokens};
  return encode(p, 3, dims, strides, box);
}

static cudaLaunchConfig_t configure(cudaLaunchAttribute* attrs, int grid, int block, int bytes, int cluster, bool dependent,
                                    cudaStream_t stream) {
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(grid);
  config.blockDim = dim3(block);
  config.dynamicSmemBytes = bytes;
  config.stream = stream;
  int n = 0;
  if (cluster > 1) {
    attrs[n].id = cudaLaunchAttributeClusterDimension;
    attrs[n].val.clusterDim.x = cluster;
    attrs[n].val.clusterDim.y = 1;
    attrs[n].val.clusterDim.z = 1;
    n++;
  }
  if (dependent) {
    attrs[n].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attrs[n].val.programmaticStreamSerializationAllowed = 1;
    n++;
  }
  config.attrs = attrs;
  config.numAttrs = n;
  return config;
}

struct Plan {
  Stage front[5], tail[5];  // by log2(SP / 16), and by split
  int clusters[5];          // how many clusters of that size run at once
  int sms;
};

static Plan make_plan() {
  Plan plan = {};
  plan.front[0] = qkv_attention<16>;
  plan.front[1] = qkv_attention<32>;
  plan.front[2] = qkv_attention<64>;
  plan.front[3] = qkv_attention<128>;
  plan.front[4] = qkv_attention<256>;
  plan.tail[1] = ffn_tail<1, MULTICAST>;
  plan.tail[2] = ffn_tail<2, 1>;
  plan.tail[3] = ffn_tail<3, 1>;
  plan.tail[4] = ffn_tail<4, 1>;
  int device = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&plan.sms, cudaDevAttrMultiProcessorCount, device);
  for (int i = 0; i < 5; i++) cudaFuncSetAttribute((const void*)plan.front[i], cudaFuncAttributeMaxDynamicSharedMemorySize, A_BYTES);
  for (int i = 1; i < 5; i++) cudaFuncSetAttribute((const void*)plan.tail[i], cudaFuncAttributeMaxDynamicSharedMemorySize, T_BYTES);
  for (int i = 2; i < 5; i++) {
    cudaLaunchAttribute attrs[2];
    const cudaLaunchConfig_t config = configure(attrs, 32 * i, 256, T_BYTES, i, false, 0);
    if (cudaOccupancyMaxActiveClusters(&plan.clusters[i], (const void*)plan.tail[i], &config) != cudaSuccess) {
      cudaGetLastError();
      plan.clusters[i] = i == 2 ? plan.sms / 2 : 0;
    }
  }
  return plan;
}

extern "C" void bert_layer(const half* x, const void* mask, const half* wq, const half* bq, const half* wk, const half* bk,
                           const half* wv, const half* bv, const half* wo, const half* bo, const half* gain1,
                           const half* shift1, const half* w1, const half* b1, const half* w2, const half* b2,
                           const half* gain2, const half* shift2, half* out, void* scratch, int S, cudaStream_t stream) {
  static const Plan plan = make_plan();
  Args a;
  a.x = x;
  a.mask = (const unsigned char*)mask;
  a.bq = bq;
  a.bk = bk;
  a.bv = bv;
  a.b1 = b1;
  a.vec[0] = bo;
  a.vec[1] = gain1;
  a.vec[2] = shift1;
  a.vec[3] = b2;
  a.vec[4] = gain2;
  a.vec[5] = shift2;
  a.wo = wo;
  a.w1 = w1;
  a.w2 = w2;
  a.out = out;
  a.bits = (uint4*)scratch;
  a.blocks = scratch ? (int*)(a.bits + BATCH * 4 * 128) : nullptr;
  a.S = S;

  int level = 0;
  while ((16 << level) < S) level++;
  const int tiles = 2 * S;
  int split = 4;
  while (split > 1 && tiles > plan.clusters[split]) split--;
  const int mc = split == 1 ? MULTICAST : 1;
  const int resident = mc == 2 && plan.clusters[2] > 0 ? 2 * plan.clusters[2] : plan.sms / mc * mc;
  const int grid = split > 1 ? tiles * split : tiles < resident ? tiles : resident;

  CUtensorMap front[4] = {token_map(x, S, level < 3 ? 16 << level : 128), plain_map(wq, 384, 32), plain_map(wk, 384, 32),
                          permuted_map(wv, 384, 1)};
  CUtensorMap tail[4] = {plain_map(out, (cuuint64_t)BATCH * S, 64), permuted_map(wo, 384, 6 / mc), up_map(w1, 8 / mc),
                         permuted_map(w2, 1536, 6 / mc)};

  if (S > 64) pack_mask<<<dim3((S + 63) / 64, BATCH), 128, 0, stream>>>(a.mask, a.bits, a.blocks, S);

  cudaLaunchAttribute attrs[2];
  cudaLaunchConfig_t config = configure(attrs, 132, 640, A_BYTES, 1, S > 64, stream);
  void* front_args[5] = {&front[0], &front[1], &front[2], &front[3], &a};
  cudaLaunchKernelExC(&config, (const void*)plan.front[level], front_args);

  config = configure(attrs, grid, 256, T_BYTES, split * mc, true, stream);
  void* tail_args[5] = {&tail[0], &tail[1], &tail[2], &tail[3], &a};
  cudaLaunchKernelExC(&config, (const void*)plan.tail[split], tail_args);
}
