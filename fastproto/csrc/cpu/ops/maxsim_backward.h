// The gradients of maxsim. Only the winning pairs count: one kernel gathers each query token's winners, and another
// adds each query token to its winners. A tile has some tokens of each side, and passes over the winners that lie
// outside it.
#pragma once

#include "blocks/token_rows.h"

namespace fastproto::ISA::maxsim {

// POSITIONS holds the numbers from 0 to B.
enum Backward { WINNERS = INPUTS, GRAD_OUT, POSITIONS, GRADIENT };

// The last two cuts are those of the side whose gradient is found, so that the other side's copy serves many tiles.
inline Tiling gradient_tiling(const Sizes& size, const char (&axes)[5]) {
  constexpr double CYCLES = 0.2;                        // for a winning pair, of which a class's B tokens share K
  constexpr Index NUMBERS = 1 << 17, MOST_ROWS = 1024;  // 512 KB for each copy of a side
  const Index rows = max(grains::VECTOR, min(MOST_ROWS, NUMBERS / size['D']));
  return {CYCLES / size['B'],
          {{axes[0], max(1, rows / size[axes[1]]), grains::ANY},
           {axes[1], rows, grains::PANEL},
           {axes[2], max(1, rows / size[axes[3]]), grains::ANY},
           {axes[3], rows, grains::PANEL}}};
}
inline Tiling query_tiling(const Sizes& size) { return gradient_tiling(size, "NBQA"); }
inline Tiling support_tiling(const Sizes& size) { return gradient_tiling(size, "QANB"); }

// One vector of total + weight · partner, or for a distance of total + weight · 2 (partner - own).
template <bool DISTANCE, class T>
INLINE Vec<T> pulled(Vec<T> total, T weight, const T* partner, const T* own) {
  return fma(splat(weight), DISTANCE ? 2 * (load(partner) - load(own)) : load(partner), total);
}

// A winner's row, and the gradient of its score.
template <class T>
struct Pull {
  const T* partner;
  T weight;
};

template <bool DISTANCE, class T>
INLINE void sum_pulls(T* total, const T* own, const Pull<T>* pulls, Index count, Index D) {
  in_groups<8>(ceil_div(D, LANES<T>), [&](auto size, Index first) INLINE_LAMBDA {
    constexpr int V = size;
    const Index d = first * LANES<T>;
    Vec<T> sums[V] = {};
    for (const Pull<T>* pull = pulls; pull < pulls + count; ++pull) {
      UNROLL for (int j = 0; j < V; ++j) {
        sums[j] = pulled<DISTANCE>(sums[j], pull->weight, pull->partner + d + j * LANES<T>, own + d + j * LANES<T>);
      }
    }
    UNROLL for (int j = 0; j < V; ++j) store(total + d + j * LANES<T>, sums[j]);
  });
}

template <class T>
void query_gradient(const Tile& tile) {
  const View &query = tile.operand[QUERY], &support = tile.operand[SUPPORT], &winners = tile.operand[WINNERS],
             &out = tile.operand[GRADIENT];
  const Index N = tile.size['N'], B = tile.size['B'], D = tile.size['D'], k = tile.size['K'];
  const Index first = integer_at(tile.operand[POSITIONS], 0);
  const Metric metric = class_scores::metric_of(tile);
  const Matrix<T> tokens(N * B, D), rows(3, D), grad(1, N);
  bool* const is_read = scratch_array<bool>(N * B);  // a token is copied when it first wins
  if (!tile.repeat[SUPPORT]) __builtin_memset(is_read, 0, N * B);
  Pull<T>* const pulls = scratch_array<Pull<T>>(N * min(k, B));
  T *const own = rows[0], *const total = rows[1], *const zeros = rows[2];
  fill(zeros, D, T(0));

  for (Index q = 0; q < tile.size['Q']; ++q) {
    load_row(grad[0], tile.operand[GRAD_OUT][q], N);
    for (Index a = 0; a < tile.size['A']; ++a) {
      Index count = 0;
      for (Index n = 0, classes = is_kept(tile.operand[QUERY_MASK][q], a) ? N : 0; n < classes; ++n) {
        const Winner* const listed = winners_at(winners, q, n, a);
        for (Index slot = 0; slot < k; ++slot) {
          const Index b = listed[slot] - first, row = n * B + b;
          if (uint64_t(b) >= uint64_t(B)) continue;
          if (!is_read[row]) class_scores::read_compared(tokens[row], support[n][b], D, metric);
          is_read[row] = true;
          pulls[count++] = {tokens[row], grad[0][n]};
        }
      }
      if (count == 0) {
        if (!out.add) store_row(out[q][a], zeros, D);
        continue;
      }
      const T length = metric == Metric::DOT ? 1 : class_scores::read_compared(own, query[q][a], D, metric);
      if (metric == Metric::SQDIST) sum_pulls<true>(total, own, pulls, count, D);
      else sum_pulls<false>(total, own, pulls, count, D);
      if (metric == Metric::COSINE) class_scores::undo_normalising(total, own, length, D);
      store_row(out[q][a], total, D);
    }
  }
}

template <bool DISTANCE, class T>
INLINE void add_pull(T* total, const T* own, const Pull<T>& pull, Index D) {
  in_groups<4>(ceil_div(D, LANES<T>), [&](auto size, Index first) INLINE_LAMBDA {
    constexpr int V = size;
    UNROLL for (int j = 0; j < V; ++j) {
      const Index d = (first + j) * LANES<T>;
      store(total + d, pulled<DISTANCE>(load(total + d), pull.weight, pull.partner + d, own + d));
    }
  });
}

template <class T>
void support_gradient(const Tile& tile) {
  const View &query = tile.operand[QUERY], &support = tile.operand[SUPPORT], &winners = tile.operand[WINNERS],
             &out = tile.operand[GRADIENT];
  const Index Q = tile.size['Q'], B = tile.size['B'], D = tile.size['D'], k = tile.size['K'];
  const Index first = integer_at(tile.operand[POSITIONS], 0);
  const Metric metric = class_scores::metric_of(tile);
  const bool repeat = tile.repeat[QUERY] && tile.repeat[QUERY_MASK];
  const TokenRows queries(tile.operand[QUERY_MASK], Q, tile.size['A'], repeat);
  const Matrix<T> tokens(queries.count(), D);
  for (Index i = 0; !repeat && i < tokens.rows; ++i) {
    class_scores::read_compared(tokens[i], queries.of(query, i), D, metric);
  }
  const Matrix<T> own(B, D), totals(B, D), grad(1, Q);
  T* const lengths = scratch_array<T>(B);
  bool* const has_won = scratch_array<bool>(B);

  for (Index n = 0; n < tile.size['N']; ++n) {
    load_row(grad[0], tile.operand[GRAD_OUT].transposed()[n], Q);
    totals.clear();
    for (Index b = 0; b < B; ++b) {
      has_won[b] = false;
      if (metric == Metric::DOT || !is_kept(tile.operand[SUPPORT_MASK][n], b)) continue;
      lengths[b] = class_scores::read_compared(own[b], support[n][b], D, metric);
    }
    for (Index q = 0; q < Q; ++q) {
      const Winner* const listed = winners_at(winners, q, n, 0);
      for (Index row = queries.starts[q], stop = queries.starts[q + 1]; row < stop; ++row) {
        const Pull<T> pull = {tokens[row], grad[0][q]};
        for (Index slot = 0; slot < k; ++slot) {
          const Index b = listed[queries.positions[row] * k + slot] - first;
          if (uint64_t(b) >= uint64_t(B)) continue;
          has_won[b] = true;
          if (metric == Metric::SQDIST) add_pull<true>(totals[b], own[b], pull, D);
          else add_pull<false>(totals[b], own[b], pull, D);
        }
      }
    }
    for (Index b = 0; b < B; ++b) {
      if (has_won[b] && metric == Metric::COSINE) class_scores::undo_normalising(totals[b], own[b], lengths[b], D);
      if (has_won[b] || !out.add) store_row(out[n][b], totals[b], D);
    }
  }
}

constexpr Kernel QUERY_GRADIENT = {"maxsim.query_gradient", "QAD NBD M QA NB K QNA QN B -> QAD", query_tiling,
                                   query_gradient<float>, query_gradient<double>};
constexpr Kernel SUPPORT_GRADIENT = {"maxsim.support_gradient", "QAD NBD M QA NB K QNA QN B -> NBD", support_tiling,
                                     support_gradient<float>, support_gradient<double>};

}  // namespace fastproto::ISA::maxsim
