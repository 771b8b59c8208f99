"""Accuracy, rejection and pruning on BANKING77, CLINC150 and O*NET, with all-MiniLM-L6-v2."""

import functools
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.classes.measuring import megabytes
from fastproto.benchmarks.contest import best_seconds
from fastproto.benchmarks.machine import peak_bytes
from fastproto.benchmarks.table import number
from fastproto.data import Embedded, read_examples
from fastproto.episodes import EpisodeSampler, evaluate, predict, train
from fastproto.models import Model, PreparedClasses
from fastproto.models.untrained import CANDIDATES
from fastproto.scoring.encoding import encode_examples
from fastproto.scoring.resolving import ModelChoice

EPISODES = 3


class Sets:
    """The data sets as vectors. Each is encoded when it is first asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.model: Model | None = None
        self.held: dict[Any, list[Embedded]] = {}

    def __call__(self, name: str, split: str | None = None) -> list[Embedded]:
        if (name, split) not in self.held:
            examples = read_examples(self.folder / name, split=split)
            if name.startswith("onet"):  # without the texts that several occupations share
                labels = defaultdict(set)
                for example in examples:
                    labels[example.text].add(example.label)
                examples = [example for example in examples if len(labels[example.text]) == 1]
            self.model = self.model or ModelChoice().resolve(examples).model
            (vectors,) = encode_examples(self.model, examples)
            self.held[name, split] = [
                Embedded(x, e.label, e.text) for x, e in zip(vectors.numpy(), examples, strict=True)
            ]
        return self.held[name, split]

    def tasks(self) -> Iterator[tuple[str, list[Embedded], list[Embedded] | None]]:
        """Each set's name, queries and support; O*NET has no split."""
        yield "BANKING77", self("banking77/test.csv"), self("banking77/train.csv")
        yield "CLINC150", self("clinc150/data_full.json", "test"), self("clinc150/data_full.json", "train")
        yield "O*NET", self("onet/Task Statements.txt"), None


def logistic_regression(examples: list[Embedded], support: list[Embedded] | None, shot: int) -> float:
    """scikit-learn's accuracy, on the episodes that `evaluate` draws."""
    from sklearn.linear_model import LogisticRegression

    pool = support or examples
    sampler = EpisodeSampler([e.label for e in pool], "all", shot, 2, drop_small_classes=True, shots_only=bool(support))
    vectors = np.stack([e.vector for e in pool])
    labels = np.array([e.label for e in pool])
    scores = []
    for shots, queries, _ in zip(*(x.flatten(1).numpy() for x in sampler.sample(EPISODES)), strict=True):
        fitted = LogisticRegression(C=30, max_iter=1000).fit(vectors[shots], labels[shots])
        asked = examples if support else [pool[i] for i in queries]
        scores.append(fitted.score(np.stack([e.vector for e in asked]), [e.label for e in asked]))
    return float(np.mean(scores))


def accuracy(sets: Sets) -> Iterator[list[str]]:
    yield ["set", "chosen", "way", "shot", "accuracy", "logistic regression", *CANDIDATES, "s an episode", "extra MB"]
    warnings.simplefilter("ignore")
    for name, examples, support in sets.tasks():
        for shot in (5, 10):
            options = {"way": "all", "shot": shot, "queries": 2, "episodes": EPISODES, "drop_small_classes": True}
            run = functools.partial(evaluate, examples, support=support, **options)  # type: ignore[arg-type]
            found: list[Any] = []
            memory = peak_bytes(lambda found=found, run=run: found.append(run()), "cpu")  # type: ignore[misc]
            reports = {head: run(model=head) for head in CANDIDATES}
            shares = [
                found[0].accuracy,
                logistic_regression(examples, support, shot),
                *(x.accuracy for x in reports.values()),
            ]
            setting = [name, found[0].model, str(found[0].way), str(shot)]
            yield [
                *setting,
                *(f"{100 * x:.1f}" for x in shares),
                number(reports[found[0].model].seconds / EPISODES),
                megabytes(memory),
            ]


def rejection(sets: Sets) -> Iterator[list[str]]:
    yield ["--reject-below", "in scope: right, %", "in scope: rejected, %", "out of scope: rejected, %"]
    file = sets.folder / "clinc150/data_full.json"
    pool, known, strange = (read_examples(file, split=split) for split in ("train", "test", "oos_test"))
    shots = EpisodeSampler([e.label for e in pool], "all", 10, shots_only=True).sample(1).support.flatten()
    for threshold in (0, 0.1, 0.2, 0.3, 0.5):
        rows = predict(known + strange, [pool[i] for i in shots], reject_below=threshold, cache_queries=True)
        labels = [row["label"] for row in rows]
        rejected = np.array(labels) == "none of these"
        right = np.mean([label == e.label for label, e in zip(labels, known, strict=False)])
        yield [
            f"{threshold:g}",
            *(f"{100 * x:.1f}" for x in (right, rejected[: len(known)].mean(), rejected[len(known) :].mean())),
        ]


@torch.no_grad()
def _pruning_row(
    name: str, head: Any, support: torch.Tensor, query: torch.Tensor, labels: Any, visits: int
) -> list[str]:
    started = time.perf_counter()
    classes = head.prepare(support)
    found = classes.topk(query)[1]
    preparing = time.perf_counter() - started
    exhaustive = list[Any]()
    calls = {
        "pruned": lambda: classes.topk(query),
        "all": lambda: exhaustive.append(PreparedClasses.search(classes, query, 1)),
    }
    seconds = best_seconds(calls, visits)
    return [
        name,
        type(head).__name__,
        f"{len(support)} × {len(query)}",
        "" if labels is None else f"{100 * (found[:, 0] == labels).double().mean():.1f}",
        *map(
            number,
            [
                max(0, preparing - seconds["pruned"]),
                seconds["pruned"],
                seconds["all"],
                seconds["all"] / seconds["pruned"],
            ],
        ),
        f"{(found == exhaustive[0][1]).double().mean():.1%}",
    ]


def pruning(sets: Sets, visits: int) -> Iterator[list[str]]:
    yield [
        "data",
        "head",
        "classes × queries",
        "accuracy, %",
        "prepare s",
        "pruned s",
        "exhaustive s",
        "gain",
        "same class",
    ]
    warnings.simplefilter("ignore")
    tasks = sets("onet/Task Statements.txt")
    vectors = torch.from_numpy(np.stack([e.vector for e in tasks]))
    shots, queries, labels = (x[0] for x in EpisodeSampler([e.label for e in tasks], "all", 5, 1, 0, 0, True).sample(1))
    for model in ("hatt", "hapn"):
        head = train(sets("clinc150/data_full.json", "train"), model, steps=300, batch=1).model.head
        yield _pruning_row("O*NET", head, vectors[shots], vectors[queries], labels, visits)
        # Shots far apart on one line: every hull is near every query, and no prototype is.
        line = torch.randn(len(shots), 5, 1).add(9) * vectors[0] + 1e-3 * vectors[shots]
        yield _pruning_row("nothing to prune", head, line, 1e-3 * vectors[queries[:256]], None, visits)
