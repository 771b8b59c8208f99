"""One state of a fitted classifier. A change makes a new one, so a call that holds one never sees half a change."""

import copy
import dataclasses
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from fastproto.classifier.contents import Contents
from fastproto.classifier.decisions import Decisions
from fastproto.classifier.prepared import PreparedClassifier
from fastproto.classifier.windows import encode_queries
from fastproto.data.examples import Examples
from fastproto.models.batches import first_tensor, tensors_of, with_tensors
from fastproto.models.encoders.cache import storing
from fastproto.models.model import Encoded
from fastproto.scoring.encoding import encode_examples


class Snapshot:
    """It is prepared on first use, so that a run of `partial_fit` prepares once.

    Args:
        decisions: None leaves them to leave-one-out.
        solved: what the head solved for these contents and decisions before they were saved.
    """

    def __init__(
        self,
        contents: Contents,
        decisions: Decisions | None,
        shortlist: int | None,
        solved: Mapping[str, Tensor] | None = None,
        prepared: PreparedClassifier | None = None,
    ) -> None:
        self.contents = contents
        self.shortlist = shortlist
        self._decisions = decisions
        self._solved = solved
        self._prepared = prepared
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.contents, self.known_decisions, self.shortlist)

    @property
    def known_decisions(self) -> Decisions | None:
        return self._prepared.known_decisions if self._prepared else self._decisions

    def prepared(self) -> PreparedClassifier:
        with self._lock:
            if self._prepared is None:
                self._prepared = PreparedClassifier(self.contents, self._decisions, self.shortlist, self._solved)
            return self._prepared

    def calibrated(self, decisions: Decisions) -> "Snapshot":
        """With another calibration of the same head."""
        prepared = copy.copy(self.prepared())
        prepared.known_decisions = decisions
        return Snapshot(self.contents, decisions, self.shortlist, prepared=prepared)

    def encoded(
        self, queries: Examples, progress: bool = False, is_cached: bool = False, rows: Sequence[int] | None = None
    ) -> Encoded:
        """`rows` are the numbers that an error names the queries by."""
        model = self.contents.source.model
        with storing(is_cached):
            if self.contents.reads_whole:
                query = encode_queries(model, queries, self._best_logits, progress, rows)
            else:
                query = encode_examples(model, queries, progress)
        self._take_form_of(query)
        return query

    def _best_logits(self, windows: Encoded) -> Tensor:
        self._take_form_of(windows)
        logits, _ = self.prepared().support.topk(windows, 1)
        return logits[:, 0]

    def _take_form_of(self, query: Encoded) -> None:
        """A file holds bare tensors, where a model may want the fields that its `encode` gives."""
        held = self.contents.encoded
        if type(held) is not type(query):
            tensors = [x.to(first_tensor(query).device) for x in tensors_of(held)]
            self.contents = dataclasses.replace(self.contents, encoded=with_tensors(query, tensors))
