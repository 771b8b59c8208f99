"""Trains and tests one run, or does what is left of that."""

import argparse
import dataclasses
import functools
import json
import random
from pathlib import Path
from typing import Any

from bench.fewrel.runs import Run
from fastproto.data import WordVectors, read_examples, read_vectors, select_classes
from fastproto.data.writing import replacing
from fastproto.episodes import evaluate, train

HELD_OUT = 8  # training relations that choose the checkpoint, and are not trained on


@functools.cache
def read(training: tuple[Path, ...], test: Path, vectors: Path) -> tuple[list[Any], list[Any], list[Any], WordVectors]:
    """The sentences to train on, to choose by and to report on, in three disjoint sets of relations."""
    reported = read_examples(test)
    pool = select_classes(read_examples(*training), exclude=test)
    relations = sorted({example.label for example in pool})
    if len(relations) < HELD_OUT + 21:
        raise ValueError(f"--train needs {HELD_OUT + 21} relations that are not in --test, and has {len(relations)}")
    held = random.Random(0).sample(relations, HELD_OUT)
    return select_classes(pool, exclude=held), select_classes(pool, held), reported, read_vectors(vectors)


def complete(run: Run, args: argparse.Namespace) -> dict[str, Any]:
    examples, held_out, reported, vectors = read(tuple(args.train), args.test, args.vectors)
    folder = args.out / run.name
    steps = None if args.full else args.steps
    options = run.training(steps)
    options.update(val=held_out, keep="best", val_episodes=min(500, args.episodes))
    checkpoint = train(examples, run.model, vectors=vectors, out=folder, resume=True, device=args.device, **options)
    reports = {}
    for way in run.ways:
        setting = run.testing(way, args.episodes, args.full)
        path = folder / f"{args.test.stem}-{way}way-{setting['episodes']}.json"
        if not path.exists():
            report = evaluate(reported, checkpoint, **setting)
            with replacing(path, "w") as file:
                json.dump(dataclasses.asdict(report), file)
        reports[way] = json.loads(path.read_text())
    return {"training": checkpoint.training, "reports": reports}
