// The sum of the k best, or the log-sum-exp, of a query's similarities to each class's shots.
//
// A tile's queries are packed once, as the right factor of a product. The shots go by in the order of their classes, a
// block at a time, and a block's scores are reduced while they are in the cache. Bound by the product.
#pragma once

#include "blocks/nearest_shots.h"

namespace fastproto::ISA::class_scores {

// The operands after the metric are the order of the rows, where each class starts and ends in it, and K slots.
// Backward's part of the output, which may be absent, has K numbers for each class and query.
enum Forward { ORDER = INPUTS, STARTS, ENDS, SLOTS, OUT, OUT_SAVED };

constexpr Index SHOTS = 96;  // in a block

inline Tiling forward_tiling(const Sizes& size) {
  constexpr double CYCLES = 0.05;                      // of a product, which does not depend on N and K
  constexpr Index PACKED = 1 << 19, LISTED = 1 << 17;  // 2 MB of packed queries, and 1 MB for their best shots
  constexpr Index MOST_QUERIES = 512, CLASSES = 256;   // 512 KB of results
  const Index most = min(PACKED / size['D'], LISTED / size['K']);
  const Index queries = max(grains::PANEL, min(MOST_QUERIES, most / grains::PANEL * grains::PANEL));
  return {CYCLES / (size['N'] * size['K']), {{'Q', queries, grains::PANEL}, {'N', CLASSES, grains::ANY}}};
}

template <class T, class Reduction>
void forward(const Tile& tile) {
  constexpr bool PICKS = std::is_same_v<Reduction, Best<T>>;
  const View &query = tile.operand[QUERY], &support = tile.operand[SUPPORT], &starts = tile.operand[STARTS],
             &ends = tile.operand[ENDS];
  const View &out = tile.operand[OUT], &saved = tile.operand[OUT_SAVED];
  const Index* const order = reinterpret_cast<const Index*>(tile.operand[ORDER].data);
  const Index Q = tile.size['Q'], N = tile.size['N'], D = tile.size['D'];
  const Metric metric = metric_of(tile);
  const bool screens = PICKS && metric == Metric::SQDIST;
  const Reduction reduction(tile.size['K'], Q, factor_of<T>(tile), bool(saved));
  const NearestShots<T> nearest(query, Q, D, tile.size['K'], reduction.factor);

  // Only distances that are all measured read the queries as rows. The others need room for one panel's.
  const bool by_rows = metric == Metric::SQDIST && !screens;
  const Matrix<T> queries(by_rows ? Q : 3 * LANES<T>, D);
  const Panels<T> columns(by_rows ? 0 : D, Q);
  const auto read = [&](T* to, const View& row) INLINE_LAMBDA {
    read_compared(to, row, D, metric);
    return screens ? centre_row(to, nearest.centre, D) : T(0);
  };
  if (!tile.repeat[QUERY] && by_rows) queries.read(query);
  if (!tile.repeat[QUERY] && !by_rows) {
    fill(nearest.query_squares, Q, T(0));
    columns.read_columns(queries, [&](T* to, Index q) { nearest.query_squares[q] = read(to, query[q]); });
  }

  const Matrix<T> shots(SHOTS, D), scores(SHOTS, Q), results(N, Q);
  T* const shot_squares = scratch_array<T>(SHOTS);
  const Index last = integer_at(ends, N - 1);
  Index first = 0, end = 0;  // the places in `order` whose scores are held
  for (Index n = 0; n < N; ++n) {
    const Index start = integer_at(starts, n), stop = integer_at(ends, n);
    for (Index place = start; place < stop; place = min(end, stop)) {
      if (place >= end) {
        first = place;
        end = min(first + SHOTS, last);
        for (Index i = first; i < end; ++i) shot_squares[i - first] = read(shots[i - first], support[order[i]]);
        similarities(scores, shots.slice(0, end - first), queries, columns, screens ? Metric::DOT : metric);
      }
      const Matrix<T> block = scores.slice(place - first, min(end, stop) - place);
      if constexpr (PICKS) {
        if (screens)
          nearest.measure(block, shot_squares + (place - first), support, order + place, reduction, place - start);
      }
      if (!PICKS && tile.size['K'] > STATISTICS) block.write(saved[n].from(STATISTICS + place - start));
      reduction.add(block, place - start);
    }
    reduction.finish(results[n], saved[n], order + start, stop - start);
  }

  const Matrix<T> turned(LANES<T>, N);
  for (Index q = 0; q < Q; q += LANES<T>) {
    const Matrix<T> some = turned.slice(0, min(LANES<T>, Q - q));
    some.read(results.view().transposed().from(q));
    some.write(out.from(q));
  }
}

constexpr Kernel BEST = {"class_scores.best", "QD SD M S N N K -> QN NKQ", forward_tiling, forward<float, Best<float>>,
                         forward<double, Best<double>>};
constexpr Kernel LOGSUMEXP = {"class_scores.logsumexp", "QD SD M S N N K -> QN NKQ", forward_tiling,
                              forward<float, LogSumExp<float>>, forward<double, LogSumExp<double>>};

}  // namespace fastproto::ISA::class_scores
