"""What is timed: each row's work, and its contenders."""

import copy
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.models.corpus import WORDS, Corpus
from bench.models.plain import PLAIN, Plain
from fastproto.data import Sentences
from fastproto.devices import upload
from fastproto.episodes import EpisodeSampler, EvaluationConfig, TrainingConfig
from fastproto.episodes.evaluation import score
from fastproto.episodes.training.stepper import Stepper
from fastproto.models import MODELS, Model
from fastproto.models.model import cross_entropy

RATE = 0.01
WEIGHT_DECAY = TrainingConfig().weight_decay


class Job(NamedTuple):
    model: str
    training: bool
    episodes: int  # of the whole evaluation, or of one training step

    @property
    def work(self) -> str:
        count = f"{self.episodes:,} episode{'s' * (self.episodes > 1)}"
        return f"training step, {count} of 20-way 5-shot" if self.training else f"{count} of 5-way 5-shot"


JOBS = [
    *(Job(model, False, 100 if model == "mlman" else 10_000) for model in PLAIN),
    *(Job(model, True, 1 if model == "mlman" else 4) for model in PLAIN),
]


class Contender(NamedTuple):
    call: Callable[[], Any]
    share: float = 1  # the part of the job that one call does


def contenders(job: Job, corpus: Corpus, device: str, compiled: bool, baseline_share: float) -> dict[str, Contender]:
    """All start from the same weights. A name is its kind, a colon and its form."""
    torch.manual_seed(0)
    model = MODELS[job.model](WORDS).to(device)  # type: ignore[arg-type]
    sampler = EpisodeSampler(corpus.labels, way=20 if job.training else 5)
    forms = {f"plain:{name}": form for name, form in PLAIN[job.model].items()}
    if compiled:
        torch.compiler.reset()
        forms["compile:"] = torch.compile(next(iter(forms.values())), dynamic=False)
    if job.training:
        config = TrainingConfig(batch=job.episodes, learning_rate=RATE)
        stepper = Stepper(copy.deepcopy(model), corpus.sentences, sampler, config)
        steps = {
            name: Contender(plain_step(form, copy.deepcopy(model), corpus.sentences, sampler, job.episodes))
            for name, form in forms.items()
        }
        return {"fastproto:": Contender(stepper.step), **steps}
    options = EvaluationConfig(episodes=job.episodes, top_k=1)
    result = {"fastproto:": Contender(lambda: score(model, corpus.sentences, sampler, options).accuracy)}
    for (name, form), batch in itertools.product(forms.items(), [1] if job.model == "mlman" else [1, 4]):
        count = batch * max(1, round(job.episodes * baseline_share / batch))
        call = plain_evaluation(form, model.eval(), corpus.sentences, sampler, count, batch)
        result[f"{name} {batch} a call".replace(": ", ":")] = Contender(call, count / job.episodes)
    return result


def _run(form: Plain, model: Model, sentences: Sentences, sampler: EpisodeSampler, batch: int, start: int) -> Any:
    support, query, labels = sampler.sample(batch, start)
    encoder = model.encoder
    results = form(model, encoder.placed(sentences.select(support)), encoder.placed(sentences.select(query)))
    return *results, upload(labels, encoder.device)


def plain_evaluation(
    form: Plain, model: Model, sentences: Sentences, sampler: EpisodeSampler, episodes: int, batch: int
) -> Callable[[], float]:
    @torch.no_grad()
    def evaluate() -> float:
        results = (_run(form, model, sentences, sampler, batch, start) for start in range(0, episodes, batch))
        return torch.cat([logits.argmax(-1) == labels for logits, _, labels in results]).double().mean().item()

    return evaluate


def plain_step(
    form: Plain, model: Model, sentences: Sentences, sampler: EpisodeSampler, batch: int
) -> Callable[[], Tensor]:
    """The table's gradient is dense. The optimiser is PyTorch's fused one, and nothing is clipped."""
    parameters = [p for p in model.train().parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(parameters, RATE, weight_decay=WEIGHT_DECAY, fused=True)
    starts = itertools.count(0, batch)

    def step() -> Tensor:
        logits, more, labels = _run(form, model, sentences, sampler, batch, next(starts))
        loss = cross_entropy(logits, labels) + more
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
