// Finds the shots whose squared distance can be among a class's k best, and measures those alone.
//
// A matrix product of centred vectors x and y gives |x|² + |y|² - 2 x·y, which is within a proven margin of the
// distance. A pair that loses even with the margin in its favour gets the score -inf. Every other is measured from its
// differences, so the result is that of measuring them all.
#pragma once

#include "blocks/class_reductions.h"
#include "blocks/similarity.h"

namespace fastproto::ISA::class_scores {

// Subtracts the centre from a row, and returns the squared length of what is left.
template <class T>
INLINE T centre_row(T* row, const T* centre, Index D) {
  for (Index d = 0; d < D; d += LANES<T>) store(row + d, load(row + d) - load(centre + d));
  return dot(row, row, D);
}

template <class T>
struct NearestShots {
  const View query;
  const Index Q, D;
  const T factor;
  // The margin, as a share of |x|² + |y|². The product's sums have at most 256 terms, and the others D / LANES.
  const T share = T(min(D, 256) + 4 * D / LANES<T> + 32) * T(sizeof(T) == 4 ? 0x1p-24 : 0x1p-53);
  const T underflow = T(D) * T(sizeof(T) == 4 ? 0x1p-120 : 0x1p-1000);
  const T* const centre = read_row<T>(query[0], D);
  T* const query_squares = Matrix<T>(1, Q)[0];
  const Matrix<T> pair{2, D};
  const Matrix<T> floors;  // what each of the k best scores is known to reach

  NearestShots(const View& query, Index Q, Index D, Index k, T factor)
      : query(query), Q(Q), D(D), factor(factor), floors(k, Q) {}

  struct Range {
    Vec<T> lowest, highest;
  };

  INLINE Range range(const T* products, T shot_squares, Index q) const {
    const Vec<T> squares = load(query_squares + q) + shot_squares;
    const Vec<T> distance = fma(splat(T(-2)), load(products + q), squares);
    const Vec<T> margin = (factor < 0 ? -factor : factor) * fma(splat(share), squares, splat(underflow));
    return {factor * distance - margin, factor * distance + margin};
  }

  // Turns a block of products into squared distances, or into what `factor` makes -inf. `rows` lists the block's shots.
  void measure(const Matrix<T>& block, const T* shot_squares, const View& support, const Index* rows,
               const Best<T>& best, Index seen) const {
    raise_floors(block, shot_squares, best, seen);
    const T* const floor = floors[floors.rows - 1];
    const Vec<T> out_of_reach = splat(factor < 0 ? INF<T> : -INF<T>);
    for (Index row = 0; row < block.rows; ++row) {
      bool is_read = false;
      for (Index q = 0; q < Q; q += LANES<T>) {
        const auto is_open = ~(range(block[row], shot_squares[row], q).highest < load(floor + q));
        store(block[row] + q, out_of_reach);
        if (!any(is_open)) continue;
        if (!is_read) load_row(pair[0], support[rows[row]], D);
        is_read = true;
        for (Index lane = 0; lane < min(LANES<T>, Q - q); ++lane) {
          if (!is_open[lane]) continue;
          load_row(pair[1], query[q + lane], D);
          block[row][q + lane] = squared_distance(pair[0], pair[1], D);
        }
      }
    }
  }

  void raise_floors(const Matrix<T>& block, const T* shot_squares, const Best<T>& best, Index seen) const {
    const Vec<T> nothing = splat(-INF<T>);
    for (Index slot = 0; slot < floors.rows; ++slot) {
      for (Index q = 0; q < Q; q += LANES<T>) {
        store(floors[slot] + q, slot < seen ? smaller(load(best.scores[slot] + q), splat(INF<T>)) : nothing);
      }
    }
    for (Index row = 0; row < block.rows; ++row) {
      for (Index q = 0; q < Q; q += LANES<T>) {
        Vec<T> carried = larger(range(block[row], shot_squares[row], q).lowest, nothing);
        for (Index slot = 0; slot < floors.rows; ++slot) {
          const Vec<T> held = load(floors[slot] + q);
          store(floors[slot] + q, larger(held, carried));
          carried = smaller(held, carried);
        }
      }
    }
  }
};

}  // namespace fastproto::ISA::class_scores
