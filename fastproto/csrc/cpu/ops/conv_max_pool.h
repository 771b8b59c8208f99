// The maximum over each segment's kept tokens of ReLU(conv1d(x)), and the token that reached it, or -1 where ReLU cut
// it off. Without a mask of segments there is one, of all tokens.
//
// Forward is bound by the product, which covers a sentence from its first kept token to its last. Backward reads one
// window a filter.
#pragma once

#include "blocks/windows.h"

namespace fastproto::ISA::conv_max_pool {

enum Input { X, WEIGHT, BIAS, MASK, SEGMENTS, INPUTS };
enum Forward { OUT = INPUTS, OUT_WINNERS };
enum Backward { GRAD_OUT = INPUTS, WINNERS, GRAD_X, GRAD_WEIGHT, GRAD_BIAS };

constexpr Index BLOCK = 48;      // tokens whose states are held at once
constexpr Index STRETCH = 1024;  // and whose gradients are

inline Tiling tiling(const Sizes& size, double cycles, Index grain, bool fine) {
  constexpr Index WEIGHTS = 1 << 16, MOST_FILTERS = 256;  // about 256 KB
  constexpr Index SENTENCES = 256;                        // that share one copy of the weights
  const Index filters = min(MOST_FILTERS, round_up(ceil_div(WEIGHTS, size['E'] * size['W']), grains::PANEL));
  return {cycles, {{'D', filters, grain}}, SENTENCES, fine};
}

inline Tiling forward_tiling(const Sizes& size) {
  constexpr double CYCLES = 0.05;  // of a product, which all P segments share
  return tiling(size, CYCLES / size['P'], grains::PANEL, FINE);
}

// Threads do not share out the filters, since each would need a copy of the gradient of x.
inline Tiling backward_tiling(const Sizes& size) {
  constexpr double CYCLES = 0.5;  // at the one token in T that won
  return tiling(size, CYCLES / size['T'], size['D'], COARSE);
}

// Raises one segment's maxima by the rows of `states` that `members` lists. The first row is that of token `first`.
template <class T, class Position>
INLINE void raise_maxima(T* top, Position* winner, const Matrix<T>& states, Index first, const Kept& members) {
  for (Index d = 0; members.count && d < states.columns; d += LANES<T>) {
    Vec<T> high = load(top + d);
    Vec<Position> at = load(winner + d);
    for (Index j = 0; j < members.count; ++j) {
      const Vec<T> v = load(states[members[j] - first] + d);
      at = ~(v <= high) & (high == high) ? splat(Position(members[j])) : at;
      high = larger_or_nan(v, high);
    }
    store(top + d, high);
    store(winner + d, at);
  }
}

// Leaves out the tokens that are in no segment.
inline void keep_pooled(Kept& kept, const View& segments, Index P) {
  Index found = 0;
  for (Index i = 0; i < kept.count; ++i) {
    bool is_pooled = false;
    for (Index p = 0; p < P; ++p) is_pooled |= is_kept(segments[p], kept[i]);
    kept.at[found] = kept[i];
    found += is_pooled;
  }
  kept.count = found;
}

template <class T>
void forward(const Tile& tile) {
  using Position = Lane<Bits<Vec<T>>>;
  const Index D = tile.size['D'], P = tile.size['P'];
  const Panels<T> filters = filter_columns<T>(tile.operand[WEIGHT], tile.size, tile.repeat[WEIGHT]);
  const T* bias = read_row<T>(tile.operand[BIAS], D);
  Windows<T> windows(tile.size, tile.size['E'], BLOCK);
  const Matrix<T> states(BLOCK, D), top(P, D);
  const Matrix<Position> winner(P, D);
  Kept kept(windows.length), members(BLOCK);

  for (Index b = 0; b < tile.count; ++b) {
    const View segments = tile.at(SEGMENTS, b);
    kept.read(tile.at(MASK, b), windows.length);
    if (segments) keep_pooled(kept, segments, P);
    for (Index p = 0; p < P; ++p) {
      fill(top[p], D, -INF<T>);
      fill(winner[p], D, Position(-1));
    }
    for (Index i = 0, end = 0; i < kept.count; i = end) {
      while (end < kept.count && kept[end] < kept[i] + BLOCK) ++end;
      windows.read(tile.at(X, b), tile.at(MASK, b), kept[i], kept[end - 1] + 1);
      product(states, windows.rows(), filters);
      for (Index p = 0; p < P; ++p) {
        members.count = 0;
        for (Index j = i; j < end; ++j) {
          members.at[members.count] = kept[j];
          members.count += is_kept(segments[p], kept[j]);
        }
        raise_maxima(top[p], winner[p], states, kept[i], members);
      }
    }
    for (Index p = 0; p < P; ++p) {
      for (Index d = 0; d < D; d += LANES<T>) {
        const Vec<T> v = load(winner[p] + d) < 0 ? Vec<T>{} : load(top[p] + d) + load(bias + d);
        store(top[p] + d, relu(v));
        store(winner[p] + d, load(winner[p] + d) | (v <= 0));
      }
      store_row(tile.at(OUT, b)[p], top[p], D);
      const View winners = tile.at(OUT_WINNERS, b)[p];
      for (Index d = 0; d < D; ++d) store_position(winners, d, winner[p][d]);
    }
  }
}

// A multiple of a row.
template <class T>
struct Term {
  const T* row;
  T factor;
};

// Adds terms to a row of n numbers. The sums stay in registers while the terms go by.
template <class T>
INLINE void add_terms(T* to, const Term<T>* terms, Index count, Index n) {
  in_groups<12>(n / LANES<T>, [&](auto vectors, Index first) INLINE_LAMBDA {
    constexpr int V = vectors;
    Vec<T> total[V];
    UNROLL for (int j = 0; j < V; ++j) total[j] = load(to + (first + j) * LANES<T>);
    for (Index i = 0; i < count; ++i) {
      const T* const from = terms[i].row + first * LANES<T>;
      const Vec<T> factor = splat(terms[i].factor);
      UNROLL for (int j = 0; j < V; ++j) total[j] = fma(factor, load(from + j * LANES<T>), total[j]);
    }
    UNROLL for (int j = 0; j < V; ++j) store(to + (first + j) * LANES<T>, total[j]);
  });
}

// One sentence's winning tokens and their gradients, for each segment and filter.
template <class T>
struct Winners {
  const Index P, D;
  const Matrix<T> grad{P, D};
  Index* const token = scratch_array<Index>(P * D);
  Term<T>* const terms = scratch_array<Term<T>>(P * D);
  Index* const bounds;

  Winners(const Sizes& size, Index most_windows)
      : P(size['P']), D(size['D']), bounds(scratch_array<Index>(most_windows + 2)) {}

  void read(const View& gradients, const View& winners) const {
    grad.read(gradients);
    for (Index p = 0; p < P; ++p) {
      for (Index d = 0; d < D; ++d) token[p * D + d] = integer_at(winners[p], d);
    }
  }

  // Each filter gets its winners' windows, where `windows` holds them.
  void add_to_filters(const Matrix<T>& grad_filters, T* grad_bias, const Windows<T>& windows, bool for_weight) const {
    for (Index d = 0; d < D; ++d) {
      Index count = 0;
      for (Index p = 0; p < P; ++p) {
        const Index t = token[p * D + d];
        const bool is_held = (t >= windows.first) & (t < windows.end);
        terms[count] = {windows[is_held ? t : windows.first], grad[p][d]};
        count += is_held;
      }
      for (Index i = 0; i < count; ++i) grad_bias[d] += terms[i].factor;
      if (for_weight && count) add_terms(grad_filters[d], terms, count, grad_filters.columns);
    }
  }

  // Each window gets the filters that it won. A counting sort brings those together, and puts all others first.
  void add_to_windows(const Windows<T>& grad_windows, const Matrix<T>& filters) const {
    const Index first = grad_windows.first, count = grad_windows.end - first;
    const auto group_of = [=](Index t)
                              INLINE_LAMBDA { return uint64_t(t - first) < uint64_t(count) ? t - first + 1 : 0; };
    for (Index group = 0; group <= count + 1; ++group) bounds[group] = 0;
    for (Index i = 0; i < P * D; ++i) ++bounds[group_of(token[i]) + 1];
    for (Index group = 1; group <= count; ++group) bounds[group] += bounds[group - 1];
    for (Index p = 0; p < P; ++p) {
      for (Index d = 0; d < D; ++d) terms[bounds[group_of(token[p * D + d])]++] = {filters[d], grad[p][d]};
    }
    for (Index i = 0; i < count; ++i) {
      const Index won = bounds[i + 1] - bounds[i];
      if (won) add_terms(grad_windows[first + i], terms + bounds[i], won, filters.columns);
    }
  }
};

template <class T>
void backward(const Tile& tile) {
  const Index D = tile.size['D'], pitch = round_up(tile.size['E'], LANES<T>);
  const bool for_x = bool(tile.operand[GRAD_X]), for_weight = bool(tile.operand[GRAD_WEIGHT]);
  const Matrix<T> filters = filter_rows<T>(tile.operand[WEIGHT], tile.size, pitch, tile.repeat[WEIGHT]);
  const auto grad_filters = Matrix<T>::zeros(D, filters.columns);
  const Index length = tile.size['T'], reach = tile.size['W'] / 2, most_windows = min(length, STRETCH + 2 * reach);
  Windows<T> windows(tile.size, pitch, min(length, STRETCH)), grad_windows(tile.size, pitch, most_windows);
  const Winners<T> winners(tile.size, most_windows);
  T* const grad_bias = Matrix<T>::zeros(1, D)[0];

  for (Index b = 0; b < tile.count; ++b) {
    const View mask = tile.at(MASK, b);
    winners.read(tile.at(GRAD_OUT, b), tile.at(WINNERS, b));
    for (Index first = 0; first < length; first += STRETCH) {
      const Index end = min(first + STRETCH, length);
      windows.read(tile.at(X, b), mask, first, end);
      winners.add_to_filters(grad_filters, grad_bias, windows, for_weight);
      if (!for_x) continue;
      grad_windows.clear(max(first - reach, 0), min(end + reach, length));
      winners.add_to_windows(grad_windows, filters);
      grad_windows.write(tile.at(GRAD_X, b), mask, first, end);
    }
  }
  write_filter_rows(tile.operand[GRAD_WEIGHT], grad_filters, tile.size, pitch);
  store_row(tile.operand[GRAD_BIAS], grad_bias, D);
}

constexpr Kernel FORWARD = {"conv_max_pool.forward", "TE *DEW *D T PT -> PD PD", forward_tiling, forward<float>,
                            forward<double>};
constexpr Kernel BACKWARD = {"conv_max_pool.backward", "TE *DEW *D T PT PD PD -> TE *DEW *D", backward_tiling,
                             backward<float>, backward<double>};

}  // namespace fastproto::ISA::conv_max_pool
