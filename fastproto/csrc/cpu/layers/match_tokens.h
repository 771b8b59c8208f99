// MLMAN's local matching of one query with one class: for each kept token x of either side, and what cross-attention
// makes of it, c: W [c; |x - c|; x ⊙ c] + u, where u is what the rest of the layer makes of x.
//
// Bound by the product with W. A pair's attended tokens and features never leave the cache.
#pragma once

#include "ops/cross_attention.h"

namespace fastproto::ISA::match_tokens {

enum Input { QUERY, SUPPORT, QUERY_TERMS, SUPPORT_TERMS, WEIGHT, QUERY_MASK, SUPPORT_MASK, INPUTS };
enum Forward { OUT_QUERY = INPUTS, OUT_SUPPORT };
enum Backward {
  GRAD_OUT_QUERY = INPUTS,
  GRAD_OUT_SUPPORT,
  GRAD_QUERY,
  GRAD_SUPPORT,
  GRAD_QUERY_TERMS,
  GRAD_SUPPORT_TERMS,
  GRAD_WEIGHT
};

constexpr Index CHUNK = 72;  // tokens

constexpr double FORWARD_CYCLES = 0.15, BACKWARD_CYCLES = 0.3;  // for one product with W, and for two

// The work grows as A + B, and not as their product.
inline Tiling tiling(const Sizes& size, double cycles) { return {cycles * (1. / size['A'] + 1. / size['B']), {}}; }
inline Tiling forward_tiling(const Sizes& size) { return tiling(size, FORWARD_CYCLES); }
inline Tiling backward_tiling(const Sizes& size) { return tiling(size, BACKWARD_CYCLES); }

// The kept tokens of both sides as one list, the query's first.
template <class T>
struct Pair {
  const Tile& tile;
  const Index D, H;
  const Kept kept[2];
  const Index count;
  const Matrix<T> tokens, context;
  Matrix<T> features, hidden;  // a chunk's rows

  explicit Pair(const Tile& tile)
      : tile(tile), D(tile.size['D']), H(tile.size['H']),
        kept{{tile.operand[QUERY_MASK], tile.size['A']}, {tile.operand[SUPPORT_MASK], tile.size['B']}},
        count(kept[0].count + kept[1].count), tokens(count, D), context(count, D), features(CHUNK, 3 * D + LANES<T>),
        hidden(CHUNK, H) {
    features.columns = 3 * D;
    for (Index i = 0; i < count; ++i) load_row(tokens[i], row(QUERY, i), D);
    context.clear();
    attend<false>({context});
  }

  // Token i in the operand `first`, which belongs to the query, or in the next, which belongs to the support.
  INLINE View row(int first, Index i) const {
    return i < kept[0].count ? tile.operand[first][kept[0][i]] : tile.operand[first + 1][kept[1][i - kept[0].count]];
  }

  // Cross-attention of the tokens. `more` are its operands after the masks, each for both sides.
  template <bool BACKWARD>
  void attend(const Matrix<T> (&more)[1 + BACKWARD]) const {
    if (kept[0].count == 0 || kept[1].count == 0) return;
    Tile inner = {};
    inner.size = tile.size;
    inner.scalar = 1;
    for (int side = 0; side < 2; ++side) {
      const Index first = side * kept[0].count;
      inner.size.extent["AB"[side] - 'A'] = kept[side].count;
      inner.operand[cross_attention::QUERY + side] = tokens.view().from(first);
      inner.operand[cross_attention::INPUTS + side] = more[0].view().from(first);
      if constexpr (BACKWARD) inner.operand[cross_attention::GRAD_QUERY + side] = more[1].view().from(first).adding();
    }
    cross_attention::run<T, BACKWARD>(inner);
  }

  // Fills `features` for the chunk that starts at token `first`. Each block's last vector spills into the next block.
  void expand(Index first) {
    features.rows = hidden.rows = min(CHUNK, count - first);
    for (Index i = 0; i < features.rows; ++i) {
      const T *token_row = tokens[first + i], *context_row = context[first + i];
      T* to = features[i];
      for (Index width = D, d = (width - 1) / LANES<T> * LANES<T>; d >= 0; d -= LANES<T>) {
        const Vec<T> x = load(token_row + d), c = load(context_row + d);
        store(to + d, c);
        store(to + width + d, abs(x - c));
        store(to + 2 * width + d, x * c);
      }
    }
  }

  // Zeroes the masked tokens in a pair of outputs.
  void write_zeros(int first, Index width) const {
    const T* zeros = Matrix<T>::zeros(1, width)[0];
    for (int side = 0; side < 2; ++side) {
      const View& out = tile.operand[first + side];
      for (Index t = 0; out && !out.add && t < tile.size["AB"[side]]; ++t) {
        if (!is_kept(tile.operand[QUERY_MASK + side], t)) store_row(out[t], zeros, width);
      }
    }
  }
};

template <class T>
void forward(const Tile& tile) {
  const Panels<T> weight(tile.operand[WEIGHT].transposed(), tile.size['F'], tile.size['H'], tile.repeat[WEIGHT]);
  Pair<T> pair(tile);
  for (Index first = 0; first < pair.count; first += CHUNK) {
    pair.expand(first);
    for (Index i = 0; i < pair.hidden.rows; ++i) load_row(pair.hidden[i], pair.row(QUERY_TERMS, first + i), pair.H);
    product(pair.hidden, as_is(pair.features), weight, true);
    for (Index i = 0; i < pair.hidden.rows; ++i) store_row(pair.row(OUT_QUERY, first + i), pair.hidden[i], pair.H);
  }
  pair.write_zeros(OUT_QUERY, pair.H);
}

template <class T>
void backward(const Tile& tile) {
  const Index D = tile.size['D'], H = tile.size['H'];
  const Panels<T> weight(tile.operand[WEIGHT], H, 3 * D, tile.repeat[WEIGHT]);
  const Matrix<T> grad_weight(H, 3 * D);
  Pair<T> pair(tile);
  const Matrix<T> grad_tokens(pair.count, D);
  if (pair.count == 0) grad_weight.clear();
  for (Index first = 0; first < pair.count; first += CHUNK) {
    pair.expand(first);
    for (Index i = 0; i < pair.hidden.rows; ++i) {
      load_row(pair.hidden[i], pair.row(GRAD_OUT_QUERY, first + i), H);
      store_row(pair.row(GRAD_QUERY_TERMS, first + i), pair.hidden[i], H);
    }
    product(grad_weight, transposed(pair.hidden), pair.features, first > 0);
    // The features and the context have served, and their gradients take their place.
    product(pair.features, as_is(pair.hidden), weight);
    for (Index i = 0; i < pair.hidden.rows; ++i) {
      const T *token_row = pair.tokens[first + i], *from = pair.features[i];
      T *context_row = pair.context[first + i], *to = grad_tokens[first + i];
      for (Index d = 0; d < D; d += LANES<T>) {
        const Vec<T> x = load(token_row + d), c = load(context_row + d), both = load(from + 2 * D + d);
        const Vec<T> gap = x == c ? Vec<T>{} : times_sign(load(from + D + d), x - c);
        store(to + d, fma(both, c, gap));
        store(context_row + d, fma(both, x, load(from + d) - gap));
      }
    }
  }
  pair.template attend<true>({pair.context, grad_tokens});
  for (Index i = 0; i < pair.count; ++i) store_row(pair.row(GRAD_QUERY, i), grad_tokens[i], D);
  pair.write_zeros(GRAD_QUERY, D);
  pair.write_zeros(GRAD_QUERY_TERMS, H);
  grad_weight.write(tile.operand[GRAD_WEIGHT]);
}

constexpr Kernel FORWARD = {"match_tokens.forward", "AD BD AH BH HF A B -> AH BH", forward_tiling, forward<float>,
                            forward<double>};
constexpr Kernel BACKWARD = {"match_tokens.backward", "AD BD AH BH HF A B AH BH -> AD BD AH BH HF", backward_tiling,
                             backward<float>, backward<double>};

}  // namespace fastproto::ISA::match_tokens
