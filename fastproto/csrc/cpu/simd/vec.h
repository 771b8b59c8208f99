// The vector type that every kernel is written over.
//
// It is the compiler's own (GCC and Clang), so arithmetic, comparisons and `?:` work lane by lane on any CPU.
// Intrinsics appear only where the compiler would not find the instruction. setup.py defines ISA, the namespace,
// and VECTOR_BYTES. Code in that namespace calls no standard-library template, since the linker would be free
// to keep the AVX-512 copy of it.
#pragma once

#include <type_traits>

#include "runtime/kernel.h"

#if defined(__AVX2__)
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns about its own AVX-512 header
#endif
#include <immintrin.h>
#endif

#define UNROLL _Pragma("GCC unroll 32")
#define INLINE_LAMBDA __attribute__((always_inline))

namespace fastproto::ISA {

template <class T, int BYTES>
struct VectorOf {
  typedef T type __attribute__((vector_size(BYTES)));
  typedef T unaligned __attribute__((vector_size(BYTES), aligned(1)));  // it aliases T, and no index or pointer
};
template <class T>
using Vec = typename VectorOf<T, VECTOR_BYTES>::type;
template <class V>
using Lane = std::decay_t<decltype(V{}[0])>;
template <class V>
using Bits = decltype(V{} < V{});

template <class T>
constexpr int LANES = VECTOR_BYTES / sizeof(T);
constexpr int REGISTERS = VECTOR_BYTES == 64 ? 32 : 16;
template <class T>
constexpr T INF = T(__builtin_inf());

template <class T>
INLINE Vec<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T, VECTOR_BYTES>::unaligned*>(from);
}

template <class T>
INLINE void store(T* to, Vec<T> v) {
  *reinterpret_cast<typename VectorOf<T, VECTOR_BYTES>::unaligned*>(to) = v;
}

template <class T>
INLINE Vec<T> splat(T x) {
  return x - Vec<T>{};
}

// True in the first `count` lanes.
template <class T>
INLINE Bits<Vec<T>> first_lanes(Index count) {
  Bits<Vec<T>> lanes;
  UNROLL for (int i = 0; i < LANES<T>; ++i) lanes[i] = -(i < count);
  return lanes;
}

// Whether any lane of a comparison is true.
template <class B>
INLINE bool any(B bits) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(bits), __m512i(bits));
#elif defined(__AVX2__)
  return !_mm256_testz_si256(__m256i(bits), __m256i(bits));
#else
  Lane<B> all = 0;
  UNROLL for (unsigned i = 0; i < sizeof bits / sizeof all; ++i) all |= bits[i];
  return all;
#endif
}

// The address need not be valid.
INLINE void prefetch(const char* base, Index offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
}

// Pins a value in a register, where the compiler would rather load it again for each use.
template <class V>
INLINE V pinned(V v) {
#if defined(__AVX2__)
  asm("" : "+v"(v));
#endif
  return v;
}

// fma(a, b, c) is a * b + c. larger(a, b) and smaller(a, b) give b when either is NaN.
template <class V>
INLINE V fma(V a, V b, V c) {
  return a * b + c;
}
template <class V>
INLINE V larger(V a, V b) {
  return a > b ? a : b;
}
template <class V>
INLINE V smaller(V a, V b) {
  return a < b ? a : b;
}

#if defined(__AVX512F__)
#define INTRINSIC(name) _mm512_##name
#elif defined(__AVX2__)
#define INTRINSIC(name) _mm256_##name
#endif
#ifdef INTRINSIC
INLINE Vec<float> fma(Vec<float> a, Vec<float> b, Vec<float> c) { return INTRINSIC(fmadd_ps)(a, b, c); }
INLINE Vec<double> fma(Vec<double> a, Vec<double> b, Vec<double> c) { return INTRINSIC(fmadd_pd)(a, b, c); }
INLINE Vec<float> larger(Vec<float> a, Vec<float> b) { return INTRINSIC(max_ps)(a, b); }
INLINE Vec<float> smaller(Vec<float> a, Vec<float> b) { return INTRINSIC(min_ps)(a, b); }
#endif

// The maximum, or NaN when either is NaN: a lane of all ones is a NaN.
template <class V>
INLINE V larger_or_nan(V a, V b) {
  return V(Bits<V>(larger(a, b)) | (a != a));
}

template <class V>
INLINE V relu(V v) {
  return larger(V{}, v);
}

template <class V>
INLINE V abs(V v) {
  return V(Bits<V>(v) & ~Bits<V>(-V{}));
}

// `magnitude`, negated in the lanes where `sign` is negative.
template <class V>
INLINE V times_sign(V magnitude, V sign) {
  return V(Bits<V>(magnitude) ^ (Bits<V>(sign) & Bits<V>(-V{})));
}

template <class V>
union Halves {
  V whole;
  typename VectorOf<Lane<V>, sizeof(V) / 2>::type half[2];
};

// Adds the upper half of a vector to its lower half, until 16 bytes are left.
template <class V>
INLINE auto fold(V v) {
  if constexpr (sizeof(V) == 16) {
    return v;
  } else {
    const Halves<V> parts = {v};
    return fold(parts.half[0] + parts.half[1]);
  }
}

template <class V>
INLINE Lane<V> sum(V v) {
  const auto x = fold(v);
  if constexpr (sizeof(Lane<V>) == 8) return x[0] + x[1];
  else return (x[0] + x[2]) + (x[1] + x[3]);
}

// The largest lane, of a vector that holds no NaN.
template <class V>
INLINE Lane<V> largest(V v) {
  if constexpr (sizeof(V) == 2 * sizeof(Lane<V>)) {
    return v[0] > v[1] ? v[0] : v[1];
  } else {
    const Halves<V> parts = {v};
    return largest(larger(parts.half[0], parts.half[1]));
  }
}

// to[i] = sum(v[i]), bit for bit. Four float sums share their shuffles.
template <class T, int COUNT>
INLINE void store_sums(T* to, const Vec<T> (&v)[COUNT]) {
#if defined(__AVX2__)
  if constexpr (sizeof(T) == 4 && COUNT == 4) {
    const __m128 a = fold(v[0]), b = fold(v[1]), c = fold(v[2]), d = fold(v[3]);
    const __m128 ab = _mm_unpacklo_ps(a, b) + _mm_unpackhi_ps(a, b), cd = _mm_unpacklo_ps(c, d) + _mm_unpackhi_ps(c, d);
    return _mm_storeu_ps(to, _mm_movelh_ps(ab, cd) + _mm_movehl_ps(cd, ab));
  }
#endif
  UNROLL for (int i = 0; i < COUNT; ++i) to[i] = sum(v[i]);
}

// Covers [0, count) with calls of body(size, first). `size` is a compile-time constant: SIZE while that many are
// left, then half of it, and so on. This is how register tiles meet ragged edges.
template <int SIZE, class Body>
INLINE void in_groups(Index count, Body&& body, Index first = 0) {
  for (; first + SIZE <= count; first += SIZE) body(std::integral_constant<int, SIZE>{}, first);
  if constexpr (SIZE > 1) in_groups<SIZE / 2>(count, body, first);
}

// The same, but all that is left over makes one group.
template <int SIZE, class Body>
INLINE void in_whole_groups(Index count, Body&& body, Index first = 0) {
  for (; first + SIZE <= count; first += SIZE) body(std::integral_constant<int, SIZE>{}, first);
  if constexpr (SIZE > 1) {
    if (first < count) in_whole_groups<SIZE - 1>(count, body, first);
  }
}

}  // namespace fastproto::ISA
