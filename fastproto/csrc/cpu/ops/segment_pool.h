// The maximum, or the sum or mean, of each class's rows. A class is pooled as masked_pool pools a sentence's tokens.
//
// Bound by memory. One class may hold most of the rows, so threads share out the sorted rows of a sum, and otherwise
// the features.
#pragma once

#include "ops/masked_pool.h"

namespace fastproto::ISA::segment_pool {

// The operands start with the rows, their order by class, and where each class starts and ends in that order.
INLINE Kept rows_of(const Tile& tile, Index n) {
  const Index start = integer_at(tile.operand[2], n);
  return {reinterpret_cast<Index*>(tile.operand[1].data) + start, integer_at(tile.operand[3], n) - start};
}

// The kernels' number says whether a sum is divided by its count.
INLINE Index divisor_of(const Tile& tile, const Kept& rows) { return tile.scalar ? max(rows.count, 1) : 1; }

inline Tiling max_tiling(const Sizes& size) { return {0.4 / size['N'], {{'D', 1024, 64}, {'N', size['N'], 64}}}; }

template <class T>
void maxima(const Tile& tile) {
  const masked_pool::Pool<T> pool(tile);
  for (Index n = 0; n < tile.size['N']; ++n) pool.forward(rows_of(tile, n), 1, tile.operand[4][n], {});
}

inline Tiling sum_tiling(const Sizes& size) { return {0.4 / size['N'], {{'S', size['S'], 256}, {'D', 1024, 64}}}; }

// A tile is a run of places in the sorted order, whose numbers the fifth operand holds. Its rows may lie anywhere.
template <class T>
void sums(const Tile& part) {
  const Index first = integer_at(part.operand[4], 0), end = first + part.size['S'];
  Tile tile = part;
  tile.operand[0] = part.operand[0].from(-first);
  tile.operand[1] = part.operand[1].from(-first);
  Index* const order = reinterpret_cast<Index*>(tile.operand[1].data);
  const masked_pool::Pool<T> pool(tile);
  for (Index n = 0; n < tile.size['N']; ++n) {
    const Index start = min(end, max(first, integer_at(tile.operand[2], n))), stop = min(end, integer_at(tile.operand[3], n));
    pool.forward({order + start, max(0, stop - start)}, divisor_of(tile, rows_of(tile, n)), {}, tile.operand[5][n]);
  }
}

// The classes stay together: a tile writes the gradient of all rows.
inline Tiling backward_tiling(const Sizes& size) { return {0.4 / size['N'], {{'D', 1024, 64}}}; }

template <class T>
void backward(const Tile& tile) {
  const masked_pool::Pool<T> pool(tile);
  const View &grad_max = tile.operand[4], &grad_sum = tile.operand[5], &grad_x = tile.operand[6];
  const Index dropped = integer_at(tile.operand[2], 0);
  for (Index i = 0; i < dropped; ++i) pool.write_zeros(grad_x[integer_at(tile.operand[1], i)]);
  for (Index n = 0; n < tile.size['N']; ++n) {
    const Kept rows = rows_of(tile, n);
    pool.backward(rows, divisor_of(tile, rows), grad_max[n], grad_sum[n], grad_x);
  }
}

constexpr Kernel MAXIMA = {"segment_pool.maxima", "SD S N N -> ND", max_tiling, maxima<float>, maxima<double>};
constexpr Kernel SUMS = {"segment_pool.sums", "SD S N N S -> ND", sum_tiling, sums<float>, sums<double>};
constexpr Kernel BACKWARD = {"segment_pool.backward", "SD S N N ND ND -> SD", backward_tiling, backward<float>, backward<double>};

}  // namespace fastproto::ISA::segment_pool
