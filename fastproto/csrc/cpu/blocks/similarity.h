// What class_scores' kernels share: the metrics, and the similarities of a block of shots to a tile's queries.
#pragma once

#include "blocks/product.h"
#include "ops/weighted_sqdist.h"

namespace fastproto::ISA::class_scores {

// In the order of METRICS in reference/by_class.py.
enum class Metric { DOT, COSINE, SQDIST };

// The first operands of every kernel. The third holds the metric's number.
enum Input { QUERY, SUPPORT, METRIC, INPUTS };

// For each class and query, a log-sum-exp saves two numbers. Any further slots hold its shots' unscaled scores.
constexpr Index STATISTICS = 2;

INLINE Metric metric_of(const Tile& tile) { return Metric(integer_at(tile.operand[METRIC], 0)); }

// The sum over a row of term(total, d), which adds one vector. Rows are padded with zeros.
template <class T, class Term>
INLINE T sum_over_row(Index D, Term&& term) {
  Vec<T> even = {}, odd = {};
  Index d = 0;
  for (; d + LANES<T> < D; d += 2 * LANES<T>) {
    even = term(even, d);
    odd = term(odd, d + LANES<T>);
  }
  return sum((d < D ? term(even, d) : even) + odd);
}

template <class T>
INLINE T dot(const T* a, const T* b, Index D) {
  return sum_over_row<T>(D, [=](Vec<T> total, Index d) INLINE_LAMBDA { return fma(load(a + d), load(b + d), total); });
}

template <class T>
INLINE T squared_distance(const T* a, const T* b, Index D) {
  return sum_over_row<T>(D, [=](Vec<T> total, Index d) INLINE_LAMBDA {
    const Vec<T> gap = load(a + d) - load(b + d);
    return fma(gap, gap, total);
  });
}

// A zero vector counts as infinitely long, and so gets no gradient.
template <class T>
INLINE T length_of(const T* row, Index D) {
  const T squares = dot(row, row, D);
  return squares == 0 ? INF<T> : T(__builtin_sqrt(squares));
}

// Divides a row by its length, which it returns.
template <class T>
INLINE T normalise(T* row, Index D) {
  const T length = length_of(row, D);
  for (Index d = 0; d < D; d += LANES<T>) store(row + d, load(row + d) / length);
  return length;
}

// Reads a row as the metric compares it. Returns what it was divided by.
template <class T>
INLINE T read_compared(T* to, const View& row, Index D, Metric metric) {
  load_row(to, row, D);
  return metric == Metric::COSINE ? normalise(to, D) : T(1);
}

// Turns the gradient of a normalised row into that of the row itself.
template <class T>
INLINE void undo_normalising(T* gradient, const T* unit, T length, Index D) {
  const T along = dot(gradient, unit, D);
  for (Index d = 0; d < D; d += LANES<T>) store(gradient + d, (load(gradient + d) - along * load(unit + d)) / length);
}

// scores[s][q] = the similarity of shot s and query q, by a matrix product or, for distances, from the differences.
// `columns` is the transpose of `queries`. A distance is not yet negated: see `factor_of`.
template <class T>
void similarities(const Matrix<T>& scores, const Matrix<T>& shots, const Matrix<T>& queries, const Panels<T>& columns,
                  Metric metric) {
  if (metric != Metric::SQDIST) return product(scores, as_is(shots), columns);
  for (Index s = 0; s < shots.rows; ++s) store(scores[s] + (queries.rows - 1) / LANES<T> * LANES<T>, Vec<T>{});
  weighted_sqdist::distances<T, false>(shots, queries, queries, scores);
}

// What turns a product or a squared distance into a score.
template <class T>
INLINE T factor_of(const Tile& tile) {
  return T(metric_of(tile) == Metric::SQDIST ? -tile.scalar : tile.scalar);
}

}  // namespace fastproto::ISA::class_scores
