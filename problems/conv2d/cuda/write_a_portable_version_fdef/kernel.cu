// Portable persistent space-to-depth convolution: 57x57 cells of 48 values, 3x3 taps, FP16 mma.sync.
// A block slides down a range of cell rows. Each of its 8 warps owns 32 pixels x 24 channels and keeps
// its weights in registers; one ldmatrix fragment feeds the three output rows that use the cell row.
// Input arrives by cp.async (3 stages) and is converted to FP16 on chip. Output goes through a
// [96][128] ring and leaves as aligned float4 stores. Half of the warps move data while the others multiply.
// arch: sm_80
// tune: STAGGER = 1, 0, 2
// tune: STREAM_OUT = 0, 1
// tune: STAGES = 3, 2
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cstdint>

constexpr int THREADS = 256, LOADERS = 224, PLANE = 3025;
constexpr int CELL_ROWS = 100 * 57;
constexpr int CHUNK = 57 * 16, SLOT = 6 * CHUNK;  // a chunk holds two input lines as 57 cells of 8 halves
constexpr int RAW_CHANNEL = LOADERS * 16, RAW_STAGE = 3 * RAW_CHANNEL;
constexpr int PITCH = 132;  // floats in a row of the output ring: 128 positions, the bias, the scale
constexpr int OFF_IN = 96 * PITCH * 4, OFF_RAW = OFF_IN + 2 * SLOT + 64;
constexpr int SMEM_BYTES = OFF_RAW + STAGES * RAW_STAGE;
static_assert(SMEM_BYTES <= 99 * 1024, "shared memory budget");

#define DEV __device__ __forceinline__

DEV uint32_t pack(float lo, float hi) {
  uint32_t r;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
  return r;
}
DEV void load_fragment(uint32_t (&a)[4], uint32_t addr) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3]) : "r"(addr) : "memory");
}
// d = a b + c
DEV void mma16(float (&d)[4], const uint32_t (&a)[4], uint2 b, const float (&c)[4]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%11,%12,%13};"
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y), "f"(c[0]), "f"(c[1]), "f"(c[2]), "f"(c[3]));
}
// d += the first half of a b
DEV void mma8(float (&d)[4], const uint32_t (&a)[4], uint32_t b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(b));
}

// Starts the copy of cell row g (image * 57 + row). A thread takes one float4 of each channel.
DEV void fetch(const float* x, uint32_t base, int g, int end) {
  const int tid = threadIdx.x;
  if (g < end && tid < LOADERS) {
    const int image = (unsigned)g / 57, row = 4 * (g - image * 57) - 2 + ((tid >> 3) & 3);
    const bool valid = (unsigned)row < 224u;
    const float* src = x + ((image * 3 * 224 + (valid ? row : 0)) * 224 + (tid & ~31) + 4 * (tid & 7));
    const uint32_t dst = base + OFF_RAW + ((unsigned)g % STAGES) * RAW_STAGE + tid * 16;
#pragma unroll
    for (int c = 0; c < 3; c++)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                   ::"r"(dst + c * RAW_CHANNEL), "l"(src + c * 224 * 224), "r"(valid ? 16 : 0) : "memory");
  }
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Converts what this thread fetched of cell row g. Line 3 * row + channel goes to chunk line / 2.
// A cell is [column pair][line % 2][column]; a float4 spans the end of one cell and the start of the next.
DEV void convert(uint8_t* smem, int g) {
  const int tid = threadIdx.x;
  asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
  if (tid < LOADERS) {
    const uint8_t* src = smem + OFF_RAW + ((unsigned)g % STAGES) * RAW_STAGE + tid * 16;
    float4 v[3];
#pragma unroll
    for (int c = 0; c < 3; c++) v[c] = *reinterpret_cast<const float4*>(src + c * RAW_CHANNEL);
    uint8_t* cell = smem + OFF_IN + (g & 1) * SLOT + ((tid >> 5) * 8 + (tid & 7)) * 16 + 8;
#pragma unroll
    for (int c = 0; c < 3; c++) {
      const int line = 3 * ((tid >> 3) & 3) + (c & 1);
      uint32_t* dst = reinterpret_cast<uint32_t*>(cell + ((line >> 1) + (c >> 1)) * CHUNK + (line & 1) * 4);
      dst[0] = pack(v[c].x, v[c].y);
      dst[2] = pack(v[c].z, v[c].w);
    }
  }
}

// The ring row of channel c0 + 16 k is ring_row(c0) + ring_step(k).
DEV int ring_row(int c0) { return 24 * (c0 & 3) + 2 * (c0 >> 2); }
DEV int ring_step(int k) { return 8 * (k >> 1) + (k & 1); }

// Stores the output row that cell row g completed. Half a warp takes channels c0, c0 + 16, ...
// What lies past the last 64-byte boundary is carried into the next row.
DEV void drain(const float* ring, float* y, int g, int begin, int end) {
  if (g < begin) return;
  const int image = (unsigned)g / 57, oy = g - image * 57 - 2;
  if (oy < 0) return;
  const int c0 = threadIdx.x >> 4, l = threadIdx.x & 15;
  const bool first = oy == 0 || g == begin, last = oy == 54 || g == end - 1;
  const int p0 = oy * 55, p1 = p0 + 55;
  const int from = first ? p0 : p0 - ((p0 + c0) & 15), to = last ? p1 : p1 - ((p1 + c0) & 15);
  const float* mine = ring + ring_row(c0) * PITCH;
  float* out = y + (image * 96 + c0) * PLANE;
  const float scale = mine[129];
  if (!first && !last) {
    const int p = from + 4 * l;
    if (p < to) {
      const float* src = mine + ((p + (c0 & 3)) & 127);
#pragma unroll
      for (int k = 0; k < 6; k++) {
        const float4 v = *reinterpret_cast<const float4*>(src + ring_step(k) * PITCH);
        const float b = mine[ring_step(k) * PITCH + 128];
        const float4 r = make_float4(fmaf(v.x, scale, b), fmaf(v.y, scale, b), fmaf(v.z, scale, b), fmaf(v.w, scale, b));
        float4* dst = reinterpret_cast<float4*>(out + p + 16 * k * PLANE);
#if STREAM_OUT
        __stcs(dst, r);
#else
        *dst = r;
#endif
      }
    }
  } else {  // the unaligned ends of a run
#pragma unroll 1
    for (int p = from + l; p < to; p += 16) {
      const float* src = mine + ((p + (c0 & 3)) & 127);
#pragma unroll
      for (int k = 0; k < 6; k++)
        out[p + 16 * k * PLANE] = fmaf(src[ring_step(k) * PITCH], scale, mine[ring_step(k) * PITCH + 128]);
    }
  }
}

__global__ void __launch_bounds__(THREADS, 1)
conv_kernel(const float* __restrict__ x, const uint2* __restrict__ weights, const float* __restrict__ bias,
            float* __restrict__ y) {
  extern __shared__ __align__(128) uint8_t smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  float* ring = reinterpret_cast<float*>(smem);
  const int tid = threadIdx.x, lane = tid & 31;
  const int warp = __shfl_sync(~0u, tid >> 5, 0);
  const int group = warp & 3, side = warp >> 2;  // channels group + 4 i, pixels from 32 * side

  // The block stores the rows completed by cell rows [begin, end), and starts two cell rows earlier.
  const int begin = 2 + blockIdx.x * (CELL_ROWS - 2) / gridDim.x;
  const int end = 2 + (blockIdx.x + 1) * (CELL_ROWS - 2) / gridDim.x;
#pragma unroll
  for (int s = 0; s < STAGES; s++) fetch(x, base, begin - 2 + s, end);

  // Column 2q + e of tile n is channel 32n + 16e + 4q + group.
  uint2 w[3][3][9];
#pragma unroll
  for (int n = 0; n < 3; n++)
#pragma unroll
    for (int dy = 0; dy < 3; dy++)
#pragma unroll
      for (int j = 0; j < 9; j++) w[n][dy][j] = __ldg(weights + (group * 81 + n * 27 + dy * 9 + j) * 32 + lane);

  if (tid < 96) {
    float* row = ring + (ring_row(tid & 15) + ring_step(tid >> 4)) * PITCH;
    row[128] = bias[tid];
    row[129] = bias[96];
  }
  if (tid < 24)  // the left and right padding of all 12 chunks stays zero
    *reinterpret_cast<uint2*>(smem + OFF_IN + (tid >> 1) * CHUNK + (tid & 1) * (CHUNK - 8)) = make_uint2(0, 0);
  convert(smem, begin - 2);
  fetch(x, base, begin - 2 + STAGES, end);
  __syncthreads();

  // Output rows that have seen one and two of their three cell rows.
  float one[2][3][4], two[2][3][4];
#pragma unroll
  for (int m = 0; m < 2; m++)
#pragma unroll
    for (int n = 0; n < 3; n++)
#pragma unroll
      for (int i = 0; i < 4; i++) one[m][n][i] = two[m][n][i] = 0.f;

  const bool move_first = STAGGER == 1 ? side == 1 : STAGGER == 2;
  const uint32_t a_base = base + OFF_IN + (side * 32 + (lane & 15)) * 16 + (lane >> 4) * CHUNK;
  const int px = side * 32 + (lane >> 2);
  float* mine = ring + (24 * group + 2 * (lane & 3)) * PITCH;

  auto move_data = [&](int g) {
    if (g + 1 < end) {
      convert(smem, g + 1);
      fetch(x, base, g + 1 + STAGES, end);
    }
    drain(ring, y, g - 1, begin, end);
    __syncwarp();
  };

#pragma unroll 1
  for (int g = begin - 2; g < end; g++) {
    if (move_first) move_data(g);

    const int oy = (int)((unsigned)g % 57) - 2;
    const int limit = (oy >= 0 && g >= begin) ? 55 : 0;
    const uint32_t a_addr = a_base + (g & 1) * SLOT;
#pragma unroll
    for (int m = 0; m < 2; m++) {
      float done[3][4];
      const float zero[4] = {0.f, 0.f, 0.f, 0.f};
#pragma unroll
      for (int j = 0; j < 9; j++) {  // j = 3 * chunk pair + dx
        uint32_t a[4];
        load_fragment(a, a_addr + m * 256 + (j / 3) * 2 * CHUNK + (j % 3) * 16);
#pragma unroll
        for (int n = 0; n < 3; n++) {
          if (j == 0) {  // the first product also moves each row on by one place
            mma16(done[n], a, w[n][2][j], two[m][n]);
            mma16(two[m][n], a, w[n][1][j], one[m][n]);
            mma16(one[m][n], a, w[n][0][j], zero);
          } else {
            if (j < 6) mma16(done[n], a, w[n][2][j], done[n]);
            else mma8(done[n], a, w[n][2][j].x);  // the last chunk meets only the empty 12th filter row
            mma16(two[m][n], a, w[n][1][j], two[m][n]);
            mma16(one[m][n], a, w[n][0][j], one[m][n]);
          }
        }
      }
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const int p = px + 16 * m + 8 * h;
        float* dst = mine + ((oy * 55 + p + group) & 127);
        if (p < limit) {
#pragma unroll
          for (int n = 0; n < 3; n++) {
            dst[8 * n * PITCH] = done[n][2 * h];
            dst[(8 * n + 1) * PITCH] = done[n][2 * h + 1];
          }
        }
      }
    }

    if (!move_first) move_data(g);
    __syncthreads();
  }
  drain(ring, y, end - 1, begin, end);
}

extern "C" void conv(const float* x, const void* weights, const float* bias, float* y, cudaStream_t stream) {
  int device = 0, sms = 1;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
  cudaFuncSetAttribute(conv_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
  conv_kernel<<<sms < 1024 ? sms : 1024, THREADS, SMEM_BYTES, stream>>>(x, (const uint2*)weights, bias, y);
}
