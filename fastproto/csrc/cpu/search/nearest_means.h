// A whole episode of a prototypical network, from row numbers. The answers are those of masked_avg_pool and
// weighted_sqdist, and the lowest class wins a tie.
//
// Gathering an episode's rows would cost more than scoring them. So the shots are pooled where they lie, and the
// queries are read from a copy of all rows in bytes. Those bound each distance from both sides, and a distance is
// computed only where its bounds leave an answer open. The screen's two sides are swapped: its "prototypes" are the
// stored rows.
#pragma once

#include "ops/masked_pool.h"
#include "search/nearest_prototypes.h"

namespace fastproto::ISA::nearest_means {

enum Operand { ROWS, SHOTS, QUERIES, TRUTH, CENTRE, CODES, FACTS, OUT_BEST, OUT_IS_AMONG_BEST };

constexpr Index BLOCK = 96;  // queries that are screened together

// Each tile finds the means again, so an episode is cut only where threads would otherwise be idle.
inline Tiling tiling(const Sizes& size) {
  constexpr double CYCLES = 0.03;  // for each query, class and feature; the other axes add little work
  return {CYCLES / size['R'] / size['K'] / size['W'] / size['F'], {{'Q', size['Q'], BLOCK}}, ONE_ELEMENT, COARSE};
}

// A bit for each lane of a comparison that is true.
INLINE unsigned lanes_of(Words bits) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(bits), __m512i(bits));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(bits));
#else
  return (bits[0] & 1) | (bits[1] & 2) | (bits[2] & 4) | (bits[3] & 8);
#endif
}

INLINE void prefetch_row(const View& row, Index D) {
  if (row.stride[0] != size_of(row.dtype)) return;
  for (Index byte = 0; byte < D * row.stride[0]; byte += CACHE_LINE) __builtin_prefetch(row.data + byte, 0, 2);
}

// They are rounded to the rows' own dtype, as masked_avg_pool's are. A negative row number is no shot.
inline Matrix<float> means_of(const Tile& tile) {
  const Index N = tile.size['N'], K = tile.size['K'], D = tile.size['D'];
  const masked_pool::Pool<float> pool(tile);
  const Matrix<float> means(N, D);
  const DType dtype = tile.operand[ROWS].dtype;
  const View mean = {scratch_array<char>(D * sizeof(float)), {size_of(dtype)}, dtype, false};
  Kept shots(K);
  for (Index n = 0; n < N; ++n) {
    shots.count = 0;
    for (Index k = 0; k < K; ++k) {
      shots.at[shots.count] = integer_at(tile.operand[SHOTS][n], k);
      shots.count += shots.at[shots.count] >= 0;
    }
    pool.forward(shots, shots.count, View{}, mean);
    load_row(means[n], mean, D);
  }
  return means;
}

// One query's distances to the means. Each is known by two bounds, which meet once it has been computed.
struct Distances {
  const Index N;
  float *const lower, *const upper;

  // `lower` holds the dots of row i of the screen's block.
  INLINE void find_bounds(const ByteScreen& screen, Index i) const {
    const auto bounds_at = screen.bounds_of(i);
    for (Index n = 0; n < N; n += LANES<float>) {
      const Vec<float> bound = bounds_at(n, load(lower + n));
      store(lower + n, bound);
      store(upper + n, bound + screen.widths_of(i, n));
    }
    store(lower + N, splat(INF<float>));
    store(upper + N, splat(INF<float>));
  }

  // Lists the classes that may be the nearest.
  INLINE void list_contenders(Kept& listed) const {
    Vec<float> least = splat(INF<float>);
    for (Index n = 0; n < N; n += LANES<float>) least = smaller(load(upper + n), least);
    list_overlapping(-INF<float>, -largest(-least), listed);
  }

  // Lists the classes whose bounds reach into [from, to], in order.
  INLINE void list_overlapping(float from, float to, Kept& listed) const {
    listed.count = 0;
    for (Index n = 0; n < N; n += LANES<float>) {
      for (unsigned lanes = lanes_of((load(lower + n) <= to) & (load(upper + n) >= from)); lanes; lanes &= lanes - 1) {
        listed.at[listed.count++] = n + __builtin_ctz(lanes);
      }
    }
  }

  // How many classes are surely nearer than this one.
  INLINE Index surely_before(Index own) const {
    Words count = {};
    for (Index n = 0; n < N; n += LANES<float>) count -= load(upper + n) < lower[own];
    return sum(count);
  }

  // How many others may be as near.
  INLINE Index perhaps_before(Index own) const {
    Words count = {};
    for (Index n = 0; n < N; n += LANES<float>) count -= load(lower + n) <= upper[own];
    return sum(count) - 1;
  }
};

// Settles what a query's bounds leave open, by computing as few distances as it can.
class Settler {
 public:
  explicit Settler(const Matrix<float>& means)
      : means(means), query(Matrix<float>(1, means.columns)[0]), listed(means.rows) {}

  void load_query(const View& row) const { load_row(query, row, means.columns); }

  Index nearest(const Distances& distances) {
    distances.list_contenders(listed);
    Index best = listed[0];
    if (listed.count == 1) return best;
    for (Index i = 1; i < listed.count; ++i)
      best = distances.lower[listed[i]] < distances.lower[best] ? listed[i] : best;
    float least = exact(distances, best);
    for (Index i = 0; i < listed.count; ++i) {
      const Index n = listed[i];
      if (distances.lower[n] > least || !is_before(exact(distances, n), n, least, best)) continue;
      least = distances.lower[n];
      best = n;
    }
    return best;
  }

  // Whether fewer than k classes come before this one.
  bool is_among_best(const Distances& distances, Index own, Index k) {
    const float own_distance = exact(distances, own);
    Index before = distances.surely_before(own);
    distances.list_overlapping(own_distance, own_distance, listed);
    for (Index i = 0; before < k && before + listed.count - i >= k; ++i) {
      before += is_before(exact(distances, listed[i]), listed[i], own_distance, own);
    }
    return before < k;
  }

 private:
  const Matrix<float>& means;
  float* const query;
  Kept listed;

  static INLINE bool is_before(float distance, Index n, float other_distance, Index other) {
    return distance < other_distance || (distance == other_distance && n < other);
  }

  INLINE float exact(const Distances& distances, Index n) const {
    if (distances.lower[n] < distances.upper[n]) {
      distances.lower[n] = nearest_prototypes::distance_of<float, false>(query, means[n], query, means.columns);
      distances.upper[n] = distances.lower[n];
    }
    return distances.lower[n];
  }
};

// A query whose bounds leave an answer open.
struct Open {
  Index i;  // its place in the block
  bool is_rank_open;
};

// The scalar is k. Every row's squared norm is far from overflow, and every class has a shot.
inline void run(const Tile& tile) {
  const Index Q = tile.size['Q'], N = tile.size['N'], D = tile.size['D'], k = Index(tile.scalar);
  const View &rows = tile.operand[ROWS], &out_best = tile.operand[OUT_BEST],
             &out_is_among_best = tile.operand[OUT_IS_AMONG_BEST];
  const Matrix<float> means = means_of(tile);
  const ByteScreen screen(means, read_row<float>(tile.operand[CENTRE], D), BLOCK);
  const Matrix<float> lower(BLOCK, round_up(N, 2 * LANES<float>) + LANES<float>), upper(BLOCK, N + LANES<float>);
  Settler settler(means);
  Kept contenders(N);
  Open open[BLOCK];
  for (Index first = 0; first < Q; first += BLOCK) {
    const auto row_of = [&](Index i) INLINE_LAMBDA { return integer_at(tile.operand[QUERIES], min(first + i, Q - 1)); };
    const auto class_of = [&](Index i) INLINE_LAMBDA { return integer_at(tile.operand[TRUTH], first + i); };
    const Index count = min(BLOCK, Q - first);
    screen.multiply(tile.operand[CODES], tile.operand[FACTS], count, lower, row_of);

    Index open_count = 0;
    for (Index i = 0; i < count; ++i) {
      const Distances distances = {N, lower[i], upper[i]};
      distances.find_bounds(screen, i);
      distances.list_contenders(contenders);
      const Index own = class_of(i);
      const bool is_in = k == 1 ? own == contenders[0] : distances.perhaps_before(own) < k;
      const bool is_rank_open = k > 1 && !is_in && distances.surely_before(own) < k;
      store_position(out_best, first + i, contenders[0]);
      store_position(out_is_among_best, first + i, is_in);
      open[open_count] = {i, is_rank_open};
      open_count += is_rank_open || contenders.count > 1;
    }

    for (Index j = 0; j < open_count; ++j) {
      if (j + 1 < open_count) prefetch_row(rows[row_of(open[j + 1].i)], D);
      const Index i = open[j].i;
      const Distances distances = {N, lower[i], upper[i]};
      settler.load_query(rows[row_of(i)]);
      const Index best = settler.nearest(distances), own = class_of(i);
      store_position(out_best, first + i, best);
      if (k == 1) store_position(out_is_among_best, first + i, own == best);
      if (open[j].is_rank_open)
        store_position(out_is_among_best, first + i, own == best || settler.is_among_best(distances, own, k));
    }
  }
}

constexpr Kernel KERNEL = {"nearest_means", "RD NK Q Q D RW RF -> Q Q", tiling, run, run};

}  // namespace fastproto::ISA::nearest_means
