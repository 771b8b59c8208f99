// The maximum over kept tokens of ReLU(conv1d(x)), and the token that reached it, or -1 where ReLU cut it off.
//
// Forward is bound by the product, which covers a sentence from its first kept token to its last. Backward reads one
// window a filter.
#pragma once

#include "windows.h"

namespace fastproto::ISA::conv_max_pool {

constexpr Index BLOCK = 48;  // tokens whose states are held at once
constexpr Index STRETCH = 1024;  // and whose gradients are

// The weights of a tile take about 256 KB.
inline Tiling tiling(const Sizes& size, double cycles, Index grain, bool fine) {
  return {cycles, {{'D', min(256, round_up(ceil_div(1 << 16, size['E'] * size['W']), 32)), grain}}, 256, fine};
}

inline Tiling forward_tiling(const Sizes& size) { return tiling(size, 0.05, 32, true); }

// Threads do not share out the filters, since each would need a copy of the gradient of x.
inline Tiling backward_tiling(const Sizes& size) { return tiling(size, 0.5 / size['T'], size['D'], false); }

template <class T>
void forward(const Tile& tile) {
  using Position = Lane<Bits<Vec<T>>>;
  const Index D = tile.size['D'];
  const Panels<T> filters = filter_columns<T>(tile.operand[1], tile.size, tile.repeat[1]);
  const T* bias = read_row<T>(tile.operand[2], D);
  Windows<T> windows(tile.size, tile.size['E'], BLOCK);
  const Matrix<T> states(BLOCK, D);
  T* top = Matrix<T>(1, D)[0];
  Position* winner = Matrix<Position>(1, D)[0];
  Kept kept(windows.length);

  for (Index b = 0; b < tile.count; ++b) {
    kept.read(tile.at(3, b), windows.length);
    fill(top, D, -INF<T>), fill(winner, D, Position(-1));
    for (Index i = 0, end = 0; i < kept.count; i = end) {
      while (end < kept.count && kept[end] < kept[i] + BLOCK) ++end;
      windows.read(tile.at(0, b), tile.at(3, b), kept[i], kept[end - 1] + 1);
      product(states, windows.rows(), filters);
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
  _Pragma("GCC unroll 4") for (Index i = 0; i < n; i += LANES<T>) store(to + i, fma(times, load(from + i), load(to + i)));
}

template <class T>
void backward(const Tile& tile) {
  const Index D = tile.size['D'], pitch = round_up(tile.size['E'], LANES<T>);
  const bool for_x = bool(tile.operand[6]), for_weight = bool(tile.operand[7]);
  const Matrix<T> filters = filter_rows<T>(tile.operand[1], tile.size, pitch, tile.repeat[1]);
  const auto grad_filters = Matrix<T>::zeros(D, filters.columns);
  const Index length = tile.size['T'], reach = tile.size['W'] / 2;
  Windows<T> windows(tile.size, pitch, min(length, STRETCH)), grad_windows(tile.size, pitch, min(length, STRETCH + 2 * reach));
  T *grad = Matrix<T>(1, D)[0], *grad_bias = Matrix<T>::zeros(1, D)[0];

  for (Index b = 0; b < tile.count; ++b) {
    const View mask = tile.at(3, b), winners = tile.at(5, b);
    load_row(grad, tile.at(4, b), D);
    for (Index first = 0; first < length; first += STRETCH) {
      const Index end = min(first + STRETCH, length);
      windows.read(tile.at(0, b), mask, first, end);
      grad_windows.clear(max(first - reach, 0), min(end + reach, length));
      for (Index d = 0; d < D; ++d) {
        const Index t = integer_at(winners, d);
        if (t < grad_windows.first || t >= grad_windows.end) continue;
        if (for_x) add_multiple(grad_windows[t], grad[d], filters[d], filters.columns);
        if (t < first || t >= end) continue;
        grad_bias[d] += grad[d];
        if (for_weight) add_multiple(grad_filters[d], grad[d], windows[t], filters.columns);
      }
      grad_windows.write(tile.at(6, b), mask, first, end);
    }
  }
  write_filter_rows(tile.operand[7], grad_filters, tile.size, pitch);
  store_row(tile.operand[8], grad_bias, D);
}

constexpr Kernel FORWARD = {"conv_max_pool.forward", "TE *DEW *D T -> D D", forward_tiling, forward<float>, forward<double>};
constexpr Kernel BACKWARD = {"conv_max_pool.backward", "TE *DEW *D T D D -> TE *DEW *D", backward_tiling, backward<float>,
                             backward<double>};

}  // namespace fastproto::ISA::conv_max_pool
