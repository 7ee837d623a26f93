// ConvNeXt layer in two kernels.
//  dwconv_toeplitz: the 7x7 depthwise conv as m16n8k16 products with Toeplitz filters. An item is one image x CG
//    channels, transposed into planes in shared memory. Its output is planar, [192][50176].
//  ln_mlp_residual: LayerNorm, both linears, GELU, scale and residual. Two warpgroups each take 64 pixels through 12
//    chunks of 64 hidden units (m64n64 then m64n192, A in registers), while a producer streams the weights.
//  ORDER: 0 = warpgroups run freely, 1 = the turn passes after both products, 2 = after the first.
// arch: sm_90a
// tune: ORDER = 1, 0, 2
// tune: CLUSTER = 2, 1
// tune: CG = 32, 16
#include <cuda.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <cstdint>
#include <cstdio>

#define DEV __device__ __forceinline__

extern __shared__ __align__(1024) unsigned char smem[];

// ---------------------------------------------------------------- helpers

DEV uint32_t smem_base() { return (uint32_t)__cvta_generic_to_shared(smem); }
DEV __half2 as_half2(uint32_t v) { return *reinterpret_cast<__half2*>(&v); }
DEV uint32_t as_bits(__half2 v) { return *reinterpret_cast<uint32_t*>(&v); }
DEV uint32_t pack2(float a, float b) { return as_bits(__floats2half2_rn(a, b)); }

DEV void ldsm(uint32_t* r, uint32_t p) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(p) : "memory");
}
DEV void ldsm_trans(uint32_t* r, uint32_t p) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(p) : "memory");
}
DEV void stsm(uint32_t p, const uint32_t* r) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
               :: "r"(p), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}
DEV void sts32(uint32_t p, uint32_t v) { asm volatile("st.shared.b32 [%0], %1;" :: "r"(p), "r"(v) : "memory"); }
DEV void ldg128(uint32_t* r, const half* p) {
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "l"(p) : "memory");
}
DEV void prefetch_l2(const half* p, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(p), "r"(bytes) : "memory");
}
DEV void mma16816(float* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
DEV void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEV void store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
DEV void store_wait_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
DEV void bar_init(uint32_t bar, uint32_t count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(bar), "r"(count) : "memory");
}
DEV void bar_expect(uint32_t bar, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(bar), "r"(bytes) : "memory");
}
DEV void bar_wait(uint32_t bar, uint32_t parity) {
  uint32_t done;
  do {
    asm volatile("{\n.reg .pred p;\nmbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.u32 %0, 1, 0, p;\n}"
                 : "=r"(done) : "r"(bar), "r"(parity) : "memory");
  } while (!done);
}
DEV void tma_load(uint32_t dst, const CUtensorMap* map, uint32_t bar, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               :: "r"(dst), "l"(map), "r"(bar), "r"(x), "r"(y) : "memory");
}
DEV void tma_load_all(uint32_t dst, const CUtensorMap* map, uint32_t bar, int x, int y) {
#if CLUSTER > 1
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%3, %4}], [%2], %5;"
               :: "r"(dst), "l"(map), "r"(bar), "r"(x), "r"(y), "h"((unsigned short)3) : "memory");
#else
  tma_load(dst, map, bar, x, y);
#endif
}
DEV void tma_store(const CUtensorMap* map, uint32_t src, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
               :: "l"(map), "r"(src), "r"(x), "r"(y) : "memory");
}
template <int N> DEV void named_sync(int id) { asm volatile("bar.sync %0, %1;" :: "r"(id), "n"(N) : "memory"); }
template <int N> DEV void named_arrive(int id) { asm volatile("bar.arrive %0, %1;" :: "r"(id), "n"(N) : "memory"); }

struct Params {
  const half *gamma, *beta, *w1, *b1, *w2, *b2, *scale;
};

constexpr int PIXELS = 50176;
constexpr int IMAGE = 784 * 192;

// ---------------------------------------------------------------- depthwise conv

constexpr int OCTETS = CG / 8;
constexpr int GROUPS = 192 / CG;
constexpr int CONV_THREADS = 16 * CG;
constexpr int IMAGE_STEP = 22;
constexpr int PLANE = 34 * 64 + 16;  // rows of 4 zeros and 28 pixels, and a tail of zeros
constexpr int SHIFT = 128 / OCTETS;
constexpr int PLANES = CG * PLANE + 128;  // one of two buffers
constexpr int C_STAGE = 2 * PLANES;
constexpr int CONV_SMEM = C_STAGE + CG * 1568;

// A thread moves 8 channels of one pixel pair in the rows row, row + 8, ...
DEV void load_item(uint32_t (&v)[4][8], const half* src, bool active, int row) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (active && (i < 3 || row < 4)) {
      ldg128(&v[i][0], src + i * 8 * 5376);
      ldg128(&v[i][4], src + i * 8 * 5376 + 192);
    }
  }
}

__global__ void __launch_bounds__(CONV_THREADS, 32 / CG)
dwconv_toeplitz(const half* __restrict__ x, const half* __restrict__ w, const half* __restrict__ bias,
                half* __restrict__ y, const Params next) {
  asm volatile("griddepcontrol.launch_dependents;");
  const int tid = threadIdx.x, lane = tid & 31;
  const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);
  const uint32_t base = smem_base();
  const int group = blockIdx.x % GROUPS, first = blockIdx.x / GROUPS;
  const int channel = group * CG + 2 * warp;  // and the next one

  // A lane needs the taps e - 1 and e of each filter row, in one of its two B registers.
  const int diag = 2 * (lane & 3) - (lane >> 2), e = diag & 7;
  const unsigned short* taps = reinterpret_cast<const unsigned short*>(w) + channel * 49;
  unsigned short tap_lo[14], tap_hi[14];
#pragma unroll
  for (int i = 0; i < 14; ++i) {
    tap_lo[i] = __ldg(taps + i * 7 + max(e - 1, 0));
    tap_hi[i] = __ldg(taps + i * 7 + min(e, 6));
  }
  const __half2 bias_pair = *reinterpret_cast<const __half2*>(bias + channel);

  const int oct = tid % OCTETS, pair = (tid / OCTETS) & 15, row = tid / (16 * OCTETS);
  const bool active = pair < 14;
  const half* src = x + first * IMAGE + (row * 28 + 2 * pair) * 192 + group * CG + oct * 8;
  uint32_t v[4][8] = {};
  load_item(v, src, active, row);

#pragma unroll 4
  for (int i = tid; i < C_STAGE / 16; i += CONV_THREADS) reinterpret_cast<uint4*>(smem)[i] = make_uint4(0, 0, 0, 0);
  __syncthreads();

  // Together, the blocks of an image bring their next one into L2.
  const half* ahead = x + group * (784 * CG) + warp * 1568;
  if (lane == 0) prefetch_l2(ahead + (first + IMAGE_STEP) * IMAGE, 3136);
  __syncwarp();

  uint32_t b0[14], b1[14];
  const uint32_t mask = (e > 0 ? 0xffffu : 0u) | (e < 7 ? 0xffff0000u : 0u);
#pragma unroll
  for (int i = 0; i < 14; ++i) {
    const uint32_t both = ((uint32_t)tap_lo[i] | ((uint32_t)tap_hi[i] << 16)) & mask;
    b0[i] = diag >= 0 ? both : 0u;
    b1[i] = diag >= 0 ? 0u : both;
  }
  const float2 start = __half22float2(bias_pair);

  const uint32_t fill = base + oct * (8 * PLANE + SHIFT) + (row + 3) * 64 + 8 + 4 * pair;
  const uint32_t a_lane = base + 2 * warp * PLANE + (warp >> 2) * SHIFT + ((lane >> 2) & 3) * 448 +
                          ((lane & 3) + (lane >> 4)) * 16;
  const uint32_t stage = base + C_STAGE + warp * 3136;
  const uint32_t stage_lane = stage + (lane >> 4) * 392 + (lane & 15) * 4;
  uint32_t buffer = 0;

#pragma unroll 1
  for (int image = first; image < 64; image += IMAGE_STEP) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (active && (i < 3 || row < 4)) {
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          sts32(fill + buffer + (2 * k) * PLANE + 512 * i, __byte_perm(v[i][k], v[i][4 + k], 0x5410));
          sts32(fill + buffer + (2 * k + 1) * PLANE + 512 * i, __byte_perm(v[i][k], v[i][4 + k], 0x7632));
        }
      }
    }
    store_wait_read();  // the last stores have left the staging buffer
    __syncthreads();
    if (image + IMAGE_STEP < 64) {
      src += IMAGE_STEP * IMAGE;
      load_item(v, src, active, row);
      if (lane == 0 && image + 2 * IMAGE_STEP < 64) prefetch_l2(ahead + (image + 2 * IMAGE_STEP) * IMAGE, 3136);
    } else if (tid == 0) {  // bring the next kernel's weights into L2
      if (blockIdx.x < 96) {
        prefetch_l2(next.w1 + blockIdx.x * 1536, 3072);
        prefetch_l2(next.w2 + blockIdx.x * 1536, 3072);
      } else if (blockIdx.x == 96) {
        prefetch_l2(next.b1, 1536);
        prefetch_l2(next.gamma, 384);
        prefetch_l2(next.beta, 384);
        prefetch_l2(next.b2, 384);
        prefetch_l2(next.scale, 384);
      }
    }
    __syncwarp();

#pragma unroll
    for (int k = 0; k < 2; ++k) {
      const uint32_t from = a_lane + buffer + k * PLANE;
      uint32_t a[2][4];
      float acc[7][4];
      ldsm(a[0], from);
#pragma unroll
      for (int r = 0; r < 13; ++r) {
        if (r < 12) ldsm(a[(r + 1) & 1], from + (r + 1) * 64);
#pragma unroll
        for (int ky = 6; ky >= 0; --ky) {
          const int o = r - ky;
          if (o >= 0 && o < 7) {
            if (ky == 0) acc[o][0] = acc[o][1] = acc[o][2] = acc[o][3] = k ? start.y : start.x;
            mma16816(acc[o], a[r & 1], b0[7 * k + ky], b1[7 * k + ky]);
          }
        }
      }
      if ((lane & 15) < 14) {
#pragma unroll
        for (int o = 0; o < 7; ++o) {
          sts32(stage_lane + k * 1568 + o * 56, pack2(acc[o][0], acc[o][1]));
          sts32(stage_lane + k * 1568 + (o + 14) * 56, pack2(acc[o][2], acc[o][3]));
        }
      }
      __syncwarp();
    }
    fence_async();
    __syncwarp();
    if (lane == 0) {
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        half* dst = y + (channel + k) * PIXELS + image * 784;
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 1568;"
                     :: "l"(dst), "r"(stage + k * 1568) : "memory");
      }
      store_commit();
    }
    __syncwarp();
    buffer = PLANES - buffer;
  }
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// ---------------------------------------------------------------- LayerNorm, MLP and residual

constexpr int TILE_BYTES = 24576;
constexpr int STAGES = 5;                      // the ring starts shared memory
constexpr int M_IN = STAGES * TILE_BYTES;      // [192][64] for each warpgroup
constexpr int M_OUT = M_IN + 2 * TILE_BYTES;   // three [64][64] for each warpgroup
constexpr int M_B1 = M_OUT + 2 * TILE_BYTES;
constexpr int M_LN = M_B1 + 1536;
constexpr int M_EPI = M_LN + 768;
constexpr int M_FULL = M_EPI + 1536;
constexpr int M_EMPTY = M_FULL + 8 * STAGES;
constexpr int M_BARS = M_EMPTY + 8 * STAGES;   // input and residual, for each warpgroup
constexpr int MLP_SMEM = M_BARS + 32;
constexpr int MLP_BLOCKS = 132, PIXEL_STEP = MLP_BLOCKS * 128;

struct Cursor {
  uint32_t stage, phase;
  DEV void advance() {
    if (++stage == STAGES) {
      stage = 0;
      phase ^= 1;
    }
  }
};

// A consumer's view of the ring of weights.
struct Reader {
  Cursor at;
  uint32_t base, empty, lane;  // `empty` lies in the block whose rank is the lane
  DEV uint32_t take() {
    const uint32_t stage = at.stage;
    bar_wait(base + M_FULL + 8 * stage, at.phase);
    at.advance();
    return stage;
  }
  DEV uint32_t operand(uint32_t stage) const { return ((base & 0x3FFFF) >> 4) + (1u << 16) + stage * (TILE_BYTES >> 4); }
  DEV void release(uint32_t stage) const {
#if CLUSTER > 1
    asm volatile("{\n.reg .pred p;\nsetp.lt.u32 p, %1, 2;\n@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}"
                 :: "r"(empty + 8 * stage), "r"(lane) : "memory");
#else
    asm volatile("{\n.reg .pred p;\nsetp.eq.u32 p, %1, 0;\n@p mbarrier.arrive.shared::cta.b64 _, [%0];\n}"
                 :: "r"(empty + 8 * stage), "r"(lane) : "memory");
#endif
  }
};

DEV void wg_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void wg_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int N> DEV void wg_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(N) : "memory"); }
template <int N> DEV void pin(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i]) :: "memory");
}
template <int N> DEV void pin(uint32_t (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(d[i]) :: "memory");
}
// K-major, 128-byte swizzle, stride offset 1024.
DEV uint64_t descriptor(uint32_t low) { return (0x40000040ull << 32) | low; }

#define ACC8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define ACC32(i) ACC8(i), ACC8(i + 8), ACC8(i + 16), ACC8(i + 24)

DEV void wgmma64(float (&d)[32], const uint32_t* a, uint64_t b) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %37, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "
      "{%32,%33,%34,%35}, %36, p, 1, 1, 0;\n}"
      : ACC32(0)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(1));
}
DEV void wgmma192(float (&d)[96], const uint32_t* a, uint64_t b, int keep) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %101, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n192k16.f32.f16.f16 "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"
      "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"
      "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,"
      "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,"
      "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95}, "
      "{%96,%97,%98,%99}, %100, p, 1, 1, 0;\n}"
      : ACC32(0), ACC32(32), ACC32(64)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(keep));
}

// A fit to the erf form. The saturation keeps the polynomial positive for large x.
DEV float gelu(float x) {
  const float u = x * x, h = 0.5f * x;
  float q, t;
  asm("fma.rn.sat.f32 %0, %1, %2, %3;" : "=f"(q) : "f"(u), "f"(-0.000351516789f), "f"(0.0370056460f));
  const float arg = x * fmaf(u, q, 0.797507884f);
  asm("tanh.approx.f32 %0, %1;" : "=f"(t) : "f"(arg));
  return fmaf(h, t, h);
}

DEV float quad_sum(float v) {
  v += __shfl_xor_sync(0xffffffffu, v, 1);
  return v + __shfl_xor_sync(0xffffffffu, v, 2);
}

// Reads a warp's 16 pixels from the planar tile, and leaves their LayerNorm as A fragments.
DEV void layer_norm(uint32_t (&A)[48], uint32_t from, int t) {
#pragma unroll
  for (int k = 0; k < 12; ++k) ldsm_trans(&A[4 * k], from + k * 2048);
#pragma unroll
  for (int r = 0; r < 2; ++r) {  // even registers are row g, odd ones row g + 8
    float f[48];
#pragma unroll
    for (int i = 0; i < 24; ++i) {
      const float2 p = __half22float2(as_half2(A[2 * i + r]));
      f[2 * i] = p.x;
      f[2 * i + 1] = p.y;
    }
    float s[4] = {f[0], f[1], f[2], f[3]};
#pragma unroll
    for (int i = 4; i < 48; ++i) s[i & 3] += f[i];
    const float sum = quad_sum((s[0] + s[1]) + (s[2] + s[3])), guess = sum * (1.f / 192.f);
    const float mean = fmaf(fmaf(guess, -192.f, sum), 1.f / 192.f, guess);
    s[0] = s[1] = s[2] = s[3] = 0.f;
#pragma unroll
    for (int i = 0; i < 48; ++i) {
      f[i] -= mean;
      s[i & 3] = fmaf(f[i], f[i], s[i & 3]);
    }
    const float var = fmaf(quad_sum((s[0] + s[1]) + (s[2] + s[3])), 1.f / 192.f, 1e-6f);
    float factor;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(factor) : "f"(var));
#pragma unroll
    for (int i = 0; i < 24; ++i) A[2 * i + r] = pack2(f[2 * i] * factor, f[2 * i + 1] * factor);
    pin(A);
  }
#pragma unroll
  for (int k = 0; k < 12; ++k) {
    const uint4 p = reinterpret_cast<const uint4*>(smem + M_LN)[4 * k + t];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      A[4 * k + i] = as_bits(__hfma2(as_half2(A[4 * k + i]), as_half2(i < 2 ? p.x : p.y), as_half2(i < 2 ? p.z : p.w)));
  }
  pin(A);
}

DEV void load_bias(float (&S)[32], int chunk, int t) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const uint4 p = reinterpret_cast<const uint4*>(smem + M_B1)[chunk * 8 + h * 4 + t];
    const uint32_t words[4] = {p.x, p.y, p.z, p.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 b = __half22float2(as_half2(words[i]));
      S[16 * h + 4 * i + 0] = S[16 * h + 4 * i + 2] = b.x;
      S[16 * h + 4 * i + 1] = S[16 * h + 4 * i + 3] = b.y;
    }
  }
  pin(S);
}

DEV void gemm1(float (&S)[32], const uint32_t (&A)[48], uint32_t low) {
  wg_fence();
#pragma unroll
  for (int k = 0; k < 12; ++k) wgmma64(S, &A[4 * k], descriptor(low + (k >> 2) * 512 + (k & 3) * 2));
  wg_commit();
}

DEV void gemm2(float (&O)[96], const uint32_t (&H)[16], uint32_t low, int keep) {
  wg_fence();
#pragma unroll
  for (int k = 0; k < 4; ++k) wgmma192(O, &H[4 * k], descriptor(low + 2 * k), k > 0 ? 1 : keep);
  wg_commit();
}

DEV void take_turn(int wg) {
  if (ORDER != 0) named_sync<256>(4 + wg);
}
DEV void pass_turn(int wg) {
  if (ORDER != 0) named_arrive<256>(5 - wg);
}

// The first product of chunk `ahead` and the second one of the chunk before. H then holds GELU of `ahead`.
DEV void mlp_step(float (&O)[96], uint32_t (&H)[16], const uint32_t (&A)[48], Reader& ring, int ahead, int keep,
                  int wg, int t) {
  float S[32];
  load_bias(S, ahead, t);
  const uint32_t s1 = ring.take();
  const uint32_t s2 = ring.take();
  pin(H);
  pin(O);
  take_turn(wg);
  gemm1(S, A, ring.operand(s1));
  if (ORDER == 2) pass_turn(wg);
  gemm2(O, H, ring.operand(s2), keep);
  if (ORDER == 1) pass_turn(wg);
  wg_wait<1>();
  pin(S);
  ring.release(s1);
  float G[32];
#pragma unroll
  for (int i = 0; i < 32; ++i) G[i] = gelu(S[i]);
  pin(G);
  wg_wait<0>();
  pin(O);
  ring.release(s2);
#pragma unroll
  for (int i = 0; i < 16; ++i) H[i] = pack2(G[2 * i], G[2 * i + 1]);
  pin(H);
}

// Adds scale * (O + b2) to the residual, in place in shared memory.
DEV void add_residual(const float (&O)[96], uint32_t at, int t) {
#pragma unroll
  for (int box = 0; box < 3; ++box) {
    uint32_t r[4][4];
#pragma unroll
    for (int q = 0; q < 4; ++q) ldsm(r[q], (at ^ (q * 32)) + box * 8192);
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const float4 p = reinterpret_cast<const float4*>(smem + M_EPI)[32 * box + 4 * n + t];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int o = 32 * box + 4 * n + 2 * i;
        const __half2 v = __floats2half2_rn(fmaf(O[o], p.x, p.z), fmaf(O[o + 1], p.y, p.w));
        uint32_t& e = r[n >> 1][(n & 1) * 2 + i];
        e = as_bits(__hadd2(v, as_half2(e)));
      }
    }
#pragma unroll
    for (int q = 0; q < 4; ++q) stsm((at ^ (q * 32)) + box * 8192, r[q]);
  }
  fence_async();
}

DEV void request_input(const CUtensorMap* map, uint32_t dst, uint32_t bar, int pixel) {
  bar_expect(bar, TILE_BYTES);
  tma_load(dst, map, bar, pixel, 0);
}

DEV void store_output(const CUtensorMap* map, uint32_t src, int pixel) {
#pragma unroll
  for (int p = 0; p < 3; ++p) tma_store(map, src + p * 8192, p * 64, pixel);
  store_commit();
}

#if CLUSTER > 1
#define CLUSTER_DIMS __cluster_dims__(2, 1, 1)
#else
#define CLUSTER_DIMS
#endif

__global__ void CLUSTER_DIMS __launch_bounds__(384, 1)
ln_mlp_residual(const __grid_constant__ CUtensorMap map_in, const __grid_constant__ CUtensorMap map_res,
                const __grid_constant__ CUtensorMap map_out, const __grid_constant__ CUtensorMap map_w1,
                const __grid_constant__ CUtensorMap map_w2, const Params P) {
  const int tid = threadIdx.x;
  const int wg = __shfl_sync(0xffffffffu, tid >> 7, 0);
  const uint32_t base = smem_base();
  const int rounds = blockIdx.x < 128 ? 3 : 2;  // 392 tiles

  // Small parameters, in the order of the fragments.
  {
    const int i = tid & 3, t = (tid >> 2) & 3, k = tid >> 4;
    const uint32_t b1_pair = reinterpret_cast<const uint32_t*>(P.b1)[16 * k + 4 * i + t];
    if (tid < 192) {
      const uint32_t* from = reinterpret_cast<const uint32_t*>(i < 2 ? P.gamma : P.beta);
      reinterpret_cast<uint32_t*>(smem + M_LN)[tid] = from[8 * k + 4 * (i & 1) + t];
    } else if (tid < 288) {
      const float2 s = __half22float2(reinterpret_cast<const __half2*>(P.scale)[tid - 192]);
      const float2 b = __half22float2(reinterpret_cast<const __half2*>(P.b2)[tid - 192]);
      reinterpret_cast<float4*>(smem + M_EPI)[tid - 192] = make_float4(s.x, s.y, s.x * b.x, s.y * b.y);
    } else if (tid == 352) {
#pragma unroll
      for (int s = 0; s < STAGES; ++s) {
        bar_init(base + M_FULL + 8 * s, 1);
        bar_init(base + M_EMPTY + 8 * s, 8 * CLUSTER);
      }
#pragma unroll
      for (int s = 0; s < 4; ++s) bar_init(base + M_BARS + 8 * s, 1);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
      fence_async();
      asm volatile("prefetch.tensormap [%0];" :: "l"(&map_w1) : "memory");
      asm volatile("prefetch.tensormap [%0];" :: "l"(&map_in) : "memory");
      asm volatile("prefetch.tensormap [%0];" :: "l"(&map_w2) : "memory");
      asm volatile("prefetch.tensormap [%0];" :: "l"(&map_res) : "memory");
      asm volatile("prefetch.tensormap [%0];" :: "l"(&map_out) : "memory");
    }
    reinterpret_cast<uint32_t*>(smem + M_B1)[tid] = b1_pair;
  }
  __syncthreads();
#if CLUSTER > 1
  asm volatile("barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
#endif

  if (wg == 2) {
    // The producer. Its order is W1[0], then W1[j + 1] and W2[j] for each j. The conv does not write these.
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (tid == 256) {
      const int rank = blockIdx.x % CLUSTER, steps = 12 * rounds;
      Cursor at{0, 1};
      int ahead = 0, behind = 0;
#pragma unroll 1
      for (int s = 0; s <= steps; ++s) {
        if (s < steps) {
          const uint32_t full = base + M_FULL + 8 * at.stage;
          const uint32_t dst = base + at.stage * TILE_BYTES + rank * 4096;
          bar_wait(base + M_EMPTY + 8 * at.stage, at.phase);
          bar_expect(full, TILE_BYTES);
#pragma unroll
          for (int p = 0; p < 3; ++p) tma_load_all(dst + p * 8192, &map_w1, full, p * 64, ahead * 64 + rank * 32);
          at.advance();
        }
        if (s > 0) {
          const uint32_t full = base + M_FULL + 8 * at.stage;
          bar_wait(base + M_EMPTY + 8 * at.stage, at.phase);
          bar_expect(full, TILE_BYTES);
          tma_load_all(base + at.stage * TILE_BYTES + rank * 12288, &map_w2, full, behind * 64, rank * 96);
          at.advance();
        }
        behind = ahead;
        ahead = ahead == 11 ? 0 : ahead + 1;
      }
      // Stay until the peer has made its last arrival here.
#pragma unroll 1
      for (int s = 0; s < STAGES; ++s) {
        bar_wait(base + M_EMPTY + 8 * at.stage, at.phase);
        at.advance();
      }
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    const int lane = tid & 31, t = lane & 3, warp = (tid >> 5) & 3;
    const bool leader = (tid & 127) == 0;
    const uint32_t bar_in = base + M_BARS + wg * 16, bar_res = bar_in + 8;
    const uint32_t in_tile = base + M_IN + wg * TILE_BYTES, out_tile = base + M_OUT + wg * TILE_BYTES;
    int pixel = blockIdx.x * 128 + wg * 64;

    asm volatile("griddepcontrol.wait;" ::: "memory");
    if (leader) request_input(&map_in, in_tile, bar_in, pixel);
    __syncwarp();

    uint32_t empty = base + M_EMPTY;
#if CLUSTER > 1
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(empty) : "r"(base + M_EMPTY), "r"(lane & 1));
#endif
    Reader ring{{0, 0}, base, empty, (uint32_t)lane};
    const uint32_t in_at =
        in_tile + ((lane >> 4) * 8 + (lane & 7)) * 128 + (((2 * warp + ((lane >> 3) & 1)) ^ (lane & 7)) << 4);
    const uint32_t out_at = out_tile + (16 * warp + (lane & 15)) * 128 + (((lane >> 4) ^ (lane & 7)) << 4);

    uint32_t A[48], H[16];
    if (wg == 1) pass_turn(wg);
    bar_wait(bar_in, 0);
    layer_norm(A, in_at, t);
    {
      float S[32];
      load_bias(S, 0, t);
      const uint32_t s1 = ring.take();
      take_turn(wg);
      gemm1(S, A, ring.operand(s1));
      pass_turn(wg);
      wg_wait<0>();
      pin(S);
      ring.release(s1);
#pragma unroll
      for (int i = 0; i < 16; ++i) H[i] = pack2(gelu(S[2 * i]), gelu(S[2 * i + 1]));
    }
    float O[96];
#pragma unroll
    for (int i = 0; i < 96; ++i) O[i] = 0.f;

#pragma unroll 1
    for (int round = 0;; ++round) {
#pragma unroll 1
      for (int j = 0; j < 11; ++j) {
        mlp_step(O, H, A, ring, j + 1, j, wg, t);
        if (j == 2) {
          named_sync<128>(1 + wg);  // every warp has read the input tile
          if (leader) {
            if (round + 1 < rounds) request_input(&map_in, in_tile, bar_in, pixel + PIXEL_STEP);
            store_wait_read();
            bar_expect(bar_res, TILE_BYTES);
#pragma unroll
            for (int p = 0; p < 3; ++p) tma_load(out_tile + p * 8192, &map_res, bar_res, p * 64, pixel);
          }
          __syncwarp();
        }
      }
      if (round == rounds - 1) break;

      // The next tile's first product goes with this tile's last one.
      bar_wait(bar_in, (round + 1) & 1);
      layer_norm(A, in_at, t);
      mlp_step(O, H, A, ring, 0, 1, wg, t);

      bar_wait(bar_res, round & 1);
      add_residual(O, out_at, t);
      named_sync<128>(1 + wg);
      if (leader) store_output(&map_out, out_tile, pixel);
      __syncwarp();
      pixel += PIXEL_STEP;
    }

    const uint32_t s2 = ring.take();
    pin(H);
    pin(O);
    take_turn(wg);
    gemm2(O, H, ring.operand(s2), 1);
    wg_wait<0>();
    pin(O);
    if (wg == 0) pass_turn(wg);  // no turn follows warpgroup 1's
    ring.release(s2);
    bar_wait(bar_res, (rounds - 1) & 1);
    add_residual(O, out_at, t);
    named_sync<128>(1 + wg);
    if (leader) {
      store_output(&map_out, out_tile, pixel);
      store_wait_read();
    }
  }
}

// ---------------------------------------------------------------- host

static CUtensorMap make_map(const half* p, int cols, int rows, int box_rows) {
  CUtensorMap map;
  const cuuint64_t dims[2] = {(cuuint64_t)cols, (cuuint64_t)rows};
  const cuuint64_t strides[1] = {(cuuint64_t)cols * 2};
  const cuuint32_t box[2] = {64, (cuuint32_t)box_rows};
  const cuuint32_t steps[2] = {1, 1};
  const CUresult result = cuTensorMapEncodeTiled(
      &map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, const_cast<half*>(p), dims, strides, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) fprintf(stderr, "cuTensorMapEncodeTiled failed: %d\n", (int)result);
  return map;
}

extern "C" void convnext_layer(const half* x, const half* conv_w, const half* conv_b, const half* gamma,
                               const half* beta, const half* w1, const half* b1, const half* w2, const half* b2,
                               const half* scale, half* planar, half* out, cudaStream_t stream) {
  cudaFuncSetAttribute(dwconv_toeplitz, cudaFuncAttributeMaxDynamicSharedMemorySize, CONV_SMEM);
  cudaFuncSetAttribute(ln_mlp_residual, cudaFuncAttributeMaxDynamicSharedMemorySize, MLP_SMEM);
  const Params params{gamma, beta, w1, b1, w2, b2, scale};
  const CUtensorMap map_in = make_map(planar, PIXELS, 192, 192);
  const CUtensorMap map_res = make_map(x, 192, PIXELS, 64);
  const CUtensorMap map_out = make_map(out, 192, PIXELS, 64);
  const CUtensorMap map_w1 = make_map(w1, 192, 768, 64 / CLUSTER);
  const CUtensorMap map_w2 = make_map(w2, 768, 192, 192 / CLUSTER);

  dwconv_toeplitz<<<IMAGE_STEP * GROUPS, CONV_THREADS, CONV_SMEM, stream>>>(x, conv_w, conv_b, planar, params);

  cudaLaunchAttribute attribute;
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(MLP_BLOCKS);
  config.blockDim = dim3(384);
  config.dynamicSmemBytes = MLP_SMEM;
  config.stream = stream;
  config.attrs = &attribute;
  config.numAttrs = 1;
  cudaLaunchKernelEx(&config, ln_mlp_residual, map_in, map_res, map_out, map_w1, map_w2, params);
}
