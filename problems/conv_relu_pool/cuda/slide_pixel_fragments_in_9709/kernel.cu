// Fused 11x11/4 convolution + ReLU + 3x3/2 max-pool in one persistent kernel.
// A block runs two strips of pooled rows, each with a producer and a consumer warpgroup.
// TMA brings slots of 4 input rows x 3 channels; producers convert them to FP16 in ldmatrix order.
// Consumers keep a sliding window of three slots in registers, so that one conv row is 25 back-to-back
// wgmma m64n96k16 (A = pixels, B = resident weights, K = 400). They take turns on the tensor cores.
// Pooling is done in half2; a pooled row is staged after an even conv row and stored after the next odd one.
// arch: sm_90a
// tune: PINGPONG = 1, 0
// tune: PASS_AT = 22, 25, 18
// tune: EVICT = 1, 0
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cuda.h>
#include <cstdint>

constexpr int BLOCKS = 132, POOLED_ROWS = 2700;
constexpr int W_BYTES = 25 * 3072;
constexpr int RAW = 12 * 896, STAGES = 3;                         // FP32 staging
constexpr int PITCH = 544, GROUP = 4 * PITCH, SLOT = 3 * GROUP;   // FP16 ring of 4 slots
constexpr int TILE_PITCH = 160, TILE = 48 * TILE_PITCH;           // pooled row, 48 channel pairs
constexpr int OFF_RAW = W_BYTES;
constexpr int OFF_RING = OFF_RAW + 2 * STAGES * RAW;
constexpr int OFF_TILE = OFF_RING + 2 * 4 * SLOT;
constexpr int OFF_BIAS = OFF_TILE + 4 * TILE;
constexpr int OFF_BAR = OFF_BIAS + 512;  // 128 bytes a strip
constexpr int BAR_EMPTY = 32, BAR_RAW = 64, BAR_WEIGHTS = 96;
constexpr int SMEM = OFF_BAR + 256;
static_assert(SMEM <= 232448, "shared memory");

#define DEV __device__ __forceinline__

// ---------------------------------------------------------------- barriers and memory
DEV void bar_init(uint32_t bar, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}
DEV void warp_arrive(uint32_t bar) {
  __syncwarp();
  asm volatile("{\n.reg .pred p;\nsetp.eq.u32 p, %1, 0;\n@p mbarrier.arrive.shared::cta.b64 _, [%0];\n}"
               ::"r"(bar), "r"(threadIdx.x & 31) : "memory");
}
DEV void bar_expect(uint32_t bar, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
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
DEV void group_sync(int id) { asm volatile("bar.sync %0, 128;" ::"r"(id) : "memory"); }
DEV void take_turn(int strip) { asm volatile("bar.sync %0, 256;" ::"r"(3 + strip) : "memory"); }
DEV void pass_turn(int strip) { asm volatile("bar.arrive %0, 256;" ::"r"(4 - strip) : "memory"); }

DEV void bulk_load(uint32_t dst, const void* src, int bytes, uint32_t bar) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(dst), "l"(src), "r"(bytes), "r"(bar) : "memory");
}
DEV uint32_t lds32(uint32_t a) {
  uint32_t v;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(v) : "r"(a) : "memory");
  return v;
}
DEV void ldmatrix(uint32_t* a, uint32_t addr) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3]) : "r"(addr) : "memory");
}
DEV uint32_t pack(float lo, float hi) {
  uint32_t r;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
  return r;
}
DEV uint32_t max2(uint32_t a, uint32_t b) {
  uint32_t r;
  asm("max.f16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
  return r;
}
DEV float2 unpack(uint32_t v) {
  float2 f;
  asm("{\n.reg .b16 lo, hi;\nmov.b32 {lo, hi}, %2;\ncvt.f32.f16 %0, lo;\ncvt.f32.f16 %1, hi;\n}"
      : "=f"(f.x), "=f"(f.y) : "r"(v));
  return f;
}
// A word is a pair of padded columns. Its 16 bytes hold that pair for the four lines of a group.
DEV uint32_t word_offset(int word) { return (word & 3) * PITCH + (word >> 2) * 16; }

// ---------------------------------------------------------------- products
#define ACC8(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define ACC48(c) ACC8(c, 0), ACC8(c, 8), ACC8(c, 16), ACC8(c, 24), ACC8(c, 32), ACC8(c, 40)
#define READ_WRITE(v) "+f"(v)
#define WRITE_ONLY(v) "=f"(v)
#define MMA_N96                                                                          \
  "{\n.reg .pred p;\n.reg .b64 desc;\nsetp.ne.b32 p, %54, 0;\nmov.b64 desc, {%52, %53};\n" \
  "wgmma.mma_async.sync.aligned.m64n96k16.f32.f16.f16 "                                  \
  "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "              \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "     \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47}, "    \
  "{%48, %49, %50, %51}, desc, p, 1, 1, 0;\n}"

// B is K-major without swizzle: leading offset 128 bytes, stride offset 256 bytes.
DEV void wgmma_first(float (&d)[48], const uint32_t* a, uint32_t desc) {
  asm volatile(MMA_N96 : ACC48(WRITE_ONLY)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(desc), "r"(16), "r"(0));
}
DEV void wgmma_add(float (&d)[48], const uint32_t* a, uint32_t desc) {
  asm volatile(MMA_N96 : ACC48(READ_WRITE)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(desc), "r"(16), "r"(1));
}

// ---------------------------------------------------------------- strips
// A strip covers at most two images: count0 pooled rows of the first, count1 of the second.
struct Strip {
  int image, row0, count0, count1;
  DEV explicit Strip(int strip) {
    const int lo = blockIdx.x * POOLED_ROWS / BLOCKS, hi = (blockIdx.x + 1) * POOLED_ROWS / BLOCKS;
    int mid = (lo + hi + 1) >> 1;
    if (lo / 27 != (mid - 1) / 27) mid = (lo + hi) >> 1;
    const int first = strip ? mid : lo, length = strip ? hi - mid : mid - lo;
    image = first / 27;
    row0 = first - image * 27;
    count0 = min(length, 27 - row0);
    count1 = length - count0;
  }
  DEV int conv_rows() const { return 2 * count0 + 1 + (count1 ? 2 * count1 + 1 : 0); }
  DEV int slots() const { return 2 * count0 + 3 + (count1 ? 2 * count1 + 3 : 0); }
};

DEV void fetch_slot(const CUtensorMap* map, uint32_t base, int strip, const Strip& s, int i, int stage) {
  const int slots0 = 2 * s.count0 + 3;
  const bool second = i >= slots0;
  const int row = 4 * (second ? i - slots0 : 2 * s.row0 + i) - 2;
  const int plane = 3 * (s.image + (second ? 1 : 0));
  const uint32_t bar = base + OFF_BAR + strip * 128 + BAR_RAW + 8 * stage;
  // The first three slots are read again by the neighbouring strip; the rest is evicted first.
  const uint64_t policy = (EVICT && i >= 3) ? 0x12F0000000000000ull : 0x1000000000000000ull;
  bar_expect(bar, RAW);
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%3, %4, %5}], [%2], %6;"
      ::"r"(base + OFF_RAW + (strip * STAGES + stage) * RAW), "l"(map), "r"(bar), "r"(0), "r"(row), "r"(plane),
      "l"(policy) : "memory");
}

// A thread owns one word; word 0 and words 113..127 are zero padding.
DEV void produce(const CUtensorMap* map, uint32_t base, int strip) {
  const Strip s(strip);
  const int tid = threadIdx.x & 127, total = s.slots();
  const bool live = tid >= 1 && tid <= 112;
  const uint32_t bars = base + OFF_BAR + strip * 128;
  const uint32_t src = base + OFF_RAW + strip * (STAGES * RAW) + 8 * min(max(tid - 1, 0), 111);
  const uint32_t dst = base + OFF_RING + strip * (4 * SLOT) + word_offset(tid);
  int stage = 0, phase = 0;
#pragma unroll 1
  for (int i = 0; i < total; i++) {
    bar_wait(bars + BAR_RAW + 8 * stage, phase);
    float2 v[12];
#pragma unroll
    for (int l = 0; l < 12; l++)  // line = 3 * row + channel
      asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(v[l].x), "=f"(v[l].y)
                   : "r"(src + stage * RAW + ((l % 3) * 4 + l / 3) * 896) : "memory");
    uint32_t h[12];
#pragma unroll
    for (int l = 0; l < 12; l++) h[l] = live ? pack(v[l].x, v[l].y) : 0u;

    const int slot = i & 3;
    if (i >= 4) bar_wait(bars + BAR_EMPTY + 8 * slot, ((i >> 2) & 1) ^ 1);
#pragma unroll
    for (int j = 0; j < 3; j++)
      asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};"
                   ::"r"(dst + slot * SLOT + j * GROUP), "r"(h[4 * j]), "r"(h[4 * j + 1]), "r"(h[4 * j + 2]),
                   "r"(h[4 * j + 3]) : "memory");
    warp_arrive(bars + 8 * slot);

    group_sync(5 + strip);  // everyone has read this stage
    if (tid == 0 && i + STAGES < total) fetch_slot(map, base, strip, s, i + STAGES, stage);
    __syncwarp();
    if (++stage == STAGES) {
      stage = 0;
      phase ^= 1;
    }
  }
}

// MMA rows g and g + 8 of warp w are pixels 14w + 2g and 14w + 2g + 1.
struct Consumer {
  uint32_t bars, desc, frag0, frag1, tail0, tail1, tile_write, tile_read, bias;
  int strip, k, buffer, out;  // k: ring position of the current row's oldest slot
  float scale;
  float* y;

  DEV void wait_slot(int i) const { bar_wait(bars + 8 * (i & 3), (i >> 2) & 1); }
  DEV void release_slot(int i) const { warp_arrive(bars + BAR_EMPTY + 8 * (i & 3)); }

  template <int J>
  DEV void load_group(uint32_t (&a)[36], int i) const {
    const uint32_t offset = (i & 3) * SLOT + J * GROUP;
    ldmatrix(a + 12 * J, frag0 + offset);
    ldmatrix(a + 12 * J + 4, frag1 + offset);
    ldmatrix(a + 12 * J + 8, frag0 + offset + 16);
  }

  // Writes the staged pooled row: a warp takes 24 channels, a lane one column.
  DEV void flush() {
    group_sync(1 + strip);
    if ((threadIdx.x & 31) < 27) {
      uint32_t m[12];
      float b[24];
#pragma unroll
      for (int i = 0; i < 12; i++) m[i] = lds32(tile_read + buffer + i * TILE_PITCH);
#pragma unroll
      for (int i = 0; i < 24; i += 4)
        asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                     : "=f"(b[i]), "=f"(b[i + 1]), "=f"(b[i + 2]), "=f"(b[i + 3]) : "r"(bias + 4 * i) : "memory");
      float* dst = y + out;
#pragma unroll
      for (int i = 0; i < 12; i++) {
        const float2 f = unpack(m[i]);
        dst[(2 * i) * 729] = fmaxf(fmaf(f.x, scale, b[2 * i]), 0.f);
        dst[(2 * i + 1) * 729] = fmaxf(fmaf(f.y, scale, b[2 * i + 1]), 0.f);
      }
    }
    __syncwarp();
    out += 27;
    buffer ^= TILE;
  }

  DEV void row(uint32_t (&oldest)[36], uint32_t (&middle)[36], uint32_t (&newest)[36], uint32_t (&carry)[24], int r) {
    wait_slot(k + 2);
    load_group<2>(middle, k + 1);
    load_group<0>(newest, k + 2);
    load_group<1>(newest, k + 2);
    const uint32_t offset = ((k + 2) & 3) * SLOT;
    uint32_t tail[4];
    tail[0] = lds32(tail0 + offset);
    tail[1] = lds32(tail1 + offset);
    tail[2] = lds32(tail0 + offset + PITCH);
    tail[3] = lds32(tail1 + offset + PITCH);
    release_slot(k + 1);

    float acc[48];
    if (PINGPONG) take_turn(strip);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    wgmma_first(acc, oldest, desc);
#pragma unroll
    for (int i = 1; i < 9; i++) wgmma_add(acc, oldest + 4 * i, desc + i * 192);
#pragma unroll
    for (int i = 0; i < 9; i++) wgmma_add(acc, middle + 4 * i, desc + (9 + i) * 192);
#pragma unroll
    for (int i = 0; i < 6; i++) {
      if (PINGPONG && 18 + i == PASS_AT) pass_turn(strip);
      wgmma_add(acc, newest + 4 * i, desc + (18 + i) * 192);
    }
    wgmma_add(acc, tail, desc + 24 * 192);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    if (PINGPONG && PASS_AT == 25) pass_turn(strip);
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int i = 0; i < 48; i++) asm volatile("" : "+f"(acc[i])::"memory");
    if (!PINGPONG && strip == 0 && k == 0) pass_turn(0);
    k++;

    if (r & 1) {
#pragma unroll
      for (int i = 0; i < 24; i++) carry[i] = max2(carry[i], pack(acc[2 * i], acc[2 * i + 1]));
      if (r > 1) flush();
    } else {
      uint32_t left[12], m[12];
#pragma unroll
      for (int i = 0; i < 12; i++) {
        const uint32_t even = pack(acc[4 * i], acc[4 * i + 1]), odd = pack(acc[4 * i + 2], acc[4 * i + 3]);
        left[i] = max2(carry[2 * i], even);
        m[i] = max2(left[i], max2(carry[2 * i + 1], odd));
        carry[2 * i] = even;
        carry[2 * i + 1] = odd;
      }
      if (r > 0) {
#pragma unroll
        for (int i = 0; i < 12; i++) m[i] = max2(m[i], __shfl_down_sync(0xffffffffu, left[i], 4));
        if ((threadIdx.x & 31) < 28) {
#pragma unroll
          for (int i = 0; i < 12; i++)
            asm volatile("st.shared.u32 [%0], %1;" ::"r"(tile_write + buffer + 4 * i * TILE_PITCH), "r"(m[i]) : "memory");
        }
        __syncwarp();
      }
    }
  }
};

DEV void consume(float* y, uint32_t base, int strip) {
  const Strip s(strip);
  const int lane = threadIdx.x & 31, w = (threadIdx.x >> 5) & 3, g = lane >> 2, t = lane & 3;
  const uint32_t ring = base + OFF_RING + strip * (4 * SLOT), tile = base + OFF_TILE + strip * (2 * TILE);
  const int matrix_word = 28 * w + 4 * (lane & 7) + 2 * ((lane >> 3) & 1) + (lane >> 4);
  const int tail_word = 28 * w + 4 * g + 2 * t;

  Consumer c;
  c.bars = base + OFF_BAR + strip * 128;
  c.desc = ((base & 0x3FFFF) >> 4) | (8u << 16);
  c.frag0 = ring + word_offset(matrix_word);
  c.frag1 = ring + word_offset(matrix_word + 2);
  c.tail0 = ring + 2 * GROUP + word_offset(tail_word);
  c.tail1 = ring + 2 * GROUP + word_offset(tail_word + 2);
  c.tile_write = tile + t * TILE_PITCH + 4 * (7 * w + g);
  c.tile_read = tile + 12 * w * TILE_PITCH + 4 * lane;
  c.bias = base + OFF_BIAS + 96 * w;
  c.strip = strip;
  c.k = 0;
  c.buffer = 0;
  c.y = y;

  if (PINGPONG && strip == 1) pass_turn(1);
  bar_wait(base + OFF_BAR + BAR_WEIGHTS, 0);
  c.scale = __uint_as_float(lds32(base + OFF_BIAS + 384));
  if (!PINGPONG && strip == 1) take_turn(1);

#pragma unroll 1
  for (int segment = 0; segment < 2; segment++) {
    const int count = segment ? s.count1 : s.count0;
    if (count == 0) break;
    const int rows = 2 * count + 1;
    c.out = (s.image + segment) * (96 * 729) + (segment ? 0 : s.row0 * 27) + 24 * w * 729 + lane;

    uint32_t a0[36], a1[36], a2[36], carry[24];
#pragma unroll
    for (int i = 0; i < 24; i++) carry[i] = 0;
    c.wait_slot(c.k);
    c.load_group<0>(a0, c.k);
    c.load_group<1>(a0, c.k);
    c.load_group<2>(a0, c.k);
    c.release_slot(c.k);
    c.wait_slot(c.k + 1);
    c.load_group<0>(a1, c.k + 1);
    c.load_group<1>(a1, c.k + 1);

    int r = 0;
#pragma unroll 1
    while (true) {
      c.row(a0, a1, a2, carry, r);
      if (++r == rows) break;
      c.row(a1, a2, a0, carry, r);
      if (++r == rows) break;
      c.row(a2, a0, a1, carry, r);
      if (++r == rows) break;
    }
    c.release_slot(c.k + 1);  // the segment's last slot
    c.k += 2;
    c.flush();
  }

  if (PINGPONG) {  // both strips take the same number of turns
    const int extra = Strip(strip ^ 1).conv_rows() - s.conv_rows();
#pragma unroll 1
    for (int i = 0; i < extra; i++) {
      take_turn(strip);
      pass_turn(strip);
    }
    if (strip == 0) take_turn(0);
  }
}

__global__ void __launch_bounds__(512, 1)
conv_pool_kernel(const __grid_constant__ CUtensorMap map, const half* __restrict__ weights,
                 const float* __restrict__ bias, float* __restrict__ y) {
  extern __shared__ __align__(1024) unsigned char smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const int wg = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 7), 0);

  if (threadIdx.x < 32) {
    bar_init(base + OFF_BAR + 8 * threadIdx.x, (threadIdx.x & 15) < 8 ? 4 : 1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
    if (threadIdx.x == 0) {
      const Strip first(0), second(1);
      const uint32_t wbar = base + OFF_BAR + BAR_WEIGHTS;
#pragma unroll
      for (int i = 0; i < STAGES; i++) fetch_slot(&map, base, 0, first, i, i);
      bar_expect(wbar, W_BYTES + 512);
      bulk_load(base + OFF_BIAS, bias, 512, wbar);
#pragma unroll
      for (int i = 0; i < 5; i++) bulk_load(base + i * 15360, weights + i * 7680, 15360, wbar);
#pragma unroll
      for (int i = 0; i < STAGES; i++) fetch_slot(&map, base, 1, second, i, i);
    }
    __syncwarp();
  } else if (threadIdx.x < 37) {  // the blocks share the work of bringing the weights to L2
    const int line = blockIdx.x * 5 + (threadIdx.x - 32);
    if (line < W_BYTES / 128) asm volatile("prefetch.global.L2 [%0];" ::"l"(weights + line * 64));
  }
  __syncthreads();

  if (wg >= 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 48;");
    produce(&map, base, wg & 1);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 208;");
    consume(y, base, wg);
  }
}

extern "C" void conv_pool(const float* x, const half* weights, const float* bias, float* y, cudaStream_t stream) {
  static bool ready = false;
  if (!ready) {
    cudaFuncSetAttribute(conv_pool_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM);
    ready = true;
  }
  CUtensorMap map;
  cuuint64_t dims[3] = {224, 224, 300}, strides[2] = {224 * 4, 224 * 224 * 4};
  cuuint32_t box[3] = {224, 4, 3}, steps[3] = {1, 1, 1};
  cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 3, const_cast<float*>(x), dims, strides, box, steps,
                         CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE,
                         CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  conv_pool_kernel<<<BLOCKS, 512, SMEM, stream>>>(map, weights, bias, y);
}
