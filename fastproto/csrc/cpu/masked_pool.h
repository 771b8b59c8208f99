// Maximum and mean over the kept tokens, alone or together: an absent output is not computed.
//
// Bound by memory. Masked tokens are never read. Kept ones are read in order, which is faster than several abreast,
// and prefetched, since the hardware cannot foresee the jumps over padding.
#pragma once

#include "matrix.h"

namespace fastproto::ISA::masked_pool {

constexpr Index AHEAD = 4;  // tokens between a prefetch and its use
// Tokens summed in T before the sum moves to double, so that its error does not grow with their number.
constexpr Index RUN = 64;

inline Tiling tiling(const Sizes&) { return {0.4, {{'D', 1024, 64}}}; }

// Sets `top` and `total` to the maximum and the sum of the `count` tokens listed in `kept`.
template <class T, bool MAX, bool SUM>
void reduce(const Tile& tile, const Index* kept, Index count, T* buffer, T* top, T* total) {
  const View x = tile.operand[0];
  const Index D = tile.size['D'];
  const bool in_place = is_dense<T>(x[0]) && D >= LANES<T>;
  // The ragged last vector overlaps the one before it, and so is gathered apart and stored last.
  const Index last = max(D - LANES<T>, 0);
  Vec<T> last_top = splat(-INF<T>), last_total = {};
  if (MAX) fill(top, D, -INF<T>);
  if (SUM) fill(total, D, T(0));
  for (Index i = 0; i < count; ++i) {
    const View token = x[kept[i]];
    const T* row = in_place ? reinterpret_cast<const T*>(token.data) : (load_row(buffer, token, D), buffer);
    const Index ahead = i + AHEAD < count ? kept[i + AHEAD] * x.stride[0] : tile.next[0] + (i + AHEAD - count) * x.stride[0];
    for (Index d = 0; d < last; d += LANES<T>) {
      prefetch(x.data, ahead + d * x.stride[1]);
      const Vec<T> v = pinned(load(row + d));
      if (MAX) store(top + d, larger_or_nan(v, load(top + d)));
      if (SUM) store(total + d, v + load(total + d));
    }
    last_top = larger_or_nan(load(row + last), last_top);
    last_total += load(row + last);
  }
  if (MAX) store(top + last, last_top);
  if (SUM) store(total + last, last_total);
}

template <class T>
void forward(const Tile& tile) {
  const View &out_max = tile.operand[2], &out_mean = tile.operand[3];
  const Index D = tile.size['D'];
  const Kept kept(tile.operand[1], tile.size['T']);
  const Matrix<T> buffer(4, D);
  T *top = buffer[1], *total = buffer[2], *run_top = buffer[3];
  const auto run = !out_mean ? reduce<T, true, false> : !out_max ? reduce<T, false, true> : reduce<T, true, true>;

  if (kept.count == 0) {
    fill(top, D, T(0)), fill(total, D, T(0));
  } else if (kept.count <= RUN || !out_mean) {
    run(tile, kept.at, kept.count, buffer[0], top, total);
    for (Index d = 0; out_mean && d < D; d += LANES<T>) store(total + d, load(total + d) / T(kept.count));
  } else {
    double* wide = Matrix<double>::zeros(1, D)[0];
    fill(top, D, -INF<T>);
    for (Index first = 0; first < kept.count; first += RUN) {
      run(tile, kept.at + first, min(RUN, kept.count - first), buffer[0], run_top, total);
      for (Index d = 0; d < D; ++d) wide[d] += total[d];
      for (Index d = 0; out_max && d < D; d += LANES<T>) store(top + d, larger_or_nan(load(run_top + d), load(top + d)));
    }
    for (Index d = 0; d < D; ++d) total[d] = T(wide[d] / kept.count);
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
    reduce<T, true, false>(tile, kept.at, kept.count, buffer[0], top, nullptr);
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
