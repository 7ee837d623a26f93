// C = epilogue(A x B) for FP16 or BF16 operands, with FP32 sums. For sm_90a.
// Persistent blocks work on 128 x kTileN tiles in k-steps of 64: one thread issues the TMA loads, and two warpgroups
// multiply 64 rows each. A cluster is two tiles, one below the other, that multicast B. A finished tile stays in
// registers, and each warp stores its 16 rows, 128 bytes of columns at a time, between the next tile's first k-steps.
#pragma once
#include "wgmma.cuh"

namespace kt {

struct Gemm {
  int m, n, k;
  int batch = 1;
  long long lda = 0, ldb = 0, ldc = 0;                    // elements from a row to the next; 0: dense
  long long stride_a = -1, stride_b = -1, stride_c = -1;  // from a matrix to the next; -1: dense, 0: one A or B for all
  bool dependent = false;                                 // prepare while the previous kernel ends
};

struct At {
  int row, col, batch;
};

// An epilogue is a struct with one or both of these. The second runs first.
//   float2 operator()(float2 v, At at) const           maps columns at.col and at.col + 1 of a row of C, once each
//   void operator()(float (&d)[kTileN / 2], At at) const   sees a thread's part of a tile, beyond the edges of C too:
//     d[i] is at row at.row + 8 * (i / 2 % 2) and column at.col + 8 * (i / 4) + i % 2, and four lanes share a row
struct NoEpilogue {};

namespace detail {

template <class Type_, class Out_, LayoutA kLayoutA_, LayoutB kLayoutB_, int kTileN_, int kCluster_>
struct GemmPlan {
  using Type = Type_;
  using Out = Out_;
  static constexpr LayoutA kLayoutA = kLayoutA_;
  static constexpr LayoutB kLayoutB = kLayoutB_;
  static constexpr int kTileN = kTileN_, kCluster = kCluster_;
  static constexpr bool kStores = !std::is_void_v<Out>, kPacks = is_16_bit<Out>;
  static constexpr int kCols = kPacks ? 64 : 32, kChunks = kTileN / kCols;  // a chunk is what a warp stores at once

  static constexpr int kABytes = 16384, kStageBytes = kABytes + kTileN * 128, kChunkBytes = 2048;
  static constexpr int kRoom = 224 * 1024, kStages = (kRoom - 8 * kChunkBytes) / kStageBytes;
  static constexpr int kOffOut = kStages * kStageBytes, kBuffers = kRoom - kOffOut >= 16 * kChunkBytes ? 2 : 1;
  static constexpr int kOffBars = kOffOut + 8 * kBuffers * kChunkBytes, kShared = kOffBars + 16 * kStages;

  // Each block loads an equal part of B. An odd number of transposed boxes is shared out in halves along k.
  static constexpr int kBRows = kLayoutB == nk ? kTileN / kCluster : kTileN / 64 % kCluster ? 32 : 64;
  static constexpr int kBLoads = kTileN / kCluster / kBRows;
};

struct GemmWork {
  int m, n, steps, down, across, tiles;  // the last three count the tiles of clusters
  bool batched_a, batched_b;
  uint64_t eviction;
};

// The corner of this block's part of a tile. Tiles snake through bands of 2048 rows, so that those in work at the
// same time share their operands in L2.
template <class Plan>
KT_DEV At tile_corner(const GemmWork& work, int tile) {
  constexpr unsigned kBand = 16 / Plan::kCluster;
  const unsigned each = work.down * work.across, batch = (unsigned)tile / each, index = tile - batch * each;
  const unsigned band = index / (kBand * work.across), within = index - band * kBand * work.across;
  const unsigned height = min(kBand, work.down - band * kBand), along = within / height;
  const unsigned down = band * kBand + within - along * height, across = band & 1 ? work.across - 1 - along : along;
  return {(int)(down * Plan::kCluster + blockIdx.x % Plan::kCluster) * 128, (int)across * Plan::kTileN, (int)batch};
}

template <class Plan>
KT_DEV void load_tiles(const CUtensorMap& map_a, const CUtensorMap& map_b, const GemmWork& work, uint32_t base) {
  Ring<Plan::kStages, Plan::kCluster> ring{base + Plan::kOffBars};
  const int rank = blockIdx.x % Plan::kCluster;
  bool backwards = false;  // every other tile, which so starts on what is still in L2
#pragma unroll 1
  for (int tile = blockIdx.x / Plan::kCluster; tile < work.tiles; tile += gridDim.x / Plan::kCluster) {
    const At at = tile_corner<Plan>(work, tile);
    const int batch_a = work.batched_a ? at.batch : 0, batch_b = work.batched_b ? at.batch : 0;
#pragma unroll 1
    for (int step = 0; step < work.steps; step++, ring.advance()) {
      const int k = 64 * (backwards ? work.steps - 1 - step : step);
      const uint32_t bar = ring.acquire(Plan::kStageBytes), a = base + ring.stage * Plan::kStageBytes;
#pragma unroll
      for (int i = 0; i < Plan::kBLoads; i++) {
        const int row = (rank * Plan::kBLoads + i) * Plan::kBRows;  // of the stage's kTileN rows of 128 bytes
        const uint32_t b = a + Plan::kABytes + row * 128;
        if constexpr (Plan::kLayoutB == nk) tma_multicast<Plan::kCluster>(b, map_b, bar, k, at.col + row, batch_b);
        else tma_multicast<Plan::kCluster>(b, map_b, bar, at.col + (row & ~63), k + (row & 63), batch_b);
      }
      if constexpr (Plan::kLayoutA == mk) {
        tma_load(a, map_a, bar, k, at.row, batch_a);
      } else {
        tma_load(a, map_a, bar, at.row, k, batch_a);
        tma_load(a + Plan::kABytes / 2, map_a, bar, at.row + 64, k, batch_a);
      }
    }
    backwards = !backwards;
  }
  ring.finish();
}

// The place of a thread's first accumulator, from that of its warp's.
KT_DEV At of_lane(At corner) { return {corner.row + (lane_id() >> 2), corner.col + 2 * (lane_id() & 3), corner.batch}; }

// Maps kCols columns of a warp's 16 rows. Away from the edges there is no test, so that the epilogue's loads overlap.
template <int kCols, class Epilogue>
KT_DEV void map_pairs(float* d, At corner, const GemmWork& work, const Epilogue& epilogue) {
  const At first = of_lane(corner);
  const auto each_pair = [&](auto at_edge) {
#pragma unroll
    for (int i = 0; i < kCols / 4; i++) {
      const At at = {first.row + 8 * (i & 1), first.col + 8 * (i >> 1), first.batch};
      if (decltype(at_edge)::value && (at.row >= work.m || at.col >= work.n)) continue;
      const float2 v = epilogue(make_float2(d[2 * i], d[2 * i + 1]), at);
      d[2 * i] = v.x;
      d[2 * i + 1] = v.y;
    }
  };
  if (corner.row + 16 <= work.m && corner.col + kCols <= work.n) each_pair(std::false_type{});
  else each_pair(std::true_type{});
  __syncwarp();
}

// Stores 16 registers a thread, as stage_rows takes them, through the buffer that the warp has used least lately.
template <class Plan, class Register>
KT_DEV void store_chunk(const Register* values, At corner, const CUtensorMap& map_c, uint64_t eviction,
                        uint32_t buffer) {
  store_wait<Plan::kBuffers - 1>();
  __syncwarp();
  stage_rows(buffer, values);
  fence_async();
  __syncwarp();
  if (lane_id() == 0) {
    tma_store_hinted(map_c, buffer, eviction, corner.col, corner.row, corner.batch);
    store_commit();
  }
  __syncwarp();
}

template <class Plan, class Epilogue>
KT_DEV void multiply_tiles(const CUtensorMap& map_c, const GemmWork& work, const Epilogue& epilogue, uint32_t base,
                           int warp) {
  using Type = typename Plan::Type;
  constexpr int kTileN = Plan::kTileN, kCols = Plan::kCols;
  constexpr bool kByPair = std::is_invocable_r_v<float2, const Epilogue&, float2, At>;
  constexpr bool kByTile = std::is_invocable_v<const Epilogue&, float (&)[kTileN / 2], At>;
  static_assert(kByPair || kByTile || std::is_same_v<Epilogue, NoEpilogue>,
                "kt::gemm: an epilogue needs `float2 operator()(float2, kt::At) const` or "
                "`void operator()(float (&)[BN / 2], kt::At) const`");
  // Below 256 columns a whole second tile of floats fits, so the mapping too runs beside the next tile's products.
  constexpr bool kHoldsFloats = kTileN < 256 && (kByPair || (Plan::kStores && !Plan::kPacks));
  constexpr bool kHoldsPairs = !kHoldsFloats && Plan::kPacks;

  Ring<Plan::kStages, Plan::kCluster> ring{base + Plan::kOffBars};
  const uint32_t a_tile = base + (warp >> 2) * (Plan::kABytes / 2), b_tile = base + Plan::kABytes;
  const Operand<Plan::kLayoutA == km> a = {Plan::kLayoutA == km ? transposed(a_tile).low : k_major(a_tile).low};
  const Operand<Plan::kLayoutB == kn> b = {Plan::kLayoutB == kn ? transposed(b_tile).low : k_major(b_tile).low};
  const uint32_t buffers = base + Plan::kOffOut + warp * Plan::kBuffers * Plan::kChunkBytes;
  float floats[kHoldsFloats ? kTileN / 2 : 1] = {};
  uint32_t pairs[kHoldsPairs ? kTileN / 4 : 1] = {};
  At corner = {work.m, 0, 0};  // of this warp's part of the finished tile; none is finished yet
  uint32_t stored = 0;
  int previous = 0;

  const auto multiply = [&](float (&sums)[kTileN / 2], bool keep) {
    ring.wait();
    const int offset = ring.stage * Plan::kStageBytes;
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; i++) wgmma<Type>(sums, a.offset(offset).step(i), b.offset(offset).step(i), keep || i > 0);
    wgmma_commit();
    if (keep) {
      wgmma_wait<1>();
      ring.release(previous);
    }
    previous = ring.stage;
    ring.advance();
  };
  // Chunk j of the finished tile, from floats that are still to be mapped or from packed pairs.
  const auto finish = [&](auto* values, int j) {
    const At at = {corner.row, corner.col + j * kCols, corner.batch};
    if (at.row >= work.m || at.col >= work.n) return;
    const uint32_t buffer = buffers + stored++ % Plan::kBuffers * Plan::kChunkBytes;
    if constexpr (kHoldsPairs) {
      store_chunk<Plan>(values + 16 * j, at, map_c, work.eviction, buffer);
    } else {
      float* chunk = values + kCols / 2 * j;
      if constexpr (kByPair) map_pairs<kCols>(chunk, at, work, epilogue);
      if constexpr (Plan::kPacks) {
        uint32_t packed[16];
        pack_pairs<typename Plan::Out, 16>(chunk, packed);
        store_chunk<Plan>(packed, at, map_c, work.eviction, buffer);
      } else if constexpr (Plan::kStores) {
        store_chunk<Plan>(chunk, at, map_c, work.eviction, buffer);
      }
    }
  };
  const auto finish_held = [&](int j) {
    if constexpr (kHoldsFloats) finish(floats, j);
    else if constexpr (kHoldsPairs) finish(pairs, j);
  };

  const int gap = work.steps >= 2 * Plan::kChunks ? 2 : 1;
#pragma unroll 1
  for (int tile = blockIdx.x / Plan::kCluster; tile < work.tiles; tile += gridDim.x / Plan::kCluster) {
    float sums[kTileN / 2] = {};
    multiply(sums, false);
    int step = 1;
    if constexpr (kHoldsFloats || kHoldsPairs) {
#pragma unroll
      for (int j = 0; j < Plan::kChunks; j++) {
#pragma unroll 1
        for (; step < min(work.steps, (j + 1) * gap); step++) multiply(sums, true);
        finish_held(j);
      }
    }
    corner = tile_corner<Plan>(work, tile);
    corner.row += 16 * warp;
#pragma unroll 1
    for (; step < work.steps; step++) multiply(sums, true);
    wgmma_wait<0>();
    pin(sums);
    ring.release(previous);

    if constexpr (kByTile) {
      epilogue(sums, of_lane(corner));
      __syncwarp();
    }
    if constexpr (kHoldsFloats) {
#pragma unroll
      for (int i = 0; i < kTileN / 2; i++) asm volatile("mov.f32 %0, %1;" : "=f"(floats[i]) : "f"(sums[i]));
    } else if constexpr (kHoldsPairs) {
      if constexpr (kByPair) map_pairs<kTileN>(sums, corner, work, epilogue);
      pack_pairs<typename Plan::Out, kTileN / 4>(sums, pairs);
      pin(pairs);
    } else {
#pragma unroll
      for (int j = 0; j < Plan::kChunks; j++) finish(sums, j);
    }
  }
  let_next_start();
#pragma unroll
  for (int j = 0; j < Plan::kChunks; j++) finish_held(j);
  store_wait<0>();
}

}  // namespace detail

// Its parameters are plain, and the epilogue first, so that a profile's short names tell two products apart.
template <class Epilogue, class Type, class Out, int kLayoutA, int kLayoutB, int kTileN, int kCluster>
__global__ void __cluster_dims__(kCluster, 1, 1) __launch_bounds__(384, 1)
gemm_kernel(const __grid_constant__ CUtensorMap map_a, const __grid_constant__ CUtensorMap map_b,
            const __grid_constant__ CUtensorMap map_c, const __grid_constant__ detail::GemmWork work,
            const __grid_constant__ Epilogue epilogue) {
  using Plan = detail::GemmPlan<Type, Out, (LayoutA)kLayoutA, (LayoutB)kLayoutB, kTileN, kCluster>;
  extern __shared__ __align__(1024) unsigned char kt_gemm_shared[];
  const uint32_t base = shared_address(kt_gemm_shared);
  const int warp = warp_id();
  if (threadIdx.x == 32) {
    prefetch_map(map_a);
    prefetch_map(map_b);
    if constexpr (Plan::kStores) prefetch_map(map_c);
  }
  if (threadIdx.x == 0) Ring<Plan::kStages, Plan::kCluster>{base + Plan::kOffBars}.init(8);
  __syncthreads();
  cluster_sync_relaxed();
  wait_for_previous();

  if (warp < 4) {
    shrink_registers<40>();
    if (threadIdx.x == 0) detail::load_tiles<Plan>(map_a, map_b, work, base);
    __syncwarp();
    let_next_start();
    cluster_sync_relaxed();
  } else {
    grow_registers<232>();
    detail::multiply_tiles<Plan>(map_c, work, epilogue, base, warp - 4);
    cluster_sync_relaxed();
  }
}

// C[m][n] is of a 16-bit type or float. With nullptr for it nothing is stored, and the epilogue keeps what it wants.
// Sizes are free, but addresses, pitches and strides must be multiples of 16 bytes.
template <LayoutA kLayoutA, LayoutB kLayoutB, int kTileN = 256, int kCluster = 2, class Type, class Result,
          class Epilogue = NoEpilogue>
static void gemm(const Type* a, const Type* b, Result c, Gemm g, cudaStream_t stream, Epilogue epilogue = {}) {
  using Out = std::conditional_t<std::is_null_pointer_v<Result>, void, std::remove_pointer_t<Result>>;
  static_assert(is_16_bit<Type>, "kt::gemm: A and B are __half or __nv_bfloat16");
  static_assert(is_16_bit<Out> || std::is_same_v<Out, float> || std::is_null_pointer_v<Result>,
                "kt::gemm: C is a pointer to __half, __nv_bfloat16 or float, or nullptr");
  static_assert(kTileN == 64 || kTileN == 128 || kTileN == 192 || kTileN == 256, "kt::gemm: BN is 64, 128, 192 or 256");
  static_assert(kCluster == 1 || kCluster == 2, "kt::gemm: CLUSTER is 1 or 2");
  using Plan = detail::GemmPlan<Type, Out, kLayoutA, kLayoutB, kTileN, kCluster>;
  if (g.m == 0 || g.n == 0 || g.batch == 0) return;
  if (g.m < 0 || g.n < 0 || g.k < 1 || g.batch < 0) return refuse("kt::gemm: a size is negative, or k is 0");
  if (Plan::kStores && g.batch > 1 && g.stride_c == 0) return refuse("kt::gemm: a batch cannot share one C");

  const auto map = [&](auto* data, int rows, int cols, long long pitch, long long stride, int box_rows) {
    if (!pitch) pitch = cols;
    const long long count = stride ? g.batch : 1;
    return tensor_map(data, {cols, rows, count}, {pitch, stride > 0 ? stride : pitch * rows},
                      {128 / (int)sizeof(*data), box_rows, 1});
  };
  const CUtensorMap map_a =
      kLayoutA == mk ? map(a, g.m, g.k, g.lda, g.stride_a, 128) : map(a, g.k, g.m, g.lda, g.stride_a, 64);
  const CUtensorMap map_b =
      map(b, kLayoutB == nk ? g.n : g.k, kLayoutB == nk ? g.k : g.n, g.ldb, g.stride_b, Plan::kBRows);
  CUtensorMap map_c = {};
  if constexpr (Plan::kStores) map_c = map(c, g.m, g.n, g.ldc, g.stride_c, 16);

  const auto parts = [](int size, int part) { return (size - 1) / part + 1; };
  const int down = parts(g.m, 128 * kCluster), across = parts(g.n, kTileN), tiles = down * across * g.batch;
  // A result too large to stay in L2 for the next kernel should not push the operands out.
  const bool large = (long long)g.m * g.n * g.batch * (Plan::kPacks ? 2 : 4) >= (32 << 20);
  const detail::GemmWork work = {g.m, g.n, parts(g.k, 64), down, across, tiles, g.stride_a != 0, g.stride_b != 0,
                                 large ? evict_first : evict_normal};
  const int waves = parts(tiles, sm_count() / kCluster), blocks = parts(tiles, waves) * kCluster;
  launch(gemm_kernel<Epilogue, Type, Out, kLayoutA, kLayoutB, kTileN, kCluster>,
         {dim3(blocks), dim3(384), Plan::kShared, g.dependent}, stream, map_a, map_b, map_c, work, epilogue);
}

}  // namespace kt
