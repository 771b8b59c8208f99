#include "launch.h"

namespace fastproto {
namespace {

// The block is SLICES groups of threads, which share out the terms of the same elements.
template <int SLICES>
struct Sum : Defaults {
    enum { FROM, TO };
    static constexpr int WIDTH = THREADS / SLICES;
    static constexpr Index LEAST_STEPS = ENOUGH_BLOCKS;  // so adding the pieces of a sum takes no further pieces
    struct Shared {
        float parts[SLICES][WIDTH];
    };

    static DEVICE void run(const Work& work, Shared& shared) {
        const View to = work.view(TO);
        const int slice = threadIdx.x / WIDTH, lane = threadIdx.x % WIDTH;
        const Index element = work.tile * WIDTH + lane, row = element / to.columns, column = element % to.columns;
        float total = 0;
        for (Index b = work.first + slice; b < work.last; b += SLICES) total += work.view(FROM, b).get(row, column);
        shared.parts[slice][lane] = total;
        __syncthreads();
        if (slice > 0) return;
        for (int other = 1; other < SLICES; ++other) total += shared.parts[other][lane];
        to.set(row, column, total);
    }
};

// Adds an inner leading dimension, as part of the one before it if every operand allows that.
void add_dimension(Job& job, Index extent, const Index (&strides)[MOST_OPERANDS]) {
    if (extent == 1) return;
    bool joins = job.rank > 0;
    for (int i = 0; joins && i < MOST_OPERANDS; ++i) {
        joins = job.operands[i].leading[job.rank - 1] == extent * strides[i];
    }
    if (joins) job.extents[job.rank - 1] *= extent;
    else job.extents[job.rank++] = extent;
    for (int i = 0; i < MOST_OPERANDS; ++i) job.operands[i].leading[job.rank - 1] = strides[i];
}

}  // namespace

void Call::sum(const Tensor& from, const Tensor& to) {
    const Index elements = to.rows() * to.columns();
    if (from.count() >= WARPS * to.count()) launch<Sum<WARPS>>({from}, {to}, cdiv(elements, 32));
    else launch<Sum<1>>({from}, {to}, cdiv(elements, THREADS));
}

Tensor Call::merged(const Tensor& x, int at) {
    if (x.merges(at)) return x.merged(at);
    Tensor distinct = x;  // a leading dimension made by `expand` is copied once
    for (int i = at + 2; i < Tensor::RANK; ++i) distinct.size[i] = x.stride[i] ? x.size[i] : 1;
    Tensor copy = allocate(distinct, x.dtype);
    sum(distinct, copy);
    for (int i = at + 2; i < Tensor::RANK; ++i) copy.size[i] = x.size[i], copy.stride[i] *= x.stride[i] != 0;
    return copy.merged(at);
}

void Call::run(Entry kernel, Tensors inputs, Tensors outputs, Index tiles, Index steps) {
    const Tensor* output = std::find_if(outputs.begin(), outputs.end(), [](const Tensor& x) { return bool(x); });
    if (output == outputs.end()) return;
    const Tensor all = broadcast(inputs).resized(0, 1).resized(1, 1);
    Job job{};
    job.scalar = scalar, job.tiles = tiles, job.steps = steps, job.owned = output->count(2), job.repeats = 1;
    for (int i = 2; i < Tensor::RANK; ++i) job.repeats *= output->size[i] == 1 ? all.size[i] : 1;
    const Index most = std::min(ENOUGH_BLOCKS / (job.owned * tiles), job.repeats * steps / kernel.least_steps);
    const Index wanted = outputs.size() == 1 ? std::max<Index>(1, most) : 1;
    job.repeat_pieces = std::min(wanted, job.repeats), job.step_pieces = std::min(wanted / job.repeat_pieces, steps);
    const Index pieces = job.repeat_pieces * job.step_pieces, before = used;
    const Tensor staged = pieces > 1 ? allocate(output->resized(Tensor::RANK - 1, pieces)) : Tensor();

    const Tensor* tensors[MOST_OPERANDS];
    int count = 0;
    for (const Tensor& x : inputs) tensors[count++] = &x;
    for (const Tensor& x : outputs) tensors[count++] = staged ? &staged : &x;
    for (int i = 0; i < count; ++i) {
        const Tensor& x = *tensors[i];
        job.operands[i].view = {x.data, x.dtype, x.rows(), x.columns(), x.stride[1], x.stride[0]};
    }
    // The summed dimensions go last, so that a block's batch elements are consecutive.
    const Tensor& target = staged ? staged : *output;
    for (const bool summed : {false, true}) {
        for (int dim = Tensor::RANK - 1; dim >= 2; --dim) {
            if ((target.size[dim] == 1) != summed) continue;
            Index strides[MOST_OPERANDS] = {};
            for (int i = 0; i < count; ++i) {
                const Tensor& x = *tensors[i];
                strides[i] = x && x.size[dim] > 1 ? x.stride[dim] * bytes_of(x.dtype) : 0;
            }
            add_dimension(job, summed ? all.size[dim] : target.size[dim], strides);
        }
    }

    for (const Index blocks = pieces * job.owned * tiles; !rehearsal && job.first_block < blocks;) {
        cudaLaunchConfig_t config{};
        config.gridDim = dim3(unsigned(std::min(MOST_BLOCKS, blocks - job.first_block)));
        config.blockDim = dim3(THREADS), config.dynamicSmemBytes = kernel.shared_bytes, config.stream = stream;
        check(cudaLaunchKernelEx(&config, kernel.function, job));
        job.first_block += config.gridDim.x;
    }
    if (staged) sum(staged, *output);
    used = before;  // later launches on the stream wait for these
}

}  // namespace fastproto
