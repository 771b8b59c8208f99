// An exact solver of one transport problem, by successive shortest paths.
//
// Each row i has a potential u_i and each column j one v_j, such that cost_ij − u_i − v_j is never negative, and is 0
// where there is flow. A search by Dijkstra's method goes from a row with supply left, forward along any pair and back
// along pairs with flow, to the nearest column with demand left. Flow is then sent along that path.
//
// Amounts are integers, so supply and demand balance exactly, and no rounding error is left to be sent along a costly
// pair. Columns at equal distances are taken breadth first, which bounds the number of paths that ties can cause.
#pragma once

#include "blocks/matrix.h"

namespace fastproto::ISA::emd {

using Amount = __int128;
using Word = uint64_t;  // a set of 64 rows or columns
using Doubles = Vec<double>;

constexpr int WIDTH = LANES<double>;
constexpr double NOT_A_NUMBER = __builtin_nan("");

// A bit for each lane that equals x.
INLINE Word lanes_equal(Doubles v, double x) {
#if defined(__AVX512F__)
  return _mm512_cmp_pd_mask(v, splat(x), _CMP_EQ_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_pd(Doubles(v == x));
#else
  return Word(v[0] == x) | Word(v[1] == x) << 1;
#endif
}

// The smallest lane, of a vector that holds no NaN.
template <class V>
INLINE double smallest(V v) {
  if constexpr (sizeof(V) == 16) {
    return v[0] < v[1] ? v[0] : v[1];
  } else {
    const Halves<V> parts = {v};
    return smallest(smaller(parts.half[0], parts.half[1]));
  }
}

template <class Body>
INLINE void for_each_bit(Word bits, Index first, Body&& body) {
  for (; bits; bits &= bits - 1) body(first + __builtin_ctzll(bits));
}

// One side's masses as integers whose total is below 2^62. Their factor is a power of two, which keeps their ratios.
struct Masses {
  int64_t* units;
  int64_t total = 0;
  double inverse_sum = 0;  // of the masses as they were given
  bool are_finite = true;

  Masses(const double* given, Index count) : units(scratch_array<int64_t>(count)) {
    double most = 0, sum = 0;
    for (Index i = 0; i < count; ++i) {
      are_finite &= (given[i] >= 0) & (given[i] < INF<double>);
      most = larger(given[i], most);
    }
    if (!are_finite || most == 0) return;
    int exponent;
    __builtin_frexp(most, &exponent);
    // Two factors, since one could overflow.
    const double first = __builtin_ldexp(1, -exponent / 2);
    double second = __builtin_ldexp(1, exponent / 2 - exponent);
    for (Index i = 0; i < count; ++i) sum += given[i] * first * second;
    __builtin_frexp(sum, &exponent);
    second *= __builtin_ldexp(1, 62 - exponent);
    for (Index i = 0; i < count; ++i) total += units[i] = int64_t(given[i] * first * second);
    inverse_sum = first / double(total) * second;
  }
};

// VECTORS is the number of vectors in a row of the costs, or 0 if that is known only at run time. A small problem's
// search stays in registers.
template <int VECTORS>
class Transport {
 public:
  double *u, *v;  // v is NaN for a column without mass, which no comparison then picks

  // Costs between rows and columns that have mass must be finite or +inf.
  Transport(const Matrix<double>& cost, const Masses& rows, const Masses& columns)
      : cost(cost), rows(rows), columns(columns), T(cost.rows), S(cost.columns) {
    u = scratch_array<double>(T);
    v = scratch_array<double>(padded());
  }

  // Empties the rows one after another, from a greedy start. Says whether a flow of finite cost exists.
  bool solve_by_rows() {
    reset();
    start_greedily();
    for (Index i = 0; i < T; ++i) {
      while (supply[i]) {
        reached_rows[0] = i;
        if (!search(1)) return false;
      }
    }
    return true;
  }

  // Always takes the cheapest path from any row. That is slower, but the potentials grow large, and so lose digits,
  // only when all the cheaper flow has been sent.
  bool solve_cheapest_first() {
    reset();
    for (;;) {
      Index sources = 0;
      for (Index i = 0; i < T; ++i) {
        if (supply[i]) reached_rows[sources++] = i;
      }
      if (!sources) return true;
      if (!search(sources)) return false;
    }
  }

  // Calls body(i, j, share) for each pair with flow. The shares sum to 1.
  template <class Body>
  INLINE void for_each_flow(Body&& body) const {
    const double total = double(Amount(rows.total) * columns.total);
    for (Index j = 0; j < S; ++j) {
      for (Index w = 0; w < words(); ++w) {
        for_each_bit(senders[j * words() + w], 64 * w,
                     [&](Index i) INLINE_LAMBDA { body(i, j, double(flow[i * S + j]) / total); });
      }
    }
  }

 private:
  const Matrix<double> cost;
  const Masses &rows, &columns;
  const Index T, S;
  Amount *supply = scratch_array<Amount>(T), *demand = scratch_array<Amount>(S);  // what is left of them
  Amount* flow = scratch_array<Amount>(T * S);                                    // set only where `senders` says so
  Word* senders = scratch_array<Word>(S * words());                               // for each column, a set of rows

  // Of one search.
  int64_t *reached_rows = scratch_array<int64_t>(T), *reached_columns = scratch_array<int64_t>(S);
  int64_t *row_before = scratch_array<int64_t>(padded()), *column_before = scratch_array<int64_t>(T);
  double *row_distance = scratch_array<double>(T), *column_distance = scratch_array<double>(S);
  Doubles* many_bounds = scratch_array<Doubles>(vectors());
  Word* many_seen = scratch_array<Word>(words());

  INLINE Index vectors() const { return VECTORS ? VECTORS : ceil_div(S, WIDTH); }
  INLINE Index padded() const { return vectors() * WIDTH; }
  INLINE Index words() const { return VECTORS ? 1 : ceil_div(T, 64); }
  INLINE Word& senders_near(Index i, Index j) const { return senders[j * words() + (VECTORS ? 0 : i / 64)]; }
  static INLINE Word bit(Index i) { return Word(1) << (i & 63); }

  void reset() {
    for (Index i = 0; i < T; ++i) supply[i] = Amount(rows.units[i]) * columns.total;
    for (Index j = 0; j < S; ++j) demand[j] = Amount(columns.units[j]) * rows.total;
    for (Index j = 0; j < padded(); ++j) v[j] = j < S && columns.units[j] ? 0 : NOT_A_NUMBER;
    __builtin_memset(senders, 0, S * words() * sizeof(Word));
  }

  INLINE void add_flow(Index i, Index j, Amount amount) {
    Word& set = senders_near(i, j);
    flow[i * S + j] = set & bit(i) ? flow[i * S + j] + amount : amount;
    set |= bit(i);
  }

  // Takes from each row its least cost, and then from each column; and fills each column from the row that gave it.
  void start_greedily() {
    Doubles* least = many_bounds;
    for (Index k = 0; k < vectors(); ++k) least[k] = splat(INF<double>);
    for (Index i = 0; i < T; ++i) {
      if (!supply[i]) continue;
      Doubles lowest = splat(INF<double>);
      for (Index j = 0; j < padded(); j += WIDTH) lowest = smaller(load(cost[i] + j) - load(v + j), lowest);
      const double potential = u[i] = smallest(lowest);
      for (Index k = 0, j = 0; k < vectors(); ++k, j += WIDTH) {
        const Doubles reduced = load(cost[i] + j) - load(v + j) - potential;
        store(row_before + j, reduced < least[k] ? splat<int64_t>(i) : load(row_before + j));
        least[k] = smaller(reduced, least[k]);
      }
    }
    for (Index j = 0; j < S; ++j) {
      const double potential = least[j / WIDTH][j % WIDTH];
      if (potential == INF<double>) continue;
      v[j] = potential;
      const Index i = row_before[j];
      const Amount amount = smaller(supply[i], demand[j]);
      supply[i] -= amount;
      demand[j] -= amount;
      if (amount) add_flow(i, j, amount);
    }
  }

  // Sends all that the path to a column allows. Says whether the search can go on: its paths and sources all remain.
  INLINE bool send_to(Index last) {
    Amount amount = demand[last];
    Index i = row_before[last];
    for (Index j; (j = column_before[i]) >= 0; i = row_before[j]) amount = smaller(flow[i * S + j], amount);
    amount = smaller(supply[i], amount);
    demand[last] -= amount;
    bool is_intact = (supply[i] -= amount) != 0;
    for (Index j = last;;) {
      i = row_before[j];
      add_flow(i, j, amount);
      if ((j = column_before[i]) < 0) return is_intact;
      const bool is_emptied = (flow[i * S + j] -= amount) == 0;
      senders_near(i, j) ^= is_emptied ? bit(i) : 0;
      is_intact &= !is_emptied;
    }
  }

  // Sends flow from the first `sources` of `reached_rows` to ever farther columns, until that breaks a path or empties
  // a source, and then moves the potentials. Says whether the columns that it needed could be reached.
  INLINE bool search(Index sources) {
    Doubles few_bounds[VECTORS + 1];
    Word few_seen[1];
    Doubles* bounds = VECTORS ? few_bounds : many_bounds;  // on each column's distance; NaN once that is known
    Word* seen = VECTORS ? few_seen : many_seen;
    for (Index k = 0; k < vectors(); ++k) bounds[k] = splat(INF<double>);
    for (Index w = 0; w < words(); ++w) seen[w] = 0;
    Index row_count = 0, column_count = 0;
    double distance = 0;

    const auto reach_row = [&](Index i, Index from) INLINE_LAMBDA {
      reached_rows[row_count++] = i;
      column_before[i] = from;
      row_distance[i] = distance;
      const double offset = distance - u[i];
      const double* costs = cost[i];
      for (Index k = 0, j = 0; k < vectors(); ++k, j += WIDTH) {
        const Doubles through = load(costs + j) - load(v + j) + offset;
        store(row_before + j, through < bounds[k] ? splat<int64_t>(i) : load(row_before + j));
        bounds[k] = smaller(through, bounds[k]);
      }
    };
    while (row_count < sources) {
      const Index i = reached_rows[row_count];
      seen[VECTORS ? 0 : i / 64] |= bit(i);
      u[i] = 0;  // the sources have one potential, whose value only shifts all distances
      reach_row(i, -1);
    }

    for (bool goes_on = true; goes_on;) {
      Doubles lowest = splat(INF<double>);
      for (Index k = 0; k < vectors(); ++k) lowest = smaller(bounds[k], lowest);
      distance = smallest(lowest);
      if (distance == INF<double>) return false;
      const Index first = column_count;
      for (Index start = 0; start < vectors(); start += 64 / WIDTH) {
        Word nearest = 0;
        for (Index k = start; k < min(vectors(), start + 64 / WIDTH); ++k) {
          nearest |= lanes_equal(bounds[k], distance) << (k - start) * WIDTH;
          bounds[k] = bounds[k] == distance ? splat(NOT_A_NUMBER) : bounds[k];
        }
        for_each_bit(nearest, start * WIDTH, [&](Index j) INLINE_LAMBDA {
          reached_columns[column_count++] = j;
          column_distance[j] = distance;
          if (demand[j] && goes_on) goes_on = send_to(j);
        });
      }
      for (Index next = first; goes_on && next < column_count; ++next) {
        const Index j = reached_columns[next];
        for (Index w = 0; w < words(); ++w) {
          const Word fresh = senders[j * words() + w] & ~seen[w];
          seen[w] |= fresh;
          for_each_bit(fresh, 64 * w, [&](Index i) INLINE_LAMBDA { reach_row(i, j); });
        }
      }
    }
    for (Index n = 0; n < row_count; ++n) u[reached_rows[n]] += distance - row_distance[reached_rows[n]];
    for (Index n = 0; n < column_count; ++n) v[reached_columns[n]] -= distance - column_distance[reached_columns[n]];
    return true;
  }
};

}  // namespace fastproto::ISA::emd
