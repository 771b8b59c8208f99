"""What a classifier knows: its examples, and what the names and descriptions of its classes add to them."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastproto.checkpoint import Checkpoint
from fastproto.data import Example, example_of
from fastproto.models.model import Encoded
from fastproto.models.untrained import Untrained
from fastproto.ops.class_scores import class_scores
from fastproto.ops.segment_pool import segment_pool
from fastproto.scoring.encoding import concatenated, encode_examples
from fastproto.scoring.held_out import Shots

_BETWEEN_WORDS = re.compile(r"[\s_\-./:|]+|(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[^\W\d_]{2}")
_LEAD_OVER_CHANCE = 0.25  # that the names must have in finding their own classes
_MOST_NAMES_TRIED = 1024


@dataclass(frozen=True, eq=False)
class Contents:
    source: Checkpoint
    encoded: Encoded  # of the examples
    labels: np.ndarray
    texts: Sequence[str | None] | None  # as the examples were written; None if none has a text
    descriptions: Mapping[Any, str]  # by label

    @functools.cached_property
    def classes(self) -> np.ndarray:
        """The sorted labels. A class may have a description and no example."""
        return np.unique(np.concatenate([self.labels, list(self.descriptions)]) if self.descriptions else self.labels)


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


def shots_of(contents: Contents, uses_names: bool) -> Shots:
    model = contents.source.model
    classes = torch.from_numpy(contents.classes.searchsorted(contents.labels))
    hints = hints_of(contents, uses_names)
    encoded = contents.encoded
    if hints:
        numbers, examples = zip(*hints, strict=True)
        encoded = concatenated(encoded, encode_examples(model, examples))
        classes = torch.cat([classes, torch.tensor(numbers)])
    return Shots(encoded, classes, [example.as_written() for _, example in hints])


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
