// The weighted distance to the prototype Σ_k a_k s_k, where a = softmax(logits).
//
// The difference is summed as Σ_k a_k (q - s_k). The prototype itself would be rounded at the size of the vectors,
// not of their differences, and a query equal to its shots would not be at distance 0.
#pragma once

#include "blocks/matrix.h"
#include "simd/vec_math.h"

namespace fastproto::ISA::attended_sqdist {

// Softmax needs all K shots, so the other axes shrink as K grows.
INLINE Index within_budget(Index most, Index K) { return min(most, round_up(ceil_div(1 << 16, K), 16)); }

inline Tiling forward_tiling(const Sizes& size) {
  const Index features = within_budget(1024, size['K']);
  return {0.2, {{'Q', within_budget(32, size['K']), 4}, {'N', 64, 1}, {'D', features, features}}};
}

inline Tiling backward_tiling(const Sizes& size) {
  return {0.6, {{'N', 64, 1}, {'Q', within_budget(96, size['K']), 4}, {'D', within_budget(256, size['K']), 64}}};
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
      : tile(tile), Q(tile.size['Q']), K(tile.size['K']), D(tile.size['D']), query(tile.operand[0], Q, D),
        shots(K, D), weights(K, Q), scores(Matrix<T>(1, D)[0]), kept(K) {
    fill(scores, D, T(1));
  }

  // Turns to class n, and says whether it has a shot.
  bool select(Index n) {
    kept.read(tile.operand[4][n], K);
    if (kept.count == 0) return false;
    if (tile.operand[3]) load_row(scores, tile.operand[3][n], D);
    const View logits = tile.operand[2].transposed()[n].transposed();
    for (Index k = 0; k < kept.count; ++k) {
      load_row(shots[k], tile.operand[1][n][kept[k]], D);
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
    Vec<T> x[R];
    UNROLL for (int i = 0; i < R; ++i) x[i] = load(query[q + i] + d), difference[i] = Vec<T>{};
    const T *s = shots[0] + d, *a = weights[0] + q;
    for (Index k = kept.count; k > 0; --k, s += shots.stride, a += weights.stride) {
      const Vec<T> shot = pinned(load(s));
      UNROLL for (int i = 0; i < R; ++i) difference[i] = fma(splat(a[i]), x[i] - shot, difference[i]);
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
    store_row(tile.operand[5].transposed()[n], out, Q);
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
      load_row(grad, tile.operand[5].transposed()[n], Q);
      grad_shots.slice(0, count).clear();
      in_groups<4>(Q, [&](auto group, Index q) INLINE_LAMBDA {
        constexpr int R = group;
        for (Index d = 0; d < D; d += LANES<T>) {
          Vec<T> difference[R], dz = load(grad_scores + d);
          attention.differences(q, d, difference);
          const Vec<T> twice_z = 2 * load(attention.scores + d);
          UNROLL for (int i = 0; i < R; ++i) {
            const Vec<T> scaled = grad[q + i] * difference[i], pull = twice_z * scaled;
            dz = fma(scaled, difference[i], dz);
            store(grad_difference[i] + d, pull);
            store(grad_query[q + i] + d, load(grad_query[q + i] + d) + pull);
          }
          store(grad_scores + d, dz);
        }
        const T *qs = attention.query[q], *pulls = grad_difference[0];
        const Index stride = grad_difference.stride;
        for (Index k = 0; k < count; ++k) {
          const T* s = attention.shots[k];
          T* dss = grad_shots[k];
          Vec<T> minus_weight[R], total[R] = {};
          UNROLL for (int i = 0; i < R; ++i) minus_weight[i] = splat(-attention.weights[k][q + i]);
          for (Index d = 0; d < D; d += LANES<T>) {
            const Vec<T> shot = load(s + d);
            Vec<T> ds = load(dss + d);
            UNROLL for (int i = 0; i < R; ++i) {
              const Vec<T> pull = pinned(load(pulls + i * stride + d));
              total[i] = fma(pull, load(qs + i * stride + d) - shot, total[i]);
              ds = fma(pull, minus_weight[i], ds);
            }
            store(dss + d, ds);
          }
          store_sums(grad_weights[k] + q, total);
        }
      });
      through_softmax(attention.weights, grad_weights, count);
    }
    attention.kept.scatter(tile.operand[7][n], K, grad_shots, zeros);
    attention.kept.scatter(tile.operand[8].transposed()[n].transposed(), K, grad_weights, zeros);
    store_row(tile.operand[9][n], grad_scores, D);
  }
  grad_query.write(tile.operand[6]);
}

constexpr Kernel FORWARD = {"attended_sqdist.forward", "QD NKD QNK ND NK -> QN", forward_tiling, forward<float>,
                            forward<double>};
constexpr Kernel BACKWARD = {"attended_sqdist.backward", "QD NKD QNK ND NK QN -> QD NKD QNK ND", backward_tiling,
                             backward<float>, backward<double>};

}  // namespace fastproto::ISA::attended_sqdist
