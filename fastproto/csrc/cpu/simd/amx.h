// The product of bfloat16 pairs on Intel's matrix unit, AMX.
//
// It has eight tile registers of 16 rows by 16 words. Here 0 to 3 hold a block of sums that is two tiles high and two
// wide, 4 and 5 the left factor, and 6 and 7 the right one. The instructions are written in assembly, so that the
// AVX-512 build serves CPUs with and without them.
#pragma once

#include "blocks/matrix.h"

#if defined(__AVX512F__) && defined(FASTPROTO_AMX)

namespace fastproto::ISA::amx {

constexpr Index SIDE = 16;  // of a tile

template <int TILE>
INLINE void load_tile(const float* from, Index stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(TILE) : "memory");
}

template <int TILE>
INLINE void store_tile(float* to, Index stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(stride), "i"(TILE) : "memory");
}

template <int TILE>
INLINE void start_sum(const float* from, Index stride, bool add) {
  if (add) load_tile<TILE>(from, stride);
  else asm volatile("tilezero %%tmm%c0" : : "i"(TILE));
}

template <int SUM, int LEFT, int RIGHT>
INLINE void add_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(SUM), "i"(LEFT), "i"(RIGHT));
}

// Shapes the tiles for a block of 1 to 32 rows.
INLINE void configure(Index rows) {
  struct alignas(64) {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {};
  } shapes;
  shapes.rows[0] = shapes.rows[1] = shapes.rows[4] = uint8_t(min(rows, SIDE));
  shapes.rows[2] = shapes.rows[3] = shapes.rows[5] = uint8_t(max(rows - SIDE, 1));
  shapes.rows[6] = shapes.rows[7] = SIDE;
  asm volatile("ldtilecfg %0" : : "m"(shapes));
}

INLINE void release() { asm volatile("tilerelease"); }

// Each matrix has its rows `stride` words apart. The depth is a multiple of SIDE.
struct Block {
  float* out;
  const float *left, *right;
  Index out_stride, left_stride, right_stride, depth;
  bool add;
};

template <bool IS_TALL, bool IS_WIDE>
INLINE void multiply(const Block& block) {
  float *const upper = block.out, *const lower = block.out + SIDE * block.out_stride;
  const Index out_stride = block.out_stride, left_stride = block.left_stride, right_stride = block.right_stride;
  start_sum<0>(upper, out_stride, block.add);
  if (IS_WIDE) start_sum<1>(upper + SIDE, out_stride, block.add);
  if (IS_TALL) start_sum<2>(lower, out_stride, block.add);
  if (IS_TALL && IS_WIDE) start_sum<3>(lower + SIDE, out_stride, block.add);

  const float *left = block.left, *right = block.right;
  for (Index k = block.depth; k > 0; k -= SIDE, left += SIDE, right += SIDE * right_stride) {
    load_tile<4>(left, left_stride);
    load_tile<6>(right, right_stride);
    add_product<0, 4, 6>();
    if (IS_WIDE) {
      load_tile<7>(right + SIDE, right_stride);
      add_product<1, 4, 7>();
    }
    if (IS_TALL) {
      load_tile<5>(left + SIDE * left_stride, left_stride);
      add_product<2, 5, 6>();
    }
    if (IS_TALL && IS_WIDE) add_product<3, 5, 7>();
  }

  store_tile<0>(upper, out_stride);
  if (IS_WIDE) store_tile<1>(upper + SIDE, out_stride);
  if (IS_TALL) store_tile<2>(lower, out_stride);
  if (IS_TALL && IS_WIDE) store_tile<3>(lower + SIDE, out_stride);
}

// For the rows that the tiles are shaped for, and one or two vectors of columns.
inline void multiply(const Block& block, Index rows, Index vectors) {
  if (rows > SIDE) vectors == 2 ? multiply<true, true>(block) : multiply<true, false>(block);
  else vectors == 2 ? multiply<false, true>(block) : multiply<false, false>(block);
}

}  // namespace fastproto::ISA::amx

#endif
