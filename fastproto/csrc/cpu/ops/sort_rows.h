// A counting sort of rows by their labels, for the kernels that take one class after another.
#pragma once

#include "simd/convert.h"

namespace fastproto::ISA::sort_rows {

enum Operand { LABELS, ORDER, BOUNDS };

inline Tiling tiling(const Sizes&) {
  constexpr double CYCLES = 0.01;  // small, since the work grows as S + G and not as their product
  return {CYCLES, {}};
}

// Class n has the rows order[bounds[n]] to order[bounds[n + 1] - 1], in their own order. The dropped rows come first.
// A label that is too large is sorted as a dropped one; the caller has already refused it.
inline void run(const Tile& tile) {
  const View& labels = tile.operand[LABELS];
  Index* const order = reinterpret_cast<Index*>(tile.operand[ORDER].data);
  Index* const bounds = reinterpret_cast<Index*>(tile.operand[BOUNDS].data);
  const Index S = tile.size['S'], groups = tile.size['G'];
  const auto group_of = [&](Index row) INLINE_LAMBDA {
    const Index label = integer_at(labels, row);
    return label < 0 || label >= groups - 1 ? 0 : label + 1;
  };

  for (Index group = 0; group < groups; ++group) bounds[group] = 0;
  for (Index row = 0; row < S; ++row) ++bounds[group_of(row)];
  for (Index group = 0, start = 0; group < groups; ++group) {
    const Index count = bounds[group];
    bounds[group] = start;
    start += count;
  }
  for (Index row = 0; row < S; ++row) order[bounds[group_of(row)]++] = row;
}

constexpr Kernel KERNEL = {"sort_rows", "S -> S G", tiling, run, run};

}  // namespace fastproto::ISA::sort_rows
