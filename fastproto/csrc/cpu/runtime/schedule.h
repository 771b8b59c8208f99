// Runs a problem: shares it among threads, walks each share tile by tile, and sums what several tiles write.
#pragma once

#include "runtime/problem.h"

namespace fastproto {

// torch_parallel_for, from libtorch's stable C interface.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*)(int64_t, int64_t, void*), void*);

struct Threads {
  ParallelFor parallel_for;
  int count;
};

// Writes every element of every output. The result depends on the inputs and the thread count alone.
void solve(const Problem&, Threads);

// What the scheduler expects of that many threads, by its own estimate of each part's cost.
double planned_speedup(const Problem&, int threads);

}  // namespace fastproto
