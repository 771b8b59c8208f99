// Merges the attention of T tokens over the P pieces of a long sequence.
//
// From each piece a token has a result, and the largest score and the sum of exponentials of the softmax behind it.
#pragma once

#include "blocks/matrix.h"
#include "simd/vec_math.h"

namespace fastproto::ISA::merge_attention {

enum Operand { PARTS, SOFTMAXES, MERGED };

inline Tiling tiling(const Sizes&) {
  constexpr double CYCLES = 0.2;
  constexpr Index TOKENS = 256;
  return {CYCLES, {{'T', TOKENS, grains::VECTOR}}};
}

template <class T>
void merge(const Tile& tile) {
  const Index P = tile.size['P'], tokens = tile.size['T'], D = tile.size['D'];
  const View softmaxes = tile.operand[SOFTMAXES].transposed();
  const Matrix<T> tops(softmaxes[0], P, tokens), shares(softmaxes[1], P, tokens);
  for (Index t = 0; t < tokens; t += LANES<T>) {
    Vec<T> top = splat(-INF<T>), total = {};
    for (Index p = 0; p < P; ++p) top = larger(load(tops[p] + t), top);
    top = top == -INF<T> ? Vec<T>{} : top;  // the token is masked, or has nothing to attend to
    for (Index p = 0; p < P; ++p) {
      store(shares[p] + t, load(shares[p] + t) * exp_nonpositive(load(tops[p] + t) - top));
      total += load(shares[p] + t);
    }
    for (Index p = 0; p < P; ++p) store(shares[p] + t, total == 0 ? total : load(shares[p] + t) / total);
  }
  T *const part = Matrix<T>(1, D)[0], *const merged = Matrix<T>(1, D)[0];
  for (Index t = 0; t < tokens; ++t) {
    fill(merged, D, T(0));
    for (Index p = 0; p < P; ++p) {
      load_row(part, tile.operand[PARTS][p][t], D);
      const Vec<T> share = splat(shares[p][t]);
      for (Index d = 0; d < D; d += LANES<T>) store(merged + d, fma(share, load(part + d), load(merged + d)));
    }
    store_row(tile.operand[MERGED][t], merged, D);
  }
}

constexpr Kernel KERNEL = {"merge_attention", "PTD PST -> TD", tiling, merge<float>, merge<double>};

}  // namespace fastproto::ISA::merge_attention
