// Persistent space-to-depth convolution: 57x57 cells of 48 channels, 3x3 taps, FP16 wgmma.
// A block owns 41-42 output rows. Eight loader warps convert cell rows into a ring of 8 slots, and
// two warpgroups take output rows in turn (27 x m64n96k16, weights resident). Four store warps drain a
// [96][256] output ring in staggered bursts: after each row, one of GROUPS channel groups writes
// GROUPS rows' worth of whole 128-byte lines. X_POLICY: 0 evict-first input, 1 normal, 2 evict-last.
// arch: sm_90a
// tune: GROUPS = 3, 2, 1
// tune: X_POLICY = 0, 1, 2
// tune: STREAM_OUT = 0, 1
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cstdint>

constexpr int GRID = 132, THREADS = 640, PLANE = 3025;
constexpr int STEP_BYTES = 96 * 32, W_BYTES = 27 * STEP_BYTES;
constexpr int CHUNK = 57 * 16, SLOT = 6 * CHUNK;
constexpr int PITCH = 260;            // floats between channels of the output ring
constexpr int SEG_SHIFT = 3028;       // ring offset of a block's second image, a multiple of 4
constexpr int GROUP_K = 12 / GROUPS;  // channels of one group that half a warp stores
constexpr int LAG = 5 - GROUPS;       // row j may enter the ring once drain step j - LAG is complete
constexpr int OFF_IN = W_BYTES, OFF_OUT = OFF_IN + 8 * SLOT, OFF_BAR = OFF_OUT + 96 * PITCH * 4;
constexpr int IN_FULL = OFF_BAR, IN_EMPTY = OFF_BAR + 64, OUT_FULL = OFF_BAR + 128, OUT_EMPTY = OFF_BAR + 160;
constexpr int W_FULL = OFF_BAR + 192, OFF_BIAS = OFF_BAR + 256, SMEM_BYTES = OFF_BIAS + 96 * 4;

#define DEV __device__ __forceinline__

DEV void bar_init(uint32_t bar, uint32_t count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}
DEV void bar_arrive(uint32_t bar) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(bar) : "memory");
}
DEV void bar_arrive_n(uint32_t bar, uint32_t count) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}
DEV void bar_wait(uint32_t bar, uint32_t parity) {
  asm volatile("{\n.reg .pred p;\nWAIT_LOOP:\n"
               "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
               "@p bra WAIT_DONE;\nbra WAIT_LOOP;\nWAIT_DONE:\n}" ::"r"(bar), "r"(parity) : "memory");
}
DEV void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// Every warp passes this once, from its own role, before it touches an mbarrier.
DEV void setup_barrier() {
  __syncwarp();
  asm volatile("bar.sync 1, 640;" ::: "memory");
}

DEV uint64_t input_policy() {
  uint64_t policy;
#if X_POLICY == 0
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
#elif X_POLICY == 1
  policy = 0x1000000000000000ull;
#else
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
#endif
  return policy;
}
// A streaming load, or zeros.
DEV float4 load4(const float* p, bool valid, uint64_t policy) {
  float4 v = make_float4(0.f, 0.f, 0.f, 0.f);
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n"
               "@p ld.global.nc.L1::no_allocate.L2::cache_hint.v4.f32 {%0,%1,%2,%3}, [%4], %6;\n}\n"
               : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w) : "l"(p), "r"((int)valid), "l"(policy));
  return v;
}
DEV void store4(float* p, const float4& v, float scale, float b) {
  const float4 r = make_float4(fmaf(v.x, scale, b), fmaf(v.y, scale, b), fmaf(v.z, scale, b), fmaf(v.w, scale, b));
#if STREAM_OUT
  __stcs(reinterpret_cast<float4*>(p), r);
#else
  *reinterpret_cast<float4*>(p) = r;
#endif
}
DEV uint32_t pack(float lo, float hi) {
  uint32_t r;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
  return r;
}

#define ACC8(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                   "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])

// Both operands are K-major without swizzle; the stride offset is 128 bytes.
DEV void mma(float (&d)[48], uint32_t a_lo, uint32_t b_lo, int accumulate) {
  asm volatile(
      "{\n.reg .pred p;\n.reg .b64 da, db;\n"
      "setp.ne.b32 p, %51, 0;\n"
      "mov.b64 da, {%48, %50};\n"
      "mov.b64 db, {%49, %50};\n"
      "wgmma.mma_async.sync.aligned.m64n96k16.f32.f16.f16 "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"
      "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47}, da, db, p, 1, 1, 0, 0;\n}\n"
      : ACC8(d, 0), ACC8(d, 8), ACC8(d, 16), ACC8(d, 24), ACC8(d, 32), ACC8(d, 40)
      : "r"(a_lo), "r"(b_lo), "r"(8u), "r"(accumulate));
}
DEV void pin(float (&d)[48]) {
#pragma unroll
  for (int i = 0; i < 48; i++) asm volatile("" : "+f"(d[i])::"memory");
}
DEV uint32_t desc_lo(uint32_t addr, uint32_t leading) { return ((addr & 0x3FFFF) >> 4) | ((leading >> 4) << 16); }

// The last position at or before p that starts a 128-byte line in channel c0 + 8 * k.
DEV int align_down(int p, int c0, int k) { return p - ((p + 17 * c0 + 8 * k) & 31); }
// The ring offset of channel c0 + 8 * k from that of channel c0.
DEV int ring_row(int k) { return (16 * (k >> 1) + 4 * (k & 1)) * PITCH; }

__global__ void __launch_bounds__(THREADS, 1)
conv_kernel(const float* __restrict__ x, const void* __restrict__ weights, const float* __restrict__ bias,
            float* __restrict__ y) {
  extern __shared__ __align__(128) uint8_t smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  float* ring = reinterpret_cast<float*>(smem + OFF_OUT);
  const int tid = threadIdx.x, lane = tid & 31;
  const int warp = __shfl_sync(~0u, tid >> 5, 0);

  // The block's rows: rows0 of them in its first image, the rest in the next.
  const int begin = blockIdx.x * 5500 / GRID, rows = (blockIdx.x + 1) * 5500 / GRID - begin;
  const int image0 = begin / 55, oy0 = begin - image0 * 55;
  const int rows0 = min(rows, 55 - oy0);

  if (warp < 8) {
    if (tid == 0) {
      for (int i = 0; i < 3; i++) bar_init(base + W_FULL + 8 * i, 1);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
      fence_async();
#pragma unroll
      for (int i = 0; i < 3; i++) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     ::"r"(base + W_FULL + 8 * i), "r"(W_BYTES / 3) : "memory");
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     ::"r"(base + i * (W_BYTES / 3)), "l"((const char*)weights + i * (W_BYTES / 3)), "r"(W_BYTES / 3),
                       "r"(base + W_FULL + 8 * i) : "memory");
      }
    }
    if (tid >= 32 && tid < 128) {  // the left and right padding of all 48 chunks stays zero
      const int t = tid - 32;
      *reinterpret_cast<uint2*>(smem + OFF_IN + (t >> 1) * CHUNK + (t & 1) * (CHUNK - 8)) = make_uint2(0, 0);
      fence_async();
    }
    if (tid == 128) {
      for (int i = 0; i < 8; i++) {
        bar_init(base + IN_FULL + 8 * i, 2);
        bar_init(base + IN_EMPTY + 8 * i, 12);
      }
      for (int i = 0; i < 4; i++) {
        bar_init(base + OUT_FULL + 8 * i, 4);
        bar_init(base + OUT_EMPTY + 8 * i, 4);
      }
    }
    setup_barrier();

    // ---- Products. Column 8j + 2q + e is channel 16(j/2) + 4q + 2(j%2) + e.
    const int px = (warp & 3) * 16 + (lane >> 2);
    float* mine = ring + 2 * (lane & 3) * PITCH;
    const uint32_t b_lo = desc_lo(base, STEP_BYTES / 2);
    float acc[48];
#pragma unroll
    for (int i = 0; i < 48; i++) acc[i] = 0.f;
#pragma unroll 1
    for (int i = warp >> 2; i < rows; i += 2) {
      const bool second = i >= rows0;
      const int s = second ? i + 2 : i;
      pin(acc);
#pragma unroll 1
      for (int dy = 0; dy < 3; dy++) {
        if (i < 2) bar_wait(base + W_FULL + 8 * dy, 0);
        bar_wait(base + IN_FULL + 8 * ((s + dy) & 7), ((s + dy) >> 3) & 1);
        const uint32_t a_lo = desc_lo(base + OFF_IN + ((s + dy) & 7) * SLOT, CHUNK);
        const uint32_t w_lo = b_lo + dy * (9 * STEP_BYTES / 16);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int t = 0; t < 9; t++)  // t = 3 * dx + channel
          mma(acc, a_lo + t / 3 + (t % 3) * (2 * CHUNK / 16), w_lo + t * (STEP_BYTES / 16), t != 0 || dy != 0);
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
      }
      asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
      pin(acc);

      // A slot feeds three rows; the rows at the ends of a run also arrive for the missing ones.
      if (lane < 3) {
        const bool first = i == 0 || i == rows0, last = i == rows - 1 || i == rows0 - 1;
        bar_arrive_n(base + IN_EMPTY + 8 * ((s + lane) & 7), 1 + (first ? 2 - lane : 0) + (last ? lane : 0));
      }
      __syncwarp();

      const int u = (second ? (i - rows0) * 55 + SEG_SHIFT : (oy0 + i) * 55) + px;
      if (i >= LAG) bar_wait(base + OUT_EMPTY + 8 * ((i - LAG) & 3), ((i - LAG) >> 2) & 1);
#pragma unroll
      for (int h = 0; h < 2; h++) {
        if (px + 8 * h < 55) {
#pragma unroll
          for (int shift = 0; shift < 4; shift++) {  // shift = channel % 4
            float* dst = mine + ((u + 8 * h + shift) & 255);
#pragma unroll
            for (int k = 0; k < 6; k++) {
              const int j = 2 * k + (shift >> 1), e = shift & 1;
              dst[(8 * j + e) * PITCH] = acc[4 * j + 2 * h + e];
            }
          }
        }
      }
      __syncwarp();
      if (lane == 0) bar_arrive(base + OUT_FULL + 8 * (i & 3));
      __syncwarp();
    }
  } else if (warp < 16) {
    // ---- Loads. A warp takes two input rows of three channels: half a slot.
    const int part = warp & 1;
    const int slots = rows + (rows > rows0 ? 4 : 2);
    const uint64_t policy = input_policy();
#pragma unroll 1
    for (int s = (warp - 8) >> 1; s < slots; s += 4) {
      const bool second = s >= rows0 + 2;
      const int cell_row = second ? s - rows0 - 2 : oy0 + s;
      const int r = 4 * cell_row - 2 + 2 * part;
      const bool valid = r >= 0 && r < 224;
      const float* src = x + ((image0 + (second ? 1 : 0)) * 3 * 224 + (valid ? r : 0)) * 224 + 4 * lane;
      float4 v[3][2][2];
#pragma unroll
      for (int c = 0; c < 3; c++)
#pragma unroll
        for (int k = 0; k < 2; k++) {
          v[c][k][0] = load4(src + c * 224 * 224 + k * 224, valid, policy);
          v[c][k][1] = load4(src + c * 224 * 224 + k * 224 + 128, valid && lane < 24, policy);
        }
      if (s < 4) setup_barrier();  // the first loads are already in flight
      bar_wait(base + IN_EMPTY + 8 * (s & 7), ((s >> 3) & 1) ^ 1);
      // A cell is [column pair][row][column]; a float4 spans the end of one cell and the start of the next.
      uint8_t* dst = smem + OFF_IN + (s & 7) * SLOT + part * CHUNK + lane * 16 + 8;
#pragma unroll
      for (int c = 0; c < 3; c++)
#pragma unroll
        for (int h = 0; h < 2; h++) {
          if (h == 0 || lane < 24) {
            const float4 a = v[c][0][h], b = v[c][1][h];
            uint2* cell = reinterpret_cast<uint2*>(dst + c * 2 * CHUNK + h * 512);
            cell[0] = make_uint2(pack(a.x, a.y), pack(b.x, b.y));
            cell[1] = make_uint2(pack(a.z, a.w), pack(b.z, b.w));
          }
        }
      fence_async();
      __syncwarp();
      if (lane == 0) bar_arrive(base + IN_FULL + 8 * (s & 7));
    }
  } else {
    // ---- Stores. Half a warp takes channels c0 + 8 k; group g has k = g GROUP_K .. (g + 1) GROUP_K - 1.
    setup_barrier();
    float* shared_bias = reinterpret_cast<float*>(smem + OFF_BIAS);
    const float scale = bias[96];
    if (tid - 512 < 96) shared_bias[tid - 512] = bias[tid - 512];
    __syncwarp();
    asm volatile("bar.sync 2, 128;" ::: "memory");
    if (tid == 512) {  // cell rows 4 to 9 keep DRAM busy until the first stores
      const int r = 4 * (oy0 + 4) - 2, count = min(24, 224 - r);
      if (count > 0) {
        const uint64_t policy = input_policy();
#pragma unroll
        for (int c = 0; c < 3; c++)
          asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
                       ::"l"(x + ((image0 * 3 + c) * 224 + r) * 224), "r"(count * 896), "l"(policy) : "memory");
      }
    }
    __syncwarp();

    const int c0 = (warp - 16) * 2 + (lane >> 4), l = lane & 15;
    const float* mine = ring + (8 * ((c0 >> 1) & 1) + 2 * (c0 >> 2) + (c0 & 1)) * PITCH;
#pragma unroll 1
    for (int i = 0; i < rows; i++) {
      const bool second = i >= rows0, last = i == rows - 1 || i == rows0 - 1;
      const int in_run = second ? i - rows0 : i, run_start = second ? 0 : oy0 * 55;
      const int end = run_start + (in_run + 1) * 55;
      const int shift = (second ? SEG_SHIFT : 0) + (c0 & 3);
      const int k0 = (i % GROUPS) * GROUP_K;
      float* out = y + ((image0 + (second ? 1 : 0)) * 96 + c0) * PLANE;
      bar_wait(base + OUT_FULL + 8 * (i & 3), (i >> 2) & 1);

      if (in_run >= GROUPS && !last) {  // whole lines: at most 64 GROUPS floats a channel
        const float* src = mine + 8 * k0 * PITCH;
        float* dst = out + 8 * k0 * PLANE;
        float4 v[GROUP_K][GROUPS];
        float b[GROUP_K];
#pragma unroll
        for (int k = 0; k < GROUP_K; k++) {
          const int phase = (GROUP_K % 4 ? k0 : 0) + (k & 3);  // only k mod 4 affects the alignment
          const int from = align_down(end - 55 * GROUPS, c0, phase) + 4 * l, to = align_down(end, c0, phase);
          b[k] = shared_bias[c0 + 8 * (k0 + k)];
#pragma unroll
          for (int t = 0; t < GROUPS; t++) {
            const int p = from + 64 * t;
            v[k][t] = make_float4(0.f, 0.f, 0.f, 0.f);
            if (t < GROUPS - 1 || p < to)
              v[k][t] = *reinterpret_cast<const float4*>(src + ring_row(k) + ((p + shift) & 255));
          }
        }
        __syncwarp();
        if (lane == 0) bar_arrive(base + OUT_EMPTY + 8 * (i & 3));
        __syncwarp();
#pragma unroll
        for (int k = 0; k < GROUP_K; k++) {
          const int phase = (GROUP_K % 4 ? k0 : 0) + (k & 3);
          const int from = align_down(end - 55 * GROUPS, c0, phase) + 4 * l, to = align_down(end, c0, phase);
          float* line = dst + (from + 8 * k * PLANE);
#pragma unroll
          for (int t = 0; t < GROUPS; t++)
            if (t < GROUPS - 1 || from + 64 * t < to) store4(line + 64 * t, v[k][t], scale, b[k]);
        }
      } else {  // a group's first burst of a run, or the flush of all groups at its end
        const int k_begin = last ? 0 : k0, k_end = last ? 12 : k0 + GROUP_K;
#pragma unroll 1
        for (int pair = k_begin; pair < k_end; pair += 2) {
          const int age = (i + GROUPS - 1 - pair / GROUP_K) % GROUPS + 1;  // rows since the group's last turn
          constexpr int TAIL_PASSES = GROUPS == 1 ? 2 : 1;
          float4 v[2][GROUPS];
          float head[2], tail[2][TAIL_PASSES], b[2];
          int from[2], body[2], body_end[2], to[2];
#pragma unroll
          for (int e = 0; e < 2; e++) {
            const int k = pair + e;
            const float* src = mine + ring_row(k);
            from[e] = in_run >= age ? align_down(end - 55 * age, c0, k) : run_start;
            to[e] = last ? end : align_down(end, c0, k);
            body[e] = from[e] + (-(from[e] + c0) & 3);
            body_end[e] = min(to[e] - ((to[e] + c0) & 3), body[e] + 64 * GROUPS);
            b[e] = shared_bias[c0 + 8 * k];
            head[e] = from[e] + l < body[e] ? src[(from[e] + l + shift) & 255] : 0.f;
#pragma unroll
            for (int t = 0; t < GROUPS; t++) {
              const int p = body[e] + 4 * l + 64 * t;
              v[e][t] = make_float4(0.f, 0.f, 0.f, 0.f);
              if (p < body_end[e]) v[e][t] = *reinterpret_cast<const float4*>(src + ((p + shift) & 255));
            }
#pragma unroll
            for (int t = 0; t < TAIL_PASSES; t++) {
              const int p = body_end[e] + l + 16 * t;
              tail[e][t] = p < to[e] ? src[(p + shift) & 255] : 0.f;
            }
          }
#pragma unroll
          for (int e = 0; e < 2; e++) {
            float* dst = out + 8 * (pair + e) * PLANE;
            if (from[e] + l < body[e]) dst[from[e] + l] = fmaf(head[e], scale, b[e]);
#pragma unroll
            for (int t = 0; t < GROUPS; t++) {
              const int p = body[e] + 4 * l + 64 * t;
              if (p < body_end[e]) store4(dst + p, v[e][t], scale, b[e]);
            }
#pragma unroll
            for (int t = 0; t < TAIL_PASSES; t++) {
              const int p = body_end[e] + l + 16 * t;
              if (p < to[e]) dst[p] = fmaf(tail[e][t], scale, b[e]);
            }
          }
        }
        __syncwarp();
        if (lane == 0) bar_arrive(base + OUT_EMPTY + 8 * (i & 3));
        __syncwarp();
      }
    }
  }
}

extern "C" void conv(const float* x, const void* weights, const float* bias, float* y, cudaStream_t stream) {
  cudaFuncSetAttribute(conv_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
  conv_kernel<<<GRID, THREADS, SMEM_BYTES, stream>>>(x, weights, bias, y);
}
