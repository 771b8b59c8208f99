"""Finds the examples whose labels are most likely wrong, and the classes that are hard to tell apart."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastproto.classifier.contents import Contents
from fastproto.classifier.labels import label_array
from fastproto.classifier.prepared import PreparedClassifier
from fastproto.classifier.windows import encode_shots
from fastproto.data.examples import Examples
from fastproto.data.reading import as_examples
from fastproto.data.text import printable
from fastproto.models.transduction import refuse_transductive
from fastproto.scoring.copies import groups_of, near_copies
from fastproto.scoring.encoding import rows_of
from fastproto.scoring.folds import Fold, covering_folds
from fastproto.scoring.held_out import HeldOut, score_folds
from fastproto.scoring.identity import identities_of
from fastproto.scoring.intervals import format_interval, wilson_interval
from fastproto.scoring.resolving import ModelChoice, Source

_LEAST_OVERLAP = 0.15  # the share of two classes' examples that are taken for the other
_LEAST_FEATURES = 8  # with fewer, vectors of different classes almost coincide by chance
_SHOWN = 5


@dataclass(frozen=True)
class Audit:
    """Rows are numbered from 1, through all files.

    Attributes:
        suspects: the `row`, `text` and `label` of every example, the most doubtful first. `suggested` is the class that
            the other examples give it, which may be its own. `label_probability` and `suggested_probability` are those
            of the two classes; a class's only example has none, and comes last. `similar_example` is the nearest one
            of a suggested other class, and `duplicate_of` is the row of a copy or near-copy with another label.
        duplicates: each `text` whose copies and near-copies have several `labels`, with their `rows`.
        overlaps: two `labels` that are often taken for each other, the `count` of such examples, and their `share`
            of the two classes' distinct `examples`, which is at least 15%.
    """

    suspects: list[dict[str, Any]]
    duplicates: list[dict[str, Any]]
    overlaps: list[dict[str, Any]]

    def __str__(self) -> str:
        doubted = [row for row in self.suspects if row["suggested"] != row["label"]]
        sections = {
            f"{len(doubted)} of {len(self.suspects)} examples look more like another class": [
                f"row {x['row']}: {x['text'][:60]!r} is {x['label']}; perhaps {x['suggested']}" for x in doubted
            ],
            f"{len(self.duplicates)} texts have several labels": [
                f"rows {_listed(x['rows'])}: {x['text'][:60]!r} is {_listed(x['labels'])}" for x in self.duplicates
            ],
            f"{len(self.overlaps)} pairs of classes overlap": [
                f"{_listed(x['labels'])}: {x['share']:.0%} of their examples are confused "
                f"({x['count']} of {x['examples']}, {format_interval(*wilson_interval(x['count'], x['examples']), 0)})"
                for x in self.overlaps
            ],
        }
        lines = [line for title, rows in sections.items() for line in [title, *(f"  {x}" for x in rows[:_SHOWN])]]
        return "\n".join(map(printable, lines))


def _listed(values: list[Any]) -> str:
    return ", ".join(map(str, values[:_SHOWN])) + ", ..." * (len(values) > _SHOWN)


def audit(
    examples: Examples,
    checkpoint: Source | None = None,
    *,
    encoder: str | nn.Module | None = None,
    model: Any = None,
    device: torch.device | str | None = None,
    precision: str | None = None,
    progress: bool = False,
) -> Audit:
    """Classifies every example by those that are no copies of it. The arguments are those of `evaluate`."""
    examples = as_examples(examples, "examples")
    number_of: dict[Any, int] = {}
    classes = np.array([number_of.setdefault(example.label, len(number_of)) for example in examples])
    if len(number_of) < 2:
        raise ValueError("an audit needs examples of at least two classes")
    identities = identities_of(examples)
    rows, shot_of_row = _distinct(identities.loose, classes)
    distinct = [examples[row] for row in rows.tolist()]
    source = ModelChoice(checkpoint, encoder, model, None, device, precision).resolve(distinct)
    refuse_transductive(source.model)
    encoded = encode_shots(source.model, distinct, progress, (rows + 1).tolist())
    labels = label_array([example.label for example in distinct])
    texts = [example.as_written() or f"row {row + 1}" for row, example in zip(rows.tolist(), distinct, strict=True)]
    contents = Contents(source, encoded, labels, texts, {}, identities.select(rows))
    prepared = PreparedClassifier(contents, None, None)

    groups = _groups_across_classes(contents, identities.loose[rows])
    splits = covering_folds(contents.class_numbers, groups)
    held_out = score_folds(prepared.model, prepared.shots, splits)
    findings = {} if held_out is None else dict(_findings(prepared, splits, held_out))
    duplicates = _duplicates(examples, groups.numpy()[shot_of_row])
    suspects = _suspects(examples, shot_of_row.tolist(), findings, duplicates)
    return Audit(suspects, duplicates, [] if held_out is None else _overlaps(held_out, prepared.labels))


def _distinct(digests: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows that repeat no earlier row of their class, which are the shots; and for every row, its shot's number."""
    _, first, places = np.unique(np.stack([digests, classes], 1), axis=0, return_index=True, return_inverse=True)
    rows = np.sort(first)
    return rows, rows.searchsorted(first[places.ravel()])


def _groups_across_classes(contents: Contents, digests: np.ndarray) -> Tensor:
    """As `Contents.groups`, but it also joins near-copies with different labels, so that neither judges the other."""
    vectors = contents.vectors_of(contents.encoded)
    if vectors.shape[1] < _LEAST_FEATURES:
        return contents.groups
    across = near_copies(vectors, torch.zeros_like(contents.class_numbers), contents.copy_radius)
    within = torch.stack([torch.arange(len(vectors)), contents.groups])
    return groups_of(digests, torch.cat([within, across], 1))


class _Finding(NamedTuple):
    suggested: Any
    label_probability: float | None = None
    suggested_probability: float | None = None
    similar_example: str | None = None


def _findings(prepared: PreparedClassifier, splits: list[Fold], held_out: HeldOut) -> Iterator[tuple[int, _Finding]]:
    """For each shot that was held out, the most doubtful first."""
    shots = torch.cat([fold.held_out for fold in splits])
    logits = torch.cat([held_out.true.unsqueeze(1), held_out.wrong], 1)
    log_probabilities = prepared.decisions.calibration.softmax.log_probabilities(logits)
    own, other = log_probabilities[:, :2].exp().T.tolist()
    similar = prepared.examples_behind(rows_of(prepared.shots.encoded, shots), held_out.rival.unsqueeze(1))
    numbers, truth, rivals, is_right = (x.tolist() for x in (shots, held_out.truth, held_out.rival, held_out.is_right))
    for i in log_probabilities[:, 0].argsort(stable=True).tolist():
        if is_right[i]:
            yield numbers[i], _Finding(prepared.labels[truth[i]], round(own[i], 4), round(own[i], 4))
        else:
            yield numbers[i], _Finding(prepared.labels[rivals[i]], round(own[i], 4), round(other[i], 4), similar[i][0])


def _suspects(
    examples: Examples, shot_of_row: list[int], findings: dict[int, _Finding], duplicates: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Each row gets the finding of its shot. One that its class could not spare has none, and comes last."""
    rank_of_shot = {shot: rank for rank, shot in enumerate(findings)}
    twin_of = dict(_twins(examples, duplicates))
    suspects = []
    for row in sorted(range(len(examples)), key=lambda row: rank_of_shot.get(shot_of_row[row], len(findings))):
        example = examples[row]
        finding = findings.get(shot_of_row[row], _Finding(example.label))
        cells = {"row": row + 1, "text": example.as_written(), "label": example.label}
        suspects.append(cells | finding._asdict() | {"duplicate_of": twin_of.get(row + 1)})
    return suspects


def _twins(examples: Examples, duplicates: list[dict[str, Any]]) -> Iterator[tuple[int, int]]:
    """Each row of the duplicates, with its first copy that has another label."""
    for duplicate in duplicates:
        first, *_ = rows = duplicate["rows"]
        label = examples[first - 1].label
        first_other = next(row for row in rows if examples[row - 1].label != label)
        yield from ((row, first_other if examples[row - 1].label == label else first) for row in rows)


def _duplicates(examples: Examples, groups: np.ndarray) -> list[dict[str, Any]]:
    """The groups of copies that have several labels."""
    rows_of_group = defaultdict(list)
    for row, group in enumerate(groups.tolist()):
        rows_of_group[group].append(row)
    found = []
    for rows in rows_of_group.values():
        labels = list(dict.fromkeys(examples[row].label for row in rows))
        if len(labels) > 1:
            found.append({"text": examples[rows[0]].as_written(), "labels": labels, "rows": [row + 1 for row in rows]})
    return found


def _overlaps(held_out: HeldOut, labels: list[Any]) -> list[dict[str, Any]]:
    sizes = held_out.truth.bincount(minlength=len(labels)).tolist()
    mistakes = torch.stack([held_out.truth, held_out.rival], 1)[~held_out.is_right].sort().values
    overlaps = []
    for (a, b), count in Counter(map(tuple, mistakes.tolist())).items():
        examples = sizes[a] + sizes[b]
        share = count / examples
        if count > 1 and share >= _LEAST_OVERLAP:
            overlaps.append(
                {"labels": [labels[a], labels[b]], "count": count, "share": round(share, 4), "examples": examples}
            )
    return sorted(overlaps, key=lambda overlap: -overlap["share"])
