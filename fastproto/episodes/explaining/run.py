"""`explain`: draws one episode, and asks the model for its attention weights."""

from typing import Any, Literal

import torch
from torch import nn

from fastproto.arguments import argument, check_at_least
from fastproto.data.descriptions import Descriptions
from fastproto.data.examples import Embedded, Example, Examples
from fastproto.data.reading import as_examples
from fastproto.episodes.explaining.page import Episode, page
from fastproto.episodes.sampler import EpisodeSampler
from fastproto.models import Encoder
from fastproto.models.batches import map_tensors, select_rows
from fastproto.scoring.encoding import evaluating, refuse_nan, with_descriptions
from fastproto.scoring.resolving import Source, resolve_model

_MOST_SENTENCES = 250  # of an episode


def explain(
    examples: Examples,
    checkpoint: Source | None = None,
    *,
    way: int | Literal["all"] = 5,
    shot: int = 5,
    queries: int = 1,
    noise: float = 0.0,
    seed: int = 0,
    drop_small_classes: bool = False,
    descriptions: Descriptions | None = None,
    encoder: str | nn.Module | None = None,
    model: Any = None,
    device: torch.device | str | None = None,
    precision: str | None = None,
) -> str:
    """A self-contained HTML page of the first episode that `evaluate` would run with these arguments."""
    check_at_least(2, way=2 if way == "all" else way)
    examples = as_examples(examples, "examples")
    labels = [example.label for example in examples]
    described = descriptions is not None
    sampler = EpisodeSampler(labels, way, shot, queries, noise, seed, drop_small_classes, described=described)
    count = sampler.way * sampler.support_size + sampler.query_count
    if count > _MOST_SENTENCES:
        raise ValueError(
            f"a page shows at most {_MOST_SENTENCES} sentences, and this episode has {count:,}; lower "
            f"{argument('way')}, {argument('shot')} or {argument('queries')}"
        )
    network = resolve_model(examples, checkpoint, encoder, model, None, device, precision).model
    pool = with_descriptions(network, examples, sampler.classes, descriptions)
    rows = [pool[row] for row in next(iter(sampler))]
    support, query, truth = sampler.split(torch.arange(count))
    with evaluating(network):
        inputs = network.encoder.inputs_of(rows)
        found = network.explain(*(network.encoder.placed(select_rows(inputs, part)) for part in (support, query)))
    refuse_nan(found.logits)
    shown = [_shown(network.encoder, row) for row in rows]
    episode = Episode(
        model=network.name,
        classes=[str(sampler.classes[position]) for position in sampler.sample_with_classes(1)[1][0].tolist()],
        support=[[shown[row] for row in shots] for shots in support.tolist()],
        queries=[shown[row] for row in query.tolist()],
        truth=truth.tolist(),
        logit_scale=network.logit_scale,
    )
    return page(episode, map_tensors(lambda x: x.float().cpu(), found))


def _shown(encoder: Encoder, row: Example | Embedded) -> Example:
    if isinstance(row, Embedded):
        return Example((row.text or "(a vector)",), row.label)
    return encoder.as_read(row)
