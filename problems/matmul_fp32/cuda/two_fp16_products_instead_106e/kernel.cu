// FP32 product from two FP16 products: h = fp16(x), u = fp16(h + 64 (x - h)),
// C = 63/64 * (Ua Ub / 63 + Ha Hb), run as one K = 8192 GEMM.
// Persistent 128x256x64 tiles, 4 TMA stages, clusters of 2 with B multicast, two m64n256k16 consumers.
// Each of the four waves covers a quadrant of C. The prepass splits only the halves of A and B that
// the first wave needs; spare warps of the GEMM split the other halves in the background.
// arch: sm_90a
// tune: BACKGROUND = 1, 0
// tune: PDL = 1, 0
#include <cuda.h>
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cstdint>

constexpr int DIM = 4096, PLANE = DIM * DIM;  // workspace planes: Ua, Ha, Ub, Hb
constexpr int STAGES = 4, A_BYTES = 16384, STAGE_BYTES = 49152;
constexpr int OFF_OUT = STAGES * STAGE_BYTES, OFF_BAR = OFF_OUT + 32768, SMEM = OFF_BAR + 128;
constexpr int BLOCKS = 128, SPLIT_WARPS = 3 * BLOCKS;
constexpr int UNITS = 8192;  // units of 1024 floats in half a matrix

struct State {
  float scale[2];
  unsigned done[2];  // warps that have finished the second half of A, of B
};

#define DEV __device__ __forceinline__

// A is halved by rows, B by columns.
DEV int unit_offset(int is_b, int part, int unit) {
  return is_b ? (unit >> 1) * DIM + part * 2048 + (unit & 1) * 1024 : part * (PLANE / 2) + unit * 1024;
}
DEV void split_pair(float x, float y, uint32_t& h, uint32_t& u) {
  const half2 hh = __floats2half2_rn(x, y);
  const float2 f = __half22float2(hh);
  const half2 uu = __floats2half2_rn(fmaf(64.f, x - f.x, f.x), fmaf(64.f, y - f.y, f.y));
  h = *reinterpret_cast<const uint32_t*>(&hh);
  u = *reinterpret_cast<const uint32_t*>(&uu);
}
// A warp splits 1024 floats; the pointers include the lane's offset.
DEV void split_unit(const float* src, half* dst, float scale) {
  float4 v[8];
#pragma unroll
  for (int i = 0; i < 8; i++) v[i] = __ldcs(reinterpret_cast<const float4*>(src + 128 * i));
#pragma unroll
  for (int i = 0; i < 8; i++) {
    uint2 h, u;
    split_pair(v[i].x * scale, v[i].y * scale, h.x, u.x);
    split_pair(v[i].z * scale, v[i].w * scale, h.y, u.y);
    *reinterpret_cast<uint2*>(dst + 128 * i) = u;
    *reinterpret_cast<uint2*>(dst + PLANE + 128 * i) = h;
  }
}

__global__ void __launch_bounds__(256, 4)
prepass(const float* __restrict__ a, const float* __restrict__ b, half* __restrict__ ws, State* state) {
  __shared__ float maxima[8];
  asm volatile("griddepcontrol.launch_dependents;");
  const int t = threadIdx.x, lane = t & 31, warp = t >> 5, is_b = blockIdx.x & 1;
  const float* src = is_b ? b : a;
  half* dst = ws + is_b * 2 * PLANE;

  // Every block derives the same power of two, which puts the sampled maximum in [4, 8).
  const float4 s = __ldg(reinterpret_cast<const float4*>(src + (16 * t + (t & 15)) * DIM + ((t * 149) & 1023) * 4));
  float m = fmaxf(fmaxf(fabsf(s.x), fabsf(s.y)), fmaxf(fabsf(s.z), fabsf(s.w)));
#pragma unroll
  for (int d = 16; d; d >>= 1) m = fmaxf(m, __shfl_xor_sync(0xffffffffu, m, d));
  if (lane == 0) maxima[warp] = m;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 8; i++) m = fmaxf(m, maxima[i]);
  const int e = min(max(__float_as_int(m) >> 23, 4), 253);
  const float scale = m > 0.f ? __int_as_float((256 - e) << 23) : 1.f;
  if (blockIdx.x < 2 && t == 0) {
    state->scale[is_b] = scale;
    state->done[is_b] = 0;
  }

#pragma unroll 1
  for (int part = BACKGROUND ? 0 : 1; part >= 0; part--)
#pragma unroll 1
    for (int i = 3; i >= 0; i--) {
      const int offset = unit_offset(is_b, part, i * 2048 + (blockIdx.x >> 1) * 8 + warp) + 4 * lane;
      split_unit(src + offset, dst + offset, scale);
    }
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
DEV void remote_arrive(uint32_t bar, int active) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.s32 p, %1, 0;\n@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}"
               ::"r"(bar), "r"(active) : "memory");
}
DEV void cluster_sync() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}
DEV void pin(float (&d)[128]) {
#pragma unroll
  for (int i = 0; i < 128; i++) asm volatile("" : "+f"(d[i])::"memory");
}

#define ACC8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define ACC32(i) ACC8(i), ACC8(i + 8), ACC8(i + 16), ACC8(i + 24)

DEV void wgmma(float (&d)[128], uint32_t a_lo, uint32_t b_lo, int accumulate) {
  asm volatile(
      "{\n.reg .pred p;\n.reg .b64 da, db;\nsetp.ne.b32 p, %131, 0;\n"
      "mov.b64 da, {%128, %130};\nmov.b64 db, {%129, %130};\n"
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "
      "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "
      "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "
      "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, "
      "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127}, "
      "da, db, p, 1, 1, 0, 1;\n}"
      : ACC32(0), ACC32(32), ACC32(64), ACC32(96)
      : "r"(a_lo), "r"(b_lo), "r"(0x40000040u), "r"(accumulate));
}

// Quadrants in the order (0,0), (0,1), (1,1), (1,0).
DEV int tile_row(int wave) { return (wave >> 1) * 2048 + (blockIdx.x & 15) * 128; }
DEV int tile_col(int wave) { return ((wave ^ (wave >> 1)) & 1) * 2048 + (blockIdx.x >> 4) * 256; }

__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
gemm(const __grid_constant__ CUtensorMap map_a, const __grid_constant__ CUtensorMap map_b,
     const __grid_constant__ CUtensorMap map_c, const float* a, const float* b, half* ws, State* state) {
  extern __shared__ __align__(1024) unsigned char smem[];
  const uint32_t base = (uint32_t)__cvta_generic_to_shared(smem);
  const uint32_t full = base + OFF_BAR, empty = full + 8 * STAGES;
  const int warp = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0), lane = threadIdx.x & 31;

  if (threadIdx.x == 0) {
#pragma unroll
    for (int s = 0; s < STAGES; s++) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(full + 8 * s) : "memory");
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 16;" ::"r"(empty + 8 * s) : "memory");
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  cluster_sync();
  asm volatile("griddepcontrol.wait;" ::: "memory");

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
    if (warp == 0) {
      if (lane == 0) {
        const int rank = blockIdx.x & 1;
#pragma unroll 1
        for (int wave = 0; wave < 4; wave++) {
          if (BACKGROUND && (wave == 1 || wave == 2)) {
            const unsigned* flag = &state->done[wave == 1 ? 1 : 0];
            unsigned count;
            do {
              asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(flag) : "memory");
            } while (count < SPLIT_WARPS);
            asm volatile("fence.proxy.async;" ::: "memory");
          }
          const int row = tile_row(wave), col = tile_col(wave);
#pragma unroll 1
          for (int k = 0; k < 128; k++) {
            const int s = k & 3;
            const uint32_t bar = full + 8 * s, dst = base + s * STAGE_BYTES;
            bar_wait(empty + 8 * s, ((k >> 2) & 1) ^ 1);
            asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                         ::"r"(bar), "r"(STAGE_BYTES) : "memory");
            asm volatile(
                "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
                ::"r"(dst), "l"(&map_a), "r"(bar), "r"((k & 63) * 64), "r"(row + (k >> 6) * DIM) : "memory");
#pragma unroll
            for (int i = 0; i < 2; i++) {
              const int box = 2 * rank + i;
              asm volatile(
                  "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                  "[%0], [%1, {%3, %4}], [%2], %5;"
                  ::"r"(dst + A_BYTES + box * 8192), "l"(&map_b), "r"(bar), "r"(col + box * 64), "r"(k * 64),
                    "h"((unsigned short)3) : "memory");
            }
          }
        }
      }
    } else if (BACKGROUND) {
      // The second half of B is needed by wave 1, that of A by wave 2.
#pragma unroll 1
      for (int is_b = 1; is_b >= 0; is_b--) {
        const float scale = *(volatile float*)&state->scale[is_b];
        const float* src = is_b ? b : a;
        half* dst = ws + is_b * 2 * PLANE;
#pragma unroll 1
        for (int unit = blockIdx.x * 3 + warp - 1; unit < UNITS; unit += SPLIT_WARPS) {
          const int offset = unit_offset(is_b, 1, unit) + 4 * lane;
          split_unit(src + offset, dst + offset, scale);
        }
        asm volatile("fence.proxy.async;" ::: "memory");
        __threadfence();
        __syncwarp();
        if (lane == 0)
          asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(&state->done[is_b]) : "memory");
        __syncwarp();
      }
    }
    __syncwarp();
    cluster_sync();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
    const int w = warp - 4, g = lane >> 2, q = lane & 3;
    const float factor = (63.f / 64.f) / *(volatile float*)&state->scale[0] / *(volatile float*)&state->scale[1];
    uint32_t release;  // lanes 0 and 1 free a stage in blocks 0 and 1 of the cluster
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(release) : "r"(empty), "r"(lane & 1));
    const uint32_t origin = (base & 0x3FFFF) >> 4;
    const uint32_t desc_a = (origin + (w >> 2) * 512) | (1u << 16);
    const uint32_t desc_b = (origin + A_BYTES / 16) | (512u << 16);
    float acc[128];
#pragma unroll
    for (int i = 0; i < 128; i++) acc[i] = 0.f;

#pragma unroll 1
    for (int pass = 0; pass < 8; pass++) {  // even: U products, odd: H products
      pin(acc);
#pragma unroll 1
      for (int k = 0; k < 64; k++) {
        const int s = k & 3;
        bar_wait(full + 8 * s, (k >> 2) & 1);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int i = 0; i < 4; i++)
          wgmma(acc, desc_a + s * (STAGE_BYTES / 16) + 2 * i, desc_b + s * (STAGE_BYTES / 16) + 128 * i,
                i > 0 ? 1 : (k | (pass & 1)));
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
        remote_arrive(release + 8 * ((k + 3) & 3), lane < 2 && k > 0);
      }
      asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
      pin(acc);
      remote_arrive(release + 8 * 3, lane < 2);

      const float multiplier = (pass & 1) ? factor : 1.f / 63.f;
#pragma unroll
      for (int i = 0; i < 128; i++) acc[i] *= multiplier;

      if (pass & 1) {
        // Each warp drains 16x32 pieces through two swizzled 2 KB buffers.
        const int row = tile_row(pass >> 1) + 16 * w, col = tile_col(pass >> 1);
#pragma unroll
        for (int j = 0; j < 8; j++) {
          const uint32_t buffer = base + OFF_OUT + w * 4096 + (j & 1) * 2048;
          if (lane == 0) asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
          __syncwarp();
#pragma unroll
          for (int i = 0; i < 4; i++) {
            const uint32_t p = buffer + g * 128 + (((2 * i + (q >> 1)) ^ g) << 4) + 8 * (q & 1);
            const int n = 16 * j + 4 * i;
            asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(p), "f"(acc[n]), "f"(acc[n + 1]) : "memory");
            asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(p + 1024), "f"(acc[n + 2]), "f"(acc[n + 3]) : "memory");
          }
          asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
          __syncwarp();
          if (lane == 0) {
            asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
                         ::"l"(&map_c), "r"(buffer), "r"(col + 32 * j), "r"(row) : "memory");
            asm volatile("cp.async.bulk.commit_group;" ::: "memory");
          }
        }
        __syncwarp();
      }
    }
    if (lane == 0) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    __syncwarp();
    cluster_sync();
  }
}

static CUtensorMap make_map(void* p, CUtensorMapDataType type, int bytes, int rows, int box_cols, int box_rows) {
  CUtensorMap map;
  const cuuint64_t dims[2] = {(cuuint64_t)DIM, (cuuint64_t)rows};
  const cuuint64_t strides[1] = {(cuuint64_t)DIM * bytes};
  const cuuint32_t box[2] = {(cuuint32_t)box_cols, (cuuint32_t)box_rows};
  const cuuint32_t steps[2] = {1, 1};
  cuTensorMapEncodeTiled(&map, type, 2, p, dims, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                         CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

extern "C" void matmul(const float* a, const float* b, float* c, half* ws, void* state_bytes, cudaStream_t stream) {
  static bool ready = false;
  if (!ready) {
    cudaFuncSetAttribute(gemm, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM);
    ready = true;
  }
  State* state = static_cast<State*>(state_bytes);
  prepass<<<512, 256, 0, stream>>>(a, b, ws, state);

  const CUtensorMap map_a = make_map(ws, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, 2 * DIM, 64, 128);
  const CUtensorMap map_b = make_map(ws + 2 * PLANE, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, 2 * DIM, 64, 64);
  const CUtensorMap map_c = make_map(c, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 4, DIM, 32, 16);
  cudaLaunchAttribute attribute = {};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = PDL;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(BLOCKS);
  config.blockDim = dim3(384);
  config.dynamicSmemBytes = SMEM;
  config.stream = stream;
  config.attrs = &attribute;
  config.numAttrs = 1;
  cudaLaunchKernelEx(&config, gemm, map_a, map_b, map_c, a, b, ws, state);
}
