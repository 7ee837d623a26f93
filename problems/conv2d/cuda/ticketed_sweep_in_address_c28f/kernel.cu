// Persistent space-to-depth convolution: 57x57 cells of 48 channels, 3x3 taps, FP16 wgmma.
// Runs of output rows are handed out by ticket in address order, and shrink towards the end.
// Eight loader warps convert cell rows into a ring of 8 slots (one of their lanes draws the tickets),
// two warpgroups take output rows in turn (27 x m64n96k16, weights resident), and four store warps
// drain a [96][256] output ring with aligned float4 stores. All rings run on across runs.
// SCHEDULE picks the run lengths. TICKETS = 0 is the static form: run = block + 132 * round.
// arch: sm_90a
// tune: SCHEDULE = 0, 1, 2, 3
// tune: TICKETS = 1, 0
// tune: STREAM_OUT = 0, 1
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cstdint>

constexpr int GRID = 132, THREADS = 640, PLANE = 3025, ALIGN = 32;
constexpr int STEP_BYTES = 96 * 32, W_BYTES = 27 * STEP_BYTES;
constexpr int CHUNK = 57 * 16, SLOT = 6 * CHUNK;
constexpr int PITCH = 260;  // floats between channels of the output ring
constexpr int OFF_IN = W_BYTES, OFF_OUT = OFF_IN + 8 * SLOT, OFF_BAR = OFF_OUT + 96 * PITCH * 4;
constexpr int IN_FULL = OFF_BAR, IN_EMPTY = OFF_BAR + 64, OUT_FULL = OFF_BAR + 128, OUT_EMPTY = OFF_BAR + 160;
constexpr int W_FULL = OFF_BAR + 192, QUEUE_FULL = OFF_BAR + 256, OFF_QUEUE = OFF_BAR + 384;
constexpr int SMEM_BYTES = OFF_BAR + 512;

// Three tiers of images, each cut into its own number of runs. A run has at least 3 rows.
#if SCHEDULE == 0
constexpr int IMAGES_A = 79, CUTS_A = 5, IMAGES_B = 14, CUTS_B = 11, CUTS_C = 18;
#elif SCHEDULE == 1
constexpr int IMAGES_A = 66, CUTS_A = 2, IMAGES_B = 26, CUTS_B = 5, CUTS_C = 16;
#elif SCHEDULE == 2
constexpr int IMAGES_A = 44, CUTS_A = 3, IMAGES_B = 44, CUTS_B = 3, CUTS_C = 11;
#else
constexpr int IMAGES_A = 66, CUTS_A = 4, IMAGES_B = 22, CUTS_B = 6, CUTS_C = 11;
#endif
constexpr int END_A = IMAGES_A * CUTS_A, END_B = END_A + IMAGES_B * CUTS_B;
constexpr int ITEMS = END_B + (100 - IMAGES_A - IMAGES_B) * CUTS_C;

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
  uint32_t done;
  do {
    asm volatile("{\n.reg .pred p;\nmbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.u32 %0, 1, 0, p;\n}\n"
                 : "=r"(done) : "r"(bar), "r"(parity) : "memory");
  } while (!done);
}
DEV void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// Every warp passes this once, before it first touches an mbarrier.
DEV void setup_sync() {
  __syncwarp();
  asm volatile("bar.sync 1, 640;" ::: "memory");
}

// ---------------------------------------------------------------- runs
struct Run {
  int image, oy0, rows;
};
template <int CUTS>
DEV Run cut(uint32_t index, int first_image) {
  const uint32_t j = index % CUTS;
  Run run;
  run.image = first_image + index / CUTS;
  run.oy0 = j * 55 / CUTS;
  run.rows = (j + 1) * 55 / CUTS - run.oy0;
  return run;
}
DEV Run decode(int item) {
  if (item < END_A) return cut<CUTS_A>(item, 0);
  if (item < END_B) return cut<CUTS_B>(item - END_A, IMAGES_A);
  return cut<CUTS_C>(item - END_B, IMAGES_A + IMAGES_B);
}
// The item that follows this block's n-th. ITEMS or more ends the work.
DEV int next_item(uint32_t base, int n, int item) {
#if TICKETS
  bar_wait(base + QUEUE_FULL + 8 * (n & 15), (n >> 4) & 1);
  int next;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(next) : "r"(base + OFF_QUEUE + 4 * (n & 15)) : "memory");
  return __shfl_sync(~0u, next, 0);
#else
  return item + GRID;
#endif
}
// Every item draws once, so the counter wraps back to zero in each launch.
DEV void draw_item(uint32_t base, int n, int item, unsigned* counter, const float* x) {
#if TICKETS
  const int next = GRID + (int)atomicInc(counter, ITEMS - 1);
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(base + OFF_QUEUE + 4 * (n & 15)), "r"(next) : "memory");
  bar_arrive(base + QUEUE_FULL + 8 * (n & 15));
#else
  const int next = item + GRID;
#endif
  if (next < ITEMS) {
    const Run run = decode(next);
    const float* src = x + (run.image * 3 * 224 + min(max(4 * run.oy0 - 2, 0), 212)) * 224;
#pragma unroll
    for (int c = 0; c < 3; c++)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(src + c * 224 * 224), "r"(12 * 224 * 4) : "memory");
  }
}
// Where a run starts in the output ring: at or after `cursor`, and equal to its plane position mod 4.
// Four rows, a carry of 31 and one gap of 3 take 254 of the 256 positions.
DEV int ring_start(int cursor, const Run& run) { return cursor + ((run.oy0 * 55 - cursor) & 3); }

// ---------------------------------------------------------------- loads, products, stores
// A load, or zeros.
DEV float4 load4(const float* p, bool valid) {
  float4 v = make_float4(0.f, 0.f, 0.f, 0.f);
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n"
               "@p ld.global.nc.L1::no_allocate.v4.f32 {%0,%1,%2,%3}, [%4];\n}\n"
               : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w) : "l"(p), "r"((int)valid));
  return v;
}
DEV uint32_t pack(float lo, float hi) {
  uint32_t r;
  asm volatile("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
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

// The last position at or before p whose address in channel c0 + 8 * k is aligned.
DEV int align_down(int p, int c0, int k) { return p - ((p + 17 * c0 + ((8 * k) & (ALIGN - 1))) & (ALIGN - 1)); }
// Offset of channel c0 + 8 * k from channel c0 in the output ring.
DEV int ring_channel(int k) { return (16 * (k >> 1) + 4 * (k & 1)) * PITCH; }

// For 12 channels, stores the float4 at align_down(start) + 4 l if it lies in [lo, end).
// Unless FLUSH, `end` is first aligned down, which carries the rest over to the next row.
template <bool FLUSH>
DEV void store_vectors(float* out, const float* mine, const float (&b)[12], float scale, int c0, int l, int shift,
                       int start, int lo, int end) {
  int p[4];
  bool on[4];
#pragma unroll
  for (int k = 0; k < 4; k++) {  // the alignment repeats every 4 values of k
    p[k] = align_down(start, c0, k) + 4 * l;
    on[k] = p[k] >= lo && p[k] + 4 <= (FLUSH ? end : align_down(end, c0, k));
  }
#pragma unroll
  for (int k0 = 0; k0 < 12; k0 += 6) {
    float4 v[6];
#pragma unroll
    for (int t = 0; t < 6; t++) {
      const int k = k0 + t;
      v[t] = make_float4(0.f, 0.f, 0.f, 0.f);
      if (on[k & 3]) v[t] = *reinterpret_cast<const float4*>(mine + ring_channel(k) + ((p[k & 3] + shift) & 255));
    }
#pragma unroll
    for (int t = 0; t < 6; t++) {
      const int k = k0 + t;
      const float4 r = make_float4(fmaf(v[t].x, scale, b[k]), fmaf(v[t].y, scale, b[k]),
                                   fmaf(v[t].z, scale, b[k]), fmaf(v[t].w, scale, b[k]));
      if (on[k & 3]) {
        float4* dst = reinterpret_cast<float4*>(out + p[k & 3] + 8 * k * PLANE);
#if STREAM_OUT
        __stcs(dst, r);
#else
        *dst = r;
#endif
      }
    }
  }
}
// Lane l < 12 stores up to three floats of channel c0 + 8 * l.
DEV void store_scalars(float* out, const float* mine, float b, float scale, int l, int shift, int from, int count) {
  float v[3];
#pragma unroll
  for (int t = 0; t < 3; t++) v[t] = l < 12 && t < count ? mine[ring_channel(l) + ((from + t + shift) & 255)] : 0.f;
#pragma unroll
  for (int t = 0; t < 3; t++)
    if (l < 12 && t < count) out[from + t + 8 * l * PLANE] = fmaf(v[t], scale, b);
}

__global__ void __launch_bounds__(THREADS, 1)
conv_kernel(const float* __restrict__ x, const void* __restrict__ weights, const float* __restrict__ bias,
            float* __restrict__ y, unsigned* counter) {
  extern __shared__ __align__(128) uint8_t smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  float* ring = reinterpret_cast<float*>(smem + OFF_OUT);
  const int tid = threadIdx.x, lane = tid & 31;
  const int warp = __shfl_sync(~0u, tid >> 5, 0);
  int item = blockIdx.x;

  if (warp < 8) {
    if (tid == 0) {
      for (int i = 0; i < 8; i++) {
        bar_init(base + IN_FULL + 8 * i, 2);
        bar_init(base + IN_EMPTY + 8 * i, 12);
      }
      for (int i = 0; i < 4; i++) {
        bar_init(base + OUT_FULL + 8 * i, 4);
        bar_init(base + OUT_EMPTY + 8 * i, 4);
      }
      bar_init(base + W_FULL, 1);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
      fence_async();
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                   ::"r"(base + W_FULL), "r"(W_BYTES) : "memory");
#pragma unroll
      for (int i = 0; i < 3; i++)
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     ::"r"(base + i * (W_BYTES / 3)), "l"((const char*)weights + i * (W_BYTES / 3)), "r"(W_BYTES / 3),
                       "r"(base + W_FULL) : "memory");
    }
    if (tid >= 32 && tid < 128) {  // the left and right padding of all 48 chunks stays zero
      const int t = tid - 32;
      *reinterpret_cast<uint2*>(smem + OFF_IN + (t >> 1) * CHUNK + (t & 1) * (CHUNK - 8)) = make_uint2(0, 0);
      fence_async();
    }
    if (tid >= 128 && tid < 144) bar_init(base + QUEUE_FULL + 8 * (tid - 128), 1);
    setup_sync();

    // ---- Products. Column 8j + 2q + e is channel 16(j/2) + 4q + 2(j%2) + e.
    const int px = (warp & 3) * 16 + (lane >> 2);
    float* mine = ring + 2 * (lane & 3) * PITCH;
    const uint32_t b_lo = desc_lo(base, STEP_BYTES / 2);
    float acc[48];
#pragma unroll
    for (int i = 0; i < 48; i++) acc[i] = 0.f;
    bar_wait(base + W_FULL, 0);

    int row = warp >> 2, row0 = 0, cursor = 0;  // rows are counted across runs
#pragma unroll 1
    for (int n = 0; item < ITEMS; n++) {
      const Run run = decode(item);
      const int u0 = ring_start(cursor, run);
#pragma unroll 1
      for (; row < row0 + run.rows; row += 2) {
        const int i = row - row0, s = row + 2 * n;
        const uint32_t out_empty = base + OUT_EMPTY + 8 * (row & 3), out_parity = ((row >> 2) & 1) ^ 1;
        // After a 3-row run this warpgroup has not seen slot s - 7 filled; this wait rules out a stale phase.
        if (CUTS_C > 13 && i == 2 && item >= END_B) bar_wait(out_empty, out_parity);
#pragma unroll
        for (int dy = 0; dy < 3; dy++) bar_wait(base + IN_FULL + 8 * ((s + dy) & 7), ((s + dy) >> 3) & 1);
        __syncwarp();
        pin(acc);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int dy = 0; dy < 3; dy++) {
          const uint32_t a_lo = desc_lo(base + OFF_IN + ((s + dy) & 7) * SLOT, CHUNK);
#pragma unroll
          for (int t = 0; t < 9; t++)  // t = 3 * dx + channel
            mma(acc, a_lo + t / 3 + (t % 3) * (2 * CHUNK / 16), b_lo + (dy * 9 + t) * (STEP_BYTES / 16), dy + t != 0);
        }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
        pin(acc);

        // A slot feeds three rows; the rows at the ends of a run also arrive for the missing ones.
        if (lane < 3)
          bar_arrive_n(base + IN_EMPTY + 8 * ((s + lane) & 7),
                       1 + (i == 0 ? 2 - lane : 0) + (i == run.rows - 1 ? lane : 0));
        __syncwarp();

        const int u = u0 + i * 55 + px;
        bar_wait(out_empty, out_parity);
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
        if (lane == 0) bar_arrive(base + OUT_FULL + 8 * (row & 3));
        __syncwarp();
      }
      row0 += run.rows;
      cursor = u0 + 55 * run.rows;
      item = next_item(base, n, item);
    }
  } else if (warp < 16) {
    // ---- Loads. A warp takes two input rows of three channels: half a slot. A run has rows + 2 slots.
    const int part = warp & 1;
    int s = (warp - 8) >> 1, s0 = 0;
#pragma unroll 1
    for (int n = 0; item < ITEMS; n++) {
      const Run run = decode(item);
      const int end = s0 + run.rows + 2;
      bool must_draw = warp == 8;
#pragma unroll 1
      for (; s < end; s += 4) {
        const int r = 4 * (run.oy0 + s - s0) - 2 + 2 * part;
        const bool valid = r >= 0 && r < 224;
        const float* src = x + (run.image * 3 * 224 + (valid ? r : 0)) * 224 + 4 * lane;
        float4 v[3][2][2];
#pragma unroll
        for (int c = 0; c < 3; c++)
#pragma unroll
          for (int k = 0; k < 2; k++) {
            v[c][k][0] = load4(src + c * 224 * 224 + k * 224, valid);
            v[c][k][1] = load4(src + c * 224 * 224 + k * 224 + 128, valid && lane < 24);
          }
        if (s < 4) setup_sync();  // the first loads are already in flight
        if (must_draw && s + 8 >= end) {
          must_draw = false;
          if (lane == 0) draw_item(base, n, item, counter, x);
          __syncwarp();
        }
        bar_wait(base + IN_EMPTY + 8 * (s & 7), ((s >> 3) & 1) ^ 1);
        // A cell is [column pair][row][column]; a float4 spans the end of one cell and the start of the next.
        uint8_t* dst = smem + OFF_IN + (s & 7) * SLOT + part * CHUNK + lane * 16 + 8;
#pragma unroll
        for (int c = 0; c < 3; c++)
#pragma unroll
          for (int h = 0; h < 2; h++) {
            const float4 a = v[c][0][h], b = v[c][1][h];
            const uint2 left = make_uint2(pack(a.x, a.y), pack(b.x, b.y));
            const uint2 right = make_uint2(pack(a.z, a.w), pack(b.z, b.w));
            if (h == 0 || lane < 24) {
              uint2* cell = reinterpret_cast<uint2*>(dst + c * 2 * CHUNK + h * 512);
              cell[0] = left;
              cell[1] = right;
            }
          }
        fence_async();
        __syncwarp();
        if (lane == 0) bar_arrive(base + IN_FULL + 8 * (s & 7));
        __syncwarp();
      }
      s0 = end;
      item = next_item(base, n, item);
    }
  } else {
    // ---- Stores. Half a warp takes channels c0, c0 + 8, ...
    const int c0 = (warp - 16) * 2 + (lane >> 4), l = lane & 15;
    const float* mine = ring + (8 * ((c0 >> 1) & 1) + 2 * (c0 >> 2) + (c0 & 1)) * PITCH;
    const float scale = bias[96], edge_bias = bias[c0 + 8 * min(l, 11)];
    float b[12];
#pragma unroll
    for (int k = 0; k < 12; k++) b[k] = bias[c0 + 8 * k];
    setup_sync();

    int row = 0, cursor = 0;
#pragma unroll 1
    for (int n = 0; item < ITEMS; n++) {
      const Run run = decode(item);
      const int u0 = ring_start(cursor, run);
      const int begin = run.oy0 * 55, end = begin + run.rows * 55;
      const int shift = u0 - begin + (c0 & 3);
      float* out = y + (run.image * 96 + c0) * PLANE;
#pragma unroll 1
      for (int p0 = begin; p0 < end; p0 += 55, row++) {
        bar_wait(base + OUT_FULL + 8 * (row & 3), (row >> 2) & 1);
        store_vectors<false>(out, mine, b, scale, c0, l, shift, p0, begin, p0 + 55);
        if (p0 == begin) store_scalars(out, mine, edge_bias, scale, l, shift, begin, (-(begin + c0)) & 3);
        if (p0 + 55 == end) {
          const int rest = (end + c0) & 3;
          store_vectors<true>(out, mine, b, scale, c0, l, shift, end, begin, end);
          store_scalars(out, mine, edge_bias, scale, l, shift, end - rest, rest);
        }
        __syncwarp();
        if (lane == 0) bar_arrive(base + OUT_EMPTY + 8 * (row & 3));
        __syncwarp();
      }
      cursor = u0 + 55 * run.rows;
      item = next_item(base, n, item);
    }
  }
}

extern "C" void conv(const float* x, const void* weights, const float* bias, float* y, void* counter,
                     cudaStream_t stream) {
  cudaFuncSetAttribute(conv_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
  conv_kernel<<<GRID, THREADS, SMEM_BYTES, stream>>>(x, weights, bias, y, (unsigned*)counter);
}
