// Reading and writing one row of an operand. Dtypes and strides end here: kernels see dense rows of float or double.
#pragma once

#include "simd/vec.h"

namespace fastproto::ISA {

template <class To, class From>
INLINE To bit_cast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

struct BFloat16 {
  uint16_t bits;

  INLINE BFloat16(float x) {
    const uint32_t u = bit_cast<uint32_t>(x);
    bits = x != x ? 0x7fc0 : (u + 0x7fff + (u >> 16 & 1)) >> 16;  // to nearest, ties to even
  }
  INLINE operator float() const { return bit_cast<float>(uint32_t(bits) << 16); }
};

struct Float16 {
  uint16_t bits;

  INLINE Float16(float x) {
    const uint32_t sign = bit_cast<uint32_t>(x) >> 16 & 0x8000, u = bit_cast<uint32_t>(x) & 0x7fffffff;
    const float size = bit_cast<float>(u);
    if (!(size < 65520.f)) bits = sign | (x != x ? 0x7e00 : 0x7c00);
    // A subnormal: adding 0.5 rounds to a multiple of 2^-24 and leaves that multiple in the low bits.
    else if (size < 0x1p-14f) bits = sign | (bit_cast<uint32_t>(size + 0.5f) & 0x7ff);
    else bits = sign | (u - (112u << 23) + 0xfff + (u >> 13 & 1)) >> 13;
  }
  INLINE operator float() const {
    const uint32_t sign = uint32_t(bits & 0x8000) << 16, rest = bits & 0x7fff;
    if (rest < 0x400) return bit_cast<float>(sign | bit_cast<uint32_t>(float(rest) * 0x1p-24f));
    return bit_cast<float>(sign | ((rest << 13) + ((rest < 0x7c00 ? 112u : 224u) << 23)));
  }
};

// Converts as many of n elements as the CPU has an instruction for, and returns their number.
INLINE Index convert_vectors(void*, const void*, Index) { return 0; }

using Halfwords = VectorOf<uint16_t, VECTOR_BYTES / 2>;

INLINE Vec<float> load_widened(const BFloat16* from) {
  Halfwords::type bits;
  __builtin_memcpy(&bits, from, sizeof bits);
#if defined(__AVX512F__)
  return Vec<float>(Vec<uint32_t>(_mm512_cvtepu16_epi32(__m256i(bits))) << 16);
#elif defined(__AVX2__)
  return Vec<float>(Vec<uint32_t>(_mm256_cvtepu16_epi32(__m128i(bits))) << 16);
#else
  return Vec<float>(__builtin_convertvector(bits, Vec<uint32_t>) << 16);
#endif
}

INLINE Index convert_vectors(float* to, const BFloat16* from, Index n) {
  const Index last = n - LANES<float>;
  if (last < 0) return 0;
  for (Index i = 0; i < last; i += LANES<float>) store(to + i, load_widened(from + i));
  store(to + last, load_widened(from + last));
  return n;
}

INLINE Index convert_vectors(BFloat16* to, const float* from, Index n) {
  constexpr Index RUN = 2 * LANES<float>;  // a whole vector of results
  if (n < RUN) return 0;
  for (Index next = 0; next < n; next += RUN) {
    const Index first = min(next, n - RUN);
    _Pragma("GCC unroll 1") for (Index i = 0; i < RUN; ++i) to[first + i] = BFloat16(from[first + i]);
  }
  return n;
}

#if defined(__F16C__)
INLINE Index convert_vectors(float* to, const Float16* from, Index n) {
  for (Index i = 0; i + 8 <= n; i += 8) {
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
  }
  return n / 8 * 8;
}

INLINE Index convert_vectors(Float16* to, const float* from, Index n) {
  for (Index i = 0; i + 8 <= n; i += 8) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), _mm256_cvtps_ph(_mm256_loadu_ps(from + i), 0));
  }
  return n / 8 * 8;
}
#endif

// Calls body(pointer) with the view's data as a pointer to its element type.
template <class Body>
INLINE void with_elements(const View& view, Body&& body) {
  switch (view.dtype) {
    case DType::F32: return body(reinterpret_cast<float*>(view.data));
    case DType::F64: return body(reinterpret_cast<double*>(view.data));
    case DType::BF16: return body(reinterpret_cast<BFloat16*>(view.data));
    default: return body(reinterpret_cast<Float16*>(view.data));
  }
}

template <class T>
constexpr DType DTYPE = sizeof(T) == 4 ? DType::F32 : DType::F64;

// Whether a row can be used where it lies, as an array of T.
template <class T>
INLINE bool is_dense(const View& row) {
  return row.dtype == DTYPE<T> && row.stride[0] == sizeof(T);
}

INLINE Index integer_at(const View& row, Index i) {
  const char* at = row.data + i * row.stride[0];
  if (row.dtype == DType::MASK8) return *at;
  if (row.dtype == DType::MASK16) return *reinterpret_cast<const int16_t*>(at);
  if (row.dtype == DType::MASK32) return *reinterpret_cast<const int32_t*>(at);
  return *reinterpret_cast<const int64_t*>(at);
}

// Outputs that hold positions are always int64.
INLINE void store_position(const View& row, Index i, Index position) {
  *reinterpret_cast<int64_t*>(row.data + i * row.stride[0]) = position;
}

// An absent mask keeps everything.
INLINE bool is_kept(const View& mask, Index i) { return !mask || integer_at(mask, i) != 0; }

template <class T>
INLINE void copy(T* to, const T* from, Index n) {
  if (n < LANES<T>) {
    UNROLL for (int i = 0; i < LANES<T> - 1; ++i) if (i < n) to[i] = from[i];
    return;
  }
  for (Index i = 0; i < n - LANES<T>; i += LANES<T>) store(to + i, pinned(load(from + i)));
  store(to + n - LANES<T>, load(from + n - LANES<T>));
}

template <class T>
void convert_row(T* __restrict to, const View& row, Index n) {
  with_elements(row, [&](auto* from) INLINE_LAMBDA {
    const Index step = row.stride[0] / Index(sizeof *from);
    Index i = step == 1 ? convert_vectors(to, from, n) : 0;
    if (step == 1) {
      for (; i < n; ++i) to[i] = T(from[i]);
    } else {
      for (; i < n; ++i) to[i] = T(from[i * step]);
    }
  });
}

// Reads n elements, and fills the rest of the last vector with zeros.
template <class T>
INLINE void load_row(T* to, const View& row, Index n) {
  store(to + (n - 1) / LANES<T> * LANES<T>, Vec<T>{});
  if (is_dense<T>(row)) copy(to, reinterpret_cast<const T*>(row.data), n);
  else convert_row(to, row, n);
}

// Writes or adds n elements, as the view asks. An absent output takes nothing.
template <class T>
void store_row(View row, const T* __restrict from, Index n) {
  if (!row) return;
  if (is_dense<T>(row) && !row.add) return copy(reinterpret_cast<T*>(row.data), from, n);
  with_elements(row, [&](auto* to) INLINE_LAMBDA {
    using Element = std::decay_t<decltype(*to)>;
    const Index step = row.stride[0] / Index(sizeof *to);
    Index i = step == 1 && !row.add ? convert_vectors(to, from, n) : 0;
    if (row.add && step == 1) {
      for (; i < n; ++i) to[i] = Element(to[i] + from[i]);
    } else if (row.add) {
      for (; i < n; ++i) to[i * step] = Element(to[i * step] + from[i]);
    } else if (step == 1) {
      for (; i < n; ++i) to[i] = Element(from[i]);
    } else {
      for (; i < n; ++i) to[i * step] = Element(from[i]);
    }
  });
}

}  // namespace fastproto::ISA
