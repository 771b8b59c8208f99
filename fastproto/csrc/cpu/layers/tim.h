// All of TIM's steps of Adam for one episode, whose rows stay in the cache. Bound by the two products of each step.
#pragma once

#include "blocks/episode.h"

namespace fastproto::ISA::tim {

using namespace episode;

enum Setting { STEPS = SHARED_SETTINGS, RATE, MARGINAL_WEIGHT, CONDITIONAL_WEIGHT, ALPHA };

// ops/layers/tim.py explains these.
constexpr double MEAN_DECAY = 0.9, SQUARE_DECAY = 0.999, EPSILON = 1e-8;

// Minus the derivative of Tsallis's entropy by each probability, up to a constant, from their logarithms.
template <class T>
INLINE Vec<T> entropy_slope(Vec<T> logs, T alpha) {
  if (alpha == 1) return logs;
  const auto [power, fraction] = split_exp(larger(splat(T(-40)), (alpha - 1) * logs));
  return fma(power, fraction, power - 1) * (alpha / (alpha - 1));
}

template <class T>
struct Loss {
  const Episode<T>& e;
  const Index C = e.classes.count, R = e.rows.rows, Q = e.Q;
  const Matrix<T> probabilities{C, R};
  T *const denominators = read_row<T>({}, R), *const shares = read_row<T>({}, C), *const is_shot = read_row<T>({}, R);

  explicit Loss(const Episode<T>& e) : e(e) {
    for (Index r = Q; r < R; ++r) is_shot[r] = 1;
  }

  // Its derivative by each score.
  void differentiate(const Matrix<T>& slopes, const Matrix<T>& scores) const {
    const T alpha = e.settings[ALPHA], conditional_weight = e.settings[CONDITIONAL_WEIGHT];
    const T marginal_weight = e.can_share_evenly() ? e.settings[MARGINAL_WEIGHT] : 0, shot_weight = T(1) / (R - Q);
    for (Index r = 0; r < R; r += LANES<T>) store(denominators + r, column_softmax(probabilities, scores, r));
    fill(shares, C, T(1));
    for (Index c = 0; c < C; ++c) shares[c] = dot(probabilities[c], e.is_query, Q) / Q;
    for (Index c = 0; c < C; c += LANES<T>) {
      store(shares + c, marginal_weight * entropy_slope(log_positive(load(shares + c)), alpha));
    }
    for (Index r = 0; r < R; r += LANES<T>) {
      const Vec<T> of_queries = load(e.is_query + r) * (T(1) / Q);
      Vec<T> total = {};
      for (Index c = 0; c < C; ++c) {
        const Vec<T> logs = load(scores[c] + r) - load(denominators + r);
        const Vec<T> slope = (shares[c] - conditional_weight * entropy_slope(logs, alpha)) * of_queries;
        total = fma(load(probabilities[c] + r), slope, total);
        store(slopes[c] + r, slope);
      }
      const Vec<T> shared = load(is_shot + r) * shot_weight - total;
      for (Index c = 0; c < C; ++c) store(slopes[c] + r, load(probabilities[c] + r) * (load(slopes[c] + r) + shared));
    }
    for (Index c = 0; c < C; ++c) {
      for (Index r = e.starts[c]; r < e.starts[c + 1]; ++r) slopes[c][r] = (probabilities[c][r] - 1) * shot_weight;
    }
  }
};

template <class T>
Matrix<T> scores_of(const Episode<T>& e) {
  const Index C = e.classes.count, R = e.rows.rows, D = e.D, steps = Index(e.settings[STEPS]);
  const T scale = e.settings[SCALE];
  const Matrix<T> prototypes = e.means(), mean = Matrix<T>::zeros(C, D), square = Matrix<T>::zeros(C, D);
  if (!e.settings[NORMALIZE]) e.normalize();
  const Matrix<T> scores = Matrix<T>::zeros(C, R), slopes(C, R), pulls(C, D);
  T* const inverses = scratch_array<T>(C);  // of the prototypes' lengths
  const Loss<T> loss(e);
  double mean_decay = 1, square_decay = 1;
  for (Index step = 0;; ++step) {
    dots(scores, prototypes, e.rows);
    for (Index c = 0; c < C; ++c) {
      inverses[c] = inverse_length(dot(prototypes[c], prototypes[c], D));
      scale_row(scores[c], scale * inverses[c], R);
    }
    if (step == steps) return scores;
    loss.differentiate(slopes, scores);
    product(pulls, as_is(slopes), e.rows);  // a copy in panels would push the rows out of L2
    const double root = __builtin_sqrt(1 - (square_decay *= SQUARE_DECAY));
    const T size = e.settings[RATE] * root / (1 - (mean_decay *= MEAN_DECAY)), epsilon = EPSILON * root;
    for (Index c = 0; c < C; ++c) {
      const T factor = scale * inverses[c], along = dot(slopes[c], scores[c], R) * inverses[c] * inverses[c];
      for (Index d = 0; d < D; d += LANES<T>) {
        const Vec<T> prototype = load(prototypes[c] + d), gradient = factor * load(pulls[c] + d) - along * prototype;
        const Vec<T> m = fma(load(mean[c] + d), splat(T(MEAN_DECAY)), gradient * T(1 - MEAN_DECAY));
        const Vec<T> v = fma(load(square[c] + d), splat(T(SQUARE_DECAY)), gradient * gradient * T(1 - SQUARE_DECAY));
        store(mean[c] + d, m);
        store(square[c] + d, v);
        store(prototypes[c] + d, prototype - size * m / (square_root(v) + epsilon));
      }
    }
  }
}

constexpr Kernel FORWARD = {"tim.forward", SIGNATURE, tiling<100>, forward<float, scores_of<float>>,
                            forward<double, scores_of<double>>};

}  // namespace fastproto::ISA::tim
