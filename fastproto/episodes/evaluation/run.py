"""`evaluate`: checks the arguments, finds the model, runs the episodes and reports."""

import functools
import time
import warnings
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fastproto.arguments import argument, check_at_least
from fastproto.backends import backend_for
from fastproto.classifier.estimator import FewShotClassifier
from fastproto.data.descriptions import Descriptions, descriptions_of
from fastproto.data.examples import Examples
from fastproto.data.labels import spelled_alike
from fastproto.data.reading import as_examples
from fastproto.episodes.distributed import ProcessGroup
from fastproto.episodes.evaluation.report import Report
from fastproto.episodes.evaluation.scorer import EpisodeScorer
from fastproto.episodes.evaluation.tally import Tally
from fastproto.episodes.evaluation.whole_set import evaluate_classifier
from fastproto.episodes.none_of_the_above import LABEL, check_threshold
from fastproto.episodes.sampler import EpisodeSampler
from fastproto.models import Model
from fastproto.models.batches import Batch, first_tensor
from fastproto.scoring.encoding import evaluating, with_descriptions
from fastproto.scoring.resolving import Source, resolve_model


def evaluate(
    examples: Examples,
    checkpoint: Source | None = None,
    *,
    way: int | Literal["all"] = 5,
    shot: int | Literal["all"] = 5,
    queries: int = 5,
    episodes: int = 10_000,
    noise: float = 0.0,
    seed: int = 0,
    drop_small_classes: bool = False,
    device: torch.device | str | None = None,
    progress: bool = False,
    support: Examples | None = None,
    encoder: str | nn.Module | None = None,
    model: Any = None,
    top_k: int = 5,
    shortlist: int | None = None,
    distributed: bool = False,
    precision: str | None = None,
    descriptions: Descriptions | None = None,
    na_rate: float = 0.0,
    na_threshold: float | None = None,
) -> Report:
    """Measures accuracy on episodes from `EpisodeSampler`.

    Args:
        checkpoint: a `Model`, a `Checkpoint`, or its folder.
        shot: "all" fits a `FewShotClassifier` to the whole of `support`, and scores every example once. There are
            then no episodes, and all classes compete.
        device: the model is moved there.
        support: draw the shots from these, and score every one of `examples` whose class is in the episode.
        encoder: a Hugging Face model or its folder; without a checkpoint, all-MiniLM-L6-v2 by default.
        model: the name of a head that needs no training; without a checkpoint, the best by leave-one-out by default.
            Or a model or a head of your own, into which a checkpoint's folder is loaded if there is one.
        top_k: also report how often the class is among this many, if there are more classes than that.
        shortlist: for MLMAN, score only this many nearest classes, which is approximate.
        distributed: share the episodes among the processes of PyTorch's default group, which all get the report.
        precision: "bfloat16" runs a pretrained encoder under autocast.
        descriptions: a text for each label, or their file. It is one more shot, or with `shot=0` the only one.
        na_rate: the share of the queries that come from classes outside the episode, and are "none of the above".
        na_threshold: that is the answer when the best logit is below this. By default the threshold is the one under
            which that share of the first 5,000 queries lie.
    """
    check_at_least(1, episodes=episodes, queries=queries, top_k=top_k)
    examples = as_examples(examples, "examples")
    if support is not None:
        support, examples = spelled_alike(as_examples(support, "support"), examples)
    if na_rate and support is not None:
        raise ValueError(f"{argument('na_rate')} does not go with {argument('support')}")
    check_threshold(na_threshold)
    if na_threshold is not None and not na_rate:
        raise ValueError(f"{argument('na_threshold')} needs {argument('na_rate')}")
    if shot == "all":
        if support is None or noise:
            raise ValueError(f"{argument('shot', 'all')} needs {argument('support')}, and takes no {argument('noise')}")
        place = None if device is None else str(device)
        classifier = FewShotClassifier(model, encoder, checkpoint, shortlist, place, precision, progress=progress)
        if descriptions is not None:
            classes = sorted({example.label for example in support})
            classifier.descriptions = dict(zip(classes, descriptions_of(classes, descriptions), strict=True))
        classifier.fit(support, [example.label for example in support])
        return evaluate_classifier(examples, classifier, top_k=top_k, progress=progress)
    pool = examples if support is None else support
    labels = [example.label for example in pool]
    kinds: dict[str, Any] = {"shots_only": support is not None, "described": descriptions is not None}
    sampler = EpisodeSampler(labels, way, shot, queries, noise, seed, drop_small_classes, na_rate=na_rate, **kinds)
    answerable: Examples = []
    truth = None
    if support is not None:
        answerable = _answerable(examples, set(labels), sampler)
        class_of_label = {label: number for number, label in enumerate(sampler.classes)}
        truth = torch.tensor([class_of_label[example.label] for example in answerable])
    source = resolve_model(pool, checkpoint, encoder, model, shortlist, device, precision)
    seen = set(sampler.classes) & set(source.training.get("classes", []))
    if seen:
        warnings.warn(f"the model was trained on {len(seen)} of these {len(sampler.classes)} classes", stacklevel=2)
    inputs = source.model.encoder.inputs_of(
        [*with_descriptions(source.model, pool, sampler.classes, descriptions), *answerable]
    )
    group = ProcessGroup.of(distributed, source.model.encoder.device)
    options: dict[str, Any] = {"top_k": top_k, "shortlist": shortlist, "na_threshold": na_threshold}
    return score(source.model, inputs, sampler, episodes, progress, truth=truth, group=group, **options)


def _answerable(examples: Examples, support_labels: set[str], sampler: EpisodeSampler) -> Examples:
    """The examples whose class has enough shots."""
    unknown = [example.label for example in examples if example.label not in support_labels]
    if unknown:
        raise ValueError(
            f"{len(unknown)} rows have labels that the support set lacks, such as {unknown[0]!r}; "
            f"{argument('select_classes')} leaves them out"
        )
    usable = set(sampler.classes)
    kept = [example for example in examples if example.label in usable]
    if not kept:
        raise ValueError("no row is of a class that has enough shots")
    if len(kept) < len(examples):
        warnings.warn(f"left out {len(examples) - len(kept)} rows, of the classes with too few shots", stacklevel=3)
    return kept


def score(
    model: Model,
    sentences: Batch,
    sampler: EpisodeSampler,
    episodes: int,
    progress: bool = False,
    *,
    truth: Tensor | None = None,
    top_k: int = 1,
    shortlist: int | None = None,
    group: ProcessGroup | None = None,
    na_threshold: float | None = None,
) -> Report:
    """`evaluate` on tokenized rows. With `truth`, the last rows are the queries, and those are their classes."""
    started = time.perf_counter()
    group = group or ProcessGroup()
    encoder = model.encoder
    backend = backend_for(encoder.device)
    k = min(top_k, shortlist or top_k) if top_k < sampler.way else 1
    with evaluating(model):
        scorer = EpisodeScorer(model, encoder.placed(sentences), sampler, episodes, truth, progress and group.rank == 0)
        if sampler.na_queries and na_threshold is None:
            na_threshold = scorer.na_threshold(shortlist)
        tally = functools.reduce(Tally.merge, group.gather(scorer.tally(k, shortlist, group, na_threshold)))
    if not tally.accuracies:
        raise ValueError(
            f"no episode had a class with a row to score; raise {argument('way')} or {argument('episodes')}"
        )
    na_share = sampler.na_queries / max(1, sampler.query_count)
    return Report(
        **tally.figures(sampler.classes if na_threshold is None else [*sampler.classes, LABEL]),
        episodes=len(tally.accuracies),
        way=sampler.way,
        shot=sampler.shot,
        queries=sampler.queries,
        noise=sampler.noise,
        seed=sampler.seed,
        model=scorer.model.name,
        backend=backend,
        device=str(encoder.device),
        classes=len(sampler.classes),
        sentences=len(first_tensor(sentences)) - sampler.described * len(sampler.classes),
        unknown_words=encoder.unknown_share(sentences),
        seconds=time.perf_counter() - started,
        encoder=encoder.display_name,
        top_k=k,
        shortlist=shortlist,
        shortlist_recall=tally.on_shortlist / (tally.queries * (1 - na_share)) if shortlist else None,
        descriptions=sampler.described,
        na_rate=na_share,
        na_threshold=na_threshold,
    )
