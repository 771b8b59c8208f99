// Lower bounds on squared distances, from products of bytes.
//
// With q = q̃ + e and c = c̃ + f, where q̃ and c̃ are the quantised vectors, q · c = q̃ · c̃ + e · c̃ + q · f. The first term
// is an exact sum of integers, and the others are at most ‖e‖ (‖c‖ + ‖f‖) + ‖q‖ ‖f‖.
#pragma once

#include "search/quantise.h"

namespace fastproto::ISA {

class ByteScreen {
 public:
  static constexpr int TILE_ROWS = 6 * REGISTERS / 16;
  static constexpr Index FEW = 8;    // fewer queries would leave most of a panel idle, so they are taken row by row
  static constexpr Index AHEAD = 4;  // rows between a prefetch and its use

  // `capacity`, the most prototypes in a block, is a multiple of TILE_ROWS.
  ByteScreen(const Matrix<float>& query, const float* centre, Index capacity)
      : Q(query.rows), D(query.columns), words(quantise::words_for(D)), centre(centre),
        run(extensions().byte_dots ? 256 : quantise::RUN / 4), runs(ceil_div(words, run)),
        panels(scratch_array<int32_t>(round_up(Q, WIDTH) * words)),
        starts(Matrix<int32_t>::zeros(runs, round_up(Q, WIDTH))), of_queries(Matrix<float>::zeros(quantise::FACTS, Q)),
        codes(capacity, words), facts(scratch_array<quantise::Facts>(capacity)), raw(Matrix<float>(1, D)[0]) {
    if (Q >= FEW)
      __builtin_memset(panels + Q / WIDTH * WIDTH * words, 0, (Q % WIDTH > 0) * WIDTH * words * sizeof *panels);
    for (Index q = 0; q < Q; ++q) add_query(query[q], q);
    if (Q >= FEW) __builtin_memset(codes.data, 128, capacity * codes.stride * sizeof *codes.data);
  }

  // Fills `dots` with the products of the codes, for `count` prototypes that have not been quantised yet.
  void multiply(const View& prototypes, Index count, const Matrix<float>& dots) const {
    for (Index i = 0; i < count; ++i) {
      load_row(raw, prototypes[i], D);
      facts[i] = quantise::row(raw, centre, D, quantise::PROTOTYPE, codes[i]);
    }
    if (Q < FEW) return row_by_row(count, dots, [&](Index i) INLINE_LAMBDA { return codes[min(i, count - 1)]; });
    multiply_codes(count, dots);
  }

  // The same, for stored codes and facts. Prototype i of the block is the stored row `row_of(i)`, which is
  // also asked for the AHEAD rows that will follow the block.
  template <class RowOf>
  void multiply(const View& stored_codes, const View& stored_facts, Index count, const Matrix<float>& dots,
                RowOf&& row_of) const {
    const auto codes_of = [&](Index i)
                              INLINE_LAMBDA { return reinterpret_cast<const int32_t*>(stored_codes[row_of(i)].data); };
    for (Index i = 0; i < count; ++i)
      facts[i] = *reinterpret_cast<const quantise::Facts*>(stored_facts[row_of(i)].data);
    if (Q < FEW) return row_by_row(count, dots, codes_of);
    for (Index i = 0; i < count; ++i) {
      const int32_t *row = codes_of(i), *ahead = codes_of(i + AHEAD);
      for (Index w = 0; w < words; w += LANES<int32_t>) {
        prefetch(reinterpret_cast<const char*>(ahead + w), 0);
        store(codes[i] + w, load(row + w));
      }
    }
    multiply_codes(count, dots);
  }

  // For prototype i of the block and a vector of queries, the most by which the distances can lie above their bounds.
  INLINE Vec<float> widths_of(Index i, Index q) const {
    const Vec<float> error = load(of_queries[1] + q), norm = load(of_queries[2] + q);
    const Vec<float> rounding = quantise::margin_for(D) * (norm * norm + facts[i].norm * facts[i].norm);
    return 4 * (error * facts[i].norm + norm * facts[i].error + rounding + quantise::underflow_for(D));
  }

  // For prototype i of the block, a function from a vector of queries and their dots to their bounds.
  INLINE auto bounds_of(Index i) const {
    const float *step = of_queries[0], *error = of_queries[1], *norm = of_queries[2], *square = of_queries[3];
    return [=, prototype = facts[i]](Index q, Vec<float> dots) INLINE_LAMBDA {
      Vec<float> bound = load(square + q) + prototype.square;
      bound = fma(load(error + q), splat(-2 * prototype.norm), bound);
      bound = fma(load(norm + q), splat(-2 * prototype.error), bound);
      return fma(load(step + q) * (-2 * prototype.step), dots, bound);
    };
  }

 private:
  static constexpr Index WIDTH = 2 * LANES<int32_t>;  // queries in a panel
  const Index Q, D, words;
  const float* const centre;
  const Index run, runs;  // words that are summed as integers; and how many such runs there are
  int32_t* const panels;  // the queries' codes: word by word for a panel of them, or query by query if they are few
  const Matrix<int32_t> starts;    // for each run and query, minus what the prototypes' offset adds to a sum
  const Matrix<float> of_queries;  // a row for each of their facts
  const Matrix<int32_t> codes;     // of a block of prototypes
  quantise::Facts* const facts;
  float* const raw;

  void add_query(const float* x, Index q) const {
    const bool whole_words = extensions().byte_dots;
    const auto& limits = Q < FEW       ? quantise::QUERY_FOR_ROWS
                         : whole_words ? quantise::QUERY
                                       : quantise::QUERY_FOR_HALVES;
    const quantise::Facts found = quantise::row(x, centre, D, limits, codes[0]);
    of_queries[0][q] = found.step;
    of_queries[1][q] = found.error;
    of_queries[2][q] = found.norm;
    of_queries[3][q] = found.square;
    const int8_t* bytes = reinterpret_cast<const int8_t*>(codes[0]);
    for (Index first = 0; first < words; first += run) {
      int32_t low = 0, high = 0;
      for (Index w = first; w < min(words, first + run); ++w) {
        panels[Q < FEW ? q * words + w : (q / WIDTH * words + w) * WIDTH + q % WIDTH] = codes[0][w];
        low -= 128 * (bytes[4 * w] + bytes[4 * w + 1]);
        high -= 128 * (bytes[4 * w + 2] + bytes[4 * w + 3]);
      }
      starts[first / run][q] = whole_words || Q < FEW ? low + high : int32_t(uint16_t(low) | uint32_t(high) << 16);
    }
  }

  void multiply_codes(Index count, const Matrix<float>& dots) const {
    for (Index q = 0; q < Q; q += WIDTH) {
      for (Index first = 0; first < words; first += run) {
        (extensions().byte_dots ? down_a_panel<true>
                                : down_a_panel<false>)(dots[0] + q, dots.stride, codes.data + first, codes.stride,
                                                       count, panels + q * words + first * WIDTH,
                                                       min(run, words - first), starts[first / run] + q, first > 0);
      }
    }
  }

  // Bound by reading the codes.
  template <class CodesOf>
  void row_by_row(Index count, const Matrix<float>& dots, CodesOf&& codes_of) const {
    constexpr Index SAFE = 1 << 13;  // words whose products cannot overflow a sum
    in_whole_groups<FEW - 1>(Q, [&](auto queries, Index) INLINE_LAMBDA {
      constexpr int RQ = queries;
      Index start[RQ] = {};
      for (Index r = 0; r < runs; ++r) UNROLL for (int q = 0; q < RQ; ++q) start[q] += starts[r][q];
      for (Index i = 0; i < count; ++i) {
        const int32_t *row = codes_of(i), *ahead = codes_of(i + AHEAD);
        Index dot[RQ] = {};
        for (Index first = 0; first < words; first += SAFE) {
          Words total[RQ] = {};
          for (Index w = first, end = min(words, first + SAFE); w < end; w += LANES<int32_t>) {
            prefetch(reinterpret_cast<const char*>(ahead + w), 0);
            const Words left = pinned(load(row + w));
            UNROLL for (int q = 0; q < RQ; ++q) total[q] +=
                sum_of_halves(half_byte_dots(left, load(panels + q * words + w)));
          }
          UNROLL for (int q = 0; q < RQ; ++q) dot[q] += sum(total[q]);
        }
        fill(dots[i], RQ, 0.f);
        UNROLL for (int q = 0; q < RQ; ++q) dots[i][q] = float(start[q] + dot[q]);
      }
    });
  }

  // One run of words, for a panel of queries and all rows. Not inlined, so that the registers are its own.
  template <bool WHOLE_WORDS>
  __attribute__((noinline)) static void down_a_panel(float* out, Index out_stride, const int32_t* left, Index stride,
                                                     Index rows, const int32_t* panel, Index depth,
                                                     const int32_t* start, bool add) {
    using Total = std::conditional_t<WHOLE_WORDS, Words, Shorts>;
    constexpr int L = LANES<int32_t>;
    for (; rows > 0; rows -= TILE_ROWS, out += TILE_ROWS * out_stride, left += TILE_ROWS * stride) {
      Total total[TILE_ROWS][2];
      UNROLL for (int i = 0; i < TILE_ROWS; ++i) {
        total[i][0] = Total(load(start));
        total[i][1] = Total(load(start + L));
      }
      const int32_t *a = left, *b = panel;
      _Pragma("GCC unroll 2") for (Index w = depth; w > 0; --w, ++a, b += WIDTH) {
        const Words queries[2] = {pinned(load(b)), pinned(load(b + L))};
        UNROLL for (int i = 0; i < TILE_ROWS; ++i) {
          const Words prototype = splat(a[i * stride]);
          UNROLL for (int j = 0; j < 2; ++j) {
            if constexpr (WHOLE_WORDS) total[i][j] = add_byte_dots(total[i][j], prototype, queries[j]);
            else total[i][j] = added(total[i][j], half_byte_dots(prototype, queries[j]));
          }
        }
      }
      UNROLL for (int i = 0; i < TILE_ROWS; ++i) {
        UNROLL for (int j = 0; j < 2; ++j) {
          float* at = out + i * out_stride + j * L;
          const Words whole = WHOLE_WORDS ? Words(total[i][j]) : sum_of_halves(Shorts(total[i][j]));
          const Vec<float> dots = __builtin_convertvector(whole, Vec<float>);
          store(at, add ? load(at) + dots : dots);
        }
      }
    }
  }
};

}  // namespace fastproto::ISA
