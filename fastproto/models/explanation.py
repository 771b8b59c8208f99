"""The attention weights behind a model's logits."""

from typing import NamedTuple

from torch import Tensor


class Explanation(NamedTuple):
    """A kind of attention that the model lacks is None. Padding and masked shots have the weight 0."""

    logits: Tensor  # (..., Q, N)
    instance: Tensor | None = None  # (..., Q, N, K), each shot's weight in the prototype that a query sees
    feature: Tensor | None = None  # (..., N, D), each feature's weight in the distance to a class
    support_words: Tensor | None = None  # (..., N, K, T), each token's weight in its sentence's vector
    query_words: Tensor | None = None  # (..., Q, T)
    cross: Tensor | None = None  # (..., Q, N, T, K, T), how a query's token shares its attention among a class's tokens
