"""Episodic training, with the published recipes."""

import inspect
import math
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fastproto.backends import backend_for
from fastproto.data import Example, Vocabulary, WordVectors, read_vectors
from fastproto.data.text import PathLike
from fastproto.data.vocabulary import unknown_share
from fastproto.episodes.checkpoint import Checkpoint, check_destination
from fastproto.episodes.evaluation import score
from fastproto.episodes.options import at_least, progress_bar, usable_device
from fastproto.episodes.sampler import EpisodeSampler
from fastproto.episodes.stepping import WEIGHT_DECAY, Stepper
from fastproto.models import MODELS, CNNEncoder, Model

VAL_WAY = 5


class Recipe(NamedTuple):
    steps: int
    decay_every: int  # steps between divisions of the rate by 10
    batch: int  # episodes a step

    def rate_factor(self, step: int, steps: int) -> float:
        """For a run of `steps` steps, to which the schedule is scaled."""
        return 0.1 ** (step * self.steps // (steps * self.decay_every))


# We have no published schedule for ProtoCATT and HAPN, so each takes that of the model it extends.
RECIPES = {
    "proto": Recipe(30_000, 20_000, 4),
    "catt": Recipe(30_000, 20_000, 4),
    "hatt": Recipe(15_000, 5_000, 4),
    "hapn": Recipe(15_000, 5_000, 4),
    "mlman": Recipe(50_000, 20_000, 1),
}


def train(
    examples: Sequence[Example],
    model: str = "hatt",
    *,
    vectors: WordVectors | PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    steps: int | None = None,
    batch: int | None = None,
    way: int = 20,
    shot: int = 5,
    queries: int = 5,
    noise: float = 0.0,
    seed: int = 0,
    learning_rate: float = 0.1,
    max_grad_norm: float = 10.0,
    drop_small_classes: bool = False,
    val: Sequence[Example] | None = None,
    val_every: int = 1000,
    val_episodes: int = 500,
    device: torch.device | str = "cpu",
    out: PathLike | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Checkpoint:
    """Trains a model from `MODELS` and returns it as of its last step.

    Args:
        vectors: word vectors or their file. Without them, embeddings are learnt from scratch.
        settings: further arguments of the model's class, such as `max_length` or `instance_attention`.
        steps: by default the model's published recipe, as is `batch`, the episodes a step.
        max_grad_norm: gradients are clipped to this norm; 0 for the papers' unclipped SGD, under which one wild
            step can zero all feature scores for good.
        val: sentences to report 5-way accuracy on, every `val_every` steps. They have no effect on the model.
        out: a folder to save the checkpoint to.
        progress: show a progress bar and the reports on standard error.

    The episodes' arguments are those of `EpisodeSampler`.
    """
    if model not in MODELS:
        raise ValueError(f"model must be one of {', '.join(MODELS)}; got {model!r}")
    recipe = RECIPES[model]
    steps, batch = recipe.steps if steps is None else steps, recipe.batch if batch is None else batch
    at_least(1, steps=steps, batch=batch, val_every=val_every, val_episodes=val_episodes)
    at_least(2, way=way)
    if not 0 < learning_rate < 1 / WEIGHT_DECAY:
        raise ValueError(f"learning_rate must be above 0 and below {1 / WEIGHT_DECAY:.0f}, got {learning_rate}")
    if not 0 <= max_grad_norm < math.inf:
        raise ValueError(f"max_grad_norm must be 0 or a positive number, got {max_grad_norm}")
    device = usable_device(device)
    backend = backend_for(device)
    if out is not None:
        check_destination(out, overwrite)
    sampler = EpisodeSampler([e.label for e in examples], way, shot, queries, noise, seed, drop_small_classes)
    val_sampler = None if val is None else _val_sampler(val, sampler, drop_small_classes)
    if vectors is not None and not isinstance(vectors, WordVectors):
        vectors = read_vectors(vectors)
    vocabulary = Vocabulary.from_examples(examples) if vectors is None else vectors.vocabulary

    def say(text: str) -> None:
        if progress:
            bar.write(text, file=sys.stderr)

    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed % 2**64)
        network = _build(MODELS[model], vocabulary, vectors, shot, examples[0].head is not None, settings or {})
        sentences = vocabulary.encode(examples, network.encoder.max_length)
        val_sentences = None if val is None else vocabulary.encode(val, network.encoder.max_length)
        if val_sentences is not None:
            network.encoder.embed(val_sentences.select(slice(1)))  # fails now if the entities are missing
        history = []

        def report(step: int, loss: float) -> None:
            entry: dict[str, float] = {"step": step, "loss": loss}
            text = f"step {step}: loss {loss:.3f}"
            if val_sentences is not None and val_sampler is not None:
                result = score(network, val_sentences, val_sampler, val_episodes)
                entry["val_accuracy"] = result.accuracy
                text += f", validation {result.accuracy:.2%} ± {result.ci95:.2%} ({result.way}-way {shot}-shot)"
            history.append(entry)
            say(text)

        rates = (learning_rate * recipe.rate_factor(step, steps) for step in range(steps))
        with progress_bar(steps, "step", progress) as bar:
            say(
                f"training {model} on {len(sampler.classes)} classes, {len(examples)} sentences, "
                f"{unknown_share(sentences):.1%} unknown words; {backend} back end"
            )
            stepper = Stepper(network.to(device), sentences, sampler, batch, max_grad_norm)
            _fit(stepper, rates, val_every, report, bar.update)

    setting = {name: getattr(sampler, name) for name in ("way", "shot", "queries", "noise", "seed")}
    setting |= {"steps": steps, "batch": batch, "learning_rate": learning_rate, "max_grad_norm": max_grad_norm}
    checkpoint = Checkpoint(network.eval(), vocabulary, {**setting, "history": history, "classes": sampler.classes})
    if out is not None:
        checkpoint.save(out, overwrite)
    return checkpoint


def _val_sampler(val: Sequence[Example], training: EpisodeSampler, drop_small_classes: bool) -> EpisodeSampler:
    labels = [example.label for example in val]
    shared = sorted(set(labels) & set(training.classes))
    if shared:
        warnings.warn(
            f"the training classes overlap the validation classes ({len(shared)} of {len(set(labels))}, such as "
            f"{shared[0]!r}), so validation overstates few-shot accuracy; --exclude-classes leaves them out",
            stacklevel=3,
        )
    way = max(2, min(VAL_WAY, len(set(labels))))
    try:
        return EpisodeSampler(labels, way, training.shot, training.queries, 0, training.seed, drop_small_classes)
    except ValueError as error:
        raise ValueError(f"in the validation data, {error}") from None


def _build(
    kind: type[Model],
    vocabulary: Vocabulary,
    vectors: WordVectors | None,
    shot: int,
    entities: bool,
    settings: Mapping[str, Any],
) -> Model:
    own = inspect.signature(kind).parameters
    for name in settings:
        if name not in own and name not in inspect.signature(CNNEncoder).parameters:
            switches = ", ".join(kind.switches()) or "nothing"
            raise ValueError(f"the model {kind.name} has no setting {name}; it can switch off {switches}")
    implied = {"shots": shot, "freeze_words": vectors is not None}  # random word vectors have to be learnt
    derived: dict[str, Any] = {name: value for name, value in implied.items() if name in own}
    if not entities:
        derived["position_dim"] = 0
    if vectors is not None:
        derived["word_dim"] = vectors.vectors.shape[1]
    model = kind(len(vocabulary), **{**derived, **settings})  # type: ignore[arg-type]
    if vectors is not None:
        model.encoder.words.weight.detach().copy_(vectors.vectors)
    return model


def _fit(
    stepper: Stepper,
    rates: Iterable[float],
    report_every: int,
    report: Callable[[int, float], None],
    advance: Callable[[], Any],
) -> None:
    """Takes one step at each rate. `report` gets the step and the mean loss since its last call."""
    losses: list[float] = []

    def flush(step: int) -> None:
        with stepper.optimizer.caught_up():
            report(step, sum(losses) / len(losses))
        losses.clear()

    for step, rate in enumerate(rates, 1):
        losses.append(stepper.step(rate))
        advance()
        if step % report_every == 0:
            flush(step)
    if losses:
        flush(step)
    stepper.finish()
