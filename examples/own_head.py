"""A head of your own: trained beside ProtoNet's on the same encoder and episodes, then saved, reloaded and compared.

The command line takes it too: fastproto train DATA --model examples.own_head:CosineHead --out DIR
"""

import tempfile

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

import fastproto
from fastproto.data import Vocabulary, synthetic_sample
from fastproto.episodes import Checkpoint, evaluate, train
from fastproto.models import CNNEncoder, Model, ProtoHead


class CosineHead(nn.Module):
    """The cosine between a query and a class's mean, times a learnt scale."""

    def __init__(self, first_scale: float = 10.0) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(first_scale))

    def forward(self, support: Tensor, query: Tensor, support_mask: Tensor | None = None) -> Tensor:
        """Shots (N, K, D), queries (Q, D), and which shots are real (N, K) → logits (Q, N)."""
        means = fastproto.masked_avg_pool(support, support_mask)
        return self.scale * normalize(query, dim=-1) @ normalize(means, dim=-1).mT


def main() -> None:
    seen, unseen = synthetic_sample()
    vocabulary = Vocabulary.from_examples(seen)

    def new_model(head: nn.Module) -> Model:
        torch.manual_seed(0)
        return Model(CNNEncoder(vocabulary), head)

    for head_class in (ProtoHead, CosineHead):
        with tempfile.TemporaryDirectory() as folder:
            model = new_model(head_class())
            train(seen, model, steps=200, batch=1, way=10, optimizer=lambda p: torch.optim.Adam(p, 3e-3), out=folder)
            reloaded = Checkpoint.load(folder, model=new_model(head_class()))
        before = evaluate(unseen, model, episodes=200).accuracy
        after = evaluate(unseen, reloaded, episodes=200).accuracy
        print(f"{head_class.__name__}: accuracy {before:.1%}, and {after:.1%} after reloading")


if __name__ == "__main__":
    main()
