// Squared distances with a class in each lane, so that no sum runs across a vector. That pays for many pairs.
//
// The bits are those of weighted_sqdist's `distances`, which has a feature in each lane. What is a lane there is a
// *chain* here: the features that are a whole number of vectors apart. The chains are added in the order of `sum`.
#pragma once

#include "blocks/matrix.h"

namespace fastproto::ISA {

// Prototypes and their feature scores in panels of two vectors' width. A panel has its features chain by chain.
template <class T, bool WEIGHTED>
class DistancePanels {
 public:
  DistancePanels(Index N, Index D)
      : N(N), D(D), chain_stride(ceil_div(D, LANES<T>) * STEP),
        data(scratch_array<T>(ceil_div(N, WIDTH) * LANES<T> * chain_stride)) {}

  void read(const Matrix<T>& prototypes, const Matrix<T>& scores) const {
    for (Index n = 0; n < N; n += WIDTH) {
      for (Index d = 0; d < D; d += LANES<T>) {
        for (int which = 0; which <= WEIGHTED; ++which) {
          const Matrix<T> to(panel(n) + d / LANES<T> * STEP + which * WIDTH, LANES<T>, min(WIDTH, N - n), chain_stride);
          to.read((which ? scores : prototypes).view().from(n).transposed().from(d));
        }
      }
    }
  }

  // Writes whole vectors to the rows of `out`.
  void distances(const Matrix<T>& query, const Matrix<T>& out) const {
    constexpr Index LONGEST_SHORT_CHAIN = 6;
    if (WEIGHTED && D > LONGEST_SHORT_CHAIN * LANES<T>) tiles<WEIGHTED>(query, out);
    else tiles<false>(query, out);
  }

 private:
  static constexpr Index WIDTH = 2 * LANES<T>, STEP = (1 + WEIGHTED) * WIDTH;
  const Index N, D, chain_stride;
  T* const data;

  INLINE T* panel(Index n) const { return data + n / WIDTH * LANES<T> * chain_stride; }

  // Long chains are faster if they square by FMA, and short ones if they multiply. The bits are the same.
  template <bool BY_FMA>
  void tiles(const Matrix<T>& query, const Matrix<T>& out) const {
    in_groups<2>(ceil_div(N, LANES<T>), [&](auto vectors, Index vector) INLINE_LAMBDA {
      const Index n = vector * LANES<T>;
      in_groups<REGISTERS / 4>(query.rows, [&](auto queries, Index q) INLINE_LAMBDA {
        tile<BY_FMA, queries, vectors>(query[q], query.stride, panel(n), out[q] + n, out.stride);
      });
    });
  }

  // R queries by V vectors of classes. Not inlined, so that the registers are its own.
  template <bool BY_FMA, int R, int V>
  __attribute__((noinline)) void tile(const T* query, Index query_stride, const T* classes, T* out,
                                      Index out_stride) const {
    Vec<T> total[R][V];
    UNROLL for (int i = 0; i < R; ++i) __builtin_prefetch(out + i * out_stride + V * LANES<T> - 1);
    sum_chains<BY_FMA, LANES<T>>(total, query, query_stride, classes);
    UNROLL for (int i = 0; i < R; ++i) {
      UNROLL for (int j = 0; j < V; ++j) store(out + i * out_stride + j * LANES<T>, total[i][j]);
    }
  }

  // The sum of CHAINS evenly spaced chains, from the one at `query` and `classes`.
  template <bool BY_FMA, int CHAINS, int R, int V>
  INLINE void sum_chains(Vec<T> (&total)[R][V], const T* query, Index stride, const T* classes) const {
    if constexpr (CHAINS > 1) {
      constexpr Index APART = LANES<T> / CHAINS;
      Vec<T> first[R][V];
      sum_chains<BY_FMA, CHAINS / 2>(first, query, stride, classes);
      sum_chains<BY_FMA, CHAINS / 2>(total, query + APART, stride, classes + APART * chain_stride);
      UNROLL for (int i = 0; i < R; ++i) { UNROLL for (int j = 0; j < V; ++j) total[i][j] += first[i][j]; }
    } else {
      const Vec<T> zero = pinned(Vec<T>{});
      UNROLL for (int i = 0; i < R; ++i) { UNROLL for (int j = 0; j < V; ++j) total[i][j] = zero; }
      const T* const end = query + round_up(D, LANES<T>);
      do {
        Vec<T> prototype[V], score[V];
        UNROLL for (int j = 0; j < V; ++j) {
          prototype[j] = pinned(load(classes + j * LANES<T>));
          if (WEIGHTED) score[j] = pinned(load(classes + WIDTH + j * LANES<T>));
        }
        UNROLL for (int i = 0; i < R; ++i) {
          const Vec<T> feature = pinned(splat(query[i * stride]));
          UNROLL for (int j = 0; j < V; ++j) {
            const Vec<T> difference = feature - prototype[j];
            const Vec<T> square = BY_FMA ? fma(difference, difference, zero) : difference * difference;
            if (WEIGHTED) total[i][j] = fma(square, score[j], total[i][j]);
            else total[i][j] = fma(difference, difference, total[i][j]);
          }
        }
        classes += STEP;
      } while ((query += LANES<T>) != end);
    }
  }
};

}  // namespace fastproto::ISA
