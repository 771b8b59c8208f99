// Runs a grid on one CPU thread. Each CUDA thread is a fibre, which gives way only at a barrier or a shuffle.
//
// One warp runs all the way to the next barrier before another starts, which is the least friendly order that CUDA
// allows: without a barrier, the first warp reads what the others have not written, or overwrites what they have not
// read. The order of warps and lanes turns round from block to block. Shared memory starts as NaN.

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdlib>

#include "cuda_runtime.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

dim3 threadIdx, blockIdx;

namespace fastproto {
alignas(16) char shared_memory[48 << 10];
}

// For tests: how many launches and blocks there have been, the blocks of the last launches, and a limit on how many
// blocks run at each end of a grid, or −1.
EXPORTED int64_t emulated_launches, emulated_grids[64], emulated_ends;
int64_t emulated_launches, emulated_grids[64], emulated_ends = -1;

namespace emulation {
namespace {

constexpr int MOST_THREADS = 1024;
constexpr size_t STACK = 128 << 10;
enum State { READY, AT_BARRIER, AT_EXCHANGE, DONE };

struct Fibre {
    void* context[5];
    State state;
    int line;
    uint32_t word;
} fibres[MOST_THREADS], scheduler;

const std::function<void()>* body;
const char* failure = "";
uint32_t words[32];
int votes, made;
bool reversed;

// swapcontext makes a system call, and the C library's longjmp has the sanitizer forget a stack's red zones.
__attribute__((noinline, no_sanitize_address)) void jump(Fibre& to) { __builtin_longjmp(to.context, 1); }

__attribute__((noinline, no_sanitize_address)) void hand_over(Fibre& from, Fibre& to) {
    if (!__builtin_setjmp(from.context)) jump(to);
}

void wait(State state, int line, uint32_t word) {
    Fibre& self = fibres[threadIdx.x];
    self.state = state, self.line = line, self.word = word;
    hand_over(self, scheduler);
}

void live() {
    for (;; (*body)()) wait(DONE, 0, 0);
}

__attribute__((noinline, no_sanitize_address)) void make_fibre() {
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack = {mmap(nullptr, STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 0, STACK};
    makecontext(&start, live, 0);
    threadIdx.x = made++;
    if (!__builtin_setjmp(scheduler.context)) setcontext(&start);
}

// Whether all these fibres wait in the same way, on the same line.
bool agree(const Fibre* first, int count) {
    for (const Fibre* x = first; x < first + count; ++x) {
        if (x->state != first->state || x->line != first->line) return false;
    }
    return true;
}

bool run_warp(int first) {
    for (;;) {
        for (int i = 0; i < 32; ++i) {
            threadIdx.x = first + (reversed ? 31 - i : i);
            hand_over(scheduler, fibres[threadIdx.x]);
        }
        if (!agree(fibres + first, 32)) return false;
        if (fibres[first].state != AT_EXCHANGE) return true;
        for (int lane = 0; lane < 32; ++lane) words[lane] = fibres[first + lane].word;
    }
}

bool run_block(int threads, size_t shared_bytes) {
    using fastproto::shared_memory;
    ASAN_UNPOISON_MEMORY_REGION(shared_memory, sizeof shared_memory);
    std::memset(shared_memory, 0xff, shared_bytes);
    ASAN_POISON_MEMORY_REGION(shared_memory + shared_bytes, sizeof shared_memory - shared_bytes);
    for (reversed = !reversed;;) {
        for (int i = 0; i < threads; i += 32) {
            if (!run_warp(reversed ? threads - 32 - i : i)) return false;
        }
        if (!agree(fibres, threads)) return false;
        if (fibres[0].state == DONE) return true;
        votes = 0;
        for (int i = 0; i < threads; ++i) votes += fibres[i].word;
    }
}

}  // namespace

int barrier(int line, bool vote) { return wait(AT_BARRIER, line, vote), votes; }

const uint32_t* exchange(int line, uint32_t word) { return wait(AT_EXCHANGE, line, word), words; }

cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
    const int64_t blocks = config.gridDim.x, threads = config.blockDim.x;
    const bool one_axis = config.gridDim.y * config.gridDim.z * config.blockDim.y * config.blockDim.z == 1;
    if (!one_axis || blocks < 1 || blocks >> 31 || threads % 32 || threads > MOST_THREADS ||
        config.dynamicSmemBytes > sizeof fastproto::shared_memory) {
        return failure = "the launch is beyond CUDA's limits", cudaErrorInvalidConfiguration;
    }
    emulated_grids[emulated_launches++ % 64] = blocks;
    while (made < threads) make_fibre();
    body = &thread;
    for (int64_t block = 0; block < blocks; ++block) {
        if (block == emulated_ends && blocks > 2 * emulated_ends) block = blocks - emulated_ends;
        if (block == blocks) break;
        blockIdx.x = unsigned(block);
        if (!run_block(int(threads), config.dynamicSmemBytes)) {
            made = 0;  // the fibres are stuck
            return failure = "threads did not all reach the same barrier or shuffle", cudaErrorLaunchFailure;
        }
    }
    return cudaSuccess;
}

}  // namespace emulation

const char* cudaGetErrorString(cudaError_t) { return emulation::failure; }
