// The sum or mean of each class's rows, where the classes are so few that all their sums stay in the cache.
//
// Bound by memory. The rows are taken in their own order, with no sort, and threads share them out.
#pragma once

#include "blocks/tokens.h"

namespace fastproto::ISA::segment_sums {

// A tile has some of the rows and their labels. For a mean it also has all the labels, from which it counts the
// classes' rows. Backward reads the output's gradient in the place of the rows, and writes their gradient.
enum Operand { SOURCE, LABELS, ALL_LABELS, OUT };

inline Tiling tiling(const Sizes& size) {
  constexpr Index LEAST_ROWS = 256;  // that a thread takes
  const double cycles = POOLING_CYCLES / size['N'] / max(size['L'], 1);
  return {cycles, {{'S', size['S'], LEAST_ROWS}, POOLED_FEATURES}, ONE_ELEMENT, COARSE};
}

// A label that is too large counts as a dropped one; the caller has already refused it.
INLINE bool is_class(Index label, Index N) { return uint64_t(label) < uint64_t(N); }

INLINE Index* zeroed_counts(Index N) {
  return static_cast<Index*>(__builtin_memset(scratch_array<Index>(N), 0, N * sizeof(Index)));
}

// Divides each class's row by its number of rows, for a mean.
template <class T>
void divide_by_counts(const Tile& tile, const Matrix<T>& classes) {
  const View labels = tile.operand[ALL_LABELS];
  if (!labels) return;
  const Index N = classes.rows;
  Index* const counts = zeroed_counts(N);
  for (Index row = 0, end = tile.size['L']; row < end; ++row) {
    if (const Index n = integer_at(labels, row); is_class(n, N)) ++counts[n];
  }
  for (Index n = 0; n < N; ++n) {
    const Vec<T> count = splat(T(max(counts[n], 1)));
    for (Index d = 0; d < classes.columns; d += LANES<T>) store(classes[n] + d, load(classes[n] + d) / count);
  }
}

template <class T>
void forward(const Tile& tile) {
  const Index S = tile.size['S'], N = tile.size['N'], D = tile.size['D'];
  const View labels = tile.operand[LABELS];
  const Tokens<T> tokens(tile);
  Kept kept(S);
  for (Index row = 0; row < S; ++row) {
    kept.at[kept.count] = row;
    kept.count += is_class(integer_at(labels, row), N);
  }

  // A row's last vector overlaps the one before, so it is summed in a place of its own.
  const Index apart = round_up(tokens.last, LANES<T>), width = apart + LANES<T>;
  const auto totals = Matrix<T>::zeros(N, width);
  const Matrix<double> wide(N, width);  // of each class's finished runs
  Index* const counts = zeroed_counts(N);
  for (Index i = 0; i < kept.count; ++i) {
    const Index n = integer_at(labels, kept[i]);
    T* const total = totals[n];
    const Vec<T> last = tokens.visit(kept.at, i, kept.count,
                                     [=](Index d, Vec<T> v) INLINE_LAMBDA { store(total + d, load(total + d) + v); });
    store(total + apart, load(total + apart) + last);
    if (++counts[n] % RUN) continue;
    if (counts[n] == RUN) fill(wide[n], width, 0.0);
    for (Index d = 0; d < width; ++d) wide[n][d] += total[d];
    fill(total, width, T(0));
  }
  for (Index n = 0; n < N; ++n) {
    if (counts[n] >= RUN) {
      for (Index d = 0; d < width; ++d) totals[n][d] = T(wide[n][d] + totals[n][d]);
    }
    store(totals[n] + tokens.last, load(totals[n] + apart));
  }
  const Matrix<T> pooled(totals.data, N, D, totals.stride);
  divide_by_counts(tile, pooled);
  pooled.write(tile.operand[OUT]);
}

template <class T>
void backward(const Tile& tile) {
  const Index N = tile.size['N'], D = tile.size['D'];
  const View labels = tile.operand[LABELS], grad_x = tile.operand[OUT];
  const Matrix<T> shares(tile.operand[SOURCE], N, D);
  const T* zeros = Matrix<T>::zeros(1, D)[0];
  divide_by_counts(tile, shares);
  for (Index row = 0; row < tile.size['S']; ++row) {
    const Index n = integer_at(labels, row);
    store_row(grad_x[row], is_class(n, N) ? shares[n] : zeros, D);
  }
}

constexpr Kernel FORWARD = {"segment_sums.forward", "SD S L -> ND", tiling, forward<float>, forward<double>};
constexpr Kernel BACKWARD = {"segment_sums.backward", "ND S L -> SD", tiling, backward<float>, backward<double>};

}  // namespace fastproto::ISA::segment_sums
