"""Makes a classifier's contents from its arguments and examples, and changes them."""

import dataclasses
import difflib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastproto.arguments import argument
from fastproto.checkpoint import Checkpoint
from fastproto.classifier.calibration import Calibration, calibration_of, sample_for_scale
from fastproto.classifier.contents import Contents, hints_of, names_help, shots_of
from fastproto.classifier.decisions import MOST_SHOTS_FOR_RIDGE, Decisions
from fastproto.classifier.finetuning import finetune
from fastproto.classifier.inputs import labels_of
from fastproto.data import example_of
from fastproto.data.examples import Examples
from fastproto.data.labels import spelled_as
from fastproto.models.batches import select_rows
from fastproto.models.untrained import has_undecided_head
from fastproto.scoring.encoding import concatenated, encode_examples, rows_of
from fastproto.scoring.held_out import score_folds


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
    return dict(zip(described.tolist(), descriptions.values(), strict=True))


def check_same_kind(name: str, labels: np.ndarray, earlier: np.ndarray) -> None:
    if len(labels) and len(earlier) and (labels.dtype.kind in "UT") != (earlier.dtype.kind in "UT"):
        raise ValueError(f"{name} must hold labels like the earlier ones, such as {earlier[0].item()!r}")


def check_can_describe(source: Checkpoint, descriptions: Mapping[Any, str]) -> None:
    if descriptions and source.model.encoder.reads_vectors:
        raise ValueError(f"{argument('descriptions')} are texts, and this classifier takes ready-made vectors")


def texts_of(examples: Examples) -> list[str | None] | None:
    texts = [example.as_written() or None for example in examples]
    return texts if any(texts) else None


def contents_of(
    source: Checkpoint, examples: Examples, labels: np.ndarray, descriptions: dict[Any, str], progress: bool
) -> Contents:
    check_can_describe(source, descriptions)
    if examples:
        encoded = encode_examples(source.model, examples, progress)
    else:  # no rows, of the shapes and dtypes that rows will have
        encoded = select_rows(encode_examples(source.model, [example_of("a text")]), slice(0))
        labels = np.array(list(descriptions))[:0]
    return Contents(source, encoded, labels, texts_of(examples), descriptions)


@torch.no_grad()
def tuned(contents: Contents, examples: Examples, progress: bool) -> tuple[Contents, Decisions]:
    """Tunes the encoder of `contents` in place, and encodes the examples again."""
    model = contents.source.model
    uses_names = names_help(contents)
    shots = shots_of(contents, uses_names)
    rows = [*examples, *(example for _, example in hints_of(contents, uses_names))]
    half_way, fold = finetune(model, rows, shots, progress)
    contents = dataclasses.replace(contents, encoded=encode_examples(model, examples) if examples else contents.encoded)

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


def class_numbers(labels: np.ndarray, known: Sequence[Any]) -> Tensor:
    number_of = {label: number for number, label in enumerate(known)}
    spelled = spelled_as(known, labels.tolist())
    for label in spelled:
        if label not in number_of:
            close = difflib.get_close_matches(str(label), list(map(str, known)), n=1)
            raise ValueError(f"the classifier has no class {label!r}" + "".join(f"; is it {x!r}?" for x in close))
    return torch.tensor([number_of[label] for label in spelled], dtype=torch.int64)


def grown(
    contents: Contents, examples: Examples, labels: np.ndarray, descriptions: Mapping[Any, str] | None, progress: bool
) -> Contents:
    """A new description takes the place of its class's earlier one."""
    check_same_kind("y", labels, contents.classes)
    if examples:
        texts = texts_of(examples)
        if texts or contents.texts:
            texts = [*(contents.texts or [None] * len(contents.labels)), *(texts or [None] * len(examples))]
        encoded = concatenated(contents.encoded, encode_examples(contents.source.model, examples, progress))
        labels = np.concatenate([contents.labels, labels])
        contents = dataclasses.replace(contents, encoded=encoded, labels=labels, texts=texts)
    if descriptions:
        check_can_describe(contents.source, descriptions)
        described = checked_descriptions(descriptions, contents.classes)
        contents = dataclasses.replace(contents, descriptions={**contents.descriptions, **described})
    return contents


def without(contents: Contents, labels: Sequence[Any]) -> Contents:
    classes = contents.classes
    removed = classes[class_numbers(np.array(labels, dtype=object), classes.tolist()).unique().numpy()]
    if len(removed) == len(classes):
        raise ValueError("that would remove every class; fit a new classifier instead")
    rows = np.flatnonzero(~np.isin(contents.labels, removed))
    gone = set(removed.tolist())
    return dataclasses.replace(
        contents,
        encoded=rows_of(contents.encoded, torch.from_numpy(rows)),
        labels=contents.labels[rows],
        texts=contents.texts and [contents.texts[row] for row in rows],
        descriptions={label: text for label, text in contents.descriptions.items() if label not in gone},
    )


def decisions_that_last(decisions: Decisions | None, contents: Contents) -> Decisions | None:
    """Those that stay after the contents have changed. None means that leave-one-out makes them again."""
    if decisions is None or decisions.origin == "examples":
        return None
    shots = len(contents.labels) + len(contents.descriptions) + decisions.uses_names * len(contents.classes)
    if decisions.head == "ridge" and shots > MOST_SHOTS_FOR_RIDGE:
        warnings.warn(
            "there are now too many examples for the ridge head; calibrate the classifier again", stacklevel=4
        )
        return None
    return decisions
