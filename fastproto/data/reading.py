"""Reads data files of any known format, and picks classes from them."""

import os
import re
import warnings
from collections.abc import Iterable, Sequence

from fastproto.data.examples import Example
from fastproto.data.fewrel import parse_fewrel
from fastproto.data.semeval import is_sentence_line, parse_semeval
from fastproto.data.text import DataError, PathLike, first_and_all

Classes = PathLike | Iterable[PathLike]

_COMMA = re.compile(r",(?![^(]*\))")  # SemEval's labels hold commas in brackets


def read_examples(*paths: PathLike) -> list[Example]:
    """The sentences of FewRel JSON or SemEval-style files, pooled. The content tells the format, not the name."""
    return [example for path in paths for example in _parse(path, *first_and_all(path))]


def _parse(path: PathLike, first: str, lines: Iterable[str]) -> list[Example]:
    examples = (parse_fewrel if first[0] in "{[" else parse_semeval)(path, lines)
    if not examples:
        raise DataError(f"{path} holds no sentences")
    return examples


def _labels_of_file(path: PathLike) -> set[str]:
    first, lines = first_and_all(path)
    if first[0] in "{[" or is_sentence_line(first):
        return {example.label for example in _parse(path, first, lines)}
    return {line.strip() for line in lines} - {""}


def select_classes(
    examples: Sequence[Example], classes: Classes | None = None, exclude: Classes | None = None
) -> list[Example]:
    """The examples in `classes` (all by default) and not in `exclude`.

    Each is one item or a list. An item is a label, labels joined by commas, a data file, or a file with a label a line.
    """
    known = {example.label for example in examples}
    wanted = known if classes is None else _resolve(classes, known, "classes")
    if wanted - known:
        warnings.warn(f"{len(wanted - known)} of the chosen classes are not in the data", stacklevel=2)
    if exclude is not None:
        wanted = wanted - _resolve(exclude, known, "classes to exclude")
    if not wanted & known:
        raise ValueError(f"none of the data's {len(known)} classes is left after choosing and excluding classes")
    return [example for example in examples if example.label in wanted]


def _resolve(items: Classes, known: set[str], what: str) -> set[str]:
    labels = set()
    for item in [str(items)] if isinstance(items, str | os.PathLike) else map(str, items):
        if item in known:
            labels.add(item)
        elif os.path.exists(item):
            found = _labels_of_file(item)
            if not found & known:
                warnings.warn(f"{what}: no label of {item} is in the data", stacklevel=3)
            labels |= found
        else:
            parts = {part.strip() for part in _COMMA.split(item)} - {""}
            if parts - known:  # a mistyped file name must not exclude nothing in silence
                raise ValueError(f"{what}: {min(parts - known)!r} is neither a label in the data nor a file")
            labels |= parts
    return labels
