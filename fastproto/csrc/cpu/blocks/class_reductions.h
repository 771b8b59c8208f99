// The running reductions of class_scores over one class's shots. Each lane of a vector belongs to one query.
//
// `add` takes the unscaled scores of some more shots, a row for each; `seen` shots of the class came before them.
#pragma once

#include "blocks/matrix.h"
#include "simd/vec_math.h"

namespace fastproto::ISA::class_scores {

// The k best scores, best first, and their places in the class. NaN is the best, and the first shot wins a tie.
template <class T>
struct Best {
  using Place = Lane<Bits<Vec<T>>>;
  const Index k, Q;
  const T factor;
  const bool needs_places;
  const Matrix<T> scores{k, Q};
  const Matrix<Place> places{k, Q};

  Best(Index k, Index Q, T factor, bool needs_places) : k(k), Q(Q), factor(factor), needs_places(needs_places) {}

  void add(const Matrix<T>& block, Index seen) const {
    if (k == 1) return needs_places ? add_to_maxima<true>(block, seen) : add_to_maxima<false>(block, seen);
    for (Index row = 0; row < block.rows; ++row, ++seen) {
      const T *const from = block[row], *const worst = scores[k - 1];
      if (seen < k) {
        for (Index q = 0; q < Q; q += LANES<T>) insert(q, factor * load(from + q), seen, true);
        continue;
      }
      for (Index q = 0, end = Q; q < end; q += LANES<T>) {
        const Vec<T> score = factor * load(from + q);
        if (any(~(score <= load(worst + q)))) insert(q, score, seen, false);
      }
    }
  }

  // A list of one stays in registers, for a few vectors of queries at a time.
  template <bool PLACES>
  void add_to_maxima(const Matrix<T>& block, Index seen) const {
    in_groups<REGISTERS / 8>(ceil_div(Q, LANES<T>), [&](auto size, Index first) INLINE_LAMBDA {
      constexpr int V = size;
      const Index q = first * LANES<T>;
      Vec<T> top[V];
      Vec<Place> place[V];
      UNROLL for (int j = 0; j < V; ++j) {
        top[j] = seen ? load(scores[0] + q + j * LANES<T>) : splat(-INF<T>);
        place[j] = PLACES && seen ? load(places[0] + q + j * LANES<T>) : Vec<Place>{};
      }
      for (Index row = 0; row < block.rows; ++row) {
        UNROLL for (int j = 0; j < V; ++j) {
          const Vec<T> score = factor * load(block[row] + q + j * LANES<T>);
          if constexpr (PLACES) {
            const Vec<T> held = top[j];
            top[j] = held == held ? (score <= held ? held : score) : held;
            place[j] = Bits<Vec<T>>(top[j]) == Bits<Vec<T>>(held) ? place[j] : splat(Place(seen + row));
          } else {
            top[j] = score == score ? larger(score, top[j]) : score;
          }
        }
      }
      UNROLL for (int j = 0; j < V; ++j) {
        store(scores[0] + q + j * LANES<T>, top[j]);
        if constexpr (PLACES) store(places[0] + q + j * LANES<T>, place[j]);
      }
    });
  }

  // From the end of the list upward, each entry that the new score beats moves down by one.
  INLINE void insert(Index q, Vec<T> score, Index place, bool has_room) const {
    const auto beats = [&](Vec<T> held) INLINE_LAMBDA { return ~(score <= held) & (held == held); };
    const Vec<Place> new_place = splat(Place(place));
    Index slot = has_room ? place : k - 1;
    const auto enters = has_room ? ~Bits<Vec<T>>{} : beats(load(scores[slot] + q));
    Vec<T> lower = enters ? score : load(scores[slot] + q);
    Vec<Place> lower_place = enters ? new_place : load(places[slot] + q);
    for (; slot > 0; --slot) {
      const Vec<T> upper = load(scores[slot - 1] + q);
      const Vec<Place> upper_place = load(places[slot - 1] + q);
      const auto rises = beats(upper);
      store(scores[slot] + q, rises ? upper : lower);
      store(places[slot] + q, rises ? upper_place : lower_place);
      lower = rises ? score : upper;
      lower_place = rises ? new_place : upper_place;
    }
    store(scores[0] + q, lower);
    store(places[0] + q, lower_place);
  }

  // `saved` is K × Q, and gets each winner's row, or -1. `rows` lists the class's rows.
  void finish(T* result, const View& saved, const Index* rows, Index count) const {
    const Index filled = min(k, count);
    fill(result, Q, count ? T(0) : -INF<T>);
    for (Index slot = 0; slot < filled; ++slot) add_row(result, scores[slot], Q);
    for (Index slot = 0; saved && slot < k; ++slot) {
      for (Index q = 0; q < Q; ++q) store_position(saved[slot], q, slot < filled ? rows[places[slot][q]] : -1);
    }
  }
};

// The largest score, and the sum of exp(score - largest).
template <class T>
struct LogSumExp {
  const Index Q;
  const T factor;
  T *const top = Matrix<T>(1, Q)[0], *const total = Matrix<T>(1, Q)[0];

  LogSumExp(Index, Index Q, T factor, bool) : Q(Q), factor(factor) {}

  void add(const Matrix<T>& block, Index seen) const {
    for (Index q = 0; q < Q; q += LANES<T>) {
      const Vec<T> old_top = seen ? load(top + q) : splat(-INF<T>);
      Vec<T> new_top = old_top, terms = {};
      for (Index row = 0; row < block.rows; ++row) new_top = larger_or_nan(factor * load(block[row] + q), new_top);
      const Vec<T> shift = new_top == -INF<T> ? Vec<T>{} : new_top;
      for (Index row = 0; row < block.rows; ++row) terms += exp_nonpositive(factor * load(block[row] + q) - shift);
      store(total + q, seen ? fma(load(total + q), exp_nonpositive(old_top - shift), terms) : terms);
      store(top + q, new_top);
    }
  }

  // `saved` is 2 × Q. Backward gets the two parts, since their sum would round away the digits of a shot's weight.
  void finish(T* result, const View& saved, const Index*, Index count) const {
    if (count == 0) {
      fill(top, Q, -INF<T>);
      fill(total, Q, T(1));
    }
    for (Index q = 0; q < Q; q += LANES<T>) {
      const Vec<T> largest = load(top + q);
      store(result + q, abs(largest) < INF<T> ? largest + log_positive(load(total + q)) : largest);
    }
    if (!saved) return;
    store_row(saved[0], top, Q);
    store_row(saved[1], total, Q);
  }
};

}  // namespace fastproto::ISA::class_scores
