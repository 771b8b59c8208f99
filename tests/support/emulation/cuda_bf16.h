#pragma once

#include <cstdint>
#include <cstring>

struct __nv_bfloat16 {
    uint16_t bits;
};

inline float __bfloat162float(__nv_bfloat16 x) {
    const uint32_t word = uint32_t(x.bits) << 16;
    float wide;
    std::memcpy(&wide, &word, 4);
    return wide;
}

inline __nv_bfloat16 __float2bfloat16_rn(float x) {
    uint32_t word;
    std::memcpy(&word, &x, 4);
    return {uint16_t(x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16)};
}
