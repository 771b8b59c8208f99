"""Finds the examples whose labels are most likely wrong, and the classes that are hard to tell apart."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from fastproto.classifier.contents import Contents
from fastproto.classifier.prepared import PreparedClassifier
from fastproto.data.examples import Embedded, Examples
from fastproto.data.reading import as_examples
from fastproto.data.text import printable
from fastproto.scoring.encoding import encode_examples, rows_of
from fastproto.scoring.folds import Fold
from fastproto.scoring.held_out import HeldOut, score_folds
from fastproto.scoring.identity import identities_of
from fastproto.scoring.resolving import ModelChoice, Source

_LEAST_OVERLAP = 0.15  # the share of two classes' examples that are taken for the other
_SHOWN = 5


@dataclass(frozen=True)
class Audit:
    """Rows are numbered from 1.

    Attributes:
        suspects: a row for every example, the most doubtful first. docs/classifier.md explains its keys.
        duplicates: each `text` that has several `labels`, with its `rows`.
        overlaps: two `labels` that are often taken for each other, the `count` of such examples, and their `share`.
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
                f"{_listed(x['labels'])}: {x['share']:.0%} of their examples are confused" for x in self.overlaps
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
    """Classifies every example by the others. The arguments are those of `evaluate`."""
    examples = as_examples(examples, "examples")
    labels = np.array([example.label for example in examples])
    if len(set(labels.tolist())) < 2:
        raise ValueError("an audit needs examples of at least two classes")
    source = ModelChoice(checkpoint, encoder, model, None, device, precision).resolve(examples)
    texts = [example.as_written() for example in examples]
    encoded = encode_examples(source.model, examples, progress)
    contents = Contents(source, encoded, labels, texts, {}, identities_of(examples))
    prepared = PreparedClassifier(contents, None, None)
    shots = prepared.shots
    splits = shots.covering_folds()
    is_alone = torch.ones(len(examples), dtype=torch.bool)
    for fold in splits:
        is_alone[fold.held_out] = False
    held_out = score_folds(prepared.model, shots, splits)

    duplicates = _duplicates(examples)
    suspects = [] if held_out is None else list(_suspects(prepared, splits, held_out))
    # An example that is alone in its class has nothing to be compared with.
    for row in is_alone.nonzero().flatten().tolist():
        suspects.append(_suspect(row, texts[row], examples[row].label, examples[row].label))
    twins = {row: duplicate["rows"] for duplicate in duplicates for row in duplicate["rows"]}
    for suspect in suspects:
        others = (row for row in twins.get(suspect["row"], []) if examples[row - 1].label != suspect["label"])
        suspect["duplicate_of"] = next(others, None)
    return Audit(suspects, duplicates, [] if held_out is None else _overlaps(held_out, prepared.labels))


def _suspect(row: int, text: str, label: Any, suggested: Any, *evidence: Any) -> dict[str, Any]:
    names = ["label_probability", "suggested_probability", "similar_example"]
    cells = {"row": row + 1, "text": text, "label": label, "suggested": suggested}
    return cells | dict(zip(names, evidence or [None] * len(names), strict=True))


def _suspects(prepared: PreparedClassifier, splits: list[Fold], held_out: HeldOut) -> Iterator[dict[str, Any]]:
    rows = torch.cat([fold.held_out for fold in splits])
    logits = torch.cat([held_out.true.unsqueeze(1), held_out.wrong], 1)
    log_probabilities = prepared.decisions.calibration.softmax.log_probabilities(logits)
    own, rivals = log_probabilities[:, :2].exp().T.tolist()
    similar = prepared.examples_behind(rows_of(prepared.shots.encoded, rows), held_out.rival.unsqueeze(1))
    is_right = held_out.is_right.tolist()
    for i in log_probabilities[:, 0].argsort(stable=True).tolist():
        row = int(rows[i])
        label = prepared.labels[held_out.truth[i]]
        text = (prepared.contents.texts or [])[row] or ""
        if is_right[i]:
            yield _suspect(row, text, label, label, round(own[i], 4), round(own[i], 4), None)
        else:
            rival = prepared.labels[held_out.rival[i]]
            yield _suspect(row, text, label, rival, round(own[i], 4), round(rivals[i], 4), similar[i][0])


def _duplicates(examples: Examples) -> list[dict[str, Any]]:
    """Case and spacing do not count. Two relations are the same only if their entities are."""
    rows_of = defaultdict(list)
    for row, example in enumerate(examples):
        if isinstance(example, Embedded):
            key: Any = example.vector.tobytes()
        else:
            key = " ".join(example.as_text().casefold().split()), example.head, example.tail
        rows_of[key].append(row)
    found = []
    for rows in rows_of.values():
        labels = list(dict.fromkeys(examples[row].label for row in rows))
        if len(labels) > 1:
            found.append({"text": examples[rows[0]].as_written(), "labels": labels, "rows": [row + 1 for row in rows]})
    return found


def _overlaps(held_out: HeldOut, labels: list[Any]) -> list[dict[str, Any]]:
    sizes = held_out.truth.bincount(minlength=len(labels)).tolist()
    mistakes = torch.stack([held_out.truth, held_out.rival], 1)[~held_out.is_right].sort().values
    overlaps = []
    for (a, b), count in Counter(map(tuple, mistakes.tolist())).items():
        share = count / (sizes[a] + sizes[b])
        if count > 1 and share >= _LEAST_OVERLAP:
            overlaps.append({"labels": [labels[a], labels[b]], "count": count, "share": round(share, 4)})
    return sorted(overlaps, key=lambda overlap: -overlap["share"])
