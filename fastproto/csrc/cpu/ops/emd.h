// The earth mover's distance and its gradients. One kernel serves both passes, and always works in double precision.
#pragma once

#include "ops/emd_transport.h"

namespace fastproto::ISA::emd {

// Every operand but the cost may be absent. An absent GRAD_DISTANCE is 1.
enum Operand { COST, ROW_MASS, COLUMN_MASS, GRAD_DISTANCE, DISTANCE, GRAD_COST, GRAD_ROW_MASS, GRAD_COLUMN_MASS };

constexpr double HUGE_COST = 0x1p990, SHRINK = 0x1p-34;  // sums along a path must not overflow
// Potentials that are this many times the distance have too few digits for it.
template <class T>
constexpr double LARGE_POTENTIAL = sizeof(T) == 4 ? 0x1p20 : 0x1p8;

inline Tiling tiling(const Sizes&) { return {40, {}}; }

// Through `buffer`, into whole vectors.
template <class T>
INLINE void load_doubles(double* to, const View& row, Index n, T* buffer) {
  load_row(buffer, row, n);
  for (Index j = 0; j < n; j += WIDTH) {
    UNROLL for (int lane = 0; lane < WIDTH; ++lane) to[j + lane] = buffer[j + lane];
  }
}

template <class T>
Masses masses_of(const View& view, Index count, T* buffer) {
  double* given = Matrix<double>(1, count)[0];
  if (view) load_doubles(given, view, count, buffer);
  else fill(given, count, 1.0);
  return Masses(given, count);
}

// One problem, from the tile's inputs to its outputs.
template <class T>
struct Problem {
  const Tile& tile;
  const Index height = tile.size['T'], width = tile.size['S'];
  T* buffer = Matrix<T>(1, max(height, width))[0];
  const Masses rows = masses_of(tile.operand[ROW_MASS], height, buffer);
  const Masses columns = masses_of(tile.operand[COLUMN_MASS], width, buffer);
  const Matrix<double> cost{height, width};
  double unit = 1;  // of `cost`

  void run() {
    if (!rows.are_finite || !columns.are_finite) return store_constants(NOT_A_NUMBER, NOT_A_NUMBER);
    if (!rows.total || !columns.total) return store_constants(INF<double>, 0);
    if (!read_costs()) return store_constants(NOT_A_NUMBER, NOT_A_NUMBER);
    switch (height <= 64 ? ceil_div(width, WIDTH) : 0) {
      case 1: return solve<1>();
      case 2: return solve<2>();
      case 3: return solve<3>();
      case 4: return solve<4>();
      case 7: return solve<7>();
      default: return solve<0>();
    }
  }

  // Says whether those that matter are free of NaN and −inf.
  bool read_costs() {
    int64_t* has_mass = Matrix<int64_t>(1, width)[0];
    for (Index j = 0; j < round_up(width, WIDTH); ++j) has_mass[j] = j < width && columns.units[j] ? -1 : 0;
    Bits<Doubles> invalid = {}, huge = {};
    for (Index i = 0; i < height; ++i) {
      load_doubles(cost[i], tile.operand[COST][i], width, buffer);
      for (Index j = 0; rows.units[i] && j < width; j += WIDTH) {
        const Doubles x = load(has_mass + j) ? load(cost[i] + j) : Doubles{};
        invalid |= !(x > -INF<double>);
        if constexpr (sizeof(T) == 8) huge |= (abs(x) > HUGE_COST) & (x < INF<double>);
      }
    }
    if (any(huge)) {
      unit = 1 / SHRINK;
      for (Index i = 0; i < height; ++i) {
        for (Index j = 0; j < width; ++j) cost[i][j] *= SHRINK;
      }
    }
    return !any(invalid);
  }

  template <int VECTORS>
  void solve() {
    Transport<VECTORS> transport(cost, rows, columns);
    if (!transport.solve_by_rows()) return store_constants(INF<double>, 0);
    double distance, size, potential = 0;
    const auto add_up = [&] {
      distance = size = 0;
      transport.for_each_flow([&](Index i, Index j, double share) INLINE_LAMBDA {
        distance += share * cost[i][j];
        size += share * __builtin_fabs(cost[i][j]);
        potential = larger(__builtin_fabs(transport.u[i]) + __builtin_fabs(transport.v[j]), potential);
      });
    };
    add_up();
    if (potential > LARGE_POTENTIAL<T> * size) {
      transport.solve_cheapest_first();
      add_up();
    }
    store_filled(tile.operand[DISTANCE], 1, distance * unit);

    double grad = 1;
    if (tile.operand[GRAD_DISTANCE]) {
      load_row(buffer, tile.operand[GRAD_DISTANCE], 1);
      grad = buffer[0];
    }
    if (tile.operand[GRAD_COST]) {
      const Matrix<T> flow = Matrix<T>::zeros(height, width);
      transport.for_each_flow([&](Index i, Index j, double share) INLINE_LAMBDA { flow[i][j] = T(grad * share); });
      for (Index i = 0; i < height; ++i) store_row(tile.operand[GRAD_COST][i], flow[i], width);
    }
    store_mass_gradient(tile.operand[GRAD_ROW_MASS], rows, height, transport.u, grad, [&](Index i) {
      double least = INF<double>;
      for (Index j = 0; j < width; ++j) least = smaller(cost[i][j] - transport.v[j], least);
      return least;
    });
    store_mass_gradient(tile.operand[GRAD_COLUMN_MASS], columns, width, transport.v, grad, [&](Index j) {
      double least = INF<double>;
      for (Index i = 0; i < height; ++i) least = rows.units[i] ? smaller(cost[i][j] - transport.u[i], least) : least;
      return least;
    });
  }

  // The potentials, less their mean since the masses are divided by their sum. `cheapest` gives the potential of a row
  // or column without mass, which is what its first bit of mass would cost.
  template <class Cheapest>
  void store_mass_gradient(const View& view, const Masses& masses, Index count, const double* potentials, double grad,
                           Cheapest cheapest) {
    if (!view) return;
    // Measured from the heaviest, so that what the potentials have in common cancels exactly.
    Index heaviest = 0;
    for (Index i = 0; i < count; ++i) heaviest = masses.units[i] > masses.units[heaviest] ? i : heaviest;
    const double origin = potentials[heaviest], inverse_total = 1 / double(masses.total);
    double mean = 0;
    for (Index i = 0; i < count; ++i) {
      if (masses.units[i]) mean += masses.units[i] * inverse_total * (potentials[i] - origin);
    }
    for (Index i = 0; i < count; ++i) {
      const double potential = masses.units[i] ? potentials[i] : cheapest(i);
      const bool is_finite = __builtin_fabs(potential) < INF<double>;
      buffer[i] = is_finite ? T((potential - origin - mean) * masses.inverse_sum * unit * grad) : 0;
    }
    store_row(view, buffer, count);
  }

  void store_filled(const View& view, Index count, double value) {
    if (!view) return;
    fill(buffer, count, T(value));
    store_row(view, buffer, count);
  }

  void store_constants(double distance, double gradient) {
    store_filled(tile.operand[DISTANCE], 1, distance);
    for (Index i = 0; i < height; ++i) store_filled(tile.operand[GRAD_COST][i], width, gradient);
    store_filled(tile.operand[GRAD_ROW_MASS], height, gradient);
    store_filled(tile.operand[GRAD_COLUMN_MASS], width, gradient);
  }
};

template <class T>
void run(const Tile& tile) {
  Problem<T>{tile}.run();
}

constexpr Kernel KERNEL = {"emd.solve", "TS T S O -> O TS T S", tiling, run<float>, run<double>};

}  // namespace fastproto::ISA::emd
