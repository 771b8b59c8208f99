// Arithmetic on single rows of a `Matrix`, which are padded with zeros to whole vectors.
#pragma once

#include "blocks/matrix.h"

namespace fastproto::ISA::padded_rows {

template <class T>
INLINE T dot(const T* a, const T* b, Index D) {
  Vec<T> total = {};
  for (Index d = 0; d < D; d += LANES<T>) total = fma(load(a + d), load(b + d), total);
  return sum(total);
}

template <class T>
INLINE void load_difference(T* to, const View& row, const T* origin, Index D) {
  load_row(to, row, D);
  for (Index d = 0; d < D; d += LANES<T>) store(to + d, load(to + d) - load(origin + d));
}

}  // namespace fastproto::ISA::padded_rows
