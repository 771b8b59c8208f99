// As much of CUDA as the kernels use, for a host compiler. Tests put this folder on the include path.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#define __host__
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)

struct dim3 {
    unsigned x, y, z;
    dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
extern dim3 threadIdx, blockIdx;

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorLaunchFailure };
struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
};

namespace emulation {

cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& thread);
// Waits for the block, and counts the threads that voted. All must come from the same line.
int barrier(int line, bool vote);
// Waits for the warp, and returns every lane's word. All 32 must come from the same line.
const uint32_t* exchange(int line, uint32_t word);

inline float shuffle(int line, float x, int lane) {
    uint32_t word;
    std::memcpy(&word, &x, 4);
    std::memcpy(&x, exchange(line, word) + lane % 32, 4);
    return x;
}

inline unsigned ballot(int line, bool vote) {
    const uint32_t* votes = exchange(line, vote);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; ++lane) bits |= votes[lane] << lane;
    return bits;
}

}  // namespace emulation

#define __syncthreads() void(emulation::barrier(__LINE__, false))
#define __syncthreads_count(vote) emulation::barrier(__LINE__, vote)
#define __syncthreads_or(vote) (emulation::barrier(__LINE__, vote) > 0)
#define __shfl_sync(mask, x, lane) emulation::shuffle(__LINE__, x, lane)
#define __shfl_xor_sync(mask, x, bits) emulation::shuffle(__LINE__, x, threadIdx.x ^ (bits))
#define __ballot_sync(mask, vote) emulation::ballot(__LINE__, vote)
#define __ffs(bits) __builtin_ffs(bits)
#define __fdividef(a, b) ((a) / (b))

template <class Job>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Job), const Job& job) {
    return emulation::launch(*config, [&] { kernel(job); });
}

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorName(cudaError_t) { return "emulation"; }
const char* cudaGetErrorString(cudaError_t);
