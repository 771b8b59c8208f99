// An output that lacks an axis is a sum over it: that one rule covers reductions, the gradient of a broadcast
// input, and weights. Where threads would meet in such a sum, each writes a staged copy of its own, and the
// copies are added in a fixed order. Which thread takes a part has no effect on the result.
#include "runtime/schedule.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <vector>

#include "runtime/scratch.h"

namespace fastproto {
namespace {

constexpr double CYCLES_PER_THREAD = 20000;  // less work than this does not pay for waking a thread
constexpr double CYCLES_PER_PART = 1e6;      // nor this, for starting a further part
constexpr Index STAGING_BYTES = 24 << 20;
constexpr Index FLOAT_TERMS = 256;  // longer sums of tiles are staged in double

// Calls body(i) for each i below `count`, on whichever thread is free.
template <class Body>
void in_parallel(Threads threads, Index count, const Body& body) {
  if (count == 1) return body(0);
  const Index workers = min(count, threads.count);
  struct Job {
    const Body& body;
    const Index count;
    std::atomic<Index> next;
    std::atomic<bool> out_of_memory;
  } job = {body, count, {workers}, {false}};
  const auto run = [](int64_t begin, int64_t end, void* context) {
    Job& job = *static_cast<Job*>(context);
    try {
      for (Index i = begin; i < end; ++i) job.body(i);
      for (Index i; (i = job.next++) < job.count;) job.body(i);
    } catch (const std::bad_alloc&) {
      job.out_of_memory = true;
    }
  };
  if (threads.parallel_for(0, workers, 1, run, &job) != 0 || job.out_of_memory) throw std::bad_alloc();
}

// Runs every tile on the calling thread.
void walk(const Problem& problem) {
  const int operands = problem.operand_count;
  Tile tile;
  tile.scalar = problem.scalar;
  const Axis* batch = problem.batch_axis < 0 ? nullptr : &problem.axes[problem.batch_axis];
  tile.count = batch ? batch->size : 1;
  int loops[MAX_AXES], loop_count = 0;
  Index at[MAX_AXES];
  for (int a = 0; a < problem.axis_count; ++a) {
    const Axis& axis = problem.axes[a];
    if (axis.letter) tile.size.extent[axis.letter - 'A'] = axis.size;
    if (axis.size > axis.tile) {
      at[loop_count] = 0;
      loops[loop_count++] = a;
    }
  }
  for (int i = 0; i < operands; ++i) {
    const Operand& operand = problem.operands[i];
    tile.operand[i] = {nullptr, {}, operand.dtype, false};
    const Axis* innermost = loop_count ? &problem.axes[loops[loop_count - 1]] : nullptr;
    tile.next[i] = innermost ? innermost->tile * innermost->stride[i] : 0;
    tile.step[i] = batch ? batch->stride[i] : 0;
    for (int j = 0; j < operand.core_dims; ++j) tile.operand[i].stride[j] = problem.axes[operand.core[j]].stride[i];
  }

  for (int moved = -1;;) {  // the outermost loop that moved since the last tile
    const bool in_place = rewind_scratch() && moved >= 0;
    for (int i = 0; i < operands; ++i) {
      View& view = tile.operand[i];
      view.data = problem.operands[i].data;
      view.add = problem.operands[i].add;
      tile.repeat[i] = in_place;
      for (int l = 0; l < loop_count; ++l) {
        const Axis& axis = problem.axes[loops[l]];
        view.data += at[l] * axis.stride[i];
        view.add |= at[l] > 0 && axis.stride[i] == 0;
        const int* core = problem.operands[i].core;
        const int* core_end = core + problem.operands[i].core_dims;
        if (l >= moved && (axis.stride[i] != 0 || std::find(core, core_end, loops[l]) != core_end)) {
          tile.repeat[i] = false;
        }
      }
    }
    for (int l = 0; l < loop_count; ++l) {
      const Axis& axis = problem.axes[loops[l]];
      if (axis.letter) tile.size.extent[axis.letter - 'A'] = min(axis.tile, axis.size - at[l]);
      else if (&axis == batch) tile.count = min(axis.tile, axis.size - at[l]);
    }
    problem.run(tile);
    for (moved = loop_count - 1; moved >= 0; at[moved--] = 0) {
      const Axis& axis = problem.axes[loops[moved]];
      if ((at[moved] += axis.tile) < axis.size) break;
    }
    if (moved < 0) return trim_scratch();
  }
}

// How many pieces each axis is cut into. Each combination of pieces is a part.
struct Split {
  Index pieces[MAX_AXES];
  Index parts = 1;
};

Index largest_piece(const Axis& axis, Index pieces) {
  return min(axis.size, ceil_div(ceil_div(axis.size, axis.grain), pieces) * axis.grain);
}

// Estimated cycles of the largest part: its arithmetic, reading its operands, and its staged copies.
double cost(const Problem& problem, const Split& split) {
  double total = problem.cycles;
  for (int a = 0; a < problem.axis_count; ++a) total *= largest_piece(problem.axes[a], split.pieces[a]);
  for (int i = 0; i < problem.operand_count; ++i) {
    double elements = problem.operands[i].data ? 1 : 0, each = 0.25;
    for (int a = 0; a < problem.axis_count; ++a) {
      if (problem.axes[a].stride[i]) elements *= largest_piece(problem.axes[a], split.pieces[a]);
      else if (i >= problem.first_output && split.pieces[a] > 1) each = 2;
    }
    total += elements * each;
  }
  return total;
}

// Gives each prime factor of `parts`, largest first, to the axis where it saves most.
Split split_into(const Problem& problem, Index parts) {
  Split split;
  std::fill_n(split.pieces, problem.axis_count, 1);
  Index left = Index(std::min<double>(parts, cost(problem, split) / CYCLES_PER_THREAD));
  while (left > 1) {
    Index factor = left;
    for (Index p = 2; p * p <= factor;) factor % p ? ++p : factor /= p;
    left /= factor;
    int best = -1;
    Index best_pieces = 0;
    double best_cost = cost(problem, split);
    for (int a = 0; a < problem.axis_count; ++a) {
      const Index before = split.pieces[a];
      split.pieces[a] = min(before * factor, ceil_div(problem.axes[a].size, problem.axes[a].grain));
      // An inner axis must win clearly: cutting it breaks up runs of memory.
      const double estimate = cost(problem, split);
      if (estimate < (best < 0 ? 1 : 0.9) * best_cost) {
        best = a;
        best_pieces = split.pieces[a];
        best_cost = estimate;
      }
      split.pieces[a] = before;
    }
    if (best >= 0) split.pieces[best] = best_pieces;
  }
  for (int a = 0; a < problem.axis_count; ++a) split.parts *= split.pieces[a];
  return split;
}

// Dense copies of an output, which take its place while the threads run. An output is staged when threads would
// meet in it, or when its own dtype is too narrow for the number of terms.
struct Stage {
  int operand;
  DType dtype;
  Index copies = 1, elements = 1;
  int row_axis;  // the output's last dimension, which is innermost in the copies too
  std::unique_ptr<char[]> memory;

  Index bytes() const { return copies * elements * size_of(dtype); }
};

std::vector<Stage> choose_stages(const Problem& problem, const Split& split) {
  std::vector<Stage> stages;
  for (int i = problem.first_output; i < problem.operand_count; ++i) {
    const Operand& output = problem.operands[i];
    if (!output.data) continue;
    Stage stage;
    Index terms = 1;
    for (int a = 0; a < problem.axis_count; ++a) {
      const Axis& axis = problem.axes[a];
      if (axis.stride[i]) {
        stage.elements *= axis.size;
      } else {
        stage.copies *= split.pieces[a];
        terms *= ceil_div(largest_piece(axis, split.pieces[a]), axis.tile);
      }
    }
    if (stage.copies == 1 && terms <= (size_of(output.dtype) == 2 ? 1 : FLOAT_TERMS)) continue;
    stage.operand = i;
    stage.dtype = problem.wide || terms > FLOAT_TERMS ? DType::F64 : DType::F32;
    stage.row_axis = output.core[output.core_dims - 1];
    stages.push_back(std::move(stage));
  }
  return stages;
}

// Several parts a thread, where that costs little: cores differ in speed, and sentences in length.
Split choose_split(const Problem& problem, int threads) {
  const Split coarse = split_into(problem, threads);
  if (coarse.parts == 1 || !problem.fine) return coarse;
  const double whole = cost(problem, coarse);
  const auto staged_bytes = [&](const Split& split) {
    Index bytes = 0;
    for (const Stage& stage : choose_stages(problem, split)) bytes += stage.bytes();
    return bytes;
  };
  for (Index times = 16; times > 1; times /= 2) {
    if (whole < times * CYCLES_PER_PART) continue;
    const Split fine = split_into(problem, threads * times);
    bool whole_tiles = true;  // smaller tiles would read their operands more often
    for (int i = 0; i < problem.axis_count; ++i) {
      const Axis& axis = problem.axes[i];
      whole_tiles &= fine.pieces[i] <= coarse.pieces[i] ||
                     axis.size >= fine.pieces[i] * axis.tile / (i == problem.batch_axis ? 2 : 1);
    }
    if (!whole_tiles || staged_bytes(fine) > max(staged_bytes(coarse), STAGING_BYTES / 16)) continue;
    if (cost(problem, fine) * fine.parts < 1.1 * whole * coarse.parts) return fine;
  }
  return coarse;
}

// Points an output of `problem` at the first of its staged copies.
void redirect(Problem& problem, Stage& stage) {
  stage.memory.reset(new char[stage.bytes()]);
  const int i = stage.operand;
  problem.operands[i].data = stage.memory.get();
  problem.operands[i].dtype = stage.dtype;
  problem.operands[i].add = false;
  problem.axes[stage.row_axis].stride[i] = size_of(stage.dtype);
  Index stride = size_of(stage.dtype) * problem.axes[stage.row_axis].size;
  for (int a = problem.axis_count - 1; a >= 0; --a) {
    Axis& axis = problem.axes[a];
    if (a != stage.row_axis && axis.stride[i]) {
      axis.stride[i] = stride;
      stride *= axis.size;
    }
  }
}

// Adds up one of `shares` runs of a stage's rows, and stores it in the real output.
template <class T>
void merge(const Problem& problem, const Stage& stage, Index share, Index shares,
           void (*store)(View, const T*, Index)) {
  const int i = stage.operand;
  const Operand& output = problem.operands[i];
  const Index length = problem.axes[stage.row_axis].size, rows = stage.elements / length;
  for (Index row = rows * share / shares; row < rows * (share + 1) / shares; ++row) {
    T* total = reinterpret_cast<T*>(stage.memory.get()) + row * length;
    for (Index copy = 1; copy < stage.copies; ++copy) {
      for (Index j = 0; j < length; ++j) total[j] += total[copy * stage.elements + j];
    }
    View view = {output.data, {problem.axes[stage.row_axis].stride[i]}, output.dtype, output.add};
    Index rest = row;
    for (int a = problem.axis_count - 1; a >= 0; --a) {
      const Axis& axis = problem.axes[a];
      if (a != stage.row_axis && axis.stride[i]) {
        view.data += rest % axis.size * axis.stride[i];
        rest /= axis.size;
      }
    }
    store(view, total, length);
  }
}

// When the stages are too large, solves two halves of the problem in turn, and says so.
bool solve_in_halves(const Problem& problem, const std::vector<Stage>& stages, Threads threads) {
  Index bytes = 0, saved[MAX_AXES] = {};
  for (const Stage& stage : stages) {
    bytes += stage.bytes();
    for (int a = 0; a < problem.axis_count; ++a) {
      const Axis& axis = problem.axes[a];
      if (axis.stride[stage.operand] && axis.size > axis.tile) saved[a] += stage.bytes();
    }
  }
  const int a = int(std::max_element(saved, saved + problem.axis_count) - saved);
  if (bytes <= STAGING_BYTES || saved[a] < bytes / 4) return false;
  const Axis& axis = problem.axes[a];
  const Index middle = ceil_div(axis.size, axis.tile) / 2 * axis.tile;
  Problem first = problem, second = problem;
  first.narrow(a, 0, middle);
  second.narrow(a, middle, axis.size - middle);
  for (int i = problem.first_output; i < problem.operand_count; ++i) second.operands[i].add |= axis.stride[i] == 0;
  solve(first, threads);
  solve(second, threads);
  return true;
}

}  // namespace

double planned_speedup(const Problem& problem, int threads) {
  const Split split = choose_split(problem, threads);
  return cost(problem, split_into(problem, 1)) / (cost(problem, split) * ceil_div(split.parts, threads));
}

void solve(const Problem& problem, Threads threads) {
  const Split split = choose_split(problem, threads.count);
  std::vector<Stage> stages = choose_stages(problem, split);
  if (split.parts == 1 && stages.empty()) return walk(problem);
  if (solve_in_halves(problem, stages, threads)) return;

  Problem staged = problem;
  for (Stage& stage : stages) redirect(staged, stage);
  in_parallel(threads, split.parts, [&](Index rest) {
    Problem part = staged;
    Index copy[MAX_OPERANDS] = {};
    for (int a = problem.axis_count - 1; a >= 0; rest /= split.pieces[a--]) {
      const Axis& axis = staged.axes[a];
      const Index pieces = split.pieces[a], piece = rest % pieces, grains = ceil_div(axis.size, axis.grain);
      const Index first = grains * piece / pieces * axis.grain;
      part.narrow(a, first, min(axis.size, grains * (piece + 1) / pieces * axis.grain) - first);
      for (const Stage& stage : stages) {
        if (axis.stride[stage.operand] == 0) copy[stage.operand] = copy[stage.operand] * pieces + piece;
      }
    }
    for (const Stage& stage : stages) {
      part.operands[stage.operand].data += copy[stage.operand] * stage.elements * size_of(stage.dtype);
    }
    walk(part);
  });
  if (stages.empty()) return;
  in_parallel(threads, split.parts, [&](Index share) {
    for (const Stage& stage : stages) {
      if (stage.dtype == DType::F64) merge(problem, stage, share, split.parts, problem.library->store_doubles);
      else merge(problem, stage, share, split.parts, problem.library->store_floats);
    }
  });
}

}  // namespace fastproto
