// Proto-HATT's three convolutions down a class's K shots: for each feature, one small network over K numbers.
//
// A is the first layer's channels and B the second's. A block of features goes through all three layers in the cache.
// Nearly all the work is the second, which is taken in the frequency domain.
#pragma once

#include "blocks/dropout.h"
#include "blocks/fourier.h"
#include "blocks/product.h"

namespace fastproto::ISA::feature_scores {

enum Input { SHOTS, FIRST_WEIGHT, FIRST_BIAS, SECOND_WEIGHT, SECOND_BIAS, LAST_WEIGHT, LAST_BIAS, KEYS, INPUTS };
enum Forward { OUT = INPUTS };
enum Backward {
  GRAD_OUT = INPUTS,
  GRAD_SHOTS,
  GRAD_FIRST_WEIGHT,
  GRAD_FIRST_BIAS,
  GRAD_SECOND_WEIGHT,
  GRAD_SECOND_BIAS,
  GRAD_LAST_WEIGHT,
  GRAD_LAST_BIAS
};

constexpr double FORWARD_CYCLES = 0.15;
constexpr double BACKWARD_CYCLES = 0.45;  // forward again, and two more products for each of its own
constexpr Index FORWARD_BLOCK = 4 * grains::ROWS, BACKWARD_BLOCK = 8 * grains::ROWS;  // features, the products' rows

inline Tiling tiling(const Sizes&, double cycles) {
  constexpr Index FEATURES = 1024;  // 4 KB a shot
  constexpr Index CLASSES = 16;     // that share one copy of the weights
  return {cycles, {{'D', FEATURES, FORWARD_BLOCK}}, CLASSES};
}

inline Tiling forward_tiling(const Sizes& size) { return tiling(size, FORWARD_CYCLES); }
inline Tiling backward_tiling(const Sizes& size) { return tiling(size, BACKWARD_CYCLES); }

// Matrices of one shape. Each is also one row of `flat`, so that a product can mix them.
template <class T>
struct Stack {
  const Index columns, stride;
  const Matrix<T> flat;

  Stack(Index count, Index rows, Index columns)
      : columns(columns), stride(round_up(columns, LANES<T>)), flat(count, rows * stride) {}

  INLINE Matrix<T> layer(Index i, Index rows) const { return {flat[i], rows, columns, stride}; }
  INLINE Matrix<T> first(Index rows) const { return {flat.data, flat.rows, rows * stride, flat.stride}; }
};

template <class T>
struct Network {
  const Tile& tile;
  // With an even K the first layer's map grows by a row.
  const Index K, R, A, B, D, block;
  const Fourier<T> fourier;
  const Stack<T> spectrum;  // of the second layer's weights: A × B for each product
  const Matrix<T> first_weights, last_weights;
  const T *first_bias, *second_bias, *last_bias;
  const Matrix<T> shots;
  const Stack<T> first, mixed, products, second;
  T* const scores;  // before the last ReLU
  const Dropout<T> dropout;

  Network(const Tile& tile, Index block)
      : tile(tile), K(tile.size['K']), R(K | 1), A(tile.size['A']), B(tile.size['B']), D(tile.size['D']), block(block),
        fourier(K, R, tile.repeat[SECOND_WEIGHT]), spectrum(fourier.count, A, B),
        first_weights(tile.operand[FIRST_WEIGHT].transposed(), K, A),
        last_weights(tile.operand[LAST_WEIGHT].transposed(), K, B),
        first_bias(read_row<T>(tile.operand[FIRST_BIAS], A)), second_bias(read_row<T>(tile.operand[SECOND_BIAS], B)),
        last_bias(read_row<T>(tile.operand[LAST_BIAS], 1)), shots(K, D), first(R, block, A),
        mixed(fourier.count, block, A), products(fourier.count, block, B), second(K, block, B),
        scores(Matrix<T>(1, D)[0]), dropout(tile.scalar) {
    const Stack<T> taps(K, A, B);
    if (tile.repeat[SECOND_WEIGHT]) return;
    for (Index j = 0; j < K; ++j) taps.layer(j, A).read(tap(tile.operand[SECOND_WEIGHT], j));
    product(spectrum.flat, as_is(fourier.of_taps), taps.flat);
  }

  // The A × B matrix of one tap of a weight B × A × K.
  static View tap(const View& weight, Index j) {
    return {weight.data + j * weight.stride[2], {weight.stride[1], weight.stride[0]}, weight.dtype, weight.add};
  }

  // Calls body(j, k) for each tap j of row i that falls on a shot k.
  template <class Body>
  INLINE void taps_of(Index i, Body&& body) const {
    for (Index j = max(K / 2 - i, 0), end = min(K, K + K / 2 - i); j < end; ++j) body(j, i + j - K / 2);
  }

  // Features `from` to `from + rows`. With KEEP, `second` is left as the last layer reads it.
  template <bool KEEP>
  void run(Index from, Index rows, const View& keys) const {
    for (Index i = 0; i < R; ++i) {
      for (Index a = 0; a < A; a += LANES<T>) {
        in_groups<8>(rows, [&](auto group, Index d) INLINE_LAMBDA {
          constexpr int G = group;
          Vec<T> total[G];
          UNROLL for (int r = 0; r < G; ++r) total[r] = load(first_bias + a);
          taps_of(i, [&](Index j, Index k) INLINE_LAMBDA {
            const Vec<T> weight = load(first_weights[j] + a);
            UNROLL for (int r = 0; r < G; ++r) total[r] = fma(splat(shots[k][from + d + r]), weight, total[r]);
          });
          T* to = first.flat[i] + d * first.stride + a;
          const Index stride = first.stride;
          UNROLL for (int r = 0; r < G; ++r) store(to + r * stride, relu(total[r]));
        });
      }
    }
    product(mixed.first(rows), as_is(fourier.of_rows), first.first(rows));
    for (Index m = 0; m < fourier.count; ++m) {
      product(products.layer(m, rows), as_is(mixed.layer(m, rows)), spectrum.layer(m, A));
    }
    product(second.first(rows), as_is(fourier.back), products.first(rows));
    if (keys) finish<KEEP, true>(from, rows, keys);
    else finish<KEEP, false>(from, rows, keys);
  }

  template <bool KEEP, bool DROP>
  void finish(Index from, Index rows, const View& keys) const {
    in_groups<4>(rows, [&](auto group, Index d) INLINE_LAMBDA {
      constexpr int G = group;
      Vec<T> total[G] = {};
      uint32_t key[G];
      UNROLL for (int r = 0; r < G; ++r) key[r] = DROP ? uint32_t(integer_at(keys, from + d + r)) : 0;
      for (Index o = 0, stride = second.stride; o < K; ++o) {
        T* at = second.flat[o] + d * stride;
        const T *weights = last_weights[o], *biases = second_bias;
        for (Index b = 0; b < stride; b += LANES<T>) {
          const Vec<T> weight = load(weights + b), bias = load(biases + b);
          UNROLL for (int r = 0; r < G; ++r) {
            Vec<T> v = relu(load(at + r * stride + b) + bias);
            if (DROP) v *= dropout.factors(key[r], o * B + b);
            if (KEEP) store(at + r * stride + b, v);
            total[r] = fma(v, weight, total[r]);
          }
        }
      }
      store_sums(scores + from + d, total);
      UNROLL for (int r = 0; r < G; ++r) scores[from + d + r] += *last_bias;
    });
  }
};

template <class T>
void forward(const Tile& tile) {
  const Network<T> net(tile, FORWARD_BLOCK);
  for (Index b = 0; b < tile.count; ++b) {
    net.shots.read(tile.at(SHOTS, b));
    for (Index d = 0; d < net.D; d += net.block) {
      net.template run<false>(d, min(net.block, net.D - d), tile.at(KEYS, b));
    }
    for (Index d = 0; d < net.D; ++d) net.scores[d] = net.scores[d] < 0 ? 0 : net.scores[d];
    store_row(tile.at(OUT, b), net.scores, net.D);
  }
}

// Each layer's gradient takes the place of its values, once they have served.
template <class T>
void backward(const Tile& tile) {
  const Network<T> net(tile, BACKWARD_BLOCK);
  const Index K = net.K, A = net.A, B = net.B, D = net.D, M = net.fourier.count;
  const Stack<T> turned(M, B, A), grad_spectrum(M, A, B), grad_taps(K, A, B), grad_first(net.R, net.block, A);
  for (Index m = 0; m < M; ++m) transpose(turned.layer(m, B), net.spectrum.layer(m, A));
  grad_spectrum.flat.clear();
  // The small layers' gradients are long sums. Each block's share is taken in T, and the shares are added in double.
  const auto share = Matrix<T>::zeros(2 * K + 2, max(A, B));
  const auto sums = Matrix<double>::zeros(share.rows, share.columns);
  const Matrix<T> grad_first_weights = share.slice(0, K), grad_last_weights = share.slice(K, K);
  T *grad_first_bias = share[2 * K], *grad_second_bias = share[2 * K + 1], *grad = Matrix<T>(1, D)[0];
  double grad_last_bias = 0;
  const Matrix<T> grad_shots(K, D);
  const T scale = tile.operand[KEYS] ? net.dropout.scale : 1;

  const auto through_last = [&](Index from, Index rows) {
    for (Index d = from; d < from + rows; ++d) grad_last_bias += grad[d] = net.scores[d] <= 0 ? 0 : grad[d];
    for (Index o = 0; o < K; ++o) {
      const Matrix<T> second = net.second.layer(o, rows);
      for (Index b = 0; b < B; b += LANES<T>) {
        const Vec<T> weight = scale * load(net.last_weights[o] + b);
        Vec<T> for_weight = {}, for_bias = {};
        for (Index d = 0; d < rows; ++d) {
          const Vec<T> value = load(second[d] + b), grad_score = splat(grad[from + d]),
                       passed = value <= 0 ? Vec<T>{} : grad_score * weight;
          for_weight = fma(grad_score, value, for_weight);
          for_bias += passed;
          store(second[d] + b, passed);
        }
        store(grad_last_weights[o] + b, load(grad_last_weights[o] + b) + for_weight);
        store(grad_second_bias + b, load(grad_second_bias + b) + for_bias);
      }
    }
  };
  const auto through_first = [&](Index from, Index rows) {
    for (Index i = 0; i < net.R; ++i) {
      const Matrix<T> first = net.first.layer(i, rows), passed = grad_first.layer(i, rows);
      for (Index a = 0; a < A; a += LANES<T>) {
        Vec<T> for_bias = {};
        for (Index d = 0; d < rows; ++d) {
          const Vec<T> grad_value = load(first[d] + a) <= 0 ? Vec<T>{} : load(passed[d] + a);
          for_bias += grad_value;
          store(passed[d] + a, grad_value);
        }
        store(grad_first_bias + a, load(grad_first_bias + a) + for_bias);
      }
      net.taps_of(i, [&](Index j, Index k) INLINE_LAMBDA {
        const T *x = net.shots[k] + from, *weights = net.first_weights[j];
        T *for_weights = grad_first_weights[j], *for_x = grad_shots[k] + from;
        in_groups<4>(rows, [&](auto group, Index d) INLINE_LAMBDA {
          constexpr int G = group;
          Vec<T> total[G] = {};
          for (Index a = 0; a < passed.stride; a += LANES<T>) {
            Vec<T> for_weight = {};
            UNROLL for (int r = 0; r < G; ++r) {
              const Vec<T> grad_value = load(passed[d + r] + a);
              total[r] = fma(grad_value, load(weights + a), total[r]);
              for_weight = fma(grad_value, splat(x[d + r]), for_weight);
            }
            store(for_weights + a, load(for_weights + a) + for_weight);
          }
          T sums[G];
          store_sums(sums, total);
          UNROLL for (int r = 0; r < G; ++r) for_x[d + r] += sums[r];
        });
      });
    }
  };

  for (Index b = 0; b < tile.count; ++b) {
    net.shots.read(tile.at(SHOTS, b));
    load_row(grad, tile.at(GRAD_OUT, b), D);
    grad_shots.clear();
    for (Index from = 0; from < D; from += net.block) {
      const Index rows = min(net.block, D - from);
      net.template run<true>(from, rows, tile.at(KEYS, b));
      through_last(from, rows);
      product(net.products.first(rows), transposed(net.fourier.back), net.second.first(rows));
      for (Index m = 0; m < M; ++m) {
        const Matrix<T> mixed = net.mixed.layer(m, rows), products = net.products.layer(m, rows);
        product(grad_spectrum.layer(m, A), transposed(mixed), products, true);
        product(mixed, as_is(products), turned.layer(m, B));
      }
      product(grad_first.first(rows), transposed(net.fourier.of_rows), net.mixed.first(rows));
      through_first(from, rows);
      for (Index i = 0; i < share.rows; ++i) {
        for (Index j = 0; j < share.columns; ++j) sums[i][j] += share[i][j];
      }
      share.clear();
    }
    grad_shots.write(tile.at(GRAD_SHOTS, b));
  }
  for (Index k = 0; k < K; ++k) {
    store_row(tile.operand[GRAD_FIRST_WEIGHT].transposed()[k], sums[k], A);
    store_row(tile.operand[GRAD_LAST_WEIGHT].transposed()[k], sums[K + k], B);
  }
  store_row(tile.operand[GRAD_FIRST_BIAS], sums[2 * K], A);
  store_row(tile.operand[GRAD_SECOND_BIAS], sums[2 * K + 1], B);
  product(grad_taps.flat, transposed(net.fourier.of_taps), grad_spectrum.flat);
  for (Index j = 0; tile.operand[GRAD_SECOND_WEIGHT] && j < K; ++j) {
    grad_taps.layer(j, A).write(net.tap(tile.operand[GRAD_SECOND_WEIGHT], j));
  }
  store_row(tile.operand[GRAD_LAST_BIAS], &grad_last_bias, 1);
}

constexpr Kernel FORWARD = {"feature_scores.forward", "KD *AK *A *BAK *B *BK *U D -> D", forward_tiling, forward<float>,
                            forward<double>};
constexpr Kernel BACKWARD = {"feature_scores.backward", "KD *AK *A *BAK *B *BK *U D D -> KD *AK *A *BAK *B *BK *U",
                             backward_tiling, backward<float>, backward<double>};

}  // namespace fastproto::ISA::feature_scores
