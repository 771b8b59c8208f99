// One call of a kernel, as a box of axes with a stride for every operand on each.
#pragma once

#include "runtime/kernel.h"

namespace fastproto {

constexpr int MAX_DIMS = 64;  // PyTorch's own limit
constexpr int MAX_AXES = MAX_DIMS + 8;

// A tensor as Python describes it. An absent one has no data.
struct Tensor {
  char* data;
  DType dtype;
  int dims;
  Index size[MAX_DIMS], stride[MAX_DIMS];  // strides in elements
};

struct Axis {
  char letter;  // 0 for a leading dimension
  Index size, tile, grain;
  Index stride[MAX_OPERANDS];  // in bytes; 0 for an operand that lacks the axis
};

struct Operand {
  char* data;
  DType dtype;
  bool add;  // the output already holds a part of its sum
  int core_dims;
  int core[MAX_CORE_DIMS];  // the axis of each trailing dimension
};

struct Problem {
  void (*run)(const Tile&);
  const Library* library;
  double scalar, cycles;
  bool wide;  // computed in double
  bool fine;  // as in Tiling
  int operand_count, first_output, axis_count;
  int batch_axis;  // the leading axis along which a tile may hold several elements, or -1
  Operand operands[MAX_OPERANDS];
  Axis axes[MAX_AXES];  // outermost loop first

  // Throws std::invalid_argument if the tensors do not fit the kernel's signature.
  Problem(const Library&, const Kernel&, const Tensor* tensors, int count, double scalar);
  Problem(const Problem&);

  // Keeps `size` positions of an axis, from `first`.
  void narrow(int axis, Index first, Index size);
};

}  // namespace fastproto
