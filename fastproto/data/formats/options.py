"""What the user says about a file."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fastproto.arguments import argument
from fastproto.data.text import DataError, PathLike

TEXT_NAMES = ["text", "sentence", "utterance", "query", "question", "message", "review", "content", "tweet", "document"]
TEXT_NAMES += ["文本", "内容", "句子", "텍스트", "문장", "내용"]
LABEL_NAMES = ["label", "category", "intent", "class", "target", "topic", "relation", "tag"]
LABEL_NAMES += ["标签", "类别", "分类", "라벨", "레이블", "분류"]


def plain(name: str) -> str:
    """The form in which the names of columns and splits are compared."""
    return " ".join(name.casefold().replace("_", " ").split())


def is_one_of(name: str, usual_names: Sequence[str]) -> bool:
    """In the singular or the plural."""
    name = plain(name)
    return name in usual_names or name.removesuffix("s") in usual_names


def listed(names: Sequence[str]) -> str:
    """For a message, which must stay short."""
    return ", ".join(repr(name[:40]) for name in names[:20]) + (", ..." if len(names) > 20 else "")


@dataclass(frozen=True)
class ReadOptions:
    text_column: str | None = None
    label_column: str | None = None
    split: str | None = None  # names, joined by commas
    header: bool = True
    labelled: bool = True  # false for queries
    split_argument: str = "split"  # where `split` came from, for messages

    @property
    def splits(self) -> list[str]:
        return [plain(name) for name in (self.split or "").split(",") if name.strip()]

    def is_column_name(self, cell: str) -> bool:
        """Whether a cell holds the name of a column that the user gave, or a usual one."""
        given = [plain(column) for column in (self.text_column, self.label_column) if column and not column.isdigit()]
        return plain(cell) in given or is_one_of(cell, TEXT_NAMES + LABEL_NAMES)

    def check_splits(self, path: PathLike, found: Iterable[str]) -> None:
        """Raises unless every wanted split is among those that the file has."""
        names = list(dict.fromkeys(map(plain, found)))
        for split in self.splits:
            if split not in names:
                others = listed(names) if names else f"none, so leave out {argument(self.split_argument)}"
                raise DataError(f"{path} has no split {split!r}; it has {others}")
