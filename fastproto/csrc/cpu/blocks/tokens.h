// Streaming a sentence's kept tokens from memory, for the pooling kernels.
//
// Tokens are read in order, which is faster than several abreast, and prefetched, since the hardware cannot foresee
// the jumps over padding.
#pragma once

#include "blocks/matrix.h"

namespace fastproto::ISA {

// Tokens summed in T before the sum moves to double, so that its error does not grow with their number.
constexpr Index RUN = 64;

// How the pooling kernels are tiled. A row of 4 KB stays in L1, and threads share it out in runs of four cache lines.
constexpr double POOLING_CYCLES = 0.4;
constexpr Cut POOLED_FEATURES = {'D', 1024, 4 * grains::VECTOR};

// A tile's tokens, of shape T × D.
template <class T>
struct Tokens {
  static constexpr int OPERAND = 0;  // they come first in every pooling kernel's signature
  static constexpr Index AHEAD = 4;  // tokens between a prefetch and its use
  const View x;
  const Index D, next_tile;
  // Where the last vector of a row starts. It overlaps the one before, so a kernel gathers it apart and stores it last.
  const Index last;
  T* const buffer;
  double* const wide = Matrix<double>(1, D)[0];

  explicit Tokens(const Tile& tile)
      : x(tile.operand[OPERAND]), D(tile.size['D']), next_tile(tile.next[OPERAND]), last(max(D - LANES<T>, 0)),
        buffer(Matrix<T>(1, D)[0]) {}

  // For token kept[i] of `count`: calls body(d, vector) for every d below `last`, and returns the vector at `last`.
  template <class Body>
  INLINE Vec<T> visit(const Index* kept, Index i, Index count, Body&& body) const {
    const View token = x[kept[i]];
    const Index ahead =
        i + AHEAD < count ? kept[i + AHEAD] * x.stride[0] : next_tile + (i + AHEAD - count) * x.stride[0];
    const char* base = x.data;
    const auto run = [&](auto read) INLINE_LAMBDA {
      for (Index d = 0, end = last, step = x.stride[1]; d < end; d += LANES<T>) {
        prefetch(base, ahead + d * step);
        body(d, pinned(read(d)));
      }
      return read(last);
    };
    if constexpr (sizeof(T) == 4) {
      if (token.dtype == DType::BF16 && token.stride[0] == 2 && D >= LANES<T>) {
        return run([row = reinterpret_cast<const BFloat16*>(token.data)](Index d)
                       INLINE_LAMBDA { return load_widened(row + d); });
      }
    }
    const bool in_place = is_dense<T>(token) && D >= LANES<T>;
    if (!in_place) load_row(buffer, token, D);
    const T* row = in_place ? reinterpret_cast<const T*>(token.data) : buffer;
    return run([row](Index d) INLINE_LAMBDA { return load(row + d); });
  }

  // Calls sum_run(first, count), which sets `total`, for each run of the tokens, and leaves the whole sum in `total`.
  template <class SumRun>
  INLINE void sum_in_runs(Index count, T* total, SumRun&& sum_run) const {
    if (count <= RUN) return sum_run(0, count);
    fill(wide, D, 0.0);
    for (Index first = 0; first < count; first += RUN) {
      sum_run(first, min(RUN, count - first));
      for (Index d = 0; d < D; ++d) wide[d] += total[d];
    }
    for (Index d = 0; d < D; ++d) total[d] = T(wide[d]);
  }
};

}  // namespace fastproto::ISA
