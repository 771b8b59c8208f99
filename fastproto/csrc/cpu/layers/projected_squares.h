// For each row x and class, Σ_p (plane_p · x)². Both passes are bound by their products.
#pragma once

#include "blocks/product.h"

namespace fastproto::ISA::projected_squares {

// The projections plane_p · x are written only if backward will read them.
enum Input { QUERY, PLANES, INPUTS };
enum Forward { OUT = INPUTS, OUT_PROJECTIONS };
enum Backward { PROJECTIONS = INPUTS, GRAD_OUT, GRAD_QUERY, GRAD_PLANES };

constexpr Index PLANE_ROWS = 256;  // in a tile, of all its classes

// Row n · P + p is plane p of class n.
template <class T>
Matrix<T> planes_of(const Tile& tile) {
  const Index N = tile.size['N'], P = tile.size['P'];
  const Matrix<T> planes(N * P, tile.size['D']);
  for (Index n = 0; n < N; ++n) planes.slice(n * P, P).read(tile.operand[PLANES][n]);
  return planes;
}

inline Tiling forward_tiling(const Sizes& size) {
  constexpr double CYCLES = 0.07;
  constexpr Index NUMBERS = 1 << 18, MOST_QUERIES = 384;  // 1 MB of packed queries
  const Index queries = min(MOST_QUERIES, round_up(ceil_div(NUMBERS, size['D']), grains::PANEL));
  return {CYCLES,
          {{'Q', queries, grains::PANEL},
           {'N', max(1, PLANE_ROWS / 2 / size['P']), grains::ANY},
           {'P', PLANE_ROWS / 2, grains::VECTOR}}};
}

template <class T>
void forward(const Tile& tile) {
  const Index Q = tile.size['Q'], N = tile.size['N'], P = tile.size['P'];
  const Panels<T> columns(tile.operand[QUERY].transposed(), tile.size['D'], Q, tile.repeat[QUERY]);
  const Matrix<T> projections(N * P, Q), totals(1, Q);
  product(projections, as_is(planes_of<T>(tile)), columns);
  for (Index n = 0; n < N; ++n) {
    const Matrix<T> own = projections.slice(n * P, P);
    if (tile.operand[OUT_PROJECTIONS]) own.write(tile.operand[OUT_PROJECTIONS][n]);
    for (Index q = 0; q < Q; q += LANES<T>) {
      Vec<T> total = {};
      for (Index p = 0; p < P; ++p) total = fma(load(own[p] + q), load(own[p] + q), total);
      store(totals[0] + q, total);
    }
    store_row(tile.operand[OUT].transposed()[n], totals[0], Q);
  }
}

inline Tiling backward_tiling(const Sizes& size) {
  constexpr double CYCLES = 0.14;
  constexpr Index QUERIES = 384, FEATURES = 768;  // about 1 MB for each factor and result
  return {CYCLES,
          {{'D', FEATURES, grains::PANEL},
           {'Q', QUERIES, grains::PANEL},
           {'N', max(1, PLANE_ROWS / size['P']), grains::ANY},
           {'P', PLANE_ROWS, grains::VECTOR}},
          ONE_ELEMENT,
          COARSE};
}

template <class T>
void backward(const Tile& tile) {
  const View &for_query = tile.operand[GRAD_QUERY], &for_planes = tile.operand[GRAD_PLANES];
  const Index Q = tile.size['Q'], N = tile.size['N'], P = tile.size['P'], D = tile.size['D'];
  const Panels<T> queries(tile.operand[QUERY], Q, D, tile.repeat[QUERY] || !for_planes), planes(N * P, D);
  const Matrix<T> weights(N * P, Q), grad(1, Q), result(max(Q, N * P), D);
  for (Index n = 0; n < N; ++n) {
    const Matrix<T> own = weights.slice(n * P, P);
    own.read(tile.operand[PROJECTIONS][n]);
    load_row(grad[0], tile.operand[GRAD_OUT].transposed()[n], Q);
    for (Index p = 0; p < P; ++p) {
      for (Index q = 0; q < Q; q += LANES<T>) store(own[p] + q, 2 * load(grad[0] + q) * load(own[p] + q));
    }
  }
  if (for_query) {
    for (Index n = 0; n < N; ++n) planes.read(tile.operand[PLANES][n], n * P, P);
    product(result, transposed(weights), planes);
    result.slice(0, Q).write(for_query);
  }
  if (for_planes) {
    product(result, as_is(weights), queries);
    for (Index n = 0; n < N; ++n) result.slice(n * P, P).write(for_planes[n]);
  }
}

constexpr Kernel FORWARD = {"projected_squares.forward", "QD NPD -> QN NPQ", forward_tiling, forward<float>,
                            forward<double>};
constexpr Kernel BACKWARD = {"projected_squares.backward", "QD NPD NPQ QN -> QD NPD", backward_tiling, backward<float>,
                             backward<double>};

}  // namespace fastproto::ISA::projected_squares
