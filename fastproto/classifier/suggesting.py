"""Picks the unlabelled rows that are most worth labelling."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastproto.arguments import check_at_least
from fastproto.classifier.contents import Contents
from fastproto.classifier.snapshot import Snapshot
from fastproto.data.formats.tables.label_sheet import SUGGESTED, sheet_row
from fastproto.models import VectorEncoder
from fastproto.ops.nearest_prototypes import nearest_prototypes
from fastproto.scoring.identity import identities_of
from fastproto.scoring.progress import progress_bar

_ROWS_AT_ONCE = 4096
_CANDIDATES_A_PICK = 20
_APART = 0.5  # the share of the usual distance between two rows, by which picks should differ
_SAME = 1e-3  # the share of it within which a row is an example, encoded again


def suggestions(snapshot: Snapshot, queries: Sequence[Any], count: int, progress: bool) -> list[dict[str, Any]]:
    """The rows whose two best classes are closest, without examples and rows like earlier picks. None is no row."""
    check_at_least(1, count=count)
    rows = _new_rows(snapshot.contents, queries)
    prepared = snapshot.prepared()
    k = min(len(SUGGESTED), prepared.support.largest_k)
    parts = []
    with progress_bar(len(rows), "row", progress) as bar:
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[start : start + _ROWS_AT_ONCE]
            query = snapshot.encoded([queries[row] for row in some], is_cached=True, rows=[row + 1 for row in some])
            parts.append((snapshot.contents.vectors_of(query), *prepared.answers(query, k, with_probabilities=True)))
            bar.update(len(some))
    picks = []
    if parts:
        vectors, classes, logits, probabilities = map(torch.cat, zip(*parts, strict=True))
        leads = logits[:, 0] - logits[:, 1] if k > 1 else logits[:, 0]
        for place in _unlike_each_other(snapshot.contents, vectors, leads.argsort(stable=True), count):
            labels = [prepared.labels[number] for number in classes[place].tolist()]
            shown = _for_sheet(snapshot.contents, queries[rows[place]])
            picks.append(sheet_row(rows[place] + 1, shown, labels, probabilities[place].tolist()))
    if len(picks) < count:
        logging.getLogger("fastproto").info(f"only {len(picks)} distinct rows are not yet examples")
    return picks


def _for_sheet(contents: Contents, query: Any) -> Any:
    """A sheet holds a ready-made feature map as its mean, which is all that the classifier keeps of it."""
    is_map = isinstance(contents.source.model.encoder, VectorEncoder) and query.vector.ndim == 2
    return query._replace(vector=query.vector.mean(0)) if is_map else query


def _new_rows(contents: Contents, queries: Sequence[Any]) -> list[int]:
    """The first of each set of copies, unless it is an example."""
    filled = [row for row, query in enumerate(queries) if query is not None]
    if not filled:
        return []
    digests, first = np.unique(identities_of([queries[row] for row in filled]).loose, return_index=True)
    return [filled[place] for place in np.sort(first[~np.isin(digests, contents.known_identities.loose)])]


def _unlike_each_other(contents: Contents, vectors: Tensor, order: Tensor, count: int) -> list[int]:
    """Takes rows in this order, and passes over those near a pick. If that gives too few, "near" is halved."""
    usual = float(
        (vectors - vectors[torch.randperm(len(vectors), generator=torch.Generator().manual_seed(0))])
        .norm(dim=1)
        .median()
    )
    if len(contents.labels):
        to_examples, _ = nearest_prototypes(vectors, contents.vectors_of(contents.encoded))
        order = order[to_examples[order, 0] > (_SAME * usual) ** 2]
    order = order[: _CANDIDATES_A_PICK * count]
    candidates = vectors[order]
    to_picks = torch.full((len(order),), torch.inf)
    apart = _APART * usual
    picks: list[int] = []
    while len(picks) < min(count, len(order)):
        far = (to_picks >= apart).nonzero()
        if not len(far):
            apart = min(apart / 2, float(to_picks.max()))
            continue
        place = int(far[0])
        to_picks = to_picks.minimum((candidates - candidates[place]).norm(dim=1))
        to_picks[place] = -1
        picks.append(int(order[place]))
    return picks
