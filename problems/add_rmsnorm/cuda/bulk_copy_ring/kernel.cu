// Residual add + RMSNorm at width 4096.
// Forward: one block a row (512 threads x 8 values, or 256 x 16). It saves h and rstd.
// Backward up to SPLIT rows: one launch with two independent roles. Row blocks make dx, and column blocks
// (32 columns, all rows) make dw. Above SPLIT: one cooperative kernel of 132 blocks. A producer warp draws rows in
// reverse order and feeds a ring of 24 KB stages by bulk copies, 512 threads make dx and keep dw in registers, and
// the dw partials are summed after one grid barrier. Only L2 prefetches come ahead of griddepcontrol.wait.
// arch: sm_90a
// tune: SPLIT = 512, 1024
// tune: HINT = 1, 2, 0
// tune: STAGES = 4, 3, 6
// tune: DYNAMIC = 1, 0
#include <cooperative_groups.h>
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
DEV void prefetch_row(const void* p) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(p), "r"(WIDTH * 2) : "memory");
}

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
__global__ void __launch_bounds__(T, T == 512 ? 4 : 6)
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
  if (t == 0 && row < 400) {  // later blocks cannot start before forward has ended
    prefetch_row(dy + at);
    prefetch_row(dh + at);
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

constexpr int ROW_BYTES = WIDTH * 2;
constexpr int STAGE_BYTES = 3 * ROW_BYTES;
// Over half of an SM's shared memory, so that an SM holds one block and only one such grid runs at a time.
constexpr int RING_BYTES = (STAGES < 5 ? 5 : STAGES) * STAGE_BYTES;

__device__ unsigned row_ticket = 0;  // each launch leaves it at zero

DEV uint32_t shared_address(const void* p) { return (uint32_t)__cvta_generic_to_shared(p); }
DEV void bar_arrive(uint32_t bar) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(bar) : "memory"); }
DEV void bar_wait(uint32_t bar, uint32_t parity) {
  uint32_t done;
  do {
    asm volatile("{\n.reg .pred p;\nmbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.u32 %0, 1, 0, p;\n}"
                 : "=r"(done) : "r"(bar), "r"(parity) : "memory");
  } while (!done);
}
DEV void bulk_load(uint32_t dst, const void* src, uint32_t bytes, uint32_t bar) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(dst), "l"(src), "r"(bytes), "r"(bar) : "memory");
}
DEV void bulk_load_once(uint32_t dst, const void* src, uint32_t bytes, uint32_t bar) {
#if HINT >= 1
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               ::"r"(dst), "l"(src), "r"(bytes), "r"(bar), "l"(policy) : "memory");
#else
  bulk_load(dst, src, bytes, bar);
#endif
}
DEV void sync_consumers() { asm volatile("bar.sync 1, 512;" ::: "memory"); }

// rstd is padded to a multiple of 4 values, since a stage takes the aligned 16 bytes around its row's value.
__global__ void __launch_bounds__(544, 1)
backward_ring(const uint4* dy, const uint4* dh, const uint4* h, const uint4* w, const float* rstd, uint4* dx,
              float4* partial, __nv_bfloat16* dw, int rows) {
  extern __shared__ __align__(128) uint4 ring[];
  __shared__ __align__(16) float stage_rstd[STAGES][4];
  __shared__ __align__(16) float red[2][16];
  __shared__ __align__(16) float columns[16][32];
  __shared__ __align__(8) uint64_t bars[2 * STAGES];
  __shared__ int stage_row[STAGES];
  const int t = threadIdx.x;
  const uint32_t full = shared_address(bars), empty = full + 8 * STAGES;

  if (t == 0) {
#pragma unroll
    for (int s = 0; s < 2 * STAGES; s++)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(full + 8 * s) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  if (t == 512) {
#pragma unroll
    for (int j = 0; j < 2; j++) {
      const int row = rows - 1 - (int)blockIdx.x - j * PARTS;
      if (row >= 0) {
        prefetch_row(dy + row * VECS);
        prefetch_row(dh + row * VECS);
      }
    }
  }
  __syncthreads();
  wait_previous();

  if (t >= 512) {
    if (t == 512) {
      // The first lap's rows are fixed, and later ones are drawn from the counter. Row -1 ends the consumers.
      int index = blockIdx.x, s = 0, lap = 0;
      while (true) {
        bar_wait(empty + 8 * s, (lap & 1) ^ 1);
        const int row = rows - 1 - index;
        const uint32_t bar = full + 8 * s;
        stage_row[s] = max(row, -1);
        if (row < 0) {
          bar_arrive(bar);
          break;
        }
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(STAGE_BYTES + 16) : "memory");
        const uint32_t dst = shared_address(ring) + s * STAGE_BYTES;
        bulk_load(shared_address(stage_rstd[s]), rstd + (row & ~3), 16, bar);
        bulk_load_once(dst, dy + row * VECS, ROW_BYTES, bar);
        bulk_load_once(dst + ROW_BYTES, dh + row * VECS, ROW_BYTES, bar);
        bulk_load_once(dst + 2 * ROW_BYTES, h + row * VECS, ROW_BYTES, bar);
        if (++s == STAGES) {
          s = 0;
          lap++;
        }
        if (DYNAMIC && lap > 0) index = STAGES * PARTS + (int)atomicAdd(&row_ticket, 1u);
        else index += PARTS;
      }
    }
    __syncwarp();
  } else {
    float wf[8], acc[8];
    unpack(load_cached(w + t), wf);
#pragma unroll
    for (int k = 0; k < 8; k++) acc[k] = 0.f;
    int s = 0, parity = 0, phase = 0;
    while (true) {
      bar_wait(full + 8 * s, parity);
      const int row = stage_row[s];
      if (row < 0) break;
      const uint4* stage = ring + s * (3 * VECS) + t;
      const uint4 a = stage[0], b = stage[2 * VECS], c = stage[VECS];
      const float r = stage_rstd[s][row & 3];
      float g[8], xhat[8], o[8], dot[2] = {0.f, 0.f};
      unpack(a, g);
      unpack(b, xhat);
      unpack(c, o);
#pragma unroll
      for (int k = 0; k < 8; k++) {
        xhat[k] *= r;
        acc[k] = fmaf(g[k], xhat[k], acc[k]);
        g[k] *= wf[k];
        dot[k & 1] = fmaf(g[k], xhat[k], dot[k & 1]);
      }
      const float sum = warp_sum(dot[0] + dot[1]);
      if ((t & 31) == 0) red[phase][t >> 5] = sum;
      sync_consumers();
      if (t == 0) bar_arrive(empty + 8 * s);
      const float m = -INV_WIDTH * sum_shared<16>(red[phase]);
#pragma unroll
      for (int k = 0; k < 8; k++) o[k] = fmaf(r, fmaf(xhat[k], m, g[k]), o[k]);
      store_once(dx + row * VECS + t, pack(o));
      phase ^= 1;
      if (++s == STAGES) {
        s = 0;
        parity ^= 1;
      }
    }
    float4* out = partial + blockIdx.x * (WIDTH / 4) + 2 * t;
    out[0] = make_float4(acc[0], acc[1], acc[2], acc[3]);
    out[1] = make_float4(acc[4], acc[5], acc[6], acc[7]);
  }

  cooperative_groups::this_grid().sync();
  if (blockIdx.x == PARTS - 1 && t == 0) row_ticket = 0;
  if (blockIdx.x >= 128 || t >= 512) return;

  // Sum 32 columns of the partials: 8 threads across and 64 row lanes.
  const int first = t >> 3;
  const uint4* p = reinterpret_cast<const uint4*>(partial) + first * (WIDTH / 4) + blockIdx.x * 8 + (t & 7);
  uint4 v[3];
#pragma unroll
  for (int i = 0; i < 3; i++) {
    v[i] = make_uint4(0, 0, 0, 0);
    if (first + 64 * i < PARTS) v[i] = load_l2(p + i * 64 * (WIDTH / 4));
  }
  float q[4] = {0.f, 0.f, 0.f, 0.f};
#pragma unroll
  for (int i = 0; i < 3; i++) {
    q[0] += __uint_as_float(v[i].x);
    q[1] += __uint_as_float(v[i].y);
    q[2] += __uint_as_float(v[i].z);
    q[3] += __uint_as_float(v[i].w);
  }
#pragma unroll
  for (int k = 0; k < 4; k++) {
    q[k] += __shfl_xor_sync(FULL, q[k], 8);
    q[k] += __shfl_xor_sync(FULL, q[k], 16);
  }
  if ((t & 31) < 8) reinterpret_cast<float4*>(columns[t >> 5])[t & 7] = make_float4(q[0], q[1], q[2], q[3]);
  sync_consumers();
  if (t < 32) {
    float s0 = 0.f, s1 = 0.f;
#pragma unroll
    for (int i = 0; i < 16; i += 2) {
      s0 += columns[i][t];
      s1 += columns[i + 1][t];
    }
    dw[blockIdx.x * 32 + t] = __float2bfloat16(s0 + s1);
  }
}

// ---------------------------------------------------------------- launchers

// Every launch may overlap the one before. A launch with a ring is cooperative too.
template <typename... P, typename... A>
static void launch(void (*f)(P...), int grid, int block, int ring_bytes, cudaStream_t stream, A... args) {
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeCooperative;
  attributes[1].val.cooperative = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(grid);
  config.blockDim = dim3(block);
  config.dynamicSmemBytes = ring_bytes;
  config.stream = stream;
  config.attrs = attributes;
  config.numAttrs = ring_bytes ? 2 : 1;
  if (cudaLaunchKernelEx(&config, f, ((P)args)...) != cudaSuccess && ring_bytes) {
    // A driver that refuses the two attributes together gets a plain cooperative launch.
    cudaGetLastError();
    config.attrs = attributes + 1;
    config.numAttrs = 1;
    cudaLaunchKernelEx(&config, f, ((P)args)...);
  }
}

extern "C" void norm_forward(const void* x, const void* res, const void* w, void* y, void* h, float* rstd, int rows,
                             cudaStream_t stream) {
  if (rows <= 0) return;
  if (rows <= 128 || rows > 512) launch(forward_rows<512>, rows, 512, 0, stream, x, res, w, y, h, rstd);
  else launch(forward_rows<256>, rows, 256, 0, stream, x, res, w, y, h, rstd);
}

extern "C" void norm_backward(const void* dy, const void* dh, const void* h, const void* w, const float* rstd,
                              void* dx, void* dw, void* partial, int rows, cudaStream_t stream) {
  if (rows >= 1 && rows <= 4) {
    launch(backward_roles<512, 0>, rows + 8, 512, 0, stream, dy, dh, h, w, rstd, dx, dw, rows);
  } else if (rows <= 64) {
    launch(backward_roles<256, 1>, rows + 128, 256, 0, stream, dy, dh, h, w, rstd, dx, dw, rows);
  } else if (rows <= SPLIT) {
    launch(backward_roles<256, 4>, rows + 128, 256, 0, stream, dy, dh, h, w, rstd, dx, dw, rows);
  } else {
    cudaFuncSetAttribute(backward_ring, cudaFuncAttributeMaxDynamicSharedMemorySize, RING_BYTES);
    launch(backward_ring, PARTS, 544, RING_BYTES, stream, dy, dh, h, w, rstd, dx, partial, dw, rows);
  }
}
