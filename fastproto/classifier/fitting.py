"""Makes a classifier's contents from its arguments and examples, and changes them."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fastproto.arguments import argument
from fastproto.checkpoint import Checkpoint
from fastproto.classifier.calibration import (
    Calibration,
    calibration_of,
    check_enough_held_out,
    held_out_needed,
    sample_for_scale,
)
from fastproto.classifier.contents import Contents, hints_of, names_help, shots_of
from fastproto.classifier.decisions import MOST_SHOTS_FOR_RIDGE, Decisions
from fastproto.classifier.finetuning import finetune, spare_examples
from fastproto.classifier.inputs import ReadExamples
from fastproto.classifier.labels import check_same_kind, class_numbers, label_array, labels_of, refuse_case_twins
from fastproto.classifier.overlap import match_unknown_examples
from fastproto.classifier.windows import encode_shots
from fastproto.data import example_of
from fastproto.data.examples import Examples
from fastproto.models.batches import select_rows
from fastproto.models.untrained import has_undecided_head
from fastproto.scoring.encoding import concatenated, encode_examples, rows_of
from fastproto.scoring.folds import folds
from fastproto.scoring.held_out import score_folds
from fastproto.scoring.identity import UNKNOWN, Identities, first_rows, identities_of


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


def _distinct_rows(identities: Identities, labels: np.ndarray) -> np.ndarray:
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
    check_can_describe(source, descriptions)
    identities = identities_of(given)
    kept = _distinct_rows(identities, labels)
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


@torch.no_grad()
def tuned(
    contents: Contents, examples: Examples, false_rejects: float | None, progress: bool
) -> tuple[Contents, Decisions]:
    """Tunes the encoder of `contents` in place, and encodes the examples again."""
    model = contents.source.model
    uses_names = names_help(contents)
    shots = shots_of(contents, uses_names)
    rows = [*examples, *(example for _, example in hints_of(contents, uses_names))]
    fold = spare_examples(shots, held_out_needed(false_rejects))
    check_enough_held_out(false_rejects, 0 if fold is None else len(fold.held_out))
    half_way = finetune(model, rows, shots, fold, progress)
    contents = dataclasses.replace(contents, encoded=encode_shots(model, examples) if examples else contents.encoded)

    # Leave-one-out cannot choose, since every head is nearly perfect on the examples that the encoder has learnt.
    head = "ridge" if len(rows) <= MOST_SHOTS_FOR_RIDGE else "proto"
    with_head = model.with_head(head) if has_undecided_head(model) else model
    shots = shots._replace(encoded=half_way)
    held_out = score_folds(with_head, shots, [fold] if fold else [])
    if held_out is None:
        calibration = Calibration.of_sample(sample_for_scale(with_head, shots))
    else:
        calibration = calibration_of(held_out, contents.classes.tolist())
    return contents, Decisions(with_head.name, uses_names, calibration, origin="tuning")


def check_rate(false_rejects: float | None) -> None:
    if false_rejects is not None and not 0 <= false_rejects < 1:
        raise ValueError(f"{argument('false_rejects')} must be a share, from 0 to below 1; got {false_rejects}")


def grown(contents: Contents, examples: ReadExamples, labels: np.ndarray, keep_texts: bool, progress: bool) -> Contents:
    """With those of the examples that their classes do not have yet. If there is none, these very contents."""
    check_same_kind("y", labels, contents.classes)
    if not examples:
        return contents
    count = len(contents.labels)
    identities = contents.known_identities.followed_by(identities_of(examples))
    all_labels = np.concatenate([contents.labels, labels])
    new = _distinct_rows(identities, all_labels)
    new = new[new >= count] - count
    if len(new):
        candidates = [examples[row] for row in new.tolist()]
        encoded = contents.encoded_shots(candidates, progress, examples.rows[new].tolist())
        if (identities.exact == UNKNOWN).any():
            number_of = {label: number for number, label in enumerate(contents.classes.tolist())}
            truth = torch.tensor([number_of.get(label, -1) for label in labels[new].tolist()])
            is_new = ~match_unknown_examples(contents, candidates, encoded, truth)
            new, encoded = new[is_new.numpy()], rows_of(encoded, is_new.nonzero().flatten())
    if len(new) < len(examples):
        logging.getLogger("fastproto").info(f"{len(examples) - len(new)} of these examples are there already")
    if not len(new):
        return contents
    texts = texts_of([examples[row] for row in new.tolist()]) if keep_texts else None
    if texts or contents.texts:
        texts = [*(contents.texts or [None] * count), *(texts or [None] * len(new))]
    kept = np.concatenate([np.arange(count), count + new])
    return dataclasses.replace(
        contents,
        encoded=concatenated(contents.encoded, encoded),
        labels=all_labels[kept],
        texts=texts,
        identities=identities.select(kept),
        rows=np.concatenate([contents.known_rows, contents.rows_given + examples.rows[new]]),
        rows_given=contents.rows_given + examples.rows_read,
        columns=contents.columns if any(contents.columns) else examples.columns,
    )


def described(contents: Contents, descriptions: Mapping[Any, str] | None) -> Contents:
    """A new description takes the place of its class's earlier one. If none is new, these very contents."""
    check_can_describe(contents.source, descriptions or {})
    merged = {**contents.descriptions, **checked_descriptions(descriptions, contents.classes)}
    if merged == contents.descriptions:
        return contents
    return dataclasses.replace(contents, descriptions=merged, identities=contents.known_identities)


def without(contents: Contents, labels: Sequence[Any]) -> Contents:
    classes = contents.classes.tolist()
    removed = class_numbers(labels, classes).unique()
    if len(removed) == len(classes):
        raise ValueError("that would remove every class; fit a new classifier instead")
    rows = np.flatnonzero(~torch.isin(contents.class_numbers, removed).numpy())
    gone = {classes[number] for number in removed.tolist()}
    return dataclasses.replace(
        contents,
        encoded=rows_of(contents.encoded, torch.from_numpy(rows)),
        labels=contents.labels[rows],
        texts=contents.texts and [contents.texts[row] for row in rows],
        descriptions={label: text for label, text in contents.descriptions.items() if label not in gone},
        identities=contents.known_identities.select(rows),
        rows=contents.known_rows[rows],
    )


def decisions_that_last(
    decisions: Decisions | None, contents: Contents, false_rejects: float | None
) -> Decisions | None:
    """Those that stay after the contents have changed. None means that leave-one-out makes them again.

    It cannot if the encoder has learnt the examples, or if too few can be held out for the rate of false rejects. The
    head and its calibration then stay, without their figures.
    """
    if decisions is None or decisions.origin == "examples":
        return None
    needed = held_out_needed(false_rejects)
    if not contents.is_tuned:
        splits = folds(contents.class_numbers, needed, contents.groups) if needed and len(contents.labels) else []
        if sum(len(fold.held_out) for fold in splits) >= needed:
            return None
    shots = len(contents.labels) + len(contents.descriptions) + decisions.uses_names * len(contents.classes)
    if decisions.head == "ridge" and shots > MOST_SHOTS_FOR_RIDGE:
        raise ValueError(
            f"this classifier's head, ridge, takes at most {MOST_SHOTS_FOR_RIDGE:,} examples, and there would be "
            f"{shots:,}; fit a new classifier to all of them"
        )
    return dataclasses.replace(decisions, calibration=decisions.calibration.without_figures(), origin="outdated")
