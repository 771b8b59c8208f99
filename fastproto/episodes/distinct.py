"""Leaves copies out of the rows that are scored in episodes, so that no query is among its own shots.

Texts are copies if they differ only in case, spacing or punctuation. Vectors are copies if they differ only by
rounding, or if at most 8 of them almost coincide. The model plays no part in this, so that all models get the same
episodes.
"""

import logging
import statistics

import numpy as np
import torch
from torch import Tensor

from fastproto.data.arrays import joined, stacked
from fastproto.data.examples import IMAGES, VECTORS, Examples, kind_of, numbered_labels, selected
from fastproto.data.lazy_rows import ArrayRows
from fastproto.scoring.copies import Rows, copy_radius, groups_of, near_copies, radius_bound
from fastproto.scoring.copy_screen import checksums_and_columns, classes_with_close_rows, widest_columns
from fastproto.scoring.identity import UNKNOWN, first_rows, identities_of, vector_digests

# A row that is taken for a copy by chance would change a seed's episodes. So this is stricter than a classifier is.
_CHANCE_OF_A_MISTAKE = 0.001  # in a whole file
_LARGEST_SHARE = 0.4  # of a classifier's radius
_SAMPLE = 32  # of the classes, and of the rows of each
_PAIRS_AT_ONCE = 1024
_MOST_EDITED_COPIES = 8  # of one row; more rows that lie as close together are a tight cluster
_EDIT = 0.1  # this and the next are relative differences of a feature
_ROUNDING = 2**-9  # a cast to bfloat16 leaves most features closer than this


def distinct_places(examples: Examples, seen: Examples = ()) -> np.ndarray:
    """The rows that copy neither an earlier row of their class nor one of `seen`."""
    if not len(examples):
        return np.arange(0)
    rows = joined(seen, examples)
    classes = torch.from_numpy(numbered_labels(rows).numbers)
    if kind_of(rows) == VECTORS:
        digests, pairs = _copies_among_vectors(stacked(rows).features, classes)
    elif kind_of(rows) == IMAGES:
        thumbnails = torch.frombuffer(bytearray().join(image.thumbnail for image in rows), dtype=torch.uint8)
        alike, pairs = _copies_among_vectors(ArrayRows([thumbnails.view(len(rows), -1)]), classes)
        pairs = torch.cat([pairs, _equal_within_classes(alike, classes)], 1)
        digests = identities_of(rows).exact
    else:
        digests, pairs = identities_of(rows).loose, classes.new_empty(2, 0)
    if not pairs.numel() and (digests == UNKNOWN).all():
        return np.arange(len(examples))
    groups = groups_of(digests, pairs).numpy()
    first = first_rows(groups + 1, classes.numpy())
    return first[groups[first] >= len(seen)] - len(seen)


def distinct(examples: Examples) -> Examples:
    """The examples of `distinct_places`. A note says how many were left out."""
    rows = distinct_places(examples)
    note_left_out(len(examples) - len(rows), "rows")
    return selected(examples, rows)


def note_left_out(count: int, name: str) -> None:
    if count:
        logging.getLogger("fastproto").warning(f"left out {count:,} {name} that are copies of other rows")


def _copies_among_vectors(features: ArrayRows, classes: Tensor) -> tuple[np.ndarray, Tensor]:
    """Digests, which are UNKNOWN for rows that surely equal no other, and the pairs (2, P) that almost coincide."""
    vectors = features.flattened().tensor_if_cheap()
    bound, differences = radius_bound(vectors, classes)
    checksums, sketch = checksums_and_columns(vectors, widest_columns(differences))
    digests = np.full(len(classes), UNKNOWN, dtype=np.int64)
    unrepeated = torch.arange(len(classes))
    ascending = np.sort(checksums)
    shared = ascending[1:][ascending[1:] == ascending[:-1]]
    if len(shared):
        maybe_equal = np.flatnonzero(np.isin(checksums, shared))
        digests[maybe_equal] = vector_digests(features.select(torch.from_numpy(maybe_equal)).flattened())
        unrepeated = torch.from_numpy(first_rows(digests, classes.numpy()))
    suspects = classes_with_close_rows(vectors, sketch, unrepeated, classes, _LARGEST_SHARE * bound)
    if not suspects.any():
        return digests, classes.new_empty(2, 0)
    return digests, _outside_clusters(vectors, _near_copies(vectors, classes, suspects), digests, unrepeated)


def _equal_within_classes(digests: np.ndarray, classes: Tensor) -> Tensor:
    """Pairs (2, P) of one digest. Images of two classes may differ by less than a thumbnail shows."""
    order = np.lexsort((classes.numpy(), digests))
    pairs = np.stack([order[:-1], order[1:]])
    (one, other), (one_class, other_class) = digests[pairs], classes.numpy()[pairs]
    return torch.from_numpy(pairs[:, (one == other) & (one != UNKNOWN) & (one_class == other_class)])


def _near_copies(vectors: Rows, classes: Tensor, suspects: Tensor) -> Tensor:
    sizes = classes.bincount()
    # In d dimensions, about the share rᵈ of all pairs lie within the share r of the usual distance.
    largest = [number for number in sizes.argsort(descending=True, stable=True)[:_SAMPLE] if sizes[number] > 1]
    dimensions = statistics.median(_dimensions(vectors, (classes == number).nonzero()[:, 0]) for number in largest)
    share = min(_LARGEST_SHARE, (_CHANCE_OF_A_MISTAKE / int(sizes.square().sum())) ** (1 / dimensions))
    radius = share * copy_radius(vectors, classes)
    pairs = near_copies(vectors, classes, radius, suspects)
    # That search works on products, whose rounding hides the smallest distances.
    parts = pairs.split(_PAIRS_AT_ONCE, 1)
    return torch.cat([part[:, (vectors[part[0]] - vectors[part[1]]).norm(dim=1) <= radius] for part in parts], 1)


def _outside_clusters(vectors: Rows, pairs: Tensor, digests: np.ndarray, unrepeated: Tensor) -> Tensor:
    """Those of the close pairs that differ by rounding alone, or by little and in a small group.

    Distinct rows may lie close together too: a class's easy examples do, and so do confident probabilities.
    """
    groups = groups_of(digests, pairs)
    is_small = groups[unrepeated].bincount(minlength=len(groups))[groups[pairs[0]]] <= _MOST_EDITED_COPIES
    parts = pairs.split(_PAIRS_AT_ONCE, 1)
    differences = torch.cat([_relative_differences(vectors[part[0]], vectors[part[1]]) for part in parts])
    return pairs[:, differences <= torch.where(is_small, _EDIT, _ROUNDING)]


def _relative_differences(one: Tensor, other: Tensor) -> Tensor:
    """The median over the features that are not 0 in both rows."""
    shares = (one - other).abs() / (one.abs() + other.abs())
    return shares.nanquantile(0.5, 1).nan_to_num() if len(shares) else shares.new_empty(0)


def _dimensions(vectors: Rows, rows: Tensor) -> float:
    """In how many directions one class's rows spread: the participation ratio of their covariance."""
    sample = vectors[rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:_SAMPLE]]].double()
    centred = sample - sample.mean(0)
    products = centred @ centred.T
    return float((products.trace() ** 2 / products.square().sum()).nan_to_num(1))
