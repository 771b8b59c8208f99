// The host's side of a launch: leading dimensions, the grid, the workspace, and sums over a broadcast.
//
// Every output element belongs to one block, so there are no atomics. Where a sum would leave too few blocks to fill
// a GPU, it is cut into pieces that are written apart and then added.
#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>

#include "tensor.h"

namespace fastproto {

constexpr Index MULTIPROCESSORS = 132, ENOUGH_BLOCKS = 4 * MULTIPROCESSORS;  // of an H100
constexpr Index MOST_BLOCKS = (Index(1) << 31) - 1;                          // of one launch

using Tensors = std::initializer_list<Tensor>;

inline void check(cudaError_t error) {
    if (error == cudaSuccess) return;
    cudaGetLastError();  // clears it
    throw std::runtime_error(std::string(cudaGetErrorName(error)) + ": " + cudaGetErrorString(error));
}

// One call of an op. It is made twice: a rehearsal launches nothing, and finds how much workspace PyTorch must give.
struct Call {
    const Tensor* operands;
    float scalar;
    cudaStream_t stream;
    char* workspace;
    bool rehearsal;
    Index used = 0, peak = 0;

    template <int COUNT>
    const Tensor (&take(int first = 0) const)[COUNT] {
        return *reinterpret_cast<const Tensor(*)[COUNT]>(operands + first);
    }

    // A dense tensor of this shape in the workspace.
    Tensor allocate(Tensor shape, DType dtype = DType::F32) {
        shape.dtype = dtype, shape.data = rehearsal ? reinterpret_cast<char*>(this) : workspace + used;
        Index stride = 1;
        for (int i = 0; i < Tensor::RANK; stride *= shape.size[i++]) shape.stride[i] = stride;
        used += cdiv(stride * bytes_of(dtype), 256) * 256, peak = std::max(peak, used);
        return shape;
    }

    // Runs `tiles` blocks for each batch element of the outputs, unless all are absent. A block sums over the leading
    // dimensions that the outputs lack, and over `steps` steps of its own. A kernel that sums has one output.
    template <class Kernel>
    void launch(Tensors inputs, Tensors outputs, Index tiles, Index steps = 1) {
        static_assert(sizeof(typename Kernel::Shared) <= 48 << 10, "more must be asked for, and not every GPU has it");
        run({entry<Kernel>, sizeof(typename Kernel::Shared), Kernel::LEAST_STEPS}, inputs, outputs, tiles, steps);
    }

    // Writes `from` to `to`, summed over the leading dimensions that `to` lacks.
    void sum(const Tensor& from, const Tensor& to);

    // x.merged(at), through a copy if its strides demand one.
    Tensor merged(const Tensor& x, int at);

   private:
    struct Entry {
        void (*function)(Job);
        size_t shared_bytes;
        Index least_steps;
    };
    void run(Entry kernel, Tensors inputs, Tensors outputs, Index tiles, Index steps);
};

// Whether blocks of `rows` × `columns` elements of x are enough to give every multiprocessor one.
inline bool fills(const Tensor& x, Index rows, Index columns) {
    return x.count(2) * cdiv(x.rows(), rows) * cdiv(x.columns(), columns) >= MULTIPROCESSORS && x.rows() > rows / 2;
}

}  // namespace fastproto
