// Σ_d z_nd (q_d - c_nd)², from the differences themselves.
//
// That is two multiplications an element, as many as the matrix-product form needs, and one subtraction more;
// in exchange nothing cancels.
#pragma once

#include "blocks/matrix.h"

namespace fastproto::ISA::weighted_sqdist {

constexpr Index FEATURES = 1024;

// A block of classes stays in L2 while a few queries at a time go through L1. D is always cut at the same places,
// so a distance has the same bits in any batch.
inline Tiling forward_tiling(const Sizes& size) {
  const Index shrink = ceil_div(min(size['D'], FEATURES), 256);
  return {0.2, {{'N', 128 / shrink / 4 * 4, 4}, {'Q', 16 / shrink / 4 * 4, 4}, {'D', FEATURES, FEATURES}}, 1, false};
}

inline Tiling backward_tiling(const Sizes&) { return {0.35, {{'N', 96, 6}, {'Q', 128, 4}, {'D', 256, 16}}}; }

template <class T, bool WEIGHTED>
void distances(const Matrix<T>& query, const Matrix<T>& prototypes, const Matrix<T>& scores, const Matrix<T>& out) {
  const Index D = query.columns, stride = query.stride;
  // Squaring by FMA keeps one latency in the multiply pipes, which is faster than mixing two.
  const Vec<T> zero = pinned(Vec<T>{});
  in_groups<REGISTERS / 8>(prototypes.rows, [&](auto classes, Index n) INLINE_LAMBDA {
    in_groups<4>(query.rows, [&](auto queries, Index q) INLINE_LAMBDA {
      constexpr int RN = classes, RQ = queries;
      const T *qs = query[q], *cs = prototypes[n], *zs = scores[n];
      Vec<T> total[RN][RQ] = {};
      for (Index d = 0; d < D; d += LANES<T>) {
        Vec<T> c[RN], z[RN];
        UNROLL for (int j = 0; j < RN; ++j) {
          c[j] = pinned(load(cs + j * stride + d));
          if (WEIGHTED) z[j] = pinned(load(zs + j * stride + d));
        }
        UNROLL for (int i = 0; i < RQ; ++i) {
          const Vec<T> x = pinned(load(qs + i * stride + d));
          UNROLL for (int j = 0; j < RN; ++j) {
            const Vec<T> difference = x - c[j];
            if (WEIGHTED) total[j][i] = fma(fma(difference, difference, zero), z[j], total[j][i]);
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

template <class T>
void forward(const Tile& tile) {
  const Index Q = tile.size['Q'], N = tile.size['N'], D = tile.size['D'];
  const Matrix<T> prototypes(tile.operand[1], N, D, tile.repeat[1]), scores(tile.operand[2], N, D, tile.repeat[2]);
  const Matrix<T> query(tile.operand[0], Q, D), out(Q, N);
  (tile.operand[2] ? distances<T, true> : distances<T, false>)(query, prototypes, scores, out);
  out.write(tile.operand[3]);
}

// One vector of features at a time: a few classes' gradients stay in registers while the queries go by.
template <class T, bool WEIGHTED>
void gradients(const Matrix<T>& query, const Matrix<T>& prototypes, const Matrix<T>& scores, const Matrix<T>& grad,
               const Matrix<T>& grad_query, const Matrix<T>& grad_prototypes, const Matrix<T>& grad_scores) {
  const Index Q = query.rows, N = prototypes.rows, D = query.columns;
  Vec<T>* column = scratch_array<Vec<T>>(2 * Q);  // each query's vector, then its gradient
  for (Index d = 0; d < D; d += LANES<T>) {
    for (Index q = 0; q < Q; ++q) column[2 * q] = load(query[q] + d), column[2 * q + 1] = Vec<T>{};
    in_groups<(WEIGHTED ? 3 : 6) * REGISTERS / 16>(N, [&](auto classes, Index n) INLINE_LAMBDA {
      constexpr int R = classes;
      Vec<T> c[R], z[R], pull[R] = {}, spread[R] = {};
      UNROLL for (int j = 0; j < R; ++j) c[j] = load(prototypes[n + j] + d), z[j] = WEIGHTED ? load(scores[n + j] + d) : c[j];
      const T* gs = grad[0] + n;
      const Index stride = grad.stride;
      _Pragma("GCC unroll 2") for (Vec<T>*at = column, *end = column + 2 * Q; at != end; at += 2, gs += stride) {
        const Vec<T> x = at[0];
        Vec<T> dq = at[1];
        UNROLL for (int j = 0; j < R; ++j) {
          const Vec<T> difference = x - c[j], g = splat(gs[j]);
          if (WEIGHTED) {
            const Vec<T> scaled = g * difference;
            dq = fma(scaled, z[j], dq), pull[j] += scaled, spread[j] = fma(scaled, difference, spread[j]);
          } else {
            dq = fma(g, difference, dq), pull[j] = fma(g, difference, pull[j]);
          }
        }
        at[1] = dq;
      }
      UNROLL for (int j = 0; j < R; ++j) {
        store(grad_prototypes[n + j] + d, -2 * (WEIGHTED ? z[j] * pull[j] : pull[j]));
        if (WEIGHTED) store(grad_scores[n + j] + d, spread[j]);
      }
    });
    for (Index q = 0; q < Q; ++q) store(grad_query[q] + d, 2 * column[2 * q + 1]);
  }
}

template <class T>
void backward(const Tile& tile) {
  const Index Q = tile.size['Q'], N = tile.size['N'], D = tile.size['D'];
  const Matrix<T> prototypes(tile.operand[1], N, D, tile.repeat[1]), scores(tile.operand[2], N, D, tile.repeat[2]);
  const Matrix<T> query(tile.operand[0], Q, D), grad(tile.operand[3], Q, N);
  const Matrix<T> grad_query(Q, D), grad_prototypes(N, D), grad_scores(N, D);
  (tile.operand[2] ? gradients<T, true> : gradients<T, false>)(query, prototypes, scores, grad, grad_query, grad_prototypes, grad_scores);
  grad_query.write(tile.operand[4]);
  grad_prototypes.write(tile.operand[5]);
  grad_scores.write(tile.operand[6]);
}

constexpr Kernel FORWARD = {"weighted_sqdist.forward", "QD ND ND -> QN", forward_tiling, forward<float>, forward<double>};
constexpr Kernel BACKWARD = {"weighted_sqdist.backward", "QD ND ND QN -> QD ND ND", backward_tiling, backward<float>,
                             backward<double>};

}  // namespace fastproto::ISA::weighted_sqdist
