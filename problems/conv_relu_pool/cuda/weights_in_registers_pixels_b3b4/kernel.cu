// Fused conv 11x11/4 + ReLU + max-pool. FP16 weights live in registers as wgmma A fragments (64 + 32 channels).
// B is a space-to-depth FP16 image in a shared ring: 6 planes (channel, row pair) of [Y * 57 + X][8 halves],
// so each 3x3 tap is a descriptor offset. Two conv rows are 27 wgmma m64n112k16; pooling runs on the accumulators.
// One producer warpgroup converts chunks of 8 input rows; two consumer warpgroups take turns.
// arch: sm_90a
// tune: AHEAD = 1, 2, 3
// tune: RING = 4, 8
// tune: TURNS = 1, 0
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cstdint>

constexpr int GRID = 132, POOLED_ROWS = 2700, IMG = 224 * 224;
constexpr uint32_t ROW = 57 * 16, CHUNK = 2 * ROW;
constexpr uint32_t PLANE = ((RING + 1) * CHUNK + 16 + 127) / 128 * 128;  // slot RING mirrors slot 0
constexpr uint32_t OFF_STAGE = 6 * PLANE, STAGE_BYTES = 16 * 28 * 4;
constexpr uint32_t FULL = OFF_STAGE + 6 * STAGE_BYTES, EMPTY = FULL + 8 * RING;
constexpr int SMEM_BYTES = EMPTY + 8 * RING;

#define DEV __device__ __forceinline__

DEV void bar_init(uint32_t bar, uint32_t count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}
DEV void bar_arrive(uint32_t bar) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(bar) : "memory"); }
DEV void bar_release(uint32_t bar, int lane) {
  asm volatile("{\n.reg .pred p;\nsetp.eq.s32 p, %1, 0;\n@p mbarrier.arrive.shared::cta.b64 _, [%0];\n}"
               ::"r"(bar), "r"(lane) : "memory");
}
DEV void bar_wait(uint32_t bar, uint32_t parity) {
  asm volatile("{\n.reg .pred p;\nWAIT_LOOP:\n"
               "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
               "@p bra WAIT_DONE;\nbra WAIT_LOOP;\nWAIT_DONE:\n}" ::"r"(bar), "r"(parity) : "memory");
}
DEV void turn_wait(int id) { if (TURNS) asm volatile("bar.sync %0, 256;" ::"r"(id) : "memory"); }
DEV void turn_pass(int id) { if (TURNS) asm volatile("bar.arrive %0, 256;" ::"r"(id) : "memory"); }
DEV void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int N>
DEV void mma_wait(float (&d)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(d[i])::"memory");
}

#define ACC4(C, i) C(d[i]), C(d[i + 1]), C(d[i + 2]), C(d[i + 3])
#define ACC28(C, i) \
  ACC4(C, i), ACC4(C, i + 4), ACC4(C, i + 8), ACC4(C, i + 12), ACC4(C, i + 16), ACC4(C, i + 20), ACC4(C, i + 24)
#define READ_WRITE(x) "+f"(x)
#define WRITE_ONLY(x) "=f"(x)
#define REGS28 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27"
#define REGS56 REGS28 ",%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41," \
                      "%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55"
#define MMA56 "wgmma.mma_async.sync.aligned.m64n56k16.f32.f16.f16 {" REGS28 "}, {%28,%29,%30,%31}, %32, p, 1, 1, 0;\n}"
#define MMA112 "wgmma.mma_async.sync.aligned.m64n112k16.f32.f16.f16 {" REGS56 "}, {%56,%57,%58,%59}, %60, p, 1, 1, 0;\n}"
#define OVERWRITE "{\n.reg .pred p;\nsetp.ne.b32 p, 0, 0;\n"
#define ACCUMULATE "{\n.reg .pred p;\nsetp.eq.b32 p, 0, 0;\n"
#define OPERANDS "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b)

template <bool FIRST>
DEV void mma(float (&d)[28], const uint4& a, uint64_t b) {
  if constexpr (FIRST) asm volatile(OVERWRITE MMA56 : ACC28(WRITE_ONLY, 0) : OPERANDS);
  else asm volatile(ACCUMULATE MMA56 : ACC28(READ_WRITE, 0) : OPERANDS);
}
template <bool FIRST>
DEV void mma(float (&d)[56], const uint4& a, uint64_t b) {
  if constexpr (FIRST) asm volatile(OVERWRITE MMA112 : ACC28(WRITE_ONLY, 0), ACC28(WRITE_ONLY, 28) : OPERANDS);
  else asm volatile(ACCUMULATE MMA112 : ACC28(READ_WRITE, 0), ACC28(READ_WRITE, 28) : OPERANDS);
}

// Issues one or two conv rows. No swizzle: the leading offset is a plane, the stride offset is 128 bytes.
template <int N>
DEV void conv_rows(float (&d)[N], const uint4 (&w)[27], uint32_t addr) {
  const uint32_t lo = ((addr & 0x3FFFF) >> 4) | ((PLANE >> 4) << 16);
  constexpr uint64_t HI = 8ull << 32;
  mma_fence();
  mma<true>(d, w[0], HI | lo);
#pragma unroll
  for (int k = 1; k < 27; k++) {
    const uint32_t offset = (k / 9) * 57 + (k / 3) % 3 + (k % 3) * (2 * PLANE >> 4);
    mma<false>(d, w[k], HI | (uint32_t)(lo + offset));
  }
  mma_commit();
}

// Horizontal 3-maximum for pooled column 4 i + t and channel half h, in the row that starts at n = 0 ...
template <int N>
DEV float pool_first(const float (&d)[N], int i, int h, bool lead, int next_lane) {
  const int a = 4 * i + 2 * h, b = i < 6 ? a + 4 : a;
  const float own = d[a], wrapped = d[b];
  return fmaxf(fmaxf(own, d[a + 1]), __shfl_sync(0xffffffffu, lead ? wrapped : own, next_lane));
}
// ... and in the row that starts at n = 57.
DEV float pool_second(const float (&d)[56], int i, int h, bool lead, int next_lane) {
  const int a = 28 + 4 * i + 2 * h, b = i < 6 ? a + 4 : a;
  const float own = fmaxf(d[a], d[a + 1]), wrapped = fmaxf(d[b], d[b + 1]);
  return fmaxf(d[a + 1], __shfl_sync(0xffffffffu, lead ? wrapped : own, next_lane));
}

DEV uint32_t pack(float lo, float hi) {
  uint32_t r;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
  return r;
}
DEV void store8(uint32_t addr, uint32_t a, uint32_t b) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(addr), "r"(a), "r"(b) : "memory");
}

// A block owns n1 pooled rows of one image from row p0, then n2 rows from the top of the next image.
struct Work {
  int img, p0, n1, n2;
};
struct Chunk {
  int img, row, first_valid;  // input rows row..row+7; rows below first_valid are not needed
};
DEV Chunk get_chunk(const Work& wk, int q) {
  const bool second = q >= wk.n1 + 2;
  Chunk c;
  c.img = wk.img + (second ? 1 : 0);
  c.row = 8 * (second ? q - wk.n1 - 3 : wk.p0 - 1 + q) + 2;
  c.first_valid = max(0, q == 0 ? c.row + 4 : c.row);
  return c;
}
DEV void prefetch_chunk(const float* x, const Work& wk, int q, int channel) {
  const Chunk c = get_chunk(wk, q);
  const uint32_t bytes = (min(c.row + 8, 224) - c.first_valid) * 896;
  const float* p = x + (c.img * 3 + channel) * IMG + c.first_valid * 224;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(p), "r"(bytes) : "memory");
}

__global__ void __launch_bounds__(384, 1)
conv_pool_kernel(const float* __restrict__ x, const uint4* __restrict__ weights, const float2* __restrict__ affine,
                 float* __restrict__ y) {
  extern __shared__ __align__(128) uint8_t smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const int tid = threadIdx.x, lane = tid & 31;
  const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);

  const int r0 = blockIdx.x * POOLED_ROWS / GRID, r1 = (blockIdx.x + 1) * POOLED_ROWS / GRID;
  Work wk;
  wk.img = r0 / 27;
  wk.p0 = r0 % 27;
  wk.n1 = min(r1 - r0, 27 - wk.p0);
  wk.n2 = r1 - r0 - wk.n1;

  if (tid < 6) prefetch_chunk(x, wk, tid / 3, tid % 3);
  if (tid == 32) {
    for (int i = 0; i < RING; i++) {
      bar_init(base + FULL + 8 * i, 128);
      bar_init(base + EMPTY + 8 * i, 8);
    }
  }
  __syncthreads();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 88;");
    // The left and right padding is written once.
    constexpr int RING_ROWS = 2 * (RING + 1);
    if (tid < 6 * RING_ROWS) {
      const uint32_t a = base + (tid / RING_ROWS) * PLANE + (tid % RING_ROWS) * ROW;
      store8(a, 0, 0);
      store8(a + ROW - 8, 0, 0);
    }
    const int chunks = wk.n1 + 2 + (wk.n2 ? wk.n2 + 2 : 0);
    const int j = tid & 63, yl = tid >> 6;
    const bool active = j < 56, flip = (j & 8) != 0;  // flipping the order of the stores avoids bank conflicts
    const uint32_t dst = base + yl * ROW + 16 * j + 8;
    int fetched = 2;
#pragma unroll 1
    for (int q = 0; q < chunks; q++) {
      const Chunk c = get_chunk(wk, q);
      const int row = c.row + 4 * yl;
      const float4* src = reinterpret_cast<const float4*>(x) + (c.img * 3 * (IMG / 4) + row * 56 + j);
      float4 v[6][2];
#pragma unroll
      for (int p = 0; p < 6; p++) {
        const int r = row + 2 * (p & 1);
        v[p][0] = v[p][1] = make_float4(0.f, 0.f, 0.f, 0.f);
        if (active && r >= c.first_valid && r < 224) {
          v[p][0] = __ldcs(src + (p >> 1) * (IMG / 4) + (p & 1) * 112);
          v[p][1] = __ldcs(src + (p >> 1) * (IMG / 4) + (p & 1) * 112 + 56);
        }
      }
      if (q > 0) {
#pragma unroll 1
        for (; fetched <= q + AHEAD && fetched < chunks; fetched++)
          if (lane == 0 && warp < 3) prefetch_chunk(x, wk, fetched, warp);
      }
      const uint32_t slot = q & (RING - 1);
      bar_wait(base + EMPTY + 8 * slot, ((q / RING) & 1) ^ 1);
      if (active) {
        const uint32_t a0 = dst + slot * CHUNK + (flip ? 8 : 0), a1 = dst + slot * CHUNK + (flip ? 0 : 8);
#pragma unroll
        for (int p = 0; p < 6; p++) {
          const uint32_t l0 = pack(v[p][0].x, v[p][0].y), l1 = pack(v[p][1].x, v[p][1].y);
          const uint32_t h0 = pack(v[p][0].z, v[p][0].w), h1 = pack(v[p][1].z, v[p][1].w);
          const uint32_t f0 = flip ? h0 : l0, f1 = flip ? h1 : l1, s0 = flip ? l0 : h0, s1 = flip ? l1 : h1;
          store8(a0 + p * PLANE, f0, f1);
          store8(a1 + p * PLANE, s0, s1);
          if (slot == 0) {
            store8(a0 + p * PLANE + RING * CHUNK, f0, f1);
            store8(a1 + p * PLANE + RING * CHUNK, s0, s1);
          }
        }
      }
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      bar_arrive(base + FULL + 8 * slot);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 208;");
    const int cw = warp - 4;  // owns channels 16 cw .. 16 cw + 15; the last two warps are padding
    const bool real = cw < 6;
    const int me = 1 + (cw >> 2), other = 3 - me;
    uint4 w[27];
#pragma unroll
    for (int k = 0; k < 27; k++) {
      w[k] = make_uint4(0, 0, 0, 0);
      if (real) w[k] = __ldg(weights + (cw * 27 + k) * 32 + lane);
    }
    const int channel = real ? 16 * cw + (lane >> 2) : 0;
    const float2 af0 = __ldg(affine + channel), af1 = __ldg(affine + channel + 8);  // scale, bias
#pragma unroll
    for (int k = 0; k < 27; k++) asm volatile("" : "+r"(w[k].x), "+r"(w[k].y), "+r"(w[k].z), "+r"(w[k].w)::"memory");

    const bool lead = (lane & 3) == 0;
    const int next_lane = (lane & 28) | ((lane + 1) & 3);
    float* stage = reinterpret_cast<float*>(smem + OFF_STAGE) + (real ? cw : 0) * (16 * 28);
    float* mine = stage + (lane >> 2) * 28 + (lane & 3);
    auto wait_chunk = [&](uint32_t n) { bar_wait(base + FULL + 8 * (n % RING), (n / RING) & 1); };
    auto free_chunk = [&](uint32_t n) { bar_release(base + EMPTY + 8 * (n % RING), lane); };
    if (me == 2) turn_pass(1);

    uint32_t q = 0;
    const int segments = wk.n2 ? 2 : 1;
#pragma unroll 1
    for (int seg = 0; seg < segments; seg++) {
      const int rows = seg ? wk.n2 : wk.n1;
      int out = ((wk.img + seg) * 96 + 16 * cw) * 729 + (seg ? 0 : wk.p0) * 27;
      float carry[7][2];
      {  // The top conv row of the first window.
        float d[28];
        wait_chunk(q);
        wait_chunk(q + 1);
        turn_wait(me);
        conv_rows(d, w, base + (q % RING) * CHUNK + ROW);
        turn_pass(other);
        mma_wait(d);
        free_chunk(q);
        q++;
#pragma unroll
        for (int i = 0; i < 7; i++) {
          carry[i][0] = pool_first(d, i, 0, lead, next_lane);
          carry[i][1] = pool_first(d, i, 1, lead, next_lane);
        }
      }
#pragma unroll 1
      for (int p = 0; p < rows; p++) {
        float d[56];
        wait_chunk(q + 1);
        turn_wait(me);
        conv_rows(d, w, base + (q % RING) * CHUNK);
        turn_pass(other);
        mma_wait(d);
        free_chunk(q);
        q++;
        if (real) {
          float top[7][2];
#pragma unroll
          for (int i = 0; i < 7; i++) {
#pragma unroll
            for (int h = 0; h < 2; h++) top[i][h] = fmaxf(carry[i][h], pool_first(d, i, h, lead, next_lane));
          }
#pragma unroll
          for (int i = 0; i < 7; i++) {
#pragma unroll
            for (int h = 0; h < 2; h++) carry[i][h] = pool_second(d, i, h, lead, next_lane);
          }
#pragma unroll
          for (int i = 0; i < 7; i++) {
            mine[4 * i] = fmaxf(fmaf(fmaxf(top[i][0], carry[i][0]), af0.x, af0.y), 0.f);
            mine[4 * i + 8 * 28] = fmaxf(fmaf(fmaxf(top[i][1], carry[i][1]), af1.x, af1.y), 0.f);
          }
          __syncwarp();
          if (lane < 27) {
            float r[16];
#pragma unroll
            for (int c = 0; c < 16; c++) r[c] = stage[c * 28 + lane];
            float* dst = y + (out + lane);
#pragma unroll
            for (int c = 0; c < 16; c++) dst[c * 729] = r[c];
          }
          __syncwarp();
        }
        out += 27;
      }
      free_chunk(q);
      q++;
    }
    if (me == 1) turn_wait(1);  // absorb the last pass
  }
}

extern "C" void conv_pool(const float* x, const void* weights, const void* affine, float* y, cudaStream_t stream) {
  cudaFuncSetAttribute(conv_pool_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
  conv_pool_kernel<<<GRID, 384, SMEM_BYTES, stream>>>(x, (const uint4*)weights, (const float2*)affine, y);
}
