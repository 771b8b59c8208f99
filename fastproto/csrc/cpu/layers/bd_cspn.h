// BD-CSPN: each query joins its nearest class, and a prototype is the weighted mean of a class's members.
#pragma once

#include "blocks/episode.h"

namespace fastproto::ISA::bd_cspn {

using namespace episode;

enum Setting { SHARPNESS = SHARED_SETTINGS, SHIFT, RECTIFYING_SETTINGS };

template <class T>
void normalize_rows(const Matrix<T>& m) {
  for (Index i = 0; i < m.rows; ++i) scale_row(m[i], inverse_length(dot(m[i], m[i], m.columns)), m.columns);
}

template <class T>
Matrix<T> rectified_prototypes(const Episode<T>& e) {
  const Index C = e.classes.count, R = e.rows.rows, Q = e.Q, D = e.D;
  Matrix<T> members = e.rows;
  T* squares = e.squares;
  if (e.settings[SHIFT]) {
    T* const shift = read_row<T>({}, D);
    e.add_mean(shift, Q, R);
    e.add_mean(shift, 0, Q, -1);
    members = Matrix<T>(e.rows.view(), R, D);
    squares = scratch_array<T>(R);
    for (Index r = 0; r < R; ++r) {
      if (r < Q) add_row(members[r], shift, D);
      squares[r] = dot(members[r], members[r], D);
    }
  }
  const Matrix<T> directions = e.means(), products(C, R);
  normalize_rows(directions);
  dots(products, directions, members);

  Index* const class_of = scratch_array<Index>(R);
  for (Index q = 0; q < Q; ++q) {
    Index nearest = 0;
    for (Index c = 1; c < C; ++c) nearest = products[c][q] > products[nearest][q] ? c : nearest;
    class_of[q] = nearest;
  }
  for (Index c = 0; c < C; ++c) {
    for (Index r = e.starts[c]; r < e.starts[c + 1]; ++r) class_of[r] = c;
  }

  // The weights are a softmax over each class's members.
  T *const weights = read_row<T>({}, R), *const best = read_row<T>({}, C), *const totals = read_row<T>({}, C);
  fill(best, C, -INF<T>);
  for (Index r = 0; r < R; ++r) {
    weights[r] = e.settings[SHARPNESS] * products[class_of[r]][r] * inverse_length(squares[r]);
    best[class_of[r]] = larger(weights[r], best[class_of[r]]);
  }
  for (Index r = 0; r < R; ++r) weights[r] -= best[class_of[r]];
  for (Index r = 0; r < R; r += LANES<T>) store(weights + r, exp_nonpositive(load(weights + r)));
  for (Index r = 0; r < R; ++r) totals[class_of[r]] += weights[r];
  const auto prototypes = Matrix<T>::zeros(C, D);
  for (Index r = 0; r < R; ++r) add_scaled(prototypes[class_of[r]], members[r], weights[r] / totals[class_of[r]], D);
  return prototypes;
}

template <class T>
Matrix<T> scores_of(const Episode<T>& e) {
  const Matrix<T> directions = rectified_prototypes(e), scores(e.classes.count, e.Q);
  normalize_rows(directions);
  dots(scores, directions, e.queries());
  for (Index q = 0; q < e.Q; ++q) {
    const T factor = e.settings[SCALE] * inverse_length(e.squares[q]);
    for (Index c = 0; c < scores.rows; ++c) scores[c][q] *= factor;
  }
  return scores;
}

constexpr Kernel FORWARD = {"bd_cspn.forward", SIGNATURE, tiling<6>, forward<float, scores_of<float>>,
                            forward<double, scores_of<double>>};

}  // namespace fastproto::ISA::bd_cspn
