// Σ_d tanh(q_d s_nkd). Bound by the arithmetic of tanh; a tile's N × K shots are one list of rows.
#pragma once

#include "blocks/shots.h"
#include "simd/vec_math.h"

namespace fastproto::ISA::instance_scores {

enum Input { QUERY, SUPPORT, INPUTS };
enum Forward { OUT = INPUTS };
enum Backward { GRAD_OUT = INPUTS, GRAD_QUERY, GRAD_SUPPORT };

constexpr double CYCLES = 1;               // of one tanh, or of its slope
constexpr Index QUERIES = 64, SHOTS = 64;  // rows of each side in a tile
constexpr int ABREAST = REGISTERS / 8;     // shots in flight; each takes five registers

inline Tiling forward_tiling(const Sizes& size) {
  constexpr Index FEATURES = 512;  // 256 KB for both sides
  return {CYCLES,
          {{'Q', QUERIES, grains::ANY},
           {'N', max(SHOTS / size['K'], 1), grains::ANY},
           {'K', SHOTS, grains::GROUP},
           {'D', FEATURES, FEATURES}}};
}

inline Tiling backward_tiling(const Sizes& size) {
  constexpr Index FEATURES = 256;  // 256 KB for both sides and their gradients
  return {CYCLES,
          {{'N', max(SHOTS / size['K'], 1), grains::ANY},
           {'K', SHOTS, grains::GROUP},
           {'Q', QUERIES, grains::ANY},
           {'D', FEATURES, grains::VECTOR}}};
}

template <class T>
void forward(const Tile& tile) {
  const Index Q = tile.size['Q'], N = tile.size['N'], K = tile.size['K'], D = tile.size['D'];
  const Matrix<T> query(tile.operand[QUERY], Q, D, tile.repeat[QUERY]),
      shots = read_shots<T>(tile.operand[SUPPORT], N, K, D);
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
  write_scores(tile.operand[OUT], scores, N, K);
}

template <class T>
void backward(const Tile& tile) {
  const Index Q = tile.size['Q'], N = tile.size['N'], K = tile.size['K'], D = tile.size['D'];
  const Matrix<T> query(tile.operand[QUERY], Q, D), shots = read_shots<T>(tile.operand[SUPPORT], N, K, D);
  const Matrix<T> grad = read_scores<T>(tile.operand[GRAD_OUT], Q, N, K);
  const auto grad_query = Matrix<T>::zeros(Q, D), grad_shots = Matrix<T>::zeros(N * K, D);
  const Index stride = shots.stride;
  in_groups<ABREAST>(N * K, [&](auto group, Index m) INLINE_LAMBDA {
    constexpr int R = group;
    for (Index q = 0; q < Q; ++q) {
      const T *query_row = query[q], *shot_rows = shots[m];
      T *grad_query_row = grad_query[q], *grad_shot_rows = grad_shots[m];
      Vec<T> grad_pair[R], slope[R];
      UNROLL for (int j = 0; j < R; ++j) grad_pair[j] = splat(grad[q][m + j]);
      for (Index d = 0; d < D; d += LANES<T>) {
        const Vec<T> x = load(query_row + d);
        UNROLL for (int j = 0; j < R; ++j) slope[j] = x * load(shot_rows + j * stride + d);
        times_tanh_slope(slope, grad_pair);
        Vec<T> for_query = load(grad_query_row + d);
        UNROLL for (int j = 0; j < R; ++j) {
          for_query = fma(slope[j], load(shot_rows + j * stride + d), for_query);
          store(grad_shot_rows + j * stride + d, fma(slope[j], x, load(grad_shot_rows + j * stride + d)));
        }
        store(grad_query_row + d, for_query);
      }
    }
  });
  grad_query.write(tile.operand[GRAD_QUERY]);
  write_shots(tile.operand[GRAD_SUPPORT], grad_shots, K);
}

constexpr Kernel FORWARD = {"instance_scores.forward", "QD NKD -> QNK", forward_tiling, forward<float>,
                            forward<double>};
constexpr Kernel BACKWARD = {"instance_scores.backward", "QD NKD QNK -> QD NKD", backward_tiling, backward<float>,
                             backward<double>};

}  // namespace fastproto::ISA::instance_scores
