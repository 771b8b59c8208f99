// Σ_d tanh(q_d s_nkd). Bound by the arithmetic of tanh; a tile's N × K shots are one list of rows.
#pragma once

#include "matrix.h"
#include "vec_math.h"

namespace fastproto::ISA::instance_scores {

constexpr Index SHOTS = 64;               // rows of support in a tile
constexpr int ABREAST = REGISTERS / 8;  // shots in flight; each takes five registers

inline Tiling forward_tiling(const Sizes& size) {
  return {1, {{'Q', 64, 1}, {'N', max(SHOTS / size['K'], 1), 1}, {'K', SHOTS, 4}, {'D', 512, 512}}};
}

inline Tiling backward_tiling(const Sizes& size) {
  return {1, {{'N', max(SHOTS / size['K'], 1), 1}, {'K', SHOTS, 4}, {'Q', 64, 1}, {'D', 256, 16}}};
}

template <class T>
Matrix<T> read_shots(const View& support, Index N, Index K, Index D) {
  const Matrix<T> shots(N * K, D);
  for (Index n = 0; n < N; ++n) shots.slice(n * K, K).read(support[n]);
  return shots;
}

// Whether the N × K block of each query is one evenly spaced row.
INLINE bool is_flat(const View& scores, Index K) { return scores.stride[1] == K * scores.stride[2]; }

template <class T>
void write_scores(const View& out, const Matrix<T>& scores, Index N, Index K) {
  for (Index q = 0; q < scores.rows; ++q) {
    if (is_flat(out, K)) store_row(out[q][0], scores[q], N * K);
    else for (Index n = 0; n < N; ++n) store_row(out[q][n], scores[q] + n * K, K);
  }
}

template <class T>
Matrix<T> read_scores(const View& view, Index Q, Index N, Index K) {
  const Matrix<T> scores(Q, N * K);
  for (Index q = 0; q < Q; ++q) {
    if (is_flat(view, K)) convert_row(scores[q], view[q][0], N * K);
    else for (Index n = 0; n < N; ++n) convert_row(scores[q] + n * K, view[q][n], K);
  }
  return scores;
}

template <class T>
void forward(const Tile& tile) {
  const Index Q = tile.size['Q'], N = tile.size['N'], K = tile.size['K'], D = tile.size['D'];
  const Matrix<T> query(tile.operand[0], Q, D, tile.repeat[0]), shots = read_shots<T>(tile.operand[1], N, K, D);
  const Matrix<T> scores(Q, N * K);
  in_groups<ABREAST>(N * K, [&](auto group, Index m) INLINE_LAMBDA {
    constexpr int R = group;
    for (Index q = 0; q < Q; ++q) {
      Vec<T> total[R] = {}, product[R];
      for (Index d = 0; d < D; d += LANES<T>) {
        UNROLL for (int j = 0; j < R; ++j) product[j] = load(query[q] + d) * load(shots[m + j] + d);
        add_tanh(total, product);
      }
      UNROLL for (int j = 0; j < R; ++j) total[j] *= TANH_SCALE<T>;
      store_sums(scores[q] + m, total);
    }
  });
  write_scores(tile.operand[2], scores, N, K);
}

template <class T>
void backward(const Tile& tile) {
  const Index Q = tile.size['Q'], N = tile.size['N'], K = tile.size['K'], D = tile.size['D'];
  const Matrix<T> query(tile.operand[0], Q, D), shots = read_shots<T>(tile.operand[1], N, K, D);
  const Matrix<T> grad = read_scores<T>(tile.operand[2], Q, N, K);
  const auto grad_query = Matrix<T>::zeros(Q, D), grad_shots = Matrix<T>::zeros(N * K, D);
  const Index stride = shots.stride;
  in_groups<ABREAST>(N * K, [&](auto group, Index m) INLINE_LAMBDA {
    constexpr int R = group;
    for (Index q = 0; q < Q; ++q) {
      const T *qs = query[q], *ss = shots[m];
      T *dqs = grad_query[q], *dss = grad_shots[m];
      Vec<T> g[R], slope[R];
      UNROLL for (int j = 0; j < R; ++j) g[j] = splat(grad[q][m + j]);
      for (Index d = 0; d < D; d += LANES<T>) {
        const Vec<T> x = load(qs + d);
        UNROLL for (int j = 0; j < R; ++j) slope[j] = x * load(ss + j * stride + d);
        times_tanh_slope(slope, g);
        Vec<T> dq = load(dqs + d);
        UNROLL for (int j = 0; j < R; ++j) {
          dq = fma(slope[j], load(ss + j * stride + d), dq);
          store(dss + j * stride + d, fma(slope[j], x, load(dss + j * stride + d)));
        }
        store(dqs + d, dq);
      }
    }
  });
  grad_query.write(tile.operand[3]);
  for (Index n = 0; n < N; ++n) grad_shots.slice(n * K, K).write(tile.operand[4][n]);
}

constexpr Kernel FORWARD = {"instance_scores.forward", "QD NKD -> QNK", forward_tiling, forward<float>, forward<double>};
constexpr Kernel BACKWARD = {"instance_scores.backward", "QD NKD QNK -> QD NKD", backward_tiling, backward<float>,
                             backward<double>};

}  // namespace fastproto::ISA::instance_scores
