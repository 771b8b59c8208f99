// Σ_h tanh(A |s - q| + P (s ⊙ q) + u_q + u_s)_h, where u_q and u_s hold the rest of the linear layer.
//
// Bound by the products. A tile's query–shot pairs are taken a chunk at a time: their features are made in the
// cache, multiplied, and gone.
#pragma once

#include "simd/bfloat16_pairs.h"
#include "blocks/shots.h"
#include "simd/vec_math.h"

namespace fastproto::ISA::multi_cross_scores {

enum Input { QUERY, SUPPORT, GAP_WEIGHTS, PRODUCT_WEIGHTS, QUERY_TERMS, SHOT_TERMS, INPUTS };
enum Forward { OUT = INPUTS };
enum Backward {
  GRAD_OUT = INPUTS,
  GRAD_QUERY,
  GRAD_SUPPORT,
  GRAD_GAP_WEIGHTS,
  GRAD_PRODUCT_WEIGHTS,
  GRAD_QUERY_TERMS,
  GRAD_SHOT_TERMS
};

constexpr Index CHUNK = 120;  // pairs

constexpr double FORWARD_CYCLES = 0.15;   // for two products
constexpr double BACKWARD_CYCLES = 0.45;  // for six

inline Tiling tiling(const Sizes& size, double cycles) {
  constexpr Index WEIGHTS = 1 << 16, MOST_HIDDEN = 256;  // both weights take about 512 KB, whatever D is
  constexpr Index SHOTS = CHUNK, QUERIES = 64;           // one query's pairs fit in a chunk
  const Index hidden = min(MOST_HIDDEN, round_up(ceil_div(WEIGHTS, size['D']), grains::PANEL));
  return {cycles,
          {{'H', hidden, grains::VECTOR},
           {'N', max(SHOTS / size['K'], 1), grains::ANY},
           {'K', SHOTS, grains::ROWS},
           {'Q', QUERIES, grains::ANY}}};
}

inline Tiling forward_tiling(const Sizes& size) { return tiling(size, FORWARD_CYCLES); }
inline Tiling backward_tiling(const Sizes& size) { return tiling(size, BACKWARD_CYCLES); }

// The scores are float32, so the features must not be rounded. These many bfloat16 numbers hold each exactly.
constexpr int GAP_PARTS = 3, PRODUCT_PARTS = 2;

template <class T>
Multiplier<T> multiplier_for(const Tile& tile) {
  return {is_for_matrix_unit(tile, QUERY, SUPPORT, GAP_WEIGHTS, PRODUCT_WEIGHTS), CHUNK,
          max(tile.size['D'], tile.size['H'])};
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
        multiplier(multiplier),
        gap_weights(multiplier.panels_of(tile.operand[GAP_WEIGHTS].transposed(), D, H, tile.repeat[GAP_WEIGHTS])),
        product_weights(
            multiplier.panels_of(tile.operand[PRODUCT_WEIGHTS].transposed(), D, H, tile.repeat[PRODUCT_WEIGHTS])),
        query(tile.operand[QUERY], Q, D), shots(read_shots<T>(tile.operand[SUPPORT], N, K, D)),
        query_terms(tile.operand[QUERY_TERMS], Q, H), shot_terms(read_shots<T>(tile.operand[SHOT_TERMS], N, K, H)),
        gaps(CHUNK, D), products(CHUNK, D), hidden(CHUNK, H) {}

  // Calls body(row, q, m) for each pair of the chunk that starts at pair `first`.
  template <class Body>
  INLINE void each(Index first, Body&& body) const {
    for (Index row = 0, q = first / shots.rows, m = first % shots.rows; row < hidden.rows; ++row) {
      body(row, q, m);
      if (++m == shots.rows) {
        m = 0;
        ++q;
      }
    }
  }

  // Fills `hidden` with what tanh takes, for the chunk that starts at pair `first`.
  void project(Index first) {
    gaps.rows = products.rows = hidden.rows = min(CHUNK, Q * shots.rows - first);
    each(first, [&](Index row, Index q, Index m) INLINE_LAMBDA {
      const T *query_row = query[q], *shot_row = shots[m], *query_term = query_terms[q], *shot_term = shot_terms[m];
      T *gap = gaps[row], *both = products[row], *start = hidden[row];
      for (Index d = 0, end = D; d < end; d += LANES<T>) {
        const Vec<T> of_shot = load(shot_row + d), of_query = load(query_row + d);
        store(gap + d, abs(of_shot - of_query));
        store(both + d, of_shot * of_query);
      }
      for (Index h = 0, end = H; h < end; h += LANES<T>) store(start + h, load(query_term + h) + load(shot_term + h));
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
  write_scores(tile.operand[OUT], scores, pairs.N, pairs.K);
}

template <class T>
void backward(const Tile& tile) {
  const Index Q = tile.size['Q'], N = tile.size['N'], K = tile.size['K'], D = tile.size['D'], H = tile.size['H'];
  const Multiplier<T> multiplier = multiplier_for<T>(tile);
  const Panels<T> gap_weights = multiplier.panels_of(tile.operand[GAP_WEIGHTS], H, D, tile.repeat[GAP_WEIGHTS]);
  const Panels<T> product_weights =
      multiplier.panels_of(tile.operand[PRODUCT_WEIGHTS], H, D, tile.repeat[PRODUCT_WEIGHTS]);
  Pairs<T> pairs(tile, multiplier);
  const View* gradients = tile.operand + GRAD_QUERY;  // in the order of the inputs
  const bool for_vectors = gradients[QUERY] || gradients[SUPPORT],
             for_weights = gradients[GAP_WEIGHTS] || gradients[PRODUCT_WEIGHTS];
  const Matrix<T> grad = read_scores<T>(tile.operand[GRAD_OUT], Q, N, K), grad_gap_weights(H, D),
                  grad_product_weights(H, D);
  const auto grad_query = Matrix<T>::zeros(Q, D), grad_shots = Matrix<T>::zeros(N * K, D);
  const auto grad_query_terms = Matrix<T>::zeros(Q, H), grad_shot_terms = Matrix<T>::zeros(N * K, H);

  for (Index first = 0; first < Q * N * K; first += CHUNK) {
    pairs.project(first);
    pairs.each(first, [&](Index row, Index q, Index m) INLINE_LAMBDA {
      T *hidden = pairs.hidden[row], *grad_query_term = grad_query_terms[q], *grad_shot_term = grad_shot_terms[m];
      const Vec<T> grad_pair[1] = {splat(grad[q][m])};
      for (Index h = 0; h < H; h += LANES<T>) {
        Vec<T> slope[1] = {load(hidden + h)};
        times_tanh_slope(slope, grad_pair);
        store(hidden + h, slope[0]);
        store(grad_query_term + h, load(grad_query_term + h) + slope[0]);
        store(grad_shot_term + h, load(grad_shot_term + h) + slope[0]);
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
      const T *query_row = pairs.query[q], *shot_row = pairs.shots[m], *gaps = pairs.gaps[row],
              *products = pairs.products[row];
      T *grad_query_row = grad_query[q], *grad_shot_row = grad_shots[m];
      for (Index d = 0; d < D; d += LANES<T>) {
        const Vec<T> of_query = load(query_row + d), of_shot = load(shot_row + d), both = load(products + d);
        const Vec<T> gap = of_shot == of_query ? Vec<T>{} : times_sign(load(gaps + d), of_shot - of_query);
        store(grad_query_row + d, load(grad_query_row + d) + fma(both, of_shot, -gap));
        store(grad_shot_row + d, load(grad_shot_row + d) + fma(both, of_query, gap));
      }
    });
  }
  grad_query.write(gradients[QUERY]);
  write_shots(gradients[SUPPORT], grad_shots, K);
  grad_gap_weights.write(gradients[GAP_WEIGHTS]);
  grad_product_weights.write(gradients[PRODUCT_WEIGHTS]);
  grad_query_terms.write(gradients[QUERY_TERMS]);
  write_shots(gradients[SHOT_TERMS], grad_shot_terms, K);
}

constexpr Kernel FORWARD = {"multi_cross_scores.forward", "QD NKD HD HD QH NKH -> QNK", forward_tiling, forward<float>,
                            forward<double>};
constexpr Kernel BACKWARD = {"multi_cross_scores.backward", "QD NKD HD HD QH NKH QNK -> QD NKD HD HD QH NKH",
                             backward_tiling, backward<float>, backward<double>};

}  // namespace fastproto::ISA::multi_cross_scores
