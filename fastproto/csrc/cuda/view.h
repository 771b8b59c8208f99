// What a kernel sees of a tensor: one strided matrix. All offsets are 64-bit, and all arithmetic is float32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>

#define DEVICE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")  // where unrolling would only cost registers

namespace fastproto {

using Index = int64_t;

// In the order of DTYPE_CODES in backends/cpp.py. No kernel takes F64.
enum class DType : int { F32, F64, BF16, F16, I8, I16, I32, I64 };

__host__ DEVICE int bytes_of(DType dtype) {
    if (dtype == DType::F32) return 4;
    return dtype < DType::I8 ? 2 : 1 << (int(dtype) - int(DType::I8));
}

__host__ DEVICE Index cdiv(Index a, Index b) { return (a + b - 1) / b; }
__host__ DEVICE Index smaller(Index a, Index b) { return a < b ? a : b; }

DEVICE float widen(float x) { return x; }
DEVICE float widen(__half x) { return __half2float(x); }
DEVICE float widen(__nv_bfloat16 x) { return __bfloat162float(x); }
DEVICE void narrow(float& to, float x) { to = x; }
DEVICE void narrow(__half& to, float x) { to = __float2half_rn(x); }
DEVICE void narrow(__nv_bfloat16& to, float x) { to = __float2bfloat16_rn(x); }

struct View {
    char* data;  // null for an optional operand that was not given
    DType dtype;
    Index rows, columns, row_stride, column_stride;

    DEVICE explicit operator bool() const { return data != nullptr; }
    DEVICE View transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }
    DEVICE bool has(Index row, Index column) const { return row < rows && column < columns; }
    DEVICE Index offset(Index row, Index column) const { return row * row_stride + column * column_stride; }

    // Calls use(pointer), typed. With a whole tile's loads inside, they are issued together and not one a branch.
    template <class Use>
    DEVICE void typed(Use use) const {
        if (dtype == DType::F32) use(reinterpret_cast<float*>(data));
        else if (dtype == DType::F16) use(reinterpret_cast<__half*>(data));
        else use(reinterpret_cast<__nv_bfloat16*>(data));
    }

    // 0 outside the matrix.
    DEVICE float get(Index row, Index column) const {
        float value = 0;
        if (has(row, column)) typed([&](auto* x) { value = widen(x[offset(row, column)]); });
        return value;
    }

    // Does nothing outside the matrix.
    DEVICE void set(Index row, Index column, float value) const {
        if (has(row, column)) typed([&](auto* x) { narrow(x[offset(row, column)], value); });
    }

    // Of one row of int64.
    DEVICE Index& integer(Index column) const { return reinterpret_cast<Index*>(data)[column * column_stride]; }

    // Of a mask, which is one row of `count` integers, or absent.
    DEVICE bool keeps(Index column, Index count) const {
        if (column >= count || !data) return column < count;
        const Index at = column * column_stride;
        if (dtype == DType::I8) return data[at] != 0;
        if (dtype == DType::I16) return reinterpret_cast<int16_t*>(data)[at] != 0;
        return dtype == DType::I32 ? reinterpret_cast<int32_t*>(data)[at] != 0 : integer(column) != 0;
    }
};

}  // namespace fastproto
