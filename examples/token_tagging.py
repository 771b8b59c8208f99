"""Few-shot token tagging on synthetic data: by the nearest labelled token, as NNShot does, and by each tag's mean.

Most tokens have the tag O, and are of many kinds. One prototype describes them badly, and the nearest shot does not
need one. Neither op pads the tags to the largest.
"""

import torch
from torch import Tensor, nn

import fastproto

FEATURES = 32
NOISE_FEATURES = 16  # the encoder has to learn to ignore these
ENTITY_TAGS = 5  # tag 0 is O
TAGS = 1 + ENTITY_TAGS
ORDINARY_KINDS = 12
PADDING = -100  # a negative label drops its token


def new_task() -> Tensor:
    """The centre of each entity tag, and then of each kind of ordinary word."""
    return torch.randn(ENTITY_TAGS + ORDINARY_KINDS, FEATURES)


def sentences(centres: Tensor, count: int, length: int = 30) -> tuple[Tensor, Tensor]:
    """Token vectors (count, length, D), in the place of your language model's, and their tags (count, length)."""
    is_entity = torch.rand(count, length) < 0.15
    entities = torch.randint(ENTITY_TAGS, (count, length))
    kinds = torch.where(is_entity, entities, ENTITY_TAGS + torch.randint(ORDINARY_KINDS, (count, length)))
    meaning = centres[kinds] + 0.7 * torch.randn(count, length, FEATURES)
    tokens = torch.cat([meaning, 3 * torch.randn(count, length, NOISE_FEATURES)], -1)
    is_real = torch.arange(length) < torch.randint(length // 2, length + 1, (count, 1))
    return tokens, torch.where(is_real, torch.where(is_entity, 1 + entities, 0), PADDING)


def by_nearest_token(query: Tensor, support: Tensor, tags: Tensor) -> Tensor:
    return fastproto.class_scores(query, support, tags, classes=TAGS, metric="sqdist")


def by_mean_token(query: Tensor, support: Tensor, tags: Tensor) -> Tensor:
    return -fastproto.weighted_sqdist(query, fastproto.segment_pool(support, tags, TAGS))


def episode(encoder: nn.Module) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A new task's query tokens, support tokens and support tags, and the queries' true tags."""
    centres = new_task()
    support, tags = sentences(centres, 20)
    query, truth = sentences(centres, 10)
    return encoder(query.flatten(0, 1)), encoder(support.flatten(0, 1)), tags.flatten(), truth.flatten()


def entity_f1(predicted: Tensor, truth: Tensor) -> float:
    predicted = predicted[truth != PADDING]
    truth = truth[truth != PADDING]
    found = ((predicted == truth) & (truth > 0)).sum()
    return float(2 * found / ((predicted > 0).sum() + (truth > 0).sum()))


torch.manual_seed(0)
for name, score in [("nearest token", by_nearest_token), ("mean token", by_mean_token)]:
    encoder = nn.Linear(FEATURES + NOISE_FEATURES, FEATURES)
    optimizer = torch.optim.Adam(encoder.parameters(), 3e-3)
    for _ in range(300):
        *inputs, truth = episode(encoder)
        nn.functional.cross_entropy(score(*inputs), truth, ignore_index=PADDING).backward()
        optimizer.step()
        optimizer.zero_grad()

    with torch.no_grad():
        episodes = [episode(encoder) for _ in range(50)]
        predicted = torch.cat([score(*inputs).argmax(-1) for *inputs, _ in episodes])
    print(f"{name}: F1 {entity_f1(predicted, torch.cat([truth for *_, truth in episodes])):.1%} on entity tokens")
