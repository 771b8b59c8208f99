// Turns working copies in float32 into the factors of a bfloat16 product, whose words each hold two numbers.
#pragma once

#include "simd/dot_instructions.h"
#include "blocks/product.h"

namespace fastproto::ISA {

// What is left of x when its nearest bfloat16 number has been taken from it so many times. Three such parts hold any
// float32.
INLINE Vec<float> after_parts(Vec<float> x, int taken) {
  for (; taken > 0; --taken) {
    const Vec<float> part = paired(Vec<float>{}, x);
    x = x == part ? Vec<float>{} : x - part;  // an infinity leaves nothing
  }
  return x;
}

// The factors of products as they are, or with PAIRS as words of two bfloat16 numbers. Along the depth of a product,
// position i shares its word with position i + half. `part` says which part of each number is packed.
template <class T, bool PAIRS>
struct Packing {
  static INLINE Index depth(Index n) { return PAIRS ? round_up(ceil_div(n, 2), LANES<T>) : n; }

  static Matrix<T> room(Index rows, Index columns) { return Matrix<T>(PAIRS ? rows : 0, columns); }

  // For a product whose depth runs along the rows of m.
  static INLINE Matrix<T> along_rows(const Matrix<T>& m, const Matrix<T>& room, int part = 0) {
    if constexpr (!PAIRS) {
      return m;
    } else {
      const Index half = depth(m.columns), last = (m.columns - 1) / LANES<T> * LANES<T>;
      const Bits<Vec<T>> inside = first_lanes<T>(m.columns - last);
      for (Index i = 0; i < m.rows; ++i) {
        const T* from = m[i];
        T* to = room[i];
        const Vec<T> tail = inside ? load(from + last) : Vec<T>{};
        const auto at = [&](Index j) INLINE_LAMBDA {
          return after_parts(j < last ? load(from + j) : j == last ? tail : Vec<T>{}, part);
        };
        for (Index j = 0; j < half; j += LANES<T>) store(to + j, paired(at(j), at(j + half)));
      }
      return {room.data, m.rows, half, room.stride};
    }
  }

  // For one whose depth runs down its columns.
  static INLINE Matrix<T> down_columns(const Matrix<T>& m, const Matrix<T>& room, int part = 0) {
    if constexpr (!PAIRS) {
      return m;
    } else {
      const Index half = depth(m.rows), rows = m.rows, columns = m.columns;
      for (Index i = 0; i < half; ++i) {
        T* to = room[i];
        for (Index j = 0; j < columns; j += LANES<T>) {
          const auto at = [&](Index row)
                              INLINE_LAMBDA { return row < rows ? after_parts(load(m[row] + j), part) : Vec<T>{}; };
          store(to + j, paired(at(i), at(i + half)));
        }
      }
      return {room.data, half, m.columns, room.stride};
    }
  }
};

// Products that are plain, or with `in_pairs` rounded to bfloat16 and packed as they come. That pays only with a matrix
// unit. `parts` is how many bfloat16 numbers stand for each number of the left factor; each part costs one more
// product.
template <class T>
class Multiplier {
 public:
  // No factor is larger than a × b, or b × a.
  Multiplier(bool in_pairs, Index a, Index b)
      : in_pairs(IS_FLOAT && in_pairs), left_room(scratch_array<T>(this->in_pairs * (a + 64) * (b + 64))),
        right_room(scratch_array<T>(this->in_pairs * (a + 64) * (b + 64))) {}

  // A right factor for many products. `repeat` says that the previous tile left it in place.
  Panels<T> panels_of(const View& view, Index depth, Index columns, bool repeat) const {
    if (!in_pairs) return {view, depth, columns, repeat};
    const Matrix<T> plain(view, depth, columns, repeat), room(Pack::depth(depth), columns);
    if (!repeat) Pack::down_columns(plain, room);
    return {room.view(), room.rows, columns, repeat};
  }

  // out = left · right, or out += left · right, where `right` is from `panels_of`.
  void times_panels(const Matrix<T>& out, const Matrix<T>& left, const Panels<T>& right, bool add = false,
                    int parts = 1) const {
    if (!in_pairs) return product(out, as_is(left), right, add);
    const Matrix<T> room = shaped(left_room, Pack::depth(left.columns));
    for (int part = 0; part < parts; ++part) {
      product<T, IS_FLOAT>(out, as_is(Pack::along_rows(left, room, part)), right, add || part > 0);
    }
  }

  void times(const Matrix<T>& out, const Matrix<T>& left, const Matrix<T>& right, bool add = false,
             int parts = 1) const {
    times_panels(out, left, as_right(right), add, parts);
  }

  // The same with leftᵀ.
  void transposed_times(const Matrix<T>& out, const Matrix<T>& left, const Matrix<T>& right, bool add = false,
                        int parts = 1) const {
    if (!in_pairs) return product(out, transposed(left), right, add);
    const Matrix<T> room = shaped(left_room, left.columns), packed = as_right(right);
    for (int part = 0; part < parts; ++part) {
      product<T, IS_FLOAT>(out, transposed(Pack::down_columns(left, room, part)), packed, add || part > 0);
    }
  }

 private:
  static constexpr bool IS_FLOAT = sizeof(T) == 4;
  using Pack = Packing<T, IS_FLOAT>;
  const bool in_pairs;
  T *const left_room, *const right_room;

  static Matrix<T> shaped(T* room, Index columns) { return {room, 0, columns, Matrix<T>::stride_for(columns)}; }

  Matrix<T> as_right(const Matrix<T>& m) const {
    return in_pairs ? Pack::down_columns(m, shaped(right_room, m.columns)) : m;
  }
};

// Whether a `Multiplier` gains by pairs for these operands of the tile.
template <class... Positions>
INLINE bool is_for_matrix_unit(const Tile& tile, Positions... operands) {
  return ((tile.operand[operands].dtype == DType::BF16) && ...) && tile.size['D'] > 2 * LANES<float> &&
         has_matrix_unit();
}

}  // namespace fastproto::ISA
