// The blocks of core.cuh and mma.cuh, which need no Hopper.
#include <kt/v1/mma.cuh>

template <class T>
__global__ void convert(const T* x, float* wide, T* back, T* back_in_pairs) {
  constexpr int COUNT = 16 / sizeof(T);
  const int first = threadIdx.x * COUNT;
  float v[COUNT];
  kt::load16(x + first, v);
  for (int i = 0; i < COUNT; i++) wide[first + i] = v[i], v[i] *= 3;
  kt::store16(back + first, v);
  for (int i = first; i < first + COUNT; i += 2) {
    const float2 pair = kt::load2(x + i);
    kt::store2(back_in_pairs + i, {pair.x * 3, pair.y * 3});
  }
}

template <class T>
void convert_as(const void* x, float* wide, void* back, void* again, int count, cudaStream_t stream) {
  kt::launch(convert<T>, {1, count * sizeof(T) / 16}, stream, (const T*)x, wide, (T*)back, (T*)again);
}

extern "C" void vectors(const void* x, float* wide, void* back, void* again, int count, int type, cudaStream_t stream) {
  const auto run = type == 0 ? convert_as<half> : type == 1 ? convert_as<__nv_bfloat16> : convert_as<float>;
  run(x, wide, back, again, count, stream);
}

__global__ void reduce(const float* x, float* y) {
  const int place = blockIdx.x * blockDim.x * blockDim.y + kt::thread_in_block();
  const float v = x[place];
  const float all[] = {kt::block_sum(v), kt::block_max(v), kt::block_min(v), kt::warp_sum(v),
                       kt::warp_max(v),  kt::warp_min(v),  kt::warp_sum<4>(v)};
  for (int i = 0; i < 7; i++) y[7 * place + i] = all[i];
}

extern "C" void reductions(const float* x, float* y, int rows, int threads, cudaStream_t stream) {
  kt::launch(reduce, {rows, dim3(16, threads / 16)}, stream, x, y);
}

// The last row of each stored tile is filled with zeros.
template <class T, kt::LayoutA A, kt::LayoutB B>
__device__ void product(const T* a, const T* b, float* c) {
  __shared__ __align__(16) T tiles[2][16 * 24];
  const int lane = kt::lane_id(), row = lane / 2, col = lane % 2 * 8;
  kt::cp_async16(tiles[0] + 24 * row + col, a + 16 * row + col, row < 15);
  kt::cp_async16(tiles[1] + 24 * row + col, b + 16 * row + col, row < 15);
  kt::cp_async_commit();
  kt::cp_async_wait();
  __syncwarp();
  uint32_t fragment_a[4], fragment_b[4];
  float d[8] = {};
  kt::load_a<A>(fragment_a, tiles[0], 24);
  kt::load_b<B>(fragment_b, tiles[1], 24);
  kt::mma<T>(d, fragment_a, fragment_b);
  kt::mma<T>(d + 4, fragment_a, fragment_b + 2);
  for (int i = 0; i < 8; i++) c[16 * (lane / 4 + 8 * (i / 2 % 2)) + 8 * (i / 4) + 2 * (lane % 4) + i % 2] = d[i];
}

template <class T>
__global__ void four_layouts(const T* a, const T* b, float* c) {
  product<T, kt::mk, kt::nk>(a, b, c);
  product<T, kt::mk, kt::kn>(a, b, c + 256);
  product<T, kt::km, kt::nk>(a, b, c + 512);
  product<T, kt::km, kt::kn>(a, b, c + 768);
}

extern "C" void fragments(const void* a, const void* b, float* c, bool bf16, cudaStream_t stream) {
  if (bf16) four_layouts<<<1, 32, 0, stream>>>((const __nv_bfloat16*)a, (const __nv_bfloat16*)b, c);
  else four_layouts<<<1, 32, 0, stream>>>((const half*)a, (const half*)b, c);
}

__global__ void in_tf32(const float* a, const float* b, float* c) {
  const int g = threadIdx.x / 4, t = threadIdx.x % 4;
  uint32_t fragment_a[4], fragment_b[2];
  float d[4] = {};
  for (int i = 0; i < 4; i++) fragment_a[i] = kt::to_tf32(a[8 * (g + 8 * (i % 2)) + t + 4 * (i / 2)]);
  for (int i = 0; i < 2; i++) fragment_b[i] = kt::to_tf32(b[8 * (t + 4 * i) + g]);
  kt::mma<float>(d, fragment_a, fragment_b);
  for (int i = 0; i < 4; i++) c[8 * (g + 8 * (i / 2)) + 2 * t + i % 2] = d[i];
}

extern "C" void tf32(const float* a, const float* b, float* c, cudaStream_t stream) {
  in_tf32<<<1, 32, 0, stream>>>(a, b, c);
}
