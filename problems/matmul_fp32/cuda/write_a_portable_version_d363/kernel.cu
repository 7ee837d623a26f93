// Portable FP32 product from three FP16 products: x y ~ lx hy + hx ly + hx hy.
// A prepass scales rows of A and columns of B by powers of two and splits them in high and low halves,
// laid out as [128 k-blocks][512 groups of 8 rows][high, low][4 chunks][8 rows][16 B], ready for ldmatrix.
// GEMM: 128x256x32 tiles, eight 64x64 warps, two cp.async stages of 48 KB, mma.sync.
// Tensor cores truncate their sums, so each k-block is summed from zero, small terms first,
// and then added to the accumulator with a rounded FP32 addition.
// arch: sm_80
// tune: SPREAD = 1, 0
// tune: L2_FETCH = 128, 256
// tune: GROUP_M = 16, 8
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cstdint>

#define DEV __device__ __forceinline__

constexpr int DIM = 4096, K_BLOCKS = DIM / 32;
constexpr size_t PLANE = (size_t)DIM * 128;  // bytes of one k-block

// ---------------------------------------------------------------- prepass

// Neighbouring blocks use the rest of the line.
DEV float load_strip(const float* p) {
  float v;
#if L2_FETCH == 128
  asm volatile("ld.global.nc.L2::128B.f32 %0, [%1];" : "=f"(v) : "l"(p));
#else
  asm volatile("ld.global.nc.L2::256B.f32 %0, [%1];" : "=f"(v) : "l"(p));
#endif
  return v;
}

// A block holds 8 columns of B (blocks 0..511) or 8 rows of A (512..1023) in registers.
// Chunk c of a k-block has k = 4c..4c+3 and 16+4c..16+4c+3, for both operands.
__global__ void __launch_bounds__(512, 1)
split_kernel(const float* __restrict__ a, const float* __restrict__ b, uint8_t* __restrict__ pa,
             uint8_t* __restrict__ pb, float* __restrict__ scales) {
  __shared__ float warp_max[16][8];
  const int tid = threadIdx.x, lane = tid & 31, warp = tid >> 5;
  const int r = lane & 7, k0 = warp * 256 + 4 * (lane >> 3);
  const bool is_b = blockIdx.x < 512;
  const int group = is_b ? blockIdx.x : 1023 - blockIdx.x;

  float v[64];
  if (is_b) {
    const float* src = b + (size_t)k0 * DIM + group * 8 + r;
#pragma unroll
    for (int i = 0; i < 64; i++) v[i] = load_strip(src + (16 * (i >> 2) + (i & 3)) * DIM);
  } else {
    const float* src = a + (size_t)(group * 8 + r) * DIM + k0;
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const float4 f = __ldcs(reinterpret_cast<const float4*>(src + 16 * i));
      v[4 * i] = f.x;
      v[4 * i + 1] = f.y;
      v[4 * i + 2] = f.z;
      v[4 * i + 3] = f.w;
    }
  }

  float m = 0.f;
#pragma unroll
  for (int i = 0; i < 64; i++) m = fmaxf(m, fabsf(v[i]));
  m = fmaxf(m, __shfl_xor_sync(0xffffffffu, m, 8));
  m = fmaxf(m, __shfl_xor_sync(0xffffffffu, m, 16));
  if (lane < 8) warp_max[warp][lane] = m;
  __syncthreads();
#pragma unroll
  for (int w = 0; w < 16; w++) m = fmaxf(m, warp_max[w][r]);

  // Bring the maximum into [2^14, 2^15).
  const int e = min(max(__float_as_int(m) >> 23, 15), 254);
  const float scale = __int_as_float((268 - e) << 23);
  if (tid < 8) scales[(is_b ? DIM : 0) + group * 8 + tid] = __int_as_float((e - 14) << 23);

  uint8_t* dst = (is_b ? pb : pa) + warp * 8 * PLANE + group * 1024 + lane * 16;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    uint32_t hi[4], lo[4];
#pragma unroll
    for (int j = 0; j < 4; j++) {
      const float x0 = v[8 * i + 2 * j] * scale, x1 = v[8 * i + 2 * j + 1] * scale;
      const half2 h = __floats2half2_rn(x0, x1);
      const float2 f = __half22float2(h);
      const half2 l = __floats2half2_rn(x0 - f.x, x1 - f.y);
      hi[j] = *reinterpret_cast<const uint32_t*>(&h);
      lo[j] = *reinterpret_cast<const uint32_t*>(&l);
    }
    *reinterpret_cast<uint4*>(dst + i * PLANE) = make_uint4(hi[0], hi[1], hi[2], hi[3]);
    *reinterpret_cast<uint4*>(dst + i * PLANE + 512) = make_uint4(lo[0], lo[1], lo[2], lo[3]);
  }
}

// ---------------------------------------------------------------- GEMM

constexpr uint32_t A_BYTES = 16384, STAGE_BYTES = 49152;
constexpr int SMEM_BYTES = 2 * STAGE_BYTES;
constexpr int HI = 0, LO = 1;

// Copies 16 KB with the whole block; dst and src already hold the thread's offset.
DEV void copy_16k(uint32_t dst, const uint8_t* src, int enabled) {
#pragma unroll
  for (int i = 0; i < 4; i++)
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p cp.async.cg.shared.global [%0], [%1], 16;\n}"
                 ::"r"(dst + 4096 * i), "l"(src + 4096 * i), "r"(enabled) : "memory");
}
DEV void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING>
DEV void copy_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

DEV void ldmatrix4(uint32_t (&d)[4], uint32_t addr) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3]) : "r"(addr) : "memory");
}
DEV void mma_first(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
               "{%10,%10,%10,%10};"
               : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "f"(0.f));
}
DEV void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
               "{%0,%1,%2,%3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// A stays in registers for a whole k-block; B streams through, at most three fragments at a time.
struct WarpTile {
  float acc[4][8][4];
  uint32_t a[4][2][2][4];  // [16 rows][part][k16 step]
  uint32_t b[8][2][4];     // [8 columns][part], both k16 steps

  DEV void load_a(int m, int part, int step, uint32_t addr) {
    ldmatrix4(a[m][part][step], addr + m * 2048 + part * 512 + step * 256);
  }
  DEV void load_b(int n, uint32_t addr) {
    ldmatrix4(b[n][HI], addr + n * 1024);
    ldmatrix4(b[n][LO], addr + n * 1024 + 512);
  }

  // Four independent chains of six products, on MC x (4 / MC) fragments from (m0, n0).
  // With RELOAD, each fragment of A is replaced from next_a after its last use.
  template <int MC, bool RELOAD>
  DEV void multiply(int m0, int n0, uint32_t next_a) {
    float t[4][4];
#pragma unroll
    for (int term = 0; term < 6; term++) {
      const int step = term & 1, part_a = term < 2 ? LO : HI, part_b = (term >> 1) == 1 ? LO : HI;
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int m = m0 + i % MC, n = n0 + i / MC;
        if (term == 0) mma_first(t[i], a[m][part_a][step], b[n][part_b][2 * step], b[n][part_b][2 * step + 1]);
        else mma(t[i], a[m][part_a][step], b[n][part_b][2 * step], b[n][part_b][2 * step + 1]);
      }
      if (RELOAD && part_b == HI) {
#pragma unroll
        for (int i = 0; i < MC; i++) load_a(m0 + i, part_a, step, next_a);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
#pragma unroll
      for (int j = 0; j < 4; j++) {
        float& sum = acc[m0 + i % MC][n0 + i / MC][j];
        asm volatile("add.rn.f32 %0, %0, %1;" : "+f"(sum) : "f"(t[i][j]));
      }
    }
  }
};

DEV int tile_row() { return (blockIdx.x % GROUP_M + blockIdx.x / (16 * GROUP_M) * GROUP_M) * 128; }
DEV int tile_col() { return (blockIdx.x / GROUP_M % 16) * 256; }

__global__ void __launch_bounds__(256, 1)
gemm_kernel(const uint8_t* __restrict__ pa, const uint8_t* __restrict__ pb, const float* __restrict__ scales,
            float* __restrict__ c) {
  extern __shared__ __align__(128) uint8_t smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const int tid = threadIdx.x, lane = tid & 31, warp = tid >> 5;
  const uint32_t a_addr = base + (warp & 1) * 8192 + ((lane >> 3) & 1) * 1024 + (lane >> 4) * 128 + (lane & 7) * 16;
  const uint32_t b_addr = base + A_BYTES + (warp >> 1) * 8192 + lane * 16;
  const uint32_t dst = base + tid * 16;
  const uint8_t* src_a = pa + tile_row() * 128 + tid * 16;
  const uint8_t* src_b = pb + tile_col() * 128 + tid * 16;

#pragma unroll
  for (int s = 0; s < 2; s++) {
    copy_16k(dst + s * STAGE_BYTES, src_a, 1);
    copy_16k(dst + s * STAGE_BYTES + A_BYTES, src_b, 1);
    copy_16k(dst + s * STAGE_BYTES + A_BYTES + 16384, src_b + 16384, 1);
    copy_commit();
    src_a += PLANE;
    src_b += PLANE;
  }

  WarpTile w;
#pragma unroll
  for (int i = 0; i < 128; i++) w.acc[i >> 5][(i >> 2) & 7][i & 3] = 0.f;
  copy_wait<1>();
  __syncthreads();
  w.load_b(0, b_addr);
#pragma unroll
  for (int i = 0; i < 16; i++) w.load_a(i >> 2, (i >> 1) & 1, i & 1, a_addr);

#pragma unroll 1
  for (int k = 0; k < K_BLOCKS; k++) {
    const uint32_t cur = (k & 1) * STAGE_BYTES, next = STAGE_BYTES - cur;
#pragma unroll
    for (int n = 0; n < 6; n++) {
      w.load_b(n + 1, b_addr + cur);
      if (n == 5) w.load_b(7, b_addr + cur);
      w.multiply<4, false>(0, n, 0);
    }

    // The rest of this k-block is in registers: its stage can be refilled, and the next one read.
    // After the last k-block, the fragments read from the other stage are not used.
    copy_wait<0>();
    __syncthreads();
    const int more = k + 2 < K_BLOCKS;
    copy_16k(dst + cur, src_a, more);
    if (!SPREAD) {
      copy_16k(dst + cur + A_BYTES, src_b, more);
      copy_16k(dst + cur + A_BYTES + 16384, src_b + 16384, more);
    }
    w.multiply<2, true>(0, 6, a_addr + next);
    w.load_b(0, b_addr + next);
    if (SPREAD) copy_16k(dst + cur + A_BYTES, src_b, more);
    w.multiply<2, true>(2, 6, a_addr + next);
    if (SPREAD) copy_16k(dst + cur + A_BYTES + 16384, src_b + 16384, more);
    copy_commit();
    src_a += PLANE;
    src_b += PLANE;
  }

  // Read the thread index again, so that nothing of the epilogue stays live through the loop.
  int t;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(t));
  const int row = tile_row() + ((t >> 5) & 1) * 64 + ((t & 31) >> 2);
  const int col = tile_col() + (t >> 6) * 64 + 2 * (t & 3);
  float2 cs[8];
  float rs[8];
#pragma unroll
  for (int i = 0; i < 8; i++) {
    cs[i] = *reinterpret_cast<const float2*>(scales + DIM + col + 8 * i);
    rs[i] = scales[row + 8 * i];
  }
  float* out = c + (size_t)row * DIM + col;
#pragma unroll
  for (int i = 0; i < 8; i++) {
#pragma unroll
    for (int n = 0; n < 8; n++) {
      const float x = w.acc[i >> 1][n][2 * (i & 1)] * rs[i] * cs[n].x;
      const float y = w.acc[i >> 1][n][2 * (i & 1) + 1] * rs[i] * cs[n].y;
      *reinterpret_cast<float2*>(out + 8 * i * DIM + 8 * n) = make_float2(x, y);
    }
  }
}

extern "C" void matmul(const float* a, const float* b, void* pa, void* pb, float* scales, float* c,
                       cudaStream_t stream) {
  cudaFuncSetAttribute(gemm_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
  split_kernel<<<1024, 512, 0, stream>>>(a, b, (uint8_t*)pa, (uint8_t*)pb, scales);
  gemm_kernel<<<512, 256, SMEM_BYTES, stream>>>((const uint8_t*)pa, (const uint8_t*)pb, scales, c);
}
