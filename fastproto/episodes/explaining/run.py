"""`explain`: draws one episode, and asks the model for its attention weights."""

from typing import Any

import torch

from fastproto.arguments import argument
from fastproto.data.examples import Embedded, Example, Examples
from fastproto.data.reading import as_examples
from fastproto.episodes.distinct import distinct
from fastproto.episodes.evaluation.run import sampler_for
from fastproto.episodes.explaining.page import Episode, page
from fastproto.models import Encoder
from fastproto.models.batches import map_tensors, select_rows
from fastproto.models.transduction import has_independent_queries
from fastproto.scoring.encoding import evaluating, refuse_nan, with_descriptions
from fastproto.scoring.resolving import ModelChoice, Source
from fastproto.settings.evaluation import QUERIES_ON_A_PAGE, EvaluationConfig
from fastproto.settings.sizes import refuse_ranges, sizes_of

OPTIONS = ["way", "shot", "queries", "noise", "seed", "drop_small_classes", "descriptions", "dirichlet"]
OPTIONS += ["checkpoint", "encoder", "model", "device", "precision"]
_MOST_EXAMPLES = 250  # of an episode


def explain(
    examples: Examples, checkpoint: Source | None = None, *, queries: int = QUERIES_ON_A_PAGE, **options: Any
) -> str:
    """A self-contained HTML page of the first episode that `evaluate` would run with these arguments.

    The options are `way`, `shot`, `noise`, `seed`, `drop_small_classes`, `descriptions`, `dirichlet`, `encoder`,
    `model`, `device` and `precision`.
    """
    config = EvaluationConfig.of_only(OPTIONS, options | {"checkpoint": checkpoint, "queries": queries})
    refuse_ranges("a page shows one episode", way=config.way, shot=config.shot)
    sizes_of("way", 2 if config.way == "all" else config.way, 2)
    examples = distinct(as_examples(examples, "examples"))
    sampler = sampler_for(examples, config)
    count = sampler.way * sampler.support_size + sampler.query_count
    if count > _MOST_EXAMPLES:
        raise ValueError(
            f"a page shows at most {_MOST_EXAMPLES} examples, and this episode has {count:,}; lower "
            f"{argument('way')}, {argument('shot')} or {argument('queries')}"
        )
    network = ModelChoice.of(config).resolve(examples).model
    pool = with_descriptions(network, examples, sampler.classes, config.descriptions)
    (drawn,) = sampler.batches(1, shuffled=not has_independent_queries(network))
    rows = [pool[row] for row in drawn.support.flatten().tolist() + drawn.query.flatten().tolist()]
    support, query, _ = sampler.split(torch.arange(count), 0)
    with evaluating(network):
        inputs = network.inputs_of(rows)
        found = network.explain(*(network.encoder.placed(select_rows(inputs, part)) for part in (support, query)))
    refuse_nan(found.logits)
    shown = [_shown(network.encoder, row) for row in rows]
    episode = Episode(
        model=network.name,
        classes=[str(sampler.classes[position]) for position in drawn.classes[0].tolist()],
        support=[[shown[row] for row in shots] for shots in support.tolist()],
        queries=[shown[row] for row in query.tolist()],
        truth=drawn.labels[0].tolist(),
        logit_scale=network.logit_scale,
    )
    return page(episode, map_tensors(lambda x: x.float().cpu(), found))


def _shown(encoder: Encoder, row: Example | Embedded) -> Example:
    if isinstance(row, Embedded):
        return Example((row.text or "(a vector)",), row.label)
    return encoder.as_read(row)
