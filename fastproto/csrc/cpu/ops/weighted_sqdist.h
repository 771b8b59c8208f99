// Σ_d z_nd (q_d - c_nd)², from the differences themselves.
//
// That is two multiplications an element, as many as the matrix-product form needs, and one subtraction more;
// in exchange nothing cancels.
#pragma once

#include "blocks/distance_panels.h"

namespace fastproto::ISA::weighted_sqdist {

enum Input { QUERY, PROTOTYPES, SCORES, INPUTS };
enum Forward { OUT = INPUTS };
enum Backward { GRAD_OUT = INPUTS, GRAD_QUERY, GRAD_PROTOTYPES, GRAD_SCORES };

constexpr Index FEATURES = 1024;  // in a tile of forward

// Whether panels gain more on the sums across vectors than they lose on packing and on their empty lanes.
INLINE bool takes_panels(Index Q, Index N, Index D, Index lanes) {
  constexpr Index LEAST_QUERIES = 32, LONGEST_ROW = 512,
                  ACROSS = 3;  // the last is a sum's cost, in vectors of features
  return Q >= LEAST_QUERIES && D <= LONGEST_ROW && round_up(N, lanes) * D <= N * (D + ACROSS * lanes);
}

// A block of classes stays in L2 while a few queries at a time go through L1. D is always cut at the same places,
// so a distance has the same bits in any batch.
inline Tiling forward_tiling(const Sizes& size) {
  constexpr double CYCLES = 0.2;
  constexpr Index CLASSES = 128, QUERIES = 16, SHORT_ROW = 256;  // 256 KB and 16 KB; longer rows come in fewer
  constexpr Index QUERIES_FOR_PANELS = 64;
  const Index shrink = ceil_div(min(size['D'], FEATURES), SHORT_ROW);
  const Index classes = CLASSES / shrink / grains::GROUP * grains::GROUP;
  const Index queries = QUERIES / shrink / grains::GROUP * grains::GROUP;
  const bool in_panels = takes_panels(size['Q'], size['N'], size['D'], grains::VECTOR);
  return {CYCLES,
          {{'N', classes, in_panels ? grains::VECTOR : grains::GROUP},
           {'Q', in_panels ? QUERIES_FOR_PANELS : queries, grains::GROUP},
           {'D', FEATURES, FEATURES}},
          ONE_ELEMENT,
          COARSE};
}

inline Tiling backward_tiling(const Sizes&) {
  constexpr double CYCLES = 0.35;
  constexpr Index CLASSES = 96, QUERIES = 128, SHORT_ROW = 256;  // 640 KB with the scores and the gradients
  constexpr Index CLASS_GROUP = 6;                               // whose gradients stay in registers
  return {CYCLES, {{'N', CLASSES, CLASS_GROUP}, {'Q', QUERIES, grains::GROUP}, {'D', SHORT_ROW, grains::VECTOR}}};
}

template <class T, bool WEIGHTED>
void distances(const Matrix<T>& query, const Matrix<T>& prototypes, const Matrix<T>& scores, const Matrix<T>& out) {
  const Index D = query.columns, stride = query.stride;
  // Squaring by FMA keeps one latency in the multiply pipes, which is faster than mixing two.
  const Vec<T> zero = pinned(Vec<T>{});
  in_groups<REGISTERS / 8>(prototypes.rows, [&](auto classes, Index n) INLINE_LAMBDA {
    in_groups<4>(query.rows, [&](auto queries, Index q) INLINE_LAMBDA {
      constexpr int RN = classes, RQ = queries;
      const T *query_rows = query[q], *prototype_rows = prototypes[n], *score_rows = scores[n];
      Vec<T> total[RN][RQ] = {};
      for (Index d = 0; d < D; d += LANES<T>) {
        Vec<T> prototype[RN], score[RN];
        UNROLL for (int j = 0; j < RN; ++j) {
          prototype[j] = pinned(load(prototype_rows + j * stride + d));
          if (WEIGHTED) score[j] = pinned(load(score_rows + j * stride + d));
        }
        UNROLL for (int i = 0; i < RQ; ++i) {
          const Vec<T> x = pinned(load(query_rows + i * stride + d));
          UNROLL for (int j = 0; j < RN; ++j) {
            const Vec<T> difference = x - prototype[j];
            if (WEIGHTED) total[j][i] = fma(fma(difference, difference, zero), score[j], total[j][i]);
            else total[j][i] = fma(difference, difference, total[j][i]);
          }
        }
      }
      UNROLL for (int j = 0; j < RN; ++j) {
        T sums[RQ];
        store_sums(sums, total[j]);
        UNROLL for (int i = 0; i < RQ; ++i) out[q + i][n + j] = sums[i];
      }
    });
  });
}

template <class T, bool WEIGHTED>
void write_distances(const Tile& tile) {
  const Index Q = tile.size['Q'], N = tile.size['N'], D = tile.size['D'];
  const Matrix<T> prototypes(tile.operand[PROTOTYPES], N, D, tile.repeat[PROTOTYPES]),
      scores(tile.operand[SCORES], N, D, tile.repeat[SCORES]);
  const DistancePanels<T, WEIGHTED> panels(N, D);
  const Matrix<T> query(tile.operand[QUERY], Q, D), results(Q, N);
  const View& out = tile.operand[OUT];
  if (!takes_panels(Q, N, D, LANES<T>)) {
    distances<T, WEIGHTED>(query, prototypes, scores, results);
    return results.write(out);
  }
  // Of the tiles that repeat these classes the first has the most queries, so it came this way too.
  if (!tile.repeat[PROTOTYPES] || !tile.repeat[SCORES]) panels.read(prototypes, scores);
  if (is_dense<T>(out[0]) && !out.add && N % LANES<T> == 0) {
    return panels.distances(query, {reinterpret_cast<T*>(out.data), Q, N, out.stride[0] / Index(sizeof(T))});
  }
  panels.distances(query, results);
  results.write(out);
}

template <class T>
void forward(const Tile& tile) {
  tile.operand[SCORES] ? write_distances<T, true>(tile) : write_distances<T, false>(tile);
}

// The rows of the next tile's part of the output's gradient. They are short and far apart, so the hardware does not
// foresee them, and with few features waiting for them would take a quarter of the time.
struct RowsAhead {
  const char* data;
  Index offset, step, bytes, left;

  INLINE void fetch_one() {
    if (left-- <= 0) return;
    for (Index i = 0; i < bytes + CACHE_LINE; i += CACHE_LINE) prefetch(data, offset + i);
    offset += step;
  }
};

// One vector of features at a time: a few classes' gradients stay in registers while the queries go by.
template <class T, bool WEIGHTED>
void gradients(const Matrix<T>& query, const Matrix<T>& prototypes, const Matrix<T>& scores, const Matrix<T>& grad,
               const Matrix<T>& grad_query, const Matrix<T>& grad_prototypes, const Matrix<T>& grad_scores,
               RowsAhead ahead = {}) {
  const Index Q = query.rows, N = prototypes.rows, D = query.columns;
  Vec<T>* column = scratch_array<Vec<T>>(2 * Q);  // each query's vector, then its gradient
  for (Index d = 0; d < D; d += LANES<T>) {
    for (Index q = 0; q < Q; ++q) {
      column[2 * q] = load(query[q] + d);
      column[2 * q + 1] = Vec<T>{};
    }
    in_groups<(WEIGHTED ? 3 : 6) * REGISTERS / 16>(N, [&](auto classes, Index n) INLINE_LAMBDA {
      constexpr int R = classes;
      ahead.fetch_one();
      Vec<T> prototype[R], score[R], for_prototype[R] = {}, for_score[R] = {};
      UNROLL for (int j = 0; j < R; ++j) {
        prototype[j] = load(prototypes[n + j] + d);
        score[j] = WEIGHTED ? load(scores[n + j] + d) : prototype[j];
      }
      const T* grad_row = grad[0] + n;
      const Index stride = grad.stride;
      _Pragma("GCC unroll 2") for (Vec<T>* at = column, *end = column + 2 * Q; at != end; at += 2, grad_row += stride) {
        const Vec<T> x = at[0];
        Vec<T> for_query = at[1];
        UNROLL for (int j = 0; j < R; ++j) {
          const Vec<T> difference = x - prototype[j], grad_pair = splat(grad_row[j]);
          if (WEIGHTED) {
            const Vec<T> scaled = grad_pair * difference;
            for_query = fma(scaled, score[j], for_query);
            for_prototype[j] += scaled;
            for_score[j] = fma(scaled, difference, for_score[j]);
          } else {
            for_query = fma(grad_pair, difference, for_query);
            for_prototype[j] = fma(grad_pair, difference, for_prototype[j]);
          }
        }
        at[1] = for_query;
      }
      UNROLL for (int j = 0; j < R; ++j) {
        store(grad_prototypes[n + j] + d, -2 * (WEIGHTED ? score[j] * for_prototype[j] : for_prototype[j]));
        if (WEIGHTED) store(grad_scores[n + j] + d, for_score[j]);
      }
    });
    for (Index q = 0; q < Q; ++q) store(grad_query[q] + d, 2 * column[2 * q + 1]);
  }
}

template <class T>
void backward(const Tile& tile) {
  const Index Q = tile.size['Q'], N = tile.size['N'], D = tile.size['D'];
  const Matrix<T> prototypes(tile.operand[PROTOTYPES], N, D, tile.repeat[PROTOTYPES]),
      scores(tile.operand[SCORES], N, D, tile.repeat[SCORES]);
  const Matrix<T> query(tile.operand[QUERY], Q, D), grad(tile.operand[GRAD_OUT], Q, N);
  const Matrix<T> grad_query(Q, D), grad_prototypes(N, D), grad_scores(N, D);
  const View& grad_out = tile.operand[GRAD_OUT];
  const RowsAhead ahead = {grad_out.data, tile.next[GRAD_OUT], grad_out.stride[0], N * size_of(grad_out.dtype), Q};
  (tile.operand[SCORES] ? gradients<T, true> : gradients<T, false>)(query, prototypes, scores, grad, grad_query,
                                                                    grad_prototypes, grad_scores, ahead);
  grad_query.write(tile.operand[GRAD_QUERY]);
  grad_prototypes.write(tile.operand[GRAD_PROTOTYPES]);
  grad_scores.write(tile.operand[GRAD_SCORES]);
}

constexpr Kernel FORWARD = {"weighted_sqdist.forward", "QD ND ND -> QN", forward_tiling, forward<float>,
                            forward<double>};
constexpr Kernel BACKWARD = {"weighted_sqdist.backward", "QD ND ND QN -> QD ND ND", backward_tiling, backward<float>,
                             backward<double>};

}  // namespace fastproto::ISA::weighted_sqdist
