// Dropout that stores no mask: whether an element stays is a hash of its place and of its row's random key.
#pragma once

#include "simd/convert.h"

namespace fastproto::ISA {

template <class T>
struct Dropout {
  using Words = typename VectorOf<uint32_t, 4 * LANES<T>>::type;
  using Integers = typename VectorOf<int32_t, 4 * LANES<T>>::type;
  static constexpr uint32_t STEP = 0x9e3779b9;
  const T threshold, scale;
  Words lanes;

  explicit Dropout(double rate) : threshold(T(Index(rate * (1 << 24)))), scale(rate < 1 ? T(1 / (1 - rate)) : 0) {
    UNROLL for (int i = 0; i < LANES<T>; ++i) lanes[i] = i * STEP;
  }

  // What the elements from `first` are multiplied by. The formula is `dropout` in reference/layers.py.
  INLINE Vec<T> factors(uint32_t key, Index first) const {
    Words x = lanes + (key + uint32_t(first) * STEP);
    x = (x ^ x >> 16) * 0x21f0aaad;
    x = (x ^ x >> 15) * 0x735a2d97;
    return __builtin_convertvector(Integers(x >> 8), Vec<T>) >= threshold ? splat(scale) : Vec<T>{};
  }
};

}  // namespace fastproto::ISA
