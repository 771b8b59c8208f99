// The matrix product of a tile's working copies, for kernels that fuse one with other work.
#pragma once

#include "matrix.h"

namespace fastproto::ISA {

// A product's left factor is read one number at a time, so it may be transposed for free.
template <class T>
struct Factor {
  const T* data;
  Index rows, depth, row_stride, depth_stride;
};

template <class T>
INLINE Factor<T> as_is(const Matrix<T>& m) { return {m.data, m.rows, m.columns, m.stride, 1}; }

template <class T>
INLINE Factor<T> transposed(const Matrix<T>& m) { return {m.data, m.columns, m.rows, 1, m.stride}; }

// R rows by V vectors of the result. Not inlined, so that the registers are its own.
template <class T, int R, int V, bool TRANSPOSED>
__attribute__((noinline)) void product_tile(T* out, Index out_stride, const T* left, Index left_stride, const T* right,
                                            Index right_stride, Index depth, bool add) {
  Vec<T> total[R][V] = {};
  _Pragma("GCC unroll 2") for (Index k = 0; k < depth; ++k, left += TRANSPOSED ? left_stride : 1, right += right_stride) {
    Vec<T> b[V];
    UNROLL for (int j = 0; j < V; ++j) b[j] = pinned(load(right + j * LANES<T>));
    UNROLL for (int i = 0; i < R; ++i) {
      const Vec<T> a = splat(left[TRANSPOSED ? i : i * left_stride]);
      UNROLL for (int j = 0; j < V; ++j) total[i][j] = fma(a, b[j], total[i][j]);
    }
  }
  UNROLL for (int i = 0; i < R; ++i) {
    UNROLL for (int j = 0; j < V; ++j) {
      T* at = out + i * out_stride + j * LANES<T>;
      store(at, add ? total[i][j] + load(at) : total[i][j]);
    }
  }
}

// out = left · right, or out += left · right. A panel of `right` stays in L1 while the rows of `left` go by.
template <class T>
void product(const Matrix<T>& out, const Factor<T>& left, const Matrix<T>& right, bool add = false) {
  constexpr Index DEPTH = 256;
  for (Index k = 0; k < left.depth; k += DEPTH, add = true) {
    const Index depth = min(DEPTH, left.depth - k);
    in_whole_groups<2>(ceil_div(right.columns, LANES<T>), [&](auto vectors, Index v) INLINE_LAMBDA {
      in_whole_groups<6 * REGISTERS / 16>(left.rows, [&](auto rows, Index i) INLINE_LAMBDA {
        const bool turned = left.depth_stride != 1;
        (turned ? product_tile<T, rows, vectors, true> : product_tile<T, rows, vectors, false>)(
            out[i] + v * LANES<T>, out.stride, left.data + i * left.row_stride + k * left.depth_stride,
            turned ? left.depth_stride : left.row_stride, right[k] + v * LANES<T>, right.stride, depth, add);
      });
    });
  }
}

// to = fromᵀ, with its rows padded by zeros.
template <class T>
void transpose(const Matrix<T>& to, const Matrix<T>& from) {
  to.read({reinterpret_cast<char*>(from.data), {sizeof(T), Index(from.stride * sizeof(T))}, DTYPE<T>, false});
}

}  // namespace fastproto::ISA
