// The gradients of class_scores.
//
// After a sum of the k best, only the winning pairs count: one kernel gathers each query's shots, and another each
// shot's queries. After a log-sum-exp, every pair counts, and its weight comes from its score, which is found
// again unless forward saved it.
#pragma once

#include "blocks/similarity.h"
#include "simd/vec_math.h"

namespace fastproto::ISA::class_scores {

// SAVED is forward's OUT_SAVED. The kernel for the queries of the k best takes no labels.
enum Backward { SAVED = INPUTS, GRAD_OUT, LABELS };
enum BestQueryGradient { BEST_GRAD_QUERY = GRAD_OUT + 1 };
enum BestShotGradient { ROW_NUMBERS = LABELS + 1, BEST_GRAD_SUPPORT };
enum LogSumExpGradients { PLACES = LABELS + 1, GRAD_QUERY, GRAD_SUPPORT };  // PLACES are the rows' within their classes

constexpr double GATHERING_CYCLES = 0.5;  // for a winning pair; they are divided by S, since no other shot is read

// The gradients of some rows, as sums over their partners on the other side.
template <class T>
struct Gathered {
  const Index D;
  const Metric metric;
  const T scale;
  const Matrix<T> own, totals, partner{1, D};
  T* const lengths;
  // For the cosine, the lengths of the partners that were met last, each in the slot of its number's lowest bits.
  static constexpr Index SLOTS = 256;
  Index* const numbers = scratch_array<Index>(SLOTS);
  T* const partner_lengths = scratch_array<T>(SLOTS);

  Gathered(const Tile& tile, Index rows)
      : D(tile.size['D']), metric(metric_of(tile)), scale(T(tile.scalar)), own(rows, D), totals(rows, D),
        lengths(scratch_array<T>(rows)) {
    if (metric == Metric::COSINE) fill(numbers, SLOTS, Index(-1));
  }

  void start(Index i, const View& row) const {
    if (metric != Metric::DOT) lengths[i] = read_compared(own[i], row, D, metric);
    fill(totals[i], D, T(0));
  }

  INLINE T length_of_partner(const View& row, Index number) const {
    const Index slot = number & (SLOTS - 1);
    if (numbers[slot] != number) {
      numbers[slot] = number;
      load_row(partner[0], row, D);
      partner_lengths[slot] = length_of(partner[0], D);
    }
    return partner_lengths[slot];
  }

  // A dense partner is read where it lies. Its last vector overlaps the one before, so that sum is found first.
  INLINE void add(Index i, const View& partners, Index number, T grad) const {
    const View row = partners[number];
    const T divisor = metric == Metric::COSINE ? length_of_partner(row, number) : 1;
    const bool in_place = is_dense<T>(row) && D >= LANES<T>;
    if (!in_place) load_row(partner[0], row, D);
    const T *const from = in_place ? reinterpret_cast<const T*>(row.data) : partner[0], *const self = own[i];
    T* const to = totals[i];
    const auto add_terms = [&](Vec<T> weight, auto term) INLINE_LAMBDA {
      const Index last = max(D - LANES<T>, 0);
      const Vec<T> last_sum = fma(weight, term(last), load(to + last));
      for (Index d = 0; d < last; d += LANES<T>) store(to + d, fma(weight, term(d), load(to + d)));
      store(to + last, last_sum);
    };
    if (metric == Metric::SQDIST) {
      add_terms(splat(2 * scale * grad), [=](Index d) INLINE_LAMBDA { return load(from + d) - load(self + d); });
    } else {
      add_terms(splat(scale * grad / divisor), [=](Index d) INLINE_LAMBDA { return load(from + d); });
    }
  }

  void finish(Index i, const View& out) const {
    if (metric == Metric::COSINE) undo_normalising(totals[i], own[i], lengths[i], D);
    store_row(out, totals[i], D);
  }
};

inline Tiling query_tiling(const Sizes& size) {
  constexpr Index QUERIES = 16, CLASSES = 256;  // 16 KB of the result's gradient
  return {GATHERING_CYCLES / size['S'], {{'Q', QUERIES, QUERIES / 2}, {'N', CLASSES, grains::VECTOR}}};
}

template <class T>
void best_query_gradient(const Tile& tile) {
  const View &query = tile.operand[QUERY], &support = tile.operand[SUPPORT], &winners = tile.operand[SAVED],
             &out = tile.operand[BEST_GRAD_QUERY];
  const Index Q = tile.size['Q'], N = tile.size['N'];
  const Matrix<T> grad(tile.operand[GRAD_OUT], Q, N);
  const Gathered<T> gradients(tile, Q);
  for (Index q = 0; q < Q; ++q) gradients.start(q, query[q]);
  for (Index n = 0; n < N; ++n) {
    for (Index slot = 0; slot < tile.size['K']; ++slot) {
      for (Index q = 0; q < Q; ++q) {
        const Index row = integer_at(winners[n][slot], q);
        if (row >= 0) gradients.add(q, support, row, grad[q][n]);
      }
    }
  }
  for (Index q = 0; q < Q; ++q) gradients.finish(q, out[q]);
}

inline Tiling shot_tiling(const Sizes& size) {
  constexpr Index NUMBERS = 1 << 17, MOST_SHOTS = 1024;  // 1 MB for the shots and their gradients
  constexpr Index QUERIES = 4096;                        // 16 KB of one class's gradients
  const Index shots = max(grains::VECTOR, min(MOST_SHOTS, NUMBERS / size['D']));
  return {GATHERING_CYCLES / size['S'], {{'S', shots, grains::VECTOR}, {'Q', QUERIES, grains::PANEL}}};
}

// A tile's shots are a run of the rows as they came. It looks for them among the winners of their own classes.
template <class T>
void best_shot_gradient(const Tile& tile) {
  const View &query = tile.operand[QUERY], &support = tile.operand[SUPPORT], &winners = tile.operand[SAVED],
             &labels = tile.operand[LABELS];
  const View& out = tile.operand[BEST_GRAD_SUPPORT];
  const Index Q = tile.size['Q'], S = tile.size['S'], first_row = integer_at(tile.operand[ROW_NUMBERS], 0);
  const Gathered<T> gradients(tile, S);
  T* const grad = Matrix<T>(1, Q)[0];
  bool* const has_won = scratch_array<bool>(S);
  bool* const is_done = scratch_array<bool>(tile.size['N']);
  for (Index s = 0; s < S; ++s) {
    has_won[s] = false;
    if (const Index n = integer_at(labels, s); n >= 0) is_done[n] = false;
  }

  for (Index s = 0; s < S; ++s) {
    const Index n = integer_at(labels, s);
    if (n < 0 || is_done[n]) continue;
    is_done[n] = true;
    load_row(grad, tile.operand[GRAD_OUT].transposed()[n], Q);
    for (Index slot = 0; slot < tile.size['K']; ++slot) {
      const Index* const rows = reinterpret_cast<const Index*>(winners[n][slot].data);
      for (Index q = 0; q < Q; ++q) {
        const Index row = rows[q] - first_row;
        if (uint64_t(row) >= uint64_t(S)) continue;
        if (!has_won[row]) gradients.start(row, support[row]);
        has_won[row] = true;
        gradients.add(row, query, q, grad[q]);
      }
    }
  }

  const T* const zeros = Matrix<T>::zeros(1, gradients.D)[0];
  for (Index s = 0; s < S; ++s) {
    if (has_won[s]) gradients.finish(s, out[s]);
    else if (!out.add) store_row(out[s], zeros, gradients.D);
  }
}

inline Tiling logsumexp_tiling(const Sizes& size) {
  constexpr double CYCLES = 0.15;                      // of three products, which do not depend on N and K
  constexpr Index NUMBERS = 1 << 18, MOST_ROWS = 256;  // 1 MB for each copy of a side
  const Index rows = max(grains::PANEL, min(MOST_ROWS, NUMBERS / size['D'] / grains::PANEL * grains::PANEL));
  return {CYCLES / (size['N'] * size['K']), {{'Q', rows, grains::PANEL}, {'S', rows, grains::VECTOR}}};
}

// Turns the unscaled scores of a tile's kept shots into the gradients of those scores.
template <class T>
void weigh_pairs(const Tile& tile, const Matrix<T>& scores, const Kept& kept) {
  const View &statistics = tile.operand[SAVED], &labels = tile.operand[LABELS];
  const Index Q = tile.size['Q'];
  const T factor = factor_of<T>(tile);
  const Matrix<T> of_class(3, Q);
  T *const top = of_class[0], *const total = of_class[1], *const grad = of_class[2];
  for (Index i = 0, held = -1; i < kept.count; ++i) {
    if (const Index n = integer_at(labels, kept[i]); n != held) {
      held = n;
      of_class.slice(0, STATISTICS).read(statistics[n]);
      load_row(grad, tile.operand[GRAD_OUT].transposed()[n], Q);
      for (Index q = 0; q < Q; q += LANES<T>) store(grad + q, factor * load(grad + q) / load(total + q));
    }
    for (Index q = 0; q < Q; q += LANES<T>) {
      const Vec<T> exponent = smaller(Vec<T>{}, factor * load(scores[i] + q) - load(top + q));
      store(scores[i] + q, load(grad + q) * exp_nonpositive(exponent));
    }
  }
}

template <class T>
void logsumexp_gradients(const Tile& tile) {
  const View &query = tile.operand[QUERY], &support = tile.operand[SUPPORT], &for_query = tile.operand[GRAD_QUERY],
             &for_support = tile.operand[GRAD_SUPPORT];
  const Index Q = tile.size['Q'], S = tile.size['S'], D = tile.size['D'];
  const Metric metric = metric_of(tile);
  const Matrix<T> queries(Q, D), grad_queries(Q, D);
  const Panels<T> columns(D, Q), query_rows(Q, D);
  T* const query_lengths = scratch_array<T>(Q);
  const bool has_scores = tile.size['K'] > STATISTICS;
  if (!tile.repeat[QUERY] && has_scores && metric == Metric::DOT) {
    query_rows.read(query, 0, Q);
  } else if (!tile.repeat[QUERY]) {
    for (Index q = 0; q < Q; ++q) query_lengths[q] = read_compared(queries[q], query[q], D, metric);
    if (!has_scores) columns.read(queries.view().transposed(), 0, D);
    query_rows.read(queries.view(), 0, Q);
  }

  Kept kept(S);
  for (Index s = 0; s < S; ++s) {
    if (integer_at(tile.operand[LABELS], s) >= 0) kept.at[kept.count++] = s;
  }
  const Matrix<T> shots = Matrix<T>(S, D).slice(0, kept.count), grad_shots = Matrix<T>(S, D).slice(0, kept.count);
  const Matrix<T> weights = Matrix<T>(S, Q).slice(0, kept.count);
  T* const shot_lengths = scratch_array<T>(S);
  for (Index i = 0; i < kept.count; ++i) shot_lengths[i] = read_compared(shots[i], support[kept[i]], D, metric);
  if (!has_scores) similarities(weights, shots, queries, columns, metric);
  for (Index i = 0; has_scores && i < kept.count; ++i) {
    const View of_class = tile.operand[SAVED][integer_at(tile.operand[LABELS], kept[i])];
    load_row(weights[i], of_class[STATISTICS + integer_at(tile.operand[PLACES], kept[i])], Q);
  }
  weigh_pairs(tile, weights, kept);

  if (kept.count == 0) {
    grad_queries.clear();
  } else if (metric == Metric::SQDIST) {
    weighted_sqdist::gradients<T, false>(shots, queries, queries, weights, grad_shots, grad_queries, grad_queries);
  } else {
    if (for_query) product(grad_queries, transposed(weights), Panels<T>(shots.view(), kept.count, D, false));
    if (for_support) product(grad_shots, as_is(weights), query_rows);
  }
  if (metric == Metric::COSINE) {
    for (Index q = 0; for_query && q < Q; ++q) undo_normalising(grad_queries[q], queries[q], query_lengths[q], D);
    for (Index i = 0; for_support && i < kept.count; ++i) undo_normalising(grad_shots[i], shots[i], shot_lengths[i], D);
  }
  grad_queries.write(for_query);
  kept.scatter(for_support, S, grad_shots, Matrix<T>::zeros(1, D)[0]);
}

constexpr Kernel BEST_QUERY_GRADIENT = {"class_scores.best_query_gradient", "QD SD M NKQ QN -> QD", query_tiling,
                                        best_query_gradient<float>, best_query_gradient<double>};
constexpr Kernel BEST_SHOT_GRADIENT = {"class_scores.best_shot_gradient", "QD SD M NKQ QN S S -> SD", shot_tiling,
                                       best_shot_gradient<float>, best_shot_gradient<double>};
constexpr Kernel LOGSUMEXP_GRADIENTS = {"class_scores.logsumexp_gradients", "QD SD M NKQ QN S S -> QD SD",
                                        logsumexp_tiling, logsumexp_gradients<float>, logsumexp_gradients<double>};

}  // namespace fastproto::ISA::class_scores
