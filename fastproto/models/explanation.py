"""The attention weights behind a model's logits."""

from typing import NamedTuple

from torch import Tensor


class Explanation(NamedTuple):
    """A kind of attention that the model lacks is None. Padding and masked shots have the weight 0.

    Attributes:
        logits: (..., Q, N).
        instance: (..., Q, N, K), each shot's weight in the prototype that a query sees.
        feature: (..., N, D), each feature's weight in the distance to a class, in Proto-HATT and HAPN.
        support_words, query_words: (..., N, K, T) and (..., Q, T), each token's weight in its sentence, in HAPN.
        cross: (..., Q, N, T, K, T), how a query's token shares its attention among a class's tokens, in MLMAN.
    """

    logits: Tensor
    instance: Tensor | None = None
    feature: Tensor | None = None
    support_words: Tensor | None = None
    query_words: Tensor | None = None
    cross: Tensor | None = None
