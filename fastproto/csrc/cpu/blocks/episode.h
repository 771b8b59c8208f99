// One episode as the kernels of the transductive heads hold it. ops/layers/episode.py is the same in PyTorch.
//
// Scores are matrices with a row for each class that has shots, so that a softmax takes many queries at once.
#pragma once

#include "blocks/product.h"
#include "simd/vec_math.h"

namespace fastproto::ISA::episode {

enum Operand { SUPPORT, QUERY, MASK, SETTINGS, OUT };
// Each kernel numbers its own settings on from these.
enum Setting { NORMALIZE, CENTRE, POWER, SCALE, SHARED_SETTINGS };

constexpr char SIGNATURE[] = "NKD QD NK P -> QN";

// An episode is never cut. PASSES is about how often each row is multiplied by each class.
template <int PASSES>
Tiling tiling(const Sizes& size) {
  const double rows = size['N'] * size['K'] + size['Q'];
  return {0.05 * PASSES * rows / (size['K'] * size['Q'] * size['P']), {}};
}

template <class V>
INLINE V square_root(V v) {
#ifdef INTRINSIC
  if constexpr (sizeof(Lane<V>) == 4) return INTRINSIC(sqrt_ps)(v);
  else return INTRINSIC(sqrt_pd)(v);
#else
  UNROLL for (int i = 0; i < LANES<Lane<V>>; ++i) v[i] = __builtin_sqrt(v[i]);
  return v;
#endif
}

// What scales a vector with this squared length to unit length. A zero vector stays as it is.
template <class T>
INLINE T inverse_length(T square) {
  return square > 0 ? T(1 / __builtin_sqrt(square)) : 1;
}

template <class T>
INLINE T dot(const T* a, const T* b, Index n) {
  Vec<T> total[4] = {};
  in_groups<4>(ceil_div(n, LANES<T>), [&](auto count, Index first) INLINE_LAMBDA {
    UNROLL for (int i = 0; i < decltype(count)::value; ++i) {
      total[i] = fma(load(a + (first + i) * LANES<T>), load(b + (first + i) * LANES<T>), total[i]);
    }
  });
  return sum((total[0] + total[1]) + (total[2] + total[3]));
}

template <class T>
INLINE void scale_row(T* row, T factor, Index n) {
  for (Index i = 0; i < n; i += LANES<T>) store(row + i, load(row + i) * factor);
}

template <class T>
INLINE void add_scaled(T* to, const T* from, T factor, Index n) {
  for (Index i = 0; i < n; i += LANES<T>) store(to + i, fma(load(from + i), splat(factor), load(to + i)));
}

template <class T, int A, int B>
__attribute__((noinline)) void dots_tile(T* out, Index out_stride, const T* a, const T* b, Index stride, Index depth) {
  Vec<T> total[A][B] = {};
  for (Index d = 0; d < depth; d += LANES<T>) {
    Vec<T> right[B];
    UNROLL for (int j = 0; j < B; ++j) right[j] = pinned(load(b + j * stride + d));
    UNROLL for (int i = 0; i < A; ++i) {
      const Vec<T> left = pinned(load(a + i * stride + d));
      UNROLL for (int j = 0; j < B; ++j) total[i][j] = fma(left, right[j], total[i][j]);
    }
  }
  UNROLL for (int i = 0; i < A; ++i) store_sums(out + i * out_stride, total[i]);
}

// out = a · bᵀ, with no transposed copy of b. With `from_diagonal`, entries below it may be left out.
template <class T>
void dots(const Matrix<T>& out, const Matrix<T>& a, const Matrix<T>& b, bool from_diagonal = false) {
  in_whole_groups<5>(a.rows, [&](auto A, Index i) {
    const auto tile = [&](auto B, Index j) {
      dots_tile<T, decltype(A)::value, decltype(B)::value>(out[i] + j, out.stride, a[i], b[j], a.stride, a.columns);
    };
    in_groups<REGISTERS / 8>(b.rows, tile, from_diagonal ? i : 0);
  });
}

template <class T>
Matrix<T> gram_matrix(const Matrix<T>& rows) {
  const auto gram = Matrix<T>::zeros(rows.rows, rows.rows);
  dots(gram, rows, rows, true);
  for (Index i = 0; i < rows.rows; ++i) {
    for (Index j = 0; j < i; ++j) gram[i][j] = gram[j][i];
  }
  return gram;
}

// The largest of each column, for one vector of columns from `first`.
template <class T>
INLINE Vec<T> column_maxima(const Matrix<T>& scores, Index first) {
  Vec<T> best = load(scores[0] + first);
  for (Index c = 1; c < scores.rows; ++c) best = larger(best, load(scores[c] + first));
  return best;
}

// The softmax of one vector of columns. Returns the logarithms of their denominators.
template <class T>
INLINE Vec<T> column_softmax(const Matrix<T>& to, const Matrix<T>& scores, Index first) {
  constexpr T NEGLIGIBLE = -60;  // lower ones would lead to subnormal numbers, which are slow
  const Vec<T> best = column_maxima(scores, first);
  Vec<T> total = {};
  for (Index c = 0; c < scores.rows; ++c) {
    const Vec<T> odds = exp_nonpositive(larger(splat(NEGLIGIBLE), load(scores[c] + first) - best));
    store(to[c] + first, odds);
    total += odds;
  }
  const Vec<T> inverse = 1 / total;
  for (Index c = 0; c < scores.rows; ++c) store(to[c] + first, load(to[c] + first) * inverse);
  return best + log_positive(total);
}

template <class T>
struct Episode {
  const Tile& tile;
  const Index N = tile.size['N'], K = tile.size['K'], Q = tile.size['Q'], D = tile.size['D'];
  const T* const settings = read_row<T>(tile.operand[SETTINGS], tile.size['P']);
  Matrix<T> rows{Q + N * K, D};                       // the queries, and then the kept shots by class
  T* const squares = read_row<T>({}, Q + N * K);      // of the rows' lengths
  T* const is_query = read_row<T>({}, Q + N * K);     // 1 or 0 for each row
  Index* const starts = scratch_array<Index>(N + 1);  // the first row of each class that has shots
  Kept classes{N};

  explicit Episode(const Tile& tile) : tile(tile) {
    Index count = 0;
    for (; count < Q; ++count) {
      read(count, tile.operand[QUERY][count]);
      is_query[count] = 1;
    }
    starts[0] = Q;
    for (Index n = 0; n < N; ++n) {
      for (Index k = 0; k < K; ++k) {
        if (is_kept(tile.operand[MASK][n], k)) read(count++, tile.operand[SUPPORT][n][k]);
      }
      if (count == starts[classes.count]) continue;
      classes.at[classes.count++] = n;
      starts[classes.count] = count;
    }
    rows.rows = count;
  }

  void read(Index r, const View& view) const {
    load_row(rows[r], view, D);
    squares[r] = dot(rows[r], rows[r], D);
  }

  INLINE Index shots_of(Index c) const { return starts[c + 1] - starts[c]; }
  INLINE Matrix<T> queries() const { return rows.slice(0, Q); }
  INLINE bool can_share_evenly() const { return classes.count <= Q; }

  bool is_finite() const {
    for (Index r = 0; r < rows.rows; ++r) {
      if (!(squares[r] < INF<T>)) return false;
    }
    return true;
  }

  bool is_never_negative() const {
    for (Index r = 0; r < rows.rows; ++r) {
      Vec<T> least = {};
      for (Index d = 0; d < D; d += LANES<T>) least = smaller(least, load(rows[r] + d));
      if (any(least < 0)) return false;
    }
    return true;
  }

  void raise_to(T power) const {
    for (Index r = 0; r < rows.rows; ++r) {
      for (Index d = 0; d < D; d += LANES<T>) {
        const Vec<T> x = load(rows[r] + d) + T(1e-6);
        if (power == T(0.5)) {
          store(rows[r] + d, square_root(x));
        } else {
          const Vec<T> log = power * log_positive(x), small = exp_nonpositive(-abs(log));
          store(rows[r] + d, log > 0 ? 1 / small : small);
        }
      }
      for (Index d = D; d % LANES<T>; ++d) rows[r][d] = 0;
      squares[r] = dot(rows[r], rows[r], D);
    }
  }

  void normalize() const {
    for (Index r = 0; r < rows.rows; ++r) {
      scale_row(rows[r], inverse_length(squares[r]), D);
      squares[r] = squares[r] > 0;
    }
  }

  // Adds `factor` times the mean of the rows from `first` up to `last`.
  void add_mean(T* to, Index first, Index last, T factor = 1) const {
    for (Index r = first; r < last; ++r) add_scaled(to, rows[r], factor / (last - first), D);
  }

  // Returns what was added to each row.
  const T* centre() const {
    T* const shift = read_row<T>({}, D);
    add_mean(shift, 0, rows.rows, -1);
    for (Index r = 0; r < rows.rows; ++r) {
      add_row(rows[r], shift, D);
      squares[r] = dot(rows[r], rows[r], D);
    }
    return shift;
  }

  void transform() const {
    if (settings[POWER] != 1 && is_never_negative()) raise_to(settings[POWER]);
    if (settings[NORMALIZE]) normalize();
    if (settings[CENTRE]) centre();
    if (settings[CENTRE] && settings[NORMALIZE]) normalize();
  }

  Matrix<T> means() const {
    const auto means = Matrix<T>::zeros(classes.count, D);
    for (Index c = 0; c < classes.count; ++c) add_mean(means[c], starts[c], starts[c + 1]);
    return means;
  }
};

// The kernel of a head whose `scores_of` maps the transformed episode to scores that begin with the queries'.
template <class T, Matrix<T> (*scores_of)(const Episode<T>&)>
void forward(const Tile& tile) {
  const Episode<T> episode(tile);
  const bool is_scored = episode.classes.count > 0 && episode.is_finite();
  if (is_scored) episode.transform();
  const Matrix<T> scores = is_scored ? scores_of(episode) : Matrix<T>(1, 1);
  T* const logits = Matrix<T>(1, episode.N)[0];
  fill(logits, episode.N, -INF<T>);
  for (Index q = 0; q < episode.Q; ++q) {
    for (Index c = 0; c < episode.classes.count; ++c) {
      logits[episode.classes[c]] = is_scored ? scores[c][q] : T(__builtin_nan(""));
    }
    store_row(tile.operand[OUT][q], logits, episode.N);
  }
}

}  // namespace fastproto::ISA::episode
