// MLMAN's summary of a sentence: ReLU, dropout, a bidirectional LSTM over the kept tokens, and its states' maximum and
// mean.
//
// A tile's sentences advance together, longest first, so that a step is one product over those that have not ended.
// Forward holds one step's states. Backward runs the tile again and holds them all.
#pragma once

#include "blocks/dropout.h"
#include "blocks/product.h"
#include "simd/vec_math.h"

namespace fastproto::ISA::bilstm_pool {

enum Input { X, STATE_WEIGHTS, INPUT_WEIGHTS, BIAS, MASK, KEYS, INPUTS };
enum Forward { OUT_MAX = INPUTS, OUT_MEAN };
enum Backward { GRAD_MAX = INPUTS, GRAD_MEAN, GRAD_X, GRAD_STATE_WEIGHTS, GRAD_INPUT_WEIGHTS, GRAD_BIAS };

constexpr Index SENTENCES = 8 * grains::ROWS;  // in a tile; they are the rows of a step's product

// The cycles are counted for each T × E × H, and so are divided by the other two axes.
inline Tiling forward_tiling(const Sizes& size) {
  constexpr double CYCLES = 0.2;
  return {CYCLES / (size['G'] * size['R']), {}, SENTENCES};
}

inline Tiling backward_tiling(const Sizes& size) {
  constexpr int TIMES_FORWARD = 4;  // forward again, two more products, and the gates' gradients
  constexpr Index TOKENS = 1200;    // whose states and gates a tile holds
  return {TIMES_FORWARD * forward_tiling(size).cycles, {}, min(SENTENCES, ceil_div(TOKENS, size['T']))};
}

// The tile's sentences in order of length, and the rows that each step takes.
struct Steps {
  const Index count, length;
  Index *order, *lengths, *tokens;  // each rank's batch element; each batch element's length and kept tokens
  Index* start;                     // the first row of each step
  Index longest = 0;

  explicit Steps(const Tile& tile)
      : count(tile.count), length(tile.size['T']), order(scratch_array<Index>(count)),
        lengths(scratch_array<Index>(count)), tokens(scratch_array<Index>(count * length)),
        start(scratch_array<Index>(length + 2)) {
    Kept kept(length);
    for (Index b = 0; b < count; ++b) {
      kept.read(tile.at(MASK, b), length);
      __builtin_memcpy(tokens + b * length, kept.at, kept.count * sizeof(Index));
      lengths[b] = kept.count;
      longest = max(longest, kept.count);
      Index rank = b;
      for (; rank > 0 && lengths[order[rank - 1]] < kept.count; --rank) order[rank] = order[rank - 1];
      order[rank] = b;
    }
    start[0] = 0;
    for (Index step = 0, active = count; step <= longest; ++step) {
      while (active > 0 && lengths[order[active - 1]] <= step) --active;
      start[step + 1] = start[step] + active;
    }
  }

  INLINE Index active(Index step) const { return start[step + 1] - start[step]; }
  INLINE Index place(Index rank, Index step, int direction) const {
    return direction ? lengths[order[rank]] - 1 - step : step;
  }
  INLINE Index token(Index rank, Index place) const { return tokens[order[rank] * length + place]; }
};

// One direction at a time. The gates lie in PyTorch's order, H apart and with no padding between them.
template <class T, bool KEEP>
struct Lstm {
  const Tile& tile;
  const Index E, H, width;
  const Panels<T> weights[2];
  const Steps steps;
  const Index rows;
  // `inputs` holds a token and the state before it. With KEEP there is a row for each token, and the gates stay as
  // they are after their nonlinearities; else a row for each sentence.
  Matrix<T> inputs, gates;
  const Matrix<T> cells, squashed, biases, top, total, winner;
  const Matrix<T> spare;  // four gates' gradients, the state of a sentence that has ended, and zeros
  const Dropout<T> dropout;

  explicit Lstm(const Tile& tile)
      : tile(tile), E(tile.size['E']), H(tile.size['H']), width(E + H), weights{columns(0), columns(1)}, steps(tile),
        rows(KEEP ? steps.start[steps.longest] : tile.count), inputs(rows, width + LANES<T>),
        gates(rows, 4 * H + LANES<T>), cells(rows, H), squashed(rows, H + LANES<T>),
        biases(Matrix<T>::zeros(2, 4 * H + LANES<T>)), top(tile.count, H), total(tile.count, H),
        winner(KEEP ? tile.count : 0, H), spare(Matrix<T>::zeros(6, H)), dropout(tile.scalar) {
    winner.clear();
    for (Index row = 0; row < rows; ++row) store(gates[row] + 4 * H, Vec<T>{});
    inputs.columns = width;
    gates.columns = 4 * H;
    for (int direction = 0; direction < 2; ++direction) {
      load_row(biases[direction], tile.operand[BIAS][direction], 4 * H);
    }
  }

  Panels<T> columns(int direction) const {
    const Panels<T> panels(width, 4 * H);
    if (tile.repeat[STATE_WEIGHTS] && tile.repeat[INPUT_WEIGHTS]) return panels;
    panels.read(tile.operand[INPUT_WEIGHTS][direction].transposed(), 0, E);
    panels.read(tile.operand[STATE_WEIGHTS][direction].transposed(), E, H);
    return panels;
  }

  INLINE Index first_row(Index step) const { return KEEP ? steps.start[step] : 0; }

  // Puts a token in front of the state that is already in its row.
  INLINE void read_token(T* row, Index b, Index t) const {
    const Vec<T> state = load(row + E);
    load_row(row, tile.at(X, b)[t], E);
    const View keys = tile.at(KEYS, b);
    const uint32_t key = keys ? uint32_t(integer_at(keys, t)) : 0;
    for (Index e = 0; e < E; e += LANES<T>) {
      const Vec<T> x = relu(load(row + e));
      store(row + e, keys ? x * dropout.factors(key, e) : x);
    }
    store(row + E, state);
  }

  // x <- f(x + bias) for n numbers, where f is tanh, or σ(x) = (1 + tanh(x / 2)) / 2. What follows them stays as it is.
  template <bool SIGMOID>
  static INLINE void activate(T* x, const T* bias, Index n) {
    const Vec<T> after = load(x + n);
    in_groups<REGISTERS / 8>(ceil_div(n, LANES<T>), [&](auto group, Index v) INLINE_LAMBDA {
      constexpr int G = group;
      Vec<T> y[G], total[G];
      UNROLL for (int r = 0; r < G; ++r) {
        y[r] = load(x + (v + r) * LANES<T>) + load(bias + (v + r) * LANES<T>);
        total[r] = splat(SIGMOID / TANH_SCALE<T>);
        if (SIGMOID) y[r] *= T(0.5);
      }
      add_tanh(total, y);
      UNROLL for (int r = 0; r < G; ++r) store(x + (v + r) * LANES<T>, total[r] * (TANH_SCALE<T> / (1 + SIGMOID)));
    });
    store(x + n, after);
  }

  // From a step's gates to its cells and states. Each pass covers all rows, which keeps long chains apart.
  void advance(Index step, int direction) const {
    const Index first = first_row(step), active = steps.active(step), size = H;
    const T *bias = biases[direction], *zeros = spare[5];
    for (Index rank = 0; rank < active; ++rank) {
      T* gate = gates[first + rank];
      activate<true>(gate, bias, 2 * size);
      activate<false>(gate + 2 * size, bias + 2 * size, size);
      activate<true>(gate + 3 * size, bias + 3 * size, size);
    }
    for (Index rank = 0; rank < active; ++rank) {
      const T *gate = gates[first + rank], *before = step ? cells[first_row(step - 1) + rank] : zeros;
      T *cell = cells[first + rank], *y = squashed[first + rank];
      for (Index h = 0; h < size; h += LANES<T>) {
        const Vec<T> next = fma(load(gate + size + h), load(before + h), load(gate + h) * load(gate + 2 * size + h));
        store(cell + h, next);
        store(y + h, next);
      }
      activate<false>(y, zeros, round_up(size, LANES<T>));
    }
    for (Index rank = 0; rank < active; ++rank) {
      const T *out = gates[first + rank] + 3 * size, *y = squashed[first + rank];
      T* state = rank < steps.active(step + 1) ? inputs[first_row(step + 1) + rank] + E : spare[4];
      T *high = top[rank], *sum = total[rank], *at = KEEP ? winner[rank] : nullptr;
      for (Index h = 0; h < size; h += LANES<T>) {
        const Vec<T> next = load(out + h) * load(y + h), best = load(high + h);
        store(state + h, next);
        store(sum + h, load(sum + h) + next);
        store(high + h, larger_or_nan(next, best));
        if (KEEP) store(at + h, (direction ? next >= best : next > best) ? splat(T(step)) : load(at + h));
      }
    }
  }

  void run(int direction) const {
    total.clear();
    for (Index rank = 0; rank < tile.count; ++rank) fill(top[rank], H, -INF<T>);
    for (Index rank = 0; rank < steps.active(0); ++rank) fill(inputs[rank] + E, H, T(0));
    for (Index step = 0; step < steps.longest; ++step) {
      const Index first = first_row(step), active = steps.active(step);
      for (Index rank = 0; rank < active; ++rank) {
        read_token(inputs[first + rank], steps.order[rank], steps.token(rank, steps.place(rank, step, direction)));
      }
      Factor<T> left = as_is(inputs.slice(first, active));
      if (step == 0) left.depth = E;
      product(gates.slice(first, active), left, weights[direction]);
      advance(step, direction);
    }
  }
};

template <class T>
void forward(const Tile& tile) {
  const Lstm<T, false> lstm(tile);
  for (int direction = 0; direction < 2; ++direction) {
    lstm.run(direction);
    for (Index rank = 0; rank < tile.count; ++rank) {
      const Index b = lstm.steps.order[rank], length = lstm.steps.lengths[b];
      T* mean = lstm.total[rank];
      for (Index h = 0; h < lstm.H; h += LANES<T>) store(mean + h, load(mean + h) / T(max(length, 1)));
      store_row(tile.at(OUT_MAX, b)[direction], length ? lstm.top[rank] : mean, lstm.H);
      store_row(tile.at(OUT_MEAN, b)[direction], mean, lstm.H);
    }
  }
}

// Each step's gates give way to their gradient, and the pooled states to theirs.
template <class T>
void backward(const Tile& tile) {
  const Index E = tile.size['E'], H = tile.size['H'];
  const Matrix<T> joined(4 * H, E + H + LANES<T>);
  const auto rows_of = [&](int direction) {
    const Panels<T> panels(4 * H, E + H);
    if (tile.repeat[STATE_WEIGHTS] && tile.repeat[INPUT_WEIGHTS]) return panels;
    for (Index g = 0; g < 4 * H; ++g) {
      load_row(joined[g], tile.operand[INPUT_WEIGHTS][direction][g], E);
      load_row(joined[g] + E, tile.operand[STATE_WEIGHTS][direction][g], H);
    }
    panels.read(joined.view(), 0, 4 * H);
    return panels;
  };
  const Panels<T> weights[2] = {rows_of(0), rows_of(1)};
  const Lstm<T, true> lstm(tile);
  const Steps& steps = lstm.steps;
  const Matrix<T> grad_inputs(tile.count, E + H + LANES<T>), grad_cells(tile.count, H), grad_tokens(lstm.rows, E);
  const Matrix<T> grad_weights(joined.data, 4 * H, E + H, joined.stride), &spare = lstm.spare;
  T* grad_bias = Matrix<T>(1, 4 * H)[0];

  const auto retreat = [&](Index step, Index rank) INLINE_LAMBDA {
    const Index row = steps.start[step] + rank;
    T *gate = lstm.gates[row], *grad_cell = grad_cells[rank];
    const T *before = step ? lstm.cells[steps.start[step - 1] + rank] : spare[5], *squashed = lstm.squashed[row];
    const T *later = grad_inputs[rank] + E, *winner = lstm.winner[rank], *top = lstm.top[rank],
            *share = lstm.total[rank];
    for (Index h = 0; h < H; h += LANES<T>) {
      const Vec<T> in = load(gate + h), forget = load(gate + H + h), update = load(gate + 2 * H + h),
                   out = load(gate + 3 * H + h);
      const Vec<T> state = load(later + h) + load(share + h) + (load(winner + h) == T(step) ? load(top + h) : Vec<T>{});
      const Vec<T> y = load(squashed + h), cell = fma(state * out, 1 - y * y, load(grad_cell + h));
      store(spare[0] + h, cell * update * in * (1 - in));
      store(spare[1] + h, cell * load(before + h) * forget * (1 - forget));
      store(spare[2] + h, cell * in * (1 - update * update));
      store(spare[3] + h, state * y * out * (1 - out));
      store(grad_cell + h, cell * forget);
    }
    for (int g = 0; g < 4; ++g) copy(gate + g * H, spare[g], H);
    add_row(grad_bias, gate, 4 * H);
  };

  const T scale = tile.operand[KEYS] ? lstm.dropout.scale : 1;
  for (int direction = 0; direction < 2; ++direction) {
    lstm.run(direction);
    grad_inputs.clear();
    grad_cells.clear();
    fill(grad_bias, 4 * H, T(0));
    for (Index rank = 0; rank < steps.active(0); ++rank) {
      const Index b = steps.order[rank];
      T* share = lstm.total[rank];
      load_row(lstm.top[rank], tile.at(GRAD_MAX, b)[direction], H);
      load_row(share, tile.at(GRAD_MEAN, b)[direction], H);
      for (Index h = 0; h < H; h += LANES<T>) store(share + h, load(share + h) / T(steps.lengths[b]));
    }
    for (Index step = steps.longest - 1; step >= 0; --step) {
      const Index first = steps.start[step], active = steps.active(step);
      for (Index rank = 0; rank < active; ++rank) retreat(step, rank);
      product(grad_inputs, as_is(lstm.gates.slice(first, active)), weights[direction]);
      for (Index rank = 0; rank < active; ++rank) {
        T* to = grad_tokens[steps.start[steps.place(rank, step, direction)] + rank];
        const T *from = grad_inputs[rank], *x = lstm.inputs[first + rank];
        for (Index e = 0; e < E; e += LANES<T>) {
          const Vec<T> passed = load(x + e) <= 0 ? Vec<T>{} : scale * load(from + e);
          store(to + e, direction ? load(to + e) + passed : passed);
        }
      }
    }
    if (lstm.rows == 0) grad_weights.clear();
    product(grad_weights, transposed(lstm.gates), lstm.inputs);
    for (Index g = 0; g < 4 * H; ++g) {
      store_row(tile.operand[GRAD_INPUT_WEIGHTS][direction][g], grad_weights[g], E);
      store_row(tile.operand[GRAD_STATE_WEIGHTS][direction][g], grad_weights[g] + E, H);
    }
    store_row(tile.operand[GRAD_BIAS][direction], grad_bias, 4 * H);
  }
  const T* zeros = Matrix<T>::zeros(1, E)[0];
  for (Index rank = 0; tile.operand[GRAD_X] && rank < tile.count; ++rank) {
    const Index b = steps.order[rank];
    for (Index t = 0, place = 0; t < steps.length; ++t) {
      const bool keep = place < steps.lengths[b] && steps.token(rank, place) == t;
      store_row(tile.at(GRAD_X, b)[t], keep ? grad_tokens[steps.start[place++] + rank] : zeros, E);
    }
  }
}

constexpr Kernel FORWARD = {"bilstm_pool.forward", "TE *RGH *RGE *RG T T -> RH RH", forward_tiling, forward<float>,
                            forward<double>};
constexpr Kernel BACKWARD = {"bilstm_pool.backward", "TE *RGH *RGE *RG T T RH RH -> TE *RGH *RGE *RG", backward_tiling,
                             backward<float>, backward<double>};

}  // namespace fastproto::ISA::bilstm_pool
