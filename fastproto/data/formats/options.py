"""What the user says about a file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fastproto.arguments import argument, check_at_least
from fastproto.data.formats.tables.names import listed, plain
from fastproto.data.source import DataError, PathLike

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


@dataclass(frozen=True)
class ReadOptions:
    """The first fields are the arguments of `read_examples`."""

    text_column: str | int | None = None
    label_column: str | int | None = None
    split: str | None = None  # names, joined by commas
    header: bool = True
    labelled: bool = True  # false for queries
    vector_column: str | int | None = None
    format: str | None = None
    separator: str | None = None
    skip_rows: int = 0
    encoding: str | None = None
    keep_columns: tuple[str, ...] = ()  # of a table of queries, which then come as `WithCells`
    allows_empty_queries: bool = True  # a file may have them, but a table in memory is easily mended
    prefix: str = ""  # of this file's own arguments, such as "support_"
    # The options that were given for several files at once, each with the argument that sets it for one file alone.
    shared: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_at_least(0, **{self.prefix + "skip_rows": self.skip_rows})
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ValueError(f"{self.argument('separator')} must be one character, or tab; got {self.separator!r}")

    @property
    def delimiter(self) -> str | None:
        return self.separator and _SEPARATOR_NAMES.get(self.separator, self.separator)

    @property
    def splits(self) -> list[str]:
        return [plain(name) for name in (self.split or "").split(",") if name.strip()]

    def argument(self, option: str, value: Any = None) -> str:
        """How the user sets an option for this file."""
        return argument(self.prefix + option, value)

    def is_given_name(self, cell: str) -> bool:
        """Whether the user gave this as the name of a column."""
        given = [str(column) for column in (self.text_column, self.label_column, self.vector_column) if column]
        return any(plain(cell) == plain(name) for name in given if not name.isdigit())

    def check_splits(self, path: PathLike, found: Iterable[str]) -> None:
        """Raises unless every wanted split is among those that the file has."""
        names = list(dict.fromkeys(map(plain, found)))
        for split in self.splits:
            if split not in names:
                others = listed(names) if names else f"none, so leave out {self.argument('split')}"
                raise DataError(f"{path} has no split {split!r}; it has {others}")

    def chosen_splits(self, path: PathLike, found: Iterable[str], kind: str = "splits") -> list[str]:
        """The wanted ones among a file's parts. If there are several, the user has to choose."""
        names = list(found)
        self.check_splits(path, names)
        if len(names) > 1 and not self.splits:
            raise DataError(f"{path} has the {kind} {', '.join(names[:20])}; choose with {self.argument('split')}")
        return [name for name in names if not self.splits or plain(name) in self.splits]
