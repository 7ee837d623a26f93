// Fused conv 11x11/4 + ReLU + max-pool with cp.async, ldmatrix and mma.sync m16n8k16.
// Six warps a block each keep 16 channels of FP16 weights in registers (25 k16 steps) and compute
// one conv row (16 x 56) at a time from a ring of four space-to-depth FP16 rows.
// Column n of n-tile j is pixel 7 n + j: a B fragment serves three horizontal taps,
// and a thread ends up with 14 adjacent pixels, which it pools in registers.
// arch: sm_80
// tune: DEPTH = 1, 2
// tune: PREFETCH = 1, 0
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cstdint>

constexpr int THREADS = 192, POOLED_ROWS = 2700, IMG = 224 * 224;
// A slot holds input rows 4Y-2 .. 4Y+1 (r0..r3) as planes of 57 units of 8 halves.
// Planes 0-2: r0, r1 of a channel. 3: r2 of channels 0, 1. 4: r3 of channels 0, 1. 5: r2, r3 of channel 2.
// Plane 6: r2 of channel 2 alone, unit X being input columns 4X-4 .. 4X+3.
constexpr uint32_t PLANE = 57 * 16, SLOT = 7 * PLANE;
constexpr uint32_t RAW_PART = 168 * 16, RAW_BYTES = 4 * RAW_PART;
constexpr uint32_t OFF_RAW = 4 * SLOT, OFF_OUT = OFF_RAW + DEPTH * RAW_BYTES;
constexpr int SMEM_BYTES = OFF_OUT + 6 * 16 * 28 * 4;

#define DEV __device__ __forceinline__

// Volatile, so that addresses are recomputed and do not hold registers during the products.
DEV uint32_t thread_id() {
  uint32_t t;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(t));
  return t;
}
DEV uint32_t pack(float lo, float hi) {
  uint32_t r;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
  return r;
}
DEV void store8(uint32_t addr, uint32_t a, uint32_t b) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(addr), "r"(a), "r"(b) : "memory");
}
DEV float4 load16(uint32_t addr) {
  float4 v;
  asm volatile("ld.shared.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "r"(addr) : "memory");
  return v;
}
DEV void ldsm4(uint32_t (&b)[4], uint32_t addr) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(addr) : "memory");
}
DEV void ldsm2(uint32_t (&b)[4], uint32_t addr) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
               : "=r"(b[0]), "=r"(b[1]) : "r"(addr) : "memory");
}
DEV void mma(float (&d)[4], const uint4& a, uint32_t b0, uint32_t b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}
DEV void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Fetches space-to-depth row G = 57 image + Y. A thread takes four columns of planes q and 3 + q.
template <bool L2_ONLY>
DEV void fetch_row(const float* x, uint32_t base, uint32_t G, uint32_t tid) {
  const int j = tid & 63, q = tid >> 6;
  if (j >= 56) return;
  const int img = G / 57, Y = G - img * 57;
  const int origin = img * 3 * IMG + (4 * Y - 2) * 224 + 4 * j;
  const bool upper = Y > 0, lower = Y < 56;
  int offset[4];
  offset[0] = upper ? origin + q * IMG : 0;
  offset[1] = offset[0] + 224;
  offset[2] = lower ? origin + (q == 2 ? 2 * IMG + 448 : (2 + q) * 224) : 0;
  offset[3] = offset[2] + (q == 2 ? 224 : IMG);
  const uint32_t dst = base + OFF_RAW + (G % DEPTH) * RAW_BYTES + (q * 56 + j) * 16;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    if (L2_ONLY) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(x + offset[i]));
    } else {
      const int bytes = (i < 2 ? upper : lower) ? 16 : 0;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                   ::"r"(dst + i * RAW_PART), "l"(x + offset[i]), "r"(bytes) : "memory");
    }
  }
}

// A thread converts exactly what it copied, so the raw stage needs no barrier.
DEV void convert_row(uint32_t base, uint32_t G, uint32_t tid) {
  const int j = tid & 63, q = tid >> 6;
  if (j >= 56) return;
  const uint32_t src = base + OFF_RAW + (G % DEPTH) * RAW_BYTES + (q * 56 + j) * 16;
  const uint32_t dst = base + (G & 3) * SLOT + q * PLANE + 16 * j + 8;
  const float4 a = load16(src), b = load16(src + RAW_PART);
  const float4 c = load16(src + 2 * RAW_PART), d = load16(src + 3 * RAW_PART);
  store8(dst, pack(a.x, a.y), pack(b.x, b.y));
  store8(dst + 8, pack(a.z, a.w), pack(b.z, b.w));
  const uint32_t lo = pack(c.x, c.y), hi = pack(c.z, c.w);
  store8(dst + 3 * PLANE, lo, pack(d.x, d.y));
  store8(dst + 3 * PLANE + 8, hi, pack(d.z, d.w));
  if (q == 2) {
    store8(dst + 4 * PLANE, lo, hi);
    store8(dst + 4 * PLANE + 8, lo, hi);
  }
}

// The conv row that reads space-to-depth rows G-2 .. G.
DEV void conv_row(float (&acc)[7][4], const uint4 (&w)[25], uint32_t base, uint32_t G, uint32_t lane) {
#pragma unroll
  for (int j = 0; j < 7; j++) acc[j][0] = acc[j][1] = acc[j][2] = acc[j][3] = 0.f;
  const uint32_t khalf = (lane >> 3) & 1;
  const uint32_t mine = base + (lane & 7) * 112 + (lane >> 4) * 16 + khalf * PLANE;
#pragma unroll
  for (int group = 0; group < 8; group++) {
    const uint32_t addr = mine + ((G + 2 + group / 3) & 3) * SLOT + (group % 3) * 2 * PLANE;
#pragma unroll
    for (int f = 0; f < 9; f += 2) {
      uint32_t b[4] = {0, 0, 0, 0};
      if (f < 8) ldsm4(b, addr + 16 * f);
      else ldsm2(b, addr + 16 * f);
#pragma unroll
      for (int e = 0; e < 2; e++) {
#pragma unroll
        for (int dx = 0; dx < 3; dx++) {
          const int j = f + e - dx;
          if (j >= 0 && j < 7) mma(acc[j], w[3 * group + dx], b[2 * e], b[2 * e + 1]);
        }
      }
    }
  }
  // The last filter row of channel 2: units X and X + 2 of plane 6.
  const uint32_t addr = mine - khalf * (PLANE - 32) + (G & 3) * SLOT + 6 * PLANE;
#pragma unroll
  for (int j = 0; j < 6; j += 2) {
    uint32_t b[4];
    ldsm4(b, addr + 16 * j);
    mma(acc[j], w[24], b[0], b[1]);
    mma(acc[j + 1], w[24], b[2], b[3]);
  }
  uint32_t b[4];
  ldsm2(b, addr + 16 * 6);
  mma(acc[6], w[24], b[0], b[1]);
}

// Horizontal 3-maximum: pooled columns 7 t .. 7 t + 6 of channel half h.
DEV void pool_row(float (&m)[7], const float (&acc)[7][4], int h) {
  float p[15];
#pragma unroll
  for (int i = 0; i < 7; i++) {
    p[i] = acc[i][2 * h];
    p[i + 7] = acc[i][2 * h + 1];
  }
  p[14] = __shfl_down_sync(0xffffffffu, p[0], 1);
#pragma unroll
  for (int i = 0; i < 7; i++) m[i] = fmaxf(fmaxf(p[2 * i], p[2 * i + 1]), p[2 * i + 2]);
}

__global__ void __launch_bounds__(THREADS, 2)
conv_pool_kernel(const float* __restrict__ x, const uint4* __restrict__ weights, const float2* __restrict__ affine,
                 float* __restrict__ y, int share, int extra) {
  extern __shared__ __align__(128) uint8_t smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);

  // This block owns pooled rows r0 .. r1, which need space-to-depth rows first .. last.
  const int block = blockIdx.x;
  const uint32_t r0 = block * share + min(block, extra), r1 = r0 + share - (block < extra ? 0 : 1);
  const uint32_t first = 2 * r0 + 3 * (r0 / 27), last = 2 * r1 + 3 * (r1 / 27) + 4;

  uint4 w[25];
  {
    const uint32_t tid = threadIdx.x;
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      fetch_row<false>(x, base, first + i, tid);
      copy_commit();
    }
    if (PREFETCH) {
#pragma unroll
      for (int i = DEPTH; i < 3; i++) fetch_row<true>(x, base, first + i, tid);
    }
#pragma unroll
    for (int k = 0; k < 25; k++) w[k] = __ldg(weights + ((tid >> 5) * 25 + k) * 32 + (tid & 31));
    if (tid < 28) {  // the left and right padding of every plane
      store8(base + tid * PLANE, 0, 0);
      store8(base + tid * PLANE + PLANE - 8, 0, 0);
    }
  }

  float carry[2][7];
#pragma unroll
  for (int i = 0; i < 7; i++) carry[0][i] = carry[1][i] = 0.f;

#pragma unroll 1
  for (uint32_t G = first; G <= last; G++) {
    asm volatile("cp.async.wait_group %0;" ::"n"(DEPTH - 1) : "memory");
    const uint32_t loader = thread_id();
    convert_row(base, G, loader);  // slower warps may still read the other three slots
    if (G + DEPTH <= last) fetch_row<false>(x, base, G + DEPTH, loader);
    copy_commit();
    __syncthreads();

    const uint32_t img = G / 57, Y = G - img * 57;
    if (Y < 2 || G < first + 2) continue;

    float acc[7][4], m[2][7];
    conv_row(acc, w, base, G, loader & 31);
    pool_row(m[0], acc, 0);
    pool_row(m[1], acc, 1);

    if (Y & 1) {  // the middle row of a window
#pragma unroll
      for (int i = 0; i < 7; i++) {
        carry[0][i] = fmaxf(carry[0][i], m[0][i]);
        carry[1][i] = fmaxf(carry[1][i], m[1][i]);
      }
    } else {
      const bool closes = Y > 2 && G > first + 2;
      const uint32_t tid = thread_id(), lane = tid & 31, warp = tid >> 5;
      float* stage = reinterpret_cast<float*>(smem + OFF_OUT) + warp * (16 * 28);
      if (closes) {
#pragma unroll
        for (int h = 0; h < 2; h++) {
          const float2 af = __ldg(affine + 16 * warp + 8 * h + (lane >> 2));  // scale, bias
#pragma unroll
          for (int i = 0; i < 7; i++)
            stage[h * 8 * 28 + 7 * lane + i] = fmaxf(fmaf(fmaxf(carry[h][i], m[h][i]), af.x, af.y), 0.f);
        }
      }
#pragma unroll
      for (int i = 0; i < 7; i++) {
        carry[0][i] = m[0][i];
        carry[1][i] = m[1][i];
      }
      __syncwarp();
      if (closes && lane < 27) {
        float r[16];
#pragma unroll
        for (int c = 0; c < 16; c++) r[c] = stage[c * 28 + lane];
        float* dst = y + ((img * 96 + 16 * warp) * 729 + (Y / 2 - 2) * 27 + lane);
#pragma unroll
        for (int c = 0; c < 16; c++) dst[c * 729] = r[c];
      }
    }
  }
}

extern "C" void conv_pool(const float* x, const void* weights, const void* affine, float* y, cudaStream_t stream) {
  static int grid = 0;
  if (grid == 0) {
    int device = 0, sms = 1, resident = 1;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
    cudaFuncSetAttribute(conv_pool_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, conv_pool_kernel, THREADS, SMEM_BYTES);
    grid = sms * (resident > 0 ? resident : 1);
    if (grid > POOLED_ROWS) grid = POOLED_ROWS;
  }
  conv_pool_kernel<<<grid, THREADS, SMEM_BYTES, stream>>>(x, (const uint4*)weights, (const float2*)affine, y,
                                                          POOLED_ROWS / grid, POOLED_ROWS % grid);
}
