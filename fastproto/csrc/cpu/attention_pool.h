// Σ_t softmax(logits)_t x_t over the kept tokens. Bound by memory.
#pragma once

#include "tokens.h"
#include "vec_math.h"

namespace fastproto::ISA::attention_pool {

inline Tiling tiling(const Sizes&) { return {0.4, {{'D', 1024, 64}}}; }

// The kept tokens' weights, in their order.
template <class T>
T* softmax(const View& logits, Index length, const Kept& kept) {
  T* weights = Matrix<T>(1, length)[0];
  load_row(weights, logits, length);
  for (Index i = 0; i < kept.count; ++i) weights[i] = weights[kept[i]];
  for (Index i = kept.count; i % LANES<T>; ++i) weights[i] = -INF<T>;
  Vec<T> top = splat(-INF<T>);
  for (Index i = 0; i < kept.count; i += LANES<T>) top = larger(load(weights + i), top);
  top = splat(largest(top));
  double total = 0;
  for (Index i = 0; i < kept.count; i += LANES<T>) {
    store(weights + i, exp_nonpositive(load(weights + i) - top));
    total += sum(load(weights + i));
  }
  for (Index i = 0; i < kept.count; i += LANES<T>) store(weights + i, load(weights + i) / T(total));
  return weights;
}

template <class T>
void forward(const Tile& tile) {
  const Tokens<T> tokens(tile);
  const Kept kept(tile.operand[2], tile.size['T']);
  const T* weights = softmax<T>(tile.operand[1], tile.size['T'], kept);
  T* total = Matrix<T>(1, tokens.D)[0];
  sum_in_runs(kept.count, total, tokens.D, [&](Index first, Index count) INLINE_LAMBDA {
    Vec<T> last = {};
    fill(total, tokens.D, T(0));
    for (Index i = first; i < first + count; ++i) {
      const Vec<T> weight = splat(weights[i]);
      const auto add = [=](Index d, Vec<T> v) INLINE_LAMBDA { store(total + d, fma(weight, v, load(total + d))); };
      last = fma(weight, tokens.visit(kept.at, i, kept.count, add), last);
    }
    store(total + tokens.last, last);
  });
  store_row(tile.operand[3], total, tokens.D);
}

template <class T>
void backward(const Tile& tile) {
  const View &grad_x = tile.operand[4], &grad_logits = tile.operand[5];
  const Index length = tile.size['T'], D = tile.size['D'];
  const Kept kept(tile.operand[2], length);
  const T* weights = softmax<T>(tile.operand[1], length, kept);
  const Matrix<T> rows = Matrix<T>::zeros(3, D);
  T *grad = rows[0], *row = rows[1], *zeros = rows[2];
  load_row(grad, tile.operand[3], D);

  if (grad_logits) {
    const Tokens<T> tokens(tile);
    // The lanes of the last vector that the one before it has already counted.
    Bits<Vec<T>> counted;
    UNROLL for (int j = 0; j < LANES<T>; ++j) counted[j] = -(tokens.last + j < round_up(tokens.last, LANES<T>));
    T* dots = Matrix<T>::zeros(1, length)[0];
    // The weighted mean is taken from the first dot, so that equal dots give a gradient of exactly 0.
    double moment = 0, mass = 0;
    for (Index i = 0; i < kept.count; ++i) {
      Vec<T> dot = {};
      const Vec<T> last = tokens.visit(kept.at, i, kept.count, [&](Index d, Vec<T> v) INLINE_LAMBDA { dot += v * load(grad + d); });
      dots[kept[i]] = sum(counted ? dot : fma(last, load(grad + tokens.last), dot));
      moment += weights[i] * (double(dots[kept[i]]) - dots[kept[0]]), mass += weights[i];
    }
    const double mean = kept.count ? dots[kept[0]] + moment / mass : 0;
    for (Index i = 0; i < kept.count; ++i) dots[kept[i]] = T(weights[i] * (dots[kept[i]] - mean));
    store_row(grad_logits, dots, length);
  }
  for (Index t = 0, next = 0; grad_x && t < length; ++t) {
    if (next < kept.count && kept[next] == t) {
      const T weight = weights[next++];
      for (Index d = 0; d < D; d += LANES<T>) store(row + d, weight * load(grad + d));
      store_row(grad_x[t], row, D);
    } else if (!grad_x.add) {
      store_row(grad_x[t], zeros, D);
    }
  }
}

constexpr Kernel FORWARD = {"attention_pool.forward", "TD T T -> D", tiling, forward<float>, forward<double>};
constexpr Kernel BACKWARD = {"attention_pool.backward", "TD T T D -> TD T", tiling, backward<float>, backward<double>};

}  // namespace fastproto::ISA::attention_pool
