"""Heads, encoders and models as users write them."""

import zlib

import torch
from torch import nn
from torch.nn.functional import normalize

from fastproto.models import Encoder, Head, Model, ProtoHead, ProtoNet


class Matching(nn.Module):
    """Written for one episode, and a class's logit depends on the other classes. With N = K it would accept a batch."""

    def __init__(self, dim, sharpness=3.0):
        super().__init__()
        self.sharpness = sharpness
        self.project = nn.Linear(dim, dim)
        self.dropout = nn.Dropout(0.1)

    def forward(self, support, query, support_mask=None):
        shots = normalize(self.project(support), dim=-1)
        scores = self.sharpness * torch.einsum(
            "qd,nkd->qnk", normalize(self.project(self.dropout(query)), dim=-1), shots
        )
        if support_mask is not None:
            scores = scores.masked_fill(~support_mask, -torch.inf)
        return scores.flatten(1).log_softmax(1).view_as(scores).logsumexp(2)


class Manhattan(Head):
    """It has no weights."""

    def forward(self, support, query, support_mask=None):
        counts = support.shape[1] if support_mask is None else support_mask.sum(1, keepdim=True)
        return -torch.cdist(query, support.sum(1) / counts, p=1)


class Farthest(ProtoHead):
    def forward(self, support, query, support_mask=None):
        return -super().forward(support, query, support_mask)


class Backwards(ProtoNet):
    def forward(self, support, query, support_mask=None):
        return -super().forward(support, query, support_mask)


class Hashed(Encoder):
    """A bag of hashed words, which takes a flat batch only."""

    def __init__(self, dim=16):
        super().__init__()
        self.dim = dim
        self.bag = nn.EmbeddingBag(100, dim, padding_idx=0)

    def tokenize(self, examples):
        rows = [torch.tensor([1 + zlib.crc32(word.encode()) % 99 for word in x.as_text().split()]) for x in examples]
        return {"ids": nn.utils.rnn.pad_sequence(rows, batch_first=True), "lengths": torch.tensor(list(map(len, rows)))}

    def forward(self, batch):
        return self.bag(batch["ids"]) * batch["lengths"].unsqueeze(1).sqrt()


class Complete(Model):
    def __init__(self):
        super().__init__(Hashed(), Matching(16))


class OnAnyEncoder(Model):
    def __init__(self, encoder):
        super().__init__(encoder, Matching(encoder.dim))
