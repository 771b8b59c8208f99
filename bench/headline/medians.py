"""Reads the Markdown tables that a study prints, and takes each figure's median over its runs."""

import itertools
import statistics
from typing import NamedTuple

Table = list[dict[str, str]]  # each row's cells, by their headings


def tables_in(text: str) -> list[Table]:
    tables = []
    for is_table, lines in itertools.groupby(text.splitlines(), lambda line: line.startswith("|")):
        if is_table:
            headings, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
            tables.append([dict(zip(headings, row, strict=True)) for row in rows])
    return tables


def rounded(value: float) -> str:
    """To two digits or to a whole number, which is as much as repeats from run to run."""
    return f"{value:,.0f}" if value >= 9.95 else f"{value:#.2g}"


class Row(NamedTuple):
    """One row of a table, as each run printed it."""

    runs: tuple[dict[str, str], ...]

    def text(self, heading: str) -> str:
        return self.runs[0][heading]

    def values(self, heading: str) -> list[float]:
        return [float(run[heading].rstrip("×")) for run in self.runs]

    def median(self, heading: str) -> float:
        return statistics.median(self.values(heading))

    def figure(self, heading: str) -> str:
        return rounded(self.median(heading))

    def megabytes(self, heading: str) -> str:
        """A dash means that some run could not measure them."""
        return "–" if any(run[heading] == "–" for run in self.runs) else f"{self.median(heading):,.0f}"

    def ratio(self, heading: str) -> str:
        return f"{self.figure(heading)}×"

    def ratio_and_range(self, heading: str) -> str:
        values = self.values(heading)
        return f"{self.ratio(heading)} ({rounded(min(values))}–{rounded(max(values))})"


def rows_of(runs: list[Table]) -> list[Row]:
    return [Row(row) for row in zip(*runs, strict=True)]
