"""How a program finds its data.

A pointer is moved to its element and its tile with 64-bit arithmetic, and offsets within the tile have 32 bits. The
grid has one axis, since the other two end at 65,535.
"""

import triton
import triton.language as tl

from fastproto.kernels.common.arithmetic import widen


@triton.jit
def divide(number: tl.tensor, by: tl.tensor) -> tl.tuple:
    """The quotient and the remainder. Both operands have 32 bits, so the GPU needs no call of a division routine."""
    quotient = number // by
    return quotient, number - quotient * by


@triton.jit
def flag(condition: tl.tensor) -> tl.tensor:
    """A scalar condition that may serve in a tile's mask. Triton's interpreter broadcasts a bare one as integers."""
    return tl.where(condition, True, False)


@triton.jit
def element_of(batch: tl.tuple, INPUT: tl.constexpr) -> tl.tensor:
    """Which of an input's own elements is read by an element of the batch, as int64.

    `batch` is that element's number, followed by `Batch.layout`. INPUT is the input's place among the op's arguments.
    Each op names those places in a constexpr function, since Triton would check a global constant at every launch.
    """
    number, middle, inner, varies = batch
    rest, along_inner = divide(number, inner)
    along_outer, along_middle = divide(rest, middle)
    bits = varies >> 3 * INPUT
    index = tl.where(bits & 4 != 0, along_outer, 0)
    index = tl.where(bits & 2 != 0, index * middle + along_middle, index)
    index = tl.where(bits & 1 != 0, index * inner + along_inner, index)
    return tl.cast(index, tl.int64)


@triton.jit
def row_pointers(
    Matrix: tl.tensor, first: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """A column of pointers to BLOCK rows from `first` on. Past the end they repeat the last, and need no mask."""
    offsets = tl.minimum(tl.arange(0, BLOCK), rows - 1 - first)
    return Matrix + tl.cast(first, tl.int64) * WIDTH + offsets[:, None] * WIDTH


@triton.jit
def load_columns(
    Rows: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, keep: tl.tensor = None
) -> tl.tensor:
    """BLOCK columns from `first` on, of a row or a column of rows. Zero past WIDTH, and where `keep` is false."""
    columns = first + tl.arange(0, BLOCK)[None, :]
    keep = None if keep is None else flag(keep)
    if tl.constexpr(WIDTH) % BLOCK != 0:
        keep = columns < WIDTH if keep is None else keep & (columns < WIDTH)
    return tl.load(Rows + columns) if keep is None else tl.load(Rows + columns, keep, other=0.0)


@triton.jit
def load_wide(
    Rows: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ACC: tl.constexpr,
    keep: tl.tensor = None,
) -> tl.tensor:  # fmt: skip
    """`load_columns`, in the dtype of the sums."""
    return widen(load_columns(Rows, first, WIDTH, BLOCK, keep), ACC)


@triton.jit
def store_columns(
    Rows: tl.tensor, first: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr, keep: tl.tensor = None
) -> None:
    """The counterpart of `load_columns`."""
    columns = first + tl.arange(0, values.shape[1])[None, :]
    keep = None if keep is None else flag(keep)
    if tl.constexpr(WIDTH) % values.shape[1] != 0:
        keep = columns < WIDTH if keep is None else keep & (columns < WIDTH)
    tl.store(Rows + columns, values, keep)


@triton.jit
def rows_inside(first: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """A column that says which of BLOCK rows from `first` on exist."""
    return tl.arange(0, BLOCK)[:, None] < rows - first


@triton.jit
def kept(Mask: tl.tensor, index: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Where an index is `inside` and the mask, which may be None, keeps it."""
    keep = inside
    if Mask is not None:
        keep = tl.load(Mask + index, inside, other=0) != 0
    return flag(keep)


@triton.jit
def place_of_gradient(
    rows: tl.tensor, pieces: tl.tensor, D: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_D: tl.constexpr,
    program: tl.tensor = None,
) -> tl.tuple:  # fmt: skip
    """For a program that owns one tile of a gradient: its element, its piece of the sum, its first row and feature."""
    rest, feature_tile = divide(tl.program_id(0) if program is None else program, tl.cdiv(D, BLOCK_D))
    rest, row_tile = divide(rest, tl.cdiv(rows, BLOCK_ROWS))
    number, piece = divide(rest, pieces)
    return number, piece, row_tile * BLOCK_ROWS, feature_tile * BLOCK_D


@triton.jit
def store_gradient(
    Gradient: tl.tensor, number: tl.tensor, piece: tl.tensor, pieces: tl.tensor, first: tl.tensor, rows: tl.tensor,
    d: tl.tensor, values: tl.tensor, D: tl.constexpr,
) -> None:  # fmt: skip
    """Stores such a tile in a tensor (batch, pieces, rows, D) from `new_gradient`."""
    Gradient += ((number.to(tl.int64) * pieces + piece) * rows + first) * D
    offsets = tl.arange(0, values.shape[0])[:, None] * D
    store_columns(Gradient + offsets, d, values, D, rows_inside(first, rows, values.shape[0]))
