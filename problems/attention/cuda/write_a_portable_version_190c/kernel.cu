// Portable flash attention: cp.async, ldmatrix and mma.sync only.
// A warp owns 32 query rows and walks over the keys 64 at a time. O is rescaled lazily, only when a
// row's maximum has grown by more than 2^8. Copies are issued between the products.
// The block shape follows the shared memory of an SM:
//   228 KB (H100):   4 warps, 128 x 64 tile, two K/V stages, 96 KB, two blocks an SM
//   164 KB (A100):   4 warps, 128 x 64 tile, one K/V stage,  64 KB, two blocks an SM
//   100 KB (RTX 40): 8 warps, 256 x 64 tile, one K/V stage,  96 KB, one block an SM
// arch: sm_80
// tune: MAX_STAGES = 2, 1
// tune: UNROLL = 1, 2
// tune: SPREAD_COPIES = 1, 0
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cstdint>

#define DEV __device__ __forceinline__

constexpr int LEN = 4096, HEADS = 128, STEPS = LEN / 64, STEP_UNROLL = UNROLL;
constexpr int ROW_BYTES = 256, TILE_BYTES = 64 * ROW_BYTES, WARP_BYTES = 32 * ROW_BYTES;
constexpr unsigned FULL = 0xffffffffu;

DEV void copy16(uint32_t dst, const char* src) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(dst), "l"(src) : "memory");
}
DEV void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
DEV void copy_wait() { asm volatile("cp.async.wait_group 0;" ::: "memory"); }

// Part `part` of PARTS of this thread's share of a 64-row tile. The last part commits.
template <int THREADS, int PARTS>
DEV void copy_part(uint32_t dst, const char* src, int part) {
  constexpr int PASS = THREADS * 16, COUNT = TILE_BYTES / PASS / PARTS;
  if (part < PARTS) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) copy16(dst + (part * COUNT + i) * PASS, src + (part * COUNT + i) * PASS);
    if (part == PARTS - 1) copy_commit();
  }
}

DEV void load_frag(uint32_t (&r)[4], uint32_t addr) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(addr) : "memory");
}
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

// A row is 256 bytes, and its 16-byte chunk c lies at chunk c ^ (row % 8).
DEV uint32_t swizzle(int row, int chunk) { return row * ROW_BYTES + ((chunk ^ (row & 7)) << 4); }
// Moves a lane's offset to the 16-column group g.
DEV uint32_t at_group(uint32_t offset, int g) { return (offset ^ ((g & 3) << 5)) + (g >> 2) * 128; }

constexpr float SCALE = 0.08838834764831845f * 1.4426950408889634f;

// Register e of the probability fragment for keys 16 g .. 16 g + 15 of one 16-row tile.
DEV uint32_t probabilities(const float (&s)[8][4], const float (&m)[2], float (&l)[2], int g, int e) {
  const int n = 2 * g + (e >> 1), h = e & 1;
  const float e0 = ex2(fmaf(s[n][2 * h], SCALE, -m[h]));
  const float e1 = ex2(fmaf(s[n][2 * h + 1], SCALE, -m[h]));
  l[h] += e0 + e1;
  return pack(e0, e1);
}

template <int WARPS, int STAGES>
__global__ void __launch_bounds__(WARPS * 32, 8 / WARPS)
attention_kernel(const char* __restrict__ q, const char* __restrict__ k, const char* __restrict__ v,
                 char* __restrict__ out) {
  constexpr int THREADS = WARPS * 32, Q_BYTES = WARPS * WARP_BYTES, PARTS = SPREAD_COPIES ? 4 : 1;
  constexpr uint32_t OFF_K = Q_BYTES, OFF_V = OFF_K + STAGES * TILE_BYTES;
  extern __shared__ __align__(128) char smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const int tid = threadIdx.x, lane = tid & 31;
  const int warp = __shfl_sync(FULL, tid >> 5, 0);

  // Byte offsets in global memory; a tensor has 2^27 bytes.
  const uint32_t block_offset = blockIdx.x * (uint32_t)Q_BYTES;
  const uint32_t kv_offset = (block_offset & ~(uint32_t)(LEN * ROW_BYTES - 1)) + tid * 16;
  const uint32_t copy_dst = base + swizzle(tid >> 4, tid & 15);

#pragma unroll
  for (int i = 0; i < 16; i++) copy16(copy_dst + i * THREADS * 16, q + block_offset + tid * 16 + i * THREADS * 16);
  copy_part<THREADS, 1>(copy_dst + OFF_K, k + kv_offset, 0);
  if (STAGES == 2) copy_part<THREADS, 1>(copy_dst + OFF_V, v + kv_offset, 0);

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

#pragma unroll STEP_UNROLL
  for (int j = 0; j < STEPS; j++) {
    const uint32_t stage = STAGES == 2 ? (j & 1) * TILE_BYTES : 0;
    const uint32_t other = STAGES == 2 ? TILE_BYTES - stage : 0;
    const uint32_t k_base = base + OFF_K + stage, v_base = base + OFF_V + stage;
    const uint32_t next = kv_offset + ((j + 1) & (STEPS - 1)) * TILE_BYTES;  // the last one wraps, unused

    copy_wait();
    __syncthreads();

    // S = Q K^T. Meanwhile the next K (two stages) or this V (one stage) is fetched.
    float s[2][8][4];
#pragma unroll
    for (int t = 0; t < 2; t++) {
#pragma unroll
      for (int n = 0; n < 8; n++) s[t][n][0] = s[t][n][1] = s[t][n][2] = s[t][n][3] = 0.f;
    }
    {
      const char* src = STAGES == 2 ? k + next : v + (kv_offset + j * TILE_BYTES);
      const uint32_t dst = copy_dst + (STAGES == 2 ? OFF_K + other : OFF_V);
#pragma unroll
      for (int g = 0; g < 8; g++) {
        uint32_t a[2][4];
        load_frag(a[0], q_base + at_group(qv_lane, g));
        load_frag(a[1], q_base + at_group(qv_lane, g) + 16 * ROW_BYTES);
#pragma unroll
        for (int n = 0; n < 4; n++) {
          uint32_t b[4];
          load_frag(b, k_base + at_group(k_lane, g) + n * 16 * ROW_BYTES);
          if (n == 3) copy_part<THREADS, PARTS>(dst, src, g);
          mma(s[0][2 * n], a[0], b[0], b[1]);
          mma(s[1][2 * n], a[1], b[0], b[1]);
          mma(s[1][2 * n + 1], a[1], b[2], b[3]);
          mma(s[0][2 * n + 1], a[0], b[2], b[3]);
        }
      }
    }

    // Maxima of this thread; the quad is consulted only when the reference must move.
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

    if (STAGES == 1) {
      copy_wait();
      __syncthreads();
    }

    // O += P V. The exponentials of the next 16 keys run between the products of these 16.
    // Meanwhile the next V (two stages) or the next K (one stage) is fetched.
    {
      const char* src = (STAGES == 2 ? v : k) + next;
      const uint32_t dst = copy_dst + (STAGES == 2 ? OFF_V + other : OFF_K);
      uint32_t p[2][2][4];
#pragma unroll
      for (int e = 0; e < 8; e++) {
        p[0][e >> 2][e & 3] = probabilities(s[e >> 2], m[e >> 2], l[e >> 2], 0, e & 3);
        copy_part<THREADS, PARTS>(dst, src, e);
      }
#pragma unroll
      for (int g = 0; g < 4; g++) {
#pragma unroll
        for (int n = 0; n < 8; n++) {
          uint32_t b[4];
          load_frag_trans(b, v_base + at_group(qv_lane, n) + g * 16 * ROW_BYTES);
          if (g < 3) p[(g + 1) & 1][n >> 2][n & 3] = probabilities(s[n >> 2], m[n >> 2], l[n >> 2], g + 1, n & 3);
          mma(o[0][2 * n], p[g & 1][0], b[0], b[1]);
          mma(o[1][2 * n], p[g & 1][1], b[0], b[1]);
          mma(o[1][2 * n + 1], p[g & 1][1], b[2], b[3]);
          mma(o[0][2 * n + 1], p[g & 1][0], b[2], b[3]);
        }
      }
    }
  }
  copy_wait();
  __syncwarp();

  // Each warp normalizes its rows, stages them over its own part of Q and stores whole rows.
  char* staging = smem + warp * WARP_BYTES;
#pragma unroll
  for (int t = 0; t < 2; t++) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const float inv = __fdividef(1.f, quad_sum(l[t][h]));
      const int row = 16 * t + 8 * h + (lane >> 2);
#pragma unroll
      for (int n = 0; n < 16; n++)
        *reinterpret_cast<uint32_t*>(staging + swizzle(row, n) + 4 * (lane & 3)) =
            pack(o[t][n][2 * h] * inv, o[t][n][2 * h + 1] * inv);
    }
  }
  __syncwarp();
  char* dst = out + block_offset + warp * WARP_BYTES + lane * 16;
#pragma unroll
  for (int i = 0; i < 16; i++) {
    const uint4 x = *reinterpret_cast<const uint4*>(staging + swizzle(2 * i + (lane >> 4), lane & 15));
    __stcs(reinterpret_cast<uint4*>(dst + i * 2 * ROW_BYTES), x);
  }
}

template <int WARPS, int STAGES>
static void launch(const void* q, const void* k, const void* v, void* out, cudaStream_t stream) {
  constexpr int SMEM_BYTES = WARPS * WARP_BYTES + 2 * STAGES * TILE_BYTES;
  static_assert(SMEM_BYTES <= 99 * 1024, "too much shared memory");
  cudaFuncSetAttribute(attention_kernel<WARPS, STAGES>, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
  attention_kernel<WARPS, STAGES><<<HEADS * LEN / (32 * WARPS), 32 * WARPS, SMEM_BYTES, stream>>>(
      (const char*)q, (const char*)k, (const char*)v, (char*)out);
}

extern "C" void attention(const void* q, const void* k, const void* v, void* out, cudaStream_t stream) {
  int device = 0, sm_bytes = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&sm_bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device);
  if (sm_bytes >= 2 * 97 * 1024) launch<4, MAX_STAGES>(q, k, v, out, stream);
  else if (sm_bytes >= 2 * 65 * 1024) launch<4, 1>(q, k, v, out, stream);
  else launch<8, 1>(q, k, v, out, stream);
}
