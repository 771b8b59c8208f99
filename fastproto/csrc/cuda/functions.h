// Arithmetic that kernels share. The build fuses no multiply and add by itself, so each fmaf is written out.
#pragma once

#include "view.h"

namespace fastproto {

constexpr unsigned ALL_LANES = 0xffffffff;

// Over each aligned group of LANES lanes, all of which get the same bits. The whole warp must call these.
template <int LANES>
DEVICE float lanes_sum(float x) {
    UNROLLED for (int reach = LANES / 2; reach; reach /= 2) x += __shfl_xor_sync(ALL_LANES, x, reach);
    return x;
}

// It passes over NaN, which a softmax meets again in its denominator.
template <int LANES>
DEVICE float lanes_max(float x) {
    UNROLLED for (int reach = LANES / 2; reach; reach /= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, reach));
    return x;
}

// Exactly 0 where tanh rounds to 1.
DEVICE float tanh_slope(float x) {
    const float e = expf(-2 * fabsf(x));
    return fabsf(x) > 10 ? 0 : __fdividef(4 * e, (1 + e) * (1 + e));
}

// Of one row of logits, over the columns that a mask keeps.
struct Softmax {
    float top, total;  // the total is 0 if, and only if, nothing is kept

    template <int LANES>
    static DEVICE Softmax of(const View& logits, Index row, const View& mask) {
        const Index count = logits.columns, lane = threadIdx.x % LANES;
        float top = -INFINITY, total = 0;
        ROLLED for (Index k = lane; k < count; k += LANES) {
            if (mask.keeps(k, count)) top = fmaxf(top, logits.get(row, k));
        }
        top = lanes_max<LANES>(top);
        ROLLED for (Index k = lane; k < count; k += LANES) {
            if (mask.keeps(k, count)) total += expf(logits.get(row, k) - top);
        }
        return {top, lanes_sum<LANES>(total)};
    }

    DEVICE float weight(float logit) const { return expf(logit - top) / total; }
};

}  // namespace fastproto
