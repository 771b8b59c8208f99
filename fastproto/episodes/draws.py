"""The random draws that episodes are made of, each for many classes at once."""

import numpy as np


def distinct_numbers(rng: np.random.Generator, sizes: np.ndarray, count: int) -> np.ndarray:
    """`count` different numbers below each size, in random order: Floyd's algorithm, on all sizes at once."""
    drawn = np.empty((count, *sizes.shape), dtype=np.min_scalar_type(sizes.max()))
    bounds = sizes.flat[0] if sizes.min() == sizes.max() else sizes  # one bound gives the same draws, and sooner
    for i in range(count):
        top = bounds - count + i
        drawn[i] = rng.integers(top + 1, size=sizes.shape)
        np.copyto(drawn[i], top, casting="unsafe", where=(drawn[:i] == drawn[i]).any(0))
    numbers = np.moveaxis(drawn, 0, -1).astype(np.int64, order="C")
    return rng.permuted(numbers, axis=-1, out=numbers)


def subsets(rng: np.random.Generator, sizes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`counts[i]` different numbers below each `sizes[i]`, in ascending order, and one subset after the other."""
    starts = sizes.cumsum() - sizes
    # A number that comes twice is drawn again. That soon ends, since of most of a set, we draw what is left out.
    is_most = 2 * counts > sizes
    owners = np.repeat(np.arange(len(sizes)), np.where(is_most, sizes - counts, counts))
    drawn = np.empty(len(owners), np.int64)
    again = np.arange(len(owners))
    while len(again):
        drawn[again] = starts[owners[again]] + rng.integers(sizes[owners[again]])
        drawn.sort()
        again = np.flatnonzero(drawn[1:] == drawn[:-1])
    whole = sizes * is_most
    of_whole_sets = np.arange(whole.sum()) + np.repeat(starts - (whole.cumsum() - whole), whole)
    return np.setxor1d(drawn, of_whole_sets, assume_unique=True) - np.repeat(starts, counts)


def dirichlet_counts(
    rng: np.random.Generator, concentration: float, totals: np.ndarray, room: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Shares out each of `totals` (E) among its classes, which take at most `room` (E, N), or no part if that is 0.

    What a class has no room for goes to the others, in proportion to their shares. Also tells where that happened (E).
    """
    # These are the logarithms of gamma variates, which would themselves underflow at a small concentration.
    logits = np.log(rng.standard_gamma(concentration + 1, room.shape))
    logits -= rng.standard_exponential(room.shape) / max(concentration, 1e-300)
    is_full = room == 0
    while True:
        of_others = np.where(is_full, np.finfo(float).min, logits)
        shares = np.exp(of_others - of_others.max(1, keepdims=True))
        left = totals - (room * is_full).sum(1)
        wanted = np.where(is_full, room, shares * (left / shares.sum(1))[:, None])
        if not (wanted > room).any():
            break
        is_full |= wanted > room
    counts = wanted.astype(np.int64)
    by_remainder = np.where(counts < room, counts - wanted, 1).argsort(1, kind="stable").argsort(1)
    counts += by_remainder < (totals - counts.sum(1))[:, None]
    return counts, (is_full & (room > 0)).any(1)
