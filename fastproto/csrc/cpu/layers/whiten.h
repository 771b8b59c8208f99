// Whitening without gradients: y = x − centre is transformed and scaled to unit length. A block of rows stays in the
// cache through all of it.
#pragma once

#include "blocks/product.h"
#include "blocks/rows.h"

namespace fastproto::ISA::whiten {

// `cycles` is for each row and feature, and each entry of the other axes.
inline Tiling tiling_at(const Sizes& size, double cycles) {
  constexpr Index NUMBERS = 60'000, MOST_ROWS = 96;  // about 240 KB
  return {cycles,
          {{'Q', min(MOST_ROWS, round_up(ceil_div(NUMBERS, size['D']), grains::ROWS)), grains::ROWS}},
          ONE_ELEMENT,
          COARSE};
}

inline Matrix<float> centred_rows(const View& from, const View& centre, Index Q, Index D) {
  const float* origin = read_row<float>(centre, D);
  const Matrix<float> rows(Q, D);
  for (Index q = 0; q < Q; ++q) padded_rows::load_difference(rows[q], from[q], origin, D);
  return rows;
}

inline void write_at_length(const View& out, const Matrix<float>& rows, float length) {
  constexpr float LEAST_NORM = 1e-12f;  // as in torch.nn.functional.normalize
  const Index D = rows.columns;
  for (Index q = 0; q < rows.rows; ++q) {
    const float scale = length / larger(LEAST_NORM, __builtin_sqrtf(padded_rows::dot(rows[q], rows[q], D)));
    for (Index d = 0; d < D; d += LANES<float>) store(rows[q] + d, load(rows[q] + d) * scale);
    store_row(out[q], rows[q], D);
  }
}

// y − y Eᵀ M E, for few shots. The product with M is in float64.
namespace by_shots {

enum Operand { ROWS, CENTRE, DEVIATIONS, MIXING, OUT };

inline Tiling tiling(const Sizes& size) { return tiling_at(size, 0.15 / size['R']); }

inline void run(const Tile& tile) {
  const Index Q = tile.size['Q'], S = tile.size['S'], D = tile.size['D'];
  const Matrix<float> deviations(tile.operand[DEVIATIONS], S, D, tile.repeat[DEVIATIONS]);
  const Panels<float> columns(deviations.view().transposed(), D, S, tile.repeat[DEVIATIONS]);
  const Matrix<double> mixing(tile.operand[MIXING], S, S, tile.repeat[MIXING]), wide(Q, S), mixed(Q, S);
  const Matrix<float> rows = centred_rows(tile.operand[ROWS], tile.operand[CENTRE], Q, D), weights(Q, S);
  product(weights, as_is(rows), columns);
  for (Index q = 0; q < Q; ++q) {
    for (Index s = 0; s < S; ++s) wide[q][s] = weights[q][s];
  }
  product(mixed, as_is(wide), mixing);
  for (Index q = 0; q < Q; ++q) {
    for (Index s = 0; s < S; ++s) weights[q][s] = float(-mixed[q][s]);
  }
  product(rows, as_is(weights), deviations, true);
  write_at_length(tile.operand[OUT], rows, 1);
}

}  // namespace by_shots

// Solves z Lᵀ = y for a lower triangular L, a band of features at a time. The rows hold −z as far as it is known, so
// that a product can add its share to the next band.
namespace by_features {

enum Operand { ROWS, CENTRE, ROOT, OUT };

constexpr Index BAND = 2 * Panels<float>::WIDTH;

inline Tiling tiling(const Sizes& size) { return tiling_at(size, 0.04); }

// What a band needs of L, transposed: its rows before the diagonal, and minus the inverse of its triangle.
struct Band {
  const Index first, width;
  const Panels<float> before, inverse;

  // `room` is a run of memory for all bands.
  Band(float* room, Index first, Index D)
      : first(first), width(min(BAND, D - first)), before(room + numbers_before(first), first, width),
        inverse(before.data + first * BAND, width, width) {}

  static Index numbers_before(Index first) { return first * (first + BAND) / 2; }

  // The buffer has 2 · BAND rows.
  void read(const View& root, const Matrix<float>& buffer) const {
    const View columns = root.from(first).transposed();
    const Matrix<float> triangle(buffer[0], width, width, buffer.stride),
        solved(buffer[BAND], width, width, buffer.stride);
    triangle.read(columns.from(first).transposed());
    solved.clear();
    for (Index k = 0; k < width; ++k) {
      solved[k][k] = -1;
      for (Index j = 0; j <= k; j += LANES<float>) {
        Vec<float> entries = load(solved[k] + j);
        for (Index i = j; i < k; ++i) entries = fma(splat(-triangle[k][i]), load(solved[i] + j), entries);
        store(solved[k] + j, entries / triangle[k][k]);
      }
    }
    before.read(columns, 0, first);
    inverse.read(solved.view().transposed(), 0, width);
  }
};

inline void run(const Tile& tile) {
  const Index Q = tile.size['Q'], D = tile.size['D'];
  float* const room = scratch_array<float>(Band::numbers_before(round_up(D, BAND)));
  const Matrix<float> buffer(max(Q, 2 * BAND), BAND);
  const Matrix<float> rows = centred_rows(tile.operand[ROWS], tile.operand[CENTRE], Q, D);
  for (Index first = 0; first < D; first += BAND) {
    const Band band(room, first, D);
    if (!tile.repeat[ROOT]) band.read(tile.operand[ROOT], buffer);
    const Matrix<float> in_band(rows.data + first, Q, band.width, rows.stride),
        rest(buffer.data, Q, band.width, buffer.stride);
    rest.read(in_band.view());
    product(rest, as_is(Matrix<float>(rows.data, Q, first, rows.stride)), band.before, true);
    product(in_band, as_is(rest), band.inverse);
  }
  write_at_length(tile.operand[OUT], rows, -1);
}

}  // namespace by_features

constexpr Kernel BY_SHOTS = {"whiten.by_shots", "QD D SD SR -> QD", by_shots::tiling, by_shots::run, by_shots::run};
constexpr Kernel BY_FEATURES = {"whiten.by_features", "QD D ED -> QD", by_features::tiling, by_features::run,
                                by_features::run};

}  // namespace fastproto::ISA::whiten
