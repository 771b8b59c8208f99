"""Reads a file that describes each class in words."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastproto.arguments import argument
from fastproto.data.formats import format_of
from fastproto.data.formats.file import DataFile
from fastproto.data.formats.options import ReadOptions
from fastproto.data.labels import spelled_as
from fastproto.data.source import DataError, PathLike

Descriptions = Mapping[Any, str] | PathLike  # a text for each label, or their file
_PREFIX = "descriptions_"  # of the options in a reader's messages


def read_descriptions(path: PathLike) -> dict[str, str]:
    """Each label's description, from a table with a row for each label, or from a JSON object.

    The object's values are texts, or lists of texts that are joined, such as a name and a definition.
    """
    try:
        return _read(path)
    except DataError as error:
        cause, _, remedy = str(error).rpartition("; ")
        if not cause or _PREFIX not in remedy:
            raise
        # The reader advises an option, and this file has none.
        raise DataError(f"{cause}; save it as CSV in UTF-8, with the header label,description") from None


def _read(path: PathLike) -> dict[str, str]:
    file = DataFile(path, ReadOptions(prefix=_PREFIX))
    if file.extension == ".json" and isinstance(file.document, dict):
        return {label.strip(): _joined(path, label, value) for label, value in file.document.items()}
    descriptions: dict[str, str] = {}
    for example in format_of(file).reader.read(file):
        if descriptions.setdefault(example.label, example.as_text()) != example.as_text():
            raise DataError(f"{path} describes {example.label!r} twice; keep one row for each label")
    if not descriptions:
        raise DataError(f"{path} holds no descriptions")
    return descriptions


def as_mapping(descriptions: Descriptions) -> Mapping[Any, str]:
    return descriptions if isinstance(descriptions, Mapping) else read_descriptions(descriptions)


def descriptions_of(labels: Sequence[Any], descriptions: Descriptions) -> list[str]:
    """The text of each label. Descriptions of other labels are passed over."""
    given = as_mapping(descriptions)
    texts = [given.get(key) for key in spelled_as(given, labels)]
    found = [text for text in texts if isinstance(text, str) and text.strip()]
    if len(found) < len(labels):
        lacking = next(label for label, text in zip(labels, texts, strict=True) if text not in found)
        raise ValueError(
            f"{argument('descriptions')} has no text for {len(labels) - len(found)} of the {len(labels)} classes, "
            f"such as {lacking!r}"
        )
    return found


def _joined(path: PathLike, label: str, value: object) -> str:
    parts: list[Any] = value if isinstance(value, list) else [value]
    if not label.strip() or not all(isinstance(part, str) for part in parts) or not "".join(parts).strip():
        raise DataError(f"{path}: the entry {label!r} must be a label with a text, or with a list of texts")
    return ": ".join(parts)
