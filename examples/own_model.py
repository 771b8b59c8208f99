"""Fused ops in a model of your own: token states are pooled, and each query attends to a class's shots."""

import torch
from torch import Tensor, nn

import fastproto

WORDS = 200
WAY = 5
SHOT = 3
QUERIES = 4
TOKENS = 12


class Matcher(nn.Module):
    def __init__(self, dim: int = 32) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, dim)
        self.key = nn.Linear(2 * dim, 2 * dim)

    def encode(self, words: Tensor) -> Tensor:
        return fastproto.masked_max_avg_pool(self.embed(words), words != 0)  # word 0 is padding

    def forward(self, support: Tensor, query: Tensor) -> Tensor:
        """Word ids (N, K, T) and (Q, T) → logits (Q, N)."""
        shots = self.encode(support)
        queries = self.encode(query)
        attention = fastproto.instance_scores(self.key(queries), self.key(shots))
        return -fastproto.attended_sqdist(queries, shots, attention)


def episode() -> tuple[Tensor, Tensor, Tensor]:
    """Synthetic sentences: a class is one key word, from the first 20, among random words and padding."""
    words = torch.randint(21, WORDS, (WAY, SHOT + QUERIES, TOKENS))
    words *= torch.arange(TOKENS) < torch.randint(6, TOKENS + 1, (WAY, SHOT + QUERIES, 1))
    words[..., 0] = 1 + torch.randperm(20)[:WAY, None]
    return words[:, :SHOT], words[:, SHOT:].flatten(0, 1), torch.arange(WAY).repeat_interleave(QUERIES)


torch.manual_seed(0)
model = Matcher()
optimizer = torch.optim.Adam(model.parameters(), 0.03)
for _ in range(300):
    support, query, labels = episode()
    nn.functional.cross_entropy(model(support, query), labels).backward()
    optimizer.step()
    optimizer.zero_grad()

hits = torch.cat([model(s, q).argmax(-1) == labels for s, q, labels in (episode() for _ in range(50))])
print(f"accuracy {hits.float().mean():.1%} on the {fastproto.backend_for()} back end")
