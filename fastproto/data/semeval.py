"""SemEval-2010 style text: an id and a quoted sentence, then a label line, then an optional `Comment:` line."""

import re
from collections.abc import Iterable

from fastproto.data.examples import Example, Span
from fastproto.data.text import DataError, PathLike

# The id is followed by a tab, or by spaces where an editor replaced it. Quotes inside the sentence are not escaped.
_SENTENCE = re.compile(r'\S+\s+["“](?P<quoted>.*)["”]|\d+\t(?P<bare>[^"“].*)')
_OPENING = re.compile(r'\d+\s+["“]')
TAG = re.compile(r"(</?e[12]>)", re.IGNORECASE)


def is_sentence_line(line: str) -> bool:
    return _SENTENCE.fullmatch(line) is not None


def is_semeval(first: str, second: str) -> bool:
    """By the first two lines that are not blank. In a table, the second would look like the first."""
    opens = is_sentence_line(first) or _OPENING.match(first) is not None
    return _is_comment(first) or (opens and (bool(TAG.search(first)) or not re.search('[\t"]', second)))


def _is_comment(line: str) -> bool:
    return line.lower().startswith("comment:")


def parse_semeval(path: PathLike, lines: Iterable[str]) -> list[Example]:
    examples = []
    filled = ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())
    for number, line in filled:
        if _is_comment(line):
            continue
        match = _SENTENCE.fullmatch(line)
        if match is None and _OPENING.match(line):
            raise DataError(f"{path}, line {number}: the line must end with the sentence's closing quote")
        if match is None:
            raise DataError(f"{path}, line {number}: expected an id, a tab and a quoted sentence; got {line[:60]!r}")
        _, label = next(filled, (0, ""))
        if not label or _is_comment(label) or is_sentence_line(label):
            raise DataError(f"{path}, line {number}: the sentence is not followed by a label")
        try:
            examples.append(tagged_example(match["quoted"] or match["bare"] or "", label))
        except ValueError as error:
            raise DataError(f"{path}, line {number}: {error}") from None
    return examples


def tagged_example(sentence: str, label: str) -> Example:
    tokens: list[str] = []
    tags: dict[str, int] = {}
    for i, part in enumerate(TAG.split(sentence)):
        if i % 2 == 0:
            tokens += part.split()
        elif part.lower() in tags:
            raise ValueError(f"{part} occurs twice")
        else:
            tags[part.lower()] = len(tokens)
    return Example(tuple(tokens), label, _span(tags, "e1"), _span(tags, "e2"))


def _span(tags: dict[str, int], name: str) -> Span | None:
    opening, closing = f"<{name}>", f"</{name}>"
    if (opening in tags) != (closing in tags):
        raise ValueError(f"{closing if opening in tags else opening} is missing")
    return (tags[opening], tags[closing]) if opening in tags else None
