// Fused 11x11/4 convolution + ReLU + 3x3/2 max-pool in one persistent kernel.
// A block runs two strips of pooled rows, each with a producer and a consumer warpgroup.
// Producers convert input rows to FP16 lines (240 halves) in a ring of 8 slots of 12 lines.
// One conv row is 25 wgmma m64n96k16: A = pixels from registers, B = resident weights (K = 400).
// The vertical max is carried in registers; the horizontal one takes a shuffle.
// arch: sm_90a
// tune: STAGE = 1, 0
// tune: PF = 1, 0, 3
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cstdint>

constexpr int BLOCKS = 132, POOLED_ROWS = 2700;
constexpr int LINE = 480, SLOT = 12 * LINE, SLOTS = 8;
constexpr int W_BYTES = 25 * 3072;
constexpr int TILE_BYTES = 96 * 28 * 4;
constexpr int OFF_RING = W_BYTES;
constexpr int OFF_TILE = OFF_RING + 2 * SLOTS * SLOT;
constexpr int OFF_BIAS = OFF_TILE + 2 * TILE_BYTES;
constexpr int OFF_BAR = OFF_BIAS + 512;
constexpr int SMEM = OFF_BAR + 512;
constexpr int PLANE = 224 * 224;

#define DEV __device__ __forceinline__

DEV void bar_init(uint32_t bar, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}
DEV void bar_arrive(uint32_t bar) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(bar) : "memory");
}
DEV void bar_wait(uint32_t bar, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred p;\n"
      "WAIT_LOOP:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@p bra WAIT_DONE;\n"
      "bra WAIT_LOOP;\n"
      "WAIT_DONE:\n}" ::"r"(bar), "r"(parity) : "memory");
}
DEV void bulk_load(uint32_t dst, const void* src, int bytes, uint32_t bar) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(dst), "l"(src), "r"(bytes), "r"(bar) : "memory");
}
DEV float2 load_or_zero(const float* p, int ok) {
  float2 v;
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %3, 0;\n"
      "mov.f32 %0, 0f00000000;\nmov.f32 %1, 0f00000000;\n"
      "@p ld.global.nc.L1::no_allocate.v2.f32 {%0, %1}, [%2];\n}"
      : "=&f"(v.x), "=&f"(v.y) : "l"(p), "r"(ok));
  return v;
}
DEV uint4 lds128(uint32_t a) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(a) : "memory");
  return v;
}
DEV uint2 lds64(uint32_t a) {
  uint2 v;
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(a) : "memory");
  return v;
}

#define ACC8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])

// B is K-major without swizzle: leading offset 128 bytes, stride offset 256 bytes.
DEV void wgmma(float (&d)[48], const uint32_t* a, uint32_t desc_lo, int accumulate) {
  asm volatile(
      "{\n.reg .pred p;\n.reg .b64 desc;\nsetp.ne.b32 p, %54, 0;\nmov.b64 desc, {%52, %53};\n"
      "wgmma.mma_async.sync.aligned.m64n96k16.f32.f16.f16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47}, "
      "{%48, %49, %50, %51}, desc, p, 1, 1, 0;\n}"
      : ACC8(0), ACC8(8), ACC8(16), ACC8(24), ACC8(32), ACC8(40)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(desc_lo), "r"(16), "r"(accumulate));
}
template <int N>
DEV void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(N) : "memory");
}
template <int FIRST, int COUNT>
DEV void issue(float (&d)[48], uint32_t (&a)[4 * COUNT], uint32_t desc_lo) {
#pragma unroll
  for (int i = 0; i < 4 * COUNT; i++) asm volatile("" : "+r"(a[i])::"memory");
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int i = 0; i < COUNT; i++) wgmma(d, a + 4 * i, desc_lo + (FIRST + i) * 192, FIRST + i > 0);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
// 16 halves of one line give the fragments of three k-steps for two adjacent pixels.
DEV void fragments(uint32_t* a, uint32_t addr) {
  const uint4 u = lds128(addr), v = lds128(addr + 16);
  a[0] = u.x; a[1] = u.z; a[2] = u.y;  a[3] = u.w;
  a[4] = u.z; a[5] = v.x; a[6] = u.w;  a[7] = v.y;
  a[8] = v.x; a[9] = v.z; a[10] = v.y; a[11] = v.w;
}

__global__ void __launch_bounds__(512, 1)
conv_pool_kernel(const float* __restrict__ x, const half* __restrict__ weights,
                 const float* __restrict__ bias, float* __restrict__ y) {
  extern __shared__ __align__(1024) unsigned char smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const int wg = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 7), 0);
  const int tid = threadIdx.x & 127, lane = tid & 31, strip = wg & 1;
  const uint32_t wbar = base + OFF_BAR + 256;

  if (threadIdx.x < 32) {
    bar_init(base + OFF_BAR + 8 * threadIdx.x, 4);
    if (threadIdx.x == 0) bar_init(wbar, 1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    asm volatile("fence.proxy.async;" ::: "memory");
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(wbar), "r"(W_BYTES + 512) : "memory");
#pragma unroll
    for (int i = 0; i < 5; i++) bulk_load(base + i * 15360, weights + i * 7680, 15360, wbar);
    bulk_load(base + OFF_BIAS, bias, 512, wbar);
  }

  // A strip covers at most two images: count0 pooled rows of the first, count1 of the second.
  const int lo = blockIdx.x * POOLED_ROWS / BLOCKS, hi = (blockIdx.x + 1) * POOLED_ROWS / BLOCKS;
  const int mid = (lo + hi + 1) >> 1;
  const int first = strip ? mid : lo, length = strip ? hi - mid : mid - lo;
  const int image = first / 27, row0 = first - image * 27;
  const int count0 = min(length, 27 - row0), count1 = length - count0;
  const uint32_t ring = base + OFF_RING + strip * (SLOTS * SLOT);
  const uint32_t full = base + OFF_BAR + strip * 128, empty = full + 64;

  if (wg >= 2) {
    // Producer: a thread owns one pair of columns; threads 112..119 write the zero padding.
    asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
    const int slots0 = 2 * count0 + 3;
    const int total = slots0 + (count1 ? 2 * count1 + 3 : 0);
    const uint32_t dst = ring + (tid < 119 ? 4 * tid + 4 : 0);

    auto load = [&](float2 (&v)[12], int i) {
      const bool second = i >= slots0;
      const int s = second ? i - slots0 : 2 * row0 + i;
      const int n = image + (second ? 1 : 0);
      const float* p = x + (n * (3 * PLANE) + (4 * s - 2) * 224 + 2 * tid);
      const bool live = tid < 112 && i < total;
      const int top = live && s > 0, bottom = live && s < 56;
#pragma unroll
      for (int l = 0; l < 12; l++)
        v[l] = load_or_zero(p + (l % 3) * PLANE + (l / 3) * 224, l < 6 ? top : bottom);
    };
    auto prefetch = [&](int i) {
      if (PF > 0 && tid < 84 && i < total) {
        const bool second = i >= slots0;
        const int s = second ? i - slots0 : 2 * row0 + i;
        const int n = image + (second ? 1 : 0);
        const int c = tid / 28, offset = (4 * s - 2) * 224 + (tid - 28 * c) * 32;
        if (offset >= 0 && offset < PLANE)
          asm volatile("prefetch.global.L2 [%0];" ::"l"(x + ((n * 3 + c) * PLANE + offset)));
      }
    };
    auto store = [&](float2 (&v)[12], int i) {
      const int slot = i & 7;
      if (i >= SLOTS) bar_wait(empty + 8 * slot, ((i >> 3) & 1) ^ 1);
      if (tid < 120) {
#pragma unroll
        for (int l = 0; l < 12; l++) {
          uint32_t h;
          asm volatile("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(h) : "f"(v[l].y), "f"(v[l].x));
          asm volatile("st.shared.u32 [%0], %1;" ::"r"(dst + slot * SLOT + l * LINE), "r"(h) : "memory");
        }
      }
      __syncwarp();
      if (lane == 0) bar_arrive(full + 8 * slot);
    };

    float2 va[12], vb[12];
    load(va, 0);
    load(vb, 1);
#pragma unroll
    for (int i = 0; i < PF; i++) prefetch(2 + i);
#pragma unroll 1
    for (int i = 0; i < total; i += 2) {
      store(va, i);
      load(va, i + 2);
      prefetch(i + 2 + PF);
      if (i + 1 >= total) break;
      store(vb, i + 1);
      load(vb, i + 3);
      prefetch(i + 3 + PF);
    }
  } else {
    // Consumer: MMA rows g and g + 8 of warp w are pixels 14w + 2g and 14w + 2g + 1.
    asm volatile("setmaxnreg.inc.sync.aligned.u32 184;");
    const int w = tid >> 5, g = lane >> 2, t = lane & 3;
    const uint32_t src = ring + 112 * w + 16 * g + t * LINE;
    const int last_line = (8 - t) * LINE + 8 * min(t, 2);
    const uint32_t desc = ((base & 0x3FFFF) >> 4) | (8u << 16);
    const float* sbias = reinterpret_cast<const float*>(smem + OFF_BIAS);
#if STAGE
    float* tile = reinterpret_cast<float*>(smem + OFF_TILE + strip * TILE_BYTES);
    const int out_lane = 24 * w * 729 + lane;
#else
    const int out_lane = 2 * t * 729 + 7 * w + g;
#endif
    float acc[48], carry[48];
#pragma unroll
    for (int i = 0; i < 48; i++) acc[i] = carry[i] = 0.f;

    bar_wait(wbar, 0);
    const float scale = sbias[96];
    // The second strip starts later, so that the epilogues do not coincide.
    if (strip == 1) asm volatile("bar.sync 3, 256;" ::: "memory");

    int k = 0;  // ring position of the current row's first slot
#pragma unroll 1
    for (int segment = 0; segment < 2; segment++) {
      const int count = segment ? count1 : count0;
      if (count == 0) break;
      int out = (image + segment) * (96 * 729) + (segment ? 0 : row0 * 27) + out_lane;
      bar_wait(full + 8 * (k & 7), (k >> 3) & 1);
      bar_wait(full + 8 * ((k + 1) & 7), ((k + 1) >> 3) & 1);
#pragma unroll 1
      for (int r = 0; r <= 2 * count; r++, k++) {
        bar_wait(full + 8 * ((k + 2) & 7), ((k + 2) >> 3) & 1);
        const uint32_t s0 = src + (k & 7) * SLOT;
        const uint32_t s1 = src + ((k + 1) & 7) * SLOT;
        const uint32_t s2 = src + ((k + 2) & 7) * SLOT;
        uint32_t a0[24], a1[24], a2[24], a3[28];

        fragments(a0, s0);
        fragments(a0 + 12, s0 + 4 * LINE);
#pragma unroll
        for (int i = 0; i < 48; i++) asm volatile("" : "+f"(acc[i])::"memory");
        issue<0, 6>(acc, a0, desc);

        fragments(a1, s0 + 8 * LINE);
        fragments(a1 + 12, s1);
        issue<6, 6>(acc, a1, desc);
        wgmma_wait<1>();

        fragments(a2, s1 + 4 * LINE);
        fragments(a2 + 12, s1 + 8 * LINE);
        issue<12, 6>(acc, a2, desc);
        wgmma_wait<1>();

        fragments(a3, s2);
        fragments(a3 + 12, s2 + 4 * LINE);
        const uint2 u = lds64(s2 + last_line), v = lds64(s2 + last_line + 8);
        a3[24] = u.x; a3[25] = v.x; a3[26] = u.y; a3[27] = v.y;
        issue<18, 7>(acc, a3, desc);
        wgmma_wait<0>();
#pragma unroll
        for (int i = 0; i < 48; i++) asm volatile("" : "+f"(acc[i])::"memory");

        if (strip == 0 && k == 0) asm volatile("bar.arrive 3, 256;" ::: "memory");
        __syncwarp();
        if (lane == 0) bar_arrive(empty + 8 * (k & 7));

        if (r & 1) {
#pragma unroll
          for (int i = 0; i < 48; i++) carry[i] = fmaxf(carry[i], acc[i]);
        } else {
          if (r > 0) {
            float m[24];
#pragma unroll
            for (int i = 0; i < 24; i++) {
              const int j = 4 * (i >> 1) + (i & 1);
              const float left = fmaxf(carry[j], acc[j]);
              const float middle = fmaxf(carry[j + 2], acc[j + 2]);
              const float right = __shfl_down_sync(0xffffffffu, left, 4);
              m[i] = fmaxf(fmaxf(left, middle), right);
            }
#pragma unroll
            for (int i = 0; i < 12; i++) {
              const float2 b = *reinterpret_cast<const float2*>(sbias + 8 * i + 2 * t);
              m[2 * i] = fmaxf(fmaf(m[2 * i], scale, b.x), 0.f);
              m[2 * i + 1] = fmaxf(fmaf(m[2 * i + 1], scale, b.y), 0.f);
            }
            float* dst = y + out;
#if STAGE
            asm volatile("bar.sync %0, 128;" ::"r"(1 + strip) : "memory");
            if (g < 7) {
              float* p = tile + 2 * t * 28 + 7 * w + g;
#pragma unroll
              for (int i = 0; i < 24; i++) p[(8 * (i >> 1) + (i & 1)) * 28] = m[i];
            }
            asm volatile("bar.sync %0, 128;" ::"r"(1 + strip) : "memory");
            if (lane < 27) {
              const float* p = tile + 24 * w * 28 + lane;
#pragma unroll
              for (int i = 0; i < 24; i++) m[i] = p[i * 28];
#pragma unroll
              for (int i = 0; i < 24; i++) dst[i * 729] = m[i];
            }
#else
            if (g < 7 && 7 * w + g < 27) {
#pragma unroll
              for (int i = 0; i < 24; i++) dst[(8 * (i >> 1) + (i & 1)) * 729] = m[i];
            }
#endif
            out += 27;
          }
#pragma unroll
          for (int i = 0; i < 48; i++) carry[i] = acc[i];
        }
        __syncwarp();
      }
      // The segment's last two slots are not used again.
      if (lane == 0) {
        bar_arrive(empty + 8 * (k & 7));
        bar_arrive(empty + 8 * ((k + 1) & 7));
      }
      __syncwarp();
      k += 2;
    }
  }
}

extern "C" void conv_pool(const float* x, const half* weights, const float* bias, float* y, cudaStream_t stream) {
  static bool ready = false;
  if (!ready) {
    cudaFuncSetAttribute(conv_pool_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM);
    ready = true;
  }
  conv_pool_kernel<<<BLOCKS, 512, SMEM, stream>>>(x, weights, bias, y);
}
