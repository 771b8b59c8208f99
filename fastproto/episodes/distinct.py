"""Leaves copies out of the rows that are scored in episodes, so that no query is among its own shots.

The model plays no part in this, so that all models get the same episodes.
"""

import logging
import statistics
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastproto.data.examples import Examples, are_vectors
from fastproto.scoring.copies import copy_radius, groups_of, near_copies
from fastproto.scoring.identity import first_rows, identities_of

# A row that is taken for a copy by chance would change a seed's episodes. So this is stricter than a classifier is.
_CHANCE_OF_A_MISTAKE = 0.001  # in a whole file
_LARGEST_SHARE = 0.4  # of a classifier's radius
_SAMPLE = 32  # of the classes, and of the rows of each


def distinct_rows(examples: Examples, seen: Examples = ()) -> list[int]:
    """The rows that copy neither an earlier row of their class nor one of `seen`."""
    if not len(examples):
        return []
    rows = [*seen, *examples]
    number_of: dict[Any, int] = {}
    classes = torch.tensor([number_of.setdefault(row.label, len(number_of)) for row in rows])
    groups = groups_of(identities_of(rows).loose, _near_copies(rows, classes)).numpy()
    first = first_rows(groups + 1, classes.numpy())
    return (first[groups[first] >= len(seen)] - len(seen)).tolist()


def distinct(examples: Examples) -> Examples:
    """The examples of `distinct_rows`. A note says how many were left out."""
    rows = distinct_rows(examples)
    note_left_out(len(examples) - len(rows), "rows")
    return examples if len(rows) == len(examples) else [examples[row] for row in rows]


def note_left_out(count: int, name: str) -> None:
    if count:
        logging.getLogger("fastproto").info(f"left out {count:,} {name} that are copies of other rows")


def _near_copies(rows: Examples, classes: Tensor) -> Tensor:
    """Pairs (2, P) of ready-made vectors that almost coincide."""
    sizes = classes.bincount()
    if not are_vectors(rows) or sizes.max() < 2:
        return torch.empty(2, 0, dtype=torch.int64)
    vectors = torch.from_numpy(np.array([row.vector for row in rows], dtype=np.float32))
    # In d dimensions, about the share rᵈ of all pairs lie within the share r of the usual distance.
    largest = [number for number in sizes.argsort(descending=True, stable=True)[:_SAMPLE] if sizes[number] > 1]
    dimensions = statistics.median(_dimensions(vectors[classes == number]) for number in largest)
    share = min(_LARGEST_SHARE, (_CHANCE_OF_A_MISTAKE / int(sizes.square().sum())) ** (1 / dimensions))
    radius = share * copy_radius(vectors, classes)
    pairs = near_copies(vectors, classes, radius)
    # That search works on products, whose rounding hides the smallest distances.
    return pairs[:, (vectors[pairs[0]] - vectors[pairs[1]]).norm(dim=1) <= radius]


def _dimensions(vectors: Tensor) -> float:
    """In how many directions one class's rows spread: the participation ratio of their covariance."""
    sample = vectors[torch.randperm(len(vectors), generator=torch.Generator().manual_seed(0))[:_SAMPLE]].double()
    centred = sample - sample.mean(0)
    products = centred @ centred.T
    return float((products.trace() ** 2 / products.square().sum()).nan_to_num(1))
