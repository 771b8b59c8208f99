// Lower bounds on weighted squared distances, from a matrix product in the working precision.
//
// The square is multiplied out about a centre, with a margin taken off. With u the unit roundoff and
// S = Σ |z| (q² + c²) about the centre, centring moves the distance by at most 4u S, the expanded form's 2D terms lose
// (4D + 8)u S, and the distance's own sum (2D + 8)u S. (8D + 32)u S is taken.
#pragma once

#include "blocks/product.h"

namespace fastproto::ISA {

template <class T, bool WEIGHTED>
class ProductScreen {
 public:
  ProductScreen(const Matrix<T>& query, const T* centre, Index capacity)
      : D(query.columns), width(round_up(D, LANES<T>)), depth(WEIGHTED ? width + D : D), centre(centre),
        margin((4 * D + 16) * EPSILON), queries(depth, query.rows), raw(2, D), block(capacity, (1 + WEIGHTED) * width),
        of_queries(Matrix<T>::zeros(1, query.rows)[0]), of_prototypes(Matrix<T>(1, capacity)[0]) {
    const Matrix<T> centred(query.rows, (1 + WEIGHTED) * width);
    for (Index q = 0; q < query.rows; ++q) {
      Vec<T> total = {};
      for (Index d = 0; d < D; d += LANES<T>) {
        const Vec<T> x = load(query[q] + d) - load(centre + d);
        store(centred[q] + d, -2 * x);
        total = fma(x, x, total);
        if (WEIGHTED) store(centred[q] + width + d, x * x);
      }
      of_queries[q] = WEIGHTED ? nan_if_huge(sum(total)) : (1 - margin) * sum(total);
    }
    queries.read(centred.view().transposed(), 0, depth);
  }

  // Fills `dots` for `count` prototypes.
  void multiply(const View& prototypes, const View& scores, Index count, const Matrix<T>& dots) const {
    for (Index i = 0; i < count; ++i) {
      load_row(raw[0], prototypes[i], D);
      if (WEIGHTED) load_row(raw[1], scores[i], D);
      Vec<T> total = {}, squares = {}, weight = splat(T(1));
      for (Index d = 0; d < D; d += LANES<T>) {
        const Vec<T> prototype = load(raw[0] + d) - load(centre + d), score = WEIGHTED ? load(raw[1] + d) : splat(T(1));
        const Vec<T> lowered = score - margin * abs(score);
        store(block[i] + d, score * prototype);
        total = fma(lowered * prototype, prototype, total);
        if (WEIGHTED) {
          store(block[i] + width + d, lowered);
          weight += abs(score);
          squares = fma(prototype, prototype, squares);
        }
      }
      of_prototypes[i] = sum(total) - TINY * sum(weight);  // underflow loses less than that
      if (WEIGHTED) of_prototypes[i] += nan_if_huge(sum(squares));
    }
    product(dots, as_is(Matrix<T>(block.data, count, depth, block.stride)), queries);
  }

  // For prototype i of the block, a function from a vector of queries and their dots to their bounds.
  INLINE auto bounds_of(Index i) const {
    return [own = of_queries, other = of_prototypes[i]](Index q, Vec<T> dots)
               INLINE_LAMBDA { return dots + (load(own + q) + other); };
  }

 private:
  // 0, or NaN where a squared difference may overflow. A score of 0 would hide that from the bound, while the distance
  // itself is 0 · inf. A bound of NaN rules nothing out.
  static INLINE T nan_if_huge(T squares) { return T(0) * (8 * squares); }

  static constexpr T EPSILON = sizeof(T) == 4 ? __FLT_EPSILON__ : __DBL_EPSILON__;
  static constexpr T TINY = sizeof(T) == 4 ? __FLT_MIN__ : __DBL_MIN__;
  const Index D, width, depth;
  const T* const centre;
  const T margin;
  const Panels<T> queries;
  const Matrix<T> raw, block;
  T *const of_queries, *const of_prototypes;  // the terms that depend on one side alone
};

}  // namespace fastproto::ISA
