"""Guesses the classes of unlabelled rows, for fine-tuning to learn from."""

import math

import numpy as np
import torch
from torch import Tensor

from fastproto.classifier.pool import Pool
from fastproto.classifier.pool_regression import MOST_CELLS, PooledSupport, PoolRegression
from fastproto.classifier.windows import encode_shots
from fastproto.data.examples import Examples
from fastproto.models import Model
from fastproto.models.model import Encoded
from fastproto.scoring.folds import Fold
from fastproto.scoring.held_out import Shots
from fastproto.scoring.identity import identities_of

_TRUSTED = 0.6  # the share of the candidates that is learnt from
_MOST_ROWS_AN_EPOCH = 1000
_ROWS_A_SHOT = 2  # in an epoch


class Guesser:
    """Works on a sample of the pool, since each row of it has to be encoded again half-way.

    Attributes:
        candidates: the rows of that sample.
        classes: the latest guess for each.
    """

    classes: Tensor
    _trusted: Tensor

    def __init__(self, pool: Pool, unlabelled: Examples, shots: Shots) -> None:
        digests, rows = np.unique(identities_of(unlabelled).loose, return_index=True)
        self.candidates = [unlabelled[row] for row in rows[digests.searchsorted(pool.digests[:MOST_CELLS])].tolist()]
        self.regression = PoolRegression(shots, pool.vectors[:MOST_CELLS])
        self._trusted_count = math.ceil(_TRUSTED * len(self.candidates))
        self.rows_an_epoch = min(self._trusted_count, _ROWS_A_SHOT * len(shots.classes), _MOST_ROWS_AN_EPOCH)

    def encode_again(self, model: Model, shots: Encoded) -> None:
        vectors = model.vectors_in(encode_shots(model, self.candidates)).cpu()
        self.regression = PoolRegression(self.regression.shots._replace(encoded=shots), vectors)

    def guess(self, fold: Fold | None) -> None:
        """By the shots that the fold keeps. The guesses that lead the next class by most are trusted."""
        support = PooledSupport(self.regression.solution(fold), torch.device("cpu"))
        logits, classes = support.topk((self.regression.cells,), 2)
        self.classes = classes[:, 0]
        self._trusted = (logits[:, 0] - logits[:, 1]).topk(self._trusted_count).indices

    def draw(self) -> Tensor:
        """The places among the candidates of one epoch's rows. Each class has about the same chance."""
        classes = self.classes[self._trusted]
        return self._trusted[torch.multinomial(1 / classes.bincount()[classes], self.rows_an_epoch)]
