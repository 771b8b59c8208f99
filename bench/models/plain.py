"""The models as the papers describe them, in eager PyTorch over a fastproto model's own layers.

Sentences keep their padding, and tensors are expanded over all query–class pairs. Each function takes the support
(B, N, K, T) and the queries (B, Q, T), and returns the logits (B, Q, N) and what the loss adds to cross-entropy.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn

from fastproto.data import Sentences

Result = tuple[Tensor, Tensor | float]
Plain = Callable[[Any, Sentences, Sentences], Result]


def embed(encoder: Any, sentences: Sentences) -> Tensor:
    words, mask, *entities = sentences
    places = torch.arange(words.shape[-1], device=words.device) + encoder.max_length
    parts = [table(places - start[..., None]) for table, start in zip(encoder.positions, entities, strict=True)]  # type: ignore[index]
    return torch.cat([encoder.words(words), *parts], -1) * mask[..., None]


def convolve(encoder: Any, embedded: Tensor) -> Tensor:
    """(..., T, E) → (..., D, T)."""
    return encoder.conv(embedded.flatten(0, -3).mT).unflatten(0, embedded.shape[:-2])


def maximum(states: Tensor, mask: Tensor) -> Tensor:
    """ReLU comes last, where there are fewest numbers."""
    return (states + torch.where(mask, 0.0, -torch.inf).unsqueeze(-2)).max(-1).values.relu()


def encode(encoder: Any, sentences: Sentences) -> Tensor:
    return maximum(convolve(encoder, embed(encoder, sentences)), sentences.mask)


def proto(model: Any, support: Sentences, query: Sentences) -> Result:
    shots = encode(model.encoder, support)
    queries = encode(model.encoder, query)
    return -(shots.mean(2).unsqueeze(1) - queries.unsqueeze(2)).pow(2).sum(-1), 0.0


def feature_scores(layers: Any, shots: Tensor) -> Tensor:
    hidden = layers.conv2(layers.conv1(shots.flatten(0, 1).unsqueeze(1)).relu_()).relu_()
    return layers.conv_final(layers.dropout(hidden)).relu().view(len(shots), 1, -1, shots.shape[-1])


def attended(shots: Tensor, queries: Tensor, attention: Tensor, scores: Tensor) -> Result:
    prototypes = (shots.unsqueeze(1) * attention.softmax(-1).unsqueeze(-1)).sum(3)
    return -((prototypes - queries.unsqueeze(2)).pow(2) * scores).sum(-1), 0.0


def hatt(model: Any, support: Sentences, query: Sentences) -> Result:
    shots = encode(model.encoder, support)
    queries = encode(model.encoder, query)
    head = model.head
    attention = (head.project(shots).unsqueeze(1) * head.project(queries)[:, :, None, None]).tanh().sum(-1)
    return attended(shots, queries, attention, feature_scores(head.features, shots))


def hapn(model: Any, support: Sentences, query: Sentences) -> Result:
    def pool(states: Tensor, mask: Tensor) -> Tensor:
        tokens = states.mT.contiguous().relu()
        return (model.word_scores(tokens).mT.masked_fill(~mask.unsqueeze(-2), -torch.inf).softmax(-1) @ tokens)[
            ..., 0, :
        ]

    states, query_states = (convolve(model.encoder, embed(model.encoder, x)) for x in (support, query))
    shots = pool(states, support.mask)
    queries = pool(query_states, query.mask)
    head = model.head
    s, q = torch.broadcast_tensors(head.project(shots).unsqueeze(1), head.project(queries)[:, :, None, None])
    attention = head.cross(torch.cat([s, q, (s - q).abs(), s * q], -1)).tanh().sum(-1)
    return attended(shots, queries, attention, feature_scores(head.features, maximum(states, support.mask)))


def packed_lstm(lstm: Any, x: Tensor, lengths: Tensor) -> Tensor:
    packed = rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
    return rnn.pad_packed_sequence(lstm(packed)[0], batch_first=True, total_length=x.shape[1])[0]


def padded_lstm(lstm: Any, x: Tensor, lengths: Tensor) -> Tensor:
    """Each direction on its own, with the real tokens first. Pooling does not mind that one comes out reversed."""
    T = x.shape[1]
    start = x.new_zeros(1, len(x), lstm.hidden_size)
    places = (lengths[:, None] - 1 - torch.arange(T, device=x.device)) % T
    backwards = x.flatten(0, 1).index_select(0, (places + T * torch.arange(len(x), device=x.device)[:, None]).flatten())
    both = zip((x, backwards.view_as(x)), lstm.all_weights, strict=True)
    return torch.cat(
        [torch.lstm(y, (start, start), w, True, 1, 0.0, lstm.training, False, True)[0] for y, w in both], -1
    )


def mlman(lstm: Callable[..., Tensor], model: Any, support: Sentences, query: Sentences) -> Result:
    def summarise(x: Tensor, context: Tensor, mask: Tensor) -> Tensor:
        matched = model.project(torch.cat([x, context, (x - context).abs(), x * context], -1)).relu()
        mask = mask.reshape(-1, T, 1)
        states = lstm(model.lstm, model.dropout(matched).view(len(mask), T, -1), mask.sum((1, 2)))
        top = (states + torch.where(mask, 0.0, -torch.inf)).max(1).values
        return torch.cat([top, (states * mask).sum(1) / mask.sum(1)], -1).view(B, Q, N, -1, 2 * top.shape[-1])

    (B, N, _, T) = support.words.shape
    Q = query.words.shape[1]
    shots, queries = (convolve(model.encoder, model.dropout(embed(model.encoder, x))).mT for x in (support, query))
    shots = shots.flatten(2, 3).unsqueeze(1).expand(-1, Q, -1, -1, -1).contiguous()
    queries = queries.unsqueeze(2).expand(-1, -1, N, -1, -1).contiguous()
    rows = query.mask[:, :, None, :, None]
    columns = support.mask.flatten(2)[:, None, :, None]
    scores = queries @ shots.mT + torch.where(rows & columns, 0.0, -1e9)
    q = summarise(queries, scores.softmax(-1) @ shots, rows.expand(-1, -1, N, -1, -1))
    s = summarise(shots, scores.mT.softmax(-1) @ queries, columns.expand(-1, Q, -1, -1, -1))
    prototype = (model.compare(torch.cat([q.expand_as(s), s], -1)).softmax(-2) * s).sum(-2, keepdim=True)
    return model.compare(torch.cat([q, prototype], -1)).view(B, Q, N), (s - prototype).pow(2).sum(-1).mean()


# Each model's forms, by name. The first is the one given to torch.compile.
PLAIN: dict[str, dict[str, Plain]] = {
    "proto": {"": proto},
    "hatt": {"": hatt},
    "hapn": {"": hapn},
    "mlman": {"padded LSTM": partial(mlman, padded_lstm), "packed LSTM": partial(mlman, packed_lstm)},
}
