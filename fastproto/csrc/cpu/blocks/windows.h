// A convolution over tokens as a matrix product, for the kernels that begin with one.
#pragma once

#include "blocks/product.h"

namespace fastproto::ISA {

// A stretch of a sentence's tokens end to end, with zeros for the masked ones and beyond the ends. A token's window is
// then a run of W · E numbers, and the windows are the rows of a matrix that is never built. Tokens may instead lie a
// wider `pitch` apart, which aligns them.
template <class T>
struct Windows {
  const Index length, E, W, pitch;
  const Index before = (W - 1) / 2;  // tokens of a window that precede its own; an even one has one more after it
  T* const data;
  Index first = 0, end = 0;  // the tokens whose windows are held

  Windows(const Sizes& size, Index pitch, Index capacity)
      : length(size['T']), E(size['E']), W(size['W']), pitch(pitch),
        data(scratch_array<T>((capacity + W - 1) * pitch + LANES<T>)) {}

  INLINE T* operator[](Index t) const { return data + (t - first) * pitch; }
  INLINE T* token(Index t) const { return (*this)[t + before]; }
  INLINE Factor<T> rows() const { return {data, end - first, W * pitch, pitch, 1}; }

  void clear(Index from, Index to) {
    first = from;
    end = to;
    __builtin_memset(data, 0, ((end - first + W - 1) * pitch + LANES<T>)*sizeof(T));
  }

  void read(const View& x, const View& mask, Index from, Index to) {
    clear(from, to);
    for (Index t = max(from - before, 0); t < min(to + W / 2, length); ++t) {
      if (is_kept(mask, t)) load_row(token(t), x[t], E);
    }
  }

  // Adds to a window. What `values` holds past the window's end must be zero.
  INLINE void add(Index t, const T* values) const { add_row((*this)[t], values, W * pitch); }

  // Writes some of the tokens, with zeros for the masked ones.
  void write(const View& out, const View& mask, Index from, Index to) const {
    for (Index t = from; out && t < to; ++t) {
      if (!is_kept(mask, t)) __builtin_memset(token(t), 0, E * sizeof(T));
      store_row(out[t], token(t), E);
    }
  }
};

// The D × E matrix of one tap of a weight D × E × W.
INLINE View tap(const View& weight, Index w) {
  return {weight.data + w * weight.stride[2], {weight.stride[0], weight.stride[1]}, weight.dtype, weight.add};
}

// The weight as the right factor of the windows: W · E rows, and a column for each filter.
template <class T>
Panels<T> filter_columns(const View& weight, const Sizes& size, bool repeat) {
  const Panels<T> panels(size['W'] * size['E'], size['D']);
  for (Index w = 0; !repeat && w < size['W']; ++w) panels.read(tap(weight, w).transposed(), w * size['E'], size['E']);
  return panels;
}

// The weight with a row for each filter, in the order of a window and padded with zeros.
template <class T>
Matrix<T> filter_rows(const View& weight, const Sizes& size, Index pitch, bool repeat) {
  const Matrix<T> rows(size['D'], size['W'] * pitch);
  if (repeat) return rows;
  rows.clear();
  for (Index w = 0; w < size['W']; ++w) {
    for (Index d = 0; d < rows.rows; ++d) convert_row(rows[d] + w * pitch, tap(weight, w)[d], size['E']);
  }
  return rows;
}

template <class T>
void write_filter_rows(const View& weight, const Matrix<T>& rows, const Sizes& size, Index pitch) {
  for (Index d = 0; weight && d < rows.rows; ++d) {
    for (Index w = 0; w < size['W']; ++w) store_row(tap(weight, w)[d], rows[d] + w * pitch, size['E']);
  }
}

}  // namespace fastproto::ISA
