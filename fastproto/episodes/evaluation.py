"""Accuracy over many episodes."""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastproto.backends import backend_for
from fastproto.data import Example, Sentences
from fastproto.data.text import PathLike
from fastproto.data.vocabulary import unknown_share
from fastproto.episodes.checkpoint import Checkpoint
from fastproto.episodes.options import at_least, progress_bar, usable_device
from fastproto.episodes.sampler import EpisodeSampler
from fastproto.models import Model
from fastproto.models.model import Encoded

_TOKENS_AT_ONCE = 1 << 14
_NUMBERS_AT_ONCE = 1 << 21  # in a batch of episodes: their encoded sentences, or their attention logits


@dataclass(frozen=True)
class Report:
    accuracy: float  # from 0 to 1
    ci95: float  # half the width of the 95% interval, over episodes
    episodes: int
    way: int
    shot: int
    queries: int
    noise: float
    seed: int
    model: str
    backend: str
    device: str
    classes: int
    sentences: int
    unknown_words: float  # their share of the tokens
    seconds: float

    def __str__(self) -> str:
        return (
            f"accuracy {self.accuracy:.2%} ± {self.ci95:.2%} (95% interval)\n"
            f"setting  {self.way}-way {self.shot}-shot, {self.queries} queries a class, noise {self.noise:g}, "
            f"{self.episodes} episodes, seed {self.seed}\n"
            f"data     {self.classes} classes, {self.sentences} sentences, {self.unknown_words:.1%} unknown words\n"
            f"model    {self.model}, on the {self.backend} back end ({self.device}), in {self.seconds:.1f} s"
        )


def evaluate(
    examples: Sequence[Example],
    checkpoint: Checkpoint | PathLike,
    *,
    way: int = 5,
    shot: int = 5,
    queries: int = 5,
    episodes: int = 10_000,
    noise: float = 0.0,
    seed: int = 0,
    drop_small_classes: bool = False,
    device: torch.device | str | None = None,
    progress: bool = False,
) -> Report:
    """Scores a checkpoint, or its folder, on episodes drawn as `EpisodeSampler` draws them.

    Sentences are encoded once, not once an episode. With `device`, the model is moved there.
    """
    at_least(1, episodes=episodes)
    sampler = EpisodeSampler([e.label for e in examples], way, shot, queries, noise, seed, drop_small_classes)
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = Checkpoint.load(checkpoint)
    seen = set(sampler.classes) & set(checkpoint.training.get("classes", []))
    if seen:
        warnings.warn(f"the model was trained on {len(seen)} of these {len(sampler.classes)} classes", stacklevel=2)
    model = checkpoint.model if device is None else checkpoint.model.to(usable_device(device))
    sentences = checkpoint.vocabulary.encode(examples, model.encoder.max_length)
    return score(model, sentences, sampler, episodes, progress)


def score(model: Model, sentences: Sentences, sampler: EpisodeSampler, episodes: int, progress: bool = False) -> Report:
    started, device, was_training = time.perf_counter(), model.encoder.words.weight.device, model.training
    backend = backend_for(device)
    try:
        accuracies = _accuracies(model.eval(), sentences.to(device), sampler, episodes, progress)
    finally:
        model.train(was_training)
    accuracy = accuracies.mean().item()
    # One episode has no spread of its own, so its queries stand in.
    variance = accuracies.var().item() if episodes > 1 else accuracy * (1 - accuracy) / (sampler.way * sampler.queries)
    return Report(
        accuracy=accuracy,
        ci95=1.96 * math.sqrt(variance / episodes),
        episodes=episodes,
        **{name: getattr(sampler, name) for name in ("way", "shot", "queries", "noise", "seed")},
        model=model.name,
        backend=backend,
        device=str(device),
        classes=len(sampler.classes),
        sentences=len(sentences.words),
        unknown_words=unknown_share(sentences),
        seconds=time.perf_counter() - started,
    )


def _encode_all(model: Model, sentences: Sentences) -> Encoded:
    count, size = len(sentences.words), max(1, _TOKENS_AT_ONCE // sentences.words.shape[1])
    encoded: Encoded = ()
    for start in range(0, count, size):
        parts = model.for_reuse(model.encode(sentences.select(slice(start, start + size))))
        if count <= size:
            return parts
        encoded = encoded or tuple(x.new_empty(count, *x.shape[1:]) for x in parts)
        for whole, part in zip(encoded, parts, strict=True):
            whole[start : start + size] = part
    return encoded


def _encoder_of_rows(model: Model, sentences: Sentences, uses: int) -> Callable[[Tensor], Encoded]:
    """Encodes all sentences now, unless there are more of them than will be asked for."""
    whole = _encode_all(model, sentences) if uses >= len(sentences.words) else None

    def encode(rows: Tensor) -> Encoded:
        flat = rows.flatten()
        found = [x.index_select(0, flat) for x in whole] if whole else _encode_all(model, sentences.select(flat))
        return tuple(x.unflatten(0, rows.shape) for x in found)

    return encode


@torch.no_grad()
def _accuracies(model: Model, sentences: Sentences, sampler: EpisodeSampler, episodes: int, progress: bool) -> Tensor:
    with progress_bar(episodes, "episode", progress) as bar:
        shots, queries, device = sampler.way * sampler.shot, sampler.way * sampler.queries, sentences.words.device
        encode = _encoder_of_rows(model, sentences, episodes * (shots + queries))
        first = encode(torch.zeros(1, dtype=torch.long, device=device))
        numbers = max((shots + queries) * sum(x.numel() for x in first), shots * queries)
        size, correct = max(1, _NUMBERS_AT_ONCE // numbers), []
        for start in range(0, episodes, size):
            support, query, labels = (x.to(device) for x in sampler.sample(min(size, episodes - start), start))
            classes = model.prepare_encoded(encode(support))
            logits, predicted = classes.topk(model.as_query(encode(query)), 1)
            if logits.isnan().any():
                raise ValueError("the model's logits hold NaN, so its weights are damaged")
            correct.append((predicted.squeeze(-1) == labels).sum(-1).cpu())
            bar.update(len(labels))
    return torch.cat(correct).double() / queries
