// What maxsim's kernels share: their first operands, and a tile's kept tokens as one list of rows.
//
// In their signatures, A counts a query's tokens and B a class's.
#pragma once

#include "blocks/similarity.h"

namespace fastproto::ISA::maxsim {

using class_scores::Metric;

// The first three are those of class_scores. K slots follow the masks.
enum Input { QUERY, SUPPORT, METRIC, QUERY_MASK, SUPPORT_MASK, SLOTS, INPUTS };

// A winner is a position among its class's tokens, or -1. The operand is Q × N × A and shows each kept query token's
// first winner, which the other K - 1 follow in memory.
using Winner = int32_t;
INLINE Winner* winners_at(const View& winners, Index q, Index n, Index a) {
  return reinterpret_cast<Winner*>(winners[q][n][a].data);
}

// The kept tokens of some sentences. Sentence i has the rows from starts[i] to starts[i + 1].
struct TokenRows {
  const Index sentences;
  Index *const starts, *const positions, *const owners;  // the last two say which token of which sentence a row is

  TokenRows(const View& mask, Index sentences, Index length, bool repeat = false)
      : sentences(sentences), starts(scratch_array<Index>(sentences + 1)),
        positions(scratch_array<Index>(sentences * length)), owners(scratch_array<Index>(sentences * length)) {
    if (repeat) return;
    starts[0] = 0;
    for (Index i = 0; i < sentences; ++i) {
      Kept kept(positions + starts[i], 0);
      kept.read(mask[i], length);
      starts[i + 1] = starts[i] + kept.count;
      for (Index row = starts[i]; row < starts[i + 1]; ++row) owners[row] = i;
    }
  }

  INLINE Index count() const { return starts[sentences]; }
  INLINE View of(const View& tokens, Index row) const { return tokens[owners[row]][positions[row]]; }
};

}  // namespace fastproto::ISA::maxsim
