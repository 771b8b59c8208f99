// The maximum over kept tokens of ReLU(conv1d(x)), and the token that reached it, or -1 where ReLU cut it off.
//
// Forward is bound by the product, which covers a sentence from its first kept token to its last. Backward reads one
// window a filter.
#pragma once

#include "windows.h"

namespace fastproto::ISA::conv_max_pool {

constexpr Index BLOCK = 48;  // tokens whose states are held at once

// The weights of a tile take about 256 KB.
inline Tiling tiling(const Sizes& size, double cycles) {
  return {cycles, {{'D', min(256, round_up(ceil_div(1 << 16, size['E'] * size['W']), 32)), 32}}, 128};
}

inline Tiling forward_tiling(const Sizes& size) { return tiling(size, 0.05); }
inline Tiling backward_tiling(const Sizes& size) { return tiling(size, 0.5 / size['T']); }

template <class T>
void forward(const Tile& tile) {
  using Position = Lane<Bits<Vec<T>>>;
  const Index D = tile.size['D'];
  const Panels<T> filters = filter_columns<T>(tile.operand[1], tile.size, tile.repeat[1]);
  const T* bias = read_row<T>(tile.operand[2], D);
  const Windows<T> windows(tile.size);
  const Matrix<T> states(BLOCK, D);
  T* top = Matrix<T>(1, D)[0];
  Position* winner = Matrix<Position>(1, D)[0];
  Kept kept(windows.length);

  for (Index b = 0; b < tile.count; ++b) {
    kept.read(tile.at(3, b), windows.length);
    windows.read(tile.at(0, b), kept);
    fill(top, D, -INF<T>), fill(winner, D, Position(-1));
    for (Index i = 0, end = 0; i < kept.count; i = end) {
      while (end < kept.count && kept[end] < kept[i] + BLOCK) ++end;
      product(states, windows.rows(kept[i], kept[end - 1] - kept[i] + 1), filters);
      for (Index d = 0; d < D; d += LANES<T>) {
        Vec<T> high = load(top + d);
        Vec<Position> at = load(winner + d);
        for (Index j = i; j < end; ++j) {
          const Vec<T> v = load(states[kept[j] - kept[i]] + d);
          at = ~(v <= high) & (high == high) ? splat(Position(kept[j])) : at;
          high = larger_or_nan(v, high);
        }
        store(top + d, high), store(winner + d, at);
      }
    }
    for (Index d = 0; d < D; d += LANES<T>) {
      const Vec<T> v = kept.count ? load(top + d) + load(bias + d) : Vec<T>{};
      store(top + d, relu(v)), store(winner + d, load(winner + d) | (v <= 0));
    }
    store_row(tile.at(4, b), top, D);
    const View winners = tile.at(5, b);
    for (Index d = 0; d < D; ++d) store_position(winners, d, winner[d]);
  }
}

template <class T>
INLINE void add_multiple(T* to, T factor, const T* from, Index n) {
  const Vec<T> times = splat(factor);
  Index i = 0;
  _Pragma("GCC unroll 4") for (; i + LANES<T> <= n; i += LANES<T>) store(to + i, fma(times, load(from + i), load(to + i)));
  for (; i < n; ++i) to[i] += factor * from[i];
}

template <class T>
void backward(const Tile& tile) {
  const Index D = tile.size['D'];
  const bool for_x = bool(tile.operand[6]), for_weight = bool(tile.operand[7]);
  const Matrix<T> filters = filter_rows<T>(tile.operand[1], tile.size, tile.repeat[1]);
  const auto grad_filters = Matrix<T>::zeros(D, filters.columns);
  const Windows<T> windows(tile.size), grad_windows(tile.size);
  T *grad = Matrix<T>(1, D)[0], *grad_bias = Matrix<T>::zeros(1, D)[0];
  Kept kept(windows.length);

  for (Index b = 0; b < tile.count; ++b) {
    kept.read(tile.at(3, b), windows.length);
    windows.read(tile.at(0, b), kept);
    grad_windows.clear();
    load_row(grad, tile.at(4, b), D);
    const View winners = tile.at(5, b);
    for (Index d = 0; d < D; ++d) {
      const Index t = integer_at(winners, d);
      if (t < 0 || t >= windows.length) continue;
      grad_bias[d] += grad[d];
      if (for_x) add_multiple(grad_windows[t], grad[d], filters[d], filters.columns);
      if (for_weight) add_multiple(grad_filters[d], grad[d], windows[t], filters.columns);
    }
    grad_windows.write(tile.at(6, b), kept);
  }
  write_filter_rows(tile.operand[7], grad_filters, tile.size);
  store_row(tile.operand[8], grad_bias, D);
}

constexpr Kernel FORWARD = {"conv_max_pool.forward", "TE *DEW *D T -> D D", forward_tiling, forward<float>, forward<double>};
constexpr Kernel BACKWARD = {"conv_max_pool.backward", "TE *DEW *D T D D -> TE *DEW *D", backward_tiling, backward<float>,
                             backward<double>};

}  // namespace fastproto::ISA::conv_max_pool
