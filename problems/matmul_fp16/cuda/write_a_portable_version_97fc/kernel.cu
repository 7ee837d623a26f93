// Portable persistent FP16 GEMM: 128x256 tiles, eight warps of 64x64, mma.sync m16n8k16.
// cp.async fills two 128x64 stages of A (whole 128-byte lines) and four 32x256 stages of B: 96 KB, XOR swizzled.
// Fragments are double-buffered in registers, and the loads run on into the next tile
// while the finished one is stored straight from registers.
// arch: sm_80
// tune: LEAD = 1, 0
// tune: GROUP = 16, 8
// tune: L2_WIDE = 0, 1
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cstdint>

constexpr int DIM = 4096, TILES = 512;
constexpr uint32_t A_BYTES = 16384, B_BYTES = 32768;  // for 64 values of k
constexpr uint32_t OFF_B = 2 * A_BYTES;
constexpr int SMEM = OFF_B + 2 * B_BYTES;

#define DEV __device__ __forceinline__

DEV void copy16(uint32_t dst, const half* src) {
#if L2_WIDE
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(dst), "l"(src) : "memory");
#else
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(dst), "l"(src) : "memory");
#endif
}
DEV void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int N>
DEV void wait_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(N) : "memory"); }

// Piece i of A is rows 32 i .. 32 i + 31 (i < 4); piece i of B is k = 8 i .. 8 i + 7 (i < 8).
DEV void copy_a(uint32_t dst, const half* src, int buffer, int i) {
  copy16(dst + buffer * A_BYTES + i * 4096, src + i * 32 * DIM);
}
DEV void copy_b(uint32_t dst, const half* src, int buffer, int i) {
  copy16(dst + buffer * B_BYTES + i * 4096, src + i * 8 * DIM);
}

DEV void ldsm(uint32_t (&r)[4], uint32_t addr) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(addr) : "memory");
}
DEV void ldsm_trans(uint32_t (&r)[4], uint32_t addr) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(addr) : "memory");
}
DEV void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
DEV uint32_t pack(float lo, float hi) {
  uint32_t r;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
  return r;
}
// One 2x2 step of a transpose between registers and the lanes of a quad.
DEV void exchange(uint32_t& lo, uint32_t& hi, int lane, int bit) {
  const bool upper = (lane & bit) != 0;
  const uint32_t got = __shfl_xor_sync(0xffffffffu, upper ? lo : hi, bit);
  lo = upper ? got : lo;
  hi = upper ? hi : got;
}

DEV int tile_row(uint32_t tile) { return (tile / (16 * GROUP) * GROUP + tile % GROUP) * 128; }
DEV int tile_col(uint32_t tile) { return (tile / GROUP % 16) * 256; }

__global__ void __launch_bounds__(256, 1)
gemm(const half* __restrict__ A, const half* __restrict__ B, half* __restrict__ C) {
  extern __shared__ __align__(128) unsigned char smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const int tid = threadIdx.x, lane = tid & 31, warp = tid >> 5;
  const int wm = warp >> 2, wn = warp & 3;

  const uint32_t dst_a = base + (tid >> 3) * 128 + (((tid ^ (tid >> 3)) & 7) << 4);
  const uint32_t dst_b = base + OFF_B + warp * 512 + ((lane ^ warp) << 4);
  const int own_a = (tid >> 3) * DIM + (tid & 7) * 8, own_b = warp * DIM + lane * 8;

  uint32_t read_a[4], read_b[4];  // by k16 step, and by group of 16 columns
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const uint32_t chunk = ((2 * i + (lane >> 4)) ^ (lane & 7)) << 4;
    read_a[i] = base + (64 * wm + (lane & 15)) * 128 + chunk;
    read_b[i] = base + OFF_B + (lane & 15) * 512 + wn * 128 + chunk;
  }

  // Five groups: B0, A0, B1, B2, A1.
  const half* src_a = A + (tile_row(blockIdx.x) * DIM + own_a);
  const half* src_b = B + (tile_col(blockIdx.x) + own_b);
#pragma unroll
  for (int i = 0; i < 4; i++) copy_b(dst_b, src_b, 0, i);
  commit();
#pragma unroll
  for (int i = 0; i < 4; i++) copy_a(dst_a, src_a, 0, i);
  commit();
#pragma unroll
  for (int i = 4; i < 8; i++) copy_b(dst_b, src_b, 0, i);
  commit();
  src_a += 64;
  src_b += 64 * DIM;
#pragma unroll
  for (int i = 0; i < 4; i++) copy_b(dst_b, src_b, 1, i);
  commit();
#pragma unroll
  for (int i = 0; i < 4; i++) copy_a(dst_a, src_a, 1, i);
  commit();
  wait_copies<3>();
  __syncthreads();

  uint32_t fa[2][4][4], fb[2][4][4];
#pragma unroll
  for (int i = 0; i < 4; i++) {
    ldsm(fa[0][i], read_a[0] + i * 2048);
    ldsm_trans(fb[0][i], read_b[i]);
  }

#pragma unroll 1
  for (uint32_t tile = blockIdx.x; tile < TILES; tile += gridDim.x) {
    // After the last tile, the run-ahead loads reread that tile and are not used.
    const uint32_t following = tile + gridDim.x < TILES ? tile + gridDim.x : tile;
    const half* next_a = A + (tile_row(following) * DIM + own_a);
    const half* next_b = B + (tile_col(following) + own_b);

    float acc[4][8][4];
#pragma unroll
    for (int m = 0; m < 4; m++) {
#pragma unroll
      for (int n = 0; n < 8; n++) acc[m][n][0] = acc[m][n][1] = acc[m][n][2] = acc[m][n][3] = 0.f;
    }

#pragma unroll 1
    for (int round = 0; round < 32; round++) {  // 128 values of k
#pragma unroll
      for (int step = 0; step < 8; step++) {
        const int buffer = step >> 2, s = step & 3, cur = step & 1, nxt = cur ^ 1;
        const int next_buffer = ((step + 1) >> 2) & 1, next_s = (step + 1) & 3;
        if (s == 1) {  // the load cursor moves to two k-tiles ahead
          const bool wrap = buffer == 0 && round == 31;
          src_a = wrap ? next_a : src_a + 64;
          src_b = wrap ? next_b : src_b + 64 * DIM;
        }
        // Eight slots of four products. The next step's fragments and the copies go between them.
#pragma unroll
        for (int slot = 0; slot < 8; slot++) {
          const int p = slot - LEAD;
          if (p == 0 && s == 1) {
            wait_copies<3>();
            __syncthreads();
          }
          if (p == 0 && s == 3) {
            wait_copies<2>();
            __syncthreads();
          }
          const uint32_t from_a = read_a[next_s] + next_buffer * A_BYTES;
          const uint32_t off_b = next_buffer * B_BYTES + next_s * 8192;
          if (p == 0) ldsm(fa[nxt][0], from_a);
          if (p >= 0 && p < 4) ldsm_trans(fb[nxt][p & 3], read_b[p & 3] + off_b);
          if (p >= 4 && p < 7) ldsm(fa[nxt][(p - 3) & 3], from_a + ((p - 3) & 3) * 2048);

          if (s == 0 && p >= 0 && p < 7 && p % 2 == 0) copy_b(dst_b, src_b, buffer ^ 1, 4 + p / 2);
          if ((s == 1 || s == 2) && (p == 2 || p == 5)) copy_b(dst_b, src_b, buffer, 2 * (s - 1) + (p == 5 ? 1 : 0));
          if (s == 3 && p >= 1 && p < 5) copy_a(dst_a, src_a, buffer, p - 1);

          const int m = slot >> 1;
#pragma unroll
          for (int i = 0; i < 4; i++) {
            const int j = 4 * (slot & 1) + i, n = (m & 1) ? 7 - j : j;
            mma(acc[m][n], fa[cur][m], fb[cur][n >> 1][2 * (n & 1)], fb[cur][n >> 1][2 * (n & 1) + 1]);
          }
        }
        if (s != 1) commit();
      }
    }

    // Transpose within quads, so that a lane stores eight adjacent columns.
    half* out = C + ((tile_row(tile) + 64 * wm + (lane >> 2)) * DIM + tile_col(tile) + 64 * wn + 8 * (lane & 3));
#pragma unroll
    for (int m = 0; m < 4; m++) {
#pragma unroll
      for (int h = 0; h < 2; h++) {
#pragma unroll
        for (int q = 0; q < 2; q++) {
          uint32_t v[4];
#pragma unroll
          for (int i = 0; i < 4; i++) v[i] = pack(acc[m][4 * q + i][2 * h], acc[m][4 * q + i][2 * h + 1]);
          exchange(v[0], v[1], lane, 1);
          exchange(v[2], v[3], lane, 1);
          exchange(v[0], v[2], lane, 2);
          exchange(v[1], v[3], lane, 2);
          __stcs(reinterpret_cast<uint4*>(out + (16 * m + 8 * h) * DIM + 32 * q), make_uint4(v[0], v[1], v[2], v[3]));
        }
      }
    }
  }
  wait_copies<0>();
}

extern "C" void matmul(const half* a, const half* b, half* c, cudaStream_t stream) {
  static int grid = 0;
  if (grid == 0) {
    int device = 0, sms = 1;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
    cudaFuncSetAttribute(gemm, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM);
    const int waves = (TILES + sms - 1) / sms;
    grid = (TILES + waves - 1) / waves;
  }
  gemm<<<grid, 256, SMEM, stream>>>(a, b, c);
}
