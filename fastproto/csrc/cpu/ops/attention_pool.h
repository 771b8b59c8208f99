// Σ_t softmax(logits)_t x_t over the kept tokens. Bound by memory.
#pragma once

#include "blocks/softmax.h"
#include "blocks/tokens.h"

namespace fastproto::ISA::attention_pool {

enum Input { X, LOGITS, MASK, INPUTS };
enum Forward { OUT = INPUTS };
enum Backward { GRAD_OUT = INPUTS, GRAD_X, GRAD_LOGITS };

inline Tiling tiling(const Sizes&) { return {POOLING_CYCLES, {POOLED_FEATURES}}; }

// The kept tokens' weights, in their order.
template <class T>
T* weights_of(const View& logits, Index length, const Kept& kept) {
  T* weights = Matrix<T>(1, length)[0];
  load_row(weights, logits, length);
  for (Index i = 0; i < kept.count; ++i) weights[i] = weights[kept[i]];
  softmax(weights, kept.count);
  return weights;
}

template <class T>
void forward(const Tile& tile) {
  const Tokens<T> tokens(tile);
  const Kept kept(tile.operand[MASK], tile.size['T']);
  const T* weights = weights_of<T>(tile.operand[LOGITS], tile.size['T'], kept);
  T* total = Matrix<T>(1, tokens.D)[0];
  tokens.sum_in_runs(kept.count, total, [&](Index first, Index count) INLINE_LAMBDA {
    Vec<T> last = {};
    fill(total, tokens.D, T(0));
    for (Index i = first; i < first + count; ++i) {
      const Vec<T> weight = splat(weights[i]);
      const auto add = [=](Index d, Vec<T> v) INLINE_LAMBDA { store(total + d, fma(weight, v, load(total + d))); };
      last = fma(weight, tokens.visit(kept.at, i, kept.count, add), last);
    }
    store(total + tokens.last, last);
  });
  store_row(tile.operand[OUT], total, tokens.D);
}

template <class T>
void backward(const Tile& tile) {
  const View &grad_x = tile.operand[GRAD_X], &grad_logits = tile.operand[GRAD_LOGITS];
  const Index length = tile.size['T'], D = tile.size['D'];
  const Kept kept(tile.operand[MASK], length);
  const T* weights = weights_of<T>(tile.operand[LOGITS], length, kept);
  const Matrix<T> rows = Matrix<T>::zeros(3, D);
  T *grad = rows[0], *row = rows[1], *zeros = rows[2];
  load_row(grad, tile.operand[GRAD_OUT], D);

  if (grad_logits) {
    const Tokens<T> tokens(tile);
    // The lanes of the last vector that the one before it has already counted.
    const Bits<Vec<T>> counted = first_lanes<T>(round_up(tokens.last, LANES<T>) - tokens.last);
    T *dots = Matrix<T>(1, length)[0], *spread = Matrix<T>::zeros(1, length)[0];
    for (Index i = 0; i < kept.count; ++i) {
      Vec<T> dot = {};
      const Vec<T> last =
          tokens.visit(kept.at, i, kept.count, [&](Index d, Vec<T> v) INLINE_LAMBDA { dot += v * load(grad + d); });
      dots[i] = sum(counted ? dot : fma(last, load(grad + tokens.last), dot));
    }
    through_softmax(dots, weights, kept.count);
    for (Index i = 0; i < kept.count; ++i) spread[kept[i]] = dots[i];
    store_row(grad_logits, spread, length);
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
