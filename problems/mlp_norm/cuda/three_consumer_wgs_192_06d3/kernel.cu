// Fused linear + ReLU + linear + LayerNorm. Three independent warpgroups share the tensor cores and take
// a block's eight 64-row tiles in passes of 3 + 3 + 2. For each hidden chunk of 64: 8 RS m64n64k16,
// bias + ReLU in registers, 4 RS m64n128k16. Weights stream in as swizzled 32 KB images through 7 slots;
// chunks 0 and 7 share slot 0 and swap places every pass, so that a pass reloads just one chunk.
// Permuted weights let x and the output move between global memory and registers 16 bytes at a time.
// arch: sm_90a
// tune: EARLY = 2, 3, 7
// tune: PREFETCH_AT = 2, 0, 4
// tune: STAGGER = 0, 250, 600
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cstdint>

constexpr int CHUNK = 32768;
constexpr int PAR_OFF = 7 * CHUNK;  // b1 (half), b2 (float), gamma (half), beta (half)
constexpr int PAR_BYTES = 2048;
constexpr int BAR_OFF = PAR_OFF + PAR_BYTES;
constexpr int COUNT_OFF = BAR_OFF + 64;
constexpr int SMEM = COUNT_OFF + 16;
constexpr int TILE_BYTES = 64 * 256;

__device__ __forceinline__ void bar_wait(uint32_t b, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred p;\n"
      "WAIT_LOOP:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@p bra WAIT_DONE;\n"
      "bra WAIT_LOOP;\n"
      "WAIT_DONE:\n}" ::"r"(b), "r"(parity) : "memory");
}
__device__ __forceinline__ void expect(uint32_t b, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(b), "r"(bytes) : "memory");
}
__device__ __forceinline__ void bulk(uint32_t dst, const char* src, int bytes, uint32_t b) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(dst), "l"(src), "r"(bytes), "r"(b) : "memory");
}
__device__ __forceinline__ void prefetch(const char* p, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(p), "r"(bytes) : "memory");
}
__device__ __forceinline__ void load_chunk(uint32_t base, const char* w, int slot, int chunk) {
  expect(base + BAR_OFF + slot * 8, CHUNK);
  bulk(base + slot * CHUNK, w + chunk * CHUNK, CHUNK, base + BAR_OFF + slot * 8);
}
// The last of the 12 warps to leave slot 0 refills it with the other chunk.
__device__ __forceinline__ void release_slot0(uint32_t base, const char* w, int pass) {
  if ((threadIdx.x & 31) == 0) {
    uint32_t old;
    asm volatile("atom.relaxed.cta.shared.add.u32 %0, [%1], 1;" : "=r"(old) : "r"(base + COUNT_OFF) : "memory");
    if (old == 12u * pass + 11u) load_chunk(base, w, 0, (pass & 1) ? 0 : 7);
  }
  __syncwarp();
}
__device__ __forceinline__ void load_x(uint32_t (&r)[8][4], const char* p) {
#pragma unroll
  for (int i = 0; i < 8; i++)  // i = 2 (column group) + (row g or g + 8)
    asm volatile("ld.global.nc.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[i][0]), "=r"(r[i][1]), "=r"(r[i][2]), "=r"(r[i][3])
                 : "l"(p + (i >> 1) * 64 + (i & 1) * 2048) : "memory");
}
__device__ __forceinline__ void lds4(uint32_t* r, uint32_t addr) {
  asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(addr) : "memory");
}
__device__ __forceinline__ uint32_t pack(float a, float b) {
  uint32_t r;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(b), "f"(a));
  return r;
}
__device__ __forceinline__ uint32_t add_relu(uint32_t a, uint32_t b) {
  uint32_t r;
  asm("fma.rn.relu.f16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(0x3C003C00u), "r"(b));
  return r;
}
__device__ __forceinline__ uint32_t fma2(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t r;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(c));
  return r;
}
__device__ __forceinline__ float quad_sum(float v) {
  v += __shfl_xor_sync(0xffffffffu, v, 1);
  return v + __shfl_xor_sync(0xffffffffu, v, 2);
}

#define ACC8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
constexpr uint64_t DESC_HI = (1ull << 62) | (64ull << 32);

__device__ __forceinline__ void mma64(float (&d)[32], const uint32_t (&a)[4], uint32_t b, int accumulate) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %37, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "
      "{%32,%33,%34,%35}, %36, p, 1, 1, 0;\n}"
      : ACC8(0), ACC8(8), ACC8(16), ACC8(24)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(DESC_HI | b), "r"(accumulate));
}
__device__ __forceinline__ void mma128(float (&d)[64], const uint32_t (&a)[4], uint32_t b, int accumulate) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %69, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"
      "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"
      "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, "
      "{%64,%65,%66,%67}, %68, p, 1, 1, 0;\n}"
      : ACC8(0), ACC8(8), ACC8(16), ACC8(24), ACC8(32), ACC8(40), ACC8(48), ACC8(56)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(DESC_HI | b), "r"(accumulate));
}
__device__ __forceinline__ void gemm1(float (&h)[32], const uint32_t (&xa)[8][4], uint32_t desc) {
#pragma unroll
  for (int k = 0; k < 8; k++) mma64(h, xa[k], desc + (k >> 2) * 512 + (k & 3) * 2, k != 0);
}
__device__ __forceinline__ void wg_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wg_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wg_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }
template <int N>
__device__ __forceinline__ void pin(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(d[i])::"memory");
}
template <int N>
__device__ __forceinline__ void pin(uint32_t (&a)[N][4]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+r"(a[i][0]), "+r"(a[i][1]), "+r"(a[i][2]), "+r"(a[i][3])::"memory");
}

__global__ void __launch_bounds__(384, 1)
mlp_kernel(const char* __restrict__ x, const char* __restrict__ w, char* __restrict__ out, float eps) {
  extern __shared__ __align__(1024) unsigned char smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const uint32_t full = base + BAR_OFF;
  const int tid = threadIdx.x, t = tid & 3;
  const int wg = __shfl_sync(0xffffffffu, tid >> 7, 0);
  uint32_t offset = (blockIdx.x * 8 + wg) * TILE_BYTES + (((tid >> 5) & 3) * 16 + ((tid & 31) >> 2)) * 256 + t * 16;

  uint32_t raw[8][4];
  if (STAGGER == 0 || wg == 0) load_x(raw, x + offset);
  if (tid == 352) {
#pragma unroll
    for (int i = 0; i < 7; i++) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(full + i * 8) : "memory");
    *reinterpret_cast<uint32_t*>(smem + COUNT_OFF) = 0;
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    expect(full, CHUNK + PAR_BYTES);
    bulk(base, w, CHUNK, full);
    bulk(base + PAR_OFF, w + 8 * CHUNK, PAR_BYTES, full);
    prefetch(w + blockIdx.x * 2048, 2048);
#pragma unroll
    for (int i = 1; i < EARLY; i++) load_chunk(base, w, i, i);
  }
  __syncthreads();
  if (STAGGER != 0 && wg != 0) {  // let the first warpgroup's rows arrive first
    const long long start = clock64();
    while (clock64() - start < STAGGER * wg) {}
    __syncwarp();
    load_x(raw, x + offset);
  }
  bar_wait(full, 0);

  const uint32_t desc = ((base & 0x3FFFF) >> 4) | (1u << 16);
  const uint32_t par = base + PAR_OFF + t * 32;
  const int passes = wg == 2 ? 2 : 3;
#pragma unroll 1
  for (int pass = 0; pass < passes; pass++) {
    const bool more = pass + 1 < passes;
    uint32_t xa[8][4], p[4][4];
    float h[32], y[64];
    pin(raw);
#pragma unroll
    for (int k = 0; k < 8; k++) {
      xa[k][0] = raw[k & 6][2 * (k & 1)];
      xa[k][1] = raw[(k & 6) + 1][2 * (k & 1)];
      xa[k][2] = raw[k & 6][2 * (k & 1) + 1];
      xa[k][3] = raw[(k & 6) + 1][2 * (k & 1) + 1];
    }
    pin(xa);
    wg_fence();
    gemm1(h, xa, desc);
    wg_commit();

#pragma unroll
    for (int j = 0; j < 8; j++) {
      const int chunk = j == 0 ? (pass & 1) * 7 : j == 7 ? 7 - (pass & 1) * 7 : j;
      uint32_t b[8];
      lds4(b, par + chunk * 128);
      wg_wait();
      pin(h);
      lds4(b + 4, par + chunk * 128 + 16);
#pragma unroll
      for (int i = 0; i < 16; i++) p[i >> 2][i & 3] = add_relu(pack(h[2 * i], h[2 * i + 1]), b[i >> 1]);
      pin(p);

      if (j == 0 && EARLY < 7) {
        if (pass == 0 && tid == 0) {
#pragma unroll
          for (int i = EARLY; i < 7; i++) load_chunk(base, w, i, i);
        }
        __syncwarp();
      }
      if (j == 1) release_slot0(base, w, pass);
      if (j == PREFETCH_AT) {
        if (more && (tid & 127) == 0) prefetch(x + offset + 3 * TILE_BYTES, TILE_BYTES);
        __syncwarp();
      }
      if (j < 6) {
        if (pass == 0) bar_wait(full + (j + 1) * 8, 0);
      } else if (j == 6) {
        bar_wait(full, (pass + 1) & 1);
      }

      wg_fence();
#pragma unroll
      for (int k = 0; k < 4; k++) mma128(y, p[k], desc + (j % 7) * (CHUNK >> 4) + 1024 + 2 * k, j + k != 0);
      if (j < 7) gemm1(h, xa, desc + ((j + 1) % 7) * (CHUNK >> 4));
      wg_commit();
    }
    wg_wait();
    pin(y);

    // The next tile's rows arrive during LayerNorm.
    if (more) {
      load_x(raw, x + offset + 3 * TILE_BYTES);
    } else {
#pragma unroll
      for (int i = 0; i < 32; i++) raw[i >> 2][i & 3] = 0;
      if (wg == 2) release_slot0(base, w, 2);  // it sits out the last pass
    }

    // y[16 i + 4 m + 2 r + e] is row g + 8 r, column 32 i + 8 t + 2 m + e.
    float s[4] = {0.f, 0.f, 0.f, 0.f};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      uint32_t b[8];
      lds4(b, par + 1024 + i * 128);
      lds4(b + 4, par + 1024 + i * 128 + 16);
#pragma unroll
      for (int k = 0; k < 16; k++) {
        y[16 * i + k] += __uint_as_float(b[2 * (k >> 2) + (k & 1)]);
        s[k & 3] += y[16 * i + k];
      }
    }
    const float mean0 = quad_sum(s[0] + s[1]) * (1.f / 128), mean1 = quad_sum(s[2] + s[3]) * (1.f / 128);
    float q[4] = {0.f, 0.f, 0.f, 0.f};
#pragma unroll
    for (int k = 0; k < 64; k++) {
      y[k] -= (k & 2) ? mean1 : mean0;
      q[k & 3] = fmaf(y[k], y[k], q[k & 3]);
    }
    const float rstd0 = rsqrtf(quad_sum(q[0] + q[1]) * (1.f / 128) + eps);
    const float rstd1 = rsqrtf(quad_sum(q[2] + q[3]) * (1.f / 128) + eps);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      uint32_t gamma[4], beta[4];
      lds4(gamma, base + PAR_OFF + 1536 + i * 64 + t * 16);
      lds4(beta, base + PAR_OFF + 1792 + i * 64 + t * 16);
#pragma unroll
      for (int r = 0; r < 2; r++) {
        const float rstd = r ? rstd1 : rstd0;
        uint32_t o[4];
#pragma unroll
        for (int m = 0; m < 4; m++) {
          const int k = 16 * i + 4 * m + 2 * r;
          o[m] = fma2(pack(y[k] * rstd, y[k + 1] * rstd), gamma[m], beta[m]);
        }
        *reinterpret_cast<uint4*>(out + offset + i * 64 + r * 2048) = make_uint4(o[0], o[1], o[2], o[3]);
      }
    }
    offset += 3 * TILE_BYTES;
  }
}

extern "C" void mlp_norm(const void* x, const void* w, void* out, float eps, cudaStream_t stream) {
  static bool ready = false;
  if (!ready) {
    cudaFuncSetAttribute(mlp_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM);
    ready = true;
  }
  mlp_kernel<<<128, 384, SMEM, stream>>>((const char*)x, (const char*)w, (char*)out, eps);
}
