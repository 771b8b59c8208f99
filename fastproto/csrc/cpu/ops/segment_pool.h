// The maximum, or the sum or mean, of each class's rows. A class is pooled as masked_pool pools a sentence's tokens.
//
// Bound by memory. One class may hold most of the rows, so threads share out the sorted rows of a sum, and otherwise
// the features.
#pragma once

#include "ops/masked_pool.h"

namespace fastproto::ISA::segment_pool {

// The operands start with the rows, their order by class, and where each class starts and ends in that order.
enum Input { X, ORDER, STARTS, ENDS, INPUTS };
enum Maxima { OUT_MAX = INPUTS };
enum Sums { PLACES = INPUTS, OUT_SUM };
enum Backward { GRAD_MAX = INPUTS, GRAD_SUM, GRAD_X };

INLINE Kept rows_of(const Tile& tile, Index n) {
  const Index start = integer_at(tile.operand[STARTS], n);
  return {reinterpret_cast<Index*>(tile.operand[ORDER].data) + start, integer_at(tile.operand[ENDS], n) - start};
}

// The kernels' number says whether a sum is divided by its count.
INLINE Index divisor_of(const Tile& tile, const Kept& rows) { return tile.scalar ? max(rows.count, 1) : 1; }

// The cycles are divided by N, since each row is read for one class only.
inline Tiling max_tiling(const Sizes& size) {
  constexpr Index LEAST_CLASSES = 64;  // that a thread takes
  return {POOLING_CYCLES / size['N'], {POOLED_FEATURES, {'N', size['N'], LEAST_CLASSES}}};
}

template <class T>
void maxima(const Tile& tile) {
  const masked_pool::Pool<T> pool(tile);
  for (Index n = 0; n < tile.size['N']; ++n) pool.forward(rows_of(tile, n), 1, tile.operand[OUT_MAX][n], {});
}

inline Tiling sum_tiling(const Sizes& size) {
  constexpr Index LEAST_ROWS = 256;  // that a thread takes
  return {POOLING_CYCLES / size['N'], {{'S', size['S'], LEAST_ROWS}, POOLED_FEATURES}};
}

// A tile is a run of places in the sorted order, whose numbers PLACES holds. Its rows may lie anywhere.
template <class T>
void sums(const Tile& part) {
  const Index first = integer_at(part.operand[PLACES], 0), end = first + part.size['S'];
  Tile tile = part;
  tile.operand[X] = part.operand[X].from(-first);
  tile.operand[ORDER] = part.operand[ORDER].from(-first);
  Index* const order = reinterpret_cast<Index*>(tile.operand[ORDER].data);
  const masked_pool::Pool<T> pool(tile);
  for (Index n = 0; n < tile.size['N']; ++n) {
    const Index start = min(end, max(first, integer_at(tile.operand[STARTS], n))),
                stop = min(end, integer_at(tile.operand[ENDS], n));
    pool.forward({order + start, max(0, stop - start)}, divisor_of(tile, rows_of(tile, n)), {},
                 tile.operand[OUT_SUM][n]);
  }
}

// The classes stay together: a tile writes the gradient of all rows.
inline Tiling backward_tiling(const Sizes& size) { return {POOLING_CYCLES / size['N'], {POOLED_FEATURES}}; }

template <class T>
void backward(const Tile& tile) {
  const masked_pool::Pool<T> pool(tile);
  const View &grad_max = tile.operand[GRAD_MAX], &grad_sum = tile.operand[GRAD_SUM], &grad_x = tile.operand[GRAD_X];
  const Index dropped = integer_at(tile.operand[STARTS], 0);
  for (Index i = 0; i < dropped; ++i) pool.write_zeros(grad_x[integer_at(tile.operand[ORDER], i)]);
  for (Index n = 0; n < tile.size['N']; ++n) {
    const Kept rows = rows_of(tile, n);
    pool.backward(rows, divisor_of(tile, rows), grad_max[n], grad_sum[n], grad_x);
  }
}

constexpr Kernel MAXIMA = {"segment_pool.maxima", "SD S N N -> ND", max_tiling, maxima<float>, maxima<double>};
constexpr Kernel SUMS = {"segment_pool.sums", "SD S N N S -> ND", sum_tiling, sums<float>, sums<double>};
constexpr Kernel BACKWARD = {"segment_pool.backward", "SD S N N ND ND -> SD", backward_tiling, backward<float>,
                             backward<double>};

}  // namespace fastproto::ISA::segment_pool
