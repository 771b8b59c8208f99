// A whole episode of a prototypical network, from row numbers. The answers are those of masked_avg_pool and
// weighted_sqdist, and the lowest class wins a tie.
//
// Gathering an episode's rows would cost more than scoring them. So the shots are pooled where they lie, and the
// queries are read from a copy of all rows in bytes. Those bound each distance from both sides, and a distance is
// computed only where its bounds leave an answer open. `ByteScreen`'s two sides are swapped: its "prototypes" are the
// stored rows.
#pragma once

#include "ops/masked_pool.h"
#include "ops/weighted_sqdist.h"
#include "search/byte_screen.h"
#include "search/few_means_screen.h"

namespace fastproto::ISA::nearest_means {

enum Operand { ROWS, SHOTS, QUERIES, TRUTH, CENTRE, CODES, FACTS, OUT_BEST, OUT_IS_AMONG_BEST };

constexpr Index BLOCK = 96;  // queries that are screened together
constexpr int FEW_SHOTS = 8;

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

// Starts to fetch a row's first lines and its last, and so to look up its pages.
INLINE void touch_row(const View& row, Index D) {
  UNROLL for (int line = 0; line < 4; ++line) prefetch(row.data, line * CACHE_LINE);
  prefetch(row.data, (D - 1) * row.stride[0]);
}

// The mean of a few dense rows of float32, with masked_avg_pool's order of additions. All are read side by side, so
// that their waits for memory overlap.
template <int K>
INLINE void mean_of_few(float* mean, const View& rows, const Kept& shots, Index D) {
  const float* shot[K];
  UNROLL for (int k = 0; k < K; ++k) shot[k] = reinterpret_cast<const float*>(rows[shots[k]].data);
  store(mean + (D - 1) / LANES<float> * LANES<float>, Vec<float>{});
  for (Index start = 0; start < D; start += LANES<float>) {
    const Index d = min(start, D - LANES<float>);  // the last vector overlaps the one before
    Vec<float> total = {};
    UNROLL for (int k = 0; k < K; ++k) {
      prefetch(reinterpret_cast<const char*>(shot[k] + d), 4 * CACHE_LINE);
      total += load(shot[k] + d);
    }
    store(mean + d, total / float(K));
  }
}

// They are rounded to the rows' own dtype, as masked_avg_pool's are. A negative row number is no shot.
inline Matrix<float> means_of(const Tile& tile) {
  const Index N = tile.size['N'], K = tile.size['K'], D = tile.size['D'];
  const masked_pool::Pool<float> pool(tile);
  const Matrix<float> means(N, D);
  const View& rows = tile.operand[ROWS];
  const DType dtype = rows.dtype;
  const View mean = {scratch_array<char>(D * sizeof(float)), {size_of(dtype)}, dtype, false};
  Kept shots(K);
  for (Index n = 0; n < N; ++n) {
    for (Index k = 0; n + 1 < N && k < min(K, FEW_SHOTS); ++k) {
      touch_row(rows[max(0, integer_at(tile.operand[SHOTS][n + 1], k))], D);
    }
    shots.count = 0;
    for (Index k = 0; k < K; ++k) {
      shots.at[shots.count] = integer_at(tile.operand[SHOTS][n], k);
      shots.count += shots.at[shots.count] >= 0;
    }
    if (shots.count <= FEW_SHOTS && is_dense<float>(rows[0]) && D >= LANES<float>) {
      in_whole_groups<FEW_SHOTS>(
          shots.count, [&](auto count, Index) INLINE_LAMBDA { mean_of_few<count>(means[n], rows, shots, D); });
      continue;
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
  template <class Screen>
  INLINE void find_bounds(const Screen& screen, Index i) const {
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
    for (Index first = 0; first < N; first += 64) {  // a branch for each vector would often be mispredicted
      uint64_t found = 0;
      for (Index n = first; n < min(N, first + 64); n += LANES<float>) {
        found |= uint64_t(lanes_of((load(lower + n) <= to) & (load(upper + n) >= from))) << (n - first);
      }
      for (; found; found &= found - 1) listed.at[listed.count++] = first + __builtin_ctzll(found);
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

// Settles what a query's bounds leave open, by computing few distances.
class Settler {
 public:
  explicit Settler(const Matrix<float>& means)
      : means(means), query(Matrix<float>(1, means.columns)[0]), listed(means.rows) {}

  // The next query's row is fetched while this one's distances are computed.
  void load_query(const View& row, const View& next_row) {
    load_row(query, row, means.columns);
    ahead = next_row.data;
    ahead_stride = next_row.stride[0] == size_of(next_row.dtype) ? next_row.stride[0] : 0;
  }

  Index nearest(const Distances& distances) {
    distances.list_contenders(listed);
    if (listed.count == 1) return listed[0];
    // The class with the least bound goes first, since its distance rules out most of the others.
    Index first = 0;
    for (Index i = 1; i < listed.count; ++i)
      first = distances.lower[listed[i]] < distances.lower[listed[first]] ? i : first;
    Index best = listed[first];
    listed.at[first] = listed[0];
    listed.at[0] = best;
    while (listed.count) {
      const Index count = min(GROUP, listed.count);
      compute(distances, listed.at, count);
      for (Index i = 0; i < count; ++i) best = is_before(distances, listed[i], best) ? listed[i] : best;
      Index left = 0;
      for (Index i = count; i < listed.count; ++i) {
        listed.at[left] = listed[i];
        left += distances.lower[listed[i]] <= distances.lower[best];
      }
      listed.count = left;
    }
    return best;
  }

  // Whether fewer than k classes come before this one.
  bool is_among_best(const Distances& distances, Index own, Index k) {
    if (distances.lower[own] < distances.upper[own]) compute(distances, &own, 1);
    Index before = distances.surely_before(own);
    distances.list_overlapping(distances.lower[own], distances.lower[own], listed);
    Index unknown = 0;
    for (Index i = 0; i < listed.count; ++i) {
      const Index n = listed[i];
      const bool is_known = distances.lower[n] == distances.upper[n];
      before += is_known && is_before(distances, n, own);
      listed.at[unknown] = n;
      unknown += !is_known;
    }
    for (Index first = 0; before < k && before + unknown - first >= k; first += GROUP) {
      const Index count = min(GROUP, unknown - first);
      compute(distances, listed.at + first, count);
      for (Index i = first; i < first + count; ++i) before += is_before(distances, listed[i], own);
    }
    return before < k;
  }

 private:
  static constexpr Index GROUP = 4;  // one sum waits for each of its additions, so this many take little longer
  const Matrix<float>& means;
  float* const query;
  Kept listed;
  const char* ahead = nullptr;
  Index ahead_stride = 0;

  // Both distances are known.
  static INLINE bool is_before(const Distances& distances, Index n, Index other) {
    const float distance = distances.lower[n], other_distance = distances.lower[other];
    return distance < other_distance || (distance == other_distance && n < other);
  }

  // Makes up to GROUP distances known. They are weighted_sqdist's, to the bit.
  void compute(const Distances& distances, const Index* classes, Index count) {
    in_whole_groups<GROUP>(count, [&](auto size, Index) INLINE_LAMBDA {
      constexpr int RN = size;
      float found[RN] = {};
      for (Index first = 0; first < means.columns; first += weighted_sqdist::FEATURES) {
        Vec<float> total[RN] = {};
        for (Index d = first, end = min(means.columns, first + weighted_sqdist::FEATURES); d < end; d += LANES<float>) {
          prefetch(ahead, d * ahead_stride);
          const Vec<float> x = pinned(load(query + d));
          UNROLL for (int j = 0; j < RN; ++j) {
            const Vec<float> difference = x - load(means[classes[j]] + d);
            total[j] = fma(difference, difference, total[j]);
          }
        }
        UNROLL for (int j = 0; j < RN; ++j) found[j] += sum(total[j]);
      }
      UNROLL for (int j = 0; j < RN; ++j) distances.lower[classes[j]] = distances.upper[classes[j]] = found[j];
    });
  }
};

// A query whose bounds leave an answer open.
struct Open {
  Index i;  // its place in the block
  bool is_rank_open;
};

template <class Screen>
void answer(const Tile& tile) {
  const Index Q = tile.size['Q'], N = tile.size['N'], D = tile.size['D'], k = Index(tile.scalar);
  const View &rows = tile.operand[ROWS], &out_best = tile.operand[OUT_BEST],
             &out_is_among_best = tile.operand[OUT_IS_AMONG_BEST];
  const Matrix<float> means = means_of(tile);
  const Screen screen(means, read_row<float>(tile.operand[CENTRE], D), BLOCK);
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
      if (!is_rank_open && contenders.count == 1) continue;
      open[open_count++] = {i, is_rank_open};
      touch_row(rows[row_of(i)], D);
    }

    for (Index j = 0; j < open_count; ++j) {
      const Index i = open[j].i;
      const Distances distances = {N, lower[i], upper[i]};
      settler.load_query(rows[row_of(i)], rows[row_of(open[min(j + 1, open_count - 1)].i)]);
      const Index best = settler.nearest(distances), own = class_of(i);
      store_position(out_best, first + i, best);
      if (k == 1) store_position(out_is_among_best, first + i, own == best);
      if (open[j].is_rank_open)
        store_position(out_is_among_best, first + i, own == best || settler.is_among_best(distances, own, k));
    }
  }
}

// The scalar is k. Every row's squared norm is far from overflow, and every class has a shot.
inline void run(const Tile& tile) {
  (tile.size['N'] <= FewMeansScreen::MOST ? answer<FewMeansScreen> : answer<ByteScreen>)(tile);
}

constexpr Kernel KERNEL = {"nearest_means", "RD NK Q Q D RW RF -> Q Q", tiling, run, run};

}  // namespace fastproto::ISA::nearest_means
