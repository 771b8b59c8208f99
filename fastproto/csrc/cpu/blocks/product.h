// The matrix product of a tile's working copies, for kernels that fuse one with other work.
#pragma once

#include "simd/amx.h"
#include "simd/dot_instructions.h"
#include "blocks/matrix.h"

namespace fastproto::ISA {

// A product's left factor is read one number at a time, so it may be transposed for free.
template <class T>
struct Factor {
  const T* data;
  Index rows, depth, row_stride, depth_stride;
};

template <class T>
INLINE Factor<T> as_is(const Matrix<T>& m) {
  return {m.data, m.rows, m.columns, m.stride, 1};
}

template <class T>
INLINE Factor<T> transposed(const Matrix<T>& m) {
  return {m.data, m.columns, m.rows, 1, m.stride};
}

// A right factor, as panels of two vectors' width and perhaps a last of one or three.
template <class T>
struct Panels {
  static constexpr Index WIDTH = 2 * LANES<T>;
  const Index columns, vectors = ceil_div(columns, LANES<T>);
  const Index odd = vectors % 2 * min(vectors, 3),
              even = (vectors - odd) / 2;  // the last panel's vectors; the other panels
  const Index row_stride, odd_stride, panel_stride;
  T* const data;

  Panels(const Matrix<T>& m)
      : columns(m.columns), row_stride(m.stride), odd_stride(m.stride), panel_stride(WIDTH), data(m.data) {}

  // Room for panels that are each one run of memory, which pays for weights that many products read.
  Panels(Index depth, Index columns) : Panels(scratch_array<T>(depth * round_up(columns, LANES<T>)), depth, columns) {}

  // The same in memory that is already there.
  Panels(T* room, Index depth, Index columns)
      : columns(columns), row_stride(WIDTH), odd_stride(odd * LANES<T>), panel_stride(depth * WIDTH), data(room) {}

  // A copy of a two-dimensional view. `repeat` says that the previous tile left it in place.
  Panels(const View& view, Index depth, Index columns, bool repeat) : Panels(depth, columns) {
    if (!repeat) read(view, 0, depth);
  }

  INLINE T* odd_row(Index k) const { return data + even * panel_stride + k * odd_stride; }

  // Fills every column from read_column(to, column), by way of a buffer with three vectors' worth of rows.
  template <class Read>
  void read_columns(const Matrix<T>& buffer, Read&& read_column) const {
    for (Index p = 0; p < even + (odd > 0); ++p) {
      const Index width = p < even ? min(WIDTH, columns - p * WIDTH) : columns - even * WIDTH;
      for (Index i = 0; i < width; ++i) read_column(buffer[i], p * WIDTH + i);
      Matrix<T>(data + p * panel_stride, buffer.columns, width, p < even ? WIDTH : odd_stride)
          .read(buffer.view().transposed());
    }
  }

  // Fills row k from a dense row, which needs no padding.
  INLINE void copy_row(Index k, const T* from) const {
    const Index full = min(even, columns / WIDTH), rest = columns - full * WIDTH;
    T* to = data + k * row_stride;
    for (Index p = 0; p < full; ++p, to += panel_stride, from += WIDTH) {
      UNROLL for (int j = 0; j < 2; ++j) store(to + j * LANES<T>, load(from + j * LANES<T>));
    }
    if (rest == 0) return;
    to = odd ? odd_row(k) : to;
    store(to + (rest - 1) / LANES<T> * LANES<T>, Vec<T>{});
    copy(to, from, rest);
  }

  // Fills `count` rows from `first`.
  void read(const View& view, Index first, Index count) const {
    const auto from = [&](Index panel) { return view.transposed().from(panel * WIDTH).transposed(); };
    for (Index p = 0; p < even; ++p) {
      Matrix<T>(data + p * panel_stride + first * WIDTH, count, min(WIDTH, columns - p * WIDTH), WIDTH).read(from(p));
    }
    if (odd) Matrix<T>(odd_row(first), count, columns - even * WIDTH, odd_stride).read(from(even));
  }
};

// A line of register tiles, down one panel or across several.
template <class T>
struct Line {
  T* out;
  const T *left, *right;
  Index out_stride, left_stride, right_stride, panel_stride, depth;
  Index tiles, out_step, left_step, right_step;  // from one tile to the next
  bool add;
};

// Tiles of R rows by V vectors. Not inlined, so that the registers are its own.
template <class T, int R, int V, bool TRANSPOSED, bool PAIRS>
__attribute__((noinline)) void product_line(const Line<T>& line) {
  const Index left_stride = line.left_stride, right_stride = line.right_stride;
  const Index second_half = V == 4 ? line.panel_stride : 2 * LANES<T>;  // four vectors span two panels
  for (Index tile = 0; tile < line.tiles; ++tile) {
    const T *left = line.left + tile * line.left_step, *right = line.right + tile * line.right_step;
    Vec<T> total[R][V] = {};
    _Pragma("GCC unroll 2") for (Index k = line.depth; k > 0;
                                 --k, left += TRANSPOSED ? left_stride : 1, right += right_stride) {
      Vec<T> b[V];
      UNROLL for (int j = 0; j < V; ++j) b[j] = pinned(load(right + j / 2 * second_half + j % 2 * LANES<T>));
      UNROLL for (int i = 0; i < R; ++i) {
        const Vec<T> a = splat(left[TRANSPOSED ? i : i * left_stride]);
        UNROLL for (int j = 0; j < V; ++j) {
          if constexpr (PAIRS) total[i][j] = add_bfloat16_dots(total[i][j], a, b[j]);
          else total[i][j] = fma(a, b[j], total[i][j]);
        }
      }
    }
    T* const out = line.out + tile * line.out_step;
    const Index out_stride = line.out_stride;
    if (line.add) {
      UNROLL for (int i = 0; i < R; ++i) {
        UNROLL for (int j = 0; j < V; ++j) total[i][j] += load(out + i * out_stride + j * LANES<T>);
      }
    }
    UNROLL for (int i = 0; i < R; ++i) {
      UNROLL for (int j = 0; j < V; ++j) store(out + i * out_stride + j * LANES<T>, total[i][j]);
    }
  }
}

// The rows of a tile, by its vectors. A last panel of an odd width takes three vectors, since one would be bound by
// loads.
template <int V>
constexpr int PRODUCT_ROWS = (V < 3 ? 6 : 12 / V) * REGISTERS / 16;

template <class T, int V, bool PAIRS, int R = PRODUCT_ROWS<V>>
INLINE void product_line_of(Index rows, bool turned, const Line<T>& line) {
  if (rows == R) turned ? product_line<T, R, V, true, PAIRS>(line) : product_line<T, R, V, false, PAIRS>(line);
  else if constexpr (R > 1) product_line_of<T, V, PAIRS, R - 1>(rows, turned, line);
}

// `panels` panels of V vectors. The rows are shared out evenly: a tile of one or two would wait on its few sums.
template <class T, int V, bool PAIRS>
void product_panels(Line<T> line, const Factor<T>& left, Index panels) {
  const bool turned = left.depth_stride != 1;
  const Index panel_stride = V / 2 * line.panel_stride;
  const Index tiles = ceil_div(left.rows, PRODUCT_ROWS<V>), rows = left.rows / tiles, taller = left.rows % tiles;
  if (V == 4 || line.depth <= 32) {  // the rows of `left` stay in L1 while the panels go by
    line.tiles = panels;
    line.out_step = V * LANES<T>;
    line.right_step = panel_stride;
    for (Index tile = 0; tile < tiles; ++tile) {
      const Index height = rows + (tile < taller);
      product_line_of<T, V, PAIRS>(height, turned, line);
      line.out += height * line.out_stride;
      line.left += height * left.row_stride;
    }
    return;
  }
  for (; panels > 0; --panels, line.out += V * LANES<T>, line.right += panel_stride) {  // and here the reverse
    Line<T> part = line;
    for (Index height = rows + (taller > 0); height >= rows; --height) {
      part.tiles = height > rows ? taller : tiles - taller;
      part.out_step = height * line.out_stride;
      part.left_step = height * left.row_stride;
      product_line_of<T, V, PAIRS>(height, turned, part);
      part.out += part.tiles * part.out_step;
      part.left += part.tiles * part.left_step;
    }
  }
}

#if defined(__AVX512F__) && defined(FASTPROTO_AMX)
// `product` of pairs. A block of rows of `left` stays in L1 while the panels go by.
inline void product_by_amx(const Matrix<float>& out, const Factor<float>& left, const Panels<float>& right, bool add) {
  constexpr Index ROWS = 2 * amx::SIDE, DEPTH = 256, STRIDE = DEPTH + amx::SIDE, WIDTH = Panels<float>::WIDTH;
  alignas(CACHE_LINE) float upright[ROWS * STRIDE];  // AMX reads its factors by rows
  for (Index row = 0; row < left.rows; row += ROWS) {
    const Index rows = min(ROWS, left.rows - row);
    if (row == 0 || rows < ROWS) amx::configure(rows);
    for (Index k = 0; k < left.depth; k += DEPTH) {
      const float* corner = left.data + row * left.row_stride + k * left.depth_stride;
      amx::Block block = {out[row],        corner,           right.data + k * right.row_stride, out.stride,
                          left.row_stride, right.row_stride, min(DEPTH, left.depth - k),        add || k > 0};
      if (left.depth_stride != 1) {
        const Matrix<float> turned(const_cast<float*>(corner), block.depth, rows, left.depth_stride);
        Matrix<float>(upright, rows, block.depth, STRIDE).read(turned.view().transposed());
        block.left = upright;
        block.left_stride = STRIDE;
      }
      for (Index panel = 0; panel < right.even; ++panel, block.out += WIDTH, block.right += right.panel_stride) {
        amx::multiply(block, rows, 2);
      }
      block.right = right.odd_row(k);
      block.right_stride = right.odd_stride;
      for (Index vectors = right.odd; vectors > 0; vectors -= 2, block.out += WIDTH, block.right += WIDTH) {
        amx::multiply(block, rows, min(vectors, 2));
      }
    }
  }
  amx::release();
}
#endif

// out = left · right, or out += left · right. With PAIRS, each element of a factor is a word of two bfloat16 numbers.
template <class T, bool PAIRS = false>
void product(const Matrix<T>& out, const Factor<T>& left, const std::common_type_t<Panels<T>>& right,
             bool add = false) {
#if defined(__AVX512F__) && defined(FASTPROTO_AMX)
  if constexpr (PAIRS) {
    if (has_matrix_unit()) return product_by_amx(out, left, right, add);
  }
#endif
  const bool turned = left.depth_stride != 1;
  const Index most = turned ? 128 : 256,
              depth = left.depth <= most ? most : ceil_div(left.depth, ceil_div(left.depth, most));
  for (Index k = 0; left.rows > 0 && k < left.depth; k += depth, add = true) {
    Line<T> line = {out.data,
                    left.data + k * left.depth_stride,
                    right.data + k * right.row_stride,
                    out.stride,
                    turned ? left.depth_stride : left.row_stride,
                    right.row_stride,
                    right.panel_stride,
                    min(depth, left.depth - k),
                    0,
                    0,
                    0,
                    0,
                    add};
    Index panels = right.even;
    // With 32 registers, a tile over two panels loads least. So many panels stay in L2 while the rows go by.
    if constexpr (REGISTERS == 32 && !PAIRS) {
      constexpr Index PANELS_IN_CACHE = 12;
      for (Index count; (count = min(panels, PANELS_IN_CACHE) / 2 * 2) > 0; panels -= count) {
        product_panels<T, 4, PAIRS>(line, left, count / 2);
        line.out += count * Panels<T>::WIDTH;
        line.right += count * right.panel_stride;
      }
    }
    if (panels) product_panels<T, 2, PAIRS>(line, left, panels);
    if (!right.odd) continue;
    line.out += panels * Panels<T>::WIDTH;
    line.right = right.odd_row(k);
    line.right_stride = right.odd_stride;
    (right.odd == 3 ? product_panels<T, 3, PAIRS> : product_panels<T, 1, PAIRS>)(line, left, 1);
  }
}

// to = fromᵀ, with its rows padded by zeros.
template <class T>
void transpose(const Matrix<T>& to, const Matrix<T>& from) {
  to.read(from.view().transposed());
}

}  // namespace fastproto::ISA
