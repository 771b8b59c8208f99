"""Which of some further labelled rows a classifier holds already."""

import numpy as np
import torch
from torch import Tensor

from fastproto.classifier.contents import Contents
from fastproto.data.examples import Examples
from fastproto.models.encoders.cache import storing
from fastproto.models.model import Encoded
from fastproto.ops.nearest_prototypes import nearest_prototypes
from fastproto.scoring.copies import groups_of, near_copies
from fastproto.scoring.identity import UNKNOWN, first_rows, identities_of

_ROUNDING = 1e-3  # the share of its length by which a vector may move when it is encoded again
# A close paraphrase of an example is a fair query. Leaving those out would take away only the easiest rows.
_SHARE_OF_RADIUS_IN_CALIBRATION = 0.5
_SHARE_OF_RADIUS_IN_TESTS = 0.1
# If more of the rows than this lie within the radius, they are examples with small edits, such as an added greeting.
_MOST_NEAR_BY_CHANCE = 1 / 3
_RADIUS_FOR_EDITED_EXAMPLES = 1.5


def rows_to_calibrate_on(contents: Contents, examples: Examples, encoded: Encoded, truth: Tensor) -> Tensor:
    """Those that are no copy or near-copy, either of the classifier's examples or of an earlier row."""
    groups = _groups_of_copies(contents, examples, encoded, truth, _SHARE_OF_RADIUS_IN_CALIBRATION)
    rows = torch.from_numpy(first_rows(groups.numpy() + 1, truth.numpy()))
    return rows[groups[rows] >= len(contents.labels)]


def are_own_examples(contents: Contents, examples: Examples, encoded: Encoded, truth: Tensor) -> Tensor:
    """For each row of a test, whether it is a copy of an example. `truth` is −1 for a row of no class."""
    return _groups_of_copies(contents, examples, encoded, truth, _SHARE_OF_RADIUS_IN_TESTS) < len(contents.labels)


def _groups_of_copies(contents: Contents, examples: Examples, encoded: Encoded, truth: Tensor, share: float) -> Tensor:
    """`_groups` within this share of the radius, or within more if the rows were evidently made from examples."""
    digests = identities_of(examples).loose
    exact, narrow, usual = (_groups(contents, digests, encoded, truth, x * contents.copy_radius) for x in (0, share, 1))
    is_new = exact >= len(contents.labels)
    is_near = is_new & (usual < len(contents.labels))
    if is_near.sum() <= _MOST_NEAR_BY_CHANCE * is_new.sum():
        return narrow
    return _groups(contents, digests, encoded, truth, _RADIUS_FOR_EDITED_EXAMPLES * contents.copy_radius)


def match_unknown_examples(contents: Contents, examples: Examples, encoded: Encoded, truth: Tensor) -> Tensor:
    """For each row, whether its class has an example of unknown identity with the same text or the same vector."""
    known = contents.known_identities
    is_unknown = known.exact == UNKNOWN
    held = set(zip(known.loose[is_unknown].tolist(), contents.class_numbers.numpy()[is_unknown].tolist(), strict=True))
    has_same_text = [pair in held for pair in zip(identities_of(examples).loose.tolist(), truth.tolist(), strict=True)]
    no_digests = np.full(len(examples), UNKNOWN)
    return torch.tensor(has_same_text) | (_groups(contents, no_digests, encoded, truth, 0) < len(contents.labels))


def unknown_examples_among(contents: Contents, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """Pairs the examples of unknown identity with rows that have their vectors: those rows' places, and their own."""
    rows = np.flatnonzero(contents.known_identities.exact == UNKNOWN)
    if not len(rows):
        return rows, rows
    with storing(False):
        given = contents.vectors_of(contents.encoded_shots(examples))
    held = contents.vectors_of(contents.encoded)[rows]
    distances, places = (x[:, 0].numpy() for x in nearest_prototypes(held, given))
    is_same = distances <= (_ROUNDING * float(held.norm(dim=1).median())) ** 2
    return places[is_same], rows[is_same]


def _groups(contents: Contents, digests: np.ndarray, encoded: Encoded, truth: Tensor, radius: float) -> Tensor:
    """Each further row's group, when the examples are numbered first."""
    known = contents.known_identities
    vectors = contents.vectors_of(encoded)
    if (known.exact == UNKNOWN).any():
        radius = max(radius, _ROUNDING * float(vectors.norm(dim=1).median()))
    if len(contents.labels):
        vectors = torch.cat([contents.vectors_of(contents.encoded), vectors])
    pairs = near_copies(vectors, torch.cat([contents.class_numbers, truth]) + 1, radius)
    return groups_of(np.concatenate([known.loose, digests]), pairs)[len(contents.labels) :]
