"""The rows of results that `predict` and `FewShotClassifier.classify` give."""

import itertools
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from fastproto.arguments import argument, check_at_least
from fastproto.data.examples import Examples
from fastproto.models.encoders.cuts import CutTexts
from fastproto.scoring.progress import progress_bar

QUERIES_AT_ONCE = 2048

Cells = dict[str, Any]


def check_answer_options(top_k: int, reject_below: float, reject_label: str | None, labels: Collection[Any]) -> None:
    """`reject_label` is None if nothing will be rejected."""
    check_at_least(1, top_k=top_k)
    if not 0 <= reject_below <= 1:
        raise ValueError(f"{argument('reject_below')} must be from 0 to 1, got {reject_below}")
    if reject_label in labels:
        raise ValueError(f"{reject_label!r} is a class of the support set; choose another {argument('reject_label')}")


def classes_to_give(top_k: int, most: int) -> int:
    if most < top_k:
        warnings.warn(f"{argument('top_k')} is {top_k}, and there are only {most} classes to give", stacklevel=3)
    return min(top_k, most)


def answer_rows(
    queries: Iterable[Any],
    answer: Callable[[Examples], Iterable[list[Cells]]],
    names: Sequence[str],
    k: int,
    queries_at_once: int,
    progress: bool,
    cuts: CutTexts,
) -> Iterator[Cells]:
    """A row for each query. `answer` gives the cells of each one's k classes, which have these `names`.

    A query that is None gets empty cells.
    """
    check_at_least(1, queries_at_once=queries_at_once)
    suffixes = ["", *(f"_{rank}" for rank in range(2, k + 1))]
    no_answer = [dict.fromkeys(names)] * k
    numbered = enumerate(queries, 1)
    with progress_bar(None, "query", progress) as bar:
        while batch := list(itertools.islice(numbered, queries_at_once)):
            examples = [example for _, example in batch if example is not None]
            with cuts.collecting():
                found = iter(list(answer(examples)) if examples else [])
            for number, example in batch:
                row = {"row": number, "text": "" if example is None else example.as_written()}
                for suffix, cells in zip(suffixes, no_answer if example is None else next(found), strict=True):
                    row |= {name + suffix: cell for name, cell in cells.items()}
                yield row
            bar.update(len(batch))
    cuts.report()
