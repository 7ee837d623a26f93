// Residual add + RMSNorm at width 4096, with rows held in registers.
// Forward: one block a row (512 threads x 8 values, or 256 x 16). It saves h and rstd.
// Backward up to SPLIT rows: one launch with two independent roles. Row blocks make dx, and column blocks
// (32 columns, all rows) make dw. Above SPLIT: 132 persistent blocks walk the rows in reverse, two at a time with
// the next two in flight, and a small kernel sums their dw partials.
// Launches overlap by programmatic dependent launch. Only L2 prefetches come ahead of the wait.
// arch: sm_90a
// tune: SPLIT = 1024, 512
// tune: HINT = 2, 1, 0
// tune: PDL = 2, 1, 0
#include <cuda_runtime.h>
#include <cuda_bf16.h>
#include <cstdint>

constexpr int WIDTH = 4096;
constexpr int VECS = WIDTH / 8;  // 16-byte vectors in a row
constexpr int PARTS = 132;       // persistent blocks, and rows of the dw scratch
constexpr float INV_WIDTH = 1.0f / WIDTH;
constexpr unsigned FULL = 0xffffffffu;

#define DEV __device__ __forceinline__

DEV void release_next() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
DEV void wait_previous() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEV void prefetch(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p) : "memory"); }

DEV uint4 load_cached(const uint4* p) {
  uint4 v;
  asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p) : "memory");
  return v;
}
DEV uint4 load_l2(const uint4* p) {
  uint4 v;
  asm volatile("ld.global.cg.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p) : "memory");
  return v;
}
// HINT 1 makes single-use loads evict-first, and HINT 2 single-use stores too.
DEV uint4 load_once(const uint4* p) {
#if HINT >= 1
  uint4 v;
  asm volatile("ld.global.cs.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p) : "memory");
  return v;
#else
  return load_l2(p);
#endif
}
DEV void store_once(uint4* p, uint4 v) {
#if HINT >= 2
  __stcs(p, v);
#else
  *p = v;
#endif
}
DEV float load_float(const float* p) {
  float v;
  asm volatile("ld.global.f32 %0, [%1];" : "=f"(v) : "l"(p) : "memory");
  return v;
}
DEV float load_bf16(const unsigned short* p) {
  unsigned short v;
  asm volatile("ld.global.u16 %0, [%1];" : "=h"(v) : "l"(p) : "memory");
  return __uint_as_float((uint32_t)v << 16);
}

DEV void unpack(const uint4& v, float (&f)[8]) {
  f[0] = __uint_as_float(v.x << 16); f[1] = __uint_as_float(v.x & 0xffff0000u);
  f[2] = __uint_as_float(v.y << 16); f[3] = __uint_as_float(v.y & 0xffff0000u);
  f[4] = __uint_as_float(v.z << 16); f[5] = __uint_as_float(v.z & 0xffff0000u);
  f[6] = __uint_as_float(v.w << 16); f[7] = __uint_as_float(v.w & 0xffff0000u);
}
DEV uint32_t pack2(float lo, float hi) {
  uint32_t r;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
  return r;
}
DEV uint4 pack(const float (&f)[8]) {
  return make_uint4(pack2(f[0], f[1]), pack2(f[2], f[3]), pack2(f[4], f[5]), pack2(f[6], f[7]));
}
DEV uint32_t add2(uint32_t a, uint32_t b) {
  uint32_t r;
  asm("add.rn.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
  return r;
}

DEV float warp_sum(float s) {
#pragma unroll
  for (int o = 16; o > 0; o >>= 1) s += __shfl_xor_sync(FULL, s, o);
  return s;
}
template <int N>
DEV float sum_shared(const float* red) {
  float q[N / 4];
#pragma unroll
  for (int i = 0; i < N / 4; i++) {
    const float4 v = reinterpret_cast<const float4*>(red)[i];
    q[i] = (v.x + v.y) + (v.z + v.w);
  }
  float s = q[0];
#pragma unroll
  for (int i = 1; i < N / 4; i++) s += q[i];
  return s;
}
template <int T>
DEV float block_sum(float s, float* red) {
  s = warp_sum(s);
  if ((threadIdx.x & 31) == 0) red[threadIdx.x >> 5] = s;
  __syncthreads();
  return sum_shared<T / 32>(red);
}

// ---------------------------------------------------------------- forward

template <int T>
__global__ void __launch_bounds__(T, T == 512 ? 3 : 6)
forward_rows(const uint4* x, const uint4* res, const uint4* w, uint4* y, uint4* h, float* rstd) {
  constexpr int V = VECS / T;
  __shared__ __align__(16) float red[T / 32];
  const int t = threadIdx.x;
  const unsigned at = blockIdx.x * VECS + t;
  release_next();
  wait_previous();

  uint4 a[V], b[V], wv[V];
#pragma unroll
  for (int v = 0; v < V; v++) {
    a[v] = load_once(x + at + v * T);
    b[v] = load_once(res + at + v * T);
  }
#pragma unroll
  for (int v = 0; v < V; v++) wv[v] = load_cached(w + t + v * T);

  float s0 = 0.f, s1 = 0.f;
#pragma unroll
  for (int v = 0; v < V; v++) {
    a[v] = make_uint4(add2(a[v].x, b[v].x), add2(a[v].y, b[v].y), add2(a[v].z, b[v].z), add2(a[v].w, b[v].w));
    (h + at)[v * T] = a[v];
    float f[8];
    unpack(a[v], f);
#pragma unroll
    for (int k = 0; k < 8; k += 2) {
      s0 = fmaf(f[k], f[k], s0);
      s1 = fmaf(f[k + 1], f[k + 1], s1);
    }
  }
  const float r = rsqrtf(fmaf(block_sum<T>(s0 + s1, red), INV_WIDTH, 1e-6f));
  if (t == 0) rstd[blockIdx.x] = r;
#pragma unroll
  for (int v = 0; v < V; v++) {
    float f[8], g[8];
    unpack(a[v], f);
    unpack(wv[v], g);
#pragma unroll
    for (int k = 0; k < 8; k++) f[k] = (f[k] * r) * g[k];
    store_once(y + at + v * T, pack(f));
  }
}

// ---------------------------------------------------------------- backward, few rows

// dx of one row.
template <int T>
DEV void row_role(const uint4* dy, const uint4* dh, const uint4* h, const uint4* w, const float* rstd, uint4* dx,
                  int row, float* red) {
  constexpr int V = VECS / T;
  const int t = threadIdx.x;
  const unsigned at = row * VECS + t;
  if (row < 400) {  // later blocks cannot start before forward has ended
#pragma unroll
    for (int v = 0; v < V; v++) {
      prefetch(dy + at + v * T);
      prefetch(dh + at + v * T);
    }
  }
  wait_previous();

  uint4 a[V], b[V], c[V], wv[V];
  const float r = load_float(rstd + row);
#pragma unroll
  for (int v = 0; v < V; v++) {
    a[v] = load_l2(dy + at + v * T);
    b[v] = load_l2(h + at + v * T);
    wv[v] = load_cached(w + t + v * T);
  }
#pragma unroll
  for (int v = 0; v < V; v++) c[v] = load_once(dh + at + v * T);

  float g[V][8], xhat[V][8], s[2] = {0.f, 0.f};
#pragma unroll
  for (int v = 0; v < V; v++) {
    float wf[8];
    unpack(a[v], g[v]);
    unpack(b[v], xhat[v]);
    unpack(wv[v], wf);
#pragma unroll
    for (int k = 0; k < 8; k++) {
      g[v][k] *= wf[k];
      xhat[v][k] *= r;
      s[k & 1] = fmaf(g[v][k], xhat[v][k], s[k & 1]);
    }
  }
  const float m = -INV_WIDTH * block_sum<T>(s[0] + s[1], red);
#pragma unroll
  for (int v = 0; v < V; v++) {
    float o[8];
    unpack(c[v], o);
#pragma unroll
    for (int k = 0; k < 8; k++) o[k] = fmaf(r, fmaf(xhat[v][k], m, g[v][k]), o[k]);
    (dx + at)[v * T] = pack(o);
  }
}

// dw of 32 columns: 4 threads across, T / 4 row lanes, and U rows in flight a thread.
template <int T, int U>
DEV void column_role(const uint4* dy, const uint4* h, const float* rstd, __nv_bfloat16* dw, int rows, float* red) {
  constexpr int LANES = T / 4;
  const int t = threadIdx.x, lane = t & 31;
  const unsigned col = blockIdx.x * 4 + (t & 3);
  float acc[8];
#pragma unroll
  for (int k = 0; k < 8; k++) acc[k] = 0.f;
  wait_previous();

#pragma unroll 1
  for (int first = t >> 2; first < rows; first += LANES * U) {
    uint4 a[U], b[U];
    float r[U];
    const unsigned at = first * VECS + col;
#pragma unroll
    for (int u = 0; u < U; u++) {
      a[u] = b[u] = make_uint4(0, 0, 0, 0);
      r[u] = 0.f;
      if (first + u * LANES < rows) {
        a[u] = load_l2(dy + at + u * LANES * VECS);
        b[u] = load_l2(h + at + u * LANES * VECS);
        r[u] = load_float(rstd + first + u * LANES);
      }
    }
#pragma unroll
    for (int u = 0; u < U; u++) {
      float d[8], f[8];
      unpack(a[u], d);
      unpack(b[u], f);
#pragma unroll
      for (int k = 0; k < 8; k++) acc[k] = fmaf(d[k], f[k] * r[u], acc[k]);
    }
  }

  // Sum over the warp's 8 row lanes, halving the values at each step. A lane ends with element lane >> 2.
#pragma unroll
  for (int step = 0; step < 3; step++) {
    const int n = 4 >> step;
    const bool upper = (lane & (4 * n)) != 0;
#pragma unroll
    for (int k = 0; k < 4; k++) {
      if (k < n) {
        const float low = acc[k], high = acc[k + n];
        acc[k] = (upper ? high : low) + __shfl_xor_sync(FULL, upper ? low : high, 4 * n);
      }
    }
  }
  red[(t >> 5) * 32 + (lane & 3) * 8 + (lane >> 2)] = acc[0];
  __syncthreads();
  if (t < 32) {
    float s0 = 0.f, s1 = 0.f;
#pragma unroll
    for (int i = 0; i < T / 32; i += 2) {
      s0 += red[i * 32 + t];
      s1 += red[i * 32 + 32 + t];
    }
    dw[blockIdx.x * 32 + t] = __float2bfloat16(s0 + s1);
  }
}

// dw for at most 4 rows: one thread a column.
template <int T>
DEV void tiny_column_role(const uint4* dy, const uint4* h, const float* rstd, __nv_bfloat16* dw, int rows) {
  const int col = blockIdx.x * T + threadIdx.x;
  const unsigned short* dp = reinterpret_cast<const unsigned short*>(dy) + col;
  const unsigned short* hp = reinterpret_cast<const unsigned short*>(h) + col;
  prefetch(dp);
  wait_previous();
  float d[4], f[4], r[4];
#pragma unroll
  for (int u = 0; u < 4; u++) {
    const int row = min(u, rows - 1);
    d[u] = load_bf16(dp + row * WIDTH);
    f[u] = load_bf16(hp + row * WIDTH);
    r[u] = load_float(rstd + row);
  }
  float s = 0.f;
#pragma unroll
  for (int u = 0; u < 4; u++) s = fmaf(u < rows ? d[u] : 0.f, u < rows ? f[u] * r[u] : 0.f, s);
  dw[col] = __float2bfloat16(s);
}

// U == 0 selects the tiny column role.
template <int T, int U>
__global__ void __launch_bounds__(T, 1024 / T)
backward_roles(const uint4* dy, const uint4* dh, const uint4* h, const uint4* w, const float* rstd, uint4* dx,
               __nv_bfloat16* dw, int rows) {
  constexpr int COLUMN_BLOCKS = U == 0 ? WIDTH / T : 128;
  __shared__ __align__(16) float red[T];
  if (blockIdx.x >= COLUMN_BLOCKS) {
    row_role<T>(dy, dh, h, w, rstd, dx, blockIdx.x - COLUMN_BLOCKS, red);
  } else {
    if constexpr (U == 0) tiny_column_role<T>(dy, h, rstd, dw, rows);
    else column_role<T, U>(dy, h, rstd, dw, rows, red);
  }
}

// ---------------------------------------------------------------- backward, many rows

struct Row {
  uint4 dy, dh, h;
  float r;
};

DEV Row load_row(const uint4* dy, const uint4* dh, const uint4* h, const float* rstd, int row) {
  Row v;
  v.dy = v.dh = v.h = make_uint4(0, 0, 0, 0);
  v.r = 0.f;
  if (row >= 0) {
    const unsigned at = row * VECS + threadIdx.x;
    v.dy = load_once(dy + at);
    v.h = load_once(h + at);
    v.dh = load_once(dh + at);
    v.r = load_float(rstd + row);
  }
  return v;
}

__global__ void __launch_bounds__(512, 1)
backward_persistent(const uint4* dy, const uint4* dh, const uint4* h, const uint4* w, const float* rstd, uint4* dx,
                    float4* partial, int rows) {
  __shared__ __align__(16) float red[2][2][16];
  const int t = threadIdx.x;
  int row = rows - 1 - (int)blockIdx.x;
  release_next();
#pragma unroll
  for (int j = 0; j < 2; j++) {
    if (row - j * PARTS >= 0) {
      prefetch(dy + (row - j * PARTS) * VECS + t);
      prefetch(dh + (row - j * PARTS) * VECS + t);
    }
  }
  wait_previous();

  const uint4 wv = load_cached(w + t);
  Row next[2];
#pragma unroll
  for (int j = 0; j < 2; j++) next[j] = load_row(dy, dh, h, rstd, row - j * PARTS);
  float wf[8], acc[8];
  unpack(wv, wf);
#pragma unroll
  for (int k = 0; k < 8; k++) acc[k] = 0.f;

  int phase = 0;
#pragma unroll 1
  for (; row >= 0; row -= 2 * PARTS, phase ^= 1) {
    const Row cur[2] = {next[0], next[1]};
#pragma unroll
    for (int j = 0; j < 2; j++) next[j] = load_row(dy, dh, h, rstd, row - (2 + j) * PARTS);

    float g[2][8], xhat[2][8], s[2];
#pragma unroll
    for (int j = 0; j < 2; j++) {
      unpack(cur[j].dy, g[j]);
      unpack(cur[j].h, xhat[j]);
      s[j] = 0.f;
#pragma unroll
      for (int k = 0; k < 8; k++) {
        xhat[j][k] *= cur[j].r;
        acc[k] = fmaf(g[j][k], xhat[j][k], acc[k]);
        g[j][k] *= wf[k];
        s[j] = fmaf(g[j][k], xhat[j][k], s[j]);
      }
    }
    // The lower half of a warp sums the first row, and the upper half the second.
    const bool upper = (t & 16) != 0;
    float sum = (upper ? s[1] : s[0]) + __shfl_xor_sync(FULL, upper ? s[0] : s[1], 16);
#pragma unroll
    for (int o = 8; o > 0; o >>= 1) sum += __shfl_xor_sync(FULL, sum, o);
    if ((t & 15) == 0) red[phase][upper ? 1 : 0][t >> 5] = sum;
    __syncthreads();

#pragma unroll
    for (int j = 0; j < 2; j++) {
      const float m = -INV_WIDTH * sum_shared<16>(red[phase][j]);
      float o[8];
      unpack(cur[j].dh, o);
#pragma unroll
      for (int k = 0; k < 8; k++) o[k] = fmaf(cur[j].r, fmaf(xhat[j][k], m, g[j][k]), o[k]);
      if (row - j * PARTS >= 0) store_once(dx + (row - j * PARTS) * VECS + t, pack(o));
    }
  }
  float4* out = partial + blockIdx.x * (WIDTH / 4) + 2 * t;
  out[0] = make_float4(acc[0], acc[1], acc[2], acc[3]);
  out[1] = make_float4(acc[4], acc[5], acc[6], acc[7]);
}

// A block sums 32 columns of the partials: 8 threads across and 16 row lanes.
__global__ void __launch_bounds__(128, 8) sum_partials(const uint4* partial, __nv_bfloat16* dw) {
  constexpr int STEPS = (PARTS + 15) / 16;
  __shared__ __align__(16) float red[16][32];
  const int t = threadIdx.x, first = t >> 3;
  const uint4* p = partial + first * (WIDTH / 4) + blockIdx.x * 8 + (t & 7);
  wait_previous();
  uint4 v[STEPS];
#pragma unroll
  for (int i = 0; i < STEPS; i++) {
    v[i] = make_uint4(0, 0, 0, 0);
    if (first + 16 * i < PARTS) v[i] = load_l2(p + i * 16 * (WIDTH / 4));
  }
  float4 s = make_float4(0.f, 0.f, 0.f, 0.f);
#pragma unroll
  for (int i = 0; i < STEPS; i++) {
    s.x += __uint_as_float(v[i].x);
    s.y += __uint_as_float(v[i].y);
    s.z += __uint_as_float(v[i].z);
    s.w += __uint_as_float(v[i].w);
  }
  reinterpret_cast<float4*>(red[first])[t & 7] = s;
  __syncthreads();
  if (t < 32) {
    float s0 = 0.f, s1 = 0.f;
#pragma unroll
    for (int i = 0; i < 16; i += 2) {
      s0 += red[i][t];
      s1 += red[i + 1][t];
    }
    dw[blockIdx.x * 32 + t] = __float2bfloat16(s0 + s1);
  }
}

// ---------------------------------------------------------------- launchers

template <typename... P, typename... A>
static void launch(void (*f)(P...), int grid, int block, bool overlap, cudaStream_t stream, A... args) {
  cudaLaunchAttribute attribute = {};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(grid);
  config.blockDim = dim3(block);
  config.stream = stream;
  config.attrs = &attribute;
  config.numAttrs = overlap ? 1 : 0;
  cudaLaunchKernelEx(&config, f, ((P)args)...);
}

extern "C" void norm_forward(const void* x, const void* res, const void* w, void* y, void* h, float* rstd, int rows,
                             cudaStream_t stream) {
  if (rows <= 0) return;
  if (rows <= 128) launch(forward_rows<512>, rows, 512, PDL >= 2, stream, x, res, w, y, h, rstd);
  else launch(forward_rows<256>, rows, 256, PDL >= 2, stream, x, res, w, y, h, rstd);
}

extern "C" void norm_backward(const void* dy, const void* dh, const void* h, const void* w, const float* rstd,
                              void* dx, void* dw, void* partial, int rows, cudaStream_t stream) {
  const bool overlap = PDL >= 1;
  if (rows >= 1 && rows <= 4) {
    launch(backward_roles<512, 0>, rows + 8, 512, overlap, stream, dy, dh, h, w, rstd, dx, dw, rows);
  } else if (rows <= 64) {
    launch(backward_roles<256, 1>, rows + 128, 256, overlap, stream, dy, dh, h, w, rstd, dx, dw, rows);
  } else if (rows <= SPLIT) {
    launch(backward_roles<256, 4>, rows + 128, 256, overlap, stream, dy, dh, h, w, rstd, dx, dw, rows);
  } else {
    launch(backward_persistent, PARTS, 512, overlap, stream, dy, dh, h, w, rstd, dx, partial, rows);
    launch(sum_partials, 128, 128, overlap, stream, partial, dw);
  }
}
