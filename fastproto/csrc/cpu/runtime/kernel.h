// What a CPU kernel is, and what it is handed.
//
// A kernel is a serial function over one tile: a bounded block of one batch element, or of a few that share their
// weights. Leading dimensions, broadcasting, threads and the summing of gradients belong to the scheduler (schedule.h).
//
// Each op names its operands in enums, in the order of its signatures. `Input` has those that both passes take, and
// ends with their number, INPUTS. `Forward` and `Backward` go on from there.
#pragma once

#include <cstddef>
#include <cstdint>

// This header is compiled for every instruction set. Forced inlining leaves the linker no out-of-line copy
// that it could share between them.
#define INLINE inline __attribute__((always_inline))

namespace fastproto {

using Index = int64_t;

constexpr int MAX_OPERANDS = 20;
constexpr int MAX_CORE_DIMS = 3;
constexpr int CACHE_LINE = 64;

INLINE Index min(Index a, Index b) { return a < b ? a : b; }
INLINE Index max(Index a, Index b) { return a > b ? a : b; }
INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
INLINE Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// In the order of DTYPE_CODES in backends/cpp.py. An integer is known by its width alone.
enum class DType : uint8_t { F32, F64, BF16, F16, MASK8, MASK16, MASK32, MASK64 };

INLINE Index size_of(DType dtype) {
  constexpr Index sizes[] = {4, 8, 2, 2, 1, 2, 4, 8};
  return sizes[int(dtype)];
}

// One operand's part of a tile. An absent optional operand has no data and zero strides.
struct View {
  char* data;
  Index stride[MAX_CORE_DIMS];  // in bytes
  DType dtype;
  bool add;  // outputs: an earlier tile has written here, so a store adds

  INLINE explicit operator bool() const { return data != nullptr; }
  INLINE View operator[](Index i) const { return {data + i * stride[0], {stride[1], stride[2], 0}, dtype, add}; }
  INLINE View from(Index i) const { return {data + i * stride[0], {stride[0], stride[1], stride[2]}, dtype, add}; }
  INLINE View transposed() const { return {data, {stride[1], stride[0], stride[2]}, dtype, add}; }
  INLINE View adding(bool also = true) const { return {data, {stride[0], stride[1], stride[2]}, dtype, add || also}; }
};

// The extent of each axis, by its capital letter.
struct Sizes {
  Index extent[26];
  INLINE Index operator[](char axis) const { return extent[axis - 'A']; }
};

struct Tile {
  Sizes size;
  View operand[MAX_OPERANDS];  // in the order of the kernel's signature
  double scalar;               // the op's one plain number, if it has one
  bool repeat[MAX_OPERANDS];   // the thread's previous tile had the same part of this operand
  Index next[MAX_OPERANDS];    // bytes from there to the likely next part, for prefetching
  Index count;                 // batch elements; 1 unless the tiling asks for more
  Index step[MAX_OPERANDS];    // bytes between them

  // Operand i of batch element b.
  INLINE View at(int i, Index b) const {
    View view = operand[i];
    view.data += b * step[i];
    return view;
  }
};

// Cache-line-aligned memory of the calling thread, valid until its tile ends. Tiles that ask for the same sizes
// get the same memory, with its contents.
void* scratch(size_t bytes);

// Permission to cut an axis into tiles of at most `tile`, at multiples of `grain`. An output that lacks the
// axis gets the sum over the pieces.
struct Cut {
  char axis;
  Index tile, grain;
};

// The grains that many cuts share. They do not depend on the instruction set, so that all builds cut alike.
namespace grains {
constexpr Index ANY = 1;
constexpr Index GROUP = 4;    // the rows that a kernel without a matrix product takes through its registers together
constexpr Index ROWS = 6;     // the rows of a product's register tile, where there are 16 registers
constexpr Index VECTOR = 16;  // the floats in the widest vector, and in a cache line
constexpr Index PANEL = 32;   // two such vectors, which are the columns of a product's panel
}  // namespace grains

// For the last two fields of a `Tiling`.
constexpr Index ONE_ELEMENT = 1;
constexpr bool FINE = true, COARSE = false;

// A tiling's numbers are set by hand. Its cycles are an estimate, which only has to be of the right order. Its tile
// sizes are round numbers that keep the working copies in the cache, and their comments count those copies' bytes in
// float32.
struct Tiling {
  double cycles;  // rough cost of one point of the product of all axes, to judge how many threads pay
  Cut cuts[4];    // outermost loop first; axes that are not listed stay whole
  // The most batch elements in a tile. They share the operands that the signature marks with *, and no other output.
  Index batch = ONE_ELEMENT;
  bool fine = FINE;  // whether a thread's work may be cut into smaller parts; not if each part rereads much
};

struct Kernel {
  const char* name;
  const char* signature;  // the trailing axes of inputs and outputs, as in "QD ND -> QN"
  Tiling (*tiling)(const Sizes&);
  void (*run_float)(const Tile&);
  void (*run_double)(const Tile&);
};

// All that one instruction set offers.
struct Library {
  const Kernel* kernels;
  int count;
  void (*store_floats)(View, const float*, Index);
  void (*store_doubles)(View, const double*, Index);
};

// Older compilers come with assemblers that do not know AMX.
#if defined(FASTPROTO_X86) && defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define FASTPROTO_AMX
#endif

// Instructions beyond AVX-512 itself that the kernels should use; see dot_instructions.h and amx.h.
struct Extensions {
  bool byte_dots, bfloat16_dots, matrix_unit;
};
extern Extensions real_extensions, imitated_extensions;

// Asks the system once. Its consent makes the process's signal frames larger, so only a kernel that needs AMX asks.
bool may_use_amx();

namespace portable { extern const Library LIBRARY; }
namespace avx2 { extern const Library LIBRARY; }
namespace avx512 { extern const Library LIBRARY; }

}  // namespace fastproto
