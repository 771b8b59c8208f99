"""Episodic training, with the published recipes."""

import hashlib
import logging
import math
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from fastproto.backends import backend_for
from fastproto.data import WordVectors
from fastproto.data.limits import check_memory
from fastproto.data.text import PathLike
from fastproto.episodes.building import build
from fastproto.episodes.checkpoint import MANIFEST, Checkpoint, check_destination
from fastproto.episodes.evaluation import score
from fastproto.episodes.fitting import Fit, stored_run
from fastproto.episodes.inputs import Examples, Inputs, inputs_of
from fastproto.episodes.loading import set_precision
from fastproto.episodes.options import at_least, progress_bar, usable_device
from fastproto.episodes.processes import Team
from fastproto.episodes.sampler import EpisodeSampler
from fastproto.episodes.stepping import WEIGHT_DECAY, Stepper
from fastproto.models import MODELS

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
    examples: Examples,
    model: str = "hatt",
    *,
    vectors: WordVectors | PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    steps: int | None = None,
    batch: int | None = None,
    way: int | Literal["all"] = 20,
    shot: int = 5,
    queries: int = 5,
    noise: float = 0.0,
    seed: int = 0,
    learning_rate: float = 0.1,
    max_grad_norm: float = 10.0,
    drop_small_classes: bool = False,
    val: Examples | None = None,
    val_every: int = 1000,
    val_episodes: int = 500,
    device: torch.device | str = "cpu",
    out: PathLike | None = None,
    overwrite: bool = False,
    progress: bool = False,
    encoder: str | None = None,
    finetune: bool = False,
    encoder_learning_rate: float = 2e-5,
    distributed: bool = False,
    save_every: int = 1000,
    resume: bool = False,
    keep: Literal["last", "best"] = "last",
    val_noise: float = 0.0,
    precision: str | None = None,
) -> Checkpoint:
    """Trains a model from `MODELS` and returns it.

    Args:
        vectors: word vectors or their file. Without them, embeddings are learnt from scratch.
        settings: further arguments of the model's class, such as `max_length` or `instance_attention`.
        steps: by default the model's published recipe, as is `batch`, the episodes a step.
        max_grad_norm: gradients are clipped to this norm; 0 for the papers' unclipped SGD, under which one wild
            step can zero all feature scores for good.
        val: sentences to report 5-way accuracy on, every `val_every` steps, at the noise rate `val_noise`.
        keep: the weights of the last step, or those that did best on `val`.
        out: a folder for the checkpoint and the metrics, saved every `save_every` steps (0: at the end alone).
        resume: continue the run that `out` holds, if it holds one. It ends on the weights of an unbroken run.
        progress: show a progress bar and the reports on standard error.
        encoder: a Hugging Face model or its folder, in place of the CNN. It stays frozen unless `finetune`.
        encoder_learning_rate: the first rate of AdamW, for that.
        precision: "bfloat16" runs that encoder under autocast.
        distributed: share each step's episodes among the processes of PyTorch's default group. The first one saves.

    The episodes' arguments are those of `EpisodeSampler`.
    """
    if model not in MODELS:
        raise ValueError(f"model must be one of {', '.join(MODELS)}; got {model!r}")
    recipe, team = RECIPES[model], Team.of(distributed)
    progress, folder = progress and team.rank == 0, None if out is None else Path(out)
    steps, batch = recipe.steps if steps is None else steps, max(recipe.batch, team.size) if batch is None else batch
    at_least(1, steps=steps, batch=batch, val_every=val_every, val_episodes=val_episodes)
    at_least(2, way=2 if way == "all" else way)
    at_least(0, save_every=save_every)
    if keep not in ("last", "best") or (keep == "best" and val is None):
        raise ValueError(f"keep must be 'last', or 'best' together with --val; got {keep!r}")
    if resume and (out is None or overwrite):
        raise ValueError("--resume needs --out, and does not go with --overwrite")
    if batch < team.size:
        raise ValueError(f"batch must be at least the number of processes, {team.size}; got {batch}")
    if not 0 < encoder_learning_rate < 1:
        raise ValueError(f"encoder_learning_rate must be above 0 and below 1, got {encoder_learning_rate}")
    if not 0 < learning_rate < 1 / WEIGHT_DECAY:
        raise ValueError(f"learning_rate must be above 0 and below {1 / WEIGHT_DECAY:.0f}, got {learning_rate}")
    if not 0 <= max_grad_norm < math.inf:
        raise ValueError(f"max_grad_norm must be 0 or a positive number, got {max_grad_norm}")
    device = usable_device(device)
    backend = backend_for(device)
    if out is not None and team.rank == 0:
        check_destination(out, overwrite or resume)
    sampler = EpisodeSampler([e.label for e in examples], way, shot, queries, noise, seed, drop_small_classes)
    val_sampler = None if val is None else _val_sampler(val, sampler, val_noise, drop_small_classes)

    has_positions = encoder is None and getattr(examples[0], "head", None) is not None
    _check_step(sampler, -(-batch // team.size), (settings or {}).get("max_length", 0) * has_positions, device)

    def say(text: str) -> None:
        if progress:
            bar.write(text, file=sys.stderr)

    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed % 2**64)
        network, vocabulary = build(MODELS[model], examples, shot, settings or {}, vectors, encoder, finetune)
        set_precision(network.encoder, precision)
        sentences, unknown = inputs_of(examples, network.encoder, vocabulary)
        val_sentences = None if val is None else inputs_of(val, network.encoder, vocabulary)[0]
        if val_sentences is not None:
            network.encoder(val_sentences.select(slice(1)))  # fails now if the entities are missing
        if team.rank:
            torch.manual_seed((seed + team.rank) % 2**64)  # the weights are the same, and the dropout is not
        if not any(parameter.requires_grad for parameter in network.parameters()):
            warnings.warn(f"{model} has nothing to train over a frozen encoder, and is saved as it is", stacklevel=2)
            steps = 0
        record = {name: getattr(sampler, name) for name in ("way", "shot", "queries", "noise", "seed")}
        record |= {"steps": steps, "batch": batch, "learning_rate": learning_rate, "max_grad_norm": max_grad_norm}
        record |= {"processes": team.size, "keep": keep, "data": _digest(examples, sentences)}
        record |= {"finetune": bool(finetune), "encoder_learning_rate": float(encoder_learning_rate * finetune) or None}
        record |= {"val_data": None if val is None else _digest(val, val_sentences), "val_noise": float(val_noise)}
        record |= {"val_every": int(val_every), "val_episodes": int(val_episodes), "classes": sampler.classes}
        checkpoint = Checkpoint(network, vocabulary, record)
        resumes = folder is not None and resume and team.rank == 0 and (folder / MANIFEST).exists()
        stored, state = team.gather(stored_run(folder, checkpoint) if folder and resumes else (None, None))[0]
        if stored is not None and state is None:
            logging.getLogger("fastproto").info("%s has already finished its %d steps", out, steps)
            stored.model.to(device)
            return stored

        def validate(step: int, loss: float) -> dict[str, float]:
            figures, text = {}, f"step {step}: loss {loss:.3f}"
            if val_sentences is not None and val_sampler is not None:
                result = score(network, val_sentences, val_sampler, val_episodes, team=team)
                figures["val_accuracy"] = result.accuracy
                text += f", validation {result.accuracy:.2%} ± {result.ci95:.2%} ({result.way}-way {shot}-shot)"
            say(text)
            return figures

        ratio, alone = encoder_learning_rate / learning_rate, Team(team.rank)
        stepper = Stepper(network.to(device), sentences, sampler, batch, max_grad_norm, team if steps else alone, ratio)
        fit = Fit(checkpoint, stepper, validate, keep == "best", folder, overwrite or resume)
        if stored is not None:
            fit.resume(stored, state)
        with progress_bar(steps, "step", progress, stepper.done) as bar:
            say(
                f"training {model} on {len(sampler.classes)} classes, {len(examples)} sentences, "
                f"{unknown:.1%} unknown words; {backend} back end" + f"; from step {stepper.done}" * bool(stored)
            )
            fit.run(lambda step: learning_rate * recipe.rate_factor(step, steps), val_every, save_every, bar.update)
    network.eval()
    return checkpoint


def _check_step(sampler: EpisodeSampler, batch: int, max_length: int, device: torch.device) -> None:
    """Any model keeps a row number and a vector for each sentence, and three numbers for each query and class."""
    queries, sentences = sampler.way * sampler.queries, sampler.way * (sampler.shot + sampler.queries)
    there_is = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    step = f"a step of {batch:,} {sampler.way:,}-way episodes"
    check_memory(batch * (64 * sentences + 12 * queries * sampler.way), step, "lower --batch or --way", there_is)
    check_memory(80 * max_length, "the position embeddings", "lower --max-length", there_is)


def _digest(examples: Examples, inputs: Inputs) -> str:
    """Tells one data set from another, as the model reads them."""
    digest = hashlib.sha256(repr([example.label for example in examples]).encode())
    for part in inputs:
        digest.update(b"" if part is None else part.contiguous().numpy())
    return digest.hexdigest()[:16]


def _val_sampler(val: Examples, training: EpisodeSampler, noise: float, drop_small_classes: bool) -> EpisodeSampler:
    labels = [example.label for example in val]
    shared = sorted(set(labels) & set(training.classes))
    if shared:
        warnings.warn(
            f"the training classes overlap the validation classes ({len(shared)} of {len(set(labels))}, such as "
            f"{shared[0]!r}), so validation overstates few-shot accuracy; --exclude-classes leaves them out",
            stacklevel=3,
        )
    way = max(2, min(VAL_WAY, len(set(labels)) - (noise > 0)))
    try:
        return EpisodeSampler(labels, way, training.shot, training.queries, noise, training.seed, drop_small_classes)
    except ValueError as error:
        raise ValueError(f"in the validation data, {error}") from None
