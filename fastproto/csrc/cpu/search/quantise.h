// A vector as bytes: x = step · codes + e, with a bound on the norm of e.
#pragma once

#include "simd/dot_instructions.h"
#include "blocks/matrix.h"

namespace fastproto::ISA::quantise {

// Without `byte_dots`, products are summed in the two 16-bit halves of a word, over a run of features. Those sums may
// wrap on the way. They end in range by Cauchy and Schwarz, if the norms of a half's codes multiply to under 2¹⁵.
constexpr Index RUN = 128;

struct Limits {
  float code, half_norm;
  int offset;  // is added to each code
};
constexpr Limits PROTOTYPE = {127, 256, 128};  // the same on every CPU, since these codes are stored
constexpr Limits QUERY_FOR_HALVES = {64, 127, 0}, QUERY_FOR_ROWS = {64, INF<float>, 0}, QUERY = {127, INF<float>, 0};

struct Facts {
  float step;
  float error;   // at least ‖e‖
  float norm;    // at least ‖x‖ + ‖e‖
  float square;  // ‖x‖², less a margin for all rounding in a distance and in its bound
};
constexpr Index FACTS = sizeof(Facts) / sizeof(float);

// The words that hold D codes. They fill whole vectors of any instruction set.
INLINE Index words_for(Index D) { return round_up(D, 64) / 4; }

// The share of a squared norm, and the amount, that rounding and underflow cannot exceed in a distance and its bound.
INLINE float margin_for(Index D) { return (8 * D + 128) * __FLT_EPSILON__; }
INLINE float underflow_for(Index D) { return (D + 16) * __FLT_MIN__; }

// Quantises x − centre. Both are padded with zeros to whole vectors. A vector that is not finite gets a `square` that
// is not finite either, and so no bound.
inline Facts row(const float* x, const float* centre, Index D, const Limits& limits, int32_t* words) {
  using V = Vec<float>;
  V top = {};
  float square = 0, largest_half = 0;
  for (Index first = 0; first < D; first += RUN) {
    V squares = {};
    for (Index d = first; d < min(D, first + RUN); d += LANES<float>) {
      const V centred = load(x + d) - load(centre + d);
      top = larger(abs(centred), top);
      squares = fma(centred, centred, squares);
    }
    const auto by_byte = fold(squares);
    const float low = by_byte[0] + by_byte[1], high = by_byte[2] + by_byte[3];
    square += low + high;
    largest_half = larger(larger(low, high), largest_half);
  }
  // Rounding adds at most √64 / 2 to the norm of a half.
  float step = larger(largest(top) / limits.code, __builtin_sqrtf(largest_half) / (limits.half_norm - 4.5f));
  const bool is_usable = square < INF<float> && step > 1e-18f;
  if (!is_usable) step = 0;

  uint8_t* bytes = reinterpret_cast<uint8_t*>(words);
  const V inverse = splat(is_usable ? 1 / step : 0), rounder = splat(0x1.8p23f + limits.offset);
  V errors = {};
  Index d = 0;
  for (; d < D; d += LANES<float>) {
    const V centred = load(x + d) - load(centre + d);
    const V rounded = is_usable ? fma(centred, inverse, rounder) : rounder;  // its low byte is the code
    const V error = fma(rounded - rounder, splat(-step), centred);
    errors = fma(error, error, errors);
#if defined(__AVX512F__)
    _mm_storeu_si128(reinterpret_cast<__m128i*>(bytes + d), _mm512_cvtepi32_epi8(__m512i(rounded)));
#elif defined(__AVX2__)
    const __m256i picked = _mm256_shuffle_epi8(__m256i(rounded), _mm256_set1_epi32(0x0c080400));
    const __m128i both = _mm_unpacklo_epi32(_mm256_castsi256_si128(picked), _mm256_extracti128_si256(picked, 1));
    _mm_storel_epi64(reinterpret_cast<__m128i*>(bytes + d), both);
#else
    using Bytes = VectorOf<uint8_t, LANES<float>>::type;
    const Bytes codes = __builtin_convertvector(Vec<uint32_t>(rounded), Bytes);
    __builtin_memcpy(bytes + d, &codes, sizeof codes);
#endif
  }
  __builtin_memset(bytes + d, limits.offset, 4 * words_for(D) - d);

  const float margin = margin_for(D), underflow = underflow_for(D);
  const float error = __builtin_sqrtf(sum(errors) + underflow) * (1 + margin);
  return {step, error, __builtin_sqrtf(square + underflow) * (1 + margin) + error, (1 - margin) * square - underflow};
}

enum Operand { PROTOTYPES, CENTRE, OUT_CODES, OUT_FACTS };

inline Tiling tiling(const Sizes& size) {
  constexpr double CYCLES = 2;  // for each number; the outputs' axes W and F add no work
  constexpr Index ROWS = 256;   // that share one copy of the centre
  return {CYCLES / (size['W'] * size['F']), {{'N', ROWS, grains::ANY}}};
}

// The outputs are dense, of int32 and float32.
inline void prototypes(const Tile& tile) {
  const Index D = tile.size['D'];
  const float* centre = read_row<float>(tile.operand[CENTRE], D);
  float* x = Matrix<float>(1, D)[0];
  for (Index n = 0; n < tile.size['N']; ++n) {
    load_row(x, tile.operand[PROTOTYPES][n], D);
    int32_t* words = reinterpret_cast<int32_t*>(tile.operand[OUT_CODES][n].data);
    *reinterpret_cast<Facts*>(tile.operand[OUT_FACTS][n].data) = row(x, centre, D, PROTOTYPE, words);
  }
}

constexpr Kernel KERNEL = {"quantise", "ND D -> NW NF", tiling, prototypes, prototypes};

}  // namespace fastproto::ISA::quantise
