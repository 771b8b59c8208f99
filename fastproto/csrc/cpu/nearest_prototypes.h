// The k smallest of weighted_sqdist for each query, with the same bits, at the cost of a matrix product.
//
// The square is multiplied out about the mean of the tile's queries, with a margin taken off. That gives a number that
// the computed distance cannot be below, and a prototype is scored only if that number could enter the query's list.
//
// The margin: with u the unit roundoff and S = Σ |z| (q² + c²) about the mean, centring moves the distance by at most
// 4u S, the expanded form's 2D terms lose (4D + 8)u S, and the distance's own sum (2D + 8)u S. (8D + 32)u S is taken.
#pragma once

#include "product.h"
#include "weighted_sqdist.h"

namespace fastproto::ISA::nearest_prototypes {

constexpr Index BLOCK = 96;  // prototypes in a product

// The prototypes are read once a tile, so a tile takes as many queries as 1.5 MB holds.
inline Tiling tiling(const Sizes& size) {
  return {0.07 / size['K'], {{'Q', min(960, round_up(ceil_div(360'000, size['D'] + 3 * size['K']), 32)), 32}}, 1, false};
}

// One query's k best so far, as a heap with the worst on top. NaN counts as −inf, and a later class loses a tie.
template <class T>
struct Best {
  struct Entry {
    T key, distance;
    Index n;
    INLINE bool worse(const Entry& other) const { return key > other.key || (key == other.key && n > other.n); }
  };
  Entry* heap;

  void replace_worst(const Entry& entry, Index k) const {
    Index at = 0;
    for (Index child = 1; child < k; at = child, child = 2 * at + 1) {
      child += child + 1 < k && heap[child + 1].worse(heap[child]);
      if (!heap[child].worse(entry)) break;
      heap[at] = heap[child];
    }
    heap[at] = entry;
  }
};

template <class T, bool WEIGHTED>
void search(const Tile& tile) {
  using Entry = typename Best<T>::Entry;
  constexpr T EPSILON = sizeof(T) == 4 ? __FLT_EPSILON__ : __DBL_EPSILON__, TINY = sizeof(T) == 4 ? __FLT_MIN__ : __DBL_MIN__;
  const Index Q = tile.size['Q'], N = tile.size['N'], D = tile.size['D'], k = tile.size['K'];
  const Index width = round_up(D, LANES<T>), depth = WEIGHTED ? width + D : D;
  const T margin = (4 * D + 16) * EPSILON;
  const Matrix<T> query(tile.operand[0], Q, D), centred(Q, 2 * width), raw(2, D), one(1, 1);
  Matrix<T> block(min(N, BLOCK), (1 + WEIGHTED) * width), bounds(block.rows, Q);
  block.columns = depth;
  T *centre = Matrix<T>::zeros(1, D)[0], *own = Matrix<T>::zeros(1, Q)[0], *worst = Matrix<T>(1, Q)[0];
  T* constant = Matrix<T>(1, BLOCK)[0];
  Entry* entries = scratch_array<Entry>(Q * k);
  for (Index i = 0; i < Q * k; ++i) entries[i] = {INF<T>, INF<T>, N};
  fill(worst, Q, INF<T>);

  for (Index q = 0; q < Q; ++q) add_row(centre, query[q], D);
  for (Index d = 0; d < D; ++d) centre[d] = centre[d] - centre[d] == 0 ? centre[d] / Q : 0;
  for (Index q = 0; q < Q; ++q) {
    Vec<T> total = {};
    for (Index d = 0; d < D; d += LANES<T>) {
      const Vec<T> x = load(query[q] + d) - load(centre + d);
      store(centred[q] + d, -2 * x), store(centred[q] + width + d, x * x), total = fma(x, x, total);
    }
    if (!WEIGHTED) own[q] = (1 - margin) * sum(total);
  }
  const Panels<T> queries(centred.view().transposed(), depth, Q, false);

  const auto read = [&](Index n) INLINE_LAMBDA {
    load_row(raw[0], tile.operand[1][n], D);
    if (WEIGHTED) load_row(raw[1], tile.operand[2][n], D);
  };
  const auto score = [&](Index q, Index n) {
    T distance = 0;
    for (Index d = 0; d < D; d += weighted_sqdist::FEATURES) {
      const auto part = [&](T* row) { return Matrix<T>(row + d, 1, min(D - d, weighted_sqdist::FEATURES), 0); };
      weighted_sqdist::distances<T, WEIGHTED>(part(query[q]), part(raw[0]), part(raw[1]), one);
      distance += one[0][0];
    }
    const Entry entry = {distance == distance ? distance : -INF<T>, distance, n};
    if (entries[q * k].worse(entry)) Best<T>{entries + q * k}.replace_worst(entry, k), worst[q] = entries[q * k].key;
  };

  for (Index first = 0; first < N; first += BLOCK) {
    block.rows = min(BLOCK, N - first);
    for (Index i = 0; i < block.rows; ++i) {
      read(first + i);
      Vec<T> total = {}, weight = splat(T(1));
      for (Index d = 0; d < D; d += LANES<T>) {
        const Vec<T> c = load(raw[0] + d) - load(centre + d), z = WEIGHTED ? load(raw[1] + d) : splat(T(1));
        const Vec<T> lowered = z - margin * abs(z);
        store(block[i] + d, z * c), total = fma(lowered * c, c, total);
        if (WEIGHTED) store(block[i] + width + d, lowered), weight += abs(z);
      }
      constant[i] = sum(total) - TINY * sum(weight);  // underflow loses less than that
    }
    product(bounds, as_is(block), queries);
    for (Index i = 0; i < block.rows; ++i) {
      bool is_read = false;
      for (Index q = 0; q < Q; q += LANES<T>) {
        const Vec<T> bound = load(bounds[i] + q) + (load(own + q) + constant[i]);
        const auto open = ~((bound > load(worst + q)) & (bound < INF<T>));  // an overflow proves nothing
        if (!any(open)) continue;
        for (int lane = 0; lane < LANES<T> && q + lane < Q; ++lane) {
          if (!open[lane]) continue;
          if (!is_read) read(first + i), is_read = true;
          score(q + lane, first + i);
        }
      }
    }
  }

  T* distances = Matrix<T>(1, k)[0];
  for (Index q = 0; q < Q; ++q) {
    const Best<T> best = {entries + q * k};
    for (Index j = k - 1; j >= 0; --j) {
      distances[j] = best.heap[0].distance, store_position(tile.operand[5][q], j, best.heap[0].n);
      best.replace_worst(Entry(best.heap[j]), j);
    }
    store_row(tile.operand[4][q], distances, k);
  }
}

template <class T>
void forward(const Tile& tile) { (tile.operand[2] ? search<T, true> : search<T, false>)(tile); }

constexpr Kernel FORWARD = {"nearest_prototypes.forward", "QD ND ND K -> QK QK", tiling, forward<float>, forward<double>};

}  // namespace fastproto::ISA::nearest_prototypes
