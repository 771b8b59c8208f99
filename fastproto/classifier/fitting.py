"""Makes a classifier's contents from its arguments and examples."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fastproto.arguments import argument
from fastproto.checkpoint import Checkpoint
from fastproto.classifier.calibration import Calibration, calibration_of, sample_for_scale
from fastproto.classifier.contents import Contents, Tuning, hints_of, names_help, shots_of
from fastproto.classifier.decisions import MOST_SHOTS_FOR_RIDGE, Decisions
from fastproto.classifier.finetuning import finetune, spare_examples
from fastproto.classifier.guessing import Guesser
from fastproto.classifier.inputs import ReadExamples
from fastproto.classifier.labels import check_same_kind, label_array, labels_of, refuse_case_twins
from fastproto.classifier.pool import Pool
from fastproto.classifier.rejection import Aims, check_enough_for
from fastproto.classifier.windows import encode_shots
from fastproto.data import example_of
from fastproto.data.examples import Examples
from fastproto.models.batches import select_rows
from fastproto.models.transduction import refuse_transductive
from fastproto.models.untrained import Untrained, has_undecided_head
from fastproto.scoring.encoding import encode_examples
from fastproto.scoring.held_out import score_folds
from fastproto.scoring.identity import Identities, first_rows, identities_of

_HELD_OUT_FOR_A_TARGET = 400  # one example of each class is seldom enough to show an accuracy


def checked_descriptions(descriptions: Mapping[Any, str] | None, labels: np.ndarray) -> dict[Any, str]:
    """With their labels spelled as those of the examples are."""
    if not isinstance(descriptions, Mapping | None):
        raise TypeError("descriptions must map labels to texts; fastproto.data.read_descriptions reads a file")
    if not descriptions:
        return {}
    for label, text in descriptions.items():
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f"descriptions[{label!r}] must be a text with something in it, got {text!r}")
    described = labels_of(list(descriptions), len(descriptions), np.unique(labels))
    check_same_kind("descriptions", described, labels)
    refuse_case_twins(described.tolist(), labels.tolist())
    return dict(zip(described.tolist(), descriptions.values(), strict=True))


def check_can_describe(source: Checkpoint, descriptions: Mapping[Any, str]) -> None:
    if descriptions and source.model.encoder.reads_vectors:
        raise ValueError(f"{argument('descriptions')} are texts, and this classifier takes ready-made vectors")


def texts_of(examples: Examples) -> list[str | None] | None:
    texts = [example.as_written() or None for example in examples]
    return texts if any(texts) else None


def distinct_rows(identities: Identities, labels: np.ndarray) -> np.ndarray:
    """A copy with another label stays, as a shot of that class."""
    if len(np.unique(identities.exact)) == len(labels):
        return np.arange(len(labels))
    return first_rows(identities.exact, np.unique(labels, return_inverse=True)[1])


def contents_of(
    source: Checkpoint,
    given: ReadExamples,
    labels: np.ndarray,
    descriptions: dict[Any, str],
    keep_texts: bool,
    progress: bool,
) -> tuple[Contents, Examples]:
    """The contents, and the examples that they hold: the first of each set of copies."""
    refuse_transductive(source.model)
    check_can_describe(source, descriptions)
    identities = identities_of(given)
    kept = distinct_rows(identities, labels)
    examples: Examples = given
    rows = given.rows
    if len(kept) < len(given):
        logging.getLogger("fastproto").info(f"{len(given) - len(kept)} rows repeat an earlier one, and count once")
        examples = [given[row] for row in kept.tolist()]
        labels, identities, rows = labels[kept], identities.select(kept), rows[kept]
    if examples:
        encoded = encode_shots(source.model, examples, progress, rows.tolist())
    else:  # no rows, of the shapes and dtypes that rows will have
        encoded = select_rows(encode_examples(source.model, [example_of("a text")]), slice(0))
        labels = label_array(list(descriptions))[:0]
    texts = texts_of(examples) if keep_texts else None
    contents = Contents(source, encoded, labels, texts, descriptions, identities, rows, given.rows_read, given.columns)
    return contents, examples


def with_pool(contents: Contents, unlabelled: Examples, progress: bool) -> Contents:
    """With those of the rows that its pool does not have yet. If there is none, these very contents."""
    if not unlabelled:
        return contents
    model = contents.source.model
    if not isinstance(model, Untrained) or not (model.head_undecided or model.name == "ridge"):
        raise ValueError(
            f"{argument('unlabelled')} works with the head ridge, and this classifier has {model.name}; "
            f"fit it with {argument('model', 'ridge')}"
        )
    if len(contents.labels) > MOST_SHOTS_FOR_RIDGE:
        raise ValueError(f"{argument('unlabelled')} is for classifiers of at most {MOST_SHOTS_FOR_RIDGE:,} examples")
    digests, rows = np.unique(identities_of(unlabelled).loose, return_index=True)
    if contents.pool is not None:
        is_new = ~np.isin(digests, contents.pool.digests)
        digests, rows = digests[is_new], rows[is_new]
    if not len(rows):
        return contents
    encoded = contents.encoded_shots([unlabelled[row] for row in rows.tolist()], progress, (rows + 1).tolist())
    pool = Pool(contents.vectors_of(encoded), digests)
    pool = pool if contents.pool is None else contents.pool.joined(pool)
    return dataclasses.replace(contents, pool=pool, identities=contents.known_identities)


@torch.no_grad()
def tuned(
    contents: Contents, examples: Examples, unlabelled: Examples, aims: Aims, progress: bool
) -> tuple[Contents, Decisions]:
    """Tunes the encoder of `contents` in place, and encodes the examples and the pool again."""
    model = contents.source.model
    uses_names = names_help(contents)
    shots = shots_of(contents, uses_names)
    rows = [*examples, *(example for _, example in hints_of(contents, uses_names))]
    fold = spare_examples(shots, max(aims.least_held_out, _HELD_OUT_FOR_A_TARGET if aims.target_accuracy else 0))
    check_enough_for(aims, 0 if fold is None else len(fold.held_out))
    # Leave-one-out cannot choose, since every head is nearly perfect on the examples that the encoder has learnt.
    head = "ridge" if len(rows) <= MOST_SHOTS_FOR_RIDGE else "proto"
    pool = contents.pool_apart_from_examples() if head == "ridge" else None
    guesser = pool and Guesser(pool, unlabelled, shots)

    half_way = finetune(model, rows, shots, fold, guesser, progress)
    encoded = encode_shots(model, examples) if examples else contents.encoded
    contents = with_pool(dataclasses.replace(contents, encoded=encoded, pool=None), unlabelled, progress)

    with_head = model.with_head(head) if has_undecided_head(model) else model
    shots = shots._replace(encoded=half_way)
    splits = [fold] if fold else []
    held_out = guesser.regression.held_out(splits) if guesser else score_folds(with_head, shots, splits)
    if held_out is None:
        calibration = Calibration.of_sample(sample_for_scale(with_head, shots))
    else:
        calibration = calibration_of(held_out, contents.classes.tolist())
    digests = np.union1d(contents.known_identities.loose, contents.pool.digests if contents.pool else np.empty(0, int))
    contents = dataclasses.replace(contents, tuning=Tuning(digests, calibration.without_figures()))
    uses_pool = guesser is not None and contents.pool_apart_from_examples() is not None
    return contents, Decisions(with_head.name, uses_names, calibration, "tuning", uses_pool)
