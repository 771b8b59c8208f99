// Σ_h tanh(A |s - q| + P (s ⊙ q) + u_q + u_s)_h, where u_q and u_s hold the rest of the linear layer.
//
// Bound by the products. A tile's query–shot pairs are taken a chunk at a time: their features are made in the
// cache, multiplied, and gone.
#pragma once

#include "blocks/shots.h"
#include "simd/bfloat16_pairs.h"
#include "simd/vec_math.h"

namespace fastproto::ISA::multi_cross_scores {

constexpr Index CHUNK = 120;  // pairs

// The weights of a tile take about 512 KB, whatever D is.
inline Tiling tiling(const Sizes& size, double cycles) {
  const Index hidden = min(256, round_up(ceil_div(1 << 16, size['D']), 32));
  return {cycles, {{'H', hidden, 16}, {'N', max(120 / size['K'], 1), 1}, {'K', 120, 6}, {'Q', 64, 1}}};
}

inline Tiling forward_tiling(const Sizes& size) { return tiling(size, 0.15); }
inline Tiling backward_tiling(const Sizes& size) { return tiling(size, 0.45); }

// The scores are float32, so the features must not be rounded. These many bfloat16 numbers hold each exactly.
constexpr int GAP_PARTS = 3, PRODUCT_PARTS = 2;

template <class T>
Multiplier<T> multiplier_for(const Tile& tile) {
  return {is_for_matrix_unit(tile, 0, 1, 2, 3), CHUNK, max(tile.size['D'], tile.size['H'])};
}

template <class T>
struct Pairs {
  const Index Q, N, K, D, H;
  const Multiplier<T> multiplier;
  const Panels<T> gap_weights, product_weights;  // transposed: D × H
  const Matrix<T> query, shots, query_terms, shot_terms;
  Matrix<T> gaps, products, hidden;  // a row for each pair of the chunk

  Pairs(const Tile& tile, const Multiplier<T>& multiplier)
      : Q(tile.size['Q']), N(tile.size['N']), K(tile.size['K']), D(tile.size['D']), H(tile.size['H']),
        multiplier(multiplier), gap_weights(multiplier.panels_of(tile.operand[2].transposed(), D, H, tile.repeat[2])),
        product_weights(multiplier.panels_of(tile.operand[3].transposed(), D, H, tile.repeat[3])), query(tile.operand[0], Q, D),
        shots(read_shots<T>(tile.operand[1], N, K, D)), query_terms(tile.operand[4], Q, H),
        shot_terms(read_shots<T>(tile.operand[5], N, K, H)), gaps(CHUNK, D), products(CHUNK, D), hidden(CHUNK, H) {}

  // Calls body(row, q, m) for each pair of the chunk that starts at pair `first`.
  template <class Body>
  INLINE void each(Index first, Body&& body) const {
    for (Index row = 0, q = first / shots.rows, m = first % shots.rows; row < hidden.rows; ++row) {
      body(row, q, m);
      if (++m == shots.rows) m = 0, ++q;
    }
  }

  // Fills `hidden` with what tanh takes, for the chunk that starts at pair `first`.
  void project(Index first) {
    gaps.rows = products.rows = hidden.rows = min(CHUNK, Q * shots.rows - first);
    each(first, [&](Index row, Index q, Index m) INLINE_LAMBDA {
      const T *x = query[q], *s = shots[m], *u = query_terms[q], *v = shot_terms[m];
      T *gap = gaps[row], *both = products[row], *start = hidden[row];
      for (Index d = 0, end = D; d < end; d += LANES<T>) {
        const Vec<T> a = load(s + d), b = load(x + d);
        store(gap + d, abs(a - b)), store(both + d, a * b);
      }
      for (Index h = 0, end = H; h < end; h += LANES<T>) store(start + h, load(u + h) + load(v + h));
    });
    multiplier.times_panels(hidden, gaps, gap_weights, true, GAP_PARTS);
    multiplier.times_panels(hidden, products, product_weights, true, PRODUCT_PARTS);
  }
};

template <class T>
void forward(const Tile& tile) {
  Pairs<T> pairs(tile, multiplier_for<T>(tile));
  const Matrix<T> scores(pairs.Q, pairs.shots.rows);
  for (Index first = 0; first < scores.rows * scores.columns; first += CHUNK) {
    pairs.project(first);
    pairs.each(first, [&](Index row, Index q, Index m) INLINE_LAMBDA {
      T* hidden = pairs.hidden[row];
      for (Index h = pairs.H; h % LANES<T>; ++h) hidden[h] = 0;  // an infinite feature leaves NaN in the padding
      Vec<T> total[1] = {};
      for (Index h = 0; h < pairs.H; h += LANES<T>) {
        Vec<T> x[1] = {load(hidden + h)};
        add_tanh(total, x);
      }
      scores[q][m] = TANH_SCALE<T> * sum(total[0]);
    });
  }
  write_scores(tile.operand[6], scores, pairs.N, pairs.K);
}

template <class T>
void backward(const Tile& tile) {
  const Index Q = tile.size['Q'], N = tile.size['N'], K = tile.size['K'], D = tile.size['D'], H = tile.size['H'];
  const Multiplier<T> multiplier = multiplier_for<T>(tile);
  const Panels<T> gap_weights = multiplier.panels_of(tile.operand[2], H, D, tile.repeat[2]);
  const Panels<T> product_weights = multiplier.panels_of(tile.operand[3], H, D, tile.repeat[3]);
  Pairs<T> pairs(tile, multiplier);
  const View* outputs = tile.operand + 7;
  const bool for_vectors = outputs[0] || outputs[1], for_weights = outputs[2] || outputs[3];
  const Matrix<T> grad = read_scores<T>(tile.operand[6], Q, N, K), grad_gap_weights(H, D), grad_product_weights(H, D);
  const auto grad_query = Matrix<T>::zeros(Q, D), grad_shots = Matrix<T>::zeros(N * K, D);
  const auto grad_query_terms = Matrix<T>::zeros(Q, H), grad_shot_terms = Matrix<T>::zeros(N * K, H);

  for (Index first = 0; first < Q * N * K; first += CHUNK) {
    pairs.project(first);
    pairs.each(first, [&](Index row, Index q, Index m) INLINE_LAMBDA {
      T *hidden = pairs.hidden[row], *du = grad_query_terms[q], *dv = grad_shot_terms[m];
      const Vec<T> g[1] = {splat(grad[q][m])};
      for (Index h = 0; h < H; h += LANES<T>) {
        Vec<T> x[1] = {load(hidden + h)};
        times_tanh_slope(x, g);
        store(hidden + h, x[0]), store(du + h, load(du + h) + x[0]), store(dv + h, load(dv + h) + x[0]);
      }
    });
    if (for_weights) {
      multiplier.transposed_times(grad_gap_weights, pairs.hidden, pairs.gaps, first > 0);
      multiplier.transposed_times(grad_product_weights, pairs.hidden, pairs.products, first > 0);
    }
    if (!for_vectors) continue;
    // The features have served, and their gradients take their place.
    multiplier.times_panels(pairs.gaps, pairs.hidden, gap_weights);
    multiplier.times_panels(pairs.products, pairs.hidden, product_weights);
    pairs.each(first, [&](Index row, Index q, Index m) INLINE_LAMBDA {
      const T *xs = pairs.query[q], *ss = pairs.shots[m], *gaps = pairs.gaps[row], *products = pairs.products[row];
      T *dq = grad_query[q], *ds = grad_shots[m];
      for (Index d = 0; d < D; d += LANES<T>) {
        const Vec<T> x = load(xs + d), s = load(ss + d), both = load(products + d);
        const Vec<T> gap = s == x ? Vec<T>{} : times_sign(load(gaps + d), s - x);
        store(dq + d, load(dq + d) + fma(both, s, -gap)), store(ds + d, load(ds + d) + fma(both, x, gap));
      }
    });
  }
  grad_query.write(outputs[0]);
  write_shots(outputs[1], grad_shots, K);
  grad_gap_weights.write(outputs[2]);
  grad_product_weights.write(outputs[3]);
  grad_query_terms.write(outputs[4]);
  write_shots(outputs[5], grad_shot_terms, K);
}

constexpr Kernel FORWARD = {"multi_cross_scores.forward", "QD NKD HD HD QH NKH -> QNK", forward_tiling, forward<float>,
                            forward<double>};
constexpr Kernel BACKWARD = {"multi_cross_scores.backward", "QD NKD HD HD QH NKH QNK -> QD NKD HD HD QH NKH",
                             backward_tiling, backward<float>, backward<double>};

}  // namespace fastproto::ISA::multi_cross_scores
