// LaplacianShot: each step adds the probabilities of a query's nearest queries to its own scores.
#pragma once

#include "layers/bd_cspn.h"

namespace fastproto::ISA::laplacian_shot {

using namespace episode;

enum Setting { STEPS = bd_cspn::RECTIFYING_SETTINGS, NEIGHBOURS, WEIGHT };

// For each query, the `count` nearest others. The lowest wins a tie.
template <class T>
const Index* nearest_queries(const Episode<T>& e, Index count) {
  const Matrix<T> gram = gram_matrix(e.queries());
  Index* const nearest = scratch_array<Index>(e.Q * count);
  T* const distances = scratch_array<T>(count);  // less the query's own square
  for (Index q = 0; count > 0 && q < e.Q; ++q) {
    Index* const list = nearest + q * count;
    for (Index other = 0, found = 0; other < e.Q; ++other) {
      const T distance = gram[other][other] - 2 * gram[q][other];
      if (other == q || (found == count && !(distance < distances[count - 1]))) continue;
      found = min(found + 1, count);
      Index place = found - 1;
      for (; place > 0 && distance < distances[place - 1]; --place) {
        distances[place] = distances[place - 1];
        list[place] = list[place - 1];
      }
      distances[place] = distance;
      list[place] = other;
    }
  }
  return nearest;
}

template <class T>
Matrix<T> scores_of(const Episode<T>& e) {
  const Index C = e.classes.count, Q = e.Q, D = e.D, count = Index(smaller(e.settings[NEIGHBOURS], T(Q - 1)));
  const Matrix<T> prototypes = bd_cspn::rectified_prototypes(e);
  if (!e.settings[CENTRE]) {  // far from the origin, the products would lose the distances' digits
    const T* const shift = e.centre();
    for (Index c = 0; c < C; ++c) add_row(prototypes[c], shift, D);
  }
  const auto own = Matrix<T>::zeros(C, Q);
  dots(own, prototypes, e.queries());
  for (Index c = 0; c < C; ++c) {
    const T square = dot(prototypes[c], prototypes[c], D);
    for (Index q = 0; q < Q; ++q) own[c][q] = e.settings[SCALE] * (2 * own[c][q] - square - e.squares[q]);
  }
  const Index* const nearest = nearest_queries(e, count);
  const Matrix<T> scores(own.view(), C, Q), probabilities(C, Q);
  const T weight = e.settings[WEIGHT];
  for (Index step = 0; step < Index(e.settings[STEPS]); ++step) {
    for (Index q = 0; q < Q; q += LANES<T>) column_softmax(probabilities, scores, q);
    in_whole_groups<5>(C, [&](auto size, Index first) {
      constexpr int SIZE = decltype(size)::value;
      for (Index q = 0; q < Q; ++q) {
        T votes[SIZE] = {};
        for (Index i = 0; i < count; ++i) {
          UNROLL for (int c = 0; c < SIZE; ++c) votes[c] += probabilities[first + c][nearest[q * count + i]];
        }
        UNROLL for (int c = 0; c < SIZE; ++c) scores[first + c][q] = own[first + c][q] + weight * votes[c];
      }
    });
  }
  return scores;
}

constexpr Kernel FORWARD = {"laplacian_shot.forward", SIGNATURE, tiling<15>, forward<float, scores_of<float>>,
                            forward<double, scores_of<double>>};

}  // namespace fastproto::ISA::laplacian_shot
