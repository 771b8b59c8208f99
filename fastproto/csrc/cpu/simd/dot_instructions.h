// Instructions that multiply the small numbers packed in a 32-bit word, and sum the products.
//
// AVX-512 has two of them as extensions. They are written in assembly, so that one build serves CPUs with and without.
// The other instruction sets have slow imitations, by which the tests run the same kernels on any machine.
#pragma once

#include "simd/vec.h"

namespace fastproto::ISA {

using Words = Vec<int32_t>;

INLINE const Extensions& extensions() {
#if defined(__AVX512F__)
  return real_extensions;
#else
  return imitated_extensions;
#endif
}

// Whether products of bfloat16 pairs are many times as fast as float32. An imitation computes them by
// `add_bfloat16_dots`.
INLINE bool has_matrix_unit() {
#if defined(__AVX512F__)
  return real_extensions.matrix_unit && may_use_amx();
#else
  return imitated_extensions.matrix_unit;
#endif
}

// total + the four products of an unsigned and a signed byte. Needs `byte_dots`.
INLINE Words add_byte_dots(Words total, Words unsigned_bytes, Words signed_bytes) {
#if defined(__AVX512F__)
  asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(unsigned_bytes), "v"(signed_bytes));
#else
  UNROLL for (int shift = 0; shift < 32; shift += 8) {
    total += (unsigned_bytes >> shift & 255) * (Words(Vec<uint32_t>(signed_bytes) << (24 - shift)) >> 24);
  }
#endif
  return total;
}

// total + the two products of bfloat16 numbers. Needs `bfloat16_dots`.
INLINE Vec<float> add_bfloat16_dots(Vec<float> total, Vec<float> a, Vec<float> b) {
#if defined(__AVX512F__)
  asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  return total;
#else
  const auto low = [](Vec<float> x) { return Vec<float>(Vec<uint32_t>(x) << 16); };
  const auto high = [](Vec<float> x) { return Vec<float>(Vec<uint32_t>(x) & 0xffff0000); };
  return fma(low(a), low(b), fma(high(a), high(b), total));
#endif
}

// Two vectors, rounded to bfloat16, as the low and the high halves of words.
INLINE Vec<float> paired(Vec<float> low, Vec<float> high) {
  using Unsigned = Vec<uint32_t>;
  return Vec<float>((Unsigned(low) + 0x8000) >> 16 | ((Unsigned(high) + 0x8000) & 0xffff0000));
}

using Shorts = Vec<uint16_t>;  // sums of these wrap round

// In each half of a word, its two products of an unsigned byte and a signed one from −64 to 64.
INLINE Shorts half_byte_dots(Words unsigned_bytes, Words signed_bytes) {
#if defined(__AVX512F__)
  return Shorts(_mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes)));
#elif defined(__AVX2__)
  return Shorts(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
#else
  using Signed = Vec<int16_t>;
  const Shorts a = Shorts(unsigned_bytes), b = Shorts(signed_bytes);
  return (a & 255) * Shorts(Signed(b << 8) >> 8) + (a >> 8) * Shorts(Signed(b) >> 8);
#endif
}

// total + more. GCC would copy the total to another register each time.
INLINE Shorts added(Shorts total, Shorts more) {
#if defined(__AVX2__)
  asm("vpaddw %1, %0, %0" : "+v"(total) : "v"(more));
  return total;
#else
  return total + more;
#endif
}

// The sum of each word's two halves, which are taken as signed.
INLINE Words sum_of_halves(Shorts halves) {
#if defined(__AVX512F__)
  return Words(_mm512_madd_epi16(__m512i(halves), _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
  return Words(_mm256_madd_epi16(__m256i(halves), _mm256_set1_epi16(1)));
#else
  return (Words(Vec<uint32_t>(halves) << 16) >> 16) + (Words(halves) >> 16);
#endif
}

}  // namespace fastproto::ISA
