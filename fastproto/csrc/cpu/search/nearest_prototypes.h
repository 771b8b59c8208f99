// The k smallest of weighted_sqdist for each query, with the same bits, at less than the cost of a matrix product.
//
// A screen gives a number that the computed distance cannot be below, and a prototype is scored only if that number
// could enter the query's list. The screen of bytes is the faster, and that of a plain product the tighter.
#pragma once

#include "search/byte_screen.h"
#include "search/product_screen.h"
#include "ops/weighted_sqdist.h"

namespace fastproto::ISA::nearest_prototypes {

enum Input { QUERY, PROTOTYPES, INPUTS };
enum Forward { SCORES = INPUTS, SLOTS, OUTPUTS };
enum Quantised { QUANTISED_SLOTS = INPUTS, CENTRE, CODES, FACTS, QUANTISED_OUTPUTS };
enum Output { DISTANCES, INDICES };  // counted from where a kernel's outputs start

constexpr Index BLOCK = 96;          // prototypes that are screened together
constexpr Index PAIRS_A_SCORE = 16;  // that a plain product screens in the time of one exact distance
// With fewer, quantising does not pay.
constexpr Index LEAST_QUERIES = 64, LEAST_PROTOTYPES = 2048, LEAST_FEATURES = 64;

// The prototypes are read once a tile, so a tile takes as many queries as 1.5 MB holds.
inline Tiling tiling(const Sizes& size) {
  constexpr double CYCLES = 0.07;  // a little more than a bare product's, which does not depend on K
  constexpr Index NUMBERS = 360'000, MOST_QUERIES = 30 * grains::PANEL;
  constexpr Index ENTRY = 3;  // numbers in an entry of a query's list
  const Index queries = min(MOST_QUERIES, round_up(ceil_div(NUMBERS, size['D'] + ENTRY * size['K']), grains::PANEL));
  return {CYCLES / size['K'], {{'Q', queries, grains::PANEL}}, ONE_ELEMENT, COARSE};
}

// What weighted_sqdist gives for one pair, to the bit.
template <class T, bool WEIGHTED>
T distance_of(T* query, T* prototype, T* scores, Index D) {
  T distance = 0, of_part;
  for (Index d = 0; d < D; d += weighted_sqdist::FEATURES) {
    const auto part = [&](T* row) { return Matrix<T>(row + d, 1, min(D - d, weighted_sqdist::FEATURES), 0); };
    weighted_sqdist::distances<T, WEIGHTED>(part(query), part(prototype), part(scores), Matrix<T>(&of_part, 1, 1, 0));
    distance += of_part;
  }
  return distance;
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
class Search {
 public:
  const Index Q, N, D, k;
  const Matrix<T> query;
  const Matrix<T> bounds;  // of a block of prototypes; a screen first puts its dots here

  explicit Search(const Tile& tile)
      : Q(tile.size['Q']), N(tile.size['N']), D(tile.size['D']), k(tile.size['K']), query(tile.operand[QUERY], Q, D),
        bounds(BLOCK, round_up(Q, 2 * LANES<T>)), tile(tile), raw(2, D), worst(Matrix<T>(1, Q)[0]),
        entries(scratch_array<Entry>(Q * k)), open(scratch_array<Place>(BLOCK * ceil_div(Q, LANES<T>) + 1)) {
    for (Index i = 0; i < Q * k; ++i) entries[i] = {INF<T>, INF<T>, N};
    fill(worst, Q, INF<T>);
  }

  const T* mean_query() const {
    T* centre = Matrix<T>::zeros(1, D)[0];
    for (Index q = 0; q < Q; ++q) add_row(centre, query[q], D);
    for (Index d = 0; d < D; ++d) centre[d] = centre[d] - centre[d] == 0 ? centre[d] / Q : 0;
    return centre;
  }

  // Turns a block's dots into bounds, notes the vectors of them that need a look, and counts the open pairs.
  template <class Screen>
  Index find_open(const Screen& screen, Index count) {
    const Index last = (Q - 1) / LANES<T> * LANES<T>;
    const Bits<Vec<T>> everywhere = first_lanes<T>(LANES<T>), inside = first_lanes<T>(Q - last);
    const T* limits = worst;
    Place* next = open;
    Bits<Vec<T>> pairs = {};
    for (Index i = 0; i < count; ++i) {
      const auto bounds_at = screen.bounds_of(i);
      T* row = bounds[i];
      const auto look = [&](Index q, Bits<Vec<T>> lanes) INLINE_LAMBDA {
        const Vec<T> bound = bounds_at(q, load(row + q));
        lanes &= is_open(bound, load(limits + q));
        store(row + q, bound);
        pairs -= lanes;
        *next = {int16_t(i), int16_t(q)};
        next += any(lanes);
      };
      for (Index q = 0; q < last; q += LANES<T>) look(q, everywhere);
      look(last, inside);
    }
    open_count = next - open;
    return sum(pairs);
  }

  // Scores what `find_open` noted, in the block that starts at prototype `first`.
  void score_open(Index first) {
    Index loaded = -1;
    for (const Place* place = open; place != open + open_count; ++place) {
      const Bits<Vec<T>> lanes = is_open(load(bounds[place->row] + place->query), load(worst + place->query));
      for (int lane = 0; lane < LANES<T> && place->query + lane < Q; ++lane) {
        if (!lanes[lane]) continue;
        const Index n = first + place->row;
        if (n != loaded) load_prototype(loaded = n);
        score(place->query + lane, n);
      }
    }
  }

  void write(const View& distances, const View& indices) const {
    T* sorted = Matrix<T>(1, k)[0];
    for (Index q = 0; q < Q; ++q) {
      const Best<T> best = {entries + q * k};
      for (Index j = k - 1; j >= 0; --j) {
        sorted[j] = best.heap[0].distance;
        store_position(indices[q], j, best.heap[0].n);
        best.replace_worst(Entry(best.heap[j]), j);
      }
      store_row(distances[q], sorted, k);
    }
  }

 private:
  using Entry = typename Best<T>::Entry;
  struct Place {
    int16_t row, query;
  };
  const Tile& tile;
  const Matrix<T> raw;
  T* const worst;  // each query's k-th best so far
  Entry* const entries;
  Place* const open;
  Index open_count = 0;

  // An overflow proves nothing.
  static INLINE Bits<Vec<T>> is_open(Vec<T> bound, Vec<T> limit) { return ~((bound > limit) & (bound < INF<T>)); }

  void load_prototype(Index n) const {
    load_row(raw[0], tile.operand[PROTOTYPES][n], D);
    if (WEIGHTED) load_row(raw[1], tile.operand[SCORES][n], D);
  }

  void score(Index q, Index n) const {
    const T distance = distance_of<T, WEIGHTED>(query[q], raw[0], raw[1], D);
    const Entry entry = {distance == distance ? distance : -INF<T>, distance, n};
    if (!entries[q * k].worse(entry)) return;
    Best<T>{entries + q * k}.replace_worst(entry, k);
    worst[q] = entries[q * k].key;
  }
};

template <class T, bool WEIGHTED>
void by_product(const Tile& tile) {
  Search<T, WEIGHTED> search(tile);
  const ProductScreen<T, WEIGHTED> screen(search.query, search.mean_query(), min(search.N, BLOCK));
  for (Index first = 0; first < search.N; first += BLOCK) {
    const Index count = min(BLOCK, search.N - first);
    screen.multiply(tile.operand[PROTOTYPES].from(first), tile.operand[SCORES].from(first), count, search.bounds);
    search.find_open(screen, count);
    search.score_open(first);
  }
  search.write(tile.operand[OUTPUTS + DISTANCES], tile.operand[OUTPUTS + INDICES]);
}

// Where bytes leave too many pairs open, the plain product takes over, for twice as many blocks each time.
// `centre`, `codes` and `facts` are the stored ones, or absent.
inline void by_bytes(const Tile& tile, const View& centre, const View& codes, const View& facts, const View* outputs) {
  Search<float, false> search(tile);
  const bool are_few = search.Q < ByteScreen::FEW;
  const float* mean_query = search.mean_query();
  const ByteScreen bytes(search.query, centre ? read_row<float>(centre, search.D) : mean_query, BLOCK);
  const ProductScreen<float, false> floats(search.query, mean_query, BLOCK);
  Index pause = 0, next_pause = 1;
  for (Index first = 0; first < search.N; first += BLOCK) {
    const Index count = min(BLOCK, search.N - first);
    const View prototypes = tile.operand[PROTOTYPES].from(first);
    if (pause == 0) {
      const auto row_of = [&](Index i) INLINE_LAMBDA { return min(first + i, search.N - 1); };
      if (codes) bytes.multiply(codes, facts, count, search.bounds, row_of);
      else bytes.multiply(prototypes, count, search.bounds);
      const bool is_loose = search.find_open(bytes, count) * PAIRS_A_SCORE > count * search.Q && !are_few;
      pause = is_loose ? next_pause : 0;
      next_pause = is_loose ? min(2 * next_pause, 32) : 1;
    }
    if (pause > 0) {
      --pause;
      floats.multiply(prototypes, View{}, count, search.bounds);
      search.find_open(floats, count);
    }
    search.score_open(first);
  }
  search.write(outputs[DISTANCES], outputs[INDICES]);
}

template <class T>
void forward(const Tile& tile) {
  if (tile.operand[SCORES]) return by_product<T, true>(tile);
  const bool has_fast_bytes = VECTOR_BYTES > 16 || extensions().byte_dots;
  const bool is_large =
      tile.size['Q'] >= LEAST_QUERIES && tile.size['N'] >= LEAST_PROTOTYPES && tile.size['D'] >= LEAST_FEATURES;
  if (sizeof(T) == 4 && has_fast_bytes && is_large) {
    return by_bytes(tile, View{}, View{}, View{}, tile.operand + OUTPUTS);
  }
  by_product<T, false>(tile);
}

// With what the kernel `quantise` made of the prototypes.
inline void quantised(const Tile& tile) {
  by_bytes(tile, tile.operand[CENTRE], tile.operand[CODES], tile.operand[FACTS], tile.operand + QUANTISED_OUTPUTS);
}

inline Tiling quantised_tiling(const Sizes& size) {
  Tiling result = tiling(size);
  result.cycles /= size['W'] * size['F'];
  return result;
}

constexpr Kernel FORWARD = {"nearest_prototypes.forward", "QD ND ND K -> QK QK", tiling, forward<float>,
                            forward<double>};
constexpr Kernel QUANTISED = {"nearest_prototypes.quantised", "QD ND K D NW NF -> QK QK", quantised_tiling, quantised,
                              quantised};

}  // namespace fastproto::ISA::nearest_prototypes
