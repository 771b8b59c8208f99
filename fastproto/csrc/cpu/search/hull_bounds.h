// For a class's planes p and offsets o: p₀ · q² + (p₁ · q + o₁) + o₀ - Σ_{j>1} (p_j · q + o_j)². Bound by the products.
#pragma once

#include "blocks/product.h"

namespace fastproto::ISA::hull_bounds {

enum Operand { QUERY, PLANES, OFFSETS, OUT };

inline Tiling tiling(const Sizes& size) {
  constexpr double CYCLES = 0.07;                         // a little more than a bare product's
  constexpr Index NUMBERS = 100'000, MOST_QUERIES = 256;  // about 800 KB for the queries and their squares
  constexpr Index PLANE_ROWS = 48 * grains::ROWS;         // of the products
  return {CYCLES,
          {{'Q', min(MOST_QUERIES, round_up(ceil_div(NUMBERS, size['D']), grains::PANEL)), grains::PANEL},
           {'N', ceil_div(PLANE_ROWS, size['P']), grains::ROWS}},
          ONE_ELEMENT,
          COARSE};
}

template <class T>
void forward(const Tile& tile) {
  const Index Q = tile.size['Q'], N = tile.size['N'], P = tile.size['P'], D = tile.size['D'];
  const Panels<T> query(tile.operand[QUERY].transposed(), D, Q, tile.repeat[QUERY]), squares(D, Q);
  for (Index i = 0; !tile.repeat[QUERY] && i < D * query.vectors * LANES<T>; i += LANES<T>) {
    store(squares.data + i, load(query.data + i) * load(query.data + i));
  }
  const Matrix<T> planes(P * N, D), offsets(tile.operand[OFFSETS], N, P), along(P * N, Q), out(Q, N);
  for (Index n = 0; n < N; ++n) {
    for (Index p = 0; p < P; ++p) load_row(planes[p * N + n], tile.operand[PLANES][n][p], D);
  }
  product(along, as_is(planes.slice(0, N)), squares);
  product(along.slice(N, 0), as_is(planes.slice(N, (P - 1) * N)), query);
  for (Index n = 0; n < N; ++n) {
    for (Index q = 0; q < Q; q += LANES<T>) {
      Vec<T> total = load(along[n] + q) + offsets[n][0];
      for (Index p = 1; p < P; ++p) {
        const Vec<T> x = load(along[p * N + n] + q) + offsets[n][p];
        total = p == 1 ? total + x : fma(x, -x, total);
      }
      store(along[n] + q, total < INF<T> ? total : splat(-INF<T>));
    }
  }
  transpose(out, along.slice(0, N));
  out.write(tile.operand[OUT]);
}

constexpr Kernel FORWARD = {"hull_bounds.forward", "QD NPD NP -> QN", tiling, forward<float>, forward<double>};

}  // namespace fastproto::ISA::hull_bounds
