// Attention in both directions between two sequences, from one matrix of scores.
//
// Only kept tokens are packed, so padding costs no arithmetic. The scores are computed in blocks that fit the cache.
// In backward, a first pass over the blocks finds each token's softmax denominator and a second uses it; sentences make
// one block, whose exponentials the second pass finds still in place. Forward does that only for huge sequences.
#pragma once

#include "ops/cross_attention_forward.h"

namespace fastproto::ISA::cross_attention {

enum Backward { GRAD_OUT_QUERY = INPUTS, GRAD_OUT_SUPPORT, GRAD_QUERY, GRAD_SUPPORT };
// Where backward's passes are made apart, the first gives each side's statistics, and the second takes them.
enum Apart { QUERY_STATISTICS = GRAD_QUERY, SUPPORT_STATISTICS, LATER_GRAD_QUERY, LATER_GRAD_SUPPORT };
constexpr int NO_OUTPUTS = -1;

constexpr double FORWARD_CYCLES = 0.2, BACKWARD_CYCLES = 0.4;  // for three products, and for seven

inline Tiling forward_tiling(const Sizes&) { return {FORWARD_CYCLES, {}}; }
inline Tiling backward_tiling(const Sizes&) { return {BACKWARD_CYCLES, {}}; }

// The size of one side's block.
constexpr Index BLOCK_NUMBERS = 110'000, MOST_TOKENS = 192;  // about 440 KB
constexpr Index TOKEN_GRAIN = 48;                            // a multiple of both grains::ROWS and grains::VECTOR

// One of the two sequences, and the block of it that is packed.
template <class T>
struct Side {
  const View x, grad, out;  // `out` is the attended tokens in forward, and the gradient of x in backward
  const Index length;
  const Kept kept;
  // For each kept token, over the other side: the largest score, Σ exp(score - top), and the weighted mean of
  // the weights' gradients.
  T *top, *total, *mean;
  const Index capacity;
  Index first = -1;
  Matrix<T> tokens, grads, result;

  Side(const Tile& tile, int which, bool backward, int outputs)
      : x(tile.operand[which]), grad(backward ? tile.operand[GRAD_OUT_QUERY + which] : View{}),
        out(outputs < 0 ? View{} : tile.operand[outputs + which]), length(tile.size["AB"[which]]),
        kept(tile.operand[QUERY_MASK + which], length),
        capacity(
            min(max(kept.count, 1), min(MOST_TOKENS, round_up(ceil_div(BLOCK_NUMBERS, tile.size['D']), TOKEN_GRAIN)))),
        tokens(capacity, tile.size['D']), grads(backward ? capacity : 0, tile.size['D']),
        result(capacity, tile.size['D']) {
    const Matrix<T> statistics = Matrix<T>::zeros(3, length);
    top = statistics[0];
    total = statistics[1];
    mean = statistics[2];
    fill(top, length, -INF<T>);
  }

  // Packs the block that starts at this kept token. Says whether it was not there already.
  bool seek(Index start) {
    if (start == first) return false;
    first = start;
    tokens.rows = grads.rows = result.rows = min(capacity, kept.count - start);
    for (Index i = 0; i < tokens.rows; ++i) load_row(tokens[i], x[kept[first + i]], tokens.columns);
    for (Index i = 0; grad && i < tokens.rows; ++i) load_row(grads[i], grad[kept[first + i]], tokens.columns);
    return true;
  }

  void write(bool add) const {
    for (Index i = 0; i < result.rows; ++i) store_row(out[kept[first + i]].adding(add), result[i], result.columns);
  }

  // `top`, `total` and `mean` as three rows, with a column for every token.
  void write_statistics(const View& view) const {
    const Matrix<T> all = Matrix<T>::zeros(3, length);
    fill(all[0], length, -INF<T>);
    for (Index i = 0; i < kept.count; ++i) {
      all[0][kept[i]] = top[i];
      all[1][kept[i]] = total[i];
      all[2][kept[i]] = mean[i];
    }
    all.write(view);
  }

  void read_statistics(const View& view) const {
    const Matrix<T> all(view, 3, length);
    for (Index i = 0; i < kept.count; ++i) {
      top[i] = all[0][kept[i]];
      total[i] = all[1][kept[i]];
      mean[i] = all[2][kept[i]];
    }
  }

  void write_zeros(bool kept_too) const {
    if (!out || out.add) return;
    fill(result[0], result.columns, T(0));
    for (Index t = 0, next = 0; t < length; ++t) {
      if (!kept_too && next < kept.count && kept[next] == t) ++next;
      else store_row(out[t], result[0], result.columns);
    }
  }
};

// A block of scores. The longer side runs down it and the shorter, which has to be transposed, across.
template <class T, bool BACKWARD>
struct Block {
  Side<T>&down, &across;
  const T scale;
  const bool whole;  // it is the only block, and both passes are made
  const Multiplier<T> multiplier;
  Matrix<T> turned, turned_grads;  // the tokens of `across` and their gradients, transposed
  // `down_x` belongs to the softmax of the tokens of `down`, which runs along rows; `across_x` runs along columns.
  Matrix<T> scores, down_weights, across_weights, down_grads, across_grads;

  Block(Side<T>& down, Side<T>& across, T scale, bool both_passes, bool in_pairs)
      : down(down), across(across), scale(scale),
        whole(both_passes && down.kept.count <= down.capacity && across.kept.count <= across.capacity),
        multiplier(in_pairs, max(down.capacity, across.capacity), max(down.capacity, down.tokens.columns)),
        turned(down.tokens.columns, across.capacity), turned_grads(BACKWARD ? turned.rows : 0, across.capacity),
        scores(down.capacity, across.capacity), down_weights(scores.rows, scores.columns),
        across_weights(scores.rows, scores.columns), down_grads(BACKWARD ? scores.rows : 0, scores.columns),
        across_grads(down_grads.rows, scores.columns) {}

  template <class Body>
  void for_each(Body&& body) {
    for (Index column = 0; column < across.kept.count; column += across.capacity) {
      for (Index row = 0; row < down.kept.count; row += down.capacity) {
        seek(row, column);
        body();
      }
    }
  }

  void seek(Index row, Index column) {
    const bool new_columns = across.seek(column), new_rows = down.seek(row);
    if (!new_columns && !new_rows) return;
    Matrix<T>* const all[] = {&scores, &down_weights, &across_weights, &down_grads, &across_grads};
    for (Matrix<T>* matrix : all) {
      matrix->rows = down.tokens.rows;
      matrix->columns = across.tokens.rows;
    }
    if (new_columns) {
      turned.columns = turned_grads.columns = across.tokens.rows;
      transpose(turned, across.tokens);
      if (BACKWARD) transpose(turned_grads, across.grads);
    }
    multiplier.times(scores, down.tokens, turned);
    if (BACKWARD) {
      multiplier.times(down_grads, down.grads, turned);
      multiplier.times(across_grads, down.tokens, turned_grads);
    }
    const Index last = (scores.columns - 1) / LANES<T> * LANES<T>;
    const Bits<Vec<T>> inside = first_lanes<T>(scores.columns - last);
    for (Index i = 0; i < scores.rows; ++i) {
      T* row = scores[i];
      for (Index j = 0; j < last; j += LANES<T>) store(row + j, scale * load(row + j));
      store(row + last, inside ? scale * load(row + last) : splat(-INF<T>));
    }
  }

  // Takes `count` vectors of this block, `step` apart from `first`, into a running softmax. `top_of` and `sum_of`
  // finish a reduction: across the lanes for a row, and not at all for columns, which have a lane each.
  template <class Top, class Sum>
  INLINE void absorb(Vec<T>& top, Vec<T>& total, Vec<T>& mean, T* weights, const Matrix<T>& grads, Index first,
                     Index step, Index count, Top top_of, Sum sum_of) const {
    const Index end = first + count * step;
    Vec<T> high = top, added = {};
    for (Index at = first; at < end; at += step) high = larger(load(scores.data + at), high);
    high = top_of(high);
    for (Index at = first; at < end; at += step) {
      store(weights + at, exp_nonpositive(load(scores.data + at) - high));
      added += load(weights + at);
    }
    const Vec<T> earlier = whole ? Vec<T>{} : total * exp_nonpositive(top - high), earlier_mean = mean;
    top = high;
    total = earlier + sum_of(added);
    // The second round removes the first one's rounding, which the scores' gradient would magnify where it cancels.
    for (int round = 0; BACKWARD && round < 2; ++round) {
      Vec<T> moment = {};
      for (Index at = first; at < end; at += step) {
        moment = fma(load(weights + at), load(grads.data + at) - mean, moment);
      }
      mean += fma(earlier, earlier_mean - mean, sum_of(moment)) / total;
    }
  }

  // Takes this block into both sides' running softmax.
  void accumulate() const {
    for (Index i = 0, at = down.first; i < scores.rows; ++i, ++at) {
      Vec<T> top = splat(down.top[at]), total = splat(down.total[at]), mean = splat(down.mean[at]);
      absorb(
          top, total, mean, down_weights.data, down_grads, i * scores.stride, LANES<T>,
          ceil_div(scores.columns, LANES<T>), [](Vec<T> v) { return splat(largest(v)); },
          [](Vec<T> v) { return splat(sum(v)); });
      down.top[at] = top[0];
      down.total[at] = total[0];
      down.mean[at] = mean[0];
    }
    const auto as_it_is = [](Vec<T> v) { return v; };
    for (Index j = 0, at = across.first; j < scores.columns; j += LANES<T>, at += LANES<T>) {
      Vec<T> top = load(across.top + at), total = load(across.total + at), mean = load(across.mean + at);
      absorb(top, total, mean, across_weights.data, across_grads, j, scores.stride, scores.rows, as_it_is, as_it_is);
      store(across.top + at, top);
      store(across.total + at, total);
      store(across.mean + at, mean);
    }
  }

  // Sets both matrices of weights. In backward it also replaces the scores by their gradient.
  void weigh() const {
    for (Index i = 0; i < scores.rows; ++i) {
      const T top = down.top[down.first + i], total = down.total[down.first + i], mean = down.mean[down.first + i];
      for (Index j = 0, at = across.first; j < scores.columns; j += LANES<T>, at += LANES<T>) {
        const Vec<T> score = load(scores[i] + j), column_total = load(across.total + at);
        const Vec<T> along_row = (whole ? load(down_weights[i] + j) : exp_nonpositive(score - top)) / total;
        const Vec<T> along_column =
            (whole ? load(across_weights[i] + j) : exp_nonpositive(score - load(across.top + at))) / column_total;
        store(down_weights[i] + j, along_row);
        store(across_weights[i] + j, along_column);
        if (!BACKWARD) continue;
        const Vec<T> column_part = along_column * (load(across_grads[i] + j) - load(across.mean + at));
        store(scores[i] + j, scale * fma(along_row, load(down_grads[i] + j) - mean, column_part));
      }
    }
  }
};

enum class Passes { BOTH, FIRST, SECOND };

template <class T, bool BACKWARD, Passes PASSES = Passes::BOTH>
void in_two_passes(const Tile& tile) {
  const int outputs = !BACKWARD                  ? OUT_QUERY
                      : PASSES == Passes::BOTH   ? GRAD_QUERY
                      : PASSES == Passes::SECOND ? LATER_GRAD_QUERY
                                                 : NO_OUTPUTS;
  Side<T> query(tile, QUERY, BACKWARD, outputs), support(tile, SUPPORT, BACKWARD, outputs);
  const bool empty = query.kept.count == 0 || support.kept.count == 0, longer = query.kept.count > support.kept.count;
  query.write_zeros(empty);
  support.write_zeros(empty);
  Side<T>&down = longer ? query : support, &across = longer ? support : query;
  // Passes that are made apart must round the scores alike, however their tiles are cut.
  const bool is_long_enough = PASSES != Passes::BOTH || across.kept.count > LANES<T>;
  const bool in_pairs =
      BACKWARD && is_long_enough && is_for_matrix_unit(tile, QUERY, SUPPORT, GRAD_OUT_QUERY, GRAD_OUT_SUPPORT);
  constexpr int PARTS = 2;  // of the scores' gradient, whose product cancels far from the origin
  Block<T, BACKWARD> block(down, across, T(tile.scalar), PASSES == Passes::BOTH, in_pairs);
  const Multiplier<T>& multiplier = block.multiplier;
  if (PASSES == Passes::SECOND) {
    query.read_statistics(tile.operand[QUERY_STATISTICS]);
    support.read_statistics(tile.operand[SUPPORT_STATISTICS]);
  } else {
    block.for_each([&] { block.accumulate(); });
  }
  if (PASSES == Passes::FIRST) {
    query.write_statistics(tile.operand[QUERY_STATISTICS]);
    support.write_statistics(tile.operand[SUPPORT_STATISTICS]);
    return;
  }
  block.for_each([&] {
    block.weigh();
    if (down.out) {
      multiplier.times(down.result, BACKWARD ? block.scores : block.down_weights, across.tokens, false, PARTS);
      if (BACKWARD) multiplier.times(down.result, block.across_weights, across.grads, true);
      down.write(across.first > 0);
    }
    if (across.out) {
      multiplier.transposed_times(across.result, BACKWARD ? block.scores : block.across_weights, down.tokens,
                                  down.first > 0, PARTS);
      if (BACKWARD) multiplier.transposed_times(across.result, block.down_weights, down.grads, true);
      if (down.first + down.tokens.rows == down.kept.count) across.write(false);
    }
  });
}

template <class T, bool BACKWARD>
void run(const Tile& tile) {
  const bool can_sweep = !BACKWARD && min(tile.size['A'], tile.size['B']) * tile.size['D'] <= MOST_PACKED;
  can_sweep ? sweep<T>(tile) : in_two_passes<T, BACKWARD>(tile);
}

constexpr Kernel FORWARD = {"cross_attention.forward", "AD BD A B -> AD BD", forward_tiling, run<float, false>,
                            run<double, false>};
constexpr Kernel BACKWARD = {"cross_attention.backward", "AD BD A B AD BD -> AD BD", backward_tiling, run<float, true>,
                             run<double, true>};

// For a few long pairs, ops/long_attention.py cuts both sequences into pieces. The kernels below take those.
//
// Threads that share out one side each have a copy of the other's gradient. Tiles let the scheduler keep those small.
inline Tiling gradients_tiling(const Sizes&) {
  constexpr double CYCLES = 0.1;  // the three statistics are an axis too, and multiply this
  constexpr Index TOKENS = 5 * MOST_TOKENS;
  return {CYCLES, {{'B', TOKENS, TOKEN_GRAIN}, {'A', TOKENS, TOKEN_GRAIN}}, ONE_ELEMENT, COARSE};
}

constexpr Kernel PIECE = {"cross_attention.piece", "AD BD A B -> AD BD SA SB", forward_tiling, sweep<float, true>,
                          sweep<double, true>};
constexpr Kernel STATISTICS = {"cross_attention.statistics", "AD BD A B AD BD -> SA SB", forward_tiling,
                               in_two_passes<float, true, Passes::FIRST>, in_two_passes<double, true, Passes::FIRST>};
constexpr Kernel GRADIENTS = {"cross_attention.gradients", "AD BD A B AD BD SA SB -> AD BD", gradients_tiling,
                              in_two_passes<float, true, Passes::SECOND>, in_two_passes<double, true, Passes::SECOND>};

}  // namespace fastproto::ISA::cross_attention
