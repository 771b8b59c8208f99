// The device's side of a launch: a block's share of the work, and its operands.
#pragma once

#include "view.h"

namespace fastproto {

constexpr int THREADS = 256, WARPS = THREADS / 32;
constexpr int MOST_OPERANDS = 10;
constexpr int MOST_LEADING = 12;  // MOST_RANK in backends/cuda.py, and the few that launches add

struct Operand {
    View view;
    Index leading[MOST_LEADING];  // strides in bytes; 0 where it broadcasts
};

// Blocks are numbered by piece, then by batch element of the output, then by tile. See launch.h.
struct Job {
    Operand operands[MOST_OPERANDS];
    Index extents[MOST_LEADING];  // of the leading dimensions, outermost first
    Index tiles, owned, repeats, steps, repeat_pieces, step_pieces, first_block;
    int rank;
    float scalar;
};
static_assert(sizeof(Job) <= 4096, "a kernel's parameters end at 4 KiB");

struct Work {
    const Job& job;
    Index tile, first, last, first_step, last_step;  // first and last are batch elements

    DEVICE explicit Work(const Job& job) : job(job) {
        const Index block = job.first_block + blockIdx.x, owner = block / job.tiles;
        tile = block - owner * job.tiles, first = owner * job.repeats, last = first + job.repeats;
        first_step = 0, last_step = job.steps;
        if (job.repeat_pieces * job.step_pieces > 1) {
            const Index piece = owner / job.owned, r = piece / job.step_pieces, s = piece % job.step_pieces;
            last = first + job.repeats * (r + 1) / job.repeat_pieces;
            first += job.repeats * r / job.repeat_pieces;
            first_step = job.steps * s / job.step_pieces, last_step = job.steps * (s + 1) / job.step_pieces;
        }
    }

    // An operand's batch element b.
    DEVICE View view(int number, Index b) const {
        const Operand& operand = job.operands[number];
        View view = operand.view;
        Index offset = 0;
        ROLLED for (int i = job.rank - 1; i > 0; --i) {
            const Index outer = b / job.extents[i];
            offset += (b - outer * job.extents[i]) * operand.leading[i], b = outer;
        }
        view.data += offset + b * operand.leading[0];
        return view;
    }

    DEVICE View view(int number) const { return view(number, first); }
};

extern __shared__ __align__(16) char shared_memory[];

// A kernel is a struct with a function run(work, shared), and these, where it differs.
struct Defaults {
    struct Shared {};
    static constexpr Index LEAST_STEPS = 1;  // the shortest piece of its sum that pays for adding the pieces
    static constexpr int RESIDENT = 2;       // blocks on a multiprocessor, which bounds the registers
};

template <class Kernel>
__global__ void __launch_bounds__(THREADS, Kernel::RESIDENT) entry(const __grid_constant__ Job job) {
    Kernel::run(Work(job), *reinterpret_cast<typename Kernel::Shared*>(shared_memory));
}

}  // namespace fastproto
