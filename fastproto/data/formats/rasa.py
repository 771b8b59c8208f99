"""Rasa's training data in YAML: under `nlu`, each `intent` with its `examples`."""

import logging
import re
from collections.abc import Iterator
from typing import Any

from fastproto.data.formats.file import DataFile
from fastproto.data.formats.tables.rows import Row, examples_of_pairs
from fastproto.data.source import DataError, PathLike

_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\([^()]+\)|\{[^{}]+\}|\[\{[^\[\]]+\}\])")  # such as [Paris](city)
_ENTRY = re.compile(r"- (?:intent|lookup|synonym|regex):")
_SECTIONS = ("nlu:", "responses:", "stories:", "rules:")


def recognises(file: DataFile) -> bool:
    """A long lookup table or list of responses may come before the first intent."""
    top = file.filled_top
    has_entries = "nlu:" in top and any(map(_ENTRY.match, top))
    return has_entries or (top[0].startswith("version:") and any(line in _SECTIONS for line in top))


def read(file: DataFile) -> Iterator[Any]:
    """The file is read as nodes, which know their lines and keep `yes` and `007` as strings."""
    yaml = file.library("yaml")
    lines = list(file.lines)
    try:
        root = yaml.compose("".join(lines), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{file.path} is not valid YAML: {' '.join(str(error).split())}") from None
    return examples_of_pairs(file.path, _Reader(file.path, lines).rows(root), file.options)


class _Reader:
    def __init__(self, path: PathLike, lines: list[str]) -> None:
        self.path = path
        self.lines = lines
        self.seen: set[Any] = set()

    def rows(self, root: Any) -> Iterator[Row]:
        if root is None or root.id != "mapping" or "nlu" not in self._keys(root):
            raise DataError(f"{self.path} has no key 'nlu'; of YAML files, only Rasa's training data can be read")
        others = 0
        for entry in self._content(self._keys(root)["nlu"], "sequence"):
            keys = self._keys(entry)
            if "intent" not in keys and keys.keys() & {"synonym", "regex", "lookup"}:
                others += 1
                continue
            if not keys.keys() >= {"intent", "examples"}:
                raise self._fault(entry, "expected the keys intent and examples")
            label = self._content(keys["intent"], "scalar")
            for line, text in self._examples(keys["examples"]):
                yield Row(f"line {line}", [_ENTITY.sub(r"\1", text), label])
        if others:
            logging.getLogger("fastproto").info(f"{self.path}: {others} synonyms, regexes and lookups are not read")

    def _examples(self, node: Any) -> Iterator[tuple[int, str]]:
        """They are one block of lines that start with a dash, or a list."""
        if node in self.seen:  # nested aliases could make a small file hold billions of examples
            raise self._fault(node, "these examples are used again through an alias, which is not supported")
        self.seen.add(node)
        if node.id == "sequence":
            for item in node.value:
                text = self._keys(item).get("text", item) if item.id == "mapping" else item
                self._refuse_swallowed_examples(text)
                yield item.start_mark.line + 1, self._content(text, "scalar").rstrip("\n")
            return
        if node.id != "scalar" or node.style != "|":
            raise self._fault(node, "expected `examples: |`, and then a line for each example")
        for number, line in enumerate(node.value.split("\n"), node.start_mark.line + 2):
            if line.strip() and not line.lstrip().startswith("-"):
                raise DataError(f"{self.path}, line {number}: an example must start with a dash")
            if line.strip():
                yield number, line.strip()[1:].strip()

    def _refuse_swallowed_examples(self, node: Any) -> None:
        """YAML joins all lines between two quotes into one text."""
        if node.id == "scalar" and node.style in ("'", '"'):
            later_lines = self.lines[node.start_mark.line + 1 : node.end_mark.line + 1]
            if any(line.lstrip().startswith("- ") for line in later_lines):
                raise self._fault(node, "a quote here makes one example of several; list them under `examples: |`")

    def _keys(self, node: Any) -> dict[str, Any]:
        keys = {}
        for key, value in self._content(node, "mapping"):
            if self._content(key, "scalar") in keys:
                raise self._fault(key, f"the key {key.value!r} occurs twice, and one value would be lost")
            keys[key.value] = value
        return keys

    def _content(self, node: Any, kind: str) -> Any:
        if node.id != kind:
            raise self._fault(node, f"expected a YAML {kind}, and found a {node.id}")
        return node.value

    def _fault(self, node: Any, problem: str) -> DataError:
        return DataError(f"{self.path}, line {node.start_mark.line + 1}: {problem}")
