// A short zero-padded convolution in fewer multiplications, through the discrete Fourier transform.
//
//   out[o] = Σ_j w[j] h[o + j - K/2] = Σ_m back[o][m] (Σ_j of_taps[m][j] w[j]) (Σ_i of_rows[m][i] h[i]),   o, j < K
//
// A circle of R + K/2 points holds the R rows and their padding. Each complex frequency takes three real products, so
// K = 5 needs 10 where the sum has 19 off the padding, and K = 10 needs 23 for 75. The transform is orthogonal, so it
// does not magnify rounding as Winograd's would.
#pragma once

#include "blocks/matrix.h"

namespace fastproto::ISA {

template <class T>
struct Fourier {
  const Index points, count;  // the circle, and the products m
  const Matrix<T> of_taps, of_rows, back;

  // `repeat` says that the previous tile left the same in place.
  Fourier(Index K, Index R, bool repeat)
      : points(R + K / 2), count(points + (points - 1) / 2), of_taps(count, K), of_rows(count, R), back(K, count) {
    for (Index f = 0, m = 0; !repeat && 2 * f <= points; ++f) {
      const double angle = 6.283185307179586476925 * f / points;
      const bool real = f == 0 || 2 * f == points;
      // (a + ib)(c + id) = (k0 - k2) + i(k0 + k1), for k0 = c (a + b), k1 = (d - c) a and k2 = (c + d) b.
      for (int k = 0; k < (real ? 1 : 3); ++k, ++m) {
        const auto mix = [&](Index n, const int (&weights)[3][2]) {
          return weights[k][0] * __builtin_cos(angle * n) + (real ? 0 : weights[k][1] * __builtin_sin(angle * n));
        };
        for (Index i = 0; i < R; ++i) of_rows[m][i] = T(mix(i, {{1, 1}, {1, 0}, {0, 1}}));
        for (Index j = 0; j < K; ++j) of_taps[m][j] = T(mix(-j, {{1, 0}, {-1, 1}, {1, 1}}));
        for (Index o = 0; o < K; ++o) {
          back[o][m] = T(mix(K / 2 - o, {{1, -1}, {0, -1}, {-1, 0}}) * (real ? 1 : 2) / points);
        }
      }
    }
  }
};

}  // namespace fastproto::ISA
