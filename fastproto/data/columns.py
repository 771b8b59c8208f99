"""Which column of a table holds the text, which the label, and which rows are wanted."""

import itertools
import logging
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from fastproto.data.text import DataError, PathLike

Row = tuple[str, list[str]]  # where it is, as in "line 7", and its cells

_TEXT = ["text", "sentence", "utterance", "query", "question", "message", "review", "content", "tweet", "document"]
_TEXT += ["文本", "内容", "句子", "텍스트", "문장", "내용"]
_LABEL = ["label", "category", "intent", "class", "target", "topic", "relation", "tag"]
_LABEL += ["标签", "类别", "分类", "라벨", "레이블", "분류"]
_SAMPLE = 1000


def plain(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


@dataclass(frozen=True)
class Layout:
    """What the user says about a file."""

    text_column: str | None = None
    label_column: str | None = None
    split: str | None = None  # names, joined by commas
    header: bool = True
    labelled: bool = True
    split_flag: str = "--split"  # for messages

    @property
    def splits(self) -> list[str]:
        return [plain(name) for name in (self.split or "").split(",") if name.strip()]

    def is_known(self, name: str) -> bool:
        """Whether a cell is likely to be the name of a column."""
        given = [plain(column) for column in (self.text_column, self.label_column) if column and not column.isdigit()]
        name = plain(name)
        return name in given or any(name in (known, known + "s") for known in _TEXT + _LABEL)

    def check_splits(self, path: PathLike, found: Iterable[str]) -> None:
        names = list(dict.fromkeys(map(plain, found)))
        for split in self.splits:
            if split not in names:
                others = f"it has {_listed(names)}" if names else f"it has none, so leave out {self.split_flag}"
                raise DataError(f"{path} has no split {split!r}; {others}")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20]) + ", ..." * (len(names) > 20)


def _named(path: PathLike, names: list[str], wanted: str, flag: str) -> int:
    found = [i for i, name in enumerate(names) if name == wanted.strip()]
    found = found or [i for i, name in enumerate(names) if plain(name) == plain(wanted)]
    if len(found) > 1:
        raise DataError(f"{path} has {len(found)} columns named {wanted!r}; give {flag} the number of one")
    if not found and not (wanted.isdecimal() and 1 <= int(wanted) <= len(names)):
        raise DataError(f"{path} has no column {wanted!r} ({flag}); it has {_listed(names)}")
    return found[0] if found else int(wanted) - 1


def _by_name(names: list[str], free: list[int], known: list[str], hints: Sequence[str] = ()) -> list[int]:
    """The columns with one of these names, or else those whose name holds one."""
    whole = [i for i in free if any(plain(names[i]) in (name, name + "s") for name in known)]
    first = [i for i in whole if plain(names[i]) == known[0]]
    return first or whole or [i for i in free if set(re.findall(r"\w+", plain(names[i]))) & {*known, *hints}]


def _choose(path: PathLike, names: list[str], sample: list[list[str]], layout: Layout) -> tuple[int, int | None]:
    text = None if layout.text_column is None else _named(path, names, layout.text_column, "--text-column")
    label = None
    if layout.labelled and layout.label_column is not None:
        label = _named(path, names, layout.label_column, "--label-column")
    if text is not None and text == label:
        raise DataError(f"{path}: --text-column and --label-column are both {names[text]!r}")
    values = [[cells[i] for cells in sample if i < len(cells) and cells[i]] for i in range(len(names))]
    free = [i for i in range(len(names)) if (values[i] or layout.is_known(names[i])) and i not in (text, label)]
    labels = [label] if label is not None else _by_name(names, free, _LABEL, ["code"])
    guessed = text is None or (layout.labelled and label is None)

    def only(found: list[int], what: str) -> int:
        if len(found) != 1:
            hint = (
                f"name it with --{what}-column"
                if len(names) > 1 or what == "text"
                else "is the separator a comma, semicolon, tab or |?"
            )
            raise DataError(f"{path}: cannot tell which column holds the {what}, of {_listed(names)}; {hint}")
        return found[0]

    if text is None:
        texts = [i for i in free if labels != [i]] or free
        lengths = {i: sum(sum(c.isalpha() for c in value[:200]) for value in values[i]) for i in texts}
        wordy = [i for i in texts if 2 * lengths[i] > max(lengths.values())]
        text = only(_by_name(names, texts, _TEXT) or wordy, "text")
    if layout.labelled:
        others = [i for i in free if i != text and plain(names[i]) != "split"]
        repeating = [i for i in others if 1 < len(set(values[i])) <= len(sample) * 0.75 < len(values[i])]
        label = only([i for i in labels if i != text] or (others if len(others) == 1 else repeating), "label")
        if layout.header and not layout.is_known(names[label]) and names[label] in values[label]:
            raise DataError(f"{path}: the first row looks like data, not names of columns; if so, pass --no-header")
    if guessed and len(names) > 1:
        chosen = f"text from column {names[text]!r}" + ("" if label is None else f", labels from {names[label]!r}")
        logging.getLogger("fastproto").info(f"{path}: {chosen}")
    return text, label


def texts_and_labels(
    path: PathLike, names: list[str], rows: Iterable[Row], layout: Layout
) -> Iterator[tuple[str, str, str]]:
    """Each wanted row's place, text and label. A column named `split` tells which rows are wanted."""
    rows = iter(rows)
    sample = list(itertools.islice(rows, _SAMPLE))
    if not sample:
        raise DataError(f"{path} has a header and no rows")
    text, label = _choose(path, names, [cells for _, cells in sample], layout)
    split = next((i for i, name in enumerate(names) if plain(name) == "split"), None) if layout.splits else None
    wanted, splits, header = layout.splits, dict[str, None](), list(map(plain, names))
    if split is None:
        layout.check_splits(path, [])
    for place, cells in itertools.chain(sample, rows):
        if any(cells[len(names) :]):
            raise DataError(
                f"{path}, {place}: {len(cells)} cells, where the header has {len(names)}; put quotes round a text "
                "that holds the separator"
            )
        cells = cells + [""] * (len(names) - len(cells))
        if (
            layout.header
            and len(names) > 1
            and plain(cells[text]) == header[text]
            and list(map(plain, cells)) == header
        ):
            warnings.warn(f"{path}, {place} repeats the header, and is left out", stacklevel=2)
            continue
        if split is not None:
            splits[cells[split]] = None
            if plain(cells[split]) not in wanted:
                continue
        if label is not None and not (cells[text] and cells[label]):
            raise DataError(
                f"{path}, {place}: the {'label' if cells[text] else 'text'} is empty; fill in or delete the row"
            )
        yield place, cells[text], "" if label is None else cells[label]
    if split is not None:
        layout.check_splits(path, splits)
