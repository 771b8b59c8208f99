"""MLMAN as in ZhixiuYe/MLMAN, where a result depends on the longest sentence of its batch."""

import torch
from torch import Tensor, nn

from fastproto.compat.common import Batch, Embedding, LossAndAccuracy, Shapes, count_episodes
from fastproto.models.networks.matching import Matcher, Tokens
from fastproto.ops.cross_attention import cross_attention
from fastproto.ops.layers.convolve import convolve
from fastproto.ops.layers.match_tokens import project_with_context


class _PublishedMatcher(Matcher):
    def match(self, query: Tokens, support: Tokens) -> tuple[Tensor, Tensor]:
        """Nothing is masked, but the score of two real tokens gains 100. A feature that is 10 on them adds that."""
        marked = [torch.cat([x, 10 * mask.unsqueeze(-1).to(x.dtype)], -1) for x, mask in (query, support)]
        for_query, for_support = cross_attention(marked[0], marked[1])
        return (
            project_with_context(query.states, for_query[..., :-1], self.project),
            project_with_context(support.states, for_support[..., :-1], self.project),
        )

    def summarise(self, x: Tensor, mask: Tensor) -> Tensor:
        """The maximum also sees the zeros that pad a sentence."""
        maximum, mean = super().summarise(x, mask).chunk(2, -1)
        return torch.cat([torch.where(mask.all(-1, keepdim=True), maximum, maximum.relu()), mean], -1)


class PublishedMLMAN(LossAndAccuracy, nn.Module):
    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        hidden = shapes["proj.weight"][0]
        self.embedding = Embedding(shapes, "embedding")
        self.embedding.word_embedding.requires_grad_(False)
        self.conv = nn.Conv2d(1, 2 * hidden, (3, self.embedding.dim), padding=(1, 0))
        self.proj = nn.Linear(8 * hidden, hidden)
        self.lstm_enhance = nn.LSTM(hidden, hidden, bidirectional=True, batch_first=True)
        self.multilayer = nn.Sequential(nn.Linear(8 * hidden, hidden), nn.ReLU(), nn.Linear(hidden, 1))
        self.dropout = nn.Dropout(0.2)

    def _encode(self, batch: Batch, *shape: int) -> Tokens:
        """Sentences are cut to the longest, convolved with their padding, and only then masked."""
        mask = batch["mask"] != 0
        longest = int(mask.sum(1).max())
        mask = mask[:, :longest]
        embedded = self.dropout(self.embedding(batch)[:, :longest])
        states = convolve(embedded, self.conv.weight.squeeze(1).mT, self.conv.bias) * mask.unsqueeze(-1)
        return Tokens(states.unflatten(0, shape), mask.unflatten(0, shape))

    def forward(self, support: Batch, query: Batch, N: int, K: int, Q: int) -> tuple[Tensor, Tensor, Tensor]:
        """The logits (B · N · Q, N), the predictions (B · N · Q), and the inconsistency."""
        B = count_episodes(support, query, N, K, Q)
        shots = self._encode(support, B, N, K)
        queries = self._encode(query, B, N * Q)
        matcher = _PublishedMatcher(self.proj, self.lstm_enhance, self.multilayer, self.dropout)
        logits, _, spread = matcher(queries, shots, shots.mask.new_ones(N, K))
        return logits.flatten(0, 1), logits.argmax(-1).flatten(), spread.mean()
