"""The cases of `emd`. It has a kernel in C++ alone, so it stands apart from those that every back end runs."""

from typing import Any

from fastproto.diagnostics.cases import Sizes, Spec, grid


class Transport(Spec):
    def make(self, sizes: Sizes | None = None, *args: Any, **options: Any) -> list[Any]:
        """Masses are positive."""
        cost, *masses = super().make({**(sizes or self.sizes[0]), "D": 1}, *args, **options)
        return [cost, *(x if x is None else x.abs() + 0.1 for x in masses)]


EMD = Transport(
    "emd",
    {"cost": "TS", "row_mass": "?T", "column_mass": "?S"},
    grid("TS", (7, 5), (1, 1), (25, 25), (3, 50), (70, 2)),
    grid("TS", (70, 130)),
)
