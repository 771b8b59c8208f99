"""Measures what `FewShotClassifier` gains from unlabelled rows and from `suggest`, and how well it routes."""

import argparse
import functools
import random
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.classifier import SETS, Rows, labels_of
from fastproto import FewShotClassifier
from fastproto.data import read_examples, select_classes
from fastproto.data.markdown import aligned
from fastproto.scoring.identity import identities_of

POOL = 3000
FALSE_REJECTS = 0.05
ROUNDS = 4
TRAINING_ROWS = {"BANKING77": ("banking77/train.csv", None), "CLINC150": ("clinc150/data_full.json", "train")}


class Trial(NamedTuple):
    examples: list[Any]
    pool: list[Any]  # `fit` does not look at their labels
    queries: list[Any]
    strangers: list[Any]  # queries of no class


@functools.cache
def all_rows(data: Path, name: str, shots: int, split: str) -> Trial:
    """The pool is the training rows that are neither examples nor queries."""
    examples, queries = (read_examples(data / "intent_splits" / name / part) for part in (f"train_{shots}", split))
    file, training = TRAINING_ROWS[name]
    rows = read_examples(data / file, split=training)
    is_taken = np.isin(identities_of(rows).loose, identities_of(examples + queries).loose)
    out_of_scope = "oos_train,oos_val" + ",oos_test" * (split == "test")
    strangers = read_examples(data / "clinc150/data_full.json", split=out_of_scope)
    return Trial(examples, [rows[row] for row in np.flatnonzero(~is_taken)], queries, strangers)


def even(args: argparse.Namespace, name: str, shots: int, draw: random.Random, size: int | None = POOL) -> Trial:
    """The pool is drawn at random."""
    examples, rows, queries, strangers = all_rows(args.data, name, shots, args.split)
    return Trial(examples, draw.sample(rows, size or len(rows)), queries, draw.sample(strangers, len(strangers)))


def zipf(args: argparse.Namespace, name: str, shots: int, draw: random.Random) -> Trial:
    """The class of rank r has 1/r as many rows as the first, which has as many as the set can give."""
    trial = even(args, name, shots, draw, None)
    by_class = [select_classes(trial.pool, [label]) for label in dict.fromkeys(labels_of(trial.pool))]
    draw.shuffle(by_class)
    most = POOL / sum(1 / rank for rank in range(1, len(by_class) + 1))
    return trial._replace(pool=[x for rank, rows in enumerate(by_class, 1) for x in rows[: round(most / rank)]])


def out_of_scope(args: argparse.Namespace, name: str, shots: int, draw: random.Random) -> Trial:
    """A third of the pool is CLINC150's out-of-scope rows. The others of those are the queries of no class."""
    trial = even(args, name, shots, draw)
    count = len(trial.strangers) * 5 // 6
    return trial._replace(pool=trial.pool[: 2 * count] + trial.strangers[:count], strangers=trial.strangers[count:])


def unknown_classes(args: argparse.Namespace, name: str, shots: int, draw: random.Random) -> Trial:
    """A quarter of the set's classes have no example. They make a third of the pool, and the queries of no class."""
    examples, rows, queries, _ = even(args, name, shots, draw, None)
    classes = sorted(set(labels_of(examples)))
    unknown = draw.sample(classes, len(classes) // 4)
    pool = select_classes(rows, None, unknown)[: 2 * POOL // 3] + select_classes(rows, unknown)[: POOL // 3]
    known = functools.partial(select_classes, classes=None, exclude=unknown)
    return Trial(known(examples), pool, known(queries), select_classes(queries, unknown))


def fitted(examples: list[Any], pool: list[Any] | None, **options: Any) -> FewShotClassifier:
    return FewShotClassifier(cache_queries=True, **options).fit(examples, labels_of(examples), pool)


def figures(trial: Trial, has_pool: bool) -> list[float]:
    classifier = fitted(trial.examples, trial.pool if has_pool else None, false_rejects=FALSE_REJECTS)
    rejected = [np.mean([row["rejected"] for row in classifier.classify(x)]) for x in (trial.queries, trial.strangers)]
    accuracy = classifier.score(trial.queries, labels_of(trial.queries))
    return [classifier.summary().held_out_accuracy or 0, accuracy, *map(float, rejected)]


def percentages(draws: Iterable[list[float]]) -> list[str]:
    return [f"{100 * statistics.mean(column):.1f}" for column in zip(*draws, strict=True)]


def pools(args: argparse.Namespace) -> Rows:
    """Each cell is without the pool, and with it."""
    yield ["set", "shots", "pool", "held-out, %", "accuracy, %", "in scope: rejected, %", "out of scope: rejected, %"]
    for name in args.sets:
        for shots in args.shots:
            for kind in (even, zipf, out_of_scope, unknown_classes):
                trials = [kind(args, name, shots, draw) for draw in map(random.Random, range(args.draws))]
                cells = (percentages(figures(trial, has_pool) for trial in trials) for has_pool in (False, True))
                yield [name, str(shots), kind.__name__.replace("_", " "), *map(" → ".join, zip(*cells, strict=True))]


def labelling(args: argparse.Namespace) -> Rows:
    """From 5 shots, with rounds of 100 rows of the pool."""
    yield ["set", "unlabelled", "rows", *(f"round {number}, %" for number in range(1, ROUNDS + 1))]

    def accuracies(name: str, has_pool: bool, is_random: bool, draw: random.Random) -> list[float]:
        examples, pool, queries, _ = even(args, name, 5, draw)
        classifier = fitted(examples, pool if has_pool else None)
        found = []
        for start in range(0, 100 * ROUNDS, 100):
            picks = pool[start : start + 100] if is_random else [pool[x["row"] - 1] for x in classifier.suggest(pool)]
            found.append(classifier.partial_fit(picks, labels_of(picks)).score(queries, labels_of(queries)))
        return found

    for has_pool in (False, True):
        for is_random in (True, False):
            draws = (accuracies("BANKING77", has_pool, is_random, random.Random(x)) for x in range(args.draws))
            yield [
                "BANKING77",
                "yes" if has_pool else "no",
                "random" if is_random else "suggested",
                *percentages(draws),
            ]


def routing(args: argparse.Namespace) -> Rows:
    yield ["set", "shots", "unlabelled", "target, %", "right, %", "answered, %", "foretold, %"]
    for name in args.sets:
        for shots in args.shots:
            examples, pool, queries, _ = even(args, name, shots, random.Random(0))
            for has_pool in (False, True):
                classifier = fitted(examples, pool if has_pool else None)
                for target in (0.9, 0.95, 0.98):
                    start = [name, str(shots), "yes" if has_pool else "no", f"{100 * target:.0f}"]
                    try:
                        rows = classifier.calibrate(target_accuracy=target).classify(queries)
                    except ValueError:
                        yield [*start, "refused", "", ""]
                        continue
                    are_right = [x["label"] == y.label for x, y in zip(rows, queries, strict=True) if not x["rejected"]]
                    shares = [
                        statistics.mean(are_right),
                        len(are_right) / len(rows),
                        classifier.summary().answered or 0,
                    ]
                    yield [*start, *percentages([shares])]


def large_pool(args: argparse.Namespace) -> Rows:
    """Fits and saves with 100,000 made-up vectors of 384 features. Run it alone, for its peak memory."""
    yield ["classes", "unlabelled", "seconds", "peak GB"]
    generator = np.random.default_rng(0)
    centres = generator.standard_normal((150, 384), np.float32)
    vectors = generator.standard_normal((101_500, 384), np.float32)
    classes = np.arange(len(vectors)) % len(centres)
    vectors += 0.3 * centres[classes]
    started = time.perf_counter()
    classifier = FewShotClassifier().fit(vectors[:1500], classes[:1500], vectors[1500:])
    with tempfile.TemporaryDirectory() as folder:
        classifier.save(Path(folder, "classifier"))
    assert classifier.summary().uses_unlabelled
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    yield ["150", "100,000", f"{time.perf_counter() - started:.0f}", f"{peak:.2f}"]


def finetuning(args: argparse.Namespace) -> Rows:
    """BANKING77 at 5 shots."""
    yield ["set", "shots", "held-out, %", "accuracy, %", "fit, CPU s"]
    examples, pool, queries, _ = even(args, "BANKING77", 5, random.Random(0))
    started = time.process_time()
    classifier = fitted(examples, pool, finetune=True)
    seconds = time.process_time() - started
    shares = [classifier.summary().held_out_accuracy or 0, classifier.score(queries, labels_of(queries))]
    yield ["BANKING77", "5", *percentages([shares]), f"{seconds:.0f}"]


PARTS: dict[str, Callable[[argparse.Namespace], Rows]] = {
    part.__name__: part for part in (large_pool, pools, labelling, routing, finetuning)
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.unlabelled", description=__doc__)
    text = "holds intent_splits, banking77 and clinc150"
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help=text)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="all by default")
    parser.add_argument("--split", choices=["valid", "test"], default="test", help="choose settings on valid (test)")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS, help="for pools and routing")
    parser.add_argument("--shots", nargs="+", type=int, choices=[5, 10], default=[5, 10], help="for the same parts")
    parser.add_argument("--draws", type=int, default=3, metavar="N", help="of each pool (3)")
    args = parser.parse_args()
    for part in args.parts:
        print(*aligned(list(PARTS[part](args)), 1), sep="\n", end="\n\n", flush=True)


if __name__ == "__main__":
    main()
