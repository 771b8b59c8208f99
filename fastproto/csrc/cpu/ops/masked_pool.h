// Maximum and mean over the kept tokens, alone or together: an absent output is not computed.
//
// Bound by memory; masked tokens are never read.
#pragma once

#include "blocks/tokens.h"

namespace fastproto::ISA::masked_pool {

enum Input { X, MASK, INPUTS };
enum Forward { OUT_MAX = INPUTS, OUT_MEAN };
enum Backward { GRAD_MAX = INPUTS, GRAD_MEAN, GRAD_X };

inline Tiling tiling(const Sizes&) { return {POOLING_CYCLES, {POOLED_FEATURES}}; }

// Raises `top` to the maximum of the `count` tokens listed in `kept`, and sets `total` to their sum.
template <class T, bool MAX, bool SUM>
void reduce(const Tokens<T>& tokens, const Index* kept, Index count, T* top, T* total) {
  Vec<T> last_top = MAX ? load(top + tokens.last) : Vec<T>{}, last_total = {};
  if (SUM) fill(total, tokens.D, T(0));
  for (Index i = 0; i < count; ++i) {
    const Vec<T> last = tokens.visit(kept, i, count, [=](Index d, Vec<T> v) INLINE_LAMBDA {
      if (MAX) store(top + d, larger_or_nan(v, load(top + d)));
      if (SUM) store(total + d, v + load(total + d));
    });
    last_top = larger_or_nan(last, last_top);
    last_total += last;
  }
  if (MAX) store(top + tokens.last, last_top);
  if (SUM) store(total + tokens.last, last_total);
}

// Pools lists of the rows of a tile's first operand. A sum is divided by `divisor`.
template <class T>
struct Pool {
  const Tokens<T> tokens;
  const Index D = tokens.D;
  const Matrix<T> buffer{5, D};
  T *const top = buffer[0], *const total = buffer[1], *const zeros = buffer[2];

  explicit Pool(const Tile& tile) : tokens(tile) { fill(zeros, D, T(0)); }

  INLINE void write_zeros(const View& row) const {
    if (!row.add) store_row(row, zeros, D);
  }

  INLINE void divide_total(Index divisor) const {
    for (Index d = 0; d < D; d += LANES<T>) store(total + d, load(total + d) / T(divisor));
  }

  void forward(const Kept& kept, Index divisor, const View& out_max, const View& out_sum) const {
    fill(top, D, kept.count ? -INF<T> : T(0));
    if (out_sum) {
      tokens.sum_in_runs(kept.count, total, [&](Index first, Index count) {
        (out_max ? reduce<T, true, true> : reduce<T, false, true>)(tokens, kept.at + first, count, top, total);
      });
      divide_total(divisor);
    } else {
      reduce<T, true, false>(tokens, kept.at, kept.count, top, nullptr);
    }
    store_row(out_max, top, D);
    store_row(out_sum, total, D);
  }

  // Writes the gradients of the listed rows alone.
  void backward(const Kept& kept, Index divisor, const View& grad_max, const View& grad_sum, const View& grad_x) const {
    // `owed` is the maximum's gradient until the first token that reaches the maximum takes it.
    T *const share = total, *const owed = buffer[3], *const row = buffer[4];
    grad_sum ? load_row(share, grad_sum, D) : fill(share, D, T(0));
    divide_total(divisor);
    if (!grad_max) {
      for (Index i = 0; i < kept.count; ++i) store_row(grad_x[kept[i]], share, D);
      return;
    }
    load_row(owed, grad_max, D);
    fill(top, D, -INF<T>);
    reduce<T, true, false>(tokens, kept.at, kept.count, top, nullptr);
    for (Index i = 0; i < kept.count; ++i) {
      load_row(row, tokens.x[kept[i]], D);
      for (Index d = 0, end = D; d < end; d += LANES<T>) {
        const Vec<T> v = load(row + d), due = load(owed + d);
        const auto wins = (v == load(top + d)) | (v != v);
        store(row + d, load(share + d) + (wins ? due : Vec<T>{}));
        store(owed + d, wins ? Vec<T>{} : due);
      }
      store_row(grad_x[kept[i]], row, D);
    }
  }
};

template <class T>
void forward(const Tile& tile) {
  const Kept kept(tile.operand[MASK], tile.size['T']);
  Pool<T>(tile).forward(kept, max(kept.count, 1), tile.operand[OUT_MAX], tile.operand[OUT_MEAN]);
}

template <class T>
void backward(const Tile& tile) {
  const View &mask = tile.operand[MASK], &grad_x = tile.operand[GRAD_X];
  const Kept kept(mask, tile.size['T']);
  const Pool<T> pool(tile);
  pool.backward(kept, max(kept.count, 1), tile.operand[GRAD_MAX], tile.operand[GRAD_MEAN], grad_x);
  for (Index t = 0; t < tile.size['T']; ++t) {
    if (!is_kept(mask, t)) pool.write_zeros(grad_x[t]);
  }
}

constexpr Kernel FORWARD = {"masked_pool.forward", "TD T -> D D", tiling, forward<float>, forward<double>};
constexpr Kernel BACKWARD = {"masked_pool.backward", "TD T D D -> TD", tiling, backward<float>, backward<double>};

}  // namespace fastproto::ISA::masked_pool
