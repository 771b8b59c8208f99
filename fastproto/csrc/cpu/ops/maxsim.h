// Over a query's kept tokens, the sum of each one's k best similarities to a class's kept tokens.
//
// The kept tokens of a tile's queries are packed once, as the right factor of a product. The classes' kept tokens go by
// a block at a time, and a block's scores are reduced while they are in the cache. Bound by the product.
#pragma once

#include "blocks/nearest_shots.h"
#include "blocks/token_rows.h"

namespace fastproto::ISA::maxsim {

enum Forward { OUT = INPUTS, OUT_WINNERS };

constexpr Index BLOCK = 96;  // of the classes' tokens

inline Tiling forward_tiling(const Sizes& size) {
  constexpr double CYCLES = 0.04;                      // of a product, which does not depend on K
  constexpr Index PACKED = 1 << 18, LISTED = 1 << 17;  // 1 MB of packed tokens, and 1 MB for their best scores
  constexpr Index MOST_TOKENS = 512, CLASS_TOKENS = 1 << 13;
  const Index tokens = max(grains::PANEL, min(MOST_TOKENS, min(PACKED / size['D'], LISTED / size['K'])));
  return {CYCLES / size['K'],
          {{'Q', max(1, tokens / size['A']), grains::ANY},
           {'A', tokens, grains::PANEL},
           {'N', max(1, CLASS_TOKENS / size['B']), grains::ANY}}};
}

// The sum of a run of a row. It may read one vector past the run.
template <class T>
INLINE T sum_of_run(const T* from, Index count) {
  using Number = Lane<Bits<Vec<T>>>;
  Vec<Number> lanes;
  UNROLL for (int i = 0; i < LANES<T>; ++i) lanes[i] = i;
  Vec<T> total = {};
  for (Index i = 0; i < count; i += LANES<T>) total += lanes < Number(count - i) ? load(from + i) : Vec<T>{};
  return sum(total);
}

// Writes what one class gives each query. `best` has seen the class's `count` tokens, whose positions are listed.
template <class T>
void finish_class(const Tile& tile, Index n, const TokenRows& queries, const class_scores::Best<T>& best,
                  const Index* positions, Index count, T* of_tokens, T* totals) {
  const View& winners = tile.operand[OUT_WINNERS];
  best.finish(of_tokens, View{}, positions, count);
  for (Index q = 0; q < queries.sentences; ++q) {
    const Index start = queries.starts[q], stop = queries.starts[q + 1];
    totals[q] = count ? sum_of_run(of_tokens + start, stop - start) : -INF<T>;
    for (Index slot = 0; winners && slot < best.k; ++slot) {
      Winner* const to = winners_at(winners, q, n, 0) + slot;
      const auto* const places = best.places[slot];
      for (Index row = start; row < stop; ++row) {
        to[queries.positions[row] * best.k] = slot < count ? Winner(positions[places[row]]) : -1;
      }
    }
  }
  store_row(tile.operand[OUT].transposed()[n], totals, queries.sentences);
}

template <class T>
void forward(const Tile& tile) {
  const View &query = tile.operand[QUERY], &support = tile.operand[SUPPORT];
  const Index D = tile.size['D'], k = tile.size['K'];
  const Metric metric = class_scores::metric_of(tile);
  const bool screens = metric == Metric::SQDIST, repeat = tile.repeat[QUERY] && tile.repeat[QUERY_MASK];
  const TokenRows queries(tile.operand[QUERY_MASK], tile.size['Q'], tile.size['A'], repeat);
  const Index width = queries.count();

  // Distances are measured from the tokens' rows.
  const Matrix<T> query_rows(screens ? width : 0, D), buffer(3 * LANES<T>, D);
  for (Index i = 0; !repeat && i < query_rows.rows; ++i) load_row(query_rows[i], queries.of(query, i), D);
  const class_scores::Best<T> best(k, width, screens ? -1 : 1, bool(tile.operand[OUT_WINNERS]));
  const class_scores::NearestShots<T> nearest(query_rows.rows ? query_rows.view() : View{}, width, D, k, best.factor);
  const auto read = [&](T* to, const View& row) INLINE_LAMBDA {
    class_scores::read_compared(to, row, D, metric);
    return screens ? class_scores::centre_row(to, nearest.centre, D) : T(0);
  };
  const Panels<T> columns(D, width);
  if (!repeat) {
    fill(nearest.query_squares, width, T(0));
    columns.read_columns(buffer, [&](T* to, Index i) { nearest.query_squares[i] = read(to, queries.of(query, i)); });
  }

  const TokenRows classes(tile.operand[SUPPORT_MASK], tile.size['N'], tile.size['B']);
  const Matrix<T> tokens(BLOCK, D), scores(BLOCK, width);
  T *const squares = scratch_array<T>(BLOCK), *const totals = scratch_array<T>(queries.sentences);
  T* const of_tokens = Matrix<T>::zeros(1, width + LANES<T>)[0];
  Index first = 0, end = 0;  // the rows whose scores are held
  for (Index n = 0; n < classes.sentences; ++n) {
    const Index start = classes.starts[n], stop = classes.starts[n + 1];
    for (Index row = start; width && row < stop; row = min(end, stop)) {
      if (row >= end) {
        first = row;
        end = min(first + BLOCK, classes.count());
        for (Index i = first; i < end; ++i) squares[i - first] = read(tokens[i - first], classes.of(support, i));
        product(scores, as_is(tokens.slice(0, end - first)), columns);
      }
      const Matrix<T> block = scores.slice(row - first, min(end, stop) - row);
      if (screens)
        nearest.measure(block, squares + (row - first), support[n], classes.positions + row, best, row - start);
      best.add(block, row - start);
    }
    finish_class(tile, n, queries, best, classes.positions + start, stop - start, of_tokens, totals);
  }
}

constexpr Kernel FORWARD = {"maxsim.forward", "QAD NBD M QA NB K -> QN QNA", forward_tiling, forward<float>,
                            forward<double>};

}  // namespace fastproto::ISA::maxsim
