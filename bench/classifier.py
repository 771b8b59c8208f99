"""Measures `FewShotClassifier` on the fixed few-shot splits of BANKING77 and CLINC150, beside SetFit."""

import argparse
import functools
import random
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fastproto import FewShotClassifier
from fastproto.data import read_examples, select_classes
from fastproto.data.labels import with_label
from fastproto.data.markdown import aligned
from fastproto.episodes import audit, evaluate_classifier
from fastproto.models.encoders.pretrained import DEFAULT_ENCODER
from fastproto.settings.names import PRECISIONS

SETS = ["BANKING77", "CLINC150"]
DRAWS = 5
NEW_CLASSES = 10

Rows = Iterator[list[str]]


def examples_of(args: argparse.Namespace, name: str, part: str) -> list[Any]:
    return read_examples(args.data / "intent_splits" / name / part)


def labels_of(examples: list[Any]) -> list[str]:
    return [example.label for example in examples]


def fitted(args: argparse.Namespace, examples: list[Any], **options: Any) -> FewShotClassifier:
    classifier = FewShotClassifier(encoder=args.encoder, precision=args.precision, **options)
    return classifier.fit(examples, labels_of(examples))


def accuracy(args: argparse.Namespace) -> Rows:
    yield ["set", "shots", "head", "held-out, %", "accuracy, %", "calibration error", "fit s"]
    for name in args.sets:
        for shots in args.shots:
            started = time.perf_counter()
            classifier = fitted(args, examples_of(args, name, f"train_{shots}"), finetune=args.finetune)
            summary = classifier.summary()
            seconds = time.perf_counter() - started
            classifier.cache_queries = True
            report = evaluate_classifier(examples_of(args, name, args.split), classifier)
            percentages = [f"{100 * (x or 0):.1f}" for x in (summary.held_out_accuracy, report.accuracy)]
            yield [name, str(shots), summary.head, *percentages, f"{report.calibration_error:.3f}", f"{seconds:.0f}"]


def setfit(args: argparse.Namespace) -> Rows:
    """With its default rate, batch and logistic regression."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    yield ["set", "shots", "iterations", "accuracy, %", "fit s"]
    for name in args.sets:
        for shots in args.shots:
            train, test = (examples_of(args, name, part) for part in (f"train_{shots}", args.split))
            data = Dataset.from_dict({"text": [example.as_text() for example in train], "label": labels_of(train)})
            started = time.perf_counter()
            model = SetFitModel.from_pretrained(args.encoder)
            with tempfile.TemporaryDirectory() as folder:
                settings = TrainingArguments(
                    folder, num_iterations=args.iterations, save_strategy="no", report_to="none"
                )
                Trainer(model=model, args=settings, train_dataset=data).train()
            seconds = time.perf_counter() - started
            right = np.array(model.predict([example.as_text() for example in test])) == labels_of(test)
            yield [name, str(shots), str(args.iterations), f"{100 * right.mean():.1f}", f"{seconds:.0f}"]


def rejection(args: argparse.Namespace) -> Rows:
    yield ["threshold from", "asked, %", "in scope: rejected, %", "out of scope: rejected, %"]
    split = "oos_test" if args.split == "test" else "oos_val"
    queries = examples_of(args, "CLINC150", args.split) + read_examples(
        args.data / "clinc150/data_full.json", split=split
    )
    classifier = fitted(args, examples_of(args, "CLINC150", "train_10"), cache_queries=True)
    valid = examples_of(args, "CLINC150", "valid")
    for source, given in [("held-out examples", ()), ("the valid rows", (valid, labels_of(valid)))]:
        for rate in (0.02, 0.05, 0.1):
            report = evaluate_classifier(queries, classifier.calibrate(*given, false_rejects=rate), out_of_scope="oos")
            yield [source, *(f"{100 * (x or 0):.1f}" for x in (rate, report.false_rejects, report.out_of_scope_caught))]


def new_classes(args: argparse.Namespace) -> Rows:
    """Ten classes of one example each are added to a classifier of all the others."""
    yield ["set", "new classes' recall, %", "the worst draw", "the others' loss, points"]
    for name in args.sets:
        train, test = (examples_of(args, name, part) for part in ("train_10", args.split))
        recalls = []
        losses = []
        for draw in map(random.Random, range(DRAWS)):
            new = draw.sample(sorted(set(labels_of(train))), NEW_CLASSES)
            old_rows, new_rows = select_classes(test, None, new), select_classes(test, new)
            classifier = fitted(args, select_classes(train, None, new), cache_queries=True)
            before = classifier.score(old_rows, labels_of(old_rows))
            classifier.partial_fit([draw.choice(select_classes(train, [label])) for label in new], new)
            losses.append(100 * (before - classifier.score(old_rows, labels_of(old_rows))))
            recalls.append(100 * classifier.score(new_rows, labels_of(new_rows)))
        yield [name, *(f"{x:.1f}" for x in (statistics.mean(recalls), min(recalls), statistics.mean(losses)))]


def wrong_labels(args: argparse.Namespace) -> Rows:
    """5% of the 10-shot labels are changed at random."""
    yield ["set", "found in the first tenth, %", "the worst draw"]
    for name in args.sets:
        train = examples_of(args, name, "train_10")
        classes = sorted(set(labels_of(train)))
        shares = []
        for draw in map(random.Random, range(DRAWS)):
            changed = draw.sample(range(len(train)), len(train) // 20)
            noisy = list(train)
            for row in changed:
                noisy[row] = with_label(train[row], draw.choice([x for x in classes if x != train[row].label]))
            first = {suspect["row"] - 1 for suspect in audit(noisy, encoder=args.encoder).suspects[: len(train) // 10]}
            shares.append(100 * len(first.intersection(changed)) / len(changed))
        yield [name, f"{statistics.mean(shares):.1f}", f"{min(shares):.1f}"]


def one_query(args: argparse.Namespace) -> Rows:
    """Both take turns on the same texts, none of which is in the cache."""
    from sentence_transformers import SentenceTransformer

    yield ["set", "classify, top 3, ms", "the bare encoder, ms", "ratio"]
    encoder = SentenceTransformer(args.encoder, device="cpu")
    for name in args.sets:
        classifier = fitted(args, examples_of(args, name, "train_10"))
        texts = [f"{example.as_text()} please" for example in examples_of(args, name, args.split)[::15]]
        calls: list[Callable[..., Any]] = [functools.partial(classifier.classify, top_k=3), encoder.encode]
        times = [[timeit.timeit(functools.partial(call, [text]), number=1) for call in calls] for text in texts]
        ours, bare = 1e3 * np.median(times, 0)
        yield [name, f"{ours:.1f}", f"{bare:.1f}", f"{ours / bare:.2f}"]


PARTS: dict[str, Callable[[argparse.Namespace], Rows]] = {
    part.__name__: part for part in (accuracy, rejection, new_classes, wrong_labels, one_query, setfit)
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.classifier", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="holds intent_splits and clinc150")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS)[:-1], help="all but setfit by default")
    parser.add_argument("--split", choices=["valid", "test"], default="test", help="choose settings on valid (test)")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--shots", nargs="+", type=int, choices=[5, 10], default=[5, 10])
    parser.add_argument("--encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--precision", choices=PRECISIONS, help="of the encoder (float32)")
    parser.add_argument("--finetune", action="store_true", help="in the part accuracy")
    parser.add_argument("--iterations", type=int, default=20, help="SetFit's pairs of each kind for an example (20)")
    args = parser.parse_args()
    for part in args.parts:
        print(*aligned(list(PARTS[part](args)), 1), sep="\n", end="\n\n", flush=True)


if __name__ == "__main__":
    main()
