"""When two labels are the same one."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fastproto.data.examples import EmbeddedRows, Example, Examples, numbered_labels

_WHOLE_NUMBER_WITH_POINT = re.compile(r"-?\d+\.0")


def _composed(label: Any) -> Any:
    """An accent may be one character or two, and a space may be a non-breaking one."""
    return unicodedata.normalize("NFC", label).replace("\xa0", " ").strip() if isinstance(label, str) else label


def _as_value(label: Any) -> Any:
    """Programs write the same value as 1 or 1.0, and as true, True or TRUE."""
    if label in ("True", "TRUE", "False", "FALSE"):
        return label.lower()
    return label[:-2] if isinstance(label, str) and _WHOLE_NUMBER_WITH_POINT.fullmatch(label) else label


class Spellings:
    """Gives each label the spelling that it had in the first file."""

    def __init__(self) -> None:
        self.first: dict[Any, Any] = {}

    def of(self, labels: Iterable[Any]) -> dict[Any, Any]:
        """Maps one file's labels to their spellings. If that file itself has both 1 and 1.0, they stay apart."""
        composed = {label: _composed(label) for label in labels}
        forms_of_value = Counter(map(_as_value, set(composed.values())))
        spellings = {}
        for label, form in composed.items():
            value = _as_value(form)
            spellings[label] = self.first.setdefault(value if forms_of_value[value] == 1 else form, label)
        return spellings

    def applied_to(self, examples: Examples) -> Examples:
        """One file's examples."""
        return relabelled(examples, self.of(numbered_labels(examples).names))


def spelled_as(known: Iterable[Any], labels: Iterable[Any]) -> list[Any]:
    """Each label as the known one that it stands for, if there is one. A file's "3" stands for the number 3."""
    known = list(known)
    exact = {label: label for label in known}
    by_value = {_as_value(_composed(str(label))): label for label in known}
    return [exact.get(label, by_value.get(_as_value(_composed(str(label))), label)) for label in labels]


def case_variants(examples: Examples) -> list[Counter[str]]:
    """Each group of labels that differ only in case, with the number of examples of each."""
    groups: dict[str, Counter[str]] = {}
    labels = numbered_labels(examples)
    for label, count in zip(labels.names, np.bincount(labels.numbers).tolist(), strict=True):
        groups.setdefault(caseless(label), Counter())[label] = count
    return [group for group in groups.values() if len(group) > 1]


def case_twins(known: Iterable[Any], labels: Iterable[Any]) -> dict[str, str]:
    """Maps each label that is not known, but differs from a known one only in case, to that one."""
    texts = dict.fromkeys(label for label in known if isinstance(label, str))
    others = dict.fromkeys(label for label in labels if isinstance(label, str) and label not in texts)
    by_caseless = {caseless(label): label for label in texts} if others else {}
    return {label: by_caseless[caseless(label)] for label in others if caseless(label) in by_caseless}


def caseless(label: Any) -> str:
    """Also without the other slips of typing that leave a word the same: full-width letters, and a final period."""
    return unicodedata.normalize("NFKC", str(label)).strip().casefold().removesuffix(".")


def in_commonest_case(examples: Examples) -> Examples:
    commonest = {label: group.most_common(1)[0][0] for group in case_variants(examples) for label in group}
    return relabelled(examples, commonest)


def relabelled(examples: Examples, new: Mapping[Any, Any]) -> Examples:
    """Each label that is in `new` is replaced by its value there."""
    if isinstance(examples, EmbeddedRows):
        return replace(examples, labels=examples.labels.renamed([new.get(x, x) for x in examples.labels.names]))
    return [with_label(example, new.get(example.label, example.label)) for example in examples]


def with_label(example: Any, label: str) -> Any:
    if label == example.label:
        return example
    return replace(example, label=label) if isinstance(example, Example) else example._replace(label=label)


def spelled_alike(*sets: Examples) -> list[Examples]:
    spellings = Spellings()
    return [spellings.applied_to(examples) for examples in sets]
