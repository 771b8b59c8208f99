// Softmax along one padded row, and its gradient, both in place.
#pragma once

#include "simd/vec_math.h"

namespace fastproto::ISA {

template <class T>
void softmax(T* weights, Index count) {
  for (Index i = count; i % LANES<T>; ++i) weights[i] = -INF<T>;
  Vec<T> top = splat(-INF<T>);
  for (Index i = 0; i < count; i += LANES<T>) top = larger(load(weights + i), top);
  top = splat(largest(top));
  double total = 0;
  for (Index i = 0; i < count; i += LANES<T>) {
    store(weights + i, exp_nonpositive(load(weights + i) - top));
    total += sum(load(weights + i));
  }
  for (Index i = 0; i < count; i += LANES<T>) store(weights + i, load(weights + i) / T(total));
}

// From the gradient of the weights to that of the logits. The weighted mean is taken from the first entry, so that
// equal entries give exactly 0.
template <class T>
void through_softmax(T* grad, const T* weights, Index count) {
  double moment = 0, mass = 0;
  for (Index i = 0; i < count; ++i) {
    moment += weights[i] * (double(grad[i]) - grad[0]);
    mass += weights[i];
  }
  const double mean = count ? grad[0] + moment / mass : 0;
  for (Index i = 0; i < count; ++i) grad[i] = T(weights[i] * (grad[i] - mean));
}

}  // namespace fastproto::ISA
