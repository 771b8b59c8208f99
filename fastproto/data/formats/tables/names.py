"""The usual names of columns."""

import re
from collections.abc import Sequence

TEXT_NAMES = ["text", "sentence", "utterance", "query", "question", "message", "review", "content", "tweet", "document"]
TEXT_NAMES += ["文本", "内容", "句子", "텍스트", "문장", "내용"]
LABEL_NAMES = ["label", "category", "intent", "class", "target", "topic", "relation", "tag"]
LABEL_NAMES += ["标签", "类别", "分类", "라벨", "레이블", "분류"]
VECTOR_NAMES = ["embedding", "vector", "feature", "emb", "vec"]
# A column with such a name is never the text, unless the user says so.
BOOKKEEPING_NAMES = ["id", "uuid", "index", "idx", "file", "filename", "path", "url", "date", "time", "split"]
# These help to tell a header from data, and say nothing of the column's role.
OTHER_NAMES = ["body", "subject", "title", "description", "comment", "input", "name", "type", "code", "sentiment"]
# The other names are also everyday words, which may be a whole query or a label.
PLAINEST_NAMES = [
    "text",
    "sentence",
    "utterance",
    "label",
    "category",
    "intent",
    "id",
    "文本",
    "标签",
    "텍스트",
    "라벨",
]


def plain(name: str) -> str:
    """The form in which the names of columns and splits are compared."""
    return " ".join(name.casefold().replace("_", " ").split())


def is_one_of(name: str, usual_names: Sequence[str]) -> bool:
    """In the singular or the plural."""
    name = plain(name)
    return name in usual_names or name.removesuffix("s") in usual_names


def is_usual_name(name: str) -> bool:
    return is_one_of(name, TEXT_NAMES + LABEL_NAMES + VECTOR_NAMES + BOOKKEEPING_NAMES + OTHER_NAMES)


def words_of(name: str) -> list[str]:
    return re.findall(r"\w+", plain(name))


def listed(names: Sequence[str]) -> str:
    """For a message, which must stay short."""
    return ", ".join(repr(name[:40]) for name in names[:20]) + (", ..." if len(names) > 20 else "")
