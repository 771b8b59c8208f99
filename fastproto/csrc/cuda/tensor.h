// A tensor on the host, reshaped without a copy until its last two dimensions are the matrix that a kernel sees.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "work.h"

namespace fastproto {

// Dimensions are counted from the end: 0 is the last. Those beyond a tensor's own have size 1.
struct Tensor {
    static constexpr int RANK = MOST_LEADING + 1;  // with the matrix, and without the pieces of a sum

    char* data = nullptr;
    DType dtype = DType::F32;
    Index size[RANK], stride[RANK];

    Tensor() { std::fill_n(size, RANK, 1), std::fill_n(stride, RANK, 0); }
    explicit operator bool() const { return data != nullptr; }
    Index rows() const { return size[1]; }
    Index columns() const { return size[0]; }

    Index count(int from = 0) const {
        Index product = 1;
        for (int i = from; i < RANK; ++i) product *= size[i];
        return product;
    }

    Tensor moved(int from, int to) const {
        Tensor x = *this;
        for (int i = from, step = to > from ? 1 : -1; i != to; i += step) {
            std::swap(x.size[i], x.size[i + step]), std::swap(x.stride[i], x.stride[i + step]);
        }
        return x;
    }

    Tensor transposed() const { return moved(0, 1); }
    Tensor unsqueezed(int at) const { return moved(RANK - 1, at); }
    Tensor row() const { return unsqueezed(1); }
    Tensor column() const { return unsqueezed(0); }

    Tensor resized(int at, Index to) const {
        Tensor x = *this;
        x.size[at] = to;
        return x;
    }

    // Whether dimensions `at` + 1 and `at` can be walked as one, which `merged` needs.
    bool merges(int at) const { return size[at] == 1 || size[at + 1] == 1 || stride[at + 1] == size[at] * stride[at]; }

    Tensor merged(int at) const {
        Tensor x = *this;
        if (size[at] == 1) x.stride[at] = stride[at + 1];
        x.size[at] *= size[at + 1], x.size[at + 1] = 1, x.stride[at + 1] = 0;
        return x.moved(at + 1, RANK - 1);
    }
};

// The shape that these broadcast to.
inline Tensor broadcast(std::initializer_list<Tensor> tensors) {
    Tensor shape;
    for (const Tensor& x : tensors) {
        for (int i = 0; x && i < Tensor::RANK; ++i) shape.size[i] = std::max(shape.size[i], x.size[i]);
    }
    return shape;
}

}  // namespace fastproto
