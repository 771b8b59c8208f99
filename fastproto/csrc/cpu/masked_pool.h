// Maximum and mean over the kept tokens, alone or together: an absent output is not computed.
//
// Bound by memory; masked tokens are never read.
#pragma once

#include "tokens.h"

namespace fastproto::ISA::masked_pool {

inline Tiling tiling(const Sizes&) { return {0.4, {{'D', 1024, 64}}}; }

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
    last_top = larger_or_nan(last, last_top), last_total += last;
  }
  if (MAX) store(top + tokens.last, last_top);
  if (SUM) store(total + tokens.last, last_total);
}

template <class T>
void forward(const Tile& tile) {
  const View &out_max = tile.operand[2], &out_mean = tile.operand[3];
  const Index D = tile.size['D'];
  const Tokens<T> tokens(tile);
  const Kept kept(tile.operand[1], tile.size['T']);
  const Matrix<T> rows(2, D);
  T *top = rows[0], *total = rows[1];
  fill(top, D, kept.count ? -INF<T> : T(0));
  if (out_mean) {
    sum_in_runs(kept.count, total, D, [&](Index first, Index count) {
      (out_max ? reduce<T, true, true> : reduce<T, false, true>)(tokens, kept.at + first, count, top, total);
    });
    for (Index d = 0; d < D; d += LANES<T>) store(total + d, load(total + d) / T(max(kept.count, 1)));
  } else {
    reduce<T, true, false>(tokens, kept.at, kept.count, top, nullptr);
  }
  store_row(out_max, top, D);
  store_row(out_mean, total, D);
}

template <class T>
void backward(const Tile& tile) {
  const View &x = tile.operand[0], &grad_max = tile.operand[2], &grad_mean = tile.operand[3], &grad_x = tile.operand[4];
  const Index D = tile.size['D'];
  const Kept kept(tile.operand[1], tile.size['T']);
  const Matrix<T> buffer(5, D);
  // `owed` is the maximum's gradient until the first token that reaches the maximum takes it.
  T *top = buffer[1], *owed = buffer[2], *share = buffer[3], *zeros = buffer[4];
  fill(zeros, D, T(0)), fill(share, D, T(0));
  if (grad_mean && kept.count) {
    load_row(share, grad_mean, D);
    for (Index d = 0; d < D; d += LANES<T>) store(share + d, load(share + d) / T(kept.count));
  }
  if (grad_max) {
    load_row(owed, grad_max, D);
    fill(top, D, -INF<T>);
    reduce<T, true, false>(Tokens<T>(tile), kept.at, kept.count, top, nullptr);
  }

  for (Index t = 0, next = 0; t < tile.size['T']; ++t) {
    const bool keep = next < kept.count && kept[next] == t;
    next += keep;
    if (keep && grad_max) {
      T* row = buffer[0];
      load_row(row, x[t], D);
      for (Index d = 0; d < D; d += LANES<T>) {
        const Vec<T> v = load(row + d), due = load(owed + d);
        const auto wins = (v == load(top + d)) | (v != v);
        store(row + d, load(share + d) + (wins ? due : Vec<T>{}));
        store(owed + d, wins ? Vec<T>{} : due);
      }
      store_row(grad_x[t], row, D);
    } else if (keep || !grad_x.add) {
      store_row(grad_x[t], keep ? share : zeros, D);
    }
  }
}

constexpr Kernel FORWARD = {"masked_pool.forward", "TD T -> D D", tiling, forward<float>, forward<double>};
constexpr Kernel BACKWARD = {"masked_pool.backward", "TD T D D -> TD", tiling, backward<float>, backward<double>};

}  // namespace fastproto::ISA::masked_pool
