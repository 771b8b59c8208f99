// The table of kernels. This file is compiled once for each instruction set.
#include "attended_sqdist.h"
#include "fma_loop.h"
#include "instance_scores.h"
#include "masked_pool.h"
#include "weighted_sqdist.h"

namespace fastproto::ISA {

// Constant-initialised: no code of an instruction set runs before the CPU is known to have it.
constexpr Kernel KERNELS[] = {
    masked_pool::FORWARD,     masked_pool::BACKWARD,
    weighted_sqdist::FORWARD, weighted_sqdist::BACKWARD,
    instance_scores::FORWARD, instance_scores::BACKWARD,
    attended_sqdist::FORWARD, attended_sqdist::BACKWARD,
    fma_loop::KERNEL,
};

extern const Library LIBRARY = {KERNELS, sizeof KERNELS / sizeof *KERNELS, store_row<float>, store_row<double>};

}  // namespace fastproto::ISA
