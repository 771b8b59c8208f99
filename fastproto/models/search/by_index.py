"""Many episodes of a prototypical network on one set of rows, answered from their row numbers."""

from typing import NamedTuple

from torch import Tensor

from fastproto.models.heads.mean import ProtoHead
from fastproto.models.model import Encoded, Model
from fastproto.ops.layers.nearest_means import indexed_rows, is_worth_indexing, nearest_means
from fastproto.ops.quantised_prototypes import QuantisedPrototypes

_SCORING_METHODS = ("prepare_groups", "prepare_encoded", "as_query")


class IndexedRows(NamedTuple):
    rows: QuantisedPrototypes

    @classmethod
    def of(cls, model: Model, encoded: Encoded, rows_asked_for: int, way: int) -> "IndexedRows | None":
        """None unless the model scores by `ProtoHead` alone, and the episodes ask for enough rows to gain by it."""
        scores_by_head = all(getattr(type(model), name) is getattr(Model, name) for name in _SCORING_METHODS)
        if not scores_by_head or type(getattr(model, "head", None)) is not ProtoHead:
            return None
        vectors = model.vectors_in(encoded)
        rows = indexed_rows(vectors) if is_worth_indexing(vectors, rows_asked_for, way) else None
        return None if rows is None else cls(rows)

    def answer(
        self, shots: Tensor, mask: Tensor | None, queries: Tensor, truth: Tensor, k: int
    ) -> tuple[Tensor, Tensor]:
        """Each query's best class, and whether its true class is among the k best."""
        return nearest_means(self.rows, shots if mask is None else shots.where(mask, -1), queries, truth, k)
