// The weighted distance to the prototype Σ_k a_k s_k, where a = softmax(logits).
//
// The difference is summed as Σ_k a_k (q - s_k). The prototype itself would be rounded at the size of the vectors,
// not of their differences, and a query equal to its shots would not be at distance 0. Nor will one origin for a
// whole class do, since a far shot without weight would draw it away from the others.
#pragma once

#include "blocks/product.h"
#include "simd/vec_math.h"

namespace fastproto::ISA::attended_sqdist {

enum Input { QUERY, SUPPORT, LOGITS, SCORES, MASK, INPUTS };
enum Forward { OUT = INPUTS };
enum Backward { GRAD_OUT = INPUTS, GRAD_QUERY, GRAD_SUPPORT, GRAD_LOGITS, GRAD_SCORES };

constexpr Index CLASSES = 64;  // in a tile; they go by one at a time, and share its copy of the queries
constexpr int GROUP =
    3 * REGISTERS / 16;  // queries, of which two vectors each stay in registers with their differences

// Softmax needs all K shots, so the other axes shrink as K grows.
INLINE Index within_budget(Index most, Index K) {
  constexpr Index BUDGET = 1 << 16;  // 256 KB for a class's shots, and as much for their weights
  return min(most, round_up(ceil_div(BUDGET, K), grains::VECTOR));
}

inline Tiling forward_tiling(const Sizes& size) {
  constexpr double CYCLES = 0.2;
  constexpr Index QUERIES = 128, SHORT_ROW = 256, FEATURES = 1024;  // 128 KB; longer rows come in fewer
  const Index features = within_budget(FEATURES, size['K']);
  const Index queries = round_up(QUERIES / ceil_div(min(size['D'], features), SHORT_ROW), grains::VECTOR);
  return {CYCLES,
          {{'Q', within_budget(queries, size['K']), grains::GROUP},
           {'N', CLASSES, grains::ANY},
           {'D', features, features}}};
}

inline Tiling backward_tiling(const Sizes& size) {
  constexpr double CYCLES = 0.6;
  constexpr Index QUERIES = 144, FEATURES = 256;  // 288 KB with their gradient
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
  const Matrix<T> query;
  const Matrix<T> shots, weights;  // weights[k][q], over the kept shots alone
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
    for (Index k = 0; k < kept.count; ++k) load_row(shots[k], tile.operand[SUPPORT][n][kept[k]], D);
    read_weights(tile.operand[LOGITS].transposed()[n].transposed());
    return true;
  }

  // Calls body(d, difference) for each vector of features, with query minus prototype for R queries from q.
  template <int R, class Body>
  INLINE void for_differences(Index q, Body&& body) const {
    const T *const query_rows = query[q], *const first_shot = shots[0], *const first_weight = weights[0] + q;
    const Index count = kept.count, stride = query.stride, weight_stride = weights.stride;
    in_groups<2>(ceil_div(D, LANES<T>), [&](auto vectors, Index vector) INLINE_LAMBDA {
      constexpr int V = vectors;
      const Index d = vector * LANES<T>;
      Vec<T> x[V][R], difference[V][R];
      UNROLL for (int j = 0; j < V; ++j) {
        UNROLL for (int i = 0; i < R; ++i) x[j][i] = pinned(load(query_rows + i * stride + d + j * LANES<T>));
      }
      const T *shot_row = first_shot + d, *weight_row = first_weight;
      const auto add_shot = [&](bool is_first) INLINE_LAMBDA {
        Vec<T> shot[V];
        UNROLL for (int j = 0; j < V; ++j) shot[j] = pinned(load(shot_row + j * LANES<T>));
        UNROLL for (int i = 0; i < R; ++i) {
          const Vec<T> weight = splat(weight_row[i]);
          UNROLL for (int j = 0; j < V; ++j) {
            const Vec<T> term = x[j][i] - shot[j];
            difference[j][i] = is_first ? weight * term : fma(weight, term, difference[j][i]);
          }
        }
        shot_row += stride;
        weight_row += weight_stride;
      };
      add_shot(true);
      for (Index left = count - 1; left > 0; --left) add_shot(false);
      UNROLL for (int j = 0; j < V; ++j) body(d + j * LANES<T>, difference[j]);
    });
  }

 private:
  void read_weights(const View& logits) const {
    if (kept.count == K) weights.read(logits);
    for (Index k = 0; kept.count < K && k < kept.count; ++k) load_row(weights[k], logits[kept[k]], Q);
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
  }
};

// Not inlined, so that the registers are its own.
template <class T>
__attribute__((noinline)) void distances(const Attention<T>& attention, T* out) {
  const T* const scores = attention.scores;
  in_groups<GROUP>(attention.Q, [&](auto group, Index q) INLINE_LAMBDA {
    constexpr int R = group;
    Vec<T> total[R] = {};
    attention.template for_differences<R>(q, [&](Index d, const Vec<T>* difference) INLINE_LAMBDA {
      const Vec<T> z = load(scores + d);
      UNROLL for (int i = 0; i < R; ++i) total[i] = fma(z * difference[i], difference[i], total[i]);
    });
    store_sums(out + q, total);
  });
}

template <class T>
void forward(const Tile& tile) {
  Attention<T> attention(tile);
  const Index Q = tile.size['Q'];
  T* out = Matrix<T>(1, Q)[0];
  for (Index n = 0; n < tile.size['N']; ++n) {
    attention.select(n) ? distances(attention, out) : fill(out, Q, INF<T>);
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

// Writes the gradient of the differences of the queries from `first` to `pulls`, and adds to two other gradients.
template <class T>
__attribute__((noinline)) void through_differences(const Attention<T>& attention, Index first, const T* grad,
                                                   const Matrix<T>& pulls, const Matrix<T>& grad_query,
                                                   T* grad_scores) {
  const T* const scores = attention.scores;
  const Index stride = pulls.stride;
  in_groups<GROUP>(pulls.rows, [&](auto group, Index row) INLINE_LAMBDA {
    constexpr int R = group;
    const T* const grads = grad + first + row;
    T *const pull_rows = pulls[row], *const grad_rows = grad_query[first + row];
    attention.template for_differences<R>(first + row, [&](Index d, const Vec<T>* difference) INLINE_LAMBDA {
      const Vec<T> z = load(scores + d), twice_z = z + z;
      Vec<T> for_score = load(grad_scores + d);
      UNROLL for (int i = 0; i < R; ++i) {
        const Vec<T> scaled = grads[i] * difference[i], pull = twice_z * scaled;
        for_score = fma(scaled, difference[i], for_score);
        store(pull_rows + i * stride + d, pull);
        store(grad_rows + i * stride + d, load(grad_rows + i * stride + d) + pull);
      }
      store(grad_scores + d, for_score);
    });
  });
}

// The gradient of the weights, but for a constant that softmax ignores: out[k][q] = pulls[q] · (query[q] - shots[k]).
template <class T>
__attribute__((noinline)) void dots(const Matrix<T>& out, const Matrix<T>& query, const Matrix<T>& shots,
                                    const Matrix<T>& pulls) {
  const Index D = pulls.columns, stride = pulls.stride;
  in_groups<REGISTERS / 8>(pulls.rows, [&](auto queries, Index q) INLINE_LAMBDA {
    in_whole_groups<5>(shots.rows, [&](auto group, Index k) INLINE_LAMBDA {
      constexpr int R = queries, S = group;
      const T *const pull_rows = pulls[q], *const query_rows = query[q], *const shot_rows = shots[k];
      Vec<T> total[S][R] = {};
      for (Index d = 0; d < D; d += LANES<T>) {
        Vec<T> pull[R], x[R];
        UNROLL for (int i = 0; i < R; ++i) {
          pull[i] = pinned(load(pull_rows + i * stride + d));
          x[i] = pinned(load(query_rows + i * stride + d));
        }
        UNROLL for (int j = 0; j < S; ++j) {
          const Vec<T> shot = pinned(load(shot_rows + j * stride + d));
          UNROLL for (int i = 0; i < R; ++i) total[j][i] = fma(pull[i], x[i] - shot, total[j][i]);
        }
      }
      UNROLL for (int j = 0; j < S; ++j) store_sums(out[k + j] + q, total[j]);
    });
  });
}

template <class T>
void backward(const Tile& tile) {
  constexpr Index BLOCK = 48;  // queries, whose pulls are kept for the two products that read them
  Attention<T> attention(tile);
  const Index Q = tile.size['Q'], K = tile.size['K'], D = tile.size['D'];
  const auto grad_query = Matrix<T>::zeros(Q, D), grad_weights = Matrix<T>::zeros(K, Q);
  const Matrix<T> grad_shots(K, D), all_pulls(BLOCK, D);
  T *grad = Matrix<T>(1, Q)[0], *grad_scores = Matrix<T>(1, D)[0];
  const T* zeros = Matrix<T>::zeros(1, max(Q, D))[0];
  const View &logits = tile.operand[LOGITS], &grad_logits = tile.operand[GRAD_LOGITS];

  for (Index n = 0; n < tile.size['N']; ++n) {
    fill(grad_scores, D, T(0));
    if (attention.select(n)) {
      const Index count = attention.kept.count;
      load_row(grad, tile.operand[GRAD_OUT].transposed()[n], Q);
      for (Index q = 0; q < Q; q += BLOCK) {
        const Matrix<T> pulls = all_pulls.slice(0, min(BLOCK, Q - q));
        const auto of_block = [&](const Matrix<T>& m) { return Matrix<T>(m.data + q, count, pulls.rows, m.stride); };
        for (Index i = q; i < q + pulls.rows; ++i) {  // each query's logits lie far from the next one's
          prefetch(logits.data, i * logits.stride[0] + (n + 2) * logits.stride[1]);
          prefetch(grad_logits.data, i * grad_logits.stride[0] + (n + 1) * grad_logits.stride[1]);
        }
        through_differences(attention, q, grad, pulls, grad_query, grad_scores);
        dots(of_block(grad_weights), attention.query.slice(q, pulls.rows), attention.shots.slice(0, count), pulls);
        product(grad_shots.slice(0, count), as_is(of_block(attention.weights)), pulls, q > 0);
      }
      for (Index k = 0; k < count; ++k) {
        for (Index d = 0; d < D; d += LANES<T>) store(grad_shots[k] + d, -load(grad_shots[k] + d));
      }
      through_softmax(attention.weights, grad_weights, count);
    }
    attention.kept.scatter(tile.operand[GRAD_SUPPORT][n], K, grad_shots, zeros);
    attention.kept.scatter(grad_logits.transposed()[n].transposed(), K, grad_weights, zeros);
    store_row(tile.operand[GRAD_SCORES][n], grad_scores, D);
  }
  grad_query.write(tile.operand[GRAD_QUERY]);
}

constexpr Kernel FORWARD = {"attended_sqdist.forward", "QD NKD QNK ND NK -> QN", forward_tiling, forward<float>,
                            forward<double>};
constexpr Kernel BACKWARD = {"attended_sqdist.backward", "QD NKD QNK ND NK QN -> QD NKD QNK ND", backward_tiling,
                             backward<float>, backward<double>};

}  // namespace fastproto::ISA::attended_sqdist
