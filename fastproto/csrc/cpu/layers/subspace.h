// The subspace head for classes of few shots, without gradients. models/heads/subspace.py has the mathematics.
#pragma once

#include "blocks/product.h"
#include "blocks/rows.h"

namespace fastproto::ISA::subspace {

using padded_rows::dot, padded_rows::load_difference;

namespace factors {

enum Operand { SHOTS, MASK, MEAN, CENTRE, OUT_PLANES, OUT_OFFSETS, OUT_MIXING };

inline Tiling tiling(const Sizes&) { return {0.3, {}}; }

// One class, in float64. The scalar is the ridge. With L Lᵀ = E Eᵀ + ridge, row k of L and of L⁻¹ follow from the rows
// before it.
inline void run(const Tile& tile) {
  const Index K = tile.size['K'], D = tile.size['D'];
  const Matrix<double> centred = Matrix<double>::zeros(K, D), planes(K, D), root(K, K),
                       inverse = Matrix<double>::zeros(K, K);
  const double* mean = read_row<double>(tile.operand[MEAN], D);
  for (Index k = 0; k < K; ++k) {
    if (is_kept(tile.operand[MASK], k)) load_difference(centred[k], tile.operand[SHOTS][k], mean, D);
    for (Index j = 0; j <= k; ++j) {
      double entry = dot(centred[k], centred[j], D);
      for (Index i = 0; i < j; ++i) entry -= root[k][i] * root[j][i];
      // Only rounding can leave a negative number on the diagonal before the ridge is added.
      root[k][j] = j < k ? entry / root[j][j] : __builtin_sqrt((entry < 0 ? 0 : entry) + tile.scalar);
    }
    for (Index j = 0; j <= k; ++j) {
      double entry = j == k;
      for (Index i = j; i < k; ++i) entry -= root[k][i] * inverse[i][j];
      inverse[k][j] = entry / root[k][k];
    }
  }
  product(planes, as_is(inverse), centred);
  const Matrix<double> rows(3, max(D, K));
  double *const centre = rows[0], *const from_centre = rows[1], *const offsets = rows[2];
  load_row(centre, tile.operand[CENTRE], D);
  load_difference(from_centre, tile.operand[MEAN], centre, D);
  for (Index k = 0; k < K; ++k) offsets[k] = dot(planes[k], from_centre, D);
  planes.write(tile.operand[OUT_PLANES]);
  store_row(tile.operand[OUT_OFFSETS], offsets, K);
  inverse.write(tile.operand[OUT_MIXING].transposed());
}

}  // namespace factors

// ‖p‖² − ‖q − c‖², or 0 if that is less. The distance to the mean c is one more row of the product that gives the
// projections p. Where that form has lost more than three bits, the distance is computed again from the differences.
namespace logits {

enum Operand { QUERY, CENTRE, MEANS, PLANES, OFFSETS, OUT };

inline Tiling tiling(const Sizes& size) {
  constexpr double CYCLES = 0.07;                        // a little more than a bare product's
  constexpr Index NUMBERS = 80'000, MOST_QUERIES = 256;  // about 320 KB
  constexpr Index PLANE_ROWS = 12 * grains::ROWS;        // of the products
  return {CYCLES,
          {{'Q', min(MOST_QUERIES, round_up(ceil_div(NUMBERS, size['D']), grains::PANEL)), grains::PANEL},
           {'N', ceil_div(PLANE_ROWS, size['P'] + 1), grains::ANY}},
          ONE_ELEMENT,
          COARSE};
}

inline void run(const Tile& tile) {
  const Index Q = tile.size['Q'], N = tile.size['N'], P = tile.size['P'], D = tile.size['D'];
  const float* centre = read_row<float>(tile.operand[CENTRE], D);
  const Panels<float> query(D, Q);
  const Matrix<float> buffer(3 * LANES<float>, D);
  float* const squares = Matrix<float>(1, Q)[0];
  if (!tile.repeat[QUERY] || !tile.repeat[CENTRE]) {
    fill(squares, Q, 0.f);
    query.read_columns(buffer, [&](float* row, Index q) {
      load_difference(row, tile.operand[QUERY][q], centre, D);
      squares[q] = dot(row, row, D);
    });
  }
  const Matrix<float> rows((P + 1) * N, D), offsets(tile.operand[OFFSETS], N, P), along((P + 1) * N, Q), out(Q, N);
  for (Index n = 0; n < N; ++n) {
    load_difference(rows[n], tile.operand[MEANS][n], centre, D);
    for (Index p = 0; p < P; ++p) load_row(rows[N + n * P + p], tile.operand[PLANES][n][p], D);
  }
  product(along, as_is(rows), query);
  const auto exact_distance = [&](Index q, Index n) {
    load_row(buffer[0], tile.operand[MEANS][n], D);
    load_difference(buffer[1], tile.operand[QUERY][q], buffer[0], D);
    return dot(buffer[1], buffer[1], D);
  };
  for (Index n = 0; n < N; ++n) {
    const float square = dot(rows[n], rows[n], D);
    for (Index q = 0; q < Q; q += LANES<float>) {
      const Vec<float> both = load(squares + q) + square;
      Vec<float> distance = fma(load(along[n] + q), splat(-2.f), both);
      const Words is_lost = ~((8 * distance >= both) & (both < INF<float>));
      for (Index lane = 0; any(is_lost) && lane < min(LANES<float>, Q - q); ++lane) {
        if (is_lost[lane]) distance[lane] = exact_distance(q + lane, n);
      }
      Vec<float> logit = -distance;
      for (Index p = 0; p < P; ++p) {
        const Vec<float> projection = load(along[N + n * P + p] + q) - offsets[n][p];
        logit = fma(projection, projection, logit);
      }
      store(along[n] + q, smaller(Vec<float>{}, logit));
    }
  }
  transpose(out, along.slice(0, N));
  out.write(tile.operand[OUT]);
}

}  // namespace logits

constexpr Kernel FACTORS = {"subspace.factors", "KD K D D -> KD K KJ", factors::tiling, factors::run, factors::run};
constexpr Kernel LOGITS = {"subspace.logits", "QD D ND NPD NP -> QN", logits::tiling, logits::run, logits::run};

}  // namespace fastproto::ISA::subspace
