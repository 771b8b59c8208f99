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
    in_groups<2>(ceil_div(N, LANES<T>), [&](auto vectors, Index vector) INLINE_LAMBDA {
      in_groups<REGISTERS / 4>(query.rows, [&](auto queries, Index q) INLINE_LAMBDA {
        tile<queries, vectors>(query[q], query.stride, panel(vector * LANES<T>), out[q] + vector * LANES<T>, out.stride);
      });
    });
  }

 private:
  static constexpr Index WIDTH = 2 * LANES<T>, STEP = (1 + WEIGHTED) * WIDTH;
  static constexpr int LEVELS = __builtin_ctz(LANES<T>);  // of the tree of sums
  const Index N, D, chain_stride;
  T* const data;

  INLINE T* panel(Index n) const { return data + n / WIDTH * LANES<T> * chain_stride; }

  // R queries by V vectors of classes. Not inlined, so that the registers are its own.
  template <int R, int V>
  __attribute__((noinline)) void tile(const T* query, Index query_stride, const T* classes, T* out,
                                      Index out_stride) const {
    static constexpr uint8_t BITS_REVERSED[] = {0, 8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15};
    const Vec<T> zero = pinned(Vec<T>{});
    const Index features = D, stride = chain_stride;
    Vec<T> waiting[LEVELS][R][V];  // sums of 1, 2, 4 and 8 chains
    for (int leaf = 0;; ++leaf) {
      const Index chain = BITS_REVERSED[leaf] >> (4 - LEVELS);
      const T* at = classes + chain * stride;
      Vec<T> total[R][V] = {};
      for (const T *x = query + chain, *end = query + features; x < end; x += LANES<T>, at += STEP) {
        Vec<T> prototype[V], score[V];
        UNROLL for (int j = 0; j < V; ++j) {
          prototype[j] = pinned(load(at + j * LANES<T>));
          if (WEIGHTED) score[j] = pinned(load(at + WIDTH + j * LANES<T>));
        }
        UNROLL for (int i = 0; i < R; ++i) {
          const Vec<T> feature = pinned(splat(x[i * query_stride]));
          UNROLL for (int j = 0; j < V; ++j) {
            const Vec<T> difference = feature - prototype[j];
            if (WEIGHTED) total[i][j] = fma(fma(difference, difference, zero), score[j], total[i][j]);
            else total[i][j] = fma(difference, difference, total[i][j]);
          }
        }
      }
      const auto for_each = [&](auto body) INLINE_LAMBDA {
        UNROLL for (int i = 0; i < R; ++i) { UNROLL for (int j = 0; j < V; ++j) body(i, j); }
      };
      int level = 0;
      _Pragma("GCC unroll 1") for (; leaf >> level & 1; ++level) {
        for_each([&](int i, int j) INLINE_LAMBDA { total[i][j] += waiting[level][i][j]; });
      }
      if (level == LEVELS) {
        return for_each([&](int i, int j) INLINE_LAMBDA { store(out + i * out_stride + j * LANES<T>, total[i][j]); });
      }
      for_each([&](int i, int j) INLINE_LAMBDA { waiting[level][i][j] = pinned(total[i][j]); });
    }
  }
};

}  // namespace fastproto::ISA
