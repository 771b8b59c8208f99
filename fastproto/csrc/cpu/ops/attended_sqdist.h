// The weighted distance to the prototype Σ_k a_k s_k, where a = softmax(logits).
//
// The difference is summed as Σ_k a_k (q - s_k). The prototype itself would be rounded at the size of the vectors,
// not of their differences, and a query equal to its shots would not be at distance 0.
#pragma once

#include "blocks/matrix.h"
#include "simd/vec_math.h"

namespace fastproto::ISA::attended_sqdist {

enum Input { QUERY, SUPPORT, LOGITS, SCORES, MASK, INPUTS };
enum Forward { OUT = INPUTS };
enum Backward { GRAD_OUT = INPUTS, GRAD_QUERY, GRAD_SUPPORT, GRAD_LOGITS, GRAD_SCORES };

constexpr Index CLASSES = 64;  // in a tile; they go by one at a time, and share its copy of the queries

// Softmax needs all K shots, so the other axes shrink as K grows.
INLINE Index within_budget(Index most, Index K) {
  constexpr Index BUDGET = 1 << 16;  // 256 KB for a class's shots, and as much for their weights
  return min(most, round_up(ceil_div(BUDGET, K), grains::VECTOR));
}

inline Tiling forward_tiling(const Sizes& size) {
  constexpr double CYCLES = 0.2;
  constexpr Index QUERIES = 32, FEATURES = 1024;  // 128 KB
  const Index features = within_budget(FEATURES, size['K']);
  return {CYCLES,
          {{'Q', within_budget(QUERIES, size['K']), grains::GROUP},
           {'N', CLASSES, grains::ANY},
           {'D', features, features}}};
}

inline Tiling backward_tiling(const Sizes& size) {
  constexpr double CYCLES = 0.6;
  constexpr Index QUERIES = 96, FEATURES = 256;  // 192 KB with their gradient
  return {CYCLES,
          {{'N', CLASSES, grains::ANY},
           {'Q', within_budget(QUERIES, size['K']), grains::GROUP},
           {'D', within_budget(FEATURES, size['K']), 4 * grains::VECTOR}}};
}

// A tile's queries, and one class at a time: its kept shots, its feature scores, and each query's attention.
template <class T>
struct Attention {
  const Tile& tile;
  const Index Q, K, D;
  const Matrix<T> query, shots, weights;  // weights[k][q], over the kept shots alone
  T* const scores;
  Kept kept;

  explicit Attention(const Tile& tile)
      : tile(tile), Q(tile.size['Q']), K(tile.size['K']), D(tile.size['D']), query(tile.operand[QUERY], Q, D),
        shots(K, D), weights(K, Q), scores(Matrix<T>(1, D)[0]), kept(K) {
    fill(scores, D, T(1));
  }

  // Turns to class n, and says whether it has a shot.
  bool select(Index n) {
    kept.read(tile.operand[MASK][n], K);
    if (kept.count == 0) return false;
    if (tile.operand[SCORES]) load_row(scores, tile.operand[SCORES][n], D);
    const View logits = tile.operand[LOGITS].transposed()[n].transposed();
    for (Index k = 0; k < kept.count; ++k) {
      load_row(shots[k], tile.operand[SUPPORT][n][kept[k]], D);
      load_row(weights[k], logits[kept[k]], Q);
    }
    for (Index q = 0; q < Q; q += LANES<T>) {
      Vec<T> top = splat(-INF<T>), total = {};
      for (Index k = 0; k < kept.count; ++k) top = larger(load(weights[k] + q), top);
      for (Index k = 0; k < kept.count; ++k) {
        const Vec<T> weight = exp_nonpositive(load(weights[k] + q) - top);
        store(weights[k] + q, weight);
        total += weight;
      }
      for (Index k = 0; k < kept.count; ++k) store(weights[k] + q, load(weights[k] + q) / total);
    }
    return true;
  }

  // Query minus prototype for R queries from q, at one vector of features.
  template <int R>
  INLINE void differences(Index q, Index d, Vec<T> (&difference)[R]) const {
    Vec<T> queries[R];
    UNROLL for (int i = 0; i < R; ++i) {
      queries[i] = load(query[q + i] + d);
      difference[i] = Vec<T>{};
    }
    const T *shot_row = shots[0] + d, *weight_row = weights[0] + q;
    for (Index k = kept.count; k > 0; --k, shot_row += shots.stride, weight_row += weights.stride) {
      const Vec<T> shot = pinned(load(shot_row));
      UNROLL for (int i = 0; i < R; ++i) difference[i] = fma(splat(weight_row[i]), queries[i] - shot, difference[i]);
    }
  }
};

template <class T>
void forward(const Tile& tile) {
  Attention<T> attention(tile);
  const Index Q = tile.size['Q'], D = tile.size['D'];
  T* out = Matrix<T>(1, Q)[0];
  for (Index n = 0; n < tile.size['N']; ++n) {
    if (!attention.select(n)) {
      fill(out, Q, INF<T>);
    } else {
      in_groups<4>(Q, [&](auto group, Index q) INLINE_LAMBDA {
        constexpr int R = group;
        Vec<T> total[R] = {}, difference[R];
        for (Index d = 0; d < D; d += LANES<T>) {
          attention.differences(q, d, difference);
          const Vec<T> z = load(attention.scores + d);
          UNROLL for (int i = 0; i < R; ++i) total[i] = fma(z * difference[i], difference[i], total[i]);
        }
        store_sums(out + q, total);
      });
    }
    store_row(tile.operand[OUT].transposed()[n], out, Q);
  }
}

// Turns the gradient of the softmax weights into that of the logits, in place.
template <class T>
void through_softmax(const Matrix<T>& weights, const Matrix<T>& grad, Index count) {
  for (Index q = 0; q < weights.columns; q += LANES<T>) {
    Vec<T> mean = {};
    for (Index k = 0; k < count; ++k) mean = fma(load(weights[k] + q), load(grad[k] + q), mean);
    for (Index k = 0; k < count; ++k) store(grad[k] + q, load(weights[k] + q) * (load(grad[k] + q) - mean));
  }
}

template <class T>
void backward(const Tile& tile) {
  Attention<T> attention(tile);
  const Index Q = tile.size['Q'], K = tile.size['K'], D = tile.size['D'];
  const auto grad_query = Matrix<T>::zeros(Q, D), grad_weights = Matrix<T>::zeros(K, Q);
  const Matrix<T> grad_shots(K, D), grad_difference(4, D);
  T *grad = Matrix<T>(1, Q)[0], *grad_scores = Matrix<T>(1, D)[0];
  const T* zeros = Matrix<T>::zeros(1, max(Q, D))[0];

  for (Index n = 0; n < tile.size['N']; ++n) {
    fill(grad_scores, D, T(0));
    if (attention.select(n)) {
      const Index count = attention.kept.count;
      load_row(grad, tile.operand[GRAD_OUT].transposed()[n], Q);
      grad_shots.slice(0, count).clear();
      in_groups<4>(Q, [&](auto group, Index q) INLINE_LAMBDA {
        constexpr int R = group;
        for (Index d = 0; d < D; d += LANES<T>) {
          Vec<T> difference[R], for_score = load(grad_scores + d);
          attention.differences(q, d, difference);
          const Vec<T> twice_z = 2 * load(attention.scores + d);
          UNROLL for (int i = 0; i < R; ++i) {
            const Vec<T> scaled = grad[q + i] * difference[i], pull = twice_z * scaled;
            for_score = fma(scaled, difference[i], for_score);
            store(grad_difference[i] + d, pull);
            store(grad_query[q + i] + d, load(grad_query[q + i] + d) + pull);
          }
          store(grad_scores + d, for_score);
        }
        const T *query_rows = attention.query[q], *pulls = grad_difference[0];
        const Index stride = grad_difference.stride;
        for (Index k = 0; k < count; ++k) {
          const T* shot_row = attention.shots[k];
          T* grad_shot_row = grad_shots[k];
          Vec<T> minus_weight[R], total[R] = {};
          UNROLL for (int i = 0; i < R; ++i) minus_weight[i] = splat(-attention.weights[k][q + i]);
          for (Index d = 0; d < D; d += LANES<T>) {
            const Vec<T> shot = load(shot_row + d);
            Vec<T> for_shot = load(grad_shot_row + d);
            UNROLL for (int i = 0; i < R; ++i) {
              const Vec<T> pull = pinned(load(pulls + i * stride + d));
              total[i] = fma(pull, load(query_rows + i * stride + d) - shot, total[i]);
              for_shot = fma(pull, minus_weight[i], for_shot);
            }
            store(grad_shot_row + d, for_shot);
          }
          store_sums(grad_weights[k] + q, total);
        }
      });
      through_softmax(attention.weights, grad_weights, count);
    }
    attention.kept.scatter(tile.operand[GRAD_SUPPORT][n], K, grad_shots, zeros);
    attention.kept.scatter(tile.operand[GRAD_LOGITS].transposed()[n].transposed(), K, grad_weights, zeros);
    store_row(tile.operand[GRAD_SCORES][n], grad_scores, D);
  }
  grad_query.write(tile.operand[GRAD_QUERY]);
}

constexpr Kernel FORWARD = {"attended_sqdist.forward", "QD NKD QNK ND NK -> QN", forward_tiling, forward<float>,
                            forward<double>};
constexpr Kernel BACKWARD = {"attended_sqdist.backward", "QD NKD QNK ND NK QN -> QD NKD QNK ND", backward_tiling,
                             backward<float>, backward<double>};

}  // namespace fastproto::ISA::attended_sqdist
