// Fused residual add + RMSNorm, one call per pass. A step takes 16 bf16 values as two vectors of 8 floats
// (even and odd elements, by shift and mask). Each row is crossed twice, the second time from cache, while the
// next row is prefetched. Backward recomputes the row statistic and sums dweight in one FP32 row per thread.
// Portable vector types only: they become AVX2 where it exists.
// tune: PAR_ROWS = 12, 24, 6
// tune: PREFETCH = 1, 0
#include <cmath>
#include <cstdint>
#include <cstring>
#include <omp.h>

#define INLINE __attribute__((always_inline))

namespace {
typedef uint16_t bf16;
typedef float F __attribute__((vector_size(32)));
typedef uint32_t U __attribute__((vector_size(32)));
struct Pair { F e, o; };
constexpr float EPS = 1e-6f;
constexpr uint32_t HIGH = 0xffff0000u;
constexpr int TILE = 4096;  // wider rows get their scratch from the caller

INLINE inline Pair load(const bf16* p, int m) {
  U u = {};
  memcpy(&u, p, 2 * m);
  return {(F)(u << 16), (F)(u & HIGH)};
}
// NaNs made from bf16 values have empty low halves, so rounding keeps them.
INLINE inline void store(bf16* p, int m, F e, F o) {
  U u = (((U)e + 0x8000u) >> 16) | (((U)o + 0x8000u) & HIGH);
  memcpy(p, &u, 2 * m);
}
INLINE inline U round_even(F f) {
  U u = (U)f;
  return (u + 0x7fffu + ((u >> 16) & 1u)) & HIGH;
}
INLINE inline float total(F v) { return ((v[0] + v[4]) + (v[1] + v[5])) + ((v[2] + v[6]) + (v[3] + v[7])); }
INLINE inline void fetch(const bf16* p) {
  if (PREFETCH) __builtin_prefetch(p, 0, 2);
}
// Calls f(offset, count) on whole steps, then on the tail.
template <class Step>
INLINE inline void each(long n, Step f) {
  long i = 0;
  for (; i + 16 <= n; i += 16) f(i, 16);
  if (__builtin_expect(i < n, 0)) f(i, int(n - i));
}

inline double wide(bf16 v) {
  uint32_t u = uint32_t(v) << 16;
  float f;
  memcpy(&f, &u, 4);
  return f;
}
// Exact mean of a * b (* c), for rows that overflow FP32.
__attribute__((noinline, cold)) double exact_mean(const bf16* a, const bf16* b, const bf16* c, long n) {
  double s = 0;
  for (long i = 0; i < n; i++) s += wide(a[i]) * wide(b[i]) * (c ? wide(c[i]) : 1.0);
  return s / n;
}
INLINE inline float inverse_rms(float squares, const bf16* h, long n) {
  if (squares < 1e37f) return 1.0f / std::sqrt(squares / n + EPS);
  return float(1.0 / std::sqrt(exact_mean(h, h, nullptr, n) + EPS));
}

__attribute__((noinline)) void forward_rows(const bf16* x, const bf16* res, const bf16* w, bf16* y, bf16* h,
                                            long rows, long n) {
  for (long row = 0; row < rows; row++, x += n, res += n, y += n, h += n) {
    F se = {}, so = {};
    each(n, [&](long i, int m) INLINE {
      fetch(y + i);
      if (row == 0) fetch(w + i);
      Pair a = load(x + i, m), b = load(res + i, m);
      U e = round_even(a.e + b.e), o = round_even(a.o + b.o), u = (e >> 16) | o;
      memcpy(h + i, &u, 2 * m);
      se += (F)e * (F)e;
      so += (F)o * (F)o;
    });
    const float r = inverse_rms(total(se + so), h, n);
    const long next = row + 1 < rows ? n : 0;
    each(n, [&](long i, int m) INLINE {
      fetch(x + next + i);
      fetch(res + next + i);
      Pair a = load(h + i, m), b = load(w + i, m);
      store(y + i, m, a.e * r * b.e, a.o * r * b.o);
    });
  }
}

// Sums dweight in acc. If dw is given, the last row writes the finished sum there instead.
__attribute__((noinline)) void backward_rows(const bf16* dy, const bf16* dh, const bf16* h, const bf16* w, bf16* dx,
                                             bf16* dw, F* acc, long rows, long n) {
  for (long row = 0; row < rows; row++, dy += n, dh += n, h += n, dx += n) {
    F se = {}, so = {}, de = {}, dd = {};
    each(n, [&](long i, int m) INLINE {
      fetch(dh + i);
      fetch(dx + i);
      Pair a = load(h + i, m), g = load(dy + i, m), b = load(w + i, m);
      se += a.e * a.e;
      so += a.o * a.o;
      de += g.e * b.e * a.e;
      dd += g.o * b.o * a.o;
    });
    const float r = inverse_rms(total(se + so), h, n), dot = total(de + dd);
    const float c = std::fabs(dot) < 1e37f ? dot / n * r : float(exact_mean(dy, w, h, n) * r);
    const long next = row + 1 < rows ? n : 0;
    const bool finish = dw && !next;
    each(n, [&](long i, int m) INLINE {
      fetch(h + next + i);
      fetch(dy + next + i);
      Pair a = load(h + i, m), g = load(dy + i, m), b = load(w + i, m), d = load(dh + i, m);
      F e = a.e * r, o = a.o * r;
      store(dx + i, m, (g.e * b.e - e * c) * r + d.e, (g.o * b.o - o * c) * r + d.o);
      F* s = acc + (i >> 3);
      e *= g.e;
      o *= g.o;
      if (row) e += s[0], o += s[1];
      if (finish) store(dw + i, m, e, o);
      else s[0] = e, s[1] = o;
    });
  }
}
}  // namespace

extern "C" void add_norm_forward(const void* x, const void* res, const void* w, void* y, void* h, long long count,
                                 int n) {
  const long rows = count / n;
  auto run = [=](long lo, long hi) {
    const long at = lo * n;
    forward_rows((const bf16*)x + at, (const bf16*)res + at, (const bf16*)w, (bf16*)y + at, (bf16*)h + at, hi - lo, n);
  };
  if (rows < PAR_ROWS) {
    run(0, rows);
    return;
  }
#pragma omp parallel for schedule(static) num_threads(2)
  for (int t = 0; t < 2; t++) run((rows * t + 1) / 2, (rows * (t + 1) + 1) / 2);
}

extern "C" void add_norm_backward(const void* dy, const void* dh, const void* h, const void* w, void* dx, void* dw,
                                  void* scratch, long long count, int n) {
  alignas(64) F tile[2 * TILE / 8];
  F* acc = scratch ? (F*)scratch : tile;
  const long rows = count / n, stride = (n + 15) / 16 * 2;
  auto run = [=](long lo, long hi, F* sums, bf16* out) {
    const long at = lo * n;
    backward_rows((const bf16*)dy + at, (const bf16*)dh + at, (const bf16*)h + at, (const bf16*)w, (bf16*)dx + at, out,
                  sums, hi - lo, n);
  };
  if (rows < PAR_ROWS) {
    if (rows == 0) memset(dw, 0, 2 * size_t(n));
    run(0, rows, acc, (bf16*)dw);
    return;
  }
#pragma omp parallel for schedule(static) num_threads(2)
  for (int t = 0; t < 2; t++) run((rows * t + 1) / 2, (rows * (t + 1) + 1) / 2, acc + t * stride, nullptr);
  each(n, [&](long i, int m) INLINE {
    const F* s = acc + (i >> 3);
    store((bf16*)dw + i, m, s[0] + s[stride], s[1] + s[stride + 1]);
  });
}
