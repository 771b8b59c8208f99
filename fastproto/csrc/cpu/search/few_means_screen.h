// Bounds on the squared distances from rows that are stored as bytes to a few means.
//
// With so few means, reading a row costs as much as multiplying it. The means therefore stay in float32, and only the
// row's own error e is left: x · c = x̃ · c + e · c, and the last term is at most ‖e‖ ‖c‖.
#pragma once

#include "blocks/rows.h"
#include "search/quantise.h"

namespace fastproto::ISA {

class FewMeansScreen {
 public:
  static constexpr int MOST = 7;

  // A block has at most `capacity` rows, which is even.
  FewMeansScreen(const Matrix<float>& means, const float* centre, Index capacity)
      : N(means.rows), D(means.columns), centred(N, D), norms(Matrix<float>::zeros(1, N)[0]),
        squares(Matrix<float>::zeros(1, N)[0]), facts(scratch_array<quantise::Facts>(capacity)) {
    const float margin = quantise::margin_for(D), underflow = quantise::underflow_for(D);
    for (Index n = 0; n < N; ++n) {
      for (Index d = 0; d < D; d += LANES<float>) store(centred[n] + d, load(means[n] + d) - load(centre + d));
      const float square = padded_rows::dot(centred[n], centred[n], D);
      norms[n] = __builtin_sqrtf(square + underflow) * (1 + margin);
      squares[n] = (1 - margin) * square - underflow;
    }
  }

  // Fills `dots` with the products of the means and the codes of `count` stored rows. Row i of the block is the stored
  // row `row_of(i)`, which is also asked for a few rows that will follow the block.
  template <class RowOf>
  void multiply(const View& stored_codes, const View& stored_facts, Index count, const Matrix<float>& dots,
                RowOf&& row_of) const {
    constexpr Index AHEAD = 4;  // rows between a prefetch and its use
    for (Index i = 0; i < count; ++i) prefetch(stored_facts[row_of(i)].data, 0);
    in_whole_groups<MOST>(N, [&](auto means, Index) INLINE_LAMBDA {
      constexpr int RN = means, RI = 2 * RN + 3 <= REGISTERS ? 2 : 1;
      for (Index i = 0; i < count; i += RI) {
        const char *codes[RI], *ahead[RI];
        UNROLL for (int r = 0; r < RI; ++r) {
          codes[r] = stored_codes[row_of(i + r)].data;
          ahead[r] = stored_codes[row_of(i + r + AHEAD)].data;
        }
        multiply_rows<RN>(codes, ahead, dots.slice(i, RI));
      }
    });
    for (Index i = 0; i < count; ++i)
      facts[i] = *reinterpret_cast<const quantise::Facts*>(stored_facts[row_of(i)].data);
  }

  // For row i of the block and a vector of means, the most by which the distances can lie above their bounds.
  INLINE Vec<float> widths_of(Index i, Index n) const {
    const Vec<float> norm = load(norms + n);
    const Vec<float> rounding = quantise::margin_for(D) * (norm * norm + facts[i].norm * facts[i].norm);
    return 4 * (norm * facts[i].error + rounding + quantise::underflow_for(D));
  }

  // For row i of the block, a function from a vector of means and their dots to their lower bounds.
  INLINE auto bounds_of(Index i) const {
    return [this, row = facts[i]](Index n, Vec<float> dots) INLINE_LAMBDA {
      const Vec<float> bound = fma(load(norms + n), splat(-2 * row.error), load(squares + n) + row.square);
      return fma(splat(-2 * row.step), dots, bound);
    };
  }

 private:
  const Index N, D;
  const Matrix<float> centred;
  float *const norms, *const squares;  // of the centred means, with margins as in `quantise::Facts`
  quantise::Facts* const facts;        // of the block's rows

  static INLINE Vec<float> codes_at(const char* bytes) {
#if defined(__AVX512F__)
    const Words codes = Words(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))));
#elif defined(__AVX2__)
    const Words codes = Words(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes))));
#else
    Words codes;
    UNROLL for (int lane = 0; lane < LANES<float>; ++lane) codes[lane] = uint8_t(bytes[lane]);
#endif
    return __builtin_convertvector(codes - quantise::PROTOTYPE.offset, Vec<float>);
  }

  // Not inlined, so that the registers are its own.
  template <int RN, int RI>
  __attribute__((noinline)) void multiply_rows(const char* const (&codes)[RI], const char* const (&ahead)[RI],
                                               const Matrix<float>& dots) const {
    Vec<float> total[RI][RN] = {};
    const float* const means = centred[0];
    const Index stride = centred.stride;
    for (Index line = 0; line < D; line += CACHE_LINE) {
      UNROLL for (int r = 0; r < RI; ++r) prefetch(ahead[r], line);
      for (Index d = line, end = min(D, line + CACHE_LINE); d < end; d += LANES<float>) {
        Vec<float> row[RI];
        UNROLL for (int r = 0; r < RI; ++r) row[r] = codes_at(codes[r] + d);
        UNROLL for (int n = 0; n < RN; ++n) {
          const Vec<float> mean = pinned(load(means + n * stride + d));
          UNROLL for (int r = 0; r < RI; ++r) total[r][n] = fma(row[r], mean, total[r][n]);
        }
      }
    }
    UNROLL for (int r = 0; r < RI; ++r) {
      fill(dots[r], RN, 0.f);
      store_sums(dots[r], total[r]);
    }
  }
};

}  // namespace fastproto::ISA
