// HAPN's sentence encoder: for the states h = ReLU(conv1d(x)) of the kept tokens, their sum weighted by
// softmax(tanh(W h + b) · u), and their maximum.
//
// Bound by the products. The tokens of a few sentences make the rows of each, and their states never leave the cache.
#pragma once

#include "blocks/softmax.h"
#include "blocks/windows.h"

namespace fastproto::ISA::word_attention {

enum Input { X, FILTERS, FILTER_BIAS, WEIGHT, BIAS, DIRECTION, MASK, INPUTS };
enum Forward { OUT_SUM = INPUTS, OUT_MAX };
enum Backward {
  GRAD_SUM = INPUTS,
  GRAD_MAX,
  GRAD_X,
  GRAD_FILTERS,
  GRAD_FILTER_BIAS,
  GRAD_WEIGHT,
  GRAD_BIAS,
  GRAD_DIRECTION
};

constexpr Index SENTENCES = 64;  // in a tile, which share one copy of the weights
constexpr Index GROUP = 96;      // tokens, after which no further sentence joins the products

// The convolution does not depend on H, nor the attention's product on E and W.
inline Tiling forward_tiling(const Sizes& size) {
  constexpr double CYCLES = 0.05;  // of a product
  return {CYCLES / size['H'] + CYCLES / (size['E'] * size['W']), {}, SENTENCES};
}

inline Tiling backward_tiling(const Sizes& size) {
  constexpr int TIMES_FORWARD = 4;  // forward again, two more products for each of its own, and the pooling's gradient
  return {TIMES_FORWARD * forward_tiling(size).cycles, {}, SENTENCES};
}

template <class T>
struct Group {
  const Tile& tile;
  const Index D, H;
  const Panels<T> filters, weight;
  const T *conv_bias, *bias, *direction;
  Windows<T> sentence;
  Kept kept;
  Matrix<T> windows, states, hidden;  // a row for each token; `hidden` is what tanh takes
  T* const weights;
  Index* const start;  // the first row of each of the tile's sentences, and the end of the last one read

  explicit Group(const Tile& tile)
      : tile(tile), D(tile.size['D']), H(tile.size['H']),
        filters(filter_columns<T>(tile.operand[FILTERS], tile.size, tile.repeat[FILTERS])),
        weight(tile.operand[WEIGHT].transposed(), D, H, tile.repeat[WEIGHT]),
        conv_bias(read_row<T>(tile.operand[FILTER_BIAS], D)), bias(read_row<T>(tile.operand[BIAS], H)),
        direction(read_row<T>(tile.operand[DIRECTION], H)), sentence(tile.size, tile.size['E'], tile.size['T']),
        kept(sentence.length), windows(GROUP + sentence.length, sentence.W * sentence.E), states(windows.rows, D),
        hidden(windows.rows, H), weights(Matrix<T>(1, sentence.length)[0]), start(scratch_array<Index>(SENTENCES + 1)) {
  }

  // Takes sentences from `first` through both products, and returns the one after them.
  Index read(Index first) {
    Index b = first, rows = start[first] = 0;
    for (; b < tile.count && rows < GROUP; start[++b] = rows) {
      kept.read(tile.at(MASK, b), sentence.length);
      sentence.read(tile.at(X, b), tile.at(MASK, b), 0, sentence.length);
      for (Index i = 0; i < kept.count; ++i, ++rows) {
        fill(windows[rows], windows.columns, T(0));
        copy(windows[rows], sentence[kept[i]], windows.columns);
        copy(hidden[rows], bias, round_up(H, LANES<T>));
      }
    }
    windows.rows = states.rows = hidden.rows = rows;
    product(states, as_is(windows), filters);
    for (Index i = 0; i < rows; ++i) {
      T* state = states[i];
      for (Index d = 0; d < D; d += LANES<T>) store(state + d, relu(load(state + d) + load(conv_bias + d)));
    }
    product(hidden, as_is(states), weight, true);
    return b;
  }

  // Sets `weights` for sentence b, and returns its states.
  Matrix<T> attend(Index b) const {
    const Matrix<T> rows = hidden.slice(start[b], start[b + 1] - start[b]);
    in_groups<REGISTERS / 8>(rows.rows, [&](auto group, Index i) INLINE_LAMBDA {
      constexpr int G = group;
      Vec<T> total[G] = {}, x[G];
      for (Index h = 0; h < H; h += LANES<T>) {
        UNROLL for (int r = 0; r < G; ++r) x[r] = load(rows[i + r] + h);
        apply_tanh(x);
        UNROLL for (int r = 0; r < G; ++r) total[r] = fma(x[r], load(direction + h), total[r]);
      }
      store_sums(weights + i, total);
    });
    softmax(weights, rows.rows);
    return states.slice(start[b], rows.rows);
  }
};

template <class T>
void forward(const Tile& tile) {
  Group<T> group(tile);
  const Matrix<T> out(2, group.D);
  for (Index b = 0, end = 0; b < tile.count; ++b) {
    if (b == end) end = group.read(b);
    const Matrix<T> states = group.attend(b);
    for (Index d = 0; d < group.D; d += LANES<T>) {
      Vec<T> total = {}, top = {};
      for (Index i = 0; i < states.rows; ++i) {
        total = fma(splat(group.weights[i]), load(states[i] + d), total);
        top = larger_or_nan(load(states[i] + d), top);
      }
      store(out[0] + d, total);
      store(out[1] + d, top);
    }
    store_row(tile.at(OUT_SUM, b), out[0], group.D);
    store_row(tile.at(OUT_MAX, b), out[1], group.D);
  }
}

template <class T>
void backward(const Tile& tile) {
  Group<T> group(tile);
  const Index D = group.D, H = group.H, width = group.windows.columns;
  const Matrix<T> filter_matrix =
      filter_rows<T>(tile.operand[FILTERS], tile.size, group.sentence.pitch, tile.repeat[FILTERS]);
  const Panels<T> filters(filter_matrix.view(), D, width, tile.repeat[FILTERS]),
      weight(tile.operand[WEIGHT], H, D, tile.repeat[WEIGHT]);
  const auto grad_filters = Matrix<T>::zeros(D, width), grad_weight = Matrix<T>::zeros(H, D);
  T *grad_conv_bias = Matrix<T>::zeros(1, D)[0], *grad_bias = Matrix<T>::zeros(1, H)[0];
  T *grad_direction = Matrix<T>::zeros(1, H)[0], *dots = Matrix<T>(1, group.sentence.length)[0];
  const Matrix<T> grads(2, D);
  Matrix<T> grad_states(group.windows.rows, D);

  // Starts the gradient of sentence b's states, and turns its rows of `hidden` into their gradient.
  const auto through_pooling = [&](Index b) {
    const Matrix<T> states = group.attend(b), passed = grad_states.slice(group.start[b], states.rows);
    load_row(grads[0], tile.at(GRAD_SUM, b), D);
    load_row(grads[1], tile.at(GRAD_MAX, b), D);
    for (Index d = 0; d < D; d += LANES<T>) {
      Vec<T> top = {}, owed = load(grads[1] + d);
      for (Index i = 0; i < states.rows; ++i) top = larger(load(states[i] + d), top);
      for (Index i = 0; i < states.rows; ++i) {
        const auto wins = load(states[i] + d) == top;
        store(passed[i] + d, fma(splat(group.weights[i]), load(grads[0] + d), wins ? owed : Vec<T>{}));
        owed = wins ? Vec<T>{} : owed;
      }
    }
    for (Index i = 0; i < states.rows; ++i) {
      Vec<T> dot = {};
      for (Index d = 0; d < D; d += LANES<T>) dot = fma(load(states[i] + d), load(grads[0] + d), dot);
      dots[i] = sum(dot);
    }
    through_softmax(dots, group.weights, states.rows);
    for (Index i = 0; i < states.rows; ++i) {
      T* hidden = group.hidden[group.start[b] + i];
      for (Index h = 0; h < H; h += LANES<T>) {
        Vec<T> x[1] = {load(hidden + h)}, slope[1] = {x[0]};
        const Vec<T> factor[1] = {dots[i] * load(group.direction + h)};
        apply_tanh(x);
        times_tanh_slope(slope, factor);
        store(grad_direction + h, fma(splat(dots[i]), x[0], load(grad_direction + h)));
        store(grad_bias + h, load(grad_bias + h) + slope[0]);
        store(hidden + h, slope[0]);
      }
    }
  };

  for (Index first = 0, end; first < tile.count; first = end) {
    end = group.read(first);
    grad_states.rows = group.states.rows;
    for (Index b = first; b < end; ++b) through_pooling(b);
    product(grad_weight, transposed(group.hidden), group.states, true);
    product(grad_states, as_is(group.hidden), weight, true);
    for (Index i = 0; i < grad_states.rows; ++i) {
      T *state = group.states[i], *passed = grad_states[i];
      for (Index d = 0; d < D; d += LANES<T>) store(passed + d, load(state + d) <= 0 ? Vec<T>{} : load(passed + d));
      add_row(grad_conv_bias, passed, D);
    }
    product(grad_filters, transposed(grad_states), group.windows, true);
    if (!tile.operand[GRAD_X]) continue;
    product(group.windows, as_is(grad_states), filters);
    for (Index b = first; b < end; ++b) {
      group.kept.read(tile.at(MASK, b), group.sentence.length);
      group.sentence.clear(0, group.sentence.length);
      for (Index i = 0; i < group.kept.count; ++i) group.sentence.add(group.kept[i], group.windows[group.start[b] + i]);
      group.sentence.write(tile.at(GRAD_X, b), tile.at(MASK, b), 0, group.sentence.length);
    }
  }
  write_filter_rows(tile.operand[GRAD_FILTERS], grad_filters, tile.size, group.sentence.pitch);
  store_row(tile.operand[GRAD_FILTER_BIAS], grad_conv_bias, D);
  grad_weight.write(tile.operand[GRAD_WEIGHT]);
  store_row(tile.operand[GRAD_BIAS], grad_bias, H);
  store_row(tile.operand[GRAD_DIRECTION], grad_direction, H);
}

constexpr Kernel FORWARD = {"word_attention.forward", "TE *DEW *D *HD *H *H T -> D D", forward_tiling, forward<float>,
                            forward<double>};
constexpr Kernel BACKWARD = {"word_attention.backward", "TE *DEW *D *HD *H *H T D D -> TE *DEW *D *HD *H *H",
                             backward_tiling, backward<float>, backward<double>};

}  // namespace fastproto::ISA::word_attention
