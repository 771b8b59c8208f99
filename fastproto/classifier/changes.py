"""Changes what a fitted classifier knows. A change that changes nothing gives the very same contents."""

import dataclasses
import difflib
import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fastproto.arguments import argument
from fastproto.classifier.calibration import Calibration
from fastproto.classifier.contents import Contents
from fastproto.classifier.decisions import MOST_SHOTS_FOR_RIDGE, Decisions
from fastproto.classifier.fitting import check_can_describe, checked_descriptions, distinct_rows, texts_of
from fastproto.classifier.inputs import ReadExamples
from fastproto.classifier.labels import check_same_kind, class_numbers
from fastproto.classifier.overlap import match_unknown_examples, unknown_examples_among
from fastproto.classifier.prepared import PreparedClassifier
from fastproto.classifier.rejection import Aims, Rejection
from fastproto.data.examples import Examples
from fastproto.ops.nearest_prototypes import nearest_prototypes
from fastproto.scoring.encoding import concatenated, rows_of
from fastproto.scoring.folds import folds
from fastproto.scoring.identity import UNKNOWN, identities_of
from fastproto.scoring.intervals import wilson_interval

_TOLERATED_RISE = 0.05  # in the share of held-out examples that old thresholds reject
_ALIKE = 2  # times the distance of near-copies, within which a warning names an example


def grown(contents: Contents, examples: ReadExamples, labels: np.ndarray, keep_texts: bool, progress: bool) -> Contents:
    """With those of the examples that their classes do not have yet. A known one loses the labels it had before."""
    check_same_kind("y", labels, contents.classes)
    if not examples:
        return contents
    known_classes = contents.classes.tolist()
    contents = _without_old_labels(contents, examples, labels)
    count = len(contents.labels)
    identities = contents.known_identities.followed_by(identities_of(examples))
    all_labels = np.concatenate([contents.labels, labels])
    new = distinct_rows(identities, all_labels)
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
        _note(f"{len(examples) - len(new)} of these examples are there already")
    if not len(new):
        return contents
    if unseen := sorted(set(labels[new].tolist()) - set(known_classes)):  # a slip of the finger shows here
        shown = ", ".join(_with_lookalike(label, known_classes) for label in unseen[:5])
        _note(f"{len(unseen)} classes are new: {shown}" + ", ..." * (len(unseen) > 5))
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


def _with_lookalike(label: Any, classes: list[Any]) -> str:
    close = difflib.get_close_matches(label, classes, 1, 0.85) if isinstance(label, str) else []
    return f"{label!r} (is it {close[0]!r}?)" if close else repr(label)


def described(contents: Contents, descriptions: Mapping[Any, str] | None) -> Contents:
    """A new description takes the place of its class's earlier one."""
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
    gone = {classes[number] for number in removed.tolist()}
    descriptions = {label: text for label, text in contents.descriptions.items() if label not in gone}
    contents = _without_rows(contents, torch.isin(contents.class_numbers, removed).numpy())
    return dataclasses.replace(contents, descriptions=descriptions)


def forgotten(contents: Contents, given: Examples) -> Contents:
    """Without these rows, whatever their labels, and without their copies and near-copies in the pool."""
    if not given:
        return contents
    known = contents.known_identities
    digests = identities_of(given).loose
    places, rows = unknown_examples_among(contents, given)
    learnt = np.isin(digests, contents.tuning.digests if contents.tuning else [])
    learnt[places] |= contents.tuning is not None
    if learnt.any():
        raise ValueError(
            f"the encoder was fine-tuned on {learnt.sum()} of these rows, such as row {learnt.argmax() + 1}, so only a "
            "new fit without them can remove their trace; nothing was changed"
        )
    is_gone = np.isin(known.loose, digests)
    is_gone[rows] = True
    pool = contents.pool
    is_in_pool = np.isin(digests, pool.digests if pool else [])
    is_found = np.isin(digests, known.loose) | is_in_pool
    is_found[places] = True
    if not is_found.all():
        text = (
            f"{(~is_found).sum()} of the rows to forget, such as row {is_found.argmin() + 1}, are not in the classifier"
        )
        warnings.warn(text, stacklevel=3)
    if not is_found.any():
        return contents
    if is_gone.all() and not contents.descriptions:
        raise ValueError("that would remove every example; delete the classifier instead")
    if pool is not None:
        of_examples = contents.vectors_of(contents.encoded)[torch.from_numpy(is_gone)]
        vectors = torch.cat([of_examples, pool.vectors[torch.from_numpy(np.isin(pool.digests, digests))]])
        pool = pool.without(digests, vectors, contents.copy_radius)
    pool_rows = [len(x.digests) if x else 0 for x in (contents.pool, pool)]
    _note(f"forgetting {is_gone.sum()} examples and {pool_rows[0] - pool_rows[1]} unlabelled rows")
    _warn_of_lookalikes(contents, is_gone)
    if contents.source.training:
        warnings.warn("if the model was trained on these rows, only new training can remove their trace", stacklevel=3)
    return dataclasses.replace(_without_rows(contents, is_gone), pool=pool)


def _warn_of_lookalikes(contents: Contents, is_gone: np.ndarray) -> None:
    """They may hold the same private words, but only the user can tell."""
    if not is_gone.any() or is_gone.all():
        return
    vectors = contents.vectors_of(contents.encoded)
    distances, _ = nearest_prototypes(vectors, vectors[torch.from_numpy(is_gone)])
    rows = contents.known_rows[(distances[:, 0] <= (_ALIKE * contents.copy_radius) ** 2).numpy() & ~is_gone]
    if len(rows):
        warnings.warn(
            f"{len(rows)} examples, such as row {rows[0]}, are very like a forgotten one, and stay", stacklevel=4
        )


def _without_old_labels(contents: Contents, examples: Examples, labels: np.ndarray) -> Contents:
    """A text that is given under several labels keeps them all. A retyped one stands for its original."""
    known, known_loose = contents.known_identities
    known = known.copy()
    digests, loose = identities_of(examples)
    is_new = ~np.isin(digests, known)
    retyped = dict(zip(loose[is_new].tolist(), digests[is_new].tolist(), strict=True))
    is_original = np.isin(known_loose, loose[is_new]) & ~np.isin(known, digests)
    known[is_original] = [retyped[digest] for digest in known_loose[is_original].tolist()]
    places, rows = unknown_examples_among(contents, examples)
    known[rows] = digests[places]
    given = set(zip(digests.tolist(), labels.tolist(), strict=True))
    is_old = np.isin(known, digests)
    is_old[is_old] = [
        pair not in given for pair in zip(known[is_old].tolist(), contents.labels[is_old].tolist(), strict=True)
    ]
    if not is_old.any():
        return contents
    first = int(is_old.argmax())
    row = contents.known_rows[first]
    old, new = contents.labels.tolist()[first], labels[digests == known[first]].tolist()[0]
    _note(f"changed the label of {is_old.sum()} examples, such as row {row} from {old!r} to {new!r}")
    return _without_rows(contents, is_old)


def _without_rows(contents: Contents, is_gone: np.ndarray) -> Contents:
    rows = np.flatnonzero(~is_gone)
    return dataclasses.replace(
        contents,
        encoded=rows_of(contents.encoded, torch.from_numpy(rows)),
        labels=contents.labels[rows],
        texts=contents.texts and [contents.texts[row] for row in rows],
        identities=contents.known_identities.select(rows),
        rows=contents.known_rows[rows],
    )


def _note(text: str) -> None:
    logging.getLogger("fastproto").info(text)


def decisions_that_last(decisions: Decisions | None, contents: Contents, aims: Aims) -> Decisions | None:
    """Those that stay after the contents have changed. None means that leave-one-out makes them again.

    It cannot if the encoder has learnt the examples, or if too few can be held out for the aims. The head and its
    calibration then stay, without their figures.
    """
    if decisions is None or decisions.origin == "examples":
        return None
    if not contents.is_tuned and can_hold_out_enough(contents, aims):
        return None
    return outdated(decisions, contents, decisions.calibration)


def can_hold_out_enough(contents: Contents, aims: Aims) -> bool:
    """It counts the examples, and scores none."""
    needed = aims.least_held_out
    splits = folds(contents.class_numbers, needed, contents.groups) if needed and len(contents.labels) else []
    return sum(len(fold.held_out) for fold in splits) >= needed


def check_thresholds_still_fit(before: PreparedClassifier, after: PreparedClassifier, rejection: Rejection) -> None:
    """Raises if thresholds that were kept clearly reject more of the held-out examples than before the change.

    A head such as `whitened` is fitted to all classes together, so removing some can move every logit. After an
    addition this test would mislead, since the new examples may be hard ones, as suggested rows are.
    """
    were_rejected, are_rejected = (prepared.rejected_examples(rejection) for prepared in (before, after))
    if not len(were_rejected) or not len(are_rejected):
        return
    earlier_share = float(were_rejected.double().mean())
    least_share, _ = wilson_interval(int(are_rejected.sum()), len(are_rejected))
    if least_share > earlier_share + _TOLERATED_RISE:
        raise ValueError(
            f"nothing was changed, since the old thresholds would reject {are_rejected.double().mean():.0%} of the "
            f"held-out examples instead of {earlier_share:.0%}, and those are too few for new ones. Set "
            f"{argument('false_rejects')} and {argument('target_accuracy')} to 0 for the change, and calibrate again"
        )


def decisions_without_trace(decisions: Decisions | None, contents: Contents) -> Decisions | None:
    """Those that stay after rows were forgotten, which may have had a part in any calibration but that of tuning."""
    return decisions and contents.tuning and outdated(decisions, contents, contents.tuning.calibration)


def outdated(decisions: Decisions, contents: Contents, calibration: Calibration) -> Decisions:
    """Earlier decisions on new contents, without their figures."""
    shots = len(contents.labels) + len(contents.descriptions) + decisions.uses_names * len(contents.classes)
    if decisions.head == "ridge" and shots > MOST_SHOTS_FOR_RIDGE:
        raise ValueError(
            f"this classifier's head, ridge, takes at most {MOST_SHOTS_FOR_RIDGE:,} examples, and there would be "
            f"{shots:,}; fit a new classifier to all of them"
        )
    may_use_pool = decisions.uses_pool or (contents.is_tuned and decisions.head == "ridge")
    uses_pool = may_use_pool and contents.pool_apart_from_examples() is not None
    return Decisions(decisions.head, decisions.uses_names, calibration.without_figures(), "outdated", uses_pool)
