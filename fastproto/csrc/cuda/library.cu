// The library's C interface, which backends/cuda.py calls. It links neither PyTorch nor Python.

#include "launch.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))
#define OPS(EACH) \
    EACH(masked_pool) EACH(attention_pool) EACH(weighted_sqdist) EACH(instance_scores) EACH(attended_sqdist) \
    EACH(multi_cross_scores) EACH(cross_attention)

namespace fastproto {

#define DECLARATIONS(op) void op##_forward(Call&), op##_backward(Call&);
OPS(DECLARATIONS)

namespace {

#define FUNCTIONS(op) op##_forward, op##_backward,
void (*const KERNELS[])(Call&) = {OPS(FUNCTIONS)};

constexpr int MOST_TENSORS = 13;
thread_local std::string last_error;

// Each tensor is its rank, or −1 if it is absent; and then its address, dtype, sizes and strides.
void unpack(const Index* words, int count, Tensor* tensors) {
    if (count > MOST_TENSORS) throw std::runtime_error("too many operands");
    for (Tensor* x = tensors; x < tensors + count; ++x) {
        const Index rank = *words++;
        if (rank < 0) continue;
        if (rank > Tensor::RANK - 2) throw std::runtime_error("too many dimensions");
        x->data = reinterpret_cast<char*>(words[0]), x->dtype = DType(words[1]);
        for (int i = 0; i < rank; ++i) x->size[i] = words[1 + rank - i], x->stride[i] = words[1 + 2 * rank - i];
        words += 2 + 2 * rank;
    }
}

}  // namespace
}  // namespace fastproto

using namespace fastproto;

#define NAMES(op) #op ".forward " #op ".backward "
EXPORTED const char* fastproto_kernels() { return OPS(NAMES); }

EXPORTED const char* fastproto_architectures() { return FASTPROTO_ARCHITECTURES; }

EXPORTED const char* fastproto_error() { return last_error.c_str(); }

// Returns 0 once the kernel is queued, −1 after an error, or the bytes of workspace to call it again with.
EXPORTED Index fastproto_run(
    int kernel, const Index* words, int count, float scalar, int device, void* stream, char* workspace
) {
    try {
        Tensor tensors[MOST_TENSORS];
        unpack(words, count, tensors);
        Call call{tensors, scalar, static_cast<cudaStream_t>(stream), workspace, workspace == nullptr};
        if (call.rehearsal) {
            KERNELS[kernel](call);
            if (call.peak) return call.peak;
            call.rehearsal = false;
        }
        check(cudaSetDevice(device));  // this library has a CUDA runtime of its own
        KERNELS[kernel](call);
        return 0;
    } catch (const std::exception& error) {
        last_error = error.what();
        return -1;
    }
}
