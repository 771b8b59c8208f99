// Dense working copies of a tile's operands.
#pragma once

#include "simd/convert.h"

namespace fastproto::ISA {

template <class T>
INLINE T* scratch_array(Index count) {
  return static_cast<T*>(scratch(count * sizeof(T)));
}

#if defined(__AVX2__)
// Four floats from each of several addresses, `step` bytes apart.
INLINE Vec<float> load_quads(const char* from, Index step) {
  const auto quad = [&](int i) INLINE_LAMBDA { return _mm_loadu_ps(reinterpret_cast<const float*>(from + i * step)); };
#if defined(__AVX512F__)
  const __m512 half = _mm512_insertf32x4(_mm512_castps128_ps512(quad(0)), quad(1), 1);
  return _mm512_insertf32x4(_mm512_insertf32x4(half, quad(2), 2), quad(3), 3);
#else
  return _mm256_insertf128_ps(_mm256_castps128_ps256(quad(0)), quad(1), 1);
#endif
}

// load_row for four rows of a transposed view, whose columns are dense, in 4 × 4 blocks. Needs n >= 4.
inline void read_turned(float* to, Index stride, const View& view, Index n) {
  const char* from = view.data;
  const Index step = view.stride[1];
  UNROLL for (int i = 0; i < 4; ++i) store(to + i * stride + (n - 1) / LANES<float> * LANES<float>, Vec<float>{});
  Index next = 0;
  for (; next + LANES<float> <= n; next += LANES<float>) {  // a block in each quarter or half of a vector
    Vec<float> block[4];
    UNROLL for (int i = 0; i < 4; ++i) block[i] = load_quads(from + (next + i) * step, 4 * step);
    UNROLL for (int round = 0; round < 2; ++round) {
      const Vec<float> a = block[0], b = block[1], c = block[2], d = block[3];
      block[0] = INTRINSIC(unpacklo_ps)(a, c);
      block[1] = INTRINSIC(unpackhi_ps)(a, c);
      block[2] = INTRINSIC(unpacklo_ps)(b, d);
      block[3] = INTRINSIC(unpackhi_ps)(b, d);
    }
    UNROLL for (int i = 0; i < 4; ++i) store(to + i * stride + next, block[i]);
  }
  for (; next < n; next += 4) {
    const Index j = min(next, n - 4);
    __m128 block[4];
    UNROLL for (int i = 0; i < 4; ++i) block[i] = _mm_loadu_ps(reinterpret_cast<const float*>(from + (j + i) * step));
    _MM_TRANSPOSE4_PS(block[0], block[1], block[2], block[3]);
    UNROLL for (int i = 0; i < 4; ++i) _mm_storeu_ps(to + i * stride + j, block[i]);
  }
}
#endif

// A matrix in scratch memory. Its rows are aligned and padded to whole vectors, so kernels have no ragged tail
// along them.
template <class T>
struct Matrix {
  Index rows, columns;
  Index stride;
  T* data;

  // An odd number of cache lines, so that a column spreads over all cache sets.
  static INLINE Index stride_for(Index columns) {
    return (ceil_div(columns * sizeof(T), CACHE_LINE) | 1) * (CACHE_LINE / sizeof(T));
  }

  Matrix(Index rows, Index columns)
      : rows(rows), columns(columns), stride(stride_for(columns)), data(scratch_array<T>(rows * stride)) {}

  // Memory that is already there. The stride must hold the columns in whole vectors.
  Matrix(T* data, Index rows, Index columns, Index stride) : rows(rows), columns(columns), stride(stride), data(data) {}

  // A copy of a two-dimensional view, padded with zeros. `repeat` says that the previous tile left it in place.
  Matrix(const View& view, Index rows, Index columns, bool repeat = false) : Matrix(rows, columns) {
    if (view && !repeat) read(view);
  }

  static Matrix zeros(Index rows, Index columns) {
    const Matrix matrix(rows, columns);
    matrix.clear();
    return matrix;
  }

  INLINE T* operator[](Index row) const { return data + row * stride; }

  // `count` rows of this matrix, not copied.
  INLINE Matrix slice(Index first, Index count) const {
    Matrix part = *this;
    part.data += first * stride;
    part.rows = count;
    return part;
  }

  INLINE View view() const {
    return {reinterpret_cast<char*>(data), {Index(stride * sizeof(T)), sizeof(T)}, DTYPE<T>, false};
  }

  void clear() const { __builtin_memset(data, 0, rows * stride * sizeof(T)); }

  void read(const View& view) const {
    Index i = 0;
#if defined(__AVX2__)
    if constexpr (sizeof(T) == 4) {
      if (is_dense<T>(view) && !is_dense<T>(view[0]) && columns >= 4) {
        for (; i + 4 <= rows; i += 4) read_turned((*this)[i], stride, view.from(i), columns);
      }
    }
#endif
    for (; i < rows; ++i) load_row((*this)[i], view[i], columns);
  }

  void write(const View& view) const {
    if (view && is_dense<T>(view[0])) return write_dense(view.data, view.stride[0], view.add);
    for (Index i = 0; view && i < rows; ++i) store_row(view[i], (*this)[i], columns);
  }

 private:
  // For short rows, a call of store_row would take longer than its work.
  void write_dense(char* out, Index step, bool add) const {
    const Index n = columns;
    for (Index i = 0; i < rows; ++i, out += step) {
      T* __restrict to = reinterpret_cast<T*>(out);
      const T* __restrict from = (*this)[i];
      Index j = 0;
      if (!add) copy(to, from, n);
      for (; add && j + LANES<T> <= n; j += LANES<T>) store(to + j, load(to + j) + load(from + j));
      for (; add && j < n; ++j) to[j] += from[j];
    }
  }
};

template <class T>
INLINE void fill(T* row, Index n, T value) {
  for (Index i = 0; i < n; i += LANES<T>) store(row + i, splat(value));
}

template <class T>
INLINE void add_row(T* to, const T* from, Index n) {
  for (Index i = 0; i < n; i += LANES<T>) store(to + i, load(to + i) + load(from + i));
}

// A copy of a one-dimensional view, or zeros if it is absent.
template <class T>
INLINE T* read_row(const View& view, Index n) {
  T* row = Matrix<T>(1, n)[0];
  view ? load_row(row, view, n) : fill(row, n, T(0));
  return row;
}

// The positions that a mask keeps, in order.
struct Kept {
  Index* at;
  Index count = 0;

  explicit Kept(Index capacity) : at(scratch_array<Index>(capacity)) {}
  Kept(Index* at, Index count) : at(at), count(count) {}
  Kept(const View& mask, Index n) : Kept(n) { read(mask, n); }

  void read(const View& mask, Index n) {
    Index found = 0;
    for (Index i = 0; i < n; ++i) {
      at[found] = i;
      found += is_kept(mask, i);
    }
    count = found;
  }

  INLINE Index operator[](Index i) const { return at[i]; }

  // Writes the rows of a packed matrix to the kept rows of an n-row output, and `zeros` to the others.
  template <class T>
  void scatter(const View& output, Index n, const Matrix<T>& packed, const T* zeros) const {
    for (Index i = 0, next = 0; output && i < n; ++i) {
      if (next < count && at[next] == i) store_row(output[i], packed[next++], packed.columns);
      else if (!output.add) store_row(output[i], zeros, packed.columns);
    }
  }
};

}  // namespace fastproto::ISA
