// PT-MAP on the episode's Gram matrix: a prototype is a mixture of the rows, so no step reads the features.
#pragma once

#include "blocks/episode.h"

namespace fastproto::ISA::pt_map {

using namespace episode;

enum Setting { STEPS = SHARED_SETTINGS, RATE, SINKHORN_STEPS };

// ops/layers/pt_map.py explains these.
constexpr double LOWEST_SCORE = -30, TOLERANCE = 1e-6;

// Sinkhorn's iteration, which finds what to add to each class's scores so that all get an even share of the queries.
template <class T>
struct Balancer {
  const Episode<T>& e;
  const Index C = e.classes.count, Q = e.Q;
  const Matrix<T> odds{C, Q};
  T *const factors = read_row<T>({}, C), *const changes = read_row<T>({}, C), *const inverses = read_row<T>({}, Q);

  // Adds it to `scores` and to `offsets`.
  void balance(const Matrix<T>& scores, T* offsets) const {
    for (Index q = 0; q < Q; q += LANES<T>) {
      const Vec<T> best = column_maxima(scores, q);
      for (Index c = 0; c < C; ++c) {
        store(odds[c] + q, exp_nonpositive(larger(splat(T(LOWEST_SCORE)), load(scores[c] + q) - best)));
      }
    }
    fill(factors, C, T(1));
    for (Index step = 0; step < Index(e.settings[SINKHORN_STEPS]) && find_changes(); ++step) {
      for (Index c = 0; c < C; ++c) factors[c] *= changes[c];
    }
    for (Index c = 0; c < C; c += LANES<T>) store(factors + c, log_positive(load(factors + c)));
    for (Index c = 0; c < C; ++c) {
      offsets[c] += factors[c];
      for (Index q = 0; q < Q; q += LANES<T>) store(scores[c] + q, load(scores[c] + q) + factors[c]);
    }
  }

  // Says whether any share is still off.
  INLINE bool find_changes() const {
    for (Index q = 0; q < Q; q += LANES<T>) {
      Vec<T> total = {};
      for (Index c = 0; c < C; ++c) total = fma(splat(factors[c]), load(odds[c] + q), total);
      store(inverses + q, load(e.is_query + q) / total);
    }
    bool is_off = false;
    for (Index c = 0; c < C; ++c) {
      Vec<T> total = {};
      for (Index q = 0; q < Q; q += LANES<T>) total = fma(load(odds[c] + q), load(inverses + q), total);
      changes[c] = T(Q) / T(C) / (factors[c] * sum(total));
      is_off |= __builtin_fabs(changes[c] - 1) > TOLERANCE;
    }
    return is_off;
  }
};

template <class T>
Matrix<T> scores_of(const Episode<T>& e) {
  const Index C = e.classes.count, R = e.rows.rows, Q = e.Q, steps = Index(e.settings[STEPS]);
  const T scale = e.settings[SCALE], rate = e.settings[RATE];
  if (!e.settings[CENTRE]) e.centre();  // far from the origin, the products would lose the distances' digits
  const Matrix<T> gram = gram_matrix(e.rows), mixtures = Matrix<T>::zeros(C, R), scores(C, R), plan(C, Q);
  for (Index c = 0; c < C; ++c) {
    for (Index r = e.starts[c]; r < e.starts[c + 1]; ++r) mixtures[c][r] = T(1) / e.shots_of(c);
  }
  T* const offsets = read_row<T>({}, C);
  const Balancer<T> balancer{e};
  for (Index step = 0;; ++step) {
    product(scores, as_is(mixtures), gram);
    for (Index c = 0; c < C; ++c) {
      const T square = dot(mixtures[c], scores[c], R);
      for (Index q = 0; q < Q; q += LANES<T>) {
        store(scores[c] + q, scale * (2 * load(scores[c] + q) - square - load(e.squares + q)) + offsets[c]);
      }
    }
    if (e.can_share_evenly()) balancer.balance(scores, offsets);
    if (step == steps) return scores;
    for (Index q = 0; q < Q; q += LANES<T>) column_softmax(plan, scores, q);
    for (Index c = 0; c < C; ++c) {
      const T weight = rate / (e.shots_of(c) + dot(plan[c], e.is_query, Q));
      scale_row(mixtures[c], 1 - rate, R);
      for (Index q = 0; q < Q; q += LANES<T>) {
        store(mixtures[c] + q, fma(load(plan[c] + q), weight * load(e.is_query + q), load(mixtures[c] + q)));
      }
      for (Index r = e.starts[c]; r < e.starts[c + 1]; ++r) mixtures[c][r] += weight;
    }
  }
}

constexpr Kernel FORWARD = {"pt_map.forward", SIGNATURE, tiling<20>, forward<float, scores_of<float>>,
                            forward<double, scores_of<double>>};

}  // namespace fastproto::ISA::pt_map
