// Cross-attention of a pair whose whole matrix of scores fits the workspace.
//
// Forward takes three matrix products. Backward takes six if it is given the scores, and otherwise seven. Each side has
// the scores with its own tokens down the rows, so both softmaxes run along rows and both sides share all code.
#pragma once

#include "ops/cross_attention.h"

namespace fastproto::ISA::whole_attention {

using cross_attention::INPUTS, cross_attention::QUERY, cross_attention::QUERY_MASK, cross_attention::SUPPORT;
// The scores of the kept tokens fill a corner of their operand, which may be absent.
enum Forward { OUT_QUERY = INPUTS, OUT_SUPPORT, OUT_SCORES };
enum Backward { GRAD_OUT_QUERY = INPUTS, GRAD_OUT_SUPPORT, SCORES, GRAD_QUERY, GRAD_SUPPORT };

constexpr Index PACKED_BYTES = 512 << 10;  // of a product's right factors, which stay in L2 while the left ones go by
constexpr Index COLUMN_GRAIN = 2 * grains::PANEL;
constexpr Index STRIP = 96;        // rows of a result that are finished together
constexpr Index SOFTMAX_ROWS = 8;  // whose long chains of instructions overlap

// The kept rows of an operand, copied only if they cannot be used where they lie. They may lack padding.
template <class T>
Matrix<T> kept_rows(const View& view, const Kept& kept, Index D) {
  const bool has_holes = kept[kept.count - 1] - kept[0] >= kept.count;
  if (is_dense<T>(view[0]) && !has_holes) {
    return {reinterpret_cast<T*>(view[kept[0]].data), kept.count, D, view.stride[0] / Index(sizeof(T))};
  }
  const Matrix<T> rows(kept.count, D);
  for (Index i = 0; i < kept.count; ++i) load_row(rows[i], view[kept[i]], D);
  return rows;
}

// Products whose right factors are too large for the cache, and so are packed a block of columns at a time.
template <class T>
class LargeProducts {
 public:
  // No product is deeper or wider than this. Two that are added count as one, with the sum of their depths.
  LargeProducts(Index depth, Index columns)
      : room(scratch_array<T>(max(PACKED_BYTES / sizeof(T), depth * COLUMN_GRAIN))), strip(STRIP, columns) {}

  // out = left · rightᵀ.
  void dots(const Matrix<T>& out, const Matrix<T>& left, const Matrix<T>& right) const {
    const Index depth = left.columns, width = block_width(depth, right.rows);
    for (Index column = 0; column < right.rows; column += width) {
      const Panels<T> panels(room, depth, min(width, right.rows - column));
      panels.read(right.view().from(column).transposed(), 0, depth);
      for (Index row = 0; row < left.rows; row += STRIP) {
        const Matrix<T> part = left.slice(row, min(STRIP, left.rows - row));
        product(Matrix<T>(out[row] + column, part.rows, panels.columns, out.stride), as_is(part), panels);
      }
    }
  }

  // Writes left[0] · right[0], plus left[1] · right[1] if there are two terms, to the kept rows of `out`.
  template <int TERMS>
  void write(const View& out, const Kept& kept, const Matrix<T> (&left)[TERMS], const Matrix<T> (&right)[TERMS]) const {
    const Index depth = right[0].rows, columns = right[0].columns, width = block_width(TERMS * depth, columns);
    for (Index column = 0; column < columns; column += width) {
      const Index count = min(width, columns - column);
      const auto panels = [&](int term) { return Panels<T>(room + term * depth * width, depth, count); };
      for (int term = 0; term < TERMS; ++term) {
        const Panels<T> packed = panels(term);
        for (Index k = 0; k < depth; ++k) {
          prefetch_row(right[term].view()[k + AHEAD].from(column), count);
          packed.copy_row(k, right[term][k] + column);
        }
      }
      for (Index row = 0; row < kept.count; row += STRIP) {
        const Index rows = min(STRIP, kept.count - row);
        const Matrix<T> result(strip.data, rows, count, Matrix<T>::stride_for(count));
        for (int term = 0; term < TERMS; ++term) {
          product(result, as_is(left[term].slice(row, rows)), panels(term), term > 0);
        }
        for (Index i = 0; i < rows; ++i) {
          if (i + AHEAD < rows) prefetch_row(out[kept[row + i + AHEAD]].from(column), count);
          store_row(out[kept[row + i]].from(column), result[i], count);
        }
      }
    }
  }

 private:
  T* const room;
  const Matrix<T> strip;

  // The hardware does not foresee the jumps between short parts of rows.
  static constexpr Index AHEAD = 4;
  static INLINE void prefetch_row(const View& row, Index n) {
    for (Index offset = 0; offset < n * size_of(row.dtype); offset += CACHE_LINE) prefetch(row.data, offset);
  }

  static Index block_width(Index depth, Index columns) {
    const Index most = max(1, PACKED_BYTES / Index(sizeof(T)) / depth / COLUMN_GRAIN) * COLUMN_GRAIN;
    return round_up(ceil_div(columns, ceil_div(columns, most)), COLUMN_GRAIN);
  }
};

// Replaces each row by softmax(scale · row), padded with zeros.
template <class T>
void softmax_of_rows(const Matrix<T>& scores, T scale) {
  const Index last = (scores.columns - 1) / LANES<T> * LANES<T>;
  const Bits<Vec<T>> inside = first_lanes<T>(scores.columns - last);
  for (Index first = 0; first < scores.rows; first += SOFTMAX_ROWS) {
    const Matrix<T> some = scores.slice(first, min(SOFTMAX_ROWS, scores.rows - first));
    T top[SOFTMAX_ROWS], share[SOFTMAX_ROWS];
    for (Index i = 0; i < some.rows; ++i) {
      Vec<T> high = inside ? scale * load(some[i] + last) : splat(-INF<T>);
      high = larger(high, splat(-INF<T>));  // without its NaNs
      for (Index j = 0; j < last; j += LANES<T>) high = larger(scale * load(some[i] + j), high);
      top[i] = largest(high);
    }
    for (Index i = 0; i < some.rows; ++i) {
      T* row = some[i];
      const Vec<T> highest = splat(top[i]);
      Vec<T> total = exp_nonpositive((inside ? scale * load(row + last) : splat(-INF<T>)) - highest);
      store(row + last, total);
      for (Index j = 0; j < last; j += LANES<T>) {
        const Vec<T> weight = exp_nonpositive(scale * load(row + j) - highest);
        store(row + j, weight);
        total += weight;
      }
      share[i] = 1 / sum(total);
    }
    for (Index i = 0; i < some.rows; ++i) cross_attention::scale_row(some[i], scores.columns, share[i]);
  }
}

// Turns the gradient of each row's weights into that of its scores, in place.
template <class T>
void through_softmax_of_rows(const Matrix<T>& grads, const Matrix<T>& weights, T scale) {
  const Index columns = grads.columns;
  for (Index first = 0; first < grads.rows; first += SOFTMAX_ROWS) {
    const Index rows = min(SOFTMAX_ROWS, grads.rows - first);
    T means[SOFTMAX_ROWS] = {};
    // The second round removes the first one's rounding, which the scores' gradient would magnify where it cancels.
    for (int round = 0; round < 2; ++round) {
      for (Index i = 0; i < rows; ++i) {
        const T *weight = weights[first + i], *grad = grads[first + i];
        Vec<T> moment = {};
        for (Index j = 0; j < columns; j += LANES<T>) moment = fma(load(weight + j), load(grad + j) - means[i], moment);
        means[i] += sum(moment);
      }
    }
    for (Index i = 0; i < rows; ++i) {
      T *weight = weights[first + i], *grad = grads[first + i], mean = means[i];
      for (Index j = 0; j < columns; j += LANES<T>) store(grad + j, scale * load(weight + j) * (load(grad + j) - mean));
    }
  }
}

// Zeroes the rows of the two outputs from `first` that no product will write. Says whether any are left.
template <class T>
bool write_zeros(const Tile& tile, int first, const Kept (&kept)[2]) {
  const bool is_empty = kept[QUERY].count == 0 || kept[SUPPORT].count == 0;
  const T* zeros = Matrix<T>::zeros(1, tile.size['D'])[0];
  for (int side = 0; side < 2; ++side) {
    const View& out = tile.operand[first + side];
    for (Index t = 0; out && !out.add && t < tile.size["AB"[side]]; ++t) {
      if (is_empty || !is_kept(tile.operand[QUERY_MASK + side], t)) store_row(out[t], zeros, tile.size['D']);
    }
  }
  return !is_empty;
}

// The kept tokens of both sides, and each side's weights over the other.
template <class T>
struct Pair {
  const Index counts[2], D;
  const Matrix<T> tokens[2], weights[2];
  const LargeProducts<T> products;

  // The scores are read from `given` if it is there, and written to `wanted` if that is.
  Pair(const Tile& tile, const Kept (&kept)[2], const View& given, const View& wanted)
      : counts{kept[QUERY].count, kept[SUPPORT].count}, D(tile.size['D']),
        tokens{kept_rows<T>(tile.operand[QUERY], kept[QUERY], D),
               kept_rows<T>(tile.operand[SUPPORT], kept[SUPPORT], D)},
        weights{matrix_for(QUERY), matrix_for(SUPPORT)}, products(max(D, 2 * max(counts[0], counts[1])), D) {
    given ? weights[QUERY].read(given) : products.dots(weights[QUERY], tokens[QUERY], tokens[SUPPORT]);
    weights[QUERY].write(wanted);
    transpose(weights[SUPPORT], weights[QUERY]);
    for (const Matrix<T>& scores : weights) softmax_of_rows(scores, T(tile.scalar));
  }

  Matrix<T> matrix_for(int side) const { return {counts[side], counts[!side]}; }
};

template <class T>
void forward(const Tile& tile) {
  const Kept kept[2] = {{tile.operand[QUERY_MASK], tile.size['A']}, {tile.operand[QUERY_MASK + 1], tile.size['B']}};
  if (!write_zeros<T>(tile, OUT_QUERY, kept)) return;
  const Pair<T> pair(tile, kept, View{}, tile.operand[OUT_SCORES]);
  for (int side = 0; side < 2; ++side) {
    pair.products.write(tile.operand[OUT_QUERY + side], kept[side], {pair.weights[side]}, {pair.tokens[!side]});
  }
}

template <class T>
void backward(const Tile& tile) {
  const Kept kept[2] = {{tile.operand[QUERY_MASK], tile.size['A']}, {tile.operand[QUERY_MASK + 1], tile.size['B']}};
  if (!write_zeros<T>(tile, GRAD_QUERY, kept)) return;
  const Pair<T> pair(tile, kept, tile.operand[SCORES], View{});
  const Matrix<T> grad_out[2] = {kept_rows<T>(tile.operand[GRAD_OUT_QUERY], kept[QUERY], pair.D),
                                 kept_rows<T>(tile.operand[GRAD_OUT_SUPPORT], kept[SUPPORT], pair.D)};
  const Matrix<T> grad_scores[2] = {pair.matrix_for(QUERY), pair.matrix_for(SUPPORT)};
  const Matrix<T> turned[2] = {pair.matrix_for(QUERY), pair.matrix_for(SUPPORT)};
  for (int side = 0; side < 2; ++side) {
    pair.products.dots(grad_scores[side], grad_out[side], pair.tokens[!side]);
    through_softmax_of_rows(grad_scores[side], pair.weights[side], T(tile.scalar));
  }
  transpose(turned[QUERY], grad_scores[SUPPORT]);
  for (Index i = 0; i < pair.counts[QUERY]; ++i) add_row(grad_scores[QUERY][i], turned[QUERY][i], pair.counts[SUPPORT]);
  transpose(grad_scores[SUPPORT], grad_scores[QUERY]);
  for (int side = 0; side < 2; ++side) {
    if (!tile.operand[GRAD_QUERY + side]) continue;
    transpose(turned[side], pair.weights[!side]);
    pair.products.write(tile.operand[GRAD_QUERY + side], kept[side], {grad_scores[side], turned[side]},
                        {pair.tokens[!side], grad_out[!side]});
  }
}

constexpr Kernel FORWARD = {"whole_attention.forward", "AD BD A B -> AD BD AB", cross_attention::forward_tiling,
                            forward<float>, forward<double>};
constexpr Kernel BACKWARD = {"whole_attention.backward", "AD BD A B AD BD AB -> AD BD",
                             cross_attention::backward_tiling, backward<float>, backward<double>};

}  // namespace fastproto::ISA::whole_attention
