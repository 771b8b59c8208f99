// Nothing but independent FMAs: the benchmarks' measure of the machine's peak arithmetic.
#pragma once

#include "simd/convert.h"

namespace fastproto::ISA::fma_loop {

enum Operand { OUT };

inline Tiling tiling(const Sizes&) {
  constexpr double CYCLES = 1e9;  // so many that every batch element gets a thread
  return {CYCLES, {}};
}

// Runs `scalar` rounds, and writes the number of floating-point operations done, then the chains' sum.
template <class T>
void run(const Tile& tile) {
  constexpr int CHAINS = 12;  // above the 8 to 10 that latency times throughput asks for
  const Vec<T> factor = pinned(splat(T(0.5)));
  Vec<T> chain[CHAINS];
  UNROLL for (int i = 0; i < CHAINS; ++i) chain[i] = splat(T(i + 2));
  for (Index round = Index(tile.scalar); round > 0; --round) {
    UNROLL for (int i = 0; i < CHAINS; ++i) chain[i] = fma(chain[i], factor, factor);
  }
  T result[2] = {T(tile.scalar * CHAINS * LANES<T> * 2), 0};
  UNROLL for (int i = 0; i < CHAINS; ++i) result[1] += sum(chain[i]);
  store_row(tile.operand[OUT], result, min(2, tile.size['R']));
}

constexpr Kernel KERNEL = {"fma_loop", "-> R", tiling, run<float>, run<double>};

}  // namespace fastproto::ISA::fma_loop
