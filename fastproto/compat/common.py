"""What the published models share."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from fastproto.models.model import cross_entropy

Shapes = Mapping[str, Sequence[int]]  # of a state_dict's tensors
Batch = Mapping[str, Tensor]  # word, pos1, pos2 and mask, each (sentences, T)


class Embedding(nn.Module):
    """Padding is embedded like any token. The last word and the first position get no gradient."""

    def __init__(self, shapes: Shapes, prefix: str) -> None:
        super().__init__()

        def table(name: str, padding: int) -> nn.Embedding:
            rows, columns = shapes[f"{prefix}.{name}_embedding.weight"]
            return nn.Embedding(rows, columns, padding)

        self.word_embedding = table("word", -1)
        self.pos1_embedding = table("pos1", 0)
        self.pos2_embedding = table("pos2", 0)
        self.dim = sum(x.embedding_dim for x in (self.word_embedding, self.pos1_embedding, self.pos2_embedding))

    def forward(self, batch: Batch) -> Tensor:
        return torch.cat([getattr(self, f"{name}_embedding")(batch[name]) for name in ("word", "pos1", "pos2")], -1)


class LossAndAccuracy:
    """The two methods that the authors' training loops call."""

    def loss(self, logits: Tensor, label: Tensor) -> Tensor:
        return cross_entropy(logits, label.reshape(logits.shape[:-1]))

    def accuracy(self, pred: Tensor, label: Tensor) -> Tensor:
        return (pred.flatten() == label.flatten()).float().mean()


def count_episodes(support: Batch, query: Batch, N: int, K: int, Q: int) -> int:
    for name, batch in [("support", support), ("query", query)]:
        if not isinstance(batch, Mapping) or not {"word", "pos1", "pos2"} <= batch.keys():
            raise TypeError(f"{name} must be a dict of the tensors word, pos1, pos2 and mask")
    shots = len(support["word"])
    queries = len(query["word"])
    if min(N, K, Q) < 1 or shots % (N * K) or queries != shots // K * Q:
        raise ValueError(
            f"support and query must hold B·N·K and B·N·Q sentences; got {shots} and {queries} for N={N}, K={K}, Q={Q}"
        )
    return shots // (N * K)
