"""What a classifier knows: its examples, its pool, and what the names and descriptions of its classes add."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastproto.checkpoint import Checkpoint
from fastproto.classifier.calibration import Calibration
from fastproto.classifier.labels import label_array
from fastproto.classifier.pool import Pool
from fastproto.classifier.windows import encode_shots
from fastproto.data import Embedded, Example, example_of
from fastproto.data.examples import Examples
from fastproto.data.formats.options import NO_COLUMNS, ColumnNames
from fastproto.models import VectorEncoder
from fastproto.models.model import Encoded
from fastproto.models.through_forward import for_scoring
from fastproto.models.untrained import Untrained
from fastproto.ops.class_scores import class_scores
from fastproto.ops.segment_pool import segment_pool
from fastproto.scoring.copies import copy_radius, groups_of, near_copies
from fastproto.scoring.encoding import concatenated, encode_examples
from fastproto.scoring.held_out import Shots
from fastproto.scoring.identity import UNKNOWN, Identities, identities_of

_BETWEEN_WORDS = re.compile(r"[\s_\-./:|]+|(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[^\W\d_]{2}")
_LEAD_OVER_CHANCE = 0.25  # that the names must have in finding their own classes
_MOST_NAMES_TRIED = 1024


class Tuning(NamedTuple):
    """What fine-tuning left, which no later change alters."""

    digests: np.ndarray  # the loose ones of all the rows that it was given
    calibration: Calibration  # no row that was added later has had a part in it


@dataclass(frozen=True, eq=False)
class Contents:
    source: Checkpoint
    encoded: Encoded  # of the examples
    labels: np.ndarray
    texts: Sequence[str | None] | None  # as the examples were written; None if no text is kept
    descriptions: Mapping[Any, str]  # by label
    identities: Identities | None = None  # None in a file of formats 1 to 4, whose decisions took no account of copies
    rows: np.ndarray | None = None  # each example's number among all the rows given; None counts the examples
    rows_given: int = 0  # with copies, and with the rows of removed classes
    columns: ColumnNames = NO_COLUMNS  # of the table that it was fitted on
    feature_names: np.ndarray | None = None  # the columns of X, if that was a DataFrame
    reads_whole: bool = True  # false if it comes from a file of formats 1 to 4, which cut long texts
    pool: Pool | None = None
    tuning: Tuning | None = None

    @functools.cached_property
    def classes(self) -> np.ndarray:
        """The sorted labels. A class may have a description and no example."""
        if not self.descriptions:
            return np.unique(self.labels)
        return np.unique(np.concatenate([self.labels, label_array(list(self.descriptions))]))

    @functools.cached_property
    def known_identities(self) -> Identities:
        """For a file that has none, as much as its vectors or its texts tell."""
        if self.identities is not None:
            return self.identities
        model = self.source.model
        unknown = np.full(len(self.labels), UNKNOWN, dtype=np.int64)
        if isinstance(model, Untrained) and model.source is None and isinstance(model.encoder, VectorEncoder):
            return identities_of(list(map(Embedded, self.vectors_of(self.encoded).numpy())))
        if model.encoder.reads_vectors or not self.texts:
            return Identities(unknown, unknown)
        loose = [identities_of([example_of(text)]).loose[0] if text else UNKNOWN for text in self.texts]
        return Identities(unknown, np.array(loose, dtype=np.int64))

    @property
    def holds_tokens(self) -> bool:
        """A model with a `forward` of its own is given the examples' tokens, from which their texts can be read."""
        model = self.source.model
        return not model.encoder.reads_vectors and for_scoring(model) is not model

    @functools.cached_property
    def known_rows(self) -> np.ndarray:
        return np.arange(1, len(self.labels) + 1) if self.rows is None else self.rows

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
        return copy_radius(self.vectors_of(self.encoded), self.class_numbers, are_texts=is_frozen_text_model)

    @functools.cached_property
    def groups(self) -> Tensor:
        """For each example, the first of those that are held out together with it."""
        if self.identities is None or not len(self.labels):
            return torch.arange(len(self.labels))
        pairs = near_copies(self.vectors_of(self.encoded), self.class_numbers, self.copy_radius)
        return groups_of(self.identities.loose, pairs)

    def pool_apart_from_examples(self) -> Pool | None:
        """A copy of an example would count it twice, and would stand in for it when it is held out."""
        if self.pool is None or not len(self.labels):
            return self.pool
        return self.pool.without(self.known_identities.loose, self.vectors_of(self.encoded), self.copy_radius)

    def encoded_shots(self, examples: Examples, progress: bool = False, rows: Sequence[int] | None = None) -> Encoded:
        """Further shots, read as the examples were. `rows` are the numbers that an error names them by."""
        model = self.source.model
        return (
            encode_shots(model, examples, progress, rows)
            if self.reads_whole
            else encode_examples(model, examples, progress)
        )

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
    classes = contents.class_numbers
    hints = hints_of(contents, uses_names)
    encoded = contents.encoded
    if hints:
        numbers, examples = zip(*hints, strict=True)
        encoded = concatenated(encoded, contents.encoded_shots(examples))
        classes = torch.cat([classes, torch.tensor(numbers)])
    shots = Shots(encoded, classes, [example.as_written() for _, example in hints])
    if not with_groups or contents.identities is None:
        return shots
    of_hints = torch.arange(len(contents.labels), len(classes))
    shots = shots._replace(groups=torch.cat([contents.groups, of_hints]))
    if not isinstance(contents.source.model, Untrained):
        return shots
    # The folds may choose the head, which should not depend on the order of the rows.
    return shots._replace(keys=torch.cat([torch.tensor(contents.identities.loose), of_hints]))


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
