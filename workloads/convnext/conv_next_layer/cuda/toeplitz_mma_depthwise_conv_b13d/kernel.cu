// ConvNeXt layer in two kernels.
//  dwconv_toeplitz: the 7x7 depthwise conv as m16n8k16 products with Toeplitz filters. An item is 28 rows x 56
//    columns x CG channels, transposed into planes in shared memory. Its output is planar, [n][c][3136].
//  ln_mlp_residual: LayerNorm, both linears, GELU, scale and residual. Three warpgroups an SM each take tiles of 64
//    pixels through 6 chunks of 64 hidden units (m64n64 then m64n96, A in registers). Weights stay in shared memory.
//  ORDER: 0 = warpgroups run freely, 1 = they take turns at the tensor cores, 2 = turns, two chunks apart.
//  BIAS_MMA: the first bias comes from one more k step, and not from loads into the accumulators.
// arch: sm_90a
// tune: ORDER = 0, 2, 1
// tune: CG = 32, 16
// tune: BIAS_MMA = 0, 1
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
DEV void prefetch_l2(const half* p) { asm volatile("prefetch.global.L2 [%0];" :: "l"(p)); }
DEV void mma16816(float* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
DEV void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEV void store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
DEV void store_wait_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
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
DEV void tma_store(const CUtensorMap* map, uint32_t src, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
               :: "l"(map), "r"(src), "r"(x), "r"(y) : "memory");
}
template <int N> DEV void named_sync(int id) { asm volatile("bar.sync %0, %1;" :: "r"(id), "n"(N) : "memory"); }
template <int N> DEV void named_arrive(int id) { asm volatile("bar.arrive %0, %1;" :: "r"(id), "n"(N) : "memory"); }

struct Params {
  const half *gamma, *beta, *w1, *b1, *w2, *b2, *scale;
};

// ---------------------------------------------------------------- depthwise conv

constexpr int OCTETS = CG / 8;
constexpr int GROUPS = 96 / CG;
constexpr int CONV_THREADS = 16 * CG;
constexpr int UNIT_STEP = 44;  // even, so that a block keeps its half of the image, and its zero rows
constexpr int PITCH = 144;     // bytes: 4 zeros, 56 pixels, 12 zeros
constexpr int PLANE = 34 * PITCH;
constexpr int SHIFT = 128 / OCTETS;
constexpr int C_STAGE = CG * PLANE + 128;
constexpr int C_TABLE = C_STAGE + (CG / 2) * 3136;
constexpr int C_BIAS = C_TABLE + CG * 56 * 4;
constexpr int CONV_SMEM = C_BIAS + CG * 4;

__global__ void __launch_bounds__(CONV_THREADS, 32 / CG)
dwconv_toeplitz(const half* __restrict__ x, const half* __restrict__ w, const half* __restrict__ bias,
                half* __restrict__ y, const Params next) {
  asm volatile("griddepcontrol.launch_dependents;");
  const int tid = threadIdx.x, lane = tid & 31;
  const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);
  const uint32_t base = smem_base();
  const int c0 = (blockIdx.x % GROUPS) * CG;
  const int first = blockIdx.x / GROUPS;  // a unit is 2 * image + half
  const int lower = first & 1;

  // Table entry (channel, ky, e) is the pair of taps e - 1 and e.
  unsigned short tap_lo[4], tap_hi[4];
  const unsigned short* taps = reinterpret_cast<const unsigned short*>(w) + c0 * 49;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int n = tid + i * CONV_THREADS, e = n & 7, at = (n >> 3) * 7 + e;
    tap_lo[i] = 0;
    tap_hi[i] = 0;
    if (n < CG * 56 && e > 0) tap_lo[i] = taps[at - 1];
    if (n < CG * 56 && e < 7) tap_hi[i] = taps[at];
  }
  const half my_bias = bias[c0 + tid % CG];

  // A thread moves 8 channels of the pixel pairs q, q + 4, ... of one row. Row 31 repeats row 30.
  const int oct = tid % OCTETS, q = (tid / OCTETS) & 3, row = min(tid / (4 * OCTETS), 30);
  const half* src = x + (((first >> 1) * 56 + (lower ? 25 : 0) + row) * 56 + 2 * q) * 96 + c0 + oct * 8;
  const uint32_t fill = base + oct * (8 * PLANE + SHIFT) + (row + (lower ? 0 : 3)) * PITCH + 8 + 4 * q;
  uint32_t v[7][8];
#pragma unroll
  for (int i = 0; i < 7; ++i) {
    ldg128(&v[i][0], src + i * 768);
    ldg128(&v[i][4], src + i * 768 + 96);
  }

#pragma unroll 4
  for (int i = tid; i < C_STAGE / 16; i += CONV_THREADS) reinterpret_cast<uint4*>(smem)[i] = make_uint4(0, 0, 0, 0);
  uint32_t* table = reinterpret_cast<uint32_t*>(smem + C_TABLE);
  float* biases = reinterpret_cast<float*>(smem + C_BIAS);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int n = tid + i * CONV_THREADS;
    if (n < CG * 56) table[n] = (uint32_t)tap_lo[i] | ((uint32_t)tap_hi[i] << 16);
  }
  if (tid < CG) biases[tid] = __half2float(my_bias);

  const int diag = 2 * (lane & 3) - (lane >> 2);
  const uint32_t stage = base + C_STAGE + warp * 3136;
  const uint32_t a_lane = base + ((lane >> 3) & 1) * 14 * PITCH + ((lane & 7) + (lane >> 4)) * 16;

#pragma unroll 1
  for (int unit = first; unit < 128; unit += UNIT_STEP) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 7; ++i) {
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        sts32(fill + (2 * k) * PLANE + 16 * i, __byte_perm(v[i][k], v[i][4 + k], 0x5410));
        sts32(fill + (2 * k + 1) * PLANE + 16 * i, __byte_perm(v[i][k], v[i][4 + k], 0x7632));
      }
    }
    __syncthreads();
    if (unit + UNIT_STEP < 128) {
      src += (UNIT_STEP / 2) * 301056;
#pragma unroll
      for (int i = 0; i < 7; ++i) {
        ldg128(&v[i][0], src + i * 768);
        ldg128(&v[i][4], src + i * 768 + 96);
      }
    } else if (blockIdx.x < 18 && warp == 0) {  // bring the next kernel's weights into L2
      const int at = (blockIdx.x * 32 + lane) * 64;
      prefetch_l2(next.w1 + at);
      prefetch_l2(next.w2 + at);
      if (at < 384) prefetch_l2(next.b1 + at);
      if (at < 96) {
        prefetch_l2(next.gamma + at);
        prefetch_l2(next.beta + at);
        prefetch_l2(next.b2 + at);
        prefetch_l2(next.scale + at);
      }
    }
    __syncwarp();

#pragma unroll 1
    for (int k = 0; k < 2; ++k) {
      const int c = 2 * warp + k;
      const uint32_t from = a_lane + c * PLANE + (c >> 3) * SHIFT;
      uint32_t b0[7], b1[7], a[2][4];
#pragma unroll
      for (int ky = 0; ky < 7; ++ky) {
        const uint32_t pair = table[c * 56 + ky * 8 + (diag & 7)];
        b0[ky] = diag >= 0 ? pair : 0u;
        b1[ky] = diag >= 0 ? 0u : pair;
      }
      const float start = biases[c];
      float acc[14][4];
      ldsm(a[0], from);
#pragma unroll
      for (int r = 0; r < 20; ++r) {
        if (r < 19) ldsm(a[(r + 1) & 1], from + (r + 1) * PITCH);
#pragma unroll
        for (int ky = 6; ky >= 0; --ky) {
          const int o = r - ky;
          if (o >= 0 && o < 14) {
            if (ky == 0) acc[o][0] = acc[o][1] = acc[o][2] = acc[o][3] = start;
            mma16816(acc[o], a[r & 1], b0[ky], b1[ky]);
          }
        }
        if (r == 6) {  // the last store must have left the staging buffer
          store_wait_read();
          __syncwarp();
        }
        if (r >= 6) {
          const int o = r - 6;
          const uint32_t top = pack2(acc[o][0], acc[o][1]), bottom = pack2(acc[o][2], acc[o][3]);
          if (lane < 28) {
            sts32(stage + lane * 4 + o * 112, top);
            sts32(stage + lane * 4 + (o + 14) * 112, bottom);
          }
        }
      }
      fence_async();
      __syncwarp();
      if (lane == 0) {
        half* dst = y + ((unit >> 1) * 96 + c0 + c) * 3136 + lower * 1568;
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 3136;" :: "l"(dst), "r"(stage) : "memory");
        store_commit();
      }
      __syncwarp();
    }
  }
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// ---------------------------------------------------------------- LayerNorm, MLP and residual

constexpr int TILE_BYTES = 12288;
constexpr int M_W1 = 0;                        // three [384][32] panels, 64-byte swizzle
constexpr int M_W2 = 73728;                    // six [96][64] panels, 128-byte swizzle
constexpr int M_IN = 147456;                   // [96][64] for each warpgroup, 128-byte swizzle
constexpr int M_OUT = M_IN + 3 * TILE_BYTES;   // three [64][32] for each warpgroup, 64-byte swizzle
constexpr int M_B1 = M_OUT + 3 * TILE_BYTES;
constexpr int M_LN = M_B1 + 6272;
constexpr int M_EPI = M_LN + 384;
constexpr int M_BARS = M_EPI + 768;
constexpr int MLP_SMEM = M_BARS + 64;
constexpr int MLP_BLOCKS = 132, WORKERS = 3 * MLP_BLOCKS, ROUNDS = 8;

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
DEV uint64_t descriptor(uint32_t low, uint32_t stride_bytes, uint32_t swizzle) {
  return ((uint64_t)((swizzle << 30) | (stride_bytes >> 4)) << 32) | low;
}

#define ACC8(C, i) C(d[i]), C(d[i + 1]), C(d[i + 2]), C(d[i + 3]), C(d[i + 4]), C(d[i + 5]), C(d[i + 6]), C(d[i + 7])
#define ACC32(C) ACC8(C, 0), ACC8(C, 8), ACC8(C, 16), ACC8(C, 24)
#define READ_WRITE(v) "+f"(v)
#define WRITE_ONLY(v) "=f"(v)
#define WGMMA_N64                                                                                   \
  "{\n.reg .pred p;\nsetp.ne.b32 p, %37, 0;\n"                                                      \
  "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "                                             \
  "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"                                         \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "                              \
  "{%32,%33,%34,%35}, %36, p, 1, 1, 0;\n}"

DEV void wgmma64_add(float (&d)[32], const uint32_t* a, uint64_t b) {
  asm volatile(WGMMA_N64 : ACC32(READ_WRITE) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(1));
}
DEV void wgmma64_set(float (&d)[32], const uint32_t* a, uint64_t b) {
  asm volatile(WGMMA_N64 : ACC32(WRITE_ONLY) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(0));
}
DEV void wgmma96(float (&d)[48], const uint32_t* a, uint64_t b, int keep) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %53, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n96k16.f32.f16.f16 "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"
      "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47}, "
      "{%48,%49,%50,%51}, %52, p, 1, 1, 0;\n}"
      : ACC32(READ_WRITE), ACC8(READ_WRITE, 32), ACC8(READ_WRITE, 40)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(keep));
}

// GELU(2z), by a fit to the erf form. The saturation keeps the polynomial positive for large z.
DEV float gelu_of_double(float z) {
  const float u = z * z;
  float q, t;
  asm("fma.rn.sat.f32 %0, %1, %2, %3;" : "=f"(q) : "f"(u), "f"(-0.011248537f), "f"(0.296045168f));
  const float arg = z * fmaf(u, q, 1.595015768f);
  asm("tanh.approx.f32 %0, %1;" : "=f"(t) : "f"(arg));
  return fmaf(z, t, z);
}

DEV float quad_sum(float v) {
  v += __shfl_xor_sync(0xffffffffu, v, 1);
  return v + __shfl_xor_sync(0xffffffffu, v, 2);
}

// Reads a warp's 16 pixels from the planar tile, and leaves half of their LayerNorm as A fragments.
DEV void layer_norm(uint32_t (&A)[24], uint32_t from, int t) {
#pragma unroll
  for (int k = 0; k < 6; ++k) ldsm_trans(&A[4 * k], from + k * 2048);
  float2 f[24];  // even entries are row g, odd ones row g + 8
#pragma unroll
  for (int i = 0; i < 24; ++i) f[i] = __half22float2(as_half2(A[i]));
  float mean[2], factor[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float sx = f[r].x, sy = f[r].y;
#pragma unroll
    for (int i = 1; i < 12; ++i) {
      sx += f[2 * i + r].x;
      sy += f[2 * i + r].y;
    }
    const float sum = quad_sum(sx + sy), guess = sum * (1.f / 96.f);
    mean[r] = fmaf(fmaf(guess, -96.f, sum), 1.f / 96.f, guess);
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float sx = 0.f, sy = 0.f;
#pragma unroll
    for (int i = 0; i < 12; ++i) {
      float2& e = f[2 * i + r];
      e.x -= mean[r];
      e.y -= mean[r];
      sx = fmaf(e.x, e.x, sx);
      sy = fmaf(e.y, e.y, sy);
    }
    const float var4 = fmaf(quad_sum(sx + sy), 4.f / 96.f, 4e-6f);
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(factor[r]) : "f"(var4));
  }
#pragma unroll
  for (int k = 0; k < 6; ++k) {
    const uint4 p = reinterpret_cast<const uint4*>(smem + M_LN)[4 * k + t];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 e = f[4 * k + i];
      const __half2 n = __floats2half2_rn(e.x * factor[i & 1], e.y * factor[i & 1]);
      A[4 * k + i] = as_bits(__hfma2(n, as_half2(i < 2 ? p.x : p.y), as_half2(i < 2 ? p.z : p.w)));
    }
  }
}

DEV void load_bias(float (&S)[32], int chunk, int t) {
#if !BIAS_MMA
#pragma unroll
  for (int m = 0; m < 4; ++m) {
    const float4 b = reinterpret_cast<const float4*>(smem + M_B1)[chunk * 16 + m * 4 + t];
    S[8 * m + 0] = S[8 * m + 2] = b.x;
    S[8 * m + 1] = S[8 * m + 3] = b.y;
    S[8 * m + 4] = S[8 * m + 6] = b.z;
    S[8 * m + 5] = S[8 * m + 7] = b.w;
  }
  pin(S);
#endif
}

// `origin` is the start of shared memory in units of 16 bytes.
DEV void gemm1(float (&S)[32], const uint32_t (&A)[24], const uint32_t (&unit)[4], uint32_t origin, int chunk) {
#if BIAS_MMA
  wgmma64_set(S, unit, descriptor(origin + (8u << 16) + (M_B1 >> 4) + chunk * 64, 128, 0));
#endif
  const uint32_t low = origin + (1u << 16) + (M_W1 >> 4) + chunk * 256;
#pragma unroll
  for (int k = 0; k < 6; ++k) wgmma64_add(S, &A[4 * k], descriptor(low + (k >> 1) * 1536 + (k & 1) * 2, 512, 2));
  wg_commit();
}

DEV void gemm2(float (&O)[48], const uint32_t (&H)[16], uint32_t origin, int chunk) {
  const uint32_t low = origin + (1u << 16) + (M_W2 >> 4) + chunk * 768;
#pragma unroll
  for (int k = 0; k < 4; ++k) wgmma96(O, &H[4 * k], descriptor(low + 2 * k, 1024, 1), k > 0 ? 1 : chunk);
  wg_commit();
}

DEV void take_turn(int wg) {
  if (ORDER != 0) named_sync<256>(4 + wg);
}
DEV void pass_turn(int wg) {
  if (ORDER != 0) named_arrive<256>(wg == 2 ? 4 : 5 + wg);
}
DEV void skip_turns(int wg, int count) {
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    take_turn(wg);
    pass_turn(wg);
  }
}

// The first product of chunk `ahead` and the second one of chunk `behind`. H then holds GELU of `ahead`.
DEV void mlp_step(float (&O)[48], uint32_t (&H)[16], uint32_t (&A)[24], const uint32_t (&unit)[4], uint32_t origin,
                  int ahead, int behind, int wg, int t) {
  float S[32];
  load_bias(S, ahead, t);
  pin(H);
  pin(O);
  take_turn(wg);
  wg_fence();
  gemm1(S, A, unit, origin, ahead);
  pass_turn(wg);
  wg_fence();
  gemm2(O, H, origin, behind);
  wg_wait<1>();
  pin(S);
  float G[32];
#pragma unroll
  for (int i = 0; i < 32; ++i) G[i] = gelu_of_double(S[i]);
  pin(G);
  wg_wait<0>();
  pin(O);
#pragma unroll
  for (int i = 0; i < 16; ++i) H[i] = pack2(G[2 * i], G[2 * i + 1]);
  pin(H);
}

// Adds scale * (O + b2) to the residual, in place in shared memory.
DEV void add_residual(const float (&O)[48], uint32_t at, int t) {
  uint32_t r[6][4];
#pragma unroll
  for (int q = 0; q < 6; ++q) ldsm(r[q], (at ^ ((q & 1) * 32)) + (q >> 1) * 4096);
#pragma unroll
  for (int n = 0; n < 12; ++n) {
    const float4 p = reinterpret_cast<const float4*>(smem + M_EPI)[4 * n + t];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const __half2 v = __floats2half2_rn(fmaf(O[4 * n + 2 * i], p.x, p.z), fmaf(O[4 * n + 2 * i + 1], p.y, p.w));
      uint32_t& e = r[n >> 1][(n & 1) * 2 + i];
      e = as_bits(__hadd2(v, as_half2(e)));
    }
  }
#pragma unroll
  for (int q = 0; q < 6; ++q) stsm((at ^ ((q & 1) * 32)) + (q >> 1) * 4096, r[q]);
  fence_async();
}

DEV void request_input(const CUtensorMap* map, uint32_t dst, uint32_t bar, int tile) {
  tile = max(tile, 0);
  const int image = tile / 49;
  bar_expect(bar, TILE_BYTES);
  tma_load(dst, map, bar, (tile - image * 49) * 64, image * 96);
}

DEV void store_output(const CUtensorMap* map, uint32_t src, int tile) {
  if (tile >= 0) {
#pragma unroll
    for (int p = 0; p < 3; ++p) tma_store(map, src + p * 4096, p * 32, tile * 64);
    store_commit();
  }
}

DEV float2 load_pair(const half* p) { return __half22float2(*reinterpret_cast<const __half2*>(p)); }

__global__ void __launch_bounds__(384, 1)
ln_mlp_residual(const __grid_constant__ CUtensorMap map_in, const __grid_constant__ CUtensorMap map_res,
                const __grid_constant__ CUtensorMap map_out, const __grid_constant__ CUtensorMap map_w1,
                const __grid_constant__ CUtensorMap map_w2, const Params P) {
  const int tid = threadIdx.x, lane = tid & 31, t = lane & 3, warp = (tid >> 5) & 3;
  const int wg = __shfl_sync(0xffffffffu, tid >> 7, 0);
  const bool leader = (tid & 127) == 0;
  const uint32_t base = smem_base();
  const uint32_t origin = (base & 0x3FFFF) >> 4;
  const uint32_t bar_w1 = base + M_BARS, bar_w2 = bar_w1 + 8;
  const uint32_t bar_in = bar_w1 + 16 + wg * 16, bar_res = bar_in + 8;
  const uint32_t in_tile = base + M_IN + wg * TILE_BYTES, out_tile = base + M_OUT + wg * TILE_BYTES;

  if (tid == 0) {
#pragma unroll
    for (int i = 0; i < 8; ++i) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(bar_w1 + 8 * i) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    fence_async();
    bar_expect(bar_w1, 73728);
#pragma unroll
    for (int i = 0; i < 6; ++i) tma_load(base + M_W1 + i * 12288, &map_w1, bar_w1, (i >> 1) * 32, (i & 1) * 192);
    bar_expect(bar_w2, 73728);
#pragma unroll
    for (int i = 0; i < 6; ++i) tma_load(base + M_W2 + i * 12288, &map_w2, bar_w2, i * 64, 0);
    asm volatile("prefetch.tensormap [%0];" :: "l"(&map_in) : "memory");
    asm volatile("prefetch.tensormap [%0];" :: "l"(&map_res) : "memory");
    asm volatile("prefetch.tensormap [%0];" :: "l"(&map_out) : "memory");
  }

  // Small parameters, in the order of the fragments. The first product yields half of the hidden values.
#if BIAS_MMA
  reinterpret_cast<uint4*>(smem + M_B1)[tid] = make_uint4((uint32_t)__half_as_ushort(P.b1[tid]), 0, 0, 0);
  if (tid < 8) reinterpret_cast<uint4*>(smem + M_B1)[384 + tid] = make_uint4(0, 0, 0, 0);
#else
  if (tid >= 32 && tid < 128) {
    const int i = tid - 32, c = (i >> 2) * 16 + 2 * t;
    const float2 lo = load_pair(P.b1 + c), hi = load_pair(P.b1 + c + 8);
    reinterpret_cast<float4*>(smem + M_B1)[i] = make_float4(0.5f * lo.x, 0.5f * lo.y, 0.5f * hi.x, 0.5f * hi.y);
  }
#endif
  if (tid >= 128 && tid < 152) {
    const int i = tid - 128, c = (i >> 2) * 16 + 2 * t;
    const float2 g0 = load_pair(P.gamma + c), g1 = load_pair(P.gamma + c + 8);
    const float2 lo = load_pair(P.beta + c), hi = load_pair(P.beta + c + 8);
    reinterpret_cast<uint4*>(smem + M_LN)[i] = make_uint4(pack2(g0.x, g0.y), pack2(g1.x, g1.y),
                                                         pack2(0.5f * lo.x, 0.5f * lo.y), pack2(0.5f * hi.x, 0.5f * hi.y));
  }
  if (tid >= 256 && tid < 304) {
    const int i = tid - 256;
    const float2 s = load_pair(P.scale + 2 * i), b = load_pair(P.b2 + 2 * i);
    reinterpret_cast<float4*>(smem + M_EPI)[i] = make_float4(s.x, s.y, s.x * b.x, s.y * b.y);
  }
  fence_async();
  __syncthreads();
  asm volatile("griddepcontrol.wait;" ::: "memory");

  // Tiles run from the last to the first. A negative one is computed as tile 0, and not stored.
  int tile = 3135 - (wg * MLP_BLOCKS + (int)blockIdx.x);
  if (leader) request_input(&map_in, in_tile, bar_in, tile);
  __syncwarp();

  const uint32_t in_at = in_tile + ((lane >> 4) * 8 + (lane & 7)) * 128 + (((2 * warp + ((lane >> 3) & 1)) ^ (lane & 7)) << 4);
  const uint32_t out_at = out_tile + (16 * warp + (lane & 15)) * 64 + (((lane >> 4) ^ ((lane >> 1) & 3)) << 4);

  uint32_t A[24], H[16];
  uint32_t unit[4] = {t == 0 ? 0x3800u : 0u, t == 0 ? 0x3800u : 0u, 0u, 0u};  // 0.5 at k = 0
#if BIAS_MMA
  pin(unit);
#endif
  float O[48];
#pragma unroll
  for (int i = 0; i < 48; ++i) O[i] = 0.f;

  if (wg == 2) pass_turn(wg);
  bar_wait(bar_in, 0);
  layer_norm(A, in_at, t);
  pin(A);
  named_sync<128>(1 + wg);
  if (leader) request_input(&map_in, in_tile, bar_in, tile - WORKERS);
  __syncwarp();
  bar_wait(bar_w1, 0);
  if (ORDER == 2) skip_turns(wg, 2 * wg);
  {
    float S[32];
    load_bias(S, 0, t);
    take_turn(wg);
    wg_fence();
    gemm1(S, A, unit, origin, 0);
    pass_turn(wg);
    wg_wait<0>();
    pin(S);
#pragma unroll
    for (int i = 0; i < 16; ++i) H[i] = pack2(gelu_of_double(S[2 * i]), gelu_of_double(S[2 * i + 1]));
  }
  bar_wait(bar_w2, 0);

#pragma unroll 1
  for (int round = 0;; ++round) {
#pragma unroll 1
    for (int j = 0; j < 5; ++j) {
      mlp_step(O, H, A, unit, origin, j + 1, j, wg, t);
      if (j == 0) {
        if (leader) {
          store_wait_read();
          bar_expect(bar_res, TILE_BYTES);
#pragma unroll
          for (int p = 0; p < 3; ++p) tma_load(out_tile + p * 4096, &map_res, bar_res, p * 32, max(tile, 0) * 64);
        }
        __syncwarp();
      }
    }
    if (round == ROUNDS - 1) break;

    // The next tile's first product goes with this tile's last one.
    bar_wait(bar_in, (round + 1) & 1);
    layer_norm(A, in_at, t);
    pin(A);
    mlp_step(O, H, A, unit, origin, 0, 5, wg, t);

    bar_wait(bar_res, round & 1);
    add_residual(O, out_at, t);
    named_sync<128>(1 + wg);
    if (leader) {
      store_output(&map_out, out_tile, tile);
      if (round + 2 < ROUNDS) request_input(&map_in, in_tile, bar_in, tile - 2 * WORKERS);
    }
    __syncwarp();
    tile -= WORKERS;
  }

  pin(H);
  pin(O);
  take_turn(wg);
  wg_fence();
  gemm2(O, H, origin, 5);
  pass_turn(wg);
  wg_wait<0>();
  pin(O);
  if (ORDER == 2) skip_turns(wg, 4 - 2 * wg);
  bar_wait(bar_res, (ROUNDS - 1) & 1);
  add_residual(O, out_at, t);
  named_sync<128>(1 + wg);
  if (leader) {
    store_output(&map_out, out_tile, tile);
    store_wait_read();
  }
  __syncwarp();
  if (wg == 0) take_turn(wg);  // takes up the last pass
}

// ---------------------------------------------------------------- host

static CUtensorMap make_map(const half* p, int cols, int rows, int box_cols, int box_rows) {
  CUtensorMap map;
  const cuuint64_t dims[2] = {(cuuint64_t)cols, (cuuint64_t)rows};
  const cuuint64_t strides[1] = {(cuuint64_t)cols * 2};
  const cuuint32_t box[2] = {(cuuint32_t)box_cols, (cuuint32_t)box_rows};
  const cuuint32_t steps[2] = {1, 1};
  const CUresult result = cuTensorMapEncodeTiled(
      &map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, const_cast<half*>(p), dims, strides, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, box_cols == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) fprintf(stderr, "cuTensorMapEncodeTiled failed: %d\n", (int)result);
  return map;
}

extern "C" void convnext_layer(const half* x, const half* conv_w, const half* conv_b, const half* gamma,
                               const half* beta, const half* w1, const half* b1, const half* w2, const half* b2,
                               const half* scale, half* planar, half* out, cudaStream_t stream) {
  cudaFuncSetAttribute(dwconv_toeplitz, cudaFuncAttributeMaxDynamicSharedMemorySize, CONV_SMEM);
  cudaFuncSetAttribute(ln_mlp_residual, cudaFuncAttributeMaxDynamicSharedMemorySize, MLP_SMEM);
  const Params params{gamma, beta, w1, b1, w2, b2, scale};
  dwconv_toeplitz<<<UNIT_STEP * GROUPS, CONV_THREADS, CONV_SMEM, stream>>>(x, conv_w, conv_b, planar, params);

  const CUtensorMap map_in = make_map(planar, 3136, 64 * 96, 64, 96);
  const CUtensorMap map_res = make_map(x, 96, 200704, 32, 64);
  const CUtensorMap map_out = make_map(out, 96, 200704, 32, 64);
  const CUtensorMap map_w1 = make_map(w1, 96, 384, 32, 192);
  const CUtensorMap map_w2 = make_map(w2, 384, 96, 64, 96);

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
