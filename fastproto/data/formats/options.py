"""What the user says about a file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fastproto.arguments import argument, check_at_least
from fastproto.data.formats.tables.names import listed, plain
from fastproto.data.source import DataError, PathLike

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_CHOICES = {"quoting": ("csv", "none"), "label_case": ("keep", "ignore")}


class ColumnNames(NamedTuple):
    """The columns that a table's examples come from. One that is not read, or has no name, is None."""

    text: str | tuple[str, ...] | None = None  # a tuple, if the text is joined from several
    label: str | None = None
    vector: str | None = None

    @property
    def texts(self) -> tuple[str, ...]:
        return _one_or_several(self.text)


def _one_or_several(columns: Any) -> tuple[str, ...]:
    if columns is None:
        return ()
    return (
        tuple(map(str, columns)) if isinstance(columns, Iterable) and not isinstance(columns, str) else (str(columns),)
    )


NO_COLUMNS = ColumnNames()


@dataclass(frozen=True)
class ReadOptions:
    """The first fields are the arguments of `read_examples`."""

    text_column: str | int | Sequence[str | int] | None = None
    label_column: str | int | None = None
    split: str | None = None  # names, joined by commas
    header: bool = True
    labelled: bool = True  # false for queries
    vector_column: str | int | None = None
    format: str | None = None
    separator: str | None = None
    skip_rows: int = 0
    encoding: str | None = None
    quoting: str | None = None
    label_case: str | None = None
    ignore_entities: bool = False
    # The columns of an earlier table. They are read where this one has them, and the user names no others.
    remembered: ColumnNames = NO_COLUMNS
    on_columns: Callable[[ColumnNames], None] | None = None  # is told the columns of each table
    parts: tuple[str, ...] = ()  # the sheets, keys or subfolders among which `split` has already chosen
    keep_columns: tuple[str, ...] = ()  # of a table of queries, which then come as `WithCells`
    allows_empty_queries: bool = True  # a file may have them, but a table in memory is easily mended
    prefix: str = ""  # of this file's own arguments, such as "support_"
    # The options that were given for several files at once, each with the argument that sets it for one file alone.
    shared: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_at_least(0, **{self.prefix + "skip_rows": self.skip_rows})
        if self.text_column is not None and not self.text_columns:
            raise ValueError(f"{self.argument('text_column')} must name at least one column")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ValueError(f"{self.argument('separator')} must be one character, or tab; got {self.separator!r}")
        for option, choices in _CHOICES.items():
            if getattr(self, option) not in (None, *choices):
                raise ValueError(
                    f"{self.argument(option)} must be {' or '.join(choices)}; got {getattr(self, option)!r}"
                )

    @property
    def delimiter(self) -> str | None:
        return self.separator and _SEPARATOR_NAMES.get(self.separator, self.separator)

    @property
    def text_columns(self) -> tuple[str, ...]:
        return _one_or_several(self.text_column)

    @property
    def splits(self) -> list[str]:
        return [plain(name) for name in (self.split or "").split(",") if name.strip()]

    def argument(self, option: str, value: Any = None) -> str:
        """How the user sets an option for this file."""
        return argument(self.prefix + option, value)

    def is_given_name(self, cell: str) -> bool:
        """Whether the user gave this as the name of a column, now or for an earlier table."""
        others = self.label_column, self.vector_column, self.remembered.label, self.remembered.vector
        given = [str(column) for column in (*self.text_columns, *self.remembered.texts, *others) if column]
        return any(plain(cell) == plain(name) for name in given if not name.isdigit())

    def check_splits(self, path: PathLike, found: Iterable[str]) -> None:
        """Raises unless every wanted split is among those that the file has."""
        names = list(dict.fromkeys(map(plain, [*self.parts, *found])))
        for split in self.splits:
            if split not in names:
                others = listed(names) if names else f"none, so leave out {self.argument('split')}"
                raise DataError(f"{path} has no split {split!r}; it has {others}")

    def chosen_parts(
        self, path: PathLike, found: Iterable[str], kind: str = "splits"
    ) -> tuple[list[str], "ReadOptions"]:
        """The wanted ones among a file's parts, and the options for reading them.

        If there are several, the user has to choose. A wanted split that is no part may be in a part's column `split`.
        """
        names = list(found)
        chosen = names if len(names) == 1 else [name for name in names if plain(name) in self.splits]
        if not chosen:
            self.check_splits(path, names)
        if names and not chosen:
            raise self.unchosen_splits(path, names, kind)
        return chosen, replace(self, parts=tuple(names))

    def unchosen_splits(self, path: PathLike, names: Iterable[str], kind: str = "splits") -> DataError:
        shown = ", ".join(name[:40] or "''" for name in list(names)[:20])
        return DataError(f"{path} has the {kind} {shown}; choose with {self.argument('split')}")
