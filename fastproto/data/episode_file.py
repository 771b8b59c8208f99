"""FewRel's file of test episodes: a JSON list with an object for each query.

`meta_train` holds a list of sentences for each class, and `meta_test` the query. `relation` may name the classes. Files
that fastproto writes also have the `answer`: the class's position from 0, or −1 for none of the above.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fastproto.arguments import argument
from fastproto.data.examples import Example
from fastproto.data.formats.fewrel import fewrel_row
from fastproto.data.formats.file import DataFile
from fastproto.data.formats.options import ReadOptions
from fastproto.data.formats.relations import fewrel
from fastproto.data.source import DataError, PathLike
from fastproto.data.writing import text_file

NONE_OF_THE_ABOVE = -1


class Question(NamedTuple):
    """One query with its support, as row numbers."""

    support: list[list[int]]
    query: int
    classes: list[str] | None
    answer: int | None


def read_episodes(path: PathLike) -> tuple[list[Example], list[Question]]:
    """The different sentences, and the episodes. All episodes must have the same numbers of classes and shots."""
    file = DataFile(path, ReadOptions())
    may_be_json = not file.is_folder and file.extension in ("", ".json", ".txt")
    is_json = may_be_json and (file.extension == ".json" or file.starts_like_json)
    entries = file.document if is_json else None
    if not isinstance(entries, list) or not entries or not _is_episode(entries[0]):
        raise DataError(
            f"{path} is no list of episodes with meta_train and meta_test; other queries need "
            f"{argument('classifier')} or {argument('support')}"
        )
    row_of: dict[Example, int] = {}
    questions: list[Question] = []
    for number, entry in enumerate(entries, 1):
        try:
            question = _question(entry, row_of)
            first = questions[0] if questions else question
            if list(map(len, question.support)) != [len(first.support[0])] * len(first.support):
                raise ValueError(f"it must have {len(first.support)} classes of {len(first.support[0])} sentences each")
        except ValueError as error:
            raise DataError(f"{path}, episode {number}: {error}") from None
        questions.append(question)
    return list(row_of), questions


def _is_episode(entry: Any) -> bool:
    return isinstance(entry, dict) and {"meta_train", "meta_test"} <= entry.keys()


def _question(entry: Any, row_of: dict[Example, int]) -> Question:
    """Adds new sentences to `row_of`."""

    def row(sentence: Any) -> int:
        return row_of.setdefault(fewrel.example(sentence if isinstance(sentence, dict) else {}, ""), len(row_of))

    if not _is_episode(entry):
        raise ValueError("it must be an object with meta_train and meta_test")
    classes = entry["meta_train"]
    if not isinstance(classes, list) or not classes or not all(isinstance(x, list) and x for x in classes):
        raise ValueError("meta_train must hold a list of sentences for each class")
    names = entry.get("relation")
    if names is not None and not (isinstance(names, list) and [type(x) for x in names] == [str] * len(classes)):
        raise ValueError(f"relation must name its {len(classes)} classes")
    answer = entry.get("answer")
    if answer is not None and not (type(answer) is int and NONE_OF_THE_ABOVE <= answer < len(classes)):
        raise ValueError(f"answer must be a whole number from -1 to {len(classes) - 1}")
    return Question([list(map(row, shots)) for shots in classes], row(entry["meta_test"]), names, answer)


def sentence_json(example: Example) -> str:
    return json.dumps(fewrel_row(example))


def write_episodes(path: PathLike, sentences: Sequence[str], questions: Iterable[Question]) -> None:
    """`sentences` holds the `sentence_json` of each row, since a sentence is in many episodes."""
    with text_file(path) as file:
        for number, question in enumerate(questions):
            classes = (f"[{', '.join(sentences[row] for row in shots)}]" for shots in question.support)
            file.write(",\n" if number else "[")
            file.write(f'{{"meta_train": [{", ".join(classes)}], "meta_test": {sentences[question.query]}, ')
            file.write(f'"relation": {json.dumps(question.classes)}, "answer": {question.answer}}}')
        file.write("]\n")
