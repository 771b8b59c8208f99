"""The device's side of `launch`: a program's share of the work, and bounds-checked tiles of its operands.

All offsets are 64-bit, and the grid has one axis, since the other two end at 65,535.
"""

import triton
import triton.language as tl


@triton.jit
def _revealed(value: tl.tensor) -> tl.tensor:
    return (value.to(tl.int64) - 3) >> 1


@triton.jit
def work(grid: tl.tuple) -> tl.tuple:
    """This program's tile, its range of batch elements, and its range of steps."""
    pieces, tiles, owned = _revealed(grid[0][0]), _revealed(grid[1][0]), _revealed(grid[1][1])
    repeats, steps, step_pieces = _revealed(grid[1][2]), _revealed(grid[1][3]), _revealed(grid[1][4])
    program = _revealed(grid[1][5]) + tl.program_id(0)
    owner = program // tiles
    piece = owner // owned
    r, s, repeat_pieces = piece // step_pieces, piece % step_pieces, pieces // step_pieces
    return (
        program % tiles,
        owner * repeats + repeats * r // repeat_pieces,
        owner * repeats + repeats * (r + 1) // repeat_pieces,
        steps * s // step_pieces,
        steps * (s + 1) // step_pieces,
    )


@triton.jit
def size(operand: tl.tuple, dim: tl.constexpr) -> tl.tensor:
    """The size of one of an operand's trailing dimensions."""
    return _revealed(operand[2][dim])


@triton.jit
def view(operand: tl.tuple, grid: tl.tuple, b: tl.tensor) -> tl.tuple:
    """An operand's batch element b."""
    pointer = operand[0]
    for i in tl.static_range(len(grid[0]) - 1, 0, -1):
        extent = _revealed(grid[0][i])
        pointer += b % extent * _revealed(operand[1][i])
        b = b // extent
    return pointer + b * _revealed(operand[1][0]), operand[2], operand[3], operand[4]


@triton.jit
def _locate(element: tl.tuple, index: tl.tuple) -> tl.tuple:
    # Adding this widens an index and makes a scalar a vector; the interpreter mistypes a comparison of scalars.
    zero = tl.zeros((1,), tl.int64)
    last = index[len(index) - 1] + zero
    offset, inside = last * element[3], last < _revealed(element[1][len(index) - 1])
    for i in tl.static_range(len(index) - 1):
        at = index[i] + zero
        offset = offset + at * _revealed(element[2][i])
        inside = inside & (at < _revealed(element[1][i]))
    return element[0] + offset, inside


@triton.jit
def load(element: tl.tuple, index: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    """The values at a tuple of index tensors, which broadcast; 0 outside the operand."""
    pointers, inside = _locate(element, index)
    return tl.load(pointers, inside, other=0).to(dtype)


@triton.jit
def load_kept(element: tl.tuple, index: tl.tuple, keep: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """As `load`, but 0, and unread, where `keep` is false."""
    pointers, inside = _locate(element, index)
    return tl.load(pointers, inside & keep, other=0).to(dtype)


@triton.jit
def store(element: tl.tuple, index: tl.tuple, values: tl.tensor) -> None:
    pointers, inside = _locate(element, index)
    tl.store(pointers, values, inside)


@triton.jit
def kept(mask: tl.tuple, grid: tl.tuple, b: tl.tensor, index: tl.tuple, count: tl.tensor) -> tl.tensor:
    """Where the last index is below `count` and the mask, which may be None, keeps it."""
    keep = index[len(index) - 1] < count
    if mask is not None:
        pointers, inside = _locate(view(mask, grid, b), index)
        keep = tl.load(pointers, inside, other=0) != 0
    return keep


@triton.jit
def span(tile: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The indices of tile number `tile`."""
    return tile * SIZE + tl.arange(0, SIZE)
