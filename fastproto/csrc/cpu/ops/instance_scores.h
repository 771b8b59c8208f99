// Σ_d tanh(q_d s_nkd). Bound by the arithmetic of tanh; a tile's N × K shots are one list of rows.
#pragma once

#include "blocks/shots.h"
#include "simd/vec_math.h"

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
  write_shots(tile.operand[4], grad_shots, K);
}

constexpr Kernel FORWARD = {"instance_scores.forward", "QD NKD -> QNK", forward_tiling, forward<float>, forward<double>};
constexpr Kernel BACKWARD = {"instance_scores.backward", "QD NKD QNK -> QD NKD", backward_tiling, backward<float>,
                             backward<double>};

}  // namespace fastproto::ISA::instance_scores
