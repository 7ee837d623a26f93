// Fused conv + ReLU + max-pool as a descriptor-only implicit GEMM on a space-to-depth FP16 ring.
// 132 blocks, each with two streams of 10-11 pooled rows (one producer and one consumer warpgroup a stream).
// A ring slot is 4 input rows as 6 planes [channel, row pair][64 X][column pair, row, column].
// One conv row is 27 wgmma m64n96k16 against resident weights. Core matrices are 7 pixels apart,
// so a warp sees 15 consecutive pixels and pools with two shuffles a value.
// arch: sm_90a
// tune: SLOTS = 8, 6, 5
// tune: BATCH = 3, 2
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cstdint>

constexpr int BLOCKS = 132;
constexpr int PLANE = 1024;
constexpr int SLOT = 6 * PLANE;
constexpr int W_STEP = 3072;
constexpr int W_BYTES = 27 * W_STEP;
constexpr int RING_OFF = W_BYTES;
constexpr int BAR_OFF = RING_OFF + 2 * SLOTS * SLOT;
constexpr int SMEM = BAR_OFF + (4 * SLOTS + 1) * 8;

__device__ __forceinline__ void bar_init(uint32_t b, int n) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(b), "r"(n) : "memory");
}
__device__ __forceinline__ void bar_arrive(uint32_t b) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(b) : "memory");
}
__device__ __forceinline__ void bar_wait(uint32_t b, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred p;\n"
      "WAIT_LOOP:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@p bra WAIT_DONE;\n"
      "bra WAIT_LOOP;\n"
      "WAIT_DONE:\n}" ::"r"(b), "r"(parity) : "memory");
}
__device__ __forceinline__ void proxy_fence() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
__device__ __forceinline__ uint32_t pack(float a, float b) {
  __half2 h = __floats2half2_rn(a, b);
  return *reinterpret_cast<uint32_t*>(&h);
}
// A predicated 16-byte load that gives zeros when off.
__device__ __forceinline__ float4 load4(const float* p, bool on) {
  float4 v = make_float4(0.f, 0.f, 0.f, 0.f);
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n"
      "@p ld.global.nc.L1::no_allocate.v4.f32 {%0,%1,%2,%3}, [%4];\n}"
      : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w)
      : "l"(p), "r"((int)on));
  return v;
}
__device__ __forceinline__ void store2(uint32_t addr, uint32_t a, uint32_t b) {
  asm volatile("st.shared.v2.b32 [%0], {%1,%2};" ::"r"(addr), "r"(a), "r"(b) : "memory");
}

#define ACC8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])

// a and b are the descriptors' low words; the 8-row strides are 112 and 128 bytes.
__device__ __forceinline__ void mma(float (&d)[48], uint32_t a, uint32_t b, int accumulate) {
  const uint64_t da = (7ull << 32) | a, db = (8ull << 32) | b;
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %50, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n96k16.f32.f16.f16 "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"
      "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47}, "
      "%48, %49, p, 1, 1, 0, 0;\n}"
      : ACC8(0), ACC8(8), ACC8(16), ACC8(24), ACC8(32), ACC8(40)
      : "l"(da), "l"(db), "r"(accumulate));
}

__global__ void __launch_bounds__(512, 1)
conv_pool_kernel(const float* __restrict__ x, const void* __restrict__ w, const float* __restrict__ bias,
                 float* __restrict__ y) {
  extern __shared__ __align__(1024) unsigned char smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const int tid = threadIdx.x, lane = tid & 31;
  const int wg = __shfl_sync(0xffffffffu, tid >> 7, 0);
  const int stream = wg & 1;
  const uint32_t ring = base + RING_OFF + stream * SLOTS * SLOT;
  const uint32_t full = base + BAR_OFF + stream * SLOTS * 16;
  const uint32_t empty = full + SLOTS * 8;
  const uint32_t wbar = base + BAR_OFF + 4 * SLOTS * 8;

  if (tid < 4 * SLOTS) bar_init(base + BAR_OFF + tid * 8, 4);
  if (tid == 32) {
    bar_init(wbar, 1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    proxy_fence();
  }
  // Zero the padding positions 0, 56, 57 and 58 of every plane.
  if (tid < 2 * SLOTS * 6 * 4) {
    const int pos = (tid & 3) ? 55 + (tid & 3) : 0;
    *reinterpret_cast<uint4*>(smem + RING_OFF + (tid >> 2) * PLANE + pos * 16) = make_uint4(0, 0, 0, 0);
  }
  proxy_fence();
  __syncthreads();
  if (tid == 32) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(wbar), "r"(W_BYTES) : "memory");
#pragma unroll 1
    for (int i = 0; i < 9; i++) {
      const int off = ((i + blockIdx.x) % 9) * (W_BYTES / 9);
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                   ::"r"(base + off), "l"((const char*)w + off), "r"(W_BYTES / 9), "r"(wbar) : "memory");
    }
  }
  __syncwarp();

  // This stream's pooled rows: len0 of image img from row p0, then len1 of the next image.
  const int first = blockIdx.x * 2700 / BLOCKS, last = (blockIdx.x + 1) * 2700 / BLOCKS;
  const int mid = (first + last + 1) >> 1;
  const int r0 = stream ? mid : first, r1 = stream ? last : mid;
  const int img = r0 / 27, p0 = r0 - img * 27;
  const int len0 = min(r1 - r0, 27 - p0), len1 = r1 - r0 - len0;

  if (wg >= 2) {
    // Producer: a thread takes 4 columns of one row pair, in all three channels.
    asm volatile("setmaxnreg.dec.sync.aligned.u32 104;");
    const int X = tid & 63, rp = (tid >> 6) & 1;
    const bool active = X < 56, flip = (X & 8) != 0;  // flip keeps the 8-byte stores free of conflicts
    const int n0 = 2 * len0 + 3, total = n0 + (len1 ? 2 * len1 + 3 : 0);
    const uint32_t dst0 = ring + rp * PLANE + X * 16 + (flip ? 16 : 8);
    const uint32_t dst1 = ring + rp * PLANE + X * 16 + (flip ? 8 : 16);
    int slot = 0;
    uint32_t phase = 1;
#pragma unroll 1
    for (int i0 = 0; i0 < total; i0 += BATCH) {
      float4 v[BATCH][6];
#pragma unroll
      for (int b = 0; b < BATCH; b++) {
        const int i = i0 + b;
        const int n = i < n0 ? img : img + 1;
        const int s = i < n0 ? 2 * p0 + i : i - n0;
        const int row = 4 * s - 2 + 2 * rp;
        const bool on = active && i < total && (unsigned)row < 224u;
        const float* p = x + ((n * 672 + row) * 224 + 4 * X);
#pragma unroll
        for (int c = 0; c < 3; c++) {
          v[b][2 * c] = load4(p + c * 50176, on);
          v[b][2 * c + 1] = load4(p + c * 50176 + 224, on);
        }
      }
#pragma unroll
      for (int b = 0; b < BATCH; b++) {
        if (i0 + b < total) {
          bar_wait(empty + slot * 8, phase);
          if (active) {
#pragma unroll
            for (int c = 0; c < 3; c++) {
              const float4 u0 = v[b][2 * c], u1 = v[b][2 * c + 1];
              const uint32_t l0 = pack(u0.x, u0.y), l1 = pack(u1.x, u1.y);
              const uint32_t h0 = pack(u0.z, u0.w), h1 = pack(u1.z, u1.w);
              const uint32_t off = slot * SLOT + c * 2 * PLANE;
              store2(dst0 + off, flip ? h0 : l0, flip ? h1 : l1);
              store2(dst1 + off, flip ? l0 : h0, flip ? l1 : h1);
            }
          }
          proxy_fence();
          __syncwarp();
          if (lane == 0) bar_arrive(full + slot * 8);
          if (++slot == SLOTS) { slot = 0; phase ^= 1; }
        }
      }
    }
  } else {
    // Consumer: rows g and g + 8 of a warp are pixels 14 warp + g and 14 warp + 7 + g.
    asm volatile("setmaxnreg.inc.sync.aligned.u32 152;");
    const int warp = (tid >> 5) & 3, g = lane >> 2, t = lane & 3;
    const bool odd = g & 1;
    const int col = 7 * warp + (g >> 1) + (odd ? 4 : 0);
    const bool writes = g < 7 && col < 27;
    const int src = (g == 6 ? 1 : (g + 2) & 7) * 4 + t;
    float bs[24], acc[48], carry[48];
#pragma unroll
    for (int i = 0; i < 24; i++) bs[i] = __ldg(bias + 8 * (i >> 1) + 2 * t + (i & 1));
    const float unscale = __ldg(bias + 96);
#pragma unroll
    for (int i = 0; i < 48; i++) { acc[i] = 0.f; carry[i] = 0.f; }
    const uint32_t descA = ((ring & 0x3FFFF) >> 4) | ((PLANE >> 4) << 16);
    const uint32_t descB = ((base & 0x3FFFF) >> 4) | ((1536 >> 4) << 16);

    bar_wait(wbar, 0);
    // The second consumer starts one row late, so that the epilogues do not coincide.
    if (stream == 1) asm volatile("bar.sync 1, 256;" ::: "memory");

    uint32_t idx = 0;  // the ring position of the current conv row's first slot
#pragma unroll 1
    for (int seg = 0; seg < 2; seg++) {
      const int len = seg ? len1 : len0;
      if (len == 0) break;
      float* out = y + (((img + seg) * 96 + 2 * t) * 729 + (seg ? 0 : p0) * 27 + col);
#pragma unroll 1
      for (int j = 0; j <= 2 * len; j++) {
        const uint32_t s0 = idx % SLOTS, s1 = (idx + 1) % SLOTS, s2 = (idx + 2) % SLOTS;
        bar_wait(full + s2 * 8, ((idx + 2) / SLOTS) & 1);  // slots fill in order
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 48; i++) asm volatile("" : "+f"(acc[i])::"memory");
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int dy = 0; dy < 3; dy++) {
          const uint32_t a = descA + (dy == 0 ? s0 : dy == 1 ? s1 : s2) * (SLOT >> 4);
#pragma unroll
          for (int k = 0; k < 9; k++) {  // k = 3 dx + channel
            const int step = dy * 9 + k;
            mma(acc, a + k / 3 + (k % 3) * (2 * PLANE >> 4), descB + step * (W_STEP >> 4), step != 0);
          }
        }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
        for (int i = 0; i < 48; i++) asm volatile("" : "+f"(acc[i])::"memory");
        if (stream == 0 && idx == 0) asm volatile("bar.arrive 1, 256;" ::: "memory");
        if (lane == 0) {
          bar_arrive(empty + s0 * 8);
          if (j == 2 * len) {
            bar_arrive(empty + s1 * 8);
            bar_arrive(empty + s2 * 8);
          }
        }
        __syncwarp();
        idx++;

        if (j & 1) {
#pragma unroll
          for (int i = 0; i < 48; i++) carry[i] = fmaxf(carry[i], acc[i]);
        } else {
          if (j > 0) {
#pragma unroll
            for (int i = 0; i < 24; i++) {
              const int r = 4 * (i >> 1) + (i & 1);
              const float lo = fmaxf(carry[r], acc[r]), hi = fmaxf(carry[r + 2], acc[r + 2]);
              const float own = odd ? hi : lo, other = odd ? lo : hi;
              const float n1 = __shfl_down_sync(0xffffffffu, other, 4);
              const float n2 = __shfl_sync(0xffffffffu, own, src);
              carry[r] = fmaxf(fmaf(fmaxf(own, fmaxf(n1, n2)), unscale, bs[i]), 0.f);
            }
            if (writes) {
#pragma unroll
              for (int i = 0; i < 24; i++) out[(8 * (i >> 1) + (i & 1)) * 729] = carry[4 * (i >> 1) + (i & 1)];
            }
            out += 27;
          }
#pragma unroll
          for (int i = 0; i < 48; i++) carry[i] = acc[i];
        }
      }
      idx += 2;
    }
  }
}

extern "C" void conv_pool(const float* x, const void* w, const float* bias, float* y, cudaStream_t stream) {
  static bool ready = false;
  if (!ready) {
    cudaFuncSetAttribute(conv_pool_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM);
    ready = true;
  }
  conv_pool_kernel<<<BLOCKS, 512, SMEM, stream>>>(x, w, bias, y);
}
