// A convolution over tokens as a matrix product, for the kernels that begin with one.
#pragma once

#include "product.h"

namespace fastproto::ISA {

// A sentence's tokens end to end, between zeros and with zeros for the masked ones. A token's window is then a run
// of W · E numbers, and the windows are the rows of a matrix that is never built.
template <class T>
struct Windows {
  const Index length, E, W;
  T* const data;

  explicit Windows(const Sizes& size)
      : length(size['T']), E(size['E']), W(size['W']), data(scratch_array<T>((length + W - 1) * E + LANES<T>)) {}

  INLINE T* operator[](Index t) const { return data + t * E; }
  INLINE T* token(Index t) const { return data + (t + W / 2) * E; }
  INLINE Factor<T> rows(Index first, Index count) const { return {data + first * E, count, W * E, E, 1}; }

  void clear() const { __builtin_memset(data, 0, ((length + W - 1) * E + LANES<T>) * sizeof(T)); }

  void read(const View& x, const Kept& kept) const {
    clear();
    for (Index i = 0; i < kept.count; ++i) load_row(token(kept[i]), x[kept[i]], E);
  }

  // Adds to a window. What `values` holds past the window's end must be zero.
  INLINE void add(Index t, const T* values) const { add_row((*this)[t], values, W * E); }

  // Writes the kept tokens, and zeros for the others.
  void write(const View& out, const Kept& kept) const {
    for (Index t = 0, next = 0; out && t < length; ++t) {
      if (next < kept.count && kept[next] == t) ++next;
      else __builtin_memset(token(t), 0, E * sizeof(T));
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
Matrix<T> filter_rows(const View& weight, const Sizes& size, bool repeat) {
  const Matrix<T> rows(size['D'], size['W'] * size['E']);
  if (repeat) return rows;
  rows.clear();
  for (Index w = 0; w < size['W']; ++w) {
    for (Index d = 0; d < rows.rows; ++d) convert_row(rows[d] + w * size['E'], tap(weight, w)[d], size['E']);
  }
  return rows;
}

template <class T>
void write_filter_rows(const View& weight, const Matrix<T>& rows, const Sizes& size) {
  for (Index d = 0; weight && d < rows.rows; ++d) {
    for (Index w = 0; w < size['W']; ++w) store_row(tap(weight, w)[d], rows[d] + w * size['E'], size['E']);
  }
}

}  // namespace fastproto::ISA
