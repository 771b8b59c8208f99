"""What a classifier knows: its examples, and what the names and descriptions of its classes add to them."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastproto.checkpoint import Checkpoint
from fastproto.data import Example, example_of
from fastproto.models.model import Encoded
from fastproto.models.through_forward import for_scoring
from fastproto.models.untrained import Untrained
from fastproto.ops.class_scores import class_scores
from fastproto.ops.segment_pool import segment_pool
from fastproto.scoring.copies import copy_radius, groups_of, near_copies
from fastproto.scoring.encoding import concatenated, encode_examples
from fastproto.scoring.held_out import Shots
from fastproto.scoring.identity import Identities

_BETWEEN_WORDS = re.compile(r"[\s_\-./:|]+|(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[^\W\d_]{2}")
_LEAD_OVER_CHANCE = 0.25  # that the names must have in finding their own classes
_MOST_NAMES_TRIED = 1024
# Within this share of the usual distance between any two rows, two of a class are near-copies even if it has no others.
_TEXT_COPIES_SHARE = 0.15  # a cosine of about 0.98 for MiniLM
_VECTOR_COPIES_SHARE = 0.003


@dataclass(frozen=True, eq=False)
class Contents:
    source: Checkpoint
    encoded: Encoded  # of the examples
    labels: np.ndarray
    texts: Sequence[str | None] | None  # as the examples were written; None if none has a text
    descriptions: Mapping[Any, str]  # by label
    identities: Identities | None = None  # None in a file of formats 1 to 4, whose decisions took no account of copies

    @functools.cached_property
    def classes(self) -> np.ndarray:
        """The sorted labels. A class may have a description and no example."""
        return np.unique(np.concatenate([self.labels, list(self.descriptions)]) if self.descriptions else self.labels)

    @functools.cached_property
    def class_numbers(self) -> Tensor:
        """Each example's place in `classes`."""
        return torch.from_numpy(self.classes.searchsorted(self.labels))

    @property
    def is_tuned(self) -> bool:
        """Whether the encoder has learnt the examples, so that leave-one-out would flatter it."""
        model = self.source.model
        return isinstance(model, Untrained) and model.source is None and bool(model.encoder.pretrained_parameters())

    @functools.cached_property
    def copy_radius(self) -> float:
        encoder = self.source.model.encoder
        is_frozen_text_model = encoder.reads_names and not encoder.pretrained_parameters()
        share = _TEXT_COPIES_SHARE if is_frozen_text_model else _VECTOR_COPIES_SHARE
        return copy_radius(self.vectors_of(self.encoded), self.class_numbers, share)

    @functools.cached_property
    def groups(self) -> Tensor:
        """For each example, the first of those that are held out together with it."""
        if self.identities is None or not len(self.labels):
            return torch.arange(len(self.labels))
        pairs = near_copies(self.vectors_of(self.encoded), self.class_numbers, self.copy_radius)
        return groups_of(self.identities.loose, pairs)

    @torch.no_grad()
    def vectors_of(self, encoded: Encoded) -> Tensor:
        """One for each row, on the CPU. Those of tokens are summed, since padding is zero."""
        vectors = for_scoring(self.source.model).vectors_in(encoded).float()
        return (vectors if vectors.dim() == 2 else vectors.flatten(1, -2).sum(1)).cpu()


def name_of(label: Any) -> str | None:
    """The label as words, such as "card arrival" for card_arrival or CardArrival. None if it has no word."""
    if not isinstance(label, str) or not _WORD.search(label):
        return None
    return _BETWEEN_WORDS.sub(" ", label).strip().lower()


def hints_of(contents: Contents, uses_names: bool) -> list[tuple[int, Example]]:
    """Each name and description, after the number of its class."""
    hints = []
    for number, label in enumerate(contents.classes.tolist() if uses_names or contents.descriptions else []):
        texts = [name_of(label) if uses_names else None, contents.descriptions.get(label)]
        hints += [(number, example_of(text)) for text in texts if text]
    return hints


def shots_of(contents: Contents, uses_names: bool, with_groups: bool = True) -> Shots:
    """The groups are needed only for holding examples out."""
    model = contents.source.model
    classes = contents.class_numbers
    hints = hints_of(contents, uses_names)
    encoded = contents.encoded
    if hints:
        numbers, examples = zip(*hints, strict=True)
        encoded = concatenated(encoded, encode_examples(model, examples))
        classes = torch.cat([classes, torch.tensor(numbers)])
    groups = torch.cat([contents.groups, torch.arange(len(contents.labels), len(classes))]) if with_groups else None
    return Shots(encoded, classes, [example.as_written() for _, example in hints], groups)


@torch.no_grad()
def names_help(contents: Contents) -> bool:
    """Whether far more of the names lie nearest to their own class's examples than chance would give. Codes do not."""
    model = contents.source.model
    if not isinstance(model, Untrained) or model.source is not None or not model.encoder.reads_names:
        return False
    labels, classes = np.unique(contents.labels, return_inverse=True)
    named = {number: name for number, label in enumerate(labels.tolist()) if (name := name_of(label))}
    if not named:
        return False
    named = dict(list(named.items())[:: math.ceil(len(named) / _MOST_NAMES_TRIED)])
    vectors = model.vectors_in(contents.encoded)
    means = segment_pool(vectors, torch.from_numpy(classes).to(vectors.device), len(labels))
    names = model.vectors_in(encode_examples(model, list(map(example_of, named.values()))))
    nearest = torch.cat([class_scores(x, means.unsqueeze(1), metric="cosine").argmax(1) for x in names.split(256)])
    share = (nearest.cpu() == torch.tensor(list(named))).double().mean()
    return bool(share > 1 / len(labels) + _LEAD_OVER_CHANCE)
