// Whitening by few shots, without gradients: y = x − centre, and then y − y Eᵀ M E at unit length. The product with M
// is in float64. A block of rows stays in the cache through all of it.
#pragma once

#include "blocks/product.h"
#include "blocks/rows.h"

namespace fastproto::ISA::whiten {

enum Operand { ROWS, CENTRE, DEVIATIONS, MIXING, OUT };

inline Tiling tiling(const Sizes& size) {
  constexpr double CYCLES = 0.15;
  constexpr Index NUMBERS = 60'000, MOST_ROWS = 96;  // about 240 KB
  return {CYCLES / size['R'],
          {{'Q', min(MOST_ROWS, round_up(ceil_div(NUMBERS, size['D']), grains::ROWS)), grains::ROWS}},
          ONE_ELEMENT,
          COARSE};
}

inline void run(const Tile& tile) {
  constexpr float LEAST_NORM = 1e-12f;  // as in torch.nn.functional.normalize
  const Index Q = tile.size['Q'], S = tile.size['S'], D = tile.size['D'];
  const Matrix<float> deviations(tile.operand[DEVIATIONS], S, D, tile.repeat[DEVIATIONS]);
  const Panels<float> columns(deviations.view().transposed(), D, S, tile.repeat[DEVIATIONS]);
  const Matrix<double> mixing(tile.operand[MIXING], S, S, tile.repeat[MIXING]), wide(Q, S), mixed(Q, S);
  const float* centre = read_row<float>(tile.operand[CENTRE], D);
  const Matrix<float> rows(Q, D), weights(Q, S);
  for (Index q = 0; q < Q; ++q) padded_rows::load_difference(rows[q], tile.operand[ROWS][q], centre, D);
  product(weights, as_is(rows), columns);
  for (Index q = 0; q < Q; ++q) {
    for (Index s = 0; s < S; ++s) wide[q][s] = weights[q][s];
  }
  product(mixed, as_is(wide), mixing);
  for (Index q = 0; q < Q; ++q) {
    for (Index s = 0; s < S; ++s) weights[q][s] = float(-mixed[q][s]);
  }
  product(rows, as_is(weights), deviations, true);
  for (Index q = 0; q < Q; ++q) {
    const float scale = 1 / larger(LEAST_NORM, __builtin_sqrtf(padded_rows::dot(rows[q], rows[q], D)));
    for (Index d = 0; d < D; d += LANES<float>) store(rows[q] + d, load(rows[q] + d) * scale);
    store_row(tile.operand[OUT][q], rows[q], D);
  }
}

constexpr Kernel KERNEL = {"whiten", "QD D SD SR -> QD", tiling, run, run};

}  // namespace fastproto::ISA::whiten
