// One decoding step in one call. A task is one (batch, kv head): it updates the caches, then streams K and V once
// for four query heads. Scores: tiles of 2 tokens x 4 heads, while V is prefetched. Values: tiles of 4 heads x 16
// channels, while the next task's K is prefetched. 16 bf16 widen to even and odd FP32 vectors by shift and mask.
// Huge scores are redone in double. With two threads, one takes tasks from the front and one from the back.
// tune: PAR_TOKENS = 24, 48, 12, 100
// tune: LOCALITY = 2, 3
#include <cmath>
#include <cstdint>
#include <cstring>
#if defined(__AVX2__) && defined(__FMA__)
#include <immintrin.h>
#define HAVE_AVX2 1
#endif

#define INLINE __attribute__((always_inline)) inline
#define FOUR(h) _Pragma("GCC unroll 4") for (int h = 0; h < 4; h++)

namespace {
typedef uint16_t bf16;
typedef float F __attribute__((vector_size(32)));
typedef uint32_t U __attribute__((vector_size(32)));
struct Pair { F e, o; };
struct Job {
  const bf16 *q, *key, *value;
  bf16 *kc, *vc, *out;
  long group, T, D;
};

INLINE F all(float x) { return F{x, x, x, x, x, x, x, x}; }
INLINE F swap_halves(F v) { return F{v[4], v[5], v[6], v[7], v[0], v[1], v[2], v[3]}; }
INLINE F larger(F a, F b) { return a > b ? a : b; }
INLINE void fetch(const bf16* p) { __builtin_prefetch(p, 0, LOCALITY); }
INLINE F mad(F a, F b, F c) {
#ifdef HAVE_AVX2
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}
// The totals of a[0..3], then those of b[0..3].
INLINE F totals(const F* a, const F* b) {
#ifdef HAVE_AVX2
  const F u = _mm256_hadd_ps(_mm256_hadd_ps(a[0], a[1]), _mm256_hadd_ps(a[2], a[3]));
  const F v = _mm256_hadd_ps(_mm256_hadd_ps(b[0], b[1]), _mm256_hadd_ps(b[2], b[3]));
  return _mm256_add_ps(_mm256_permute2f128_ps(u, v, 0x21), _mm256_blend_ps(u, v, 0xf0));
#else
  F r = {};
  for (int h = 0; h < 4; h++)
    for (int i = 0; i < 8; i++) r[h] += a[h][i], r[h + 4] += b[h][i];
  return r;
#endif
}
INLINE Pair load(const bf16* p, long count) {
  U u = {};
  memcpy(&u, p, 2 * count);
  return {(F)(u << 16), (F)(u & 0xffff0000u)};
}
INLINE void store(bf16* p, long count, F e, F o) {
  const U u = (((U)e + 0x8000u) >> 16) | (((U)o + 0x8000u) & 0xffff0000u);
  memcpy(p, &u, 2 * count);
}
// 2^y for y <= 0. Tiny results become zero, and a NaN stays.
INLINE F power_of_two(F y) {
  const F magic = all(12582912.0f + 127.0f), n = y + magic, f = y - (n - magic);
  F p = mad(f, all(0.00967077f), all(0.05587551f));
  p = mad(p, f, all(0.24022212f));
  p = mad(p, f, all(0.69312726f));
  p = mad(p, f, all(1.0f));
  return (F)((U)(p * (F)((U)n << 23)) & ~(U)(y < all(-125.0f)));
}

inline double wide(bf16 v) {
  const uint32_t u = uint32_t(v) << 16;
  float f;
  memcpy(&f, &u, 4);
  return f;
}
// One head's scores less their maximum, in double.
__attribute__((noinline, cold)) void exact_scores(const bf16* q, const bf16* k, float* s, long T, long D) {
  double top = -INFINITY;
  for (int pass = 0; pass < 2; pass++) {
    for (long t = 0; t < T; t++) {
      double dot = 0;
      for (long d = 0; d < D; d++) dot += wide(q[d]) * wide(k[t * D + d]);
      if (pass) s[4 * t] = float(dot - top);
      else if (dot > top) top = dot;
    }
    if (top == -INFINITY) top = 0;
  }
}

// FIXED is the head size (a multiple of 16), or 0 for any. `next` is the task to prefetch.
template <int FIXED>
__attribute__((noinline)) void attend(const Job& job, long task, long next, F* work) {
  const long D = FIXED ? FIXED : job.D, T = job.T, G = job.group;
  auto count = [D](long d) -> long { return FIXED || D - d >= 16 ? 16 : D - d; };
  const float scale = 1.44269504f / std::sqrt(float(D));
  bf16 *k = job.kc + task * T * D, *v = job.vc + task * T * D;
  const bf16* next_k = job.kc + next * T * D;
  F *qf = work, *scores = work + (D + 15) / 16 * 8;
  float* s = (float*)scores;  // [token][4 heads]

  for (long d = 0; d < D; d += 16) {
    memcpy(k + (T - 1) * D + d, job.key + task * D + d, 2 * count(d));
    memcpy(v + (T - 1) * D + d, job.value + task * D + d, 2 * count(d));
  }
  for (long d = 0; d < D; d += 32) {
    fetch(job.key + next * D + d);
    fetch(job.value + next * D + d);
    fetch(job.vc + ((next + 1) * T - 1) * D + d);
  }

  for (long g = 0; g < G; g += 4) {
    const long heads = G - g < 4 ? G - g : 4, at = (task * G + g) * D, ahead = (next * G + g) * D;
#pragma GCC unroll 1
    for (long h = 0; h < 4; h++) {
      const long row = (h < heads ? h : 0) * D;
#pragma GCC unroll 2
      for (long d = 0; d < D; d += 16) {
        fetch(job.q + ahead + row + d);
        fetch(job.out + ahead + row + d);
        const Pair x = load(job.q + at + row + d, count(d));
        qf[(d >> 1) + h] = x.e;
        qf[(d >> 1) + 4 + h] = x.o;
      }
    }

    F top = all(-INFINITY);
    for (long t = 0; t < T; t += 2) {
      const bf16 *k0 = k + t * D, *k1 = t + 1 < T ? k0 + D : k0;
      F a[4], b[4];
      FOUR(h) a[h] = b[h] = F{};
#pragma GCC unroll 1
      for (long d = 0; d < D; d += 16) {
        fetch(v + t * D + 2 * d);
        const Pair x = load(k0 + d, count(d)), y = load(k1 + d, count(d));
        const F* q = qf + (d >> 1);
        FOUR(h) a[h] = mad(q[h], x.e, a[h]), b[h] = mad(q[h], y.e, b[h]);
        FOUR(h) a[h] = mad(q[4 + h], x.o, a[h]), b[h] = mad(q[4 + h], y.o, b[h]);
      }
      const F both = totals(a, b);
      scores[t >> 1] = both;
      top = larger(both, top);
    }
    top = larger(top, swap_halves(top));
    float pivot[4] = {top[0], top[1], top[2], top[3]};
    for (long h = 0; h < heads; h++)
      if (__builtin_expect(!(std::fabs(pivot[h]) * scale < 2048.0f), 0)) {
        exact_scores(job.q + at + h * D, k, s + h, T, D);
        top[h] = top[h + 4] = 0;
      }

    F sum = {};
    for (long t = 0; t < T; t += 2) {
      F p = power_of_two((scores[t >> 1] - top) * scale);
      if (t + 1 == T) p = (F)((U)p & U{~0u, ~0u, ~0u, ~0u, 0, 0, 0, 0});
      scores[t >> 1] = p;
      sum += p;
    }
    sum += swap_halves(sum);
    const F inverse = all(1.0f) / (sum == F{} ? all(1.0f) : sum);

    const bf16* stream = next_k;
    bf16* out = job.out + at;
#pragma GCC unroll 1
    for (long d = 0; d < D; d += 16) {
      F e[4], o[4];
      FOUR(h) e[h] = o[h] = F{};
#pragma GCC unroll 1
      for (long t = 0; t < T; t++, stream += 16) {
        fetch(stream);
        const Pair x = load(v + t * D + d, count(d));
        FOUR(h) {
          const F p = all(s[4 * t + h]);
          e[h] = mad(p, x.e, e[h]);
          o[h] = mad(p, x.o, o[h]);
        }
      }
      FOUR(h) {
        if (h < heads) store(out + h * D + d, count(d), e[h] * inverse[h], o[h] * inverse[h]);
      }
    }
  }
}
}  // namespace

// scratch is null while D + T <= 480, and else holds 8 * (D + T + 32) floats.
extern "C" void decode(const void* q, const void* key, const void* value, void* kc, void* vc, void* out, void* scratch,
                       int tasks, int group, int T, int D) {
  const Job job{(const bf16*)q, (const bf16*)key, (const bf16*)value, (bf16*)kc, (bf16*)vc, (bf16*)out, group, T, D};
  const auto run = D == 128 ? attend<128> : attend<0>;
  if (T < PAR_TOKENS) {
    F local[256];
    for (long i = 0; i < tasks; i++) run(job, i, i + 1 < tasks ? i + 1 : i, scratch ? (F*)scratch : local);
    return;
  }
  alignas(64) int claimed[16] = {};
#pragma omp parallel for schedule(static) num_threads(2)
  for (int side = 0; side < 2; side++) {
    F local[256];
    F* work = scratch ? (F*)scratch + side * ((long(D) + T + 32) / 2) : local;
    const long step = side ? -1 : 1;
    for (long i = side ? tasks - 1 : 0; __atomic_fetch_add(claimed, 1, __ATOMIC_RELAXED) < tasks; i += step)
      run(job, i, i + step >= 0 && i + step < tasks ? i + step : i, work);
  }
}
