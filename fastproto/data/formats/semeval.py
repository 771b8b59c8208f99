"""SemEval-2010 style text: an id and a quoted sentence, then a label line, then an optional `Comment:` line.

A file of queries may have the sentences alone.
"""

import re
from dataclasses import replace

from fastproto.data.examples import Example
from fastproto.data.formats.file import DataFile
from fastproto.data.source import DataError
from fastproto.data.tokenizer import ENTITY_TAG, tagged_example

# The id is followed by a tab, or by spaces where an editor replaced it. Quotes inside the sentence are not escaped.
_SENTENCE = re.compile(r'\S+\s+["“](?P<quoted>.*)["”]|\d+\t(?P<bare>[^"“].*)')
_OPENING = re.compile(r'\d+\s+["“]')
_ID_AND_TAB = re.compile(r"\d+\t")


def _is_comment(line: str) -> bool:
    return line.lower().startswith("comment:")


def recognises(file: DataFile) -> bool:
    """The second line tells this from a table, in which it would look like the first."""
    lines = [line for line in file.filled_top if not _is_comment(line)]
    if not file.options.header or not lines or lines[0].count("\t") > 1:
        return False
    first, second, *_ = [*lines, ""]
    if not (_SENTENCE.fullmatch(first) or _OPENING.match(first)):
        return False
    has_tags = ENTITY_TAG.search(first) is not None
    if file.options.labelled:
        return has_tags or not re.search('[\t"]', second)
    # A query such as 'He said "no"' is no evidence, and the query after it must not be taken for its label.
    has_id = any(map(str.isdigit, first.split()[0]))
    alternates = all(map(_SENTENCE.fullmatch, lines[::2])) and not any(map(_SENTENCE.fullmatch, lines[1::2]))
    has_layout = _ID_AND_TAB.match(first) or len(lines) < len(file.filled_top)
    return has_id and bool(has_tags or (alternates and has_layout and second))


def is_plain(file: DataFile) -> bool:
    """An id and a quoted sentence alone could be a table's row."""
    has_marks = ENTITY_TAG.search(file.filled_top[0]) or any(map(_is_comment, file.filled_top[:3]))
    return bool(has_marks) and recognises(file)


def read(file: DataFile) -> list[Example]:
    path = file.path
    file.options.check_splits(path, [])
    top = [line for line in file.filled_top if not _is_comment(line)]
    has_labels = file.options.labelled or (
        len(top) > 1 and not _SENTENCE.fullmatch(top[1]) and not _OPENING.match(top[1])
    )
    examples = []
    lines = ((place, line.strip()) for place, line in file.filled_lines())
    for place, line in lines:
        if _is_comment(line):
            continue
        match = _SENTENCE.fullmatch(line)
        if match is None and _OPENING.match(line):
            raise DataError(f"{path}, {place}: the line must end with the sentence's closing quote")
        if match is None:
            raise DataError(f"{path}, {place}: expected an id, a tab and a quoted sentence; got {line[:60]!r}")
        label = next(lines, ("", ""))[1] if has_labels else ""
        if has_labels and (not label or _is_comment(label) or _SENTENCE.fullmatch(label)):
            raise DataError(f"{path}, {place}: the sentence is not followed by a label")
        sentence = match["quoted"] or match["bare"] or ""
        try:
            examples.append(replace(tagged_example(sentence, label), original=sentence))
        except ValueError as error:
            raise DataError(f"{path}, {place}: {error}") from None
    return examples
