"""Picks classes from data, by labels or by the files that hold them."""

import os
import re
import warnings
from collections.abc import Iterable
from typing import Any

from fastproto.data.examples import EmbeddedRows, Examples, numbered_labels, selected
from fastproto.data.labels import Spellings, caseless
from fastproto.data.reading import labels_of_file
from fastproto.data.source import PathLike

Classes = PathLike | Iterable[PathLike]

_COMMA = re.compile(r",(?![^(]*\))")  # SemEval's labels hold commas in brackets


def select_classes(examples: Examples, classes: Classes | None = None, exclude: Classes | None = None) -> Any:
    """The examples in `classes` (all by default) and not in `exclude`.

    Each is one item or a list. An item is a label, labels joined by commas, a data file, or a file with a label a line.
    """
    labels = numbered_labels(examples)
    wanted = chosen_labels(set(labels.names), classes, exclude)
    chosen = selected(examples, labels.rows_among(wanted))
    return chosen if isinstance(chosen, EmbeddedRows) else list(chosen)


def chosen_labels(known: set[Any], classes: Classes | None, exclude: Classes | None) -> set[Any]:
    """What `select_classes` keeps of the data's labels."""
    wanted = known if classes is None else _resolve(classes, known, "classes")
    if wanted - known:
        warnings.warn(f"{len(wanted - known)} of the chosen classes are not in the data", stacklevel=3)
    if exclude is not None:
        wanted = wanted - _resolve(exclude, known, "classes to exclude")
    if not wanted & known:
        raise ValueError(f"none of the data's {len(known)} classes is left after choosing and excluding classes")
    return wanted


def _resolve(items: Classes, known: set[str], what: str) -> set[str]:
    """The labels that the items stand for. `known` are those of the data, and `what` names the items in messages."""
    spellings = Spellings()
    spellings.of(known)

    def as_in_data(labels: set[str]) -> set[str]:
        return {label if label in known else spelling for label, spelling in spellings.of(labels).items()}

    labels = set()
    for item in [str(items)] if isinstance(items, str | os.PathLike) else map(str, items):
        if as_in_data({item}) <= known:
            labels |= as_in_data({item})
        elif os.path.exists(item):
            found = as_in_data(labels_of_file(item))
            _refuse_other_case(found, known, f"{what}: {item}")
            if not found & known:
                warnings.warn(f"{what}: no label of {item} is in the data", stacklevel=4)
            labels |= found
        else:
            parts = as_in_data({part.strip() for part in _COMMA.split(item)} - {""})
            if parts - known:  # a mistyped file name must not exclude nothing in silence
                raise ValueError(f"{what}: {min(parts - known)!r} is neither a label in the data nor a file")
            labels |= parts
    return labels


def _refuse_other_case(listed: set[str], known: set[str], source: str) -> None:
    """A test class that is listed in another case would silently stay among the training classes."""
    unlisted = {caseless(label): label for label in known - listed}
    for label in sorted(listed - known):
        if caseless(label) in unlisted:
            raise ValueError(
                f"{source} has {label!r} where the data has {unlisted[caseless(label)]!r}; spell them alike"
            )
