// A tile's N × K shots as one list of rows, and its Q × N × K scores as a matrix.
#pragma once

#include "blocks/matrix.h"

namespace fastproto::ISA {

template <class T>
Matrix<T> read_shots(const View& support, Index N, Index K, Index D) {
  const Matrix<T> shots(N * K, D);
  for (Index n = 0; n < N; ++n) shots.slice(n * K, K).read(support[n]);
  return shots;
}

template <class T>
void write_shots(const View& out, const Matrix<T>& shots, Index K) {
  for (Index n = 0; n * K < shots.rows; ++n) shots.slice(n * K, K).write(out[n]);
}

// Whether the N × K block of each query is one evenly spaced row.
INLINE bool is_flat(const View& scores, Index K) { return scores.stride[1] == K * scores.stride[2]; }

template <class T>
void write_scores(const View& out, const Matrix<T>& scores, Index N, Index K) {
  for (Index q = 0; q < scores.rows; ++q) {
    if (is_flat(out, K)) {
      store_row(out[q][0], scores[q], N * K);
    } else {
      for (Index n = 0; n < N; ++n) store_row(out[q][n], scores[q] + n * K, K);
    }
  }
}

template <class T>
Matrix<T> read_scores(const View& view, Index Q, Index N, Index K) {
  const Matrix<T> scores(Q, N * K);
  for (Index q = 0; q < Q; ++q) {
    if (is_flat(view, K)) {
      convert_row(scores[q], view[q][0], N * K);
    } else {
      for (Index n = 0; n < N; ++n) convert_row(scores[q] + n * K, view[q][n], K);
    }
  }
  return scores;
}

}  // namespace fastproto::ISA
