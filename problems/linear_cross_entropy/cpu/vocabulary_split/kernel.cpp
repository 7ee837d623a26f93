// Linear + cross-entropy with the vocabulary split in two halves, one per thread. One FP32 6x16 broadcast
// micro-kernel does all three products, over blocks of BLOCK vocabulary rows. Forward saves exp(logit - max) as
// panels [tokens / 16][vocabulary][16], so the softmax is vectorised over tokens. Along the width, each group of
// 16 is kept as 8 even then 8 odd elements, which makes bf16 conversion a shift and a mask.
// tune: BLOCK = 48, 24, 84
// tune: UNROLL = 4, 2
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#if defined(__AVX2__) && defined(__FMA__)
#include <immintrin.h>
#endif

#define INLINE __attribute__((always_inline)) inline
#define PRAGMA(x) _Pragma(#x)
#define UNROLLED(n) PRAGMA(GCC unroll n)

namespace {
typedef uint16_t bf16;
typedef float F __attribute__((vector_size(32)));
typedef float LooseF __attribute__((vector_size(32), aligned(4)));
typedef uint32_t U __attribute__((vector_size(32)));

INLINE long up(long n, long m) { return (n + m - 1) / m * m; }
INLINE F ld(const float* p) { return *(const LooseF*)p; }
INLINE void st(float* p, F v) { *(LooseF*)p = v; }
INLINE F all(float x) { return F{x, x, x, x, x, x, x, x}; }
INLINE F mad(F a, F b, F c) {
#if defined(__AVX2__) && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// Up to 16 bf16 values to 16 floats (even, then odd; zero padded), and back.
INLINE void widen(float* to, const bf16* from, long left) {
  U u;
  if (__builtin_expect(left >= 16, 1)) memcpy(&u, from, 32);
  else {
    U part = {};
    memcpy(&part, from, 2 * left);
    u = part;
  }
  st(to, (F)(u << 16));
  st(to + 8, (F)(u & 0xffff0000u));
}
INLINE void narrow(bf16* to, F even, F odd, long left) {
  const U u = (((U)even + 0x8000u) >> 16) | (((U)odd + 0x8000u) & 0xffff0000u);
  if (__builtin_expect(left >= 16, 1)) memcpy(to, &u, 32);
  else {
    U part = u;
    memcpy(to, &part, 2 * left);
  }
}

// exp(x) for x <= 0. Tiny results become zero, and a NaN stays.
INLINE F exp_negative(F x) {
  const F magic = all(12582912.0f + 127.0f);
  const F y = x * 1.44269504f, n = y + magic, f = y - (n - magic);
  F p = mad(f, all(0.00967077f), all(0.05587551f));
  p = mad(p, f, all(0.24022212f));
  p = mad(p, f, all(0.69312726f));
  p = mad(p, f, all(1.0f));
  return (F)((U)(p * (F)((U)n << 23)) & ~(U)(y < all(-125.0f)));
}

// Prefetches a range, a few lines at a time.
struct Ahead {
  const char *at, *end;
  Ahead(const bf16* from, const bf16* to) : at((const char*)from), end((const char*)to) {}
  INLINE void step(int lines) {
    for (; lines && at < end; lines--, at += 64) __builtin_prefetch(at, 0, 2);
  }
};

// ROWS x 16 sums of a[i * row + k * step] * b[k][16], handed to out(i, low, high).
template <int ROWS, class Out>
__attribute__((noinline)) void tile(const float* a, long row, long step, const float* b, long depth, Out out) {
  F low[ROWS], high[ROWS];
  UNROLLED(6)
  for (int i = 0; i < ROWS; i++) low[i] = high[i] = F{};
  UNROLLED(UNROLL)
  for (long k = 0; k < depth; k++) {
    const F b0 = ld(b), b1 = ld(b + 8);
    UNROLLED(6)
    for (int i = 0; i < ROWS; i++) {
      const F x = all(a[i * row]);
      low[i] = mad(x, b0, low[i]);
      high[i] = mad(x, b1, high[i]);
    }
    a += step;
    b += 16;
  }
  UNROLLED(6)
  for (int i = 0; i < ROWS; i++) out(i, low[i], high[i]);
}
struct Put {
  float* c;
  INLINE void operator()(int i, F x, F y) const { st(c + 16 * i, x), st(c + 16 * i + 8, y); }
};
struct Add {
  float* c;
  INLINE void operator()(int i, F x, F y) const {
    float* p = c + 16 * i;
    st(p, ld(p) + x), st(p + 8, ld(p + 8) + y);
  }
};
struct Round {
  bf16* c;
  long stride, rows, left;
  float scale;
  INLINE void operator()(int i, F x, F y) const {
    if (i < rows) narrow(c + i * stride, x * scale, y * scale, left);
  }
};

// The saved buffer: exponentials [Tp * Vp], factor [2][Tp], own [Tp], sums [2][Tp], then forward's scratch.
struct Sizes {
  long T, K, V, Tp, Kp, Vp;
  Sizes(long t, long k, long v) : T(t), K(k), V(v), Tp(up(t, 16)), Kp(up(k, 16)), Vp(up(v, 6)) {}
  long edge(int part) const { return std::min(V, (Vp / 6 * part + 1) / 2 * 6); }
};

void forward_part(const Sizes s, int part, const bf16* h, const bf16* w, const int64_t* labels, float* saved) {
  const auto [T, K, V, Tp, Kp, Vp] = s;
  const long lo = s.edge(part), hi = s.edge(part + 1);
  float* stats = saved + Tp * Vp;
  float *top = stats + part * Tp, *own = stats + 2 * Tp, *sums = stats + (3 + part) * Tp;
  float *ht = stats + 5 * Tp + part * (Tp + BLOCK) * Kp, *wf = ht + Tp * Kp;

  Ahead first(w + lo * K, w + std::min(hi, lo + BLOCK) * K);
  for (long t = 0; t < Tp; t++) {
    first.step(3);
    float* to = ht + (t & ~15L) * Kp + (t & 15);
    for (long k = 0; k < Kp; k += 16) {
      float group[16] = {};
      if (t < T) widen(group, h + t * K + k, K - k);
      for (int j = 0; j < 16; j++) to[(k + j) * 16] = group[j];
    }
  }
  for (long v0 = lo; v0 < hi; v0 += BLOCK) {
    const long n = std::min<long>(BLOCK, hi - v0);
    for (long v = 0; v < n; v++)
      for (long k = 0; k < K; k += 16) widen(wf + v * Kp + k, w + (v0 + v) * K + k, K - k);
    if (n % 6) memset(wf + n * Kp, 0, (up(n, 6) - n) * Kp * sizeof(float));
    Ahead next(w + (v0 + n) * K, w + std::min(hi, v0 + n + BLOCK) * K);
    for (long t = 0; t < Tp; t += 16)
      for (long v = 0; v < n; v += 6) {
        float* c = saved + t * Vp + (v0 + v) * 16;
        for (int i = 0; i < 6; i++) __builtin_prefetch(c + 16 * i, 1);
        next.step(6);
        tile<6>(wf + v * Kp, Kp, 1, ht + t * Kp, Kp, Put{c});
      }
  }
  // Take the label's logit out, so that the sums cover the other classes only.
  for (long t = 0; t < T; t++)
    if (labels[t] >= lo && labels[t] < hi) {
      float& z = saved[(t & ~15L) * Vp + labels[t] * 16 + (t & 15)];
      own[t] = z;
      z = -INFINITY;
    }
  for (long t = 0; t < Tp; t += 16) {
    float* p = saved + t * Vp;
    F m0 = all(-FLT_MAX), m1 = m0, s0 = {}, s1 = {};
    for (long v = lo; v < hi; v++) {
      const F x = ld(p + v * 16), y = ld(p + v * 16 + 8);
      m0 = x > m0 ? x : m0;
      m1 = y > m1 ? y : m1;
    }
    for (long v = lo; v < hi; v++) {
      const F x = exp_negative(ld(p + v * 16) - m0), y = exp_negative(ld(p + v * 16 + 8) - m1);
      st(p + v * 16, x), st(p + v * 16 + 8, y);
      s0 += x, s1 += y;
    }
    st(top + t, m0), st(top + t + 8, m1);
    st(sums + t, s0), st(sums + t + 8, s1);
  }
}

// Scratch: this part's dH [Kp / 16][Tp][16], H in the same layout, W [Kp / 16][BLOCK][16], G [BLOCK][Tp + 16].
void backward_part(const Sizes s, int part, const bf16* h, const bf16* w, const int64_t* labels, const float* saved,
                   float scale, bf16* dw, float* dh) {
  const auto [T, K, V, Tp, Kp, Vp] = s;
  const long lo = s.edge(part), hi = s.edge(part + 1), Gs = Tp + 16;
  const float *factor = saved + Tp * Vp + part * Tp, *own = saved + Tp * Vp + 2 * Tp;
  float *hp = dh + Tp * Kp, *wp = hp + Tp * Kp, *g = wp + BLOCK * Kp;

  memset(dh, 0, Tp * Kp * sizeof(float));
  for (long t = 0; t < T; t++)
    for (long k = 0; k < K; k += 16) widen(hp + k * Tp + t * 16, h + t * K + k, K - k);
  for (long v0 = lo; v0 < hi; v0 += BLOCK) {
    const long n = std::min<long>(BLOCK, hi - v0), padded = up(n, 6);
    for (long t = 0; t < Tp; t += 16) {
      const float* p = saved + t * Vp + v0 * 16;
      const F f0 = ld(factor + t), f1 = ld(factor + t + 8);
      for (long v = 0; v < padded; v++) {
        st(g + v * Gs + t, ld(p + v * 16) * f0);
        st(g + v * Gs + t + 8, ld(p + v * 16 + 8) * f1);
      }
    }
    for (long t = 0; t < T; t++)
      if (uint64_t(labels[t] - v0) < uint64_t(n)) g[(labels[t] - v0) * Gs + t] = own[t];
    for (long k = 0; k < K; k += 16)
      for (long v = 0; v < n; v++) widen(wp + k * BLOCK + v * 16, w + (v0 + v) * K + k, K - k);

    Ahead output(dw + v0 * K, dw + (v0 + n) * K);
    for (long k = 0; k < K; k += 16)
      for (long t = 0; t < Tp;) {
        output.step(BLOCK / 21 + 1);
        const Add add{dh + k * Tp + t * 16};
        if (Tp - t > 8 || Tp - t == 6) tile<6>(g + t, 1, Gs, wp + k * BLOCK, n, add), t += 6;
        else tile<4>(g + t, 1, Gs, wp + k * BLOCK, n, add), t += 4;
      }
    Ahead next(w + (v0 + n) * K, w + std::min(hi, v0 + n + BLOCK) * K);
    for (long k = 0; k < K; k += 16)
      for (long v = 0; v < n; v += 6) {
        next.step(3);
        tile<6>(g + v * Gs, Gs, 1, hp + k * Tp, T, Round{dw + (v0 + v) * K + k, K, n - v, K - k, scale});
      }
  }
}
}  // namespace

extern "C" void head_forward(const void* h, const void* w, const void* label_data, float* saved, float* loss, int T,
                             int K, int V) {
  const Sizes s(T, K, V);
  const int64_t* labels = (const int64_t*)label_data;
#pragma omp parallel for schedule(static) num_threads(2)
  for (int part = 0; part < 2; part++) forward_part(s, part, (const bf16*)h, (const bf16*)w, labels, saved);

  // Merge the halves: the maxima become rescale factors, and the label's logit becomes its gradient.
  float *f0 = saved + s.Tp * s.Vp, *f1 = f0 + s.Tp, *own = f1 + s.Tp, *s0 = own + s.Tp, *s1 = s0 + s.Tp;
  double total = 0;
  long count = 0;
  for (long t = 0; t < s.Tp; t++) {
    if (t >= T || labels[t] < 0 || labels[t] >= V) {
      f0[t] = f1[t] = own[t] = 0.0f * (s0[t] + s1[t]);
      continue;
    }
    const double z = own[t], m = std::max<double>(std::max(f0[t], f1[t]), z);
    const double e0 = std::exp(f0[t] - m), e1 = std::exp(f1[t] - m), mine = std::exp(z - m);
    const double others = e0 * s0[t] + e1 * s1[t], sum = others + mine, inverse = 1 / sum;
    total += (m - z) + (mine == 1 && others < 1e-8 ? others : std::log(sum));
    count++;
    f0[t] = float(e0 * inverse), f1[t] = float(e1 * inverse), own[t] = float(-others * inverse);
  }
  *loss = float(total / double(count));
}

extern "C" void head_backward(const float* grad, const void* h, const void* w, const void* label_data,
                              const float* saved, float* scratch, void* dh, void* dw, int T, int K, int V) {
  const Sizes s(T, K, V);
  const int64_t* labels = (const int64_t*)label_data;
  long count = 0;
  for (long t = 0; t < T; t++) count += labels[t] >= 0 && labels[t] < V;
  const float scale = !count ? 0.0f : std::isnan(*grad) ? NAN : *grad / count;
  const long share = (2 * s.Tp + BLOCK) * s.Kp + BLOCK * (s.Tp + 16);
#pragma omp parallel for schedule(static) num_threads(2)
  for (int part = 0; part < 2; part++)
    backward_part(s, part, (const bf16*)h, (const bf16*)w, labels, saved, scale, (bf16*)dw, scratch + part * share);

  for (long k = 0; k < K; k += 16)
    for (long t = 0; t < T; t++) {
      const float *a = scratch + k * s.Tp + t * 16, *b = a + share;
      narrow((bf16*)dh + t * K + k, (ld(a) + ld(b)) * scale, (ld(a + 8) + ld(b + 8)) * scale, K - k);
    }
}
