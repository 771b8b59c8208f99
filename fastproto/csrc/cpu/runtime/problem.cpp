#include "runtime/problem.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string_view>

namespace fastproto {
namespace {

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace

Problem::Problem(const Library& library, const Kernel& kernel, const Tensor* tensors, int count, double scalar)
    : library(&library), scalar(scalar), wide(false), operand_count(0), first_output(0), axis_count(0), batch_axis(-1) {
  std::string_view letters[MAX_OPERANDS];
  bool shared[MAX_OPERANDS];
  for (const char* word = kernel.signature; *word;) {
    shared[operand_count] = *word == '*';
    word += *word == '*';
    const size_t length = std::strcspn(word, " ");
    if (*word == '-') first_output = operand_count;
    else letters[operand_count++] = {word, length};
    word += length + (word[length] == ' ');
  }
  require(count == operand_count, "wrong number of operands");

  Sizes sizes = {};
  int leading = 0;
  for (int i = 0; i < count; ++i) {
    const Tensor& tensor = tensors[i];
    const int core_dims = int(letters[i].size());
    operands[i] = {tensor.data, tensor.dtype, false, tensor.data ? core_dims : 0, {}};
    if (!tensor.data) continue;
    require(tensor.dims >= core_dims, "an operand has too few dimensions");
    wide |= tensor.dtype == DType::F64;
    leading = std::max(leading, tensor.dims - core_dims);
    for (int j = 0; j < core_dims; ++j) {
      Index& known = sizes.extent[letters[i][j] - 'A'];
      const Index size = tensor.size[tensor.dims - core_dims + j];
      require(size > 0 && (known == 0 || known == size), "operands disagree on a size");
      known = size;
    }
  }

  for (int back = leading; back > 0; --back) {
    Axis& axis = axes[axis_count] = {0, 1, 1, 1, {}};
    for (int i = 0; i < count; ++i) {
      const int dim = tensors[i].dims - operands[i].core_dims - back;
      if (!tensors[i].data || dim < 0 || tensors[i].size[dim] == 1) continue;
      require(tensors[i].size[dim] > 0 && (axis.size == 1 || axis.size == tensors[i].size[dim]),
              "operands do not broadcast");
      axis.size = tensors[i].size[dim];
      axis.stride[i] = tensors[i].stride[dim] * size_of(tensors[i].dtype);
    }
    if (axis.size == 1) continue;
    // Two dimensions that every operand runs through evenly are one.
    Axis& outer = axes[std::max(axis_count - 1, 0)];
    bool even = axis_count > 0;
    for (int i = 0; i < count; ++i) even &= outer.stride[i] == axis.size * axis.stride[i];
    if (even) {
      axis.size *= outer.size;
      outer = axis;
    } else {
      ++axis_count;
    }
  }

  const Tiling tiling = kernel.tiling(sizes);
  if (tiling.batch > 1 && axis_count > 0) {
    Axis& axis = axes[axis_count - 1];
    bool fits = true;
    for (int i = 0; i < count; ++i) {
      fits &= shared[i] ? !axis.stride[i] : i < first_output || !tensors[i].data || axis.stride[i];
    }
    if (fits) {
      batch_axis = axis_count - 1;
      axis.tile = tiling.batch;
    }
  }
  int position[26];
  std::fill_n(position, 26, -1);
  const auto add_axis = [&](char letter, Index tile, Index grain) {
    position[letter - 'A'] = axis_count;
    axes[axis_count++] = {letter, sizes[letter], tile, grain, {}};
  };
  for (const Cut& cut : tiling.cuts) {
    if (cut.axis) add_axis(cut.axis, cut.tile, cut.grain);
  }
  for (int i = 0; i < count; ++i) {
    for (int j = 0; j < operands[i].core_dims; ++j) {
      const char letter = letters[i][j];
      if (position[letter - 'A'] < 0) add_axis(letter, sizes[letter], sizes[letter]);
      const int axis = operands[i].core[j] = position[letter - 'A'];
      axes[axis].stride[i] = tensors[i].stride[tensors[i].dims - operands[i].core_dims + j] * size_of(tensors[i].dtype);
    }
  }
  cycles = tiling.cycles;
  fine = tiling.fine;
  run = wide ? kernel.run_double : kernel.run_float;
}

// Copies the axes in use alone: the whole array would cost more than a small call's arithmetic.
Problem::Problem(const Problem& other) {
  std::memcpy(static_cast<void*>(this), &other, offsetof(Problem, axes) + other.axis_count * sizeof(Axis));
}

void Problem::narrow(int axis, Index first, Index size) {
  for (int i = 0; i < operand_count; ++i) operands[i].data += first * axes[axis].stride[i];
  axes[axis].size = size;
  if (axis == batch_axis) axes[axis].tile = ceil_div(size, ceil_div(size, axes[axis].tile));  // no small last tile
}

}  // namespace fastproto
