"""SemEval-2010 style text: an id and a quoted sentence, then a label line, then an optional `Comment:` line."""

import re

from fastproto.data.examples import Example
from fastproto.data.formats.file import DataFile
from fastproto.data.formats.options import ReadOptions
from fastproto.data.text import DataError
from fastproto.data.tokenizer import ENTITY_TAG, tagged_example

# The id is followed by a tab, or by spaces where an editor replaced it. Quotes inside the sentence are not escaped.
_SENTENCE = re.compile(r'\S+\s+["“](?P<quoted>.*)["”]|\d+\t(?P<bare>[^"“].*)')
_OPENING = re.compile(r'\d+\s+["“]')


def _is_comment(line: str) -> bool:
    return line.lower().startswith("comment:")


def recognises(file: DataFile, options: ReadOptions) -> bool:
    """The second line tells this from a table, in which it would look like the first."""
    if not options.header:
        return False
    first = file.first_line
    is_sentence = _SENTENCE.fullmatch(first) or _OPENING.match(first)
    is_no_table = ENTITY_TAG.search(first) or not re.search('[\t"]', file.second_line)
    return _is_comment(first) or bool(is_sentence and is_no_table)


def read(file: DataFile, options: ReadOptions) -> list[Example]:
    path = file.path
    options.check_splits(path, [])
    examples = []
    filled = ((number, line.strip()) for number, line in enumerate(file.lines, 1) if line.strip())
    for number, line in filled:
        if _is_comment(line):
            continue
        match = _SENTENCE.fullmatch(line)
        if match is None and _OPENING.match(line):
            raise DataError(f"{path}, line {number}: the line must end with the sentence's closing quote")
        if match is None:
            raise DataError(f"{path}, line {number}: expected an id, a tab and a quoted sentence; got {line[:60]!r}")
        _, label = next(filled, (0, ""))
        if not label or _is_comment(label) or _SENTENCE.fullmatch(label):
            raise DataError(f"{path}, line {number}: the sentence is not followed by a label")
        try:
            examples.append(tagged_example(match["quoted"] or match["bare"] or "", label))
        except ValueError as error:
            raise DataError(f"{path}, line {number}: {error}") from None
    return examples
