// The forward pass of cross-attention in one sweep over the scores, which takes three matrix products.
//
// The shorter sequence is packed whole, in chunks, and the longer goes by in blocks. Both softmaxes are online: when a
// token meets a larger score than any before, what it has gathered so far is scaled down.
#pragma once

#include <new>

#include "simd/bfloat16_pairs.h"
#include "simd/vec_math.h"

namespace fastproto::ISA::cross_attention {

// Operands come in pairs, the query's first. `which` is QUERY or SUPPORT, and so picks one of any pair.
enum Input { QUERY, SUPPORT, QUERY_MASK, SUPPORT_MASK, INPUTS };
enum Forward { OUT_QUERY = INPUTS, OUT_SUPPORT, QUERY_SOFTMAX, SUPPORT_SOFTMAX };  // only pieces have the last two

constexpr Index BLOCK_TOKENS = 264, CHUNK_TOKENS = 256;
constexpr Index MOST_PACKED = 1 << 21;  // numbers of the shorter sequence; beyond that, two passes keep memory bounded

// The kept tokens of one sequence, and for each the largest score so far and Σ exp(score − top).
template <class T>
struct Sequence {
  const View x, out;
  const Index length, D;
  const Kept kept;
  T *const top, *const total;

  Sequence(const Tile& tile, int which)
      : x(tile.operand[which]), out(tile.operand[OUT_QUERY + which]), length(tile.size["AB"[which]]), D(tile.size['D']),
        kept(tile.operand[QUERY_MASK + which], length), top(Matrix<T>(1, length)[0]),
        total(Matrix<T>::zeros(1, length)[0]) {
    fill(top, length, -INF<T>);
  }

  void read(const Matrix<T>& tokens, Index first) const {
    for (Index i = 0; i < tokens.rows; ++i) load_row(tokens[i], x[kept[first + i]], D);
  }

  // Divides the gathered rows by their totals and writes them, in order with the masked rows among them.
  void write(const Matrix<T>& gathered, Index first, const T* zeros) const {
    for (Index i = 0, at = first; i < gathered.rows; ++i, ++at) {
      write_zeros(at == 0 ? 0 : kept[at - 1] + 1, kept[at], zeros);
      const View row = out[kept[at]];
      const bool is_direct = is_dense<T>(row) && !row.add && D >= LANES<T>;
      T* to = is_direct ? reinterpret_cast<T*>(row.data) : gathered[i];
      const T* from = gathered[i];
      const Vec<T> share = splat(1 / total[at]);
      const Index last = is_direct ? D - LANES<T> : (D - 1) / LANES<T> * LANES<T>;
      for (Index d = 0; d < last; d += LANES<T>) store(to + d, load(from + d) * share);
      store(to + last, load(from + last) * share);
      if (!is_direct) store_row(row, from, D);
    }
    if (first + gathered.rows == kept.count) write_zeros(kept[kept.count - 1] + 1, length, zeros);
  }

  void write_zeros(Index first, Index end, const T* zeros) const {
    for (Index t = first; t < end && !out.add; ++t) store_row(out[t], zeros, D);
  }
};

template <class T>
INLINE void scale_row(T* row, Index n, T factor) {
  for (Index d = 0; factor != 1 && d < n; d += LANES<T>) store(row + d, load(row + d) * factor);
}

template <class T, bool PAIRS>
class Sweep {
 public:
  Sweep(const Sequence<T>& down, const Sequence<T>& across, T scale, const T* zeros)
      : down(down), across(across), scale(scale), zeros(zeros), D(down.D), rows(min(down.kept.count, BLOCK_TOKENS)),
        columns(min(across.kept.count, CHUNK_TOKENS)), tokens(max(rows, columns), D), gathered(rows, D),
        scores(rows, columns), row_weights(rows, columns), factors(Matrix<T>(1, max(rows, columns))[0]),
        paired_features(Pack::room(tokens.rows, Pack::depth(D))),
        paired_tokens(Pack::room(Pack::depth(tokens.rows), D)),
        paired_weights(Pack::room(max(rows, Pack::depth(rows)), max(columns, Pack::depth(columns)))) {}

  void run() const {
    const Index chunk_count = ceil_div(across.kept.count, columns);
    Chunk* chunks = scratch_array<Chunk>(chunk_count);
    for (Index c = 0; c < chunk_count; ++c) new (chunks + c) Chunk(pack(c * columns));
    for (Index first = 0; first < down.kept.count; first += rows) {
      const Matrix<T> block = tokens.slice(0, min(rows, down.kept.count - first));
      down.read(block, first);
      const Matrix<T> as_left = Pack::along_rows(block, paired_features),
                      as_right = Pack::down_columns(block, paired_tokens);
      for (Index c = 0; c < chunk_count; ++c) attend(as_left, as_right, first, chunks[c]);
      down.write(gathered.slice(0, block.rows), first, zeros);
    }
    for (Index c = 0; c < chunk_count; ++c) across.write(chunks[c].gathered, chunks[c].first, zeros);
  }

 private:
  using Pack = Packing<T, PAIRS>;
  struct Chunk {
    Index first;
    Panels<T> turned, tokens;
    Matrix<T> gathered;
  };
  const Sequence<T>&down, &across;
  const T scale;
  const T* const zeros;
  const Index D, rows, columns;
  const Matrix<T> tokens, gathered, scores, row_weights;
  T* const factors;  // by which what was gathered shrinks
  const Matrix<T> paired_features, paired_tokens, paired_weights;

  Chunk pack(Index first) const {
    const Index count = min(columns, across.kept.count - first);
    const bool is_used_once = !PAIRS && rows == down.kept.count;  // then copying it into panels would not pay
    const Matrix<T> chunk = is_used_once ? Matrix<T>(count, D) : tokens.slice(0, count);
    across.read(chunk, first);
    const Panels<T> turned(Pack::along_rows(chunk, paired_features).view().transposed(), Pack::depth(D), count, false);
    if (is_used_once) return {first, turned, chunk, Matrix<T>(count, D)};
    const Panels<T> as_right(Pack::down_columns(chunk, paired_tokens).view(), Pack::depth(count), D, false);
    return {first, turned, as_right, Matrix<T>(count, D)};
  }

  void attend(const Matrix<T>& as_left, const Matrix<T>& as_right, Index first, const Chunk& chunk) const {
    const Matrix<T> block(scores.data, as_left.rows, chunk.gathered.rows, scores.stride);
    const Matrix<T> weights(row_weights.data, block.rows, block.columns, row_weights.stride);
    product<T, PAIRS>(block, as_is(as_left), chunk.turned);

    weigh_rows(block, weights, down.top + first, down.total + first);
    for (Index i = 0; chunk.first > 0 && i < block.rows; ++i) scale_row(gathered[i], D, factors[i]);
    product<T, PAIRS>(gathered, as_is(Pack::along_rows(weights, paired_weights)), chunk.tokens, chunk.first > 0);

    weigh_columns(block, across.top + chunk.first, across.total + chunk.first);
    for (Index j = 0; first > 0 && j < block.columns; ++j) scale_row(chunk.gathered[j], D, factors[j]);
    product<T, PAIRS>(chunk.gathered, transposed(Pack::down_columns(block, paired_weights)), as_right, first > 0);
  }

  // Also scales the scores. Each step is a loop over all rows, so that their long chains of instructions overlap.
  void weigh_rows(const Matrix<T>& block, const Matrix<T>& weights, T* top, T* total) const {
    const Index last = (block.columns - 1) / LANES<T> * LANES<T>;
    const Bits<Vec<T>> inside = first_lanes<T>(block.columns - last);
    const Vec<T> times = splat(scale);
    for (Index i = 0; i < block.rows; ++i) {
      T* row = block[i];
      const Vec<T> tail = inside ? times * load(row + last) : splat(-INF<T>);
      Vec<T> high = larger(tail, splat(top[i]));
      store(row + last, tail);
      for (Index j = 0; j < last; j += LANES<T>) {
        const Vec<T> score = times * load(row + j);
        store(row + j, score);
        high = larger(score, high);
      }
      const T highest = largest(high);
      factors[i] = top[i] - highest;
      top[i] = highest;
    }
    for (Index i = block.rows; i % LANES<T>; ++i) factors[i] = 0;
    for (Index i = 0; i < block.rows; i += LANES<T>) store(factors + i, exp_nonpositive(load(factors + i)));
    for (Index i = 0; i < block.rows; ++i) {
      const T* from = block[i];
      T* to = weights[i];
      const Vec<T> highest = splat(top[i]);
      Vec<T> added = {};
      for (Index j = 0; j <= last; j += LANES<T>) {
        const Vec<T> weight = exp_nonpositive(load(from + j) - highest);
        store(to + j, weight);
        added += weight;
      }
      total[i] = total[i] * factors[i] + sum(added);
    }
  }

  // The weights take the place of the scores.
  void weigh_columns(const Matrix<T>& block, T* top, T* total) const {
    const Index stride = block.stride;
    in_groups<4>(ceil_div(block.columns, LANES<T>), [&](auto group, Index vector) INLINE_LAMBDA {
      constexpr int V = group;
      const Index j = vector * LANES<T>;
      T *const begin = block[0] + j, *const end = begin + block.rows * stride;
      Vec<T> high[V], added[V] = {};
      UNROLL for (int v = 0; v < V; ++v) high[v] = load(top + j + v * LANES<T>);
      for (const T* at = begin; at != end; at += stride) {
        UNROLL for (int v = 0; v < V; ++v) high[v] = larger(load(at + v * LANES<T>), high[v]);
      }
      for (T* at = begin; at != end; at += stride) {
        UNROLL for (int v = 0; v < V; ++v) {
          const Vec<T> weight = exp_nonpositive(load(at + v * LANES<T>) - high[v]);
          store(at + v * LANES<T>, weight);
          added[v] += weight;
        }
      }
      UNROLL for (int v = 0; v < V; ++v) {
        const Index at = j + v * LANES<T>;
        const Vec<T> factor = exp_nonpositive(load(top + at) - high[v]);
        store(factors + at, factor);
        store(top + at, high[v]);
        store(total + at, fma(load(total + at), factor, added[v]));
      }
    });
  }
};

// Writes `top` and `total` of each token of a sequence, for one that is a piece of a longer one's attention.
template <class T>
void write_softmax(const View& out, const Sequence<T>& sequence) {
  const Matrix<T> both = Matrix<T>::zeros(2, sequence.length);
  fill(both[0], sequence.length, -INF<T>);
  for (Index i = 0; i < sequence.kept.count; ++i) {
    both[0][sequence.kept[i]] = sequence.top[i];
    both[1][sequence.kept[i]] = sequence.total[i];
  }
  both.write(out);
}

template <class T, bool IS_PIECE = false>
void sweep(const Tile& tile) {
  const Sequence<T> query(tile, QUERY), support(tile, SUPPORT);
  const T* zeros = Matrix<T>::zeros(1, query.D)[0];
  const bool is_query_longer = query.kept.count > support.kept.count;
  const Sequence<T>&down = is_query_longer ? query : support, &across = is_query_longer ? support : query;
  const bool are_bfloat16 = query.x.dtype == DType::BF16 && support.x.dtype == DType::BF16 && sizeof(T) == 4;
  if (across.kept.count == 0) {
    query.write_zeros(0, query.length, zeros);
    support.write_zeros(0, support.length, zeros);
  } else if (are_bfloat16 && across.kept.count > LANES<T> && query.D > LANES<T> &&
             (extensions().bfloat16_dots || has_matrix_unit())) {
    Sweep<T, sizeof(T) == 4>(down, across, T(tile.scalar), zeros).run();
  } else {
    Sweep<T, false>(down, across, T(tile.scalar), zeros).run();
  }
  if (!IS_PIECE) return;
  write_softmax(tile.operand[QUERY_SOFTMAX], query);
  write_softmax(tile.operand[SUPPORT_SOFTMAX], support);
}

}  // namespace fastproto::ISA::cross_attention
